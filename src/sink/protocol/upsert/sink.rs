//! Turns the engine's calls into inserts, sweeps and checkpoints.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::time::Instant;

use super::batches::Batches;
use super::state::{self, TableRecord, TableRecords};
use super::store::{Contents, Placement, Scan, Sweep, UpsertStore, UpsertTable};
use super::version::Version;
use crate::checkpoint::{Checkpoint, CheckpointStore, Claim, Incarnation};
use crate::model::{Change, Error, FeedId, Result, printable};
use crate::sink::inspect::{Inspect, Reading, RowStatus, RowSummary, Rows, Scope};
use crate::sink::{
    Capabilities, Context, Destination, Feed, Flush, Keep, Load, LoadedFeed, Sink, Stage,
};

pub const CAPABILITIES: Capabilities = Capabilities {
    atomic: false,
    state_only: true,
    stages: false,
    keeps_events: false,
    only_forward: false,
    commit_every: None,
};

/// A rank counts claims above this many bits, and one claim's writes within them.
const WRITE_BITS: u32 = 32;
/// The start of 2025. A claim has 31 bits, which last 68 years.
const CLAIMS_EPOCH: i64 = 1_735_689_600;
/// How often a table that gets no rows is looked at.
const OBSERVE_INTERVAL: Duration = Duration::from_secs(2);
const TABLES_PER_OBSERVATION: usize = 32;
/// Until the next [`Flush::Durable`]. Rows that are due before then are sent now.
const DURABLE_INTERVAL: Duration = Duration::from_secs(1);

pub struct UpsertSink<S: UpsertStore> {
    store: Arc<S>,
    pipeline: String,
    name: String,
    source: Arc<dyn CheckpointStore>,
    lock: Option<Box<dyn Claim>>,
    /// Of the last write.
    rank: u64,
    backed_up_epoch: u32,
    feeds: HashMap<FeedId, (Arc<Feed>, Arc<S::Table>)>,
    /// The prepared tables, by target.
    watched: BTreeMap<String, Watch>,
    records: TableRecords<S::Contents>,
    batches: Batches<S>,
    /// A durable commit was asked for while rows were held.
    owes_checkpoint: bool,
}

struct Watch {
    definition: u64,
    observed: Instant,
    /// Since it was last observed.
    written: bool,
}

impl<S: UpsertStore> UpsertSink<S> {
    pub fn new(destination: &Destination, context: &Context, store: S) -> Self {
        Self {
            store: Arc::new(store),
            pipeline: context.pipeline.clone(),
            name: format!("{} {}", destination.kind.name, destination.name),
            source: context.store.clone(),
            lock: None,
            rank: 0,
            backed_up_epoch: 0,
            feeds: HashMap::new(),
            watched: BTreeMap::new(),
            records: TableRecords::new(),
            batches: Batches::new(),
            owes_checkpoint: false,
        }
    }

    async fn open(&mut self, feed: &Arc<Feed>, create: bool) -> Result<Option<Arc<S::Table>>> {
        let table = self.store.open(feed, create).await;
        let Some(table) = table.map_err(|error| in_table::<S>(error, &feed.target))? else {
            return Ok(None);
        };
        let equal = self.feeds.values().find(|(_, known)| **known == table);
        let table = equal.map_or_else(|| Arc::new(table), |(_, known)| known.clone());
        let entry = (feed.clone(), table.clone());
        self.feeds.insert(feed.id.clone(), entry);
        Ok(Some(table))
    }

    async fn table(&mut self, feed: &Arc<Feed>) -> Result<Arc<S::Table>> {
        match self.feeds.get(&feed.id) {
            Some((known, table)) if known == feed => Ok(table.clone()),
            _ => self.reopen(feed).await,
        }
    }

    async fn reopen(&mut self, feed: &Arc<Feed>) -> Result<Arc<S::Table>> {
        let table = self.open(feed, false).await?;
        table.ok_or_else(|| changed::<S>(&feed.target, "was dropped or altered"))
    }

    /// Keeps the highest epoch and rank in the source too. Were the checkpoint lost or restored, a load
    /// might else get an epoch that rows already have, and leave the stale ones among them; and a
    /// write might lose to an older one.
    async fn back_up(&mut self, epoch: u32) -> Result<()> {
        let backup = Checkpoint {
            epoch,
            sequence: self.rank,
            ..Checkpoint::default()
        };
        if let Some(claim) = &self.lock {
            claim.write(&backup).await?;
            self.backed_up_epoch = epoch;
        }
        Ok(())
    }

