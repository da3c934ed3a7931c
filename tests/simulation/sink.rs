//! Models of the four kinds of sink, which fail at any call and are judged at every commit.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use graphtap::checkpoint::{Checkpoint, Incarnation, StreamRecord, decode, encode};
use graphtap::model::{Change, Error, FeedId, Result, Row};
use graphtap::sink::{Capabilities, Feed, Flush, Keep, Load, LoadStep, LoadedFeed, Sink, Stage};

use crate::contents::{Contents, apply, line};
use crate::database::World;
use crate::source::Model;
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

/// With its id.
pub type Event = (String, Arc<Feed>, Change);

pub struct Commit<'a> {
    pub kind: Kind,
    pub earlier: &'a Checkpoint,
    pub contents: &'a Contents,
    /// Since the last commit.
    pub events: &'a [Event],
    pub is_durable: bool,
}

/// Panics at whatever is wrong with a sink.
pub trait Judge: Default + Send + 'static {
    fn load_begins(&mut self, _feed: &Feed, _load: &Load, _stored: &Checkpoint) {}

    fn judge(&mut self, commit: &Commit<'_>, world: &mut World);
}

/// What outlives a connection.
#[derive(Default)]
pub struct Store<J> {
    pub committed: Contents,
    /// What a crash of the sink leaves.
    pub durable: Contents,
    pub oracle: J,
    /// All that a consumer has seen, by event id.
    pub events: HashMap<String, Row>,
}

pub struct ModelSink<J> {
    kind: Kind,
    model: Model,
    store: Arc<Mutex<Store<J>>>,
    open: Contents,
    prepared: BTreeSet<FeedId>,
    /// Since the last commit.
    written: Vec<Event>,
    /// The feeds that it has kept waiting in `run_ahead`.
    busy: BTreeSet<FeedId>,
}

impl<J> ModelSink<J> {
    pub fn new(kind: Kind, model: &Model, store: &Arc<Mutex<Store<J>>>) -> Self {
        Self {
            kind,
            model: model.clone(),
            store: store.clone(),
            open: store.lock().unwrap().committed.clone(),
            prepared: BTreeSet::new(),
            written: Vec::new(),
            busy: BTreeSet::new(),
        }
    }

    /// Without transactions, all that was written stays.
    fn may_fail(&self) -> Result<()> {
        if self.kind == Kind::Versioned {
            let store = &mut *self.store.lock().unwrap();
            store.committed.rows = self.open.rows.clone();
            store.durable = store.committed.clone();
        }
        match self.model.world().happens(50) {
            true => Err(Error::transient("the sink is away")),
            false => Ok(()),
        }
    }

    fn assert_committed(&self) {
        let is_committed = self.written.is_empty();
        assert!(is_committed, "a load took a step over uncommitted writes");
    }
}

#[async_trait]
impl<J: Judge> Sink for ModelSink<J> {
    async fn check(&mut self, _feeds: &[Arc<Feed>]) -> Vec<Error> {
        Vec::new()
    }

    async fn checkpoint(&mut self) -> Result<Option<Checkpoint>> {
        decode(encode(&self.open.checkpoint).as_bytes()).map(Some)
    }

    async fn claim(&mut self) -> Result<Option<Checkpoint>> {
        self.may_fail()?;
        self.checkpoint().await
    }

    async fn prepare(&mut self, feeds: &[Arc<Feed>]) -> Result<Vec<Incarnation>> {
        self.prepared.extend(feeds.iter().map(|it| it.id.clone()));
        let drops = |feed: &Arc<Feed>| self.open.drops.get(&feed.target).unwrap_or(&0).to_string();
        let incarnations = feeds.iter().map(drops).map(Incarnation::of_rows).collect();
        self.may_fail().map(|()| incarnations)
    }

    async fn begin_load(&mut self, feeds: &[Arc<Feed>], load: &Load, resume: bool) -> Result<bool> {
        self.assert_committed();
        for feed in feeds.iter().filter(|_| !resume) {
            self.open.forget_load(&feed.id);
            let oracle = &mut self.store.lock().unwrap().oracle;
            oracle.load_begins(feed, load, &self.open.checkpoint);
        }
        self.may_fail()?;
        Ok(!resume || !self.model.world().happens(10))
    }

