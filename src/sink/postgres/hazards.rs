//! Everything about a table that exactness rests on, and what is done about each.
//!
//! The list follows the forms of `ALTER TABLE`, and the commands that act on a table from outside.
//! `guard` notices each change while the pipeline runs, and the baseline those made while it did not.
//!
//! | Change | Outcome | Where |
//! |---|---|---|
//! | `DROP`, `RENAME TO`, `SET SCHEMA`, a swap | Whatever has the name is a new table, and is loaded | registration |
//! | `TRUNCATE`; a partition truncated, detached or dropped | Reloaded | baseline |
//! | A rewrite of the rows: `TYPE … USING`, `SET LOGGED` after a crash | Reloaded | baseline |
//! | `VACUUM FULL`, `CLUSTER`, `SET TABLESPACE`, a restored dump | Nothing | baseline |
//! | `DROP COLUMN`, `RENAME COLUMN` | Refused; reloaded once the name is another column's | misfits |
//! | A type, or a domain's base type, that does not hold every value | Refused unless `schema_override` names it | misfits |
//! | A generated column; a NOT NULL column that is not fed | Refused | misfits |
//! | A key that is dropped, changed, deferrable or invalid | Refused | misfits |
//! | A nondeterministic collation on the key or on `_gs_gid` | Refused | here |
//! | `SET UNLOGGED`; a foreign table as a partition; `INHERIT` | Refused | here |
//! | Row security, its policies, `OWNER TO`, `BYPASSRLS` | Refused if a row could be hidden | here |
//! | A rule | Refused, but for `ON DELETE DO ALSO`, which counts as a trigger | here |
//! | Partitions by a column outside the key | A row is moved when that column changes | `partitions`, `reinsert` |
//! | A trigger | Every write is read back, and one that did not arrive is refused | `writer`, `merge` |
//! | A foreign key with `CASCADE`, `SET NULL` or `SET DEFAULT` | Refused | here |
//! | Any other foreign key; a unique or exclusion index | A transaction's changes are one statement | `merge` |
//! | A view on a column that must be retyped | Made again, or refused | `views` |
//! | `REVOKE` | Refused | here |
//! | `CHECK`, `SET NOT NULL` on a fed column, a row that no partition takes | The write fails, and says so | Postgres |
//! | Defaults, statistics, storage, compression, options, replica identity, other indexes | Nothing | |
//!
//! graphtap's own tables are held to the same list. Rows that someone else inserts, updates or
//! deletes leave no trace in the catalog: `verify` finds those.

use super::catalog::{Action, Table, Target, contended_indexes};
use super::{hypertable, partitions};
use crate::database::ident;
use crate::model::{Error, GID_COLUMN};

pub fn of_table(table: &Table) -> Vec<Error> {
    let (name, details, mut problems) = (&table.name, &table.details, Vec::new());
    if !details.missing_privileges.is_empty() {
        let privileges = details.missing_privileges.join(", ");
        problems.push(Error::refusal(
            format!("the sink's role lacks {privileges} on it"),
            format!("GRANT {privileges} ON {name} TO {}", details.role),
        ));
    }
    problems.extend(details.unlogged.iter().map(|part| {
        Error::refusal(
            format!("{part} is UNLOGGED, so a crash would empty it"),
            format!("ALTER TABLE {part} SET LOGGED"),
        )
    }));
    problems.extend(details.foreign_partitions.iter().map(|part| {
        Error::refusal(
            format!("its partition {part} is a foreign table, which commits apart from it"),
            "replace that partition with a local one",
        )
    }));
    problems.extend(details.children.iter().map(|child| {
        Error::refusal(
            format!("{child} inherits from it, and its key does not cover that table's rows"),
            format!("ALTER TABLE {child} NO INHERIT {name}"),
        )
    }));
    problems.extend(details.rules.iter().map(|rule| {
        Error::refusal(
            format!("its rule `{rule}` rewrites graphtap's statements"),
            format!(
                "DROP RULE {} ON {name}; a trigger can do its job",
                ident(rule)
            ),
        )
    }));
    problems.extend(row_security(table));
    problems
}

