//! One connection whose statements are sent without waiting for the ones before them.
//!
//! Postgres runs them in order, and a failure aborts the transaction, so nothing after a failed
//! statement takes effect. The failure comes out of whichever call next waits.
//!
//! Behind a pooler each transaction may get another server process, which other clients share. So
//! every statement is in a transaction, which makes its own settings and takes its own locks. Only
//! a direct connection keeps prepared statements.

use std::collections::{HashMap, VecDeque};
use std::pin::Pin;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use futures_util::future::{BoxFuture, MaybeDone, maybe_done, try_join};
use futures_util::{FutureExt, SinkExt, TryStreamExt, poll};
use serde::de::DeserializeOwned;
use tokio_postgres::error::SqlState;
use tokio_postgres::{Client, CopyInSink, Row, SimpleQueryMessage, Statement};

use super::errors::explain;
use super::request::{Param, Request};
use crate::database::{Database, column};
use crate::model::{Error, Result};

type Reply = BoxFuture<'static, Result<Vec<Row>, tokio_postgres::Error>>;

const MAX_QUEUED_BYTES: usize = 4 << 20;
const MAX_QUEUED_STATEMENTS: usize = 256;

/// The connection's pings keep the timeout away, so it ends only the transaction of a process that
/// is frozen or cut off.
const SETTINGS: &str =
    "set local idle_in_transaction_session_timeout = '30s'; set local graphtap.transaction = open";

/// A statement that is sent before `BEGIN` is answered must change nothing unless this holds: were
/// the `BEGIN` cancelled, it would commit by itself.
pub const IN_TRANSACTION: &str = "current_setting('graphtap.transaction', true) = 'open'";

/// The idle timeout does not count a `COPY`'s wait for data, so keepalives stand in for it.
const COPY_SETTINGS: &str = "set local tcp_keepalives_idle = 15; \
    set local tcp_keepalives_interval = 5; set local tcp_keepalives_count = 3";
const COPY_HEADER: &[u8] = b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0";
const COPY_TRAILER: &[u8] = b"\xff\xff";

const QUICK_COMMIT: &str = "set local synchronous_commit = off; commit";
const DURABLE_COMMIT: &str = "select set_config('synchronous_commit', 'on', true)
    where current_setting('synchronous_commit') = 'off'; commit";

struct Queued {
    place: Arc<str>,
    bytes: usize,
    unmet: Option<Error>,
    reply: MaybeDone<Reply>,
}

struct OpenCopy {
    place: Arc<str>,
    sql: String,
    stream: Pin<Box<CopyInSink<Bytes>>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Transaction {
    None,
    /// Its `BEGIN` has not been answered.
    Requested,
    Open,
}

pub struct Session {
    pub database: Database,
    client: Arc<Client>,
    settings: String,
    /// What a transaction that writes does after its settings.
    writer_setup: String,
    /// Each is set once the server has prepared it. `None` behind a pooler.
    statements: Option<HashMap<Arc<str>, Arc<OnceLock<Statement>>>>,
    /// What the next statements are about, for their errors.
    place: Arc<str>,
    queued: VecDeque<Queued>,
    queued_bytes: usize,
    copy: Option<OpenCopy>,
    transaction: Transaction,
}

impl Session {
    pub async fn open(database: &Database) -> Result<Self> {
        let connection = database.connect_stateless().await?;
        Ok(Self {
            database: database.clone(),
            client: connection.client,
            settings: format!("{}; {SETTINGS}", connection.transaction_settings),
            writer_setup: String::new(),
            statements: connection.direct.then(HashMap::new),
            place: "the database".into(),
            queued: VecDeque::new(),
            queued_bytes: 0,
            copy: None,
            transaction: Transaction::None,
        })
    }

    pub fn at(&mut self, place: impl Into<Arc<str>>) -> &mut Self {
        self.place = place.into();
        self
    }

    /// From now on every transaction that writes holds the advisory lock with this key, by which the next writer
    /// finds it, and checks deferrable constraints when it commits.
    pub fn become_writer(&mut self, lock: &str) {
        self.writer_setup =
            format!("set constraints all deferred; select pg_advisory_xact_lock({lock})");
    }

