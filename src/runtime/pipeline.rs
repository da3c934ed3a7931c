//! A pipeline's life: checks, the lock, then its tasks until it stops.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::holds::Holds;
use super::hub::{self, Hub};
use super::subscriptions::Hubs;
use super::upkeep::Orders;
use super::worker::Worker;
use super::{DestinationReport, Monitor};
use crate::config::Secrets;
use crate::engine::Settings;
use crate::model::{Error, Result, digest};
use crate::pipeline::{Plan, SubgraphRef};
use crate::retry::Backoff;
use crate::sink::{Context, Destination};
use crate::source::catalog::{Catalog, Resolved, Shards};
use crate::source::{PipelineLock, PostgresSource, SourceOptions, Store};

/// How long sinks get to commit when the pipeline stops. What they miss is done again next time.
const GRACE: Duration = Duration::from_secs(6);
const STANDBY_POLL: Duration = Duration::from_millis(500);

/// What each subgraph of the plan resolves to, by its label.
pub type Resolution = BTreeMap<String, Resolved>;

#[derive(Debug, Clone)]
pub struct Options {
    pub once: bool,
    pub adopt: bool,
    pub max_retained_wal: u64,
    pub unbounded_wal: bool,
    pub chunk_rows: Option<i64>,
    pub engine: Settings,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            once: false,
            adopt: false,
            max_retained_wal: 10 << 30,
            unbounded_wal: false,
            chunk_rows: None,
            engine: Settings {
                accept_loss: false,

                catch_up_bytes: 8 << 20,
            },
        }
    }
}

pub struct Pipeline {
    pub plan: Plan,
    pub options: Options,
    pub catalog: Catalog,
    pub source: Arc<PostgresSource>,
    pub store: Store,
    pub destinations: Vec<Destination>,
    pub context: Context,
    pub monitor: Monitor,
}

/// Why the pipeline's tasks ended without an error.
enum End {
    Done,
    LockTaken,
}

impl Pipeline {
    /// Connects to nothing yet.
    pub fn new(plan: Plan, shards: Shards, secrets: Secrets, options: Options) -> Result<Self> {
        let destinations = Destination::all(&plan.sinks, &secrets)?;
        let source_options = SourceOptions {
            chunk_rows: options.chunk_rows,
            unbounded_wal: options.unbounded_wal,
            max_retained_wal: options.max_retained_wal,
        };
        let source = Arc::new(PostgresSource::new(&plan.name, &shards, source_options));
        let store = Store(source.primary().clone());
        let context = Context {
            pipeline: plan.name.clone(),
            secrets,
            adopt: options.adopt,
            store: Arc::new(store.clone()),
        };
        let monitor = Monitor::default();
        let reports = destinations.iter().map(|destination| DestinationReport {
            name: destination.name.clone(),
            sinks: destination
                .sinks
                .iter()
                .map(|sink| sink.name.clone())
                .collect(),
            ..DestinationReport::default()
        });
        monitor.update(|report| report.destinations = reports.collect());
        Ok(Self {
            plan,
            options,
            catalog: Catalog::new(shards),
            source,
            store,
            destinations,
            context,
            monitor,
        })
    }

    /// The subgraphs that some sink reads.
    pub fn subgraphs(&self) -> BTreeSet<&SubgraphRef> {
        let read = self
            .plan
            .sinks
            .iter()
            .filter_map(|sink| crate::transform::sources_of(&self.plan, &sink.from).ok());
        read.flatten()
            .filter_map(|index| self.plan.sources.get(index))
            .flat_map(|source| &source.subgraphs)
            .collect()
    }

    /// Runs until `stop`, a definite error, or with `once` until all is delivered.
    pub async fn run(self: Arc<Self>, stop: CancellationToken) -> Result<()> {
        self.plan
            .notes
            .iter()
            .for_each(|note| tracing::info!("{note}"));
        let outcome = loop {
            let (lock, orders) = match stop.run_until_cancelled(self.start()).await {
                Some(Ok(started)) => started,
                Some(Err(error)) => break Err(error),
                None => break Ok(()),
            };
            match self.clone().serve(lock, orders, stop.child_token()).await {
                Ok(End::LockTaken) => tracing::warn!("another process has taken the pipeline over"),
                ended => break ended.map(drop),
            }
        };
        self.note_stop(&outcome);
        if outcome.is_err()
            && let Some(Err(error)) = stop.run_until_cancelled(self.release_excess()).await
        {
            tracing::debug!("cannot look after the slot: {}", error.message);
        }
        outcome
    }

    fn note_stop<T>(&self, outcome: &Result<T>) {
        self.monitor.update(|report| {
            report.stopped = true;
            report.error = outcome.as_ref().err().map(|error| error.message.clone());
        });
    }

    /// Waits until the source answers, the checks pass and the lock is free.
    async fn start(&self) -> Result<(PipelineLock, Orders)> {
        let mut backoff = Backoff::default();
        loop {
            match self.try_start().await {
                Err(error) if error.is_transient() => {
                    self.monitor
                        .update(|report| report.error = Some(error.message.clone()));
                    tokio::time::sleep(backoff.after(&error)).await;
                }
                started => return started,
            }
        }
    }

