//! Drives one destination's engine: makes its events, meets its needs, and starts it over after a
//! passing failure.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::OptionFuture;
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::demand::Demand;
use super::former_fields;
use super::pipeline::{Pipeline, Resolution};
use super::preflight::inexact_feeds;
use super::subscriptions::{Subscriptions, WalReaders};
use super::upkeep::Desired;
use crate::checkpoint::Checkpoint;
use crate::engine::{Counters, Engine, Event, Goals, Needs, RoutineCheck, Settings, check_owner};
use crate::model::{Error, Origin, Result};
use crate::plan::BoundPlan;
use crate::retry::Backoff;
use crate::sink::{Destination, Sink};

const TICK: Duration = Duration::from_secs(1);
/// The longest that a busy log may put off a commit. An idle one never does.
const LONGEST_BATCH: Duration = Duration::from_millis(250);
const REPORT: Duration = Duration::from_millis(100);

pub struct Worker {
    pipeline: Arc<Pipeline>,
    index: usize,
    settings: Settings,
    readers: WalReaders,
    demand: Arc<Demand>,
    desired: watch::Receiver<Desired>,
    stop: CancellationToken,
    sink_backoff: Backoff,
    source_backoff: Backoff,
    /// What `--once` must deliver.
    goals: Goals,
}

/// One connection to the sink.
struct Session {
    engine: Engine,
    needs: Needs,
    subscriptions: Subscriptions,
    /// What the engine's plan was bound to.
    resolution: Resolution,
    queued: VecDeque<Event>,
    tick_at: Instant,
    /// The check of the source that a tick which is due waits for, while other events go on.
    check: Option<AbortOnDropHandle<Option<RoutineCheck>>>,
    /// Whether the source has failed since the last tick.
    source_failed: bool,
    /// When the log stops having priority over the engine's other work.
    continue_at: Instant,
    reported: (Instant, Counters),
}

impl Worker {
    pub fn new(
        pipeline: &Arc<Pipeline>,
        index: usize,
        settings: Settings,
        readers: &WalReaders,
        demand: &Arc<Demand>,
        desired: watch::Receiver<Desired>,
        stop: &CancellationToken,
    ) -> Self {
        Self {
            pipeline: pipeline.clone(),
            index,
            settings,
            readers: readers.clone(),
            demand: demand.clone(),
            desired,
            stop: stop.clone(),
            sink_backoff: Backoff::default(),
            source_backoff: Backoff::default(),
            goals: Goals::new(),
        }
    }

    fn destination(&self) -> &Destination {
        &self.pipeline.destinations[self.index]
    }

    /// Runs until it is told to stop, or fails definitely. `problems` and `sink` are the preflight's.
    pub async fn run(
        mut self,
        mut problems: Vec<Error>,
        mut sink: Option<Box<dyn Sink>>,
    ) -> Result<()> {
        problems.retain(|problem| !problem.is_transient());
        let mut refusal = Error::all(problems).err();
        loop {
            let error = match refusal.take() {
                Some(refusal) => refusal,
                None => match self.connect_and_serve(sink.take()).await {
                    Ok(()) => {
                        self.demand.retention().done(self.index);
                        return Ok(());
                    }
                    Err(error) => error,
                },
            };
            let error = error.in_sink(&self.destination().name);
            let retried = error.is_transient();
            self.pipeline.monitor.destination(self.index, |report| {
                match error.origin {
                    Origin::Source if retried => report.source_error = Some(error.message.clone()),
                    _ => report.set_error(Some(&error)),
                }
                report.stopped = !retried;
                report.retries += u64::from(retried);
            });
            if !retried {
                self.demand.retention().stopped(self.index, Instant::now());
                return Err(error);
            }
            self.demand.retention().failed(self.index, Instant::now());
            self.settings.recovering = true;
            let pause = tokio::time::sleep(self.sink_backoff.after(&error));
            if self.stop.run_until_cancelled(pause).await.is_none() {
                return Ok(());
            }
        }
    }

