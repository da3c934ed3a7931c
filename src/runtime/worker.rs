//! Drives one destination's engine: when to review, work and commit, and when to start over.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::watch;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::holds::{Holds, Needs};
use super::subscriptions::{Hubs, Subscriptions};
use super::upkeep::Orders;
use super::{Pipeline, Resolution};
use crate::checkpoint::Phase;
use crate::engine::{Counters, Engine, Uncommitted};
use crate::model::{ChainVersion, Result, StreamKey};
use crate::plan::{BoundPlan, Deployments};
use crate::retry::Backoff;
use crate::sink::{Destination, Flush};
use crate::source::Tapped;

const REVIEW: Duration = Duration::from_secs(1);
/// The longest that a busy log may put off a commit. An idle one never does.
const LONGEST_BATCH: Duration = Duration::from_millis(250);
/// How often a destination that gets nothing records its place, so that the slot can advance.
const HEARTBEAT: Duration = Duration::from_secs(5);

pub struct Worker {
    pub pipeline: Arc<Pipeline>,
    pub index: usize,
    pub destination: Destination,
    pub hubs: Hubs,
    pub holds: Arc<Holds>,
    pub orders: watch::Receiver<Orders>,
    pub stop: CancellationToken,
}

/// What outlives a connection to the sink.
#[derive(Default)]
struct Memory {
    sink_backoff: Backoff,
    source_backoff: Backoff,
    started: BTreeMap<(StreamKey, i32), ChainVersion>,
    counted: Counters,
}

impl Worker {
    pub async fn run(mut self) -> Result<()> {
        let mut memory = Memory::default();
        loop {
            let Err(error) = self.serve(&mut memory).await else {
                return Ok(());
            };
            let error = error.in_sink(&self.destination.name);
            self.holds.failed(self.index);
            self.pipeline.monitor.destination(self.index, |report| {
                report.error = Some(error.message.clone());
                report.retries += 1;
            });
            if !error.is_transient() {
                return Err(error);
            }
            let pause = tokio::time::sleep(memory.sink_backoff.after(&error));
            if self.stop.run_until_cancelled(pause).await.is_none() {
                return Ok(());
            }
        }
    }

    /// Works on one connection to the sink, until it is time to stop.
    async fn serve(&mut self, memory: &mut Memory) -> Result<()> {
        let open = async {
            let sink = self.destination.connect(&self.pipeline.context).await?;
            Engine::open(
                self.pipeline.source.clone(),
                sink,
                self.pipeline.options.engine,
            )
            .await
        };
        let Some(engine) = self.stop.run_until_cancelled(open).await else {
            return Ok(());
        };
        let mut engine = engine?;
        memory.counted = Counters::default();
        let mut subscriptions = Subscriptions::default();
        let mut arranged: Option<Resolution> = None;
        let (opened, mut review_at, mut settled_at) =
            (Instant::now(), Instant::now(), Instant::now());
        self.orders.mark_changed();

        while !self.stop.is_cancelled() {
            if self.orders.has_changed().unwrap_or(false) {
                let Orders {
                    resolution,
                    repairs,
                } = self.orders.borrow_and_update().clone();
                if arranged.as_ref() != Some(&resolution) {
                    let former = self.former(&mut engine, &resolution).await?;
                    engine.arrange(self.layout(&resolution, &former)?).await?;
                    arranged = Some(resolution);
                }
                engine.repair(&repairs).await?;
            }
            let due = Instant::now() >= review_at;
            if due || engine.wants_review() {
                review_at = Instant::now() + self.review(&mut engine, memory).await?;
            }
            let worked = engine.work().await?;

            if self.pipeline.options.once && engine.has_delivered(&mut memory.started) {
                if worked {
                    continue;
                }
                break;
            }
            // The hub skips whatever log the holds have let go of, before it streams.
            self.holds.hold(self.index, Some(engine.holds()));
            let mut idle = true;
            subscriptions.update(&engine, &self.hubs);
            let batch_ends = Instant::now() + LONGEST_BATCH;
            while let Some(delivery) = poll_fn(|context| subscriptions.poll(context)).now_or_never()
            {
                subscriptions.hand_over(delivery, &mut engine).await?;
                idle = false;
                if engine.wants_review() || Instant::now() >= batch_ends {
                    break;
                }
            }

            if engine.uncommitted() == Uncommitted::Blocks {
                engine.commit(Flush::Quick).await?;
            }
            if due {
                let copying = engine.uncommitted() == Uncommitted::Load;
                let work_at_risk = !engine.is_settled() || copying;
                if work_at_risk
                    || engine.uncommitted() == Uncommitted::Places
                        && settled_at.elapsed() >= HEARTBEAT
                {
                    engine.commit(Flush::Durable).await?;
                    settled_at = Instant::now();
                }
                // A sink that defers its commits may never be settled while blocks arrive.
                if !copying {
                    engine.probe().await?;
                }
                if opened.elapsed() >= REVIEW && memory.sink_backoff.reset() {
                    tracing::info!("sink `{}` is working again", self.destination.name);
                }
            }
            self.publish(&engine, memory, due || worked);

            if idle && !worked && !engine.wants_review() {
                tokio::select! {
                    delivery = poll_fn(|context| subscriptions.poll(context)) => {
                        subscriptions.hand_over(delivery, &mut engine).await?;
                    }
                    () = tokio::time::sleep_until(review_at) => {}
                    Ok(()) = self.orders.changed() => self.orders.mark_changed(),
                    () = self.stop.cancelled() => {}
                }
            } else {
                tokio::task::consume_budget().await;
            }
        }
        engine.commit(Flush::Final).await?;
        self.publish(&engine, memory, true);
        Ok(())
    }

