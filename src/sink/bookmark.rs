//! The checkpoint of a sink that has no place for one.

use std::sync::Arc;

use super::{CheckpointStore, Context, Flush};
use crate::checkpoint::Checkpoint;
use crate::model::Result;

/// Keeps a checkpoint in the source. That costs graph-node's database a write, so it is skipped at
/// [`Flush::Quick`]: after a crash, about a second of events is delivered again.
pub struct Bookmark {
    store: Arc<dyn CheckpointStore>,
    key: String,
}

impl Bookmark {
    /// `key` tells this destination from the pipeline's others.
    pub fn new(context: &Context, key: impl Into<String>) -> Self {
        Self {
            store: context.store.clone(),
            key: key.into(),
        }
    }

    pub async fn read(&self) -> Result<Option<Checkpoint>> {
        self.store.read(&self.key).await
    }

    /// Answers [`Sink::commit`](super::Sink::commit), once all data before `checkpoint` is delivered.
    pub async fn commit(&self, checkpoint: &Checkpoint, flush: Flush) -> Result<bool> {
        if flush == Flush::Quick {
            return Ok(false);
        }
        self.store.write(&self.key, checkpoint).await?;
        Ok(true)
    }
}
