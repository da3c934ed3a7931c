//! The `file` sink: a change log in Parquet or CSV, in a folder or on S3.
//!
//! Rows wait in temporary files until they are large or old enough, and the checkpoint is stored
//! only once all before it is published. A crash therefore repeats rows but loses none. Files are
//! never changed, so a finished load leaves a record that voids the feed's rows of earlier epochs.

mod bucket;
mod csv;
mod log;
mod options;
mod parquet;
mod place;
mod roll;
mod store;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::try_join_all;
use serde_json::json;
use tokio::time::Instant;

use self::log::{Entry, Log};
use self::options::FileOptions;
use self::place::Place;
use self::roll::Roll;
use super::{Capabilities, Context, Destination, Feed, Flush, Keep, Load, Sink, Stage};
use super::{OptionsFormat, SecretKey, SinkType};
use crate::checkpoint::{Checkpoint, Incarnation};
use crate::model::{Change, Error, FeedId, Result, RowBuilder, digest, printable};

const ROLL_SIZE: u64 = 128 << 20;
const ROLL_INTERVAL: Duration = Duration::from_secs(60);
/// Bounds the temporary file when many feeds each stay below their size.
const MOST_WAITING_ROLLS: u64 = 4;
/// Each costs a request, so probes take the folders in turn.
const FOLDERS_PER_PROBE: usize = 4;

pub static TYPE: SinkType = SinkType {
    name: "file",
    options: OptionsFormat::of::<FileOptions>(),
    secret: SecretKey::Optional("The `s3` secret."),
    presets: &[options::PARQUET, options::CSV],
    capabilities: |_| Capabilities::default(),
    connect: |destination, context| {
        Box::pin(async { Ok(Box::new(FileSink::new(context, destination)?) as _) })
    },
};

/// All of a pipeline's file sinks with one secret, so that they share one bound on memory.
pub struct FileSink {
    /// By sink name. Each has a copy of the checkpoint, since any may be edited out of the file.
    places: BTreeMap<String, Arc<Place>>,
    logs: Vec<Arc<Log>>,
    tokens: VecDeque<(Arc<Log>, i64)>,
    waiting: Waiting,
    /// Starts from the clock, so it also rises across restarts and makes file names unique.
    sequence: i64,
    builder: RowBuilder,
}

#[derive(Default)]
struct Waiting {
    roll: Option<Roll>,
    /// By log.
    bytes: HashMap<usize, u64>,
    due: Option<Instant>,
}

fn roll_size(options: &FileOptions) -> u64 {
    options.roll_size.unwrap_or(ROLL_SIZE)
}

fn join(folder: &str, name: &str) -> String {
    format!("{}/{name}", folder.trim_end_matches('/'))
}

fn now_nanos() -> i64 {
    chrono::Utc::now().timestamp_nanos_opt().unwrap_or_default()
}

impl FileSink {
    pub fn new(context: &Context, destination: &Destination) -> Result<Self> {
        let mut places = BTreeMap::new();
        for sink in &destination.sinks {
            if let Ok(FileOptions { path, .. }) = sink.options.get() {
                let (secret, others) =
                    (destination.secret.as_ref(), Vec::from_iter(places.values()));
                let place = Place::new(&context.pipeline, path, secret, &others)?;
                places.insert(sink.name.clone(), Arc::new(place));
            }
        }
        Ok(Self {
            places,
            logs: Vec::new(),
            tokens: VecDeque::new(),
            waiting: Waiting::default(),
            sequence: now_nanos(),
            builder: RowBuilder::default(),
        })
    }

    fn new_log(&self, feed: &Arc<Feed>) -> Result<Log> {
        let log = match (feed.options.get(), self.places.get(&feed.sink)) {
            (Ok(options), Some(place)) => Log::new(feed, options, place),
            _ => Err(Error::definite("not a file sink")),
        };
        log.map_err(|error| error.at(printable(&feed.target)))
    }

    fn log(&mut self, feed: &Arc<Feed>) -> Result<(usize, Arc<Log>)> {
        let mut known = self.logs.iter().enumerate();
        if let Some((index, log)) = known.find(|(_, log)| log.feed == *feed) {
            return Ok((index, log.clone()));
        }
        let log = Arc::new(self.new_log(feed)?);
        self.logs.push(log.clone());
        Ok((self.logs.len() - 1, log))
    }

    async fn roll(&mut self) -> Result<()> {
        match std::mem::take(&mut self.waiting).roll {
            Some(roll) => roll.finish().await,
            None => Ok(()),
        }
    }

