//! Where changes go. [`Sink`] is the contract; batching, retries and positions live outside it.

#[cfg(any(feature = "file", feature = "sqs"))]
mod aws;
mod batches;
mod blackhole;
#[cfg(feature = "clickhouse")]
mod clickhouse;
mod context;
mod contract;
mod destination;
pub mod encoding;
pub mod endpoint;
mod feed;
#[cfg(feature = "file")]
mod file;
mod handler;
pub mod inspect;
pub mod json;
#[cfg(feature = "kafka")]
mod kafka;
#[cfg(feature = "mysql")]
mod mysql;
#[cfg(feature = "opensearch")]
mod opensearch;
mod options;
mod postgres;
mod print;
pub mod protocol;
mod send_error;
#[cfg(feature = "sqs")]
mod sqs;
pub mod tls;
#[cfg(any(feature = "clickhouse", feature = "kafka"))]
mod varint;
#[cfg(feature = "webhook")]
mod webhook;

pub use crate::checkpoint::CheckpointStore;

pub use blackhole::blackhole;
pub use context::Context;
pub use contract::{Capabilities, Flush, Keep, Load, LoadStep, LoadedFeed, Sink, Stage};
pub use destination::{Destination, SinkPlan, SinkType};
pub use feed::{Feed, unknown_columns, unused_overrides};
pub use handler::Handler;
pub use json::inert;
pub use options::{
    AnyOptions, ENTITY_PLACEHOLDER, OptionsFormat, Preset, SecretKey, SinkOptions, TargetQuestion,
};

macro_rules! register {
    ($($kind:path $(where feature = $feature:literal)?,)*) => {
        /// Every type of sink in this build. The file format, the JSON Schema, the wizard and the
        /// conformance suite learn of a sink from here.
        pub static TYPES: &[&SinkType] = &[$($(#[cfg(feature = $feature)])? &$kind),*];
        /// The types that a build may leave out. Each is named as its Cargo feature.
        pub const FEATURES: &[&str] = &[$($($feature,)?)*];
    };
}

register! {
    postgres::TYPE,
    kafka::TYPE where feature = "kafka",
    clickhouse::TYPE where feature = "clickhouse",
    mysql::TYPE where feature = "mysql",
    opensearch::OPENSEARCH where feature = "opensearch",
    opensearch::ELASTICSEARCH where feature = "elasticsearch",
    postgres::HYPERTABLE,
    webhook::TYPE where feature = "webhook",
    sqs::TYPE where feature = "sqs",
    file::TYPE where feature = "file",
    print::PRINT,
    blackhole::BLACKHOLE,
}
