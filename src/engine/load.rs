//! The one way to make a sink right: copy the tables as of a block, replay the log from that block
//! over the copy, and then let the copy replace what the sink had.
//!
//! Chunks are read at different times, so a revert or a prune may fall between them, and the copy
//! alone is no state that the source ever had. Replay mends it. A key that no later transaction
//! touched had the same versions whenever its chunk was read. Any other key ends as its last change
//! says, because every change is a whole row or a delete. So the load is exact once replay has
//! passed the state that the last chunk saw.

use futures_util::StreamExt;

use super::live::{Activity, Live};
use super::{Engine, Uncommitted};
use crate::checkpoint::{FeedRecord, Phase, StreamRecord};
use crate::model::{Block, Cause, Change, Error, EventId, Op, Position, Result, ScanCursor};
use crate::sink::{Flush, Stage};
use crate::source::{Chunk, Scan, ScanTable, SourceState};

impl Engine {
    /// The block of the deployment that this track replaces, which it must reach first.
    pub(super) fn block_to_reach(&self, track: &StreamRecord) -> Option<Block> {
        let (new, lane) = (&track.deployment, &track.key);
        let serving = self.serving(lane).map(|index| &self.tracks[index].track);
        let serving = serving.map(|old| (&old.deployment, old.position.blocks.delivered));
        let retired = self
            .retired
            .iter()
            .filter(|old| track.feeds.iter().any(|feed| feed.id == old.feed.id));
        let retired = retired.filter_map(|old| Some((&old.deployment, old.exact_at?.block)));
        let replaced = serving
            .into_iter()
            .chain(retired)
            .filter(|(old, _)| *old != new && old.network == new.network);
        replaced.map(|(_, block)| block).max()
    }

    /// Says what the track waits for, if it is at a block below the one it must reach.
    fn awaits_catch_up(&mut self, index: usize, block: Block) -> bool {
        let Some(needed) = self
            .block_to_reach(&self.tracks[index].track)
            .filter(|needed| block < *needed)
        else {
            return false;
        };
        let live = &mut self.tracks[index];
        live.wait(format!(
            "keeping the old data until deployment {} (now at block {block}) reaches block {needed}",
            live.deployment.key.hash
        ));
        true
    }

    /// Whether a waiting track could begin at this state of the source.
    fn may_start(&mut self, index: usize, state: &SourceState) -> Result<bool> {
        let live = &mut self.tracks[index];
        let confirmations = live.confirmations();
        state.allows(&live.track.key)?;
        let Some(block) = state.head.as_ref().map(|head| head.block - confirmations) else {
            live.wait(format!(
                "waiting for deployment {} to have a head: it is being grafted or copied, or has indexed no block yet",
                live.deployment.key.hash
            ));
            return Ok(false);
        };
        if confirmations > 0 && block < state.earliest {
            live.wait(format!(
                "waiting for its first block to have {confirmations} confirmations"
            ));
            return Ok(false);
        }
        // Where a load cannot be staged, it must not begin until it may replace the old data.
        Ok(self.output.capabilities.stages || !self.awaits_catch_up(index, block))
    }

    /// Whether the sink can take the track's feeds. A pending version that does not fit is left
    /// waiting, and stops the pipeline only if it becomes current.
    async fn fits(&mut self, index: usize) -> Result<bool> {
        let pending = self.layout.is_pending(&self.tracks[index].track);
        if pending && self.tracks[index].introduced {
            return Ok(false);
        }
        if !pending {
            self.refuse_lost_fields(index)?;
        }
        self.commit_writes().await?;
        let live = &mut self.tracks[index];
        let feeds: Vec<_> = live.routes.iter().map(|route| route.feed.clone()).collect();
        match self.output.sink.check(&feeds).await.into_iter().next() {
            None => Ok(true),
            Some(error) if pending && !error.is_transient() => {
                (live.introduced, live.waiting) = (true, None);
                live.wait(format!(
                    "its pending version cannot be loaded: {}",
                    error.message
                ));
                Ok(false)
            }
            Some(error) => Err(error),
        }
    }

