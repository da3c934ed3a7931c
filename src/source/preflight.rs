//! Finds, without changing anything, what would keep a pipeline from being set up in a shard.

use std::collections::BTreeSet;

use super::{Shard, Tapped};
use crate::database::{classify, column};
use crate::model::{Error, Result};

const SERVER: &str = "
    select current_setting('server_version_num')::int4, current_setting('wal_level'), pg_is_in_recovery(),
           r.rolsuper or r.rolreplication
             or exists (select from pg_roles where rolname = 'rds_replication' and pg_has_role(oid, 'usage')),
           current_setting('max_replication_slots')::int8 - (select count(*) from pg_replication_slots),
           exists (select from pg_replication_slots where slot_name = $1),
           current_setting('max_wal_senders')::int8 - (select count(*) from pg_stat_replication),
           current_setting('max_slot_wal_keep_size') <> '-1',
           (select has_schema_privilege(n.oid, 'usage') and has_function_privilege(p.oid, 'execute')
              from pg_proc p join pg_namespace n on n.oid = p.pronamespace
             where n.nspname = 'graphtap' and p.proname = 'tap'),
           has_database_privilege(current_database(), 'create'), current_user::text,
           exists (select from pg_event_trigger where evtname = 'graphtap_guard') or r.rolsuper,
           current_setting('max_wal_senders') = '0',
           r.rolsuper and exists (select from pg_namespace n join pg_roles o on o.oid = n.nspowner
                                   where n.nspname = 'graphtap' and not o.rolsuper)
      from pg_roles r where r.rolname = current_user";

/// The tables that whoever runs `graphtap.tap` could not alter.
const NOT_OWNED: &str = "
    select n.nspname || '.' || c.relname, c.relowner::regrole::text
      from unnest($1::text[], $2::text[]) t (schema_name, table_name)
      join pg_namespace n on n.nspname = t.schema_name
      join pg_class c on c.relnamespace = n.oid and c.relname = t.table_name
     where not pg_has_role(coalesce(
             (select proowner from pg_proc p join pg_namespace g on g.oid = p.pronamespace
               where g.nspname = 'graphtap' and p.proname = 'tap'),
             (select oid from pg_roles where rolname = current_user)), c.relowner, 'usage')
     order by 1 limit 1";

const PRINT_SQL: &str = "have a superuser run the output of `graphtap validate FILE --print-sql`";

#[derive(Debug, Clone, Default)]
pub struct Findings {
    pub problems: Vec<Error>,
    /// What works, but should be changed.
    pub advice: Vec<String>,
    pub role: String,
    pub has_slot: bool,
    pub free_slots: i64,
    pub free_senders: i64,
    /// Whether the guard is installed, or `run` can install it.
    pub guarded: bool,
}

impl Shard {
    pub async fn preflight(&self, tables: &BTreeSet<Tapped>) -> Result<Findings> {
        let (client, slot) = (self.link.client().await?, self.slot_name().await?);
        let server = client
            .query_one(SERVER, &[&slot])
            .await
            .map_err(|error| self.explain(error))?;
        let mut findings = Findings {
            free_slots: column(&server, 4)?,
            has_slot: column(&server, 5)?,
            free_senders: column(&server, 6)?,
            role: column(&server, 10)?,
            guarded: column(&server, 11)?,
            ..Findings::default()
        };
        let (source, role) = (self.link.database(), findings.role.clone());
        if column(&server, 2)? {
            // Where the pipeline has run before, this is most likely a failover under way.
            let known = "select from graphtap.pipelines where name = $1";
            let known = client.query_opt(known, &[&self.pipeline]).await;
            let cause = format!("the source {source} is a standby");
            let error = match known.map_err(classify) {
                Ok(Some(_)) => Error::transient(cause),
                Err(error) if error.is_transient() => Error::transient(cause),
                _ => Error::definite(cause),
            };
            return Err(error.remedy("give the URL of the server that graph-node writes to"));
        }
        let mut problem = |cause: String, remedy: &str| {
            findings
                .problems
                .push(Error::definite(format!("the source {source} {cause}")).remedy(remedy));
        };
        if column::<i32>(&server, 0)? < 140_000 {
            problem("is older than Postgres 14".into(), "upgrade Postgres");
        }
        let level: String = column(&server, 1)?;
        if level != "logical" {
            problem(
                format!("has wal_level = {level}, and graphtap needs logical"),
                "run `ALTER SYSTEM SET wal_level = logical` and restart Postgres",
            );
        }

        if !column(&server, 3)? {
            problem(
                format!("denies the role {role} the REPLICATION privilege"),
                &format!(
                    "run `ALTER ROLE {} REPLICATION` as a superuser",
                    crate::database::ident(&role)
                ),
            );
        }
        if column(&server, 12)? {
            problem(
                "allows no WAL senders".into(),
                "raise max_wal_senders and restart Postgres",
            );
        }
        if column(&server, 13)? {
            problem("has a graphtap schema that a lesser role owns, whose code a superuser must not run".into(), "connect as that role, or run `graphtap delete` for each pipeline as that role first");
        }
        match column::<Option<bool>>(&server, 8)? {
            Some(false) => problem(
                format!("denies the role {role} the privilege to use its graphtap schema"),
                PRINT_SQL,
            ),
            None if !column(&server, 9)? => problem(
                format!("denies the role {role} the CREATE privilege on the database"),
                &format!("grant it, or {PRINT_SQL}"),
            ),
            _ => {}
        }
        let (schemas, names): (Vec<&str>, Vec<&str>) = tables
            .iter()
            .map(|t| (t.schema.as_str(), t.table.as_str()))
            .unzip();
        let not_owned = client.query_opt(NOT_OWNED, &[&schemas, &names]).await;
        if let Some(row) = not_owned.map_err(|error| self.explain(error))? {
            let (table, owner): (String, String) = (column(&row, 0)?, column(&row, 1)?);
            problem(
                format!(
                    "denies the role {role} the privilege to publish {table}, which {owner} owns"
                ),
                &format!("{PRINT_SQL}, or make the role a member of {owner}"),
            );
        }
        if findings.problems.is_empty() {
            source.check_replication().await?;
        }
        if !findings.has_slot && findings.free_slots <= 0 {
            findings.problems.push(self.no_free_slot());
        }
        if !column(&server, 7)? {
            findings.advice.push(format!(
                "max_slot_wal_keep_size is unset in {source}, so a stopped pipeline retains WAL without \
                 bound; set it with `ALTER SYSTEM SET max_slot_wal_keep_size = '20GB'; SELECT pg_reload_conf()`"
            ));
        }
        Ok(findings)
    }
}
