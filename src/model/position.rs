//! Places in the log and on the chain.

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

/// A transaction's number. Postgres gives them out in order, and wraps round.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Xid(pub u32);

impl Xid {
    pub fn precedes(self, other: Self) -> bool {
        self.0.wrapping_sub(other.0).cast_signed() < 0
    }
}

/// A transaction that wrote a deployment's head.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct HeadWrite {
    pub xid: Xid,
    /// Of the table of heads. A copy of the database has the same one where it has the same numbers
    /// for transactions: a standby does, and one that is restored from a dump does not.
    pub table_oid: u32,
}

/// The last block that graph-node has written for a deployment.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Head {
    pub block: Block,
    /// Hex, without `0x`.
    pub hash: String,
}

/// Orders the states of one deployment: a revert raises `reorgs`, anything else raises `block`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct ChainVersion {
    pub reorgs: i32,
    pub block: Block,
}

/// The next chunk of a load: of the stream's `table`th table, from this vid on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ScanCursor {
    pub table: usize,
    pub vid: i64,
}

impl ScanCursor {
    pub const START: Self = Self {
        table: 0,
        vid: i64::MIN,
    };
}

/// How far a deployment has been read, and how far delivered.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Position {
    pub server: ServerIdentity,
    pub wal: WalCursor,
    pub blocks: BlockProgress,
    pub events: EventNumbering,
    /// No delivered block was written after this transaction, and no revert of one came before it.
    /// `None` in a checkpoint of release 0.1.
    pub written_by: Option<HeadWrite>,
}

/// The last server that is known to have had the position.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct ServerIdentity {
    /// In microseconds. A server that started at another time may be a restored copy, whose chain
    /// went another way.
    pub postmaster_start: i64,
    /// Changes with a failover or a point-in-time recovery.
    pub timeline: i32,
}

/// Where reading the log goes on, and the deployment's state there.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct WalCursor {
    /// Names the slot that `lsn` belongs to. A slot that is made again has a new generation.
    pub slot_generation: String,
    /// Every transaction that committed before this is accounted for.
    pub lsn: Lsn,
    /// graph-node's `reorg_count` at `lsn`.
    pub reorgs: i32,
    /// The head at `lsn`. The next head move in the log must start from it.
    pub head: Head,
    /// `head` was read from the tables just after `lsn`, so the log may repeat blocks up to it.
    pub overlaps: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct BlockProgress {
    /// The sink holds the state at this block.
    pub delivered: Block,
    /// The highest block that may be delivered: the highest head seen, less `confirmations`.
    pub target: Block,
}

/// What event ids need in order to stay the same when a change is read again.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct EventNumbering {
    /// How many reverts have reached the sink. Keeps ids apart when block numbers are reused.
    pub revert_count: u32,
    /// How many entities of the revert at the cursor are already committed.
    pub partial: u64,
}

impl Position {
    /// The state that the log has been read to.
    pub fn chain_version(&self) -> ChainVersion {
        ChainVersion {
            reorgs: self.wal.reorgs,
            block: self.wal.head.block,
        }
    }

    /// The state that the sink holds.
    pub fn delivered(&self) -> ChainVersion {
        ChainVersion {
            reorgs: self.wal.reorgs,
            block: self.blocks.delivered,
        }
    }

    /// Whether blocks up to the target must be read from the tables, the log having passed them.
    pub fn lacks_blocks(&self) -> bool {
        self.blocks.delivered < self.blocks.target
    }

    /// The hash of the delivered block, which is known only when that is the head.
    pub fn hash(&self) -> Option<&str> {
        (self.blocks.delivered == self.wal.head.block).then_some(&self.wal.head.hash)
    }
}
