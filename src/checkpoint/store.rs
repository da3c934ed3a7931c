use async_trait::async_trait;

use super::Checkpoint;
use crate::model::Result;

/// Keeps the checkpoint in the source, for a sink that has no place for it.
#[async_trait]
pub trait CheckpointStore: Send + Sync {
    async fn read(&self, destination: &str) -> Result<Option<Checkpoint>>;
    async fn write(&self, destination: &str, checkpoint: &Checkpoint) -> Result<()>;
}
