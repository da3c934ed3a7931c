//! The schemas that graphtap writes: a flat record whose every field may be null, and is by default.
//! Adding or removing such a field is compatible in both directions.

use serde_json::{Value, json};

use crate::model::{Column, Error, Result, Scalar, Type, printable};
use crate::sink::Feed;

pub const OP_FIELD: &str = "_gs_op";

/// The types that Avro tells apart. A BigInt or BigDecimal is text, since Avro's decimal has a fixed
/// precision and scale.
const SCALARS: [Scalar; 6] = [
    Scalar::Boolean,
    Scalar::Int,
    Scalar::Int8,
    Scalar::Timestamp,
    Scalar::Bytes,
    Scalar::Text,
];

/// Each field's type is among [`SCALARS`].
#[derive(PartialEq)]
pub struct Schema(pub Vec<Column>);

impl Schema {
    /// A field for each of the feed's columns, in order, and with `with_op` one for the operation.
    pub fn of(feed: &Feed, with_op: bool) -> Result<Self> {
        let op = with_op.then(|| Column::new(OP_FIELD, Type::of(Scalar::Text)));
        let mut fields: Vec<Column> = Vec::new();
        for Column { name, mut ty } in feed.shape.columns.iter().cloned().chain(op) {
            if !SCALARS.contains(&ty.scalar) {
                ty.scalar = Scalar::Text;
            }
            let field = avro_name(&name);
            if fields.iter().any(|other| other.name == field) {
                let name = printable(&name);
                let cause =
                    format!("`{name}` and another column would both be the Avro field `{field}`");
                return Err(Error::definite(cause).remedy("rename one in a transform"));
            }
            fields.push(Column::new(field, ty));
        }
        Ok(Self(fields))
    }

    /// `None` unless graphtap could have written it.
    pub fn parse(text: &str) -> Option<Self> {
        let schema: Value = serde_json::from_str(text).ok()?;
        let field = |field: &Value| {
            let mut types = SCALARS
                .iter()
                .flat_map(|s| [Type::of(*s), Type::list_of(*s)]);
            let ty = types.find(|ty| avro_type(*ty) == field["type"])?;
            Some(Column::new(field["name"].as_str()?, ty))
        };
        let fields = schema["fields"].as_array()?.iter().map(field);
        fields.collect::<Option<_>>().map(Self)
    }

    pub fn text(&self, topic: &str) -> String {
        let field = |Column { name, ty }: &Column| json!({"name": name, "type": avro_type(*ty), "default": null});
        let fields = Vec::from_iter(self.0.iter().map(field));
        json!({"type": "record", "name": record_name(topic), "fields": fields}).to_string()
    }
}

fn avro_type(ty: Type) -> Value {
    let scalar = match ty.scalar {
        Scalar::Boolean => json!("boolean"),
        Scalar::Int => json!("int"),
        Scalar::Int8 => json!("long"),
        Scalar::Timestamp => json!({"type": "long", "logicalType": "timestamp-micros"}),
        Scalar::Bytes => json!("bytes"),
        Scalar::Text | Scalar::BigInt | Scalar::BigDecimal => json!("string"),
    };
    match ty.list {
        true => json!(["null", {"type": "array", "items": ["null", scalar]}]),
        false => json!(["null", scalar]),
    }
}

/// Goldsky's spelling of a name that Avro would not take.
fn avro_name(name: &str) -> String {
    let name = name.replace('.', "__");
    let name = name.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
    match name.starts_with(|c: char| !c.is_ascii_digit()) {
        true => name,
        false => format!("_{name}"),
    }
}

fn record_name(topic: &str) -> String {
    const PRIMITIVES: [&str; 8] = [
        "null", "boolean", "int", "long", "float", "double", "bytes", "string",
    ];
    match PRIMITIVES.contains(&topic) {
        true => format!("_{topic}"),
        false => avro_name(topic),
    }
}
