//! Joins and aggregates over two subgraphs, with their state in real folders.

mod driver;
mod oracle;
mod scripted;
mod sql;

pub use driver::run;
