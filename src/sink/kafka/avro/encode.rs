//! Rows in Avro's binary encoding, straight from their fields.

use serde_json::Value as Json;

use super::schema::Schema;
use crate::model::{Change, Column, Error, Op, Result, Scalar, Type, Value};
use crate::sink::{Feed, varint};

/// The branches of a union with null, as longs.
pub const NULL: u8 = 0;
pub const PRESENT: u8 = 2;

pub struct Encoder {
    pub schema: Schema,
    columns: Vec<Column>,
    with_op: bool,
    /// The schema's, once it is registered.
    pub id: Option<u32>,
}

impl Encoder {
    pub fn new(feed: &Feed, with_op: bool) -> Result<Self> {
        Ok(Self {
            schema: Schema::of(feed, with_op)?,
            columns: feed.shape.columns.clone(),
            with_op,
            id: None,
        })
    }

    pub fn encode(&self, change: &Change, out: &mut Vec<u8>) -> Result<()> {
        self.begin(out)?;
        let mut fields = change.row.fields();
        for Column { name, ty } in &self.columns {
            Value::decode(*ty, fields.next().flatten())
                .and_then(|value| write_value(value, out))
                .map_err(|error| error.at(format_args!("column `{name}`")))?;
        }
        self.end(change.op, out)
    }

    /// The delete of a flat row that was read back. What it lacks, or has as another type, is null.
    pub fn encode_removal(&self, row: &[u8], out: &mut Vec<u8>) -> Result<()> {
        self.begin(out)?;
        let row: Json = serde_json::from_slice(row).unwrap_or_default();
        for Column { name, ty } in &self.columns {
            let start = out.len();
            if write_json(&row[name], *ty, out).is_none() {
                out.truncate(start);
                out.push(NULL);
            }
        }
        self.end(Op::Delete, out)
    }

    fn begin(&self, out: &mut Vec<u8>) -> Result<()> {
        let id = self
            .id
            .ok_or_else(|| Error::transient("the schema is not registered"))?;
        out.push(0);
        out.extend_from_slice(&id.to_be_bytes());
        Ok(())
    }

    fn end(&self, op: Op, out: &mut Vec<u8>) -> Result<()> {
        match self.with_op {
            true => write_value(Value::Text(op.goldsky_letter()), out),
            false => Ok(()),
        }
    }
}

fn write_value(value: Value<'_>, out: &mut Vec<u8>) -> Result<()> {
    out.push(if matches!(value, Value::Null) {
        NULL
    } else {
        PRESENT
    });
    match value {
        Value::Null => {}
        Value::Boolean(value) => out.push(value.into()),
        Value::Int(number) => write_long(number.into(), out),
        Value::Int8(number) | Value::Timestamp(number) => write_long(number, out),
        Value::Text(text) => write_bytes(text.as_bytes(), out),
        Value::Bytes(bytes) => write_bytes(bytes, out),
        Value::Numeric(number) => {
            // The length comes first, but is known last.
            let start = out.len();
            number.write_plain(out);
            let digits = out.len() - start;
            write_long(digits as i64, out);
            out[start..].rotate_left(digits);
        }
        Value::List(list) => {
            begin_array(list.fields().count(), out);
            list.items().try_for_each(|item| write_value(item?, out))?;
            out.push(0);
        }
    }
    Ok(())
}

/// `json` is in GraphQL's spelling.
fn write_json(json: &Json, ty: Type, out: &mut Vec<u8>) -> Option<()> {
    let bytes;
    let value = match ty.scalar {
        _ if json.is_null() => Value::Null,
        scalar if ty.list => {
            let items = json.as_array()?;
            out.push(PRESENT);
            begin_array(items.len(), out);
            for item in items {
                write_json(item, Type::of(scalar), out)?;
            }
            out.push(0);
            return Some(());
        }
        Scalar::Boolean => Value::Boolean(json.as_bool()?),
        Scalar::Int => Value::Int(json.as_i64()?.try_into().ok()?),
        Scalar::Int8 | Scalar::Timestamp => Value::Int8(json.as_str()?.parse().ok()?),
        Scalar::Text | Scalar::BigInt | Scalar::BigDecimal => Value::Text(json.as_str()?),
        Scalar::Bytes => {
            bytes = hex::decode(json.as_str()?.strip_prefix("0x")?).ok()?;
            Value::Bytes(&bytes)
        }
    };
    write_value(value, out).ok()
}

/// An array is one block of items, unless it is empty, and then a block of none.
fn begin_array(count: usize, out: &mut Vec<u8>) {
    if count > 0 {
        write_long(count as i64, out);
    }
}

fn write_bytes(bytes: &[u8], out: &mut Vec<u8>) {
    write_long(bytes.len() as i64, out);
    out.extend_from_slice(bytes);
}

fn write_long(number: i64, out: &mut Vec<u8>) {
    let zigzag = (number << 1) ^ (number >> 63);
    varint::write(zigzag.cast_unsigned(), out);
}
