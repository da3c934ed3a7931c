//! Joins a plan to the deployments that its subgraphs resolve to.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::FeedMapping;
use crate::checkpoint::{Spell, StreamRecord};
use crate::model::{
    CHAIN_COLUMN, Column, Deployment, DeploymentKey, Error, FeedId, GID_COLUMN, Result, Scalar,
    StreamKey, Table, Type, digest,
};
use crate::pipeline::{Plan, SourcePlan};
use crate::sink::{Feed, SinkPlan};
use crate::source::catalog::find_table;
use crate::transform;

/// A deployment for each subgraph, by the label that the plan gives it.
pub type Deployments = BTreeMap<String, Arc<Deployment>>;

/// A stream's feeds when it follows one deployment.
#[derive(Clone)]
pub struct Binding {
    pub key: StreamKey,
    pub deployment: Arc<Deployment>,
    /// In order of feed id.
    pub mappings: Vec<Arc<FeedMapping>>,
}

#[derive(Clone)]
pub struct StreamPlan {
    pub current: Binding,
    /// The version that will probably become current.
    pub pending: Option<Binding>,
    /// The version that goes on serving until the current one has caught up.
    pub former: Option<Binding>,
}

/// What a destination should hold.
#[derive(Clone, Default)]
pub struct BoundPlan {
    pub streams: Vec<StreamPlan>,
}

impl BoundPlan {
    /// A pending or former version that the plan does not fit is left out.
    pub fn new(
        plan: &Plan,
        sinks: &[SinkPlan],
        current: &Deployments,
        pending: &Deployments,
        former: &Deployments,
    ) -> Result<Self> {
        let with = |key: &StreamKey, others: &Deployments| {
            let mut deployments = current.clone();
            deployments.insert(key.subgraph.clone(), others.get(&key.subgraph)?.clone());
            bind(plan, sinks, &deployments)
                .ok()?
                .into_iter()
                .find(|binding| binding.key == *key)
        };
        let streams = bind(plan, sinks, current)?
            .into_iter()
            .map(|current| StreamPlan {
                pending: with(&current.key, pending),
                former: with(&current.key, former),
                current,
            });
        Ok(Self {
            streams: streams.collect(),
        })
    }

    pub fn stream(&self, key: &StreamKey) -> Option<&StreamPlan> {
        self.streams.iter().find(|plan| plan.current.key == *key)
    }

    pub fn binding(&self, key: &StreamKey, deployment: &DeploymentKey) -> Option<&Binding> {
        let plan = self.stream(key)?;
        let mut bindings = [&plan.current]
            .into_iter()
            .chain(&plan.pending)
            .chain(&plan.former);
        bindings.find(|binding| binding.deployment.key == *deployment)
    }

    /// Whether the stream loads a version ahead of its becoming current.
    pub fn is_pending(&self, stream: &StreamRecord) -> bool {
        let current = self
            .stream(&stream.key)
            .map(|plan| &plan.current.deployment.key);
        !stream.serves() && current != Some(&stream.deployment)
    }
}

/// One subgraph's table for a source.
struct Member<'a> {
    subgraph: &'a str,
    deployment: &'a Arc<Deployment>,
    index: usize,
    table: &'a Table,
}

