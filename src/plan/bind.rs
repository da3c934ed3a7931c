//! Joins a plan to the deployments that its subgraphs resolve to.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::feed_mapping::FeedMapping;
use super::inputs::{Deployments, SourceTable, input_columns, source_tables, wildcard_tables};
use crate::checkpoint::Spell;
use crate::model::{Column, Deployment, Error, FeedId, Result, StreamKey, digest};
use crate::pipeline::Plan;
use crate::sink::{Feed, Handler, SinkPlan};
use crate::transform::Compiler;

/// A stream's feeds when it follows one deployment.
#[derive(Clone)]
pub struct Binding {
    pub key: StreamKey,
    pub deployment: Arc<Deployment>,
    /// In order of feed id.
    pub mappings: Vec<Arc<FeedMapping>>,
}

/// The streams of a destination's sinks.
pub fn bind(plan: &Plan, sinks: &[SinkPlan], deployments: &Deployments) -> Result<Vec<Binding>> {
    let (mut compiler, mut mappings) = (Compiler::new(plan), Vec::new());
    for sink in sinks {
        let sources = compiler.sources_of(&sink.from)?;
        let mut entities = BTreeSet::new();
        for source in sources.iter().filter_map(|index| plan.sources.get(*index)) {
            entities.extend(wildcard_tables(source, deployments)?);
        }
        if entities.is_empty() {
            mappings.extend(sink_mappings(plan, &mut compiler, sink, deployments, None)?);
        }
        for entity in entities {
            mappings.extend(sink_mappings(
                plan,
                &mut compiler,
                sink,
                deployments,
                Some(entity),
            )?);
        }
    }

    // Names of sinks and streams only break ties, so renaming them leaves the rows as they are.
    mappings.sort_by_cached_key(|(_, _, mapping)| mapping.feed.sink.clone());
    let mut by_target: BTreeMap<&str, Vec<&FeedMapping>> = BTreeMap::new();
    for (_, _, mapping) in &mappings {
        by_target
            .entry(&mapping.feed.target)
            .or_default()
            .push(mapping);
    }
    let sharing = Vec::from_iter(mappings.iter().map(|(_, _, mapping)| {
        let all = &by_target[&*mapping.feed.target];
        (
            all.len() > 1,
            all.iter().any(|other| mapping.may_collide(other)),
        )
    }));
    let mut taken = BTreeSet::new();
    let mut streams: BTreeMap<StreamKey, Binding> = BTreeMap::new();
    for ((key, deployment, mut mapping), sharing) in mappings.into_iter().zip(sharing) {
        let feed = Arc::make_mut(&mut mapping.feed);
        for ordinal in 0u32.. {
            let parts = [
                &plan.name,
                &feed.target,
                &feed.subgraph,
                &feed.entity,
                &ordinal.to_string(),
            ];
            feed.id = FeedId(digest(parts, FeedId::LENGTH));
            if taken.insert(feed.id.clone()) {
                break;
            }
        }
        (feed.shared, feed.keys_overlap) = sharing;
        let sink = sinks.iter().find(|sink| sink.name == mapping.feed.sink);
        mapping.fingerprint = fingerprint(&mapping, sink.map_or(&[], |sink| &sink.handlers));
        let binding = Binding {
            key: key.clone(),
            deployment,
            mappings: Vec::new(),
        };
        streams
            .entry(key)
            .or_insert(binding)
            .mappings
            .push(Arc::new(mapping));
    }
    streams
        .values_mut()
        .for_each(|binding| binding.mappings.sort_by(|a, b| a.feed.id.cmp(&b.feed.id)));
    Ok(streams.into_values().collect())
}

