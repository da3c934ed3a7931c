//! What the database remembers about each feed, apart from the checkpoint.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::checkpoint::Incarnation;
use crate::model::FeedId;

/// Says that a feed writes to a table. A database may store it as JSON, so no field may be renamed.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Registration {
    pub feed: FeedId,
    pub pipeline: String,
    pub network: String,
    /// Quoted, with its schema.
    pub table: String,
    pub created_table: bool,
    /// Its first load takes over the rows that no pipeline wrote.
    pub adopting: bool,
    #[serde(with = "StoredIncarnation")]
    pub incarnation: Incarnation,
    /// It has finished a load into this table.
    pub loaded: bool,
    /// It has never written a row, so it cannot have lost one.
    pub empty: bool,
    pub load: Option<RunningLoad>,
    /// `None` if version 0.1 registered it.
    pub baseline: Option<Baseline>,
    /// The pipeline's last transaction before a claim, until the feed is prepared again.
    pub unwatched_since: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct RunningLoad {
    /// Its epoch and columns.
    pub name: String,
    pub path: LoadPath,
    /// The staging table's file, which a truncate would change.
    pub staging: Option<u64>,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Incarnation")]
struct StoredIncarnation {
    rows: String,
    revision: String,
}

/// Where a load puts its rows.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum LoadPath {
    /// Into a staging table, which gets a key when the copy ends.
    Staged,
    /// Into the table itself, by upserts while the copy is small.
    #[serde(rename = "Keyed")]
    Upserted,
    /// The same copy once it is large, for the rest of which the key is dropped.
    #[serde(rename = "Keyless")]
    AppendedWithoutKey,
    /// Into the table itself, which has its key or has it back.
    #[serde(rename = "Direct")]
    InPlace,
    /// Into the table itself, now that the staging table has been merged in the background. Unlike
    /// those of a first load, its rows stay if the load is abandoned.
    Merged,
}

/// The table as graphtap last accepted or left it. It is stored as JSON, so no field may be renamed.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Baseline {
    pub table: u64,
    pub storage: BTreeMap<u64, u64>,
    /// Each column's id and type.
    pub columns: BTreeMap<String, (i32, String)>,
    pub primary_key: Option<Vec<String>>,
}

/// A random one, whose `rows` is spelled as a UUID.
pub fn new_incarnation() -> Incarnation {
    let group = |digits: usize| format!("{:012x}", fastrand::u64(..1 << 48))[..digits].to_owned();
    Incarnation::of_rows([8, 4, 4, 4, 12].map(group).join("-"))
}

/// The same rows, to be written again.
pub fn revised(incarnation: &Incarnation) -> Incarnation {
    Incarnation {
        rows: incarnation.rows.clone(),
        revision: format!("{:x}", fastrand::u64(..)),
    }
}
