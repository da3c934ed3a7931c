//! The connection: its settings, its transaction and its locks.
//!
//! The protocol takes one packet at a time, but a packet may hold many statements, and the first
//! that fails ends it. So one whose answer is not needed waits, and goes with the next.

use std::sync::Arc;
use std::time::Duration;

use mysql_async::prelude::Queryable;
use mysql_async::{Conn, DriverError, Error as Client, Opts, OptsBuilder, SslOpts, Value};
use tokio::sync::{Mutex, OwnedMutexGuard};
use tokio::task::JoinSet;

use super::errors::{DENIED, classify};
use super::sql::literal;
use crate::model::{Error, Result, digest, printable};

pub const TIMEOUT: Duration = Duration::from_secs(120);
/// For statements that go through a whole table. Keepalives notice a peer that has gone.
pub const SCAN_TIMEOUT: Duration = Duration::from_secs(24 * 3600);

/// Nothing is cut, rounded or hidden, whatever the server's defaults. Readers queue behind DDL that
/// waits for a lock, so it gives up soon. MariaDB and MySQL each run one of the two comments.
/// `READ COMMITTED` takes no gap locks, which would stall other writers.
const SETTINGS: &str = "SET NAMES utf8mb4, autocommit = 1, completion_type = 0, time_zone = '+00:00',
    sql_mode = 'STRICT_ALL_TABLES,NO_ENGINE_SUBSTITUTION,NO_AUTO_VALUE_ON_ZERO', unique_checks = 1,
    sql_safe_updates = 0, sql_big_selects = 1, sql_select_limit = 18446744073709551615, lock_wait_timeout = 3
    /*M!100101 , max_statement_time = 0 */ /*!50708 , max_execution_time = 0 */;
    SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED";

/// A statement is copied to go with those that wait, unless they are more than this together.
const JOINED_BYTES: usize = 2 << 20;

/// A row as the server spells it; `None` is NULL.
pub type Cells = Vec<Option<Vec<u8>>>;

