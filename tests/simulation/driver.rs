//! Plays the runtime's part in a random order, with crashes, edits and disasters between the steps.
//! It gives the engine any event at any time, and meets its needs no more than it must.

use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fastrand::Rng;
use futures_util::FutureExt;
use graphtap::checkpoint::Checkpoint;
use graphtap::engine::{Engine, Event, Goals, Needs, Settings, WalRetention, losses_by_release};
use graphtap::model::{Error, Result};
use graphtap::pipeline::Plan;
use graphtap::plan::{BoundPlan, Deployments};
use graphtap::sink::Sink;

use crate::database::{Database, SHARD, Tally};
use crate::sink::{Contents, Kind, ModelSink, Store};
use crate::source::Model;
use crate::subgraph::Subgraph;
use crate::trace;

/// Each is a sink and its table. `rich` has a filter, and `keyed` a key that changes.
const STREAMS: [&str; 5] = ["account", "history", "transfer", "rich", "keyed"];
/// Two names of one subgraph. An edit from one to the other replaces every feed.
const NAMES: [&str; 2] = ["demo", "alias"];

struct Run {
    model: Model,
    random: Rng,
    kind: Kind,
    store: Arc<Mutex<Store>>,
    source_keys: String,
    plan: Plan,
    settings: Settings,
    max_retained_wal: u64,
    engine: Option<(Engine, Needs)>,
    /// Indexes into the database's subgraphs.
    current: usize,
    pending: Option<usize>,
    backups: Option<(Database, Contents)>,
}

fn plan(source_keys: &str, random: &mut Rng) -> Plan {
    let subgraph = NAMES[usize::from(random.u8(..8) == 0)];
    let source = |name: &str| {
        format!(
            "  {name}: {{type: subgraph_entity, name: {name}, subgraphs: [{{name: {subgraph}}}]{source_keys}}}\n"
        )
    };
    let mut text = format!(
        "sources:\n{}{}transforms:\n",
        source("account"),
        source("transfer")
    );
    text += "  history: {sql: select * from account, primary_key: vid}\n";
    text += "  rich: {sql: select * from account where amount >= 40, primary_key: id}\n";
    text += "  keyed: {sql: select * from account, primary_key: 'id, amount'}\nsinks:\n";
    let surely = random.usize(..STREAMS.len());
    for (index, stream) in STREAMS.iter().enumerate() {
        if index == surely || random.u8(..3) == 0 {
            text += &format!(
                "  to_{stream}: {{type: postgres, from: {stream}, schema: s, table: {stream}, secret_name: S}}\n"
            );
        }
    }
    trace!("{text}");
    graphtap::pipeline::parse(&text, Path::new("simulated.yaml")).unwrap()
}

/// For a step that had none of the whole log.
fn has_passed_revert(before: &Checkpoint, after: &Checkpoint) -> bool {
    let mut streams = before.streams.iter().zip(&after.streams);
    streams.any(|(old, new)| {
        old.serves() && old.feeds == new.feeds && old.position.wal.reorgs < new.position.wal.reorgs
    })
}

pub fn run(seed: u64, tally: &mut Tally) {
    let mut random = Rng::with_seed(seed);
    let kinds = [
        Kind::Table,
        Kind::Table,
        Kind::Topic,
        Kind::Versioned,
        Kind::Forward,
    ];
    let kind = kinds[random.usize(..kinds.len())];
    let (confirmed, latest) = (", confirmations: 2", ", start_at: latest");
    let source_keys = match kind {
        Kind::Forward => [latest, ["", "", confirmed][random.usize(..3)]].concat(),
        _ => ["", "", "", confirmed, latest][random.usize(..5)].to_owned(),
    };
    trace!("{kind:?}");
    let mut run = Run {
        model: Model::new(random.fork()),
        kind,
        store: Arc::default(),
        plan: plan(&source_keys, &mut random),
        source_keys,
        settings: Settings {
            capabilities: kind.capabilities(),
            catch_up_bytes: [0, 30, u64::MAX][random.usize(..3)],
            ..Settings::default()
        },
        max_retained_wal: [5, 50, u64::MAX][random.usize(..3)],
        engine: None,
        current: 0,
        pending: None,
        backups: None,
        random,
    };
    run.restart();
    (0..run.random.usize(..12)).for_each(|_| run.model.world().write());
    for _ in 0..200 {
        if run.random.u8(..25) == 0 {
            run.disturb();
        }
        let action = run.random.u8(..16);
        run.step(action);
    }
    run.settle();
    for (path, count) in &run.model.world().tally {
        *tally.entry(path).or_default() += count;
    }
}

