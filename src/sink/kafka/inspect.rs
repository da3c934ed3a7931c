//! Reads a topic back as it was at the checkpoint, although the writer has moved on.

use std::ops::ControlFlow;

use async_trait::async_trait;
use rdkafka::Message;
use rdkafka::message::BorrowedMessage;

use super::KafkaSink;
use super::record::{self, Format};
use super::reload::Order;
use super::writer::{WIDENED, Writer, at_topic};
use crate::checkpoint::{Checkpoint, FeedRecord};
use crate::compare::fingerprint;
use crate::model::{Cause, Change, Position, Result};
use crate::sink::inspect::{Inspect, Reading, RowStatus, RowSummary, Rows, Scope};

#[async_trait]
impl Inspect for KafkaSink {
    async fn rows(&mut self, scope: &Scope) -> Result<Reading<Rows>> {
        let scope = scope.clone();
        self.call(move |writer| rows(writer, &scope)).await
    }

    async fn expect(&mut self, scope: &Scope, changes: Vec<Change>) -> Result<Vec<RowSummary>> {
        let scope = scope.clone();
        self.call(move |writer| {
            let format = writer.format(&scope.feed)?;
            let expected = changes.iter().map(|change| {
                let (key, row) = (format.key(&change.row)?, format.row(&change.row)?);
                let rank = change.id.vid.into();
                Ok(RowSummary {
                    rank,
                    ..print(&scope, &format, key.as_bytes(), &row)
                })
            });
            expected.collect()
        })
        .await
    }
}

fn rows(writer: &mut Writer, scope: &Scope) -> Result<Reading<Rows>> {
    let (feed, topic) = (&scope.feed, &scope.feed.target);
    // The checkpoint comes first, so that the extent has all of its records.
    let checkpoint = writer.checkpoint()?;
    let served = checkpoint
        .as_ref()
        .and_then(|checkpoint| checkpoint.served(&feed.id));
    let exists = writer
        .cluster
        .partitions(topic)
        .map_err(at_topic(topic))?
        .is_some();
    let (Some(stored), Some((track, state)), true) = (&checkpoint, served, exists) else {
        return Ok(Reading {
            checkpoint,
            content: None,
        });
    };
    writer.assume_shared(feed, state.incarnation.revision.ends_with(WIDENED));
    let (format, cluster) = (writer.format(feed)?, &writer.cluster);
    let (mut rows, mut order) = (Rows::default(), Order::default());
    let mut visit = |message: &BorrowedMessage<'_>| {
        let (key, rank) = (message.key().unwrap_or_default(), order.rank(message));
        let bare = |status, rank| RowSummary {
            key: key.into(),
            status,
            rank,
            ..RowSummary::default()
        };
        let ours = record::feeder(message).map(|id| id == feed.id.0);
        let found = match (ours, record::live_value(message)) {
            // It counts only if compaction has taken what was there before.
            (Some(true), _) if is_later(message, stored, state, &track.position) => {
                bare(RowStatus::Unknown, i128::MIN)
            }
            (Some(true), Some(value)) => match format.row_in(value) {
                (row, true) => RowSummary {
                    rank,
                    ..print(scope, &format, key, &row)
                },
                (_, false) => RowSummary {
                    rank,
                    ..print(scope, &format, key, b"{}")
                },
            },
            (Some(false), Some(_)) => bare(RowStatus::Unknown, rank),
            _ => bare(RowStatus::Removed, rank),
        };
        rows.push(&found).map(ControlFlow::Continue)
    };
    let scanned = cluster
        .extent(topic)
        .and_then(|extent| cluster.scan(topic, extent, &mut visit));
    scanned.map_err(at_topic(topic))?;
    Ok(Reading {
        checkpoint,
        content: Some(rows),
    })
}

/// Whether one of the feed's own records was committed after the checkpoint.
fn is_later(
    message: &BorrowedMessage<'_>,
    checkpoint: &Checkpoint,
    feed: &FeedRecord,
    position: &Position,
) -> bool {
    // An id begins with the feed, the epoch and, except in a load, the count of reverts.
    let mut parts = record::event_id(message)
        .unwrap_or_default()
        .split('-')
        .skip(1);
    let mut number = || parts.next()?.parse::<u32>().ok();
    let (epoch, undone) = (number(), number());
    if epoch != Some(feed.epoch) {
        return epoch > Some(checkpoint.epoch);
    }
    let block = record::header(message, record::BLOCK).and_then(|block| block.parse().ok());
    match record::header(message, record::CAUSE) {
        Some(cause) if cause == Cause::Block.name() => {
            (undone, block)
                > (
                    Some(position.events.revert_count),
                    Some(position.blocks.delivered),
                )
        }
        _ => undone > Some(position.events.revert_count),
    }
}

fn print(scope: &Scope, format: &Format, key: &[u8], row: &[u8]) -> RowSummary {
    let mut print = RowSummary {
        key: key.into(),
        label: String::from_utf8_lossy(key).into(),
        fingerprint: fingerprint(row).into(),
        block_range: scope
            .range_column
            .and_then(|column| format.text_in(row, column)),
        ..RowSummary::default()
    };
    if !scope.volatile.is_empty() {
        let mut members = record::members(row);
        for column in scope
            .volatile
            .iter()
            .filter_map(|&n| scope.feed.shape.columns.get(n))
        {
            members.remove(&column.name);
        }
        print.fingerprint = fingerprint(&serde_json::to_vec(&members).unwrap_or_default()).into();
    }
    print
}
