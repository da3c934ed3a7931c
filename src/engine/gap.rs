//! Where a load begins for a sink that keeps events, if the log cannot take it on from its block.
//! The load sends the state at its block, and every later block whole. So the block must be low
//! enough that no version is missed, and high enough that no block is sent twice.
//!
//! | Since the sink's block | The load begins at |
//! |---|---|
//! | Blocks came, or reverts that stayed above it | That block |
//! | A revert went below it | The block before the first of the new fork that closed a version |
//! | Pruning passed it | The earliest block that is left, which no revert can reach |
//!
//! graph-node does not record how far a revert went, but each row has the transaction that last
//! wrote it. A version that had closed by the sink's block is written again only on a new fork.
//!
//! That trace is gone if pruning has taken the blocks in question, if the table was copied, or if the
//! sink's transaction is not known. The only block that is surely below the fork is then the earliest,
//! and all that followed would come twice, under new ids. So the gate asks.

use std::collections::BTreeSet;

use super::forward::goes_forward;
use super::loss::{Gate, Start};
use crate::model::{Block, Result};
use crate::plan::{Binding, Role};
use crate::source::{Source, SourceState};

/// The sink's block, unless pruning has passed it. A feed that pruning has passed misses events
/// wherever it begins, and must not cost the others theirs.
pub fn held_block(gate: &Gate<'_>, binding: &Binding, earliest: Block) -> Option<Block> {
    let held = (binding.mappings.iter()).filter_map(|mapping| gate.held_events(binding, mapping));
    held.filter(|held| *held >= earliest).min()
}

/// For a load that the log does not continue: the block before the first of a new fork that is known
/// to have closed a version, if the sink has passed that, and whether the fork may have begun lower.
pub async fn find_fork(
    gate: &Gate<'_>,
    binding: &Binding,
    state: &SourceState,
    source: &dyn Source,
) -> Result<(Option<Block>, Start)> {
    let (mappings, tables) = (binding.mappings.iter(), latest_state_tables(binding));
    let held = mappings.filter_map(|it| gate.held_before_revert(binding, it, state.reorgs));
    let held = held.filter(|(block, _)| *block >= state.earliest && !tables.is_empty());
    let Some((held, old)) = held.min_by_key(|(block, _)| *block) else {
        return Ok((None, Start::Anew));
    };
    let since = (old.written_by).filter(|it| it.table_oid == state.head_write.table_oid);
    let since = since.map(|write| write.xid);
    // No revert went below the floor.
    let (mut floor, mut closes, mut is_erased) = (old.feed.settled, Vec::new(), false);
    for table in tables {
        let found = source.rewrites(&binding.deployment, table, held, since);
        let found = found.await?;
        floor = floor.max(found.last_kept);
        closes.extend(found.first_rewritten);
        is_erased |= found.is_erased;
    }
    let lowest = floor.unwrap_or(Block::MIN).max(state.earliest);
    let block = closes.into_iter().min().map(|first| lowest.max(first - 1));
    match floor < Some(held) && (is_erased || floor < state.pruned_to()) {
        true => Ok((block, Start::AfterUntracedRevert)),
        false => Ok((block, Start::Anew)),
    }
}

fn latest_state_tables(binding: &Binding) -> BTreeSet<usize> {
    let read = (binding.mappings.iter()).filter(|it| !matches!(it.role, Role::Result(..)));
    let latest = read.filter(|it| !it.feed.history && !it.immutable);
    latest.map(|it| it.table).collect()
}

/// The earliest block that is left, if pruning has passed the sink's.
///
/// Pruning may overtake a long load that begins there, and would overtake the next one too. So after
/// an `attempt` that it has passed, the load begins at the head, which the log follows. A load that
/// goes forward need not: it keeps what it has sent.
pub fn block_after_pruning(
    gate: &Gate<'_>,
    binding: &Binding,
    state: &SourceState,
    attempt: Option<Block>,
) -> Option<Block> {
    let (earliest, mappings) = (state.pruned_to()?, &binding.mappings);
    let is_passed = held_block(gate, binding, earliest).is_none()
        && (mappings.iter()).any(|mapping| gate.held_events(binding, mapping).is_some());
    let would_end = attempt.is_none_or(|block| block >= earliest)
        || (mappings.iter()).all(|mapping| goes_forward(gate.capabilities, mapping));
    (is_passed && would_end).then_some(earliest)
}
