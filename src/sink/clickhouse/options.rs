use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::checkpoint::Spell;
use crate::config::{Columns, Node, Problem};
use crate::sink::{AnyOptions, Preset, SinkOptions, TargetQuestion};

pub const CHECKPOINTS: &str = "graphtap_checkpoints";

pub const PRESET: Preset = Preset {
    name: "clickhouse",
    label: "ClickHouse tables",
    target: TargetQuestion::Name("Prefix of the tables:"),
    keys: &[("table", "{target}_{table}")],
    secret_name: |_| Some("CLICKHOUSE_SINK"),
    secret_example: "http://USER:PASSWORD@HOST:8123/DATABASE",
};

#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
pub struct ClickHouseOptions {
    /// `{entity}` stands for the entity's table name.
    pub table: String,
    /// The most rows in one insert.
    pub batch_size: Option<NonZeroU32>,
    /// Must be true: updates and deletes are written as new rows.
    append_only_mode: Option<bool>,
    /// The name of the row version's column. The default is `_gs_version`.
    version_column_name: Option<String>,
    /// The columns to sort the table by.
    primary_key_override: Option<Columns>,
    /// ClickHouse types by column, such as `UInt256`.
    #[serde(default)]
    #[schemars(with = "Option<BTreeMap<String, String>>")]
    pub schema_override: BTreeMap<String, String>,
    /// The least time between two inserts that are not full. The default is `1s`.
    #[schemars(extend("type" = ["string", "integer"]))]
    batch_flush_interval: Option<String>,
    /// `batch_flush_interval`, parsed.
    #[serde(skip)]
    pub flush_interval: Duration,
    /// Known only in order to be refused with its remedy.
    #[schemars(skip)]
    database: Option<String>,
}

impl ClickHouseOptions {
    pub fn version_column(&self) -> &str {
        self.version_column_name.as_deref().unwrap_or("_gs_version")
    }

    pub fn order(&self) -> Option<Vec<String>> {
        let names = self.primary_key_override.as_ref().map(Columns::names);
        names.filter(|names| !names.is_empty())
    }
}

impl SinkOptions for ClickHouseOptions {
    fn check(&mut self, node: &Node) -> Result<(), Problem> {
        if self.table == CHECKPOINTS {
            return node.refuse(
                "table",
                "graphtap keeps its checkpoints there",
                "name another table",
            );
        }
        let interval = self.batch_flush_interval.as_deref().unwrap_or("1s");
        self.flush_interval = node.duration("batch_flush_interval", interval)?;
        if self.database.is_some() {
            return node.refuse(
                "database",
                "graphtap does not support `database`",
                "name the database in the secret: as its `databaseName`, or as the URL's path",
            );
        }
        match self.append_only_mode {
            Some(false) => node.refuse(
                "append_only_mode",
                "graphtap does not support `append_only_mode: false`",
                "remove the key; `SELECT … FINAL` hides replaced and deleted rows",
            ),
            _ => Ok(()),
        }
    }

    fn target_key(&mut self) -> Option<(&'static str, &mut String)> {
        Some(("table", &mut self.table))
    }

    fn target(&self) -> Option<String> {
        Some(self.table.clone())
    }

    fn fingerprint(&self) -> String {
        format!("{} {}", self.schema_override.spell(), self.order().spell())
    }

    fn shares_destination(&self, _other: &AnyOptions) -> bool {
        true
    }
}
