//! What is stored for a pipeline: its checkpoint and, beside it, a record of each table.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::store::{Contents, Damage, Observation};
use crate::checkpoint::{self, Checkpoint, Incarnation};
use crate::model::{Error, Result};

/// The names of the fields are stored.
#[derive(Serialize, Deserialize)]
pub struct TableRecord<C> {
    id: String,
    /// The rank at which the table was last found emptied.
    emptied: Option<u64>,
    /// The rank at which it was last found to have lost or changed some rows.
    damaged: Option<u64>,
    pub contents: C,
}

/// By target.
pub type TableRecords<C> = BTreeMap<String, TableRecord<C>>;

impl<C: Contents> TableRecord<C> {
    pub fn new(earlier: Option<Self>, now: Observation<C>, rank: u64) -> Self {
        let earlier = earlier.filter(|earlier| earlier.id == now.id);
        let (emptied, damaged) = earlier.map_or((None, None), |earlier| {
            match now.contents.damage_since(&earlier.contents) {
                None => (earlier.emptied, earlier.damaged),
                Some(Damage::SomeRows) => (earlier.emptied, Some(rank)),
                Some(Damage::AllRows) => (Some(rank), None),
            }
        });
        Self {
            id: now.id,
            emptied,
            damaged,
            contents: now.contents,
        }
    }

    pub fn incarnation(&self) -> Incarnation {
        let emptied = self.emptied.map(|rank| format!("-{rank}"));
        Incarnation {
            rows: format!("{}{}", self.id, emptied.unwrap_or_default()),
            revision: self.damaged.map_or(String::new(), |rank| rank.to_string()),
        }
    }
}

pub fn encode<C: Contents>(checkpoint: &Checkpoint, tables: &TableRecords<C>) -> Result<String> {
    let stored = serde_json::from_str(&checkpoint::encode(checkpoint));
    let mut stored: Value = stored.map_err(unreadable)?;
    stored["tables"] = json!(tables);
    Ok(stored.to_string())
}

/// The text is empty after a pipeline's first claim, and has no `tables` if release 0.1 wrote it.
pub fn decode<C: Contents>(text: &str) -> Result<(Option<Checkpoint>, TableRecords<C>)> {
    #[derive(Deserialize)]
    struct Stored<C> {
        tables: Option<TableRecords<C>>,
    }
    if text.is_empty() {
        return Ok((None, TableRecords::new()));
    }
    let checkpoint = checkpoint::decode(text.as_bytes())?;
    let stored: Stored<C> = serde_json::from_str(text).map_err(unreadable)?;
    let mut tables = stored.tables.unwrap_or_default();
    tables.retain(|target, _| checkpoint.all_feeds().any(|feed| feed.target == *target));
    Ok((Some(checkpoint), tables))
}

fn unreadable(error: serde_json::Error) -> Error {
    Error::definite(format!("the stored checkpoint is unreadable: {error}"))
        .remedy("delete it, and graphtap reloads the sink")
}
