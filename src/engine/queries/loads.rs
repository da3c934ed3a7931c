//! What a destination's queries lack, and how far the loads of their results have come.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::catalog::stream_of;
use super::mappings::Mappings;
use super::output::{Output, OutputPhase, ResultLoadStep};
use super::query::Query;
use crate::checkpoint::{Checkpoint, FeedRecord, Phase};
use crate::engine::forward::goes_forward;
use crate::sink::{Capabilities, Feed};

pub struct QueryLoads<'a> {
    pub(super) queries: &'a BTreeMap<String, Query>,
    pub(super) mappings: &'a Mappings,
    /// As last committed.
    pub(super) checkpoint: &'a Checkpoint,
    pub(super) capabilities: Capabilities,
}

pub(super) struct NextStep {
    pub step: ResultLoadStep,
    pub query: String,
    /// An index into that query's.
    pub output: usize,
    pub goes_forward: bool,
}

impl QueryLoads<'_> {
    /// The feeds of queries that the checkpoint has and the state lacks, each with its stream's index.
    pub fn lost_feeds(&self) -> Vec<(usize, &FeedRecord)> {
        let streams = self.checkpoint.streams.iter().enumerate();
        let begun = streams.filter(|(_, stream)| stream.phase != Phase::Wait);
        let feeds = begun.flat_map(|(index, it)| it.feeds.iter().map(move |feed| (index, feed)));
        let lost = feeds.filter(|(_, feed)| {
            (self.queries.values()).any(|query| query.plan.has(feed) && !query.catalog.has(feed))
        });
        lost.collect()
    }

    /// The loads of these feeds that are results.
    pub(super) fn of_results<'a>(
        &'a self,
        feeds: &'a [Arc<Feed>],
    ) -> impl Iterator<Item = (&'a Query, &'a Output)> {
        let all = self
            .queries
            .values()
            .flat_map(|query| query.catalog.outputs.iter().map(move |it| (query, it)));
        all.filter(|(_, output)| {
            output.phase != OutputPhase::Live && feeds.iter().any(|feed| output.is_of(feed))
        })
    }

    /// Whether the replay of these feeds must wait: a result among them is being copied, or can begin
    /// to be. One that goes forward waits for its other inputs too, since it would miss those blocks.
    pub fn holds_replay(&self, feeds: &[Arc<Feed>]) -> bool {
        self.of_results(feeds).any(|(query, output)| {
            query.next_step(output).is_some()
                || output.phase == OutputPhase::Due && self.goes_forward(output)
        })
    }

    fn goes_forward(&self, output: &Output) -> bool {
        (self.mappings.of_output(output)).is_some_and(|it| goes_forward(self.capabilities, it))
    }

    /// The serving results of other streams that these feeds change, if the sink does not know them yet.
    pub(super) fn unprepared_results(&self, feeds: &[Arc<Feed>]) -> Vec<Arc<Feed>> {
        let inputs = Vec::from_iter(feeds.iter().filter_map(|feed| self.mappings.get(feed)));
        let outputs = self.queries.values().flat_map(|it| &it.catalog.outputs);
        let waiting = outputs.filter(|output| {
            output.prepared.is_none()
                && output.phase == OutputPhase::Live
                && !feeds.iter().any(|feed| feed.id == output.feed)
                && stream_of(self.checkpoint, &output.feed, output.epoch).is_some()
        });
        let results = waiting.filter_map(|output| self.mappings.of_output(output));
        let results = results.filter(|it| inputs.iter().any(|input| it.role.reads(&input.role)));
        results.map(|result| result.feed.clone()).collect()
    }

    /// Another subgraph that must be loaded before a result among these feeds can be.
    pub fn awaited(&self, feeds: &[Arc<Feed>]) -> Option<String> {
        let mut due = self
            .of_results(feeds)
            .filter(|(_, output)| output.phase == OutputPhase::Due);
        due.find_map(|(query, output)| query.lacking(output, |it| it.is_copied).map(str::to_owned))
    }

    /// Whether the loads of the results among these feeds may be finished.
    pub fn is_ready(&self, feeds: &[Arc<Feed>]) -> bool {
        self.of_results(feeds).all(|(query, output)| {
            output.phase == OutputPhase::Replaying
                && query.lacking(output, |it| it.is_exact).is_none()
        })
    }

    pub(super) fn next(&self) -> Option<NextStep> {
        self.queries.iter().find_map(|(id, query)| {
            let mut outputs = query.catalog.outputs.iter().enumerate();
            outputs.find_map(|(index, output)| {
                Some(NextStep {
                    step: query.next_step(output)?,
                    query: id.clone(),
                    output: index,
                    goes_forward: self.goes_forward(output),
                })
            })
        })
    }

    pub fn next_step(&self) -> Option<ResultLoadStep> {
        self.next().map(|next| next.step)
    }
}
