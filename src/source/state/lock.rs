//! The advisory lock that gives a pipeline one writer.

use std::sync::Arc;
use std::time::Duration;

use tokio_postgres::Client;

use crate::database::{classify, column};
use crate::model::{Error, Result};
use crate::source::Shard;

/// A 64-bit key, which keeps clear of graph-node's `1` and its pairs of 32-bit keys.
const KEY: &str = "hashtextextended('graphtap pipeline ' || $1, 0)";

/// Names the server process `pid`, apart from any that had its number before a restart.
const HOLDER: &str = "pid || ' ' || pg_postmaster_start_time()";

/// Held until it is dropped or its connection is lost.
pub struct PipelineLock {
    client: Arc<Client>,
    /// As [`HOLDER`] names it.
    holder: String,
}

impl PipelineLock {
    async fn answers(&self) -> bool {
        let answer = tokio::time::timeout(Duration::from_secs(15), self.client.check_connection());
        matches!(answer.await, Ok(Ok(())))
    }
}

impl Shard {
    /// `None` while another process holds the lock.
    pub async fn try_lock(&self) -> Result<Option<PipelineLock>> {
        let client = self.reader().await?;
        let row = client
            .query_opt(
                &format!(
                    "select pg_try_advisory_lock({KEY}), {HOLDER} from pg_backend_pid() as pid where not pg_is_in_recovery()"
                ),
                &[&self.pipeline],
            )
            .await
            .map_err(classify)?;
        // A lock on a standby would keep no one out.
        let standby =
            || Error::transient(format!("the source {} is a standby", self.link.database()));
        let row = row.ok_or_else(standby)?;
        if !column::<bool>(&row, 0)? {
            self.give_back(client);
            return Ok(None);
        }
        // Should this machine vanish, the server frees the lock for a standby within half a minute.
        let keepalives = "set tcp_keepalives_idle = 10; set tcp_keepalives_interval = 5; set tcp_keepalives_count = 3";
        client.batch_execute(keepalives).await.map_err(classify)?;
        let holder = column(&row, 1)?;
        Ok(Some(PipelineLock { client, holder }))
    }

    /// Takes the lock again if its connection was lost. Returns false if another process has it.
    pub async fn keep_lock(&self, lock: &mut PipelineLock) -> Result<bool> {
        if lock.answers().await {
            return Ok(true);
        }
        if let Some(again) = self.try_lock().await? {
            *lock = again;
            return Ok(true);
        }
        match self.lock_holder().await? {
            Some(holder) if holder != lock.holder => Ok(false),
            _ => Err(Error::transient(format!(
                "the connection to {} that holds the pipeline's lock has stopped answering",
                self.link.database()
            ))),
        }
    }

    /// Whether some process runs the pipeline.
    pub async fn is_locked(&self) -> Result<bool> {
        Ok(self.lock_holder().await?.is_some())
    }

    async fn lock_holder(&self) -> Result<Option<String>> {
        let sql = format!(
            "select {HOLDER} from pg_locks where locktype = 'advisory' and granted and objsubid = 1
                and database = (select oid from pg_database where datname = current_database())
                and (classid::int8 << 32 | objid::int8) = {KEY}"
        );
        let client = self.link.client().await?;
        let row = client.query_opt(&sql, &[&self.pipeline]).await;
        row.map_err(classify)?
            .map(|row| column(&row, 0))
            .transpose()
    }

    /// Records which plan the lock's holder runs.
    pub async fn record_plan(&self, digest: &str) -> Result<()> {
        let sql = "update graphtap.pipelines set plan = $2 where name = $1";
        let done = self
            .link
            .client()
            .await?
            .execute(sql, &[&self.pipeline, &digest])
            .await;
        done.map(drop).map_err(|error| self.explain(error))
    }

    pub async fn recorded_plan(&self) -> Result<Option<String>> {
        let sql = "select plan from graphtap.pipelines where name = $1";
        let row = self
            .link
            .client()
            .await?
            .query_opt(sql, &[&self.pipeline])
            .await;
        row.map_err(|error| self.explain(error))?
            .map_or(Ok(None), |row| column(&row, 0))
    }
}
