//! graph-node's Postgres: what graphtap sets up there, its WAL, and reads of its tables.

pub mod catalog;
mod connections;
mod contract;
mod postgres;
mod preflight;
mod setup;
mod shard;
mod state;
mod store;
mod tables;
mod vids;
mod wal;

pub use contract::{
    BlockRangeRead, BlockRangeRequest, BlockRangeTable, Chunk, Ending, Found, HeadLog, HeadMoves,
    HeadNote, Rewrites, Scan, ScanTable, ServerHistory, SnapshotPoint, Source, SourceState,
    WalCoverage, WalSpan,
};
pub use postgres::PostgresSource;
pub use preflight::Findings;
pub use setup::setup_sql;
pub use shard::{Shard, SourceOptions};
pub use state::identity::Identity;
pub use state::lock::PipelineLock;
pub use state::registry::{Registration, Remains, registrations};
pub use state::schema::UNINSTALL;
pub use store::Store;
pub use tables::digest::Selection;
pub use vids::{Survey, SurveyAnswer, VidRanges, Zone};
pub use wal::decode::Decoder;
pub use wal::publication::Tapped;
pub use wal::slot::Slot;
pub use wal::stream::{SILENCE, Wal, WalEvent};
