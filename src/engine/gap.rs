//! Where a load begins. That is the source's head, unless the sink keeps events and would miss some.
//! The load sends the state at its block, and every later block whole. So the block must be low
//! enough that no version is missed, and high enough that no block is sent twice.
//!
//! | Since the sink's block | The load begins at |
//! |---|---|
//! | Blocks came, or reverts that stayed above it | That block, with the log from there if that is whole |
//! | A revert, a failover or a restore went below it | The block before the first of the new fork that closed a version |
//! | Pruning passed it | The earliest block that is left, which no revert can reach |
//!
//! graph-node does not record how far a revert went, but each row has the transaction that last
//! wrote it. A version that had closed by the sink's block is written again only on a new fork. After
//! a failover or a restore, `ancestry` gives the last transaction that the sink and the server share.
//!
//! That trace is gone if pruning has taken the blocks in question, if the table was copied, or if the
//! transaction is not known. The only block that is surely below the fork is then the earliest,
//! and all that followed would come twice, under new ids. So the gate asks.

use std::collections::BTreeSet;

use super::ancestry::{self, Parting, keeps_old_blocks};
use super::continuity::{self, Resume};
use super::forward::goes_forward;
use super::loss::{Gate, Start};
use crate::checkpoint::Phase;
use crate::model::{Block, BlockProgress, EventNumbering, Position, Result, WalCursor};
use crate::plan::{Binding, Role};
use crate::source::{SnapshotPoint, Source, SourceState, WalCoverage};

/// A load that is about to begin.
pub struct WaitingLoad<'a> {
    pub binding: &'a Binding,
    /// Where its feeds stopped.
    pub inherited: Option<&'a Position>,
    /// The [`Choice::after_pruning`] of an earlier load that did not end.
    pub attempt: Option<Block>,
    pub point: &'a SnapshotPoint,
    pub coverage: &'a WalCoverage,
}

pub struct Choice {
    pub position: Position,
    pub start: Start,
    /// Its block, if pruning has passed the sink's and it begins at the earliest that is left.
    pub after_pruning: Option<Block>,
}

pub async fn choose_start(
    gate: &Gate<'_>,
    load: WaitingLoad<'_>,
    source: &dyn Source,
) -> Result<Choice> {
    let (binding, state, mut start) = (load.binding, &load.point.state, Start::default());
    if let Some(position) = continued_position(gate, &load) {
        start.continues_log = true;
        return Ok(Choice {
            position,
            start,
            after_pruning: None,
        });
    }
    let kept = (binding.mappings.iter()).filter(|it| keeps_old_blocks(gate.capabilities, it));
    let kept = Vec::from_iter(kept.filter_map(|it| gate.checkpoint.held(&it.feed.id)));
    start.partings = ancestry::partings(&kept, &binding.deployment, state, source).await?;
    // A load that sends every row again needs no record of what the sink has. One that goes forward does.
    let forward = (binding.mappings.iter()).filter(|it| goes_forward(gate.capabilities, it));
    for old in forward.filter_map(|it| gate.checkpoint.held(&it.feed.id)) {
        if old.deployment == binding.deployment.key && ancestry::may_be_rolled_back(&old, state) {
            start.partings.insert(old.feed.id, Parting { after: None });
        }
    }
    let fork = find_fork(gate, binding, state, &start, source).await?;
    start.may_miss_fork = fork.may_begin_lower;

    let after_pruning = block_after_pruning(gate, binding, state, load.attempt);
    let held = held_block(gate, binding, state.earliest);
    let mut position = position_at_head(&load);
    let lower = [held, fork.after, after_pruning].into_iter().flatten();
    position.blocks.delivered = lower.fold(position.blocks.target, Block::min);
    Ok(Choice {
        position,
        start,
        after_pruning,
    })
}

/// The inherited position, if the log has all that followed it.
fn continued_position(gate: &Gate<'_>, load: &WaitingLoad<'_>) -> Option<Position> {
    let (mut position, state) = (load.inherited?.clone(), &load.point.state);
    let resume = continuity::judge(
        Phase::Wait,
        &mut position,
        state,
        load.coverage,
        gate.capabilities,
    );
    let continues = resume == Resume::FromWal
        && position.server.postmaster_start == state.postmaster_start
        && position.events.partial == 0;
    continues.then_some(position)
}

fn position_at_head(load: &WaitingLoad<'_>) -> Position {
    let state = &load.point.state;
    let head = state.head.clone().unwrap_or_default();
    let target = (head.block).saturating_sub_unsigned(load.binding.key.confirmations);
    Position {
        server: state.server(),
        wal: WalCursor {
            slot_generation: load.coverage.generation.clone(),
            lsn: load.point.lsn,
            reorgs: state.reorgs,
            head,
            overlaps: true,
        },
        blocks: BlockProgress {
            delivered: target,
            target,
        },
        events: EventNumbering::default(),
        written_by: Some(state.head_write),
    }
}

/// The sink's block, unless pruning has passed it. A feed that pruning has passed misses events
/// wherever it begins, and must not cost the others theirs.
fn held_block(gate: &Gate<'_>, binding: &Binding, earliest: Block) -> Option<Block> {
    let held = (binding.mappings.iter()).filter_map(|mapping| gate.held_events(binding, mapping));
    held.filter(|held| *held >= earliest).min()
}

/// Where the source's chain leaves the one that the sink has.
#[derive(Default)]
struct Fork {
    /// The block before the first of the new fork that closed a version. `None` if none was found.
    after: Option<Block>,
    /// Whether an earlier block of the new fork may have left no trace.
    may_begin_lower: bool,
}

/// Searches the blocks that the sink has for versions that were closed by a transaction that it lacks.
async fn find_fork(
    gate: &Gate<'_>,
    binding: &Binding,
    state: &SourceState,
    start: &Start,
    source: &dyn Source,
) -> Result<Fork> {
    let (mappings, tables) = (binding.mappings.iter(), latest_state_tables(binding));
    let held = mappings.filter_map(|it| gate.held_on_old_fork(binding, it, state.reorgs, start));
    let held = held.filter(|(block, _)| *block >= state.earliest && !tables.is_empty());
    let Some((held, old)) = held.min_by_key(|(block, _)| *block) else {
        return Ok(Fork::default());
    };
    // Both have the transactions up to `since`, and the blocks up to `floor`.
    let parting = start.partings.get(&old.feed.id);
    let noted = parting.and_then(|it| it.shared_block(state.reorgs));
    let (since, mut floor) = match parting {
        Some(parting) => (parting.after.map(|note| note.written_by), noted),
        None => (old.written_by, old.feed.settled),
    };
    let since = since.filter(|write| write.table_oid == state.head_write.table_oid);
    let since = since.map(|write| write.xid);
    let (mut closes, mut is_untraceable) = (Vec::new(), false);
    for table in tables {
        let found = source.rewrites(&binding.deployment, table, held, since);
        let found = found.await?;
        floor = floor.max(found.last_kept);
        closes.extend(found.first_rewritten);
        is_untraceable |= found.is_untraceable;
    }
    let lowest = floor.unwrap_or(Block::MIN).max(state.earliest);
    let traced = closes.into_iter().min().map(|first| lowest.max(first - 1));
    // A note is at most a moment before the fork, so it can stand in for the trace.
    let by_note = (is_untraceable && noted.is_some()).then_some(lowest);
    let is_hidden = is_untraceable && by_note.is_none() || floor < state.pruned_to();
    Ok(Fork {
        after: by_note.or(traced),
        may_begin_lower: floor < Some(held) && is_hidden,
    })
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
fn block_after_pruning(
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
