//! The connections on which a pipeline's scans read one database.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio_postgres::{Client, Statement};

use super::transaction::prepare;
use crate::model::{Error, Result};
use crate::source::connections::Connections;

/// However many loads run at once.
pub const MOST_READERS: usize = 4;

pub struct Readers {
    db: Arc<Connections>,
    /// One for each connection that is not in use, open or not.
    permits: Semaphore,
    pool: Mutex<Pool>,
}

struct Pool {
    idle: Vec<Reader>,
    /// How many permits there are in all.
    size: usize,
}

pub struct Reader {
    pub client: Arc<Client>,
    /// The statements that copy what some selects give.
    copies: HashMap<String, Statement>,
}

impl Reader {
    /// A round trip that this takes also prepares the `next` ones, which it may soon be asked for.
    pub async fn prepare_copy(
        &mut self,
        select: String,
        next: impl Iterator<Item = String>,
    ) -> Result<Vec<Statement>> {
        if !self.copies.contains_key(&select) {
            let selects = Vec::from_iter([select.clone()].into_iter().chain(next));
            let statements = prepare(&self.client, &selects).await?;
            self.copies = selects.into_iter().zip(statements).collect();
        }
        Ok(Vec::from_iter(self.copies.get(&select).cloned()))
    }
}

impl Readers {
    pub fn new(db: Arc<Connections>) -> Self {
        let (idle, size) = (Vec::new(), MOST_READERS);
        Self {
            db,
            permits: Semaphore::new(size),
            pool: Mutex::new(Pool { idle, size }),
        }
    }

    /// Lends a connection for whole transactions. It is closed if `read` fails or is dropped.
    pub async fn lend<T, F>(&self, read: impl FnOnce(Reader) -> F) -> Result<T>
    where
        F: Future<Output = Result<(Reader, T)>>,
    {
        loop {
            let permit = self.permits.acquire().await;
            let permit = permit.map_err(|error| Error::transient(error.to_string()))?;
            let idle = self
                .pool
                .lock()
                .idle
                .pop()
                .filter(|idle| !idle.client.is_closed());
            let reader = match idle {
                Some(reader) => reader,
                None => match self.db.dedicated().await {
                    Ok(client) => Reader {
                        client,
                        copies: HashMap::new(),
                    },
                    // The server or the role may have no room for another, and fewer will do.
                    Err(error) if self.shrink() => {
                        tracing::debug!("reading on fewer connections: {}", error.message);
                        permit.forget();
                        continue;
                    }
                    Err(error) => return Err(error),
                },
            };
            let (reader, answer) = read(reader).await?;
            self.pool.lock().idle.push(reader);
            return Ok(answer);
        }
    }

    fn shrink(&self) -> bool {
        let mut pool = self.pool.lock();
        let shrinks = pool.size > 1;
        pool.size -= usize::from(shrinks);
        shrinks
    }
}

impl Drop for Readers {
    fn drop(&mut self) {
        for reader in std::mem::take(&mut self.pool.lock().idle) {
            self.db.give_back(reader.client);
        }
    }
}