pub struct Session {
    conn: Arc<Mutex<Conn>>,
    /// Statements that go with the next.
    waiting: Vec<String>,
    /// At most one packet of statements, which the server runs while the next is made.
    queued: JoinSet<Result<()>>,
    /// Of a queued or waiting statement. Every call repeats it until the rollback, so no commit can pass it.
    failure: Option<Error>,
    address: String,
    in_transaction: bool,
    /// The transaction has rows of a block, which only a checkpoint may commit.
    pub holds_block: bool,
    /// Those to release when the transaction ends, as literals.
    locks: Vec<String>,
    /// The secret's, which holds graphtap's own tables.
    pub database: String,
    /// Those of them that have been found to exist.
    pub own_tables: Vec<String>,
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
            waiting: Vec::new(),
            queued: JoinSet::new(),
            failure: None,
            address,
            in_transaction: false,
            holds_block: false,
            locks: Vec::new(),
            database,
            own_tables: Vec::new(),
            identity: String::new(),
            is_mariadb: false,
            max_bytes: 0,
        };
        let about = "SELECT VERSION(), @@max_allowed_packet, @@hostname, @@port, DATABASE()";
        if let [version, packet, place @ ..] = &session
            .rows(&format!("{SETTINGS}; {about}"))
            .await?
            .concat()[..]
        {
            session.is_mariadb = version.contains("MariaDB");
            session.max_bytes = packet.parse::<usize>().unwrap_or(0).saturating_sub(1024);
            session.identity = place.join(" ");
        }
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

    /// The packet that ends with `sql`, and how many statements come before that.
    async fn packet(&mut self, mut sql: String) -> Result<(String, usize)> {
        let count = self.waiting.len();
        if count == 0 {
            return Ok((sql, 0));
        }
        let earlier = String::from_iter(self.waiting.drain(..).map(|sql| sql + ";"));
        if earlier.len() + sql.len() <= self.max_bytes.min(JOINED_BYTES) {
            sql.insert_str(0, &earlier);
            return Ok((sql, count));
        }
        let mut conn = self.conn().await?;
        self.failure = within(&self.address, TIMEOUT, conn.query_drop(earlier))
            .await
            .err();
        self.settle().await.map(|()| (sql, 0))
    }

    /// Streams the rows of statements, each with its statement's index. Returns how many rows the
    /// last one changed.
    async fn exchange(
        &mut self,
        sql: &str,
        limit: Duration,
        mut take: impl FnMut(usize, Cells) -> Result<()> + Send,
    ) -> Result<u64> {
        let (packet, earlier) = self.packet(sql.into()).await?;
        let (mut conn, address) = (self.conn().await?, &self.address);
        let exchange = async {
            let mut result = within(address, limit, conn.query_iter(packet)).await?;
            for index in 0_usize.. {
                while let Some(row) = within(address, limit, result.next()).await? {
                    let cell = |value| match value {
                        Some(Value::Bytes(bytes)) => Some(bytes),
                        _ => None,
                    };
                    let cells = row.unwrap_raw().into_iter().map(cell).collect();
                    take(index.saturating_sub(earlier), cells)?;
                }
                if result.is_empty() {
                    break;
                }
            }
            // A later statement's error looks like the end.
            within(address, limit, result.drop_result()).await
        };
        let outcome = exchange.await;
        self.failure = outcome.clone().err().filter(|_| earlier > 0);
        outcome.map(|()| conn.affected_rows())
    }

    /// Returns how many rows it changed.
    pub async fn run(&mut self, sql: &str, limit: Duration) -> Result<u64> {
        self.exchange(sql, limit, |_, _| Ok(())).await
    }

    fn begin(&mut self) {
        if !std::mem::replace(&mut self.in_transaction, true) {
            self.waiting.push("START TRANSACTION".into());
        }
    }

    /// Runs it in the open transaction, or a new one.
    pub async fn change(&mut self, sql: &str, limit: Duration) -> Result<u64> {
        self.begin();
        self.run(sql, limit).await
    }

    /// Leaves a short [`change`](Self::change), and its error, to the next call.
    pub async fn postpone(&mut self, sql: String) -> Result<()> {
        self.begin();
        let bytes = self.waiting.iter().chain([&sql]).map(|sql| sql.len() + 1);
        match bytes.sum::<usize>() < self.max_bytes.min(JOINED_BYTES) {
            true => self.waiting.push(sql),
            false => drop(self.run(&sql, TIMEOUT).await?),
        }
        Ok(())
    }

    /// Starts a [`change`](Self::change), and leaves its error to the next call.
    pub async fn queue(&mut self, sql: String) -> Result<()> {
        self.begin();
        let (packet, _) = self.packet(sql).await?;
        let (mut conn, address) = (self.conn().await?, self.address.clone());
        self.queued
            .spawn(async move { within(&address, TIMEOUT, conn.query_drop(packet)).await });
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

    pub fn begin_snapshot(&mut self) {
        let begin = [
            "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ",
            "START TRANSACTION WITH CONSISTENT SNAPSHOT, READ ONLY",
        ];
        self.waiting.extend(begin.map(String::from));
        self.in_transaction = true;
    }

    pub async fn commit(&mut self) -> Result<()> {
        self.end("COMMIT").await
    }

    pub async fn rollback(&mut self) -> Result<()> {
        self.queued.join_next().await;
        self.failure = None;
        self.waiting.clear();
        self.end("ROLLBACK").await
    }

    async fn end(&mut self, how: &str) -> Result<()> {
        self.holds_block = false;
        let releases = self
            .locks
            .iter()
            .map(|name| format!("; DO RELEASE_LOCK({name})"));
        if self.in_transaction || !self.locks.is_empty() {
            self.run(
                &format!("{how}{}", String::from_iter(releases)),
                SCAN_TIMEOUT,
            )
            .await?;
        }
        // After a failure both are still for the rollback to end.
        (self.in_transaction, self.locks) = (false, Vec::new());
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
        self.exchange(sql, limit, |_, cells| take(cells))
            .await
            .map(drop)
    }

    /// The small results of several statements, in one round trip. NULL is the empty text.
    pub async fn results<const N: usize>(
        &mut self,
        statements: [&str; N],
    ) -> Result<[Vec<Vec<String>>; N]> {
        let mut results = [const { Vec::new() }; N];
        let take = |index: usize, cells: Cells| {
            results[index.min(N - 1)].push(cells.iter().map(text).collect());
            Ok(())
        };
        self.exchange(&statements.join(";"), TIMEOUT, take).await?;
        Ok(results)
    }

    pub async fn rows(&mut self, sql: &str) -> Result<Vec<Vec<String>>> {
        self.results([sql]).await.map(|[rows]| rows)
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
