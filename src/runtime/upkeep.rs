//! The running pipeline's work in the source: watching the catalog, keeping the lock, leaving its
//! report, and giving up the tables and the log that no destination needs.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bytesize::ByteSize;
use futures_util::future::{join, join_all};
use tokio::sync::watch;

use super::demand::Demand;
use super::pipeline::{Pipeline, Resolution};
use super::wal_reader::advance_idle_slot;
use crate::checkpoint::Checkpoint;
use crate::engine::{Consent, losses_by_release};
use crate::model::{FeedId, Result};
use crate::retry::Backoff;
use crate::source::{PipelineLock, Shard, Tapped};

const POLL: Duration = Duration::from_millis(500);
const REPORT: Duration = Duration::from_secs(2);

/// What the workers should be doing.
#[derive(Clone, PartialEq)]
pub struct Desired {
    pub resolution: Resolution,
    pub repairs: BTreeMap<FeedId, u32>,
}

pub struct Upkeep<'a> {
    pub pipeline: &'a Pipeline,
    pub demand: &'a Demand,
    pub desired: &'a watch::Sender<Desired>,
    pub consent: &'a Consent,
}

impl Upkeep<'_> {
    /// Keeps `desired` current. Returns when another process has taken the pipeline's lock.
    pub async fn watch(&self, lock: &mut PipelineLock) {
        let (mut backoff, mut pause) = (Backoff::default(), POLL);
        loop {
            tokio::time::sleep(pause).await;
            let mut next = self.desired.borrow().clone();
            let outcome = match self.pipeline.source.primary().keep_lock(lock).await {
                Ok(true) => self.poll(&mut next).await,
                Ok(false) => return,
                Err(error) => Err(error),
            };
            self.desired
                .send_if_modified(|desired| std::mem::replace(desired, next.clone()) != next);
            self.pipeline
                .monitor
                .update(|report| report.set_error(outcome.as_ref().err()));
            pause = POLL;
            match outcome {
                Ok(()) => drop(backoff.reset()),
                Err(error) => pause = backoff.after(&error).max(POLL),
            }
        }
    }

    async fn poll(&self, desired: &mut Desired) -> Result<()> {
        let Pipeline {
            catalog,
            source,
            store,
            ..
        } = self.pipeline;
        desired.repairs = source.primary().link().promptly(store.repairs()).await?;
        let mut outcome = Ok(());
        let (subgraphs, link) = (
            Vec::from_iter(self.pipeline.subgraphs()),
            catalog.shards().primary(),
        );
        let answers = link.promptly(catalog.resolve_all(&subgraphs)).await?;
        for (subgraph, answer) in subgraphs.iter().zip(answers) {
            match answer {
                Ok(found) => drop(desired.resolution.insert(subgraph.label().into(), found)),
                // A name that is gone for now keeps the deployment that it had.
                Err(error) => outcome = Err(error),
            }
        }
        outcome
    }

    /// Work that may fail without harm, and is simply done again. Never returns.
    pub async fn tidy(&self) {
        let mut trimmed_to = BTreeMap::new();
        loop {
            self.leave_report().await;
            tokio::time::sleep(REPORT).await;
            self.trim_publications(&mut trimmed_to).await;
            for shard in self.shards_in_use() {
                ignore("mend the publication", shard.maintain().await);
            }
            for index in 0..self.pipeline.destinations.len() {
                ignore("judge a release of WAL", self.judge_release(index).await);
            }
        }
    }

    /// The last work, once the log is no longer being read.
    pub async fn leave(&self) {
        let needed = |shard: &&Shard| {
            self.demand
                .tables(&shard.name)
                .is_none_or(|tables| !tables.is_empty())
        };
        let advance = async |shard| {
            let advanced = advance_idle_slot(shard, self.demand, 0).await;
            ignore("advance the slot", advanced);
        };
        let shards = self.pipeline.source.shards().map(|shard| &**shard);
        let advances = join_all(shards.filter(needed).map(advance));
        join(advances, self.trim_publications(&mut BTreeMap::new())).await;
        self.leave_report().await;
    }

    /// Lets the log of a destination that holds too much go, unless the gate finds a loss in that.
    async fn judge_release(&self, index: usize) -> Result<()> {
        let (pipeline, mut held) = (self.pipeline, None);
        let destination = &pipeline.destinations[index];
        if self.demand.retention().awaits_release(index) {
            let resolution = self.desired.borrow().resolution.clone();
            let plan = pipeline
                .bind(destination, &resolution, &Checkpoint::default())
                .await?;
            let losses = losses_by_release(
                &plan,
                destination.capabilities(),
                &pipeline.states(&plan).await?,
            );
            let (name, limit) = (
                &destination.name,
                ByteSize(pipeline.options.max_retained_wal),
            );
            let over =
                format!("sink `{name}` holds more than {limit} of WAL and is not catching up");
            match self.consent.check(&losses) {
                Err(refusal) => held = Some(format!("{over}, but its WAL is kept: {refusal}")),
                Ok(()) => {
                    tracing::warn!(
                        "{over}; releasing it, so the sink will be brought up to date from the tables"
                    );
                    self.demand.retention().allow_release(index);
                }
            }
        }
        pipeline.monitor.destination(index, |report| {
            if let Some(warning) = held.as_ref().filter(|_| report.held_wal.is_none()) {
                tracing::warn!("{warning}");
            }
            report.held_wal = held;
        });
        Ok(())
    }

    /// Untaps the tables that no destination needs.
    async fn trim_publications(&self, trimmed_to: &mut BTreeMap<String, BTreeSet<Tapped>>) {
        for shard in self.pipeline.source.shards() {
            let needed = || self.demand.tables(&shard.name);
            let Some(tables) = needed().filter(|now| trimmed_to.get(&shard.name) != Some(now))
            else {
                continue;
            };
            let trim = async {
                match shard.slot().await? {
                    None => Ok(()),
                    Some(_) if tables.is_empty() => shard.withdraw().await,
                    // Asked anew for each table, since a worker may have just come to need it.
                    Some(_) => {
                        shard
                            .untap_all_but(|table| needed().is_none_or(|now| now.contains(table)))
                            .await
                    }
                }
            };
            if ignore("trim the publication", shard.link().promptly(trim).await).is_some() {
                trimmed_to.insert(shard.name.clone(), tables);
            }
        }
    }

    fn shards_in_use(&self) -> Vec<&Shard> {
        let names = self.pipeline.monitor.update(|report| {
            let streams = report
                .destinations
                .iter()
                .flat_map(|destination| &destination.streams);
            BTreeSet::from_iter(streams.map(|stream| stream.deployment.shard.clone()))
        });
        let shards = self.pipeline.source.shards().map(|shard| &**shard);
        shards.filter(|shard| names.contains(&shard.name)).collect()
    }

    async fn leave_report(&self) {
        let mut retained = BTreeMap::new();
        for shard in self.shards_in_use() {
            if let Ok(Some((slot, end))) = shard.slot_and_log_end().await {
                retained.insert(shard.name.clone(), end.since(slot.confirmed));
            }
        }
        (self.pipeline.monitor).update(|report| report.retained_wal = retained);
        self.store_report().await;
    }

    pub async fn store_report(&self) {
        let Pipeline {
            monitor,
            source,
            store,
            ..
        } = self.pipeline;
        let report = monitor.measure().to_json();
        ignore(
            "leave the report",
            source
                .primary()
                .link()
                .promptly(store.report(&report))
                .await,
        );
    }
}

fn ignore<T>(work: &str, outcome: Result<T>) -> Option<T> {
    outcome
        .inspect_err(|error| tracing::debug!("cannot {work} yet: {}", error.message))
        .ok()
}
