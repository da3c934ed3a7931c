//! Reads the log of heads, once for all the streams of a shard that search it for reverts.
//! `reverts` says what for.

use futures_util::StreamExt;

use super::replica::Replica;
use super::reverts::{Finding, RevertSearch};
use super::stream::SubgraphStream;
use super::writer::Uncommitted;
use crate::model::{Error, Result};
use crate::source::{HeadLog, HeadMoves, Source};

/// Reads the next part of that log.
pub async fn advance(replica: &mut Replica) -> Result<()> {
    let (source, streams) = (&*replica.source, &mut replica.streams.running);
    let log = replica
        .head_log
        .take()
        .filter(|_| streams.iter_mut().any(has_log));
    let Some(mut log) = log.or_else(|| open(source, streams)) else {
        return Ok(());
    };
    let ended = || Err(Error::transient("the log of heads has ended"));
    let moves = log.next().await.unwrap_or_else(ended);
    for stream in streams.iter_mut() {
        match &moves {
            _ if !has_log(stream) => {}
            Ok(moves) => read(stream, moves, source).await?,
            Err(error) => give_up(stream, &error.message),
        }
    }
    replica.head_log = Some(log).filter(|_| streams.iter_mut().any(has_log));
    // Its commit shows that the destination is not stuck.
    replica.writer.changed(Uncommitted::Load);
    Ok(())
}

fn search_of(stream: &mut SubgraphStream) -> Option<&mut RevertSearch> {
    stream.state.follower_mut()?.search()
}

fn has_log(stream: &mut SubgraphStream) -> bool {
    search_of(stream).is_some_and(|search| search.has_log)
}

/// For the searches in the shard of the first.
fn open(source: &dyn Source, streams: &mut [SubgraphStream]) -> Option<HeadLog> {
    let (mut shard, mut deployments, mut starts) = (None, Vec::new(), Vec::new());
    for stream in streams {
        let deployment = stream.feeds.deployment.clone();
        if let Some(search) = search_of(stream)
            && *shard.get_or_insert_with(|| deployment.key.shard.clone()) == deployment.key.shard
        {
            search.has_log = true;
            starts.push(search.from());
            deployments.push(deployment);
        }
    }
    Some(source.head_log(&shard?, deployments, starts.into_iter().min()?))
}

async fn read(stream: &mut SubgraphStream, moves: &HeadMoves, source: &dyn Source) -> Result<()> {
    let id = stream.deployment().id;
    for transaction in &moves.transactions {
        match search_of(stream).map(|search| search.read(transaction, id)) {
            None | Some(Finding::Nothing) => {}
            Some(Finding::Revert(revert)) => stream.note_revert(revert),
            Some(Finding::Gap) => give_up(stream, "the log of heads has a gap"),
            Some(Finding::DeepRevert(end)) => {
                if let Some(follower) = stream.state.follower_mut() {
                    follower.follow_wal_through_revert(end);
                }
            }
        }
    }
    match search_of(stream) {
        Some(search) if search.has_all() => return finish(stream, source).await,
        Some(search) if moves.reached >= search.until() => {
            give_up(stream, "the log of heads lacks a revert");
        }
        _ => {}
    }
    Ok(())
}

async fn finish(stream: &mut SubgraphStream, source: &dyn Source) -> Result<()> {
    let point = source.snapshot_point(&stream.feeds.deployment).await;
    match (point, stream.state.follower_mut()) {
        (Ok(point), Some(follower)) => follower.end_search(point),
        (Err(error), _) if !error.is_transient() => return Err(error.in_source()),
        (Err(error), _) => give_up(stream, &error.message),
        (Ok(_), None) => {}
    }
    Ok(())
}

fn give_up(stream: &mut SubgraphStream, reason: &str) {
    tracing::info!(
        "{}: decoding the backlog up to its last reorg, which is slower, because {reason}",
        stream.feeds.label()
    );
    if let Some(follower) = stream.state.follower_mut() {
        follower.give_up_search();
    }
}
