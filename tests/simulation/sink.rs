//! Models of the four kinds of sink, which fail at any call and check themselves at every commit.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use graphtap::checkpoint::{Checkpoint, FeedRecord, Incarnation, StreamRecord};
use graphtap::model::{Block, Cause, Change, Error, EventId, FeedId, Op, Result, Row};
use graphtap::sink::{Capabilities, Feed, Flush, Keep, Load, LoadStep, LoadedFeed, Sink, Stage};

use crate::oracle::Oracle;
use crate::source::Model;
use crate::subgraph::{ACCOUNT, Stored, TRANSFER};
use crate::trace;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Kind {
    /// Like Postgres: transactions, staged loads, and commits that may not be durable yet.
    Table,
    /// Like Kafka: small transactions of events, each of which must come once.
    Topic,
    /// Like ClickHouse: no transactions, and the highest version of a key wins.
    Versioned,
    /// Like a webhook under `start_at: latest`. What it got past its checkpoint is not judged, since
    /// that may be repeated.
    Forward,
}

impl Kind {
    pub fn keeps_events(self) -> bool {
        matches!(self, Self::Topic | Self::Forward)
    }

    pub fn capabilities(self) -> Capabilities {
        Capabilities {
            atomic: matches!(self, Self::Table | Self::Topic),
            state_only: !self.keeps_events(),
            stages: self == Self::Table,
            keeps_events: self.keeps_events(),
            only_forward: self == Self::Forward,
            commit_every: self.keeps_events().then_some(4),
        }
    }
}

/// Per `_gs_gid`, the last change's version and its row, unless it was a delete.
type Rows = BTreeMap<Vec<u8>, (u128, Option<Row>)>;

#[derive(Clone, Default)]
pub struct Contents {
    pub checkpoint: Option<Checkpoint>,
    rows: BTreeMap<FeedId, Arc<Rows>>,
    staged: BTreeMap<FeedId, Arc<Rows>>,
    /// The feeds whose loads have replaced their rows ahead of their end.
    merged: BTreeSet<FeedId>,
}

#[derive(Default)]
pub struct Store {
    pub committed: Contents,
    /// What a crash of the sink leaves.
    pub durable: Contents,
    pub oracle: Oracle,
    /// All that a consumer has seen, by event id.
    pub events: HashMap<String, Row>,
}

pub struct ModelSink {
    kind: Kind,
    model: Model,
    store: Arc<Mutex<Store>>,
    open: Contents,
    /// The events since the last commit.
    written: Vec<(String, Arc<Feed>, Change)>,
    /// The feeds that it has kept waiting in `run_ahead`.
    busy: BTreeSet<FeedId>,
}

impl ModelSink {
    pub fn new(kind: Kind, model: &Model, store: &Arc<Mutex<Store>>) -> Self {
        let open = store.lock().unwrap().committed.clone();
        Self {
            kind,
            model: model.clone(),
            store: store.clone(),
            open,
            written: Vec::new(),
            busy: BTreeSet::new(),
        }
    }

    fn may_fail(&self) -> Result<()> {
        if self.model.world().happens(50) {
            Err(Error::transient("the sink is away"))
        } else {
            Ok(())
        }
    }

    /// Without transactions, all that is written stays.
    fn leak(&self) -> Result<()> {
        if self.kind == Kind::Versioned {
            let mut store = self.store.lock().unwrap();
            store.committed.rows = self.open.rows.clone();

            store.durable = store.committed.clone();
        }
        self.may_fail()
    }

    fn sweep(&mut self, feed: &FeedId, load: &Load, keep: Keep) {
        let id = EventId {
            epoch: load.epoch,
            undone: 0,
            block: load.block,
            vid: 0,
            item: 0,
            cause: Cause::Load,
        };
        for entry in Arc::make_mut(self.open.rows.entry(feed.clone()).or_default()).values_mut() {
            if entry.0 < id.version() && !entry.1.as_ref().is_some_and(|row| keep.holds(row)) {
                *entry = (id.version(), None);
            }
        }
    }
}

#[async_trait]
impl Sink for ModelSink {
    async fn check(&mut self, _feeds: &[Arc<Feed>]) -> Vec<Error> {
        Vec::new()
    }

    async fn checkpoint(&mut self) -> Result<Option<Checkpoint>> {
        let json = self
            .open
            .checkpoint
            .as_ref()
            .map(graphtap::checkpoint::encode);
        json.map(|json| graphtap::checkpoint::decode(json.as_bytes()))
            .transpose()
    }

    async fn claim(&mut self) -> Result<Option<Checkpoint>> {
        self.may_fail()?;
        self.checkpoint().await
    }

    async fn prepare(&mut self, feeds: &[Arc<Feed>]) -> Result<Vec<Incarnation>> {
        self.may_fail()
            .map(|()| vec![Incarnation::default(); feeds.len()])
    }

