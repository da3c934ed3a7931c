//! Avro records as the flat JSON rows that reloads and `verify` compare.

use std::collections::HashMap;

use super::encode::{NULL, PRESENT};
use super::schema::{OP_FIELD, Schema};
use crate::model::{Scalar, Type, Value};
use crate::sink::Feed;
use crate::sink::encoding::JsonValues;
use crate::sink::json::write_value;

/// Reads the records of one schema.
pub struct Decoder {
    /// Each field's type, and its member's opening in JSON unless it is no part of the row.
    fields: Vec<(Type, Option<String>)>,
}

impl Decoder {
    /// A field gets the name of the feed's column that it stands for, if there is one.
    pub fn new(schema: &Schema, feed: &Feed) -> Self {
        let own = Schema::of(feed, false).map_or(Vec::new(), |schema| schema.0);
        let pairs = own.iter().zip(&feed.shape.columns);
        let names: HashMap<_, _> = pairs
            .map(|(field, column)| (&field.name, &column.name))
            .collect();
        let fields = schema.0.iter().map(|field| {
            let other = (field.name != OP_FIELD).then_some(&field.name);
            let name = names.get(&field.name).copied().or(other);
            let name = name.map(|name| serde_json::Value::from(name.as_str()));
            (field.ty, name.map(|name| format!("{name}:")))
        });
        Self {
            fields: fields.collect(),
        }
    }

    /// As `JsonEncoder::encode_row` spells it for GraphQL, or `None` if the record is malformed.
    pub fn flat_row(&self, mut record: &[u8]) -> Option<Vec<u8>> {
        let mut row = Vec::with_capacity(record.len() * 3);
        row.push(b'{');
        for (ty, opening) in &self.fields {
            let Some(opening) = opening else {
                copy_value(&mut record, *ty, &mut Vec::new())?;
                continue;
            };
            separate(b'{', &mut row);
            row.extend_from_slice(opening.as_bytes());
            copy_value(&mut record, *ty, &mut row)?;
        }
        row.push(b'}');
        record.is_empty().then_some(row)
    }
}

fn separate(opening: u8, out: &mut Vec<u8>) {
    if out.last() != Some(&opening) {
        out.push(b',');
    }
}

fn copy_value(input: &mut &[u8], ty: Type, out: &mut Vec<u8>) -> Option<()> {
    let value = match (*input.split_off_first()?, ty.scalar) {
        (NULL, _) => Value::Null,
        (PRESENT, scalar) if ty.list => return copy_array(input, scalar, out),
        (PRESENT, Scalar::Boolean) => Value::Boolean(*input.split_off_first()? != 0),
        (PRESENT, Scalar::Int) => Value::Int(read_long(input)?.try_into().ok()?),
        (PRESENT, Scalar::Int8 | Scalar::Timestamp) => Value::Int8(read_long(input)?),
        (PRESENT, Scalar::Bytes) => Value::Bytes(read_bytes(input)?),
        (PRESENT, _) => Value::Text(str::from_utf8(read_bytes(input)?).ok()?),
        _ => return None,
    };
    write_value(value, ty.scalar, JsonValues::Graphql, out).ok()
}

fn copy_array(input: &mut &[u8], scalar: Scalar, out: &mut Vec<u8>) -> Option<()> {
    out.push(b'[');
    loop {
        let count = read_long(input)?;
        if count == 0 {
            out.push(b']');
            return Some(());
        }
        // A negative count is followed by the block's size.
        if count < 0 {
            read_long(input)?;
        }
        for _ in 0..count.unsigned_abs() {
            separate(b'[', out);
            copy_value(input, Type::of(scalar), out)?;
        }
    }
}

fn read_bytes<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = usize::try_from(read_long(input)?).ok()?;
    input.split_off(..length)
}

fn read_long(input: &mut &[u8]) -> Option<i64> {
    let mut zigzag = 0_u64;
    for shift in (0..64).step_by(7) {
        let byte = *input.split_off_first()?;
        zigzag |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some((zigzag >> 1).cast_signed() ^ -(zigzag & 1).cast_signed());
        }
    }
    None
}
