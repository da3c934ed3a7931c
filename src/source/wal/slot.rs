//! The pipeline's replication slot in one shard.

use std::time::Duration;

use tokio_postgres::Client;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::PgLsn;

use crate::database::{classify, column};
use crate::model::{Error, Lsn, Result};
use crate::source::Shard;
use crate::source::tables::head::lsn;

const SLOT: &str = "
    select s.confirmed_flush_lsn, p.lineage,
           coalesce(s.wal_status <> 'lost' and s.confirmed_flush_lsn <= pg_current_wal_insert_lsn()
                    and to_jsonb(s) ->> 'invalidation_reason' is null
                    and p.publication = (select oid from pg_publication where pubname = $1), false)
      from pg_replication_slots s left join graphtap.pipelines p on p.slot = s.slot_name
     where s.slot_name = $1";

const OLDEST_WRITER: &str = "
    select l.pid, coalesce(a.usename::text, 'unknown') from pg_locks l
      left join pg_stat_activity a using (pid)
     where l.locktype = 'transactionid' and l.granted
     order by age(l.transactionid) desc limit 1";

#[derive(Debug, Clone)]
pub struct Slot {
    pub confirmed: Lsn,
    pub generation: String,
    /// False once Postgres has invalidated it, a restore has left it past the end of the log, or its
    /// publication is not the one it was made for.
    pub usable: bool,
}

impl Shard {
    pub async fn slot(&self) -> Result<Option<Slot>> {
        if !self.has_slot().await? {
            return Ok(None);
        }
        let (client, name) = (self.link.client().await?, self.slot_name().await?);
        let row = client
            .query_opt(SLOT, &[&name])
            .await
            .map_err(|error| self.explain(error))?;
        row.map(|row| {
            let lineage = column::<Option<String>>(&row, 1)?.unwrap_or_default();
            Ok(Slot {
                confirmed: lsn(&row, 0)?,
                generation: lineage,
                usable: column(&row, 2)?,
            })
        })
        .transpose()
    }

    /// The slot, if there is one, and how far the log is on disk.
    pub async fn slot_and_log_end(&self) -> Result<Option<(Slot, Lsn)>> {
        let look = async {
            let Some(slot) = self.slot().await? else {
                return Ok(None);
            };
            let client = self.link.client().await?;
            let end = client.query_one("select pg_current_wal_flush_lsn()", &[]);
            Ok(Some((slot, lsn(&end.await.map_err(classify)?, 0)?)))
        };
        self.link.promptly(look).await
    }

    /// The slot, made anew with a new lineage unless it is usable. The publication must exist.
    pub(in crate::source) async fn ensure_slot(&self) -> Result<Slot> {
        match self.slot().await? {
            Some(slot) if slot.usable => return Ok(slot),
            Some(_) => self.drop_slot().await?,
            None => {}
        }
        let (client, name) = (self.reader().await?, self.slot_name().await?);
        let record = "update graphtap.pipelines set lineage = gen_random_uuid(),
                             publication = (select oid from pg_publication where pubname = slot)
                       where slot = $1";
        client
            .execute(record, &[&name])
            .await
            .map_err(|error| self.explain(error))?;
        // A failover slot is copied to standbys, from Postgres 17 on.
        let failover = if server_version(&client).await? >= 170_000 {
            ", failover => true"
        } else {
            ""
        };
        let create = format!("select pg_create_logical_replication_slot($1, 'pgoutput'{failover})");
        // If graphtap stops while this waits, the server notices and makes no slot.
        let watch = client
            .batch_execute("set client_connection_check_interval = '1s'")
            .await;
        watch.map_err(classify)?;
        tokio::select! {
            made = async { client.execute(&create, &[&name]).await } => made.map_err(|error| match error.code() {
                Some(&SqlState::CONFIGURATION_LIMIT_EXCEEDED) => self.no_free_slot(),
                _ => self.explain(error),
            })?,
            error = self.say_what_creation_awaits() => return Err(error),
        };
        self.give_back(client);
        tracing::info!("created the replication slot {name}");
        self.slot()
            .await?
            .ok_or_else(|| Error::transient(format!("the slot {name} has vanished")))
    }

    async fn say_what_creation_awaits(&self) -> Error {
        let mut pause = Duration::from_secs(2);
        loop {
            tokio::time::sleep(pause).await;
            pause = Duration::from_secs(30);
            let writer = async {
                let row = self
                    .link
                    .client()
                    .await?
                    .query_opt(OLDEST_WRITER, &[])
                    .await;
                let row = row.map_err(classify)?;
                row.map(|row| Ok((column::<Option<i32>>(&row, 0)?, column::<String>(&row, 1)?)))
                    .transpose()
            };
            match writer.await {
                Ok(Some((Some(pid), role))) => tracing::warn!(
                    "creating the slot waits for the open transaction of process {pid} (role {role})"
                ),
                Ok(_) => {
                    tracing::warn!("creating the slot waits for an open or prepared transaction")
                }
                Err(error) => return error,
            }
        }
    }

    pub(in crate::source) fn no_free_slot(&self) -> Error {
        Error::definite(format!(
            "the source {} has no free replication slot",
            self.link.database()
        ))
        .remedy("raise max_replication_slots and restart Postgres, or drop an unused slot")
    }

    /// Runs `sql` on the slot once its last user has let go, which takes a moment after a disconnect.
    async fn on_idle_slot(&self, sql: &str, to: Option<Lsn>) -> Result<()> {
        let (client, name) = (self.reader().await?, self.slot_name().await?);
        let to = to.map(|lsn| PgLsn::from(lsn.0));
        let mut attempts = 0;
        while let Err(error) = client.execute(sql, &[&name, &to]).await {
            attempts += 1;
            if error.code() != Some(&SqlState::OBJECT_IN_USE) || attempts > 40 {
                return Err(Error::transient(self.explain(error).message));
            }
            tokio::time::sleep(Duration::from_millis(attempts)).await;
        }
        self.give_back(client);
        Ok(())
    }

    /// Lets go of the log before `to`, without decoding its rows.
    pub async fn advance_slot(&self, to: Lsn) -> Result<()> {
        let sql = "select pg_replication_slot_advance(slot_name, $2) from pg_replication_slots
                    where slot_name = $1 and confirmed_flush_lsn < least($2, pg_current_wal_flush_lsn())";
        self.on_idle_slot(sql, Some(to)).await
    }

    pub async fn drop_slot(&self) -> Result<()> {
        let sql = "select pg_drop_replication_slot(slot_name) from pg_replication_slots
                    where slot_name = $1 and $2::pg_lsn is null";
        self.on_idle_slot(sql, None).await
    }

    /// Drops the slot and the publication, and restores the tables that no other pipeline taps.
    pub async fn withdraw(&self) -> Result<()> {
        self.drop_slot().await?;
        self.untap_all_but(|_| false).await?;
        let (client, name) = (self.link.client().await?, self.slot_name().await?);
        let done = client
            .execute("select graphtap.unpublish($1)", &[&name])
            .await;
        done.map(drop).map_err(|error| self.explain(error))
    }
}

async fn server_version(client: &Client) -> Result<i32> {
    let row = client
        .query_one("select current_setting('server_version_num')::int4", &[])
        .await;
    column(&row.map_err(classify)?, 0)
}
