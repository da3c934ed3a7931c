//! Answered rows that wait for a commit, on disk if they are many.

use std::io::{Read, Seek, Write};
use std::sync::Arc;

use bytes::{Buf, BufMut, Bytes};
use tempfile::SpooledTempFile;

use crate::model::{Cause, Change, EventId, Op, Result, Row};
use crate::sink::contract::{Sink, Stage};
use crate::sink::feed::Feed;
use crate::spill::temp_file_error;

const MEMORY: usize = 4 << 20;
const OPS: [Op; 4] = [Op::Read, Op::Create, Op::Update, Op::Delete];
const CAUSES: [Cause; 3] = [Cause::Load, Cause::Block, Cause::Revert];

pub struct Spool {
    file: SpooledTempFile,
    /// Each with its length in the file.
    writes: Vec<(Arc<Feed>, Stage, usize)>,
}

impl Spool {
    pub fn new() -> Self {
        Self {
            file: SpooledTempFile::new(MEMORY),
            writes: Vec::new(),
        }
    }

    pub fn push(&mut self, feed: &Arc<Feed>, stage: Stage, changes: Vec<Change>) -> Result<()> {
        let mut bytes = Vec::with_capacity(changes.iter().map(Change::size).sum());
        changes.into_iter().for_each(|c| encode(&c, &mut bytes));
        self.writes.push((feed.clone(), stage, bytes.len()));
        self.file.write_all(&bytes).map_err(temp_file_error)
    }

    pub async fn write_to(mut self, sink: &mut dyn Sink) -> Result<()> {
        self.file.rewind().map_err(temp_file_error)?;
        for (feed, stage, length) in self.writes {
            let mut bytes = vec![0; length];
            self.file.read_exact(&mut bytes).map_err(temp_file_error)?;
            let (mut bytes, mut changes) = (Bytes::from(bytes), Vec::new());
            while !bytes.is_empty() {
                changes.push(decode(&mut bytes).ok_or_else(|| temp_file_error("it is damaged"))?);
            }
            sink.write(&feed, stage, changes).await?;
        }
        Ok(())
    }
}

fn encode(change: &Change, out: &mut Vec<u8>) {
    let Change { op, id, before, .. } = change;
    out.extend([*op as u8, id.cause as u8, before.is_some().into()]);
    out.put_u32(id.epoch);
    out.put_u32(id.undone);
    out.put_i32(id.block);
    out.put_i64(id.vid);
    out.put_u32(id.item);
    out.put_i64(change.unix_millis);
    for row in [&change.row].into_iter().chain(before) {
        out.put_u64(row.encoded().len() as u64);
        out.extend_from_slice(row.encoded());
    }
}

fn decode(bytes: &mut Bytes) -> Option<Change> {
    let [op, cause, has_before] = bytes.try_get_uint(3).ok()?.to_be_bytes()[5..] else {
        return None;
    };
    let id = EventId {
        epoch: bytes.try_get_u32().ok()?,
        undone: bytes.try_get_u32().ok()?,
        block: bytes.try_get_i32().ok()?,
        vid: bytes.try_get_i64().ok()?,
        item: bytes.try_get_u32().ok()?,
        cause: CAUSES.into_iter().find(|known| *known as u8 == cause)?,
    };
    let unix_millis = bytes.try_get_i64().ok()?;
    let mut row = || {
        let length = bytes.try_get_u64().ok()? as usize;
        (length <= bytes.len()).then(|| Row::from_encoded(bytes.split_to(length)))
    };
    Some(Change {
        op: OPS.into_iter().find(|known| *known as u8 == op)?,
        row: row()?,
        before: if has_before == 1 { Some(row()?) } else { None },
        id,
        unix_millis,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_comes_back_whole() {
        let row = |text: &'static str| Row::from_encoded(text.into());
        for (op, cause) in OPS.into_iter().zip(CAUSES.into_iter().cycle()) {
            let change = Change {
                op,
                row: row("new"),
                before: (op == Op::Update).then(|| row("older")),
                id: EventId {
                    epoch: 1,
                    undone: 2,
                    block: -3,
                    vid: 4 << 32,
                    item: 5,
                    cause,
                },
                unix_millis: 6,
            };
            let mut bytes = Vec::new();
            encode(&change, &mut bytes);
            let mut bytes = Bytes::from(bytes);
            assert_eq!(decode(&mut bytes), Some(change));
            assert!(bytes.is_empty());
        }
    }
}