    async fn record_load(
        &mut self,
        feed: &Arc<Feed>,
        rows_of: &FeedId,
        load: &Load,
        keep: Keep,
    ) -> Result<()> {
        self.roll().await?;
        let (_, log) = self.log(feed)?;
        log.place.record_load(feed, rows_of, load, keep).await
    }
}

#[async_trait]
impl Sink for FileSink {
    fn capabilities(&self) -> Capabilities {
        Capabilities::default()
    }

    async fn check(&mut self, feeds: &[Arc<Feed>]) -> Vec<Error> {
        let mut errors = Vec::new();
        for feed in feeds {
            match self.new_log(feed) {
                Err(error) => errors.push(error),
                // The other paths are likely to fail alike, and perhaps as slowly.
                Ok(log) => {
                    if let Err(error) = log.place.store.check(&feed.target).await {
                        errors.push(error);
                        break;
                    }
                }
            }
        }
        errors.dedup();
        errors
    }

    async fn checkpoint(&mut self) -> Result<Option<Checkpoint>> {
        let copies = try_join_all(self.places.values().map(|place| place.checkpoint())).await?;
        Ok(copies
            .into_iter()
            .flatten()
            .max_by_key(|copy| (copy.epoch, copy.sequence)))
    }

    async fn claim(&mut self) -> Result<Option<Checkpoint>> {
        for place in self.places.values() {
            place.store.clear_drafts().await?;
        }
        self.checkpoint().await
    }

    async fn prepare(&mut self, feed: &Arc<Feed>) -> Result<Incarnation> {
        let (_, log) = self.log(feed)?;
        let token = match log.place.token(feed).await? {
            Some(token) => token,
            None => log.place.new_token(feed).await?,
        };
        // Files in another format are no use to a reader of this one.
        let incarnation = json!([token, log.options.format, log.options.encoding().values]);
        self.tokens.retain(|(known, _)| known.feed.id != feed.id);
        self.tokens.push_back((log, token));
        Ok(Incarnation::of_rows(digest([incarnation.to_string()], 16)))
    }

    async fn write(&mut self, feed: &Arc<Feed>, _stage: Stage, changes: Vec<Change>) -> Result<()> {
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
        let roll = self.waiting.roll.get_or_insert_with(Roll::start);
        roll.push(log.clone(), entries).await?;
        let (now, waiting) = (Instant::now(), &mut self.waiting);
        let own = waiting.bytes.entry(index).or_default();
        *own += bytes;
        let size = roll_size(&log.options);
        let full = *own >= size || waiting.bytes.values().sum::<u64>() / MOST_WAITING_ROLLS >= size;
        let wait = log.options.roll_interval.unwrap_or(ROLL_INTERVAL);
        let due = if full {
            Some(now)
        } else {
            now.checked_add(wait)
        };
        waiting.due = waiting.due.into_iter().chain(due).min();
        Ok(())
    }

    async fn finish_load(
        &mut self,
        feed: &Arc<Feed>,
        load: &Load,
        keep: Keep,
        _dropped: &[String],
    ) -> Result<()> {
        self.record_load(feed, &feed.id, load, keep).await
    }

    async fn evict(&mut self, feed: &Arc<Feed>, gone: &FeedId, load: &Load) -> Result<()> {
        self.record_load(feed, gone, load, Keep::Nothing).await
    }

    async fn commit(&mut self, checkpoint: &Checkpoint, flush: Flush) -> Result<bool> {
        let due = self.waiting.due.is_some_and(|due| due <= Instant::now());
        let cheap = flush == Flush::Durable && self.waiting.roll.is_none();
        if !(flush == Flush::Final || due || cheap) {
            return Ok(false);
        }
        self.roll().await?;
        let json = crate::checkpoint::encode(checkpoint);
        try_join_all(
            self.places
                .values()
                .map(|place| place.store_checkpoint(&json)),
        )
        .await?;

        Ok(true)
    }

    async fn probe(&mut self) -> Result<()> {
        let count = self.tokens.len().min(FOLDERS_PER_PROBE);
        self.tokens.rotate_right(count);
        for (log, token) in self.tokens.iter().take(count) {
            if log.place.token(&log.feed).await? != Some(*token) {
                return Err(Error::transient(format!(
                    "{} has vanished",
                    printable(&log.feed.target)
                )));
            }
        }
        Ok(())
    }
}
