//! The change log's rows, and the folder that each belongs in.

use std::collections::BTreeSet;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, PercentEncode, utf8_percent_encode};

use super::number_type::NumberType;
use super::options::FileOptions;
use super::root::Root;
use crate::model::{
    Cause, Change, Column, Error, Result, Row, RowBuilder, Scalar, Type, Value, digest, printable,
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
pub struct ChangeLog {
    pub feed: Arc<Feed>,
    pub root: Arc<Root>,
    pub options: FileOptions,
    pub columns: Vec<Column>,
    /// What `schema_override` says of each.
    pub number_types: Vec<Option<NumberType>>,
    /// Each level of folders: its column, and what comes before `=` in their names.
    partitions: Vec<(usize, String)>,
    null_partition: &'static str,
}

impl ChangeLog {
    /// `keys_in_use` are those of the first level of the partition folders that exist.
    pub fn new(feed: &Arc<Feed>, root: &Arc<Root>, keys_in_use: &BTreeSet<String>) -> Result<Self> {
        let options: &FileOptions = feed.options.get()?;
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
        // pyarrow fails on a key that is also a column of the files, or that is always Hive's NULL,
        // and skips one that starts with `_`. Release 0.1 wrote all three. Its folders keep their
        // names, since readers have been told them.
        let names = options.partition_columns();
        let is_old = names
            .first()
            .is_some_and(|name| keys_in_use.contains(&escape(name).to_string()));
        let partition = |name: &String| {
            let mut key = name.clone();
            while !is_old && feed.shape.position(&key).is_some() {
                key = format!("by_{}", key.strip_prefix('_').unwrap_or(&key));
            }
            Ok((
                feed.column(name, "partition_columns")?,
                escape(&key).to_string(),
            ))
        };
        let number_type = |column: &Column| {
            let ty = options.number_types.get(&column.name).copied();
            match column.ty.scalar {
                Scalar::Int | Scalar::Int8 | Scalar::BigInt | Scalar::BigDecimal => Ok(ty),
                _ if ty.is_none() => Ok(None),
                _ => Err(Error::definite(format!(
                    "`schema_override` names `{}`, which is no number",
                    printable(&column.name)
                ))
                .remedy("CAST it in a transform")),
            }
        };
        Ok(Self {
            feed: feed.clone(),
            root: root.clone(),
            options: options.clone(),
            number_types: columns.iter().map(number_type).collect::<Result<_>>()?,
            columns,
            partitions: names.iter().map(partition).collect::<Result<_>>()?,
            null_partition: if is_old {
                "__HIVE_DEFAULT_PARTITION__"
            } else {
                "NULL"
            },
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

    /// Says which value of a logged row an error is about.
    pub fn blame(&self, error: Error, row: &Row, column: &Column) -> Error {
        let Feed { entity, shape, .. } = &*self.feed;
        let key = printable(&row.key_text(shape, &shape.key).unwrap_or_default());
        let column = printable(&column.name);
        error.at(format_args!("{entity} `{key:.200}`, column `{column}`"))
    }

    /// Hive's `key=value/` for each partition column.
    pub fn partition(&self, row: &Row) -> Result<String> {
        let mut path = String::new();
        for (index, key) in &self.partitions {
            let mut text = String::new();
            match Value::decode(self.columns[*index].ty, row.field(*index))? {
                Value::Null => text.push_str(self.null_partition),
                value => value.write_text(&mut text)?,
            }
            path.extend([&folder(key, &text), "/"]);
        }
        Ok(path)
    }
}

fn escape(text: &str) -> PercentEncode<'_> {
    utf8_percent_encode(text, ESCAPED)
}

fn folder(key: &str, value: &str) -> String {
    // Escaping only makes a value longer, and it may have megabytes.
    let name = (value.len() <= LONGEST_FOLDER).then(|| format!("{key}={}", escape(value)));
    name.filter(|name| name.len() <= LONGEST_FOLDER)
        .unwrap_or_else(|| format!("{key}={}", digest([value], 32)))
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
    pub fn is_in(&self, log: u32, partition: &str) -> bool {
        self.log == log && self.partition == partition
    }
}

impl Record for Entry {
    fn size(&self) -> usize {
        size_of::<Self>() + self.partition.len() + self.row.encoded().len()
    }

    fn sort_key(&self) -> Self {
        let row = Row::from_encoded(Bytes::new());
        Self {
            row,
            ..self.clone()
        }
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
