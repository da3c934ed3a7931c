//! A table as the server describes it, and the checks that hold for every table of ours.
//!
//! This is what exactness rests on, by the references of `CREATE TABLE`, of every `ALTER TABLE`,
//! and of the MergeTree settings. All of it is checked at each connection. While running, a change
//! to a table's definition or parts ends the connection.
//!
//! | Property | Where | If it is wrong |
//! |---|---|---|
//! | The engine, and its version and delete columns | here | Refused |
//! | Replication: a replica may lack rows that another has | here | Refused, but for ClickHouse Cloud's |
//! | A TTL that deletes or groups rows, or clears a column; `UNIQUE KEY` | here | Refused |
//! | A row policy on graphtap's user | here, and before each sweep | Refused |
//! | `ORDER BY` tells rows apart; it and `PARTITION BY` use only the stream's columns | `fit` | Refused |
//! | Each column exists, has its type, and is not `MATERIALIZED`, `ALIAS` or `EPHEMERAL` | `fit` | Added to a table of ours, or refused |
//! | `DROP`, `RENAME`, `EXCHANGE`, `CREATE OR REPLACE` | the table's id | Reloaded |
//! | `TRUNCATE`; a partition dropped, detached, moved or replaced; the newest parts lost | `parts` | Reloaded |
//! | `DELETE`, `UPDATE`; a column dropped, cleared, renamed or converted | `parts` | Reloaded |
//! | Settings of the user's profile | `server` | Overridden |
//! | Constraints, and views that read the inserts | the insert | It fails, with the server's error |
//!
//! Indexes, projections, codecs, statistics, sampling, comments, storage and other columns do not
//! matter.

use serde::Deserialize;

use super::server::{Server, TIMEOUT};
use super::sql::{bracketed, has_clause, ident, is_ident, list, literal, split};
use crate::checkpoint::FORMAT;
use crate::model::{Error, Result, printable};

/// So that a power cut cannot keep a checkpoint and lose the rows before it.
pub const DURABLE: &str = "fsync_after_insert = 1, fsync_part_directory = 1";

/// Starts the comment of a table that graphtap made.
pub fn mark() -> String {
    format!("graphtap format {FORMAT}")
}

#[derive(Default, clickhouse::Row, Deserialize)]
pub struct Definition {
    pub name: String,
    pub id: String,
    pub digest: u64,
    engine: String,
    engine_full: String,
    create_table_query: String,
    pub sorting_key: String,
    pub comment: String,
}

impl Definition {
    /// Those of the tables that exist.
    pub async fn find(server: &Server, tables: &[&str]) -> Result<Vec<Self>> {
        // Only some database engines give tables a UUID; a table of ours has its time in its comment.
        let sql = format!(
            "SELECT name, if(empty(uuid), comment, toString(uuid)) AS id, \
             cityHash64(create_table_query) AS digest, engine, engine_full, create_table_query, \
             sorting_key, comment FROM system.tables WHERE database = {} AND name IN ({})",
            literal(&server.database),
            list(tables.iter().copied().map(literal))
        );
        server.fetch(TIMEOUT, &sql).await
    }

    /// Whether the engine keeps the newest row by these columns.
    pub fn replaces_by(&self, columns: &[&str]) -> bool {
        let arguments = bracketed(split(&self.engine_full, " ")[0]);
        // A path and a replica's name may come first.
        let arguments = Vec::from_iter(arguments.iter().skip_while(|text| text.starts_with('\'')));
        self.engine.ends_with("ReplacingMergeTree")
            && arguments.len() == columns.len()
            && arguments
                .iter()
                .zip(columns)
                .all(|(sql, name)| is_ident(sql, name))
    }

    pub fn other_engine(&self, wanted: &str) -> Error {
        let engine = printable(split(&self.engine_full, " ")[0]);
        let engine = if engine.is_empty() {
            &self.engine
        } else {
            &engine
        };
        Error::definite(format!(
            "the table's engine is {engine}, not ReplacingMergeTree({wanted})"
        ))
    }

