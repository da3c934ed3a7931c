//! Handles events, and decides what to do next.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::future::BoxFuture;

use super::consent::Loss;
use super::coverage::Verify;
use super::event::{Event, Needs, Retain, WalRequest};
use super::late_inputs::late_inputs;
use super::reconcile::Invalid;
use super::replica::{Due, Replica};
use super::report::{Counters, StreamReport};
use super::routine_check::RoutineCheck;
use super::settings::Settings;
use super::state::StreamState;
use super::streams::{Goals, StreamSet};
use super::writer::{SinkWriter, Uncommitted, lower_to};
use super::{check, delivery, eviction, loading, result_load};
use crate::checkpoint::Checkpoint;
use crate::interpret::ReloadReason;
use crate::model::{Error, FeedId, Result};
use crate::plan::BoundPlan;
use crate::sink::{Flush, Sink};
use crate::source::Source;

pub struct Engine {
    replica: Replica,
    /// The first failure of the source since the last tick.
    source_error: Option<Error>,
}

impl Engine {
    /// `claimed` is what [`Sink::claim`] returned.
    pub async fn open(
        source: Arc<dyn Source>,
        sink: Box<dyn Sink>,
        claimed: &Checkpoint,
        plan: BoundPlan,
        settings: Settings,
    ) -> Result<(Self, Needs)> {
        let streams = StreamSet {
            plan,
            running: Vec::new(),
            retired: Vec::new(),
            epoch: claimed.epoch,
            source: settings.source.clone(),
            began_after_pruning: Default::default(),
        };
        let replica = Replica {
            writer: SinkWriter::new(sink, source.clone(), &settings, claimed),
            source,
            streams,
            settings,
            due: Due {
                check: true,
                tick: true,
            },
            checks: 0,
            losses: Vec::new(),
            reverts: 0,
            head_log: None,
            noted_heads: Default::default(),
        };
        let mut engine = Self {
            replica,
            source_error: None,
        };
        engine.replica.resume(claimed).await?;
        if engine.replica.settings.recovering {
            let begun = engine
                .replica
                .streams
                .running
                .iter()
                .filter(|stream| stream.state.is_paused());
            let feeds = Vec::from_iter(begun.flat_map(|stream| stream.feeds.sink_feeds()));
            Error::all(engine.replica.writer.sink.check(&feeds).await)?;
        }
        let needs = engine.needs(true);
        Ok((engine, needs))
    }

    /// After an error the engine can still report, but must handle nothing more.
    pub async fn handle(&mut self, event: Event) -> Result<Needs> {
        let mut busy = true;
        match event {
            Event::Plan(plan) => {
                if self.replica.writer.sink.has_queries() {
                    self.replica.commit_writes().await?;
                }
                self.replica.writer.sink.set_plan(&plan)?;
                self.replica.streams.plan = plan;
                self.replica.reconcile(&[]).await?;
            }
            Event::Repair(feeds) => self.repair(&feeds).await?,
            Event::Wal {
                shard,
                transaction,
                reached,
            } => {
                delivery::read_wal(&mut self.replica, &shard, transaction.as_deref(), reached)
                    .await?
            }
            Event::WalFailed { shard, error } => {
                for stream in self
                    .replica
                    .streams
                    .running
                    .iter_mut()
                    .filter(|stream| stream.follows_wal_of(&shard))
                {
                    stream.tolerate::<()>(Err(error.clone()))?;
                }
            }
            Event::Tick(early) => {
                let check = !early.is_some_and(|early| early.finish(&mut self.replica));
                (self.replica.due, self.source_error) = (Due { check, tick: true }, None);
            }
            Event::Continue => busy = self.work().await?,
            Event::Stop => {
                self.reload_uncertain().await?;
                self.replica.commit(Flush::Final).await?
            }
        }
        Ok(self.needs(busy))
    }

