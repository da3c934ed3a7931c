//! One subgraph's feeds at one position, and the transitions of its load.

use std::collections::BTreeSet;

use futures_util::{StreamExt, stream};

use super::feeds::{FeedSet, Member};
use super::follower::Follower;
use super::load::TableCopy;
use super::recent_reverts::RecentReverts;
use super::reconcile::Invalid;
use super::state::StreamState;
use super::writer::{SinkWriter, Uncommitted};
use crate::checkpoint::StreamRecord;
use crate::model::{
    Block, ChainVersion, DeploymentKey, Error, Position, Result, ScanCursor, StreamKey,
};
use crate::plan::Binding;
use crate::sink::{Load, LoadStep, Sink};
use crate::source::{SnapshotPoint, Source, SourceState, WalCoverage};

pub struct SubgraphStream {
    pub key: StreamKey,
    pub feeds: FeedSet,
    pub state: StreamState,
    /// Whether the sink has been told of the feeds on this connection.
    pub prepared: bool,
    /// What the sink is doing for it in the background. It stays paused until that is done.
    pub awaited: Option<LoadStep>,
    /// The deployment at the last check.
    pub observed: Option<SourceState>,
    /// A passing failure of the source, which has paused the stream since the last check began.
    pub source_error: Option<Error>,
    /// The block that readers see.
    pub committed_block: Option<Block>,
    /// What it waits for, in words.
    pub waiting: Option<String>,
    /// The tables whose latest state may lack an entity. See `older_versions`.
    pub uncertain_tables: BTreeSet<usize>,
    /// Whether a result of its load waits for another subgraph's.
    pub awaits_input: bool,
    pub loaded_rows: u64,
    pub recent_reverts: RecentReverts,
}

impl SubgraphStream {
    /// The binding has the record's feeds, in their order.
    pub fn paused(record: StreamRecord, binding: Binding) -> Self {
        let state = StreamState::paused(&record);
        let committed_block = record.serves().then_some(record.position.blocks.delivered);
        let members = binding.mappings.into_iter().zip(record.feeds);
        let members = members.map(|(mapping, record)| Member { mapping, record });
        Self {
            key: record.key,
            feeds: FeedSet::new(binding.deployment, members),
            state,
            prepared: false,
            awaited: None,
            observed: None,
            source_error: None,
            committed_block,
            waiting: None,
            uncertain_tables: BTreeSet::new(),
            awaits_input: false,
            loaded_rows: 0,
            recent_reverts: RecentReverts::default(),
        }
    }

    pub fn deployment(&self) -> &DeploymentKey {
        &self.feeds.deployment.key
    }

    pub fn serves(&self) -> bool {
        matches!(self.state, StreamState::Streaming(_))
    }

    pub fn record(&self) -> StreamRecord {
        StreamRecord {
            key: self.key.clone(),
            deployment: self.deployment().clone(),
            phase: self.state.phase(),
            position: self.state.verified_position(),
            feeds: self
                .feeds
                .iter()
                .map(|member| member.record.clone())
                .collect(),
        }
    }

    pub fn binding(&self) -> Binding {
        Binding {
            key: self.key.clone(),
            deployment: self.feeds.deployment.clone(),
            mappings: self
                .feeds
                .iter()
                .map(|member| member.mapping.clone())
                .collect(),
        }
    }

    /// How soon its changes should be committed.
    pub fn urgency(&self) -> Uncommitted {
        if self.serves() {
            Uncommitted::Blocks
        } else {
            Uncommitted::Load
        }
    }

    pub fn load(&self) -> Load {
        let epochs = self.feeds.iter().map(|member| member.record.epoch);
        Load {
            epoch: epochs.max().unwrap_or_default(),
            block: self
                .state
                .position()
                .map_or(0, |position| position.blocks.delivered),
        }
    }

    /// Takes note of the deployment's state. If no revert lies between the sink and that, none that is
    /// to come can touch what has been pruned by now.
    pub fn observe(&mut self, state: Option<&SourceState>) {
        self.observed = state.cloned();
        let (StreamState::Streaming(Follower { position, .. }), Some(state)) = (&self.state, state)
        else {
            return;
        };
        if state.pruned
            && state.reorgs == position.wal.reorgs
            && state.postmaster_start == position.server.postmaster_start
        {
            for (mapping, record) in self.feeds.iter_mut() {
                record.settled = (!mapping.immutable).then_some(state.revert_floor);
            }
        }
    }

