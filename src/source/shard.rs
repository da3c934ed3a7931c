use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, PoisonError};

use tokio::sync::OnceCell;
use tokio_postgres::{Client, Statement};

use super::slot_name;
use crate::database::{Link, classify, column};
use crate::model::Result;

type Prepared = (Arc<Client>, HashMap<&'static str, Statement>);

/// One pipeline's presence in one of graph-node's databases.
pub struct Shard {
    pub name: String,
    pub(super) pipeline: String,
    /// Not shared with the catalog or other pipelines, so that their queries never delay a commit.
    pub(super) link: Link,
    /// Held while the publication or the slot is changed.
    pub(super) setup: tokio::sync::Mutex<()>,
    slot: OnceCell<String>,
    prepared: tokio::sync::Mutex<Option<Prepared>>,
    said: Mutex<HashSet<&'static str>>,
    readers: Mutex<Vec<Arc<Client>>>,
}

impl Shard {
    pub fn new(pipeline: &str, name: &str, link: &Link) -> Self {
        Self {
            name: name.into(),
            pipeline: pipeline.into(),
            link: Link::new(link.database().clone()),
            setup: Default::default(),
            slot: OnceCell::new(),
            prepared: Default::default(),
            said: Default::default(),
            readers: Default::default(),
        }
    }

    pub fn link(&self) -> &Link {
        &self.link
    }

    pub async fn slot_name(&self) -> Result<String> {
        let name = self.slot.get_or_try_init(|| async {
            let row = self
                .link
                .client()
                .await?
                .query_one("select current_database()::text", &[])
                .await;
            Ok(slot_name(
                &self.pipeline,
                column(&row.map_err(classify)?, 0)?,
            ))
        });
        name.await.cloned()
    }

    /// A statement that is parsed once per connection.
    pub(super) async fn prepared(&self, sql: &'static str) -> Result<(Arc<Client>, Statement)> {
        let client = self.link.client().await?;
        let mut prepared = self.prepared.lock().await;
        prepared.take_if(|(known, _)| !Arc::ptr_eq(known, &client));
        let (_, statements) = prepared.get_or_insert_with(|| (client.clone(), HashMap::new()));
        if let Some(statement) = statements.get(sql) {
            return Ok((client, statement.clone()));
        }
        let statement = client
            .prepare(sql)
            .await
            .map_err(|error| self.explain(error))?;
        statements.insert(sql, statement.clone());
        Ok((client, statement))
    }

    /// A connection for the caller's own transactions. One that fails is dropped, not given back.
    pub(super) async fn reader(&self) -> Result<Arc<Client>> {
        let idle = self
            .readers
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .pop();
        match idle.filter(|client| !client.is_closed()) {
            Some(client) => Ok(client),
            None => self.link.database().connect().await,
        }
    }

    pub(super) fn give_back(&self, reader: Arc<Client>) {
        let mut readers = self.readers.lock().unwrap_or_else(PoisonError::into_inner);
        if readers.len() < 2 {
            readers.push(reader);
        }
    }

    pub(super) fn first_time(&self, topic: &'static str) -> bool {
        self.said
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .insert(topic)
    }
}
