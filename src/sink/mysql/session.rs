//! The connection: its settings, its transaction and its locks.

use std::sync::Arc;
use std::time::Duration;

use mysql_async::prelude::Queryable;
use mysql_async::{Conn, DriverError, Error as Client, Opts, OptsBuilder, SslOpts, Value};
use tokio::sync::{Mutex, OwnedMutexGuard};
use tokio::task::JoinSet;

use super::errors::{DENIED, classify};
use super::sql::{list, literal};
use crate::model::{Error, Result, digest, printable};

pub const TIMEOUT: Duration = Duration::from_secs(120);
/// For statements that go through a whole table. Keepalives notice a peer that has gone.
pub const SCAN_TIMEOUT: Duration = Duration::from_secs(24 * 3600);

/// Nothing is cut, rounded or hidden, whatever the server's defaults. Readers queue behind DDL that
/// waits for a lock, so it gives up soon.
const SETTINGS: &str = "SET NAMES utf8mb4, autocommit = 1, completion_type = 0, time_zone = '+00:00',
    sql_mode = 'STRICT_ALL_TABLES,NO_ENGINE_SUBSTITUTION,NO_AUTO_VALUE_ON_ZERO', unique_checks = 1,
    sql_safe_updates = 0, sql_big_selects = 1, sql_select_limit = 18446744073709551615, lock_wait_timeout = 3";

/// A row as the server spells it; `None` is NULL.
pub type Cells = Vec<Option<Vec<u8>>>;

pub struct Session {
    conn: Arc<Mutex<Conn>>,
    /// At most one packet of statements, which the server runs while the next is made.
    queued: JoinSet<Result<()>>,
    /// Of a queued statement. Every call repeats it until the rollback, so no commit can pass it.
    failure: Option<Error>,
    address: String,
    in_transaction: bool,
    /// The transaction has rows of a block, which only a checkpoint may commit.
    pub holds_block: bool,
    /// Those to release when the transaction ends, as literals.
    locks: Vec<String>,
    /// The secret's, which holds graphtap's own tables.
    pub database: String,
    /// Of that database on this server.
    pub identity: String,
    pub is_mariadb: bool,
    /// Of a statement.
    pub max_bytes: usize,
}

pub fn text(cell: &Option<Vec<u8>>) -> String {
    String::from_utf8_lossy(cell.as_deref().unwrap_or_default()).into()
}

/// The name of a lock, which the whole server shares, as a literal.
pub fn lock_name(parts: &[&str]) -> String {
    literal(&format!("graphtap {}", digest(parts, 40)))
}

impl Session {
    pub async fn open(options: Opts) -> Result<Self> {
        let address = format!("{}:{}", options.ip_or_hostname(), options.tcp_port());
        let database = options.db_name().unwrap_or_default().to_owned();
        let conn = within(&address, Duration::from_secs(30), connect(options)).await?;
        let mut session = Self {
            conn: Arc::new(Mutex::new(conn)),
            queued: JoinSet::new(),
            failure: None,
            address,
            in_transaction: false,
            holds_block: false,
            locks: Vec::new(),
            database,
            identity: String::new(),
            is_mariadb: false,
            max_bytes: 0,
        };
        session.run(SETTINGS, TIMEOUT).await?;
        // Takes no gap locks, which would stall other writers.
        let isolation = "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED";
        session.run(isolation, TIMEOUT).await?;
        let about = "SELECT VERSION(), @@max_allowed_packet, @@hostname, @@port, DATABASE()";
        if let [version, packet, place @ ..] = &session.rows(about).await?.concat()[..] {
            session.is_mariadb = version.contains("MariaDB");
            session.max_bytes = packet.parse::<usize>().unwrap_or(0).saturating_sub(1024);
            session.identity = place.join(" ");
        }
        let no_timeout = match session.is_mariadb {
            true => "SET max_statement_time = 0",
            false => "SET max_execution_time = 0",
        };
        session.run(no_timeout, TIMEOUT).await?;
        Ok(session)
    }

