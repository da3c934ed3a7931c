//! The end of a reload, as an event among the others.
//!
//! It is the delete of a key that no row has, with a value of the right type in every column. Every
//! receiver must accept such a delete, so one that knows nothing of markers is not disturbed.

use serde_json::json;

use super::log::LoadEnd;
use crate::model::{
    Cause, Change, EventId, Fields, List, Numeric, Op, Result, RowBuilder, Scalar, Shape, Value,
};
use crate::sink::Keep;

pub const MEMBER: &str = "_gs_load_end";

/// The value of [`MEMBER`], unless the load removes nothing.
pub fn details(shape: &Shape, end: &LoadEnd) -> Option<serde_json::Value> {
    let (column, block) = match end.keep {
        Keep::Nothing => (None, None),
        Keep::ClosedBy { column, block } => (shape.columns.get(column), Some(block)),
        Keep::Everything => return None,
    };
    let column = column.map(|column| &column.name);
    end.replaces
        .then(|| json!({"range_column": column, "keeps_closed_by": block}))
}

pub fn delete(shape: &Shape, end: &LoadEnd) -> Result<Change> {
    let gid = format!("{}-{:032}", end.feed, 0);
    let mut row = RowBuilder::default();
    for (index, column) in shape.columns.iter().enumerate() {
        // A receiver may store rows under their own key, which can well be empty or zero.
        let is_key = index == shape.gid() || shape.key.contains(&index);
        let (text, number) = if is_key { (&*gid, i32::MIN) } else { ("", 0) };
        match column.ty.scalar {
            scalar if column.ty.list => {
                row.push_with(|out| List::encode(scalar, Fields::over(&[]), out));
            }
            Scalar::Text | Scalar::Bytes => row.push(Some(text.as_bytes())),
            Scalar::Boolean => row.push(Some(&[0])),
            Scalar::Int => row.push(Some(&number.to_be_bytes())),
            Scalar::Int8 => row.push(Some(&i64::from(number).to_be_bytes())),
            Scalar::Timestamp => row.push(Some(&Value::encode_timestamp(number.into()))),
            Scalar::BigInt | Scalar::BigDecimal => {
                row.push_with(|out| Numeric::encode(&number.to_string(), out))?;
            }
        }
    }
    Ok(Change {
        op: Op::Delete,
        row: row.finish(),
        before: None,
        id: EventId {
            epoch: end.load.epoch,
            undone: 0,
            block: end.load.block,
            vid: 0,
            item: 0,
            cause: Cause::Load,
        },
        unix_millis: chrono::Utc::now().timestamp_millis(),
    })
}