    /// A source that fails for now pauses only the streams that need it.
    pub fn tolerate<T>(&mut self, result: Result<T>) -> Result<Option<T>> {
        match result.map_err(Error::in_source) {
            Err(error) if error.is_transient() => {
                self.state.pause();
                self.source_error = Some(error);
                Ok(None)
            }
            other => other.map(Some),
        }
    }

    pub fn wait(&mut self, reason: String) {
        if self.waiting.is_none() {
            tracing::info!("{}: {reason}", self.feeds.label());
        }
        self.waiting = Some(reason);
    }

    /// Says what it waits for, if `block` is below that of the version that it replaces.
    pub fn has_reached(&mut self, block: Block, required: Option<Block>) -> bool {
        let Some(required) = required.filter(|required| block < *required) else {
            return true;
        };
        let hash = &self.deployment().hash;
        self.wait(format!(
            "keeping the old data until deployment {hash} (now at block {block}) reaches block {required}"
        ));
        false
    }

    /// Whether a load could begin at this state of the source.
    pub fn may_start(&mut self, state: &SourceState, required: Option<Block>) -> Result<bool> {
        state.allows(&self.key)?;
        let (confirmations, hash) = (self.key.confirmations, &self.deployment().hash);
        match state.head.as_ref().map(|head| head.block.saturating_sub_unsigned(confirmations)) {
            None => self.wait(format!(
                "waiting for deployment {hash} to have a head: it is being grafted or copied, or has indexed no block yet"
            )),
            Some(block) if confirmations > 0 && block < state.earliest => {
                self.wait(format!("waiting for its first block to have {confirmations} confirmations"))
            }
            Some(block) => return Ok(self.has_reached(block, required)),
        }
        Ok(false)
    }

    /// Whether the sink can take the feeds. If not, a pending version becomes `Rejected`.
    pub async fn fits(&mut self, sink: &mut dyn Sink, pending: bool) -> Result<bool> {
        match sink
            .check(&self.feeds.sink_feeds())
            .await
            .into_iter()
            .next()
        {
            None => Ok(true),
            Some(error) if pending && !error.is_transient() => {
                (self.state, self.waiting) = (StreamState::Rejected, None);
                self.wait(format!(
                    "its pending version cannot be loaded: {}",
                    error.message
                ));
                Ok(false)
            }
            Some(error) => Err(error),
        }
    }

    pub async fn tap(&mut self, source: &dyn Source) -> Result<Option<WalCoverage>> {
        let coverage = source
            .tap(&self.feeds.deployment, &self.feeds.tables())
            .await;
        self.tolerate(coverage)
    }

    /// Makes the log carry the tables, and then finds a state that it continues from.
    pub async fn take_snapshot_point(
        &mut self,
        source: &dyn Source,
    ) -> Result<Option<(SnapshotPoint, WalCoverage)>> {
        let Some(coverage) = self.tap(source).await? else {
            return Ok(None);
        };
        let point = source.snapshot_point(&self.feeds.deployment).await;
        Ok(self.tolerate(point)?.map(|point| (point, coverage)))
    }

    /// From `Waiting` to `Copying`. The feeds have been prepared, and have the load's epoch.
    pub async fn begin_copy(
        &mut self,
        position: Position,
        source: &dyn Source,
        sink: &mut dyn Sink,
    ) -> Result<()> {
        let (label, block) = (self.feeds.label(), position.blocks.delivered);
        tracing::info!("{label}: loading {} at block {block}", self.feeds.targets());
        self.state = StreamState::Copying(TableCopy::paused(position, ScanCursor::START));
        sink.begin_load(&self.feeds.sink_feeds(), &self.load(), false)
            .await?;
        (self.prepared, self.waiting) = (true, None);
        self.resume_copy(source);
        Ok(())
    }

    pub fn resume_copy(&mut self, source: &dyn Source) {
        if let StreamState::Copying(copy) = &mut self.state {
            let scan = self.feeds.scan(copy.position.blocks.delivered, copy.cursor);
            let is_done = copy.cursor.table >= scan.tables.len();
            copy.last_state = self.observed.clone().filter(|_| is_done);
            copy.chunks = Some(if is_done {
                stream::empty().boxed()
            } else {
                source.scan(scan)
            });
        }
    }

