//! Reads of graph-node's tables: heads, snapshots, block ranges and single entities.

pub mod block_range;
pub mod digest;
pub mod give_way;
pub mod head;
pub mod lookup;
mod range;
pub mod readers;
mod relation;
pub mod rewritten;
pub mod scan;
pub mod snapshot;
mod survey;
pub mod tail;
mod transaction;
