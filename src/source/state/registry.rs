//! The pipelines that a shard knows, and removing one without a trace.

use serde::Serialize;
use tokio_postgres::error::SqlState;

use crate::database::{Link, classify, column, literal};
use crate::model::Result;
use crate::source::Shard;

/// Drops what `schema.sql` and `guard.sql` made; the event triggers go with their function. The
/// schema stays if a sink in the same database keeps its tables there.
pub const UNINSTALL: &str = "\
drop function if exists graphtap.guard cascade;
drop function if exists graphtap.tap, graphtap.untap, graphtap.unpublish, graphtap.reserve;
drop table if exists graphtap.pipelines, graphtap.tapped, graphtap.positions, graphtap.repairs;
do $$ begin drop schema graphtap; exception when dependent_objects_still_exist then null; end $$;";

/// What a shard holds for one pipeline.
#[derive(Debug, Clone, Serialize)]
pub struct Registration {
    pub name: String,
    pub slot: String,
    /// `None` without a slot, or once Postgres has invalidated it.
    pub retained_wal_bytes: Option<i64>,
    pub slot_lost: bool,
    /// The last report of `run`, as JSON.
    #[serde(skip)]
    pub report: Option<String>,
    pub reported_seconds_ago: Option<f64>,
}

/// What is left in a shard once a pipeline is forgotten.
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
               coalesce(s.wal_status = 'lost', false),
               p.status::text, extract(epoch from now() - p.reported_at)::float8
          from graphtap.pipelines p left join pg_replication_slots s on s.slot_name = p.slot
         order by p.name";
    let rows = match link.client().await?.query_typed(sql, &[]).await {
        Err(error) if error.code() == Some(&SqlState::UNDEFINED_TABLE) => Vec::new(),
        rows => rows.map_err(|error| classify(error).at(link.database()))?,
    };
    rows.iter()
        .map(|row| {
            Ok(Registration {
                name: column(row, 0)?,
                slot: column(row, 1)?,
                retained_wal_bytes: column(row, 2)?,
                slot_lost: column(row, 3)?,
                report: column(row, 4)?,
                reported_seconds_ago: column(row, 5)?,
            })
        })
        .collect()
}

impl Shard {
    pub async fn registration(&self) -> Result<Option<Registration>> {
        let all = registrations(&self.link).await?;
        Ok(all.into_iter().find(|known| known.name == self.pipeline))
    }

    /// Whether the pipeline has a slot here, registered or not.
    pub async fn has_slot(&self) -> Result<bool> {
        let sql = "select from pg_replication_slots where slot_name = $1";
        let row = self
            .link
            .client()
            .await?
            .query_opt(sql, &[&self.slot_name().await?])
            .await;
        Ok(row.map_err(classify)?.is_some())
    }

    /// Removes a withdrawn pipeline's records, and with the last of them the schema and the guard.
    pub async fn forget(&self) -> Result<Remains> {
        // An error drops the connection, and the transaction with it.
        let client = self.reader().await?;
        let name = literal(&self.pipeline);
        let work = async {
            // The lock of `install`, so that no pipeline arrives between the count and the drop.
            let delete = format!(
                "begin; set local lock_timeout = '2s';
                 select pg_advisory_xact_lock(hashtextextended('graphtap set-up', 0));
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
        work.await.map_err(|error| self.explain(error))
    }
}