    async fn begin_load(&mut self, feeds: &[Arc<Feed>], load: &Load, resume: bool) -> Result<bool> {
        assert!(
            self.written.is_empty(),
            "a load began over uncommitted writes"
        );
        for feed in feeds.iter().filter(|_| !resume) {
            self.open.staged.remove(&feed.id);
            self.open.merged.remove(&feed.id);
            let stored = self.open.checkpoint.clone().unwrap_or_default();
            self.store
                .lock()
                .unwrap()
                .oracle
                .load_begins(feed, load, &stored, &self.model.world());
        }
        Ok(!resume || !self.model.world().happens(10))
    }

    async fn write(&mut self, feed: &Arc<Feed>, stage: Stage, changes: Vec<Change>) -> Result<()> {
        for change in changes {
            let mut event = String::new();
            change.write_event_id(&feed.id, &mut event);
            trace!(
                "  {} {stage:?} {event} {:?}",
                feed.target,
                parse(&change.row, 0)
            );
            if self.kind == Kind::Versioned {
                let earlier = self
                    .store
                    .lock()
                    .unwrap()
                    .events
                    .insert(event.clone(), change.row.clone());
                assert!(
                    earlier.is_none_or(|row| row == change.row),
                    "{event} is two events"
                );
            }
            self.written.push((event, feed.clone(), change.clone()));
            let merged = self.open.merged.contains(&feed.id);
            assert!(
                !merged || stage == Stage::Replay,
                "a merged table was served"
            );
            assert!(
                stage == Stage::Live || !self.busy.contains(&feed.id),
                "a load did not stand still"
            );
            let staged = self.kind == Kind::Table && stage != Stage::Live && !merged;
            let rows = if staged {
                &mut self.open.staged
            } else {
                &mut self.open.rows
            };
            let key = change.row.field(feed.shape.gid()).unwrap().to_vec();
            let entry = Arc::make_mut(rows.entry(feed.id.clone()).or_default())
                .entry(key)
                .or_default();
            if self.kind != Kind::Versioned || change.id.version() >= entry.0 {
                *entry = (
                    change.id.version(),
                    (change.op != Op::Delete).then_some(change.row),
                );
            }
        }
        self.leak()
    }

    async fn run_ahead(&mut self, step: &LoadStep) -> Result<bool> {
        let ids = BTreeSet::from_iter(step.feeds().iter().map(|feed| feed.id.clone()));
        if self.kind != Kind::Table || ids.is_subset(&self.open.merged) {
            self.busy.retain(|id| !ids.contains(id));
            return Ok(true);
        }
        if !self.busy.is_superset(&ids) || self.model.world().random.bool() {
            self.busy.extend(ids);
            return self.may_fail().map(|()| false);
        }
        let LoadStep::Finish(feeds) = step else {
            self.busy.retain(|id| !ids.contains(id));
            return Ok(true);
        };
        // In a transaction of its own, which is committed before the engine hears of it.
        let store = self.store.clone();
        for LoadedFeed { feed, keep, .. } in feeds {
            for contents in [&mut self.open, &mut store.lock().unwrap().committed] {
                contents.merge(&feed.id, *keep);
            }
        }
        self.model.world().count("early merge");
        self.may_fail().map(|()| false)
    }

    async fn end_copy(&mut self, feeds: &[Arc<Feed>], _load: &Load) -> Result<()> {
        self.busy
            .retain(|id| feeds.iter().all(|feed| feed.id != *id));
        assert!(
            self.written.is_empty(),
            "a copy ended over uncommitted writes"
        );
        self.may_fail()
    }

    async fn finish_load(&mut self, feeds: &[LoadedFeed], load: &Load) -> Result<()> {
        assert!(
            self.written.is_empty(),
            "a load ended over uncommitted writes"
        );
        for LoadedFeed { feed, keep, .. } in feeds {
            if self.kind != Kind::Table {
                self.sweep(&feed.id, load, *keep);
            } else if !self.open.merged.contains(&feed.id) {
                self.open.merge(&feed.id, *keep);
            }
            self.open.merged.remove(&feed.id);
            self.busy.remove(&feed.id);
            self.leak()?;
        }
        Ok(())
    }

    async fn abandon_load(&mut self, feed: &FeedId) -> Result<()> {
        self.open.staged.remove(feed);
        self.open.merged.remove(feed);
        self.busy.remove(feed);
        self.may_fail()
    }

    async fn evict(&mut self, _feed: &Arc<Feed>, gone: &FeedId, load: &Load) -> Result<()> {
        self.sweep(gone, load, Keep::Nothing);
        self.leak()
    }

