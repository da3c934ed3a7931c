//! Handles events, and decides when to commit.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::consent::Loss;
use super::event::{Event, Needs, Retain, Settings, WalRequest};
use super::feeds::Provenance;
use super::load::start_position;
use super::loss::{Gate, ProposedLoad};
use super::older_versions::OlderVersions;
use super::reconcile::Invalid;
use super::report::{Counters, StreamReport};
use super::state::StreamState;
use super::streams::{Goals, StreamSet, former_states};
use super::writer::{SinkWriter, Uncommitted, lower_to};
use crate::checkpoint::Checkpoint;
use crate::interpret::{
    DeploymentTransaction, EntityDeltas, HeadMove, ReloadReason, Transaction, VersionEvent,
};
use crate::model::{ChainVersion, Error, FeedId, Lsn, Result};
use crate::plan::BoundPlan;
use crate::sink::{Feed, Flush, Load, Sink};
use crate::source::{Source, SourceState};
use crate::spill::Sorted;

pub struct Engine {
    source: Arc<dyn Source>,
    writer: SinkWriter,
    streams: StreamSet,
    settings: Settings,
    /// What the next `Continue` begins with.
    due: Due,
    /// The first failure of the source since the last tick.
    source_error: Option<Error>,
    /// All that the gate found when it refused, accepted or not.
    losses: Vec<Loss>,
    reverts: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Due {
    Nothing,
    /// A check of the source.
    Check,
    /// That, and then a durable commit and a probe of the sink.
    Tick,
}

impl Engine {
    /// `claimed` is what [`Sink::claim`] returned.
    pub async fn open(
        source: Arc<dyn Source>,
        sink: Box<dyn Sink>,
        claimed: &Checkpoint,
        plan: BoundPlan,
        settings: Settings,
    ) -> Result<(Self, Needs)> {
        let streams = StreamSet {
            plan,
            running: Vec::new(),
            retired: Vec::new(),
            epoch: claimed.epoch,
            source: settings.source.clone(),
        };
        let mut engine = Self {
            source,
            writer: SinkWriter::new(sink, settings.capabilities, claimed),
            streams,
            settings,
            due: Due::Tick,
            source_error: None,
            losses: Vec::new(),
            reverts: 0,
        };
        engine.reconcile_with(claimed, &[]).await?;
        if engine.settings.recovering {
            let begun = engine
                .streams
                .running
                .iter()
                .filter(|stream| stream.state.is_paused());
            let feeds = Vec::from_iter(begun.flat_map(|stream| stream.feeds.sink_feeds()));
            Error::all(engine.writer.sink.check(&feeds).await)?;
        }
        let needs = engine.needs(true);
        Ok((engine, needs))
    }

    /// After an error the engine can still report, but must handle nothing more.
    pub async fn handle(&mut self, event: Event) -> Result<Needs> {
        let mut busy = true;
        match event {
            Event::Plan(plan) => {
                self.streams.plan = plan;
                self.reconcile(&[]).await?;
            }
            Event::Repair(feeds) => self.repair(&feeds).await?,
            Event::Wal {
                shard,
                transaction,
                reached,
            } => {
                self.read_wal(&shard, transaction.as_deref(), reached)
                    .await?
            }
            Event::WalFailed { shard, error } => {
                for stream in self
                    .streams
                    .running
                    .iter_mut()
                    .filter(|stream| stream.follows_wal_of(&shard))
                {
                    stream.tolerate::<()>(Err(error.clone()))?;
                }
            }
            Event::Tick => (self.due, self.source_error) = (Due::Tick, None),
            Event::Continue => busy = self.work().await?,
            Event::Stop => {
                self.reload_uncertain().await?;
                self.commit(Flush::Final).await?
            }
        }
        Ok(self.needs(busy))
    }

