//! Batches changes per feed on their way to the sink.

use std::sync::Arc;

use hashbrown::hash_map::Entry;
use hashbrown::{HashMap, HashSet};

use crate::checkpoint::Incarnation;
use crate::model::{Change, EventId, FeedId, Op, Result};
use crate::plan::{Builders, key_digest};
use crate::sink::{Capabilities, Feed, Sink, Stage};

const BATCH_BYTES: usize = 2 << 20;

pub struct Batches {
    pub capabilities: Capabilities,
    pub builders: Builders,
    /// All changes since the engine opened.
    pub changes: u64,
    /// Those of them that went to queries.
    pub input_changes: u64,
    /// The feeds that need every change whole, although the sink keeps state.
    needs_old_rows: HashSet<FeedId>,
    batches: Vec<Batch>,
    /// From a feed's address to its batch. A feed's stage changes only when no batch is pending.
    by_feed: HashMap<usize, usize>,
    /// The same for the inputs of queries, with their deployment, stage and block. Each block has
    /// batches of its own, since a query gives each block's result.
    by_input: HashMap<usize, usize>,
    input_block: Option<(i32, Stage, EventId)>,
    bytes: usize,
}

struct Batch {
    feed: Arc<Feed>,
    stage: Stage,
    changes: Vec<Change>,
    by_key: HashMap<[u8; 32], usize>,
}

impl Batches {
    pub fn new(capabilities: Capabilities) -> Self {
        Self {
            capabilities,
            builders: Builders::default(),
            changes: 0,
            input_changes: 0,
            needs_old_rows: HashSet::new(),
            batches: Vec::new(),
            by_feed: HashMap::new(),
            by_input: HashMap::new(),
            input_block: None,
            bytes: 0,
        }
    }

    /// Tells the sink of the feeds, and learns how much it needs of each change.
    pub async fn prepare(
        &mut self,
        sink: &mut dyn Sink,
        feeds: &[Arc<Feed>],
    ) -> Result<Vec<Incarnation>> {
        let incarnations = sink.prepare(feeds).await?;
        let whole = feeds.iter().filter(|feed| sink.needs_old_rows(feed));
        self.needs_old_rows
            .extend(whole.map(|feed| feed.id.clone()));
        Ok(incarnations)
    }

    /// Whether only the last change to a key matters.
    pub fn is_state_only(&self, feed: &Feed) -> bool {
        feed.is_input() || self.capabilities.state_only && !self.needs_old_rows.contains(&feed.id)
    }

    /// For a sink that keeps state, a change replaces the batch's earlier one to the same key.
    pub fn push(&mut self, feed: &Arc<Feed>, stage: Stage, mut change: Change) {
        self.changes += 1;
        let address = Arc::as_ptr(feed).addr();
        let mut open = &mut self.by_feed;
        if feed.is_input() {
            let (deployment, id) = (feed.deployment.id, change.id);
            let last = self.input_block.replace((deployment, stage, id));
            let is_same = last
                .is_some_and(|it| (it.0, it.1) == (deployment, stage) && it.2.is_same_block(&id));
            if !is_same && self.capabilities.has_every_block() {
                self.by_input.clear();
            }
            (open, self.input_changes) = (&mut self.by_input, self.input_changes + 1);
        }
        let index = *open.entry(address).or_insert(self.batches.len());
        if index == self.batches.len() {
            let (feed, changes, by_key) = (feed.clone(), Vec::new(), HashMap::new());
            self.batches.push(Batch {
                feed,
                stage,
                changes,
                by_key,
            });
        }
        let replaces = stage != Stage::Copy && self.is_state_only(feed);
        let batch = &mut self.batches[index];
        if replaces {
            match batch.by_key.entry(key_digest(&change.row)) {
                Entry::Vacant(entry) => drop(entry.insert(batch.changes.len())),
                Entry::Occupied(entry) => {
                    let earlier = &mut batch.changes[*entry.get()];
                    if (earlier.op, change.op) == (Op::Create, Op::Update) {
                        change.op = Op::Create;
                    }
                    // Rows share allocations, so the replaced one may not be freed yet.
                    self.bytes += change.size() / 4;
                    *earlier = change;
                    return;
                }
            }
        }
        self.bytes += change.size();
        batch.changes.push(change);
    }

    pub fn is_full(&self) -> bool {
        self.bytes >= BATCH_BYTES
    }

    /// A load's chunk is about one batch, and is split only when it comes to several.
    pub fn is_far_too_full(&self) -> bool {
        self.bytes >= 4 * BATCH_BYTES
    }

    pub async fn write_to(&mut self, sink: &mut dyn Sink) -> Result<()> {
        self.by_feed.clear();
        self.by_input.clear();
        self.bytes = 0;
        for batch in std::mem::take(&mut self.batches) {
            sink.write(&batch.feed, batch.stage, batch.changes).await?;
        }
        Ok(())
    }
}
