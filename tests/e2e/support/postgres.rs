//! A throw-away Postgres cluster, and queries on its databases.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use postgres::{Client, NoTls, SimpleQueryMessage};
use tempfile::TempDir;

use super::process::stdout_of;
use super::{Process, Proxy, free_port, install, script, temp_dir};

pub fn ident(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

pub fn literal(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

pub struct Postgres {
    pub port: u16,
    /// `NAME=VALUE`. Changes take effect at the next start.
    pub settings: Vec<String>,
    /// In place of the one that the whole suite runs on.
    version: Option<&'static str>,
    process: Option<Process>,
    dir: TempDir,
}

impl Postgres {
    pub fn start() -> Self {
        Self::with(&[])
    }

    /// With settings such as `wal_level=replica`.
    pub fn with(settings: &[&str]) -> Self {
        install("postgres");
        let mut postgres = Self::stopped(None, settings);
        postgres.resume();
        postgres
    }

    /// For what only some major version has.
    pub fn of_version(version: &'static str) -> Self {
        stdout_of(
            script("install")
                .arg("postgres")
                .env("GRAPHTAP_PG", version),
        );
        let mut postgres = Self::stopped(Some(version), &[]);
        postgres.resume();
        postgres
    }

    fn stopped(version: Option<&'static str>, settings: &[&str]) -> Self {
        Self {
            port: free_port(),
            settings: settings.iter().map(|setting| setting.to_string()).collect(),
            version,
            process: None,
            dir: temp_dir(),
        }
    }

    /// A streaming standby, through the physical slot `standby`. It starts with no slots of its own.
    pub fn standby(&mut self, settings: &[&str]) -> Self {
        let primary = format!(
            "primary_conninfo=host=127.0.0.1 port={} user=postgres dbname=postgres",
            self.port
        );
        let settings = [settings, &[&primary, "primary_slot_name=standby"]].concat();
        let mut standby = Self::stopped(self.version, &settings);
        self.db("postgres")
            .run("select pg_create_physical_replication_slot('standby', true)");
        let data = standby.data_dir();
        copy(&self.backup().path().join("data"), &data);
        std::fs::remove_dir_all(data.join("pg_replslot")).unwrap();
        std::fs::create_dir(data.join("pg_replslot")).unwrap();
        std::fs::write(data.join("standby.signal"), "").unwrap();
        standby.resume();
        standby
    }

    /// Crashes, and gives its address to the standby, which is not yet promoted.
    pub fn give_address_to(&mut self, mut standby: Self) {
        self.crash();
        self.restore(&standby.backup());
    }

    pub fn fail_over_to(&mut self, standby: Self) {
        self.give_address_to(standby);
        self.db("postgres").run("select pg_promote()");
    }

    /// Takes only TLS with SCRAM over TCP.
    pub fn with_tls() -> Self {
        Self::with(&["--tls"])
    }

    /// The authority behind the certificate of [`Self::with_tls`].
    pub fn ca_file(&self) -> PathBuf {
        self.dir.path().join("ca.pem")
    }

    pub fn data_dir(&self) -> PathBuf {
        self.dir.path().join("data")
    }

    /// Creates a database.
    pub fn database(&self, name: &str) -> Db {
        self.db("postgres")
            .run(&format!("create database {}", ident(name)));
        self.db(name)
    }

    /// A database that exists.
    pub fn db(&self, name: &str) -> Db {
        Db {
            name: name.into(),
            port: self.port,
            socket: self.dir.path().into(),
            idle: Arc::default(),
        }
    }

    /// Creates a role that can log in, with options such as `replication in role graph`.
    pub fn role(&self, name: &str, options: &str) {
        self.db("postgres").run(&format!(
            "create role {name} login password '{name}-password' {options}"
        ));
    }

    /// A fast shutdown, waited for.
    #[track_caller]
    pub fn stop(&mut self) {
        self.end("INT");
    }

    /// Ends without a checkpoint, so the next start recovers.
    pub fn crash(&mut self) {
        self.end("QUIT");
    }

    #[track_caller]
    fn end(&mut self, signal: &str) {
        if let Some(process) = &mut self.process {
            process.signal(signal);
            process.wait();
        }
    }

    /// Starts again, on the same port, after `stop` or `crash`.
    pub fn resume(&mut self) {
        let mut command = script("services/postgres");
        command
            .arg(self.dir.path())
            .arg(self.port.to_string())
            .args(&self.settings)
            .envs(self.version.map(|version| ("GRAPHTAP_PG", version)));
        let db = self.db("postgres");
        let process = self
            .process
            .insert(Process::spawn("Postgres", &mut command));
        process.until("Postgres is up", || db.try_rows("select").is_ok());
    }

    pub fn restart(&mut self) {
        self.stop();
        self.resume();
    }

    /// A copy of the whole cluster, slots included. It is stopped meanwhile.
    pub fn backup(&mut self) -> TempDir {
        let backup = temp_dir();
        self.stop();
        copy(&self.data_dir(), &backup.path().join("data"));
        self.resume();
        backup
    }

    pub fn restore(&mut self, backup: &TempDir) {
        self.crash();
        std::fs::remove_dir_all(self.data_dir()).unwrap();
        copy(&backup.path().join("data"), &self.data_dir());
        self.resume();
    }

    /// The server's log since it last started.
    pub fn log(&self) -> String {
        self.process
            .as_ref()
            .map(Process::stderr)
            .unwrap_or_default()
    }
}

fn copy(from: &Path, to: &Path) {
    stdout_of(Command::new("cp").arg("-a").args([from, to]));
}

impl Drop for Postgres {
    fn drop(&mut self) {
        // SIGKILL would leak its shared memory.
        self.crash();
    }
}

/// One database. Queries run as the superuser, under the application name `harness`, and survive
/// restarts of the server. Several statements in one call are one transaction.
#[derive(Clone)]
pub struct Db {
    pub name: String,
    pub port: u16,
    socket: PathBuf,
    idle: Arc<Mutex<Vec<Client>>>,
}

impl Db {
    pub fn url(&self) -> String {
        self.url_at(self.port)
    }

    /// For a role made by [`Postgres::role`].
    pub fn url_as(&self, role: &str) -> String {
        format!(
            "postgres://{role}:{role}-password@127.0.0.1:{}/{}",
            self.port, self.name
        )
    }

    pub fn url_via(&self, proxy: &Proxy) -> String {
        self.url_at(proxy.port)
    }

    fn url_at(&self, port: u16) -> String {
        format!(
            "postgres://postgres:postgres@127.0.0.1:{port}/{}",
            self.name
        )
    }

    /// A connection of the caller's own, as for holding a transaction or a lock.
    pub fn client(&self) -> Client {
        self.connect().unwrap()
    }

    fn connect(&self) -> Result<Client, postgres::Error> {
        let mut config = Client::configure();
        config
            .host_path(&self.socket)
            .port(self.port)
            .user("postgres")
            .dbname(&self.name);
        // Tests give databases and roles odd defaults, which must not change what is read here.
        // Polling for what is not there yet must not fill the server's log.
        config.options(
            "-c DateStyle=ISO,YMD -c TimeZone=UTC -c bytea_output=hex -c statement_timeout=0 \
             -c log_min_messages=fatal",
        );
        config.application_name("harness").connect(NoTls)
    }

    /// Closes the idle connections, as before dropping the database.
    pub fn disconnect(&self) {
        self.idle.lock().unwrap().clear();
    }

    pub fn try_rows(&self, sql: &str) -> Result<Vec<Vec<Option<String>>>, postgres::Error> {
        let idle = self.idle.lock().unwrap().pop();
        let alive = idle.and_then(|mut client| {
            client
                .is_valid(Duration::from_secs(30))
                .is_ok()
                .then_some(client)
        });
        let mut client = alive.map_or_else(|| self.connect(), Ok)?;
        let messages = client.simple_query(sql)?;
        self.idle.lock().unwrap().push(client);
        let rows = messages.iter().filter_map(|message| match message {
            SimpleQueryMessage::Row(row) => Some(
                (0..row.len())
                    .map(|i| row.get(i).map(String::from))
                    .collect(),
            ),
            _ => None,
        });
        Ok(rows.collect())
    }

    /// Every value as Postgres prints it.
    #[track_caller]
    pub fn rows(&self, sql: &str) -> Vec<Vec<Option<String>>> {
        match self.try_rows(sql) {
            Ok(rows) => rows,
            Err(error) => panic!("{error:?}\nin: {sql:.2000}"),
        }
    }

    #[track_caller]
    pub fn run(&self, sql: &str) {
        self.rows(sql);
    }

    /// The first column, with NULL as `NULL`.
    #[track_caller]
    pub fn column(&self, sql: &str) -> Vec<String> {
        self.rows(sql)
            .into_iter()
            .map(|mut row| row.remove(0).unwrap_or("NULL".into()))
            .collect()
    }

    /// The first column of the only row.
    #[track_caller]
    pub fn value(&self, sql: &str) -> String {
        let mut values = self.column(sql);
        assert_eq!(values.len(), 1, "rows from: {sql}");
        values.remove(0)
    }

    /// `count("account where balance > 0")`
    #[track_caller]
    pub fn count(&self, from: &str) -> usize {
        self.value(&format!("select count(*) from {from}"))
            .parse()
            .unwrap()
    }

    /// Whether `select from FROM` gives a row. An error, such as a table that is not there yet, is a no.
    pub fn has(&self, from: &str) -> bool {
        self.try_rows(&format!("select from {from} limit 1"))
            .is_ok_and(|rows| !rows.is_empty())
    }

    /// The lowest block that `graphtap.progress` shows for a deployment, once every row shows one.
    pub fn progress(&self, deployment: &str) -> Option<i32> {
        let sql = format!(
            "select min(block_number) from graphtap.progress where deployment = {} having every(block_number is not null)",
            literal(deployment)
        );
        self.try_rows(&sql).ok()?.pop()?.pop()??.parse().ok()
    }
}
