//! A stream as expressions over the rows of its sources.

use super::expr::Expr;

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

/// The rows that come from one source by one way.
#[derive(Clone)]
pub struct Arm {
    pub source: usize,
    pub filters: Vec<Expr>,
    pub expansions: Vec<Expansion>,
    pub columns: Vec<Expr>,
    pub gid: Expr,
    /// How many shared values its expressions have.
    pub slots: usize,
}

/// An UNNEST.
#[derive(Clone)]
pub struct Expansion {
    pub list: Expr,
    /// How many of the arm's filters come before it.
    pub filters_before: usize,
}
