//! The engine's connection to the sink, and what has and has not been committed to it.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::batches::Batches;
use super::queries::QuerySink;
use super::settings::Settings;
use crate::checkpoint::{Checkpoint, Incarnation};
use crate::model::{Lsn, Result};
use crate::sink::{Capabilities, Feed, Flush, Sink};
use crate::source::Source;

/// How often a destination that gets no changes records its place, so that the slot can advance.
const TICKS_PER_HEARTBEAT: u32 = 5;

/// What has changed since the last commit. Each is committed sooner than the one before it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Uncommitted {
    Nothing,
    /// Only places in the log: at the next heartbeat.
    Lsn,
    /// A load's work, which no reader waits for: at the next tick.
    Load,
    /// What readers see: at once.
    Blocks,
}

pub struct SinkWriter {
    pub sink: Box<QuerySink>,
    pub batches: Batches,
    pub uncommitted: Uncommitted,
    /// Of the last commit.
    pub sequence: u64,
    /// Per shard, the earliest place in the log that the last durable checkpoint needs.
    pub durable_lsns: BTreeMap<String, Lsn>,
    /// The commits that had something new.
    pub advances: u64,
    /// Whether any changes have been made durable.
    pub has_delivered: bool,
    is_durable: bool,
    changes_at_commit: u64,
    /// Since the last commit that recorded every stream's place for good.
    ticks_since_heartbeat: u32,
}

impl SinkWriter {
    pub fn new(
        sink: Box<dyn Sink>,
        source: Arc<dyn Source>,
        settings: &Settings,
        claimed: &Checkpoint,
    ) -> Self {
        let (capabilities, folder) = (settings.capabilities, settings.state_folder.clone());
        // What a claim finds may not be durable yet, so it releases no log until it is.
        let shards = claimed
            .streams
            .iter()
            .map(|stream| stream.deployment.shard.clone());
        Self {
            batches: Batches::new(capabilities),
            sink: Box::new(QuerySink::new(sink, source, capabilities, folder, claimed)),
            uncommitted: Uncommitted::Nothing,
            sequence: claimed.sequence,
            durable_lsns: shards.map(|shard| (shard, Lsn::default())).collect(),
            advances: 0,
            has_delivered: false,
            is_durable: claimed.streams.is_empty(),
            changes_at_commit: 0,
            ticks_since_heartbeat: 0,
        }
    }

    pub fn capabilities(&self) -> Capabilities {
        self.batches.capabilities
    }

    pub fn changed(&mut self, what: Uncommitted) {
        self.uncommitted = self.uncommitted.max(what);
    }

    /// Whether the sink's transaction is as large as it likes them.
    pub fn wants_commit(&self) -> bool {
        let changes = self.batches.changes - self.changes_at_commit;
        self.capabilities()
            .commit_every
            .is_some_and(|most| changes >= most)
    }

    /// Counts a tick, and says whether a durable commit is due at it.
    pub fn tick(&mut self) -> bool {
        self.ticks_since_heartbeat += 1;
        match self.uncommitted {
            Uncommitted::Nothing => !self.is_durable,
            Uncommitted::Lsn => {
                !self.is_durable || self.ticks_since_heartbeat >= TICKS_PER_HEARTBEAT
            }
            Uncommitted::Load | Uncommitted::Blocks => true,
        }
    }

    pub async fn prepare(&mut self, feeds: &[Arc<Feed>]) -> Result<Vec<Incarnation>> {
        self.batches.prepare(&mut *self.sink, feeds).await
    }

    pub async fn write_batches(&mut self) -> Result<()> {
        self.batches.write_to(&mut *self.sink).await
    }

    /// The batches must have been written.
    pub async fn write_results(&mut self) -> Result<()> {
        let before = self.sink.changes();
        self.sink.write_results().await?;
        // A backlog is sent although no stream has moved.
        if self.sink.changes() > before {
            self.changed(Uncommitted::Load);
        }
        Ok(())
    }

    /// The batches and the results must have been written.
    pub async fn commit(&mut self, mut checkpoint: Checkpoint, flush: Flush) -> Result<()> {
        self.sequence += 1;
        checkpoint.sequence = self.sequence;
        self.is_durable = self.sink.commit(&checkpoint, flush).await?;
        let moved = self.uncommitted > Uncommitted::Nothing
            || self.batches.changes > self.changes_at_commit;
        self.advances += u64::from(moved);
        (self.uncommitted, self.changes_at_commit) = (Uncommitted::Nothing, self.batches.changes);
        if self.is_durable {
            // A quick commit leaves the places of idle streams as they were.
            if flush != Flush::Quick {
                self.ticks_since_heartbeat = 0;
            }
            self.has_delivered = self.batches.changes > 0;
            self.durable_lsns.clear();
            for stream in &checkpoint.streams {
                if let Some(position) = stream.position() {
                    lower_to(
                        &mut self.durable_lsns,
                        &stream.deployment.shard,
                        position.wal.lsn,
                    );
                }
            }
        }
        Ok(())
    }
}

pub fn lower_to(lsns: &mut BTreeMap<String, Lsn>, shard: &str, lsn: Lsn) {
    match lsns.get_mut(shard) {
        Some(earliest) => *earliest = lsn.min(*earliest),
        None => drop(lsns.insert(shard.into(), lsn)),
    }
}