    async fn back_up_epoch(&mut self, epoch: u32) -> Result<()> {
        match epoch > self.backed_up_epoch {
            true => self.back_up(epoch).await,
            false => Ok(()),
        }
    }

    /// The rank for a write, unless another process may have taken over.
    fn next_rank(&mut self) -> Result<u64> {
        self.lock.as_deref().map_or(Ok(()), Claim::check)?;
        self.rank += 1;
        Ok(self.rank)
    }

    /// Starts to insert the waiting rows. A table's first are awaited and observed, since its being
    /// emptied would otherwise pass for its still being empty.
    async fn send(&mut self) -> Result<()> {
        self.batches.finish().await?;
        let rank = self.next_rank()?;
        self.batches.send(&self.store, rank).await?;
        let is_empty = |target| {
            self.records
                .get(target)
                .is_some_and(|r| r.contents.is_empty())
        };
        if self
            .watched
            .iter()
            .any(|(target, watch)| watch.written && is_empty(target))
        {
            self.observe_written().await?;
        }
        Ok(())
    }

    /// Every row must have been sent.
    async fn observe_written(&mut self) -> Result<()> {
        self.batches.finish().await?;
        let written = self.watched.iter().filter(|(_, watch)| watch.written);
        let written = Vec::from_iter(written.map(|(target, _)| target.clone()));
        for targets in written.chunks(TABLES_PER_OBSERVATION) {
            self.observe(targets).await?;
        }
        Ok(())
    }

    /// Fails if a table is not as it was. The next connection's `check` or `prepare` then names or
    /// mends the cause.
    async fn observe(&mut self, targets: &[String]) -> Result<()> {
        let targets = Vec::from_iter(targets.iter().map(String::as_str));
        let (mut damaged, mut result) = (false, Ok(()));
        for (&target, now) in targets.iter().zip(self.store.observe(&targets).await?) {
            let (earlier, definition) = (self.records.remove(target), now.definition);
            let incarnation = earlier.as_ref().map(TableRecord::incarnation);
            let record = TableRecord::new(earlier, now, self.rank);
            if let Some(watch) = self.watched.get_mut(target) {
                let is_another = incarnation != Some(record.incarnation());
                if is_another || watch.written && record.contents.is_empty() {
                    result = Err(changed::<S>(target, "has lost or changed rows"));
                } else if watch.definition != definition {
                    result = Err(changed::<S>(target, "was altered"));
                }
                damaged |= is_another;
                (watch.observed, watch.written) = (Instant::now(), false);
            }
            self.records.insert(target.into(), record);
        }
        // The rows written since the checkpoint could hide the damage from the next connection.
        if damaged && let Some(checkpoint) = self.checkpoint().await? {
            self.save(&checkpoint).await?;
        }
        result
    }

    async fn save(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        let (text, rank) = (state::encode(checkpoint, &self.records)?, self.next_rank()?);
        self.store.write_state(&self.pipeline, rank, &text).await
    }

    async fn sweep(
        &mut self,
        feed: &Arc<Feed>,
        of: &FeedId,
        load: &Load,
        keep: Keep,
    ) -> Result<()> {
        self.send().await?;
        self.batches.finish().await?;
        // What hides rows from a read does not show in an observation.
        let table = self.reopen(feed).await?;
        let sweep = Sweep {
            feed: of,
            version: Version::of_load(load.epoch).just_below(),
            keep,
            rank: self.next_rank()?,
        };
        self.store.sweep(&table, &sweep).await
    }

    async fn read_state(&self) -> Result<(u64, String)> {
        let stored = self.store.read_state(&self.pipeline).await?;
        Ok(stored.unwrap_or_default())
    }
}

/// The clock is for when both the checkpoint and its backup in the source are lost.
fn next_claim(stored: u64) -> u64 {
    let seconds = chrono::Utc::now().timestamp() - CLAIMS_EPOCH;
    ((stored >> WRITE_BITS) + 1).max(seconds.try_into().unwrap_or(0)) << WRITE_BITS
}