    /// The next tick's check of the source, if it can run while other events are handled.
    pub fn begin_check(&self) -> Option<BoxFuture<'static, RoutineCheck>> {
        RoutineCheck::begin(&self.replica)
    }

    fn needs(&mut self, busy: bool) -> Needs {
        let (mut wal, mut lsns) = (
            BTreeMap::<_, WalRequest>::new(),
            self.replica.writer.durable_lsns.clone(),
        );
        for stream in &self.replica.streams.running {
            if self.source_error.is_none() {
                self.source_error.clone_from(&stream.source_error);
            }
            let (shard, Some(position)) = (&stream.deployment().shard, stream.state.position())
            else {
                continue;
            };
            let from = position.wal.lsn;
            // A pause can take the position back to where its log was last verified.
            let unverified = stream
                .state
                .follower()
                .and_then(|follower| follower.unverified());
            lower_to(
                &mut lsns,
                shard,
                unverified.map_or(from, |unverified| unverified.from),
            );
            if stream.follows_wal_of(shard) {
                let request = wal.entry(shard.clone()).or_insert(WalRequest {
                    deployments: Vec::new(),
                    from,
                });
                request.deployments.push(stream.feeds.deployment.clone());
                request.from = request.from.min(from);
            }
        }
        // A check may tap tables, and may give a stream a place in the log that it has not now.
        let checks = self.replica.due.is_any();
        let tables = self
            .replica
            .streams
            .running
            .iter()
            .map(|stream| (stream.feeds.deployment.clone(), stream.feeds.tables()));
        Needs {
            busy: busy || checks,
            wal,
            retain: if checks {
                Retain::All
            } else {
                Retain::From(lsns)
            },
            tables: checks.then(|| tables.collect()),
            source_error: self.source_error.clone(),
        }
    }

    /// Returns whether there may be more to do. Readers' blocks come first, and then one chunk of a
    /// load, so that a load runs beside live commits.
    async fn work(&mut self) -> Result<bool> {
        self.reload_uncertain().await?;
        let due = std::mem::take(&mut self.replica.due);
        if due.check {
            self.check_source().await?;
        }
        if due.is_any() {
            eviction::evict_former_feeds(&mut self.replica).await?;
        }
        let mut worked = false;
        for index in 0..self.replica.streams.running.len() {
            worked = delivery::catch_up(&mut self.replica, index).await?;
            if worked {
                break;
            }
        }
        self.reload_uncertain().await?;
        // A load's step waits for those of the others until the next tick, to share their commit.
        if !worked || due.tick {
            worked |= loading::finish_loads(&mut self.replica).await?;
        }
        if self.replica.writer.uncommitted == Uncommitted::Blocks {
            self.replica.commit(Flush::Quick).await?;
        }
        if due.tick {
            self.tick(due).await?;
        }
        loading::ask_after_awaited(&mut self.replica).await?;
        if due.tick {
            worked |= loading::end_copies(&mut self.replica).await?;
        }
        // A load's readiness can raise another stream's target.
        let more = self
            .replica
            .streams
            .running
            .iter()
            .any(|stream| stream.needs_tables());
        let replica = &mut self.replica;
        let copied = loading::copy_chunk(replica).await? || loading::end_copies(replica).await?;
        Ok(result_load::copy_result(replica).await? || copied || worked || more)
    }

    async fn tick(&mut self, due: Due) -> Result<()> {
        self.replica.note_heads().await;
        let loading = self.replica.writer.uncommitted == Uncommitted::Load;
        if self.replica.settings.recovering
            && !self.replica.writer.has_delivered
            && self.replica.writer.batches.changes > 0
        {
            self.replica.commit(Flush::Final).await?;
        } else if self.replica.writer.tick() {
            // A routine check has just verified the rest.
            let verify = if due.check {
                Verify::All
            } else {
                Verify::Changed
            };
            self.replica.commit_verified(Flush::Durable, verify).await?;
        }
        // A load's own writes show that the sink is there, and a probe would wait for them.
        if loading {
            Ok(())
        } else {
            self.replica.writer.sink.probe().await
        }
    }

    async fn repair(&mut self, feeds: &BTreeMap<FeedId, u32>) -> Result<()> {
        let mut invalid = Vec::new();
        for (index, stream) in self
            .replica
            .streams
            .running
            .iter()
            .enumerate()
            .filter(|(_, stream)| stream.serves())
        {
            let before = invalid.len();
            for member in stream.feeds.iter() {
                let (id, sink) = (&member.record.id, &member.mapping.feed.sink);
                if feeds.get(id).max(feeds.get(&id.in_sink(sink))) >= Some(&member.record.epoch) {
                    invalid.push((index, Invalid::Feed(id.clone())));
                }
            }
            if invalid.len() > before {
                tracing::info!("{}: a reload was asked for", stream.feeds.label());
            }
        }
        invalid.extend(self.replica.streams.inputs_of(&invalid));
        if invalid.is_empty() {
            Ok(())
        } else {
            self.replica.reconcile(&invalid).await
        }
    }

    async fn reload_uncertain(&mut self) -> Result<()> {
        let mut invalid = self.replica.streams.take_uncertain_feeds();
        invalid.extend(late_inputs(&self.replica.streams));
        match invalid.is_empty() {
            true => Ok(()),
            false => self.replica.reconcile(&invalid).await,
        }
    }

    /// Starts the loads that can start, resumes paused streams, and retires those that cannot go on.
    async fn check_source(&mut self) -> Result<()> {
        self.replica.checks += 1;
        let (mut invalid, mut waiting) = (Vec::new(), Vec::new());
        let running = self.replica.streams.running.iter();
        let deployments = Vec::from_iter(running.map(|stream| &*stream.feeds.deployment));
        let states = self.replica.source.states(&deployments).await;
        loading::prepare_serving(&mut self.replica, &states).await?;
        for (index, state) in states.into_iter().enumerate() {
            let stream = &mut self.replica.streams.running[index];
            stream.source_error = None;
            let Some(state) = stream.tolerate(state)? else {
                continue;
            };
            stream.observe(state.as_ref());
            match (&mut stream.state, state) {
                (StreamState::Rejected, _) => {}
                (StreamState::Waiting { .. }, None) => {
                    stream.state = StreamState::Waiting { inherited: None };
                    stream.wait(format!(
                        "deployment {} was removed; the sink keeps its data",
                        stream.deployment().hash
                    ));
                }
                (StreamState::Waiting { .. }, Some(state)) => waiting.push((index, state)),
                (_, None) => invalid.push((index, Invalid::Position(ReloadReason::Removed))),
                (_, Some(_)) if stream.awaited.is_some() => {}
                (_, Some(state)) => {
                    if stream.state.is_paused() {
                        self.replica.commit_writes().await?;
                    }
                    let found = check::check(&mut self.replica, index, &state).await?;
                    invalid.extend(found.into_iter().map(|cause| (index, cause)));
                }
            }
        }
        let overwrites = loading::start_loads(&mut self.replica, waiting).await?;
        if overwrites || !invalid.is_empty() {
            self.replica.reconcile(&invalid).await?;
        }
        Ok(())
    }

    /// As it would be committed now.
    pub fn checkpoint(&self) -> Checkpoint {
        self.replica.streams.checkpoint()
    }

    /// Whether every stream has delivered all that it can of the source as it was when first asked.
    /// `goals` remembers those states.
    pub fn has_delivered(&self, goals: &mut Goals) -> bool {
        self.replica.streams.has_delivered(goals)
            && !self.replica.due.is_any()
            && !self.replica.writer.sink.has_garbage()
    }

    /// Whether the sink has shown that it works: it has stored changes for good, or none are waiting.
    pub fn is_delivering(&self) -> bool {
        self.replica.writer.has_delivered
            || self.replica.writer.batches.changes == 0 && self.has_delivered(&mut Goals::new())
    }

    /// Whether some stream's place in the log stands still because it reads the tables.
    pub fn is_loading(&self) -> bool {
        self.replica
            .streams
            .running
            .iter()
            .any(|stream| match &stream.state {
                StreamState::Waiting { .. } | StreamState::Rejected => false,
                StreamState::Copying(_) => true,
                StreamState::Replaying { follower, .. } => {
                    let waits = stream.waiting.is_some() || self.replica.streams.is_pending(stream);
                    !waits || !stream.state.is_exact() || follower.is_catching_up()
                }
                StreamState::Streaming(follower) => follower.is_catching_up(),
            })
    }

    pub fn losses(&self) -> &[Loss] {
        &self.replica.losses
    }

    pub fn counters(&self) -> Counters {
        let SinkWriter { batches, sink, .. } = &self.replica.writer;
        Counters {
            changes: batches.changes - batches.input_changes + sink.changes(),
            input_changes: batches.input_changes,
            state_bytes: sink.has_queries().then(|| sink.disk_bytes()),
            reverts: self.replica.reverts,
            advances: self.replica.writer.advances,
        }
    }

    pub fn report(&self) -> Vec<StreamReport> {
        self.replica
            .streams
            .running
            .iter()
            .map(StreamReport::of)
            .collect()
    }
}
