//! Makes a topic equal a load by publishing the differences.
//!
//! The load's rows are staged on disk. When it ends they are sorted beside the topic's latest
//! records, and what differs is published, in as many transactions as it takes. Those carry no
//! checkpoint: after a crash the stored one still shows an unfinished load, which starts again and
//! finds that much less to publish.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use rdkafka::Message;
use rdkafka::message::{BorrowedMessage, Headers};

use super::cluster::{Cluster, Extent};
use super::producer::Producer;
use super::record::{self, Format, Record};
use crate::compare::{Entry, Side, fingerprint};
use crate::model::{BlockRange, Change, FeedId, Op, Result, digest};
use crate::sink::{Keep, Load};

/// Well within the transaction timeout.
const LONGEST_TRANSACTION: Duration = Duration::from_secs(5);

/// A load's records. An entry's fields: the row's fingerprint (none for a delete), the record's
/// value, and the values of its headers.
#[derive(Default)]
pub struct Staged {
    pub side: Side,
    count: u64,
    /// Feeds that this one replaces.
    pub evicted: Vec<FeedId>,
}

impl Staged {
    /// Returns the memory that the change takes.
    pub fn push(&mut self, format: &Format, change: &Change, record: &mut Record) -> Result<usize> {
        let headers = format.encode(change, record)?;
        let row = (change.op != Op::Delete).then(|| format.row(&change.row));
        let print = row.transpose()?.map(|row| fingerprint(&row));
        let fields = [print.as_ref().map(|print| &print[..]), Some(&record.value)];
        let fields = fields
            .into_iter()
            .chain(headers.iter().map(|header| header.value));
        self.count += 1;
        self.side
            .push(record.key.as_bytes(), &self.count.to_be_bytes(), fields)
    }
}

/// What to make of a record that holds a row.
pub enum Claim {
    /// Another feed's, which is left alone unless the load has its key.
    Foreign,
    /// Ours, and to be removed unless the load has its key or this keeps it.
    Ours(Keep),
}

/// Orders a key's records. They are in two partitions once partitions have been added, and then
/// time decides.
#[derive(Default)]
pub struct Order(BTreeMap<i32, i64>);

impl Order {
    /// Never negative. Call it for each partition's records in turn.
    pub fn rank(&mut self, message: &BorrowedMessage<'_>) -> i128 {
        let clock = self.0.entry(message.partition()).or_default();
        *clock = message.timestamp().to_millis().unwrap_or(0).max(*clock);
        i128::from(*clock) << 64 | i128::from(message.offset())
    }
}

/// The latest record of each key in a topic.
pub struct Held(Entry);

impl Held {
    /// Reads a topic.
    pub fn read(
        cluster: &Cluster,
        format: &Format,
        extent: Extent,
        mut claim: impl FnMut(&BorrowedMessage<'_>) -> Claim,
    ) -> Result<Side> {
        let (mut side, mut order) = (Side::default(), Order::default());
        cluster.scan(format.topic(), extent, |message| {
            let (key, rank) = (
                message.key().unwrap_or_default(),
                &order.rank(message).to_be_bytes(),
            );
            match (claim(message), record::live_value(message)) {
                (Claim::Ours(keep), Some(value)) => {
                    let (row, current) = format.row_in(value);
                    let print = fingerprint(if current { &row } else { &[] });
                    let kept = keeps(keep, format, &row).then_some(&[][..]);
                    let last = (!format.tombstones).then_some(&row[..]);
                    side.push(key, rank, [Some(&print[..]), kept, last])?
                }
                _ => side.push(key, rank, [])?,
            };
            Ok(ControlFlow::Continue(()))
        })?;
        Ok(side)
    }

    /// `None` unless the record holds one of our rows.
    pub fn ours(entry: Option<Entry>) -> Option<Self> {
        entry.filter(|entry| entry.field(0).is_some()).map(Self)
    }

    pub fn key(&self) -> &[u8] {
        self.0.key()
    }

    pub fn fingerprint(&self) -> Option<&[u8]> {
        self.0.field(0)
    }

    fn is_kept(&self) -> bool {
        self.0.field(1).is_some()
    }

    fn row(&self) -> &[u8] {
        self.0.field(2).unwrap_or_default()
    }
}

fn keeps(keep: Keep, format: &Format, row: &[u8]) -> bool {
    let Keep::ClosedBy { column, block } = keep else {
        return keep == Keep::Everything;
    };
    format
        .text_in(row, column)
        .and_then(|range| BlockRange::parse(&range))
        .is_some_and(|range| range.closed_by(block))
}

/// Publishes what it takes to get from `held` to `staged`, and returns how many records that was.
pub fn publish(
    producer: &mut Producer,
    format: &Format,
    load: &Load,
    held: Side,
    staged: Side,
) -> Result<u64> {
    let (topic, mut record) = (format.topic(), Record::default());
    let (mut count, mut opened) = (0, Instant::now());
    held.join(staged, |held, staged| {
        if !producer.is_open() {
            opened = Instant::now();
        } else if opened.elapsed() > LONGEST_TRANSACTION {
            producer.commit()?;
            opened = Instant::now();
        }
        match (Held::ours(held), staged) {
            (held, Some(staged))
                if held.as_ref().and_then(Held::fingerprint) != staged.field(0) =>
            {
                let value = staged.field(1).unwrap_or_default();
                let headers = record::headers(staged.fields().skip(2).flatten());
                producer.send(topic, None, staged.key(), value, headers)?;
            }
            (Some(held), None) if !held.is_kept() => {
                let id = format!(
                    "{}-{}-x{}",
                    format.feed.id,
                    load.epoch,
                    digest([held.key()], 32)
                );
                let headers = format.encode_removal(&id, load.block, held.row(), &mut record);
                producer.send(topic, None, held.key(), &record.value, headers)?;
            }
            _ => return Ok(()),
        }
        count += 1;
        Ok(())
    })?;
    producer.commit()?;
    Ok(count)
}
