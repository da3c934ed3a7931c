//! A pipeline's replication slot in one shard.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use tokio_postgres::error::SqlState;
use tokio_postgres::types::{PgLsn, ToSql, Type};

use crate::database::{classify, column, ident};
use crate::model::{Error, Lsn, Result, printable};
use crate::source::connections::{Connections, lsn};

/// Some columns of `pg_replication_slots` exist only in later versions, hence the JSON.
const STATUS: &str = "
    select s.confirmed_flush_lsn, coalesce(p.lineage, ''), pg_current_wal_flush_lsn(),
           coalesce(s.wal_status <> 'lost' and to_jsonb(s) ->> 'invalidation_reason' is null
                    and s.confirmed_flush_lsn <= pg_current_wal_insert_lsn()
                    and s.plugin = 'pgoutput' and not s.temporary and not s.two_phase
                    and p.publication = (select oid from pg_publication where pubname = $1), false)
      from pg_replication_slots s left join graphtap.pipelines p on p.slot = s.slot_name
     where s.slot_name = $1 and s.database = current_database()";

const OLDEST_WRITER: &str = "
    select l.pid, coalesce(a.usename::text, 'unknown') from pg_locks l
      left join pg_stat_activity a using (pid)
     where l.locktype = 'transactionid' and l.granted
     order by age(l.transactionid) desc limit 1";

/// Gives a row while the slot is in use, and ends its user if `$2` says so and that is a graphtap.
const IN_USE: &str = "
    select case when $2 and a.application_name like 'graphtap%' then pg_terminate_backend(a.pid) end
      from pg_replication_slots s left join pg_stat_activity a on a.pid = s.active_pid
     where s.slot_name = $1 and s.database = current_database() and s.active";

/// Of the polls for a slot to be free, how many leave its user alone, and how many there are. The
/// pause grows by a millisecond with each.
const POLLS_BEFORE_EVICTION: u64 = 25;
const POLLS: u64 = 50;

#[derive(Debug, Clone)]
pub struct Slot {
    pub confirmed: Lsn,
    pub generation: String,
    /// False once Postgres has invalidated it, a restore has left it past the end of the WAL, or it
    /// or its publication is not as graphtap made it.
    pub usable: bool,
}

pub struct ReplicationSlot<'a> {
    pub db: &'a Connections,
    pub name: String,
    /// Whether this process has the pipeline's lock.
    pub owned: bool,
    /// Whether the last look found it.
    pub was_seen: &'a AtomicBool,
}

