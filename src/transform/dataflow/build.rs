//! Joins compiled streams into dataflows, in which each operator has just the columns that are read.
//!
//! Leaving columns out keeps the state small, and lets a change to any other column stop at the
//! input: a pool's new price does not reach the swaps that were joined to its name.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::rc::Rc;

use indexmap::{IndexMap, IndexSet};

use super::graph::{
    AggregateStep, Dataflow, Edge, Input, JoinStep, Node, RankStep, ResultStep, Step,
};
use crate::model::{Error, Result, Type, digest};
use crate::transform::bounds::bounds;
use crate::transform::expr::{Expr, Operation};
use crate::transform::facts::{FIELD, Facts, VOLATILE};
use crate::transform::limits::{TOP_ROWS, with_large_stack};
use crate::transform::relation::{Arm, Expansion, Operator, Origin, Relation, Rule};
use crate::transform::row_transform::RowTransform;
use crate::transform::source::SourceColumns;
use crate::transform::stateful::StatefulStream;
use crate::transform::syntax::JoinKind;

/// A stream, and the entity that a list or `*` stands for in its sources.
pub struct Wanted<'a> {
    pub stream: &'a StatefulStream,
    pub entity: Option<&'a str>,
}

/// Gives a source's columns, by its index and that entity.
type ColumnsOf<'a> = &'a dyn Fn(usize, Option<&str>) -> Result<SourceColumns>;

/// Which dataflow has a stream, and as which of its results.
type Place = (usize, usize);

