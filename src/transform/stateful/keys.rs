//! Which columns tell the rows of a relation apart.
//!
//! A *key part* is something that each row has, such as its entity or one of its GROUP BY values, and
//! is one bit. A *key* is a set of parts that no two rows share. A column *determines* a part if
//! rows that agree on the column agree on the part, and *depends* on parts that fix its value.
//! [`Facts`] carry both through expressions, as `determines` and `reads`.
//!
//! This takes NULL for a value like any other, though an expression can turn several keys into NULL.
//! So the result checks its key again as it runs.

use crate::pipeline::Plan;
use crate::transform::bounds::bounds;
use crate::transform::expr::Expr;
use crate::transform::facts::{
    CHAIN, FIELD, Facts, GID, ID, Inputs, JoinedKey, KEY_PARTS, STATE, VID, position_in,
};
use crate::transform::relation::{Arm, Origin, Relation};
use crate::transform::types::SqlType;

/// Joins multiply keys, and the smallest are enough.
const MOST_KEYS: usize = 32;
/// A part that no column determines. It stands in for all that there are no bits for.
const UNKNOWN: Inputs = FIELD;

/// Gives out the parts of one operator's keys.
pub struct Parts(Inputs);

impl Default for Parts {
    fn default() -> Self {
        Self(KEY_PARTS)
    }
}

impl Parts {
    pub fn next(&mut self) -> Inputs {
        let part = self.0 & self.0.wrapping_neg();
        self.0 ^= part;
        if part == 0 { UNKNOWN } else { part }
    }
}

pub struct Keys {
    pub keys: Vec<Inputs>,
    /// What is known of each column, as a field of an operator that passes it through.
    pub columns: Vec<(SqlType, Facts)>,
}

impl Keys {
    pub fn of(plan: &Plan, relation: &Relation, parts: &mut Parts) -> Self {
        let mut arms = Vec::from_iter(relation.arms.iter().map(|arm| of_arm(plan, arm, parts)));
        if arms.len() == 1 {
            return arms.remove(0);
        }
        let which_arm = parts.next();
        // Of each arm's keys that its columns give, the first; then the second; and so on.
        let all = Vec::from_iter(0..relation.width());
        let given = |arm: &Self| {
            let determined = arm.determined(&all);
            Vec::from_iter(
                arm.keys
                    .iter()
                    .copied()
                    .filter(|key| key & !determined == 0),
            )
        };
        let given = Vec::from_iter(arms.iter().map(given));
        let keys = Vec::from_iter((0..MOST_KEYS).map(|nth| {
            let own = given
                .iter()
                .map(|keys| keys.get(nth).or(keys.last()).unwrap_or(&UNKNOWN));
            own.fold(which_arm, |all, key| all | key)
        }));
        let column = |index: usize| {
            let own = arms.iter().map(|arm| &arm.columns[index].1);
            let tells_arm = if tells_arms_apart(&relation.arms, index) {
                which_arm
            } else {
                0
            };
            let facts = Facts {
                determines: own.clone().fold(tells_arm, |all, it| all | it.determines) & KEY_PARTS,
                required: own.clone().all(|facts| facts.required),
                ..Facts::reading(STATE | keys[0])
            };
            (relation.ty(index), facts)
        };
        Self {
            columns: (0..relation.width()).map(column).collect(),
            keys: smallest(keys),
        }
    }

    /// The parts that these columns determine together.
    pub fn determined(&self, columns: &[usize]) -> Inputs {
        let columns = columns.iter().map(|index| &self.columns[*index].1);
        columns.fold(0, |all, facts| all | facts.determines) & KEY_PARTS
    }

    pub fn is_key(&self, columns: &[usize]) -> bool {
        let determined = self.determined(columns);
        self.keys.iter().any(|key| key & !determined == 0)
    }

    /// Whether rows that agree on `others` agree on `column`.
    pub fn follows_from(&self, column: usize, others: &[usize]) -> bool {
        self.columns[column].1.reads & !(STATE | self.determined(others)) == 0
            || self.is_key(others)
    }

    /// As few of these columns as still tell the rows apart; all, if they do not.
    pub fn unique_among(&self, columns: impl Iterator<Item = usize>) -> Vec<usize> {
        let mut columns = Vec::from_iter(columns);
        if self.is_key(&columns) {
            columns.retain(|index| self.determined(&[*index]) != 0);
            // `id` is preferred to `vid`, which comes before it and changes with every update.
            for column in columns.clone() {
                let others = Vec::from_iter(columns.iter().copied().filter(|it| *it != column));
                if self.is_key(&others) {
                    columns = others;
                }
            }
        }
        columns
    }
}

