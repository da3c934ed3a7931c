//! What the protocol needs of a destination.

use std::sync::Arc;

use async_trait::async_trait;

use crate::checkpoint::{Checkpoint, Incarnation};
use crate::model::{Change, Error, FeedId, Result};
use crate::sink::inspect::Inspect;
use crate::sink::{Feed, Flush, Keep, Load};

/// A method that has a namesake in [`Sink`](crate::sink::Sink) has its contract too. The
/// [`Fence`](super::Fence) is checked before each call that writes; one that makes several requests
/// checks it before each.
#[async_trait]
pub trait EventLog: Send {
    /// Adds the changes in order. They need not be durable before [`flush`](Self::flush).
    async fn append(&mut self, feed: &Arc<Feed>, changes: Vec<Change>) -> Result<()>;

    /// Adds a marker to the target of `feed`, behind everything appended so far.
    async fn mark(&mut self, _feed: &Arc<Feed>, _end: &LoadEnd) -> Result<()> {
        Ok(())
    }

    /// Without this, the checkpoint is kept in the source.
    fn checkpoints(&mut self) -> Option<&mut dyn Checkpoints> {
        None
    }

    /// A log that can be read back removes stale rows itself, and gets no markers.
    fn read_back(&mut self) -> Option<&mut dyn ReadBack> {
        None
    }

    /// Returns true to have the checkpoint written, once no crash can leave it ahead of what was
    /// appended. It must at [`Flush::Final`].
    async fn flush(&mut self, flush: Flush) -> Result<bool> {
        Ok(flush != Flush::Quick)
    }

    async fn check(&mut self, _feeds: &[Arc<Feed>]) -> Vec<Error> {
        Vec::new()
    }

    async fn prepare(&mut self, _feed: &Arc<Feed>) -> Result<Incarnation> {
        Ok(Incarnation::default())
    }

    async fn probe(&mut self) -> Result<()> {
        Ok(())
    }
}

/// A destination's own place for the checkpoint.
#[async_trait]
pub trait Checkpoints: Send {
    /// Changes nothing.
    async fn read(&mut self) -> Result<Option<Checkpoint>>;

    /// Shuts out earlier writers as far as the destination can, discards their unfinished work, and
    /// reads the checkpoint.
    async fn claim(&mut self) -> Result<Option<Checkpoint>>;

    /// Writes the checkpoint, in the events' transaction if the destination has one. Returns false
    /// if it has left that to a later commit.
    async fn commit(&mut self, checkpoint: &Checkpoint, flush: Flush) -> Result<bool>;

    /// As in [`Sink`](crate::sink::Sink).
    async fn forget(&mut self) -> Result<Option<&'static str>> {
        Ok(None)
    }
}

/// The steps of a load, as in [`Sink`](crate::sink::Sink).
#[async_trait]
pub trait ReadBack: Inspect {
    async fn begin_load(&mut self, feed: &Arc<Feed>, load: Load, resume: bool) -> Result<bool>;

    async fn end_copy(&mut self, feed: &Arc<Feed>, load: Load) -> Result<()>;

    async fn finish_load(&mut self, feed: &Arc<Feed>, load: Load, keep: Keep) -> Result<()>;

    async fn abandon_load(&mut self, feed: FeedId) -> Result<()>;

    async fn evict(&mut self, feed: &Arc<Feed>, gone: FeedId, load: Load) -> Result<()>;
}

/// Says that the rows which `feed` sent before the load's epoch are stale, except those to `keep`.
pub struct LoadEnd {
    /// The feed that was loaded, or one that has left the target.
    pub feed: FeedId,
    pub load: Load,
    pub keep: Keep,
    /// Whether the checkpoint knows of such rows. It does not at a first load.
    pub replaces: bool,
}
