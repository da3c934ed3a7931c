//! Why a feed's columns and key do not fit its table.
//!
//! A load may add columns, widen types and change the key of a table that graphtap made, since a new
//! version or an edit asks for that. It never undoes what someone else did to the table: the
//! baseline tells the two apart.

use super::description::{Dialect, TableColumn};
use super::target::Target;
use crate::model::{Column, Error, GID_COLUMN};

fn listed(parts: impl IntoIterator<Item = String>) -> String {
    parts.into_iter().collect::<Vec<_>>().join(", ")
}

pub fn of_columns<D: Dialect>(target: &Target<D>) -> Vec<Error> {
    let mut problems = missing_columns(target);
    let table = &target.table;
    for (column, stored) in target.mistyped() {
        if !may_retype(target, column, stored) {
            let (name, wanted) = (&column.name, target.wanted_type(column));
            let (has, needs, retype) = (&stored.ty.full, &wanted.full, D::retype(column, &wanted));
            problems.push(Error::refusal(
                format!("its column `{name}` is {has}, but the values are {needs}"),
                format!(
                    "ALTER TABLE {} {retype}; or have them cast, \
                     with `schema_override: {{{name}: \"{has}\"}}`",
                    table.name
                ),
            ));
        }
    }
    let rekeyed = table.created() && target.key().is_none();
    for stored in &table.columns {
        let (name, fed) = (&stored.name, target.feed.shape.position(&stored.name));
        if fed.is_some() && stored.generated {
            problems.push(Error::refusal(
                format!("its column `{name}` is generated, so it cannot be written"),
                "make it a plain column, or leave it out with a transform",
            ));
        } else if fed.is_none() && stored.required && !rekeyed {
            problems.push(Error::refusal(
                format!("its column `{name}` is NOT NULL, but the stream has no such column"),
                "give it a default, or allow NULL",
            ));
        }
    }
    problems
}

fn missing_columns<D: Dialect>(target: &Target<D>) -> Vec<Error> {
    let (table, mut problems, mut absent) = (&target.table, Vec::new(), Vec::new());
    // A table that is already served follows its subgraph's new fields.
    let served = target.registration().is_some_and(|own| own.loaded);
    let may_add = table.owned && (table.created() || served);
    for column in &target.feed.shape.columns {
        let name = &column.name;
        let had = target.baseline().and_then(|known| known.columns.get(name));
        let Some((id, _)) = had.filter(|_| table.column(name).is_none()) else {
            let missing = !may_add && target.missing().any(|missing| missing == column);
            absent.extend(missing.then_some(column));
            continue;
        };
        match table.columns.iter().find(|now| now.id == *id) {
            None => absent.push(column),
            Some(now) => problems.push(Error::refusal(
                format!("its column `{name}` has been renamed to `{}`", now.name),
                format!(
                    "ALTER TABLE {} RENAME COLUMN {} TO {}; or give it the new name in a transform",
                    table.name,
                    D::quote(&now.name),
                    D::quote(name)
                ),
            )),
        }
    }
    if !absent.is_empty() {
        let names = listed(absent.iter().map(|column| format!("`{}`", column.name)));
        let definition = |column| D::definition(column, &target.wanted_type(column));
        let added = listed(
            absent
                .iter()
                .map(|c| format!("ADD COLUMN {}", definition(c))),
        );
        problems.push(Error::refusal(
            format!("it has no column {names}"),
            format!("ALTER TABLE {} {added}", table.name),
        ));
    }
    problems
}

fn may_retype<D: Dialect>(target: &Target<D>, column: &Column, stored: &TableColumn) -> bool {
    let overridden = target.overrides.contains_key(&column.name);
    let untouched = match target.baseline() {
        Some(known) => (known.columns.get(&column.name)).is_some_and(|had| had.1 == stored.ty.full),
        None => overridden || !stored.limited,
    };
    let lossless = match overridden {
        true => target.other_pipeline().is_none(),
        false => D::holds(&D::natural(column.ty).base, &stored.ty.base),
    };
    target.table.created() && untouched && lossless
}

pub fn of_key<D: Dialect>(target: &Target<D>) -> Option<Error> {
    let (table, primary) = (&target.table, target.table.primary_key());
    let untouched = match target.baseline() {
        Some(known) => known.primary_key.as_ref() == primary.map(|key| &key.columns),
        None => primary.is_some() || target.registration().is_none_or(|own| !own.loaded),
    };
    let agreeable = !target.shared() || target.shared_key().is_some();
    if target.key().is_some() || table.created() && untouched && agreeable {
        return None;
    }
    let has = match primary {
        Some(key) => format!("its primary key is ({})", key.columns.join(", ")),
        None => "it has no primary key that is checked at once".into(),
    };
    let others = match target.other_pipeline() {
        Some(pipeline) => format!("the pipeline `{pipeline}` feeds it too"),
        None => "it has several feeds".into(),
    };
    let wanted = target.wanted_key();
    let remedy = format!(
        "make its primary key ({}) or ({GID_COLUMN}), and not DEFERRABLE",
        listed(wanted.iter().map(|name| D::quote(name)))
    );
    Some(match (target.shared(), table.has_gid()) {
        (true, false) => Error::refusal(
            format!("{others}, but it has no column `{GID_COLUMN}` to tell their rows apart"),
            format!("add `{GID_COLUMN} text`, and {remedy}"),
        ),
        (true, true) => Error::refusal(format!("{others}, but {has}"), remedy),
        (false, _) => Error::refusal(
            format!("{has}, but the stream's key is ({})", wanted.join(", ")),
            remedy,
        ),
    })
}
