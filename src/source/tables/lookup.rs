//! Reads single entities by id, through the index that graph-node itself finds them by.

use std::collections::BTreeMap;

use futures_util::future::join;
use tokio_postgres::Client;

use super::relation::{Relation, malformed};
use super::transaction::{begin, cancelled, copy_and_end, prepare};
use crate::database::literal;
use crate::model::{Deployment, Result, Row, Value, Xid};
use crate::source::{Ending, Found, SourceState};

const MOST_BYTES: usize = 8 << 20;

pub async fn still_live(
    client: &Client,
    deployment: &Deployment,
    endings: &[Ending],
) -> Result<Option<(SourceState, Vec<Found>)>> {
    let mut asked: BTreeMap<usize, Vec<&Ending>> = BTreeMap::new();
    for ending in endings {
        asked.entry(ending.table).or_default().push(ending);
    }
    let relations = asked.keys().map(|&table| Relation::of(deployment, table));
    let relations = relations.collect::<Result<Vec<_>>>()?;
    let mut selects = Vec::new();
    for (endings, relation) in asked.values().zip(&relations) {
        let values = endings.iter().map(|ending| values(relation, ending));
        // No field's name has a `$`.
        selects.push(format!(
            r#"select {}, t.xmin, age(t.xmin) >= (select age(xmin) from pg_class where oid = t.tableoid)
                 from {} t join (values {}) as asked ("id$", "at$")
                   on id = "id$" and block_range @> "at$""#,
            relation.fields(usize::MAX),
            relation.name,
            values.collect::<Result<Vec<_>>>()?.join(", ")
        ));
    }
    let relations = Vec::from_iter(&relations);
    let (state, statements) = join(
        begin(client, deployment, &relations, ""),
        prepare(client, &selects),
    )
    .await;
    let (state, statements) = (state?, statements?);
    let (tables, mut found) = (Vec::from_iter(asked.into_keys()), Vec::new());
    let mut bytes = 0;
    let is_whole = copy_and_end(client, &statements, false, |index, mut version| {
        if endings.len() > 1 {
            bytes += version.fields.encoded().len();
        }
        if bytes > MOST_BYTES {
            return Ok(());
        }
        // The last two fields are not the entity's. Each has four bytes of length first.
        let (fields, &[_, _, _, _, a, b, c, d, _, _, _, _, may_be_copy]) = version
            .fields
            .encoded()
            .split_last_chunk()
            .ok_or_else(|| malformed("row"))?;
        version.fields = Row::from_encoded(fields.to_vec().into());
        found.push(Found {
            table: tables[index],
            version,
            written: Xid(u32::from_be_bytes([a, b, c, d])),
            may_be_copy: may_be_copy == 1,
        });
        Ok(())
    });
    if !is_whole.await? {
        return Err(cancelled());
    }
    Ok((bytes <= MOST_BYTES).then_some((state, found)))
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
