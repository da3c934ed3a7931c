//! GROUP BY, aggregates and DISTINCT.

use sqlparser::tokenizer::Location;

use super::keys::{Keys, Parts, smallest};
use super::operators::Operators;
use crate::model::Result;
use crate::transform::datum::Datum;
use crate::transform::expr::Expr;
use crate::transform::facts::{Facts, Inputs, KEY_PARTS, STATE};
use crate::transform::functions::Param;
use crate::transform::limits::COLUMNS;
use crate::transform::relation::{OperatorInput, Relation, Rule};
use crate::transform::rows::{Rows, resolved};
use crate::transform::sql::Sql;
use crate::transform::syntax::{Aggregate, AggregateFunction, SyntaxNode, Term};
use crate::transform::types::{Kind, SqlType};

/// One row for each group. The input's columns keep their places and names, though only the grouped
/// ones may be read. In `readers`, new columns take the place of aggregates and grouped expressions.
pub fn group(
    operators: &Operators<'_>,
    mut rows: Rows,
    groups: &[SyntaxNode],
    readers: Vec<&mut SyntaxNode>,
    at: Location,
) -> Result<Rows> {
    let (sql, mut scope) = (operators.sql, rows.scope.clone());
    let (width, mut values) = (scope.names.len(), groups.to_vec());
    for reader in readers {
        reader.rewrite(&mut |node| {
            let known = values
                .iter()
                .position(|value| value == node && !node.is_literal());
            if known.is_none() && matches!(node.term, Term::Aggregate(_)) {
                if values.len() >= COLUMNS {
                    return Err(
                        sql.error(node.at, format!("a select has over {COLUMNS} aggregates"))
                    );
                }
                values.push(node.clone());
                return Ok(Some(resolved(width + values.len() - 1, node.at)));
            }
            Ok(known.map(|index| resolved(width + index, node.at)))
        })?;
    }
    let grouped = groups.iter().map(|group| rows.column(sql, group));
    let grouped = grouped.collect::<Result<Vec<_>>>()?;
    let (mut arguments, mut calls) = (grouped.clone(), Vec::new());
    for node in &values[groups.len()..] {
        if let Term::Aggregate(call) = &node.term {
            let own = call_arguments(sql, &mut rows, call, &node.args)?;
            let ty = result_type(sql, call, rows.relation.ty(own[0]), node.at)?;
            calls.push((call.clone(), ty));
            arguments.extend(own);
        }
    }

    let mut relation = operator(operators, rows.relation, groups.len(), arguments, calls, at)?;
    let arm = &mut relation.arms[0];
    let mut columns = Vec::new();
    for index in 0..width {
        let group = grouped.iter().position(|column| *column == index);
        scope.ungrouped.extend(group.is_none().then_some(index));
        columns.push(match group {
            Some(group) => arm.columns[group].clone(),
            None => Expr::constant(&Datum::Null, Kind::Null.one(), at)?,
        });
    }
    arm.columns.splice(..0, columns);
    scope.names.resize(arm.columns.len(), String::new());
    Ok(Rows { relation, scope })
}

pub fn distinct(operators: &Operators<'_>, relation: Relation, at: Location) -> Result<Relation> {
    let width = relation.width();
    operator(
        operators,
        relation,
        width,
        (0..width).collect(),
        Vec::new(),
        at,
    )
}

