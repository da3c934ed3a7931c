//! Reads a file sink's output with DuckDB, pyarrow and the queries of `docs/file.md`; and an S3 server.

use std::net::TcpStream;
use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::process::stdout_of;
use super::{Process, free_port, install, script, temp_dir};

/// Prints `rows` in GraphQL's spelling.
const PRINT_ROWS: &str = "
import calendar, json
micros = lambda time: calendar.timegm(time.utctimetuple()) * 10**6 + time.microsecond
print(json.dumps(rows, default=lambda v: '0x' + v.hex() if isinstance(v, bytes) else str(micros(v))))";

fn tool(path: &str) -> Command {
    Command::new(
        Path::new(env!("CARGO_MANIFEST_DIR"))
            .join(".tools")
            .join(path),
    )
}

/// The query's rows, in GraphQL's spelling.
pub fn duckdb(sql: &str) -> Vec<Value> {
    static INSTALLED: LazyLock<()> = LazyLock::new(|| install("duckdb"));
    *INSTALLED;
    let program = include_str!("duckdb_rows.py");
    serde_json::from_str(&stdout_of(
        tool("duckdb/bin/python").args(["-c", program, sql]),
    ))
    .unwrap()
}

/// One folder of a file sink.
pub struct Lake<'a>(pub &'a Path);

impl Lake<'_> {
    /// The nth block of SQL in the docs, for this folder.
    fn documented(&self, n: usize) -> String {
        let block = include_str!("../../../docs/file.md")
            .split("```sql")
            .nth(n + 1)
            .unwrap();
        let sql = block.split("```").next().unwrap().trim();
        sql.replace("lake/account", self.0.to_str().unwrap())
    }

    pub fn state(&self) -> Vec<Value> {
        duckdb(&self.documented(0))
    }

    pub fn history(&self) -> Vec<Value> {
        duckdb(&format!(
            "{} {})",
            self.documented(0).strip_suffix(')').unwrap(),
            self.documented(1)
        ))
    }

    pub fn csv_state(&self) -> Vec<Value> {
        let query = self.documented(0);
        let parquet = query
            .lines()
            .find(|line| line.contains("read_parquet"))
            .unwrap();
        duckdb(&query.replace(parquet, &format!("FROM {}", self.documented(2))))
    }

    /// The `rows` that a Python program leaves, in which `lake/account` stands for this folder.
    pub fn pyarrow(&self, program: &str) -> Vec<Value> {
        static INSTALLED: LazyLock<()> = LazyLock::new(|| install("pyarrow"));
        *INSTALLED;
        let program = program.replace("lake/account", self.0.to_str().unwrap()) + PRINT_ROWS;
        serde_json::from_str(&stdout_of(
            tool("pyarrow/bin/python").args(["-c", &program]),
        ))
        .unwrap()
    }

    pub fn pyarrow_state(&self) -> Vec<Value> {
        let (_, program) = include_str!("../../../docs/file.md")
            .split_once("```python")
            .unwrap();
        self.pyarrow(program.split("```").next().unwrap())
    }

    pub fn has_loaded(&self) -> bool {
        let own = std::fs::read_dir(self.0.join("_graphtap"))
            .into_iter()
            .flatten();
        own.flatten()
            .any(|file| file.file_name().to_string_lossy().starts_with("load-"))
    }

    /// The paths of its files, from the folder on, without graphtap's own.
    pub fn files(&self) -> Vec<String> {
        if !self.0.exists() {
            return Vec::new();
        }
        let mut find = Command::new("find");
        find.arg(self.0).args([
            "-name",
            "_graphtap",
            "-prune",
            "-o",
            "-type",
            "f",
            "-printf",
            "%P\n",
        ]);
        stdout_of(&mut find).lines().map(Into::into).collect()
    }
}

/// A server with one bucket, `lake`.
pub struct S3 {
    pub port: u16,
    _process: Process,
    _dir: TempDir,
}

impl S3 {
    pub fn shared() -> &'static Self {
        static SHARED: LazyLock<S3> = LazyLock::new(|| {
            install("s3");
            let (ports, dir) = ([(); 8].map(|()| free_port()), temp_dir());
            let mut command = script("services/s3");
            command
                .arg(dir.path())
                .args(ports.map(|port| port.to_string()));
            let mut process = Process::spawn("s3", &mut command);
            process.until("it listens", || {
                TcpStream::connect(("127.0.0.1", ports[0])).is_ok()
            });
            let s3 = S3 {
                port: ports[0],
                _process: process,
                _dir: dir,
            };
            stdout_of(s3.rclone().args(["mkdir", ":s3:lake"]));
            s3
        });
        &SHARED
    }

    pub fn secret(&self) -> String {
        Self::secret_on(self.port)
    }

    pub fn secret_on(port: u16) -> String {
        let endpoint = format!("http://127.0.0.1:{port}");
        json!({
            "type": "s3", "accessKeyId": "graphtap", "secretAccessKey": "graphtap-password",
            "region": "us-east-1", "endpoint": endpoint,
        })
        .to_string()
    }

    fn rclone(&self) -> Command {
        let mut command = tool("s3/bin/rclone");
        command
            .env_clear()
            .args(["--config=/dev/null", "--s3-provider=SeaweedFS"]);
        command.args([
            "--s3-access-key-id=graphtap",
            "--s3-secret-access-key=graphtap-password",
        ]);
        command.arg(format!("--s3-endpoint=http://127.0.0.1:{}", self.port));
        command
    }

    pub fn delete(&self, prefix: &str) {
        stdout_of(
            self.rclone()
                .args(["delete", &format!(":s3:lake/{prefix}")]),
        );
    }

    /// A copy of everything under a prefix of the bucket.
    pub fn download(&self, prefix: &str) -> TempDir {
        let dir = temp_dir();
        stdout_of(
            self.rclone()
                .args(["copy", &format!(":s3:lake/{prefix}")])
                .arg(dir.path()),
        );
        dir
    }
}
