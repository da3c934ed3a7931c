//! One connection whose statements are sent without waiting for the ones before them.
//!
//! Postgres runs them in order, and a failure aborts the transaction, so nothing after a failed
//! statement takes effect. The failure comes out of whichever call next waits.

use std::collections::{HashMap, VecDeque};
use std::pin::Pin;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::{BoxFuture, MaybeDone, maybe_done};
use futures_util::{FutureExt, SinkExt, poll};
use tokio_postgres::error::SqlState;
use tokio_postgres::types::ToSql;
use tokio_postgres::{Client, CopyInSink, Row, Statement};

use crate::database::{Database, classify};
use crate::model::{Error, Result};

pub type Params<'a> = &'a [&'a (dyn ToSql + Sync)];
type Reply = BoxFuture<'static, Result<(), tokio_postgres::Error>>;

const MAX_QUEUED_BYTES: usize = 4 << 20;
const MAX_QUEUED_STATEMENTS: usize = 256;

/// - Read-only by default, so that a write whose `BEGIN` was cancelled cannot commit by itself.
/// - `work_mem` keeps a batch's `unnest` off the disk.
/// - Keepalives make the server free the pipeline's lock when this host vanishes.
const SETTINGS: &str = "
    set default_transaction_read_only = on;
    set client_min_messages = warning;
    set tcp_keepalives_idle = 20;
    set tcp_keepalives_interval = 5;
    set tcp_keepalives_count = 4;
    select set_config('work_mem', '32MB', false)
     where pg_size_bytes(current_setting('work_mem')) < pg_size_bytes('32MB');
    select set_config('synchronous_commit', 'on', false)
     where current_setting('synchronous_commit') = 'off'";

const COPY_HEADER: &[u8] = b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0";
const COPY_TRAILER: &[u8] = b"\xff\xff";

struct Queued {
    place: Arc<str>,
    bytes: usize,
    reply: MaybeDone<Reply>,
}

struct OpenCopy {
    place: Arc<str>,
    sql: String,
    stream: Pin<Box<CopyInSink<Bytes>>>,
}

pub struct Session {
    client: Arc<Client>,
    statements: HashMap<String, Statement>,
    queued: VecDeque<Queued>,
    queued_bytes: usize,
    copy: Option<OpenCopy>,
    in_transaction: bool,
}

impl Session {
    pub async fn open(database: &Database) -> Result<Self> {
        let client = database.connect().await?;
        client.batch_execute(SETTINGS).await.map_err(explain)?;
        Ok(Self {
            client,
            statements: HashMap::new(),
            queued: VecDeque::new(),
            queued_bytes: 0,
            copy: None,
            in_transaction: false,
        })
    }

    pub fn in_transaction(&self) -> bool {
        self.in_transaction
    }

    /// Sends the request that `send` makes, in the open transaction or a new one.
    pub async fn queue<F, T>(
        &mut self,
        place: &Arc<str>,
        bytes: usize,
        send: impl FnOnce(Arc<Client>) -> F,
    ) -> Result<()>
    where
        F: Future<Output = Result<T, tokio_postgres::Error>> + Send + 'static,
    {
        self.begin().await;
        self.end_copy().await?;
        while self.queued_bytes > MAX_QUEUED_BYTES || self.queued.len() > MAX_QUEUED_STATEMENTS {
            self.wait_for_oldest().await?;
        }
        let reply = send(self.client.clone()).map(|reply| reply.map(drop));
        self.push(place.clone(), bytes, reply.boxed()).await;
        // A request that failed before it was sent has not aborted the transaction, so a COMMIT
        // must never be queued behind it.
        let last = self.queued.back().map(|last| &last.reply);
        if matches!(last, Some(MaybeDone::Done(Err(_)))) {
            self.drain().await?;
        }
        Ok(())
    }

    /// A request is sent when its future is first polled.
    async fn push(&mut self, place: Arc<str>, bytes: usize, reply: Reply) {
        let mut reply = maybe_done(reply);
        let _ = poll!(&mut reply);
        self.queued_bytes += bytes;
        self.queued.push_back(Queued {
            place,
            bytes,
            reply,
        });
    }

    async fn push_sql(&mut self, sql: &'static str) {
        let client = self.client.clone();
        let reply = async move { client.batch_execute(sql).await };
        self.push("the transaction".into(), 0, reply.boxed()).await;
    }

    pub async fn begin(&mut self) {
        if !std::mem::replace(&mut self.in_transaction, true) {
            self.push_sql("begin read write").await;
        }
    }

    pub async fn commit(&mut self, durable: bool) -> Result<()> {
        self.end_copy().await?;
        if std::mem::take(&mut self.in_transaction) {
            let quick = "set local synchronous_commit = off; commit";
            self.push_sql(if durable { "commit" } else { quick }).await;
        }
        self.drain().await
    }

    async fn wait_for_oldest(&mut self) -> Result<()> {
        let Some(mut oldest) = self.queued.pop_front() else {
            return Ok(());
        };
        self.queued_bytes -= oldest.bytes;
        (&mut oldest.reply).await;
        match oldest.reply {
            MaybeDone::Done(Err(error)) => Err(explain(error).at(oldest.place)),
            _ => Ok(()),
        }
    }

    async fn drain(&mut self) -> Result<()> {
        self.end_copy().await?;
        while !self.queued.is_empty() {
            self.wait_for_oldest().await?;
        }
        Ok(())
    }

    /// Sends binary tuples, going on with the open `COPY` if it is the same one.
    pub async fn copy(&mut self, place: &Arc<str>, sql: &str, tuples: Bytes) -> Result<()> {
        let failed = |error| explain(error).at(place);
        let mut copy = match self.copy.take_if(|copy| copy.sql == sql) {
            Some(copy) => copy,
            None => {
                self.begin().await;
                self.drain().await?;
                let mut stream = Box::pin(self.client.copy_in(sql).await.map_err(failed)?);
                stream.feed(COPY_HEADER.into()).await.map_err(failed)?;
                let (place, sql) = (place.clone(), sql.to_owned());
                OpenCopy { place, sql, stream }
            }
        };
        copy.stream.feed(tuples).await.map_err(failed)?;
        self.copy = Some(copy);
        Ok(())
    }

    async fn end_copy(&mut self) -> Result<()> {
        let Some(mut copy) = self.copy.take() else {
            return Ok(());
        };
        let failed = |error: tokio_postgres::Error| match error.code() {
            // The load starts again, through a staging table.
            Some(&SqlState::UNIQUE_VIOLATION) => {
                Error::transient("the table gained a key during its load").at(&copy.place)
            }
            _ => explain(error).at(&copy.place),
        };
        let trailer = COPY_TRAILER.into();
        copy.stream.feed(trailer).await.map_err(failed)?;
        copy.stream.as_mut().finish().await.map_err(failed)?;
        Ok(())
    }

    pub async fn prepare(&mut self, sql: &str) -> Result<Statement> {
        self.drain().await?;
        self.client.prepare(sql).await.map_err(explain)
    }

    /// Prepares on first use, so `sql` should not vary.
    pub async fn statement(&mut self, sql: &str) -> Result<Statement> {
        if let Some(statement) = self.statements.get(sql) {
            return Ok(statement.clone());
        }
        let statement = self.prepare(sql).await?;
        self.statements.insert(sql.to_owned(), statement.clone());
        Ok(statement)
    }

    pub async fn query(&mut self, sql: &str, params: Params<'_>) -> Result<Vec<Row>> {
        let statement = self.statement(sql).await?;
        self.drain().await?;
        self.client.query(&statement, params).await.map_err(explain)
    }

    /// The answer of a query that gives one boolean.
    pub async fn ask(&mut self, sql: &str, params: Params<'_>) -> Result<bool> {
        let rows = self.query(sql, params).await?;
        Ok(rows.first().is_some_and(|row| row.get(0)))
    }

    /// Whether `select` finds a row.
    pub async fn exists(&mut self, select: &str) -> Result<bool> {
        self.drain().await?;
        let sql = format!("{select} limit 1");
        let rows = self.client.query_typed(&sql, &[]).await;
        Ok(!rows.map_err(explain)?.is_empty())
    }

    /// Runs one statement in the open transaction or a new one, and counts the rows it changed.
    pub async fn execute(&mut self, sql: &str) -> Result<u64> {
        self.begin().await;
        self.drain().await?;
        self.client.execute_typed(sql, &[]).await.map_err(explain)
    }

    /// Makes a request whose failure leaves an open transaction usable.
    pub async fn attempt<T, F>(
        &mut self,
        send: impl FnOnce(Arc<Client>) -> F,
    ) -> Result<Result<T, tokio_postgres::Error>>
    where
        F: Future<Output = Result<T, tokio_postgres::Error>>,
    {
        self.drain().await?;
        if !self.in_transaction {
            return Ok(send(self.client.clone()).await);
        }
        self.execute("savepoint attempt").await?;
        let result = send(self.client.clone()).await;
        if result.is_err() {
            self.execute("rollback to attempt").await?;
        }
        self.execute("release attempt").await?;
        Ok(result)
    }

    /// Holds a lock on `name` until the transaction ends.
    pub async fn lock(&mut self, name: &str) -> Result<()> {
        self.begin().await;
        let sql = "select pg_advisory_xact_lock(hashtextextended('graphtap sink ' || $1, 0))";
        self.query(sql, &[&name]).await.map(drop)
    }
}

/// Adds to [`classify`] what a new connection cures, because it looks at the tables afresh.
pub fn explain(error: tokio_postgres::Error) -> Error {
    const CHANGED_UNDER_US: [SqlState; 6] = [
        SqlState::UNDEFINED_TABLE,
        SqlState::UNDEFINED_COLUMN,
        SqlState::INVALID_SCHEMA_NAME,
        SqlState::INVALID_COLUMN_REFERENCE,
        SqlState::DUPLICATE_SCHEMA,
        SqlState::DUPLICATE_TABLE,
    ];
    let Some(cause) = error.as_db_error() else {
        return classify(error);
    };
    match (cause.schema(), cause.table(), cause.column()) {
        (Some("graphtap"), Some("checkpoints"), Some("sequence")) => {
            Error::transient("something else has changed this pipeline's checkpoint")
        }
        (Some("pg_catalog"), ..) if *cause.code() == SqlState::UNIQUE_VIOLATION => {
            Error::transient("something else is creating the same schema or table")
        }
        _ if CHANGED_UNDER_US.contains(cause.code()) => Error::transient(classify(error).message),
        _ => classify(error),
    }
}
