//! One feed's changes as records.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::value::RawValue;

use super::record_log::{Headers, Record, RecordFormat};
use crate::model::{Block, Cause, Change, Op, Result, digest};
use crate::sink::{Feed, Load};

/// Follows a key in a [`slot`](Encoder::slot): a flag and a partition.
const SLOT_SUFFIX: usize = 5;

pub struct Encoder {
    pub feed: Arc<Feed>,
    pub format: Box<dyn RecordFormat>,
}

/// Holds one record's parts, and is reused for the next.
#[derive(Default)]
pub struct Buffers {
    key: String,
    value: Vec<u8>,
    event_id: String,
    block: itoa::Buffer,
}

impl Encoder {
    pub fn encode<'a>(&'a self, change: &Change, out: &'a mut Buffers) -> Result<Record<'a>> {
        out.key = self.format.key(&change.row)?;
        out.event_id.clear();
        change.write_event_id(&self.feed.id, &mut out.event_id);
        out.value.clear();
        let has_value = change.op != Op::Delete || !self.format.has_tombstones();
        if has_value {
            let written = self
                .format
                .write_value(change, &out.event_id, &mut out.value);
            written.map_err(|error| self.feed.in_row(error, change))?;
        }
        let block = (&mut out.block, change.id.block);
        Ok(Record {
            partition: self.format.partition(out.key.as_bytes()),
            key: out.key.as_bytes(),
            value: has_value.then_some(&out.value),
            headers: self.headers(&out.event_id, change.op, change.id.cause, block),
        })
    }

    /// The delete of `row`, which the log has in `slot` and a load does not.
    pub fn removal<'a>(
        &'a self,
        slot: &'a [u8],
        row: &[u8],
        load: &Load,
        out: &'a mut Buffers,
    ) -> Result<Record<'a>> {
        let (key, partition) = split_slot(slot);
        // One key can be removed from several partitions, and each event needs an id of its own.
        let is_home = partition == self.format.partition(key);
        let name = digest([if is_home { key } else { slot }], 32);
        out.event_id = format!("{}-{}-x{name}", self.feed.id, load.epoch);
        out.value.clear();
        let has_value = !self.format.has_tombstones();
        if has_value {
            self.format
                .write_removal(row, load.block, &out.event_id, &mut out.value)?;
        }
        let block = (&mut out.block, load.block);
        Ok(Record {
            partition,
            key,
            value: has_value.then_some(&out.value),
            headers: self.headers(&out.event_id, Op::Delete, Cause::Load, block),
        })
    }

    fn headers<'a>(
        &'a self,
        event_id: &'a str,
        op: Op,
        cause: Cause,
        (digits, block): (&'a mut itoa::Buffer, Block),
    ) -> Headers<'a> {
        Headers {
            event_id,
            op: op.letter(),
            cause: cause.name(),
            block: digits.format(block),
            deployment: &self.feed.deployment.hash,
        }
    }

    /// Names a key in one partition. A record replaces only those of its own partition, so once
    /// partitions have been added a key can hold a row in several. Its other slots sort before the
    /// one that it belongs in, so a row that moves is deleted first and published again after.
    pub fn slot(&self, key: &[u8], partition: i32) -> Vec<u8> {
        let is_home = partition == self.format.partition(key);
        [key, &[is_home.into()], &partition.to_be_bytes()].concat()
    }

    /// The value of a text column in a flat row.
    pub fn text_in(&self, row: &[u8], column: usize) -> Option<String> {
        text_in(row, &self.feed.shape.columns.get(column)?.name)
    }
}

pub fn split_slot(slot: &[u8]) -> (&[u8], i32) {
    let parts = slot.split_last_chunk::<SLOT_SUFFIX>();
    parts.map_or((slot, 0), |(key, [_, partition @ ..])| {
        (key, i32::from_be_bytes(*partition))
    })
}

pub fn members(row: &[u8]) -> BTreeMap<String, &RawValue> {
    serde_json::from_slice(row).unwrap_or_default()
}

/// The value of a text member in a flat row.
pub fn text_in(row: &[u8], name: &str) -> Option<String> {
    serde_json::from_str(members(row).get(name)?.get()).ok()
}
