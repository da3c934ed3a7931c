//! The keys of sources and transforms, in version 3's spelling. These types and their comments are
//! also the JSON Schema that editors use.

use schemars::JsonSchema;
use serde::Deserialize;

use crate::config::Columns;

/// Top-level keys about Goldsky's hosting, or from its exports.
pub const HOSTING_KEYS: &[&str] = &[
    "api_version",
    "audit_log",
    "config_overrides",
    "created_at",
    "dedicated_egress_ip",
    "from_snapshot",
    "from_snapshot_id",
    "is_deleted",
    "project_id",
    "resource_size",
    "restart",
    "save_progress",
    "skip_transform_validation",
    "status",
    "support_tier",
    "update_only",
    "updated_at",
    "updated_by_user_id",
    "use_dedicated_ip",
    "use_latest_snapshot",
    "version",
];

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(tag = "type")]
pub enum Source {
    SubgraphEntity(EntitySource),
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct EntitySource {
    /// The entity, as its table or as in GraphQL; a list of them; or "*", which is every entity.
    pub name: Option<EntityNames>,
    /// The entities that "*" leaves out.
    pub exclude: Option<Vec<String>>,
    /// The old dialect's way to name the entity.
    pub entity: Option<Entity>,
    /// Subgraphs to follow by name.
    pub subgraphs: Option<Vec<Subgraph>>,
    /// Deployments to pin.
    pub deployments: Option<Vec<Deployment>>,
    /// Names the stream NAMESPACE.ENTITY.
    pub namespace: Option<String>,
    /// A SQL predicate that rows must match.
    pub filter: Option<String>,
    /// `earliest` (the default) loads what exists; `latest` delivers only later changes.
    #[schemars(extend("enum" = ["earliest", "latest"]))]
    pub start_at: Option<String>,
    /// Stay this many blocks behind the head. The default is 0.
    pub confirmations: Option<u32>,
    /// What a new version that lacks a field does. The default is `stop`.
    pub dropped_fields: Option<DroppedFields>,
    /// No effect: changes are always in order.
    #[serde(rename = "in_order")]
    _in_order: Option<bool>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected an entity's name, or a list of them")]
pub enum EntityNames {
    One(String),
    List(Vec<String>),
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum DroppedFields {
    /// A sink that holds the field stops, until the loss is accepted.
    Stop,
    /// The column becomes NULL.
    Clear,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Entity {
    pub name: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Subgraph {
    pub name: String,
    /// A deployment id pins the subgraph; any other label has no effect.
    #[schemars(extend("type" = ["string", "number"]))]
    pub version: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Deployment {
    pub id: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SqlTransform {
    /// A SELECT over other streams, in Flink's spelling.
    pub sql: String,
    /// `id` keeps the latest version of each entity, and `vid` every version.
    pub primary_key: Columns,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TransformKind {
    Sql,
    Handler,
}