fn in_table<S: UpsertStore>(error: Error, target: &str) -> Error {
    error.at(format_args!("{} `{}`", S::NOUN, printable(target)))
}

fn changed<S: UpsertStore>(target: &str, how: &str) -> Error {
    Error::transient(format!("the {} `{}` {how}", S::NOUN, printable(target)))
}

#[async_trait]
impl<S: UpsertStore> Sink for UpsertSink<S> {
    async fn check(&mut self, feeds: &[Arc<Feed>]) -> Vec<Error> {
        let mut errors = self.store.check(feeds, self.lock.is_none()).await;
        if errors.is_empty() {
            for feed in feeds {
                let error = self.store.open(feed, false).await.err();
                let error = error.map(|error| in_table::<S>(error, &feed.target));
                errors.extend(error.filter(|error| !errors.contains(error)));
            }
        }
        errors
    }

    async fn checkpoint(&mut self) -> Result<Option<Checkpoint>> {
        let (_, text) = self.read_state().await?;
        Ok(state::decode::<S::Contents>(&text)?.0)
    }

    async fn claim(&mut self) -> Result<Option<Checkpoint>> {
        self.lock = Some(self.source.claim(&self.name)?);
        self.store.create_state().await?;
        let (rank, text) = self.read_state().await?;
        let (mut checkpoint, records) = state::decode(&text)?;
        let backup = self.source.read(&self.name).await;
        let backup = backup.map_err(Error::in_source)?;
        let highest = backup
            .as_ref()
            .map_or(rank, |backup| rank.max(backup.sequence));
        (self.rank, self.records) = (next_claim(highest), records);
        for (target, record) in &self.records {
            self.store.recall(target, &record.contents);
        }
        // A pipeline has no backup before its first load.
        if let Some(Checkpoint { epoch, .. }) = backup {
            let checkpoint = checkpoint.get_or_insert_default();
            checkpoint.epoch = checkpoint.epoch.max(epoch);
            self.back_up(epoch).await?;
        }
        let rank = self.next_rank()?;
        self.store.write_state(&self.pipeline, rank, &text).await?;
        Ok(checkpoint)
    }

    async fn prepare(&mut self, feeds: &[Arc<Feed>]) -> Result<Vec<Incarnation>> {
        self.send().await?;
        self.batches.finish().await?;
        let mut incarnations = Vec::new();
        for feed in feeds {
            let target = &feed.target;
            let table = self.open(feed, true).await?;
            let table =
                table.ok_or_else(|| changed::<S>(target, "changed while it was being made"))?;
            let definition = table.definition();
            if let Some(watch) = self.watched.get_mut(target) {
                watch.definition = definition;
            }
            self.observe(std::slice::from_ref(target)).await?;
            let watch = Watch {
                definition,
                observed: Instant::now(),
                written: false,
            };
            self.watched.insert(target.clone(), watch);
            let record = self.records.get(target);
            incarnations.push(record.map(TableRecord::incarnation).unwrap_or_default());
        }
        Ok(incarnations)
    }

    fn needs_old_rows(&self, feed: &Feed) -> bool {
        let can_change = |index| index != feed.shape.gid() && !feed.shape.key.contains(&index);
        let table = self.feeds.get(&feed.id).map(|(_, table)| table);
        let mut columns = table
            .into_iter()
            .flat_map(|table| table.placement())
            .enumerate();
        columns.any(|(index, placement)| *placement != Placement::None && can_change(index))
    }

    async fn begin_load(&mut self, _: &[Arc<Feed>], load: &Load, resume: bool) -> Result<bool> {
        if !resume {
            self.back_up_epoch(load.epoch).await?;
        }
        Ok(true)
    }

    async fn write(&mut self, feed: &Arc<Feed>, _: Stage, changes: Vec<Change>) -> Result<()> {
        let table = self.table(feed).await?;
        let mut changes = changes.into_iter().peekable();
        while changes.peek().is_some() {
            if let Some(watch) = self.watched.get_mut(&feed.target) {
                watch.written = true;
            }
            for change in &mut changes {
                let full = self.batches.push(&table, &change);
                if full.map_err(|error| in_table::<S>(feed.in_row(error, &change), &feed.target))? {
                    self.send().await?;
                    break;
                }
            }
        }
        Ok(())
    }

