use std::fmt;

use serde::{Deserialize, Serialize};

pub type Block = i32;

/// A place in the write-ahead log.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Lsn(pub u64);

impl Lsn {
    /// The bytes of log between `earlier` and here.
    pub fn since(self, earlier: Self) -> u64 {
        self.0.saturating_sub(earlier.0)
    }
}

impl fmt::Display for Lsn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:X}/{:X}", self.0 >> 32, self.0 as u32)
    }
}

/// A transaction's number. Postgres gives them out in order, round a circle.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Xid(pub u32);

impl Xid {
    pub fn precedes(self, other: Self) -> bool {
        self.0.wrapping_sub(other.0).cast_signed() < 0
    }
}

/// The last block that graph-node has written for a deployment.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Head {
    pub block: Block,
    /// Hex, without `0x`.
    pub hash: String,
}

/// Orders the states of one deployment: a revert raises `reorgs`, anything else raises `block`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Stamp {
    pub reorgs: i32,
    pub block: Block,
}

/// How far a deployment has been read, and how far delivered.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    /// Names the slot that `lsn` belongs to; a new slot has a new lineage.
    pub lineage: String,
    /// When the last server started that is known to have had this position. A server that started
    /// at another time may be a restored copy that went another way.
    pub server: i64,
    /// Changes with a failover or a point-in-time recovery.
    pub timeline: i32,
    /// Every transaction that committed before this is accounted for.
    pub lsn: Lsn,
    /// graph-node's `reorg_count` at `lsn`.
    pub reorgs: i32,
    /// The head at `lsn`. The next head move in the log must start from it.
    pub head: Head,
    /// `head` was read from the tables just after `lsn`, so the log may yet repeat the way to it.
    pub overlaps: bool,
    /// The sink holds the state at this block.
    pub block: Block,
    /// With `confirmations`, the highest block that may be delivered.
    pub due: Block,
    /// How many reverts have reached the sink. Keeps event ids apart when blocks are reused.
    pub undone: u32,
    /// How many changes of the revert at `lsn` are already committed.
    pub partial: u64,
}

impl Position {
    pub fn stamp(&self) -> Stamp {
        Stamp {
            reorgs: self.reorgs,
            block: self.head.block,
        }
    }

    /// The hash of `block`, which is known only when that is the head.
    pub fn hash(&self) -> Option<&str> {
        (self.block == self.head.block).then_some(&self.head.hash)
    }
}