impl ReplicationSlot<'_> {
    pub async fn exists(&self) -> Result<bool> {
        let sql = "select from pg_replication_slots where slot_name = $1 and database = current_database()";
        let exists = !self.db.query(sql, &[&self.name]).await?.is_empty();
        self.was_seen.store(exists, Relaxed);
        Ok(exists)
    }

    /// The slot, if there is one, and how far the WAL is on disk.
    pub async fn status(&self) -> Result<Option<(Slot, Lsn)>> {
        // A shard that the pipeline does not read may have no `graphtap` schema.
        if !self.was_seen.load(Relaxed) && !self.exists().await? {
            return Ok(None);
        }
        let row = self
            .db
            .query(STATUS, &[&self.name])
            .await
            .map(|mut rows| rows.pop());
        self.was_seen.store(matches!(row, Ok(Some(_))), Relaxed);
        let Some(row) = row? else {
            return Ok(None);
        };
        let slot = Slot {
            confirmed: lsn(&row, 0)?,
            generation: column(&row, 1)?,
            usable: column(&row, 3)?,
        };
        Ok(Some((slot, lsn(&row, 2)?)))
    }

    /// The slot that was `found`, or unless that is usable a new one with a new generation. The
    /// publication must exist.
    pub async fn ensure(&self, found: Option<Slot>) -> Result<Slot> {
        match found {
            Some(slot) if slot.usable => return Ok(slot),
            Some(_) => self.remove().await?,
            None => {}
        }
        let record = "update graphtap.pipelines set lineage = gen_random_uuid(),
                             publication = (select oid from pg_publication where pubname = slot)
                       where slot = $1";
        self.db.query(record, &[&self.name]).await?;
        tokio::select! {
            created = self.create() => created?,
            error = self.report_what_creation_awaits() => return Err(error),
        };
        self.was_seen.store(true, Relaxed);
        tracing::info!("created the replication slot {}", self.name);
        let vanished = || Error::transient(format!("the slot {} has vanished", self.name));
        Ok(self.status().await?.ok_or_else(vanished)?.0)
    }

    async fn create(&self) -> Result<()> {
        let client = self.db.dedicated().await?;
        // If graphtap stops while creation waits, the server notices and makes no slot.
        let prepare = "select current_setting('server_version_num')::int4,
                              set_config('client_connection_check_interval', '1s', false)";
        let server = client.query_typed_one(prepare, &[]).await;
        // A failover slot is copied to standbys, from Postgres 17 on.
        let failover = match column::<i32>(&server.map_err(classify)?, 0)? {
            170_000.. => ", failover => true",
            _ => "",
        };
        let sql = format!("select pg_create_logical_replication_slot($1, 'pgoutput'{failover})");
        let created = client.query_typed(&sql, &[(&self.name, Type::NAME)]).await;
        created.map_err(|error| self.explain(error))?;
        self.db.give_back(client);
        Ok(())
    }

    async fn report_what_creation_awaits(&self) -> Error {
        let mut pause = Duration::from_secs(2);
        loop {
            tokio::time::sleep(pause).await;
            pause = Duration::from_secs(30);
            let writer = async {
                let row = self.db.query(OLDEST_WRITER, &[]).await?.pop();
                row.map(|row| Ok((column::<Option<i32>>(&row, 0)?, column::<String>(&row, 1)?)))
                    .transpose()
            };
            match writer.await {
                Ok(Some((Some(pid), role))) => tracing::warn!(
                    "creating the slot waits for the open transaction of process {pid} (role {})",
                    printable(&role)
                ),
                Ok(_) => {
                    tracing::warn!("creating the slot waits for an open or prepared transaction")
                }
                Err(error) => return error,
            }
        }
    }

    /// Waits a moment for the slot's last user to let go. The lock's holder then ends it: it serves
    /// a connection that is lost, or a process that is frozen, and would stay until its timeout.
    pub async fn vacate(&self) -> Result<()> {
        for poll in 0..POLLS {
            let evict = self.owned && poll >= POLLS_BEFORE_EVICTION;
            match self.db.try_query(IN_USE, &[&self.name, &evict]).await? {
                Ok(rows) if rows.is_empty() => break,
                Ok(_) => tokio::time::sleep(Duration::from_millis(poll)).await,
                // It belongs to another role.
                Err(error) if error.code() == Some(&SqlState::INSUFFICIENT_PRIVILEGE) => break,
                Err(error) => return Err(self.db.explain(error)),
            }
        }
        Ok(())
    }

    /// Runs `sql`, which may take long, once the slot is free.
    async fn use_slot(&self, sql: &str, parameters: &[(&(dyn ToSql + Sync), Type)]) -> Result<()> {
        self.vacate().await?;
        let client = self.db.dedicated().await?;
        let done = client.query_typed(sql, parameters).await;
        done.map_err(|error| match error.code() {
            // The slot has just been invalidated or advanced.
            Some(&SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE) => {
                Error::transient(self.db.explain(error).message)
            }
            _ => self.explain(error),
        })?;
        self.db.give_back(client);
        Ok(())
    }

    /// Releases the WAL before `to`, without decoding its rows.
    pub async fn advance(&self, to: Lsn) -> Result<()> {
        let sql = "select pg_replication_slot_advance(slot_name, $2) from pg_replication_slots
                    where slot_name = $1 and database = current_database()
                      and confirmed_flush_lsn < least($2, pg_current_wal_flush_lsn())";
        let to = PgLsn::from(to.0);
        self.use_slot(sql, &[(&self.name, Type::NAME), (&to, Type::PG_LSN)])
            .await
    }

    pub async fn remove(&self) -> Result<()> {
        let sql = "select pg_drop_replication_slot(slot_name) from pg_replication_slots
                    where slot_name = $1 and database = current_database()";
        self.use_slot(sql, &[(&self.name, Type::NAME)]).await
    }

    fn explain(&self, error: tokio_postgres::Error) -> Error {
        match error.code() {
            Some(&SqlState::CONFIGURATION_LIMIT_EXCEEDED) => no_free_slot(self.db),
            Some(&SqlState::INSUFFICIENT_PRIVILEGE) => {
                no_replication(self.db, self.db.database().user())
            }
            _ => self.db.explain(error),
        }
    }
}

pub fn no_free_slot(db: &Connections) -> Error {
    db.refusal(
        "has no free replication slot",
        "raise max_replication_slots (on a managed server, in its parameter group) and restart Postgres, or drop an unused slot",
    )
}

pub fn no_replication(db: &Connections, role: &str) -> Error {
    let quoted = printable(&ident(role));
    db.refusal(
        format_args!("denies the role {} the REPLICATION privilege", printable(role)),
        format!("have an administrator run `ALTER ROLE {quoted} REPLICATION`, or on RDS `GRANT rds_replication TO {quoted}`"),
    )
}
