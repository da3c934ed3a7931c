//! The words every other module shares: shapes, rows, changes and positions.

mod change;
mod checkpoint;
mod deployment;
mod error;
mod position;
mod row;
mod shape;
mod text;
mod value;

pub use change::{Cause, Change, EventId, Op};
pub use checkpoint::{
    Checkpoint, CheckpointStore, Cursor, FORMAT, FeedId, FeedState, Lane, Phase, Retired, Track,
};
pub use deployment::{Deployment, DeploymentKey, Table};
pub use error::{Error, ErrorKind, Result};
pub use position::{Block, Head, Lsn, Position, Stamp, Xid};
pub use row::{Fields, Row, RowBuilder};
pub use shape::{CHAIN_COLUMN, Column, GID_COLUMN, Scalar, Shape, Type};
pub use text::{causes, digest, nearest, printable};
pub use value::{List, Numeric, POSTGRES_EPOCH_MICROS, Value};
