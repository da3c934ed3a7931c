//! A stream as expressions over the rows of its sources and of its stateful operators.

use std::rc::Rc;

use super::expr::Expr;
use super::facts::Inputs;
use super::syntax::{Aggregate, Direction, JoinKind};
use super::types::SqlType;
use crate::model::{Column, Error, GID_COLUMN, Scalar, Type};

/// Where every source has these columns.
pub const VID_INDEX: usize = 0;
pub const BLOCK_INDEX: usize = 1;
pub const ID_INDEX: usize = 2;

#[derive(Clone)]
pub struct Relation {
    /// Never `_gs_gid`, which every relation has besides.
    pub names: Vec<String>,
    /// At least one. A column has the same type in all.
    pub arms: Vec<Arm>,
    /// Whether a field that the entity gains becomes a column, as it does through `*`.
    pub takes_every_field: bool,
    pub fingerprint: String,
}

impl Relation {
    pub fn is_stateful(&self) -> bool {
        (self.arms.iter()).any(|arm| matches!(arm.origin, Origin::Operator(_)))
    }

    /// As a sink gets them.
    pub fn columns(&self) -> Vec<Column> {
        let typed = self.names.iter().zip(&self.arms[0].columns);
        let own = typed.map(|(name, expr)| Column::new(name, expr.ty.stored()));
        own.chain([Column::new(GID_COLUMN, Type::of(Scalar::Text))])
            .collect()
    }

    pub fn width(&self) -> usize {
        self.arms[0].columns.len()
    }

    pub fn ty(&self, column: usize) -> SqlType {
        self.arms[0].columns[column].ty
    }
}

/// The rows of one select of a UNION ALL, or all the rows if there is none. They have one origin.
#[derive(Clone)]
pub struct Arm {
    pub origin: Origin,
    pub filters: Vec<Expr>,
    pub expansions: Vec<Expansion>,
    pub columns: Vec<Expr>,
    /// The origin's last field. An operator has none, and this only marks the place.
    pub gid: Expr,
    /// How many shared values its expressions have.
    pub slots: usize,
}

#[derive(Clone)]
pub enum Origin {
    /// An index into the plan's sources.
    Source(usize),
    Operator(Rc<Operator>),
}

/// An UNNEST.
#[derive(Clone)]
pub struct Expansion {
    pub list: Expr,
    /// How many of the arm's filters come before it.
    pub filters_before: usize,
}

/// A step that must remember rows.
pub struct Operator {
    /// Equal for operators that give the same rows, in whichever stream.
    pub id: String,
    pub inputs: Vec<OperatorInput>,
    pub rule: Rule,
    /// Each is a set of key parts that tells its rows apart.
    pub keys: Vec<Inputs>,
}

pub struct OperatorInput {
    pub relation: Relation,
    /// The columns that the operator reads, in the order that its [`Rule`] gives.
    pub arguments: Vec<usize>,
    /// So many of the first columns pass through it.
    pub passed: usize,
}

/// An operator's row is the passed columns of each input, and then what is named here.
pub enum Rule {
    /// The arguments are the two sides of each equality. [`JoinKind::Exists`] adds its answer, and
    /// passes no right column but to the `condition`.
    Join {
        kind: JoinKind,
        /// The rest of ON, over the passed columns.
        condition: Option<Expr>,
    },
    /// The arguments are the groups, then each call's. It adds the groups, then each call's result.
    Aggregate {
        groups: usize,
        calls: Vec<(Aggregate, Type)>,
    },
    /// The arguments are the partition, then one for each direction. It adds the row's number.
    Rank {
        order: Vec<Direction>,
        /// For when no filter bounds the number.
        unbounded: Error,
    },
}
