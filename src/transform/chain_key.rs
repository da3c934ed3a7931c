//! What a key makes of `_gs_chain`. SQL may turn two networks' names into one, so a key that relies on
//! them is tried on each.

use std::collections::HashSet;
use std::sync::Arc;

use super::datum::Datum;
use super::expr::{Expr, Operation};
use super::facts::CHAIN;
use super::frame::Frame;
use crate::model::RowBuilder;

#[derive(Clone, Default)]
pub struct ChainKey {
    /// The values in the key that depend on the network alone, and that every row's key shows.
    values: Vec<Expr>,
    /// The conditions that depend on the network alone.
    filters: Vec<Expr>,
}

impl ChainKey {
    pub fn new<'a>(key: impl Iterator<Item = &'a Expr>, filters: &'a [Expr]) -> Self {
        // A call that keeps ids apart, as a concatenation or a digest does, shows its arguments.
        let shows =
            |expr: &Expr| matches!(expr.op, Operation::Call { .. }) && expr.facts.determines != 0;
        let is_and = |expr: &Expr| matches!(expr.op, Operation::Decided(false));
        Self {
            values: of_chain_alone(key, shows),
            filters: of_chain_alone(filters.iter(), is_and),
        }
    }

    /// Whether a row of one network could have the key of a row of `other`, of another network.
    pub fn confuses(&self, network: &str, other: &Self, other_network: &str) -> bool {
        let both = self.values_on(network).zip(other.values_on(other_network));
        both.is_some_and(|(a, b)| {
            let is_same = |(a, b): (&Datum<'_>, &Datum<'_>)| a.compare(b).is_eq();
            a.iter().zip(&b).all(is_same)
        })
    }

    /// Whether the key holds the name as it is, and so differs from such a key of any other network.
    pub fn has_name(&self) -> bool {
        (self.values.iter()).any(|value| matches!(value.op, Operation::Field(..)))
    }

    /// `None` if the network gives no rows: a filter leaves them out, or each would stop the sink.
    fn values_on(&self, network: &str) -> Option<Vec<Datum<'static>>> {
        // They read no other field, so it does not matter what those hold.
        let last = Expr::fields(self.values.iter().chain(&self.filters)).pop_last();
        let mut row = RowBuilder::default();
        (0..=last.unwrap_or(0)).for_each(|_| row.push(Some(network.as_bytes())));
        let row = row.finish();
        let value = |expr: &Expr| Some(expr.eval(&mut Frame::new(row.encoded())).ok()?.owned());
        let holds = |filter| value(filter).is_some_and(|value| value.is_true());
        self.filters.iter().all(holds).then_some(())?;
        self.values.iter().map(value).collect()
    }
}

impl std::fmt::Debug for ChainKey {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ChainKey").finish_non_exhaustive()
    }
}

/// The largest parts that read only `_gs_chain`, looking inside the expressions that `opens`.
fn of_chain_alone<'a>(
    exprs: impl Iterator<Item = &'a Expr>,
    opens: fn(&Expr) -> bool,
) -> Vec<Expr> {
    let (mut stack, mut visited, mut found) = (Vec::from_iter(exprs), HashSet::new(), Vec::new());
    while let Some(expr) = stack.pop() {
        match &expr.op {
            _ if expr.facts.reads == CHAIN => found.push(expr.clone()),
            Operation::Shared(_, inner) if visited.insert(Arc::as_ptr(inner)) => stack.push(inner),
            _ if opens(expr) => stack.extend(&expr.args),
            _ => {}
        }
    }
    found
}
