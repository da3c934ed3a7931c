//! The states of a stream.
//!
//! ```text
//!  Rejected ◄──► Waiting ──► Copying ──► Replaying ──► Streaming
//!                   ▲           │            │             │
//!                   └───────────┴────────────┴─────────────┘
//!                     retired by `reconcile`, and loaded again
//! ```
//!
//! The last three can be paused: after a restart, between two states, or by a passing failure of
//! the source. The next check of the source resumes the stream, or has it retired.

use super::follower::Follower;
use super::load::TableCopy;
use crate::checkpoint::{Phase, StreamRecord};
use crate::model::{Block, ChainVersion, Position};
use crate::sink::Stage;

pub enum StreamState {
    /// Nothing has been written for it. `reconcile` makes it.
    ///
    /// It becomes `Copying` once the deployment has a head with enough confirmations, the sink can
    /// take the feeds, and the loss gate agrees. Where a load overwrites the old version's rows as it
    /// goes, the deployment must also have reached that version's block.
    Waiting {
        /// Where its feeds stopped, if the load may begin there.
        inherited: Option<Position>,
    },
    /// A pending version that the sink cannot take. It is no error until the version becomes
    /// current, and then it is `Waiting` again.
    Rejected,
    /// The tables are being copied in chunks, as of one block. It becomes `Replaying` after the last.
    Copying(TableCopy),
    /// What followed that block is being applied over the copy.
    ///
    /// It becomes `Streaming` once it has passed `until`, its version is current and has reached the
    /// block of the one that it replaces, and the loss gate agrees. Feeds that were added to a
    /// subgraph also wait until they are at the same block as its others, which they then join.
    Replaying {
        follower: Follower,
        /// The copy is exact from this state on.
        until: ChainVersion,
        /// The copy may lack versions that closed at or below this block.
        pruned: Option<Block>,
    },
    /// Readers see its rows, and each commit moves them by whole blocks. It ends when its feeds are
    /// retired, or when a new version's load replaces it.
    Streaming(Follower),
}

impl StreamState {
    pub fn paused(record: &StreamRecord) -> Self {
        let follower = || Follower::paused(record.position.clone(), record.key.confirmations, true);
        match record.phase {
            Phase::Wait => Self::Waiting {
                inherited: record.position().cloned(),
            },
            Phase::Copy(cursor) => {
                Self::Copying(TableCopy::paused(record.position.clone(), cursor))
            }
            Phase::Replay { until, pruned } => Self::Replaying {
                follower: follower(),
                until,
                pruned,
            },
            Phase::Serve => Self::Streaming(follower()),
        }
    }

    pub fn phase(&self) -> Phase {
        match *self {
            Self::Waiting { .. } | Self::Rejected => Phase::Wait,
            Self::Copying(ref copy) => Phase::Copy(copy.cursor),
            Self::Replaying { until, pruned, .. } => Phase::Replay { until, pruned },
            Self::Streaming(_) => Phase::Serve,
        }
    }

    pub fn stage(&self) -> Stage {
        match self {
            Self::Waiting { .. } | Self::Rejected | Self::Copying(_) => Stage::Copy,
            Self::Replaying { .. } => Stage::Replay,
            Self::Streaming(_) => Stage::Live,
        }
    }

    pub fn position(&self) -> Option<&Position> {
        match self {
            Self::Waiting { inherited } => inherited.as_ref(),
            Self::Rejected => None,
            Self::Copying(copy) => Some(&copy.position),
            Self::Replaying { follower, .. } | Self::Streaming(follower) => {
                Some(&follower.position)
            }
        }
    }

    /// The position to store. Log that had nothing for the stream counts only once it is verified.
    pub fn verified_position(&self) -> Position {
        let mut position = self.position().cloned().unwrap_or_default();
        let unverified = self.follower().and_then(Follower::unverified);
        if let Some(idle) = unverified.filter(|unverified| unverified.applied_until.is_none()) {
            position.wal.lsn = idle.from;
        }
        position
    }

    /// Of a stream that has begun.
    pub fn position_mut(&mut self) -> Option<&mut Position> {
        match self {
            Self::Copying(copy) => Some(&mut copy.position),
            state => state.follower_mut().map(|follower| &mut follower.position),
        }
    }

    pub fn follower(&self) -> Option<&Follower> {
        match self {
            Self::Replaying { follower, .. } | Self::Streaming(follower) => Some(follower),
            _ => None,
        }
    }

    pub fn follower_mut(&mut self) -> Option<&mut Follower> {
        match self {
            Self::Replaying { follower, .. } | Self::Streaming(follower) => Some(follower),
            _ => None,
        }
    }

    /// Whether the sink holds just the state at the delivered block, with nothing left to mend.
    pub fn is_exact(&self) -> bool {
        match self {
            Self::Replaying {
                follower, until, ..
            } => follower.position.chain_version() >= *until,
            state => matches!(state, Self::Streaming(_)),
        }
    }

    pub fn has_chunks_left(&self) -> bool {
        matches!(self, Self::Copying(copy) if copy.chunks.is_some() && copy.last_state.is_none())
    }

    pub fn has_copied_all(&self) -> bool {
        matches!(self, Self::Copying(copy) if copy.chunks.is_some() && copy.last_state.is_some())
    }

    pub fn is_paused(&self) -> bool {
        match self {
            Self::Copying(copy) => copy.chunks.is_none(),
            state => state.follower().is_some_and(Follower::is_paused),
        }
    }

    pub fn pause(&mut self) {
        match self {
            Self::Copying(copy) => copy.chunks = None,
            state => state.follower_mut().map_or((), Follower::pause),
        }
    }
}
