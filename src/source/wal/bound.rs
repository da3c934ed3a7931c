//! `max_slot_wal_keep_size`, without which a stopped pipeline would fill graph-node's disk.
//!
//! The setting belongs to the whole server, whose databases may each have pipelines. So that any
//! `delete` can tell graphtap's value from an operator's, graphtap's is one megabyte past a whole
//! number of gigabytes.

use std::time::Duration;

use crate::database::column;
use crate::model::{Error, Result};
use crate::source::connections::Connections;

const SETTING: &str = "max_slot_wal_keep_size";
const LEAST_GIGABYTES: i64 = 20;

/// Whether the current role can change the setting, given whether it has the privilege.
fn may_set_sql(privileged: &str) -> String {
    format!(
        "{privileged} and has_function_privilege('pg_reload_conf()', 'execute')
   and source <> 'command line' and coalesce(current_setting('allow_alter_system', true), 'on') = 'on'"
    )
}

const IS_SUPERUSER: &str = "(select rolsuper from pg_roles where rolname = current_user)";

/// Sets the bound, if it is unset and whoever runs this may. Only psql can run `ALTER SYSTEM` on a
/// condition.
pub fn psql_script() -> String {
    format!(
        "-- Bound the WAL that a stopped pipeline retains, unless that is done. This applies to every slot
-- of the server. On a managed server, set {SETTING} in its parameter group.
select $$alter system set {SETTING} = '{LEAST_GIGABYTES}GB'$$, 'select pg_reload_conf()'
  from pg_settings where name = '{SETTING}' and setting = '-1'
   and {}
\\gexec
",
        may_set_sql(IS_SUPERUSER)
    )
}

/// What `run` does about the bound.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Response {
    Nothing,
    Set,
    Warn,
    Refuse,
}

/// The setting on one server, and what bears on changing it.
pub struct WalBound<'a> {
    db: &'a Connections,
    /// `None` while it is unset.
    megabytes: Option<i64>,
    version: i32,
    /// Asked only while it is unset.
    may_set: bool,
    own_slots: i64,
    other_slots: i64,
    /// The most WAL that any slot retains now.
    retained_bytes: i64,
}

impl<'a> WalBound<'a> {
    pub async fn read(db: &'a Connections) -> Result<Self> {
        let sql = format!(
            "select nullif(setting::int8, -1), current_setting('server_version_num')::int4, s.* from pg_settings, (
               select count(*) filter (where slot_name ~ '^graphtap_'),
                      count(*) filter (where slot_name !~ '^graphtap_'),
                      coalesce(max(case when not pg_is_in_recovery()
                                        then pg_current_wal_lsn() - restart_lsn end), 0)::int8
                 from pg_replication_slots) s
              where name = '{SETTING}'"
        );
        let row = db.query_one(&sql, &[]).await?;
        let mut bound = Self {
            db,
            megabytes: column(&row, 0)?,
            version: column(&row, 1)?,
            may_set: false,
            own_slots: column(&row, 2)?,
            other_slots: column(&row, 3)?,
            retained_bytes: column(&row, 4)?,
        };
        bound.may_set = !bound.is_set() && bound.may_change().await?;
        Ok(bound)
    }

    async fn may_change(&self) -> Result<bool> {
        let may = may_set_sql(match self.version {
            150_000.. => "has_parameter_privilege(name, 'alter system')",
            _ => IS_SUPERUSER,
        });
        let sql = format!("select {may} from pg_settings where name = '{SETTING}'");
        column(&self.db.query_one(&sql, &[]).await?, 0)
    }

    pub fn is_set(&self) -> bool {
        self.megabytes.is_some()
    }

    /// A bound would apply to a standby's or another replicator's slot too, which is for their owners
    /// to decide. A pipeline that has its slot goes on, since stopping it would retain more.
    pub fn response(&self, has_slot: bool, unbounded_wal: bool) -> Response {
        if self.is_set() {
            Response::Nothing
        } else if self.may_set && self.other_slots == 0 && !unbounded_wal {
            Response::Set
        } else if has_slot || unbounded_wal {
            Response::Warn
        } else {
            Response::Refuse
        }
    }

    fn remedy(&self) -> String {
        format!(
            "have a superuser run `ALTER SYSTEM SET {SETTING} = '{LEAST_GIGABYTES}GB'` and then `SELECT pg_reload_conf()`, \
             as the output of `graphtap validate FILE --print-sql` does; on a managed server, set it in the parameter group"
        )
    }

    /// For a new slot that nothing would bound.
    pub fn refusal(&self) -> Error {
        let obstacle = match self.may_set {
            true if self.other_slots > 0 => "a bound would apply to the server's other slots too",
            _ => "graphtap cannot set it",
        };
        self.db.refusal(
            format_args!("has no {SETTING}, so a stopped pipeline could fill its disk with WAL; and {obstacle}"),
            format!("{}; or accept the risk with --unbounded-wal", self.remedy()),
        )
    }

    /// For a slot that nothing bounds, and that is not refused.
    pub fn warning(&self) -> String {
        format!(
            "{SETTING} is unset in {}, so a stopped pipeline retains WAL without bound; {}",
            self.db.database(),
            self.remedy()
        )
    }

    /// What [`Self::set`] is about to do.
    pub fn notice(&self) -> String {
        format!(
            "{SETTING} is unset in {}; `run` sets it, so that a stopped pipeline cannot fill the disk",
            self.db.database()
        )
    }

    /// Sets it well above both graphtap's own limit and what slots retain now. Returns whether it
    /// has taken effect.
    pub async fn set(&self, max_retained_wal: u64) -> Result<bool> {
        let needed = max_retained_wal.max(self.retained_bytes.unsigned_abs());
        // The setting holds at most 2^31 megabytes.
        let gigabytes = (needed.div_ceil(1 << 29) as i64).clamp(LEAST_GIGABYTES, 1 << 20);
        let megabytes = gigabytes * 1024 + 1;
        if !self
            .alter(&format!("set {SETTING} = '{megabytes}MB'"), true)
            .await?
        {
            return Ok(false);
        }
        tracing::info!(
            "set {SETTING} to {gigabytes} GB in {}, so that a stopped pipeline cannot fill the disk; \
             deleting the last pipeline undoes that",
            self.db.database()
        );
        Ok(true)
    }

    /// Undoes [`Self::set`] if the server has no slot of graphtap's left. Returns whether it did.
    pub async fn reset_if_unused(&self) -> Result<bool> {
        let ours =
            (self.megabytes).is_some_and(|set| set > LEAST_GIGABYTES * 1024 && set % 1024 == 1);
        if !ours || self.own_slots > 0 || !self.may_change().await? {
            return Ok(false);
        }
        self.alter(&format!("reset {SETTING}"), false).await
    }

    /// The server applies a reload a moment later, and not at all if its configuration has an error.
    async fn alter(&self, change: &str, bounds: bool) -> Result<bool> {
        self.db.execute(&format!("alter system {change}")).await?;
        self.db.execute("select pg_reload_conf()").await?;
        let applied = format!("select where (current_setting('{SETTING}') <> '-1') = $1");
        for _ in 0..100 {
            if !self.db.query(&applied, &[&bounds]).await?.is_empty() {
                return Ok(true);
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        Ok(false)
    }
}
