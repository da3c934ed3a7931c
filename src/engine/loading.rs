//! Takes a stream through its load, asking the loss gate before it begins and before it replaces
//! anything. `load` says why that is exact.

use super::continuity;
use super::eviction::evict;
use super::forward;
use super::gap::{self, WaitingLoad};
use super::loss::{Gate, ProposedLoad, former_feeds};
use super::replica::Replica;
use super::state::StreamState;
use super::together::Together;
use super::writer::Uncommitted;
use crate::checkpoint::Incarnation;
use crate::model::{Block, Error, Result, short_list};
use crate::plan::Binding;
use crate::sink::{Flush, LoadStep, LoadedFeed, Sink};
use crate::source::{SnapshotPoint, SourceState, WalCoverage};

/// Tells the sink of these streams' feeds all at once, and returns each stream's incarnations.
async fn prepare(replica: &mut Replica, indexes: &[usize]) -> Result<Vec<Vec<Incarnation>>> {
    let streams = indexes.iter().map(|index| &replica.streams.running[*index]);
    let feeds = Vec::from_iter(streams.map(|stream| stream.feeds.sink_feeds()));
    let mut all = replica.writer.prepare(&feeds.concat()).await?.into_iter();
    Ok(Vec::from_iter(
        feeds
            .iter()
            .map(|own| all.by_ref().take(own.len()).collect()),
    ))
}

/// Prepares all the stored streams that can go on at once, which saves round trips. One whose targets
/// have changed is left for its own check to find.
pub async fn prepare_serving(
    replica: &mut Replica,
    states: &[Result<Option<SourceState>>],
) -> Result<()> {
    let mut indexes = Vec::new();
    for (index, (stream, state)) in replica.streams.running.iter().zip(states).enumerate() {
        if stream.serves()
            && !stream.prepared
            && let (Some(position), Ok(Some(state))) = (stream.state.position(), state)
            && continuity::check_server(
                stream.state.phase(),
                position,
                state,
                replica.writer.capabilities(),
            )
            .is_none()
        {
            indexes.push(index);
        }
    }
    if indexes.len() > 1 {
        replica.commit_writes().await?;
        for (index, now) in indexes.iter().zip(prepare(replica, &indexes).await?) {
            let stream = &mut replica.streams.running[*index];
            stream.prepared = stream
                .feeds
                .iter()
                .map(|member| &member.record.incarnation)
                .eq(&now);
        }
    }
    Ok(())
}

/// The block that a waiting stream's deployment must have reached.
fn required_block(replica: &Replica, index: usize) -> Option<Block> {
    let (stream, capabilities) = (
        &replica.streams.running[index],
        replica.writer.capabilities(),
    );
    let required = replica
        .streams
        .block_to_reach(stream)
        .filter(|_| !capabilities.stages);
    let (retired, binding) = (&replica.streams.retired, stream.binding());
    required.max(forward::block_to_reach(retired, &binding, capabilities))
}

/// Starts the loads of those waiting streams that may start. Returns whether one has begun to
/// overwrite the rows of a stream that serves.
pub async fn start_loads(
    replica: &mut Replica,
    waiting: Vec<(usize, SourceState)>,
) -> Result<bool> {
    let (mut indexes, mut overwrites) = (Vec::new(), false);
    for (index, state) in waiting {
        let required = required_block(replica, index);
        if replica.streams.running[index].may_start(&state, required)? {
            indexes.push(index);
        }
    }
    while !indexes.is_empty() {
        let together = Together::take(&replica.streams.running, &mut indexes);
        replica.commit_writes().await?;
        let (starting, points): (Vec<_>, Vec<_>) = take_snapshot_points(replica, &together)
            .await?
            .into_iter()
            .unzip();
        if starting.is_empty() {
            continue;
        }
        let incarnations = prepare(replica, &starting).await?;
        for ((index, point), incarnations) in starting.into_iter().zip(points).zip(incarnations) {
            let predecessor = replica.streams.predecessor(&replica.streams.running[index]);
            overwrites |= predecessor.is_some() && !replica.writer.capabilities().stages;
            start_load(replica, index, point, incarnations).await?;
        }
        // The epoch is part of every event id, so it must outlive a crash.
        replica.writer.changed(Uncommitted::Load);
        replica.commit(Flush::Final).await?;
    }
    Ok(overwrites)
}

