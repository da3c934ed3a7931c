//! The change log's rows, and the folder that each belongs in.

use std::fmt::Write;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::options::FileOptions;
use super::place::Place;
use crate::model::{
    Cause, Change, Column, Error, Result, Row, RowBuilder, Scalar, Type, Value, digest,
};
use crate::sink::Feed;
use crate::spill::Record;

pub const OP: &str = "_gs_op";
pub const CAUSE: &str = "_gs_cause";
/// They follow the row's own columns. The last three order the changes to one key.
const OWN_COLUMNS: [(&str, Scalar); 7] = [
    (OP, Scalar::Text),
    (CAUSE, Scalar::Text),
    ("_gs_block_number", Scalar::Int),
    ("_gs_event_id", Scalar::Text),
    ("_gs_epoch", Scalar::Int8),
    ("_gs_version", Scalar::Int8),
    ("_gs_sequence", Scalar::Int8),
];
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_');
/// File systems take 255 bytes, and S3 1,024 for a whole key.
const LONGEST_FOLDER: usize = 160;

/// How one feed is logged.
pub struct Log {
    pub feed: Arc<Feed>,
    pub place: Arc<Place>,
    pub options: FileOptions,
    pub columns: Vec<Column>,
    partitions: Vec<usize>,
}

impl Log {
    pub fn new(feed: &Arc<Feed>, options: &FileOptions, place: &Arc<Place>) -> Result<Self> {
        let mut columns = feed.shape.columns.clone();
        for (name, scalar) in OWN_COLUMNS {
            if feed.shape.position(name).is_some() {
                return Err(Error::definite(format!(
                    "the change log has a column `{name}` of its own"
                ))
                .remedy("give the stream's column another name"));
            }
            columns.push(Column::new(name, Type::of(scalar)));
        }
        let partitions = options.partition_columns();
        let partitions = partitions
            .iter()
            .map(|name| feed.column(name, "partition_columns"));
        Ok(Self {
            feed: feed.clone(),
            place: place.clone(),
            options: options.clone(),
            columns,
            partitions: partitions.collect::<Result<_>>()?,
        })
    }

    pub fn row(
        &self,
        change: &Change,
        sequence: i64,
        id: &mut String,
        out: &mut RowBuilder,
    ) -> Row {
        id.clear();
        change.write_event_id(&self.feed.id, id);
        // `EventId::version` within its epoch, in the 63 bits that every reader can compare.
        let version = match change.id.cause {
            Cause::Load => 0,
            _ => (i64::from(change.id.undone) << 32) + i64::from(change.id.block) + 2,
        };
        out.extend(change.row.encoded());
        out.push(Some(change.op.goldsky_letter().as_bytes()));
        out.push(Some(change.id.cause.name().as_bytes()));
        out.push(Some(&change.id.block.to_be_bytes()));
        out.push(Some(id.as_bytes()));
        for number in [change.id.epoch.into(), version, sequence] {
            out.push(Some(&number.to_be_bytes()));
        }
        out.finish()
    }

    /// Hive's `column=value/` for each partition column.
    pub fn partition(&self, row: &Row) -> Result<String> {
        let mut path = String::new();
        for &index in &self.partitions {
            let Some(column) = self.columns.get(index) else {
                continue;
            };
            let mut text = String::new();
            match Value::decode(column.ty, row.field(index))? {
                Value::Null => text.push_str("__HIVE_DEFAULT_PARTITION__"),
                value => value.write_text(&mut text)?,
            }
            // Writing to a String cannot fail.
            let _ = write!(path, "{}/", folder(&column.name, &text));
        }
        Ok(path)
    }
}

fn folder(column: &str, value: &str) -> String {
    let escape = |text| utf8_percent_encode(text, ESCAPED);
    let name = format!("{}={}", escape(column), escape(value));
    if name.len() <= LONGEST_FOLDER {
        return name;
    }
    format!("{}={}", escape(column), digest([value], 32))
}

/// A row that waits to be published. Sorting brings the rows of each file together, in order.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Entry {
    /// Among the sink's logs.
    pub log: u32,
    pub partition: String,
    pub sequence: i64,
    pub row: Row,
}

impl Entry {
    pub fn shares_file_with(&self, other: &Self) -> bool {
        self.log == other.log && self.partition == other.partition
    }
}

impl Record for Entry {
    fn size(&self) -> usize {
        size_of::<Self>() + self.partition.len() + self.row.encoded().len()
    }

    fn encode(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(&self.log.to_be_bytes());
        out.extend_from_slice(&self.sequence.to_be_bytes());
        out.extend_from_slice(&(self.partition.len() as u32).to_be_bytes());
        out.extend_from_slice(self.partition.as_bytes());
        out.extend_from_slice(self.row.encoded());
    }

    fn decode(mut bytes: Bytes) -> Option<Self> {
        let (log, sequence) = (bytes.try_get_u32().ok()?, bytes.try_get_i64().ok()?);
        let length = bytes.try_get_u32().ok()? as usize;
        let partition = std::str::from_utf8(bytes.get(..length)?).ok()?.to_owned();
        bytes.advance(length);
        Some(Self {
            log,
            partition,
            sequence,
            row: Row::from_encoded(bytes),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::folder;

    #[test]
    fn a_value_stays_one_short_folder() {
        assert_eq!(folder("name", "../a*é\n"), "name=%2E%2E%2Fa%2A%C3%A9%0A");
        assert_eq!(folder("name", &"x".repeat(300)).len(), "name=".len() + 32);
    }
}
