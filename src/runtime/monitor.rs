//! A running pipeline's state, for the progress bar, `status`, metrics and readiness. The report is
//! stored in the source, so the names that it is serialised under must not change.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::engine::StreamReport;
use crate::model::Error;
use crate::sink::Destination;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    /// Another process runs the pipeline, and this one waits to take over.
    pub standby: bool,
    /// Why the pipeline cannot start, cannot read the catalog, or has stopped.
    pub error: Option<String>,
    pub remedy: Option<String>,
    pub stopped: bool,
    pub destinations: Vec<DestinationReport>,
    /// Per shard, the bytes of log that the slot has not confirmed.
    pub retained_wal: BTreeMap<String, u64>,
    /// When the rates were last measured.
    pub unix_millis: i64,
    /// It was run with `--unbounded-wal`, so a repair that runs it must not bound the WAL.
    pub unbounded_wal: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct DestinationReport {
    pub name: String,
    /// Its sinks' `type`.
    pub kind: String,
    pub sinks: Vec<String>,
    /// The sink's last failure. It stands until the sink has delivered again, not just reconnected.
    pub error: Option<String>,
    pub remedy: Option<String>,
    /// The error is definite, so nothing more is tried.
    pub stopped: bool,
    /// The ids of the losses that it has stopped at.
    pub losses: Vec<String>,
    /// A failure of the source that holds this destination up.
    pub source_error: Option<String>,
    /// Why its WAL is kept past `--max-retained-wal`.
    pub held_wal: Option<String>,
    /// When the worker last came round, which it does at least every five seconds unless a call to
    /// the sink or the source is taking longer. 0 before the first time.
    pub alive_unix_millis: i64,
    pub changes: u64,
    pub changes_per_second: f64,
    /// `changes` when the rates were last measured.
    #[serde(skip)]
    pub changes_measured: u64,
    /// The changes that its joins and aggregates have taken in, and the size of their state.
    pub input_changes: u64,
    pub state_bytes: Option<u64>,
    pub reverts: u64,
    pub retries: u64,
    #[serde(rename = "tracks")]
    pub streams: Vec<StreamReport>,
}

impl Report {
    pub fn to_json(&self) -> String {
        // Plain structs with string keys always serialise.
        serde_json::to_string(self).unwrap_or_default()
    }

    pub(super) fn set_error(&mut self, error: Option<&Error>) {
        self.error = error.map(|error| error.message.clone());
        self.remedy = error.and_then(|error| error.remedy.clone());
    }

    pub(super) fn stop(&mut self, error: Option<&Error>) {
        self.stopped = true;
        self.set_error(error);
    }

    /// Until a destination is reached, what the last run knew of it is all that is known.
    pub(super) fn start_after(&mut self, last: Self) {
        (self.standby, self.stopped) = (false, false);
        self.set_error(None);
        for old in last.destinations {
            if let Some(new) = self
                .destinations
                .iter_mut()
                .find(|new| new.name == old.name)
            {
                (new.streams, new.losses, new.stopped) = (old.streams, old.losses, false);
                new.streams
                    .iter_mut()
                    .for_each(|stream| stream.error = None);
            }
        }
    }
}

impl DestinationReport {
    pub(super) fn set_error(&mut self, error: Option<&Error>) {
        self.error = error.map(|error| error.message.clone());
        self.remedy = error.and_then(|error| error.remedy.clone());
    }
}

#[derive(Debug)]
pub struct Monitor(Mutex<Report>);

impl Monitor {
    pub(super) fn new(destinations: &[Destination]) -> Self {
        let reports = destinations.iter().map(|destination| DestinationReport {
            name: destination.name.clone(),
            kind: destination.kind.name.into(),
            sinks: destination
                .sinks
                .iter()
                .map(|sink| sink.name.clone())
                .collect(),
            ..DestinationReport::default()
        });
        Self(Mutex::new(Report {
            destinations: reports.collect(),
            ..Report::default()
        }))
    }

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
        change(&mut self.0.lock())
    }

    pub(super) fn destination(&self, index: usize, change: impl FnOnce(&mut DestinationReport)) {
        self.update(|report| report.destinations.get_mut(index).map(change));
    }
}
