//! The advisory lock that gives a pipeline one writer.
//!
//! The lock belongs to a session of its own, which the server ends after [`EXPIRY`] without a
//! message. So a holder that is frozen or cut off loses it, and is fenced in two ways:
//!
//! - What it stores in the source goes through that session. A statement that succeeds there ran
//!   under the lock.
//! - Before it acts elsewhere, it checks by its own clock that the session answered less than
//!   [`TRUSTED`] ago. The monotonic clock runs on while a process is stopped.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio_postgres::Client;
use tokio_postgres::types::Type;

use crate::database::{classify, column};
use crate::model::{Error, Result};
use crate::source::connections::Connections;

const HEARTBEAT: Duration = Duration::from_secs(1);
const TRUSTED: Duration = Duration::from_secs(15);
const EXPIRY: Duration = Duration::from_secs(20);

/// A 64-bit key, which keeps clear of graph-node's `1` and its pairs of 32-bit keys.
const KEY: &str = "hashtextextended('graphtap pipeline ' || $1, 0)";

/// Names the server process `pid`, apart from any that had its number before a restart.
const HOLDER: &str = "pid || ' ' || pg_postmaster_start_time()";

/// Holds the lock until it is dropped or its session is lost.
pub struct PipelineLock(Arc<LockSession>);

pub struct LockSession {
    pub client: Arc<Client>,
    /// As [`HOLDER`] names it.
    holder: String,
    /// When the last message that the server answered was sent.
    confirmed: Mutex<Instant>,
    /// Per destination, how often its checkpoint has been claimed in this session.
    claims: Mutex<HashMap<String, u64>>,
}

impl LockSession {
    fn is_trusted(&self) -> bool {
        !self.client.is_closed() && self.confirmed.lock().elapsed() < TRUSTED
    }

    /// Returns the number of the new claim.
    pub fn claim(&self, destination: &str) -> u64 {
        let mut claims = self.claims.lock();
        let latest = claims.entry(destination.into()).or_default();
        *latest += 1;
        *latest
    }

    pub fn is_latest_claim(&self, destination: &str, claim: u64) -> bool {
        self.claims.lock().get(destination) == Some(&claim)
    }
}

/// The session, if it still surely holds the lock.
pub fn trusted(session: &Weak<LockSession>) -> Result<Arc<LockSession>> {
    let session = session.upgrade().filter(|session| session.is_trusted());
    session.ok_or_else(|| {
        Error::transient("the pipeline's lock in the source has been lost, or is unconfirmed")
    })
}

async fn heartbeat(session: Weak<LockSession>) {
    loop {
        tokio::time::sleep(HEARTBEAT).await;
        let Some(client) = session.upgrade().map(|session| session.client.clone()) else {
            return;
        };
        let sent = Instant::now();
        match (client.check_connection().await, session.upgrade()) {
            (Ok(()), Some(session)) => *session.confirmed.lock() = sent,
            _ => return,
        }
    }
}

/// Takes one pipeline's lock in the primary, and knows whether this process has it.
pub struct Locker {
    db: Arc<Connections>,
    pipeline: String,
    current: Mutex<Weak<LockSession>>,
}

impl Locker {
    pub fn new(db: Arc<Connections>, pipeline: &str) -> Self {
        Self {
            db,
            pipeline: pipeline.into(),
            current: Mutex::default(),
        }
    }

    /// The session that holds the lock for this process. It costs no round trip.
    pub fn session(&self) -> Result<Arc<LockSession>> {
        trusted(&self.current.lock())
    }

    /// `None` while another process holds the lock.
    pub async fn try_lock(&self) -> Result<Option<PipelineLock>> {
        let client = self.db.dedicated().await?;
        let sql = format!(
            "select case when pg_try_advisory_lock({KEY})
                         then set_config('idle_session_timeout', '{}s', false) end is not null, {HOLDER}
               from pg_backend_pid() as pid where not pg_is_in_recovery()",
            EXPIRY.as_secs()
        );
        let sent = Instant::now();
        let row = client
            .query_typed_opt(&sql, &[(&self.pipeline, Type::TEXT)])
            .await;
        // A lock on a standby would keep no one out.
        let row = row.map_err(classify)?.ok_or_else(|| {
            Error::transient(format!("the source {} is a standby", self.db.database()))
        })?;
        if !column::<bool>(&row, 0)? {
            self.db.give_back(client);
            return Ok(None);
        }
        let session = Arc::new(LockSession {
            client,
            holder: column(&row, 1)?,
            confirmed: Mutex::new(sent),
            claims: Mutex::default(),
        });
        *self.current.lock() = Arc::downgrade(&session);
        tokio::spawn(heartbeat(Arc::downgrade(&session)));
        Ok(Some(PipelineLock(session)))
    }

    /// Takes the lock again if its session was lost. Returns false if another process has it.
    pub async fn keep(&self, lock: &mut PipelineLock) -> Result<bool> {
        if lock.0.is_trusted() {
            return Ok(true);
        }
        if let Some(again) = self.try_lock().await? {
            *lock = again;
            return Ok(true);
        }
        match self.holder().await? {
            Some(holder) if holder != lock.0.holder => Ok(false),
            _ => Err(Error::transient(format!(
                "the connection to {} that holds the pipeline's lock has stopped answering",
                self.db.database()
            ))),
        }
    }

    /// Whether some process runs the pipeline.
    pub async fn is_locked(&self) -> Result<bool> {
        Ok(self.holder().await?.is_some())
    }

    async fn holder(&self) -> Result<Option<String>> {
        let sql = format!(
            "select {HOLDER} from pg_locks where locktype = 'advisory' and granted and objsubid = 1
                and database = (select oid from pg_database where datname = current_database())
                and (classid::int8 << 32 | objid::int8) = {KEY}"
        );
        let row = self.db.query(&sql, &[&self.pipeline]).await?.pop();
        row.map(|row| column(&row, 0)).transpose()
    }
}
