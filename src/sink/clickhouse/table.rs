//! How one feed's rows are written to its table, and found in it again.

use std::time::Duration;

use bytes::Bytes;
use serde::Deserialize;

use super::options::ClickHouseOptions;
use super::sql::{ident, list, literal};
use super::types::{ColumnType, write_length, write_string};
use crate::compare::fingerprint;
use crate::model::{Column, FeedId, GID_COLUMN, Result, Row, Value, printable};
use crate::sink::Keep;
use crate::sink::inspect::Scope;
use crate::sink::protocol::upsert::{Placement, Scan, Sweep, UpsertTable, Version};

/// An array cannot be NULL, so this column names those that stand for it.
pub const NULL_LISTS: &str = "_gs_null_lists";

/// The prefix keeps these from hiding a column of the table.
#[derive(clickhouse::Row, Deserialize)]
pub struct Scanned {
    #[serde(rename = "_gs_label")]
    pub label: String,
    #[serde(rename = "_gs_range")]
    pub range: String,
    #[serde(rename = "_gs_key")]
    pub key: [u8; 32],
    #[serde(rename = "_gs_fingerprint")]
    pub fingerprint: [u8; 32],
}

#[derive(PartialEq)]
pub struct Slot {
    pub column: Column,
    pub ty: ColumnType,
    pub type_name: String,
}

impl Slot {
    fn is_null_list(&self, field: Option<&[u8]>) -> bool {
        field.is_none() && self.ty.is_array()
    }

    fn write(&self, field: Option<&[u8]>, deleted: bool, out: &mut Vec<u8>) -> Result<()> {
        if field.is_none() && (deleted || self.ty.is_array()) {
            self.ty.write_blank(out);
            return Ok(());
        }
        let Column { name, ty } = &self.column;
        let written =
            Value::decode(*ty, field).and_then(|value| self.ty.write(value, ty.scalar, out));
        written.map_err(|error| {
            error
                .at(printable(&format!("column `{name}` ({})", self.type_name)))
                .remedy("give the column a wider type, in `schema_override` and with ALTER TABLE")
        })
    }
}

#[derive(PartialEq)]
pub struct Table {
    /// Qualified and quoted.
    name: String,
    definition: u64,
    rows_per_insert: usize,
    flush_interval: Duration,
    /// Quoted: the feed's, perhaps [`NULL_LISTS`], the version, and the delete flag.
    columns: Vec<String>,
    /// Their names and types, which start each insert.
    pub header: Bytes,
    slots: Vec<Slot>,
    placement: Vec<Placement>,
}

impl Table {
    pub fn new(
        name: String,
        definition: u64,
        options: &ClickHouseOptions,
        columns: &[(&str, &str)],
        slots: Vec<Slot>,
        placement: Vec<Placement>,
    ) -> Self {
        let (names, types): (Vec<&str>, Vec<&str>) = columns.iter().copied().unzip();
        let mut header = Vec::new();
        write_length(columns.len(), &mut header);
        for text in names.iter().chain(&types) {
            write_string(text.as_bytes(), &mut header);
        }
        Self {
            name,
            definition,
            rows_per_insert: options
                .batch_size
                .map_or(usize::MAX, |rows| rows.get() as usize),
            flush_interval: options.flush_interval,
            columns: names.into_iter().map(ident).collect(),
            header: header.into(),
            slots,
            placement,
        }
    }

    /// The columns of the data, of the version, and of the delete flag.
    fn column_names(&self) -> (String, &str, &str) {
        match &self.columns[..] {
            [data @ .., version, deleted] => (data.join(", "), version, deleted),
            _ => Default::default(),
        }
    }

    pub fn insert_into(&self) -> String {
        format!("INSERT INTO {} ({})", self.name, self.columns.join(", "))
    }

