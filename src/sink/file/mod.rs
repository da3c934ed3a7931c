//! The `file` sink: a change log in Parquet or CSV, in a folder or on S3.
//!
//! Rows wait in temporary files until they are large or old enough, and the checkpoint is stored
//! only once all before it is published. A crash therefore repeats rows but loses none. Files are
//! never changed, so a finished load leaves a record that voids the feed's rows of earlier epochs.

mod change_log;
mod csv;
mod disk;
mod folder;
mod number_type;
mod options;
mod parquet;
mod root;
mod s3;
mod s3_errors;
mod writer;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use async_trait::async_trait;
use futures_util::future::try_join_all;
use indexmap::IndexMap;
use serde_json::Value;
use tokio::time::Instant;

use self::change_log::{ChangeLog, Entry};
use self::folder::{Folder, Inventory};
use self::options::FileOptions;
use self::root::Root;
use self::s3::Bucket;
use self::writer::FileWriter;
use super::json::add_member;
use super::protocol::events::{Checkpoints, EventLog, EventStream, Fence, LoadEnd};
use super::{
    Capabilities, Context, Destination, Feed, Flush, OptionsFormat, SecretKey, Sink, SinkType,
    unused_overrides,
};
use crate::checkpoint::{self, Checkpoint, Incarnation};
use crate::model::{Change, Error, Result, RowBuilder, printable};

pub static TYPE: SinkType = SinkType {
    name: "file",
    options: OptionsFormat::of::<FileOptions>(),
    secret: SecretKey::Optional("The `s3` secret."),
    presets: &[options::PARQUET, options::CSV],
    capabilities: |_| Capabilities {
        keeps_events: true,
        ..Capabilities::default()
    },
    connect: |destination, context| Box::pin(async { FileSink::connect(destination, context) }),
};

/// How many times `batch_size` may wait in all, when many feeds each stay below it.
const MOST_WAITING_BATCHES: u64 = 4;
const FOLDERS_PER_PROBE: usize = 4;
/// The member of a checkpoint file that has the inventories.
const INVENTORIES: &str = "files";

/// All of a pipeline's file sinks with one secret, so that they share one bound on memory.
struct FileSink {
    pipeline: String,
    claimed: bool,
    /// By sink name. Each has a copy of the checkpoint, since any may be edited out of the file.
    roots: BTreeMap<String, Arc<Root>>,
    /// By path, as the checkpoint had them.
    inventories: BTreeMap<String, Inventory>,
    /// By path, those that feeds have been prepared for.
    folders: IndexMap<String, Folder>,
    logs: Vec<Arc<ChangeLog>>,
    waiting: Waiting,
    /// Starts from the clock, so it also rises across restarts and makes file names unique.
    sequence: i64,
    builder: RowBuilder,
    /// How many folders have been probed, and when the next is due.
    probes: (usize, Instant),
}

#[derive(Default)]
struct Waiting {
    writer: Option<FileWriter>,
    /// By log.
    bytes: HashMap<usize, u64>,
    due: Option<Instant>,
}

impl FileSink {
    fn connect(destination: &Destination, context: &Context) -> Result<Box<dyn Sink>> {
        let fence = Fence::new(context, &format!("file {}", destination.name));
        let (mut roots, mut buckets) = (BTreeMap::new(), BTreeMap::new());
        for sink in &destination.sinks {
            let FileOptions { path, .. } = sink.options.get()?;
            let name = s3::bucket_of(path);
            if let Some(name) = name.filter(|name| !buckets.contains_key(name)) {
                buckets.insert(
                    name,
                    Arc::new(Bucket::new(name, destination.secret.as_ref())?),
                );
            }
            let bucket = name.and_then(|name| buckets.get(&name)).cloned();
            roots.insert(
                sink.name.clone(),
                Arc::new(Root::new(&context.pipeline, path, bucket, &fence)),
            );
        }
        let sink = Self {
            pipeline: context.pipeline.clone(),
            claimed: false,
            roots,
            inventories: BTreeMap::new(),
            folders: IndexMap::new(),
            logs: Vec::new(),
            waiting: Waiting::default(),
            sequence: chrono::Utc::now().timestamp_nanos_opt().unwrap_or_default(),
            builder: RowBuilder::default(),
            probes: (0, Instant::now()),
        };
        Ok(EventStream::boxed(fence, sink))
    }

    fn root(&self, feed: &Feed) -> Result<Arc<Root>> {
        let root = self.roots.get(&feed.sink).cloned();
        root.ok_or_else(|| Error::definite("the feed is of another sink"))
    }

    fn folder(&mut self, feed: &Feed) -> Result<&mut Folder> {
        let folder = self.folders.get_mut(&feed.target);
        folder.ok_or_else(|| Error::definite("the feed was not prepared"))
    }

    fn log(&mut self, feed: &Arc<Feed>) -> Result<(usize, Arc<ChangeLog>)> {
        let mut known = self.logs.iter().enumerate();
        if let Some((index, log)) = known.find(|(_, log)| log.feed == *feed) {
            return Ok((index, log.clone()));
        }
        let root = self.root(feed)?;
        let log = Arc::new(ChangeLog::new(
            feed,
            &root,
            &self.folder(feed)?.partition_keys,
        )?);
        self.logs.push(log.clone());
        Ok((self.logs.len() - 1, log))
    }

    async fn check_feed(&self, feed: &Arc<Feed>) -> Result<()> {
        let root = self.root(feed)?;
        ChangeLog::new(feed, &root, &BTreeSet::new())
            .map_err(|error| error.at(printable(&feed.target)))?;
        root.check(&feed.target).await?;
        folder::check_owner(&self.pipeline, &root, feed).await
    }

