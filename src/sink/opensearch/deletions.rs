//! The last day's deletes. A deleted document leaves no tombstone, so without these `verify` would
//! take a key that went after the checkpoint for a missing one, and so would `counts`.

use std::time::{Duration, Instant};

use parking_lot::Mutex;
use reqwest::Method;
use serde_json::{Map, Value, json};

use super::bulk::{self, Action};
use super::cluster::Cluster;
use super::mapping::{VERSION_FIELD, own_fields};
use super::options::DELETIONS;
use crate::model::{GID_COLUMN, Result};

const PURGE_INTERVAL: Duration = Duration::from_secs(3600);
const PURGED_AT_ONCE: u64 = 10_000;

#[derive(Default)]
pub struct Deletions {
    purged: Mutex<Option<Instant>>,
}

pub fn fields() -> Map<String, Value> {
    let mut fields = own_fields();
    fields.insert("at".into(), json!({"type": "date"}));
    fields
}

impl Deletions {
    pub async fn record(&self, cluster: &Cluster, actions: &[Action<'_>], rank: u64) -> Result<()> {
        let at = chrono::Utc::now().timestamp_millis();
        let deletes = || actions.iter().filter(|action| action.deleted);
        let note = |delete: &Action<'_>| json!({GID_COLUMN: delete.id, VERSION_FIELD: delete.content, "at": at});
        let notes = Vec::from_iter(deletes().map(|delete| note(delete).to_string()));
        let notes = Vec::from_iter(deletes().zip(&notes).map(|(delete, content)| Action {
            id: delete.id,
            deleted: false,
            content,
        }));
        bulk::write(cluster, DELETIONS, &notes, rank, |error, _| error).await?;
        if !notes.is_empty() && self.is_purge_due() {
            // A bounded purge ends well within the timeout, and the next goes on.
            let query = format!("conflicts=proceed&max_docs={PURGED_AT_ONCE}");
            let request = cluster.request(Method::POST, &[DELETIONS, "_delete_by_query"], &query);
            let old = json!({"query": {"range": {"at": {"lt": "now-1d"}}}});
            let reply: Value = cluster.call(request.json(&old)).await?;
            if reply["deleted"] == PURGED_AT_ONCE {
                *self.purged.lock() = None;
            }
        }
        Ok(())
    }

    fn is_purge_due(&self) -> bool {
        let mut purged = self.purged.lock();
        let due = purged.is_none_or(|last| last.elapsed() >= PURGE_INTERVAL);
        if due {
            *purged = Some(Instant::now());
        }
        due
    }
}
