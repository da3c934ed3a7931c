//! UNION ALL.

use sqlparser::tokenizer::Location;

use super::fingerprint;
use super::limits::ARMS;
use super::relation::Relation;
use super::sql::Sql;
use crate::model::Result;

pub fn unite(sql: &Sql, at: Location, mut union: Relation, next: Relation) -> Result<Relation> {
    let (expected, found) = (union.names.len(), next.names.len());
    if expected != found {
        let message = format!(
            "this select has {found} columns, but the first of the UNION ALL has {expected}"
        );
        return Err(sql
            .error(at, message)
            .remedy("select the same columns, in the same order"));
    }
    if union.arms.len() + next.arms.len() > ARMS {
        return Err(sql.too_many_selects(at));
    }
    let first_new = union.arms.len();
    union.arms.extend(next.arms);
    union.takes_every_field |= next.takes_every_field;
    for (index, name) in union.names.iter().enumerate() {
        let (old, new) = (
            &union.arms[0].columns[index],
            &union.arms[first_new].columns[index],
        );
        let ty = old.ty.common(new.ty).ok_or_else(|| {
            let message = format!(
                "column `{name}` is {} here, but {} earlier in the UNION ALL",
                new.ty, old.ty
            );
            sql.error(new.at, message)
                .remedy("columns are matched by position; reorder them, or CAST one")
        })?;
        union
            .arms
            .iter_mut()
            .for_each(|arm| arm.columns[index].ty = ty);
    }
    union.fingerprint = fingerprint::of_union(&union.fingerprint, &next.fingerprint);
    Ok(union)
}
