//! Finds out what is at the other end of a connection, and changes nothing there unless the process
//! is the connection's own.

use postgres_protocol::escape::escape_literal as literal;

use super::address::Address;
use super::client::RawClient;
use super::errors::column;
use crate::model::{Error, Result};

/// A name, a value, and the first version of Postgres that knows it.
pub type Setting = (&'static str, &'static str, i32);

const STARTED: &str = "(extract(epoch from pg_catalog.pg_postmaster_start_time()) * 1e6)::int8";

/// The server process that answered a connection's first query.
pub struct Backend {
    pid: i32,
    /// False behind a pooler, or a proxy that speaks Postgres's protocol.
    pub is_direct: bool,
    pub is_standby: bool,
    pub version: i32,
    /// Microseconds since 1970, by the server's clock.
    server_start: i64,
    seen_at: i64,
}

impl Backend {
    /// A direct connection gets the settings in the same round trip.
    pub async fn of(raw: &RawClient, settings: &[Setting]) -> Result<Self> {
        let rows = (settings.iter())
            .map(|(name, value, since)| format!("('{name}', {}, {since})", literal(value)));
        let sql = format!(
            "select pid, pg_catalog.pg_is_in_recovery(), version, {STARTED},
                    (extract(epoch from pg_catalog.clock_timestamp()) * 1e6)::int8,
                    array(select pg_catalog.set_config(name, value, false)
                            from (values {}) settings (name, value, since)
                           where pid = {} and version >= since)
               from pg_catalog.pg_backend_pid() as pid,
                    cast(pg_catalog.current_setting('server_version_num') as int4) as version",
            Vec::from_iter(rows).join(", "),
            raw.process_id,
        );
        let row = raw.ask(&sql).await?;
        let pid = column(&row, 0)?;
        Ok(Self {
            pid,
            is_direct: pid == raw.process_id,
            is_standby: column(&row, 1)?,
            version: column(&row, 2)?,
            server_start: column(&row, 3)?,
            seen_at: column(&row, 4)?,
        })
    }

    /// A condition on `pg_stat_activity` that holds for this process, and for none that gets its
    /// pid later or on another server.
    pub fn condition(&self) -> String {
        format!(
            "pid = {} and extract(epoch from backend_start) * 1e6 <= {} and {STARTED} = {}",
            self.pid, self.seen_at, self.server_start
        )
    }

    /// Refuses a pooler that lends processes by transaction or by statement.
    ///
    /// A proxy that keeps sessions, such as Neon's, makes up process ids too, so two connections
    /// take turns at asking for theirs. A pool that lends its latest process gives both the same
    /// one, and a busy pool, or one that lends in rotation, gives one connection several.
    pub async fn require_session(&self, raw: &RawClient, address: &Address) -> Result<()> {
        if self.is_direct {
            return Ok(());
        }
        let other = RawClient::open(address, Some(&raw.host)).await?;
        let mut pids = [Some(self.pid), None];
        for turn in [0, 1, 1, 0, 1, 0, 0, 1] {
            let row = [raw, &other][turn]
                .ask("select pg_catalog.pg_backend_pid()")
                .await?;
            let pid = column(&row, 0)?;
            if *pids[turn].get_or_insert(pid) != pid || pids[0] == pids[1] {
                return Err(pooled("it is a connection pooler in transaction mode"));
            }
        }
        other.close().await;
        Ok(())
    }
}

pub fn pooled(cause: &str) -> Error {
    Error::definite(format!("{cause}, and the source needs a direct connection")).remedy(
        "give the address of Postgres itself, not that of PgBouncer, Supabase's port 6543 or a Neon host with -pooler",
    )
}