/// For each of the streams that the sink can take, and that may still start at its point.
async fn take_snapshot_points(
    replica: &mut Replica,
    indexes: &[usize],
) -> Result<Vec<(usize, (SnapshotPoint, WalCoverage))>> {
    let streams = indexes.iter().map(|index| &replica.streams.running[*index]);
    let feeds = Vec::from_iter(streams.flat_map(|stream| stream.feeds.sink_feeds()));
    let all_fit = indexes.len() > 1 && replica.writer.sink.check(&feeds).await.is_empty();
    let mut points = Vec::new();
    for &index in indexes {
        let required = required_block(replica, index);
        let pending = replica.streams.is_pending(&replica.streams.running[index]);
        let stream = &mut replica.streams.running[index];
        if (all_fit || stream.fits(&mut *replica.writer.sink, pending).await?)
            && let Some(start) = stream.take_snapshot_point(&*replica.source).await?
            && stream.may_start(&start.0.state, required)?
        {
            points.push((index, start));
        }
    }
    Ok(points)
}

async fn start_load(
    replica: &mut Replica,
    index: usize,
    (point, coverage): (SnapshotPoint, WalCoverage),
    incarnations: Vec<Incarnation>,
) -> Result<()> {
    let pending = replica.streams.is_pending(&replica.streams.running[index]);
    let stream = &mut replica.streams.running[index];
    let binding = stream.binding();
    for ((_, record), incarnation) in stream.feeds.iter_mut().zip(incarnations) {
        record.incarnation = incarnation;
        // Rows that went with their target are no longer there to be kept, or to be lost.
        let rows = &record.incarnation.rows;
        replica
            .streams
            .retired
            .retain(|old| old.feed.id != record.id || old.feed.incarnation.rows == *rows);
    }

    let inputs = replica.gate_inputs().await?;
    let (gate, stream) = (replica.gate(&inputs), &replica.streams.running[index]);
    let waiting = WaitingLoad {
        binding: &binding,
        inherited: stream.state.position(),
        attempt: (replica.streams.began_after_pruning.get(&binding.key)).copied(),
        point: &point,
        coverage: &coverage,
    };
    let choice = gap::choose_start(&gate, waiting, &*replica.source).await;
    let choice = choice.map_err(Error::in_source)?;
    let load = ProposedLoad::new(&binding, &choice.position, point.state.pruned_to());
    let load = load.starting(choice.start);
    let began = Vec::from_iter(binding.mappings.iter().map(|it| gate.beginning(&load, it)));
    // A pending version replaces nothing yet, and is asked again when it does.
    if !pending {
        replica.require_consent(gate.before_load(&load))?;
    }
    (replica.streams.began_after_pruning).extend(choice.after_pruning.map(|it| (binding.key, it)));

    // The clock keeps epochs rising even when the checkpoint is lost or restored.
    replica.streams.epoch =
        (replica.streams.epoch + 1).max((point.state.unix_millis / 1000) as u32);
    let stream = &mut replica.streams.running[index];
    for ((_, record), began) in stream.feeds.iter_mut().zip(began) {
        record.epoch = replica.streams.epoch;
        (record.after, record.sent, record.settled) = (began.after, began.sent, began.settled);
    }
    stream
        .begin_copy(choice.position, &*replica.source, &mut *replica.writer.sink)
        .await
}

/// Returns whether any stream had a chunk left.
pub async fn copy_chunk(replica: &mut Replica) -> Result<bool> {
    let mut streams = replica.streams.running.iter_mut();
    let Some(stream) = streams.find(|stream| stream.state.has_chunks_left()) else {
        return Ok(false);
    };
    stream.copy_chunk(&mut replica.writer).await?;
    if replica.writer.wants_commit() {
        replica.commit(Flush::Quick).await?;
    }
    Ok(true)
}

/// Whether readers would wait for a step that takes long.
fn has_readers(replica: &Replica) -> bool {
    replica.streams.running.iter().any(|stream| stream.serves())
}

/// Ends the copies that have no chunk left. Returns whether it ended any.
pub async fn end_copies(replica: &mut Replica) -> Result<bool> {
    let streams = replica.streams.running.iter().enumerate();
    let copied = streams.filter(|(_, stream)| stream.state.has_copied_all());
    let (copied, mut indexes) = (Vec::from_iter(copied.map(|(index, _)| index)), Vec::new());
    if copied.is_empty() {
        return Ok(false);
    }
    replica.commit_writes().await?;
    for index in copied {
        let step = LoadStep::EndCopy(replica.streams.running[index].feeds.sink_feeds());
        if !has_readers(replica) || replica.writer.sink.run_ahead(&step).await? {
            indexes.push(index);
        }
    }
    let (ended, capabilities) = (!indexes.is_empty(), replica.writer.capabilities());
    while !indexes.is_empty() {
        for index in Together::take(&replica.streams.running, &mut indexes) {
            replica.streams.running[index]
                .end_copy(&mut replica.writer)
                .await?;
        }
        // Without transactions, a crash could else repeat a part of the copy after the replay's changes.
        replica
            .commit(if capabilities.atomic {
                Flush::Quick
            } else {
                Flush::Final
            })
            .await?;
        replica.check_soon();
    }
    Ok(ended)
}

