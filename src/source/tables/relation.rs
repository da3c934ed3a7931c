//! The SQL for one entity table, and the rows that it selects.

use std::fmt::Write;

use bytes::{Buf, Bytes};

use crate::database::ident;
use crate::interpret::Version;
use crate::model::{Block, Deployment, Error, Fields, Result, Row, Scalar, Table};
use crate::source::ScanTable;

/// Spelled as in graph-node's indexes, so that Postgres can use them.
pub(super) const UPPER: &str = "coalesce(upper(block_range), 2147483647)";

pub(super) struct Relation<'a> {
    pub table: &'a Table,
    pub name: String,
}

impl<'a> Relation<'a> {
    pub fn of(deployment: &'a Deployment, index: usize) -> Result<Self> {
        let table = deployment
            .tables
            .get(index)
            .ok_or_else(|| malformed("table"))?;
        Ok(Self {
            table,
            name: format!("{}.{}", ident(&deployment.schema), ident(&table.name)),
        })
    }

    pub fn lower(&self) -> &'static str {
        if self.table.immutable {
            "\"block$\""
        } else {
            "lower(block_range)"
        }
    }

    /// Selects what [`parse`] reads, with the first `columns` columns.
    pub fn select(&self, columns: usize) -> String {
        format!("select {} from {}", self.fields(columns), self.name)
    }

    pub fn fields(&self, columns: usize) -> String {
        let upper = if self.table.immutable {
            "null::int4"
        } else {
            "upper(block_range)"
        };
        let mut sql = format!("vid, {}, {upper}", self.lower());
        for column in self.table.columns.iter().take(columns) {
            // An enum's array carries the enum's OID, which means nothing elsewhere.
            let cast = if column.ty.list && column.ty.scalar == Scalar::Text {
                "::text[]"
            } else {
                ""
            };
            let _ = write!(sql, ", {}{cast}", ident(&column.name));
        }
        sql
    }
}

pub(super) fn malformed(what: &str) -> Error {
    Error::definite(format!(
        "the source sent a {what} that graphtap cannot read"
    ))
}

/// A row of a binary COPY. Postgres sends one per message, the first after the file's header.
pub(super) fn parse(mut message: Bytes) -> Result<Option<Version>> {
    if message.starts_with(b"PGCOPY\n") {
        message.advance(message.len().min(19));
    }
    if message.try_get_i16().map_err(|_| malformed("row"))? < 0 {
        return Ok(None);
    }
    let mut fields = Fields::over(&message);
    let vid = fields
        .next()
        .flatten()
        .and_then(|vid| vid.try_into().ok())
        .map(i64::from_be_bytes);
    let mut block = || {
        fields
            .next()
            .flatten()?
            .try_into()
            .ok()
            .map(i32::from_be_bytes)
    };
    let (Some(vid), Some(lower), upper) = (vid, block(), block()) else {
        return Err(malformed("row"));
    };
    message.advance(message.len() - fields.rest().len());
    Ok(Some(Version {
        vid,
        lower,
        upper,
        fields: Row::from_encoded(message),
    }))
}

/// Holds for the versions that a scan at `block` reads.
pub(super) fn wanted(relation: &Relation<'_>, part: &ScanTable, block: Block) -> String {
    let lower = relation.lower();
    let mut wanted = format!("{lower} <= {block}");
    if !part.history && !relation.table.immutable {
        wanted = format!("block_range @> ({block})::int4");
    }
    if let Some(after) = part.after {
        let _ = write!(wanted, " and {lower} > {after}");
    }
    wanted
}
