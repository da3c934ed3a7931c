//! The three kinds of connection: a session, a stateless one, and replication.

use std::fmt;
use std::sync::Arc;

use tokio_postgres::Client;

use super::address::Address;
use super::backend::{Backend, Setting, pooled};
use super::client::RawClient;
use super::defaults::Purpose;
use super::errors::{Failure, classify};
use super::hosts;
use super::login::Protocol;
use super::replication::Replication;
use super::watchdog::{Watchdog, holds_lock};
use crate::config::Secret;
use crate::model::{Error, Result};

/// Overrides whatever a role, a database or the URL sets that would change a result.
const SETTINGS: &[Setting] = &[
    ("statement_timeout", "0", 0),
    ("lock_timeout", "0", 0),
    ("idle_in_transaction_session_timeout", "0", 0),
    ("transaction_timeout", "0", 170_000),
    ("DateStyle", "ISO, MDY", 0),
    ("TimeZone", "UTC", 0),
    ("bytea_output", "hex", 0),
    ("standard_conforming_strings", "on", 0),
    ("jit", "off", 0),
];

/// - With `row_security` off, a policy that would hide rows from a read fails it instead.
/// - graphtap's own commits must not wait for a standby.
/// - A frozen graphtap must not keep a table locked by leaving a result unread.
const SESSION_SETTINGS: &[Setting] = &[
    ("default_transaction_isolation", "read committed", 0),
    ("row_security", "off", 0),
    ("search_path", "pg_catalog, pg_temp", 0),
    ("synchronous_commit", "local", 0),
    ("tcp_user_timeout", "30s", 120_000),
    ("idle_session_timeout", "0", 140_000),
];

/// A sender that is busy answers only once in half of its `wal_sender_timeout`, which must be sooner
/// than graphtap gives it up. With no timeout, a sender whose connection has gone silent would keep
/// the slot for ever.
const SENDER_SETTINGS: &str = "
    set statement_timeout = 0; set lock_timeout = 0; set idle_in_transaction_session_timeout = 0;
    select pg_catalog.set_config('transaction_timeout', '0', false)
     where pg_catalog.current_setting('transaction_timeout', true) <> '0';
    select pg_catalog.set_config('wal_sender_timeout', '60s', false)
     where pg_catalog.current_setting('wal_sender_timeout')::interval not between '1ms' and '60s'";

/// Where a database is and how to log in. Prints as `host:port/dbname`, never with a secret.
///
/// No call on any of its clients waits for ever on a connection that has gone silent.
#[derive(Clone, PartialEq, Eq)]
pub struct Database(Arc<Address>);

/// A connection that a pooler may be in. Its session then has nothing set and holds nothing, since
/// the server process is lent to others between transactions.
pub struct Stateless {
    pub client: Arc<Client>,
    /// The statements that must follow every `BEGIN`. Behind a pooler they also let the watchdog
    /// find the process, so whatever may take long belongs in a transaction.
    pub transaction_settings: String,
    /// Whether no pooler is in between, so that prepared statements last.
    pub direct: bool,
}

impl Database {
    /// A sink's address: a URL, libpq's `key=value` form, or Goldsky's `jdbc` JSON.
    pub fn parse(secret: &Secret) -> Result<Self> {
        Ok(Self(Address::parse(secret.expose(), Purpose::Sink)?.into()))
    }

    /// The same for graph-node's database, to which libpq's variables and default files apply.
    pub fn parse_source(secret: &Secret) -> Result<Self> {
        Ok(Self(
            Address::parse(secret.expose(), Purpose::Source)?.into(),
        ))
    }

    pub fn user(&self) -> &str {
        &self.0.user
    }

