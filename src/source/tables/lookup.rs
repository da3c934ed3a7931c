//! Reads single entities by id, through the index that graph-node itself finds them by.

use std::collections::BTreeMap;

use tokio_postgres::Client;

use super::head;
use super::read::{Relation, begin, copy, end, malformed, with_timeout};
use crate::database::literal;
use crate::model::{Deployment, Error, Result, Row, Value, Xid};
use crate::source::{Ending, Found, SourceState};

pub async fn still_live(
    client: &Client,
    deployment: &Deployment,
    endings: &[Ending],
) -> Result<(SourceState, Vec<Found>)> {
    let mut asked: BTreeMap<usize, Vec<&Ending>> = BTreeMap::new();
    for ending in endings {
        asked.entry(ending.table).or_default().push(ending);
    }
    let relations = asked.keys().map(|&table| Relation::of(deployment, table));
    let relations = relations.collect::<Result<Vec<_>>>()?;
    let limit = "set local statement_timeout = '45s';";
    begin(client, &relations.iter().collect::<Vec<_>>(), limit).await?;
    let state = with_timeout(head::require(client, deployment)).await??;
    let mut found = Vec::new();
    for ((&table, endings), relation) in asked.iter().zip(&relations) {
        let values = endings.iter().map(|ending| values(relation, ending));
        // No field's name has a `$`.
        let select = format!(
            r#"select {}, t.xmin from {} t join (values {}) as asked ("id$", "at$")
                   on id = "id$" and block_range @> "at$""#,
            relation.fields(usize::MAX),
            relation.name,
            values.collect::<Result<Vec<_>>>()?.join(", ")
        );
        let whole = copy(client, &select, |mut version| {
            // The last field is `xmin`: four bytes of length, and four of value.
            let (fields, &[_, _, _, _, a, b, c, d]) = version
                .fields
                .encoded()
                .split_last_chunk()
                .ok_or_else(|| malformed("row"))?;
            version.fields = Row::from_encoded(fields.to_vec().into());
            found.push(Found {
                table,
                version,
                written: Xid(u32::from_be_bytes([a, b, c, d])),
            });
            Ok(())
        });
        if !whole.await? {
            return Err(Error::transient(format!(
                "a read of {} by id was cancelled, or took over 45 seconds; see that it has graph-node's index on id and block_range",
                relation.name
            )));
        }
    }
    end(client).await?;
    Ok((state, found))
}

fn values(relation: &Relation<'_>, Ending { id, block, .. }: &Ending) -> Result<String> {
    let column = relation.table.columns.first();
    let ty = column.ok_or_else(|| malformed("table"))?.ty;
    Ok(match Value::decode(ty, Some(id))? {
        Value::Text(id) => format!("({}::text, {block})", literal(id)),
        Value::Bytes(id) => format!("('\\x{}'::bytea, {block})", hex::encode(id)),
        Value::Int8(id) => format!("('{id}'::int8, {block})"),
        _ => return Err(malformed("kind of id")),
    })
}
