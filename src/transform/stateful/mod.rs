//! Plans the SQL that must remember rows, as [`Operator`](super::relation::Operator)s between
//! row-wise expressions. `dataflow` runs them.

pub mod aggregate;
pub mod join;
mod keys;
mod operators;
pub mod rank;
mod stream;

pub use operators::Operators;
pub use stream::StatefulStream;