/// The dataflows, and the place of each stream.
pub fn build(
    streams: &[Wanted<'_>],
    columns_of: ColumnsOf<'_>,
) -> Result<(Vec<Dataflow>, Vec<Place>)> {
    let mut groups: Vec<(BTreeSet<Key<'_>>, Vec<usize>)> = Vec::new();
    for (index, wanted) in streams.iter().enumerate() {
        let mut parts = Parts::new();
        collect(&wanted.stream.relation, wanted.entity, &mut parts);
        let (mut keys, mut members) = (BTreeSet::from_iter(parts.into_keys()), vec![index]);
        let own = keys.clone();
        for (mut shared, others) in groups.extract_if(.., |(known, _)| !known.is_disjoint(&own)) {
            keys.append(&mut shared);
            members.extend(others);
        }
        groups.push((keys, members));
    }
    let (mut dataflows, mut places) = (Vec::new(), vec![(0, 0); streams.len()]);
    for (_, members) in groups {
        let key = |index: usize| (streams[index].stream.id.as_str(), streams[index].entity);
        let results = BTreeMap::from_iter(members.iter().map(|it| (key(*it), &streams[*it])));
        for index in members {
            places[index] = (dataflows.len(), results.range(..key(index)).count());
        }
        let results = Vec::from_iter(results.into_values());
        dataflows.push(with_large_stack(|| dataflow(&results, columns_of))?);
    }
    Ok((dataflows, places))
}

/// The id of an operator or a stream, and its entity.
type Key<'a> = (&'a str, Option<&'a str>);
type Parts<'a> = IndexMap<Key<'a>, Part<'a>>;

/// An operator or a result, and what those after it need of it.
struct Part<'a> {
    work: Work<'a>,
    /// The fields that are read.
    used: BTreeSet<usize>,
    /// For a ranking, the greatest number that passes a filter.
    limit: i64,
}

#[derive(Clone, Copy)]
enum Work<'a> {
    Operator(&'a Rc<Operator>),
    Result(&'a StatefulStream),
}

impl<'a> Part<'a> {
    fn new(work: Work<'a>) -> Self {
        let (used, limit) = (BTreeSet::new(), 0);
        Self { work, used, limit }
    }

    /// Each input, and the columns of it that this takes.
    fn inputs(&self) -> Vec<(&'a Relation, Vec<usize>)> {
        let operator = match self.work {
            Work::Operator(operator) => operator,
            Work::Result(stream) => {
                return vec![(&stream.relation, (0..stream.relation.width()).collect())];
            }
        };
        let (mut start, mut inputs) = (0, Vec::new());
        for input in &operator.inputs {
            let passed = self.used.range(start..start + input.passed);
            let columns = input
                .arguments
                .iter()
                .copied()
                .chain(passed.map(|it| it - start));
            inputs.push((&input.relation, columns.collect()));
            start += input.passed;
        }
        inputs
    }

    /// The fields that its rows have.
    fn fields(&self) -> Vec<usize> {
        let Work::Operator(operator) = self.work else {
            return Vec::new();
        };
        let passed = operator.inputs.iter().map(|input| input.passed).sum();
        let (kept, added) = match &operator.rule {
            Rule::Join { kind, .. } if *kind == JoinKind::Exists => (operator.inputs[0].passed, 1),
            Rule::Join { .. } => (passed, 0),
            Rule::Aggregate { groups, calls } => (0, groups + calls.len()),
            Rule::Rank { .. } => (passed, 1),
        };
        let kept = self.used.range(..kept).copied();
        kept.chain(passed..passed + added).collect()
    }

    fn step(&self) -> Step {
        let operator = match self.work {
            Work::Operator(operator) => operator,
            Work::Result(stream) => {
                let column = |index: &usize| (*index, stream.shape.columns[*index].clone());
                return Step::Result(ResultStep {
                    name: stream.name.clone(),
                    key: stream.key.iter().map(column).collect(),
                    key_is_required: stream.shape.key == stream.key,
                });
            }
        };
        let types = |side: usize| -> Vec<Type> {
            let input = &operator.inputs[side];
            (input.arguments.iter())
                .map(|it| input.relation.ty(*it).stored())
                .collect()
        };
        match &operator.rule {
            Rule::Join { kind, condition } => {
                let (left, right) = (operator.inputs[0].passed, operator.inputs[1].passed);
                let place = |field: usize| self.used.range(..field).count();
                Step::Join(Box::new(JoinStep {
                    kind: *kind,
                    keys: [0, 1].map(types),
                    widths: [place(left), place(left + right) - place(left)],
                    condition: (condition.as_ref()).map(|it| it.moved(&place, &mut HashMap::new())),
                }))
            }
            Rule::Aggregate { groups, calls } => Step::Aggregate(AggregateStep {
                arguments: types(0),
                groups: *groups,
                calls: calls.clone(),
            }),
            Rule::Rank { order, .. } => {
                let mut partition = types(0);
                let keys = partition.split_off(partition.len() - order.len());
                Step::Rank(RankStep {
                    partition,
                    order: keys.into_iter().zip(order.iter().copied()).collect(),
                    limit: self.limit.max(1),
                })
            }
        }
    }
}

/// Adds the relation's operators, each after those that it reads.
fn collect<'a>(relation: &'a Relation, entity: Option<&'a str>, parts: &mut Parts<'a>) {
    for arm in &relation.arms {
        if let Origin::Operator(operator) = &arm.origin
            && !parts.contains_key(&(operator.id.as_str(), entity))
        {
            for input in &operator.inputs {
                collect(&input.relation, entity, parts);
            }
            parts.insert((&operator.id, entity), Part::new(Work::Operator(operator)));
        }
    }
}

fn dataflow(results: &[&Wanted<'_>], columns_of: ColumnsOf<'_>) -> Result<Dataflow> {
    let mut parts = Parts::new();
    for Wanted { stream, entity } in results {
        collect(&stream.relation, *entity, &mut parts);
        parts.insert((&stream.id, *entity), Part::new(Work::Result(stream)));
    }
    for index in (0..parts.len()).rev() {
        require_inputs(&mut parts, index)?;
    }

    let (mut nodes, mut inputs, mut ids) = (Vec::<Node>::new(), Vec::new(), Vec::new());
    // For each part, its node and the inputs that reach it.
    let mut built: Vec<(usize, IndexSet<usize>)> = Vec::new();
    for (&(id, entity), part) in &parts {
        let (mut edges, mut reaching) = (Vec::new(), IndexSet::new());
        for (side, (relation, columns)) in part.inputs().into_iter().enumerate() {
            for arm in &relation.arms {
                let mut arm = narrowed(arm, &columns);
                let (from, fields) = match &arm.origin {
                    Origin::Operator(operator) => {
                        let index = parts.get_index_of(&(operator.id.as_str(), entity));
                        let index = index.unwrap_or_default();
                        reaching.extend(&built[index].1);
                        (built[index].0, parts[index].fields())
                    }
                    &Origin::Source(source) => {
                        let all = columns_of(source, entity)?;
                        let (input, fields) = input(&mut arm, (source, entity), &all, nodes.len());
                        ids.extend(
                            input
                                .columns
                                .iter()
                                .map(|it| format!("{} {}", it.name, it.ty)),
                        );
                        ids.push(String::new());
                        reaching.insert(inputs.len());
                        inputs.push(input);
                        let (step, edges) = (Step::Input, Vec::new());
                        nodes.push(Node { step, edges });
                        (nodes.len() - 1, fields)
                    }
                };
                edges.push((from, side, RowTransform::keyless(&over(&arm, &fields))));
            }
        }
        for (from, side, transform) in edges {
            let to = nodes.len();
            nodes[from].edges.push(Edge {
                to,
                side,
                transform,
            });
        }
        ids.push(format!("{id} {}", entity.unwrap_or_default()));
        built.push((nodes.len(), reaching));
        let (step, edges) = (part.step(), Vec::new());
        nodes.push(Node { step, edges });
        if let Work::Result(stream) = part.work {
            ids.extend(
                stream
                    .shape
                    .columns
                    .iter()
                    .map(|column| column.name.clone()),
            );
            ids.extend(stream.shape.key.iter().map(usize::to_string));
        }
    }
    let takes_every_field = results
        .iter()
        .any(|it| it.stream.relation.takes_every_field);
    let results = parts.values().zip(built);
    let results = results.filter(|(part, _)| matches!(part.work, Work::Result(_)));
    Ok(Dataflow {
        id: digest(ids, 16),
        inputs,
        takes_every_field,
        nodes,
        results: (results.map(|(_, (node, inputs))| (node, Vec::from_iter(inputs)))).collect(),
    })
}

/// Tells the operators before a part what it reads of them. Those after it have told it.
fn require_inputs(parts: &mut Parts<'_>, index: usize) -> Result<()> {
    let entity = parts.get_index(index).and_then(|(key, _)| key.1);
    if let Work::Operator(operator) = parts[index].work
        && let Rule::Join { condition, .. } = &operator.rule
    {
        parts[index].used.extend(Expr::fields(condition));
    }
    for (relation, columns) in parts[index].inputs() {
        for arm in &relation.arms {
            let narrow = narrowed(arm, &columns);
            narrow.columns.iter().try_for_each(refuse_volatile)?;
            let Origin::Operator(operator) = &arm.origin else {
                continue;
            };
            let origin = &mut parts[&(operator.id.as_str(), entity)];
            origin.used.extend(fields_of(&narrow));
            if let Rule::Rank { unbounded, .. } = &operator.rule {
                let number = operator.inputs[0].passed;
                let limits = arm.filters.iter().flat_map(bounds).filter_map(|bound| {
                    let is_number =
                        matches!(bound.value.op, Operation::Field(it, _) if it == number);
                    bound.at_most.filter(|_| is_number)
                });
                let limit = limits.min().filter(|limit| *limit <= i64::from(TOP_ROWS));
                origin.limit = origin.limit.max(limit.ok_or_else(|| unbounded.clone())?);
            }
        }
    }
    Ok(())
}

fn refuse_volatile(expr: &Expr) -> Result<()> {
    let is_volatile = |expr: &&Expr| expr.facts.reads & VOLATILE != 0;
    let culprits = std::iter::successors(Some(expr).filter(is_volatile), |expr| {
        expr.unshared().args.iter().find(is_volatile)
    });
    let Some(Operation::Call { place, .. }) = culprits.last().map(|it| &it.unshared().op) else {
        return Ok(());
    };
    let cause = "a stream that joins, aggregates or has a shared key cannot depend on the clock or on chance: a later change could not find the row again";
    let error = Error::invalid(cause).at(place);
    Err(error.remedy("use a time that the entity has, or a default value in the sink's table"))
}

/// With just these columns.
fn narrowed(arm: &Arm, columns: &[usize]) -> Arm {
    Arm {
        columns: columns
            .iter()
            .map(|index| arm.columns[*index].clone())
            .collect(),
        origin: arm.origin.clone(),
        filters: arm.filters.clone(),
        expansions: arm.expansions.clone(),
        gid: arm.gid.clone(),
        slots: arm.slots,
    }
}

/// The fields of its origin that an arm reads, which those of its UNNESTs are not.
fn fields_of(arm: &Arm) -> BTreeSet<usize> {
    let lists = arm.expansions.iter().map(|expansion| &expansion.list);
    let mut fields = Expr::fields(arm.columns.iter().chain(&arm.filters).chain(lists));
    fields.retain(|field| Some(*field) <= arm.gid.field());
    fields
}

/// The same arm over rows that have only these fields of its origin's.
fn over(arm: &Arm, fields: &[usize]) -> Arm {
    let last = arm.gid.field().unwrap_or_default();
    let place = |field: usize| match field.checked_sub(last + 1) {
        Some(unnested) => fields.len() + unnested,
        None => fields.partition_point(|known| *known < field),
    };
    let mut shared = HashMap::new();
    let mut moved = |expr: &Expr| expr.moved(&place, &mut shared);
    Arm {
        origin: arm.origin.clone(),
        filters: arm.filters.iter().map(&mut moved).collect(),
        expansions: Vec::from_iter(arm.expansions.iter().map(|expansion| Expansion {
            list: moved(&expansion.list),
            filters_before: expansion.filters_before,
        })),
        columns: arm.columns.iter().map(&mut moved).collect(),
        gid: arm.gid.clone(),
        slots: arm.slots,
    }
}

/// The input for an arm over a source, and the fields that it keeps. It takes over the filters that
/// come before any UNNEST.
fn input(
    arm: &mut Arm,
    (source, entity): (usize, Option<&str>),
    SourceColumns { columns, .. }: &SourceColumns,
    node: usize,
) -> (Input, Vec<usize>) {
    let first = arm.expansions.first();
    let early = first.map_or(arm.filters.len(), |it| it.filters_before);
    let filters = Vec::from_iter(arm.filters.drain(..early));
    for expansion in &mut arm.expansions {
        expansion.filters_before -= early;
    }
    let fields = Vec::from_iter(fields_of(arm));
    let field = |index: &usize| {
        Expr::of_field(
            *index,
            columns[*index].ty.into(),
            Facts::reading(FIELD),
            arm.gid.at,
        )
    };
    let own = Arm {
        origin: arm.origin.clone(),
        filters,
        expansions: Vec::new(),
        columns: fields.iter().map(field).collect(),
        gid: arm.gid.clone(),
        slots: arm.slots,
    };
    let input = Input {
        source,
        entity: entity.map(str::to_owned),
        transform: RowTransform::keyless(&own),
        columns: fields.iter().map(|index| columns[*index].clone()).collect(),
        node,
    };
    (input, fields)
}