impl Run {
    /// A new process, which knows nothing yet of what the sink needs.
    fn restart(&mut self) {
        let world = &mut *self.model.world();
        world.slot.retention = WalRetention::new(1, self.max_retained_wal, world.slot.now);
        (world.slot.loading, world.slot.released) = (false, false);
        (self.engine, self.settings.recovering) = (None, false);
    }

    fn step(&mut self, action: u8) {
        match action {
            _ if self.engine.is_none() => {
                let opened = self.open().now_or_never().expect("the models never wait");
                self.engine = opened.map_err(|error| self.fail(&error)).ok();
                self.meet_needs(0);
            }
            0 | 1 => self.handle(Event::Tick),
            2..8 => self.handle(Event::Continue),
            8..13 => self.read_wal(),
            13 => self.advance_slot(),
            _ => self.model.world().write(),
        }
    }

    async fn open(&mut self) -> Result<(Engine, Needs)> {
        let mut sink = Box::new(ModelSink::new(self.kind, &self.model, &self.store));
        let claimed = sink.claim().await?.unwrap_or_default();
        let (source, plan) = (Arc::new(self.model.clone()), self.bind(&claimed));
        Engine::open(source, sink, &claimed, plan, self.settings.clone()).await
    }

    fn handle(&mut self, event: Event) {
        let Some((engine, needs)) = &mut self.engine else {
            return;
        };
        let advances = engine.counters().advances;
        let before = matches!(event, Event::Continue).then(|| engine.checkpoint());
        match engine
            .handle(event)
            .now_or_never()
            .expect("the models never wait")
        {
            Ok(next) => {
                *needs = next;
                if before.is_some_and(|before| has_passed_revert(&before, &engine.checkpoint())) {
                    self.model.world().count("passed revert");
                }
                self.meet_needs(advances);
            }
            Err(error) => self.fail(&error),
        }
    }

    fn meet_needs(&mut self, earlier_advances: u64) {
        let (Some((engine, needs)), slot) = (&self.engine, &mut self.model.world().slot) else {
            return;
        };
        slot.retention.retain(0, needs.retain.clone());
        if engine.counters().advances > earlier_advances {
            slot.retention.progressed(0, engine.is_loading(), slot.now);
            slot.loading = engine.is_loading();
        }
    }

    /// The user accepts a loss only some of the times that it stops the pipeline, and never takes
    /// that back, so it must not cover a later one.
    fn fail(&mut self, error: &Error) {
        trace!("error: {error}");
        let engine = self.engine.take();
        self.settings.recovering = true;
        if error.is_transient() {
            return;
        }
        let (engine, _) = engine.expect("only a loss is definite");
        assert!(!engine.losses().is_empty(), "{error}");
        if self.random.bool() {
            for loss in engine.losses() {
                self.settings.consent.0.insert(loss.id.clone());
                let path = self
                    .store
                    .lock()
                    .unwrap()
                    .oracle
                    .accept(loss, &engine.checkpoint());
                self.model.world().count(path);
            }
        }
        self.restart();
    }

    fn read_wal(&mut self) {
        let Some(request) = self
            .engine
            .as_ref()
            .and_then(|(_, needs)| needs.wal.get(SHARD))
        else {
            return;
        };
        let (shard, world) = (SHARD.to_owned(), self.model.world());
        let slot = world.database.slot.as_ref();
        let event = if slot.is_some_and(|(_, confirmed)| *confirmed <= request.from) {
            let transaction = world.transaction(request.from).map(Arc::new);
            let reached = transaction
                .as_ref()
                .map_or(world.database.end, |next| next.end);
            trace!("log from {} to {reached}", request.from);
            Event::Wal {
                shard,
                transaction,
                reached,
            }
        } else {
            let error = Error::transient("the slot has moved past the sink");
            Event::WalFailed { shard, error }
        };
        drop(world);
        self.handle(event);
    }

