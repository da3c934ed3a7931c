use std::fmt::Write;

use super::{Block, FeedId, Row, digest};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Op {
    /// A row found by a load.
    Read,
    Create,
    Update,
    Delete,
}

impl Op {
    /// Debezium's letter.
    pub fn letter(self) -> &'static str {
        match self {
            Self::Read => "r",
            Self::Create => "c",
            Self::Update => "u",
            Self::Delete => "d",
        }
    }

    /// Goldsky's letter, for `_gs_op`.
    pub fn goldsky_letter(self) -> &'static str {
        match self {
            Self::Read | Self::Create => "i",
            Self::Update | Self::Delete => self.letter(),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Cause {
    Load,
    Block,
    Revert,
}

impl Cause {
    pub fn name(self) -> &'static str {
        match self {
            Self::Load => "load",
            Self::Block => "block",
            Self::Revert => "revert",
        }
    }
}

/// Where a change stands among its feed's changes. It is derived from the data alone, so it is the
/// same however the change was read and however often it is delivered.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct EventId {
    /// Raised by every load of the feed.
    pub epoch: u32,
    /// How many reverts reached the sink up to and including this change.
    pub undone: u32,
    /// The block that made the change, that a revert went back to, or that a load read.
    pub block: Block,
    pub vid: i64,
    /// Which of the rows that UNNEST makes of the version, from 1. It is 0 without UNNEST, and
    /// in a load.
    pub item: u32,
    pub cause: Cause,
}

impl EventId {
    pub fn of_load(epoch: u32, block: Block, vid: i64) -> Self {
        Self {
            epoch,
            undone: 0,
            block,
            vid,
            item: 0,
            cause: Cause::Load,
        }
    }

    /// Of two changes of one stream.
    pub fn is_same_block(&self, other: &Self) -> bool {
        (self.undone, self.block, self.cause) == (other.undone, other.block, other.cause)
    }

    /// Rises with every change to one key of one feed. The rows of a load all have their epoch's
    /// lowest version. From the top it has 32 bits of epoch, 32 of revert count, and 64 of block.
    /// Sinks store it, so that layout must never change.
    pub fn version(&self) -> u128 {
        let within_epoch = match self.cause {
            Cause::Load => 0,
            _ => u128::from(self.undone) << 64 | (i64::from(self.block) + (1 << 32)) as u128,
        };
        u128::from(self.epoch) << 96 | within_epoch
    }
}

/// What happened to one key. Sinks must treat every op but `Delete` as an upsert, and accept the
/// delete of a key they do not hold: the replay that ends a load repeats some of its work.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Change {
    pub op: Op,
    /// The new row, or for a delete the last one. A `state_only` sink may get a delete whose row
    /// has only its key and `_gs_gid`.
    pub row: Row,
    /// The row that an update replaces. A `state_only` sink may not get it.
    pub before: Option<Row>,
    pub id: EventId,
    /// When the source committed the change or, if it came from the tables, when it was read.
    pub unix_millis: i64,
}

impl Change {
    /// A row that a load has found.
    pub fn read(row: Row, id: EventId, unix_millis: i64) -> Self {
        Self {
            op: Op::Read,
            row,
            before: None,
            id,
            unix_millis,
        }
    }

    /// Appends the `event_id` that users see.
    pub fn write_event_id(&self, feed: &FeedId, out: &mut String) {
        let EventId {
            epoch,
            undone,
            block,
            vid,
            item,
            cause,
        } = self.id;
        let op = self.op.letter();
        // Writing to a String cannot fail.
        let _ = match cause {
            // A revert between two chunks can give one vid to two rows of a load.
            Cause::Load => write!(
                out,
                "{feed}-{epoch}-{op}{}",
                digest([self.row.encoded()], 32)
            ),
            Cause::Block => write!(out, "{feed}-{epoch}-{undone}-{block}-{op}{vid}"),
            Cause::Revert => write!(out, "{feed}-{epoch}-{undone}-revert-{op}{vid}"),
        };
        if item > 0 {
            let _ = write!(out, "-{item}");
        }
    }

    pub fn size(&self) -> usize {
        let before = self.before.as_ref().map_or(0, |row| row.encoded().len());
        size_of::<Self>() + self.row.encoded().len() + before
    }
}
