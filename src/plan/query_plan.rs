use std::sync::Arc;

use crate::checkpoint::FeedRecord;
use crate::model::StreamKey;
use crate::transform::dataflow::Dataflow;

/// Raise it when the state's layout changes, and every state is built again.
pub const STATE_FORMAT: u32 = 1;

/// A dataflow, bound to subgraphs.
pub struct QueryPlan {
    /// Names its state, and begins the fingerprint of each of its feeds.
    pub id: String,
    pub dataflow: Arc<Dataflow>,
    /// An input has one for each subgraph of its source.
    pub feeds: Vec<InputFeedPlan>,
}

pub struct InputFeedPlan {
    /// An index into the dataflow's.
    pub input: usize,
    pub stream: StreamKey,
}

impl QueryPlan {
    pub fn has(&self, feed: &FeedRecord) -> bool {
        feed.fingerprint.starts_with(&self.id)
    }

    pub fn has_one_stream(&self) -> bool {
        self.feeds
            .windows(2)
            .all(|pair| pair[0].stream == pair[1].stream)
    }
}
