//! The graphtap binary, run as a user would run it.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;
use tempfile::TempDir;

use super::process::show_tail;
use super::{Db, Deployment, Process, Proxy, Terminal, temp_dir};

/// `GRAPHTAP_BINARY` names another build to test, such as a release.
fn binary() -> String {
    std::env::var("GRAPHTAP_BINARY").unwrap_or(env!("CARGO_BIN_EXE_graphtap").into())
}

/// A pipeline file, `pipeline.yaml`, in a folder of its own, and the environment to run it in.
#[derive(Clone)]
pub struct Tap {
    dir: Arc<TempDir>,
    env: BTreeMap<String, String>,
    args: Vec<String>,
}

impl Tap {
    pub fn new(yaml: &str) -> Self {
        let tap = Self {
            dir: temp_dir().into(),
            env: BTreeMap::new(),
            args: Vec::new(),
        };
        tap.edit(yaml);
        let state_dir = tap.state_dir();
        tap.env("GRAPHTAP_STATE_DIR", state_dir.to_str().unwrap())
    }

    /// Replaces the file's text.
    pub fn edit(&self, yaml: &str) {
        fs::write(self.file(), yaml).unwrap();
    }

    /// The working directory.
    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    pub fn state_dir(&self) -> PathBuf {
        self.dir().join("state")
    }

    pub fn file(&self) -> PathBuf {
        self.dir().join("pipeline.yaml")
    }

    pub fn source(self, url: &str) -> Self {
        self.env("GRAPHTAP_SOURCE", url)
    }

    pub fn secret(self, name: &str, value: &str) -> Self {
        self.env(name, value)
    }

    /// Until the proxy's delay is lifted, a load of some hundred rows takes seconds on any machine.
    pub fn slow_load(self, source: &Db, proxy: &Proxy) -> Self {
        proxy.delay(Duration::from_millis(20));
        self.chunk_rows(1).source(&source.url_via(proxy))
    }

    /// Small chunks make a load slow enough to interrupt.
    pub fn chunk_rows(self, rows: usize) -> Self {
        self.env("GRAPHTAP_CHUNK_ROWS", &rows.to_string())
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.env.insert(name.into(), value.into());
        self
    }

    pub fn without_env(mut self, name: &str) -> Self {
        self.env.remove(name);
        self
    }

    /// An argument to add to every call.
    pub fn arg(mut self, arg: &str) -> Self {
        self.args.push(arg.into());
        self
    }

    /// Starts `graphtap ARGS`, with nothing of the test's own environment.
    pub fn spawn(&self, args: &[&str]) -> Running {
        let mut command = Command::new(binary());
        self.start(command.args(args).args(&self.args).env_clear())
    }

    /// Runs shell commands up to the first that fails, with `graphtap` and `psql` on the path.
    #[track_caller]
    pub fn shell(&self, commands: &str) -> Output {
        self.spawn_shell(commands).wait()
    }

    /// Starts the same.
    pub fn spawn_shell(&self, commands: &str) -> Running {
        let binary = PathBuf::from(binary());
        let folder = binary.parent().unwrap().display();
        let path = format!("{folder}:{}", std::env::var("PATH").unwrap());
        let mut command = Command::new("bash");
        command.args(["-e", "-o", "pipefail", "-c", commands]);
        self.start(command.env_clear().env("PATH", path))
    }

    fn start(&self, command: &mut Command) -> Running {
        Running {
            process: Process::spawn("graphtap", command.current_dir(self.dir()).envs(&self.env)),
            _dir: self.dir.clone(),
        }
    }

    /// Starts `graphtap ARGS` on a terminal.
    pub fn on_terminal(&self, args: &str) -> Terminal {
        Terminal::spawn(args, self.dir(), &self.env)
    }

    /// `graphtap ARGS`, to its end.
    #[track_caller]
    pub fn command(&self, args: &[&str]) -> Output {
        self.spawn(args).wait()
    }

    /// `graphtap ARGS pipeline.yaml`, to its end.
    #[track_caller]
    pub fn on_file(&self, args: &[&str]) -> Output {
        self.command(&[args, &["pipeline.yaml"]].concat())
    }

    pub fn run(&self) -> Running {
        self.spawn(&["run", "pipeline.yaml"])
    }

    #[track_caller]
    pub fn once(&self) -> Output {
        self.on_file(&["run", "--once"])
    }

    #[track_caller]
    pub fn validate(&self) -> Output {
        self.on_file(&["validate"])
    }
}

/// Killed when dropped.
#[must_use]
pub struct Running {
    pub process: Process,
    _dir: Arc<TempDir>,
}

