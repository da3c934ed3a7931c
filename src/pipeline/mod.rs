//! Pipeline files in both of Goldsky's dialects, read into one checked plan.
//!
//! `format` has the keys, `parse` checks them and makes the `plan`, and `report` shows what is wrong.
//! A sink's own keys come from its entry in [`crate::sink::TYPES`].

mod excerpt;
mod format;
mod parse;
mod plan;
mod report;
mod schema;
mod sink;
mod source;
#[cfg(test)]
#[cfg(all(
    feature = "clickhouse",
    feature = "file",
    feature = "kafka",
    feature = "webhook"
))]
mod tests;
mod transform;

pub use parse::{parse, read};
pub use plan::*;
pub use schema::json_schema;
pub use source::is_deployment_id;