    fn needs(&mut self, busy: bool) -> Needs {
        let (mut wal, mut lsns) = (
            BTreeMap::<_, WalRequest>::new(),
            self.writer.durable_lsns.clone(),
        );
        for stream in &self.streams.running {
            if self.source_error.is_none() {
                self.source_error.clone_from(&stream.source_error);
            }
            let (shard, Some(position)) = (&stream.deployment().shard, stream.state.position())
            else {
                continue;
            };
            let from = position.wal.lsn;
            // A pause can take the position back to where its log was last verified.
            let unverified = stream
                .state
                .follower()
                .and_then(|follower| follower.unverified());
            lower_to(
                &mut lsns,
                shard,
                unverified.map_or(from, |unverified| unverified.from),
            );
            if stream.follows_wal_of(shard) {
                let request = wal.entry(shard.clone()).or_insert(WalRequest {
                    deployments: Vec::new(),
                    from,
                });
                request.deployments.push(stream.feeds.deployment.clone());
                request.from = request.from.min(from);
            }
        }
        // A check may tap tables, and may give a stream a place in the log that it has not now.
        let checks = self.due != Due::Nothing;
        let tables = self
            .streams
            .running
            .iter()
            .map(|stream| (stream.feeds.deployment.clone(), stream.feeds.tables()));
        Needs {
            busy: busy || checks,
            wal,
            retain: if checks {
                Retain::All
            } else {
                Retain::From(lsns)
            },
            tables: checks.then(|| tables.collect()),
            source_error: self.source_error.clone(),
        }
    }

    /// Returns whether there may be more to do. Readers' blocks come first, and then one chunk of a
    /// load, so that a load runs beside live commits.
    async fn work(&mut self) -> Result<bool> {
        self.reload_uncertain().await?;
        let due = std::mem::replace(&mut self.due, Due::Nothing);
        if due != Due::Nothing {
            self.check_source().await?;
        }
        let mut worked = false;
        for index in 0..self.streams.running.len() {
            worked = self.catch_up(index).await? || self.finish_load(index).await?;
            if worked {
                break;
            }
        }
        self.reload_uncertain().await?;
        if self.writer.uncommitted == Uncommitted::Blocks {
            self.commit(Flush::Quick).await?;
        }
        if due == Due::Tick {
            self.tick().await?;
        }
        // A load's readiness can raise another stream's target.
        let more = self
            .streams
            .running
            .iter()
            .any(|stream| stream.needs_tables());
        Ok(self.copy_chunk().await? || worked || more)
    }

    async fn tick(&mut self) -> Result<()> {
        let loading = self.writer.uncommitted == Uncommitted::Load;
        if self.settings.recovering && !self.writer.has_delivered && self.writer.batches.changes > 0
        {
            self.commit(Flush::Final).await?;
        } else if self.writer.tick() {
            self.commit(Flush::Durable).await?;
        }
        // A load's own writes show that the sink is there, and a probe would wait for them.
        if loading {
            Ok(())
        } else {
            self.writer.sink.probe().await
        }
    }

    async fn flush(&mut self) -> Result<()> {
        self.writer.write_batches().await?;
        for stream in &mut self.streams.running {
            stream.verify_wal(&*self.source).await?;
        }
        Ok(())
    }

    async fn commit(&mut self, flush: Flush) -> Result<()> {
        self.flush().await?;
        self.writer.commit(self.streams.checkpoint(), flush).await?;
        for stream in self
            .streams
            .running
            .iter_mut()
            .filter(|stream| stream.serves())
        {
            stream.committed_block = stream
                .state
                .position()
                .map(|position| position.blocks.delivered);
        }
        Ok(())
    }

    /// Some of a sink's steps must not find writes uncommitted. Neither may tapping: it would mend
    /// the publication and so hide a gap in the log that they came from, and a new slot waits for
    /// all open transactions, which are ours too if the sink is on that server.
    async fn commit_writes(&mut self) -> Result<()> {
        match self.writer.uncommitted > Uncommitted::Lsn {
            true => self.commit(Flush::Quick).await,
            false => self.flush().await,
        }
    }

    async fn reconcile(&mut self, invalid: &[(usize, Invalid)]) -> Result<()> {
        self.flush().await?;
        self.reconcile_with(&self.streams.checkpoint(), invalid)
            .await
    }

    async fn reconcile_with(
        &mut self,
        stored: &Checkpoint,
        invalid: &[(usize, Invalid)],
    ) -> Result<()> {
        for feed in self
            .streams
            .reconcile(stored, invalid, self.writer.capabilities())
        {
            self.writer.sink.abandon_load(&feed).await?;
        }
        let now = self.streams.checkpoint();
        if (&now.streams, &now.retired) != (&stored.streams, &stored.retired) {
            self.writer.changed(Uncommitted::Blocks);
        }
        self.due = self.due.max(Due::Check);
        Ok(())
    }

