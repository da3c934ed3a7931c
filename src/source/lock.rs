//! The advisory lock that gives a pipeline one writer.

use std::sync::Arc;
use std::time::Duration;

use tokio_postgres::Client;

use super::Shard;
use crate::database::{classify, column};
use crate::model::Result;

/// A 64-bit key, which keeps clear of graph-node's `1` and its pairs of 32-bit keys.
const KEY: &str = "hashtextextended('graphtap pipeline ' || $1, 0)";

/// Held until it is dropped or its connection is lost.
pub struct PipelineLock(Arc<Client>);

impl PipelineLock {
    pub async fn is_held(&self) -> bool {
        let answer = tokio::time::timeout(Duration::from_secs(15), self.0.check_connection());
        matches!(answer.await, Ok(Ok(())))
    }
}

impl Shard {
    /// `None` while another process holds the lock.
    pub async fn try_lock(&self) -> Result<Option<PipelineLock>> {
        let client = self.reader().await?;
        let row = client
            .query_one(
                &format!("select pg_try_advisory_lock({KEY})"),
                &[&self.pipeline],
            )
            .await;
        if !column::<bool>(&row.map_err(classify)?, 0)? {
            self.give_back(client);
            return Ok(None);
        }
        // Should this machine vanish, the server frees the lock for a standby within half a minute.
        let keepalives = "set tcp_keepalives_idle = 10; set tcp_keepalives_interval = 5; set tcp_keepalives_count = 3";
        client.batch_execute(keepalives).await.map_err(classify)?;
        Ok(Some(PipelineLock(client)))
    }

    /// Whether some process runs the pipeline.
    pub async fn is_locked(&self) -> Result<bool> {
        let sql = format!(
            "select from pg_locks where locktype = 'advisory' and granted and objsubid = 1
                and database = (select oid from pg_database where datname = current_database())
                and (classid::int8 << 32 | objid::int8) = {KEY}"
        );
        let rows = self
            .link
            .client()
            .await?
            .query(&sql, &[&self.pipeline])
            .await;
        Ok(!rows.map_err(classify)?.is_empty())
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
