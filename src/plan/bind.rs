//! Joins a plan to the deployments that its subgraphs resolve to.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::bind_queries::{SinkStream, query_mappings};
use super::feed_mapping::FeedMapping;
use super::inputs::{Deployments, input_columns, source_tables, wildcard_tables};
use super::role::Role;
use super::table_mapping::{Placed, table_mapping};
use crate::checkpoint::Spell;
use crate::model::{Deployment, Error, FeedId, Result, StreamKey, digest};
use crate::pipeline::Plan;
use crate::sink::{Handler, SinkPlan};
use crate::transform::{Compiled, CompiledStream, Compiler};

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
    let mut stateful = Vec::new();
    for sink in sinks {
        let sources = compiler.sources_of(&sink.from)?;
        let mut entities = BTreeSet::new();
        for source in sources.iter().filter_map(|index| plan.sources.get(*index)) {
            entities.extend(wildcard_tables(source, deployments)?);
        }
        let one = entities.is_empty().then_some(None);
        for entity in entities.into_iter().map(Some).chain(one) {
            let columns = |index: usize| {
                let source = &plan.sources[index];
                input_columns(&source_tables(source, deployments, entity)?)
                    .map_err(|error| error.at(format!("source `{}`", source.name)))
            };
            match compiler.compile(&sink.from, &columns)? {
                Compiled::RowWise(stream) => {
                    mappings.extend(sink_mappings(plan, sink, &stream, deployments, entity)?)
                }
                Compiled::Stateful(stream) => stateful.push(SinkStream {
                    sink,
                    entity,
                    stream,
                }),
            }
        }
    }
    stateful.sort_by_key(|own| &own.sink.name);
    mappings.extend(query_mappings(plan, &stateful, deployments)?);

    // Names of sinks and streams only break ties, so renaming them leaves the rows as they are.
    mappings.sort_by_cached_key(|own| own.mapping.feed.sink.clone());
    let sharing = sharing(&mappings);
    let mut taken = BTreeSet::new();
    let mut streams: BTreeMap<StreamKey, Binding> = BTreeMap::new();
    for (
        Placed {
            key,
            deployment,
            mut mapping,
        },
        sharing,
    ) in mappings.into_iter().zip(sharing)
    {
        let feed = Arc::make_mut(&mut mapping.feed);
        // An edit may give one input's id to another. Those of `start_at: latest` have ids of their
        // own, so that the record of where they began never passes to an input that has no start.
        let first = u32::from(feed.is_input() && mapping.start_at_latest) << 16;
        for ordinal in first.. {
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
        if !feed.is_input() {
            mapping.gid_prefix = feed.id.clone();
        }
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

/// For each, whether it shares its target, and whether another feed of that may write its keys.
fn sharing(mappings: &[Placed]) -> Vec<(bool, bool)> {
    let mut by_target: BTreeMap<&str, Vec<&FeedMapping>> = BTreeMap::new();
    for Placed { mapping, .. } in mappings {
        by_target
            .entry(&mapping.feed.target)
            .or_default()
            .push(mapping);
    }
    Vec::from_iter(mappings.iter().map(|Placed { mapping, .. }| {
        if mapping.feed.is_input() {
            return (false, false);
        }
        let all = &by_target[&*mapping.feed.target];
        (
            all.len() > 1,
            all.iter().any(|other| mapping.may_collide(other)),
        )
    }))
}

/// The mappings into one sink, without their ids yet. `wildcard` is the entity that `*` stands for.
fn sink_mappings(
    plan: &Plan,
    sink: &SinkPlan,
    stream: &CompiledStream,
    deployments: &Deployments,
    wildcard: Option<&str>,
) -> Result<Vec<Placed>> {
    let networks = stream.branches.iter().map(|branch| {
        let tables = source_tables(&plan.sources[branch.source], deployments, wildcard)?;
        Ok(tables
            .iter()
            .map(|table| table.deployment.key.network.as_str())
            .collect())
    });
    let networks = networks.collect::<Result<Vec<_>>>()?;
    let at_transform = |error: Error| error.at(format!("transform `{}`", sink.from));
    stream.check_networks(&networks).map_err(at_transform)?;
    let range_column = stream.range_column.filter(|index| {
        let name = &stream.shape.columns[*index].name;
        sink.handlers
            .iter()
            .all(|handler| handler.keeps_as_range(name))
    });
    let mut mappings = Vec::new();
    for (index, branch) in stream.branches.iter().enumerate() {
        let source = &plan.sources[branch.source];
        let tables = source_tables(source, deployments, wildcard)?;
        let columns = input_columns(&tables)?.columns;
        for table in &tables {
            let transform = stream.transform_on(index, &table.deployment.key.network, &networks);
            let rows = (&stream.shape, &transform.map_err(at_transform)?);
            let mut placed = table_mapping(sink, source, table, &columns, rows);
            let feed = Arc::make_mut(&mut placed.mapping.feed);
            (feed.keyed_by_chain, feed.history) = (branch.key.chain.has_name(), stream.history);
            let passes = |name: &String| sink.handlers.iter().all(|handler| handler.passes(name));
            placed.mapping.fields.retain(passes);
            placed.mapping = FeedMapping {
                key: branch.key.clone(),
                range_column,
                vid_column: stream.vid_column,
                volatile: stream.volatile.clone(),
                takes_every_field: stream.takes_every_field,
                ..placed.mapping
            };
            mappings.push(placed);
        }
    }
    Ok(mappings)
}

/// Digests whatever decides the rows that the sink holds, so that only such edits cause a reload.
fn fingerprint(mapping: &FeedMapping, handlers: &[Handler]) -> String {
    let feed = &mapping.feed;
    let (query, sql) = match &mapping.role {
        Role::Table => ("", mapping.sql.fingerprint()),
        Role::Input(query, index) => return format!("{}-{index}", query.id),
        Role::Result(query, result) => (&*query.id, result.to_string()),
    };
    let mut parts = vec![
        sql,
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
    query.to_owned() + &digest(parts, 16)
}
