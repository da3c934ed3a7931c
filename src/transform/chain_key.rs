//! What a key makes of `_gs_chain`. SQL may turn two networks' names into one, so a key that relies on
//! them is tried on each.

use std::collections::HashSet;

use super::concatenation::{Concatenation, Template};
use super::datum::Datum;
use super::expr::{Expr, Operation};
use super::facts::CHAIN;
use super::frame::Frame;
use super::key_guard::KeyGuard;
use crate::model::{Result, RowBuilder};

#[derive(Clone, Default)]
pub struct ChainKey {
    /// The values in the key that depend on the network alone, and that every row's key shows.
    values: Vec<Expr>,
    /// Those of them that are in no concatenation.
    bare: Vec<Expr>,
    /// The concatenations that have the others.
    joined: Vec<Concatenation>,
    /// The conditions that depend on the network alone.
    filters: Vec<Expr>,
}

impl ChainKey {
    pub fn new<'a>(key: impl Iterator<Item = &'a Expr>, filters: &'a [Expr]) -> Self {
        // A call that keeps ids apart, as a concatenation or a digest does, shows its arguments.
        let shown = |expr: &'a Expr| {
            let shows = matches!(expr.op, Operation::Call { .. }) && expr.facts.determines != 0;
            Vec::from_iter(expr.args.iter().filter(|_| shows))
        };
        let conjuncts = |expr: &'a Expr| {
            let is_and = matches!(expr.op, Operation::Decided(false));
            Vec::from_iter(expr.args.iter().filter(|_| is_and))
        };
        let (key, mut joined) = (Vec::from_iter(key), Vec::new());
        let bare = of_chain_alone(key.clone(), |expr| {
            match Concatenation::of(expr).filter(|_| expr.facts.determines != 0) {
                Some((concatenation, varying)) => {
                    joined.extend(Some(concatenation).filter(Concatenation::has_chain));
                    varying
                }
                None => shown(expr),
            }
        });
        Self {
            values: of_chain_alone(key, shown),
            bare,
            joined,
            filters: of_chain_alone(Vec::from_iter(filters), conjuncts),
        }
    }

    /// Whether any row of one network could have the key of a row of `other`, of another network.
    pub fn confuses(&self, network: &str, other: &Self, other_network: &str) -> bool {
        are_same(
            self.values_on(&self.values, network),
            other.values_on(&other.values, other_network),
        )
    }

    /// A check for this network's rows, if some of them could have a key of the other network even though
    /// [`confuses`](Self::confuses) is false. With `_gs_chain || '-' || id`, the id `sepolia-1` on `base`
    /// has the key of the id `1` on `base-sepolia`.
    pub fn guard(
        &self,
        network: &str,
        other: &Self,
        other_network: &str,
    ) -> Result<Option<KeyGuard>> {
        let (own, theirs) = (self.templates(network), other.templates(other_network));
        if !are_same(
            self.values_on(&self.bare, network),
            other.values_on(&other.bare, other_network),
        ) {
            return Ok(None);
        }
        let values = self.joined.iter().map(|it| &it.whole);
        KeyGuard::new(values, (network, &own), (other_network, &theirs))
    }

    /// Whether the key holds the name as it is, and so differs from such a key of any other network.
    pub fn has_name(&self) -> bool {
        (self.values.iter()).any(|value| matches!(value.op, Operation::Field(..)))
    }

    fn templates(&self, network: &str) -> Vec<Template> {
        let template = |it: &Concatenation| it.template(|part| value_on(part, network));
        self.joined.iter().map(template).collect()
    }

    /// `None` if the network gives no rows: a filter leaves them out, or each would stop the sink.
    fn values_on(&self, values: &[Expr], network: &str) -> Option<Vec<Datum<'static>>> {
        let holds = |filter| value_on(filter, network).is_some_and(|value| value.is_true());
        self.filters.iter().all(holds).then_some(())?;
        values.iter().map(|it| value_on(it, network)).collect()
    }
}

/// The expression reads no other field, so it does not matter what those hold.
fn value_on(expr: &Expr, network: &str) -> Option<Datum<'static>> {
    let (last, mut row) = (Expr::fields([expr]).pop_last(), RowBuilder::default());
    (0..=last.unwrap_or(0)).for_each(|_| row.push(Some(network.as_bytes())));
    let row = row.finish();
    Some(expr.eval(&mut Frame::new(row.encoded())).ok()?.owned())
}

fn are_same(a: Option<Vec<Datum<'_>>>, b: Option<Vec<Datum<'_>>>) -> bool {
    (a.zip(b)).is_some_and(|(a, b)| a.iter().zip(&b).all(|(a, b)| a.compare(b).is_eq()))
}

impl std::fmt::Debug for ChainKey {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ChainKey").finish_non_exhaustive()
    }
}

/// The largest parts that read only `_gs_chain`, looking further at what `inside` gives of the others.
fn of_chain_alone<'a>(
    mut stack: Vec<&'a Expr>,
    mut inside: impl FnMut(&'a Expr) -> Vec<&'a Expr>,
) -> Vec<Expr> {
    let (mut visited, mut found) = (HashSet::new(), Vec::new());
    while let Some(expr) = stack.pop() {
        let expr = expr.unshared();
        if expr.facts.reads == CHAIN {
            found.push(expr.clone());
        } else if expr.facts.reads & CHAIN != 0 && visited.insert(std::ptr::from_ref(expr)) {
            stack.extend(inside(expr));
        }
    }
    found
}
