//! Where changes go. [`Sink`] is the contract; batching, retries and positions live outside it.

#[cfg(feature = "clickhouse")]
mod clickhouse;
mod contract;
mod destination;
mod feed;
#[cfg(feature = "file")]
mod file;
pub mod inspect;
pub mod json;
#[cfg(feature = "kafka")]
mod kafka;
mod postgres;
mod print;
pub mod protocol;
#[cfg(feature = "webhook")]
mod webhook;

pub use crate::checkpoint::CheckpointStore;
pub use contract::{Capabilities, Flush, Keep, Load, Sink, Stage};
pub use destination::{Context, Destination};
pub use feed::Feed;
