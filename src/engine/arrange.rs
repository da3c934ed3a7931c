//! Makes the tracks match the layout: keeps those that still fit, retires the rest, and adds a track
//! that loads whatever a lane then lacks.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::live::Live;
use super::{Engine, Uncommitted};
use crate::checkpoint::{FeedRecord, Phase, RetiredFeed, StreamRecord};
use crate::interpret::ReloadReason;
use crate::model::{ChainVersion, FeedId, Position, Result, StreamKey};
use crate::plan::{Binding, BoundPlan, FeedMapping, StreamPlan};
use crate::sink::{Flush, Load};

impl FeedRecord {
    /// Makes the feed fit no route, so that it is retired and loaded again.
    pub(super) fn condemn(&mut self) {
        self.fingerprint.clear();
    }
}

impl Engine {
    pub async fn arrange(&mut self, layout: BoundPlan) -> Result<()> {
        self.layout = layout;
        self.reload(Vec::new()).await
    }

    /// Reloads each of these feeds, unless it has been loaded since the given epoch.
    pub async fn repair(&mut self, feeds: &BTreeMap<FeedId, u32>) -> Result<()> {
        let serving = self.tracks.iter_mut().filter(|live| live.track.serves());
        let mut found = false;
        for feed in serving.flat_map(|live| &mut live.track.feeds) {
            if feeds
                .get(&feed.id)
                .is_some_and(|epoch| feed.epoch <= *epoch)
            {
                tracing::info!("repairing {}", feed.target);
                feed.condemn();
                found = true;
            }
        }
        if found {
            self.reload(Vec::new()).await
        } else {
            Ok(())
        }
    }

    /// Some of a sink's steps must not find writes uncommitted.
    pub(super) async fn commit_writes(&mut self) -> Result<()> {
        if self.uncommitted > Uncommitted::Places {
            self.commit(Flush::Quick).await
        } else {
            self.flush().await
        }
    }

    /// Gives up the `lost` tracks, which are in order, and arranges the rest.
    pub(super) async fn reload(&mut self, lost: Vec<(usize, ReloadReason)>) -> Result<()> {
        self.flush().await?;
        for (index, oddity) in lost.into_iter().rev() {
            let track = self.tracks.remove(index).track;
            let subgraph = &track.key.subgraph;
            match oddity {
                ReloadReason::Removed => {}
                ReloadReason::Truncated => {
                    tracing::warn!("{subgraph}: reloading, because its tables were truncated")
                }
                ReloadReason::Unexplained(reason) => {
                    tracing::warn!("{subgraph}: reloading, because {reason}")
                }
            }
            let deployment = track.deployment.clone();
            self.retire(track).await?;
            if oddity == ReloadReason::Truncated {
                let wiped = self
                    .retired
                    .iter_mut()
                    .filter(|retired| retired.deployment == deployment);
                wiped.for_each(|retired| retired.exact_at = None);
            }
        }

        let stored = std::mem::take(&mut self.stored)
            .into_iter()
            .map(|track| (track, None));
        let running = std::mem::take(&mut self.tracks)
            .into_iter()
            .map(|live| (live.track.clone(), Some(live)));
        let (serving, loading): (Vec<_>, Vec<_>) =
            stored.chain(running).partition(|(track, _)| track.serves());
        for (track, live) in serving {
            self.keep_serving(track, live);
        }
        let mut wanted: Vec<Binding> = self
            .layout
            .streams
            .iter()
            .filter_map(|plan| self.load_for(plan))
            .collect();
        for (track, live) in loading {
            match wanted.iter().position(|binding| loads(&track, binding)) {
                Some(index) => self.keep(track, live, wanted.remove(index)),
                None => self.retire(track).await?,
            }
        }
        for binding in wanted {
            self.keep(waiting_track(&binding), None, binding);
        }
        self.wants_review = true;
        self.changed(Uncommitted::Blocks);
        Ok(())
    }

    fn keep(&mut self, track: StreamRecord, live: Option<Live>, binding: Binding) {
        let feeds = |routes: &[Arc<FeedMapping>]| {
            routes
                .iter()
                .map(|route| route.feed.clone())
                .collect::<Vec<_>>()
        };
        match live.filter(|live| feeds(&live.routes) == feeds(&binding.mappings)) {
            Some(live) => self.tracks.push(live),
            None => self
                .tracks
                .push(Live::new(track, binding.deployment, binding.mappings)),
        }
    }

    /// Keeps the feeds that the file still describes as they were loaded.
    fn keep_serving(&mut self, mut track: StreamRecord, live: Option<Live>) {
        let mut binding = self.layout.binding(&track.key, &track.deployment).cloned();
        let routes = binding
            .as_mut()
            .map(|binding| std::mem::take(&mut binding.mappings))
            .unwrap_or_default();
        for feed in std::mem::take(&mut track.feeds) {
            match (
                &mut binding,
                routes.iter().find(|route| route.is_loaded_as(&feed)),
            ) {
                (Some(binding), Some(route)) => {
                    binding.mappings.push(route.clone());
                    track.feeds.push(feed);
                }
                _ => self.retire_feed(&track, feed),
            }
        }
        if let Some(binding) = binding.filter(|_| !track.feeds.is_empty()) {
            self.keep(track, live, binding);
        }
    }

    pub(super) fn serving(&self, lane: &StreamKey) -> Option<usize> {
        self.tracks
            .iter()
            .position(|live| live.track.serves() && live.track.key == *lane)
    }

