//! Joins, and the EXISTS that subqueries become.

use std::collections::BTreeSet;
use std::convert::Infallible;

use sqlparser::tokenizer::Location;

use super::keys::{Keys, Parts, smallest};
use super::operators::{Operators, arm};
use crate::model::{Error, Result};
use crate::transform::bind::Binder;
use crate::transform::facts::{FIELD, Facts, Inputs, JoinedKey, KEY_PARTS, STATE};
use crate::transform::relation::{OperatorInput, Relation, Rule};
use crate::transform::rows::{Rows, resolved};
use crate::transform::scope::Scope;
use crate::transform::sql::Sql;
use crate::transform::syntax::{JoinKind, Name, SyntaxNode, Term};
use crate::transform::types::{Kind, SqlType};

/// `scope` names the columns of both sides, and `conditions` are resolved in it.
pub fn join(
    operators: &Operators<'_>,
    sides: [Rows; 2],
    scope: Scope,
    kind: JoinKind,
    conditions: &[SyntaxNode],
    at: Location,
) -> Result<Rows> {
    let relation = operator(operators, sides, &scope, kind, conditions, at)?;
    Ok(Rows { relation, scope })
}

/// Each named column comes first and once, and either side's own needs its qualifier.
pub fn using(
    operators: &Operators<'_>,
    sides: [Rows; 2],
    scope: Scope,
    kind: JoinKind,
    names: &[Name],
) -> Result<Rows> {
    let (sql, width, mut pairs) = (operators.sql, sides[0].relation.width(), Vec::new());
    for Name { text, at } in names {
        let find = |side: &Rows| {
            let index = side.scope.resolve(sql, None, text, *at)?;
            index.ok_or_else(|| refuse_gid(sql, *at))
        };
        pairs.push([find(&sides[0])?, width + find(&sides[1])?].map(|it| resolved(it, *at)));
    }
    let conditions = Vec::from_iter(pairs.iter().map(|it| SyntaxNode::call("=", it.to_vec())));
    let at = conditions.first().map_or(Location::empty(), |it| it.at);
    let mut rows = join(operators, sides, scope, kind, &conditions, at)?;
    for (place, (pair, name)) in pairs.into_iter().zip(names).enumerate() {
        let is_merged = |index: &usize| pair.contains(&resolved(*index, at));
        rows.scope.visible.retain(|index| !is_merged(index));
        let merged = match kind {
            JoinKind::Full => SyntaxNode::call("COALESCE", pair.into()),
            _ => pair[usize::from(kind == JoinKind::Right)].clone(),
        };
        let index = rows.column(sql, &merged)?;
        rows.scope.names[index].clone_from(&name.text);
        rows.scope
            .visible
            .insert(place.min(rows.scope.visible.len()), index);
    }
    Ok(rows)
}

/// Gives `rows` a column that says whether some row of `inner` meets the conditions, and returns it.
pub fn exists(
    operators: &Operators<'_>,
    rows: &mut Rows,
    inner: &Rows,
    scope: Scope,
    conditions: &[SyntaxNode],
    at: Location,
) -> Result<SyntaxNode> {
    let (sides, width) = ([rows.clone(), inner.clone()], rows.relation.width());
    rows.relation = operator(operators, sides, &scope, JoinKind::Exists, conditions, at)?;
    let columns = &mut rows.relation.arms[0].columns;
    columns.drain(width..columns.len() - 1);
    rows.scope.names.push(String::new());
    Ok(resolved(width, at))
}

fn operator(
    operators: &Operators<'_>,
    mut sides: [Rows; 2],
    scope: &Scope,
    kind: JoinKind,
    conditions: &[SyntaxNode],
    at: Location,
) -> Result<Relation> {
    let (sql, passed) = (
        operators.sql,
        sides.each_ref().map(|it| it.relation.width()),
    );
    let types = sides.iter().flat_map(|side| &side.relation.arms[0].columns);
    let types = types.map(|column| (column.ty, Facts::reading(STATE)));
    let both = arm(
        sides[0].relation.arms[0].origin.clone(),
        types.collect(),
        at,
    );
    let (mut arguments, mut others) = ([Vec::new(), Vec::new()], Vec::new());
    for condition in conditions {
        if let Some(gid) = condition
            .all()
            .find(|it| matches!(it.term, Term::Column { .. }))
        {
            return Err(refuse_gid(sql, gid.at));
        }
        Binder::new(sql, scope, &both).condition(condition)?;
        let own = |node: &SyntaxNode| own_side(node, passed[0]);
        let equated = match &condition.args[..] {
            [a, b] if condition.is_call("=") => own(a).zip(own(b)),
            _ => None,
        };
        match (own(condition), equated) {
            (Some((side, filter)), _) if !kind.keeps(side) && filter.cannot_fail() => {
                sides[side].filter(sql, &filter)?
            }
            (None, Some((a, b))) => {
                for (side, value) in [a, b] {
                    arguments[side].push(sides[side].column(sql, &value)?);
                }
            }
            _ => others.push(condition.clone()),
        }
    }
    if arguments[0].is_empty() && (kind != JoinKind::Exists || !others.is_empty()) {
        return Err(sql.no_equality(at));
    }
    let has_condition = !others.is_empty();
    let condition = has_condition.then(|| SyntaxNode::call("AND", others));
    let condition = condition.map(|it| Binder::new(sql, scope, &both).condition(&it));
    let rule = Rule::Join {
        kind,
        condition: condition.transpose()?,
    };

    let mut parts = Parts::default();
    let keys = (sides.each_ref()).map(|side| Keys::of(operators.plan, &side.relation, &mut parts));
    let (fields, keys) = joined(keys, &arguments, passed, (kind, has_condition), &mut parts);
    let inputs =
        (sides.into_iter().zip(arguments).zip(passed)).map(|((side, arguments), passed)| {
            OperatorInput {
                relation: side.relation,
                arguments,
                passed,
            }
        });
    operators.add((rule, inputs.collect()), fields, keys, at)
}

