//! Whether a stored position still holds, after a restart, a failover or a restore of the source.
//!
//! # Why a failover is exact
//!
//! A position claims that the sink holds the deployment's state at a block, and that the log from
//! its LSN has all that came after. After a failover or a restore the server's history may have
//! parted from the one that the sink saw, at some point P:
//!
//! ```text
//!                  P          the old server
//!  ────────────────┬────────A───────────
//!          B       └─────────────────── the new server
//! ```
//!
//! A sink at B may go on. A sink at A holds rows that never were, and must be reloaded. LSNs cannot
//! tell the two apart, since the new server reuses them. Heads can: a head is a block's hash, and
//! graph-node derives the same entities from the same chain. So the position's head must be shown to
//! be in the new server's history, and there are only three cases:
//!
//! 1. The server's head is the position's. Both are in the same state.
//! 2. The server is behind the position, or at its height with another hash ([`is_behind`]), or its
//!    log ends before the position's LSN. It has lost what the sink has: reload.
//! 3. The server is further on. Then its log must lead there from the position's head. Every head
//!    move in the log names the head that it started from, and `interpret` requires that to be the
//!    reader's. If the log reaches the server's end with no such move, `follower` notices. Either
//!    failure reloads.
//!
//! Until case 1 or a continuing move has vouched for a server, its tables are not read in place of
//! the log ([`can_read_tables`]), since tables do not say how they came about.
//!
//! The head vouches only for rows up to the head, so [`check_server`] reloads in two more cases: the
//! sink holds rows that were read from the tables beyond it, and the server has restarted; or the
//! sink has no transactions, so that it may hold writes past its checkpoint, and the timeline has
//! changed.
//!
//! Comparing timeline histories instead would miss a restored copy that kept its timeline. How far
//! back such a reload must go is for `ancestry` and `gap` to find.

use crate::checkpoint::Phase;
use crate::interpret::ReloadReason::{self, Unexplained};
use crate::model::{ChainVersion, Position};
use crate::sink::Capabilities;
use crate::source::{SourceState, WalCoverage};

pub const RESTORED: ReloadReason =
    Unexplained("the source is not where it was; it may have been restored");

/// How a paused stream goes on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Resume {
    /// The log has all that follows the position.
    FromWal,
    /// The log has a gap, for this reason, which the tables can fill.
    FromTables(ReloadReason),
    Reload(ReloadReason),
}

/// Why the position cannot hold on this server, whatever its head is.
pub fn check_server(
    phase: Phase,
    position: &Position,
    state: &SourceState,
    capabilities: Capabilities,
) -> Option<ReloadReason> {
    let beyond_head = position.blocks.delivered > position.wal.head.block
        || position.events.partial > 0
        || match phase {
            Phase::Copy(_) => true,
            Phase::Replay { until, .. } => position.chain_version() < until,
            Phase::Wait | Phase::Serve => false,
        };
    if position.wal.lsn > state.lsn {
        Some(RESTORED)
    } else if state.timeline != position.server.timeline && !capabilities.atomic {
        Some(Unexplained("the source has failed over or been restored"))
    } else if state.postmaster_start != position.server.postmaster_start && beyond_head {
        Some(Unexplained(
            "the source restarted while its tables were being read",
        ))
    } else {
        None
    }
}

/// Whether the server lacks something that the position has.
pub fn is_behind(state: &SourceState, position: &Position) -> bool {
    let furthest = ChainVersion {
        block: position.wal.head.block.max(position.blocks.delivered),
        ..position.chain_version()
    };
    state.chain_version() < Some(furthest)
        || is_level(state, position) && state.head.as_ref() != Some(&position.wal.head)
}

pub fn is_level(state: &SourceState, position: &Position) -> bool {
    state.chain_version() == Some(position.chain_version())
}

/// Whether the tables can stand in for the log from what the sink holds.
pub fn can_read_tables(state: &SourceState, position: &Position) -> bool {
    state.postmaster_start == position.server.postmaster_start
        && state.can_read_as_of(position.delivered())
}

/// For a position that has passed [`check_server`] and [`is_behind`]. Records the server in it, if
/// its head vouches for that.
pub fn resume(
    phase: Phase,
    position: &mut Position,
    state: &SourceState,
    coverage: &WalCoverage,
    capabilities: Capabilities,
) -> Resume {
    let has_restarted = position.server != state.server();
    if has_restarted && is_level(state, position) {
        // It may have come to the same head by other transactions.
        (position.server, position.written_by) = (state.server(), Some(state.head_write));
    }
    let gap = |reason, may_fill: bool| match may_fill && can_read_tables(state, position) {
        true => Resume::FromTables(Unexplained(reason)),
        false => Resume::Reload(Unexplained(reason)),
    };
    // Anything may have happened while no slot watched. A sink that keeps state is simply compared
    // with the source again, but one that keeps events would get them all a second time.
    // A restart that lost the slot may be a restore, which also takes back a checkpoint in the source.
    let fills_slot_gap = capabilities.keeps_events
        && phase == Phase::Serve
        && (capabilities.atomic || !has_restarted);
    if coverage.generation != position.wal.slot_generation {
        gap(
            "its replication slot or publication was lost",
            fills_slot_gap,
        )
    } else if coverage.slot_from > position.wal.lsn {
        gap(
            "the slot no longer holds the log from the sink's position",
            fills_slot_gap,
        )
    } else if matches!(phase, Phase::Copy(_)) {
        Resume::FromWal
    } else if position.lacks_blocks() && is_pruned_past(state, position) {
        gap("pruning has passed the sink's block", false)
    } else if coverage.tables_from > position.wal.lsn {
        gap("the log missed changes to one of its tables", true)
    } else {
        Resume::FromWal
    }
}

/// After a revert this is not yet known: the log may take the sink's block back first.
pub fn is_pruned_past(state: &SourceState, position: &Position) -> bool {
    state.reorgs == position.wal.reorgs && state.earliest > position.blocks.delivered
}

/// All of the above at once, for a position that is only being considered.
pub fn judge(
    phase: Phase,
    position: &mut Position,
    state: &SourceState,
    coverage: &WalCoverage,
    capabilities: Capabilities,
) -> Resume {
    let behind = is_behind(state, position).then_some(RESTORED);
    match check_server(phase, position, state, capabilities).or(behind) {
        Some(reason) => Resume::Reload(reason),
        None => resume(phase, position, state, coverage, capabilities),
    }
}
