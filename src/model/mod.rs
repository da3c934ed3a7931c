//! The types that every other module shares: shapes, rows, changes and positions.

mod block_range;
mod change;
mod deployment;
mod error;
mod ids;
mod position;
mod row;
mod shape;
mod text;
mod value;

pub use block_range::BlockRange;
pub use change::{Cause, Change, EventId, Op};
pub use deployment::{Deployment, DeploymentKey, Table, short_hash};
pub use error::{Error, ErrorKind, Origin, Result};
pub use ids::{FeedId, STATE_TARGET, StreamKey};
pub use position::{
    Block, BlockProgress, ChainVersion, EventNumbering, Head, HeadWrite, Lsn, Position, ScanCursor,
    ServerIdentity, WalCursor, Xid,
};
pub use row::{Fields, Row, RowBuilder};
pub use shape::{CHAIN_COLUMN, Column, GID_COLUMN, Scalar, Shape, Type};
pub use text::{causes, digest, nearest, printable, short_list};
pub use value::{List, Numeric, POSTGRES_EPOCH_MICROS, Value};
