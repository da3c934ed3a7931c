//! What the engine shows of itself.

use serde::{Deserialize, Serialize};

use super::Engine;
use super::live::Activity;
use crate::checkpoint::Phase;
use crate::model::{Block, DeploymentKey, Error, Lsn, StreamKey};

/// Since the engine opened.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counters {
    pub changes: u64,
    pub reverts: u64,
    /// Commits that moved some track on.
    pub advances: u64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct StreamReport {
    #[serde(rename = "lane")]
    pub key: StreamKey,
    pub deployment: DeploymentKey,
    /// The pipeline's sinks that the track feeds.
    pub sinks: Vec<String>,
    /// `waiting`, `loading`, `replaying`, `catching up` or `streaming`.
    pub phase: String,
    /// The block that readers see, if the track serves them.
    pub block: Option<Block>,
    /// The subgraph's head at the last review.
    pub head: Option<Block>,
    pub lsn: Option<Lsn>,
    /// The log between the track and the source's end.
    pub lag_bytes: u64,
    /// How long ago the source committed what was applied last, while blocks are outstanding.
    pub lag_seconds: f64,
    /// From 0 to 1, while loading.
    pub load_progress: Option<f64>,
    pub loaded_rows: u64,
    pub waiting: Option<String>,
    pub error: Option<String>,
}

impl StreamReport {
    /// How many blocks that are due have not been delivered.
    pub fn lag_blocks(&self) -> Option<Block> {
        let due = self.head?.saturating_sub_unsigned(self.key.confirmations);
        Some(due.saturating_sub(self.block?).max(0))
    }
}

impl Engine {
    pub fn counters(&self) -> Counters {
        Counters {
            changes: self.output.changes,
            reverts: self.reverts,
            advances: self.advances,
        }
    }

    /// A transient failure of the source that holds up some track.
    pub fn trouble(&self) -> Option<&Error> {
        self.tracks.iter().find_map(|live| live.trouble.as_ref())
    }

    pub fn report(&self) -> Vec<StreamReport> {
        let reports = self.tracks.iter().map(|live| {
            let (track, source) = (&live.track, live.source.as_ref());
            let phase = match (track.phase, &live.activity) {
                (Phase::Wait, _) => "waiting",
                (Phase::Copy(_), _) => "loading",
                (Phase::Replay { .. }, _) => "replaying",
                (Phase::Serve, Activity::Following) => "streaming",
                (Phase::Serve, _) => "catching up",
            };
            let lsn = (track.phase != Phase::Wait).then_some(track.position.wal.lsn);
            let behind =
                source.filter(|state| state.chain_version() > Some(track.position.chain_version()));
            let millis = behind
                .zip(live.applied_unix_millis)
                .map_or(0, |(state, at)| state.unix_millis - at);
            let mut sinks: Vec<String> = live
                .routes
                .iter()
                .map(|route| route.feed.sink.clone())
                .collect();
            sinks.sort();
            sinks.dedup();
            StreamReport {
                key: track.key.clone(),
                deployment: track.deployment.clone(),
                sinks,
                phase: phase.into(),
                block: track.serves().then_some(track.position.blocks.delivered),
                head: source.and_then(|state| Some(state.head.as_ref()?.block)),
                lsn,
                lag_bytes: source
                    .zip(lsn)
                    .map_or(0, |(state, lsn)| state.lsn.since(lsn)),
                lag_seconds: millis.max(0) as f64 / 1000.0,
                load_progress: matches!(track.phase, Phase::Copy(_)).then_some(live.progress),
                loaded_rows: live.loaded_rows,
                waiting: live.waiting.clone(),
                error: live.trouble.as_ref().map(|error| error.message.clone()),
            }
        });
        reports.collect()
    }
}
