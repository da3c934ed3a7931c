//! A pipeline file bound to deployments: which feeds it has, and how each makes its rows.

mod bind;
mod feed_mapping;

pub use bind::{Binding, BoundPlan, Deployments, StreamPlan, bind};
pub use feed_mapping::{Before, Builders, FeedMapping, RowChange, describe_id, key_digest};