    /// Whether the column is itself a part of the sort key, not only used in one.
    pub fn sorts_by(&self, column: &str) -> bool {
        let parts = split(&self.sorting_key, ", ").into_iter();
        parts
            .map(|part| part.trim_end_matches(" DESC"))
            .any(|part| is_ident(part, column))
    }

    /// Refuses a table that could lose values of these columns, or hide its rows from graphtap.
    pub async fn check(&self, server: &Server, columns: &[&str]) -> Result<()> {
        let table = server.qualify(&self.name);
        self.check_clauses(&table, columns)?;
        // Reading the policies takes a privilege. But a policy shows in the plan of a table that has
        // rows, and recent servers refuse to show the index of a table that has a policy.
        let plan = format!("EXPLAIN actions = 1 SELECT 1 FROM {table}");
        let plan = server.fetch::<String>(TIMEOUT, &plan).await?;
        let remedy = "take graphtap's user out of any row policy on the table, and grant it SELECT";
        let filters =
            |step: &String| step.contains("Row level filter") || step.contains("Row-level");
        if plan.iter().any(filters) {
            return Err(Error::definite("a row policy hides rows from graphtap").remedy(remedy));
        }
        let (database, name) = (literal(&server.database), literal(&self.name));
        let index = format!("SELECT 1 FROM mergeTreeIndex({database}, {name}) LIMIT 0");
        let shown = server.execute(TIMEOUT, &index).await;
        shown.map_err(|error| {
            if error.is_transient() {
                error
            } else {
                error.remedy(remedy)
            }
        })
    }

    fn check_clauses(&self, table: &str, columns: &[&str]) -> Result<()> {
        let refuse = |cause: &str, remedy: &str| {
            Err(Error::definite(printable(cause)).remedy(printable(remedy)))
        };
        if self.engine.starts_with("Replicated") {
            return refuse(
                "the table is replicated, and a replica may lack rows that a reload must find",
                "write to a table that is not, on one server, and feed this one from it with a \
                 materialized view",
            );
        }
        let clauses = split(&self.engine_full, " SETTINGS ")[0];
        if has_clause(clauses, "UNIQUE KEY") {
            return refuse(
                "its UNIQUE KEY replaces rows whatever their version",
                "make the table without it",
            );
        }
        let repair = "then run `graphtap verify --repair`";
        let keeps_rows = |rule: &&str| {
            let mut actions = ["TO DISK", "TO VOLUME", "RECOMPRESS"].iter();
            actions.any(|action| has_clause(rule, action))
        };
        let rules = split(clauses, " TTL ").into_iter().skip(1);
        if let Some(rule) = rules
            .flat_map(|rules| split(rules, ", "))
            .find(|rule| !keeps_rows(rule))
        {
            let cause = format!("its TTL {rule} removes rows that the source has");
            return refuse(&cause, &format!("ALTER TABLE {table} REMOVE TTL; {repair}"));
        }
        let mut expiring = bracketed(&self.create_table_query);
        expiring.retain(|column| has_clause(column, "TTL"));
        let expires = |name: &String| expiring.iter().any(|column| column.starts_with(name));
        match columns.iter().copied().map(ident).find(expires) {
            Some(name) => refuse(
                &format!("the TTL of the column {name} clears its values"),
                &format!("ALTER TABLE {table} MODIFY COLUMN {name} REMOVE TTL; {repair}"),
            ),
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The embedded engine of the end-to-end tests has neither of these.
    #[test]
    fn clouds_replicas_are_accepted_and_others_refused() {
        let table = |engine: &str| Definition {
            engine: engine.into(),
            engine_full: format!(
                "{engine}('/a/{{uuid}}, (', '{{replica}}', `a b`, gone) ORDER BY id"
            ),
            ..Definition::default()
        };
        let shared = table("SharedReplacingMergeTree");
        assert!(shared.replaces_by(&["a b", "gone"]) && !shared.replaces_by(&["gone"]));
        assert_eq!(shared.check_clauses("t", &[]), Ok(()));
        let refusal = table("ReplicatedReplacingMergeTree").check_clauses("t", &[]);
        assert!(refusal.unwrap_err().message.contains("replicated"));
    }
}
