//! The pipelines that a shard knows, and the names of their slots.

use futures_util::FutureExt;
use futures_util::future::try_join;
use serde::Serialize;
use tokio_postgres::Row;
use tokio_postgres::error::SqlState;

use super::schema::{SET_UP_LOCK, UNINSTALL};
use crate::checkpoint::FORMAT;
use crate::database::{Link, classify, column, literal};
use crate::model::{Error, Result, digest};
use crate::source::connections::Connections;

/// How many hexadecimal digits end a slot's name.
const HASH_LENGTH: usize = 8;

/// What a shard holds for one pipeline.
#[derive(Debug, Clone, Serialize)]
pub struct Registration {
    pub name: String,
    pub slot: String,
    /// `None` without a slot, or once Postgres has invalidated it.
    pub retained_wal_bytes: Option<i64>,
    pub slot_lost: bool,
    /// What Postgres has written to its own disk while decoding for the slot.
    pub spilled_bytes: Option<i64>,
    /// The last report of `run`, as JSON.
    #[serde(skip)]
    pub report: Option<String>,
    pub reported_seconds_ago: Option<f64>,
}

/// What is left in a shard once a pipeline is removed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Remains {
    Nothing,
    OtherPipelines,
    /// Another role installed it, and must run [`UNINSTALL`].
    Schema,
}

pub async fn registrations(link: &Link) -> Result<Vec<Registration>> {
    let sql = "
        select p.name, p.slot, (pg_current_wal_lsn() - s.restart_lsn)::int8,
               coalesce(s.wal_status = 'lost', false), t.spill_bytes,
               p.status::text, extract(epoch from now() - p.reported_at)::float8
          from graphtap.pipelines p
          left join pg_replication_slots s on s.slot_name = p.slot and s.database = current_database()
          left join pg_stat_replication_slots t on t.slot_name = s.slot_name
         order by p.name";
    let rows = match link.client().await?.query_typed(sql, &[]).await {
        Err(error) if error.code() == Some(&SqlState::UNDEFINED_TABLE) => Vec::new(),
        rows => rows.map_err(|error| classify(error).at(link.database()))?,
    };
    let registration = |row: &Row| {
        Ok(Registration {
            name: column(row, 0)?,
            slot: column(row, 1)?,
            retained_wal_bytes: column(row, 2)?,
            slot_lost: column(row, 3)?,
            spilled_bytes: column(row, 4)?,
            report: column(row, 5)?,
            reported_seconds_ago: column(row, 6)?,
        })
    };
    rows.iter().map(registration).collect()
}

/// The slots and publications in this database that are named as graphtap's, but that no pipeline
/// lists. A copy of a database has the original's publications.
pub async fn unlisted_names(db: &Connections) -> Result<Vec<String>> {
    let present = "
        select name::text from (
          select slot_name from pg_replication_slots where database = current_database()
          union select pubname from pg_publication) present (name)
         where name ~ '^graphtap_.*_[0-9a-f]{8}$' order by 1";
    // In this order, because a pipeline is listed before it makes either.
    let listed = db.query_stored("select slot from graphtap.pipelines", &[]);
    let (present, listed) = try_join(db.query(present, &[]), listed.map(Ok)).await?;
    let mut names = texts(&present)?;
    if !names.is_empty() {
        let listed = texts(&listed?)?;
        names.retain(|name| !listed.contains(name));
    }
    Ok(names)
}

fn texts(rows: &[Row]) -> Result<Vec<String>> {
    rows.iter().map(|row| column(row, 0)).collect()
}

/// The first choice of name for a pipeline's slot and publication. Slots belong to a server, which
/// may hold several shards or several graph-nodes, so the database's name is part of it.
fn slot_name(pipeline: &str, database: &str) -> String {
    slot_prefix(pipeline) + &digest([pipeline, database], HASH_LENGTH)
}

fn slot_prefix(pipeline: &str) -> String {
    let legal = |c: char| {
        if c.is_ascii_alphanumeric() {
            c.to_ascii_lowercase()
        } else {
            '_'
        }
    };
    let stem: String = pipeline.chars().take(40).map(legal).collect();
    format!("graphtap_{stem}_")
}

pub struct SlotName {
    pub name: String,
    /// Whether the pipeline's entry has it.
    pub is_listed: bool,
}

/// One pipeline's entry in `graphtap.pipelines`.
pub struct Registry<'a> {
    pub db: &'a Connections,
    pub pipeline: &'a str,
}

