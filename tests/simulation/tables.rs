//! The reads of the model's tables.

use graphtap::interpret::VersionEvent;
use graphtap::model::{Row, ScanCursor};
use graphtap::source::{
    BlockRangeRead, BlockRangeRequest, Chunk, Scan, Survey, SurveyAnswer, Zone,
};
use graphtap::spill::Sorter;

use crate::database::{World, index};
use crate::subgraph::{Stored, Subgraph};

pub fn chunk(world: &mut World, scan: &Scan, from: ScanCursor) -> Chunk {
    let (part, key) = (scan.tables[from.table], &scan.deployment.key);
    let rows = world.database.subgraphs[index(key)].rows.iter();
    let mut rows: Vec<Stored> = rows
        .filter(|row| row.table == part.table && row.vid >= from.vid)
        .copied()
        .collect();
    rows.sort();
    let rest = rows.split_off(rows.len().min(world.random.usize(1..12)));
    let next = match rest.first().filter(|row| row.lower <= scan.block) {
        Some(row) => ScanCursor {
            vid: row.vid,
            ..from
        },
        None => ScanCursor {
            table: from.table + 1,
            ..ScanCursor::START
        },
    };
    let wanted = rows
        .iter()
        .filter_map(|row| row.seen_at(scan.block, part.history));
    let versions = wanted
        .filter(|row| Some(row.lower) > part.after)
        .map(|row| row.version())
        .collect();
    Chunk {
        table: part.table,
        versions,
        next,
        progress: 0.0,
        state: world.state(key),
    }
}

pub fn slice(world: &mut World, request: &BlockRangeRequest) -> BlockRangeRead {
    let (after, through) = (request.after.block, request.through);
    let state = world.state(&request.deployment.key);
    if !state.can_read_as_of(request.after) || state.head.as_ref().unwrap().block < through {
        world.count("refused slice");
        return BlockRangeRead::Refused(state);
    }
    if through - after > 1 && world.happens(2) {
        return BlockRangeRead::TooLarge;
    }
    let (mut marks, mut vids) = (Sorter::default(), request.vids.clone());
    for part in &request.tables {
        world.count(if part.net { "net slice" } else { "full slice" });
        let subgraph = index(&request.deployment.key);
        if let Some(asked) = vids.survey(part.table, request.after, through) {
            world.count(if asked.floor.is_some() {
                "survey above a floor"
            } else {
                "whole survey"
            });
            vids.record(
                part.table,
                &asked,
                survey(&world.database.subgraphs[subgraph], part.table, &asked),
            );
        }
        let range = vids.range(part.table, after, through);
        let is_found = |row: &&Stored| {
            row.lower <= after || range.as_ref().is_some_and(|range| range.contains(&row.vid))
        };
        let rows = &world.database.subgraphs[subgraph].rows;
        for row in rows
            .iter()
            .filter(|row| row.table == part.table)
            .filter(is_found)
        {
            let mut version = row.version();
            if part.net && row.lower <= after {
                let id = &version.fields.encoded()[..4 + version.id().len()];
                version.fields = Row::from_encoded(id.to_vec().into());
            } else if part.net && row.seen_at(through, false).is_none() {
                continue;
            }
            for mark in version.events_within(part.table, after, through) {
                marks
                    .push(if part.net {
                        VersionEvent {
                            block: through,
                            ..mark
                        }
                    } else {
                        mark
                    })
                    .unwrap();
            }
        }
    }
    BlockRangeRead::Read {
        events: marks.finish().unwrap(),
        state,
        vids,
    }
}

/// Each version is a zone of its own.
fn survey(subgraph: &Subgraph, table: usize, asked: &Survey) -> SurveyAnswer {
    let rows = subgraph.rows.iter().filter(|row| row.table == table);
    let found = rows.clone().filter(|row| {
        Some(row.vid) > asked.floor && row.lower > asked.after.block && row.lower <= asked.through
    });
    let lowest = found.clone().map(|row| row.vid).min().unwrap_or(i64::MAX);
    let zone = |row: &Stored| Zone {
        blocks: row.lower..=row.lower,
        vids: row.vid..=row.vid,
    };
    SurveyAnswer {
        zones: found.map(zone).collect(),
        below: rows.map(|row| row.vid).filter(|vid| *vid < lowest).max(),
        head: subgraph.block(),
    }
}
