//! Plays the runtime's part. It gives the engine any event at any time, and meets its needs no more
//! than it must.

use std::sync::{Arc, Mutex};

use fastrand::Rng;
use futures_util::FutureExt;
use graphtap::checkpoint::Checkpoint;
use graphtap::engine::{Engine, Event, Goals, Needs, RoutineCheck, Settings, WalRetention};
use graphtap::model::{Error, Result};
use graphtap::plan::BoundPlan;
use graphtap::sink::Sink;

use crate::database::{SHARD, Tally};
use crate::sink::{Judge, Kind, ModelSink, Store};
use crate::source::Model;
use crate::trace;

const TICK: u8 = 0;
pub const CONTINUE: u8 = 2;
pub const READ_WAL: u8 = 8;
const ADVANCE_SLOT: u8 = 13;
const ACTIONS: u8 = 16;

/// A source, a sink, and the process between them.
pub struct Runtime<J> {
    pub model: Model,
    pub random: Rng,
    pub kind: Kind,
    pub store: Arc<Mutex<Store<J>>>,
    pub settings: Settings,
    pub max_retained_wal: u64,
    pub engine: Option<(Engine, Needs)>,
    /// An answer that the engine gets with its next tick.
    pub check: Option<RoutineCheck>,
}

impl<J: Judge> Runtime<J> {
    pub fn new(kind: Kind, mut random: Rng) -> Self {
        trace!("{kind:?}");
        Self {
            model: Model::new(random.fork()),
            kind,
            store: Arc::default(),
            settings: Settings {
                capabilities: kind.capabilities(),
                catch_up_bytes: [0, 30, u64::MAX][random.usize(..3)],
                ..Settings::default()
            },
            max_retained_wal: u64::MAX,
            engine: None,
            check: None,
            random,
        }
    }

    /// A new process, which knows nothing yet of what the sink needs.
    pub fn restart(&mut self) {
        let slot = &mut self.model.world().slot;
        slot.retention = WalRetention::new(1, self.max_retained_wal, slot.now);
        (slot.loading, slot.released) = (false, false);
        (self.engine, self.settings.recovering) = (None, false);
    }

    pub fn crash_sink(&mut self) {
        let store = &mut *self.store.lock().unwrap();
        store.committed = store.durable.clone();
    }

    /// The source takes fewer than `limit` transactions.
    pub fn write_some(&mut self, limit: usize) {
        (0..self.random.usize(..limit)).for_each(|_| self.model.world().write());
    }

    /// That of the engine, if one is open.
    pub fn checkpoint(&self) -> Option<Checkpoint> {
        self.engine.as_ref().map(|(engine, _)| engine.checkpoint())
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

    /// The next of the log that the engine has asked for.
    fn read_wal(&self) -> Option<Event> {
        let from = self.engine.as_ref()?.1.wal.get(SHARD)?.from;
        let (shard, world) = (SHARD.to_owned(), self.model.world());
        let slot = world.database.slot.as_ref();
        if slot.is_none_or(|(_, confirmed)| *confirmed > from) {
            let error = Error::transient("the slot has moved past the sink");
            return Some(Event::WalFailed { shard, error });
        }
        let transaction = world.transaction(from).map(Arc::new);
        let reached = (transaction.as_ref()).map_or(world.database.end, |next| next.end);
        trace!("log from {from} to {reached}");
        Some(Event::Wal {
            shard,
            transaction,
            reached,
        })
    }
}

/// A pipeline, and what happens to it.
pub trait Driver {
    type Oracle: Judge;

    fn runtime(&mut self) -> &mut Runtime<Self::Oracle>;

    fn bind(&self, checkpoint: &Checkpoint) -> BoundPlan;

    /// A crash, an edit or a disaster.
    fn disturb(&mut self);

    /// What the user does when the engine has stopped at some losses.
    fn answer_losses(&mut self, engine: &Engine);

    /// With the storm over, the sink must come to be exact.
    fn settle(&mut self);

    fn advance_slot(&mut self) {
        self.runtime().model.world().advance_slot();
    }

    fn play(&mut self, steps: usize, tally: &mut Tally) {
        self.runtime().restart();
        self.runtime().write_some(16);
        for _ in 0..steps {
            if self.runtime().random.u8(..25) == 0 {
                self.disturb();
            }
            self.random_step();
        }
        self.settle();
        for (path, count) in &self.runtime().model.world().tally {
            *tally.entry(path).or_default() += count;
        }
    }

