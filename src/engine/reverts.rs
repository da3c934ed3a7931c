//! Finds how deep a backlog's reverts went, so that the tables can stand in for it all the same.
//!
//! # Why passing over reverts is exact
//!
//! The tables only count reverts, but a log of the heads alone has the block that each went back
//! to, and is cheap to read. It must continue the position move by move and count by count, as the
//! whole log must, so no revert can be missed.
//!
//! Say the sink holds block B, and no revert went below B. Then its blocks are still the chain's,
//! and `catch_up` may read the later ones from the tables, at the last revert's count. Blocks that
//! came and were reverted within the backlog never reach the sink.
//!
//! Call a revert a *fork* if every later one went to a higher block:
//!
//! ```text
//!  B ────────── f1 ─────────── f2 ────────── head     the chain that the tables hold
//!                 ╲      ╲       ╲
//!                  ───    ──      ────                 blocks that were reverted
//! ```
//!
//! The blocks from one fork to the next were written right after the first, and never reverted. So
//! once the sink has a fork's block, it holds just what following the log up to that revert would
//! have left, and the position becomes that of the log there: its place, its head, its count, and
//! the count of reverts in event ids. Each event thus has the id that the log would give it, and if
//! the catch-up is cut short, the log can take over from any checkpoint.
//!
//! A revert below B undoes rows that only the log still has, so the log is followed up to it.
//!
//! A sink without transactions may hold writes past its checkpoint, from blocks that were then
//! reverted. It never passes over a revert.

use std::collections::VecDeque;

use crate::interpret::{HeadMove, Transaction};
use crate::model::{Block, ChainVersion, Lsn, Position, WalCursor};
use crate::source::SourceState;

/// Bounds the memory of a search.
const MOST_FORKS: usize = 1 << 16;

/// What the position is, right after a revert that no later one went below.
pub struct Fork {
    pub wal: WalCursor,
    pub revert_count: u32,
}

pub struct RevertSearch {
    /// Its cursor and its count are as following the log would have left them.
    position: Position,
    /// The lowest block that a revert may go to.
    lowest: Block,
    /// Whether the log's blocks would reach the sink, and so its reverts.
    counts: bool,
    /// The source's `reorg_count`, and a place in the log by which it must be reached.
    goal: (i32, Lsn),
    /// In order of block.
    forks: VecDeque<Fork>,
    /// Whether the log of heads that is being read began at or before its position.
    pub has_log: bool,
}

/// What one transaction means to a search.
pub enum Finding {
    Nothing,
    /// The tables can stand in for it.
    Revert(ChainVersion),
    /// The log must be followed up to the end of this revert.
    DeepRevert(Lsn),
    /// The log does not continue the position, as following it will show.
    Gap,
}

impl RevertSearch {
    pub fn new(position: &Position, withholds: bool, state: &SourceState) -> Self {
        let held = position.blocks.delivered.max(position.blocks.target);
        Self {
            position: position.clone(),
            // A rewind to the start block may be a truncation, which takes a graft's rows too.
            lowest: held.max(state.start_block.saturating_add(1)),
            counts: !withholds,
            goal: (state.reorgs, state.lsn),
            forks: VecDeque::new(),
            has_log: false,
        }
    }

    pub fn from(&self) -> Lsn {
        self.position.wal.lsn
    }

    pub fn until(&self) -> Lsn {
        self.goal.1
    }

    pub fn reorgs(&self) -> i32 {
        self.position.wal.reorgs
    }

    pub fn has_all(&self) -> bool {
        self.reorgs() >= self.goal.0
    }

    /// For a source that has had more reverts since the search began.
    pub fn extend_to(&mut self, state: &SourceState) {
        self.goal = (state.reorgs, state.lsn);
    }

    pub fn read(&mut self, transaction: &Transaction, deployment: i32) -> Finding {
        let own = (transaction.deployments.iter()).find(|own| own.deployment == deployment);
        let Some(own) = own.filter(|_| transaction.commit >= self.from()) else {
            return Finding::Nothing;
        };
        let (head, reorgs) = match own.head_move(&self.position) {
            HeadMove::Nothing => return Finding::Nothing,
            HeadMove::Lost(_) => return Finding::Gap,
            HeadMove::Forward(head) => (head, None),
            HeadMove::Revert { to, reorgs } => (to, Some(reorgs)),
        };
        let (wal, block) = (&mut self.position.wal, head.block);
        let undoes_blocks = block < wal.head.block;
        (wal.lsn, wal.head, wal.overlaps) = (transaction.end, head, false);
        let Some(reorgs) = reorgs else {
            return Finding::Nothing;
        };
        if block < self.lowest || self.forks.len() == MOST_FORKS {
            return Finding::DeepRevert(transaction.end);
        }
        wal.reorgs = reorgs;
        self.position.events.revert_count += u32::from(self.counts && undoes_blocks);
        let earlier = (self.forks).partition_point(|fork| fork.wal.head.block < block);
        self.forks.truncate(earlier);
        self.forks.push_back(Fork {
            wal: wal.clone(),
            revert_count: self.position.events.revert_count,
        });
        Finding::Revert(ChainVersion { reorgs, block })
    }

    pub fn take_forks(&mut self) -> VecDeque<Fork> {
        std::mem::take(&mut self.forks)
    }
}