/// Without the keys that no columns can give, or that contain another.
pub fn smallest(mut keys: Vec<Inputs>) -> Vec<Inputs> {
    keys.sort_by_key(|key| key.count_ones());
    let mut kept: Vec<Inputs> = Vec::new();
    for key in keys.into_iter().filter(|key| key & UNKNOWN == 0) {
        if kept.len() < MOST_KEYS && kept.iter().all(|smaller| smaller & !key != 0) {
            kept.push(key);
        }
    }
    kept
}

fn of_arm(plan: &Plan, arm: &Arm, parts: &mut Parts) -> Keys {
    let positions = (0..arm.expansions.len()).fold(0, |all, level| all | position_in(level));
    let own_keys = match &arm.origin {
        Origin::Operator(operator) => operator.keys.clone(),
        Origin::Source(index) => {
            let one_chain = plan.sources[*index].subgraphs.len() == 1
                || arm.filters.iter().any(|filter| filter.facts.pins_chain);
            vec![if one_chain { ID } else { ID | CHAIN }]
        }
    };
    let fixed = arm.filters.iter().fold(0, |all, it| all | fixed_by(it));
    let keys = Vec::from_iter(own_keys.iter().map(|key| (key | positions) & !fixed));
    let depends = |expr: &Expr| match (&arm.origin, expr.facts.reads) {
        (_, 0) => 0,
        (Origin::Operator(_), reads) if reads & FIELD == 0 => reads & KEY_PARTS & !fixed,
        _ => keys.first().copied().unwrap_or(UNKNOWN),
    };

    // The parts get new bits, apart from those of the operator's other input.
    let used = keys.iter().copied().chain(arm.columns.iter().map(depends));
    let used = used.fold(0, |all, own| all | own) & !UNKNOWN;
    let bits = (0..Inputs::BITS)
        .map(|bit| 1 << bit)
        .filter(|bit| used & bit != 0);
    let renamed = Vec::from_iter(bits.map(|bit: Inputs| (bit, parts.next())));
    let rename = |set: Inputs| {
        let own = renamed.iter().filter(|(old, _)| set & old != 0);
        own.fold(set & UNKNOWN, |all, (_, new)| all | new)
    };
    let column = |expr: &Expr| {
        let mut determines = expr.facts.determines;
        if determines & VID != 0 {
            determines |= ID;
        }
        if determines & GID != 0 || expr.facts.reads & CHAIN != 0 {
            determines |= CHAIN;
        }
        let facts = Facts {
            reads: STATE | rename(depends(expr)),
            determines: rename(determines) & KEY_PARTS,
            coalesces: expr.facts.coalesces.map(|key| JoinedKey {
                part: rename(key.part) & KEY_PARTS,
                ..key
            }),
            // Networks have few names, so it is as good as delimited.
            fixed_length: expr.facts.fixed_length || expr.facts.reads == CHAIN,
            ..expr.facts.clone()
        };
        (expr.ty, facts)
    };
    Keys {
        keys: smallest(keys.iter().map(|key| rename(*key)).collect()),
        columns: arm.columns.iter().map(column).collect(),
    }
}

/// The parts that are the same in all the rows that pass a filter.
fn fixed_by(filter: &Expr) -> Inputs {
    let bounds = bounds(filter).into_iter();
    let fixed = bounds.filter(|bound| {
        bound.is_exact || bound.at_most == Some(1) && bound.value.facts.is_row_number
    });
    fixed.fold(0, |all, bound| all | bound.value.facts.determines) & KEY_PARTS
}

/// Whether the column's value says which arm of a UNION ALL a row is from.
fn tells_arms_apart(arms: &[Arm], column: usize) -> bool {
    let differ = |a: &Expr, b: &Expr| match (a.value(), b.value()) {
        (Some(a), Some(b)) => a.compare(&b).is_ne(),
        _ => a.facts.excludes(&b.facts),
    };
    arms.iter().enumerate().all(|(index, a)| {
        (arms[..index].iter()).all(|b| differ(&a.columns[column], &b.columns[column]))
    })
}