/// The streams of a destination's sinks.
pub fn bind(plan: &Plan, sinks: &[SinkPlan], deployments: &Deployments) -> Result<Vec<Binding>> {
    let mut mappings = Vec::new();
    for sink in sinks {
        let sources = transform::sources_of(plan, &sink.from)?;
        let wild = sources
            .iter()
            .filter_map(|index| plan.sources.get(*index))
            .filter(|s| s.entity.is_none());
        let entities: BTreeSet<&str> = wild
            .flat_map(|source| {
                source
                    .subgraphs
                    .iter()
                    .filter_map(|s| deployments.get(s.label()))
            })
            .flat_map(|deployment| deployment.tables.iter().map(|table| table.name.as_str()))
            .collect();
        if entities.is_empty() {
            mappings.extend(sink_mappings(plan, sink, deployments, None)?);
        }
        for entity in entities {
            mappings.extend(sink_mappings(plan, sink, deployments, Some(entity))?);
        }
    }

    // Names of sinks and streams only break ties, so renaming them leaves the rows as they are.
    mappings.sort_by_cached_key(|(_, _, mapping)| mapping.feed.sink.clone());
    let mut feeds_per_target: BTreeMap<String, usize> = BTreeMap::new();
    for (_, _, mapping) in &mappings {
        *feeds_per_target
            .entry(mapping.feed.target.clone())
            .or_default() += 1;
    }
    let mut taken = BTreeSet::new();
    let mut streams: BTreeMap<StreamKey, Binding> = BTreeMap::new();
    for (key, deployment, mut mapping) in mappings {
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
        feed.shared = feeds_per_target.get(&feed.target) > Some(&1);
        mapping.fingerprint = fingerprint(&mapping);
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
        input_columns(&members(source, deployments, wildcard)?)
            .map_err(|error| error.at(format!("source `{}`", source.name)))
    };
    let stream = transform::compile(plan, &sink.from, &inputs)?;
    let networks = stream.branches.iter().map(|branch| {
        let members = members(source(branch.source)?, deployments, wildcard)?;
        Ok(members
            .iter()
            .map(|member| member.deployment.key.network.as_str())
            .collect())
    });
    stream
        .check_networks(&networks.collect::<Result<Vec<_>>>()?)
        .map_err(|error| error.at(format!("transform `{}`", sink.from)))?;
    let widened = |index: usize| {
        let mut columns = inputs(index)?;
        columns.insert(
            columns.len() - 2,
            Column::new("$probe", Type::of(Scalar::Text)),
        );
        Ok(columns)
    };
    // A further column in the input shows whether the SQL names its columns or takes them all.
    let takes_every_field = transform::compile(plan, &sink.from, &widened).map_or(true, |wider| {
        wider.shape.columns.len() > stream.shape.columns.len()
    });
    let mut mappings = Vec::new();
    for branch in &stream.branches {
        let (source, columns) = (source(branch.source)?, inputs(branch.source)?);
        let fields = columns.get(2..columns.len() - 2).unwrap_or_default();
        for Member {
            subgraph,
            deployment,
            index,
            table,
        } in members(source, deployments, wildcard)?
        {
            let options = sink.options.for_entity(&table.name);
            let feed = Feed {
                id: FeedId(String::new()),
                sink: sink.name.clone(),
                target: options.target().unwrap_or_else(|| sink.name.clone()),
                options,
                shared: false,
                shape: stream.shape.clone(),
                history: stream.history,
                subgraph: subgraph.into(),
                deployment: deployment.key.clone(),
                entity: table.name.clone(),
            };
            let place =
                |field: &Column| table.columns.iter().position(|own| own.name == field.name);
            let places: Vec<Option<usize>> = fields.iter().map(place).collect();
            let names = table.columns.iter().map(|column| column.name.clone());
            let mapping = FeedMapping {
                feed: Arc::new(feed),
                table: index,
                immutable: table.immutable,
                in_order: places
                    .iter()
                    .copied()
                    .eq((0..table.columns.len()).map(Some)),
                places,
                sql: branch.mapping.clone(),
                range_column: stream.range_column,
                volatile: stream.volatile.clone(),
                start_at_latest: source.start_at_latest,
                takes_every_field,
                fields: names
                    .filter(|name| stream.shape.position(name).is_some())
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

fn members<'a>(
    source: &'a SourcePlan,
    deployments: &'a Deployments,
    wildcard: Option<&str>,
) -> Result<Vec<Member<'a>>> {
    let mut members = Vec::new();
    for subgraph in source.subgraphs.iter().map(|subgraph| subgraph.label()) {
        let place = || format!("source `{}`, subgraph {subgraph}", source.name);
        let deployment = deployments.get(subgraph);
        let deployment =
            deployment.ok_or_else(|| Error::definite("it is not resolved").at(place()))?;
        let index = match &source.entity {
            Some(entity) => {
                Some(find_table(deployment, entity).map_err(|error| error.at(place()))?)
            }
            None => deployment
                .tables
                .iter()
                .position(|table| Some(table.name.as_str()) == wildcard),
        };
        let found = index.and_then(|index| Some((index, deployment.tables.get(index)?)));
        members.extend(found.map(|(index, table)| Member {
            subgraph,
            deployment,
            index,
            table,
        }));
    }
    Ok(members)
}

/// A source's columns: every field that any of its subgraphs has, between graphtap's own.
fn input_columns(members: &[Member<'_>]) -> Result<Vec<Column>> {
    let conflict = |message: String| {
        Error::definite(message).remedy("give these subgraphs a source and a table each")
    };
    let mut fields: Vec<(Column, &str)> = Vec::new();
    let immutable = members.first().is_some_and(|first| first.table.immutable);
    for member in members {
        if member.table.immutable != immutable {
            return Err(conflict(format!(
                "`{}` is immutable in only some of its subgraphs",
                member.table.name
            )));
        }
        for column in &member.table.columns {
            match fields.iter().find(|(known, _)| known.name == column.name) {
                None => fields.push((column.clone(), member.subgraph)),
                Some((known, _)) if known.ty == column.ty => {}
                Some((known, subgraph)) => {
                    return Err(conflict(format!(
                        "`{}.{}` is {} in {subgraph} but {} in {}",
                        member.table.name, column.name, known.ty, column.ty, member.subgraph
                    )));
                }
            }
        }
    }
    let (name, ty) = if immutable {
        ("block", Scalar::Int)
    } else {
        ("block_range", Scalar::Text)
    };
    let taken = fields.iter().any(|(field, _)| field.name == name);
    let blocks = Column::new(
        if taken {
            format!("_gs_{name}")
        } else {
            name.into()
        },
        Type::of(ty),
    );
    let ours = [CHAIN_COLUMN, GID_COLUMN].map(|name| Column::new(name, Type::of(Scalar::Text)));
    let fields = fields.into_iter().map(|(field, _)| field);
    Ok([Column::new("vid", Type::of(Scalar::Int8)), blocks]
        .into_iter()
        .chain(fields)
        .chain(ours)
        .collect())
}

/// Digests whatever decides the rows that the sink holds, so that only such edits cause a reload.
fn fingerprint(mapping: &FeedMapping) -> String {
    let feed = &mapping.feed;
    let mut parts = vec![
        mapping.sql.fingerprint(),
        feed.options.fingerprint(),
        mapping.start_at_latest.to_string(),
    ];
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
