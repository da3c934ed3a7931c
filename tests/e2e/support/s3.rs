//! An S3 server, read with rclone.

use std::process::Command;
use std::sync::LazyLock;

use serde_json::json;
use tempfile::TempDir;

use super::process::{stdout_of, tool};
use super::{Process, free_port, install, script, temp_dir};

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
            process.until_listening(ports[0]);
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
