//! Finds, without changing anything, what would keep a pipeline from being set up in a shard.

use std::collections::BTreeSet;

use futures_util::future::{OptionFuture, join, try_join3};
use tokio_postgres::Row;

use super::connections::Connections;
use super::state::registry::Registry;
use super::state::schema::Installation;
use super::wal::bound::{Response, WalBound};
use super::wal::publication::{Publication, Tapped};
use super::wal::slot::{ReplicationSlot, no_free_slot, no_replication};
use crate::database::{column, ident};
use crate::model::{Error, Result, printable};

/// The slot's functions ask the current role for `REPLICATION`, and a WAL sender the one that logs in.
const SERVER: &str = "
    select current_setting('server_version_num')::int4, pg_is_in_recovery(), current_setting('wal_level'),
           (select min(r.rolname::text) from pg_roles r
             where r.rolname in (current_user, session_user) and not (r.rolsuper or r.rolreplication
                or exists (select from pg_roles g
                            where g.rolname = 'rds_replication' and pg_has_role(r.oid, g.oid, 'usage')))),
           current_setting('max_replication_slots')::int8 - (select count(*) from pg_replication_slots),
           current_setting('max_wal_senders')::int8, (select count(*) from pg_stat_replication),
           current_setting('default_transaction_read_only') = 'on'";

#[derive(Debug, Clone, Default)]
pub struct Findings {
    pub problems: Vec<Error>,
    /// What works, but should be changed.
    pub advice: Vec<String>,
    pub role: String,
    pub has_slot: bool,
    pub free_slots: i64,
    pub free_senders: i64,
    /// Whether the guard works, or `run` can install it.
    pub guarded: bool,
}

pub struct Preflight<'a> {
    pub db: &'a Connections,
    pub registry: Registry<'a>,
    pub slot: ReplicationSlot<'a>,
    pub publication: Publication<'a>,
    pub unbounded_wal: bool,
}

/// What [`Preflight::run`] begins with.
pub async fn server(db: &Connections) -> Result<Row> {
    db.query_one(SERVER, &[]).await
}

impl Preflight<'_> {
    pub async fn run(&self, server: &Row, tables: &BTreeSet<Tapped>) -> Result<Findings> {
        let db = self.db;
        if column::<i32>(server, 0)? < 140_000 {
            return Err(db.refusal("is older than Postgres 14", "upgrade Postgres"));
        }
        if column(server, 1)? {
            return Err(self.standby().await);
        }
        let free_slots = column(server, 4)?;
        let (senders, busy_senders): (i64, i64) = (column(server, 5)?, column(server, 6)?);
        let (mut problems, mut advice) = (Vec::new(), Vec::new());

        let level: String = column(server, 2)?;
        if level != "logical" {
            problems.push(db.refusal(
                format_args!("has wal_level = {level}, and graphtap needs logical"),
                "run `ALTER SYSTEM SET wal_level = logical` and restart Postgres; on a managed server, \
                 turn logical replication on in its parameter group (on RDS, rds.logical_replication = 1)",
            ));
        }
        let lacks_replication = column::<Option<&str>>(server, 3)?;
        problems.extend(lacks_replication.map(|role| no_replication(db, role)));
        if senders == 0 {
            problems.push(db.refusal(
                "allows no WAL senders",
                "raise max_wal_senders (on a managed server, in its parameter group) and restart Postgres",
            ));
        }
        let replication = problems
            .is_empty()
            .then(|| db.database().check_replication());
        let look = async {
            let found = try_join3(
                Installation::read(db),
                self.slot.exists(),
                WalBound::read(db),
            )
            .await?;
            let refusal = found.0.refusal(db);
            let (format, refusals) = join(
                OptionFuture::from(refusal.is_none().then(|| self.registry.check_format())),
                self.publication
                    .refusals(tables, found.0.mends_publication()),
            )
            .await;
            Ok::<_, Error>((found, refusal.or(format.and_then(Result::err)), refusals))
        };
        let (replication, look) = join(OptionFuture::from(replication), look).await;
        let ((installation, has_slot, bound), refusal, refusals) = look?;
        replication.transpose()?;
        if !has_slot && free_slots <= 0 {
            problems.push(no_free_slot(db));
        }
        if column(server, 7)? {
            let role = printable(&ident(&installation.role));
            problems.push(db.refusal(
                "has default_transaction_read_only on, and graphtap keeps its state there",
                format!("run `ALTER ROLE {role} SET default_transaction_read_only = off`"),
            ));
        }
        problems.extend(refusal);
        problems.extend(refusals?);

        match bound.response(has_slot, self.unbounded_wal) {
            Response::Nothing => {}
            Response::Set => advice.push(bound.notice()),
            Response::Warn => advice.push(bound.warning()),
            Response::Refuse => problems.push(bound.refusal()),
        }
        Ok(Findings {
            problems,
            advice,
            has_slot,
            free_slots,
            free_senders: senders - busy_senders,
            guarded: installation.will_be_guarded(),
            role: installation.role,
        })
    }

    /// Where the pipeline has run before, a standby is most likely a failover under way.
    async fn standby(&self) -> Error {
        let cause = format!("the source {} is a standby", self.db.database());
        let error = match self.registry.listed_slot().await {
            Ok(Some(_)) => Error::transient(cause),
            Err(error) if error.is_transient() => Error::transient(cause),
            _ => Error::definite(cause),
        };
        error.remedy("give the URL of the server that graph-node writes to")
    }
}
