//! What the protocol needs of a log that can be read back.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::ControlFlow;
use std::sync::Arc;

use crate::checkpoint::{Checkpoint, Incarnation};
use crate::model::{Block, Change, Error, FeedId, Op, Result, Row};
use crate::sink::Feed;

/// What the log stores of unfinished loads, with each checkpoint.
#[derive(Default)]
pub struct Loads {
    /// By epoch, those that had nothing to be compared with. They publish as they go, so they can resume.
    pub first: BTreeMap<FeedId, u32>,
    /// Those that began under `--adopt`. They go on so, since the log may be half taken over.
    pub adopting: BTreeSet<FeedId>,
}

/// Stands for the flat row in a value that holds none.
pub const NO_ROW: &[u8] = br#"{"_gs_gid":null}"#;

pub type Visitor<'a> = dyn FnMut(&Record<'_>) -> Result<ControlFlow<()>> + 'a;

/// A method that has a namesake in [`Sink`](crate::sink::Sink) has its contract too.
pub trait RecordLog {
    fn check(&self, feeds: &[Arc<Feed>]) -> Vec<Error>;

    fn checkpoint(&self) -> Result<Option<Checkpoint>>;

    fn claim(&mut self) -> Result<Option<(Checkpoint, Loads)>>;

    /// Whether another pipeline has said that it writes keys which this feed could, rows or no rows.
    /// [`prepare`](Self::prepare) says so for a feed, and of two that would collide it fails for one.
    /// It does not count against a feed that was `loaded` into the target as that is now.
    fn is_claimed(&self, feed: &Feed, loaded: Option<&Incarnation>) -> Result<bool>;

    /// Fails if the target has changed since this connection first prepared it.
    fn prepare(&mut self, feed: &Feed) -> Result<Incarnation>;

    /// The feed's format in that incarnation of its target, or `None` if the target does not exist.
    fn format(&self, feed: &Feed, of: &Incarnation) -> Result<Option<Box<dyn RecordFormat>>>;

    /// Shows every committed record that has a key, in order within each partition. No transaction
    /// is open.
    fn scan(&self, target: &str, visit: &mut Visitor<'_>) -> Result<()>;

    /// Adds a record to the transaction, which it opens if need be.
    fn append(&mut self, target: &str, record: &Record<'_>) -> Result<()>;

    /// Commits the transaction, if one is open or there is a checkpoint to add to it.
    fn commit(&mut self, checkpoint: Option<(&Checkpoint, &Loads)>) -> Result<()>;

    fn probe(&mut self) -> Result<()>;

    fn forget(&self) -> Result<Option<&'static str>>;
}

/// How one feed's changes are spelled. Whatever the format, rows are compared as flat JSON objects.
pub trait RecordFormat {
    fn key(&self, row: &Row) -> Result<String>;

    fn partition(&self, key: &[u8]) -> i32;

    /// Whether a delete has no value, rather than the last row.
    fn has_tombstones(&self) -> bool;

    fn write_value(&self, change: &Change, event_id: &str, out: &mut Vec<u8>) -> Result<()>;

    /// The value of a delete whose last row, a flat one, was read back.
    fn write_removal(
        &self,
        row: &[u8],
        block: Block,
        event_id: &str,
        out: &mut Vec<u8>,
    ) -> Result<()>;

    fn flat_row(&self, row: &Row) -> Result<Vec<u8>>;

    /// The flat row in a value, and whether the value is spelled as this format would spell it.
    fn flat_row_in(&self, value: &[u8]) -> Result<(Vec<u8>, bool)>;
}

pub struct Record<'a> {
    pub partition: i32,
    pub key: &'a [u8],
    /// `None` for a tombstone.
    pub value: Option<&'a [u8]>,
    pub headers: Headers<'a>,
}

/// All are empty in a record that graphtap did not write.
#[derive(Clone, Copy, Default)]
pub struct Headers<'a> {
    pub event_id: &'a str,
    pub op: &'a str,
    pub cause: &'a str,
    pub block: &'a str,
    pub deployment: &'a str,
}

impl<'a> Record<'a> {
    /// The id of the feed that wrote the record, if graphtap did.
    pub fn feed(&self) -> Option<&'a str> {
        self.headers.event_id.get(..FeedId::LENGTH)
    }

    /// The value, unless the record removes its key.
    pub fn live_value(&self) -> Option<&'a [u8]> {
        let removes = self.headers.op == Op::Delete.letter();
        self.value.filter(|_| !removes)
    }
}

impl<'a> Headers<'a> {
    pub fn values(self) -> [&'a str; 5] {
        [
            self.event_id,
            self.op,
            self.cause,
            self.block,
            self.deployment,
        ]
    }

    pub fn from_values([event_id, op, cause, block, deployment]: [&'a str; 5]) -> Self {
        Self {
            event_id,
            op,
            cause,
            block,
            deployment,
        }
    }
}
