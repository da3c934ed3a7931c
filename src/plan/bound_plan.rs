//! A destination's streams, each bound to the versions of its subgraph that matter now.

use std::sync::Arc;

use super::bind::{Binding, bind};
use super::inputs::Deployments;
use crate::model::{DeploymentKey, FeedId, Result, StreamKey};
use crate::pipeline::Plan;
use crate::sink::{Feed, SinkPlan};

#[derive(Clone)]
pub struct StreamPlan {
    pub current: Binding,
    /// The version that will probably become current.
    pub pending: Option<Binding>,
    /// The version that goes on serving until the current one has caught up.
    pub former: Option<Binding>,
}

/// What a destination should hold.
#[derive(Clone, Default)]
pub struct BoundPlan {
    pub streams: Vec<StreamPlan>,
}

impl BoundPlan {
    /// A pending or former version that the plan does not fit is left out.
    pub fn new(
        plan: &Plan,
        sinks: &[SinkPlan],
        current: &Deployments,
        pending: &Deployments,
        former: &Deployments,
    ) -> Result<Self> {
        let with = |key: &StreamKey, others: &Deployments| {
            let mut deployments = current.clone();
            deployments.insert(key.subgraph.clone(), others.get(&key.subgraph)?.clone());
            bind(plan, sinks, &deployments)
                .ok()?
                .into_iter()
                .find(|binding| binding.key == *key)
        };
        let streams = bind(plan, sinks, current)?
            .into_iter()
            .map(|current| StreamPlan {
                pending: with(&current.key, pending),
                former: with(&current.key, former),
                current,
            });
        Ok(Self {
            streams: streams.collect(),
        })
    }

    pub fn stream(&self, key: &StreamKey) -> Option<&StreamPlan> {
        self.streams.iter().find(|plan| plan.current.key == *key)
    }

    pub fn binding(&self, key: &StreamKey, deployment: &DeploymentKey) -> Option<&Binding> {
        let plan = self.stream(key)?;
        let mut bindings = [&plan.current]
            .into_iter()
            .chain(&plan.pending)
            .chain(&plan.former);
        bindings.find(|binding| binding.deployment.key == *deployment)
    }

    pub fn is_current(&self, key: &StreamKey, deployment: &DeploymentKey) -> bool {
        self.stream(key)
            .is_some_and(|plan| plan.current.deployment.key == *deployment)
    }

    /// Of every version.
    pub fn bindings(&self) -> impl Iterator<Item = &Binding> {
        let versions = self.streams.iter();
        versions.flat_map(|plan| {
            [&plan.current]
                .into_iter()
                .chain(&plan.pending)
                .chain(&plan.former)
        })
    }

    /// The feeds of the current versions that reach the sink.
    pub fn feeds(&self) -> impl Iterator<Item = &Arc<Feed>> {
        self.all_feeds().filter(|feed| !feed.is_input())
    }

    fn all_feeds(&self) -> impl Iterator<Item = &Arc<Feed>> {
        let mappings = self.streams.iter().flat_map(|plan| &plan.current.mappings);
        mappings.map(|mapping| &mapping.feed)
    }

    pub fn has_feed(&self, id: &FeedId) -> bool {
        self.all_feeds().any(|feed| feed.id == *id)
    }

    pub fn has_target(&self, target: &str) -> bool {
        self.feeds().any(|feed| feed.target == target)
    }
}
