//! Changes as JSON, in either envelope and either spelling. `docs/events.md` describes the result.

use std::borrow::Cow;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::Serialize;

use super::Feed;
use super::encoding::{Encoding, Envelope, JsonValues};
use crate::model::{Block, Cause, Change, Error, EventId, Op, Result, Row, Scalar, Type, Value};

/// Encodes the changes of one feed. Everything that they share is escaped once, here.
#[derive(Debug, Clone)]
pub struct JsonEncoder {
    encoding: Encoding,
    with_op: bool,
    members: Vec<Member>,
    /// Debezium's `source`, up to the block number.
    source: Vec<u8>,
}

#[derive(Debug, Clone)]
struct Member {
    name: String,
    /// `{"name":` for the first column and `,"name":` for the rest.
    opening: Vec<u8>,
    ty: Type,
}

impl JsonEncoder {
    /// `with_op` adds `_gs_op` to flat rows.
    pub fn new(feed: &Feed, encoding: Encoding, with_op: bool) -> Self {
        let columns = feed.shape.columns.iter().enumerate();
        let members = columns.map(|(index, column)| {
            let mut opening = vec![if index == 0 { b'{' } else { b',' }];
            write_string(&column.name, &mut opening);
            opening.push(b':');
            Member {
                name: column.name.clone(),
                opening,
                ty: column.ty,
            }
        });
        let mut source = Vec::new();
        for (opening, text) in [
            (r#","source":{"deployment":"#, &feed.deployment.hash),
            (r#","network":"#, &feed.deployment.network),
            (r#","entity":"#, &feed.entity),
        ] {
            source.extend_from_slice(opening.as_bytes());
            write_string(text, &mut source);
        }
        source.extend_from_slice(br#","block":"#);
        Self {
            encoding,
            with_op,
            members: members.collect(),
            source,
        }
    }

    /// [`encode_with_id`](Self::encode_with_id) where no header can carry the id of a flat row.
    pub fn encode_standalone(&self, change: &Change, id: &str, out: &mut Vec<u8>) -> Result<()> {
        self.encode_with_id(change, id, out)?;
        if self.encoding.envelope == Envelope::Row {
            add_member(out, "_gs_event_id", id);
        }
        Ok(())
    }

    /// Appends one JSON object, with no line break in it or after it.
    pub fn encode_with_id(&self, change: &Change, event_id: &str, out: &mut Vec<u8>) -> Result<()> {
        if self.encoding.envelope == Envelope::Row {
            self.encode_row(&change.row, out)?;
            self.add_op(change.op, out);
            return Ok(());
        }
        self.encode_sides(change, [r#"{"before":"#, r#","after":"#], out)?;
        let EventId { block, cause, .. } = change.id;
        self.write_tail(change.op, change.unix_millis, block, cause, event_id, out);
        Ok(())
    }

    /// Appends the row before the change and the row after it, each behind its opening.
    pub fn encode_sides(
        &self,
        change: &Change,
        openings: [&str; 2],
        out: &mut Vec<u8>,
    ) -> Result<()> {
        let sides = match change.op {
            Op::Delete => [Some(&change.row), None],
            _ => [change.before.as_ref(), Some(&change.row)],
        };
        for (opening, row) in openings.into_iter().zip(sides) {
            out.extend_from_slice(opening.as_bytes());
            match row {
                Some(row) => self.encode_row(row, out)?,
                None => out.extend_from_slice(b"null"),
            }
        }
        Ok(())
    }

    /// Appends the delete of a row that a load did not find, given as [`encode_row`](Self::encode_row) wrote it.
    pub fn encode_removal(
        &self,
        row: &[u8],
        block: Block,
        event_id: &str,
        unix_millis: i64,
        out: &mut Vec<u8>,
    ) {
        if self.encoding.envelope == Envelope::Row {
            out.extend_from_slice(row);
            return self.add_op(Op::Delete, out);
        }
        out.extend_from_slice(&[br#"{"before":"#, row, br#","after":null"#].concat());
        self.write_tail(Op::Delete, unix_millis, block, Cause::Load, event_id, out);
    }

    fn add_op(&self, op: Op, row: &mut Vec<u8>) {
        if self.with_op {
            add_member(row, "_gs_op", op.goldsky_letter());
        }
    }

    /// What follows `after` in Debezium's envelope.
    fn write_tail(
        &self,
        op: Op,
        unix_millis: i64,
        block: Block,
        cause: Cause,
        event_id: &str,
        out: &mut Vec<u8>,
    ) {
        out.extend_from_slice(br#","op":"#);
        write_string(op.letter(), out);
        out.extend_from_slice(br#","ts_ms":"#);
        write_integer(unix_millis, out);
        out.extend_from_slice(&self.source);
        write_integer(block, out);
        out.extend_from_slice(br#","cause":"#);
        write_string(cause.name(), out);
        out.extend_from_slice(br#","event_id":"#);
        write_string(event_id, out);
        out.extend_from_slice(b"}}");
    }

    /// Appends the flat row alone. Equal rows give equal bytes.
    pub fn encode_row(&self, row: &Row, out: &mut Vec<u8>) -> Result<()> {
        let mut fields = row.fields();
        for Member { name, opening, ty } in &self.members {
            out.extend_from_slice(opening);
            Value::decode(*ty, fields.next().flatten())
                .and_then(|value| write_value(value, ty.scalar, self.encoding.values, out))
                .map_err(|error| error.at(format_args!("column `{name}`")))?;
        }
        out.push(b'}');
        Ok(())
    }
}

/// Adds to the object that `out` ends with. The name needs no escapes.
pub fn add_member(out: &mut Vec<u8>, name: &str, value: &(impl Serialize + ?Sized)) {
    out.pop();
    for part in [",\"", name, "\":"] {
        out.extend_from_slice(part.as_bytes());
    }
    // Writing to a Vec cannot fail.
    let _ = serde_json::to_writer(&mut *out, value);
    out.push(b'}');
}

/// Appends a value of the given type, or a list of them.
pub fn write_value(
    value: Value<'_>,
    scalar: Scalar,
    spelling: JsonValues,
    out: &mut Vec<u8>,
) -> Result<()> {
    // GraphQL quotes the numbers that a double could not hold.
    let quoted =
        scalar == Scalar::Bytes || spelling == JsonValues::Graphql && scalar != Scalar::Int;
    let quote = |out: &mut Vec<u8>| {
        if quoted {
            out.push(b'"');
        }
    };
    match value {
        Value::Null => out.extend_from_slice(b"null"),
        Value::Boolean(true) => out.extend_from_slice(b"true"),
        Value::Boolean(false) => out.extend_from_slice(b"false"),
        Value::Text(text) => write_string(text, out),
        Value::Int(number) => write_integer(number, out),
        Value::Int8(number) | Value::Timestamp(number) => {
            quote(out);
            write_integer(number, out);
            quote(out);
        }
        Value::Numeric(number) => {
            quote(out);
            number.write_plain(out);
            quote(out);
        }
        Value::Bytes(bytes) => {
            quote(out);
            write_bytes(bytes, spelling, out)?;
            quote(out);
        }
        Value::List(list) => {
            out.push(b'[');
            for (index, item) in list.items().enumerate() {
                if index > 0 {
                    out.push(b',');
                }
                write_value(item?, scalar, spelling, out)?;
            }
            out.push(b']');
        }
    }
    Ok(())
}

/// Appends a value that is neither text nor a list, without quotes.
pub fn write_bare(
    value: Value<'_>,
    scalar: Scalar,
    spelling: JsonValues,
    out: &mut Vec<u8>,
) -> Result<()> {
    match value {
        Value::Bytes(bytes) => write_bytes(bytes, spelling, out),
        _ => write_value(value, scalar, JsonValues::Goldsky, out),
    }
}

fn write_bytes(bytes: &[u8], spelling: JsonValues, out: &mut Vec<u8>) -> Result<()> {
    fn room(out: &mut Vec<u8>, length: usize) -> &mut [u8] {
        let start = out.len();
        out.resize(start + length, 0);
        &mut out[start..]
    }
    let written = match spelling {
        JsonValues::Graphql => {
            out.extend_from_slice(b"0x");
            hex::encode_to_slice(bytes, room(out, bytes.len() * 2)).is_ok()
        }
        JsonValues::Goldsky => STANDARD
            .encode_slice(bytes, room(out, bytes.len().div_ceil(3) * 4))
            .is_ok(),
    };
    written
        .then_some(())
        .ok_or_else(|| Error::definite("bytes could not be written as text"))
}

/// Escapes the control characters that JSON allows in strings and that terminals obey.
pub fn inert(json: &str) -> Cow<'_, str> {
    let obeyed = |c: char| c.is_control() && c != '\n';
    if !json.contains(obeyed) {
        return json.into();
    }
    let mut safe = String::with_capacity(json.len());
    for c in json.chars() {
        if obeyed(c) {
            safe.push_str(&format!("\\u{:04x}", u32::from(c)));
        } else {
            safe.push(c);
        }
    }
    safe.into()
}

fn write_integer(number: impl itoa::Integer, out: &mut Vec<u8>) {
    out.extend_from_slice(itoa::Buffer::new().format(number).as_bytes());
}

fn write_string(text: &str, out: &mut Vec<u8>) {
    // Writing a string to a Vec cannot fail.
    let _ = serde_json::to_writer(out, text);
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::model::{
        Column, DeploymentKey, FeedId, GID_COLUMN, List, Numeric, RowBuilder, Shape,
    };
    use crate::sink::blackhole;

    const HUGE: &str =
        "115792089237316195423570985008687907853269984665640564039457584007913129639935";

    fn feed() -> Feed {
        let columns = [
            ("id", Type::of(Scalar::Bytes)),
            ("say \"hi\"", Type::of(Scalar::Text)),
            ("amount", Type::of(Scalar::BigInt)),
            ("count", Type::of(Scalar::Int)),
            ("at", Type::of(Scalar::Timestamp)),
            ("sizes", Type::list_of(Scalar::Int8)),
            ("open", Type::of(Scalar::Boolean)),
            (GID_COLUMN, Type::of(Scalar::Text)),
        ];
        Feed {
            id: FeedId("0123456789".into()),
            sink: "out".into(),
            options: blackhole("out", "offer").options,
            target: "out".into(),
            shared: false,
            keys_overlap: false,
            keyed_by_chain: false,
            shape: Shape {
                columns: columns.map(|(name, ty)| Column::new(name, ty)).into(),
                key: vec![0],
                widens: true,
            },
            history: false,
            subgraph: "market".into(),
            deployment: DeploymentKey {
                id: 1,
                hash: "QmMarket".into(),
                shard: "primary".into(),
                network: "mainnet".into(),
            },
            entity: "offer".into(),
        }
    }

    fn encode(op: Op, envelope: Envelope, values: JsonValues) -> String {
        let mut sizes = RowBuilder::default();
        sizes.push(Some(&i64::MIN.to_be_bytes()));
        sizes.push(None);
        let mut row = RowBuilder::default();
        row.push(Some(&[0x1a, 0x2b]));
        row.push(Some("a\t\"b\"\n🦀".as_bytes()));
        row.push_with(|out| Numeric::encode(HUGE, out)).unwrap();
        row.push(Some(&7_i32.to_be_bytes()));
        row.push(Some(&Value::encode_timestamp(1_700_000_000_000_001)));
        row.push_with(|out| List::encode(Scalar::Int8, sizes.fields(), out));
        row.push(None);
        row.push(Some(b"gid"));
        let change = Change {
            op,
            row: row.finish(),
            before: None,
            id: EventId {
                epoch: 1,
                undone: 2,
                block: 47,
                vid: 9,
                item: 0,
                cause: Cause::Block,
            },
            unix_millis: 1234,
        };
        let (mut id, mut out) = (String::new(), Vec::new());
        change.write_event_id(&feed().id, &mut id);
        JsonEncoder::new(&feed(), Encoding { envelope, values }, true)
            .encode_with_id(&change, &id, &mut out)
            .unwrap();
        String::from_utf8(out).unwrap()
    }

    #[test]
    fn a_delete_in_debeziums_envelope_has_graphqls_spelling() {
        let event = encode(Op::Delete, Envelope::Debezium, JsonValues::Graphql);
        let expected = json!({
            "before": {
                "id": "0x1a2b", "say \"hi\"": "a\t\"b\"\n🦀", "amount": HUGE, "count": 7,
                "at": "1700000000000001", "sizes": ["-9223372036854775808", null],
                "open": null, "_gs_gid": "gid",
            },
            "after": null, "op": "d", "ts_ms": 1234,
            "source": {
                "deployment": "QmMarket", "network": "mainnet", "entity": "offer",
                "block": 47, "cause": "block", "event_id": "0123456789-1-2-47-d9",
            },
        });
        assert_eq!(event.parse::<serde_json::Value>().unwrap(), expected);
    }

    #[test]
    fn text_cannot_drive_a_terminal() {
        assert_eq!(inert("\"é\u{9b}2J\"\n"), "\"é\\u009b2J\"\n");
    }

    #[test]
    fn goldskys_spelling_has_base64_and_exact_literals() {
        assert_eq!(
            encode(Op::Read, Envelope::Row, JsonValues::Goldsky),
            format!(
                r#"{{"id":"Gis=","say \"hi\"":"a\t\"b\"\n🦀","amount":{HUGE},"count":7,"at":1700000000000001,"sizes":[-9223372036854775808,null],"open":null,"_gs_gid":"gid","_gs_op":"i"}}"#
            )
        );
    }
}