    async fn connect_and_serve(&mut self, sink: Option<Box<dyn Sink>>) -> Result<()> {
        let stop = self.stop.clone();
        let Some(session) = stop.run_until_cancelled(self.connect(sink)).await else {
            return Ok(());
        };
        let mut session = session?;
        let outcome = self.serve(&mut session).await;
        self.report(&mut session, outcome.is_ok());
        let stopped_at = session.engine.losses().iter().map(|loss| loss.id.clone());
        self.pipeline
            .monitor
            .destination(self.index, |report| report.losses.extend(stopped_at));
        outcome
    }

    async fn connect(&mut self, sink: Option<Box<dyn Sink>>) -> Result<Session> {
        let Desired {
            resolution,
            repairs,
        } = self.desired.borrow_and_update().clone();
        let Pipeline {
            context,
            options,
            source,
            store,
            ..
        } = &*self.pipeline;
        let mut sink = match sink {
            Some(sink) => sink,
            None => self.destination().connect(context).await?,
        };
        // The preflight has done this, unless the sink was away. A claim would fence the owner.
        if self.settings.recovering {
            let stored = sink.checkpoint().await?.unwrap_or_default();
            let plan = self.bind(&resolution, &stored).await?;
            if !options.adopt {
                check_owner(&stored, &self.settings.source, &plan)?;
            }
            Error::all(inexact_feeds(&self.pipeline, &plan, &stored).await)?;
        }
        store.check_lock().map_err(Error::in_source)?;
        let mut claimed = sink.claim().await?.unwrap_or_default();
        let plan = self.bind(&resolution, &claimed).await?;
        former_fields::recall(&mut *sink, &mut claimed, &plan).await?;
        let (engine, needs) =
            Engine::open(source.clone(), sink, &claimed, plan, self.settings.clone()).await?;
        let now = Instant::now();
        Ok(Session {
            engine,
            needs,
            subscriptions: Subscriptions::new(self.readers.clone()),
            resolution,
            queued: [Event::Repair(repairs)].into(),
            tick_at: now + TICK,
            check: None,
            source_failed: false,
            continue_at: now,
            reported: (now - REPORT, Counters::default()),
        })
    }

    async fn bind(&self, resolution: &Resolution, checkpoint: &Checkpoint) -> Result<BoundPlan> {
        self.pipeline
            .bind(self.destination(), resolution, checkpoint)
            .await
    }

    async fn serve(&mut self, session: &mut Session) -> Result<()> {
        loop {
            self.meet_needs(session);
            let event = self.next_event(session).await?;
            let (continues, stops) = (
                matches!(event, Event::Continue),
                matches!(event, Event::Stop),
            );
            session.needs = session.engine.handle(event).await?;
            if stops {
                let retain = std::mem::take(&mut session.needs.retain);
                self.demand.retention().retain(self.index, retain);
                return Ok(());
            }
            if continues {
                session.continue_at = Instant::now() + LONGEST_BATCH;
                if self.pipeline.options.once && session.engine.has_delivered(&mut self.goals) {
                    session.queued.push_back(Event::Stop);
                }
                if session.reported.0.elapsed() >= REPORT {
                    self.report(session, true);
                }
            }
            tokio::task::consume_budget().await;
        }
    }

    fn meet_needs(&mut self, session: &mut Session) {
        let needs = &mut session.needs;
        if let Some(tables) = &needs.tables {
            self.demand.need_tables(self.index, tables);
        }
        // Before subscribing, since the reader first skips the log that is not retained.
        self.demand
            .retention()
            .retain(self.index, std::mem::take(&mut needs.retain));
        if !matches!(session.queued.back(), Some(Event::Stop)) {
            session.subscriptions.update(&needs.wal);
        }
        if let Some(error) = needs
            .source_error
            .as_ref()
            .filter(|_| !session.source_failed)
        {
            (session.source_failed, session.tick_at) =
                (true, Instant::now() + self.source_backoff.after(error));
            session.check = None;
            self.demand.retention().failed(self.index, Instant::now());
            self.pipeline.monitor.destination(self.index, |report| {
                report.source_error = Some(error.message.clone());
                report.retries += 1;
            });
        }
    }

