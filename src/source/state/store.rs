//! A pipeline's records in the primary: checkpoints, its status, and requests for repairs.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use tokio_postgres::Row;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::ToSql;

use crate::checkpoint::{Checkpoint, CheckpointStore};
use crate::database::column;
use crate::model::{FeedId, Result};
use crate::source::Shard;

#[derive(Clone)]
pub struct Store(pub Arc<Shard>);

impl Store {
    /// `$1` is the pipeline's name.
    async fn query(
        &self,
        sql: &str,
        more: &[&(dyn ToSql + Sync)],
        writes: bool,
    ) -> Result<Vec<Row>> {
        let parameters = [&[&self.0.pipeline as &(dyn ToSql + Sync)], more].concat();
        match self.0.link.client().await?.query(sql, &parameters).await {
            Ok(rows) => Ok(rows),
            // Nothing is stored before the first run.
            Err(error) if !writes && error.code() == Some(&SqlState::UNDEFINED_TABLE) => {
                Ok(Vec::new())
            }
            Err(error) => Err(self.0.explain(error)),
        }
    }

    /// Leaves the running pipeline's report, as JSON, for `graphtap status`.
    pub async fn report(&self, status: &str) -> Result<()> {
        let sql = "update graphtap.pipelines set status = $2::text::jsonb, reported_at = now() where name = $1";
        self.query(sql, &[&status], true).await.map(drop)
    }

    /// Asks the pipeline's writer to reload a feed whose latest load had this epoch.
    pub async fn request_repair(&self, feed: &FeedId, epoch: u32) -> Result<()> {
        let sql = "insert into graphtap.repairs values ($1, $2, $3)
                   on conflict (pipeline, feed) do update set epoch = greatest(repairs.epoch, excluded.epoch)";
        self.query(sql, &[&feed.0, &i64::from(epoch)], true)
            .await
            .map(drop)
    }

    pub async fn repairs(&self) -> Result<BTreeMap<FeedId, u32>> {
        let rows = self.query(
            "select feed, epoch from graphtap.repairs where pipeline = $1",
            &[],
            false,
        );
        let repair = |row: &Row| Ok((FeedId(column(row, 0)?), column::<i64>(row, 1)? as u32));
        rows.await?.iter().map(repair).collect()
    }
}

#[async_trait]
impl CheckpointStore for Store {
    async fn read(&self, destination: &str) -> Result<Option<Checkpoint>> {
        let sql =
            "select checkpoint from graphtap.positions where pipeline = $1 and destination = $2";
        let row = self.query(sql, &[&destination], false).await?.pop();
        row.map(|row| crate::checkpoint::decode(column::<&str>(&row, 0)?.as_bytes()))
            .transpose()
    }

    async fn write(&self, destination: &str, checkpoint: &Checkpoint) -> Result<()> {
        let sql = "insert into graphtap.positions values ($1, $2, $3)
                   on conflict (pipeline, destination) do update set checkpoint = excluded.checkpoint";
        self.query(
            sql,
            &[&destination, &crate::checkpoint::encode(checkpoint)],
            true,
        )
        .await
        .map(drop)
    }
}
