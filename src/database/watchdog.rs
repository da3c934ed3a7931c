//! Tells a connection that has died from one that is busy. TCP's keepalives cannot, behind a proxy
//! that answers them, and no timeout suits a merge or a wait for a lock. So the server is asked, on
//! a new connection, what the old one's process is doing.
//!
//! Such a proxy also hides the end of a connection from the server, whose process would then keep
//! its locks for ever. So once a connection has ended, its process is ended too.

use std::sync::Weak;
use std::time::{Duration, SystemTime};

use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};
use tokio_postgres::{Client, Row};

use super::{Database, classify, column};
use crate::model::{Error, Result};

/// Longer than the idle limit of a read's transaction, which a ping resets.
const PING_EVERY: Duration = Duration::from_secs(15);
const PATIENCE: Duration = Duration::from_secs(10);
/// A process also waits for its client while a large statement is on its way, so once is no proof.
const IDLE_SIGHTINGS: u32 = 3;
/// Enough for a process to go by itself.
const FAREWELL: Duration = Duration::from_secs(2);

pub(super) struct Watchdog {
    database: Database,
    /// The key of an advisory lock that marks the session. A pid would not do: another server, or
    /// a pooler's next client, may have it.
    mark: i64,
}

impl Watchdog {
    pub async fn mark(database: &Database, client: &Client) -> Result<Self> {
        let mark = fastrand::i64(1 << 40..);
        let lock = format!("select pg_catalog.pg_advisory_lock({mark})");
        client.batch_execute(&lock).await.map_err(classify)?;
        Ok(Self {
            database: database.clone(),
            mark,
        })
    }

    pub async fn watch(self, client: Weak<Client>, mut connection: JoinHandle<()>) {
        tokio::select! {
            _ = &mut connection => {}
            () = self.died(client) => {
                tracing::warn!("a connection to {} has stopped answering, and is given up", self.database);
                connection.abort();
            }
        }
        sleep(FAREWELL).await;
        while let Err(error) = self.select("pg_terminate_backend(pid)").await {
            if !error.is_transient() {
                return tracing::debug!("cannot end a connection's process: {}", error.message);
            }
            sleep(PATIENCE).await;
        }
    }

    async fn died(&self, client: Weak<Client>) {
        loop {
            sleep(PING_EVERY).await;
            let ping = async {
                // With no client left, the connection is open only because a reply is outstanding.
                match client.upgrade() {
                    Some(client) => drop(client.check_connection().await),
                    None => std::future::pending().await,
                }
            };
            tokio::select! {
                () = ping => {}
                () = self.found_dead() => return,
            }
        }
    }

    /// Returns once the process is gone, or stays waiting for a client that waits for it.
    async fn found_dead(&self) {
        let idle_since = "case when wait_event in ('ClientRead', 'ClientWrite')
                               then coalesce(state_change, backend_start) end";
        let (mut last, mut sightings) = (None, 0);
        while sightings < IDLE_SIGHTINGS {
            sleep(PATIENCE).await;
            let since: Option<SystemTime> = match self.select(idle_since).await {
                Ok(None) => return,
                Ok(Some(row)) => column(&row, 0).unwrap_or_default(),
                // A server that cannot be asked proves nothing, and could not be reconnected to.
                Err(_) => None,
            };
            sightings = match since {
                None => 0,
                _ if since == last => sightings + 1,
                _ => 1,
            };
            last = since;
        }
    }

    /// An expression over the session's row in `pg_stat_activity`, if it still has one.
    async fn select(&self, what: &str) -> Result<Option<Row>> {
        let sql = format!(
            "select {what} from pg_catalog.pg_stat_activity where pid = any (array(
               select pid from pg_catalog.pg_locks
                where locktype = 'advisory' and objsubid = 1 and (classid::int8 << 32 | objid::int8) = $1))"
        );
        let ask = async {
            let (client, _) = self.database.log_in().await?;
            // Only the role that logged in may see its processes, not one that it became.
            client
                .batch_execute("set role none")
                .await
                .map_err(classify)?;
            client
                .query_opt(&sql, &[&self.mark])
                .await
                .map_err(classify)
        };
        let answer = timeout(PATIENCE, ask).await;
        answer.map_err(|_| Error::transient("no answer"))?
    }
}
