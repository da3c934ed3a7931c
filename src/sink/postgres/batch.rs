//! Rows on their way to the server: tuples for `COPY`, or one binary array per column for a
//! statement, which then serves one row or thousands.

use std::fmt::Write;

use bytes::{BufMut, Bytes};
use chrono::{DateTime, Datelike};
use tokio_postgres::types::Type as PgType;

use super::list_domains;
use super::request::Param;
use super::session::IN_TRANSACTION;
use crate::model::{Change, Error, Op, Result, Scalar, Shape, Type, Value};
use crate::sink::batches::batches;

/// One statement takes this much, or one row. A larger one costs the server more for each row.
const MAX_BYTES: usize = 512 << 10;

/// Cuts changes into runs of at most `max_rows` and [`MAX_BYTES`].
pub fn split<'a>(
    changes: impl IntoIterator<Item = &'a Change>,
    max_rows: usize,
) -> Vec<Vec<&'a Change>> {
    batches(changes, max_rows, MAX_BYTES, |it| it.row.encoded().len())
}

pub fn copy_tuples(shape: &Shape, changes: &[&Change], with_vid: bool) -> Bytes {
    let size = changes.iter().map(|change| change.row.encoded().len() + 14);
    let mut tuples = Vec::with_capacity(size.sum());
    for change in changes {
        tuples.put_u16(shape.columns.len() as u16 + u16::from(with_vid));
        tuples.put_slice(change.row.encoded());
        if with_vid {
            tuples.put_i32(8);
            tuples.put_i64(change.id.vid);
        }
    }
    tuples.into()
}

/// The columns that a statement takes.
pub struct Arrays {
    /// By index in the feed; `None` is not sent.
    types: Vec<Option<Type>>,
    /// One more column has each row's vid, or NULL for a delete.
    with_vid: bool,
    /// Otherwise they go as text, since a sink that has not been claimed may lack the domains.
    has_binary_lists: bool,
}

impl Arrays {
    pub fn new(shape: &Shape, sent: impl Fn(usize) -> bool, with_vid: bool) -> Self {
        let columns = shape.columns.iter().enumerate();
        let types = columns.map(|(n, column)| sent(n).then_some(column.ty));
        Self {
            types: types.collect(),
            with_vid,
            has_binary_lists: false,
        }
    }

    /// The same, in a sink that has been claimed.
    pub fn for_writing(shape: &Shape, sent: impl Fn(usize) -> bool, with_vid: bool) -> Self {
        Self {
            has_binary_lists: true,
            ..Self::new(shape, sent, with_vid)
        }
    }

    /// Preparing a statement that has a domain would take several round trips, to look that up.
    pub fn can_be_prepared(&self) -> bool {
        !self.types.iter().flatten().any(|ty| self.has_domain(*ty))
    }

    fn has_domain(&self, ty: Type) -> bool {
        ty.list && self.has_binary_lists
    }

    /// The rows as a `FROM` item called `s`, whose columns are `c0`, `c1` and so on.
    pub fn source(&self) -> String {
        let sent = self.types.iter().enumerate();
        let sent = sent.filter_map(|(n, ty)| Some((format!("c{n}"), (*ty)?)));
        let vid = self
            .with_vid
            .then(|| ("vid".into(), Type::of(Scalar::Int8)));
        let columns = (1..).zip(sent.chain(vid)).map(|(n, (name, ty))| {
            let array = match self.has_domain(ty) {
                true => format!("${n}::{}[]", list_domains::name(ty.scalar)),
                false => format!("${n}"),
            };
            format!("unnest({array})::{} as {name}", ty.postgres_name())
        });
        let columns = Vec::from_iter(columns).join(", ");
        format!("(select {columns} where {IN_TRANSACTION}) s")
    }

    pub fn params(&self, changes: &[&Change]) -> Result<Vec<Param>> {
        let array = |ty: Type| {
            let item = if ty.list { Scalar::Text } else { ty.scalar };
            let (item_oid, oid) = item.postgres_oids();
            // Dimensions, flags, item type, length and lower bound.
            let header = [1, 1, item_oid, changes.len() as u32, 1];
            // The server takes a domain from the statement, and ignores the header's type for it.
            let known = PgType::from_oid(oid).filter(|_| !self.has_domain(ty));
            (
                known.unwrap_or(PgType::UNKNOWN),
                header.map(u32::to_be_bytes).concat(),
            )
        };
        let mut arrays = Vec::from_iter(self.types.iter().map(|ty| ty.map(array)));
        let mut vids = self.with_vid.then(|| array(Type::of(Scalar::Int8)));
        let mut text = String::new();
        for change in changes {
            let columns = arrays.iter_mut().zip(&self.types);
            for ((array, ty), mut field) in columns.zip(change.row.fields()) {
                let Some(((_, array), ty)) = array.as_mut().zip(*ty) else {
                    continue;
                };
                if ty.list && !self.has_binary_lists && field.is_some() {
                    text.clear();
                    write_literal(Value::decode(ty, field)?, &mut text)?;
                    field = Some(text.as_bytes());
                }
                put_field(array, field);
            }
            if let Some((_, array)) = &mut vids {
                let vid = change.id.vid.to_be_bytes();
                put_field(array, (change.op != Op::Delete).then_some(&vid));
            }
        }
        let param = |(ty, array)| Param::new(ty, Some(array));
        Ok(arrays
            .into_iter()
            .flatten()
            .chain(vids)
            .map(param)
            .collect())
    }
}

fn put_field(array: &mut Vec<u8>, field: Option<&[u8]>) {
    array.put_i32(field.map_or(-1, |value| value.len() as i32));
    array.extend_from_slice(field.unwrap_or_default());
}

/// Appends the text that Postgres reads as this list, or as this item of one.
fn write_literal(value: Value<'_>, out: &mut String) -> Result<()> {
    // Writing to a String cannot fail.
    let _ = match value {
        Value::Null => out.write_str("NULL"),
        Value::Boolean(_) | Value::Int(_) | Value::Int8(_) => return value.write_text(out),
        Value::Numeric(number) => {
            let plain = number.to_plain_string();
            let (whole, fraction) = plain.split_once('.').unwrap_or((&plain, ""));
            write!(out, "{whole}.{fraction:0<0$}", number.scale.into())
        }
        Value::Text(text) => write!(
            out,
            "\"{}\"",
            text.replace('\\', r"\\").replace('"', "\\\"")
        ),
        Value::Bytes(bytes) => write!(out, r"\\x{}", hex::encode(bytes)),
        Value::Timestamp(micros) => {
            let time = DateTime::from_timestamp_micros(micros);
            let time = time.ok_or_else(|| Error::definite("a timestamp is out of range"))?;
            let ((common_era, year), rest) = (time.year_ce(), time.format("%m-%d %T%.6f"));
            let era = if common_era { "AD" } else { "BC" };
            write!(out, "{year:04}-{rest}+00 {era}")
        }
        Value::List(list) => {
            out.push('{');
            for (n, item) in list.items().enumerate() {
                out.push_str(if n > 0 { "," } else { "" });
                write_literal(item?, out)?;
            }
            out.write_char('}')
        }
    };
    Ok(())
}