    /// A request is sent when its future is first polled.
    async fn push(&mut self, bytes: usize, unmet: Option<Error>, reply: Reply) -> Result<()> {
        let mut reply = maybe_done(reply);
        let _ = poll!(&mut reply);
        let unsent = matches!(reply, MaybeDone::Done(Err(_)));
        self.queued_bytes += bytes;
        self.queued.push_back(Queued {
            place: self.place.clone(),
            bytes,
            unmet,
            reply,
        });
        // It has not aborted the transaction, so a COMMIT must never be queued behind it.
        match unsent {
            true => self.drain().await,
            false => Ok(()),
        }
    }

    async fn push_sql(&mut self, sql: String) -> Result<()> {
        let (client, bytes) = (self.client.clone(), sql.len());
        let reply = async move { client.batch_execute(&sql).await.map(|()| Vec::new()) };
        self.push(bytes, None, reply.boxed()).await
    }

    async fn push_request(&mut self, request: Request) -> Result<()> {
        let (client, bytes) = (self.client.clone(), request.bytes());
        let known = self.statements.as_ref().and_then(|s| s.get(&request.sql));
        let statement = known
            .filter(|_| request.reused)
            .and_then(|s| s.get().cloned());
        let Request { sql, params, .. } = request;
        let reply = async move {
            let rows = match statement {
                Some(statement) => client.query_raw(&statement, params).await?,
                None => {
                    let typed = params.into_iter().map(|param| {
                        let ty = param.ty.clone();
                        (param, ty)
                    });
                    client.query_typed_raw(&sql, typed).await?
                }
            };
            rows.try_collect().await
        };
        self.push(bytes, request.unmet, reply.boxed()).await
    }

    async fn make_room(&mut self) -> Result<()> {
        self.end_copy().await?;
        while self.queued_bytes > MAX_QUEUED_BYTES || self.queued.len() > MAX_QUEUED_STATEMENTS {
            self.wait_for_oldest().await?;
        }
        Ok(())
    }

    /// Waits until the queue has room, and has the statement prepared if that is worth while. Until
    /// that is answered, the statement goes as text.
    async fn make_ready(&mut self, request: &Request) -> Result<()> {
        self.make_room().await?;
        let is_new =
            |known: &&mut HashMap<_, _>| request.reused && !known.contains_key(&request.sql);
        let Some(known) = self.statements.as_mut().filter(is_new) else {
            return Ok(());
        };
        let (client, sql) = (self.client.clone(), request.sql.clone());
        let prepared = known.entry(sql.clone()).or_default().clone();
        let types = Vec::from_iter(request.params.iter().map(|param| param.ty.clone()));
        let reply = async move {
            let statement = client.prepare_typed(&sql, &types).await?;
            prepared.get_or_init(|| statement);
            Ok(Vec::new())
        };
        self.push(request.sql.len(), None, reply.boxed()).await
    }

    /// Returns whether it began one. A plain `BEGIN` leaves a read-only database read-only.
    async fn begin(&mut self, writes: bool) -> Result<bool> {
        if self.transaction != Transaction::None {
            return Ok(false);
        }
        self.transaction = Transaction::Requested;
        let (settings, setup) = (
            &self.settings,
            if writes { &*self.writer_setup } else { "" },
        );
        let sql = format!("begin isolation level read committed; {settings}; {setup}");
        self.push_sql(sql).await.map(|()| true)
    }

    /// Begins a transaction whose reads all see one moment. `first` runs before that moment.
    pub async fn begin_snapshot(&mut self, first: &str) -> Result<()> {
        self.transaction = Transaction::Requested;
        let settings = &self.settings;
        let sql = format!("begin isolation level repeatable read, read only; {first}; {settings}");
        self.push_sql(sql).await
    }

    /// Makes sure that a transaction is open, which costs a round trip once per transaction.
    async fn open_transaction(&mut self) -> Result<()> {
        self.begin(true).await?;
        match self.transaction {
            Transaction::Open => self.end_copy().await,
            _ => self.drain().await,
        }
    }

