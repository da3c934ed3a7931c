//! Chooses the streams whose loads take a step in one commit.
//!
//! A commit stores the whole checkpoint, so one for each of many streams would cost the square of
//! their number.

use std::collections::HashSet;

use super::stream::SubgraphStream;

/// A database holds locks on each table until the commit, and has room for only so many.
const MOST_TARGETS: usize = 200;

#[derive(Default)]
pub struct Together {
    targets: HashSet<String>,
}

impl Together {
    pub fn is_empty(&self) -> bool {
        self.targets.is_empty()
    }

    /// Streams that share a target take turns, so that each finds it as the last one left it.
    pub fn admits(&self, stream: &SubgraphStream) -> bool {
        let mut targets = stream.feeds.iter().map(|member| &member.record.target);
        self.targets.len() < MOST_TARGETS && !targets.any(|target| self.targets.contains(target))
    }

    pub fn add(&mut self, stream: &SubgraphStream) {
        let targets = stream
            .feeds
            .iter()
            .map(|member| member.record.target.clone());
        self.targets.extend(targets);
    }

    /// Takes the next such streams off the front of `indexes`.
    pub fn take(streams: &[SubgraphStream], indexes: &mut Vec<usize>) -> Vec<usize> {
        let mut together = Self::default();
        let admitted = |index: &&usize| {
            let admits = together.admits(&streams[**index]);
            together.add(&streams[**index]);
            admits
        };
        let count = indexes.iter().take_while(admitted).count();
        indexes.drain(..count).collect()
    }
}