    /// What the lane should be loading.
    fn load_for(&self, plan: &StreamPlan) -> Option<Binding> {
        let mut missing = plan.current.clone();
        let serving = self
            .serving(&missing.key)
            .map(|index| &self.tracks[index].track);
        if let Some(track) = serving.filter(|track| track.deployment == missing.deployment.key) {
            missing
                .mappings
                .retain(|route| !track.feeds.iter().any(|feed| feed.id == route.feed.id));
        }
        if missing.mappings.is_empty() {
            return plan
                .pending
                .clone()
                .filter(|_| self.output.capabilities.stages);
        }
        Some(missing)
    }

    async fn retire(&mut self, mut track: StreamRecord) -> Result<()> {
        if track.phase == Phase::Wait {
            return Ok(());
        }
        for feed in std::mem::take(&mut track.feeds) {
            if !track.serves() {
                self.output.sink.abandon_load(&feed.id).await?;
                if self.earlier(&feed.id).is_some() {
                    continue;
                }
            }
            self.retire_feed(&track, feed);
        }
        Ok(())
    }

    pub(super) fn retire_feed(&mut self, track: &StreamRecord, feed: FeedRecord) {
        self.retired.retain(|retired| retired.feed.id != feed.id);
        self.retired.push(retired(track, feed));
    }

    /// What the sink holds of a feed that is being loaded.
    pub(super) fn earlier(&self, id: &FeedId) -> Option<RetiredFeed> {
        let serving = self
            .tracks()
            .filter(|track| track.serves())
            .find_map(|track| {
                Some(retired(
                    track,
                    track.feeds.iter().find(|feed| feed.id == *id)?.clone(),
                ))
            });
        serving.or_else(|| {
            self.retired
                .iter()
                .find(|retired| retired.feed.id == *id)
                .cloned()
        })
    }

    /// Removes the rows of feeds that have left the route's target. A target that the pipeline no
    /// longer names keeps its rows.
    pub(super) async fn evict(&mut self, route: &FeedMapping, load: &Load) -> Result<()> {
        while let Some(index) = self.leftover(&route.feed.target) {
            let gone = self.retired.remove(index).feed;
            tracing::info!("removing the rows of a former feed from {}", gone.target);
            // A feed that was itself still loading may be younger than the one that evicts it.
            let load = Load {
                epoch: load.epoch.max(gone.epoch + 1),
                ..*load
            };
            self.epoch = self.epoch.max(load.epoch);
            self.output.sink.evict(&route.feed, &gone.id, &load).await?;
            self.changed(Uncommitted::Blocks);
        }
        Ok(())
    }

    /// The retired feeds of a target that the plan no longer has, with their indexes.
    pub(super) fn leftovers(&self, target: &str) -> impl Iterator<Item = (usize, &RetiredFeed)> {
        let wanted = |id: &FeedId| {
            self.layout
                .streams
                .iter()
                .flat_map(|plan| &plan.current.mappings)
                .any(|route| route.feed.id == *id)
        };
        self.retired
            .iter()
            .enumerate()
            .filter(move |(_, old)| old.feed.target == target && !wanted(&old.feed.id))
    }

    fn leftover(&self, target: &str) -> Option<usize> {
        self.leftovers(target).map(|(index, _)| index).next()
    }

    /// Evicts where no load is under way that will, so that a replaced feed's rows stay until then.
    pub(super) async fn evict_leftovers(&mut self) -> Result<()> {
        let ready = {
            let routes = |serves: bool| {
                let tracks = self
                    .tracks
                    .iter()
                    .filter(move |live| live.track.serves() == serves);
                tracks
                    .filter(|live| !self.layout.is_pending(&live.track))
                    .flat_map(|live| live.routes.iter().map(move |route| (live, route)))
            };
            let ready = routes(true).find(|(live, route)| {
                live.introduced
                    && self.leftover(&route.feed.target).is_some()
                    && !routes(false).any(|(_, loading)| loading.feed.target == route.feed.target)
            });
            ready.map(|(live, route)| (live.held().block, route.clone()))
        };
        if let Some((block, route)) = ready {
            self.epoch += 1;
            self.commit(Flush::Quick).await?;
            self.evict(
                &route,
                &Load {
                    epoch: self.epoch,
                    block,
                },
            )
            .await?;
            self.wants_review = true;
        }
        Ok(())
    }
}

fn retired(track: &StreamRecord, feed: FeedRecord) -> RetiredFeed {
    let held = ChainVersion {
        reorgs: track.position.wal.reorgs,
        block: track.position.blocks.delivered,
    };
    let (lane, deployment) = (track.key.clone(), track.deployment.clone());
    RetiredFeed {
        key: lane,
        deployment,
        exact_at: track.serves().then_some(held),
        feed,
    }
}

fn loads(track: &StreamRecord, binding: &Binding) -> bool {
    (&track.key, &track.deployment) == (&binding.key, &binding.deployment.key)
        && track.feeds.len() == binding.mappings.len()
        && track
            .feeds
            .iter()
            .zip(&binding.mappings)
            .all(|(feed, route)| route.is_loaded_as(feed))
}

fn waiting_track(binding: &Binding) -> StreamRecord {
    let feed = |route: &Arc<FeedMapping>| FeedRecord {
        id: route.feed.id.clone(),
        target: route.feed.target.clone(),
        fingerprint: route.fingerprint.clone(),
        incarnation: Default::default(),
        fields: Vec::new(),
        epoch: 0,
        after: None,
        history_from: None,
    };
    StreamRecord {
        key: binding.key.clone(),
        deployment: binding.deployment.key.clone(),
        phase: Phase::Wait,
        position: Position::default(),
        feeds: binding.mappings.iter().map(feed).collect(),
    }
}
