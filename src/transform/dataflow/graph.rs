//! The operators of some streams, ready to run.

use crate::model::{Column, Type};
use crate::transform::expr::Expr;
use crate::transform::row_transform::RowTransform;
use crate::transform::syntax::{Aggregate, Direction, JoinKind};

/// Streams that share an operator are in one of these, which computes it once.
pub struct Dataflow {
    /// Changes with anything that decides what its state holds.
    pub id: String,
    pub inputs: Vec<Input>,
    /// Whether a result has a `*`, so that its columns change with an entity's fields.
    pub takes_every_field: bool,
    /// Edges lead only to later ones.
    pub(super) nodes: Vec<Node>,
    /// For each stream, its node and the inputs that reach it, the first of its FROM first.
    pub(super) results: Vec<(usize, Vec<usize>)>,
}

impl Dataflow {
    pub fn results(&self) -> usize {
        self.results.len()
    }

    pub fn inputs_of(&self, result: usize) -> &[usize] {
        &self.results[result].1
    }
}

/// The rows of a source that one operator takes.
pub struct Input {
    /// An index into the plan's sources.
    pub source: usize,
    /// The one that a list of entities or `*` stands for.
    pub entity: Option<String>,
    /// Leaves out the rows and the columns that are not needed.
    pub transform: RowTransform,
    pub columns: Vec<Column>,
    pub(super) node: usize,
}

pub(super) struct Node {
    pub step: Step,
    pub edges: Vec<Edge>,
}

/// Its rows are an operator's arguments, and then the columns that pass through it.
pub(super) struct Edge {
    pub to: usize,
    /// Which input of that node this is.
    pub side: usize,
    pub transform: RowTransform,
}

#[derive(Clone)]
pub(super) enum Step {
    Input,
    Join(Box<JoinStep>),
    Aggregate(AggregateStep),
    Rank(RankStep),
    Result(ResultStep),
}

#[derive(Clone)]
pub(super) struct JoinStep {
    pub kind: JoinKind,
    /// For each side, the types of its arguments.
    pub keys: [Vec<Type>; 2],
    /// For each side, how many columns pass.
    pub widths: [usize; 2],
    pub condition: Option<Expr>,
}

#[derive(Clone)]
pub(super) struct AggregateStep {
    pub arguments: Vec<Type>,
    pub groups: usize,
    /// Each with the type of its result.
    pub calls: Vec<(Aggregate, Type)>,
}

#[derive(Clone)]
pub(super) struct RankStep {
    pub partition: Vec<Type>,
    pub order: Vec<(Type, Direction)>,
    pub limit: i64,
}

#[derive(Clone)]
pub(super) struct ResultStep {
    pub name: String,
    /// Each column of the key, with its place in the row.
    pub key: Vec<(usize, Column)>,
    pub key_is_required: bool,
}
