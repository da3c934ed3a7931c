//! Batches changes per feed on their way to the sink.

use std::sync::Arc;

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;

use crate::checkpoint::Checkpoint;
use crate::model::{Change, Op, Result};
use crate::plan::Builders;
use crate::plan::key_digest;
use crate::sink::{Capabilities, Feed, Flush, Sink, Stage};

const BATCH_BYTES: usize = 2 << 20;

pub(super) struct Output {
    pub sink: Box<dyn Sink>,
    pub capabilities: Capabilities,
    pub builders: Builders,
    /// All changes since the engine opened.
    pub changes: u64,
    changes_at_commit: u64,
    batches: Vec<Batch>,
    /// From a feed's address to its batch. A feed's stage changes only when no batch is pending.
    by_feed: HashMap<usize, usize>,
    bytes: usize,
}

struct Batch {
    feed: Arc<Feed>,
    stage: Stage,
    changes: Vec<Change>,
    by_key: HashMap<[u8; 32], usize>,
}

impl Output {
    pub fn new(sink: Box<dyn Sink>) -> Self {
        Self {
            capabilities: sink.capabilities(),
            sink,
            builders: Builders::default(),
            changes: 0,
            changes_at_commit: 0,
            batches: Vec::new(),
            by_feed: HashMap::new(),
            bytes: 0,
        }
    }

    pub fn push(&mut self, feed: &Arc<Feed>, stage: Stage, mut change: Change) {
        self.changes += 1;
        let index = *self
            .by_feed
            .entry(Arc::as_ptr(feed).addr())
            .or_insert_with(|| {
                let (feed, changes, by_key) = (feed.clone(), Vec::new(), HashMap::new());
                self.batches.push(Batch {
                    feed,
                    stage,
                    changes,
                    by_key,
                });
                self.batches.len() - 1
            });
        let batch = &mut self.batches[index];
        if self.capabilities.state_only && stage != Stage::Copy {
            match batch.by_key.entry(key_digest(&change.row)) {
                Entry::Vacant(entry) => {
                    entry.insert(batch.changes.len());
                }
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

    /// Whether the sink wants a commit at the next chance.
    pub fn wants_commit(&self) -> bool {
        self.capabilities
            .commit_every
            .is_some_and(|most| self.changes - self.changes_at_commit >= most)
    }

    pub async fn flush(&mut self) -> Result<()> {
        self.by_feed.clear();
        self.bytes = 0;
        for Batch {
            feed,
            stage,
            changes,
            ..
        } in std::mem::take(&mut self.batches)
        {
            self.sink.write(&feed, stage, changes).await?;
        }
        Ok(())
    }

    pub async fn commit(&mut self, checkpoint: &Checkpoint, flush: Flush) -> Result<bool> {
        self.changes_at_commit = self.changes;
        self.sink.commit(checkpoint, flush).await
    }
}
