//! The names under which feeds and streams are stored.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The target of the feeds that bring the inputs of queries, which no sink is given.
pub const STATE_TARGET: &str = "the state of joins and aggregates";

/// Names one feed of a table or topic. Every `_gs_gid` of its rows starts with this and a dash.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct FeedId(pub String);

impl FeedId {
    pub const LENGTH: usize = 10;

    /// A regular expression for any feed's `_gs_gid`.
    pub fn gid_pattern() -> String {
        format!("^[0-9a-f]{{{}}}-[0-9a-f]{{32}}$", Self::LENGTH)
    }

    /// Names the feed in a request to reload it. The bare id also stands for its twins in other
    /// destinations, whose targets have the same name.
    pub fn in_sink(&self, sink: &str) -> Self {
        Self(format!("{self} {sink}"))
    }
}

impl fmt::Display for FeedId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Names the feeds of one subgraph that move block by block together.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct StreamKey {
    /// The subgraph as the pipeline file names it.
    pub subgraph: String,
    pub confirmations: u32,
}
