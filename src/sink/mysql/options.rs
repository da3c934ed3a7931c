use std::collections::BTreeMap;
use std::num::NonZeroU32;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::checkpoint::Spell;
use crate::config::{Node, Problem};
use crate::model::Result;
use crate::sink::{AnyOptions, Feed, Preset, SinkOptions, TargetQuestion};

pub const PRESET: Preset = Preset {
    name: "mysql",
    label: "MySQL or MariaDB tables",
    target: TargetQuestion::Name("Database:"),
    keys: &[("schema", "{target}"), ("table", "{table}")],
    secret_name: |_| Some("MYSQL_SINK"),
    secret_example: "mysql://USER:PASSWORD@HOST:3306/DATABASE",
};

#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
pub struct MySqlOptions {
    /// The table's database.
    pub schema: String,
    /// `{entity}` stands for the entity's table name.
    pub table: String,
    /// The most rows in one statement.
    pub batch_size: Option<NonZeroU32>,
    /// MySQL types by column, such as `decimal(65,0)`.
    #[serde(default)]
    #[schemars(with = "Option<BTreeMap<String, String>>")]
    pub schema_override: BTreeMap<String, String>,
    /// No effect on a feed's own rows, and refused where feeds write the same key.
    pub conditional_upsert_column: Option<String>,
    /// No effect: changes are written at once.
    batch_flush_interval: Option<String>,
    /// No effect.
    scan_autocommit: Option<bool>,
    /// No effect.
    rewrite_batched_inserts: Option<bool>,
}

pub fn options(feed: &Feed) -> Result<&MySqlOptions> {
    feed.options.get()
}

impl SinkOptions for MySqlOptions {
    fn check(&mut self, node: &Node) -> Result<(), Problem> {
        node.filled("schema", self.schema.clone())?;
        let system = ["information_schema", "mysql", "performance_schema", "sys"];
        if system.contains(&self.schema.to_lowercase().as_str()) {
            return node.refuse(
                "schema",
                "that database is the server's own",
                "name another",
            );
        }
        let table = self.table.to_lowercase();
        let own = [
            "graphtap_checkpoints",
            "graphtap_feeds",
            "graphtap_progress",
        ];
        if own.contains(&table.as_str()) || table.starts_with("graphtap_load_") {
            return node.refuse("table", "that table is graphtap's own", "name another");
        }
        Ok(())
    }

    fn target_key(&mut self) -> Option<(&'static str, &mut String)> {
        Some(("table", &mut self.table))
    }

    fn target(&self) -> Option<String> {
        Some(format!("{}.{}", self.schema, self.table))
    }

    fn fingerprint(&self) -> String {
        self.schema_override.spell()
    }

    fn alters_in_place(&self) -> bool {
        true
    }

    fn shares_destination(&self, _other: &AnyOptions) -> bool {
        true
    }
}
