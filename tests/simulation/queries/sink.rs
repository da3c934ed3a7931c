//! The four kinds of sink, for rows of any shape.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use graphtap::checkpoint::{Checkpoint, Incarnation, decode, encode};
use graphtap::model::{Change, Error, EventId, FeedId, Op, Result, Row};
use graphtap::sink::{Feed, Flush, Keep, Load, LoadedFeed, Sink, Stage};

use super::oracle::{Event, Oracle, line};
use super::sql::Line;
use crate::sink::Kind;
use crate::source::Model;
use crate::trace;

/// Per `_gs_gid`, the last change's version and its row, unless it was a delete.
type Rows = BTreeMap<Vec<u8>, (u128, Option<Line>)>;

#[derive(Clone, Default)]
pub struct Contents {
    pub checkpoint: Checkpoint,
    rows: BTreeMap<FeedId, Arc<Rows>>,
    staged: BTreeMap<FeedId, Arc<Rows>>,
    /// How often each target was dropped.
    pub drops: BTreeMap<String, u32>,
}

impl Contents {
    pub fn lines(&self, feed: &FeedId) -> Vec<Line> {
        let rows = self.rows.get(feed).into_iter().flat_map(|it| it.values());
        rows.filter_map(|(_, line)| line.clone()).collect()
    }
}

#[derive(Default)]
pub struct Store {
    pub committed: Contents,
    /// What a crash of the sink leaves.
    pub durable: Contents,
    pub oracle: Oracle,
    /// Whether it holds writes that its checkpoint does not cover.
    pub is_ahead: bool,
    /// All that a consumer has seen, by event id.
    events: HashMap<String, Row>,
}

pub struct ModelSink {
    kind: Kind,
    model: Model,
    store: Arc<Mutex<Store>>,
    open: Contents,
    prepared: BTreeSet<FeedId>,
    /// The events since the last commit.
    written: Vec<Event>,
}

impl ModelSink {
    pub fn new(kind: Kind, model: &Model, store: &Arc<Mutex<Store>>) -> Self {
        Self {
            kind,
            model: model.clone(),
            store: store.clone(),
            open: store.lock().unwrap().committed.clone(),
            prepared: BTreeSet::new(),
            written: Vec::new(),
        }
    }

    /// Without transactions, all that was written stays.
    fn may_fail(&self) -> Result<()> {
        if self.kind == Kind::Versioned {
            let store = &mut *self.store.lock().unwrap();
            store.committed.rows = self.open.rows.clone();
            store.durable = store.committed.clone();
        }
        match self.model.world().happens(60) {
            true => Err(Error::transient("the sink is away")),
            false => Ok(()),
        }
    }

    fn step_of_load(&self) -> Result<()> {
        assert!(
            self.written.is_empty(),
            "a load took a step over uncommitted writes"
        );
        self.may_fail()
    }
}

#[async_trait]
impl Sink for ModelSink {
    async fn check(&mut self, _feeds: &[Arc<Feed>]) -> Vec<Error> {
        Vec::new()
    }

    async fn checkpoint(&mut self) -> Result<Option<Checkpoint>> {
        decode(encode(&self.open.checkpoint).as_bytes()).map(Some)
    }

    async fn claim(&mut self) -> Result<Option<Checkpoint>> {
        self.checkpoint().await
    }

    async fn prepare(&mut self, feeds: &[Arc<Feed>]) -> Result<Vec<Incarnation>> {
        self.prepared.extend(feeds.iter().map(|it| it.id.clone()));
        let drops = |feed: &Arc<Feed>| self.open.drops.get(&feed.target).unwrap_or(&0).to_string();
        let incarnations = feeds.iter().map(drops).map(Incarnation::of_rows).collect();
        self.may_fail().map(|()| incarnations)
    }

    async fn begin_load(&mut self, feeds: &[Arc<Feed>], _: &Load, resume: bool) -> Result<bool> {
        for feed in feeds.iter().filter(|_| !resume) {
            self.open.staged.remove(&feed.id);
        }
        self.step_of_load()?;
        Ok(!resume || !self.model.world().happens(10))
    }