    /// A session of graphtap's own. A pooler that would share it is refused before anything is set.
    pub async fn connect(&self) -> Result<Arc<Client>> {
        let settings = [SETTINGS, SESSION_SETTINGS].concat();
        self.set_up(&settings, async |raw, backend| {
            backend.require_session(&raw, &self.0).await?;
            let mut condition = backend.condition();
            if !backend.is_direct {
                // The process may outlive the connection, and serve another.
                let (key, set) = (lock_key(), set("set", &settings, &backend));
                let sql = format!("{set}; select pg_catalog.pg_advisory_lock({key})");
                raw.client.batch_execute(&sql).await.map_err(classify)?;
                condition = holds_lock(key);
            }
            Ok(Watchdog::start(
                self.0.clone(),
                raw,
                condition,
                backend.is_standby,
            ))
        })
        .await
    }

    pub async fn connect_stateless(&self) -> Result<Stateless> {
        self.set_up(SETTINGS, async |raw, backend| {
            let (mut sql, mut condition) = (String::new(), backend.condition());
            if !backend.is_direct {
                let key = lock_key();
                sql = set("set local", SETTINGS, &backend);
                sql += &format!("; select pg_catalog.pg_advisory_xact_lock({key})");
                condition = holds_lock(key);
            }
            Ok(Stateless {
                client: Watchdog::start(self.0.clone(), raw, condition, backend.is_standby),
                transaction_settings: sql,
                direct: backend.is_direct,
            })
        })
        .await
    }

    async fn set_up<T>(
        &self,
        settings: &[Setting],
        finish: impl AsyncFnOnce(RawClient, Backend) -> Result<T>,
    ) -> Result<T> {
        let connect = async {
            let raw = RawClient::open(&self.0, None).await?;
            self.within_timeout(async {
                let backend = Backend::of(&raw, settings).await?;
                finish(raw, backend).await
            })
            .await
        };
        connect.await.map_err(|error| self.cannot_connect(error))
    }

    pub async fn connect_replication(&self) -> Result<Replication> {
        let connect = async {
            let opened = self.open_replication().await;
            let mut replication = opened.map_err(|failure| failure.to_error())?;
            self.within_timeout(replication.execute(SENDER_SETTINGS))
                .await?;
            Ok(replication)
        };
        connect.await.map_err(|error| self.cannot_connect(error))
    }

    /// Checks that a replication connection is let in, once an ordinary one has been.
    pub async fn check_replication(&self) -> Result<()> {
        let error = match self.open_replication().await {
            Err(Failure::Server(error)) if error.code == "08P01" && error.file.is_none() => {
                pooled("it is a connection pooler that does not pass replication on")
            }
            // The pipeline's own sender may be the last that the server allows.
            Err(Failure::Server(error)) if error.code == "53300" => return Ok(()),
            Err(failure) => failure.to_error(),
            Ok(_) => return Ok(()),
        };
        Err(self.cannot_connect(error))
    }

    async fn open_replication(&self) -> Result<Replication, Failure> {
        match hosts::open(&self.0, Protocol::Replication, None).await {
            Ok(session) => Ok(Replication::new(session.wire)),
            Err(Failure::Server(error)) if error.code == "42501" => Err(error
                .to_error()
                .remedy(
                    "give graphtap's role the REPLICATION privilege, and CONNECT on the database",
                )
                .into()),
            Err(failure) => Err(failure),
        }
    }

    async fn within_timeout<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let done = hosts::within_timeout(&self.0, async { Ok(work.await?) }).await;
        done.map_err(|failure| failure.to_error())
    }

    fn cannot_connect(&self, error: Error) -> Error {
        error.at(format_args!("cannot connect to {self}"))
    }
}

fn set(command: &str, settings: &[Setting], backend: &Backend) -> String {
    let known = (settings.iter()).filter(|(.., since)| backend.version >= *since);
    // Quotes would make one name of a list of schemas.
    let statement = |(name, value, _): &Setting| match *name {
        "search_path" => format!("{command} {name} = {value}"),
        _ => format!("{command} {name} = '{value}'"),
    };
    Vec::from_iter(known.map(statement)).join("; ")
}

/// Clear of the small keys that people choose.
fn lock_key() -> i64 {
    fastrand::i64(1 << 40..)
}

impl fmt::Display for Database {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Debug for Database {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