    async fn commit(&mut self, checkpoint: &Checkpoint, flush: Flush) -> Result<bool> {
        self.may_fail()?;
        trace!("commit {flush:?} {checkpoint:?}");
        let earlier = self
            .open
            .checkpoint
            .replace(checkpoint.clone())
            .unwrap_or_default();
        assert_eq!(checkpoint.sequence, earlier.sequence + 1);
        let mut store = self.store.lock().unwrap();
        store.oracle.check_commit(&earlier, checkpoint);
        if self.kind == Kind::Forward && !store.oracle.was_restored {
            let world = &mut self.model.world();
            (store.oracle.repeats).check_commit(checkpoint, &self.written, world);
        }
        if self.kind != Kind::Versioned {
            self.open
                .assert_exact(self.kind, &self.model, &store.oracle);
        }
        let durable = flush != Flush::Quick || self.kind != Kind::Table;
        store.committed = self.open.clone();
        if durable {
            store.durable = self.open.clone();
            let positions = checkpoint.streams.iter().filter_map(StreamRecord::position);
            let mut world = self.model.world();
            world.slot.needed = positions.map(|position| position.wal.lsn).collect();
            world.assert_slot_has_what_is_needed();
        }
        for (event, feed, Change { op, row, .. }) in
            self.written.drain(..).filter(|_| self.kind.keeps_events())
        {
            if op != Op::Delete {
                store.oracle.publish(&feed, parse(&row, ACCOUNT).unwrap());
            }
            assert_eq!(
                store.events.insert(event.clone(), row),
                None,
                "{event} came twice"
            );
        }
        self.may_fail()
            .inspect_err(|_| self.model.world().count("lost reply"))
            .map(|()| durable)
    }
}

/// Reads back `vid, block_range or block, id, amount`.
pub fn parse(row: &Row, table: usize) -> Option<Stored> {
    let text = |index| std::str::from_utf8(row.field(index)?).ok();
    let int = |index| Some(i32::from_be_bytes(row.field(index)?.try_into().ok()?));
    let range =
        text(1).and_then(|range| range.strip_prefix('[')?.strip_suffix(')')?.split_once(','));
    Some(Stored {
        table,
        vid: i64::from_be_bytes(row.field(0)?.try_into().ok()?),
        id: text(2)?.parse().ok()?,
        value: int(3)?,
        lower: range.map_or_else(|| int(1), |(lower, _)| lower.parse().ok())?,
        upper: range.and_then(|(_, upper)| upper.parse().ok()),
    })
}

impl Contents {
    fn merge(&mut self, feed: &FeedId, keep: Keep) {
        let staged = self.staged.remove(feed).unwrap_or_default();
        let rows = Arc::make_mut(self.rows.entry(feed.clone()).or_default());
        rows.retain(|_, (_, row)| row.as_ref().is_some_and(|row| keep.holds(row)));
        rows.extend(Arc::unwrap_or_clone(staged));
        self.merged.insert(feed.clone());
    }

    /// Every serving feed holds what the source did at the recorded block.
    pub fn assert_exact(&self, kind: Kind, model: &Model, oracle: &Oracle) {
        let mut world = model.world();
        if kind == Kind::Forward {
            if !oracle.is_unbroken(&world) {
                return;
            }
            world.count("checked forward commit");
        }
        for stream in self
            .checkpoint
            .iter()
            .flat_map(|checkpoint| &checkpoint.streams)
            .filter(|stream| stream.serves())
        {
            if stream.position.events.partial > 0 {
                world.count("partial revert");
                continue;
            }
            world.count("checked commit");
            // The model's chain goes another way after a restore, which pruning can then hide for good.
            let unknowable = match oracle.accepts_rewind(stream.deployment.id) {
                true => world.database.subgraphs[stream.deployment.id as usize - 1].earliest,
                false => world.pruned_since_restore(&stream.deployment),
            };
            for feed in &stream.feeds {
                let table = if feed.target.ends_with("transfer") {
                    TRANSFER
                } else {
                    ACCOUNT
                };
                let rows = self
                    .rows
                    .get(&feed.id)
                    .into_iter()
                    .flat_map(|rows| rows.values());
                let held: Vec<Stored> = rows
                    .filter_map(|(_, row)| Some(parse(row.as_ref()?, table).unwrap()))
                    .collect();
                let differences: Vec<_> = world
                    .chains(&stream.deployment, stream.position.wal.reorgs)
                    .map(|chain| differ(stream, feed, table, &held, chain, unknowable))
                    .collect();
                assert!(
                    differences.iter().any(Vec::is_empty),
                    "{} differs at {:?} in {differences:?}",
                    feed.target,
                    stream.position
                );
            }
        }
    }
}

fn differ(
    stream: &StreamRecord,
    feed: &FeedRecord,
    table: usize,
    held: &[Stored],
    chain: &[Stored],
    unknowable: Block,
) -> Vec<Stored> {
    let history = feed.target.ends_with("history");
    let matches = |row: &Stored| !feed.target.ends_with("rich") || row.value >= 40;
    let seen = chain
        .iter()
        .filter(|row| row.table == table)
        .filter_map(|row| row.seen_at(stream.position.blocks.delivered, history));
    let expected: BTreeSet<Stored> = seen.filter(matches).collect();
    let unique: BTreeSet<Stored> = held.iter().copied().collect();
    assert_eq!(unique.len(), held.len(), "{} has a row twice", feed.target);
    // Pruned history may be anything. Versions from before `start_at` may be absent, but not wrong.
    let excused = |row: &&Stored| {
        row.upper
            .is_some_and(|upper| upper <= feed.history_from.unwrap_or(0).max(unknowable))
            || Some(row.lower) <= feed.after && expected.contains(row)
    };
    expected
        .symmetric_difference(&unique)
        .filter(|row| !excused(row))
        .copied()
        .collect()
}
