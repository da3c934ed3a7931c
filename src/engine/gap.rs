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

use super::forward::goes_forward;
use super::loss::Gate;
use crate::model::{Block, Result, Xid};
use crate::plan::Binding;
use crate::source::{Source, SourceState};

/// The sink's block, unless pruning has passed it. A feed that pruning has passed misses events
/// wherever it begins, and must not cost the others theirs.
pub fn held_block(gate: &Gate<'_>, binding: &Binding, earliest: Block) -> Option<Block> {
    let held = (binding.mappings.iter()).filter_map(|mapping| gate.held_events(binding, mapping));
    held.filter(|held| *held >= earliest).min()
}

/// The block before the first of a new fork that closed a version of these tables, if the sink has
/// passed that.
pub async fn block_before_fork(
    gate: &Gate<'_>,
    (binding, tables): (&Binding, &[usize]),
    state: &SourceState,
    source: &dyn Source,
) -> Result<Option<Block>> {
    let Some((held, written_by)) = held_before_revert(gate, binding, state) else {
        return Ok(None);
    };
    let first = source.first_rewritten(&binding.deployment, tables, held, written_by);
    Ok(first.await?.map(|block| state.earliest.max(block - 1)))
}

/// The sink's block and its transaction, if a revert has come since.
fn held_before_revert(
    gate: &Gate<'_>,
    binding: &Binding,
    state: &SourceState,
) -> Option<(Block, Xid)> {
    let mappings = binding.mappings.iter();
    let resent = mappings.filter(|mapping| !goes_forward(gate.capabilities, mapping));
    let held = resent.filter_map(|mapping| {
        let block = gate.held_events(binding, mapping)?;
        let old = gate.checkpoint.held(&mapping.feed.id)?;
        let lacks_revert =
            old.deployment == binding.deployment.key && old.exact_at?.reorgs != state.reorgs;
        (lacks_revert && block > state.earliest).then_some((block, old.written_by?))
    });
    held.min_by_key(|(block, _)| *block)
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
