//! A deployment's latest reverts, from which `verify` learns how deep they went.

use std::collections::VecDeque;

use crate::model::ChainVersion;

const KEPT: usize = 128;

#[derive(Default)]
pub struct RecentReverts(VecDeque<ChainVersion>);

impl RecentReverts {
    /// A revert that a search has found may come again in the log.
    pub fn push(&mut self, revert: ChainVersion) {
        if self.0.back().is_none_or(|last| last.reorgs < revert.reorgs) {
            if self.0.len() == KEPT {
                self.0.pop_front();
            }
            self.0.push_back(revert);
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &ChainVersion> {
        self.0.iter()
    }
}
