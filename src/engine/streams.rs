//! All of a destination's streams, and what they must know of each other.

use std::collections::{BTreeMap, HashSet};

use super::feeds::Member;
use super::loss::{SourceStates, former_feeds};
use super::reconcile::{Invalid, reconcile};
use super::state::StreamState;
use super::stream::SubgraphStream;
use crate::checkpoint::{Checkpoint, RetiredFeed, SourceId};
use crate::interpret::ReloadReason;
use crate::model::{Block, ChainVersion, Deployment, DeploymentKey, FeedId, Result, StreamKey};
use crate::plan::BoundPlan;
use crate::sink::Capabilities;
use crate::source::Source;

/// For each stream's key and deployment, the state that the source first had.
pub type Goals = BTreeMap<(StreamKey, i32), ChainVersion>;

/// The checkpoint, alive.
pub struct StreamSet {
    pub plan: BoundPlan,
    pub running: Vec<SubgraphStream>,
    pub retired: Vec<RetiredFeed>,
    /// The epoch of the latest load.
    pub epoch: u32,
    pub source: SourceId,
    /// Where each unfinished load began that had to leave out pruned blocks. See `gap`.
    pub began_after_pruning: BTreeMap<StreamKey, Block>,
}

impl StreamSet {
    /// Without its sequence, which a commit gives it.
    pub fn checkpoint(&self) -> Checkpoint {
        Checkpoint {
            sequence: 0,
            epoch: self.epoch,
            source: Some(self.source.clone()),
            streams: self.running.iter().map(SubgraphStream::record).collect(),
            retired: self.retired.clone(),
            state_token: None,
        }
    }

    /// Becomes what [`reconcile`] makes of `stored`. A stream that comes out as it went in runs on
    /// undisturbed. Returns the feeds whose loads are abandoned.
    pub fn reconcile(
        &mut self,
        stored: &Checkpoint,
        invalid: &[(usize, Invalid)],
        capabilities: Capabilities,
    ) -> Vec<FeedId> {
        for (index, cause) in invalid {
            let reason = match cause {
                Invalid::Position(ReloadReason::Truncated) => "its tables were truncated",
                Invalid::Position(ReloadReason::Unexplained(reason)) => reason,
                Invalid::Position(ReloadReason::Removed) | Invalid::Feed(_) => continue,
            };
            let label = self.running.get(*index).map(|stream| stream.feeds.label());
            let label = label.unwrap_or_else(|| stored.streams[*index].key.subgraph.clone());
            tracing::warn!("{label}: reloading, because {reason}");
        }
        let next = reconcile(&self.plan, stored, invalid, capabilities);
        let name =
            |stream: &SubgraphStream| (stream.key.clone(), stream.deployment().id, stream.serves());
        let mut earlier = BTreeMap::from_iter(self.running.drain(..).map(|old| (name(&old), old)));
        for (record, binding) in next.streams {
            let new = SubgraphStream::paused(record, binding);
            let same = earlier.remove(&name(&new)).filter(|old| {
                old.record() == new.record() && old.feeds.sink_feeds() == new.feeds.sink_feeds()
            });
            let mut stream = same.unwrap_or(new);
            if matches!(stream.state, StreamState::Rejected) && !self.is_pending(&stream) {
                (stream.state, stream.waiting) = (StreamState::Waiting { inherited: None }, None);
            }
            self.running.push(stream);
        }
        self.retired = next.retired;
        next.abandoned
    }