    fn random_step(&mut self) {
        let action = self.runtime().random.u8(..ACTIONS);
        if action >= ADVANCE_SLOT {
            self.begin_check();
        }
        self.step(action);
    }

    fn step(&mut self, action: u8) {
        match action {
            _ if self.runtime().engine.is_none() => {
                let opened = self.open().now_or_never().expect("the models never wait");
                self.runtime().engine = opened.map_err(|error| self.fail(&error)).ok();
                self.runtime().check = None;
                self.runtime().meet_needs(0);
            }
            TICK..CONTINUE => self.tick(),
            CONTINUE..READ_WAL => self.handle(Event::Continue),
            READ_WAL..ADVANCE_SLOT => {
                if let Some(event) = self.runtime().read_wal() {
                    self.handle(event);
                }
            }
            ADVANCE_SLOT => self.advance_slot(),
            _ => self.runtime().model.world().write(),
        }
    }

    /// Any number of events may come between a routine check and the tick that brings it.
    fn tick(&mut self) {
        let runtime = self.runtime();
        let check = runtime.check.take();
        if check.is_some() {
            runtime.model.world().count("routine check");
        }
        self.handle(Event::Tick(check));
    }

    fn begin_check(&mut self) {
        let runtime = self.runtime();
        let check = (runtime.engine.as_ref()).and_then(|(engine, _)| engine.begin_check());
        runtime.check = check.and_then(FutureExt::now_or_never);
    }

    async fn open(&mut self) -> Result<(Engine, Needs)> {
        let runtime = self.runtime();
        let (source, settings) = (Arc::new(runtime.model.clone()), runtime.settings.clone());
        let mut sink = Box::new(ModelSink::new(runtime.kind, &source, &runtime.store));
        let claimed = sink.claim().await?.unwrap_or_default();
        Engine::open(source, sink, &claimed, self.bind(&claimed), settings).await
    }

    fn handle(&mut self, event: Event) {
        let runtime = self.runtime();
        let Some((engine, needs)) = &mut runtime.engine else {
            return;
        };
        let advances = engine.counters().advances;
        let before = matches!(event, Event::Continue).then(|| engine.checkpoint());
        let handled = engine.handle(event).now_or_never();
        match handled.expect("the models never wait") {
            Ok(next) => *needs = next,
            Err(error) => return self.fail(&error),
        }
        if before.is_some_and(|before| has_passed_revert(&before, &engine.checkpoint())) {
            runtime.model.world().count("passed revert");
        }
        runtime.meet_needs(advances);
    }

    fn fail(&mut self, error: &Error) {
        trace!("error: {error}");
        let engine = self.runtime().engine.take();
        self.runtime().settings.recovering = true;
        if error.is_transient() {
            // The errors of the queries' state pass too, but none is expected.
            let is_own = ["query", "joins"].map(|word| error.message.contains(word));
            return assert_eq!(is_own, [false; 2], "{error}");
        }
        let (engine, _) = engine.expect("only a loss is definite");
        assert!(!engine.losses().is_empty(), "{error}");
        self.answer_losses(&engine);
        self.runtime().restart();
    }

    /// The engine learns of new deployments while it runs, or by a restart.
    fn rebind(&mut self) {
        let runtime = self.runtime();
        match runtime.checkpoint().filter(|_| runtime.random.u8(..4) > 0) {
            Some(checkpoint) => self.handle(Event::Plan(self.bind(&checkpoint))),
            None => runtime.restart(),
        }
    }

    /// Runs until all is delivered, and then stops.
    fn catch_up(&mut self) {
        let done = (0..3000).any(|turn| {
            self.step(if turn % 12 == 0 {
                TICK
            } else {
                [READ_WAL, CONTINUE][turn % 2]
            });
            let delivered = |(engine, _): &(Engine, Needs)| engine.has_delivered(&mut Goals::new());
            turn > 24 && self.runtime().engine.as_ref().is_some_and(delivered) && {
                self.handle(Event::Stop);
                self.runtime().engine.is_some()
            }
        });
        assert!(done, "the sink never caught up");
    }
}

/// For a step that had none of the whole log.
fn has_passed_revert(before: &Checkpoint, after: &Checkpoint) -> bool {
    let mut streams = before.streams.iter().zip(&after.streams);
    streams.any(|(old, new)| {
        old.serves() && old.feeds == new.feeds && old.position.wal.reorgs < new.position.wal.reorgs
    })
}
