//! Queries that tell, by the age of rows, what happened to a table while nobody watched it.

use super::catalog::Target;
use super::rows::join;
use crate::database::literal;
use crate::model::Result;

/// The pipeline's last transaction that saw the table as it was.
fn watched_until(target: &Target) -> Result<String> {
    Ok(match &target.registered()?.unwatched_since {
        Some(xid) => format!("{}::xid", literal(xid)),
        None => format!(
            "(select xmin from graphtap.checkpoints where pipeline = {})",
            literal(&target.pipeline)
        ),
    })
}

/// Finds a row if the part, which has a new file, still has the rows that it had.
///
/// `VACUUM FULL`, `CLUSTER` and `SET TABLESPACE` keep each row's `xmin`. Rows that were
/// rewritten, or put back after a truncate, are all newer than the new file and than the last
/// commit that saw the old one.
pub fn moved_intact(target: &Target, part: u64) -> Result<String> {
    let watched_until = watched_until(target)?;
    Ok(format!(
        "select from {} where tableoid = {part} and age(xmin) >= age({watched_until})
         and age(xmin) > (select age(xmin) from pg_class where oid = {part})",
        target.table.name
    ))
}

/// Finds a row if the table was emptied or its columns altered. A truncate leaves no sign but a new
/// row in `pg_class`, as a grant does too.
pub fn altered(target: &Target) -> Result<String> {
    let (table, oid, since) = (&target.table.name, target.table.id, watched_until(target)?);
    let columns = join(
        target.stored().map(|(.., column)| column.id.to_string()),
        ",",
    );
    Ok(format!(
        "select from pg_attribute
          where attrelid = {oid} and attnum = any ('{{{columns}}}') and age(xmin) < age({since})
         union all select from pg_class
          where oid = {oid} and age(xmin) < age({since}) and not exists (table {table})"
    ))
}
