use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::config::{Node, Problem};
use crate::sink::{AnyOptions, ENTITY_PLACEHOLDER, Preset, SinkOptions, TargetQuestion};

pub const CHECKPOINTS: &str = "graphtap_checkpoints";
pub const DELETIONS: &str = "graphtap_deletions";

/// Leaves room within 255 bytes for the alias's prefix and an entity's name.
const MAX_NAME_BYTES: usize = 180;

pub const OPENSEARCH: Preset = Preset {
    name: "opensearch",
    label: "OpenSearch indexes",
    target: TargetQuestion::Name("Prefix of the indexes:"),
    keys: &[("index", "{target}_{table}")],
    secret_name: |_| Some("OPENSEARCH_SINK"),
    secret_example: "https://USER:PASSWORD@HOST:9200",
};

#[cfg(feature = "elasticsearch")]
pub const ELASTICSEARCH: Preset = Preset {
    name: "elasticsearch",
    label: "Elasticsearch indexes",
    secret_name: |_| Some("ELASTICSEARCH_SINK"),
    ..OPENSEARCH
};

#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
pub struct OpenSearchOptions {
    /// `{entity}` stands for the entity's table name.
    pub index: String,
    /// Field types by column, such as `long`.
    #[serde(default)]
    #[schemars(with = "Option<BTreeMap<String, String>>")]
    pub schema_override: BTreeMap<String, String>,
}

impl SinkOptions for OpenSearchOptions {
    fn check(&mut self, node: &Node) -> Result<(), Problem> {
        let name = self.index.replace(ENTITY_PLACEHOLDER, "e");
        let is_refused =
            |c: char| c.is_uppercase() || c.is_control() || r#"\/*?"<>| ,#:"#.contains(c);
        if name.contains(is_refused)
            || name.starts_with(['_', '-', '+', '.'])
            || name.len() > MAX_NAME_BYTES
        {
            let remedy = format!(
                "use at most {MAX_NAME_BYTES} lower-case letters, digits, `_`, `-` and `.`, and start with a letter"
            );
            return node.refuse("index", "an index cannot have this name", &remedy);
        }
        if [CHECKPOINTS, DELETIONS].contains(&name.as_str()) {
            return node.refuse("index", "that index is graphtap's own", "name another");
        }
        Ok(())
    }

    fn target_key(&mut self) -> Option<(&'static str, &mut String)> {
        Some(("index", &mut self.index))
    }

    fn target(&self) -> Option<String> {
        Some(self.index.clone())
    }

    fn shares_destination(&self, _other: &AnyOptions) -> bool {
        true
    }
}
