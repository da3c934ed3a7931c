//! What `verify` says of one feed.

use serde::Serialize;

use crate::model::{Block, FeedId};

/// How many keys of each kind are named.
const NAMED_KEYS: usize = 20;

#[derive(Debug, Clone, Serialize)]
pub struct Finding {
    pub sink: String,
    /// The table or topic.
    pub target: String,
    pub subgraph: String,
    pub entity: String,
    #[serde(skip)]
    pub feed: FeedId,
    /// Whether a reload ran for it before this verdict.
    pub repaired: bool,
    #[serde(flatten)]
    pub verdict: Verdict,
}

#[derive(Debug, Clone, Serialize)]
#[serde(tag = "result", rename_all = "snake_case")]
pub enum Verdict {
    Equal {
        block: Block,
        /// The rows that could not be compared.
        unchecked: u64,
    },
    Different {
        block: Block,
        unchecked: u64,
        /// Of the load whose result differs.
        #[serde(skip)]
        epoch: u32,
        #[serde(flatten)]
        differences: Box<Differences>,
    },
    /// The sink has nothing to compare: the table or topic is gone, or was never loaded.
    Absent { reason: String },
    /// The source could not say what the sink should hold, or one of them could not be read.
    Inconclusive { reason: String },
    /// Its type of sink cannot be read back.
    Skipped,
}

#[derive(Debug, Clone, Default, Serialize)]
pub struct Differences {
    /// In the source, and not in the sink.
    pub missing: Keys,
    /// In the sink, and not in the source.
    pub extra: Keys,
    /// In both, with other values.
    pub changed: Keys,
    /// In the sink, and written by no pipeline.
    pub foreign: Keys,
}

impl Differences {
    pub fn kinds(&self) -> impl Iterator<Item = (&'static str, &Keys)> {
        let kinds = [
            ("missing", &self.missing),
            ("extra", &self.extra),
            ("changed", &self.changed),
            ("foreign", &self.foreign),
        ];
        kinds.into_iter().filter(|(_, keys)| keys.count > 0)
    }
}

#[derive(Debug, Clone, Default, Serialize)]
pub struct Keys {
    pub count: u64,
    /// The first few.
    pub keys: Vec<String>,
}

impl Keys {
    pub fn add(&mut self, key: String) {
        self.count += 1;
        if self.keys.len() < NAMED_KEYS {
            self.keys.push(key);
        }
    }
}
