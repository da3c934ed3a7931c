//! Takes a stream through its load, asking the loss gate before it begins and before it replaces
//! anything. `load` says why that is exact.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::forward;
use super::load::start_position;
use super::loss::ProposedLoad;
use super::replica::Replica;
use super::state::StreamState;
use super::writer::Uncommitted;
use crate::model::Result;
use crate::sink::{Feed, Flush, Load, LoadedFeed};
use crate::source::SourceState;

/// Returns whether it has begun to overwrite the rows of a stream that serves.
pub async fn start_load(replica: &mut Replica, index: usize, state: &SourceState) -> Result<bool> {
    let (stream, staged) = (
        &replica.streams.running[index],
        replica.writer.capabilities().stages,
    );
    let (pending, binding) = (replica.streams.is_pending(stream), stream.binding());
    let required = replica.streams.block_to_reach(stream).filter(|_| !staged);
    let (retired, capabilities) = (&replica.streams.retired, replica.writer.capabilities());
    let required = required.max(forward::block_to_reach(retired, &binding, capabilities));
    let overwrites = !staged && replica.streams.predecessor(stream).is_some();
    if !replica.streams.running[index].may_start(state, required)? {
        return Ok(false);
    }
    replica.commit_writes().await?;
    let stream = &mut replica.streams.running[index];
    let mut start = None;
    if stream.fits(&mut *replica.writer.sink, pending).await? {
        start = stream.take_snapshot_point(&*replica.source).await?;
    }
    let Some((point, coverage)) = start else {
        return Ok(false);
    };
    if !stream.may_start(&point.state, required)? {
        return Ok(false);
    }
    let incarnations = replica.writer.prepare(&stream.feeds.sink_feeds()).await?;
    for ((_, record), incarnation) in stream.feeds.iter_mut().zip(incarnations) {
        record.incarnation = incarnation;
        // Rows that went with their target are no longer there to be kept, or to be lost.
        let rows = &record.incarnation.rows;
        replica
            .streams
            .retired
            .retain(|old| old.feed.id != record.id || old.feed.incarnation.rows == *rows);
    }

    let inherited = stream.state.position().cloned();
    let (position, began) = replica
        .pass_gate(|gate| {
            let (position, continues) =
                start_position(gate, &binding, inherited.as_ref(), &point, &coverage);
            let load = ProposedLoad::new(&binding, &position, point.state.pruned_to());
            // A pending version replaces nothing yet, and is asked again when it does.
            let losses = if pending {
                Vec::new()
            } else {
                gate.before_load(&load, continues)
            };
            let began = binding
                .mappings
                .iter()
                .map(|mapping| gate.beginning(&load, mapping));
            let began = Vec::from_iter(began);
            (losses, (position, began))
        })
        .await?;

    // The clock keeps epochs rising even when the checkpoint is lost or restored.
    replica.streams.epoch =
        (replica.streams.epoch + 1).max((point.state.unix_millis / 1000) as u32);
    let stream = &mut replica.streams.running[index];
    for ((_, record), began) in stream.feeds.iter_mut().zip(began) {
        record.epoch = replica.streams.epoch;
        (record.after, record.sent, record.settled) = (began.after, began.sent, began.settled);
    }
    stream
        .begin_copy(position, &*replica.source, &mut *replica.writer.sink)
        .await?;
    // The epoch is part of every event id, so it must outlive a crash.
    replica.writer.changed(Uncommitted::Load);
    replica.commit(Flush::Final).await?;
    Ok(overwrites)
}

pub async fn copy_chunk(replica: &mut Replica) -> Result<bool> {
    let Some(index) = replica
        .streams
        .running
        .iter()
        .position(|stream| stream.state.is_copying())
    else {
        return Ok(false);
    };
    if let Some(last) = replica.streams.running[index]
        .copy_chunk(&mut replica.writer)
        .await?
    {
        replica.commit_writes().await?;
        replica.streams.running[index]
            .end_copy(&last, &mut replica.writer)
            .await?;
        // Without transactions, a crash could else repeat a part of the copy after the replay's changes.
        replica
            .commit(if replica.writer.capabilities().atomic {
                Flush::Quick
            } else {
                Flush::Final
            })
            .await?;
        replica.check_soon();
    } else if replica.writer.wants_commit() {
        replica.commit(Flush::Quick).await?;
    }
    Ok(true)
}

/// Lets a load replace the sink's rows, if it is ready. Returns whether it did.
pub async fn finish_load(replica: &mut Replica, index: usize) -> Result<bool> {
    if !replica.streams.is_ready(index) {
        return Ok(false);
    }
    replica.commit_writes().await?;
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
    let replacements = replica
        .pass_gate(|gate| {
            let replacements = binding
                .mappings
                .iter()
                .map(|mapping| gate.replacement(&proposed, mapping));
            (
                gate.before_replacement(&proposed),
                Vec::from_iter(replacements),
            )
        })
        .await?;
    let mut loaded = Vec::new();
    for (mapping, replacement) in binding.mappings.iter().zip(&replacements) {
        evict(replica, &mapping.feed, &load).await?;
        loaded.push(LoadedFeed {
            feed: mapping.feed.clone(),
            keep: replacement.keep,
            dropped: replacement.dropped_fields.clone(),
        });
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
        let targets = super::loss_cause::list(&targets);
        tracing::warn!(
            "{label}: the source has pruned older versions, so the history in {targets} begins at block {block}"
        );
    }
    let joined = replica.streams.promote(index);
    replica.reconcile(&[]).await?;
    replica.writer.changed(Uncommitted::Blocks);
    // Joining changes event ids, so it must outlive a crash.
    replica
        .commit(if joined { Flush::Final } else { Flush::Quick })
        .await?;
    Ok(true)
}

/// Removes the rows of feeds that have left this feed's target. The gate has been asked.
async fn evict(replica: &mut Replica, feed: &Arc<Feed>, load: &Load) -> Result<()> {
    while let Some(gone) = replica.streams.take_former_feed(&feed.target) {
        tracing::info!("removing the rows of a former feed from {}", feed.target);
        // A feed that was itself still loading may be younger than the one that evicts it.
        let epoch = load.epoch.max(gone.feed.epoch + 1);
        replica.streams.epoch = replica.streams.epoch.max(epoch);
        replica
            .writer
            .sink
            .evict(feed, &gone.feed.id, &Load { epoch, ..*load })
            .await?;
        replica.writer.changed(Uncommitted::Blocks);
    }
    Ok(())
}

/// They go in one commit, since a foreign key may tie their tables together.
pub async fn evict_former_feeds(replica: &mut Replica) -> Result<()> {
    let evictions = replica.streams.evictions();
    for index in BTreeSet::from_iter(evictions.values()) {
        let binding = replica.streams.running[*index].binding();
        replica
            .pass_gate(|gate| (gate.before_eviction(&binding), ()))
            .await?;
    }
    if !evictions.is_empty() {
        replica.streams.epoch += 1;
        replica.commit(Flush::Quick).await?;
    }
    let epoch = replica.streams.epoch;
    for (target, index) in evictions {
        let stream = &replica.streams.running[index];
        let (feeds, load) = (
            stream.feeds.sink_feeds(),
            Load {
                epoch,
                ..stream.load()
            },
        );
        if let Some(feed) = feeds.iter().find(|feed| feed.target == target) {
            evict(replica, feed, &load).await?;
        }
    }
    Ok(())
}