    /// Also releases an overdue sink's log, if the gate finds no loss in that.
    fn advance_slot(&mut self) {
        let plan = self.bind(&Checkpoint::default());
        let world = &mut *self.model.world();
        world.advance_slot();
        if !world.slot.retention.awaits_release(0) {
            return;
        }
        let key = &plan.streams[0].current.deployment.key;
        let states = [(key.clone(), world.state(key))].into();
        if !losses_by_release(&plan, self.kind.capabilities(), &states).is_empty() {
            return world.count("refused release");
        }
        let mut sinks = self.plan.sinks.iter().map(|sink| sink.from.as_str());
        let needs_versions =
            sinks.any(|from| from == "history" || self.kind.keeps_events() && from != "transfer");
        assert!(
            !(world.prunes && needs_versions),
            "the only copy of some versions was released"
        );
        world.count("release");
        world.slot.retention.allow_release(0);
        world.slot.released = true;
    }

    fn bind(&self, checkpoint: &Checkpoint) -> BoundPlan {
        let subgraphs = &self.model.world().database.subgraphs;
        let named = |index: Option<usize>| -> Deployments {
            let names = index
                .into_iter()
                .flat_map(|index| NAMES.map(|name| (name.to_owned(), index)));
            names
                .map(|(name, index)| (name, subgraphs[index].deployment.clone()))
                .collect()
        };
        let serving = checkpoint.streams.iter().find(|stream| stream.serves());
        let former = serving.map(|stream| stream.deployment.id as usize - 1);
        let former = former.filter(|index| !subgraphs[*index].removed);
        let (current, pending) = (named(Some(self.current)), named(self.pending));
        BoundPlan::new(
            &self.plan,
            &self.plan.sinks,
            &current,
            &pending,
            &named(former),
        )
        .unwrap()
    }

    fn disturb(&mut self) {
        let choice = self.random.u8(..18);
        trace!("disturbance {choice}");
        let model = self.model.clone();
        match choice {
            // The sink crashes too.
            0 => {
                let mut store = self.store.lock().unwrap();
                store.committed = store.durable.clone();
            }
            1 | 2 => self.plan = plan(&self.source_keys, &mut self.random),
            3 => model.world().database.slot = None,
            4 => {
                let world = &mut *model.world();
                let end = world.database.end;
                world
                    .database
                    .slot
                    .iter_mut()
                    .for_each(|(_, confirmed)| *confirmed = end);
                world.slot.forced_to = end;
            }
            5..8 => return self.new_version(),
            8 => {
                let stored = self.engine.as_ref().map(|(engine, _)| engine.checkpoint());
                let feeds = stored
                    .iter()
                    .flat_map(|stored| &stored.streams)
                    .flat_map(|stream| &stream.feeds);
                return self.handle(Event::Repair(
                    feeds
                        .take(1)
                        .map(|feed| (feed.id.clone(), feed.epoch))
                        .collect(),
                ));
            }
            9..12 => self.back_up_or_restore(),
            // A start fails, or the sink is away for long, while the source goes on.
            12..15 => {
                self.engine = None;
                if choice == 12 {
                    self.restart();
                    let now = model.world().slot.now;
                    model.world().slot.retention.stopped(0, now);
                    model.world().count("failed start");
                }
                for _ in 0..4 {
                    let mut world = model.world();
                    (0..self.random.usize(..5)).for_each(|_| world.write());
                    let slot = &mut world.slot;
                    slot.retention.failed(0, slot.now);
                    (slot.now, slot.loading) = (slot.now + Duration::from_secs(20), false);
                    drop(world);
                    self.advance_slot();
                }
                if choice > 12 {
                    return;
                }
                assert!(
                    !model.world().slot.retention.awaits_release(0),
                    "a failed start may release nothing"
                );
            }
            // graphtap is down for a while.
            _ => (0..self.random.usize(..10)).for_each(|_| model.world().write()),
        }
        self.restart();
    }

