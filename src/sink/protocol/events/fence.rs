//! Keeps a process that has lost the pipeline's lock from writing.

use std::sync::{Arc, OnceLock};

use crate::checkpoint::{Checkpoint, CheckpointStore, Claim};
use crate::model::{Error, Result};
use crate::sink::Context;

/// One connection's claim on a destination, and the destination's checkpoint in the source.
pub struct Fence {
    source: Arc<dyn CheckpointStore>,
    key: String,
    claim: OnceLock<Box<dyn Claim>>,
}

impl Fence {
    /// `key` tells the destination from the pipeline's others. A checkpoint in the source is stored
    /// under it, so it must then never change.
    pub fn new(context: &Context, key: &str) -> Arc<Self> {
        Arc::new(Self {
            source: context.store.clone(),
            key: key.into(),
            claim: OnceLock::new(),
        })
    }

    /// Fails unless this is still the only writer. It costs no round trip, so call it before each
    /// request.
    pub fn check(&self) -> Result<()> {
        self.claimed()?.check()
    }

    pub(super) fn claim(&self) -> Result<()> {
        let set = self.claim.set(self.source.claim(&self.key)?);
        set.map_err(|_| Error::transient("the sink was claimed twice"))
    }

    pub(super) async fn read(&self) -> Result<Option<Checkpoint>> {
        self.source.read(&self.key).await
    }

    pub(super) async fn write(&self, checkpoint: &Checkpoint) -> Result<()> {
        self.claimed()?.write(checkpoint).await
    }

    fn claimed(&self) -> Result<&dyn Claim> {
        let claim = self.claim.get().map(|claim| &**claim);
        claim.ok_or_else(|| Error::transient("the sink has not been claimed"))
    }
}
