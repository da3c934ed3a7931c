//! What the engine shows of itself. Reports are stored in the source for `status`, so the names that
//! they are serialised under must not change.

use std::collections::BTreeSet;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::state::StreamState;
use super::stream::SubgraphStream;
use crate::checkpoint::Phase;
use crate::model::{Block, DeploymentKey, Lsn, Position, StreamKey};

/// Since the engine opened.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Counters {
    pub changes: u64,
    /// Those that joins and aggregates took in.
    pub input_changes: u64,
    /// The size of their state now, if there are any.
    pub state_bytes: Option<u64>,
    pub reverts: u64,
    /// Commits that moved some stream on.
    pub advances: u64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct StreamReport {
    #[serde(rename = "lane")]
    pub key: StreamKey,
    pub deployment: DeploymentKey,
    /// The pipeline's sinks that the stream feeds.
    pub sinks: Vec<String>,
    pub phase: StreamPhase,
    /// The block that readers see, if the stream serves them.
    pub block: Option<Block>,
    /// The subgraph's head at the last check.
    pub head: Option<Block>,
    pub lsn: Option<Lsn>,
    /// The log between the stream and the source's end.
    pub lag_bytes: u64,
    /// How long ago the source committed what was applied last, while blocks are outstanding.
    pub lag_seconds: f64,
    /// From 0 to 1, while loading.
    pub load_progress: Option<f64>,
    pub loaded_rows: u64,
    /// For `verify`: each one's number in graph-node's count, and the block that it went back to.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub recent_reverts: Vec<(i32, Block)>,
    pub waiting: Option<String>,
    pub error: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum StreamPhase {
    Waiting,
    Loading,
    Replaying,
    #[serde(rename = "catching up")]
    CatchingUp,
    Streaming,
}

impl fmt::Display for StreamPhase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl StreamReport {
    pub(super) fn of(stream: &SubgraphStream) -> Self {
        let (follower, source) = (stream.state.follower(), stream.observed.as_ref());
        let position = stream
            .state
            .position()
            .filter(|_| stream.state.phase() != Phase::Wait);
        let behind =
            source.filter(|state| state.chain_version() > position.map(Position::chain_version));
        let lag = behind.zip(follower.and_then(|follower| follower.applied_unix_millis));
        let sinks =
            BTreeSet::from_iter(stream.feeds.iter().map(|member| &member.mapping.feed.sink));
        let (phase, load_progress) = match &stream.state {
            StreamState::Waiting { .. } | StreamState::Rejected => (StreamPhase::Waiting, None),
            StreamState::Copying(copy) => (StreamPhase::Loading, Some(copy.progress)),
            StreamState::Replaying { .. } => (StreamPhase::Replaying, None),
            StreamState::Streaming(follower) if follower.follows_wal() => {
                (StreamPhase::Streaming, None)
            }
            StreamState::Streaming(_) => (StreamPhase::CatchingUp, None),
        };
        Self {
            key: stream.key.clone(),
            deployment: stream.deployment().clone(),
            sinks: sinks.into_iter().cloned().collect(),
            phase,
            block: stream.committed_block,
            head: source.and_then(|state| Some(state.head.as_ref()?.block)),
            lsn: position.map(|position| position.wal.lsn),
            lag_bytes: source
                .zip(position)
                .map_or(0, |(state, at)| state.lsn.since(at.wal.lsn)),
            lag_seconds: lag.map_or(0, |(state, at)| state.unix_millis - at).max(0) as f64 / 1000.0,
            load_progress,
            loaded_rows: stream.loaded_rows,
            recent_reverts: stream
                .recent_reverts
                .iter()
                .map(|to| (to.reorgs, to.block))
                .collect(),
            waiting: stream.waiting.clone(),
            error: stream
                .source_error
                .as_ref()
                .map(|error| error.message.clone()),
        }
    }

    /// How many blocks that have their confirmations have not been delivered.
    pub fn lag_blocks(&self) -> Option<Block> {
        let target = self.head?.saturating_sub_unsigned(self.key.confirmations);
        Some(target.saturating_sub(self.block?).max(0))
    }
}
