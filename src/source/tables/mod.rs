//! Reads of graph-node's tables: heads, snapshots, block ranges and single entities.

pub mod digest;
pub mod head;
pub mod lookup;
pub mod read;
pub mod snapshot;
