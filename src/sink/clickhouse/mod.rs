//! The `clickhouse` sink. Every change is a new row of a ReplacingMergeTree, whose version is
//! derived from the change itself. A repeat is therefore harmless, and the checkpoint can trail the
//! data. A reload writes every row under a higher epoch, then deletes those still under a lower one.

mod inspect;
mod layout;
mod options;
mod server;
mod table;
mod types;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use async_trait::async_trait;
use futures_util::{TryStreamExt, stream};
use tokio::task::JoinSet;

use self::layout::Layout;
use self::options::ClickHouseOptions;
use self::server::{SCAN_TIMEOUT, Server, ident, literal};
use self::table::{DURABLE, Fit, Wanted};
use self::types::write_string;
use super::inspect::Inspect;
use super::{Capabilities, Context, Destination, Feed, Flush, Keep, Load, Sink, Stage};
use super::{OptionsFormat, SecretKey, SinkType};
use crate::checkpoint::{Checkpoint, Incarnation};
use crate::model::{Change, Error, FeedId, Result, printable};

const CHECKPOINTS: &str = "graphtap_checkpoints";
/// Over all tables. As much again may be on its way to the server.
const BUFFER_BYTES: usize = 8 << 20;
const PARALLEL_INSERTS: usize = 4;

pub static TYPE: SinkType = SinkType {
    name: "clickhouse",
    options: OptionsFormat::of::<ClickHouseOptions>(),
    secret: SecretKey::Required("The secret that holds the server's URL."),
    presets: &[options::PRESET],
    capabilities,
    connect: |destination, context| {
        Box::pin(async { Ok(Box::new(ClickHouseSink::new(context, destination)?) as _) })
    },
};

/// Moving a row in a custom sort key takes the row as it was.
fn capabilities(destination: &Destination) -> Capabilities {
    let mut options = destination
        .sinks
        .iter()
        .flat_map(|sink| sink.options.get::<ClickHouseOptions>());
    Capabilities {
        state_only: options.all(|options| options.order().is_none()),
        ..Capabilities::default()
    }
}

pub struct ClickHouseSink {
    server: Server,
    pipeline: String,
    feeds: HashMap<FeedId, (Arc<Feed>, Arc<Layout>)>,
    /// By the statement that inserts them.
    buffers: HashMap<String, Buffer>,
    /// At most one task, so that inserts keep their order.
    sending: JoinSet<Result<()>>,
    claimed: bool,
}

#[derive(Default)]
struct Buffer {
    bytes: Vec<u8>,
    rows: usize,
}

impl ClickHouseSink {
    pub fn new(context: &Context, destination: &Destination) -> Result<Self> {
        Ok(Self {
            server: Server::new(destination.required_secret()?)?,
            pipeline: context.pipeline.clone(),
            feeds: HashMap::new(),
            buffers: HashMap::new(),
            sending: JoinSet::new(),
            claimed: false,
        })
    }

    async fn layout(&mut self, feed: &Arc<Feed>) -> Result<Arc<Layout>> {
        match self.feeds.get(&feed.id) {
            Some((known, layout)) if known == feed => Ok(layout.clone()),
            _ => self.make_fit(feed).await,
        }
    }

    async fn make_fit(&mut self, feed: &Arc<Feed>) -> Result<Arc<Layout>> {
        let fitted = async {
            let wanted = Wanted::new(&self.server, feed).await?;
            let mut fit = wanted.fit().await?;
            if let Fit::After(statement) = &fit {
                self.server.execute(statement).await?;
                fit = wanted.fit().await?;
            }
            match fit {
                Fit::Ready(layout) => Ok(Arc::new(layout)),
                Fit::After(_) => Err(Error::transient(
                    "the table changed while it was being made",
                )),
            }
        };
        let layout = fitted.await.map_err(|error| in_table(error, feed))?;
        self.feeds
            .insert(feed.id.clone(), (feed.clone(), layout.clone()));
        Ok(layout)
    }

    async fn await_sent(&mut self) -> Result<()> {
        match self.sending.join_next().await {
            Some(sent) => {
                sent.map_err(|error| Error::definite(format!("an insert failed: {error}")))?
            }
            None => Ok(()),
        }
    }

    /// Starts to insert what is buffered, so that the server works while the next rows are read.
    async fn send(&mut self) -> Result<()> {
        self.await_sent().await?;
        let (server, buffers) = (self.server.clone(), std::mem::take(&mut self.buffers));
        self.sending.spawn(
            stream::iter(buffers.into_iter().map(Ok)).try_for_each_concurrent(
                PARALLEL_INSERTS,
                move |(statement, buffer): (String, Buffer)| {
                    let server = server.clone();
                    async move { server.insert(&statement, buffer.bytes.into()).await }
                },
            ),
        );
        Ok(())
    }

    async fn flush(&mut self) -> Result<()> {
        self.send().await?;
        self.await_sent().await
    }

    async fn sweep(
        &mut self,
        feed: &Arc<Feed>,
        rows_of: &FeedId,
        load: &Load,
        keep: Keep,
    ) -> Result<()> {
        let Some((any, delete)) = self.layout(feed).await?.sweep(rows_of, load, keep) else {
            return Ok(());
        };
        self.flush().await?;
        if self
            .server
            .fetch_within::<u8>(SCAN_TIMEOUT, &any)
            .await?
            .is_empty()
        {
            return Ok(());
        }
        self.server.execute_within(SCAN_TIMEOUT, &delete).await
    }

