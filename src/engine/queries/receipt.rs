//! Tells a state that has all its notes from a copy that was taken before the last of them.
//!
//! Between two checkpoints only the notes say what a sink without transactions has been sent, and a
//! snapshot of the folder fits the checkpoint as well as the folder does. So before noted events are
//! sent, the source is told how long each query's log then is.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::model::{Error, Result};
use crate::source::Source;

/// It is stored as JSON.
#[derive(Default, Serialize, Deserialize)]
struct Receipt {
    /// The `state_token` of the connection that wrote it.
    token: Option<u32>,
    /// By query, the length of its log after its last note.
    logs: BTreeMap<String, u64>,
}

pub struct Receipts {
    source: Arc<dyn Source>,
    /// The folder's, which is the same on every host.
    name: String,
    /// The last one of the connection that made the claimed checkpoint.
    found: Receipt,
}

impl Receipts {
    pub fn new(source: Arc<dyn Source>, folder: Option<&Path>) -> Self {
        let name = folder.and_then(Path::file_name).unwrap_or_default();
        Self {
            source,
            name: name.to_string_lossy().into(),
            found: Receipt::default(),
        }
    }

    pub async fn read(&mut self, token: u32) -> Result<()> {
        let stored = self.source.receipt(&self.name).await;
        let stored = stored.map_err(Error::in_source)?;
        let stored = stored.and_then(|json| serde_json::from_str::<Receipt>(&json).ok());
        self.found = (stored.filter(|it| it.token == Some(token))).unwrap_or_default();
        Ok(())
    }

    /// How long the query's log must be when this connection first opens it.
    pub fn take(&mut self, query: &str) -> u64 {
        self.found.logs.remove(query).unwrap_or(0)
    }

    pub async fn write(&self, token: Option<u32>, logs: BTreeMap<String, u64>) -> Result<()> {
        let json = serde_json::to_string(&Receipt { token, logs }).unwrap_or_default();
        let stored = self.source.store_receipt(&self.name, &json).await;
        stored.map_err(Error::in_source)
    }
}
