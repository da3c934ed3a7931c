use std::collections::BTreeMap;
use std::num::NonZeroU32;

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::config::{Columns, Node, Problem};
use crate::model::{Scalar, Type, digest};
use crate::sink::encoding::{Encoding, JsonValues};
use crate::sink::endpoint;

/// An HTTP endpoint that rewrites rows.
#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Handler {
    #[serde(skip)]
    pub name: String,
    /// The source or transform to read.
    pub from: String,
    /// Columns of that stream, which the handler may not change.
    pub primary_key: Columns,
    #[schemars(extend("writeOnly" = true))]
    pub(super) url: Option<String>,
    /// The secret that holds the URL, in place of `url`.
    pub(super) url_secret_name: Option<String>,
    /// An `httpauth` secret, sent as a header.
    pub(super) secret_name: Option<String>,
    #[serde(default)]
    #[schemars(with = "Option<BTreeMap<String, serde_json::Value>>", extend("writeOnly" = true))]
    pub(super) headers: BTreeMap<String, String>,
    /// The columns to send. The default is all.
    pub(super) payload_columns: Option<Columns>,
    /// The type of each column that the handler adds or changes. `null` drops a column.
    #[serde(default)]
    #[schemars(with = "Option<BTreeMap<String, Option<String>>>")]
    schema_override: IndexMap<String, Option<String>>,
    /// `schema_override`, parsed.
    #[serde(skip)]
    pub(super) types: IndexMap<String, Option<Type>>,
    /// Send one object per request, not an array.
    one_row_per_request: Option<bool>,
    /// The most rows in one request. The default is 100.
    batch_size: Option<NonZeroU32>,
    /// 0 (the default) sends bare rows. 1 puts each in `data`, beside `metadata`.
    payload_version: Option<u32>,
    json_values: Option<JsonValues>,
    /// No effect: rows are sent at once.
    batch_flush_interval: Option<String>,
}

impl Handler {
    pub fn read(name: &str, node: &Node) -> Result<Self, Problem> {
        let mut handler: Self = node.decode()?;
        handler.name = name.into();
        endpoint::check_keys(
            node,
            handler.url.as_deref(),
            handler.url_secret_name.as_deref(),
        )?;
        endpoint::check_payload_version(node, handler.payload_version)?;
        node.check_secret_name("secret_name", handler.secret_name.as_deref())?;
        for entry in node
            .get("schema_override")
            .map_or(Ok(&[][..]), Node::entries)?
        {
            let column = node.filled("schema_override", entry.key.clone())?;
            let typed = handler.schema_override.get(&column).cloned().flatten();
            let typed = typed
                .map(|name| name.to_lowercase())
                .filter(|name| name != "null");
            let ty = typed.map(|name| parse_type(&name).ok_or_else(|| unknown_type(&entry.value)));
            handler.types.insert(column, ty.transpose()?);
        }
        Ok(handler)
    }

    pub(super) fn one_row_per_request(&self) -> bool {
        self.one_row_per_request.unwrap_or(false)
    }

    pub(super) fn rows_per_request(&self) -> usize {
        match self.one_row_per_request() {
            true => 1,
            false => self.batch_size.map_or(100, |rows| rows.get() as usize),
        }
    }

    pub(super) fn has_metadata(&self) -> bool {
        self.payload_version == Some(1)
    }

    pub(super) fn spelling(&self) -> JsonValues {
        Encoding::new(None, self.json_values).values
    }

    /// Whether a column of this name reaches the sink, if the handler's input has it.
    pub fn passes(&self, column: &str) -> bool {
        self.types.get(column) != Some(&None)
    }

    /// Whether the column is a version's block range, which a reload of a history relies on. The
    /// handler then may not change it.
    pub fn keeps_as_range(&self, column: &str) -> bool {
        column == "block_range" && !self.types.contains_key(column)
    }

    /// Digests the keys that decide the rows. Where the handler is does not.
    pub fn fingerprint(&self) -> String {
        let types = self.types.iter().map(|(name, ty)| match ty {
            Some(ty) => format!("{name} {ty}"),
            None => format!("{name} null"),
        });
        let sent = self.payload_columns.iter().flat_map(Columns::names);
        let spelling = Encoding::new(None, self.json_values).fingerprint();
        digest(types.chain([spelling]).chain(sent), 16)
    }
}

/// Takes Flink's names and Arrow's.
fn parse_type(name: &str) -> Option<Type> {
    let item = name
        .trim()
        .strip_prefix("array<")
        .and_then(|item| item.strip_suffix('>'));
    let scalar = match item.unwrap_or(name).split('(').next()?.trim() {
        "string" | "text" | "varchar" | "utf8" => Scalar::Text,
        "boolean" | "bool" => Scalar::Boolean,
        "integer" | "int" | "int32" => Scalar::Int,
        "bigint" | "long" | "int64" | "int8" => Scalar::Int8,
        "decimal" | "numeric" | "double" | "float" | "float64" => Scalar::BigDecimal,
        "bytes" | "binary" => Scalar::Bytes,
        "timestamp" => Scalar::Timestamp,
        _ => return None,
    };
    let list = item.is_some();
    Some(Type { scalar, list })
}

fn unknown_type(node: &Node) -> Problem {
    Problem::new("this is not a type that a handler can return")
        .remedy("use `string`, `boolean`, `integer`, `bigint`, `decimal`, `bytes`, `timestamp` or `array<TYPE>`; `null` drops the column")
        .at(node.place)
}