    async fn finish_load(&mut self, feeds: &[LoadedFeed], load: &Load) -> Result<()> {
        for LoadedFeed { feed, keep, .. } in feeds {
            self.sweep(feed, &feed.id, load, *keep).await?;
        }
        Ok(())
    }

    async fn evict(&mut self, feed: &Arc<Feed>, gone: &FeedId, load: &Load) -> Result<()> {
        self.back_up_epoch(load.epoch).await?;
        self.sweep(feed, gone, load, Keep::Nothing).await
    }

    async fn commit(&mut self, checkpoint: &Checkpoint, flush: Flush) -> Result<bool> {
        self.owes_checkpoint |= flush != Flush::Quick;
        let holds = match flush {
            Flush::Quick => !self.batches.time_left().is_zero(),
            Flush::Durable => self.batches.time_left() > DURABLE_INTERVAL,
            Flush::Final => false,
        };
        if holds {
            return Ok(false);
        }
        self.send().await?;
        if !std::mem::take(&mut self.owes_checkpoint) {
            return Ok(false);
        }
        self.observe_written().await?;
        self.save(checkpoint).await.map(|()| true)
    }

    async fn probe(&mut self) -> Result<()> {
        // A table whose rows may be on their way is observed by the next durable commit.
        let is_due = |watch: &Watch| !watch.written && watch.observed.elapsed() >= OBSERVE_INTERVAL;
        let mut due = Vec::from_iter(self.watched.iter().filter(|(_, watch)| is_due(watch)));
        due.sort_by_key(|(_, watch)| watch.observed);
        let due = due.into_iter().take(TABLES_PER_OBSERVATION);
        let due = Vec::from_iter(due.map(|(target, _)| target.clone()));
        if !due.is_empty() {
            self.observe(&due).await?;
        }
        if self.read_state().await?.0 > self.rank {
            return Err(Error::transient("another process has claimed this sink"));
        }
        Ok(())
    }

    fn inspect(&mut self) -> Option<&mut dyn Inspect> {
        Some(self)
    }
}

#[async_trait]
impl<S: UpsertStore> Inspect for UpsertSink<S> {
    async fn rows(&mut self, scope: &Scope) -> Result<Reading<Rows>> {
        let (checkpoint, feed) = (self.checkpoint().await?, &scope.feed);
        let table = self.open(feed, false).await?;
        let served = checkpoint
            .as_ref()
            .and_then(|stored| stored.served(&feed.id));
        let (Some(table), Some((stream, record))) = (table, served) else {
            let content = None;
            return Ok(Reading {
                checkpoint,
                content,
            });
        };
        let (epoch, (reverts, block)) = (record.epoch, record.events_through(&stream.position));
        let next = Version::of_block(epoch, reverts, block + 1);
        let later = Scan::Written(next..Version::of_load(epoch.saturating_add(1)));
        // The second scan finds every change that the first may have seen.
        let scans = [(RowStatus::Ours, Scan::Live), (RowStatus::Unknown, later)];
        let mut rows = Rows::default();
        for (rank, (status, scan)) in (0..).zip(scans) {
            let mut push = |row| {
                rows.push(&RowSummary {
                    rank,
                    status,
                    ..row
                })
            };
            self.store.scan(&table, scope, &scan, &mut push).await?;
        }
        // Rows of a later epoch are wrong, unless a load has begun meanwhile.
        if self.checkpoint().await?.map(|now| now.epoch)
            != checkpoint.as_ref().map(|then| then.epoch)
        {
            return Err(Error::transient("a load began while it was being read"));
        }
        let content = Some(rows);
        Ok(Reading {
            checkpoint,
            content,
        })
    }

    async fn expect(&mut self, scope: &Scope, changes: Vec<Change>) -> Result<Vec<RowSummary>> {
        let (table, shape) = (self.table(&scope.feed).await?, &scope.feed.shape);
        let summary = |Change { row, id, .. }: &Change| {
            let (key, fingerprint) = table.digests(scope, row)?;
            Ok(RowSummary {
                key,
                rank: id.vid.into(),
                label: row.key_text(shape, &shape.key)?,
                fingerprint,
                ..RowSummary::default()
            })
        };
        changes.iter().map(summary).collect()
    }
}