impl Registry<'_> {
    /// Whether the pipeline may have given a slot this name, in a database of any name.
    pub fn could_own(&self, name: &str) -> bool {
        let hash = name.strip_prefix(&slot_prefix(self.pipeline));
        hash.is_some_and(|hash| {
            hash.len() == HASH_LENGTH && hash.bytes().all(|digit| digit.is_ascii_hexdigit())
        })
    }

    pub async fn listed_slot(&self) -> Result<Option<String>> {
        let sql = "select slot from graphtap.pipelines where name = $1";
        Ok(texts(&self.db.query_stored(sql, &[&self.pipeline]).await?)?.pop())
    }

    /// The listed name stays, so that renaming the database changes nothing. A name that a slot of
    /// another database has is passed over: this database is a copy, or has taken the other's name.
    pub async fn choose_slot_name(&self) -> Result<SlotName> {
        let sql = "
            select datname::text, oid::text,
                   array(select slot_name::text from pg_replication_slots where database is distinct from datname),
                   exists (select from pg_namespace n join pg_class c on c.relnamespace = n.oid
                            where n.nspname = 'graphtap' and c.relname = 'pipelines'
                              and has_schema_privilege(n.oid, 'usage') and has_table_privilege(c.oid, 'select'))
              from pg_database where datname = current_database()";
        let (row, listed) =
            try_join(self.db.query_one(sql, &[]), self.listed_slot().map(Ok)).await?;
        let (database, oid): (&str, &str) = (column(&row, 0)?, column(&row, 1)?);
        let taken: Vec<String> = column(&row, 2)?;
        let listed = match column(&row, 3)? {
            true => listed?,
            false => None,
        };
        let mut choices = (listed
            .clone()
            .into_iter()
            .filter(|name| self.could_own(name)))
        .chain([slot_name(self.pipeline, database)]);
        let free = choices.find(|name| !taken.contains(name));
        let name = free.unwrap_or_else(|| slot_name(self.pipeline, &format!("{database} {oid}")));
        let is_listed = listed.as_ref() == Some(&name);
        Ok(SlotName { name, is_listed })
    }

    pub async fn check_format(&self) -> Result<()> {
        let sql = "select format from graphtap.pipelines where format > $1 limit 1";
        let Some(newer) = self.db.query_stored(sql, &[&(FORMAT as i32)]).await?.pop() else {
            return Ok(());
        };
        Err(Error::definite(format!(
            "the source's graphtap schema has format {}, and this graphtap reads format {FORMAT}",
            column::<i32>(&newer, 0)?
        ))
        .remedy("upgrade graphtap"))
    }

    pub async fn list(&self, slot: &str) -> Result<()> {
        let (name, slot) = (literal(self.pipeline), literal(slot));
        let sql = format!(
            "{SET_UP_LOCK};
             insert into graphtap.pipelines (name, format, slot) values ({name}, {FORMAT}, {slot})
             on conflict (name) do update set slot = excluded.slot where pipelines.slot <> excluded.slot"
        );
        self.db.execute(&sql).await
    }

    /// Removes the pipeline's records, and with the last pipeline's the schema and the guard.
    pub async fn forget(&self) -> Result<Remains> {
        // An error drops the connection, and the transaction with it.
        let client = self.db.dedicated().await?;
        let name = literal(self.pipeline);
        let work = async {
            // The lock keeps a new pipeline from arriving between the count and the drop.
            let delete = format!(
                "begin; set local lock_timeout = '2s'; {SET_UP_LOCK};
                 delete from graphtap.positions where pipeline = {name};
                 delete from graphtap.repairs where pipeline = {name};
                 delete from graphtap.pipelines where name = {name};
                 savepoint uninstall"
            );
            client.batch_execute(&delete).await?;
            let others = client
                .query("select from graphtap.pipelines limit 1", &[])
                .await?;
            let remains = if others.is_empty() {
                match client.batch_execute(UNINSTALL).await {
                    Ok(()) => Remains::Nothing,
                    Err(error) if error.code() == Some(&SqlState::INSUFFICIENT_PRIVILEGE) => {
                        client.batch_execute("rollback to uninstall").await?;
                        Remains::Schema
                    }
                    Err(error) => return Err(error),
                }
            } else {
                Remains::OtherPipelines
            };
            client.batch_execute("commit").await.map(|()| remains)
        };
        work.await.map_err(|error| self.db.explain(error))
    }
}