    async fn repair(&mut self, feeds: &BTreeMap<FeedId, u32>) -> Result<()> {
        let mut invalid = Vec::new();
        for (index, stream) in self
            .streams
            .running
            .iter()
            .enumerate()
            .filter(|(_, stream)| stream.serves())
        {
            for feed in stream.feeds.iter().map(|member| &member.record) {
                if feeds.get(&feed.id) >= Some(&feed.epoch) {
                    tracing::info!("repairing {}", feed.target);
                    invalid.push((index, Invalid::Feed(feed.id.clone())));
                }
            }
        }
        if invalid.is_empty() {
            Ok(())
        } else {
            self.reconcile(&invalid).await
        }
    }

    async fn reload_uncertain(&mut self) -> Result<()> {
        let invalid = self.streams.take_uncertain_feeds();
        match invalid.is_empty() {
            true => Ok(()),
            false => self.reconcile(&invalid).await,
        }
    }

    /// Starts the loads that can start, resumes paused streams, and retires those that cannot go on.
    async fn check_source(&mut self) -> Result<()> {
        let mut invalid = Vec::new();
        for index in 0..self.streams.running.len() {
            let stream = &mut self.streams.running[index];
            stream.source_error = None;
            let state = self.source.state(&stream.feeds.deployment).await;
            let Some(state) = stream.tolerate(state)? else {
                continue;
            };
            stream.observed.clone_from(&state);
            match (&mut stream.state, state) {
                (StreamState::Rejected, _) => {}
                (StreamState::Waiting { .. }, None) => {
                    stream.state = StreamState::Waiting { inherited: None };
                    stream.wait(format!(
                        "deployment {} was removed; the sink keeps its data",
                        stream.deployment().hash
                    ));
                }
                (StreamState::Waiting { .. }, Some(state)) => {
                    invalid.extend(self.start_load(index, &state).await?)
                }
                (_, None) => invalid.push((index, Invalid::Position(ReloadReason::Removed))),
                (_, Some(state)) => {
                    if stream.state.is_paused() {
                        self.commit_writes().await?;
                    }
                    let (stream, bytes) = (
                        &mut self.streams.running[index],
                        self.settings.catch_up_bytes,
                    );
                    let found = stream
                        .check(&state, &*self.source, &mut self.writer, bytes)
                        .await?;
                    invalid.extend(found.into_iter().map(|cause| (index, cause)));
                }
            }
        }
        if !invalid.is_empty() {
            self.reconcile(&invalid).await?;
        }
        self.evict_former_feeds().await
    }

