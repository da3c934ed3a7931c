use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio_postgres::Client;

use super::connect::Database;
use crate::model::{Error, Result};

const SILENCE: Duration = Duration::from_secs(15);

/// One shared connection for statements outside transactions, made on first use and again once
/// it has closed.
#[derive(Debug)]
pub struct Link {
    database: Database,
    current: Mutex<Option<Arc<Client>>>,
    /// Held while connecting, so that callers who arrive together share one connection.
    connecting: tokio::sync::Mutex<()>,
}

impl Link {
    pub fn new(database: Database) -> Self {
        Self {
            database,
            current: Mutex::default(),
            connecting: tokio::sync::Mutex::default(),
        }
    }

    pub fn database(&self) -> &Database {
        &self.database
    }

    pub async fn client(&self) -> Result<Arc<Client>> {
        let _turn = self.connecting.lock().await;
        let open = self
            .current
            .lock()
            .clone()
            .filter(|client| !client.is_closed());
        if let Some(client) = open {
            return Ok(client);
        }
        // This future is large, and would be a part of every query's.
        let client = Box::pin(self.database.connect()).await?;
        *self.current.lock() = Some(client.clone());
        Ok(client)
    }

    /// Forgets the connection, which closes when its last user lets go.
    pub fn reset(&self) {
        *self.current.lock() = None;
    }

    /// Runs short statements on this link, and gives the connection up if it has gone silent.
    pub async fn promptly<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::time::timeout(SILENCE, work)
            .await
            .unwrap_or_else(|_| {
                self.reset();
                Err(Error::transient(format!(
                    "{} has stopped answering",
                    self.database
                )))
            })
    }
}
