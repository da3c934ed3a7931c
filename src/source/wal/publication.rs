//! The tables that the WAL carries for one pipeline: tapping them, watching them, and untapping them.
//!
//! `requirements` lists what is watched. Before each commit one query reads a few catalog rows per
//! table, and only a table for which they have changed is inspected in full.

use std::collections::{BTreeSet, HashMap};
use std::fmt;

use futures_util::future::join_all;
use parking_lot::{Mutex, MutexGuard};
use tokio_postgres::Row;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::ToSql;

use super::requirements::{TABLES, Violation, violation_sql};
use super::signature::{SIGNATURE, Signature};
use crate::database::{column, literal};
use crate::model::{Deployment, Error, Lsn, Result};
use crate::source::connections::{Connections, lsn};
use crate::source::contract::WalSpan;

/// Adds graphtap's record of each table to [`TABLES`], as `k`.
const RECORDS: &str = "left join graphtap.tapped k
    on (k.slot, k.schema_name, k.table_name) = ($1, t.schema_name, t.table_name)";

/// Changes with anything that an inspection would find, but for a dropped or renamed column, which
/// the WAL itself shows.
const VERSION: &str = "concat_ws(' ', p.oid, p.xmin, p.xmax, r.oid, c.oid, c.xmin, k.xmin,
    c.relhassubclass and exists (select from pg_inherits where inhparent = c.oid),
    has_schema_privilege(n.oid, 'usage'), has_table_privilege(c.oid, 'select'), row_security_active(c.oid))";

/// Whether the WAL carries whole rows of the table, as it has since `k.since`, and the role can read it.
const IS_TAPPED: &str = "coalesce(k.membership = r.oid and c.relreplident = 'f'
    and has_schema_privilege(n.oid, 'usage') and has_table_privilege(c.oid, 'select'), false)";

/// The keys of the records in `graphtap.positions`: of a table's signature, and of a schema's last
/// rewrite. Any role that runs pipelines can write there, whoever installed the schema.
const SIGNATURE_KEY: &str = "concat_ws(' ', 'signature', $1, t.schema_name, t.table_name)";
const REWRITE_KEY: &str = "rewrite ";
const OR_UPDATE: &str =
    "on conflict (pipeline, destination) do update set checkpoint = excluded.checkpoint";

/// So many tables' transactions are sent in one round trip. Each may wait a moment for its lock,
/// and meanwhile holds up the connection.
const MENDED_AT_ONCE: usize = 8;

/// A table, by schema and name.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Tapped {
    pub schema: String,
    pub table: String,
}

impl Tapped {
    /// What the WAL must carry to follow these tables of a deployment.
    pub fn needed_for(deployment: &Deployment, tables: &[usize]) -> BTreeSet<Self> {
        let entities = tables
            .iter()
            .filter_map(|table| deployment.tables.get(*table));
        let entities = entities.map(|table| (deployment.schema.as_str(), table.name.as_str()));
        entities.map(Self::named).chain(Self::heads()).collect()
    }

    /// The tables that show each block and revert.
    pub(in crate::source) fn heads() -> [Self; 2] {
        [("subgraphs", "head"), ("subgraphs", "deployment")].map(Self::named)
    }

    fn named((schema, table): (&str, &str)) -> Self {
        Self {
            schema: schema.into(),
            table: table.into(),
        }
    }

    pub(in crate::source) fn of_span(span: &WalSpan) -> BTreeSet<Self> {
        Self::needed_for(&span.deployment, &span.tables)
    }

    pub(super) fn of(row: &Row) -> Result<Self> {
        Ok(Self {
            schema: column(row, 0)?,
            table: column(row, 1)?,
        })
    }
}

impl fmt::Display for Tapped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.schema, self.table)
    }
}

/// Per table, the [`VERSION`] at which an inspection last found nothing to do.
#[derive(Default)]
pub struct Verified(Mutex<HashMap<Tapped, String>>);

impl Verified {
    fn versions(&self) -> MutexGuard<'_, HashMap<Tapped, String>> {
        self.0.lock()
    }

    pub(super) fn is(&self, table: &Tapped, version: &str) -> bool {
        self.versions()
            .get(table)
            .is_some_and(|known| known == version)
    }
}

