//! A pipeline file bound to deployments: which feeds it has, and how each makes its rows.

mod bind;
mod bind_queries;
mod bound_plan;
pub mod exactness;
mod feed_mapping;
mod feed_rows;
mod inputs;
mod query_plan;
mod query_rows;
mod result_rows;
mod role;
mod table_mapping;

pub use bind::{Binding, bind};
pub use bound_plan::{BoundPlan, StreamPlan};
pub use feed_mapping::{Before, Builders, FeedMapping, RowChange, describe_id, key_digest};
pub use feed_rows::FeedRows;
pub use inputs::{Deployments, has_entity};
pub use query_plan::QueryPlan;
pub use query_rows::{input_row, result_row};
pub use result_rows::{BoundFeed, ResultRows};
pub use role::Role;
