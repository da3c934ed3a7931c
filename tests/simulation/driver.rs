//! Puts a pipeline of plain feeds through crashes, edits and disasters.

use std::path::Path;
use std::time::Duration;

use fastrand::Rng;
use graphtap::checkpoint::Checkpoint;
use graphtap::engine::{Engine, Event, losses_by_release};
use graphtap::pipeline::Plan;
use graphtap::plan::{BoundPlan, Deployments};

use crate::contents::Contents;
use crate::database::{Database, Tally};
use crate::oracle::Oracle;
use crate::runtime::{Driver, Runtime};
use crate::sink::Kind;
use crate::subgraph::Subgraph;
use crate::trace;

/// Each is a sink and its table. `rich` has a filter, and `keyed` a key that changes.
const STREAMS: [&str; 5] = ["account", "history", "transfer", "rich", "keyed"];
/// Two names of one subgraph. An edit from one to the other replaces every feed.
const NAMES: [&str; 2] = ["demo", "alias"];

struct Run {
    runtime: Runtime<Oracle>,
    source_keys: String,
    plan: Plan,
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
    let plan = plan(&source_keys, &mut random);
    let max_retained_wal = [5, 50, u64::MAX][random.usize(..3)];
    let mut run = Run {
        runtime: Runtime {
            max_retained_wal,
            ..Runtime::new(kind, random)
        },
        source_keys,
        plan,
        current: 0,
        pending: None,
        backups: None,
    };
    run.play(200, tally);
}

impl Driver for Run {
    type Oracle = Oracle;

    fn runtime(&mut self) -> &mut Runtime<Oracle> {
        &mut self.runtime
    }

    /// The user accepts a loss only some of the times that it stops the pipeline, and never takes
    /// that back, so it must not cover a later one.
    fn answer_losses(&mut self, engine: &Engine) {
        let runtime = &mut self.runtime;
        if runtime.random.bool() {
            for loss in engine.losses() {
                runtime.settings.consent.0.insert(loss.id.clone());
                let oracle = &mut runtime.store.lock().unwrap().oracle;
                let path = oracle.accept(loss, &engine.checkpoint());
                runtime.model.world().count(path);
            }
        }
    }

    /// Also releases an overdue sink's log, if the gate finds no loss in that.
    fn advance_slot(&mut self) {
        let plan = self.bind(&Checkpoint::default());
        let world = &mut *self.runtime.model.world();
        world.advance_slot();
        if !world.slot.retention.awaits_release(0) {
            return;
        }
        let key = &plan.streams[0].current.deployment.key;
        let states = [(key.clone(), world.state(key))].into();
        if !losses_by_release(&plan, self.runtime.kind.capabilities(), &states).is_empty() {
            return world.count("refused release");
        }
        let mut sinks = self.plan.sinks.iter().map(|sink| sink.from.as_str());
        let needs_versions = sinks.any(|from| {
            from == "history" || self.runtime.kind.keeps_events() && from != "transfer"
        });
        assert!(
            !(world.prunes && needs_versions),
            "the only copy of some versions was released"
        );
        world.count("release");
        world.slot.retention.allow_release(0);
        world.slot.released = true;
    }

