use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::stream::BoxStream;

use super::Uncommitted;
use super::catch_up::Slices;
use crate::checkpoint::{Phase, StreamRecord};
use crate::model::{Block, ChainVersion, Deployment, Error, Lsn, Result};
use crate::plan::FeedMapping;
use crate::sink::{Load, Stage};
use crate::source::{Chunk, SnapshotPoint, SourceState};

/// A track, and what is known about it only while the engine runs.
pub(super) struct Live {
    pub track: StreamRecord,
    pub deployment: Arc<Deployment>,
    /// One for each of the track's feeds.
    pub routes: Vec<Arc<FeedMapping>>,
    /// Per table, the indexes of the feeds that read it.
    pub readers: BTreeMap<usize, Vec<usize>>,
    pub activity: Activity,
    pub slices: Slices,
    /// How many slices have taken too long since the track was last level with the source.
    pub slow_slices: u32,
    /// Whether the sink has been told of this track since the engine opened.
    pub introduced: bool,
    /// Whether an earlier run may have written blocks that the position does not record.
    pub maybe_ahead: bool,
    /// The position's place in the log when the tables were last tapped.
    pub covered_from: Lsn,
    /// Whether the position has moved along the log since its coverage was checked.
    pub read_log: bool,
    /// A state that the source had, and a place in the log by which the track must reach it.
    pub expected: Option<(ChainVersion, Lsn)>,
    /// The source at the last review.
    pub source: Option<SourceState>,
    pub waiting: Option<String>,
    pub trouble: Option<Error>,
    pub progress: f64,
    pub loaded_rows: u64,
    /// When the source committed the last transaction that was applied.
    pub applied_unix_millis: Option<i64>,
}

pub(super) enum Activity {
    /// Waits for a review.
    Idle,
    Copying(BoxStream<'static, Result<Chunk>>),
    Following,
    /// Reads the blocks up to an anchor from the tables, and skips the log before it.
    Jumping {
        anchor: SnapshotPoint,
        log_has_gap: bool,
    },
}

impl Live {
    pub fn new(
        track: StreamRecord,
        deployment: Arc<Deployment>,
        routes: Vec<Arc<FeedMapping>>,
    ) -> Self {
        let mut readers: BTreeMap<usize, Vec<usize>> = BTreeMap::new();
        for (index, route) in routes.iter().enumerate() {
            readers.entry(route.table).or_default().push(index);
        }
        Self {
            track,
            deployment,
            routes,
            readers,
            activity: Activity::Idle,
            slices: Slices::default(),
            slow_slices: 0,
            introduced: false,
            maybe_ahead: true,
            covered_from: Lsn::default(),
            read_log: false,
            expected: None,
            source: None,
            waiting: None,
            trouble: None,
            progress: 0.0,
            loaded_rows: 0,
            applied_unix_millis: None,
        }
    }

    pub fn tables(&self) -> Vec<usize> {
        self.readers.keys().copied().collect()
    }

    pub fn follows(&self) -> bool {
        matches!(self.activity, Activity::Following)
    }

    pub fn confirmations(&self) -> Block {
        Block::try_from(self.track.key.confirmations).unwrap_or(Block::MAX)
    }

    /// The block to deliver once `head` has been seen.
    pub fn due_at(&self, head: Block) -> Block {
        self.track
            .position
            .blocks
            .target
            .max(head.saturating_sub(self.confirmations()))
    }

    /// The block up to which the tables must supply what the log does not.
    pub fn due(&self) -> Block {
        match &self.activity {
            Activity::Jumping { anchor, .. } => self.due_at(
                anchor
                    .state
                    .head
                    .as_ref()
                    .map_or(Block::MIN, |head| head.block),
            ),
            _ => self.track.position.blocks.target,
        }
    }

    pub fn lacks_blocks(&self) -> bool {
        self.track.position.blocks.delivered < self.due()
    }

    /// The state that the sink holds.
    pub fn held(&self) -> ChainVersion {
        ChainVersion {
            reorgs: self.track.position.wal.reorgs,
            block: self.track.position.blocks.delivered,
        }
    }

    /// Whether the tables can stand in for the log from what the sink holds.
    pub fn may_read(&self, state: &SourceState) -> bool {
        state.postmaster_start == self.track.position.server.postmaster_start
            && state.can_read_as_of(self.held())
    }

    /// Whether the sink has rows from past the position's head. The head's hash is then no proof
    /// that a restarted source, which may be a restored one, has them too.
    pub fn is_ahead_of_head(&self) -> bool {
        let position = &self.track.position;
        let chunks = match self.track.phase {
            Phase::Copy(_) => true,
            Phase::Replay { until, .. } => position.chain_version() < until,
            Phase::Wait | Phase::Serve => false,
        };
        chunks || position.blocks.delivered > position.wal.head.block || position.events.partial > 0
    }

    /// The source has shown that it has the position: its head is the same, or its log continues it.
    pub fn trust_source(&mut self) {
        if let Some(state) = &self.source {
            self.track.position.server.postmaster_start = state.postmaster_start;
        }
    }

    pub fn stage(&self) -> Stage {
        match self.track.phase {
            Phase::Wait | Phase::Copy(_) => Stage::Copy,
            Phase::Replay { .. } => Stage::Replay,
            Phase::Serve => Stage::Live,
        }
    }

    /// How soon its blocks should be committed.
    pub fn hurry(&self) -> Uncommitted {
        if self.track.serves() {
            Uncommitted::Blocks
        } else {
            Uncommitted::Load
        }
    }

    pub fn load(&self) -> Load {
        let epoch = self.track.feeds.iter().map(|feed| feed.epoch).max();
        Load {
            epoch: epoch.unwrap_or_default(),
            block: self.track.position.blocks.delivered,
        }
    }

    /// Stops the track until a review finds that it can go on.
    pub fn pause(&mut self) {
        self.activity = Activity::Idle;
        self.slices = Slices::default();
        self.expected = None;
    }

    /// A source that fails for now pauses only the tracks that need it.
    pub fn tolerate<T>(&mut self, result: Result<T>) -> Result<Option<T>> {
        match result {
            Err(error) if error.is_transient() => {
                self.pause();
                self.trouble = Some(error);
                Ok(None)
            }
            other => other.map(Some),
        }
    }

    pub fn wait(&mut self, reason: String) {
        if self.waiting.is_none() {
            tracing::info!("{}: {reason}", self.track.key.subgraph);
        }
        self.waiting = Some(reason);
    }
}
