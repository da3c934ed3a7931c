use async_trait::async_trait;

use super::Checkpoint;
use crate::model::Result;

/// Keeps the checkpoint in the source, for a sink that has no place for it.
#[async_trait]
pub trait CheckpointStore: Send + Sync {
    async fn read(&self, destination: &str) -> Result<Option<Checkpoint>>;

    /// Makes every earlier claim on this checkpoint fail, in any process. It needs the pipeline's lock.
    fn claim(&self, destination: &str) -> Result<Box<dyn Claim>>;
}

/// The right to write one checkpoint. Once a later claim is made or the pipeline's lock is lost, both
/// methods fail with a transient error.
#[async_trait]
pub trait Claim: Send + Sync {
    /// Costs no round trip, and fails at once in a process that was frozen for long.
    fn check(&self) -> Result<()>;

    async fn write(&self, checkpoint: &Checkpoint) -> Result<()>;
}
