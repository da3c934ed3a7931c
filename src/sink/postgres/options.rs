use std::collections::BTreeMap;
use std::num::NonZeroU32;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::checkpoint::Spell;
use crate::config::{Node, Problem};
use crate::model::{Column, Scalar};
use crate::sink::{BytesAs, Preset, SinkOptions, TargetQuestion};

pub const PRESET: Preset = Preset {
    name: "postgres",
    label: "Postgres tables",
    target: TargetQuestion::Name("Schema:"),
    keys: &[("schema", "{target}"), ("table", "{table}")],
    secret_name: |_| Some("POSTGRES_SINK"),
    secret_example: "postgresql://USER:PASSWORD@HOST:5432/DATABASE",
};

#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
pub struct PostgresOptions {
    pub schema: String,
    /// `{entity}` stands for the entity's table name.
    pub table: String,
    /// The most rows in one statement.
    pub batch_size: Option<NonZeroU32>,
    /// `hex` makes every Bytes column `0x` text. The default, `raw`, is `bytea`.
    bytes: Option<BytesAs>,
    /// Postgres types by column, such as `jsonb` for a text column.
    #[serde(default)]
    #[schemars(with = "Option<BTreeMap<String, String>>")]
    pub schema_override: BTreeMap<String, String>,
    /// A row is replaced only by one with a greater value in this column.
    pub conditional_upsert_column: Option<String>,
    /// No effect: changes are written at once.
    batch_flush_interval: Option<String>,
    /// No effect.
    scan_autocommit: Option<bool>,
    /// No effect.
    rewrite_batched_inserts: Option<bool>,
}

impl PostgresOptions {
    /// The type that `schema_override` or `bytes` gives a column.
    pub fn type_of(&self, column: &Column) -> Option<&str> {
        let is_hex = self.bytes == Some(BytesAs::Hex) && column.ty.scalar == Scalar::Bytes;
        let text = if column.ty.list { "text[]" } else { "text" };
        let named = self.schema_override.get(&column.name).map(String::as_str);
        named.or(is_hex.then_some(text))
    }
}

impl SinkOptions for PostgresOptions {
    fn check(&mut self, node: &Node) -> Result<(), Problem> {
        node.filled("schema", self.schema.clone()).map(drop)
    }

    fn target_key(&mut self) -> Option<(&'static str, &mut String)> {
        Some(("table", &mut self.table))
    }

    fn target(&self) -> Option<String> {
        Some(format!("{}.{}", self.schema, self.table))
    }

    fn fingerprint(&self) -> String {
        let (types, column) = (&self.schema_override, &self.conditional_upsert_column);
        let hex = match self.bytes {
            Some(BytesAs::Hex) => " hex",
            _ => "",
        };
        format!("{} {}{hex}", types.spell(), column.spell())
    }

    fn alters_in_place(&self) -> bool {
        true
    }
}
