//! Reads what a range of blocks did, from the tables and in one snapshot.

use futures_util::future::join;
use tokio_postgres::Client;

use super::relation::Relation;
use super::transaction::{begin, copy_and_end, end, prepare};
use crate::interpret::VersionEvent;
use crate::model::{Block, Result};
use crate::source::{BlockRangeRead, BlockRangeRequest, BlockRangeTable};
use crate::spill::Sorter;

/// Spelled as in graph-node's indexes, so that Postgres can use them.
const UPPER: &str = "coalesce(upper(block_range), 2147483647)";

pub async fn read(client: &Client, request: &BlockRangeRequest) -> Result<BlockRangeRead> {
    let (after, through) = (request.after.block, request.through);
    let relations = request
        .tables
        .iter()
        .map(|part| Relation::of(&request.deployment, part.table));
    let relations = relations.collect::<Result<Vec<_>>>()?;
    let (mut parts, mut all_selects) = (Vec::new(), Vec::new());
    for (part, relation) in request.tables.iter().zip(&relations) {
        all_selects.extend(selects(relation, part.net, after, through));
        parts.resize(all_selects.len(), *part);
    }
    let relations = Vec::from_iter(&relations);
    let state = begin(client, &request.deployment, &relations, "");
    let (state, statements) = join(state, prepare(client, &all_selects)).await;
    let (state, statements) = (state?, statements?);
    if !state.can_read_as_of(request.after) || state.head.as_ref().is_none_or(|h| h.block < through)
    {
        end(client).await?;
        return Ok(BlockRangeRead::Refused(state));
    }

    let splittable = through - after > 1;
    let (mut events, mut could_sort) = (Sorter::default(), true);
    let is_whole = copy_and_end(client, &statements, splittable, |index, version| {
        let BlockRangeTable { table, net } = parts[index];
        let pushed = version
            .events_within(table, after, through)
            .try_for_each(|event| {
                let block = if net { through } else { event.block };
                events.push(VersionEvent { block, ..event })
            });
        pushed.inspect_err(|_| could_sort = false)
    })
    .await;
    let sorted = match is_whole {
        Ok(true) => events.finish(),
        Ok(false) => return Ok(BlockRangeRead::TooLarge),
        Err(error) if could_sort => return Err(error),
        Err(error) => Err(error),
    };
    match sorted {
        Ok(events) => Ok(BlockRangeRead::Read { events, state }),
        // Fewer blocks may fit in memory, and need no temporary file.
        Err(error) if splittable => {
            tracing::warn!("{}; reading fewer blocks at a time", error.message);
            Ok(BlockRangeRead::TooLarge)
        }
        Err(error) => Err(error),
    }
}

/// The versions that opened in the range, and the older ones that closed in it.
fn selects(relation: &Relation<'_>, net: bool, after: Block, through: Block) -> Vec<String> {
    let lower = relation.lower();
    let mut opened = format!(
        "{} where {lower} > {after} and {lower} <= {through}",
        relation.select(usize::MAX)
    );
    if relation.table.immutable {
        return vec![opened];
    }
    if net {
        opened += &format!(" and {UPPER} > {through}");
    }
    let closed = format!(
        "{} where {UPPER} > {after} and {UPPER} <= {through} and {UPPER} < 2147483647 and {lower} <= {after}",
        relation.select(if net { 1 } else { usize::MAX })
    );
    vec![opened, closed]
}
