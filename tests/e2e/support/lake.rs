//! Reads a file sink's output with DuckDB, pyarrow and the queries of `docs/file.md`.

use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use super::install;
use super::manual::examples;
use super::process::{stdout_of, tool};

const HEADING: &str = "Reading the current state";
/// Prints `rows` in GraphQL's spelling.
const PRINT_ROWS: &str = "
import calendar, json
micros = lambda time: calendar.timegm(time.utctimetuple()) * 10**6 + time.microsecond
print(json.dumps(rows, default=lambda v: '0x' + v.hex() if isinstance(v, bytes) else str(micros(v))))";

/// The query's rows, in GraphQL's spelling.
pub fn duckdb(sql: &str) -> Vec<Value> {
    install("duckdb");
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
        let sql = &examples("file.md", HEADING, "sql")[n];
        sql.trim().replace("lake/account", self.0.to_str().unwrap())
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
        install("pyarrow");
        let program = program.replace("lake/account", self.0.to_str().unwrap()) + PRINT_ROWS;
        serde_json::from_str(&stdout_of(
            tool("pyarrow/bin/python").args(["-c", &program]),
        ))
        .unwrap()
    }

    pub fn pyarrow_state(&self) -> Vec<Value> {
        self.pyarrow(&examples("file.md", HEADING, "python")[0])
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
