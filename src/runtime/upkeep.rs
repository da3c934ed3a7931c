//! The running pipeline's chores in the source: watching the catalog, keeping the lock, leaving its
//! report, and untapping what no destination needs.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tokio::sync::watch;

use super::holds::Holds;
use super::{Pipeline, Resolution};
use crate::model::{Error, FeedId, Result};
use crate::retry::Backoff;
use crate::source::{PipelineLock, Tapped};

const POLL: Duration = Duration::from_millis(500);
const REPORT: Duration = Duration::from_secs(2);

/// What the workers should be doing.
#[derive(Clone, PartialEq)]
pub struct Orders {
    pub resolution: Resolution,
    pub repairs: BTreeMap<FeedId, u32>,
}

impl Pipeline {
    /// Keeps the orders current. Returns when another process has taken the pipeline's lock. The
    /// workers go on while the primary is away.
    pub(super) async fn watch(&self, lock: &mut PipelineLock, orders: &watch::Sender<Orders>) {
        let mut backoff = Backoff::default();
        let (catalog, primary) = (self.catalog.shards().primary(), self.source.primary());
        let mut pause = POLL;
        loop {
            tokio::time::sleep(pause).await;
            let mut next = orders.borrow().clone();
            let mut taken = false;
            let poll = async {
                taken = !primary.keep_lock(lock).await?;
                next.repairs = primary.link().promptly(self.store.repairs()).await?;
                let mut unresolved: Result<()> = Ok(());
                for subgraph in self.subgraphs() {
                    match catalog.promptly(self.catalog.resolve(subgraph)).await {
                        Ok(found) => drop(next.resolution.insert(subgraph.label().into(), found)),
                        // A name that is gone for now keeps the deployment that it had.
                        Err(error) => unresolved = Err(error),
                    }
                }
                unresolved
            };
            let outcome: Result<(), Error> = poll.await;
            if taken {
                return;
            }
            orders.send_if_modified(|orders| std::mem::replace(orders, next.clone()) != next);
            self.monitor.update(|report| {
                report.error = outcome.as_ref().err().map(|error| error.message.clone())
            });
            pause = match outcome {
                Ok(()) => {
                    backoff.reset();
                    POLL
                }
                Err(error) => backoff.after(&error).max(POLL),
            };
        }
    }

    /// Chores that may fail without harm, and are simply done again. Never returns.
    pub(super) async fn tidy(&self, holds: &Holds) {
        let mut tapped = BTreeMap::new();
        self.leave_report().await;
        loop {
            tokio::time::sleep(REPORT).await;
            self.untap(holds, &mut tapped).await;
            for shard in self.source.shards() {
                if holds
                    .needed(&shard.name)
                    .is_some_and(|tables| !tables.is_empty())
                    && let Err(error) = shard.link().promptly(shard.maintain()).await
                {
                    tracing::debug!("cannot look over the set-up: {}", error.message);
                }
            }
            self.leave_report().await;
        }
    }

    /// Applies the limit of retained WAL to a pipeline that stops with an error. It may be started
    /// again and again, and never get far enough to release anything.
    pub(super) async fn release_excess(&self) -> Result<()> {
        for shard in self.source.shards() {
            if let Some((slot, end)) = shard.slot_and_log_end().await?
                && end.since(slot.confirmed) > self.options.max_retained_wal
                && let Some(_lock) = self.source.primary().try_lock().await?
            {
                tracing::warn!(
                    "releasing the WAL past --max-retained-wal; the sinks will be reloaded"
                );
                shard.advance_slot(end).await?;
            }
        }
        Ok(())
    }

    /// `tapped` is what each shard was last trimmed to.
    pub(super) async fn untap(
        &self,
        holds: &Holds,
        tapped: &mut BTreeMap<String, BTreeSet<Tapped>>,
    ) {
        for shard in self.source.shards() {
            let Some(needed) = holds
                .needed(&shard.name)
                .filter(|now| tapped.get(&shard.name) != Some(now))
            else {
                continue;
            };
            let trim = async {
                match shard.slot().await? {
                    None => Ok(()),
                    Some(_) if needed.is_empty() => shard.withdraw().await,
                    // Asked anew for each table, since a worker may have just come to need it.
                    Some(_) => {
                        shard
                            .untap_all_but(|table| {
                                holds
                                    .needed(&shard.name)
                                    .is_none_or(|now| now.contains(table))
                            })
                            .await
                    }
                }
            };
            match shard.link().promptly(trim).await {
                Ok(()) => drop(tapped.insert(shard.name.clone(), needed)),
                Err(error) => tracing::debug!("cannot trim the publication yet: {}", error.message),
            }
        }
    }

    pub(super) async fn leave_report(&self) {
        let in_use: BTreeSet<String> = self.monitor.update(|report| {
            report
                .destinations
                .iter()
                .flat_map(|d| &d.tracks)
                .map(|track| track.deployment.shard.clone())
                .collect()
        });
        let mut retained = BTreeMap::new();
        for shard in self
            .source
            .shards()
            .filter(|shard| in_use.contains(&shard.name))
        {
            if let Ok(Some((slot, end))) = shard.slot_and_log_end().await {
                retained.insert(shard.name.clone(), end.since(slot.confirmed));
            }
        }
        self.monitor.update(|report| report.retained_wal = retained);
        let report = serde_json::to_string(&self.monitor.measure()).unwrap_or_default();
        if let Err(error) = self
            .source
            .primary()
            .link()
            .promptly(self.store.report(&report))
            .await
        {
            tracing::debug!("cannot leave the report: {}", error.message);
        }
    }
}
