//! Runs joins, aggregates and rankings on changes.
//!
//! Operators pass *weighted rows*: +1 for a row that comes, −1 for one that goes, and both for an
//! update. A reorg is such a change like any other. Each operator's header states its rule. They keep
//! all that they know in a [`Store`](crate::state::Store), so memory is only a cache.
//!
//! Between two calls of [`Executor::settle`] the rows may pass through states that no block has. Two
//! things keep those from showing: a result gives only each key's net change, and an error in a
//! value is counted like a row (`errors`), so that it counts only if it is still there.

mod aggregate;
mod build;
mod counted;
mod encoding;
mod errors;
mod executor;
mod graph;
mod join;
mod multiset;
mod operator;
mod rank;
mod result;

pub use build::{Wanted, build};
pub use encoding::Digest;
pub use executor::Executor;
pub use graph::{Dataflow, Input};
pub use result::{ResultChange, ResultTable};