    /// Sends a statement that changes nothing, or tests [`IN_TRANSACTION`], in a transaction that
    /// writes.
    pub async fn queue(&mut self, request: Request) -> Result<()> {
        self.make_ready(&request).await?;
        self.begin(true).await?;
        let is_large = request.bytes() > MAX_QUEUED_BYTES;
        self.push_request(request).await?;
        // Otherwise the next large row would be built while this one is held.
        if is_large { self.drain().await } else { Ok(()) }
    }

    /// Sends any statement, in a transaction that writes.
    pub async fn change(&mut self, request: Request) -> Result<()> {
        self.open_transaction().await?;
        self.queue(request).await
    }

    /// Sends statements that have no parameters, in a transaction that writes.
    pub async fn run(&mut self, sql: impl Into<String>) -> Result<()> {
        self.open_transaction().await?;
        self.make_room().await?;
        self.push_sql(sql.into()).await
    }

    /// Holds a lock on `name` until the transaction ends.
    pub async fn lock(&mut self, name: &str) -> Result<()> {
        let sql = "select pg_advisory_xact_lock(hashtextextended('graphtap sink ' || $1, 0))";
        self.queue(Request::reused(sql, [Param::text(name)])).await
    }

    /// After a failure the transaction may still be open, for `rollback` to end.
    pub async fn commit(&mut self, durable: bool) -> Result<()> {
        self.end_copy().await?;
        let sql = if durable {
            DURABLE_COMMIT
        } else {
            QUICK_COMMIT
        };
        self.push_sql(sql.into()).await?;
        self.drain().await?;
        self.transaction = Transaction::None;
        Ok(())
    }

    /// Works after a failure too, and forgets the errors that are still queued.
    pub async fn rollback(&mut self) -> Result<()> {
        (self.copy, self.queued_bytes) = (None, 0);
        self.queued.clear();
        if let Some(statements) = &mut self.statements {
            statements.retain(|_, statement| statement.get().is_some());
        }
        self.end("rollback").await?;
        self.drain().await
    }

    async fn end(&mut self, sql: &str) -> Result<()> {
        match std::mem::replace(&mut self.transaction, Transaction::None) {
            Transaction::None => Ok(()),
            _ => self.push_sql(sql.into()).await,
        }
    }

    async fn wait_for_oldest(&mut self) -> Result<Vec<Row>> {
        let Some(mut oldest) = self.queued.pop_front() else {
            return Ok(Vec::new());
        };
        self.queued_bytes -= oldest.bytes;
        (&mut oldest.reply).await;
        let reply = Pin::new(&mut oldest.reply).take_output();
        reply.unwrap_or(Ok(Vec::new())).map_err(|error| {
            let unmet = oldest
                .unmet
                .filter(|_| error.code() == Some(&SqlState::DIVISION_BY_ZERO));
            unmet.unwrap_or_else(|| explain(error).at(oldest.place))
        })
    }

    /// Waits for all that has been sent.
    pub async fn drain(&mut self) -> Result<()> {
        self.end_copy().await?;
        while !self.queued.is_empty() {
            self.wait_for_oldest().await?;
        }
        if self.transaction == Transaction::Requested {
            self.transaction = Transaction::Open;
        }
        Ok(())
    }

    /// Runs a request of the client's own in the same round trip as those that are queued.
    async fn behind_queue<T>(&mut self, request: impl Future<Output = T>) -> Result<T> {
        Ok(try_join(self.drain(), request.map(Ok)).await?.1)
    }

    /// The rows of the last request.
    pub async fn read(&mut self, requests: impl IntoIterator<Item = Request>) -> Result<Vec<Row>> {
        let requests = Vec::from_iter(requests);
        Ok(self.read_each(requests).await?.pop().unwrap_or_default())
    }

    /// The rows of each request. All take one round trip, in the open transaction or their own.
    pub async fn read_each(&mut self, requests: Vec<Request>) -> Result<Vec<Vec<Row>>> {
        for request in &requests {
            self.make_ready(request).await?;
        }
        let (alone, asked) = (self.begin(false).await?, requests.len());
        for request in requests {
            self.push_request(request).await?;
        }
        let replies = self.queued.len();
        if alone {
            self.end("commit").await?;
        }
        let mut rows = Vec::new();
        for _ in 0..replies {
            match self.wait_for_oldest().await {
                Ok(reply) => rows.push(reply),
                Err(error) if alone => return self.rollback().await.and(Err(error)),
                Err(error) => return Err(error),
            }
        }
        self.drain().await?;
        Ok(rows.split_off(replies.saturating_sub(asked)))
    }