    /// The statements that cheaply look for rows to sweep, and that sweep them.
    pub fn sweep(&self, sweep: &Sweep<'_>) -> (String, String) {
        let (table, (data, version, _)) = (&self.name, self.column_names());
        let below = number(sweep.version);
        let older = format!("{} AND {version} < {below}", belongs_to(sweep.feed));
        let stale = match sweep.keep {
            Keep::Everything => "false".into(),
            Keep::Nothing => "true".into(),
            Keep::ClosedBy { column, block } => {
                let (range, end) = (&self.columns[column], literal(r",(\d+)\)$"));
                format!("ifNull(toInt64OrNull(extract({range}, {end})) > {block}, true)")
            }
        };
        let filter = format!("{older} AND {stale}");
        let select = format!("SELECT {data}, {below}, 1 FROM {table} FINAL WHERE {filter}");
        (
            format!("SELECT toUInt8(1) FROM {table} WHERE {filter} LIMIT 1"),
            format!("{} {select}", self.insert_into()),
        )
    }

    /// The columns in a summary's key, or else those in its fingerprint.
    fn digested(&self, scope: &Scope, key: bool) -> impl Iterator<Item = (usize, &Slot)> {
        self.slots.iter().enumerate().filter(move |(index, _)| {
            (!key || self.placement[*index] != Placement::None) && !scope.volatile.contains(index)
        })
    }

    /// Selects a [`Scanned`] for each row.
    pub fn scan(&self, scope: &Scope, scan: &Scan) -> String {
        let (_, version, deleted) = self.column_names();
        let digest = |key| {
            let values = self.digested(scope, key).map(|(index, slot)| {
                let (column, name) = (&self.columns[index], literal(&slot.column.name));
                match slot.ty.is_array() {
                    true => format!("{column}, has({NULL_LISTS}, {name})"),
                    false => column.clone(),
                }
            });
            format!("SHA256(formatRowNoNewline('RowBinary', {}))", list(values))
        };
        let text = |index: &usize| {
            format!(
                "toValidUTF8(ifNull(toString({}), ''))",
                self.columns[*index]
            )
        };
        let own = belongs_to(&scope.feed.id);
        let filter = match scan {
            Scan::Live => format!("FINAL WHERE {own}"),
            Scan::Written(versions) => {
                let [start, end] = [versions.start, versions.end].map(number);
                format!("WHERE {own} AND {version} + {deleted} >= {start} AND {version} < {end}")
            }
        };
        format!(
            "SELECT arrayStringConcat([{}], ':') AS _gs_label, {} AS _gs_range, {} AS _gs_key, \
             {} AS _gs_fingerprint FROM {} {filter}",
            list(scope.feed.shape.key.iter().map(text)),
            scope.range_column.as_ref().map_or("''".into(), text),
            digest(true),
            digest(false),
            self.name,
        )
    }
}

pub fn belongs_to(feed: &FeedId) -> String {
    format!("startsWith({GID_COLUMN}, {})", literal(&format!("{feed}-")))
}

fn number(Version(version): Version) -> String {
    format!("toUInt128('{version}')")
}

impl UpsertTable for Table {
    fn definition(&self) -> u64 {
        self.definition
    }

    fn placement(&self) -> &[Placement] {
        &self.placement
    }

    fn rows_per_insert(&self) -> usize {
        self.rows_per_insert
    }

    fn flush_interval(&self) -> Duration {
        self.flush_interval
    }

    fn encode(&self, row: &Row, version: Version, deleted: bool, out: &mut Vec<u8>) -> Result<()> {
        let (mut fields, mut null_lists) = (row.fields(), Vec::new());
        for slot in &self.slots {
            let field = fields.next().flatten();
            null_lists.extend(slot.is_null_list(field).then_some(&slot.column.name));
            slot.write(field, deleted, out)?;
        }
        if self.columns.len() > self.slots.len() + 2 {
            write_length(null_lists.len(), out);
            for name in null_lists {
                write_string(name.as_bytes(), out);
            }
        }
        out.extend_from_slice(&version.0.to_le_bytes());
        out.push(deleted.into());
        Ok(())
    }

    fn digests(&self, scope: &Scope, row: &Row) -> Result<(Vec<u8>, Vec<u8>)> {
        let digest = |key| -> Result<Vec<u8>> {
            let mut bytes = Vec::new();
            for (index, slot) in self.digested(scope, key) {
                let field = row.field(index);
                slot.write(field, false, &mut bytes)?;
                bytes.extend(slot.ty.is_array().then_some(u8::from(field.is_none())));
            }
            Ok(fingerprint(&bytes).into())
        };
        Ok((digest(true)?, digest(false)?))
    }
}
