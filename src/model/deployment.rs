use serde::{Deserialize, Serialize};

use super::Column;

/// One copy of a deployment.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct DeploymentKey {
    /// `deployment_schemas.id`: the N of `sgdN`, and the key of `subgraphs.head`.
    pub id: i32,
    /// The id that users know, such as `Qm…`.
    pub hash: String,
    pub shard: String,
    pub network: String,
}

/// The layout of a deployment, which never changes.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Deployment {
    pub key: DeploymentKey,
    /// `sgdN`.
    pub schema: String,
    /// In order of name.
    pub tables: Vec<Table>,
}

impl Deployment {
    /// Enough to ask for its state.
    pub fn without_tables(key: &DeploymentKey) -> Self {
        Self {
            key: key.clone(),
            schema: format!("sgd{}", key.id),
            tables: Vec::new(),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Table {
    pub name: String,
    /// As GraphQL names it; with `_hour` or `_day` for an aggregation.
    pub entity: String,
    /// Has `block$` in place of `block_range`.
    pub immutable: bool,
    /// `id` first, then the entity's stored fields in table order. Not `vid`, the block column,
    /// `causality_region` or fulltext columns.
    pub columns: Vec<Column>,
    /// The names of those that the schema does not allow to be NULL.
    pub required: Vec<String>,
}

/// Enough of a deployment id to tell it from the others of one graph-node.
pub fn short_hash(hash: &str) -> &str {
    hash.get(..8).unwrap_or(hash)
}
