//! The feeds that go into a destination's queries, and come out of them.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::output::Output;
use crate::model::FeedId;
use crate::plan::{BoundPlan, FeedMapping, QueryPlan};
use crate::sink::Feed;

/// By feed and deployment.
#[derive(Default)]
pub struct Mappings(HashMap<(FeedId, i32), Arc<FeedMapping>>);

impl Mappings {
    pub fn new(plan: &BoundPlan) -> Self {
        let all = plan.bindings().flat_map(|binding| &binding.mappings);
        let own = all.filter(|mapping| mapping.role.query().is_some());
        let key = |feed: &Feed| (feed.id.clone(), feed.deployment.id);
        Self(own.map(|it| (key(&it.feed), it.clone())).collect())
    }

    /// By id.
    pub fn queries(&self) -> BTreeMap<&str, &Arc<QueryPlan>> {
        let plans = self.0.values().filter_map(|mapping| mapping.role.query());
        plans.map(|plan| (plan.id.as_str(), plan)).collect()
    }

    pub fn get(&self, feed: &Feed) -> Option<&Arc<FeedMapping>> {
        self.0.get(&(feed.id.clone(), feed.deployment.id))
    }

    pub fn of_output(&self, output: &Output) -> Option<&Arc<FeedMapping>> {
        self.0.get(&(output.feed.clone(), output.deployment))
    }

    /// The feeds of queries, and apart from them the others.
    pub fn split(&self, feeds: &[Arc<Feed>]) -> (Vec<Arc<FeedMapping>>, Vec<Arc<Feed>>) {
        let own = feeds.iter().filter_map(|feed| self.get(feed));
        let others = feeds.iter().filter(|feed| self.get(feed).is_none());
        (own.cloned().collect(), others.cloned().collect())
    }
}
