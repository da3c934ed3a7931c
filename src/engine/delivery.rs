//! Delivers blocks and reverts, from the log or from the tables.

use super::catch_up::Blocks;
use super::feeds::Provenance;
use super::older_versions::OlderVersions;
use super::reconcile::Invalid;
use super::replica::Replica;
use super::search;
use super::stream::SubgraphStream;
use super::writer::Uncommitted;
use crate::interpret::{
    DeploymentTransaction, EntityDeltas, HeadMove, ReloadReason, Transaction, VersionEvent,
};
use crate::model::{ChainVersion, Head, HeadWrite, Lsn, Result};
use crate::sink::{Capabilities, Flush};
use crate::source::Source;
use crate::spill::Sorted;

/// Delivers one read of the tables, if the stream needs one. Returns whether it did anything.
pub async fn catch_up(replica: &mut Replica, index: usize) -> Result<bool> {
    let stream = &mut replica.streams.running[index];
    if !stream.needs_tables() {
        return Ok(false);
    }
    let Some(follower) = stream.state.follower_mut() else {
        return Ok(false);
    };
    if follower.search().is_some() {
        return search::advance(replica).await.map(|()| true);
    }
    let from = follower.position.wal.lsn;
    let blocks = read_blocks(stream, &*replica.source, replica.writer.capabilities()).await?;
    if let Some(blocks) = &blocks {
        if let Some(position) = stream.state.position_mut() {
            position.written_by = Some(blocks.state.head_write);
        }
        let provenance = Provenance {
            reverted_to: None,
            chain_version: blocks.state.chain_version().unwrap_or_default(),
            xid: blocks.state.xid,
            unix_millis: blocks.state.unix_millis,
            net: &blocks.net,
        };
        deliver(replica, index, &blocks.events, provenance).await?;
    }
    let stream = &mut replica.streams.running[index];
    replica.writer.changed(stream.urgency());
    let needs_check = stream.state.is_paused() && stream.source_error.is_none();
    let skipped = stream.state.follower_mut().and_then(|follower| {
        blocks.inspect(|blocks| follower.blocks_delivered(blocks.through));
        follower.end_catch_up();
        follower
            .follows_wal()
            .then(|| follower.position.wal.lsn.since(from))
    });
    if needs_check {
        replica.check_soon();
    }
    if skipped > Some(replica.settings.catch_up_bytes) {
        // Once this is durable, the slot can skip the backlog instead of decoding it.
        replica.commit(Flush::Durable).await?;
    }
    Ok(true)
}

/// The next blocks from the tables, if the stream needs any.
async fn read_blocks(
    stream: &mut SubgraphStream,
    source: &dyn Source,
    capabilities: Capabilities,
) -> Result<Option<Blocks>> {
    let net = stream.state.is_exact() && !capabilities.has_every_block();
    let (Some(follower), Some(state)) = (stream.state.follower_mut(), &stream.observed) else {
        return Ok(None);
    };
    let blocks = follower
        .read_blocks(source, state, &stream.feeds, net)
        .await;
    Ok(stream.tolerate(blocks)?.flatten())
}

pub async fn read_wal(
    replica: &mut Replica,
    shard: &str,
    transaction: Option<&Transaction>,
    reached: Lsn,
) -> Result<()> {
    let mut invalid = Vec::new();
    for index in 0..replica.streams.running.len() {
        let stream = &replica.streams.running[index];
        let follows = stream.follows_wal_of(shard);
        let position = stream.state.position().filter(|_| follows);
        let Some(from) = position
            .map(|position| position.wal.lsn)
            .filter(|from| *from < reached)
        else {
            continue;
        };
        let id = stream.deployment().id;
        if let Some(transaction) = transaction.filter(|transaction| transaction.commit >= from)
            && let Some(own) = transaction
                .deployments
                .iter()
                .find(|own| own.deployment == id)
            && let Some(reason) = apply(replica, index, own, transaction).await?
        {
            invalid.push((index, Invalid::Position(reason)));
        } else if let Some(follower) = replica.streams.running[index].state.follower_mut() {
            if follower.position.wal.lsn < reached {
                follower.rely_on_wal(None);
                follower.position.wal.lsn = reached;
            }
            if follower.pause_after_deep_revert() {
                replica.check_soon();
            }
            replica.writer.changed(Uncommitted::Lsn);
        }
    }
    if !invalid.is_empty() {
        replica.reconcile(&invalid).await?;
    } else if replica.writer.wants_commit() {
        replica.commit(Flush::Quick).await?;
    }
    Ok(())
}

