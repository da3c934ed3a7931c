//! Puts a pipeline with queries over two subgraphs through crashes, edits and the loss of its state.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use fastrand::Rng;
use graphtap::checkpoint::Checkpoint;
use graphtap::engine::{Engine, Event};
use graphtap::model::{Scalar, Type};
use graphtap::pipeline::Plan;
use graphtap::plan::{BoundPlan, Deployments};
use tempfile::TempDir;

use super::oracle::Oracle;
use super::sql::{Form, SOURCES, Stream};
use crate::database::Tally;
use crate::runtime::{Driver, Runtime};
use crate::sink::Kind;
use crate::subgraph::Subgraph;
use crate::trace;

const NAMES: [&str; 2] = ["demo", "other"];

pub struct Run {
    pub runtime: Runtime<Oracle>,
    /// For each name.
    pub confirmations: [i32; 2],
    pub streams: Vec<Stream>,
    /// For each name, indexes into the database's subgraphs.
    current: [usize; 2],
    pending: [Option<usize>; 2],
    folder: TempDir,
}

pub fn run(seed: u64, tally: &mut Tally) {
    let kind = [Kind::Table, Kind::Topic, Kind::Versioned, Kind::Forward][seed as usize % 4];
    let mut run = Run::new(kind, seed);
    run.edit();
    run.play(300, tally);
}

pub fn copy(from: &Path, to: &Path) {
    let _ = std::fs::remove_dir_all(to);
    // The journal is a large file that is mostly a hole, which `cp` keeps.
    let status = Command::new("cp").arg("-R").args([from, to]).status();
    assert!(status.unwrap().success());
}

impl Run {
    pub fn new(kind: Kind, seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        // In memory where possible, since each start of the store waits for its disk several times.
        let folder = TempDir::new_in("/dev/shm").or_else(|_| TempDir::new());
        let mut run = Self {
            confirmations: [(); 2].map(|()| [0, 0, 0, 2][random.usize(..4)]),
            runtime: Runtime::new(kind, random),
            streams: Vec::new(),
            current: [0, 1],
            pending: [None; 2],
            folder: folder.unwrap(),
        };
        run.runtime.settings.state_folder = Some(run.path("state"));
        (run.runtime.model.world().database.subgraphs).push(Subgraph::new(2, "note"));
        run
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Adds, removes or changes some streams.
    fn edit(&mut self) {
        use Form::{Across, Alert, AlertAcross, Back, LargeSums, Ours, Pairs, Sums, Theirs};
        let (random, old) = (&mut self.runtime.random, std::mem::take(&mut self.streams));
        let forms = match (self.runtime.kind, &old[..]) {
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

    /// Deploys a version, which may change a column's type and so its queries; or makes it current.
    fn new_version(&mut self) {
        let (mut world, name) = (
            self.runtime.model.world(),
            usize::from(self.runtime.random.u8(..3) == 0),
        );
        if let Some(pending) = self.pending[name].take() {
            let old = std::mem::replace(&mut self.current[name], pending);
            world.database.subgraphs[old].removed = self.runtime.random.bool();
            world.count("switch");
        } else {
            let id = world.database.subgraphs.len();
            let mut new = Subgraph::new(id as i32 + 1, "note");
            if self.runtime.random.u8(..3) == 0 {
                let tables = &mut Arc::make_mut(&mut new.deployment).tables;
                (tables.iter_mut()).for_each(|it| it.columns[2].ty = Type::of(Scalar::Int));
            }
            if self.runtime.random.bool() {
                new.graft(&world.database.subgraphs[self.current[name]]);
            }
            world.database.subgraphs.push(new);
            world.commit(id, Vec::new());
            self.pending[name] = Some(id);
        }
        drop(world);
        self.rebind();
    }

    fn back_up_or_restore(&mut self) {
        let (state, backup) = (self.path("state"), self.path("backup"));
        if backup.exists() && self.runtime.random.bool() {
            copy(&backup, &state);
            self.runtime.model.world().count("stale state");
        } else if state.exists() {
            copy(&state, &backup);
        }
    }
}

impl Driver for Run {
    type Oracle = Oracle;

    fn runtime(&mut self) -> &mut Runtime<Oracle> {
        &mut self.runtime
    }

    fn bind(&self, checkpoint: &Checkpoint) -> BoundPlan {
        let subgraphs = self.runtime.model.world().database.subgraphs.clone();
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
        let oracle = &mut self.runtime.store.lock().unwrap().oracle;
        oracle.learn(&bound, &self.streams);
        if !self.streams.iter().any(|it| it.sources() == [3]) {
            oracle.forget_start();
        }
        bound
    }

    /// Every loss is accepted.
    fn answer_losses(&mut self, engine: &Engine) {
        let ids = engine.losses().iter().map(|loss| loss.id.clone());
        self.runtime.settings.consent.0.extend(ids);
        self.runtime.store.lock().unwrap().oracle.has_gap = true;
    }

    fn disturb(&mut self) {
        let choice = self.runtime.random.u8(..16);
        trace!("disturbance {choice}");
        let stored = self.runtime.checkpoint();
        let feeds = stored.iter().flat_map(|it| &it.streams);
        let feeds = Vec::from_iter(feeds.flat_map(|it| &it.feeds));
        let feed = self.runtime.random.choice(feeds);
        match choice {
            0..3 => return self.new_version(),
            3 => {
                let feed = feed.map(|feed| (feed.id.clone(), feed.epoch));
                return self.handle(Event::Repair(feed.into_iter().collect()));
            }
            _ => self.runtime.restart(),
        }
        match choice {
            4 | 5 => self.runtime.crash_sink(),
            6 | 7 => self.edit(),
            8 => self.runtime.model.world().database.slot = None,
            9 => {
                let _ = std::fs::remove_dir_all(self.path("state"));
                self.runtime.model.world().count("lost state");
            }
            10..13 => self.back_up_or_restore(),
            // A target is changed, so that its feed alone is loaded again.
            13 => {
                let store = &mut *self.runtime.store.lock().unwrap();
                for contents in [&mut store.committed, &mut store.durable] {
                    let target = feed.map_or(String::new(), |feed| feed.target.clone());
                    *contents.drops.entry(target).or_default() += 1;
                }
                store.oracle.has_gap = true;
            }
            _ => {}
        }
        self.runtime.write_some(8);
    }

    fn settle(&mut self) {
        let model = self.runtime.model.clone();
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
        self.catch_up();
        let store = self.runtime.store.lock().unwrap();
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
        if self.runtime.kind != Kind::Forward || !store.oracle.has_gap {
            let judged = (store.oracle).assert_exact(&store.durable, world);
            assert_eq!(judged, self.streams.len(), "a stream does not serve");
            world.count(
                ["exact end", "every alert"][usize::from(self.runtime.kind == Kind::Forward)],
            );
        }
    }
}