    /// Deploys a version, perhaps as a graft; or makes it current, and perhaps removes the old one.
    fn new_version(&mut self) {
        let mut world = self.model.world();
        let (id, renames) = (world.database.subgraphs.len(), self.random.u8(..4) == 0);
        if let Some(pending) = self.pending.take() {
            let old = std::mem::replace(&mut self.current, pending);
            world.count("switch");
            if self.random.bool() {
                world.database.subgraphs[old].removed = true;
                world.count("removed deployment");
            }
        } else {
            let mut new = Subgraph::new(id as i32 + 1, if renames { "memo" } else { "note" });
            if self.random.bool() {
                new.graft(&world.database.subgraphs[self.current]);
                world.count("graft");
            }
            world.database.subgraphs.push(new);
            world.commit(id, Vec::new());
            self.pending = Some(id);
        }
        drop(world);
        self.backups = None;
        match self.engine.as_ref().filter(|_| self.random.u8(..4) > 0) {
            Some((engine, _)) => self.handle(Event::Plan(self.bind(&engine.checkpoint()))),
            None => self.restart(),
        }
    }

    fn back_up_or_restore(&mut self) {
        let (mut world, mut store) = (self.model.world(), self.store.lock().unwrap());
        let Some((database, contents)) = self.backups.take() else {
            self.backups = Some((world.database.clone(), store.durable.clone()));
            return;
        };
        (world.slot.was_restored, store.oracle.was_restored) = (true, true);
        if self.random.bool() {
            world.database = database;
            world.server += 1;
            // A cold copy keeps its timeline. It takes a shutdown, so it cannot fall between a
            // sink's writes and their checkpoint.
            world.timeline += i32::from(!self.kind.capabilities().atomic || self.random.bool());
            world.count("restore");
            (0..world.database.subgraphs.len()).for_each(|which| world.commit(which, Vec::new()));
            (0..self.random.usize(..12)).for_each(|_| world.write());
        } else {
            (store.committed, store.durable) = (contents.clone(), contents);
            store.events.clear();
        }
    }

    /// With the storm over, the sink must come to hold all of the current version.
    fn settle(&mut self) {
        let confirmations = self.plan.sources[0].confirmations as i32;
        let checkpoint = self
            .store
            .lock()
            .unwrap()
            .committed
            .checkpoint
            .clone()
            .unwrap_or_default();
        let (key, head) = {
            let world = &mut *self.model.world();
            world.stormy = false;
            let served = checkpoint
                .streams
                .iter()
                .map(|stream| stream.position.blocks.delivered);
            let retired = checkpoint
                .retired
                .iter()
                .filter_map(|old| Some(old.exact_at?.block));
            let loading = checkpoint.streams.iter().flat_map(|stream| &stream.feeds);
            let feeds = loading.chain(checkpoint.retired.iter().map(|old| &old.feed));
            let sent = feeds.filter_map(|feed| Some(feed.sent.as_ref()?.reach()));
            let blocks = world.database.subgraphs.iter().map(Subgraph::block);
            let furthest = blocks
                .chain(served)
                .chain(retired)
                .chain(sent)
                .max()
                .unwrap();
            let subgraph = &mut world.database.subgraphs[self.current];
            let writes = subgraph.advance(
                (furthest - subgraph.block()) as usize + 30,
                &mut world.random,
            );
            let goal = (
                subgraph.deployment.key.clone(),
                subgraph.head.clone().unwrap(),
            );
            world.commit(self.current, writes);
            goal
        };
        let done = (0..3000).any(|turn| {
            self.step(if turn % 12 == 0 { 0 } else { [8, 2][turn % 2] });
            let delivered = |(engine, _): &(Engine, Needs)| engine.has_delivered(&mut Goals::new());
            turn > 24 && self.engine.as_ref().is_some_and(delivered) && {
                self.handle(Event::Stop);
                self.engine.is_some()
            }
        });
        assert!(done, "the sink never caught up");
        let store = self.store.lock().unwrap();
        store
            .durable
            .assert_exact(self.kind, &self.model, &store.oracle);
        let streams = &store.durable.checkpoint.as_ref().unwrap().streams;
        let serving = streams
            .iter()
            .find(|stream| stream.serves())
            .expect("a stream serves");
        assert_eq!(
            (&serving.deployment, &serving.position.wal.head),
            (&key, &head)
        );
        assert_eq!(
            serving.position.blocks.delivered,
            head.block - confirmations
        );
        assert_eq!(serving.feeds.len(), self.plan.sinks.len());
        if self.kind == Kind::Topic {
            store
                .oracle
                .assert_no_event_missed(serving, &mut self.model.world());
        }
    }
}
