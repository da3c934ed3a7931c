use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use futures_util::future::{BoxFuture, join_all};
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt, TryStreamExt};
use tokio_postgres::Client;

use super::catalog::{PRIMARY, Shards};
use super::contract::{
    BlockRangeRead, BlockRangeRequest, Chunk, Ending, Found, HeadLog, Rewrites, Scan,
    ServerHistory, SnapshotPoint, Source, SourceState, WalCoverage, WalSpan,
};
use super::shard::{Shard, SourceOptions};
use super::state::{history, receipts};
use super::tables::digest::{self, Selection};
use super::tables::give_way::{give_way, unless_blocking};
use super::tables::{block_range, head, lookup, rewritten, scan, snapshot, tail};
use super::wal::head_log::HeadReader;
use super::wal::publication::Tapped;
use crate::model::{Block, Deployment, Error, Lsn, Result, Xid};

/// How long a read is tried again while a sink's transaction waits for it.
const BRIEF_RETRIES: Duration = Duration::from_secs(5);
const RETRY_PAUSE: Duration = Duration::from_millis(200);

/// One pipeline's view of all of graph-node's databases.
pub struct PostgresSource {
    shards: BTreeMap<String, Arc<Shard>>,
    primary: Arc<Shard>,
    chunk_rows: Option<i64>,
}

impl PostgresSource {
    pub fn new(pipeline: &str, shards: &Shards, options: SourceOptions) -> Self {
        let shard =
            |name, link, primary| Arc::new(Shard::with(pipeline, name, link, primary, options));
        let primary = shard(PRIMARY, shards.primary(), None);
        let shards = shards.all().map(|(name, link)| match name {
            PRIMARY => (name.into(), primary.clone()),
            _ => (name.into(), shard(name, link, Some(&*primary))),
        });
        Self {
            shards: shards.collect(),
            primary: primary.clone(),
            chunk_rows: options.chunk_rows,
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

    /// Asks each of these shards once, all at the same time.
    async fn ask_each<'a, T, F: Future<Output = Result<T>>>(
        &'a self,
        names: BTreeSet<&'a str>,
        ask: impl Fn(&'a Arc<Shard>) -> F,
    ) -> BTreeMap<&'a str, Result<T>> {
        let mut answers = Vec::new();
        for name in names {
            let answer = self.shard(name).map(&ask);
            answers.push(async move { (name, async { answer?.await }.await) });
        }
        join_all(answers).await.into_iter().collect()
    }

    /// The generation that [`Source::tap`] would give, unless it would make a new slot.
    pub async fn generation(&self, deployment: &Deployment) -> Result<Option<String>> {
        let shard = self.shard(&deployment.key.shard)?;
        shard.generation(deployment).await
    }

    /// Cuts a table into ranges of vids, and returns the first of each.
    pub async fn range_starts(&self, deployment: &Deployment, table: usize) -> Result<Vec<i64>> {
        let shard = self.shard(&deployment.key.shard)?;
        digest::range_starts(&shard.db, deployment, table, self.chunk_rows).await
    }

    /// The vid from which a table has about `count` versions.
    pub async fn tail(&self, deployment: &Deployment, table: usize, count: u32) -> Result<i64> {
        let shard = self.shard(&deployment.key.shard)?;
        tail::start(&shard.db, deployment, table, count).await
    }

    /// The digest of the rows that a plain copy makes of these versions, without `_gs_gid`; and the
    /// state that it was read in.
    pub async fn digest(
        &self,
        selection: &Selection<'_>,
        vids: RangeInclusive<i64>,
    ) -> Result<(String, SourceState)> {
        let shard = self.shard(&selection.deployment.key.shard)?;
        digest::digest(&shard.readers(), selection, vids).await
    }
}

#[async_trait]
impl Source for PostgresSource {
    async fn states(&self, deployments: &[&Deployment]) -> Vec<Result<Option<SourceState>>> {
        let shards = BTreeSet::from_iter(deployments.iter().map(|d| d.key.shard.as_str()));
        let states = self.ask_each(shards, |shard| async move {
            let (ids, link) = (ids_in(shard, deployments), shard.link());
            let read = async { head::read(&*link.client().await?, &ids).await };
            link.promptly(read).await
        });
        let states = states.await;
        let state = |asked: &&Deployment| match &states[asked.key.shard.as_str()] {
            Ok(states) => Ok(states.get(&asked.key.id).cloned()),
            Err(error) => Err(error.clone()),
        };
        deployments.iter().map(state).collect()
    }

    async fn tap(&self, deployment: &Deployment, tables: &[usize]) -> Result<WalCoverage> {
        let shard = self.shard(&deployment.key.shard)?;
        shard.tap(deployment, tables).await
    }

    async fn covers(&self, spans: &[WalSpan]) -> Vec<Result<bool>> {
        let shards = BTreeSet::from_iter(spans.iter().map(|s| s.deployment.key.shard.as_str()));
        let carried = self
            .ask_each(shards, |shard| carried_since(shard, spans))
            .await;
        let covers = |span: &WalSpan| match &carried[span.deployment.key.shard.as_str()] {
            Ok(None) => Ok(true),
            Ok(Some(carried)) => Ok((Tapped::of_span(span).iter())
                .all(|table| carried.get(table).is_some_and(|from| *from <= span.since))),
            Err(error) => Err(error.clone()),
        };
        spans.iter().map(covers).collect()
    }