    fn bind(&self, checkpoint: &Checkpoint) -> BoundPlan {
        let subgraphs = &self.runtime.model.world().database.subgraphs;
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
        let choice = self.runtime.random.u8(..18);
        trace!("disturbance {choice}");
        let model = self.runtime.model.clone();
        match choice {
            // The sink crashes too.
            0 => self.runtime.crash_sink(),
            1 | 2 => self.plan = plan(&self.source_keys, &mut self.runtime.random),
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
                let stored = self.runtime.checkpoint();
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
            9..12 => match self.backups.take() {
                Some((database, _)) if self.runtime.random.bool() => self.restore_source(database),
                Some((_, contents)) => self.restore_sink(contents),
                None => self.back_up(),
            },
            // A start fails, or the sink is away for long, while the source goes on.
            12..15 => {
                self.runtime.engine = None;
                if choice == 12 {
                    self.runtime.restart();
                    let now = model.world().slot.now;
                    model.world().slot.retention.stopped(0, now);
                    model.world().count("failed start");
                }
                for _ in 0..4 {
                    let mut world = model.world();
                    (0..self.runtime.random.usize(..5)).for_each(|_| world.write());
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
            _ => self.runtime.write_some(10),
        }
        self.runtime.restart();
    }

    fn settle(&mut self) {
        let confirmations = self.plan.sources[0].confirmations as i32;
        let checkpoint = self
            .runtime
            .store
            .lock()
            .unwrap()
            .committed
            .checkpoint
            .clone();
        let (key, head) = {
            let world = &mut *self.runtime.model.world();
            world.stormy = false;
            let served = checkpoint
                .streams
                .iter()
                .map(|stream| stream.position.blocks.delivered);
            let retired = checkpoint
                .retired
                .iter()
                .filter_map(|old| Some(old.exact_at?.block));
            let sent = checkpoint
                .all_feeds()
                .filter_map(|feed| Some(feed.sent.as_ref()?.reach()));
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
        self.catch_up();
        let store = self.runtime.store.lock().unwrap();
        let world = &mut *self.runtime.model.world();
        store
            .oracle
            .assert_exact(self.runtime.kind, &store.durable, world);
        let streams = &store.durable.checkpoint.streams;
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
        if self.runtime.kind == Kind::Topic {
            store.oracle.assert_no_event_missed(serving, world);
        }
    }
}

impl Run {
    /// Deploys a version, perhaps as a graft; or makes it current, and perhaps removes the old one.
    fn new_version(&mut self) {
        let mut world = self.runtime.model.world();
        let (id, renames) = (
            world.database.subgraphs.len(),
            self.runtime.random.u8(..4) == 0,
        );
        if let Some(pending) = self.pending.take() {
            let old = std::mem::replace(&mut self.current, pending);
            world.count("switch");
            if self.runtime.random.bool() {
                world.database.subgraphs[old].removed = true;
                world.count("removed deployment");
            }
        } else {
            let mut new = Subgraph::new(id as i32 + 1, if renames { "memo" } else { "note" });
            if self.runtime.random.bool() {
                new.graft(&world.database.subgraphs[self.current]);
                world.count("graft");
            }
            world.database.subgraphs.push(new);
            world.commit(id, Vec::new());
            self.pending = Some(id);
        }
        drop(world);
        self.backups = None;
        self.rebind();
    }

    /// For a sink of events, the copy is often a standby that takes over soon after.
    fn back_up(&mut self) {
        let database = self.runtime.model.world().database.clone();
        if self.runtime.kind.keeps_events() && self.runtime.random.bool() {
            (0..self.runtime.random.usize(..80)).for_each(|_| self.random_step());
            return self.restore_source(database);
        }
        let contents = self.runtime.store.lock().unwrap().durable.clone();
        self.backups = Some((database, contents));
    }

    fn restore_source(&mut self, database: Database) {
        let Runtime {
            model,
            store,
            random,
            kind,
            ..
        } = &mut self.runtime;
        let (mut world, mut store) = (model.world(), store.lock().unwrap());
        store.oracle.source_is_restored(&world.database, &database);
        (world.database, world.slot.was_restored) = (database, true);
        world.server += 1;
        // A cold copy keeps its timeline. It takes a shutdown, so it cannot fall between a sink's
        // writes and their checkpoint.
        if !kind.capabilities().atomic || random.bool() {
            let end = (world.timeline, world.database.end);
            world.database.timelines.push(end);
            world.timeline += 1;
        }
        world.database.slot.take_if(|_| random.bool());
        world.count("restore");
        (0..world.database.subgraphs.len()).for_each(|which| world.commit(which, Vec::new()));
        (0..random.usize(..12)).for_each(|_| world.write());
    }

    fn restore_sink(&mut self, contents: Contents) {
        self.runtime.model.world().slot.was_restored = true;
        let mut store = self.runtime.store.lock().unwrap();
        (store.committed, store.durable) = (contents.clone(), contents);
        store.events.clear();
        store.oracle.sink_was_restored = true;
    }
}
