//! Decides how long a first load keeps its table's key.
//!
//! Dropping the key and building it again is the fastest way to fill a large table, but costs a small
//! one many times more than its rows do. So a load begins with upserts.

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, RandomState};

use crate::model::{Change, FeedId};
use crate::sink::Feed;

const MOST_UPSERTS: usize = 10_000;

/// The keys that the feeds of one entity have been given. Entities are copied one after another.
#[derive(Default)]
pub struct CopiedKeys {
    /// With its subgraph.
    entity: (String, String),
    hashes: HashMap<FeedId, HashSet<u64>>,
    hasher: RandomState,
}

impl CopiedKeys {
    pub fn forget(&mut self, feed: &FeedId) {
        self.hashes.remove(feed);
    }

    /// Whether these rows are to be upserted too: they are few so far, and no key has come twice.
    pub fn admits(&mut self, feed: &Feed, changes: &[Change]) -> bool {
        let entity = (feed.subgraph.clone(), feed.entity.clone());
        if self.entity != entity {
            (self.entity, self.hashes) = (entity, HashMap::new());
        }
        let known = self.hashes.entry(feed.id.clone()).or_default();
        let hash = |change: &Change| self.hasher.hash_one(change.row.field(feed.shape.gid()));
        known.len() + changes.len() <= MOST_UPSERTS
            && changes.iter().all(|change| known.insert(hash(change)))
    }
}
