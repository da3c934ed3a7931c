//! What every feed that reads an entity's table has.

use std::sync::Arc;

use super::feed_mapping::FeedMapping;
use super::inputs::SourceTable;
use super::role::Role;
use crate::model::{Column, Deployment, FeedId, Shape, StreamKey, digest};
use crate::pipeline::SourcePlan;
use crate::sink::{Feed, SinkPlan};
use crate::transform::{KeyPattern, RowTransform};

/// A mapping, with the stream and the deployment that it belongs to.
pub struct Placed {
    pub key: StreamKey,
    pub deployment: Arc<Deployment>,
    pub mapping: FeedMapping,
}

/// The latest state of the table, without an id yet. `columns` are the source's.
pub fn table_mapping(
    sink: &SinkPlan,
    source: &SourcePlan,
    &SourceTable {
        subgraph,
        deployment,
        index,
        table,
    }: &SourceTable<'_>,
    columns: &[Column],
    (shape, sql): (&Shape, &RowTransform),
) -> Placed {
    let options = sink.options.for_entity(&table.name);
    let feed = Feed {
        id: FeedId(String::new()),
        sink: sink.name.clone(),
        target: options.target().unwrap_or_else(|| sink.name.clone()),
        options,
        shared: false,
        keys_overlap: false,
        keyed_by_chain: false,
        shape: shape.clone(),
        history: false,
        subgraph: subgraph.into(),
        deployment: deployment.key.clone(),
        entity: table.name.clone(),
    };
    // Without `vid` and the blocks before them, and `_gs_chain` and `_gs_gid` after.
    let fields = columns.get(2..columns.len() - 2).unwrap_or_default();
    let index_of = |field: &Column| table.columns.iter().position(|own| own.name == field.name);
    let field_indexes = Vec::from_iter(fields.iter().map(index_of));
    let names = table.columns.iter().map(|column| column.name.clone());
    let mapping = FeedMapping {
        feed: Arc::new(feed),
        role: Role::Table,
        gid_prefix: FeedId(digest([subgraph, &table.name], FeedId::LENGTH)),
        table: index,
        immutable: table.immutable,
        in_order: (field_indexes.iter().copied()).eq((0..table.columns.len()).map(Some)),
        field_indexes,
        sql: sql.clone(),
        key: KeyPattern::default(),
        range_column: None,
        vid_column: None,
        volatile: Vec::new(),
        start_at_latest: source.start_at_latest,
        clears_dropped_fields: source.clears_dropped_fields,
        takes_every_field: false,
        fields: names
            .filter(|name| shape.position(name).is_some())
            .collect(),
        fingerprint: String::new(),
    };
    Placed {
        key: StreamKey {
            subgraph: subgraph.into(),
            confirmations: source.confirmations,
        },
        deployment: deployment.clone(),
        mapping,
    }
}
