//! A pipeline file bound to deployments: which feeds it has, and how each makes its rows.

mod bind;
mod bound_plan;
pub mod exactness;
mod feed_mapping;
mod feed_rows;
mod inputs;

pub use bind::{Binding, bind};
pub use bound_plan::{BoundPlan, StreamPlan};
pub use feed_mapping::{Before, Builders, FeedMapping, RowChange, describe_id, key_digest};
pub use feed_rows::FeedRows;
pub use inputs::{Deployments, has_entity};