    /// Tells `a` from `A`, and from `a `.
    pub fn exact_collation(&self) -> &'static str {
        match self.is_mariadb {
            true => "utf8mb4_nopad_bin",
            false => "utf8mb4_0900_bin",
        }
    }

    /// Waits for the queued statement.
    pub async fn settle(&mut self) -> Result<()> {
        if let Some(ended) = self.queued.join_next().await {
            let panicked = |error| Err(Error::definite(format!("a statement failed: {error}")));
            self.failure = ended.unwrap_or_else(panicked).err();
        }
        self.failure.clone().map_or(Ok(()), Err)
    }

    async fn conn(&mut self) -> Result<OwnedMutexGuard<Conn>> {
        self.settle().await?;
        Ok(self.conn.clone().lock_owned().await)
    }

    /// Returns how many rows it changed.
    pub async fn run(&mut self, sql: &str, limit: Duration) -> Result<u64> {
        let mut conn = self.conn().await?;
        within(&self.address, limit, conn.query_drop(sql)).await?;
        Ok(conn.affected_rows())
    }

    async fn begin(&mut self) -> Result<()> {
        if !self.in_transaction {
            self.run("START TRANSACTION", TIMEOUT).await?;
            self.in_transaction = true;
        }
        Ok(())
    }

    /// Runs it in the open transaction, or a new one.
    pub async fn change(&mut self, sql: &str, limit: Duration) -> Result<u64> {
        self.begin().await?;
        self.run(sql, limit).await
    }

    /// Starts a [`change`](Self::change), and leaves its error to the next call.
    pub async fn queue(&mut self, sql: String) -> Result<()> {
        self.begin().await?;
        let (mut conn, address) = (self.conn().await?, self.address.clone());
        self.queued
            .spawn(async move { within(&address, TIMEOUT, conn.query_drop(sql)).await });
        Ok(())
    }

    /// Runs DDL, which first commits the open transaction.
    pub async fn define(&mut self, sql: &str) -> Result<()> {
        if self.holds_block {
            return Err(Error::transient(
                "a table must be set up in the middle of a block",
            ));
        }
        self.run(sql, SCAN_TIMEOUT).await?;
        self.in_transaction = false;
        Ok(())
    }

    pub async fn begin_snapshot(&mut self) -> Result<()> {
        self.run("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ", TIMEOUT)
            .await?;
        self.run(
            "START TRANSACTION WITH CONSISTENT SNAPSHOT, READ ONLY",
            TIMEOUT,
        )
        .await?;
        self.in_transaction = true;
        Ok(())
    }

    pub async fn commit(&mut self) -> Result<()> {
        self.end("COMMIT").await
    }

    pub async fn rollback(&mut self) -> Result<()> {
        self.queued.join_next().await;
        self.failure = None;
        self.end("ROLLBACK").await
    }

    async fn end(&mut self, how: &str) -> Result<()> {
        self.holds_block = false;
        if std::mem::take(&mut self.in_transaction) {
            self.run(how, SCAN_TIMEOUT).await?;
        }
        let releases = list(
            self.locks
                .drain(..)
                .map(|name| format!("RELEASE_LOCK({name})")),
        );
        if !releases.is_empty() {
            self.run(&format!("DO {releases}"), TIMEOUT).await?;
        }
        Ok(())
    }

    /// Holds the lock as long as the connection lasts.
    pub async fn try_lock(&mut self, name: &str, seconds: u32) -> Result<bool> {
        let sql = format!("SELECT GET_LOCK({name}, {seconds})");
        Ok(self.rows(&sql).await?.concat() == ["1"])
    }

    /// Holds the lock until `commit` or `rollback`, whatever DDL commits meanwhile.
    pub async fn lock(&mut self, name: String) -> Result<()> {
        if !self.locks.contains(&name) {
            if !self.try_lock(&name, 30).await? {
                return Err(Error::transient("another pipeline is setting it up"));
            }
            self.locks.push(name);
        }
        Ok(())
    }

    /// Streams a result of any size.
    pub async fn for_each(
        &mut self,
        sql: &str,
        limit: Duration,
        mut take: impl FnMut(Cells) -> Result<()> + Send,
    ) -> Result<()> {
        let mut conn = self.conn().await?;
        let mut result = within(&self.address, limit, conn.query_iter(sql)).await?;
        while let Some(row) = within(&self.address, limit, result.next()).await? {
            let cell = |value| match value {
                Some(Value::Bytes(bytes)) => Some(bytes),
                _ => None,
            };
            take(row.unwrap_raw().into_iter().map(cell).collect())?;
        }
        Ok(())
    }

    /// A small result, in which NULL is the empty text.
    pub async fn rows(&mut self, sql: &str) -> Result<Vec<Vec<String>>> {
        let mut rows = Vec::new();
        let take = |cells: Cells| {
            rows.push(cells.iter().map(text).collect());
            Ok(())
        };
        self.for_each(sql, TIMEOUT, take).await?;
        Ok(rows)
    }

    /// Fails if the user lacks a privilege for the statement, which is only prepared.
    pub async fn may(&mut self, sql: &str) -> Result<()> {
        let mut conn = self.conn().await?;
        let prepared = async {
            match conn.prep(sql).await {
                Ok(statement) => conn.close(statement).await,
                Err(mysql_async::Error::Server(error)) if !DENIED.contains(&error.code) => Ok(()),
                Err(error) => Err(error),
            }
        };
        within(&self.address, TIMEOUT, prepared).await
    }
}

/// TLS without a check of the certificate is only preferred, and not required.
async fn connect(options: Opts) -> mysql_async::Result<Conn> {
    let is_optional = options
        .ssl_opts()
        .is_some_and(SslOpts::accept_invalid_certs);
    match Conn::new(options.clone()).await {
        Err(Client::Driver(DriverError::NoClientSslFlagFromServer)) if is_optional => {
            Conn::new(OptsBuilder::from_opts(options).ssl_opts(None)).await
        }
        result => result,
    }
}

async fn within<T>(
    address: &str,
    limit: Duration,
    call: impl Future<Output = mysql_async::Result<T>>,
) -> Result<T> {
    let result = match tokio::time::timeout(limit, call).await {
        Ok(result) => result.map_err(|error| classify(&error)),
        Err(_) => Err(Error::transient("it does not answer")),
    };
    result.map_err(|error| error.at(format_args!("MySQL at {}", printable(address))))
}
