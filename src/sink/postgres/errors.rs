//! What Postgres's errors mean to a sink.

use tokio_postgres::error::SqlState;

use crate::database::classify;
use crate::model::Error;
use crate::sink::protocol::table::errors::CONSTRAINT_REMEDY;

/// A new connection cures these, because it looks at the tables afresh.
const OUTDATED: [SqlState; 7] = [
    SqlState::UNDEFINED_TABLE,
    SqlState::UNDEFINED_COLUMN,
    SqlState::INVALID_SCHEMA_NAME,
    SqlState::INVALID_COLUMN_REFERENCE,
    SqlState::DUPLICATE_SCHEMA,
    SqlState::DUPLICATE_TABLE,
    // Another client of a pooler has left one behind under the name that a `COPY` takes.
    SqlState::DUPLICATE_PSTATEMENT,
];

pub fn read_only() -> Error {
    Error::transient("the database is read-only").remedy(
        "graphtap waits until it takes writes: it is a standby, or has \
         default_transaction_read_only on, which providers set when a disk or quota is full",
    )
}

pub fn explain(error: tokio_postgres::Error) -> Error {
    let Some(cause) = error.as_db_error() else {
        return classify(error);
    };
    // An error that has a context comes from a function of the user's.
    let (code, ours) = (cause.code().clone(), cause.where_().is_none());
    if code == SqlState::READ_ONLY_SQL_TRANSACTION {
        read_only()
    } else if code == SqlState::UNIQUE_VIOLATION && cause.schema() == Some("pg_catalog") {
        Error::transient("something else is creating the same schema or table")
    } else if ours && OUTDATED.contains(&code) {
        Error::transient(classify(error).message)
    } else if code.code().starts_with("23") {
        classify(error).remedy(CONSTRAINT_REMEDY)
    } else {
        classify(error)
    }
}