/// The columns of the value, the FILTER and the order.
fn call_arguments(
    sql: &Sql,
    rows: &mut Rows,
    call: &Aggregate,
    args: &[SyntaxNode],
) -> Result<Vec<usize>> {
    let (value, filter, order) = (&args[0], &args[1], &args[2..]);
    if let Some(other) = order.iter().find(|key| call.distinct && *key != value) {
        let message = "with DISTINCT, an aggregate can be ordered only by its own value";
        return Err(sql.error(other.at, message));
    }
    let parameter = match call.function {
        AggregateFunction::Sum => ("SUM or AVG", Param::Number),
        AggregateFunction::Text(_) => ("LISTAGG", Param::Text),
        _ => ("", Param::Any),
    };
    let filter_column = rows.argument(sql, ("FILTER", Param::Boolean), filter)?;
    // A row that the FILTER leaves out must raise no error, such as a division by zero.
    let guarded = |node: &SyntaxNode| match filter.term {
        Term::Boolean(true) => node.clone(),
        _ => SyntaxNode {
            at: node.at,
            ..SyntaxNode::call(
                "CASE",
                vec![resolved(filter_column, filter.at), node.clone()],
            )
        },
    };
    let mut columns = vec![
        rows.argument(sql, parameter, &guarded(value))?,
        filter_column,
    ];
    for key in order {
        columns.push(rows.column(sql, &guarded(key))?);
    }
    Ok(columns)
}

fn result_type(sql: &Sql, call: &Aggregate, value: SqlType, at: Location) -> Result<SqlType> {
    Ok(match call.function {
        AggregateFunction::Count => Kind::Int8.one(),
        AggregateFunction::Sum => value.kind.max(Kind::Integer).one(),
        AggregateFunction::Min | AggregateFunction::Max => value,
        AggregateFunction::Text(_) => Kind::Text.one(),
        AggregateFunction::Array if value.list => {
            let error = sql.error(at, "an array cannot hold arrays");
            return Err(error.remedy("UNNEST it first"));
        }
        AggregateFunction::Array => value.kind.list(),
    })
}

/// The first of the `arguments` are the groups.
fn operator(
    operators: &Operators<'_>,
    relation: Relation,
    groups: usize,
    arguments: Vec<usize>,
    calls: Vec<(Aggregate, SqlType)>,
    at: Location,
) -> Result<Relation> {
    let (input, grouped) = (
        Keys::of(operators.plan, &relation, &mut Parts::default()),
        &arguments[..groups],
    );
    // After GROUP BY p.id, p.name, the id alone is a key. Leaving out the last or the first of the
    // columns that follow from the others can give two.
    let reduce = |order: Vec<usize>| {
        let mut kept = Vec::from_iter(0..groups);
        for group in order {
            let others = Vec::from_iter(kept.iter().copied().filter(|other| *other != group));
            let columns = Vec::from_iter(others.iter().map(|other| grouped[*other]));
            if input.follows_from(grouped[group], &columns) {
                kept = others;
            }
        }
        kept
    };
    let reduced = [
        reduce((0..groups).rev().collect()),
        reduce((0..groups).collect()),
    ];
    let mut parts = Parts::default();
    let is_kept = |group| reduced.iter().any(|kept| kept.contains(&group));
    let own = Vec::from_iter((0..groups).map(|it| if is_kept(it) { parts.next() } else { 0 }));
    let keys = reduced.map(|kept| kept.iter().fold(0, |all, group| all | own[*group]));

    let group = |(column, part): (&usize, &Inputs)| {
        let (ty, facts) = input.columns[*column].clone();
        let facts = Facts {
            reads: STATE | if *part == 0 { keys[0] } else { *part },
            determines: part & KEY_PARTS,
            coalesces: None,
            ..facts
        };
        (ty, facts)
    };
    let mut fields = Vec::from_iter(grouped.iter().zip(&own).map(group));
    fields.extend(calls.iter().map(|(call, ty)| {
        let facts = Facts {
            required: call.function == AggregateFunction::Count,
            ..Facts::reading(STATE | keys[0])
        };
        (*ty, facts)
    }));
    let calls = calls
        .into_iter()
        .map(|(call, ty)| (call, ty.stored()))
        .collect();
    let input = OperatorInput {
        relation,
        arguments,
        passed: 0,
    };
    let rule = Rule::Aggregate { groups, calls };
    operators.add((rule, vec![input]), fields, smallest(keys.into()), at)
}
