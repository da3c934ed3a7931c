//! What the engine shows of itself. Reports are stored in the source for `status`, so the names that
//! they are serialised under must not change.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::model::{Block, DeploymentKey, Lsn, StreamKey};

/// Since the engine opened.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Counters {
    pub changes: u64,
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
    /// How many blocks that have their confirmations have not been delivered.
    pub fn lag_blocks(&self) -> Option<Block> {
        let target = self.head?.saturating_sub_unsigned(self.key.confirmations);
        Some(target.saturating_sub(self.block?).max(0))
    }
}
