//! What graphtap changes in the source: its schema, the guard, and the tables in a publication.

use std::collections::BTreeSet;

use tokio_postgres::error::SqlState;

use crate::checkpoint::FORMAT;
use crate::database::{classify, column, ident, literal};
use crate::model::{Deployment, Error, Lsn, Result, digest};
use crate::source::Shard;
use crate::source::tables::head::lsn;

const SCHEMA: &str = include_str!("../state/schema.sql");
const GUARD: &str = include_str!("../state/guard.sql");

/// Of the given tables, those that the log is carrying whole and the role can read, and since when.
const CARRIED: &str = "
    select t.schema_name, t.table_name, t.since
      from graphtap.tapped t
      join pg_publication_rel r on r.oid = t.membership
      join pg_class c on c.oid = r.prrelid
     where t.slot = $1 and t.schema_name in ($2, 'subgraphs') and c.relname = t.table_name
       and c.relreplident = 'f' and has_table_privilege(c.oid, 'select')";

/// A table, by schema and name.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Tapped {
    pub schema: String,
    pub table: String,
}

impl Tapped {
    /// What the log must carry to follow these tables of a deployment.
    pub fn needed_for(deployment: &Deployment, tables: &[usize]) -> BTreeSet<Self> {
        let entities = tables
            .iter()
            .filter_map(|table| deployment.tables.get(*table));
        let entities = entities.map(|table| (deployment.schema.as_str(), table.name.as_str()));
        entities
            .chain([("subgraphs", "head"), ("subgraphs", "deployment")])
            .map(|(schema, table)| Self {
                schema: schema.into(),
                table: table.into(),
            })
            .collect()
    }
}

/// The name of a pipeline's slot and publication. Slots belong to a server, which may hold several
/// shards or several graph-nodes, so the database's name is part of it.
pub fn slot_name(pipeline: &str, database: &str) -> String {
    let legal = |c: char| {
        if c.is_ascii_alphanumeric() {
            c.to_ascii_lowercase()
        } else {
            '_'
        }
    };
    let stem: String = pipeline.chars().take(40).map(legal).collect();
    format!("graphtap_{stem}_{}", digest([pipeline, database], 8))
}

impl Shard {
    /// The SQL with which a superuser lets `role` run pipelines here.
    pub fn setup_sql(role: &str) -> String {
        let role = ident(role);
        format!(
            "begin;\n\n{SCHEMA}\n{GUARD}
grant usage on schema graphtap, subgraphs to {role};
grant select on graphtap.tapped to {role};
grant select, insert, update, delete
   on graphtap.pipelines, graphtap.positions, graphtap.repairs to {role};
grant execute on function graphtap.tap, graphtap.untap, graphtap.unpublish to {role};
grant select on all tables in schema subgraphs to {role};
grant select on public.deployment_schemas, public.ethereum_networks to {role};

commit;\n"
        )
    }

    /// Installs the schema if it is missing, and the guard if the role may; and lists the pipeline.
    pub async fn install(&self) -> Result<()> {
        let client = self.link.client().await?;
        let found = "select to_regclass('graphtap.tapped') is not null,
                            (select count(*) = 2 from pg_event_trigger
                              where evtname in ('graphtap_guard', 'graphtap_guard_drop')),
                            (select rolsuper from pg_roles where rolname = current_user)";
        let found = client
            .query_one(found, &[])
            .await
            .map_err(|error| self.explain(error))?;
        let (installed, guarded, superuser): (bool, bool, bool) =
            (column(&found, 0)?, column(&found, 1)?, column(&found, 2)?);
        let schema = if installed { "" } else { SCHEMA };
        let guard = if superuser && !guarded { GUARD } else { "" };
        // One string is one transaction, and the lock keeps two first starts apart.
        let sql = format!(
            "set local client_min_messages = error;
             select pg_advisory_xact_lock(hashtextextended('graphtap set-up', 0)); {schema} {guard}
             insert into graphtap.pipelines (name, format, slot) values ({}, {FORMAT}, {})
             on conflict (name) do update set slot = excluded.slot
              where pipelines.slot <> excluded.slot",
            literal(&self.pipeline),
            literal(&self.slot_name().await?),
        );
        client
            .batch_execute(&sql)
            .await
            .map_err(|error| self.explain(error))?;
        let newest = client
            .query_one("select max(format) from graphtap.pipelines", &[])
            .await;
        let format: i32 = column(&newest.map_err(classify)?, 0)?;
        if format as u32 > FORMAT {
            return Err(Error::definite(format!(
                "the source's graphtap schema has format {format}, and this graphtap reads format {FORMAT}"
            ))
            .remedy("upgrade graphtap"));
        }
        if !guarded && !superuser && self.first_time("unguarded") {
            tracing::warn!(
                "no guard is installed in {}, so each prune rebuild will cost a catch-up or a reload; \
                 `graphtap validate --print-sql` gives a superuser the SQL",
                self.link.database()
            );
        }
        Ok(())
    }

