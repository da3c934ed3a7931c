//! graph-node's metadata: from names to deployments to tables.

mod inventory;
mod layout;
mod query;
mod resolve;
mod shards;

pub use inventory::{Activity, Entry, Indexing};
pub use layout::{check_layout, find_table};
pub use resolve::{Catalog, Resolved};
pub use shards::{PRIMARY, Shards};
