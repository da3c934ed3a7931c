//! Plays the runtime's part for a pipeline with queries. The slot is left to the other driver.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex};

use fastrand::Rng;
use futures_util::FutureExt;
use graphtap::checkpoint::Checkpoint;
use graphtap::engine::{Engine, Event, Goals, Needs, Settings};
use graphtap::model::{Error, Result, Scalar, Type};
use graphtap::pipeline::Plan;
use graphtap::plan::{BoundPlan, Deployments};
use graphtap::sink::Sink;
use tempfile::TempDir;

use super::sink::{ModelSink, Store};
use super::sql::{Form, SOURCES, Stream};
use crate::database::{SHARD, Tally};
use crate::sink::Kind;
use crate::source::Model;
use crate::subgraph::Subgraph;
use crate::trace;

const NAMES: [&str; 2] = ["demo", "other"];

struct Run {
    model: Model,
    random: Rng,
    kind: Kind,
    store: Arc<Mutex<Store>>,
    /// For each name.
    confirmations: [i32; 2],
    streams: Vec<Stream>,
    settings: Settings,
    engine: Option<(Engine, Needs)>,
    /// For each name, indexes into the database's subgraphs.
    current: [usize; 2],
    pending: [Option<usize>; 2],
    folder: TempDir,
}

