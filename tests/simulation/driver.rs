//! Plays the runtime's part in a random order, with crashes, edits and disasters between the steps.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, Mutex};

use fastrand::Rng;
use futures_util::FutureExt;
use graphtap::engine::{Engine, Settings};
use graphtap::model::{Error, Result};
use graphtap::pipeline::Plan;
use graphtap::plan::{BoundPlan, Deployments};
use graphtap::sink::Flush;

use crate::sink::{Contents, Kind, ModelSink, Store};
use crate::source::{Database, Model};
use crate::subgraph::Subgraph;
use crate::trace;

/// How often each path was taken.
pub type Tally = BTreeMap<&'static str, u64>;

const SHARD: &str = "primary";
/// Each is a sink and its table. `rich` has a filter, and `keyed` a key that changes.
const STREAMS: [&str; 5] = ["account", "history", "transfer", "rich", "keyed"];

struct Run {
    model: Model,
    random: Rng,
    kind: Kind,
    store: Arc<Mutex<Store>>,
    source_keys: String,
    plan: Plan,
    settings: Settings,
    engine: Option<Engine>,
    /// Indexes into the database's subgraphs.
    current: usize,
    pending: Option<usize>,
    backups: Option<(Database, Contents)>,
}

fn plan(source_keys: &str, random: &mut Rng) -> Plan {
    let source = |name: &str| {
        format!(
            "  {name}: {{type: subgraph_entity, name: {name}, subgraphs: [{{name: demo}}]{source_keys}}}\n"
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
    for (_, stream) in STREAMS
        .iter()
        .enumerate()
        .filter(|(index, _)| *index == surely || random.u8(..3) == 0)
    {
        text += &format!(
            "  to_{stream}: {{type: postgres, from: {stream}, schema: s, table: {stream}, secret_name: S}}\n"
        );
    }
    trace!("{text}");
    Plan::parse(&text, Path::new("simulated.yaml")).unwrap()
}

pub fn run(seed: u64, tally: &mut Tally) {
    let mut random = Rng::with_seed(seed);
    let kind = [Kind::Table, Kind::Table, Kind::Topic, Kind::Versioned][random.usize(..4)];
    let source_keys =
        ["", "", "", ", confirmations: 2", ", start_at: latest"][random.usize(..5)].to_owned();
    trace!("{kind:?}");
    let mut run = Run {
        model: Model::new(random.fork()),
        kind,
        store: Arc::default(),
        plan: plan(&source_keys, &mut random),
        source_keys,
        settings: Settings {
            accept_loss: false,
            catch_up_bytes: [0, 30, u64::MAX][random.usize(..3)],
        },
        engine: None,
        current: 0,
        pending: None,
        backups: None,
        random,
    };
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
    fn step(&mut self, action: u8) {
        let outcome = self
            .act(action)
            .now_or_never()
            .expect("the models never wait");
        if let Err(error) = outcome {
            trace!("error: {error}");
            self.engine = None;
            if !error.is_transient() {
                assert!(
                    error.message.contains("would have a gap") && !self.settings.accept_loss,
                    "{error}"
                );
                self.model.world().count("history gap");
                self.settings.accept_loss = true;
                self.store.lock().unwrap().may_lose = true;
            }
        }
    }

    async fn act(&mut self, action: u8) -> Result<()> {
        let Some(engine) = &mut self.engine else {
            let sink = Box::new(ModelSink::new(self.kind, &self.model, &self.store));
            self.engine =
                Some(Engine::open(Arc::new(self.model.clone()), sink, self.settings).await?);
            return self.arrange().await;
        };
        match action {
            _ if engine.wants_review() => engine.review().await,
            0 => engine.review().await,
            1..5 => engine.work().await.map(drop),
            5..11 => self.deliver().await,
            11 => engine.commit(Flush::Quick).await,
            12 => engine.commit(Flush::Durable).await,
            13 => {
                let database = &mut self.model.world().database;
                let floor = engine.holds().get(SHARD).copied().unwrap_or(database.end);
                database
                    .slot
                    .iter_mut()
                    .for_each(|(_, confirmed)| *confirmed = floor.max(*confirmed));
                Ok(())
            }
            _ => {
                let mut world = self.model.world();
                if world.stormy {
                    world.write();
                }
                Ok(())
            }
        }
    }

    async fn deliver(&mut self) -> Result<()> {
        let Some(engine) = &mut self.engine else {
            return Ok(());
        };
        let Some(from) = engine.following().map(|(_, from)| from).min() else {
            return Ok(());
        };
        let (held, next, end) = {
            let world = self.model.world();
            let held = world
                .database
                .slot
                .as_ref()
                .is_some_and(|(_, confirmed)| *confirmed <= from);
            (held, world.transaction(from), world.database.end)
        };
        if !held {
            return engine.lose_log(SHARD, &Error::transient("the slot has moved past the sink"));
        }
        if let Some(transaction) = &next {
            trace!("apply {}", transaction.commit);
            engine.apply(SHARD, transaction).await?;
        }
        engine.reached(SHARD, next.map_or(end, |transaction| transaction.end));
        Ok(())
    }

    async fn arrange(&mut self) -> Result<()> {
        let Some(engine) = &mut self.engine else {
            return Ok(());
        };
        let named = |index: Option<usize>| -> Deployments {
            let deployment = index.map(|index| {
                self.model.world().database.subgraphs[index]
                    .deployment
                    .clone()
            });
            deployment
                .map(|deployment| ("demo".to_owned(), deployment))
                .into_iter()
                .collect()
        };
        let former = engine
            .tracks()
            .find(|track| track.serves())
            .map(|track| track.deployment.id as usize - 1);
        let layout = BoundPlan::new(
            &self.plan,
            &self.plan.sinks,
            &named(Some(self.current)),
            &named(self.pending),
            &named(former),
        )?;
        engine.arrange(layout).await
    }

    fn disturb(&mut self) {
        let choice = self.random.u8(..14);
        trace!("disturbance {choice}");
        let model = self.model.clone();
        let mut rearranged = None;
        match choice {
            // The sink crashes too.
            0 => {
                let mut store = self.store.lock().unwrap();
                store.committed = store.durable.clone();
            }
            1 | 2 => self.plan = plan(&self.source_keys, &mut self.random),
            3 => model.world().database.slot = None,
            4 => {
                let database = &mut model.world().database;
                database
                    .slot
                    .iter_mut()
                    .for_each(|(_, confirmed)| *confirmed = database.end);
            }
            5 | 6 => {
                match self.pending.take() {
                    Some(pending) => {
                        self.current = pending;
                        model.world().count("switch");
                    }
                    None => {
                        let subgraphs = &mut model.world().database.subgraphs;
                        self.pending = Some(subgraphs.len());
                        subgraphs.push(Subgraph::new(subgraphs.len() as i32 + 1));
                        self.backups = None;
                    }
                }
                rearranged = self.arrange().now_or_never();
            }
            7 => {
                let feeds = self
                    .engine
                    .iter()
                    .flat_map(Engine::tracks)
                    .flat_map(|track| &track.feeds);
                let feeds = feeds
                    .take(1)
                    .map(|feed| (feed.id.clone(), feed.epoch))
                    .collect();
                rearranged = self
                    .engine
                    .as_mut()
                    .and_then(|engine| engine.repair(&feeds).now_or_never());
            }
            8..11 => match self.backups.take() {
                None => {
                    self.backups = Some((
                        model.world().database.clone(),
                        self.store.lock().unwrap().durable.clone(),
                    ))
                }
                Some((database, _)) if self.random.bool() => {
                    let mut world = model.world();
                    world.database = database;
                    world.server += 1;
                    // A cold copy keeps its timeline. It takes a shutdown, so it cannot fall between a
                    // sink's writes and their checkpoint.
                    world.timeline += i32::from(self.kind == Kind::Versioned || self.random.bool());
                    world.count("restore");
                    (0..world.database.subgraphs.len())
                        .for_each(|which| world.commit(which, Vec::new()));
                    (0..self.random.usize(..12)).for_each(|_| world.write());
                }
                Some((_, contents)) => {
                    let mut store = self.store.lock().unwrap();
                    (store.committed, store.durable) = (contents.clone(), contents);
                    store.events.clear();
                }
            },
            // graphtap is down for a while.
            _ => (0..self.random.usize(..10)).for_each(|_| model.world().write()),
        }
        if rearranged != Some(Ok(())) {
            self.engine = None;
        }
    }

    /// With the storm over, the sink must come to hold all of the current version.
    fn settle(&mut self) {
        let confirmations = self.plan.sources[0].confirmations as i32;
        let (key, head) = {
            let world = &mut *self.model.world();
            world.stormy = false;
            let checkpoint = self
                .store
                .lock()
                .unwrap()
                .committed
                .checkpoint
                .clone()
                .unwrap_or_default();
            let served = checkpoint
                .streams
                .iter()
                .map(|track| track.position.blocks.delivered);
            let retired = checkpoint
                .retired
                .iter()
                .filter_map(|old| Some(old.exact_at?.block));
            let furthest = world
                .database
                .subgraphs
                .iter()
                .map(Subgraph::block)
                .chain(served)
                .chain(retired)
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
        self.step(0);
        let done = (0..3000).any(|turn| {
            self.step(if turn % 12 == 0 { 0 } else { [1, 5][turn % 2] });
            turn > 24
                && self
                    .engine
                    .as_ref()
                    .is_some_and(|engine| engine.has_delivered(&mut BTreeMap::new()))
                && {
                    self.step(12);
                    self.engine.is_some()
                }
        });
        assert!(done, "the sink never caught up");
        let contents = self.store.lock().unwrap().durable.clone();
        contents.assert_exact(&self.model);
        let tracks = contents.checkpoint.unwrap().streams;
        let serving = tracks
            .iter()
            .find(|track| track.serves())
            .expect("a track serves");
        assert_eq!(
            (&serving.deployment, &serving.position.wal.head),
            (&key, &head)
        );
        assert_eq!(
            serving.position.blocks.delivered,
            head.block - confirmations
        );
        assert_eq!(serving.feeds.len(), self.plan.sinks.len());
    }
}