    fn head_log(&self, shard: &str, deployments: Vec<Arc<Deployment>>, from: Lsn) -> HeadLog {
        let shard = self.shard(shard).cloned();
        let open = async move {
            let shard = shard?;
            let slot = shard.slot_name().await?;
            let reader = HeadReader::open(&shard.db, &slot, deployments, from).await?;
            Ok::<_, Error>(stream::try_unfold(reader, |mut reader| async move {
                let moves = reader.next().await;
                moves.map(|moves| Some((moves, reader)))
            }))
        };
        stream::once(open).try_flatten().boxed()
    }

    async fn snapshot_point(&self, deployment: &Deployment) -> Result<SnapshotPoint> {
        let link = self.shard(&deployment.key.shard)?.link();
        let read = async { snapshot::snapshot_point(&*link.client().await?, deployment).await };
        link.promptly(read).await
    }

    fn scan(&self, scan: Scan) -> BoxStream<'static, Result<Chunk>> {
        match self.shard(&scan.deployment.key.shard) {
            Ok(shard) => scan::scan(shard.readers(), scan, self.chunk_rows),
            Err(error) => stream::iter([Err(error)]).boxed(),
        }
    }

    fn read_blocks(
        &self,
        request: BlockRangeRequest,
    ) -> BoxFuture<'static, Result<BlockRangeRead>> {
        let shard = self.shard(&request.deployment.key.shard).cloned();
        let task = tokio::spawn(async move {
            let blocks =
                |client: Arc<Client>| async move { block_range::read(&client, &request).await };
            Ok(unless_blocking(&shard?.db, blocks)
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
    ) -> Result<Option<(SourceState, Vec<Found>)>> {
        let shard = self.shard(&deployment.key.shard)?;
        let read = |client: Arc<Client>| async move {
            lookup::still_live(&client, deployment, endings).await
        };
        retry_briefly(|| give_way(&shard.db, read)).await
    }

    async fn rewrites(
        &self,
        deployment: &Deployment,
        table: usize,
        through: Block,
        since: Option<Xid>,
    ) -> Result<Rewrites> {
        let read = |client: Arc<Client>| async move {
            rewritten::rewrites(&client, deployment, table, through, since).await
        };
        give_way(&self.shard(&deployment.key.shard)?.db, read).await
    }

    async fn note_heads(&self, deployments: &[&Deployment]) -> Result<()> {
        let shards = BTreeSet::from_iter(deployments.iter().map(|d| d.key.shard.as_str()));
        let noted = self.ask_each(shards, |shard| async move {
            let ids = ids_in(shard, deployments);
            let note = history::note_heads(&shard.db, &shard.pipeline, &ids);
            shard.link().promptly(note).await
        });
        noted.await.into_values().collect()
    }

    async fn history(&self, deployment: &Deployment, timelines: bool) -> Result<ServerHistory> {
        let shard = self.shard(&deployment.key.shard)?;
        let read = history::read(&shard.db, &shard.pipeline, deployment.key.id, timelines);
        shard.link().promptly(read).await
    }

    async fn store_receipt(&self, folder: &str, text: &str) -> Result<()> {
        let Shard { db, pipeline, .. } = &*self.primary;
        retry_briefly(|| {
            db.link
                .promptly(receipts::store(db, pipeline, folder, text))
        })
        .await
    }

    async fn receipt(&self, folder: &str) -> Result<Option<String>> {
        let Shard { db, pipeline, .. } = &*self.primary;
        db.link.promptly(receipts::read(db, pipeline, folder)).await
    }
}

fn ids_in(shard: &Shard, deployments: &[&Deployment]) -> Vec<i32> {
    let own = deployments.iter().filter(|d| d.key.shard == shard.name);
    own.map(|deployment| deployment.key.id).collect()
}

/// Since when the log has carried the tables of the shard's spans. `None` if it covers them all.
async fn carried_since(
    shard: &Arc<Shard>,
    spans: &[WalSpan],
) -> Result<Option<HashMap<Tapped, Lsn>>> {
    let own = Vec::from_iter(
        spans
            .iter()
            .filter(|span| span.deployment.key.shard == shard.name),
    );
    if own.iter().all(|span| span.until.is_some()) {
        if shard.watch.vouches_for(&own).await {
            return Ok(None);
        }
        if shard.watch.begin() {
            let shard = shard.clone();
            tokio::spawn(async move { shard.watch.run(shard.publication().await).await });
        }
    }
    let tables = BTreeSet::from_iter(own.into_iter().flat_map(Tapped::of_span));
    let read = || {
        let read = async { shard.publication().await?.carried_since(&tables).await };
        shard.link().promptly(read)
    };
    retry_briefly(read).await.map(Some)
}

/// Keeps a cut connection to the source from costing a sink its open transaction.
async fn retry_briefly<T, F: Future<Output = Result<T>>>(attempt: impl Fn() -> F) -> Result<T> {
    let start = Instant::now();
    loop {
        match attempt().await {
            Err(error) if error.is_transient() && start.elapsed() < BRIEF_RETRIES => {
                tracing::debug!("{}; retrying", error.message);
                tokio::time::sleep(RETRY_PAUSE).await;
            }
            outcome => return outcome,
        }
    }
}