    /// Asks the gate, and fails unless the user has accepted all that it finds.
    async fn pass_gate<T>(&mut self, ask: impl FnOnce(&Gate<'_>) -> (Vec<Loss>, T)) -> Result<T> {
        let (checkpoint, plan) = (self.streams.checkpoint(), &self.streams.plan);
        let leaving = checkpoint.retired.iter().filter(|old| {
            old.feed.history_from.is_some()
                && plan.has_target(&old.feed.target)
                && !plan.has_feed(&old.feed.id)
        });
        let former =
            former_states(&*self.source, leaving.map(|old| &old.deployment).collect()).await?;
        let (losses, answer) = ask(&Gate {
            checkpoint: &checkpoint,
            plan,
            capabilities: self.writer.capabilities(),
            former: &former,
        });
        self.settings
            .consent
            .check(&losses)
            .inspect_err(|_| self.losses = losses)
            .map(|()| answer)
    }

    /// Returns the feeds of an old version whose rows the load now overwrites.
    async fn start_load(
        &mut self,
        index: usize,
        state: &SourceState,
    ) -> Result<Vec<(usize, Invalid)>> {
        let (stream, staged) = (
            &self.streams.running[index],
            self.writer.capabilities().stages,
        );
        let (pending, binding) = (self.streams.is_pending(stream), stream.binding());
        let required = self.streams.block_to_reach(stream).filter(|_| !staged);
        let overwritten = self.streams.predecessor(stream).filter(|_| !staged);
        if !self.streams.running[index].may_start(state, required)? {
            return Ok(Vec::new());
        }
        self.commit_writes().await?;
        let stream = &mut self.streams.running[index];
        let mut start = None;
        if stream.fits(&mut *self.writer.sink, pending).await? {
            start = stream.take_snapshot_point(&*self.source).await?;
        }
        let Some((point, coverage)) = start else {
            return Ok(Vec::new());
        };
        if !stream.may_start(&point.state, required)? {
            return Ok(Vec::new());
        }
        for (mapping, record) in stream.feeds.iter_mut() {
            record.incarnation = self.writer.prepare(&mapping.feed).await?;
            // Rows that went with their target are no longer there to be kept, or to be lost.
            let rows = &record.incarnation.rows;
            self.streams
                .retired
                .retain(|old| old.feed.id != record.id || old.feed.incarnation.rows == *rows);
        }

        let inherited = stream.state.position().cloned();
        let (position, began) = self
            .pass_gate(|gate| {
                let (position, continues) =
                    start_position(gate, &binding, inherited.as_ref(), &point, &coverage);
                let load =
                    ProposedLoad::new(&binding, &position, &point.state, point.state.pruned_to());
                // A pending version replaces nothing yet, and is asked again when it does.
                let losses = if pending {
                    Vec::new()
                } else {
                    gate.before_load(&load, continues)
                };
                let began = binding
                    .mappings
                    .iter()
                    .map(|mapping| gate.checkpoint.held(&mapping.feed.id)?.feed.after);
                (losses, (position, Vec::from_iter(began)))
            })
            .await?;

        // The clock keeps epochs rising even when the checkpoint is lost or restored.
        self.streams.epoch = (self.streams.epoch + 1).max((point.state.unix_millis / 1000) as u32);
        let (stream, block) = (&mut self.streams.running[index], position.blocks.delivered);
        for ((mapping, record), began) in stream.feeds.iter_mut().zip(began) {
            record.epoch = self.streams.epoch;
            record.after = mapping
                .start_at_latest
                .then(|| began.map_or(block, |began| began.min(block)));
        }
        stream
            .begin_copy(position, &*self.source, &mut *self.writer.sink)
            .await?;
        // The epoch is part of every event id, so it must outlive a crash.
        self.writer.changed(Uncommitted::Load);
        self.commit(Flush::Final).await?;

        let old = overwritten.map(|old| (old, &self.streams.running[old]));
        let old = old.filter(|(_, old)| *old.deployment() != binding.deployment.key);
        let feeds = old
            .iter()
            .flat_map(|(index, old)| old.feeds.iter().map(|member| (*index, &member.record.id)));
        Ok(feeds
            .map(|(index, id)| (index, Invalid::Feed(id.clone())))
            .collect())
    }

    async fn copy_chunk(&mut self) -> Result<bool> {
        let Some(index) = self
            .streams
            .running
            .iter()
            .position(|stream| stream.state.is_copying())
        else {
            return Ok(false);
        };
        if let Some(last) = self.streams.running[index]
            .copy_chunk(&mut self.writer)
            .await?
        {
            self.commit_writes().await?;
            self.streams.running[index]
                .end_copy(&last, &mut self.writer)
                .await?;
            // Without transactions, a crash could else repeat a part of the copy after the replay's changes.
            self.commit(if self.writer.capabilities().atomic {
                Flush::Quick
            } else {
                Flush::Final
            })
            .await?;
            self.due = self.due.max(Due::Check);
        } else if self.writer.wants_commit() {
            self.commit(Flush::Quick).await?;
        }
        Ok(true)
    }

    /// Lets a load replace the sink's rows, if it is ready. Returns whether it did.
    async fn finish_load(&mut self, index: usize) -> Result<bool> {
        if !self.streams.is_ready(index) {
            return Ok(false);
        }
        self.commit_writes().await?;
        let stream = &self.streams.running[index];
        let (
            StreamState::Replaying {
                follower, pruned, ..
            },
            Some(state),
        ) = (&stream.state, &stream.observed)
        else {
            return Ok(false);
        };
        let (binding, load) = (stream.binding(), stream.load());
        let proposed = ProposedLoad::new(&binding, &follower.position, state, *pruned);
        let replacements = self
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
        for (mapping, replacement) in binding.mappings.iter().zip(&replacements) {
            self.evict(&mapping.feed, &load).await?;
            let (keep, dropped) = (replacement.keep, &replacement.dropped_fields);
            self.writer
                .sink
                .finish_load(&mapping.feed, &load, keep, dropped)
                .await?;
        }
        for ((_, record), replacement) in self.streams.running[index]
            .feeds
            .iter_mut()
            .zip(replacements)
        {
            record.history_from = replacement.history_from;
            if let Some(block) = record.history_from.filter(|_| replacement.history_is_cut) {
                let (subgraph, target) = (&binding.key.subgraph, &record.target);
                tracing::warn!(
                    "{subgraph}: the source has pruned older versions, so the history in {target} begins at block {block}"
                );
            }
        }
        let joined = self.streams.promote(index);
        self.reconcile(&[]).await?;
        self.writer.changed(Uncommitted::Blocks);
        // Joining changes event ids, so it must outlive a crash.
        self.commit(if joined { Flush::Final } else { Flush::Quick })
            .await?;
        Ok(true)
    }

    /// Removes the rows of feeds that have left this feed's target. The gate has been asked.
    async fn evict(&mut self, feed: &Arc<Feed>, load: &Load) -> Result<()> {
        while let Some(gone) = self.streams.take_former_feed(&feed.target) {
            tracing::info!("removing the rows of a former feed from {}", feed.target);
            // A feed that was itself still loading may be younger than the one that evicts it.
            let epoch = load.epoch.max(gone.feed.epoch + 1);
            self.streams.epoch = self.streams.epoch.max(epoch);
            self.writer
                .sink
                .evict(feed, &gone.feed.id, &Load { epoch, ..*load })
                .await?;
            self.writer.changed(Uncommitted::Blocks);
        }
        Ok(())
    }

    async fn evict_former_feeds(&mut self) -> Result<()> {
        while let Some((index, target)) = self.streams.next_eviction() {
            let stream = &self.streams.running[index];
            let (binding, block) = (stream.binding(), stream.load().block);
            self.pass_gate(|gate| (gate.before_eviction(&binding), ()))
                .await?;
            self.streams.epoch += 1;
            self.commit(Flush::Quick).await?;
            let load = Load {
                epoch: self.streams.epoch,
                block,
            };
            for mapping in binding
                .mappings
                .iter()
                .filter(|mapping| mapping.feed.target == target)
            {
                self.evict(&mapping.feed, &load).await?;
            }
        }
        Ok(())
    }

    /// Delivers one read of the tables, if the stream needs one. Returns whether it did anything.
    async fn catch_up(&mut self, index: usize) -> Result<bool> {
        let stream = &mut self.streams.running[index];
        if !stream.needs_tables() {
            return Ok(false);
        }
        let blocks = stream
            .read_blocks(&*self.source, self.writer.capabilities())
            .await?;
        if let Some(blocks) = &blocks {
            let from = Provenance {
                reverted_to: None,
                chain_version: blocks.state.chain_version().unwrap_or_default(),
                xid: blocks.state.xid,
                unix_millis: blocks.state.unix_millis,
                net: &blocks.net,
            };
            self.deliver(index, &blocks.events, from).await?;
        }
        let stream = &mut self.streams.running[index];
        self.writer.changed(stream.urgency());
        if stream.state.is_paused() && stream.source_error.is_none() {
            self.due = self.due.max(Due::Check);
        }
        let skipped = stream.state.follower_mut().map_or(0, |follower| {
            blocks.inspect(|blocks| follower.blocks_delivered(blocks.through));
            follower.end_catch_up()
        });
        if skipped > self.settings.catch_up_bytes {
            // Once this is durable, the slot can skip the backlog instead of decoding it.
            self.commit(Flush::Durable).await?;
        }
        Ok(true)
    }

    async fn read_wal(
        &mut self,
        shard: &str,
        transaction: Option<&Transaction>,
        reached: Lsn,
    ) -> Result<()> {
        let mut invalid = Vec::new();
        for index in 0..self.streams.running.len() {
            let stream = &self.streams.running[index];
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
                && let Some(reason) = self.apply(index, own, transaction).await?
            {
                invalid.push((index, Invalid::Position(reason)));
            } else if let Some(follower) = self.streams.running[index].state.follower_mut() {
                follower.rely_on_wal(false);
                follower.position.wal.lsn = reached;
                self.writer.changed(Uncommitted::Lsn);
            }
        }
        if !invalid.is_empty() {
            self.reconcile(&invalid).await?;
        } else if self.writer.wants_commit() {
            self.commit(Flush::Quick).await?;
        }
        Ok(())
    }

    /// Returns why the stream cannot follow the transaction, if so.
    async fn apply(
        &mut self,
        index: usize,
        own: &DeploymentTransaction,
        transaction: &Transaction,
    ) -> Result<Option<ReloadReason>> {
        let stream = &mut self.streams.running[index];
        let (loading, atomic) = (!stream.serves(), self.writer.capabilities().atomic);
        let (Some(follower), Some(server)) = (stream.state.follower_mut(), &stream.observed) else {
            return Ok(None);
        };
        let (withheld, delivered) = (follower.withholds(), follower.position.delivered());
        let (head, reorgs, reverted_to) = match own.head_move(&follower.position) {
            HeadMove::Nothing => return Ok(None),
            HeadMove::Lost(reason) => return Ok(Some(reason)),
            HeadMove::Revert { to, .. } if !follower.can_revert_to(to.block, loading, atomic) => {
                return Ok(Some(ReloadReason::Unexplained(
                    "a reorg went deeper than `confirmations`, or below a load",
                )));
            }
            HeadMove::Forward(head) => (head, delivered.reorgs, None),
            HeadMove::Revert { to, reorgs } => (to.clone(), reorgs, Some(to.block)),
        };
        // Its log continues the position, which vouches for the server.
        follower.position.server.postmaster_start = server.postmaster_start;
        follower.rely_on_wal(true);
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
            self.deliver(index, &own.events, from).await?;
            self.reverts += u64::from(reverted_to.is_some());
        }
        let stream = &mut self.streams.running[index];
        self.writer.changed(stream.urgency());
        stream.move_head(
            head,
            reverted_to.map(|_| reorgs),
            withheld,
            transaction.unix_millis,
        );
        Ok(None)
    }

