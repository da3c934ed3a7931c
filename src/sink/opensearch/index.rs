//! How one feed's rows become documents, and how those are compared.

use chrono::{DateTime, SecondsFormat};
use serde_json::Value as Json;

use super::bulk::Action;
use super::mapping::VERSION_FIELD;
use crate::compare::fingerprint;
use crate::model::{Error, Result, Row, Scalar, Shape, Value};
use crate::sink::encoding::JsonValues;
use crate::sink::inspect::{RowSummary, Scope};
use crate::sink::json::write_value;
use crate::sink::protocol::upsert::{Placement, UpsertTable, Version};

#[derive(PartialEq)]
pub struct Index {
    pub name: String,
    definition: u64,
    shape: Shape,
    /// `"name":` for each column.
    openings: Vec<String>,
    /// A document's id is its `_gs_gid`, so no column moves it.
    placement: Vec<Placement>,
}

pub fn spell(Version(version): Version) -> String {
    format!("{version:032x}")
}

impl Index {
    pub fn new(name: &str, definition: u64, shape: &Shape) -> Self {
        let names = shape.columns.iter().map(|column| Json::from(&*column.name));
        Self {
            name: name.into(),
            definition,
            shape: shape.clone(),
            openings: names.map(|name| format!("{name}:")).collect(),
            placement: vec![Placement::None; shape.columns.len()],
        }
    }

    fn gid<'a>(&self, row: &'a Row) -> &'a [u8] {
        row.field(self.shape.gid()).unwrap_or_default()
    }

    fn write_document(&self, row: &Row, version: &str, out: &mut Vec<u8>) -> Result<()> {
        out.push(b'{');
        let columns = self.shape.columns.iter().zip(&self.openings);
        for ((column, opening), field) in columns.zip(row.fields()) {
            out.extend_from_slice(opening.as_bytes());
            Value::decode(column.ty, field)
                .and_then(|value| write_field(value, column.ty.scalar, out))
                .map_err(|error| error.at(format_args!("column `{}`", column.name)))?;
            out.push(b',');
        }
        for part in ["\"", VERSION_FIELD, "\":\"", version, "\"}"] {
            out.extend_from_slice(part.as_bytes());
        }
        Ok(())
    }

    /// A column's value in a document, as text.
    pub fn text(&self, document: &Json, column: usize) -> String {
        let value = self.shape.columns.get(column).map(|c| &document[&c.name]);
        match value {
            Some(Json::String(text)) => text.clone(),
            other => other.map(Json::to_string).unwrap_or_default(),
        }
    }

    pub fn label(&self, document: &Json) -> String {
        let parts = self.shape.key.iter().map(|&n| self.text(document, n));
        Vec::from_iter(parts).join(":")
    }

    pub fn summary(&self, scope: &Scope, id: &[u8], document: &Json) -> RowSummary {
        let columns = self.shape.columns.iter().enumerate();
        let compared = columns.filter(|(n, _)| !scope.volatile.contains(n));
        let values = Vec::from_iter(compared.map(|(_, column)| &document[&column.name]));
        RowSummary {
            key: id.into(),
            label: self.label(document),
            fingerprint: fingerprint(&serde_json::to_vec(&values).unwrap_or_default()).into(),
            block_range: scope.range_column.map(|n| self.text(document, n)),
            ..RowSummary::default()
        }
    }
}

/// As in GraphQL, but for times: a `date` field would take microseconds for milliseconds.
fn write_field(value: Value<'_>, scalar: Scalar, out: &mut Vec<u8>) -> Result<()> {
    match value {
        Value::Timestamp(micros) => {
            let time = DateTime::from_timestamp_micros(micros);
            let time = time.ok_or_else(|| Error::definite("a timestamp is out of range"))?;
            let text = time.to_rfc3339_opts(SecondsFormat::Micros, true);
            write_value(Value::Text(&text), Scalar::Text, JsonValues::Graphql, out)
        }
        Value::List(list) if scalar == Scalar::Timestamp => {
            out.push(b'[');
            for (n, item) in list.items().enumerate() {
                out.extend((n > 0).then_some(b','));
                write_field(item?, scalar, out)?;
            }
            out.push(b']');
            Ok(())
        }
        _ => write_value(value, scalar, JsonValues::Graphql, out),
    }
}

impl UpsertTable for Index {
    fn definition(&self) -> u64 {
        self.definition
    }

    fn placement(&self) -> &[Placement] {
        &self.placement
    }

    fn rows_per_insert(&self) -> usize {
        usize::MAX
    }

    fn encode(&self, row: &Row, version: Version, deleted: bool, out: &mut Vec<u8>) -> Result<()> {
        let version = spell(version);
        Action::encode(self.gid(row), deleted, out, |out| match deleted {
            true => {
                out.extend_from_slice(version.as_bytes());
                Ok(())
            }
            false => self.write_document(row, &version, out),
        })
    }

    fn digests(&self, scope: &Scope, row: &Row) -> Result<(Vec<u8>, Vec<u8>)> {
        let mut document = Vec::new();
        self.write_document(row, "", &mut document)?;
        let document = serde_json::from_slice(&document).unwrap_or_default();
        let summary = self.summary(scope, self.gid(row), &document);
        Ok((summary.key, summary.fingerprint))
    }
}
