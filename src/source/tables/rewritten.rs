//! Finds where a new fork's versions begin, by the transactions that wrote them.

use futures_util::future::join3;
use tokio_postgres::Client;

use super::relation::{Relation, UPPER};
use super::transaction::{end, lock};
use crate::database::{classify, column, literal};
use crate::model::{Block, Deployment, Result, Xid};

pub async fn first_rewritten(
    client: &Client,
    deployment: &Deployment,
    tables: &[usize],
    through: Block,
    since: Xid,
) -> Result<Option<Block>> {
    let mut first = Vec::new();
    for &table in tables {
        let relation = Relation::of(deployment, table)?;
        let sql = select(&relation, through, since);
        let (locked, row, ended) = join3(
            lock(client, &[&relation], ""),
            client.query_typed_one(&sql, &[]),
            end(client),
        )
        .await;
        let row = locked.and(row.map_err(classify))?;
        ended?;
        first.extend(column::<Option<Block>>(&row, 0)?);
    }
    Ok(first.into_iter().min())
}

/// Walks graph-node's index of closed versions back to the last one that is not newer. That is cheap,
/// and is not misled by an old row whose transaction's number has come round again. A table that is
/// itself newer was rebuilt or restored, so that all of its rows are.
fn select(Relation { name, .. }: &Relation<'_>, through: Block, Xid(since): Xid) -> String {
    let is_newer = format!("age(xmin) between 0 and age('{since}'::xid)::int8 - 1");
    let closed = format!("from {name} where {UPPER} <= {through} and {UPPER} < 2147483647");
    format!(
        "select min({UPPER}) {closed}
            and {UPPER} > coalesce((select max({UPPER}) {closed} and not {is_newer}), -1)
            and not (select {is_newer} from pg_type where typrelid = {}::regclass)",
        literal(name)
    )
}