    async fn try_start(&self) -> Result<(PipelineLock, Orders)> {
        let mut preflight = self.preflight().await?;
        // What could not be checked now is checked again before it is used.
        preflight.problems.retain(|problem| !problem.is_transient());
        Error::all(preflight.problems)?;
        preflight
            .shards
            .values()
            .flat_map(|shard| &shard.advice)
            .for_each(|advice| tracing::warn!("{advice}"));

        let (primary, identity) = (self.source.primary(), &preflight.identity);
        primary.install().await?;
        let mut waited = false;
        let lock = loop {
            if let Some(lock) = primary.try_lock().await? {
                break lock;
            }
            if !std::mem::replace(&mut waited, true) {
                let differs = self.store.runs_other_plan(identity).await?;
                let which = if differs {
                    "a different plan under this pipeline's name"
                } else {
                    "this pipeline"
                };
                tracing::info!("another process runs {which}; waiting as a standby");
                self.monitor
                    .update(|report| (report.standby, report.error) = (true, None));
            }
            tokio::time::sleep(STANDBY_POLL).await;
        };
        self.store.record_identity(identity).await?;
        self.monitor
            .update(|report| (report.standby, report.error, report.stopped) = (false, None, false));
        let mut resolution = preflight.resolution;
        if waited {
            tracing::info!("taking over");
            for subgraph in self.subgraphs() {
                resolution.insert(
                    subgraph.label().into(),
                    self.catalog.resolve(subgraph).await?,
                );
            }
        }
        Ok((
            lock,
            Orders {
                resolution,
                repairs: self.store.repairs().await?,
            },
        ))
    }

    pub(super) fn digest(&self) -> String {
        digest([format!("{:?}", self.plan)], 16)
    }

    async fn serve(
        self: Arc<Self>,
        mut lock: PipelineLock,
        orders: Orders,
        stop: CancellationToken,
    ) -> Result<End> {
        let names = self
            .destinations
            .iter()
            .map(|destination| destination.name.clone());
        let holds = Arc::new(Holds::new(names, self.options.max_retained_wal));
        let (orders, _) = watch::channel(orders);
        let (mut readers, mut workers, mut hubs) = (JoinSet::new(), JoinSet::new(), Hubs::new());
        for shard in self.source.shards() {
            let (hub, handle) = Hub::new(shard.clone(), holds.clone());
            readers.spawn(hub.run().in_current_span());
            hubs.insert(shard.name.clone(), handle);
        }
        for (index, destination) in self.destinations.iter().cloned().enumerate() {
            let (pipeline, hubs, holds) = (self.clone(), hubs.clone(), holds.clone());
            let worker = Worker {
                pipeline,
                index,
                destination,
                hubs,
                holds,
                orders: orders.subscribe(),
                stop: stop.clone(),
            };
            workers.spawn(worker.run().in_current_span());
        }

        let outcome = tokio::select! {
            ended = all_end(&mut workers) => ended.map(|()| End::Done),
            () = stop.cancelled() => Ok(End::Done),
            () = self.watch(&mut lock, &orders) => Ok(End::LockTaken),
            () = self.tidy(&holds) => Ok(End::Done),
            _ = readers.join_next() => Err(Error::definite("the task that reads the log has ended").remedy("report this as a bug")),
        };
        stop.cancel();
        let last = tokio::time::timeout(GRACE, all_end(&mut workers)).await;
        let outcome = outcome.and_then(|end| last.unwrap_or(Ok(())).map(|()| end));
        drop((workers, hubs));

        if !matches!(outcome, Ok(End::LockTaken)) {
            self.note_stop(&outcome);
            let leave = async {
                while readers.join_next().await.is_some() {}
                let in_use =
                    |shard: &str| holds.needed(shard).is_none_or(|tables| !tables.is_empty());
                for shard in self.source.shards().filter(|shard| in_use(&shard.name)) {
                    if let Err(error) = hub::release(shard, &holds, 0).await {
                        tracing::debug!("cannot advance the slot: {}", error.message);
                    }
                }
                self.untap(&holds, &mut BTreeMap::new()).await;
                self.leave_report().await;
            };
            // A single run is the only chance to release its log, so it takes the time for that.
            let patience = if self.options.once && outcome.is_ok() {
                Duration::from_secs(600)
            } else {
                GRACE / 3
            };
            if tokio::time::timeout(patience, leave).await.is_err() {
                tracing::debug!("stopping without the source's answer");
            }
        }
        outcome
    }
}

/// Returns at the first error.
async fn all_end(workers: &mut JoinSet<Result<()>>) -> Result<()> {
    while let Some(ended) = workers.join_next().await {
        ended.map_err(|error| {
            Error::definite(format!("a worker failed: {error}")).remedy("report this as a bug")
        })??;
    }
    Ok(())
}
