//! Tells a connection that has died from one that is busy. TCP's keepalives cannot, behind a proxy
//! that answers them, and no timeout suits a merge or a wait for a lock. So the server is asked, on
//! a new connection, what the old one's process is doing.

use std::sync::Weak;
use std::time::{Duration, SystemTime};

use tokio::time::{sleep, timeout};
use tokio_postgres::Client;

use super::{Database, classify, column};
use crate::model::Result;

/// Longer than the idle limit of a read's transaction, which a ping resets.
const PING_EVERY: Duration = Duration::from_secs(15);
const PATIENCE: Duration = Duration::from_secs(10);
/// A process also waits for its client while a large statement is on its way, so once is no proof.
const IDLE_SIGHTINGS: u32 = 3;

/// The server's process for one connection.
pub(super) struct Backend {
    pid: i32,
    /// Pids are reused.
    started: Option<SystemTime>,
}

enum Sighting {
    Working,
    Idle,
    Gone,
}

impl Backend {
    pub async fn of(client: &Client) -> Result<Self> {
        let sql = "select pid, backend_start from pg_catalog.pg_stat_get_activity(pg_catalog.pg_backend_pid())";
        let row = client.query_typed_one(sql, &[]).await.map_err(classify)?;
        Ok(Self {
            pid: column(&row, 0)?,
            started: column(&row, 1)?,
        })
    }

    /// Returns once the connection is dead, and its process and locks are gone.
    pub async fn died(self, database: Database, client: Weak<Client>) {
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
                () = self.found_dead(&database) => {
                    return tracing::warn!("a connection to {database} has stopped answering, and is given up");
                }
            }
        }
    }

    async fn found_dead(&self, database: &Database) {
        let mut idle = 0;
        loop {
            sleep(PATIENCE).await;
            match timeout(PATIENCE, self.look(database, idle + 1 >= IDLE_SIGHTINGS)).await {
                Ok(Ok(Sighting::Gone)) => return,
                Ok(Ok(Sighting::Idle)) => idle += 1,
                // A server that cannot be reached proves nothing, and the process keeps its locks.
                Ok(Ok(Sighting::Working) | Err(_)) | Err(_) => idle = 0,
            }
        }
    }

    async fn look(&self, database: &Database, end_if_idle: bool) -> Result<Sighting> {
        let sql = "select idle, case when idle and $3 then pg_terminate_backend(pid) else false end
                     from (select pid, coalesce(wait_event in ('ClientRead', 'ClientWrite'), false) as idle
                             from pg_catalog.pg_stat_get_activity($1)
                            where backend_start is not distinct from $2) as backend";
        let (client, _) = database.log_in().await?;
        let row = client
            .query_opt(sql, &[&self.pid, &self.started, &end_if_idle])
            .await;
        Ok(match row.map_err(classify)? {
            None => Sighting::Gone,
            Some(row) if column(&row, 1)? => Sighting::Gone,
            Some(row) if column(&row, 0)? => Sighting::Idle,
            Some(_) => Sighting::Working,
        })
    }
}
