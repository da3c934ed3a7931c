//! Makes the feeds of a destination's joins and aggregates.

use std::sync::Arc;

use super::feed_mapping::FeedMapping;
use super::inputs::{Deployments, input_columns, source_tables};
use super::query_plan::{InputFeedPlan, QueryPlan, STATE_FORMAT};
use super::role::Role;
use super::table_mapping::{Placed, table_mapping};
use crate::model::{
    Column, Error, GID_COLUMN, Result, STATE_TARGET, Scalar, Shape, StreamKey, Type, digest,
};
use crate::pipeline::Plan;
use crate::sink::{Feed, SinkPlan};
use crate::transform::StatefulStream;
use crate::transform::dataflow::{Dataflow, Wanted, build};

/// A sink's stream that needs state.
pub struct SinkStream<'a> {
    pub sink: &'a SinkPlan,
    /// The entity that a list or `*` stands for.
    pub entity: Option<&'a str>,
    pub stream: StatefulStream,
}

/// Without their ids yet.
pub fn query_mappings(
    plan: &Plan,
    streams: &[SinkStream<'_>],
    deployments: &Deployments,
) -> Result<Vec<Placed>> {
    let wanted = Vec::from_iter(streams.iter().map(|own| Wanted {
        stream: &own.stream,
        entity: own.entity,
    }));
    let (dataflows, places) = build(&wanted, &|source, entity| {
        input_columns(&source_tables(&plan.sources[source], deployments, entity)?)
    })?;
    let mut mappings = Vec::new();
    for (index, dataflow) in dataflows.into_iter().enumerate() {
        let results = streams
            .iter()
            .zip(&places)
            .filter(|(_, place)| place.0 == index);
        let results = Vec::from_iter(results.map(|(stream, place)| (stream, place.1)));
        let (query, inputs) = inputs(plan, dataflow, results[0].0.sink, deployments)?;
        for (stream, result) in results {
            mappings.push(result_mapping(
                stream,
                Role::Result(query.clone(), result),
                &inputs,
            )?);
        }
        mappings.extend(inputs);
    }
    Ok(mappings)
}

fn inputs(
    plan: &Plan,
    dataflow: Dataflow,
    sink: &SinkPlan,
    deployments: &Deployments,
) -> Result<(Arc<QueryPlan>, Vec<Placed>)> {
    let (mut feeds, mut mappings) = (Vec::new(), Vec::new());
    for (index, input) in dataflow.inputs.iter().enumerate() {
        let source = &plan.sources[input.source];
        let tables = source_tables(source, deployments, input.entity.as_deref())?;
        let gid = Column::new(GID_COLUMN, Type::of(Scalar::Text));
        let shape = Shape {
            columns: [&input.columns[..], &[gid]].concat(),
            key: vec![input.columns.len()],
            widens: false,
        };
        let columns = input_columns(&tables)?.columns;
        for table in &tables {
            let mut placed =
                table_mapping(sink, source, table, &columns, (&shape, &input.transform));
            Arc::make_mut(&mut placed.mapping.feed).target = STATE_TARGET.into();
            placed.mapping.takes_every_field = dataflow.takes_every_field;
            feeds.push(InputFeedPlan {
                input: index,
                stream: placed.key.clone(),
            });
            mappings.push(placed);
        }
    }
    let part = |InputFeedPlan {
                    input,
                    stream: StreamKey { subgraph, .. },
                }: &InputFeedPlan| format!("{input} {subgraph}");
    let parts = [STATE_FORMAT.to_string(), dataflow.id.clone()];
    let query = Arc::new(QueryPlan {
        id: digest(parts.into_iter().chain(feeds.iter().map(part)), 20),
        dataflow: Arc::new(dataflow),
        feeds,
    });
    for (index, placed) in mappings.iter_mut().enumerate() {
        placed.mapping.role = Role::Input(query.clone(), index);
    }
    Ok((query, mappings))
}

fn result_mapping(
    SinkStream {
        sink,
        entity,
        stream,
    }: &SinkStream<'_>,
    role: Role,
    inputs: &[Placed],
) -> Result<Placed> {
    let mut own = Vec::from_iter(
        inputs
            .iter()
            .filter(|input| role.reads(&input.mapping.role)),
    );
    if let Role::Result(query, result) = &role {
        let order = query.dataflow.inputs_of(*result);
        own.sort_by_key(|placed| match placed.mapping.role {
            Role::Input(_, index) => order.iter().position(|it| *it == query.feeds[index].input),
            _ => None,
        });
        // A reload goes on from the last block that was sent, which must be one of that source's.
        own.sort_by_key(|placed| !placed.mapping.start_at_latest);
    }
    let first = own
        .first()
        .ok_or_else(|| Error::invalid("a stream reads no entity"))?;
    let options = sink
        .options
        .for_entity(entity.unwrap_or(&first.mapping.feed.entity));
    let feed = Feed {
        sink: sink.name.clone(),
        target: options.target().unwrap_or_else(|| sink.name.clone()),
        options,
        shape: stream.shape.clone(),
        ..Feed::clone(&first.mapping.feed)
    };
    let mapping = FeedMapping {
        feed: Arc::new(feed),
        immutable: false,
        fields: Vec::new(),
        key: stream.pattern.clone(),
        start_at_latest: own.iter().any(|input| input.mapping.start_at_latest),
        role,
        ..first.mapping.clone()
    };
    Ok(Placed {
        key: first.key.clone(),
        deployment: first.deployment.clone(),
        mapping,
    })
}
