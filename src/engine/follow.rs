//! Applies the log's transactions to the tracks that follow it.

use super::live::Live;
use super::output::Output;
use super::survivors::Survivors;
use super::{Engine, Uncommitted};
use crate::interpret::{
    DeploymentTransaction, EntityChange, EntityDelta, EntityDeltas, HeadMove, ReloadReason,
    Transaction, VersionEvent,
};
use crate::model::{Block, Cause, ChainVersion, Change, Error, EventId, Head, Lsn, Result, Xid};
use crate::plan::{Before, RowChange, describe_id};
use crate::sink::Flush;
use crate::spill::Sorted;

/// Where some marks came from.
#[derive(Clone, Copy)]
pub(super) struct Origin<'a> {
    /// The block that a revert goes back to.
    pub reverted_to: Option<Block>,
    /// A state of the source that includes the marks, with no revert after them.
    pub stamp: ChainVersion,
    /// Whatever a transaction before this one wrote is no later than the marks.
    pub xid: Xid,
    pub unix_millis: i64,
    /// The tables for which the marks give only the net effect.
    pub net: &'a [usize],
}

impl Engine {
    pub async fn apply(&mut self, shard: &str, transaction: &Transaction) -> Result<()> {
        let mut lost = Vec::new();
        for index in 0..self.tracks.len() {
            let live = &mut self.tracks[index];
            let key = &live.track.deployment;
            if !live.follows()
                || key.shard != shard
                || transaction.commit < live.track.position.wal.lsn
            {
                continue;
            }
            if let Some(step) = transaction
                .deployments
                .iter()
                .find(|step| step.deployment == key.id)
            {
                live.read_log = true;
                if let Some(oddity) = self.apply_move(index, step, transaction).await? {
                    lost.push((index, oddity));
                    continue;
                }
                self.tracks[index].track.position.wal.lsn = transaction.end;
                self.changed(Uncommitted::Places);
            }
        }
        if !lost.is_empty() {
            self.reload(lost).await?;
        } else if self.output.wants_commit() {
            self.commit(Flush::Quick).await?;
        }
        Ok(())
    }

    /// The log has no further transaction before `place`.
    pub fn reached(&mut self, shard: &str, place: Lsn) {
        for live in self.tracks.iter_mut().filter(|live| live.follows()) {
            if live.track.deployment.shard == shard && live.track.position.wal.lsn < place {
                live.track.position.wal.lsn = place;
                live.read_log = true;
                self.uncommitted = self.uncommitted.max(Uncommitted::Places);
            }
        }
    }

    /// The shard's log has failed, so its tracks must be checked before they go on.
    pub fn lose_log(&mut self, shard: &str, error: &Error) -> Result<()> {
        for live in self.tracks.iter_mut().filter(|live| live.follows()) {
            if live.track.deployment.shard == shard {
                live.tolerate::<()>(Err(error.clone()))?;
            }
        }
        Ok(())
    }

    /// Returns why the track cannot follow, if so.
    async fn apply_move(
        &mut self,
        index: usize,
        step: &DeploymentTransaction,
        transaction: &Transaction,
    ) -> Result<Option<ReloadReason>> {
        let live = &mut self.tracks[index];
        let origin = |reorgs, block| Origin {
            reverted_to: None,
            stamp: ChainVersion { reorgs, block },
            xid: transaction.xid,
            unix_millis: transaction.unix_millis,
            net: &[],
        };
        match step.head_move(&live.track.position) {
            HeadMove::Nothing => return Ok(None),
            HeadMove::Lost(oddity) => return Ok(Some(oddity)),
            HeadMove::Forward(head) => {
                live.trust_source();
                // Withheld blocks are not kept: they are read from the tables when they are due.
                if live.confirmations() == 0 {
                    let origin = origin(live.track.position.wal.reorgs, head.block);
                    self.deliver(index, &step.events, origin).await?;
                    let position = &mut self.tracks[index].track.position;
                    position.blocks.delivered = position.blocks.delivered.max(head.block);
                }
                self.tracks[index].move_head(head);
            }
            HeadMove::Revert { to, reorgs } => {
                if live.may_hold_unrecorded(to.block, self.output.capabilities.atomic) {
                    return Ok(Some(ReloadReason::Unexplained(
                        "a reorg went deeper than `confirmations`",
                    )));
                }
                live.trust_source();
                let origin = Origin {
                    reverted_to: Some(to.block),
                    ..origin(reorgs, to.block)
                };
                self.revert(index, &step.events, to, origin).await?;
                self.tracks[index].track.position.wal.reorgs = reorgs;
            }
        }
        let live = &mut self.tracks[index];
        live.applied_unix_millis = Some(transaction.unix_millis);
        self.uncommitted = self.uncommitted.max(live.hurry());
        Ok(None)
    }

