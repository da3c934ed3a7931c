//! Applies the log's transactions to the tracks that follow it.

use super::live::Live;
use super::output::Output;
use super::route::{Before, RowChange, describe_id};
use super::survivors::Survivors;
use super::{Engine, Uncommitted};
use crate::interpret::{EntityChange, Mark, Move, Oddity, Step, Steps, Transaction, Verdict};
use crate::model::{Block, Cause, Change, Error, EventId, Head, Lsn, Result, Stamp, Xid};
use crate::sink::Flush;
use crate::spill::Sorted;

/// Where some marks came from.
#[derive(Clone, Copy)]
pub(super) struct Origin<'a> {
    /// The block that a revert goes back to.
    pub reverted_to: Option<Block>,
    /// A state of the source that includes the marks, with no revert after them.
    pub stamp: Stamp,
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
            if !live.follows() || key.shard != shard || transaction.commit < live.track.position.lsn
            {
                continue;
            }
            if let Some(step) = transaction
                .moves
                .iter()
                .find(|step| step.deployment == key.id)
            {
                live.read_log = true;
                if let Some(oddity) = self.apply_move(index, step, transaction).await? {
                    lost.push((index, oddity));
                    continue;
                }
                self.tracks[index].track.position.lsn = transaction.end;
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
            if live.track.deployment.shard == shard && live.track.position.lsn < place {
                live.track.position.lsn = place;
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
        step: &Move,
        transaction: &Transaction,
    ) -> Result<Option<Oddity>> {
        let live = &mut self.tracks[index];
        let origin = |reorgs, block| Origin {
            reverted_to: None,
            stamp: Stamp { reorgs, block },
            xid: transaction.xid,
            unix_millis: transaction.unix_millis,
            net: &[],
        };
        match step.verdict(&live.track.position) {
            Verdict::Nothing => return Ok(None),
            Verdict::Lost(oddity) => return Ok(Some(oddity)),
            Verdict::Forward(head) => {
                live.trust_source();
                // Withheld blocks are not kept: they are read from the tables when they are due.
                if live.confirmations() == 0 {
                    let origin = origin(live.track.position.reorgs, head.block);
                    self.deliver(index, &step.marks, origin).await?;
                    let position = &mut self.tracks[index].track.position;
                    position.block = position.block.max(head.block);
                }
                self.tracks[index].move_head(head);
            }
            Verdict::Revert { to, reorgs } => {
                if live.may_hold_unrecorded(to.block, self.output.traits.atomic) {
                    return Ok(Some(Oddity::Unexplained(
                        "a reorg went deeper than `confirmations`",
                    )));
                }
                live.trust_source();
                let origin = Origin {
                    reverted_to: Some(to.block),
                    ..origin(reorgs, to.block)
                };
                self.revert(index, &step.marks, to, origin).await?;
                self.tracks[index].track.position.reorgs = reorgs;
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
        marks: &Sorted<Mark>,
        to: Head,
        origin: Origin<'_>,
    ) -> Result<()> {
        let held = self.tracks[index].track.position.block;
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
        position.undone += u32::from(to.block < held);
        position.partial = 0;
        position.due = position.due.min(to.block);
        position.block = if live.track.lane.confirmations == 0 {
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
        marks: &Sorted<Mark>,
        origin: Origin<'_>,
    ) -> Result<()> {
        let live = &self.tracks[index];
        let (mut block, committed, read_log) = (
            live.track.position.block,
            live.track.position.partial,
            live.read_log,
        );
        let reverts = origin.reverted_to.is_some();
        let mut steps = Steps::new(marks.iter(), block);
        let mut survivors = Survivors::new(self.source.clone(), live, marks, origin);
        let mut done = 0;
        while let Some(step) = steps.next_step()? {
            if self.output.wants_commit() && (reverts || step.block > block) {
                let position = &mut self.tracks[index].track.position;
                if reverts {
                    position.partial = done.max(committed);
                } else {
                    position.block = block;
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
        self.track.position.due = self.due_at(head.block);
        self.track.position.head = head;
        self.track.position.overlaps = false;
        self.slices.refused = false;
    }

    /// With `confirmations`, blocks come from the tables, so the log never repeats them. A revert to
    /// `block` can then be undone only in a sink that holds just what the position says.
    fn may_hold_unrecorded(&self, block: Block, atomic: bool) -> bool {
        let position = &self.track.position;
        let chunks = !self.track.serves() && block < position.block;
        let writes = self.maybe_ahead && !atomic && self.lacks_blocks() && block < position.due;
        self.confirmations() > 0 && (chunks || writes)
    }

    fn send(
        &self,
        step: &Step<'_>,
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
                self.track.lane.subgraph,
                table.map_or("", |table| &table.name),
                describe_id(table, version)
            );
        }
        let detail = match (
            origin.net.binary_search(&step.table),
            output.traits.state_only,
        ) {
            (Ok(_), _) => Before::KeyOnly,
            (_, true) => Before::IfRemoved,
            _ => Before::Whole,
        };
        let undone = self.track.position.undone;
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