    /// The inputs of the results among these feeds, so that a repair reads the source again and does
    /// not trust the state.
    pub fn inputs_of(&self, invalid: &[(usize, Invalid)]) -> Vec<(usize, Invalid)> {
        let roles = invalid.iter().filter_map(|(index, cause)| {
            let is_named = |it: &&Member| matches!(cause, Invalid::Feed(id) if *id == it.record.id);
            Some(
                &self.running[*index]
                    .feeds
                    .iter()
                    .find(is_named)?
                    .mapping
                    .role,
            )
        });
        let roles = Vec::from_iter(roles.filter(|role| role.query().is_some()));
        let mut inputs = Vec::new();
        for (index, stream) in self
            .running
            .iter()
            .enumerate()
            .filter(|(_, it)| it.serves())
        {
            let is_read = |it: &&Member| roles.iter().any(|role| role.reads(&it.mapping.role));
            let read = stream.feeds.iter().filter(is_read);
            inputs.extend(read.map(|it| (index, Invalid::Feed(it.record.id.clone()))));
        }
        inputs
    }

    pub fn take_uncertain_feeds(&mut self) -> Vec<(usize, Invalid)> {
        let mut invalid = Vec::new();
        for (index, stream) in self.running.iter_mut().enumerate() {
            for table in std::mem::take(&mut stream.uncertain_tables) {
                let feeds = stream
                    .feeds
                    .reading(table)
                    .map(|member| &member.mapping.feed);
                let feeds = feeds.filter(|feed| !feed.history);
                invalid.extend(feeds.map(|feed| (index, Invalid::Feed(feed.id.clone()))));
            }
        }
        invalid
    }

    /// Whether the stream loads a version ahead of its becoming current.
    pub fn is_pending(&self, stream: &SubgraphStream) -> bool {
        !stream.serves() && !self.plan.is_current(&stream.key, stream.deployment())
    }

    /// The stream that serves the subgraph which this one loads.
    pub fn predecessor(&self, load: &SubgraphStream) -> Option<usize> {
        self.running
            .iter()
            .position(|old| old.serves() && old.key == load.key)
    }

    /// The block of the deployment that this load replaces, which it must reach first.
    pub fn block_to_reach(&self, load: &SubgraphStream) -> Option<Block> {
        let serving = self.predecessor(load).map(|index| &self.running[index]);
        let serving = serving
            .and_then(|old| Some((old.deployment(), old.state.position()?.blocks.delivered)));
        let reloaded =
            |old: &&RetiredFeed| load.feeds.iter().any(|new| new.record.id == old.feed.id);
        let retired = self.retired.iter().filter(reloaded);
        let retired = retired.filter_map(|old| Some((&old.deployment, old.exact_at?.block)));
        let new = load.deployment();
        let replaced = serving.into_iter().chain(retired);
        let replaced = replaced.filter(|(old, _)| *old != new && old.network == new.network);
        replaced.map(|(_, block)| block).max()
    }

    /// Whether the stream is a load that may replace the sink's rows now.
    pub fn is_ready(&mut self, index: usize) -> bool {
        let load = &self.running[index];
        let StreamState::Replaying { follower, .. } = &load.state else {
            return false;
        };
        let position = &follower.position;
        let exact = load.state.is_exact() && follower.is_current() && position.events.partial == 0;
        if !exact || self.is_pending(load) {
            return false;
        }
        let (at, blocks, required) = (
            position.chain_version(),
            position.blocks,
            self.block_to_reach(load),
        );
        let joins = self
            .predecessor(load)
            .filter(|old| self.running[*old].deployment() == load.deployment());
        if !self.running[index].has_reached(blocks.delivered, required) {
            return false;
        }
        let Some(other) = joins.and_then(|old| self.running[old].state.follower_mut()) else {
            return true;
        };
        if other.position.chain_version() != at {
            return false;
        }
        // Under `confirmations` the two may have seen different highest heads, and would never meet.
        let target = other.position.blocks.target.max(blocks.target);
        other.position.blocks.target = target;
        let level = other.is_current()
            && other.position.blocks == blocks
            && other.position.events.partial == 0;
        if let Some(own) = self.running[index].state.position_mut() {
            own.blocks.target = target;
        }
        level
    }

