//! The embedded store in which joins and aggregates keep their state. It is only a cache: whatever is
//! wrong with it, it can be emptied and built again from the source.

mod cache;
mod database;
mod log;
mod scratch;
mod store;
mod table;
#[cfg(test)]
mod tests;

pub use database::Database;
pub use log::Commit;
pub use scratch::Scratch;
pub use store::Store;
pub use table::Table;
