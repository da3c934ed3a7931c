//! Gives a select the columns of its UNNESTs.
//!
//! Each UNNEST appends two fields to the source's row: an item, and its position. All that follows
//! then reads them as it reads any other field.

use super::bind::Binder;
use super::expr::Expr;
use super::facts::{FIELD, Facts, position_in};
use super::limits::UNNESTS;
use super::relation::{Arm, Expansion};
use super::rows::Rows;
use super::scope::Scope;
use super::sql::Sql;
use super::syntax::Unnest;
use super::types::Kind;
use crate::model::{GID_COLUMN, Result};

pub fn apply(sql: &Sql, unnest: &Unnest, Rows { relation, scope }: &mut Rows) -> Result<()> {
    for arm in &mut relation.arms {
        expand(sql, unnest, scope, arm)?;
    }
    let mut names = Vec::new();
    for column in &unnest.columns {
        let name = &column.text;
        if scope.names.contains(name) || names.contains(name) || name == GID_COLUMN {
            let error = sql.error(column.at, format!("there is already a column `{name}`"));
            return Err(error.remedy("give this one another name"));
        }
        names.push(name.clone());
    }
    let own = Scope::new(&names, std::slice::from_ref(&unnest.alias));
    *scope = scope.join(sql, &own, unnest.list.at)?;
    Ok(())
}

fn expand(sql: &Sql, unnest: &Unnest, scope: &Scope, arm: &mut Arm) -> Result<()> {
    let (level, at) = (arm.expansions.len(), unnest.list.at);
    if level == UNNESTS {
        return Err(sql.error(at, format!("a row passes more than {UNNESTS} UNNESTs")));
    }
    let mut binder = Binder::new(sql, scope, arm);
    let list = binder.list(&unnest.list)?;
    arm.slots = binder.slots;

    let first = arm.gid.field().unwrap_or_default() + 1 + 2 * level;
    let position = Facts {
        determines: position_in(level),
        never_null: true,
        required: true,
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
        Expr::of_field(first, list.ty.kind.one(), item, at),
        Expr::of_field(first + 1, Kind::Int.one(), position, at),
    ];
    arm.columns
        .extend(columns.into_iter().take(unnest.columns.len()));
    arm.expansions.push(Expansion {
        list,
        filters_before: arm.filters.len(),
    });
    Ok(())
}
