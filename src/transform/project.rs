//! The select list.

use std::collections::HashSet;

use sqlparser::tokenizer::Location;

use super::limits::COLUMNS;
use super::relation::Relation;
use super::rows::{Rows, resolved};
use super::sql::Sql;
use super::syntax::{OutputItem, Select, SyntaxNode, Term};
use crate::model::{GID_COLUMN, Result};

/// A select list, with its stars spelled out and its names resolved.
pub struct Items {
    pub names: Vec<String>,
    pub nodes: Vec<SyntaxNode>,
    /// Whether a star takes the fields of the first table.
    pub has_star: bool,
    /// Whether it names `_gs_gid`, which is left out here and comes last.
    pub has_gid: bool,
}

pub fn items(sql: &Sql, select: &Select, rows: &Rows) -> Result<Items> {
    let (scope, mut names, mut nodes) = (&rows.scope, Vec::new(), Vec::new());
    let (mut has_star, mut has_gid) = (false, false);
    for item in &select.items {
        match item {
            OutputItem::Star { qualifier } => {
                let at = qualifier.as_ref().map_or(select.at, |name| name.at);
                for index in scope.columns(sql, qualifier.as_ref().map(|name| &*name.text), at)? {
                    has_star |= index == 0 || select.unnests().next().is_none();
                    names.push(scope.names[index].clone());
                    nodes.push(resolved(index, select.at));
                }
            }
            OutputItem::Value { node, alias } => {
                let name = match (alias, &node.term) {
                    (Some(name), _) | (None, Term::Column { name, .. }) => name.clone(),
                    _ => format!("EXPR${}", names.len()),
                };
                let node = scope.resolved(sql, node)?;
                if name != GID_COLUMN {
                    names.push(name);
                    nodes.push(node);
                } else if !is_gid(sql, &node, rows.clone())? {
                    let error = sql.error(node.at, "graphtap writes the column `_gs_gid` itself");
                    return Err(error.remedy("give this one another name"));
                } else if select.distinct {
                    let error = sql.error(node.at, "DISTINCT does not take `_gs_gid`");
                    return Err(error.remedy("leave it out; the sink gets one of its own"));
                } else {
                    has_gid = true;
                }
            }
        }
        if names.len() >= COLUMNS {
            return Err(sql.error(select.at, format!("a select has {COLUMNS} columns or more")));
        }
    }
    Ok(Items {
        names,
        nodes,
        has_star,
        has_gid,
    })
}

fn is_gid(sql: &Sql, node: &SyntaxNode, mut rows: Rows) -> Result<bool> {
    let index = rows.column(sql, node)?;
    let mut arms = rows.relation.arms.iter();
    Ok(arms.all(|arm| arm.columns[index].field() == arm.gid.field()))
}

/// Keeps just these columns, each pointed at by its place in the SQL.
pub fn keep(mut relation: Relation, columns: &[(usize, Location)]) -> Relation {
    for arm in &mut relation.arms {
        let all = std::mem::take(&mut arm.columns);
        for &(index, at) in columns {
            let mut column = all[index].clone();
            column.at = at;
            arm.columns.push(column);
        }
    }
    relation
}

/// As in Flink, a second `amount` becomes `amount0`.
pub fn number_repeats(mut names: Vec<String>) -> Vec<String> {
    let mut taken = HashSet::new();
    for name in &mut names {
        let (stem, mut number) = (name.clone(), 0);
        while !taken.insert(name.clone()) {
            *name = format!("{stem}{number}");
            number += 1;
        }
    }
    names
}