    /// Sends the changes that the events hold for this stream. If the sink wants commits on the way,
    /// they fall between blocks, or in a revert record how many of its entities are done.
    async fn deliver(
        &mut self,
        index: usize,
        events: &Sorted<VersionEvent>,
        from: Provenance<'_>,
    ) -> Result<()> {
        let stream = &self.streams.running[index];
        let start = stream.state.position().cloned().unwrap_or_default();
        let (numbering, reverts) = (
            (stream.state.stage(), start.events.revert_count),
            from.reverted_to.is_some(),
        );
        let mut older =
            OlderVersions::new(self.source.clone(), &stream.feeds, &start, events, from);
        let mut deltas = EntityDeltas::new(events.iter(), start.blocks.delivered);
        let (mut block, mut done) = (start.blocks.delivered, 0);
        while let Some(delta) = deltas.next_delta()? {
            if self.writer.wants_commit() && (reverts || delta.block > block) {
                match self.streams.running[index].state.position_mut() {
                    Some(position) if reverts => {
                        position.events.partial = start.events.partial.max(done)
                    }
                    Some(position) => position.blocks.delivered = block,
                    None => {}
                }
                self.commit(Flush::Quick).await?;
            }
            // Counting other streams' tables too keeps the count right when this one's feeds change.
            (block, done) = (delta.block, done + 1);
            if !reverts || done > start.events.partial {
                let latest = older.latest(&delta, done).await?;
                let feeds = &self.streams.running[index].feeds;
                feeds.push_delta(
                    (&delta, latest.as_ref()),
                    from,
                    numbering,
                    &mut self.writer.batches,
                )?;
            }
            if self.writer.batches.is_full() {
                self.writer.write_batches().await?;
            }
        }
        self.streams.running[index]
            .uncertain_tables
            .append(&mut older.uncertain);
        Ok(())
    }

