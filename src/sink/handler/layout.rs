//! What one handler is sent of one feed's rows, and where each column of its result comes from.

use serde_json::value::RawValue;

use super::answer::{Answer, AnswerReader, OP_MEMBER};
use super::options::Handler;
use super::values;
use crate::model::{Change, Column, Error, Result, Row, RowBuilder, Shape, Value, printable};
use crate::sink::encoding::JsonValues;
use crate::sink::feed::Feed;
use crate::sink::json::write_value;

pub struct Layout {
    pub input: Feed,
    pub output: Feed,
    pub reader: AnswerReader,
    spelling: JsonValues,
    /// The input's columns that are sent, each with its member's opening.
    sent: Vec<(usize, String)>,
    /// For each of the output's columns.
    origins: Vec<Origin>,
}

/// Each holds an index into the input's columns.
#[derive(Clone, Copy)]
enum Origin {
    /// It says which row this is. An answer may repeat it, but not change it.
    Identity(usize),
    /// The handler is not sent it.
    Unsent(usize),
    /// From the answer or, if that lacks it, from the input.
    Answered(Option<usize>),
}

impl Layout {
    pub fn new(handler: &Handler, input: Feed) -> Result<Self> {
        let shape = &input.shape;
        let sent = match &handler.payload_columns {
            None => Ok(Vec::from_iter(0..shape.columns.len())),
            Some(names) => (names.names().iter())
                .map(|name| input.column(name, "payload_columns"))
                .collect(),
        }?;
        let mut columns = Vec::new();
        for (index, column) in shape.columns.iter().enumerate() {
            let is_key = shape.key.contains(&index) || index == shape.gid();
            let (ty, origin) = match handler.types.get(&column.name) {
                Some(ty) if is_key && *ty != Some(column.ty) => {
                    let name = printable(&column.name);
                    let cause =
                        format!("`schema_override` changes `{name}`, which is part of the key");
                    return Err(
                        Error::definite(cause).remedy("change it in SQL, before the handler")
                    );
                }
                _ if is_key || handler.keeps_as_range(&column.name) => {
                    (column.ty, Origin::Identity(index))
                }
                Some(None) => continue,
                Some(Some(ty)) => (*ty, Origin::Answered((*ty == column.ty).then_some(index))),
                None if sent.contains(&index) => (column.ty, Origin::Answered(Some(index))),
                None => (column.ty, Origin::Unsent(index)),
            };
            columns.push((Column::new(&column.name, ty), origin));
        }
        let gid = columns.pop();
        for (name, ty) in &handler.types {
            match ty {
                None => _ = input.column(name, "schema_override")?,
                Some(_) if shape.position(name).is_some() => {}
                Some(ty) => columns.push((Column::new(name, *ty), Origin::Answered(None))),
            }
        }
        let (columns, origins): (Vec<_>, Vec<_>) = columns.into_iter().chain(gid).unzip();
        let moved = |index: &usize| columns.iter().position(|own| *own == shape.columns[*index]);
        let output = Feed {
            shape: Shape {
                key: shape.key.iter().filter_map(moved).collect(),
                columns,
                ..shape.clone()
            },
            ..input.clone()
        };
        let opening = |index: usize| {
            let name = serde_json::Value::from(&*shape.columns[index].name);
            (index, format!("{name}:"))
        };
        Ok(Self {
            sent: sent.into_iter().map(opening).collect(),
            spelling: handler.spelling(),
            origins,
            reader: AnswerReader::new(&input.shape, &output.shape),
            output,
            input,
        })
    }

    /// Where the output has a column of the input, if the handler cannot change it.
    pub fn unchanged(&self, column: usize) -> Option<usize> {
        let copies = |origin: &Origin| matches!(origin, Origin::Identity(n) | Origin::Unsent(n) if *n == column);
        self.origins.iter().position(copies)
    }

    /// Appends the object that the handler is sent.
    pub fn write_request(&self, change: &Change, out: &mut Vec<u8>) -> Result<()> {
        let fields = Vec::from_iter(change.row.fields());
        out.push(b'{');
        for (index, opening) in &self.sent {
            let ty = self.input.shape.columns[*index].ty;
            out.extend_from_slice(opening.as_bytes());
            let value = Value::decode(ty, fields.get(*index).copied().flatten())?;
            write_value(value, ty.scalar, self.spelling, out)?;
            out.push(b',');
        }
        for part in ["\"", OP_MEMBER, "\":\"", change.op.goldsky_letter(), "\"}"] {
            out.extend_from_slice(part.as_bytes());
        }
        Ok(())
    }

    /// The row in the output's shape, with NULL wherever the handler has a say.
    pub fn unanswered(&self, row: &Row, out: &mut RowBuilder) -> Row {
        let fields = Vec::from_iter(row.fields());
        for origin in &self.origins {
            out.push(match origin {
                Origin::Identity(index) | Origin::Unsent(index) => {
                    fields.get(*index).copied().flatten()
                }
                Origin::Answered(_) => None,
            });
        }
        out.finish()
    }

    pub fn answered(&self, row: &Row, answer: &Answer<'_>, out: &mut RowBuilder) -> Result<Row> {
        let fields = Vec::from_iter(row.fields());
        let field = |index: usize| fields.get(index).copied().flatten();
        let columns = self.output.shape.columns.iter().zip(&self.origins);
        for ((column, origin), json) in columns.zip(&answer.values) {
            match (*origin, json) {
                (Origin::Answered(_), Some(json)) => self.push(json, column, out)?,
                (Origin::Answered(index), None) => out.push(index.and_then(field)),
                (Origin::Identity(index), Some(json)) => {
                    self.check_same(json, column, field(index), out)?;
                }
                (Origin::Identity(index) | Origin::Unsent(index), _) => out.push(field(index)),
            }
        }
        Ok(out.finish())
    }

    fn push(&self, json: &RawValue, column: &Column, out: &mut RowBuilder) -> Result<()> {
        values::push(json, column.ty, self.spelling, out).ok_or_else(|| {
            let (name, expected) = (
                printable(&column.name),
                values::expected(column.ty, self.spelling),
            );
            Error::definite(format!("the handler's `{name}` is not {expected}"))
                .remedy("mend the handler, or give the column another type in `schema_override`")
        })
    }

    /// Appends the input's field, if the answer has the same value.
    fn check_same(
        &self,
        json: &RawValue,
        column: &Column,
        field: Option<&[u8]>,
        out: &mut RowBuilder,
    ) -> Result<()> {
        // Equal numbers may differ in scale, and so in their bytes.
        let text = |field: Option<&[u8]>| {
            let mut text = String::new();
            Value::decode(column.ty, field)?.write_text(&mut text)?;
            Ok::<_, Error>(field.map(|_| text))
        };
        let mut answered = RowBuilder::default();
        self.push(json, column, &mut answered)?;
        let answered = answered.fields().next().flatten();
        if answered != field && text(answered)? != text(field)? {
            let name = printable(&column.name);
            return Err(Error::definite(format!(
                "the handler has changed `{name}`, which says what row this is"
            ))
            .remedy("answer in the order of the request, and put a new value in a new column"));
        }
        out.push(field);
        Ok(())
    }
}