/// The mappings into one sink, without their ids yet. `wildcard` is the entity that `*` stands for.
fn sink_mappings(
    plan: &Plan,
    compiler: &mut Compiler<'_>,
    sink: &SinkPlan,
    deployments: &Deployments,
    wildcard: Option<&str>,
) -> Result<Vec<(StreamKey, Arc<Deployment>, FeedMapping)>> {
    let source = |index: usize| {
        plan.sources
            .get(index)
            .ok_or_else(|| Error::invalid("no such source"))
    };
    let inputs = |index: usize| {
        let source = source(index)?;
        input_columns(&source_tables(source, deployments, wildcard)?)
            .map_err(|error| error.at(format!("source `{}`", source.name)))
    };
    let stream = compiler.compile(&sink.from, &inputs)?;
    let networks = stream.branches.iter().map(|branch| {
        let tables = source_tables(source(branch.source)?, deployments, wildcard)?;
        Ok(tables
            .iter()
            .map(|table| table.deployment.key.network.as_str())
            .collect())
    });
    stream
        .check_networks(&networks.collect::<Result<Vec<_>>>()?)
        .map_err(|error| error.at(format!("transform `{}`", sink.from)))?;
    let range_column = stream.range_column.filter(|index| {
        let name = &stream.shape.columns[*index].name;
        sink.handlers
            .iter()
            .all(|handler| handler.keeps_as_range(name))
    });
    let mut mappings = Vec::new();
    for branch in &stream.branches {
        let (source, columns) = (source(branch.source)?, inputs(branch.source)?);
        let fields = columns.get(2..columns.len() - 2).unwrap_or_default();
        for SourceTable {
            subgraph,
            deployment,
            index,
            table,
        } in source_tables(source, deployments, wildcard)?
        {
            let options = sink.options.for_entity(&table.name);
            let feed = Feed {
                id: FeedId(String::new()),
                sink: sink.name.clone(),
                target: options.target().unwrap_or_else(|| sink.name.clone()),
                options,
                shared: false,
                keys_overlap: false,
                keyed_by_chain: branch.key.reads_chain,
                shape: stream.shape.clone(),
                history: stream.history,
                subgraph: subgraph.into(),
                deployment: deployment.key.clone(),
                entity: table.name.clone(),
            };
            let index_of =
                |field: &Column| table.columns.iter().position(|own| own.name == field.name);
            let field_indexes: Vec<Option<usize>> = fields.iter().map(index_of).collect();
            let names = table.columns.iter().map(|column| column.name.clone());
            let mapping = FeedMapping {
                feed: Arc::new(feed),
                table: index,
                immutable: table.immutable,
                in_order: field_indexes
                    .iter()
                    .copied()
                    .eq((0..table.columns.len()).map(Some)),
                field_indexes,
                sql: branch.transform.clone(),
                key: branch.key.clone(),
                range_column,
                vid_column: stream.vid_column,
                volatile: stream.volatile.clone(),
                start_at_latest: source.start_at_latest,
                clears_dropped_fields: source.clears_dropped_fields,
                takes_every_field: stream.takes_every_field,
                fields: names
                    .filter(|name| stream.shape.position(name).is_some())
                    .filter(|name| sink.handlers.iter().all(|handler| handler.passes(name)))
                    .collect(),
                fingerprint: String::new(),
            };
            let key = StreamKey {
                subgraph: subgraph.into(),
                confirmations: source.confirmations,
            };
            mappings.push((key, deployment.clone(), mapping));
        }
    }
    Ok(mappings)
}

/// Digests whatever decides the rows that the sink holds, so that only such edits cause a reload.
fn fingerprint(mapping: &FeedMapping, handlers: &[Handler]) -> String {
    let feed = &mapping.feed;
    let mut parts = vec![
        mapping.sql.fingerprint(),
        feed.options.fingerprint(),
        mapping.start_at_latest.to_string(),
    ];
    parts.extend(handlers.iter().map(Handler::fingerprint));
    // Without a reload, old records would keep their form.
    if !feed.options.alters_in_place() {
        parts.extend(
            feed.shape
                .columns
                .iter()
                .map(|column| format!("{} {}", column.name, column.ty)),
        );
        parts.push(feed.key().spell());
    }
    digest(parts, 16)
}
