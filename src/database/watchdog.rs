//! Tells a connection that has died from one that is busy. TCP's keepalives cannot, behind a proxy
//! that answers them, and no timeout suits a merge or a wait for a lock. So the server is asked, on
//! a new connection, what the old one's process is doing.
//!
//! Such a proxy also hides the end of a connection from the server, whose process would then keep
//! its locks for ever. So once a connection has ended, its process is ended too.

use std::sync::Weak;
use std::time::Duration;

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
/// In a failover the address may move on from a standby, which only a new connection would notice.
const STAY_ON_STANDBY: Duration = Duration::from_secs(5);

pub(super) struct Watchdog {
    database: Database,
    /// The key of an advisory lock that marks the session. A pid would not do: another server, or
    /// a pooler's next client, may have it.
    mark: i64,
    on_standby: bool,
}

impl Watchdog {
    pub async fn mark(database: &Database, client: &Client) -> Result<Self> {
        let mark = fastrand::i64(1 << 40..);
        let sql = format!(
            "select pg_catalog.pg_is_in_recovery() from pg_catalog.pg_advisory_lock({mark})"
        );
        let row = client.query_typed_one(&sql, &[]).await.map_err(classify)?;
        Ok(Self {
            database: database.clone(),
            mark,
            on_standby: column(&row, 0)?,
        })
    }

    pub async fn watch(self, client: Weak<Client>, mut connection: JoinHandle<()>) {
        tokio::select! {
            _ = &mut connection => {}
            () = sleep(STAY_ON_STANDBY), if self.on_standby => connection.abort(),
            () = self.died(client) => {
                tracing::warn!("a connection to {} has stopped answering, and is given up", self.database);
                connection.abort();
            }
        }
        sleep(FAREWELL).await;
        // A pooler may have lent the process, mark and all, to another program.
        let end = "case when application_name like 'graphtap%' then pg_terminate_backend(pid) end";
        while let Err(error) = self.select(end).await {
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
        // The same at two sightings only if no statement has ended, and no COPY has moved, between.
        let idle_at = "case when wait_event in ('ClientRead', 'ClientWrite') then concat(state_change, ' ',
                         (select bytes_processed from pg_catalog.pg_stat_progress_copy c where c.pid = a.pid)) end";
        let (mut last, mut sightings) = (None, 0);
        while sightings < IDLE_SIGHTINGS {
            sleep(PATIENCE).await;
            let place: Option<String> = match self.select(idle_at).await {
                Ok(None) => return,
                Ok(Some(row)) => column(&row, 0).unwrap_or_default(),
                // A server that cannot be asked proves nothing, and could not be reconnected to.
                Err(_) => None,
            };
            sightings = match place {
                None => 0,
                _ if place == last => sightings + 1,
                _ => 1,
            };
            last = place;
        }
    }

    /// An expression over the session's row in `pg_stat_activity`, if it still has one.
    async fn select(&self, what: &str) -> Result<Option<Row>> {
        let sql = format!(
            "select {what} from pg_catalog.pg_stat_activity a where pid = any (array(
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
