//! A real connection pooler in front of a [`Postgres`].

use postgres::{Client, NoTls};
use tempfile::TempDir;

use super::{Db, Postgres, Process, free_port, install, script, temp_dir};

pub struct PgBouncer {
    pub port: u16,
    process: Process,
    _dir: TempDir,
}

impl PgBouncer {
    /// In transaction mode.
    pub fn to(postgres: &Postgres) -> Self {
        Self::with(postgres, &[])
    }

    /// With settings such as `pool_mode=session` or `default_pool_size=1`.
    pub fn with(postgres: &Postgres, settings: &[&str]) -> Self {
        install("pgbouncer");
        let (port, dir) = (free_port(), temp_dir());
        let mut command = script("services/pgbouncer");
        command
            .arg(dir.path())
            .args([port, postgres.port].map(|port| port.to_string()))
            .args(settings);
        let mut process = Process::spawn("PgBouncer", &mut command);
        process.until_listening(port);
        Self {
            port,
            process,
            _dir: dir,
        }
    }

    /// The superuser's URL for a database, through the pooler.
    pub fn url(&self, db: &Db) -> String {
        format!(
            "postgres://postgres:postgres@127.0.0.1:{}/{}",
            self.port, db.name
        )
    }

    /// Another client of the same pool. Only `simple_query` and `batch_execute` suit transaction mode.
    pub fn client(&self, db: &Db) -> Client {
        Client::connect(&self.url(db), NoTls).unwrap()
    }

    pub fn log(&self) -> String {
        self.process.stderr()
    }
}