    async fn write(&mut self, feed: &Arc<Feed>, stage: Stage, changes: Vec<Change>) -> Result<()> {
        let (is_merged, is_live) = (self.open.merged.contains(&feed.id), stage == Stage::Live);
        assert!(self.prepared.contains(&feed.id), "it was not prepared");
        assert!(
            !is_merged || stage == Stage::Replay,
            "a merged table was served"
        );
        assert!(
            is_live || !self.busy.contains(&feed.id),
            "a load did not stand still"
        );
        for change in changes {
            let mut event = String::new();
            change.write_event_id(&feed.id, &mut event);
            trace!(
                "  {} {stage:?} {event} {:?}",
                feed.target,
                line(feed, &change.row)
            );
            if self.kind == Kind::Versioned {
                let store = &mut *self.store.lock().unwrap();
                if let Some(row) = store.events.insert(event.clone(), change.row.clone()) {
                    assert_eq!(row, change.row, "{event} is two events");
                    self.model.world().count("repeated event");
                }
            }
            let rows = match self.kind == Kind::Table && !is_live && !is_merged {
                true => &mut self.open.staged,
                false => &mut self.open.rows,
            };
            apply(rows, feed, &change, self.kind == Kind::Versioned);
            self.written.push((event, feed.clone(), change));
        }
        self.may_fail()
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
        self.assert_committed();
        (self.busy).retain(|id| feeds.iter().all(|feed| feed.id != *id));
        self.may_fail()
    }

    async fn finish_load(&mut self, feeds: &[LoadedFeed], load: &Load) -> Result<()> {
        self.assert_committed();
        for LoadedFeed { feed, keep, .. } in feeds {
            if self.kind != Kind::Table {
                self.open.sweep(&feed.id, load, *keep);
            } else if !self.open.merged.contains(&feed.id) {
                self.open.merge(&feed.id, *keep);
            }
            self.open.forget_load(&feed.id);
            self.busy.remove(&feed.id);
            self.may_fail()?;
        }
        Ok(())
    }

    async fn abandon_load(&mut self, feed: &FeedId) -> Result<()> {
        self.open.forget_load(feed);
        self.busy.remove(feed);
        self.may_fail()
    }

    async fn evict(&mut self, _feed: &Arc<Feed>, gone: &FeedId, load: &Load) -> Result<()> {
        self.open.sweep(gone, load, Keep::Nothing);
        self.may_fail()
    }

    async fn commit(&mut self, checkpoint: &Checkpoint, flush: Flush) -> Result<bool> {
        // The state of any queries has committed by now.
        (self.may_fail()).inspect_err(|_| self.model.world().count("crash between commits"))?;
        trace!("commit {flush:?} {}", encode(checkpoint));
        let earlier = std::mem::replace(&mut self.open.checkpoint, checkpoint.clone());
        assert_eq!(checkpoint.sequence, earlier.sequence + 1);
        let (mut store, mut world) = (self.store.lock().unwrap(), self.model.world());
        let (kind, events) = (self.kind, std::mem::take(&mut self.written));
        let is_durable = flush != Flush::Quick || kind.keeps_events() || world.random.bool();
        let commit = Commit {
            kind,
            earlier: &earlier,
            contents: &self.open,
            events: &events,
            is_durable,
        };
        store.oracle.judge(&commit, &mut world);
        for (event, _, change) in events.into_iter().filter(|_| kind.keeps_events()) {
            let earlier = store.events.insert(event.clone(), change.row);
            assert_eq!(earlier, None, "{event} came twice");
        }
        // Where there are no transactions, a checkpoint that is not durable is not stored at all.
        if is_durable || kind == Kind::Table {
            store.committed = self.open.clone();
        }
        if is_durable {
            store.durable = self.open.clone();
            let positions = checkpoint.streams.iter().filter_map(StreamRecord::position);
            world.slot.needed = positions.map(|position| position.wal.lsn).collect();
            world.assert_slot_has_what_is_needed();
        }
        drop((store, world));
        (self.may_fail()).inspect_err(|_| self.model.world().count("lost reply"))?;
        Ok(is_durable)
    }
}