/// Lets the streams go on for which the sink has ended its work in the background.
pub async fn ask_after_awaited(replica: &mut Replica) -> Result<()> {
    for index in 0..replica.streams.running.len() {
        if let Some(step) = &replica.streams.running[index].awaited
            && replica.writer.sink.run_ahead(step).await?
        {
            replica.streams.running[index].awaited = None;
            replica.check_soon();
        }
    }
    Ok(())
}

/// Lets the loads that are ready replace the sink's rows. Returns whether any did.
pub async fn finish_loads(replica: &mut Replica) -> Result<bool> {
    let (mut together, mut joined) = (Together::default(), false);
    for index in 0.. {
        // A promotion may remove an earlier stream. The one that is then passed over has the next turn.
        let Some(stream) = replica.streams.running.get(index) else {
            break;
        };
        if stream.serves()
            || !together.admits(stream)
            || !replica
                .writer
                .sink
                .query_loads()
                .is_ready(&stream.feeds.sink_feeds())
            || !replica.streams.is_ready(index)
        {
            continue;
        }
        if together.is_empty() {
            replica.commit_writes().await?;
        }
        if replace_rows(replica, index).await? {
            together.add(&replica.streams.running[index]);
            joined |= replica.streams.promote(index);
            // Elsewhere the replacement is itself a write, which the next must not find uncommitted.
            if !replica.writer.capabilities().stages {
                break;
            }
        }
    }
    if together.is_empty() {
        return Ok(false);
    }
    replica.reconcile(&[]).await?;
    replica.writer.changed(Uncommitted::Blocks);
    // Joining changes event ids, so it must outlive a crash.
    replica
        .commit(if joined { Flush::Final } else { Flush::Quick })
        .await?;
    Ok(true)
}

/// Whether the load's rows may replace the old ones before the checkpoint says so. Should the load
/// then be abandoned, the next one goes by the record of the old rows, which must hold for these too.
fn may_replace_early(gate: &Gate<'_>, binding: &Binding) -> bool {
    binding.mappings.iter().all(|mapping| {
        let (feed, checkpoint) = (&mapping.feed, gate.checkpoint);
        !former_feeds(&checkpoint.retired, gate.plan).any(|old| old.feed.target == feed.target)
            && checkpoint.held(&feed.id).is_none_or(|old| {
                old.deployment == binding.deployment.key
                    && (old.feed.history_from.is_none() || mapping.is_loaded_as(&old.feed))
            })
    })
}

/// Returns false if the sink has yet to get ready for that.
async fn replace_rows(replica: &mut Replica, index: usize) -> Result<bool> {
    let stream = &replica.streams.running[index];
    let StreamState::Replaying {
        follower, pruned, ..
    } = &stream.state
    else {
        return Ok(false);
    };
    let (binding, load) = (stream.binding(), stream.load());
    let position = follower.position.clone();
    let proposed = ProposedLoad::new(&binding, &position, *pruned);
    let inputs = replica.gate_inputs().await?;
    let (gate, mappings) = (replica.gate(&inputs), binding.mappings.iter());
    let replacements = Vec::from_iter(mappings.map(|it| gate.replacement(&proposed, it)));
    let early = may_replace_early(&gate, &binding);
    replica.require_consent(gate.before_replacement(&proposed))?;
    let mut loaded = Vec::new();
    for (mapping, replacement) in binding.mappings.iter().zip(&replacements) {
        loaded.push(LoadedFeed {
            feed: mapping.feed.clone(),
            keep: replacement.keep,
            dropped: replacement.dropped_fields.clone(),
        });
    }
    let step = LoadStep::Finish(loaded.clone());
    if early && has_readers(replica) && !replica.writer.sink.run_ahead(&step).await? {
        let stream = &mut replica.streams.running[index];
        stream.state.pause();
        stream.awaited = Some(step);
        return Ok(false);
    }
    for LoadedFeed { feed, .. } in &loaded {
        evict(replica, feed, &load).await?;
    }
    replica.writer.sink.finish_load(&loaded, &load).await?;
    let (feeds, mut cut) = (&mut replica.streams.running[index].feeds, Vec::new());
    let label = feeds.label();
    for ((_, record), replacement) in feeds.iter_mut().zip(replacements) {
        record.history_from = replacement.history_from;
        (record.sent, record.settled) = (None, None);
        let start = record.history_from.filter(|_| replacement.history_is_cut);
        cut.extend(start.map(|block| (block, record.target.as_str())));
    }
    cut.sort_unstable();
    for alike in cut.chunk_by(|a, b| a.0 == b.0) {
        let (block, targets) = (alike[0].0, Vec::from_iter(alike.iter().map(|own| own.1)));
        let targets = short_list(&targets);
        tracing::warn!(
            "{label}: the source has pruned older versions, so the history in {targets} begins at block {block}"
        );
    }
    Ok(true)
}
