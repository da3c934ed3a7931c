//! Gives a select the columns of its UNNESTs.
//!
//! Each UNNEST appends two fields to the source's row: an item, and its position. All that follows
//! then reads them as it reads any other field.

use super::bind::{Binder, Qualifier};
use super::expr::{Expr, Operation};
use super::facts::{FIELD, Facts, position_in};
use super::limits::UNNESTS;
use super::relation::{Arm, Expansion, Relation};
use super::sql::Sql;
use super::syntax::{Select, Unnest};
use super::types::{Kind, SqlType};
use crate::model::{GID_COLUMN, Result};

/// The relation that the select reads, and the columns that each qualifier stands for.
pub fn apply(sql: &Sql, select: &Select, input: &Relation) -> Result<(Relation, Vec<Qualifier>)> {
    let mut relation = input.clone();
    let own = select.qualifiers.iter();
    let mut qualifiers = Vec::from_iter(own.map(|name| Qualifier::new(name, 0..input.names.len())));
    for unnest in &select.unnests {
        for arm in &mut relation.arms {
            expand(sql, unnest, &qualifiers, &relation.names, arm)?;
        }
        let first = relation.names.len();
        for column in &unnest.columns {
            if relation.names.contains(&column.text) || column.text == GID_COLUMN {
                let error = sql.error(
                    column.at,
                    format!("there is already a column `{}`", column.text),
                );
                return Err(error.remedy("give this one another name"));
            }
            relation.names.push(column.text.clone());
        }
        if qualifiers.iter().any(|known| known.name == unnest.alias) {
            let error = sql.error(
                unnest.list.at,
                format!("the alias `{}` is used twice", unnest.alias),
            );
            return Err(error.remedy("give this UNNEST another"));
        }
        qualifiers.push(Qualifier::new(&unnest.alias, first..relation.names.len()));
    }
    Ok((relation, qualifiers))
}

fn expand(
    sql: &Sql,
    unnest: &Unnest,
    qualifiers: &[Qualifier],
    names: &[String],
    arm: &mut Arm,
) -> Result<()> {
    let (level, at) = (arm.expansions.len(), unnest.list.at);
    if level == UNNESTS {
        return Err(sql.error(at, format!("a row passes more than {UNNESTS} UNNESTs")));
    }
    let mut binder = Binder::new(sql, qualifiers, names, arm);
    let list = binder.list(&unnest.list)?;
    arm.slots = binder.slots;

    let first = arm.gid.field().unwrap_or_default() + 1 + 2 * level;
    let field = |index: usize, ty: SqlType, facts: Facts| Expr {
        op: Operation::Field(index, ty.stored()),
        args: Vec::new(),
        ty,
        facts,
        depth: 1,
        at,
    };
    let position = Facts {
        determines: position_in(level),
        never_null: true,
        unsigned: true,
        ..Facts::reading(FIELD)
    };
    let item = Facts {
        determines: if list.facts.distinct_items {
            position_in(level)
        } else {
            0
        },
        ..Facts::reading(FIELD)
    };
    let columns = [
        field(first, list.ty.kind.one(), item),
        field(first + 1, Kind::Int.one(), position),
    ];
    arm.columns
        .extend(columns.into_iter().take(unnest.columns.len()));
    arm.expansions.push(Expansion {
        list,
        filters_before: arm.filters.len(),
    });
    Ok(())
}