pub fn run(seed: u64, tally: &mut Tally) {
    let mut random = Rng::with_seed(seed);
    let kind = [Kind::Table, Kind::Topic, Kind::Versioned, Kind::Forward][seed as usize % 4];
    trace!("{kind:?}");
    // In memory where possible, since each start of the store waits for its disk several times.
    let folder = TempDir::new_in("/dev/shm").or_else(|_| TempDir::new());
    let folder = folder.unwrap();
    let mut run = Run {
        model: Model::new(random.fork()),
        kind,
        store: Arc::default(),
        confirmations: [(); 2].map(|()| [0, 0, 0, 2][random.usize(..4)]),
        streams: Vec::new(),
        settings: Settings {
            capabilities: kind.capabilities(),
            catch_up_bytes: [0, 30, u64::MAX][random.usize(..3)],
            state_folder: Some(folder.path().join("state")),
            ..Settings::default()
        },
        engine: None,
        current: [0, 1],
        pending: [None; 2],
        folder,
        random,
    };
    (run.model.world().database.subgraphs).push(Subgraph::new(2, "note"));
    run.edit();
    (0..run.random.usize(..20)).for_each(|_| run.model.world().write());
    for _ in 0..300 {
        if run.random.u8(..30) == 0 {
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

fn copy(from: &Path, to: &Path) {
    let _ = std::fs::remove_dir_all(to);
    // The journal is a large file that is mostly a hole, which `cp` keeps.
    let status = Command::new("cp").arg("-R").args([from, to]).status();
    assert!(status.unwrap().success());
}

impl Run {
    /// Adds, removes or changes some streams.
    fn edit(&mut self) {
        use Form::{Across, Alert, AlertAcross, Back, LargeSums, Ours, Pairs, Sums, Theirs};
        let (random, old) = (&mut self.random, std::mem::take(&mut self.streams));
        let forms = match (self.kind, &old[..]) {
            (Kind::Forward, [stream]) => vec![stream.form],
            (Kind::Forward, _) => vec![[Alert, AlertAcross][random.usize(..2)]],
            _ => vec![
                Sums,
                LargeSums,
                Pairs,
                Across,
                Back,
                Alert,
                AlertAcross,
                Ours,
                Theirs,
            ],
        };
        let surely = forms[random.usize(..forms.len().min(7))];
        for form in forms {
            let modulus = [3, 3, 4][random.usize(..3)];
            let earlier = old.iter().find(|it| it.form == form).copied();
            let stream = match random.u8(..if old.is_empty() { 4 } else { 8 }) {
                0 => Some(Stream { form, modulus }),
                1 => None,
                _ => earlier,
            };
            let fallback = (form == surely).then_some(Stream { form, modulus });
            self.streams.extend(stream.or(fallback));
        }
        trace!("{:?}", self.streams);
    }

    fn plan(&self) -> Plan {
        let (mut text, mut sinks) = (String::from("sources:\n"), String::from("sinks:\n"));
        for (name, subgraph, entity) in SOURCES {
            let confirmations = self.confirmations[usize::from(subgraph == NAMES[1])];
            let start = ["earliest", "latest"][usize::from(name == "recent")];
            text += &format!(
                "  {name}: {{type: subgraph_entity, name: {entity}, subgraphs: [{{name: {subgraph}}}], \
                 confirmations: {confirmations}, start_at: {start}, dropped_fields: clear}}\n"
            );
        }
        text += "transforms:\n";
        for stream in &self.streams {
            let (name, (key, sql)) = (stream.name(), stream.transform());
            text += &format!("  {name}: {{primary_key: '{key}', sql: '{sql}'}}\n");
            sinks += &format!(
                "  to_{name}: {{type: postgres, from: {name}, schema: s, table: {name}, secret_name: S}}\n"
            );
        }
        graphtap::pipeline::parse(&(text + &sinks), Path::new("simulated.yaml")).unwrap()
    }

    fn bind(&self, checkpoint: &Checkpoint) -> BoundPlan {
        let subgraphs = self.model.world().database.subgraphs.clone();
        let named = |indexes: [Option<usize>; 2]| -> Deployments {
            let deployment = |index: Option<usize>| Some(subgraphs[index?].deployment.clone());
            let names = NAMES.into_iter().zip(indexes);
            (names.filter_map(|(name, index)| Some((name.to_owned(), deployment(index)?))))
                .collect()
        };
        let former = NAMES.map(|name| {
            let mut streams = checkpoint.streams.iter();
            let serving = streams.find(|it| it.serves() && it.key.subgraph == name)?;
            Some(serving.deployment.id as usize - 1).filter(|index| !subgraphs[*index].removed)
        });
        let [current, pending, former] = [self.current.map(Some), self.pending, former].map(named);
        let plan = self.plan();
        let bound = BoundPlan::new(&plan, &plan.sinks, &current, &pending, &former).unwrap();
        let oracle = &mut self.store.lock().unwrap().oracle;
        oracle.learn(&bound, &self.streams);
        if !self.streams.iter().any(|it| it.sources() == [3]) {
            oracle.forget_start();
        }
        bound
    }

    fn step(&mut self, action: u8) {
        match action {
            _ if self.engine.is_none() => {
                let opened = self.open().now_or_never().expect("the models never wait");
                self.engine = opened.map_err(|error| self.fail(&error)).ok();
            }
            0 | 1 => self.handle(Event::Tick),
            2..8 => self.handle(Event::Continue),
            8..14 => self.read_wal(),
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
        let handled = engine.handle(event).now_or_never();
        match handled.expect("the models never wait") {
            Ok(next) => *needs = next,
            Err(error) => self.fail(&error),
        }
    }

    /// Every loss is accepted.
    fn fail(&mut self, error: &Error) {
        trace!("error: {error}");
        let engine = self.engine.take();
        if error.is_transient() {
            // The state's own errors pass too, but none is expected.
            let is_own = ["query", "joins"].map(|word| error.message.contains(word));
            return assert_eq!(is_own, [false; 2], "{error}");
        }
        let (engine, _) = engine.expect("only a loss is definite");
        assert!(!engine.losses().is_empty(), "{error}");
        let ids = engine.losses().iter().map(|loss| loss.id.clone());
        self.settings.consent.0.extend(ids);
        self.store.lock().unwrap().oracle.has_gap = true;
    }

    fn read_wal(&mut self) {
        let request = self.engine.as_ref().and_then(|it| it.1.wal.get(SHARD));
        let Some(from) = request.map(|request| request.from) else {
            return;
        };
        let world = self.model.world();
        let transaction = world.transaction(from).map(Arc::new);
        let reached = (transaction.as_ref()).map_or(world.database.end, |next| next.end);
        drop(world);
        trace!("log from {from} to {reached}");
        self.handle(Event::Wal {
            shard: SHARD.into(),
            transaction,
            reached,
        });
    }

    fn disturb(&mut self) {
        let (choice, model) = (self.random.u8(..16), self.model.clone());
        let [state, backup]: [PathBuf; 2] =
            ["state", "backup"].map(|name| self.folder.path().join(name));
        trace!("disturbance {choice}");
        let stored = self.engine.as_ref().map(|(engine, _)| engine.checkpoint());
        let feeds = stored.iter().flat_map(|it| &it.streams);
        let feeds = Vec::from_iter(feeds.flat_map(|it| &it.feeds));
        let feed = self.random.choice(feeds);
        match choice {
            0..3 => return self.new_version(),
            3 => {
                let feed = feed.map(|feed| (feed.id.clone(), feed.epoch));
                return self.handle(Event::Repair(feed.into_iter().collect()));
            }
            _ => self.engine = None,
        }
        let store = self.store.clone();
        let store = &mut *store.lock().unwrap();
        match choice {
            // The sink crashes too.
            4 | 5 => store.committed = store.durable.clone(),
            6 | 7 => self.edit(),
            8 => model.world().database.slot = None,
            9 => {
                let _ = std::fs::remove_dir_all(state);
                model.world().count("lost state");
            }
            // A copy cannot know what was sent after it, unless a checkpoint has come since.
            10..13 if backup.exists() && !store.is_ahead && self.random.bool() => {
                copy(&backup, &state);
                model.world().count("stale state");
            }
            10..13 if state.exists() => copy(&state, &backup),
            // A target is changed, so that its feed alone is loaded again.
            13 => {
                for contents in [&mut store.committed, &mut store.durable] {
                    let target = feed.map_or(String::new(), |feed| feed.target.clone());
                    *contents.drops.entry(target).or_default() += 1;
                }
                store.oracle.has_gap = true;
            }
            _ => {}
        }
        (0..self.random.usize(..8)).for_each(|_| model.world().write());
    }

    /// Deploys a version, which may change a column's type and so its queries; or makes it current.
    fn new_version(&mut self) {
        let (mut world, name) = (self.model.world(), usize::from(self.random.u8(..3) == 0));
        if let Some(pending) = self.pending[name].take() {
            let old = std::mem::replace(&mut self.current[name], pending);
            world.database.subgraphs[old].removed = self.random.bool();
            world.count("switch");
        } else {
            let id = world.database.subgraphs.len();
            let mut new = Subgraph::new(id as i32 + 1, "note");
            if self.random.u8(..3) == 0 {
                let tables = &mut Arc::make_mut(&mut new.deployment).tables;
                (tables.iter_mut()).for_each(|it| it.columns[2].ty = Type::of(Scalar::Int));
            }
            if self.random.bool() {
                new.graft(&world.database.subgraphs[self.current[name]]);
            }
            world.database.subgraphs.push(new);
            world.commit(id, Vec::new());
            self.pending[name] = Some(id);
        }
        drop(world);
        match self.engine.as_ref().filter(|_| self.random.u8(..4) > 0) {
            Some((engine, _)) => self.handle(Event::Plan(self.bind(&engine.checkpoint()))),
            None => self.engine = None,
        }
    }

    /// With the storm over, every stream must come to be exact at the heads of the current versions.
    fn settle(&mut self) {
        let model = self.model.clone();
        let head = {
            let world = &mut *model.world();
            world.stormy = false;
            // Above any block that a sink can have had, even of a chain that was since cut short.
            let subgraphs = world.database.subgraphs.iter();
            let chains = subgraphs.flat_map(|it| {
                (0..=it.reorgs).flat_map(|reorgs| world.chains(&it.deployment.key, reorgs))
            });
            let rows = chains.flatten().map(|row| row.lower);
            let heads = world.database.subgraphs.iter().map(Subgraph::block);
            let head = 20 + rows.chain(heads).max().unwrap();
            for index in self.current {
                let subgraph = &mut world.database.subgraphs[index];
                let blocks = (head - subgraph.block()) as usize;
                let writes = subgraph.advance(blocks, &mut world.random);
                world.commit(index, writes);
            }
            head
        };
        let done = (0..3000).any(|turn| {
            self.step(if turn % 12 == 0 { 0 } else { [8, 2][turn % 2] });
            let delivered = |(engine, _): &(Engine, Needs)| engine.has_delivered(&mut Goals::new());
            turn > 24 && self.engine.as_ref().is_some_and(delivered)
        });
        assert!(done, "the sink never caught up");
        self.handle(Event::Stop);
        let store = self.store.lock().unwrap();
        let (checkpoint, world) = (&store.durable.checkpoint, &mut *model.world());
        for (name, subgraph) in NAMES.into_iter().enumerate() {
            let own = checkpoint.streams.iter();
            for stream in own.filter(|it| it.serves() && it.key.subgraph == subgraph) {
                assert_eq!(
                    (stream.deployment.id, stream.position.blocks.delivered),
                    (
                        self.current[name] as i32 + 1,
                        head - self.confirmations[name]
                    )
                );
            }
        }
        if self.kind != Kind::Forward || !store.oracle.has_gap {
            let judged =
                (store.oracle).assert_exact(checkpoint, |it| store.durable.lines(it), world);
            assert_eq!(judged, self.streams.len(), "a stream does not serve");
            world.count(["exact end", "every alert"][usize::from(self.kind == Kind::Forward)]);
        }
    }
}
