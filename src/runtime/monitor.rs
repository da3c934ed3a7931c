//! A running pipeline's state, for the progress bar, `status`, metrics and readiness.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

use serde::{Deserialize, Serialize};

use crate::engine::StreamReport;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Report {
    /// Another process runs the pipeline, and this one waits to take over.
    pub standby: bool,
    /// Why the pipeline cannot start, cannot read the catalog, or has stopped.
    pub error: Option<String>,
    pub stopped: bool,
    pub destinations: Vec<DestinationReport>,
    /// Per shard, the bytes of log that the slot has not confirmed.
    pub retained_wal: BTreeMap<String, u64>,
    /// When the rates were last measured.
    pub unix_millis: i64,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct DestinationReport {
    pub name: String,
    pub sinks: Vec<String>,
    /// Why the sink is being reconnected. A track has its own error for the source.
    pub error: Option<String>,
    /// When the worker last came round, which it does at least every five seconds unless a call to
    /// the sink or the source is taking longer. 0 before the first time.
    pub alive_unix_millis: i64,
    pub changes: u64,
    pub changes_per_second: f64,
    /// `changes` when the rates were last measured.
    #[serde(skip)]
    pub changes_measured: u64,
    pub reverts: u64,
    pub retries: u64,
    pub tracks: Vec<StreamReport>,
}

impl DestinationReport {
    pub(super) fn mark_alive(&mut self) {
        self.alive_unix_millis = chrono::Utc::now().timestamp_millis();
    }
}

#[derive(Debug, Default)]
pub struct Monitor(Mutex<Report>);

impl Monitor {
    pub fn report(&self) -> Report {
        self.update(|report| report.clone())
    }

    /// The report, with the rates since the last call.
    pub(super) fn measure(&self) -> Report {
        self.update(|report| {
            let now = chrono::Utc::now().timestamp_millis();
            let millis = (now - std::mem::replace(&mut report.unix_millis, now)).max(1);
            for destination in &mut report.destinations {
                let new = destination.changes - destination.changes_measured;
                destination.changes_per_second = (new as f64 * 1000.0 / millis as f64).round();
                destination.changes_measured = destination.changes;
            }
            report.clone()
        })
    }

    pub(super) fn update<T>(&self, change: impl FnOnce(&mut Report) -> T) -> T {
        change(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }

    pub(super) fn destination(&self, index: usize, change: impl FnOnce(&mut DestinationReport)) {
        self.update(|report| report.destinations.get_mut(index).map(change));
    }
}
