//! What a filter says about a field by comparing it with a constant.

use std::cmp::Ordering;

use super::datum::Datum;
use super::expr::{Expr, Operation};

pub struct Bound<'a> {
    /// An [`Operation::Field`].
    pub value: &'a Expr,
    /// Whether only one value passes.
    pub is_exact: bool,
    /// No greater whole number passes.
    pub at_most: Option<i64>,
}

pub fn bounds(filter: &Expr) -> Vec<Bound<'_>> {
    let filter = filter.unshared();
    let (holds, value, constant, order) = match (&filter.op, &filter.args[..]) {
        (Operation::Decided(false), all) => {
            // A shared condition can be reached by exponentially many ways.
            let own = all
                .iter()
                .filter(|it| !matches!(it.op, Operation::Shared(..)));
            return own.flat_map(bounds).collect();
        }
        (Operation::Compare(holds), [a, b]) if b.value().is_some() => {
            (holds, a, b, Ordering::Greater)
        }
        (Operation::Compare(holds), [a, b]) if a.value().is_some() => (holds, b, a, Ordering::Less),
        _ => return Vec::new(),
    };
    if holds(order) || !matches!(value.op, Operation::Field(..)) {
        return Vec::new();
    }
    let at_most = match constant.value() {
        Some(Datum::Number(number)) => {
            let excludes =
                !holds(Ordering::Equal) && bigdecimal::BigDecimal::is_integer(&number.big());
            Some(number.saturated().saturating_sub(excludes.into()))
        }
        _ => None,
    };
    vec![Bound {
        value,
        is_exact: !holds(order.reverse()),
        at_most,
    }]
}