    /// The tables among `needed` that the log does not carry, and since when it has carried the rest.
    pub(in crate::source) async fn missing(
        &self,
        schema: &str,
        mut needed: BTreeSet<Tapped>,
    ) -> Result<(BTreeSet<Tapped>, Lsn)> {
        let (client, statement) = self.prepared(CARRIED).await?;
        let rows = client
            .query(&statement, &[&self.slot_name().await?, &schema])
            .await;
        let mut since = Lsn::default();
        for row in rows.map_err(|error| self.explain(error))? {
            if needed.remove(&Tapped {
                schema: column(&row, 0)?,
                table: column(&row, 1)?,
            }) {
                since = since.max(lsn(&row, 2)?);
            }
        }
        Ok((needed, since))
    }

    /// One table per transaction, each giving up its place in the lock queue within a moment.
    pub(in crate::source) async fn call(
        &self,
        function: &str,
        table: &Tapped,
        more: &str,
    ) -> Result<()> {
        let sql = format!("select graphtap.{function}($1, $2, $3{more})");
        let (client, slot) = (self.link.client().await?, self.slot_name().await?);
        let done = client
            .execute(&sql, &[&slot, &table.schema, &table.table])
            .await;
        done.map(drop).map_err(|error| match error.code() {
            Some(&SqlState::LOCK_NOT_AVAILABLE) => Error::transient(format!(
                "waiting for a lock on {}.{}, which another transaction is using",
                table.schema, table.table
            )),
            _ => self.explain(error),
        })
    }

    /// Takes every table but `needed` out of the publication.
    pub async fn untap_all_but(&self, needed: impl Fn(&Tapped) -> bool) -> Result<()> {
        let _setup = self.setup.lock().await;
        let sql = "select schema_name, table_name from graphtap.tapped where slot = $1";
        let rows = self
            .link
            .client()
            .await?
            .query(sql, &[&self.slot_name().await?])
            .await;
        for row in rows.map_err(|error| self.explain(error))? {
            let table = Tapped {
                schema: column(&row, 0)?,
                table: column(&row, 1)?,
            };
            if !needed(&table) {
                self.call("untap", &table, "").await?;
            }
        }
        Ok(())
    }

    pub(in crate::source) fn explain(&self, error: tokio_postgres::Error) -> Error {
        let code = error.code().cloned();
        let error = classify(error).at(format!("the source {}", self.link.database()));
        match code {
            Some(SqlState::INSUFFICIENT_PRIVILEGE) => error
                .remedy("have a superuser run the output of `graphtap validate FILE --print-sql`"),
            // Dropped under us; the next set-up makes them again, or finds the deployment removed.
            Some(
                SqlState::UNDEFINED_TABLE
                | SqlState::INVALID_SCHEMA_NAME
                | SqlState::UNDEFINED_FUNCTION
                | SqlState::UNDEFINED_OBJECT
                | SqlState::OBJECT_IN_USE,
            ) => Error::transient(error.message),
            _ => error,
        }
    }
}