impl Running {
    /// Waits until the condition holds, and fails at once if graphtap ends first.
    #[track_caller]
    pub fn until(&mut self, what: &str, condition: impl FnMut() -> bool) {
        self.process.until(what, condition);
    }

    /// Waits until a Postgres sink's progress shows the deployment's head.
    #[track_caller]
    pub fn catch_up(&mut self, sink: &Db, deployment: &Deployment) {
        self.until("the sink has caught up", || {
            deployment.is_delivered_to(sink)
        });
    }

    /// Waits for text on standard error, in any case.
    #[track_caller]
    pub fn until_logged(&mut self, text: &str) {
        self.until_output(text, Process::stderr);
    }

    /// Waits for text on standard output, in any case.
    #[track_caller]
    pub fn until_printed(&mut self, text: &str) {
        self.until_output(text, Process::stdout);
    }

    #[track_caller]
    fn until_output(&mut self, text: &str, read: fn(&Process) -> String) {
        let what = format!("graphtap says {text:?}");
        super::eventually(&what, || {
            self.process.status().is_some() || mentions(&read(&self.process), text)
        });
        assert!(
            mentions(&read(&self.process), text),
            "graphtap ended before {what}"
        );
    }

    pub fn stdout(&self) -> String {
        self.process.stdout()
    }

    pub fn stderr(&self) -> String {
        self.process.stderr()
    }

    pub fn is_alive(&mut self) -> bool {
        self.process.status().is_none()
    }

    /// The most memory that it has held so far, in bytes.
    pub fn peak_memory(&self) -> usize {
        self.try_peak_memory().expect("graphtap has ended")
    }

    /// The same, or `None` once it has ended.
    pub fn try_peak_memory(&self) -> Option<usize> {
        self.memory("VmHWM:")
    }

    /// The peak without the program's code, of which a debug build has three times as much.
    pub fn peak_data(&self) -> usize {
        self.try_peak_data().expect("graphtap has ended")
    }

    pub fn try_peak_data(&self) -> Option<usize> {
        Some(
            self.try_peak_memory()?
                .saturating_sub(self.memory("RssFile:")?),
        )
    }

    fn memory(&self, key: &str) -> Option<usize> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.process.pid())).ok()?;
        let line = status.lines().find_map(|line| line.strip_prefix(key))?;
        Some(line.trim_end_matches("kB").trim().parse::<usize>().unwrap() * 1024)
    }

    /// SIGTERM, and its end.
    #[track_caller]
    pub fn terminate(mut self) -> Output {
        self.process.signal("TERM");
        self.wait()
    }

    /// `kill -9`. It must still have been running.
    #[track_caller]
    pub fn kill(mut self) {
        assert!(self.is_alive(), "graphtap had already ended");
    }

    /// Waits for it to end by itself.
    #[track_caller]
    pub fn wait(mut self) -> Output {
        let code = self.process.wait().code();
        assert!(!self.stderr().contains("panicked at"), "graphtap panicked");
        Output {
            code,
            stdout: self.stdout(),
            stderr: self.stderr(),
        }
    }
}

fn mentions(text: &str, part: &str) -> bool {
    text.to_lowercase().contains(&part.to_lowercase())
}

#[must_use]
pub struct Output {
    /// None if a signal ended it.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    #[track_caller]
    pub fn succeeds(&self) -> &Self {
        assert_eq!(self.code, Some(0), "graphtap's exit status");
        self
    }

    /// Checks the exit status, and that standard error has each of the texts, in any case.
    #[track_caller]
    pub fn fails(&self, code: i32, texts: &[&str]) -> &Self {
        assert_eq!(self.code, Some(code), "graphtap's exit status");
        self.logs(texts)
    }

    /// Checks that standard error has each of the texts, in any case.
    #[track_caller]
    pub fn logs(&self, texts: &[&str]) -> &Self {
        texts.iter().for_each(|text| {
            assert!(
                mentions(&self.stderr, text),
                "graphtap did not log {text:?}"
            )
        });
        self
    }

    /// The same for standard output.
    #[track_caller]
    pub fn prints(&self, texts: &[&str]) -> &Self {
        texts.iter().for_each(|text| {
            assert!(
                mentions(&self.stdout, text),
                "graphtap did not print {text:?}"
            )
        });
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap()
    }

    pub fn json_lines(&self) -> Vec<Value> {
        self.stdout
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        // The test harness shows this only if the test fails.
        show_tail("graphtap's stdout", &self.stdout);
        show_tail("graphtap's stderr", &self.stderr);
    }
}
