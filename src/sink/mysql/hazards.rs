//! Everything about a table, beyond its columns and key, that exactness rests on.
//!
//! | Change | Outcome |
//! |---|---|
//! | `DROP`, `RENAME`, `TRUNCATE`, a rebuild, a restore, any `ALTER` | Loaded again, by the baseline |
//! | A view, a versioned or partitioned table, an engine other than InnoDB | Refused |
//! | A key whose collation merges ids; another unique index, which an upsert would also go by | Refused |
//! | A foreign key; a `BEFORE` trigger, which can change a row unseen | Refused |
//! | `CHECK`, `NOT NULL`, a narrow character set | The write fails, and says so |

use super::catalog::{Table, Target, gid_type};
use super::options::options;
use super::sql::{Name, ident};
use crate::model::{Error, GID_COLUMN};

/// Without the privilege, a table seems to have no triggers. `grants` are the lines of `SHOW GRANTS`,
/// which has those of the user's roles too.
pub fn hidden_triggers(grants: &[String], name: &Name) -> Option<Error> {
    let covers = |grant: &String| {
        let (privileges, rest) = grant.split_once(" ON ")?;
        let place = rest.rsplit_once(" TO ")?.0.replace('\\', "");
        let whole_schema = format!("{}.*", ident(&name.schema));
        let is_its = place.contains('%')
            || ["*.*", &whole_schema, &name.quoted()]
                .iter()
                .any(|own| own.eq_ignore_ascii_case(&place));
        Some(is_its && (privileges.contains("TRIGGER") || privileges.contains("ALL PRIVILEGES")))
    };
    (!grants.iter().any(|grant| covers(grant) == Some(true))).then(|| {
        Error::refusal(
            format!(
                "the user may not see whether a trigger changes the rows of {}",
                name.quoted()
            ),
            format!("GRANT TRIGGER ON {}.* TO the user", ident(&name.schema)),
        )
    })
}

pub fn of_table(table: &Table) -> Vec<Error> {
    let (name, details, mut problems) = (&table.name, &table.details, Vec::new());
    for [kind, engine, options, ..] in details.rows("tables") {
        let (cause, remedy) = if kind != "BASE TABLE" {
            (
                format!("it is not a plain table, but of the type {kind}"),
                "give the sink another `table`".into(),
            )
        } else if engine != "InnoDB" {
            (
                format!("its engine is {engine}, and only InnoDB commits with the checkpoint"),
                format!("ALTER TABLE {name} ENGINE = InnoDB"),
            )
        } else if options.contains("partitioned") {
            (
                "it is partitioned".into(),
                format!("ALTER TABLE {name} REMOVE PARTITIONING"),
            )
        } else if details.ids.is_empty() {
            // MariaDB hides them without an error.
            (
                "the server does not show its id, by which graphtap notices a truncate".into(),
                "GRANT PROCESS ON *.* TO the sink's user".into(),
            )
        } else {
            continue;
        };
        problems.push(Error::refusal(cause, remedy));
    }
    let constraints = details.rows("table_constraints");
    for [key, ..] in constraints.filter(|[_, kind, ..]| kind == "FOREIGN KEY") {
        problems.push(Error::refusal(
            format!("its foreign key `{key}` is checked row by row, but a subgraph's references hold only between blocks"),
            format!("ALTER TABLE {name} DROP FOREIGN KEY {}", ident(key)),
        ));
    }
    for [trigger, timing, event, ..] in details.rows("triggers") {
        if timing == "BEFORE" && event != "DELETE" {
            problems.push(Error::refusal(
                format!(
                    "its BEFORE trigger `{trigger}` could change the rows that graphtap writes"
                ),
                "use an AFTER trigger, a generated column or a transform",
            ));
        }
    }
    problems
}

pub fn of_target(target: &Target, exact_collation: &str) -> Vec<Error> {
    let (name, details) = (&target.table.name, &target.table.details);
    let mut problems = of_table(&target.table);
    if !target.table.has_gid() {
        problems.push(Error::refusal(
            format!("it has no column `{GID_COLUMN}`, by which graphtap knows its own rows"),
            format!("ALTER TABLE {name} ADD COLUMN {GID_COLUMN} {}", gid_type()),
        ));
    }
    let Some(key) = target.key() else {
        return problems;
    };
    let is_conditional = options(&target.feed).is_ok_and(|o| o.conditional_upsert_column.is_some());
    if target.overlaps() || is_conditional && target.feed.keys_overlap {
        problems.push(Error::refusal(
            "several feeds may write one key, and in MySQL each must keep a row of its own",
            format!("make `{GID_COLUMN}` the primary key, and choose among the rows in a view, not by `conditional_upsert_column`"),
        ));
    }
    let mut counters = Vec::new();
    for [_, column, ty, collation, _, extra] in details.rows("columns") {
        let is_own = target.feed.shape.position(column).is_none();
        counters.extend((is_own && extra.contains("auto_increment")).then_some(column));
        if key.contains(column)
            && !target.key_has_gid()
            && !collation.is_empty()
            && collation != exact_collation
        {
            problems.push(Error::refusal(
                format!("its key `{column}` has the collation {collation}, under which different ids would be one row"),
                format!("ALTER TABLE {name} MODIFY {} {ty} COLLATE {exact_collation} NOT NULL", ident(column)),
            ));
        }
    }
    for (index_name, index) in details.indexes() {
        let has = |column: &String| index.columns.contains(&column);
        let never_collides =
            has(&GID_COLUMN.into()) || key.iter().all(has) || counters.iter().any(|c| has(c));
        if index.unique && (index.partial || !never_collides) {
            problems.push(Error::refusal(
                format!(
                    "under its unique index `{index_name}`, an upsert could overwrite another row"
                ),
                "make it an index that is not unique",
            ));
        }
    }
    problems
}
