use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt};
use tokio::sync::mpsc;
use tokio_postgres::Client;

use super::tables::read::with_timeout;
use super::tables::{head, lookup, read};
use super::{
    BlockRangeRead, BlockRangeRequest, Chunk, Ending, Found, Scan, Shard, SnapshotPoint, Source,
    SourceState, Tapped, WalCoverage,
};
use crate::database::{classify, column};
use crate::model::{Deployment, Error, Lsn, Result};
use crate::source::catalog::{PRIMARY, Shards};

/// One pipeline's view of all of graph-node's databases.
pub struct PostgresSource {
    shards: BTreeMap<String, Arc<Shard>>,
    primary: Arc<Shard>,
    /// Rows per chunk, in place of sizing chunks by their bytes.
    pub(super) chunk_rows: Option<i64>,
}

impl PostgresSource {
    pub fn new(pipeline: &str, shards: &Shards, chunk_rows: Option<i64>) -> Self {
        let primary = Arc::new(Shard::new(pipeline, PRIMARY, shards.primary()));
        let shards = shards.all().map(|(name, link)| match name {
            PRIMARY => (name.into(), primary.clone()),
            _ => (name.into(), Arc::new(Shard::new(pipeline, name, link))),
        });
        Self {
            shards: shards.collect(),
            primary,
            chunk_rows,
        }
    }

    pub fn primary(&self) -> &Arc<Shard> {
        &self.primary
    }

    pub fn shards(&self) -> impl Iterator<Item = &Arc<Shard>> {
        self.shards.values()
    }

    pub fn shard(&self, name: &str) -> Result<&Arc<Shard>> {
        self.shards.get(name).ok_or_else(|| {
            Error::definite(format!("the shard `{name}` is unknown"))
                .remedy("pass graph-node's own configuration with --graph-node-config")
        })
    }
}

#[async_trait]
impl Source for PostgresSource {
    async fn state(&self, deployment: &Deployment) -> Result<Option<SourceState>> {
        let shard = self.shard(&deployment.key.shard)?;
        let read = async { head::read(&*shard.link.client().await?, deployment).await };
        shard.link.promptly(read).await
    }

    async fn tap(&self, deployment: &Deployment, tables: &[usize]) -> Result<WalCoverage> {
        let shard = self.shard(&deployment.key.shard)?;
        let _setup = shard.setup.lock().await;
        shard.install().await?;
        let needed = Tapped::needed_for(deployment, tables);
        let (missing, mut tables_from) = shard.missing(&deployment.schema, needed.clone()).await?;
        for table in &missing {
            shard.call("tap", table, ", current_user::text").await?;
        }
        if !missing.is_empty() {
            tables_from = shard.missing(&deployment.schema, needed).await?.1;
        }
        let slot = shard.ensure_slot().await?;
        Ok(WalCoverage {
            generation: slot.generation,
            slot_from: slot.confirmed,
            tables_from,
        })
    }

    async fn covers(&self, deployment: &Deployment, tables: &[usize], since: Lsn) -> Result<bool> {
        let shard = self.shard(&deployment.key.shard)?;
        let read = shard.missing(&deployment.schema, Tapped::needed_for(deployment, tables));
        let (missing, from) = shard.link.promptly(read).await?;
        Ok(missing.is_empty() && from <= since)
    }

    async fn snapshot_point(&self, deployment: &Deployment) -> Result<SnapshotPoint> {
        let shard = self.shard(&deployment.key.shard)?;
        let read = async { head::snapshot_point(&*shard.link.client().await?, deployment).await };
        shard.link.promptly(read).await
    }

    fn scan(&self, scan: Scan) -> BoxStream<'static, Result<Chunk>> {
        let (shard, rows) = (
            self.shard(&scan.deployment.key.shard).cloned(),
            self.chunk_rows,
        );
        let (chunks, mut received) = mpsc::channel(1);
        tokio::spawn(async move {
            let read = async {
                let shard = shard?;
                let client = shard.reader().await?;
                read::scan(&client, &scan, rows, &chunks).await?;
                shard.give_back(client);
                Ok(())
            };
            if let Err(error) = read.await {
                // No one may be listening any more.
                let _ = chunks.send(Err(error)).await;
            }
        });
        stream::poll_fn(move |context| received.poll_recv(context)).boxed()
    }

    fn read_blocks(
        &self,
        request: BlockRangeRequest,
    ) -> BoxFuture<'static, Result<BlockRangeRead>> {
        let shard = self.shard(&request.deployment.key.shard).cloned();
        let task = tokio::spawn(async move {
            let slice = |client: Arc<Client>| async move { read::slice(&client, &request).await };
            Ok(giving_way(&*shard?, slice)
                .await?
                .unwrap_or(BlockRangeRead::TooLarge))
        });
        task.map(|done| done.map_err(|error| Error::transient(error.to_string()))?)
            .boxed()
    }

    async fn still_live(
        &self,
        deployment: &Deployment,
        endings: &[Ending],
    ) -> Result<(SourceState, Vec<Found>)> {
        let shard = self.shard(&deployment.key.shard)?;
        let read = |client: Arc<Client>| async move {
            lookup::still_live(&client, deployment, endings).await
        };
        let found = giving_way(shard, read).await?;
        found.ok_or_else(|| Error::transient("a read of the tables gave way to graph-node"))
    }
}

/// Runs a read on a connection of its own. `None` if it was ended because someone waited for it.
async fn giving_way<T, F: Future<Output = Result<T>>>(
    shard: &Shard,
    read: impl FnOnce(Arc<Client>) -> F,
) -> Result<Option<T>> {
    let client = shard.reader().await?;
    let pid = with_timeout(client.query_typed_one("select pg_backend_pid()", &[])).await?;
    let pid = column(&pid.map_err(classify)?, 0)?;
    let read = tokio::select! {
        read = read(client.clone()) => read?,
        stopped = give_way(shard, pid) => return stopped.map(|()| None),
    };
    shard.give_back(client);
    Ok(Some(read))
}

/// Ends the reading process `pid` as soon as anyone waits for it. A prune's swap would wait with no
/// timeout, and hold up indexing meanwhile.
async fn give_way(shard: &Shard, pid: i32) -> Result<()> {
    let sql = "select pg_terminate_backend($1) where exists (
                 select from pg_locks where not granted and $1 = any (pg_blocking_pids(pid)))";
    loop {
        tokio::time::sleep(Duration::from_millis(250)).await;
        let ended = shard.link.client().await?.query(sql, &[&pid]).await;
        if !ended.map_err(classify)?.is_empty() {
            return Ok(());
        }
    }
}