    pub(super) async fn start_load(&mut self, index: usize, state: &SourceState) -> Result<()> {
        if !self.may_start(index, state)? || !self.fits(index).await? {
            return Ok(());
        }
        let live = &mut self.tracks[index];
        let coverage = self.source.tap(&live.deployment, &live.tables()).await;
        let Some(coverage) = live.tolerate(coverage)? else {
            return Ok(());
        };
        let anchor = self.source.snapshot_point(&live.deployment).await;
        let Some(anchor) = live.tolerate(anchor)? else {
            return Ok(());
        };
        let (true, Some(head)) = (
            self.may_start(index, &anchor.state)?,
            anchor.state.head.clone(),
        ) else {
            return Ok(());
        };
        let block = head.block - self.tracks[index].confirmations();

        // The clock keeps epochs rising even when the checkpoint is lost or restored.
        self.epoch = (self.epoch + 1).max((anchor.state.unix_millis / 1000) as u32);
        for (feed, route) in self.tracks[index].routes.clone().iter().enumerate() {
            let incarnation = self.output.sink.prepare(&route.feed).await?;
            self.retired.retain(|old| {
                old.feed.id != route.feed.id || old.feed.incarnation.rows == incarnation.rows
            });
            let began = self.earlier(&route.feed.id).and_then(|old| old.feed.after);
            let state = &mut self.tracks[index].track.feeds[feed];
            state.incarnation = incarnation;
            state.epoch = self.epoch;
            state.after = route
                .start_at_latest
                .then_some(began.map_or(block, |began| began.min(block)));
        }
        self.tracks[index].track.position = Position {
            server: crate::model::ServerIdentity {
                postmaster_start: anchor.state.postmaster_start,
                timeline: anchor.state.timeline,
            },
            wal: crate::model::WalCursor {
                slot_generation: coverage.generation,
                lsn: anchor.lsn,
                reorgs: anchor.state.reorgs,
                head,
                overlaps: true,
            },
            blocks: crate::model::BlockProgress {
                delivered: block,
                target: block,
            },
            ..Position::default()
        };
        if !self.layout.is_pending(&self.tracks[index].track) {
            self.refuse_lost_history(index, anchor.state.pruned.then_some(anchor.state.earliest))?;
        }

        let live = &mut self.tracks[index];
        tracing::info!(
            "{}: loading {} at block {block}",
            live.track.key.subgraph,
            live.targets()
        );
        let load = live.load();
        for route in &live.routes {
            self.output
                .sink
                .begin_load(&route.feed, &load, false)
                .await?;
        }
        live.track.phase = Phase::Copy(ScanCursor::START);
        live.activity = Activity::Copying(self.source.scan(live.scan(ScanCursor::START)));
        (live.introduced, live.maybe_ahead, live.waiting) = (true, false, None);
        let (lane, deployment) = (live.track.key.clone(), live.track.deployment.clone());
        if let Some(old) = self
            .serving(&lane)
            .filter(|_| !self.output.capabilities.stages)
        {
            // The load writes where the old version's rows are, so that one stops here.
            let old = &mut self.tracks[old].track;
            if old.deployment != deployment {
                old.feeds.iter_mut().for_each(FeedRecord::condemn);
                self.wants_review = true;
            }
        }
        // The epoch is part of every event id, so it must outlive a crash.
        self.commit(Flush::Final).await
    }

    pub(super) async fn copy_chunk(&mut self, index: usize) -> Result<()> {
        let live = &mut self.tracks[index];
        let Activity::Copying(chunks) = &mut live.activity else {
            return Ok(());
        };
        let chunk = chunks
            .next()
            .await
            .unwrap_or_else(|| Err(Error::transient("a read of the tables ended early")));
        let Some(Chunk {
            table,
            versions,
            next,
            progress,
            state,
        }) = live.tolerate(chunk)?
        else {
            return Ok(());
        };
        let block = live.track.position.blocks.delivered;
        for &feed in live.readers.get(&table).map_or(&[][..], Vec::as_slice) {
            let (route, stored) = (&live.routes[feed], &live.track.feeds[feed]);
            for version in &versions {
                if !route.feed.history && version.upper.is_some()
                    || Some(version.lower) <= stored.after
                {
                    continue;
                }
                let row = route.row(version, &mut self.output.builders);
                let row = row.map_err(|error| {
                    route.blame(live.deployment.tables.get(table), version, error)
                })?;
                let id = EventId {
                    epoch: stored.epoch,
                    undone: 0,
                    block,
                    vid: version.vid,
                    cause: Cause::Load,
                };
                if let Some(row) = row {
                    let change = Change {
                        op: Op::Read,
                        row,
                        before: None,
                        id,
                        unix_millis: state.unix_millis,
                    };
                    self.output.push(&route.feed, Stage::Copy, change);
                }
            }
            self.output.flush().await?;
        }
        live.loaded_rows += versions.len() as u64;
        live.progress = progress;
        live.track.phase = Phase::Copy(next);

        if next.table >= live.readers.len() {
            for route in &live.routes {
                self.output.sink.end_copy(&route.feed).await?;
            }
            // With no revert and no pruning since the anchor, the chunks are already exact.
            let undisturbed = live.may_read(&state);
            let until = state
                .chain_version()
                .filter(|_| !undisturbed)
                .unwrap_or(live.track.position.chain_version());
            let pruned = state.pruned.then_some(state.earliest.min(block));
            live.track.phase = Phase::Replay { until, pruned };
            live.pause();
            self.wants_review = true;
        }
        self.changed(Uncommitted::Load);
        if self.output.wants_commit() {
            self.commit(Flush::Quick).await
        } else {
            Ok(())
        }
    }