    async fn next_event(&mut self, session: &mut Session) -> Result<Event> {
        loop {
            if self.stop.is_cancelled() {
                return Ok(Event::Stop);
            }
            if self.desired.has_changed().unwrap_or(false) {
                let Desired {
                    resolution,
                    repairs,
                } = self.desired.borrow_and_update().clone();
                if session.resolution != resolution {
                    let plan = self.bind(&resolution, &session.engine.checkpoint()).await?;
                    session.queued.push_back(Event::Plan(plan));
                    session.resolution = resolution;
                }
                session.queued.push_back(Event::Repair(repairs));
            }
            if let Some(event) = session.queued.pop_front() {
                return Ok(event);
            }
            let now = Instant::now();
            if let Some(check) = session.check.take_if(|check| check.is_finished()) {
                return Ok(self.tick(session, check.await.unwrap_or_default()));
            }
            if now >= session.tick_at && session.check.is_none() {
                let Some(check) = session.engine.begin_check() else {
                    return Ok(self.tick(session, None));
                };
                let check = async { timeout(TICK, check).await.ok() };
                session.check = Some(AbortOnDropHandle::new(tokio::spawn(check)));
            }
            if session.needs.busy {
                let log_first = now < session.continue_at;
                return Ok(log_first
                    .then(|| session.subscriptions.try_next())
                    .flatten()
                    .unwrap_or(Event::Continue));
            }
            let is_checking = session.check.is_some();
            tokio::select! {
                event = poll_fn(|context| session.subscriptions.poll_next(context)) => {
                    session.continue_at = Instant::now() + LONGEST_BATCH;
                    return Ok(event);
                }
                Some(check) = OptionFuture::from(session.check.as_mut()) => {
                    return Ok(self.tick(session, check.unwrap_or_default()));
                }
                () = tokio::time::sleep_until(session.tick_at.into()), if !is_checking => {}
                Ok(()) = self.desired.changed() => self.desired.mark_changed(),
                () = self.stop.cancelled() => {}
            }
        }
    }

    /// The log may fail at once after every check that finds all well, so the source counts as
    /// working again only after a whole tick without a failure.
    fn tick(&mut self, session: &mut Session, check: Option<RoutineCheck>) -> Event {
        (session.tick_at, session.check) = (Instant::now() + TICK, None);
        session.queued.push_back(Event::Continue);
        if !std::mem::take(&mut session.source_failed) {
            self.pipeline
                .monitor
                .destination(self.index, |report| report.source_error = None);
            if self.source_backoff.reset() {
                tracing::info!("the source is working again");
            }
        }
        Event::Tick(check)
    }

    fn report(&mut self, session: &mut Session, working: bool) {
        let engine = &session.engine;
        let (now, before) = (engine.counters(), session.reported.1);
        session.reported = (Instant::now(), now);
        if working && self.settings.recovering && engine.is_delivering() {
            self.settings.recovering = false;
            if self.sink_backoff.reset() {
                tracing::info!("sink `{}` is working again", self.destination().name);
            }
        }
        let healthy = working && !self.settings.recovering;
        if healthy && now.advances > before.advances {
            self.demand
                .retention()
                .progressed(self.index, engine.is_loading(), Instant::now());
        }
        self.pipeline.monitor.destination(self.index, |report| {
            report.changes += now.changes - before.changes;
            report.input_changes += now.input_changes - before.input_changes;
            report.state_bytes = now.state_bytes;
            report.reverts += now.reverts - before.reverts;
            report.alive_unix_millis = chrono::Utc::now().timestamp_millis();
            report.streams = engine.report();
            report.losses.clear();
            if healthy {
                report.set_error(None);
            }
        });
    }
}
