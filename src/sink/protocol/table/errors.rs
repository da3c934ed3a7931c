//! The errors that every database has in common.

use crate::model::{Error, printable};

/// For a write that a constraint of the user's refuses.
pub const CONSTRAINT_REMEDY: &str = "the source's rows break this constraint: drop or loosen it, \
    or leave those rows out with a transform";

/// The stored fence is not the one that this writer left.
pub fn fenced() -> Error {
    Error::transient("something else has changed this pipeline's checkpoint")
}

/// A claim could not end the earlier writer's transaction.
pub fn other_writer(pipeline: &str) -> Error {
    let pipeline = printable(pipeline);
    let cause = format!("another connection is writing the pipeline `{pipeline}` to this database");
    Error::transient(cause)
        .remedy("this one takes over when that one's transaction or session ends")
}

/// A watched table is no longer as it was described.
pub fn changed(table: &str) -> Error {
    let table = printable(table);
    Error::transient(format!(
        "{table} has been dropped, truncated or altered, so the tables are checked again"
    ))
}