    /// Lets a load that is exact, and far enough, take over. Returns whether it did anything.
    pub(super) async fn finish_load(&mut self, index: usize) -> Result<bool> {
        let live = &self.tracks[index];
        let Phase::Replay { until, pruned } = live.track.phase else {
            return Ok(false);
        };
        let (lane, position) = (live.track.key.clone(), live.track.position.clone());
        let exact = live.follows()
            && position.chain_version() >= until
            && position.events.partial == 0
            && !live.lacks_blocks();
        if !exact
            || self.layout.is_pending(&live.track)
            || self.awaits_catch_up(index, position.blocks.delivered)
        {
            return Ok(false);
        }
        let serving = self.serving(&lane);
        let joined = serving.filter(|old| {
            self.tracks[*old].track.deployment == self.tracks[index].track.deployment
        });
        if let Some(old) = joined {
            // Added feeds join the others at a block that both are at.
            let (other, ready) = (
                self.tracks[old].track.position.clone(),
                self.tracks[old].follows(),
            );
            if other.chain_version() == position.chain_version()
                && other.blocks.target != position.blocks.target
            {
                for index in [old, index] {
                    self.tracks[index].track.position.blocks.target =
                        other.blocks.target.max(position.blocks.target);
                }
                return Ok(true);
            }
            if !ready
                || (
                    other.chain_version(),
                    other.blocks.delivered,
                    other.events.partial,
                ) != (position.chain_version(), position.blocks.delivered, 0)
            {
                return Ok(false);
            }
        }

        self.refuse_lost_fields(index)?;
        self.refuse_lost_history(index, pruned)?;
        self.commit_writes().await?;
        let load = self.tracks[index].load();
        for (feed, route) in self.tracks[index].routes.clone().iter().enumerate() {
            let (keep, history_from) = self.kept_history(index, route, pruned);
            self.evict(route, &load).await?;
            self.output
                .sink
                .finish_load(&route.feed, &load, keep, &[])
                .await?;
            self.retired.retain(|old| old.feed.id != route.feed.id);
            self.tracks[index].track.feeds[feed].history_from = history_from;
        }

        let live = &mut self.tracks[index];
        tracing::info!(
            "{}: loaded {}; streaming from block {}",
            lane.subgraph,
            live.targets(),
            position.blocks.delivered
        );
        (live.track.phase, live.waiting) = (Phase::Serve, None);
        if let Some(old) = serving {
            let index = index - usize::from(old < index);
            let mut old = self.tracks.remove(old);
            if joined.is_some() {
                self.tracks[index].join(old);
            } else {
                for feed in std::mem::take(&mut old.track.feeds) {
                    if !self.tracks[index]
                        .track
                        .feeds
                        .iter()
                        .any(|new| new.id == feed.id)
                    {
                        self.retire_feed(&old.track, feed);
                    }
                }
            }
        }
        self.reload(Vec::new()).await?;
        // Joining changes event ids, so it must outlive a crash.
        self.commit(if joined.is_some() {
            Flush::Final
        } else {
            Flush::Quick
        })
        .await?;
        Ok(true)
    }
}

impl Live {
    pub(super) fn scan(&self, from: ScanCursor) -> Scan {
        let tables = self.readers.iter().map(|(&table, feeds)| ScanTable {
            table,
            history: feeds.iter().any(|&feed| self.routes[feed].feed.history),
            after: feeds
                .iter()
                .map(|&feed| self.track.feeds[feed].after)
                .min()
                .flatten(),
        });
        let (deployment, block) = (
            self.deployment.clone(),
            self.track.position.blocks.delivered,
        );
        Scan {
            deployment,
            tables: tables.collect(),
            block,
            from,
        }
    }

    /// Takes in the feeds of a track that is at the same block of the same deployment.
    fn join(&mut self, other: Self) {
        let mut track = self.track.clone();
        let undone = track
            .position
            .events
            .revert_count
            .max(other.track.position.events.revert_count);
        if other.track.position.wal.lsn > track.position.wal.lsn {
            track.position = other.track.position;
        }
        track.position.events.revert_count = undone;
        let feeds = track.feeds.drain(..).chain(other.track.feeds);
        let mut feeds: Vec<_> = feeds
            .zip(self.routes.drain(..).chain(other.routes))
            .collect();
        feeds.sort_by(|(a, _), (b, _)| a.id.cmp(&b.id));
        let routes;
        (track.feeds, routes) = feeds.into_iter().unzip();
        *self = Self {
            introduced: true,
            ..Self::new(track, self.deployment.clone(), routes)
        };
    }

    fn targets(&self) -> String {
        match self.track.feeds.as_slice() {
            [feed] => feed.target.clone(),
            [first, second] => format!("{} and {}", first.target, second.target),
            feeds => format!("{} feeds", feeds.len()),
        }
    }
}