enum Condition {
    /// The WAL has carried it without a break since there.
    Carried(Lsn),
    /// It was never tapped, or there has been a gap.
    Untapped,
    /// Its values may have changed with no WAL to say so.
    Rewritten,
}

struct Inspection {
    table: Tapped,
    condition: Condition,
    violation: Option<Violation>,
    /// Its signature, if that is not the stored one.
    unrecorded: Option<String>,
}

pub struct Publication<'a> {
    pub db: &'a Connections,
    pub pipeline: &'a str,
    pub name: String,
    pub verified: &'a Verified,
}

impl Publication<'_> {
    /// Runs `sql` over [`TABLES`], with `more` from `$4` on.
    async fn query(&self, sql: &str, tables: &BTreeSet<Tapped>, more: &[&str]) -> Result<Vec<Row>> {
        let (schemas, names): (Vec<&str>, Vec<&str>) = (tables.iter())
            .map(|t| (t.schema.as_str(), t.table.as_str()))
            .unzip();
        let mut parameters = vec![&self.name as _, &schemas as _, &names as _];
        parameters.extend(more.iter().map(|text| text as &(dyn ToSql + Sync)));
        self.db.query(sql, &parameters).await
    }

    fn refusal(&self, table: &Tapped, violation: &Violation, mends: bool) -> Option<Error> {
        let stays = !(mends && violation.requirement.mendable);
        stays.then(|| violation.refusal(self.db, &self.name, &table.schema, &table.table))
    }

    /// What [`Self::tap`] would refuse, for the first table that breaks each requirement. It needs
    /// no `graphtap` schema.
    pub async fn refusals(&self, tables: &BTreeSet<Tapped>, mends: bool) -> Result<Vec<Error>> {
        let sql = format!(
            "select distinct on (3) t.schema_name, t.table_name, {} from {TABLES} order by 3, 1, 2",
            violation_sql()
        );
        let mut refusals = Vec::new();
        for row in self.query(&sql, tables, &[]).await? {
            if let Some(violation) = Violation::new(column(&row, 2)?, column(&row, 3)?) {
                refusals.extend(self.refusal(&Tapped::of(&row)?, &violation, mends));
            }
        }
        Ok(refusals)
    }

    /// Leaves out the tables that do not exist.
    async fn inspect(&self, tables: &BTreeSet<Tapped>) -> Result<Vec<Inspection>> {
        let sql = format!(
            "select t.schema_name, t.table_name, {}, {IS_TAPPED}, k.since, {VERSION}, {SIGNATURE},
                    (select checkpoint from graphtap.positions
                      where pipeline = $4 and destination = {SIGNATURE_KEY})
               from {TABLES} {RECORDS} order by 1, 2",
            violation_sql()
        );
        let inspect = |row: &Row| {
            let (table, is_tapped): (_, bool) = (Tapped::of(row)?, column(row, 4)?);
            let violation = Violation::new(column(row, 2)?, column(row, 3)?);
            let (now, stored): (&str, Option<&str>) = (column(row, 7)?, column(row, 8)?);
            let parse = |json| serde_json::from_str::<Signature>(json).ok();
            let condition = match parse(now).zip(stored.and_then(parse)) {
                Some((now, stored)) if now.is_rewritten_since(&stored) => Condition::Rewritten,
                Some((now, stored)) if now.may_have_gap_since(&stored) => Condition::Untapped,
                _ if !is_tapped || violation.is_some() => Condition::Untapped,
                _ => Condition::Carried(lsn(row, 5)?),
            };
            let unrecorded = (stored != Some(now)).then(|| now.to_owned());
            let mut versions = self.verified.versions();
            match (&condition, &unrecorded) {
                (Condition::Carried(_), None) => versions.insert(table.clone(), column(row, 6)?),
                _ => versions.remove(&table),
            };
            Ok(Inspection {
                table,
                condition,
                violation,
                unrecorded,
            })
        };
        let rows = self.query(&sql, tables, &[self.pipeline]).await?;
        rows.iter().map(inspect).collect()
    }

    /// The tables that need an inspection, and since when the WAL has carried each of the others.
    async fn unverified(
        &self,
        tables: &BTreeSet<Tapped>,
    ) -> Result<(BTreeSet<Tapped>, HashMap<Tapped, Lsn>)> {
        let sql = format!(
            "select t.schema_name, t.table_name, k.since, {VERSION} from {TABLES} {RECORDS}"
        );
        let rows = self.query(&sql, tables, &[]).await?;
        let (mut unverified, mut carried) = (tables.clone(), HashMap::new());
        for row in &rows {
            let table = Tapped::of(row)?;
            if self.verified.is(&table, column(row, 3)?) {
                unverified.remove(&table);
                carried.insert(table, lsn(row, 2)?);
            }
        }
        Ok((unverified, carried))
    }

    /// Selects the same, and then `also`, for the tables that `$1` has of an array of schemas.
    pub(super) fn versions_sql(schemas: &str, also: &str) -> String {
        let tables = TABLES.replace("$2", "schemas").replace("$3", "names");
        format!(
            "select t.schema_name, t.table_name, k.since, {VERSION}, {also}
               from (select array_agg(schema_name), array_agg(table_name) from graphtap.tapped
                      where slot = $1 and schema_name = any ({schemas})) given (schemas, names)
                    cross join {tables} {RECORDS}"
        )
    }

    /// Those of these tables that the WAL carries, and since when it has without a break.
    pub async fn carried_since(&self, tables: &BTreeSet<Tapped>) -> Result<HashMap<Tapped, Lsn>> {
        let (unverified, mut carried) = self.unverified(tables).await?;
        if !unverified.is_empty() {
            for found in self.inspect(&unverified).await? {
                if let Condition::Carried(since) = found.condition {
                    carried.insert(found.table, since);
                }
            }
        }
        Ok(carried)
    }

    /// Makes the WAL carry these tables from now on, and says since when it has. `mends` is whether
    /// the installed `graphtap.tap` undoes changes to the publication.
    pub async fn tap(&self, tables: &BTreeSet<Tapped>, mends: bool) -> Result<Lsn> {
        let mut inspections = self.inspect(tables).await?;
        let refusal =
            |found: &Inspection| self.refusal(&found.table, found.violation.as_ref()?, mends);
        if let Some(refusal) = inspections.iter().find_map(refusal) {
            return Err(refusal);
        }
        if self.mend(&inspections).await? {
            inspections = self.inspect(tables).await?;
        }
        all_carried_since(&inspections, tables).ok_or_else(|| {
            Error::transient("a table was dropped or altered while it was being tapped")
        })
    }

    /// Mends what has changed among all tapped tables. Some changes, such as a column list, make
    /// graph-node's own writes fail, so that no block would come to prompt it.
    pub async fn maintain(&self, mends: bool) -> Result<()> {
        let (unverified, _) = self.unverified(&self.tables().await?).await?;
        if unverified.is_empty() {
            return Ok(());
        }
        let mut inspections = self.inspect(&unverified).await?;
        // `tap` names the others, to the streams that read them.
        inspections.retain(|found| {
            let violation = found.violation.as_ref();
            violation.is_none_or(|violation| mends && violation.requirement.mendable)
        });
        self.mend(&inspections).await.map(drop)
    }

    /// Returns whether it changed anything.
    async fn mend(&self, inspections: &[Inspection]) -> Result<bool> {
        let mut changed = false;
        for some in inspections.chunks(MENDED_AT_ONCE) {
            for mended in join_all(some.iter().map(|found| self.mend_one(found))).await {
                changed |= mended?;
            }
        }
        Ok(changed)
    }

    async fn mend_one(&self, found: &Inspection) -> Result<bool> {
        let table = &found.table;
        match (&found.condition, &found.unrecorded) {
            (Condition::Carried(_), None) => return Ok(false),
            (Condition::Carried(_), Some(signature)) => {
                let sql = self.record_sql(table, &literal(signature));
                self.db.execute(&sql).await?;
            }
            (Condition::Untapped, _) => self.tap_one(table, "").await?,
            (Condition::Rewritten, _) => {
                tracing::warn!("a column of {table} was altered, which the WAL does not show");
                let key = literal(&format!("{REWRITE_KEY}{}", table.schema));
                let record = format!(
                    "insert into graphtap.positions values ({}, {key}, gen_random_uuid()) {OR_UPDATE}",
                    literal(self.pipeline)
                );
                self.tap_one(table, &record).await?;
            }
        }
        Ok(true)
    }

    /// The signature is taken under the table's lock, so no write falls between it and the tap.
    async fn tap_one(&self, table: &Tapped, also: &str) -> Result<()> {
        let (arguments, record) = (self.arguments(table), self.record_sql(table, SIGNATURE));
        let sql = format!("select graphtap.tap({arguments}, current_user); {record}; {also}");
        self.alter(table, &sql).await
    }

    fn arguments(&self, table: &Tapped) -> String {
        [&self.name, &table.schema, &table.table]
            .map(|name| literal(name))
            .join(", ")
    }

    /// Stores `signature`, which is SQL over [`TABLES`].
    fn record_sql(&self, table: &Tapped, signature: &str) -> String {
        let bind = |sql: &str| {
            let sql = sql.replace("$1", "given.slot");
            (sql.replace("$2", "array[given.schema_name]")).replace("$3", "array[given.table_name]")
        };
        format!(
            "insert into graphtap.positions select {}, {}, {signature}
               from (values ({})) given (slot, schema_name, table_name) cross join {} {OR_UPDATE}",
            literal(self.pipeline),
            bind(SIGNATURE_KEY),
            self.arguments(table),
            bind(TABLES),
        )
    }

    /// One table per transaction, each giving up its place in the lock queue within a moment.
    async fn alter(&self, table: &Tapped, sql: &str) -> Result<()> {
        let done = self.db.link.client().await?.batch_execute(sql).await;
        done.map_err(|error| match error.code() {
            Some(&SqlState::LOCK_NOT_AVAILABLE) => Error::transient(format!(
                "waiting for a lock on {table}, which another transaction is using"
            )),
            // A function spells a table that has been dropped as its OID.
            Some(&SqlState::SYNTAX_ERROR) => {
                Error::transient(format!("{table} was replaced during the wait for its lock"))
            }
            _ => self.db.explain(error),
        })
    }

    /// Names the last time that a table of this schema was found rewritten, if one ever was.
    pub async fn last_rewrite(&self, schema: &str) -> Result<Option<String>> {
        let sql =
            "select checkpoint from graphtap.positions where pipeline = $1 and destination = $2";
        let key = format!("{REWRITE_KEY}{schema}");
        let rows = self.db.query_stored(sql, &[&self.pipeline, &key]).await?;
        rows.first().map(|row| column(row, 0)).transpose()
    }

    async fn tables(&self) -> Result<BTreeSet<Tapped>> {
        let sql = "select schema_name, table_name from graphtap.tapped where slot = $1";
        let rows = self.db.query(sql, &[&self.name]).await?;
        rows.iter().map(Tapped::of).collect()
    }

    pub async fn untap_all_but(&self, needed: impl Fn(&Tapped) -> bool) -> Result<()> {
        for table in self.tables().await? {
            if needed(&table) {
                continue;
            }
            let (arguments, pipeline) = (self.arguments(&table), literal(self.pipeline));
            let sql = format!(
                "select graphtap.untap({arguments});
                 delete from graphtap.positions
                  where pipeline = {pipeline} and destination = concat_ws(' ', 'signature', {arguments})"
            );
            self.alter(&table, &sql).await?;
            self.verified.versions().remove(&table);
        }
        Ok(())
    }

    /// Drops the publication, and restores the tables that no other pipeline taps.
    pub async fn remove(&self) -> Result<()> {
        self.untap_all_but(|_| false).await?;
        let sql = "select graphtap.unpublish($1)";
        self.db.query(sql, &[&self.name]).await.map(drop)
    }
}

fn all_carried_since(inspections: &[Inspection], tables: &BTreeSet<Tapped>) -> Option<Lsn> {
    let all_exist = (inspections.len() == tables.len()).then(Lsn::default)?;
    (inspections.iter()).try_fold(all_exist, |latest, found| match found.condition {
        Condition::Carried(since) => Some(latest.max(since)),
        _ => None,
    })
}
