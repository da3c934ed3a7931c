//! The rows that tell readers which block the tables are at.

use std::collections::{BTreeMap, HashSet};

use serde::{Deserialize, Serialize};

use crate::checkpoint::{Checkpoint, StreamRecord};
use crate::model::{Block, FeedId, StreamKey};

/// A row of the progress table, under its columns' names.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    pub subgraph: String,
    pub confirmations: u32,
    pub deployment: String,
    pub network: String,
    /// A row without one never replaces a row that has one.
    pub block_number: Option<Block>,
    pub block_hash: Option<String>,
}

/// A key without a value keeps the row that it has.
pub type ProgressRows = BTreeMap<StreamKey, Option<Progress>>;

/// Progress stands still while a feed that readers have `relied_on` is out of date.
pub fn of(checkpoint: &Checkpoint, relied_on: &HashSet<FeedId>) -> ProgressRows {
    let retired = checkpoint.retired.iter();
    let mut rows: ProgressRows = retired.map(|feed| (feed.key.clone(), None)).collect();
    let (serving, loading): (Vec<_>, Vec<_>) = checkpoint.streams.iter().partition(|s| s.serves());
    for stream in loading.iter().chain(&serving) {
        let reloads = |other: &&StreamRecord| {
            (&other.key, &other.deployment) == (&stream.key, &stream.deployment)
                && other.feeds.iter().any(|feed| relied_on.contains(&feed.id))
        };
        let current = stream.serves() && !loading.iter().any(reloads);
        let position = current.then_some(&stream.position);
        let row = Progress {
            subgraph: stream.key.subgraph.clone(),
            confirmations: stream.key.confirmations,
            deployment: stream.deployment.hash.clone(),
            network: stream.deployment.network.clone(),
            block_number: position.map(|position| position.blocks.delivered),
            block_hash: position.and_then(|position| position.hash().map(str::to_owned)),
        };
        rows.insert(stream.key.clone(), Some(row));
    }
    rows
}

/// Whether the `stored` rows say what was written.
pub fn is_stored(written: &ProgressRows, stored: &[Progress]) -> bool {
    let mut rows = written.values().flatten();
    rows.all(|row| row.block_number.is_none() || stored.contains(row))
}
