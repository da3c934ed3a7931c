use std::collections::BTreeMap;
use std::num::NonZeroU32;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::checkpoint::Spell;
use crate::config::{Columns, Node, Problem};
use crate::model::{Column, Scalar, Type};
use crate::sink::{AnyOptions, OptionsFormat, Preset, SinkOptions, TargetQuestion};

pub const PRESET: Preset = Preset {
    name: "postgres",
    label: "Postgres tables",
    target: TargetQuestion::Name("Schema:"),
    keys: &[("schema", "{target}"), ("table", "{table}")],
    secret_name: |_| Some("POSTGRES_SINK"),
    secret_example: "postgresql://USER:PASSWORD@HOST:5432/DATABASE",
};

pub const HYPERTABLE_PRESET: Preset = Preset {
    name: "timescale",
    label: "TimescaleDB hypertables, for entities with a `timestamp`",
    keys: &[
        ("schema", "{target}"),
        ("table", "{table}"),
        ("timestamp_column", "timestamp"),
        ("primary_key", "{key}"),
    ],
    ..PRESET
};

#[derive(Debug, Clone, Default, PartialEq, Deserialize, JsonSchema)]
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
    #[serde(skip)]
    pub hypertable: Option<Hypertable>,
}

/// How a table holds Bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum BytesAs {
    /// In the database's binary type.
    Raw,
    /// As text: `0x` and lower-case hex.
    Hex,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Hypertable {
    pub time_column: String,
    pub key: Vec<String>,
    /// Turns that column into a time.
    pub function: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
struct HypertableOptions {
    schema: String,
    /// `{entity}` stands for the entity's table name.
    table: String,
    /// The column that partitions the table: a time, or an integer of seconds.
    timestamp_column: String,
    /// The stream's key. The table's key has `timestamp_column` too.
    primary_key: Columns,
    /// A function of the database's that turns `timestamp_column` into a time.
    timestamp_data_type_adapter_func_name: Option<String>,
    /// `hex` makes every Bytes column `0x` text. The default, `raw`, is `bytea`.
    bytes: Option<BytesAs>,
    /// The most rows in one statement.
    batch_size: Option<NonZeroU32>,
    /// Postgres types by column, such as `jsonb` for a text column.
    schema_override: Option<BTreeMap<String, String>>,
    /// No effect: changes are written at once.
    batch_flush_interval: Option<String>,
    /// No effect.
    scan_autocommit: Option<bool>,
    /// No effect.
    rewrite_batched_inserts: Option<bool>,
}

/// Reads the keys of a `timescalehypertable` sink as those of a Postgres sink.
pub const HYPERTABLE_FORMAT: OptionsFormat = OptionsFormat {
    read: |node, common_keys| {
        let keys: HypertableOptions = node.decode_beside(common_keys)?;
        Ok(AnyOptions::new(PostgresOptions {
            schema: node.filled("schema", keys.schema)?,
            table: node.filled("table", keys.table)?,
            bytes: keys.bytes,
            batch_size: keys.batch_size,
            schema_override: keys.schema_override.unwrap_or_default(),
            batch_flush_interval: keys.batch_flush_interval,
            scan_autocommit: keys.scan_autocommit,
            rewrite_batched_inserts: keys.rewrite_batched_inserts,
            hypertable: Some(Hypertable {
                time_column: keys.timestamp_column,
                key: keys.primary_key.names(),
                function: keys.timestamp_data_type_adapter_func_name,
            }),
            ..PostgresOptions::default()
        }))
    },
    schema: HypertableOptions::json_schema,
};

impl PostgresOptions {
    /// The type that `schema_override`, `bytes` or `timestamp_column` gives a column.
    pub fn type_of(&self, column: &Column) -> Option<&str> {
        let is_hex = self.bytes == Some(BytesAs::Hex) && column.ty.scalar == Scalar::Bytes;
        let text = if column.ty.list { "text[]" } else { "text" };
        let named = self.schema_override.get(&column.name).map(String::as_str);
        // Subgraphs keep times in BigInts, and TimescaleDB cannot partition by a `numeric`.
        let is_time =
            |table: &Hypertable| table.time_column == column.name && table.function.is_none();
        let is_seconds =
            self.hypertable.as_ref().is_some_and(is_time) && column.ty == Type::of(Scalar::BigInt);
        named
            .or(is_hex.then_some(text))
            .or(is_seconds.then_some("bigint"))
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

    fn family(&self) -> Option<&'static str> {
        Some("postgres")
    }

    fn alters_in_place(&self) -> bool {
        true
    }

    fn shares_destination(&self, _other: &AnyOptions) -> bool {
        true
    }
}