    async fn publish(&mut self) -> Result<()> {
        if let Some(writer) = std::mem::take(&mut self.waiting).writer {
            for file in writer.finish().await? {
                let feed = &file.log.feed;
                self.folder(feed)?
                    .add_file(&feed.id, file.sequence, file.size);
            }
        }
        Ok(())
    }

    /// The newest copy of the checkpoint, and the file that it is in.
    async fn newest(&self) -> Result<Option<(Checkpoint, Vec<u8>)>> {
        let copies = self.roots.values().map(|root| async move {
            let path = root.checkpoint_path();
            let copy = root
                .get(&path)
                .await?
                .map(|json| Ok((checkpoint::decode(&json)?, json)));
            copy.transpose()
                .map_err(|error: Error| error.at(printable(&path)))
        });
        let copies = try_join_all(copies).await?.into_iter().flatten();
        Ok(copies.max_by_key(|(copy, _)| (copy.epoch, copy.sequence)))
    }
}

#[async_trait]
impl Checkpoints for FileSink {
    async fn read(&mut self) -> Result<Option<Checkpoint>> {
        let Some((checkpoint, json)) = self.newest().await? else {
            return Ok(None);
        };
        let mut file: Value = serde_json::from_slice(&json).unwrap_or_default();
        self.inventories = serde_json::from_value(file[INVENTORIES].take()).unwrap_or_default();
        Ok(Some(checkpoint))
    }

    async fn claim(&mut self) -> Result<Option<Checkpoint>> {
        self.claimed = true;
        try_join_all(self.roots.values().map(|root| root.clear_drafts())).await?;
        self.read().await
    }

    async fn commit(&mut self, checkpoint: &Checkpoint, _flush: Flush) -> Result<bool> {
        let current = self
            .folders
            .iter()
            .map(|(path, folder)| (path, &folder.inventory));
        let inventories = BTreeMap::from_iter(self.inventories.iter().chain(current));
        let mut json = checkpoint::encode(checkpoint).into_bytes();
        add_member(&mut json, INVENTORIES, &inventories);
        let json = &json;
        let copies = self
            .roots
            .values()
            .map(|root| async move { root.put(&root.checkpoint_path(), json).await });
        try_join_all(copies).await.map(|_| true)
    }
}

#[async_trait]
impl EventLog for FileSink {
    fn checkpoints(&mut self) -> Option<&mut dyn Checkpoints> {
        Some(self)
    }

    async fn check(&mut self, feeds: &[Arc<Feed>]) -> Vec<Error> {
        let overrides = unused_overrides(feeds, |options: &FileOptions| &options.number_types);
        // Once it runs, it is asked about one subgraph's feeds at a time.
        let mut errors = Vec::from_iter(overrides.filter(|_| !self.claimed));
        for feed in feeds {
            errors.extend(self.check_feed(feed).await.err());
            // The other paths are likely to fail alike, and perhaps as slowly.
            if errors.iter().any(Error::is_transient) {
                break;
            }
        }
        errors.dedup();
        errors
    }

    async fn prepare(&mut self, feed: &Arc<Feed>) -> Result<Incarnation> {
        let (root, path) = (self.root(feed)?, &feed.target);
        if !self.folders.contains_key(path) {
            let inventory = self.inventories.remove(path).unwrap_or_default();
            self.folders
                .insert(path.clone(), Folder::open(&root, path, inventory).await?);
        }
        let (pipeline, sequence) = (self.pipeline.clone(), self.sequence);
        self.folder(feed)?
            .prepare(&pipeline, &root, feed, sequence)
            .await
    }

    async fn append(&mut self, feed: &Arc<Feed>, changes: Vec<Change>) -> Result<()> {
        let (index, log) = self.log(feed)?;
        let mut event_id = String::new();
        let (mut entries, mut bytes) = (Vec::with_capacity(changes.len()), 0);
        for change in changes {
            self.sequence += 1;
            let row = log.row(&change, self.sequence, &mut event_id, &mut self.builder);
            bytes += row.encoded().len() as u64;
            entries.push(Entry {
                log: index as u32,
                partition: log.partition(&row)?,
                sequence: self.sequence,
                row,
            });
        }
        let (now, waiting) = (Instant::now(), &mut self.waiting);
        let writer = waiting.writer.get_or_insert_with(FileWriter::start);
        writer.push(log.clone(), entries).await?;
        let own = waiting.bytes.entry(index).or_default();
        *own += bytes;
        let size = log.options.file_size;
        let full =
            *own >= size || waiting.bytes.values().sum::<u64>() / MOST_WAITING_BATCHES >= size;
        let due = if full {
            Some(now)
        } else {
            now.checked_add(log.options.flush_interval)
        };
        waiting.due = waiting.due.into_iter().chain(due).min();
        Ok(())
    }

    async fn mark(&mut self, feed: &Arc<Feed>, end: &LoadEnd) -> Result<()> {
        self.publish().await?;
        self.folder(feed)?.record_load(end).await
    }

    async fn flush(&mut self, flush: Flush) -> Result<bool> {
        let is_due = self.waiting.due.is_some_and(|due| due <= Instant::now());
        let is_cheap = flush == Flush::Durable && self.waiting.writer.is_none();
        if flush != Flush::Final && !is_due && !is_cheap {
            return Ok(false);
        }
        self.publish().await.map(|()| true)
    }

    /// Takes the folders in turn.
    async fn probe(&mut self) -> Result<()> {
        let (count, due) = &mut self.probes;
        if *due > Instant::now() {
            return Ok(());
        }
        *due = Instant::now();
        for _ in 0..self.folders.len().min(FOLDERS_PER_PROBE) {
            *count += 1;
            *due += self.folders[*count % self.folders.len()].probe().await?;
        }
        Ok(())
    }
}
