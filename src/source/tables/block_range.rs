//! Reads what a range of blocks did, from the tables and in one snapshot.

use futures_util::future::{join, try_join_all};
use tokio_postgres::error::SqlState;
use tokio_postgres::{Client, Statement};

use super::relation::{Relation, UPPER};
use super::survey;
use super::transaction::{BY_INDEX, SPLITTABLE, begin, copy_and_end, end, prepare};
use crate::database::classify;
use crate::interpret::VersionEvent;
use crate::model::{Block, Result};
use crate::source::{BlockRangeRead, BlockRangeRequest, BlockRangeTable, VidRanges};
use crate::spill::Sorter;

/// The copies that make up a read, and the table of each.
struct Copies {
    statements: Vec<Statement>,
    parts: Vec<BlockRangeTable>,
    vids: VidRanges,
}

pub async fn read(client: &Client, request: &BlockRangeRequest) -> Result<BlockRangeRead> {
    let (after, through) = (request.after.block, request.through);
    let relations = request
        .tables
        .iter()
        .map(|part| Relation::of(&request.deployment, part.table));
    let relations = relations.collect::<Result<Vec<_>>>()?;
    let relations = Vec::from_iter(&relations);
    let splittable = through - after > 1;
    let limit = if splittable { SPLITTABLE } else { "" };
    let settings = format!("{BY_INDEX} {limit};");
    let state = begin(client, &request.deployment, &relations, &settings);
    let (state, copies) = join(state, copies(client, request, &relations)).await;
    let (state, copies) = (state?, copies?);
    if !state.can_read_as_of(request.after) || state.head.as_ref().is_none_or(|h| h.block < through)
    {
        end(client).await?;
        return Ok(BlockRangeRead::Refused(state));
    }
    let Some(Copies {
        statements,
        parts,
        vids,
    }) = copies
    else {
        end(client).await?;
        return Ok(BlockRangeRead::TooLarge);
    };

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
        Ok(events) => Ok(BlockRangeRead::Read {
            events,
            state,
            vids,
        }),
        // Fewer blocks may fit in memory, and need no temporary file.
        Err(error) if splittable => {
            tracing::warn!("{}; reading fewer blocks at a time", error.message);
            Ok(BlockRangeRead::TooLarge)
        }
        Err(error) => Err(error),
    }
}

/// `None` if a survey took too long.
async fn copies(
    client: &Client,
    request: &BlockRangeRequest,
    relations: &[&Relation<'_>],
) -> Result<Option<Copies>> {
    let (mut vids, tables) = (request.vids.clone(), request.tables.iter().zip(relations));
    let mut surveys = Vec::new();
    for (part, relation) in tables
        .clone()
        .filter(|(_, relation)| !relation.table.immutable)
    {
        if let Some(asked) = vids.survey(part.table, request.after, request.through) {
            surveys.push(async move {
                let answer = survey::run(client, request.deployment.key.id, relation, &asked);
                Ok::<_, tokio_postgres::Error>((part.table, asked, answer.await?))
            });
        }
    }
    let answers = match try_join_all(surveys).await {
        Err(error) if error.code() == Some(&SqlState::QUERY_CANCELED) => return Ok(None),
        answers => answers.map_err(classify)?,
    };
    for (table, asked, answer) in answers {
        vids.record(table, &asked, answer);
    }
    let (mut parts, mut all_selects) = (Vec::new(), Vec::new());
    for (part, relation) in tables {
        all_selects.extend(selects(
            relation,
            part,
            &vids,
            request.after.block,
            request.through,
        ));
        parts.resize(all_selects.len(), *part);
    }
    let statements = prepare(client, &all_selects).await?;
    Ok(Some(Copies {
        statements,
        parts,
        vids,
    }))
}

/// The versions that opened in the range, and the older ones that closed in it.
fn selects(
    relation: &Relation<'_>,
    &BlockRangeTable { table, net }: &BlockRangeTable,
    vids: &VidRanges,
    after: Block,
    through: Block,
) -> Vec<String> {
    let (lower, whole) = (relation.lower(), relation.select(usize::MAX));
    let mut opened = format!("{lower} > {after} and {lower} <= {through}");
    if relation.table.immutable {
        return vec![format!("{whole} where {opened} order by {lower}")];
    }
    if net {
        opened += &format!(" and {UPPER} > {through}");
    }
    // `is true` and the order leave the planner only the primary key.
    let opened = vids.range(table, after, through).map(|vids| {
        let (first, last) = vids.into_inner();
        format!(
            "{whole} where vid between '{first}' and '{last}' and ({opened}) is true order by vid"
        )
    });
    // Without the order it may take the BRIN index, and so scan the whole table at every read.
    let closed = format!(
        "{} where {UPPER} > {after} and {UPPER} <= {through} and {UPPER} < 2147483647
                  and ({lower} <= {after}) is true order by {UPPER}",
        relation.select(if net { 1 } else { usize::MAX })
    );
    opened.into_iter().chain([closed]).collect()
}