    pub async fn copy_chunk(&mut self, writer: &mut SinkWriter) -> Result<()> {
        let StreamState::Copying(copy) = &mut self.state else {
            return Ok(());
        };
        let chunk = match copy.next_chunk().await {
            Ok(chunk) => chunk,
            Err(error) => return self.tolerate::<()>(Err(error)).map(drop),
        };
        let (block, sink) = (copy.position.blocks.delivered, &mut *writer.sink);
        self.feeds
            .write_chunk(&chunk, block, &mut writer.batches, sink)
            .await?;
        self.loaded_rows += chunk.versions.len() as u64;
        writer.changed(Uncommitted::Load);
        if chunk.next.table >= self.feeds.tables().len() {
            (copy.chunks, copy.last_state) = (Some(stream::empty().boxed()), Some(chunk.state));
        }
        Ok(())
    }

    /// From `Copying` to `Replaying`.
    pub async fn end_copy(&mut self, writer: &mut SinkWriter) -> Result<()> {
        writer
            .sink
            .end_copy(&self.feeds.sink_feeds(), &self.load())
            .await?;
        if let StreamState::Copying(copy) = &self.state
            && let Some(last) = &copy.last_state
        {
            let (until, pruned) = copy.replay_bounds(last);
            let follower = Follower::paused(copy.position.clone(), self.key.confirmations, false);
            self.state = StreamState::Replaying {
                follower,
                until,
                pruned,
            };
        }
        writer.changed(Uncommitted::Load);
        Ok(())
    }

    /// From `Replaying` to `Streaming`, once the sink has replaced its rows. It takes in the feeds
    /// that were already served from the same deployment, which are at the same block.
    pub fn begin_streaming(&mut self, joined: Option<Self>) {
        let waiting = StreamState::Waiting { inherited: None };
        let (StreamState::Replaying { mut follower, .. } | StreamState::Streaming(mut follower)) =
            std::mem::replace(&mut self.state, waiting)
        else {
            return;
        };
        let (label, targets) = (self.feeds.label(), self.feeds.targets());
        tracing::info!("{label}: loaded {targets}; streaming");
        if let Some(Self {
            feeds,
            state: StreamState::Streaming(other),
            ..
        }) = joined
        {
            let (own, other) = (follower.position, other.position);
            let revert_count = own.events.revert_count.max(other.events.revert_count);
            let mut position = if other.wal.lsn > own.wal.lsn {
                other
            } else {
                own
            };
            position.events.revert_count = revert_count;
            follower = Follower::paused(position, self.key.confirmations, true);
            let members = self.feeds.iter().chain(feeds.iter()).cloned();
            self.feeds = FeedSet::new(feeds.deployment.clone(), members);
        }
        (self.state, self.waiting) = (StreamState::Streaming(follower), None);
    }

    /// Tells the sink of a stored stream's feeds, and finds those whose targets have been replaced.
    pub async fn prepare_sink(&mut self, writer: &mut SinkWriter) -> Result<Vec<Invalid>> {
        if self.prepared {
            return Ok(Vec::new());
        }
        let (feeds, mut invalid) = (self.feeds.sink_feeds(), Vec::new());
        let incarnations = writer.prepare(&feeds).await?;
        for (Member { record, .. }, now) in self.feeds.iter().zip(incarnations) {
            if now != record.incarnation {
                let target = &record.target;
                tracing::warn!("{target} was dropped or replaced, or its rows were changed");
                invalid.push(Invalid::Feed(record.id.clone()));
            }
        }
        let resumes = invalid.is_empty() && !self.serves();
        if resumes && !writer.sink.begin_load(&feeds, &self.load(), true).await? {
            let label = self.feeds.label();
            tracing::warn!("{label}: reloading, because the sink cannot resume its load");
            invalid.extend(feeds.first().map(|feed| Invalid::Feed(feed.id.clone())));
        }
        self.prepared = invalid.is_empty();
        Ok(invalid)
    }

    /// Before its position passes the revert.
    pub fn note_revert(&mut self, to: ChainVersion) {
        if let Some(position) = self.state.position() {
            self.feeds.note_revert(position.delivered(), to);
        }
        self.recent_reverts.push(to);
    }

    pub fn follows_wal_of(&self, shard: &str) -> bool {
        self.deployment().shard == shard && self.state.follower().is_some_and(Follower::follows_wal)
    }

    pub fn needs_tables(&self) -> bool {
        let both = self.state.follower().zip(self.observed.as_ref());
        both.is_some_and(|(follower, state)| follower.needs_tables(state))
    }
}