fn refuse_gid(sql: &Sql, at: Location) -> Error {
    let error = sql.error(at, "a join cannot use `_gs_gid`");
    error.remedy("select it under another name in a subquery")
}

/// For an expression that reads just one side: that side, and the expression over its own columns.
fn own_side(node: &SyntaxNode, width: usize) -> Option<(usize, SyntaxNode)> {
    let (mut node, mut sides) = (node.clone(), BTreeSet::new());
    let Ok(()) = node.rewrite::<Infallible>(&mut |node| {
        let Term::Resolved(index) = node.term else {
            return Ok(None);
        };
        let side = usize::from(index >= width);
        sides.insert(side);
        Ok(Some(resolved(index - side * width, node.at)))
    });
    let side = sides.pop_first().filter(|_| sides.is_empty())?;
    Some((side, node))
}

/// The fields and the keys of the join's rows.
fn joined(
    mut sides: [Keys; 2],
    arguments: &[Vec<usize>; 2],
    passed: [usize; 2],
    (kind, has_condition): (JoinKind, bool),
    parts: &mut Parts,
) -> (Vec<(SqlType, Facts)>, Vec<Inputs>) {
    let unique = [0, 1].map(|side| sides[side].is_key(&arguments[side]));
    let pairs = (sides[0].keys.iter()).flat_map(|a| sides[1].keys.iter().map(move |b| a | b));
    let mut keys = Vec::from_iter(pairs);
    for (side, other) in [(0, 1), (1, 0)] {
        // Each row of this side appears at most once, and no other rows do.
        if unique[other] && !kind.keeps(other) || kind == JoinKind::Exists && side == 0 {
            keys.extend(&sides[side].keys);
        }
    }
    let is_by_key = unique.map(|unique| unique && !has_condition);
    for (side, other) in [(0, 1), (1, 0)] {
        // A column that fixes what a row is joined by also fixes the one row that it is joined to.
        if is_by_key[other] && !kind.keeps(other) {
            let found = sides[other].keys.iter().fold(0, |all, key| all | key);
            let own = &mut sides[side];
            for column in 0..own.columns.len() {
                if arguments[side]
                    .iter()
                    .all(|it| *it == column || own.follows_from(*it, &[column]))
                {
                    own.columns[column].1.determines |= found;
                }
            }
        }
    }
    let mut coalesced = 0;
    for (left, right) in arguments[0].iter().zip(&arguments[1]) {
        let [lefts, rights] = &mut sides;
        let (a, b) = (&mut lefts.columns[*left].1, &mut rights.columns[*right].1);
        let determines = a.determines | b.determines;
        match kind {
            JoinKind::Inner => {
                (a.determines, b.determines) = (determines, determines);
                (a.required, b.required) = (true, true);
            }
            // Two rows that are not matched must not have the same key, as two NULLs would.
            JoinKind::Full if is_by_key == [true, true] && (a.required || b.required) => {
                let part = parts.next();
                coalesced |= part;
                let required = a.required && b.required;
                // In a chain of such joins, this side's value is the COALESCE of earlier ones.
                let earlier = a
                    .coalesces
                    .filter(|key| key.sides == key.all_sides && key.sides >> 63 == 0);
                let before = earlier.map_or(1, |key| key.all_sides);
                let key = |sides| JoinedKey {
                    part: part & KEY_PARTS,
                    sides,
                    all_sides: before << 1 | 1,
                    required,
                };
                (a.coalesces, b.coalesces) = (Some(key(before)), Some(key(before + 1)));
                for own in lefts
                    .columns
                    .iter_mut()
                    .filter_map(|(_, it)| it.coalesces.as_mut())
                {
                    if earlier.is_some_and(|earlier| earlier.part == own.part) {
                        *own = key(own.sides);
                    }
                }
            }
            _ => {}
        }
    }
    keys.extend((coalesced != 0).then_some(coalesced));

    let keys = smallest(keys);
    let mut fields = Vec::new();
    for (side, (own, passed)) in sides.into_iter().zip(passed).enumerate() {
        for (ty, mut facts) in own.columns.into_iter().take(passed) {
            if kind.keeps(1 - side) {
                (facts.required, facts.never_null) = (false, false);
                // Even a constant of this side now depends on whether there was a match.
                facts.reads |= own.keys.first().filter(|key| **key != 0).unwrap_or(&FIELD);
            }
            fields.push((ty, facts));
        }
    }
    if kind == JoinKind::Exists {
        let facts = Facts {
            required: true,
            ..Facts::reading(STATE | FIELD)
        };
        fields.push((Kind::Boolean.one(), facts));
    }
    (fields, keys)
}
