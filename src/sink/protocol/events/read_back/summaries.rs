//! Reads a log back as it was at its checkpoint, although the writer has moved on.

use std::ops::ControlFlow;

use super::encoder::{Encoder, members, text_in};
use super::record_log::{Headers, RecordLog};
use crate::checkpoint::{Checkpoint, FeedRecord};
use crate::compare::fingerprint;
use crate::model::{CHAIN_COLUMN, Cause, Change, Position, Result};
use crate::sink::inspect::{RowStatus, RowSummary, Rows, Scope};

pub fn stored(
    log: &dyn RecordLog,
    encoder: &Encoder,
    scope: &Scope,
    is_later: impl Fn(Headers<'_>) -> bool,
) -> Result<Rows> {
    let (feed, mut rows, mut rank) = (&scope.feed, Rows::default(), 0);
    log.scan(&feed.target, &mut |record| {
        rank += 1;
        let bare = |status, rank| RowSummary {
            key: encoder.slot(record.key, record.partition),
            status,
            rank,
            ..RowSummary::default()
        };
        let found = match (record.feed().map(|id| id == feed.id.0), record.live_value()) {
            // It counts only if compaction has taken what was there before.
            (Some(true), _) if is_later(record.headers) => bare(RowStatus::Unknown, i128::MIN),
            (Some(true), Some(value)) => {
                let (row, is_current) = encoder.format.flat_row_in(value)?;
                let row: &[u8] = if is_current { &row } else { b"{}" };
                summarise(encoder, scope, (record.key, record.partition), row, rank)
            }
            (Some(false), Some(_)) => bare(RowStatus::Unknown, rank),
            _ => bare(RowStatus::Removed, rank),
        };
        rows.push(&found).map(ControlFlow::Continue)
    })?;
    Ok(rows)
}

/// The keys whose latest record is another program's row.
pub fn foreign(log: &dyn RecordLog, encoder: &Encoder, scope: &Scope) -> Result<Rows> {
    let (mut rows, mut rank) = (Rows::default(), 0);
    log.scan(&scope.feed.target, &mut |record| {
        rank += 1;
        let mut found = RowSummary {
            key: record.key.into(),
            rank,
            status: RowStatus::Removed,
            ..RowSummary::default()
        };
        if let (None, Some(value)) = (record.feed(), record.value) {
            let (row, _) = encoder.format.flat_row_in(value)?;
            found.block_range = scope
                .range_column
                .and_then(|column| encoder.text_in(&row, column));
            (found.chain, found.status) = (text_in(&row, CHAIN_COLUMN), RowStatus::Foreign);
        } else if rows.is_empty() {
            return Ok(ControlFlow::Continue(()));
        }
        rows.push(&found).map(ControlFlow::Continue)
    })?;
    Ok(rows)
}

pub fn expected(encoder: &Encoder, scope: &Scope, change: &Change) -> Result<RowSummary> {
    let format = &encoder.format;
    let (key, row) = (format.key(&change.row)?, format.flat_row(&change.row)?);
    let place = (key.as_bytes(), format.partition(key.as_bytes()));
    Ok(summarise(encoder, scope, place, &row, change.id.vid.into()))
}

/// Whether one of the feed's own records was committed after the checkpoint.
pub fn is_later(
    headers: Headers<'_>,
    checkpoint: &Checkpoint,
    feed: &FeedRecord,
    position: &Position,
) -> bool {
    // An id begins with the feed, the epoch and, except in a load, the count of reverts.
    let mut parts = headers.event_id.split('-').skip(1);
    let mut number = || parts.next()?.parse::<u32>().ok();
    let (epoch, reverts) = (number(), number());
    if epoch != Some(feed.epoch) {
        return epoch > Some(checkpoint.epoch);
    }
    let block = headers.block.parse().ok();
    let block = block.filter(|_| headers.cause == Cause::Block.name());
    let (own_reverts, own_block) = feed.events_through(position);
    (reverts, block) > (Some(own_reverts), Some(own_block))
}

fn summarise(
    encoder: &Encoder,
    scope: &Scope,
    (key, partition): (&[u8], i32),
    row: &[u8],
    rank: i128,
) -> RowSummary {
    let mut summary = RowSummary {
        key: encoder.slot(key, partition),
        rank,
        label: String::from_utf8_lossy(key).into(),
        fingerprint: fingerprint(row).into(),
        block_range: scope
            .range_column
            .and_then(|column| encoder.text_in(row, column)),
        ..RowSummary::default()
    };
    if partition != encoder.format.partition(key) {
        summary.label += &format!(" (in partition {partition})");
    }
    if !scope.volatile.is_empty() {
        let (mut members, columns) = (members(row), &scope.feed.shape.columns);
        for column in scope.volatile.iter().filter_map(|&n| columns.get(n)) {
            members.remove(&column.name);
        }
        summary.fingerprint = fingerprint(&serde_json::to_vec(&members).unwrap_or_default()).into();
    }
    summary
}
