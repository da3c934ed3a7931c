//! Child processes, ports and folders that never outlive the test binary.

use std::fs::{self, File};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{LazyLock, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use tempfile::TempDir;

/// How long any one wait may take.
pub const PATIENCE: Duration = Duration::from_secs(90);

/// Waits until the condition holds.
#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    let patience = std::env::var("GRAPHTAP_PATIENCE").map_or(PATIENCE, |seconds| {
        Duration::from_secs(seconds.parse().unwrap())
    });
    while !condition() {
        assert!(start.elapsed() < patience, "gave up waiting until {what}");
        thread::sleep(
            (start.elapsed() / 10).clamp(Duration::from_millis(10), Duration::from_millis(200)),
        );
    }
}

/// Leads the process group of every child. Its input closes however the test binary ends, even by
/// SIGKILL, and then it ends the group and removes the folder that holds all temporary files.
struct Janitor {
    process: Child,
    folder: PathBuf,
}

static JANITOR: LazyLock<Janitor> = LazyLock::new(|| {
    let folder = open_temp_dir(&std::env::temp_dir(), "graphtap-test.").keep();
    let sweep = r#"trap '' INT; read -r; kill -INT 0; sleep 1; rm -rf "$0"; kill -KILL 0"#;
    let mut command = Command::new("bash");
    command.args(["-c", sweep]).arg(&folder).process_group(0);
    command
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    Janitor {
        process: command.spawn().unwrap(),
        folder,
    }
});

/// Postgres may run as another user, who must be able to pass through.
fn open_temp_dir(parent: &Path, prefix: &str) -> TempDir {
    let dir = TempDir::with_prefix_in(prefix, parent).unwrap();
    fs::set_permissions(&dir, fs::Permissions::from_mode(0o711)).unwrap();
    dir
}

pub fn temp_dir() -> TempDir {
    open_temp_dir(&JANITOR.folder, "t")
}

/// A loopback port that no other test has or will get, so a server can stop and come back to it.
pub fn free_port() -> u16 {
    // A test binary owns a block of ports for as long as it listens on the first. All lie below
    // the range that outgoing connections take.
    const BLOCK: u16 = 100;
    static OWNED: Mutex<(Vec<TcpListener>, u16)> = Mutex::new((Vec::new(), 10_000 - 1));
    let (claims, port) = &mut *OWNED.lock().unwrap();
    loop {
        *port += 1;
        assert!(*port < 30_000, "out of ports");
        match (
            TcpListener::bind(("127.0.0.1", *port)),
            port.is_multiple_of(BLOCK),
        ) {
            (Ok(_), false) => return *port,
            (Ok(claim), true) => claims.push(claim),
            (Err(_), true) => *port += BLOCK - 1,
            (Err(_), false) => {}
        }
    }
}

/// A script of this project, by its path under `scripts/`.
pub fn script(name: &str) -> Command {
    Command::new(
        Path::new(env!("CARGO_MANIFEST_DIR"))
            .join("scripts")
            .join(name),
    )
}

/// A program that `scripts/install` has put under `.tools/`.
pub fn tool(path: &str) -> Command {
    Command::new(
        Path::new(env!("CARGO_MANIFEST_DIR"))
            .join(".tools")
            .join(path),
    )
}

/// Runs `scripts/install TOOL`, unless this test binary already has.
pub fn install(tool: &str) {
    static INSTALLED: Mutex<Vec<String>> = Mutex::new(Vec::new());
    if !INSTALLED.lock().unwrap().iter().any(|known| known == tool) {
        stdout_of(script("install").arg(tool));
        INSTALLED.lock().unwrap().push(tool.into());
    }
}

/// A client for servers on loopback.
pub fn http() -> reqwest::blocking::Client {
    let client = reqwest::blocking::Client::builder().no_proxy();
    client.timeout(PATIENCE).build().unwrap()
}

/// Runs a command to its end, which must be a success.
#[track_caller]
pub fn stdout_of(command: &mut Command) -> String {
    let output = command
        .process_group(JANITOR.process.id() as i32)
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "{command:?} failed: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap()
}

/// A child that is killed when dropped, and then shows its last output if the test is failing.
pub struct Process {
    name: String,
    child: Child,
    logs: TempDir,
}

impl Process {
    pub fn spawn(name: &str, command: &mut Command) -> Self {
        let logs = temp_dir();
        let log = |name| File::create(logs.path().join(name)).unwrap();
        command
            .stdin(Stdio::null())
            .stdout(log("stdout"))
            .stderr(log("stderr"));
        let child = command
            .process_group(JANITOR.process.id() as i32)
            .spawn()
            .unwrap();
        Self {
            name: name.into(),
            child,
            logs,
        }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn stdout(&self) -> String {
        self.log("stdout")
    }

    pub fn stderr(&self) -> String {
        self.log("stderr")
    }

    fn log(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.logs.path().join(name)).unwrap()).into_owned()
    }

    /// The exit status, once it has ended.
    pub fn status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().unwrap()
    }

    /// Sends a signal such as `TERM`, unless it has ended.
    pub fn signal(&mut self, signal: &str) {
        if self.status().is_none() {
            stdout_of(Command::new("bash").args(["-c", &format!("kill -{signal} {}", self.pid())]));
        }
    }

    pub fn kill(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }

    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        eventually(&format!("{} ends", self.name), || self.status().is_some());
        self.status().unwrap()
    }

    #[track_caller]
    pub fn until_listening(&mut self, port: u16) {
        self.until("it listens", || {
            TcpStream::connect(("127.0.0.1", port)).is_ok()
        });
    }

    /// Waits until the condition holds, and fails at once if the process ends first.
    #[track_caller]
    pub fn until(&mut self, what: &str, mut condition: impl FnMut() -> bool) {
        let mut ended = None;
        eventually(what, || {
            let status = self.status();
            condition() || {
                ended = status;
                ended.is_some()
            }
        });
        if let Some(status) = ended {
            panic!("{} ended ({status}) before {what}", self.name);
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if thread::panicking() {
            for stream in ["stdout", "stderr"] {
                show_tail(&format!("{}'s {stream}", self.name), &self.log(stream));
            }
        }
    }
}

pub fn show_tail(title: &str, text: &str) {
    let lines: Vec<_> = text.lines().collect();
    if !lines.is_empty() {
        eprintln!("---- {title} ----");
    }
    for line in &lines[lines.len().saturating_sub(30)..] {
        eprintln!("{line:.500}");
    }
}