    /// Returns how long until the next review.
    async fn review(&self, engine: &mut Engine, memory: &mut Memory) -> Result<Duration> {
        let mut needs = Needs::new();
        for (deployment, tables) in engine.tapped() {
            needs
                .entry(deployment.key.shard.clone())
                .or_default()
                .extend(Tapped::needed_for(deployment, &tables));
        }
        self.holds.need(self.index, needs);
        self.holds.hold(self.index, None);
        let earlier = engine.trouble().cloned();
        engine.review().await?;
        self.holds.hold(self.index, Some(engine.holds()));
        // The log or a read may fail between reviews, and every review then find all well.
        if let Some(error) = engine.trouble().or(earlier.as_ref()) {
            self.holds.failed(self.index);
            self.pipeline
                .monitor
                .destination(self.index, |report| report.retries += 1);
            return Ok(memory.source_backoff.after(error));
        }
        if memory.source_backoff.reset() {
            tracing::info!("the source is working again");
        }
        Ok(REVIEW)
    }

    fn publish(&self, engine: &Engine, memory: &mut Memory, in_full: bool) {
        self.holds.hold(self.index, Some(engine.holds()));
        let (now, before) = (engine.counters(), memory.counted);
        memory.counted = now;
        if now.advances > before.advances {
            self.holds.progressed(self.index, is_loading(engine));
        }
        let tracks = in_full.then(|| engine.report());
        self.pipeline.monitor.destination(self.index, |report| {
            report.changes += now.changes - before.changes;
            report.reverts += now.reverts - before.reverts;
            report.error = None;
            report.mark_alive();
            if let Some(tracks) = tracks {
                report.tracks = tracks;
            }
        });
    }

    /// The deployments that still serve although their subgraphs have moved on.
    async fn former(&self, engine: &mut Engine, resolution: &Resolution) -> Result<Deployments> {
        let superseded = engine.tracks().filter(|track| {
            track.serves()
                && resolution
                    .get(&track.key.subgraph)
                    .is_some_and(|now| now.current.key != track.deployment)
        });
        let superseded: Vec<_> = superseded
            .map(|track| (track.key.subgraph.clone(), track.deployment.clone()))
            .collect();
        let mut former = Deployments::new();
        for (subgraph, key) in superseded {
            match self.pipeline.catalog.deployment(&key).await {
                Ok(deployment) => {
                    former.extend(deployment.map(|deployment| (subgraph, deployment)))
                }
                // The sink keeps its rows all the same, until the new version replaces them.
                Err(error) => tracing::warn!(
                    "{subgraph}: cannot go on with deployment {}: {}",
                    key.hash,
                    error.message
                ),
            }
        }
        Ok(former)
    }

    fn layout(&self, resolution: &Resolution, former: &Deployments) -> Result<BoundPlan> {
        let current = resolution
            .iter()
            .map(|(label, now)| (label.clone(), now.current.clone()));
        let pending = resolution
            .iter()
            .filter_map(|(label, now)| Some((label.clone(), now.pending.clone()?)));
        BoundPlan::new(
            &self.pipeline.plan,
            &self.destination.sinks,
            &current.collect(),
            &pending.collect(),
            former,
        )
    }
}

fn is_loading(engine: &Engine) -> bool {
    engine
        .tracks()
        .any(|track| matches!(track.phase, Phase::Copy(_) | Phase::Replay { .. }))
}