/// Returns why the stream cannot follow the transaction, if so.
async fn apply(
    replica: &mut Replica,
    index: usize,
    own: &DeploymentTransaction,
    transaction: &Transaction,
) -> Result<Option<ReloadReason>> {
    let stream = &mut replica.streams.running[index];
    let (loading, atomic) = (!stream.serves(), replica.writer.capabilities().atomic);
    let is_exact = stream.state.is_exact();
    let (Some(follower), Some(server)) = (stream.state.follower_mut(), &stream.observed) else {
        return Ok(None);
    };
    let (withheld, delivered) = (follower.withholds(), follower.position.delivered());
    let (head, reorgs, reverted_to) = match own.head_move(&follower.position) {
        HeadMove::Nothing => return Ok(None),
        HeadMove::Lost(reason) => return Ok(Some(reason)),
        HeadMove::Revert { to, .. }
            if !follower.can_revert_to(to.block, loading, atomic)
                || !is_exact && stream.feeds.copy_hides_revert(to.block) =>
        {
            return Ok(Some(ReloadReason::Unexplained(
                "a reorg went deeper than `confirmations`, or below a load",
            )));
        }
        HeadMove::Forward(head) => (head, delivered.reorgs, None),
        HeadMove::Revert { to, reorgs } => (to.clone(), reorgs, Some(to.block)),
    };
    // Its log continues the position, which vouches for the server.
    follower.position.server = server.server();
    follower.rely_on_wal(Some(transaction.end));
    if reverted_to.map_or(!withheld, |to| to < delivered.block) {
        let from = Provenance {
            reverted_to,
            chain_version: ChainVersion {
                reorgs,
                block: head.block,
            },
            xid: transaction.xid,
            unix_millis: transaction.unix_millis,
            net: &[],
        };
        deliver(replica, index, &own.events, from).await?;
        replica.reverts += u64::from(reverted_to.is_some());
    }
    let stream = &mut replica.streams.running[index];
    replica.writer.changed(stream.urgency());
    move_head(
        stream,
        head,
        reverted_to.map(|_| reorgs),
        withheld,
        transaction,
    );
    Ok(None)
}

/// After a transaction's changes have been delivered or `withheld`. A revert has `reorgs`.
fn move_head(
    stream: &mut SubgraphStream,
    head: Head,
    reorgs: Option<i32>,
    withheld: bool,
    transaction: &Transaction,
) {
    if let Some(reorgs) = reorgs {
        let block = head.block;
        stream.note_revert(ChainVersion { reorgs, block });
    }
    let Some(follower) = stream.state.follower_mut() else {
        return;
    };
    follower.applied_unix_millis = Some(transaction.unix_millis);
    follower.position.wal.lsn = transaction.end;
    let held = follower.position.blocks.delivered;
    match reorgs {
        Some(reorgs) => follower.revert(head, reorgs, withheld),
        None => follower.advance(head, withheld),
    }
    if follower.position.blocks.delivered > held {
        follower.position.written_by = (stream.observed.as_ref()).map(|state| HeadWrite {
            xid: transaction.xid,
            ..state.head_write
        });
    }
}

/// Sends the changes that the events hold for this stream. If the sink wants commits on the way,
/// they fall between blocks, or in a revert record how many of its entities are done.
async fn deliver(
    replica: &mut Replica,
    index: usize,
    events: &Sorted<VersionEvent>,
    from: Provenance<'_>,
) -> Result<()> {
    let stream = &replica.streams.running[index];
    let start = stream.state.position().cloned().unwrap_or_default();
    let (mut numbering, reverts) = (
        (stream.state.stage(), start.events.revert_count),
        from.reverted_to.is_some(),
    );
    // A query would give results for half a revert.
    let splits_revert = reverts && !stream.feeds.has_inputs();
    let mut older = OlderVersions::new(replica.source.clone(), &stream.feeds, &start, events, from);
    let mut deltas = EntityDeltas::new(events.iter(), start.blocks.delivered);
    let (mut block, mut done) = (start.blocks.delivered, 0);
    while let Some(delta) = deltas.next_delta()? {
        if delta.block > block
            && let Some(follower) = replica.streams.running[index].state.follower_mut()
        {
            follower.pass_forks(delta.block - 1);
            numbering.1 = follower.position.events.revert_count;
        }
        if replica.writer.wants_commit() && (splits_revert || !reverts && delta.block > block) {
            match replica.streams.running[index].state.position_mut() {
                Some(position) if reverts => {
                    position.events.partial = start.events.partial.max(done)
                }
                Some(position) => position.blocks.delivered = position.blocks.delivered.max(block),
                None => {}
            }
            replica.commit(Flush::Quick).await?;
        }
        // Counting other streams' tables too keeps the count right when this one's feeds change.
        (block, done) = (delta.block, done + 1);
        if !reverts || done > start.events.partial {
            let latest = older.latest(&delta, done).await?;
            let feeds = &replica.streams.running[index].feeds;
            feeds.push_delta(
                (&delta, latest.as_ref()),
                from,
                numbering,
                &mut replica.writer.batches,
            )?;
        }
        if replica.writer.batches.is_full() {
            replica.writer.write_batches().await?;
        }
    }
    replica.streams.running[index]
        .uncertain_tables
        .append(&mut older.uncertain);
    Ok(())
}