    async fn create_checkpoints(&self) -> Result<()> {
        let Server { database, .. } = &self.server;
        // Asking first spares the user a privilege.
        let known = format!(
            "SELECT name FROM system.databases WHERE name = {}",
            literal(database)
        );
        if self.server.fetch::<String>(&known).await?.is_empty() {
            let create = format!("CREATE DATABASE IF NOT EXISTS {}", ident(database));
            self.server.execute(&create).await?;
        }
        let create = format!(
            "CREATE TABLE IF NOT EXISTS {} (pipeline String, sequence UInt64, checkpoint String) \
             ENGINE = ReplacingMergeTree(sequence) ORDER BY pipeline SETTINGS {DURABLE} COMMENT {}",
            self.server.qualify(CHECKPOINTS),
            literal(&table::mark())
        );
        self.server.execute(&create).await
    }
}

fn in_table(error: Error, feed: &Feed) -> Error {
    error.at(format_args!("table `{}`", printable(&feed.target)))
}

#[async_trait]
impl Sink for ClickHouseSink {
    async fn check(&mut self, feeds: &[Arc<Feed>]) -> Vec<Error> {
        if let Err(error) = self.server.execute("SELECT 1").await {
            return vec![error];
        }
        let mut errors = Vec::new();
        for feed in feeds {
            let fit = async { Wanted::new(&self.server, feed).await?.fit().await };
            let misfit = fit.await.err().map(|error| in_table(error, feed));
            // Later checks see only the feeds that are about to load.
            let unused = table::check_overrides(feed, feeds)
                .err()
                .filter(|_| !self.claimed);
            for error in unused.into_iter().chain(misfit) {
                if !errors.contains(&error) {
                    errors.push(error);
                }
            }
        }
        errors
    }

    async fn checkpoint(&mut self) -> Result<Option<Checkpoint>> {
        if table::find(&self.server, [CHECKPOINTS]).await?.is_empty() {
            return Ok(None);
        }
        let sql = format!(
            "SELECT checkpoint FROM {} FINAL WHERE pipeline = {}",
            self.server.qualify(CHECKPOINTS),
            literal(&self.pipeline)
        );
        let stored = self.server.fetch::<String>(&sql).await?.pop();
        stored
            .map(|json| crate::checkpoint::decode(json.as_bytes()))
            .transpose()
    }

    async fn claim(&mut self) -> Result<Option<Checkpoint>> {
        self.create_checkpoints().await?;
        self.claimed = true;
        self.checkpoint().await
    }

    async fn prepare(&mut self, feed: &Arc<Feed>) -> Result<Incarnation> {
        Ok(Incarnation::of_rows(
            &self.make_fit(feed).await?.incarnation,
        ))
    }

    async fn write(&mut self, feed: &Arc<Feed>, _stage: Stage, changes: Vec<Change>) -> Result<()> {
        let layout = self.layout(feed).await?;
        let most_rows = table::options(feed)?
            .batch_size
            .map_or(usize::MAX, |rows| rows.get() as usize);
        let mut changes = changes.into_iter().peekable();
        while changes.peek().is_some() {
            let others: usize = self.buffers.values().map(|buffer| buffer.bytes.len()).sum();
            let buffer = self.buffers.entry(layout.insert.clone()).or_default();
            let most_bytes = BUFFER_BYTES.saturating_sub(others - buffer.bytes.len());
            let mut full = false;
            while !full && let Some(change) = changes.next() {
                let written = layout.write(&change, &mut buffer.bytes);
                written.map_err(|error| in_table(feed.in_row(error, &change), feed))?;
                buffer.rows += 1;
                full = buffer.rows >= most_rows || buffer.bytes.len() >= most_bytes;
            }
            if full {
                self.send().await?;
            }
        }
        Ok(())
    }

    async fn finish_load(
        &mut self,
        feed: &Arc<Feed>,
        load: &Load,
        keep: Keep,
        _dropped: &[String],
    ) -> Result<()> {
        self.sweep(feed, &feed.id, load, keep).await
    }

    async fn evict(&mut self, feed: &Arc<Feed>, gone: &FeedId, load: &Load) -> Result<()> {
        self.sweep(feed, gone, load, Keep::Nothing).await
    }

    async fn commit(&mut self, checkpoint: &Checkpoint, flush: Flush) -> Result<bool> {
        if flush == Flush::Quick {
            self.send().await?;
            return Ok(false);
        }
        self.flush().await?;
        let mut row = Vec::new();
        write_string(self.pipeline.as_bytes(), &mut row);
        row.extend_from_slice(&checkpoint.sequence.to_le_bytes());
        write_string(crate::checkpoint::encode(checkpoint).as_bytes(), &mut row);
        let insert = format!(
            "INSERT INTO {} FORMAT RowBinary",
            self.server.qualify(CHECKPOINTS)
        );
        self.server.insert(&insert, row.into()).await?;

        Ok(true)
    }

    fn inspect(&mut self) -> Option<&mut dyn Inspect> {
        Some(self)
    }

    async fn probe(&mut self) -> Result<()> {
        let known = self
            .feeds
            .values()
            .map(|(feed, layout)| (feed.target.as_str(), &layout.incarnation));
        let mut known = BTreeMap::from_iter(known);
        for table in table::find(&self.server, known.keys().copied().chain([CHECKPOINTS])).await? {
            if known.get(table.name.as_str()) == Some(&&table.incarnation) {
                known.remove(table.name.as_str());
            }
        }
        match known.pop_first() {
            Some((name, _)) => Err(Error::transient(format!(
                "the table `{}` was dropped",
                printable(name)
            ))),
            None => Ok(()),
        }
    }
}