    /// The first value of the last request, which is JSON as text. No row is `null`.
    pub async fn json<T: DeserializeOwned>(
        &mut self,
        requests: impl IntoIterator<Item = Request>,
    ) -> Result<T> {
        let rows = self.read(requests).await?;
        self.parse(&rows)
    }

    /// The same, of rows that have been read.
    pub fn parse<T: DeserializeOwned>(&self, rows: &[Row]) -> Result<T> {
        let text = rows.first().map(|row| column::<Option<&str>>(row, 0));
        let text = text.transpose()?.flatten().unwrap_or("null");
        serde_json::from_str(text)
            .map_err(|error| Error::definite(format!("{}: it is unreadable: {error}", self.place)))
    }

    /// Whether `select` finds a row.
    pub async fn exists(&mut self, select: &str) -> Result<bool> {
        let request = Request::once(format!("{select} limit 1"), []);
        Ok(!self.read([request]).await?.is_empty())
    }

    /// Runs statements whose failure leaves an open transaction usable, and returns the first value
    /// of each row. Unless `keep` is given, which takes a transaction that writes, they are undone.
    pub async fn attempt(
        &mut self,
        sql: &str,
        keep: bool,
    ) -> Result<Result<Vec<String>, tokio_postgres::Error>> {
        self.end_copy().await?;
        let alone = self.begin(keep).await? && !keep;
        self.push_sql("savepoint attempt".into()).await?;
        // Outside a transaction the second savepoint fails, and takes `sql` with it. The first is
        // for a syntax error, with which none of a message runs.
        let (client, sql) = (self.client.clone(), format!("savepoint attempted; {sql}"));
        let result = self.behind_queue(client.simple_query(&sql)).await?;
        match (alone, keep && result.is_ok()) {
            (true, _) => self.end("rollback").await?,
            (false, true) => self.run("release attempt").await?,
            (false, false) => self.run("rollback to attempt; release attempt").await?,
        }
        let value = |message| match message {
            SimpleQueryMessage::Row(row) => row.try_get(0).ok().flatten().map(String::from),
            _ => None,
        };
        Ok(result.map(|messages| messages.into_iter().filter_map(value).collect()))
    }

    /// Takes back what default privileges gave other roles on new tables or views, except `kept`.
    pub async fn revoke_defaults(&mut self, relations: &[&str], kept: &str) -> Result<()> {
        let sql = "
            select coalesce(to_json(string_agg(format('revoke %s on %s from %s', privilege_type,
                oid::regclass, coalesce(nullif(grantee, 0)::regrole::text, 'public')), ';')), 'null')::text
            from pg_class, aclexplode(relacl)
            where oid = any (array(select json_array_elements_text($1)::regclass::oid))
              and grantee <> relowner and privilege_type <> $2";
        let request = Request::once(sql, [Param::json(&relations), Param::text(kept)]);
        match self.json::<Option<String>>([request]).await? {
            Some(revocations) => self.run(revocations).await,
            None => Ok(()),
        }
    }

    /// Sends binary tuples, going on with the open `COPY` if it is the same one.
    pub async fn copy(&mut self, sql: &str, tuples: Bytes) -> Result<()> {
        let place = self.place.clone();
        let failed = |error| explain(error).at(&place);
        let mut copy = match self.copy.take_if(|copy| copy.sql == sql) {
            Some(copy) => copy,
            None => {
                self.end_copy().await?;
                self.begin(true).await?;
                self.push_sql(COPY_SETTINGS.into()).await?;
                // No row is sent until the transaction is known to be open.
                let client = self.client.clone();
                let stream = self.behind_queue(client.copy_in(sql)).await?;
                let mut stream = Box::pin(stream.map_err(failed)?);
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
        let failed = |error| explain(error).at(&copy.place);
        let trailer = COPY_TRAILER.into();
        copy.stream.feed(trailer).await.map_err(failed)?;
        copy.stream.as_mut().finish().await.map_err(failed)?;
        Ok(())
    }
}