    async fn revert(
        &mut self,
        index: usize,
        marks: &Sorted<VersionEvent>,
        to: Head,
        origin: Origin<'_>,
    ) -> Result<()> {
        let held = self.tracks[index].track.position.blocks.delivered;
        if to.block < held {
            self.deliver(index, marks, origin).await?;
            self.reverts += 1;
        }
        let live = &mut self.tracks[index];
        live.slices = Default::default();
        for feed in &mut live.track.feeds {
            feed.after = feed.after.map(|after| after.min(to.block));
        }
        let position = &mut live.track.position;
        position.events.revert_count += u32::from(to.block < held);
        position.events.partial = 0;
        position.blocks.target = position.blocks.target.min(to.block);
        position.blocks.delivered = if live.track.key.confirmations == 0 {
            to.block
        } else {
            held.min(to.block)
        };
        live.move_head(to);
        Ok(())
    }

    /// Sends the changes that the marks hold for this track. If the sink wants commits on the way,
    /// they fall between blocks, or in a revert record how many of its steps are done.
    pub(super) async fn deliver(
        &mut self,
        index: usize,
        marks: &Sorted<VersionEvent>,
        origin: Origin<'_>,
    ) -> Result<()> {
        let live = &self.tracks[index];
        let (mut block, committed, read_log) = (
            live.track.position.blocks.delivered,
            live.track.position.events.partial,
            live.read_log,
        );
        let reverts = origin.reverted_to.is_some();
        let mut steps = EntityDeltas::new(marks.iter(), block);
        let mut survivors = Survivors::new(self.source.clone(), live, marks, origin);
        let mut done = 0;
        while let Some(step) = steps.next_delta()? {
            if self.output.wants_commit() && (reverts || step.block > block) {
                let position = &mut self.tracks[index].track.position;
                if reverts {
                    position.events.partial = done.max(committed);
                } else {
                    position.blocks.delivered = block;
                }
                self.commit(Flush::Quick).await?;
                self.tracks[index].read_log = read_log;
            }
            block = step.block;
            // Counting other tracks' tables too keeps the count right when this track's feeds change.
            done += 1;
            if !reverts || done > committed {
                let latest = survivors.latest(&step, done).await?;
                self.tracks[index].send(&step, latest.as_ref(), origin, &mut self.output)?;
            }
            if self.output.is_full() {
                self.output.flush().await?;
            }
        }
        Ok(())
    }
}

impl Live {
    fn move_head(&mut self, head: Head) {
        self.track.position.blocks.target = self.due_at(head.block);
        self.track.position.wal.head = head;
        self.track.position.wal.overlaps = false;
        self.slices.refused = false;
    }

    /// With `confirmations`, blocks come from the tables, so the log never repeats them. A revert to
    /// `block` can then be undone only in a sink that holds just what the position says.
    fn may_hold_unrecorded(&self, block: Block, atomic: bool) -> bool {
        let position = &self.track.position;
        let chunks = !self.track.serves() && block < position.blocks.delivered;
        let writes =
            self.maybe_ahead && !atomic && self.lacks_blocks() && block < position.blocks.target;
        self.confirmations() > 0 && (chunks || writes)
    }

    fn send(
        &self,
        step: &EntityDelta<'_>,
        latest: Option<&EntityChange>,
        origin: Origin<'_>,
        output: &mut Output,
    ) -> Result<()> {
        let Some(readers) = self.readers.get(&step.table) else {
            return Ok(());
        };
        let table = self.deployment.tables.get(step.table);
        let survivor = step
            .removed()
            .and(latest.and_then(|change| change.after.as_ref()));
        if let Some(version) = step.doubled().or(survivor) {
            tracing::warn!(
                "{}: {} `{}` had two live versions; the newest wins",
                self.track.key.subgraph,
                table.map_or("", |table| &table.name),
                describe_id(table, version)
            );
        }
        let detail = match (
            origin.net.binary_search(&step.table),
            output.capabilities.state_only,
        ) {
            (Ok(_), _) => Before::KeyOnly,
            (_, true) => Before::IfRemoved,
            _ => Before::Whole,
        };
        let undone = self.track.position.events.revert_count;
        let (cause, undone, block) = match origin.reverted_to {
            Some(block) => (Cause::Revert, undone + 1, block),
            None => (Cause::Block, undone, step.block),
        };
        for &index in readers {
            let (route, state) = (&self.routes[index], &self.track.feeds[index]);
            let mut send = |change: &EntityChange| {
                let Some(version) = change.after.as_ref().or(change.before.as_ref()) else {
                    return Ok(());
                };
                if route.feed.history && state.after.is_some_and(|after| version.lower <= after) {
                    return Ok(());
                }
                let changes = route.changes(change, detail, &mut output.builders);
                let changes = changes.map_err(|error| route.blame(table, version, error))?;
                for RowChange {
                    op,
                    row,
                    before,
                    vid,
                } in changes.into_iter().flatten()
                {
                    let id = EventId {
                        epoch: state.epoch,
                        undone,
                        block,
                        vid,
                        cause,
                    };
                    let change = Change {
                        op,
                        row,
                        before,
                        id,
                        unix_millis: origin.unix_millis,
                    };
                    output.push(&route.feed, self.stage(), change);
                }
                Ok(())
            };
            if route.feed.history {
                step.history().try_for_each(|change| send(&change))?;
            } else {
                latest.map_or(Ok(()), send)?;
            }
        }
        Ok(())
    }
}
