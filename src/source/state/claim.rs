//! The right to write one checkpoint that the source keeps.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio_postgres::types::Type;

use super::lock::{LockSession, trusted};
use crate::checkpoint::{self, Checkpoint, Claim};
use crate::model::{Error, Result};
use crate::source::connections::Connections;

/// The last checkpoint that this process stored for each destination. A failover or a restore takes
/// the stored one back, and only this then shows that the sink got more.
#[derive(Default)]
pub struct Written(Mutex<HashMap<String, Checkpoint>>);

impl Written {
    pub fn latest(&self, destination: &str, stored: Checkpoint) -> Checkpoint {
        let all = self.0.lock();
        let own = all.get(destination);
        let later = own.filter(|own| own.sequence > stored.sequence);
        later.cloned().unwrap_or(stored)
    }
}

/// Ends with the lock's session, since another process may have moved the checkpoint by the time
/// this one has the lock again.
pub struct SessionClaim {
    db: Arc<Connections>,
    written: Arc<Written>,
    session: Weak<LockSession>,
    pipeline: String,
    destination: String,
    number: u64,
}

impl SessionClaim {
    pub fn new(
        db: Arc<Connections>,
        written: Arc<Written>,
        session: &Arc<LockSession>,
        pipeline: &str,
        destination: &str,
    ) -> Self {
        Self {
            db,
            written,
            session: Arc::downgrade(session),
            pipeline: pipeline.into(),
            destination: destination.into(),
            number: session.claim(destination),
        }
    }

    fn session(&self) -> Result<Arc<LockSession>> {
        let session = trusted(&self.session)?;
        if !session.is_latest_claim(&self.destination, self.number) {
            return Err(Error::transient("a later writer has the checkpoint"));
        }
        Ok(session)
    }
}

#[async_trait]
impl Claim for SessionClaim {
    fn check(&self) -> Result<()> {
        self.session().map(drop)
    }

    async fn write(&self, checkpoint: &Checkpoint) -> Result<()> {
        let sql = "insert into graphtap.positions values ($1, $2, $3)
                   on conflict (pipeline, destination) do update set checkpoint = excluded.checkpoint";
        let (client, json) = (
            self.session()?.client.clone(),
            checkpoint::encode(checkpoint),
        );
        let values = [&self.pipeline, &self.destination, &json].map(|text| (text as _, Type::TEXT));
        let done = client.query_typed(sql, &values).await;
        done.map_err(|error| self.db.explain(error).in_source())?;
        (self.written.0.lock()).insert(self.destination.clone(), checkpoint.clone());
        Ok(())
    }
}
