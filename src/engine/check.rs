//! Compares a stream that has begun with the source, and decides whether and how it goes on.

use super::continuity::{self, RESTORED, Resume};
use super::coverage::{self, Verify};
use super::follower::Lag;
use super::reconcile::Invalid;
use super::replica::Replica;
use crate::interpret::ReloadReason;
use crate::model::Result;
use crate::source::SourceState;

/// Returns what must be loaded again.
pub async fn check(
    replica: &mut Replica,
    index: usize,
    state: &SourceState,
) -> Result<Vec<Invalid>> {
    let (stream, source) = (&mut replica.streams.running[index], &*replica.source);
    let (phase, capabilities) = (stream.state.phase(), replica.writer.capabilities());
    let position = stream.state.position().cloned().unwrap_or_default();
    let mut lost = continuity::check_server(phase, &position, state, capabilities);
    if lost.is_none() && continuity::is_behind(state, &position) {
        // The log can show a commit just before the tables do. Taking a snapshot point waits for that.
        let point = source.snapshot_point(&stream.feeds.deployment).await;
        let behind = stream
            .tolerate(point)?
            .filter(|point| continuity::is_behind(&point.state, &position));
        lost = behind.map(|_| RESTORED);
    } else if lost.is_none() && stream.state.is_paused() {
        let invalid = stream.prepare_sink(&mut replica.writer).await?;
        if !invalid.is_empty() {
            return Ok(invalid);
        }
        // Replaying waits, so that a result is copied as of one block.
        if replica
            .writer
            .sink
            .query_loads()
            .holds_replay(&stream.feeds.sink_feeds())
            && !stream.serves()
        {
            return Ok(Vec::new());
        }
        lost = resume(replica, index, state).await?;
    } else if let (None, Some(follower)) = (lost, stream.state.follower_mut()) {
        match follower.check_lag(state, replica.settings.catch_up_bytes) {
            Lag::Small => {}
            Lag::Backlog => skip_wal(replica, index, state).await?,
            Lag::Lost(reason) => lost = Some(reason),
        }
    }
    Ok(Vec::from_iter(lost.map(Invalid::Position)))
}

async fn resume(
    replica: &mut Replica,
    index: usize,
    state: &SourceState,
) -> Result<Option<ReloadReason>> {
    let (stream, source) = (&mut replica.streams.running[index], &*replica.source);
    let (phase, capabilities) = (stream.state.phase(), replica.writer.capabilities());
    let (Some(coverage), Some(position)) = (stream.tap(source).await?, stream.state.position_mut())
    else {
        return Ok(None);
    };
    let resume = continuity::resume(phase, position, state, &coverage, capabilities);
    let skips = continuity::is_level(state, position)
        || state.lsn.since(position.wal.lsn) > replica.settings.catch_up_bytes;
    match (resume, stream.state.follower_mut()) {
        (Resume::Reload(reason), _) => return Ok(Some(reason)),
        (_, None) => stream.resume_copy(source),
        (Resume::FromWal, Some(follower)) => {
            follower.resume_wal(Some(state));
            if skips {
                skip_wal(replica, index, state).await?;
            }
        }
        (Resume::FromTables(reason), Some(follower)) => {
            match source.snapshot_point(&stream.feeds.deployment).await {
                Ok(point) if continuity::can_read_tables(&point.state, &follower.position) => {
                    follower.start_catch_up(point, Some(coverage.generation));
                }
                point => return Ok(stream.tolerate(point)?.map(|_| reason)),
            }
        }
    }
    Ok(None)
}

/// Catches up from the tables if they allow it, or finds out whether they do. If not, the log will do.
async fn skip_wal(replica: &mut Replica, index: usize, state: &SourceState) -> Result<()> {
    let (stream, source) = (&mut replica.streams.running[index], &*replica.source);
    // Moving the position on would hide a gap in the log that was read so far.
    coverage::verify(source, std::slice::from_mut(stream), Verify::All).await?;
    let is_exact = stream.state.is_exact();
    let Some(follower) = stream
        .state
        .follower_mut()
        .filter(|follower| follower.follows_wal())
    else {
        return Ok(());
    };
    if !follower.may_catch_up(state) {
        // Once a revert has gone below a load's block, its chunks may hold reverted blocks.
        let is_clean = is_exact || follower.position.events.revert_count == 0;
        if replica.writer.capabilities().atomic && is_clean {
            follower.try_search(state);
        }
        return Ok(());
    }
    match source.snapshot_point(&stream.feeds.deployment).await {
        Ok(point) if follower.may_catch_up(&point.state) => follower.start_catch_up(point, None),
        Err(error) if !error.is_transient() => return Err(error.in_source()),
        _ => {}
    }
    Ok(())
}
