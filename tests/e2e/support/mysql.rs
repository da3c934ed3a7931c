//! A real MySQL and a real MariaDB, each read through its own command-line client.

use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};

use serde_json::Value;
use tempfile::TempDir;

use super::process::tool;
use super::relay::{forward, listen};
use super::{Process, free_port, install, pipeline_to, script, temp_dir};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Flavor {
    MySql,
    MariaDb,
}

struct Server {
    flavor: Flavor,
    port: u16,
    dir: TempDir,
}

static MYSQL: LazyLock<(Server, Process)> = LazyLock::new(|| Server::start(Flavor::MySql, "mysql"));
static MARIADB: LazyLock<(Server, Process)> =
    LazyLock::new(|| Server::start(Flavor::MariaDb, "mariadb"));

impl Server {
    fn start(flavor: Flavor, name: &str) -> (Self, Process) {
        install("mysql");
        let (port, dir) = (free_port(), temp_dir());
        let mut command = script("services/mysql");
        let mut process = Process::spawn(
            name,
            command.arg(dir.path()).args([&port.to_string(), name]),
        );
        let server = Self { flavor, port, dir };
        process.until("it is ready", || server.query("mysql", "SELECT 1").is_ok());
        (server, process)
    }

    fn query(&self, database: &str, sql: &str) -> Result<Vec<String>, String> {
        let mut client = match self.flavor {
            Flavor::MySql => tool("mysql/bin/mysql"),
            Flavor::MariaDb => Command::new("mariadb"),
        };
        let output = client
            .args([
                "--no-defaults",
                "--default-character-set=utf8mb4",
                "-uroot",
                "-BNr",
                "-S",
            ])
            .arg(self.dir.path().join("socket"))
            .args([database, "-e", sql])
            .output()
            .unwrap();
        match output.status.success() {
            true => Ok(String::from_utf8_lossy(&output.stdout)
                .lines()
                .map(String::from)
                .collect()),
            false => Err(String::from_utf8_lossy(&output.stderr).into()),
        }
    }
}

/// A database of the test's own, and a user of the same name with the documented privileges.
pub struct MySql {
    server: &'static Server,
    pub port: u16,
    pub database: String,
}

impl MySql {
    pub fn new(flavor: Flavor) -> Self {
        static DATABASES: AtomicU32 = AtomicU32::new(0);
        let server = match flavor {
            Flavor::MySql => &MYSQL.0,
            Flavor::MariaDb => &MARIADB.0,
        };
        let database = format!("test{}", DATABASES.fetch_add(1, Ordering::Relaxed));
        let setup =
            "CREATE DATABASE DB CHARACTER SET utf8mb4; CREATE USER DB IDENTIFIED BY 'secret';
            GRANT SELECT, INSERT, UPDATE, DELETE, CREATE, ALTER, DROP, TRIGGER ON DB.* TO DB;
            GRANT PROCESS ON *.* TO DB";
        server
            .query("mysql", &setup.replace("DB", &database))
            .unwrap();
        Self {
            server,
            port: server.port,
            database,
        }
    }

    pub fn url(&self) -> String {
        self.url_on(self.port)
    }

    pub fn url_on(&self, port: u16) -> String {
        format!("mysql://{0}:secret@127.0.0.1:{port}/{0}", self.database)
    }

    /// A way to the server, whose greeting there offers no TLS.
    pub fn port_without_tls(&self) -> u16 {
        let target = self.port;
        listen(move |client| {
            let mut is_greeting = true;
            forward(client, target, |reply| {
                if std::mem::take(&mut is_greeting) {
                    // The flags follow the header, the version, an id, a salt and a filler.
                    let version = reply[4..].iter().position(|&byte| byte == 0).unwrap();
                    reply[4 + version + 15] &= !0x08;
                }
            });
        })
    }

    pub fn authority(&self) -> PathBuf {
        self.server.dir.path().join("ca.pem")
    }

    /// As [`pipeline_to`], to the database in the secret `MYSQL`.
    pub fn pipeline(&self, more_keys: &str, latest: &[&str], history: &[&str]) -> String {
        let schema = &self.database;
        let keys = format!(
            "type: mysql, schema: {schema}, table: STREAM, secret_name: MYSQL, {more_keys}"
        );
        pipeline_to(&keys, latest, history)
    }

    /// As root. Gives a line for each row, with tabs between its values.
    pub fn try_run(&self, sql: &str) -> Result<Vec<String>, String> {
        self.server.query(&self.database, sql)
    }

    #[track_caller]
    pub fn run(&self, sql: &str) -> Vec<String> {
        self.try_run(sql).unwrap()
    }

    /// The rows in GraphQL's spelling, or nothing if there is no such table.
    pub fn state(&self, table: &str) -> Vec<Value> {
        let columns = self.try_run(&format!("SHOW COLUMNS FROM `{table}`"));
        let members = Vec::from_iter(columns.iter().flatten().map(|line| {
            let [name, ty, ..] = Vec::from_iter(line.split('\t'))[..] else {
                unreachable!()
            };
            let value = match ty {
                "datetime(6)" => format!("TIMESTAMPDIFF(MICROSECOND, '1970-01-01', `{name}`)"),
                _ if ty.contains("blob") || ty.contains("binary") => {
                    format!("CONCAT('0x', LOWER(HEX(`{name}`)))")
                }
                _ => format!("`{name}`"),
            };
            format!("'{name}', CAST({value} AS CHAR)")
        }));
        let rows = self.try_run(&format!(
            "SELECT JSON_OBJECT({}) FROM `{table}`",
            members.join(", ")
        ));
        rows.iter()
            .flatten()
            .map(|row| row.parse().unwrap())
            .collect()
    }
}
