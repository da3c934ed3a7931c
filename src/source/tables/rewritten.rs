//! Finds where a new fork's versions begin, by the transactions that wrote them.
//!
//! Freezing and `VACUUM FULL` keep a row's `xmin`. A savepoint's is later than its transaction's,
//! which can only make the fork seem to begin earlier.

use futures_util::future::join3;
use tokio_postgres::Client;
use tokio_postgres::types::Type;

use super::relation::{Relation, UPPER};
use super::transaction::{BY_INDEX, end, lock};
use crate::database::{classify, column, literal};
use crate::model::{Block, Deployment, Result, Xid};
use crate::source::Rewrites;

/// No reorg closes so many versions of one table. A tool that copies a table in place writes all of
/// them, and the search must not then read it whole.
const MOST_VERSIONS: i64 = 100_000;

/// Has a row if the role may not read the table. A prune rebuild drops the grant with the old table,
/// and only `run` restores it, so this is how `validate` sees such a copy.
const DENIED: &str = "
    select from pg_class c join pg_namespace n on n.oid = c.relnamespace
     where n.nspname = $1::name and c.relname = $2::name
       and not (has_schema_privilege(n.oid, 'usage') and has_table_privilege(c.oid, 'select'))";

pub async fn rewrites(
    client: &Client,
    deployment: &Deployment,
    table: usize,
    through: Block,
    since: Option<Xid>,
) -> Result<Rewrites> {
    let relation = Relation::of(deployment, table)?;
    let names = [&deployment.schema, &relation.table.name].map(|name| (name as _, Type::TEXT));
    let denied = client.query_typed(DENIED, &names).await;
    if !denied.map_err(classify)?.is_empty() {
        return Ok(Rewrites {
            last_kept: None,
            first_rewritten: None,
            is_untraceable: true,
        });
    }
    let sql = select(&relation, through, since);
    let (locked, row, ended) = join3(
        lock(client, &[&relation], BY_INDEX),
        client.query_typed_one(&sql, &[]),
        end(client),
    )
    .await;
    let row = locked.and(row.map_err(classify))?;
    ended?;
    let (last_kept, count): (Option<Block>, i64) = (column(&row, 0)?, column(&row, 2)?);
    let is_copy = column::<bool>(&row, 3)? || count == MOST_VERSIONS;
    let is_untraceable = count > 0 && last_kept.is_none() && is_copy;
    Ok(Rewrites {
        last_kept,
        first_rewritten: column::<Option<Block>>(&row, 1)?.filter(|_| !is_untraceable),
        is_untraceable,
    })
}

/// Walks graph-node's index of closed versions back to the last one that is not newer. That is cheap,
/// and is not misled by an old row whose transaction's number has come round again. A table that is
/// itself newer was rebuilt or restored, so that all of its rows are.
fn select(Relation { name, .. }: &Relation<'_>, through: Block, since: Option<Xid>) -> String {
    // An age that is not positive is that of a transaction which is yet to come, or has wrapped round.
    let age = since.map_or("0".into(), |Xid(xid)| format!("age('{xid}'::xid)::int8"));
    let is_newer = format!("({age} <= 0 or age(xmin) between 0 and {age} - 1)");
    let closed = |above: &str| {
        format!(
            "(select {UPPER} as block, {is_newer} as is_newer from {name}
               where {UPPER} > {above} and {UPPER} <= {through} and {UPPER} < 2147483647
               order by 1 desc limit {MOST_VERSIONS}) closed"
        )
    };
    format!(
        "with kept as (select block from {} where not is_newer order by block desc limit 1)
         select (select block from kept), min(block), count(*),
                (select {is_newer} from pg_type where typrelid = {}::regclass)
           from {}",
        closed("-1"),
        literal(name),
        closed("coalesce((select block from kept), -1)"),
    )
}