    /// As it would be committed now.
    pub fn checkpoint(&self) -> Checkpoint {
        self.streams.checkpoint()
    }

    /// Whether every stream has delivered all that it can of the source as it was when first asked.
    /// `goals` remembers those states.
    pub fn has_delivered(&self, goals: &mut Goals) -> bool {
        self.streams.has_delivered(goals) && self.due == Due::Nothing
    }

    /// Whether the sink has shown that it works: it has stored changes for good, or none are waiting.
    pub fn is_delivering(&self) -> bool {
        self.writer.has_delivered
            || self.writer.batches.changes == 0 && self.has_delivered(&mut Goals::new())
    }

    /// Whether some stream's place in the log stands still because it reads the tables.
    pub fn is_loading(&self) -> bool {
        self.streams
            .running
            .iter()
            .any(|stream| match &stream.state {
                StreamState::Waiting { .. } | StreamState::Rejected => false,
                StreamState::Copying(_) => true,
                StreamState::Replaying { follower, .. } => {
                    !stream.state.is_exact() || follower.is_catching_up()
                }
                StreamState::Streaming(follower) => follower.is_catching_up(),
            })
    }

    pub fn losses(&self) -> &[Loss] {
        &self.losses
    }

    pub fn counters(&self) -> Counters {
        Counters {
            changes: self.writer.batches.changes,
            reverts: self.reverts,
            advances: self.writer.advances,
        }
    }

    pub fn report(&self) -> Vec<StreamReport> {
        self.streams
            .running
            .iter()
            .map(|stream| stream.report())
            .collect()
    }
}