    /// Lets a load whose rows have replaced the sink's serve. Returns whether it joined other feeds.
    pub fn promote(&mut self, mut index: usize) -> bool {
        let old = self.predecessor(&self.running[index]).map(|old| {
            index -= usize::from(old < index);
            self.running.remove(old)
        });
        let new = &mut self.running[index];
        self.began_after_pruning.remove(&new.key);
        let is_loaded = |id: &FeedId| new.feeds.iter().any(|member| member.record.id == *id);
        self.retired.retain(|old| !is_loaded(&old.feed.id));
        if let Some(old) = old
            .as_ref()
            .filter(|old| old.deployment() != new.deployment())
        {
            let old = old.record();
            let left = old.feeds.iter().filter(|feed| !is_loaded(&feed.id));
            self.retired.extend(left.map(|feed| old.retire(feed)));
        }
        let joined = old.filter(|old| old.deployment() == new.deployment());
        let joins = joined.is_some();
        new.begin_streaming(joined);
        joins
    }

    /// Removes the record of a feed that has left this target, so that its rows can be removed.
    pub fn take_former_feed(&mut self, target: &str) -> Option<RetiredFeed> {
        let old = former_feeds(&self.retired, &self.plan).find(|old| old.feed.target == target);
        let old = old?.clone();
        self.retired.retain(|other| *other != old);
        Some(old)
    }

    /// Each target that has former feeds' rows and no load that will replace them, with a stream that
    /// serves it.
    pub fn evictions(&self) -> BTreeMap<String, usize> {
        let writes = |stream: &SubgraphStream, target| {
            stream.feeds.iter().any(|m| m.record.target == target)
        };
        let evictions = former_feeds(&self.retired, &self.plan).filter_map(|old| {
            let target = old.feed.target.as_str();
            let streams = self.running.iter().enumerate();
            let mut writers =
                streams.filter(|(_, stream)| !self.is_pending(stream) && writes(stream, target));
            let live = writers
                .clone()
                .find(|(_, stream)| !stream.state.is_paused())?;
            writers
                .all(|(_, stream)| stream.serves())
                .then(|| (target.into(), live.0))
        });
        evictions.collect()
    }

    /// Whether every stream has delivered all that it can of the source as it was when first asked.
    pub fn has_delivered(&self, goals: &mut Goals) -> bool {
        let current = self
            .running
            .iter()
            .filter(|stream| !self.is_pending(stream));
        let delivered = current.map(|stream| {
            let now = stream
                .observed
                .as_ref()
                .and_then(|state| state.chain_version());
            let goal = now.map(|now| {
                *goals
                    .entry((stream.key.clone(), stream.deployment().id))
                    .or_insert(now)
            });
            let level = stream.state.follower().filter(|follower| {
                follower.is_current() && Some(follower.position.chain_version()) >= goal
            });
            let level = level.map(|follower| follower.position.blocks.delivered);
            stream.source_error.is_none()
                && match stream.state {
                    StreamState::Waiting { .. } | StreamState::Rejected => stream.waiting.is_some(),
                    StreamState::Copying(_) => false,
                    StreamState::Replaying { .. } => {
                        let is_short = level.is_some() && level < self.block_to_reach(stream);
                        let is_held = stream.state.is_paused() || level.is_some();
                        stream.waiting.is_some() && (is_short || stream.awaits_input && is_held)
                    }
                    StreamState::Streaming(_) => level.is_some(),
                }
        });
        // Every stream is asked, so that each has its goal from the first time on.
        delivered.filter(|delivered| !delivered).count() == 0
    }
}

/// The states of those deployments that the source still has.
pub async fn former_states(source: &dyn Source, keys: Vec<&DeploymentKey>) -> Result<SourceStates> {
    let mut states = SourceStates::new();
    for key in HashSet::<_>::from_iter(keys) {
        match source.state(&Deployment::without_tables(key)).await {
            Ok(state) => states.extend(state.map(|state| (key.clone(), state))),
            Err(error) if error.is_transient() => return Err(error.in_source()),
            // Its shard is no longer configured, which is as good as removed.
            Err(_) => {}
        }
    }
    Ok(states)
}
