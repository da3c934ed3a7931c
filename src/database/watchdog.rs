//! Tells a connection that has died from one that is busy. TCP's keepalives cannot, behind a proxy
//! that answers them, and no timeout suits a merge or a wait for a lock. So the server is asked, on
//! a new connection, what the old one's process is doing.
//!
//! Such a proxy also hides the end of a connection from the server, whose process would then keep
//! its locks for ever. So once a connection has ended, its process is ended too.

use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::time::{sleep, timeout};
use tokio_postgres::{Client, SimpleQueryMessage};
use tokio_util::task::AbortOnDropHandle;

use super::address::{Address, Host};
use super::client::RawClient;
use super::errors::classify;
use super::socket::Traffic;
use crate::model::{Error, Result};

/// Longer than the idle limit of a read's transaction, which a ping resets.
const PING_EVERY: Duration = Duration::from_secs(15);
const CHECK_EVERY: Duration = Duration::from_secs(10);
/// How many checks in a row must find no progress.
const IDLE_CHECKS: u32 = 3;
/// A dead connection still takes short statements, so less than this is no progress.
const SENT_STEP_BYTES: u64 = 16 << 10;
/// Enough for a process to end by itself.
const EXIT_TIME: Duration = Duration::from_secs(2);
/// In a failover the address may move on from a standby, which only a new connection would notice.
const STAY_ON_STANDBY: Duration = Duration::from_secs(5);

pub struct Watchdog {
    address: Arc<Address>,
    host: Host,
    traffic: Arc<Traffic>,
    /// Selects the connection's process in `pg_stat_activity`.
    condition: String,
}

/// Selects the process that holds an advisory lock.
pub fn holds_lock(key: i64) -> String {
    format!(
        "pid = any (array(select pid from pg_catalog.pg_locks
           where locktype = 'advisory' and objsubid = 1 and (classid::int8 << 32 | objid::int8) = {key}))"
    )
}

impl Watchdog {
    /// Watches the connection until it ends.
    pub fn start(
        address: Arc<Address>,
        raw: RawClient,
        condition: String,
        on_standby: bool,
    ) -> Arc<Client> {
        let watchdog = Self {
            address,
            host: raw.host,
            traffic: raw.traffic,
            condition,
        };
        tokio::spawn(watchdog.watch(Arc::downgrade(&raw.client), raw.task, on_standby));
        raw.client
    }

    async fn watch(self, client: Weak<Client>, mut task: AbortOnDropHandle<()>, on_standby: bool) {
        tokio::select! {
            _ = &mut task => {}
            () = sleep(STAY_ON_STANDBY), if on_standby => {}
            () = self.until_dead(client) => {
                tracing::warn!("a connection to {} has stopped answering, and is given up", self.address);
            }
        }
        drop(task);
        sleep(EXIT_TIME).await;
        // A pooler may have lent the process, lock and all, to another program.
        let end = "case when application_name like 'graphtap%' then pg_terminate_backend(pid) end";
        while let Err(error) = self.select(end).await {
            if !error.is_transient() {
                return tracing::debug!("cannot end a connection's process: {}", error.message);
            }
            sleep(CHECK_EVERY).await;
        }
    }

    async fn until_dead(&self, client: Weak<Client>) {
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
                () = self.until_stuck() => return,
            }
        }
    }

    /// Returns once no bytes move, and the process is gone or waits for a client that waits for it.
    async fn until_stuck(&self) {
        // The same at two checks only if no statement has ended, and no COPY has moved, between.
        let waits_at = "case when wait_event in ('ClientRead', 'ClientWrite') then concat(state_change, ' ',
                          (select bytes_processed from pg_catalog.pg_stat_progress_copy c where c.pid = a.pid)) end";
        let traffic = || {
            (
                self.traffic.received(),
                self.traffic.sent() / SENT_STEP_BYTES,
            )
        };
        let (mut last, mut checks) = ((None, traffic()), 0);
        while checks < IDLE_CHECKS {
            sleep(CHECK_EVERY).await;
            let waiting = match self.select(waits_at).await {
                Ok(None) if traffic() == last.1 => return,
                Ok(row) => row.flatten(),
                // A server that cannot be asked proves nothing, and could not be reconnected to.
                Err(_) => None,
            };
            let seen = (waiting, traffic());
            checks = match seen.0 {
                None => 0,
                _ if seen == last => checks + 1,
                _ => 1,
            };
            last = seen;
        }
    }

    /// An expression over the process's row in `pg_stat_activity`, if it still has one.
    async fn select(&self, what: &str) -> Result<Option<Option<String>>> {
        // Only the role that logged in may see its processes, not one that it became.
        let sql = format!(
            "set local statement_timeout = 0; set local role none;
             select {what} from pg_catalog.pg_stat_activity a where {}",
            self.condition
        );
        let raw = RawClient::open(&self.address, Some(&self.host)).await?;
        let ask = async {
            let messages = raw.client.simple_query(&sql).await;
            raw.close().await;
            messages.map_err(classify)
        };
        let messages = timeout(CHECK_EVERY, ask).await;
        let messages = messages.map_err(|_| Error::transient("no answer"))??;
        Ok(messages.iter().find_map(|message| match message {
            SimpleQueryMessage::Row(row) => Some(row.get(0).map(String::from)),
            _ => None,
        }))
    }
}
