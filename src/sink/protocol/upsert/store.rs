//! What the protocol needs of a store.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::version::Version;
use crate::model::{Error, FeedId, Result, Row};
use crate::sink::inspect::{RowSummary, Scope};
use crate::sink::{Feed, Keep};

/// A read must see every write that has returned. No call may wait for ever on a silent peer.
#[async_trait]
pub trait UpsertStore: Send + Sync + 'static {
    type Table: UpsertTable;
    type Contents: Contents;

    /// What the store calls a table.
    const NOUN: &str = "table";

    /// What is wrong with the server, or with the sinks' options for these feeds. `all` says that
    /// they are all of the pipeline's.
    async fn check(&self, feeds: &[Arc<Feed>], all: bool) -> Vec<Error>;

    /// The feed's table, once it is known to keep rows exactly. `None` if it must first be made or
    /// given columns, which only `create` does.
    async fn open(&self, feed: &Feed, create: bool) -> Result<Option<Self::Table>>;

    /// What an earlier claim last recorded of the target. Comes before its first observation.
    fn recall(&self, _target: &str, _contents: &Self::Contents) {}

    /// One for each target, in order, and cheap enough to ask every second. No write to them is under
    /// way. A missing one is a transient error.
    async fn observe(&self, targets: &[&str]) -> Result<Vec<Observation<Self::Contents>>>;

    /// Stores rows that [`UpsertTable::encode`] made. Of two with one version, the later must win.
    ///
    /// `rank` has 63 bits and rises with every call, across claims too. A store whose own versions
    /// are too narrow for a [`Version`] orders writes by it, and keeps the version as a field.
    async fn insert(&self, table: &Self::Table, rows: Vec<u8>, rank: u64) -> Result<()>;

    async fn sweep(&self, table: &Self::Table, sweep: &Sweep<'_>) -> Result<()>;

    /// Visits rows of the scope's feed. Their summaries need no rank or status.
    async fn scan(
        &self,
        table: &Self::Table,
        scope: &Scope,
        scan: &Scan,
        visit: &mut (dyn FnMut(RowSummary) -> Result<()> + Send),
    ) -> Result<()>;

    /// The text of the highest rank that was written for the pipeline. Changes nothing.
    async fn read_state(&self, pipeline: &str) -> Result<Option<(u64, String)>>;

    /// Makes the place for [`write_state`](Self::write_state), unless it exists.
    async fn create_state(&self) -> Result<()>;

    async fn write_state(&self, pipeline: &str, rank: u64, text: &str) -> Result<()>;
}

/// How one feed's rows are stored. Feeds whose tables are equal share their inserts.
pub trait UpsertTable: PartialEq + Send + Sync + 'static {
    /// As in an [`Observation`].
    fn definition(&self) -> u64;

    /// For each of the feed's columns.
    fn placement(&self) -> &[Placement];

    fn rows_per_insert(&self) -> usize;

    /// The least time between two inserts that are not full.
    fn flush_interval(&self) -> Duration {
        Duration::ZERO
    }

    /// Appends a row, or a tombstone, whose row may lack the values that do not place it.
    fn encode(&self, row: &Row, version: Version, deleted: bool, out: &mut Vec<u8>) -> Result<()>;

    /// The key and fingerprint that [`UpsertStore::scan`] gives for this row.
    fn digests(&self, scope: &Scope, row: &Row) -> Result<(Vec<u8>, Vec<u8>)>;
}

/// Whether a column decides which rows replace each other.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Placement {
    None,
    /// Another value may put the row where it does not replace the old one, as in another partition.
    Indirect,
    /// Another value is another key.
    Key,
}

pub struct Observation<C> {
    /// Changes when the table is dropped and made again. Has no `+`.
    pub id: String,
    /// Changes when the table is altered.
    pub definition: u64,
    pub contents: C,
}

/// A few facts about what a table holds, which inserts and the store's own upkeep preserve. They
/// are stored with the checkpoint.
pub trait Contents: Serialize + DeserializeOwned + Send + Sync {
    fn is_empty(&self) -> bool;

    fn damage_since(&self, earlier: &Self) -> Option<Damage>;
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Damage {
    SomeRows,
    AllRows,
}

/// Replaces the live rows of `feed` that are below `version` with tombstones of that version.
pub struct Sweep<'a> {
    pub feed: &'a FeedId,
    pub version: Version,
    pub keep: Keep,
    /// As for [`UpsertStore::insert`].
    pub rank: u64,
}

pub enum Scan {
    Live,
    /// Rows and tombstones with these versions, and tombstones just below them.
    Written(Range<Version>),
}
