//! The ways to keep a destination exact, each written once for all the sinks that work that way.

pub mod events;
pub mod table;
pub mod upsert;