/// Only `USING` hides rows. A row that fails `WITH CHECK` is an error.
fn row_security(table: &Table) -> Option<Error> {
    let (name, role) = (&table.name, &table.details.role);
    let policies = table.details.policies.as_ref()?;
    let hides = policies
        .iter()
        .find(|p| !p.permissive && p.shows_all == Some(false));
    if let Some(policy) = hides {
        return Some(Error::refusal(
            format!(
                "its row security policy `{}` could hide rows from {role}",
                policy.name
            ),
            format!("limit that policy to other roles, or ALTER ROLE {role} BYPASSRLS"),
        ));
    }
    let commands = [
        ('r', "SELECT"),
        ('a', "INSERT"),
        ('w', "UPDATE"),
        ('d', "DELETE"),
    ];
    let barred = commands.into_iter().filter(|(letter, _)| {
        !policies.iter().any(|policy| {
            policy.permissive
                && [*letter, '*'].contains(&policy.command)
                && (*letter == 'a' || policy.shows_all == Some(true))
        })
    });
    let barred = Vec::from_iter(barred.map(|(_, command)| command)).join(", ");
    (!barred.is_empty()).then(|| {
        Error::refusal(
            format!("it has row security, and no policy lets {role} {barred} every row"),
            format!("CREATE POLICY graphtap ON {name} TO {role} USING (true) WITH CHECK (true)"),
        )
    })
}

pub fn of_target(target: &Target) -> Vec<Error> {
    let (name, details) = (&target.table.name, &target.table.details);
    let (mut problems, key) = (of_table(&target.table), target.key().unwrap_or_default());
    problems.extend(partitions::hazards(target).or_else(|| hypertable::hazard(target)));
    let identifying = |column: &&String| key.contains(column) || *column == GID_COLUMN;
    for column in details.loosely_collated.iter().filter(identifying) {
        problems.push(Error::refusal(
            format!("its column `{column}` has a nondeterministic collation, so different keys would be one row"),
            format!("ALTER TABLE {name} ALTER COLUMN {} TYPE text COLLATE \"default\"", ident(column)),
        ));
    }
    let loose = details
        .indexes
        .iter()
        .filter(|index| index.loosely_collated);
    for index in loose.filter(|index| index.columns == key && details.loosely_collated.is_empty()) {
        problems.push(Error::refusal(
            format!("its index `{}` has a nondeterministic collation, so different keys would be one row", index.name),
            "make that index again, without COLLATE",
        ));
    }
    for foreign in &details.foreign_keys {
        let (constraint, referring) = (&foreign.name, &foreign.table);
        let remedy = format!(
            "ALTER TABLE {referring} DROP CONSTRAINT {}, and add it again without ON DELETE and ON UPDATE",
            ident(constraint)
        );
        // graphtap never updates the key that it writes by.
        let updated = foreign.outgoing || !foreign.referenced.iter().all(|c| key.contains(c));
        let on_update = changes_rows(foreign.on_update).filter(|_| updated);
        let action = (changes_rows(foreign.on_delete).map(|action| ("DELETE", action)))
            .or(on_update.map(|action| ("UPDATE", action)));
        if let Some((event, action)) = action {
            let cause = format!(
                "the foreign key `{constraint}` has ON {event} {action}, so a change or a reorg \
                 in one table would remove or change rows of {referring} for good"
            );
            problems.push(Error::refusal(cause, remedy));
        } else if let Some(index) = contended_indexes(target).next()
            && !foreign.outgoing
            && foreign.on_delete == Action::Restrict
        {
            let cause = format!(
                "rows cannot trade values under its index `{}` while the foreign key \
                 `{constraint}` has ON DELETE RESTRICT",
                index.name
            );
            let remedy = format!("make that index a DEFERRABLE constraint; or {remedy}");
            problems.push(Error::refusal(cause, remedy));
        }
    }
    problems
}

fn changes_rows(action: Action) -> Option<&'static str> {
    match action {
        Action::None | Action::Restrict => None,
        Action::Cascade => Some("CASCADE"),
        Action::SetNull => Some("SET NULL"),
        Action::SetDefault => Some("SET DEFAULT"),
    }
}

/// For a write that was read back, and was not there.
pub fn overruled(target: &Target) -> Error {
    let triggers = target.table.details.triggers.join("`, `");
    Error::refusal(
        format!("a trigger (of `{triggers}`) has skipped or changed a row that graphtap wrote"),
        "let triggers change only columns that graphtap does not write; \
         filter and change rows in a transform",
    )
}
