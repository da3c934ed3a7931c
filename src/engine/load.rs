//! The one way to make a sink right: copy the tables as of a block, replay what followed that block
//! over the copy, and then let the copy replace what the sink had.
//!
//! # Why a load is exact
//!
//! ```text
//!  the log   ──────S───────────────────────────U─────────►
//!                  │ chunk 1  chunk 2  chunk 3 │
//!  the copy        └─ each as of S's block ────┘
//!  the replay      S ═════════════════════════►U  exact from here on
//! ```
//!
//! A load starts from a position S, which `gap` chooses: a head, and a place in the log from which every
//! later transaction can be read. Each chunk is read in a short transaction of its own, as of S's block:
//! versions that began later are left out, and closes that came later are ignored. graph-node never
//! changes a version's values, so new blocks do not change what a chunk shows. Only a revert or
//! pruning can, and if neither has come by the last chunk, the copy is the state at S.
//!
//! Otherwise the chunks disagree, and the copy is no state that the source ever had. Let U be the
//! latest state that any chunk saw, and take any key:
//!
//! - If no transaction from S to U touched it, it had the same live version whenever its chunk was
//!   read, and pruning takes only closed versions. The copy has it right.
//! - If one did, the replay brings that change. Every change is a whole row or a delete, so the key
//!   ends as its last change says, whatever the copy had.
//!
//! So the sink is exact once the replay has passed U, and only then does the load replace the old
//! rows. A history may lack versions that closed before S and were pruned, which `loss` judges.
//!
//! Where blocks after S come from the tables and not the log, as under `confirmations`, the second
//! step fails for a revert below S, or for pruning past it. `follower` starts the load again then.
//!
//! One long transaction would be simpler, but would stall graph-node's pruning and vacuum for
//! hours, and could not be resumed after a crash.

use futures_util::StreamExt;
use futures_util::stream::BoxStream;

use super::continuity;
use crate::model::{Block, ChainVersion, Position, Result, ScanCursor};
use crate::source::{Chunk, SourceState};

/// The first half of a load.
pub struct TableCopy {
    pub position: Position,
    pub cursor: ScanCursor,
    /// From 0 to 1.
    pub progress: f64,
    /// `None` while the stream is paused.
    pub chunks: Option<BoxStream<'static, Result<Chunk>>>,
    /// Once no chunk is left, a state of the source that none is after.
    pub last_state: Option<SourceState>,
}

impl TableCopy {
    pub fn paused(position: Position, cursor: ScanCursor) -> Self {
        Self {
            position,
            cursor,
            progress: 0.0,
            chunks: None,
            last_state: None,
        }
    }

    /// The caller must write the chunk before the next commit, since the cursor has passed it.
    pub async fn next_chunk(&mut self) -> Result<Chunk> {
        let chunk = match &mut self.chunks {
            Some(chunks) => chunks.next().await,
            None => None,
        };
        let chunk = Chunk::required(chunk)?;
        (self.cursor, self.progress) = (chunk.next, chunk.progress);
        Ok(chunk)
    }

    /// The state U, and the block up to which closed versions may be missing, given the state that
    /// the last chunk saw.
    pub fn replay_bounds(&self, last: &SourceState) -> (ChainVersion, Option<Block>) {
        let disturbed = !continuity::can_read_tables(last, &self.position);
        let until = last.chain_version().filter(|_| disturbed);
        let pruned = last
            .pruned_to()
            .map(|block| block.min(self.position.blocks.delivered));
        (until.unwrap_or(self.position.chain_version()), pruned)
    }
}
