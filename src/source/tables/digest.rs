//! Digests of an entity table, range by range, each in a short transaction.

use std::ops::RangeInclusive;

use futures_util::future::join3;
use tokio_postgres::Client;

use super::readers::Readers;
use super::relation::{Relation, wanted};
use super::transaction::{BY_INDEX, begin, end};
use crate::database::{classify, column, digest_of, ident, literal};
use crate::model::{Block, Deployment, Result};
use crate::source::connections::Connections;
use crate::source::contract::{ScanTable, SourceState};

/// About a tenth of a second's work.
const RANGE_ROWS: i64 = 20_000;

/// Some versions of a table, as they stood at a block.
pub struct Selection<'a> {
    pub deployment: &'a Deployment,
    pub part: ScanTable,
    pub block: Block,
    /// Versions that closed at or below this block are left out.
    pub pruned: Block,
}

/// Cuts a table into ranges of vids, and returns the first of each.
pub async fn range_starts(
    db: &Connections,
    deployment: &Deployment,
    table: usize,
    rows: Option<i64>,
) -> Result<Vec<i64>> {
    let relation = Relation::of(deployment, table)?;
    let (client, rows) = (db.dedicated().await?, rows.unwrap_or(RANGE_ROWS));
    let (mut starts, mut next) = (Vec::new(), Some(i64::MIN));
    while let Some(vid) = next {
        starts.push(vid);
        let sql = format!(
            "select (select vid from {} where vid >= '{vid}'::int8 order by vid offset {rows} limit 1)",
            relation.name
        );
        next = ask(&client, deployment, &relation, &sql).await?.0;
    }
    db.give_back(client);
    Ok(starts)
}

pub async fn digest(
    readers: &Readers,
    selection: &Selection<'_>,
    vids: RangeInclusive<i64>,
) -> Result<(String, SourceState)> {
    let Selection {
        deployment,
        part,
        block,
        pruned,
    } = *selection;
    let relation = Relation::of(deployment, part.table)?;
    let mut wanted = wanted(&relation, &part, block);
    let mut blocks = relation.lower().to_owned();
    if !relation.table.immutable {
        let upper = format!("case when upper(block_range) <= {block} then upper(block_range) end");
        wanted += &format!(" and ({upper} <= {pruned}) is not true");
        blocks = format!("concat('[', {blocks}, ',', {upper}, ')')");
    }
    let fields = relation
        .table
        .columns
        .iter()
        .map(|field| format!("{}::{}", ident(&field.name), field.ty.postgres_name()));
    let values = ["vid::int8".into(), blocks].into_iter().chain(fields);
    let network = format!("{}::text", literal(&deployment.key.network));
    let values = Vec::from_iter(values.chain([network]));
    let sql = format!(
        "select {} from {} where vid between '{}'::int8 and '{}'::int8 and ({wanted}) is true",
        digest_of(&values),
        relation.name,
        vids.start(),
        vids.end(),
    );
    let read = readers.lend(|reader| async {
        let answer = ask(&reader.client, deployment, &relation, &sql).await?;
        Ok((reader, answer))
    });
    let (digest, state): (Option<String>, _) = read.await?;
    Ok((digest.unwrap_or_default(), state))
}

async fn ask<T: tokio_postgres::types::FromSqlOwned>(
    client: &Client,
    deployment: &Deployment,
    relation: &Relation<'_>,
    sql: &str,
) -> Result<(Option<T>, SourceState)> {
    let relations = [relation];
    let state = begin(client, deployment, &relations, BY_INDEX);
    let (state, rows, ended) = join3(state, client.query_typed(sql, &[]), end(client)).await;
    let (state, row) = (state?, rows.map_err(classify)?.pop());
    ended?;
    Ok((row.map_or(Ok(None), |row| column(&row, 0))?, state))
}
