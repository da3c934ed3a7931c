//! graph-node's Postgres: what graphtap sets up there, its log, and reads of its tables.

mod contract;
mod decode;
mod digest;
mod lock;
mod lookup;
mod postgres;
mod preflight;
mod read;
mod registry;
mod setup;
mod shard;
mod slot;
mod state;
mod store;
mod wal;

pub use contract::{
    BlockRangeRead, BlockRangeRequest, BlockRangeTable, Chunk, Ending, Found, Scan, ScanTable,
    SnapshotPoint, Source, SourceState, WalCoverage,
};
pub use decode::Decoder;
pub use digest::Selection;
pub use lock::PipelineLock;
pub use postgres::PostgresSource;
pub use preflight::Findings;
pub use registry::{Registration, Remains, UNINSTALL, registrations};
pub use setup::{Tapped, slot_name};
pub use shard::Shard;
pub use slot::Slot;
pub use store::Store;
pub use wal::{Wal, WalEvent};