    async fn write(&mut self, feed: &Arc<Feed>, stage: Stage, changes: Vec<Change>) -> Result<()> {
        assert!(self.prepared.contains(&feed.id), "it was not prepared");
        for change in changes {
            let (mut event, line) = (String::new(), line(feed, &change));
            change.write_event_id(&feed.id, &mut event);
            trace!("  {} {stage:?} {event} {line:?}", feed.target);
            if self.kind == Kind::Versioned {
                let store = &mut *self.store.lock().unwrap();
                store.is_ahead = true;
                if let Some(row) = store.events.insert(event.clone(), change.row.clone()) {
                    assert_eq!(row, change.row, "{event} is two events");
                    self.model.world().count("repeated event");
                }
            }
            let rows = match self.kind == Kind::Table && stage != Stage::Live {
                true => &mut self.open.staged,
                false => &mut self.open.rows,
            };
            let key = change.row.field(feed.shape.gid()).unwrap().to_vec();
            let rows = Arc::make_mut(rows.entry(feed.id.clone()).or_default());
            let (entry, version) = (rows.entry(key).or_default(), change.id.version());
            if self.kind != Kind::Versioned || version >= entry.0 {
                *entry = (version, (change.op != Op::Delete).then_some(line));
            }
            self.written.push((event, feed.clone(), change));
        }
        self.may_fail()
    }

    async fn end_copy(&mut self, _feeds: &[Arc<Feed>], _load: &Load) -> Result<()> {
        self.step_of_load()
    }

    async fn finish_load(&mut self, feeds: &[LoadedFeed], load: &Load) -> Result<()> {
        let version = EventId::of_load(load.epoch, load.block, 0).version();
        for LoadedFeed { feed, keep, .. } in feeds {
            let rows = self.open.rows.entry(feed.id.clone()).or_default();
            if self.kind == Kind::Table {
                *rows = self.open.staged.remove(&feed.id).unwrap_or_default();
            } else if *keep == Keep::Nothing {
                let old = Arc::make_mut(rows).values_mut().filter(|it| it.0 < version);
                old.for_each(|entry| *entry = (version, None));
            }
        }
        self.step_of_load()
    }

    async fn abandon_load(&mut self, feed: &FeedId) -> Result<()> {
        self.open.staged.remove(feed);
        self.may_fail()
    }

    async fn commit(&mut self, checkpoint: &Checkpoint, flush: Flush) -> Result<bool> {
        // The state has committed by now.
        let count = |path| self.model.world().count(path);
        (self.may_fail()).inspect_err(|_| count("crash between commits"))?;
        trace!("commit {flush:?} {}", encode(checkpoint));
        self.open.checkpoint = checkpoint.clone();
        let (mut guard, mut world) = (self.store.lock().unwrap(), self.model.world());
        let (store, written) = (&mut *guard, std::mem::take(&mut self.written));
        let is_durable = flush != Flush::Quick || self.kind.keeps_events() || world.random.bool();
        match self.kind {
            Kind::Topic => store.oracle.check_blocks(checkpoint, &written, &mut world),
            Kind::Forward => {
                store.oracle.check_alerts(checkpoint, &written, &mut world);
                (store.oracle).check_abandoned(checkpoint, |it| self.open.lines(it));
            }
            Kind::Table | Kind::Versioned => {}
        }
        if self.kind.capabilities().atomic {
            (store.oracle).assert_exact(checkpoint, |it| self.open.lines(it), &mut world);
        }
        for (event, _, change) in written.into_iter().filter(|_| self.kind.keeps_events()) {
            let earlier = store.events.insert(event.clone(), change.row);
            assert_eq!(earlier, None, "{event} came twice");
        }
        // Where there are no transactions, a checkpoint that is not durable is not stored at all.
        if is_durable || self.kind == Kind::Table {
            store.committed = self.open.clone();
        }
        if is_durable {
            store.oracle.check_start(checkpoint);
            (store.durable, store.is_ahead) = (self.open.clone(), false);
        }
        drop((guard, world));
        self.may_fail().map(|()| is_durable)
    }
}
