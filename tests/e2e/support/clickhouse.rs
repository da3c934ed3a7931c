//! ClickHouse's engine, behind the HTTP front in `scripts/services`.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};

use serde_json::Value;
use tempfile::TempDir;

use super::process::http;
use super::{Process, free_port, install, script, temp_dir};

static SERVER: LazyLock<(u16, Process, TempDir)> = LazyLock::new(|| {
    install("clickhouse");
    let (port, dir) = (free_port(), temp_dir());
    let mut command = script("services/clickhouse");
    let mut process = Process::spawn("clickhouse", command.arg(dir.path()).arg(port.to_string()));
    process.until_listening(port);
    (port, process, dir)
});

/// A database of the test's own, not yet created, on a shared server.
pub struct ClickHouse {
    pub port: u16,
    pub database: String,
}

impl ClickHouse {
    pub fn new() -> Self {
        static DATABASES: AtomicU32 = AtomicU32::new(0);
        Self {
            port: SERVER.0,
            database: format!("test_{}", DATABASES.fetch_add(1, Ordering::Relaxed)),
        }
    }

    pub fn url(&self) -> String {
        self.url_on(self.port)
    }

    pub fn url_on(&self, port: u16) -> String {
        format!(
            "http://graphtap:graphtap-password@127.0.0.1:{port}/{}",
            self.database
        )
    }

    /// `DB` in the statement stands for the database.
    pub fn try_rows(&self, sql: &str) -> Result<Vec<Value>, String> {
        let url = format!("http://127.0.0.1:{}/?default_format=JSONEachRow", self.port);
        let request = http()
            .post(url)
            .header("X-ClickHouse-User", "graphtap")
            .header("X-ClickHouse-Key", "graphtap-password");
        let reply = request
            .body(sql.replace("DB", &self.database))
            .send()
            .unwrap();
        let (succeeded, text) = (reply.status().is_success(), reply.text().unwrap());
        if !succeeded {
            return Err(text);
        }
        Ok(text.lines().map(|line| line.parse().unwrap()).collect())
    }

    #[track_caller]
    pub fn run(&self, sql: &str) -> Vec<Value> {
        self.try_rows(sql).unwrap()
    }

    /// `SELECT * FROM table FINAL` in GraphQL's spelling, or nothing if there is no such table.
    pub fn state(&self, table: &str) -> Vec<Value> {
        let columns = format!(
            "SELECT name FROM system.columns WHERE database = 'DB' AND table = '{table}' AND type LIKE '%DateTime64%'"
        );
        let times = self.run(&columns);
        let sql = format!(
            "SELECT * FROM DB.`{table}` FINAL \
             SETTINGS output_format_json_quote_64bit_integers = 1, date_time_output_format = 'unix_timestamp'"
        );
        let mut rows = self.try_rows(&sql).unwrap_or_default();
        for row in &mut rows {
            for name in row["_gs_null_lists"]
                .as_array()
                .cloned()
                .unwrap_or_default()
            {
                row[name.as_str().unwrap()] = Value::Null;
            }
            for column in &times {
                let time = &mut row[column["name"].as_str().unwrap()];
                *time = time.to_string().replace('.', "").parse().unwrap();
            }
        }
        rows
    }
}
