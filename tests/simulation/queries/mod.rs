//! Joins and aggregates over two subgraphs, with their state in real folders.

mod driver;
mod oracle;
mod sql;

pub use driver::{run, run_with_restored_state};
