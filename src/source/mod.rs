//! graph-node's Postgres: what graphtap sets up there, its log, and reads of its tables.

pub mod catalog;
mod contract;
mod postgres;
mod preflight;
mod shard;
mod state;
mod tables;
mod wal;

pub use contract::{
    BlockRangeRead, BlockRangeRequest, BlockRangeTable, Chunk, Ending, Found, Scan, ScanTable,
    SnapshotPoint, Source, SourceState, WalCoverage,
};
pub use postgres::PostgresSource;
pub use preflight::Findings;
pub use shard::Shard;
pub use state::lock::PipelineLock;
pub use state::registry::{Registration, Remains, UNINSTALL, registrations};
pub use state::store::Store;
pub use tables::digest::Selection;
pub use wal::decode::Decoder;
pub use wal::publication::{Tapped, slot_name};
pub use wal::slot::Slot;
pub use wal::stream::{Wal, WalEvent};
