//! Notices documents that others delete. The replies to graphtap's writes say how many documents each
//! feed should have, and now and then they are counted.
//!
//! The stored number lacks the writes that a crash kept from its checkpoint. Their deletes are in
//! [`DELETIONS`], so the first count after a claim allows for those.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::bulk::Action;
use super::cluster::Cluster;
use super::options::DELETIONS;
use super::search::{count, of_feed};
use crate::model::{FeedId, Result};
use crate::sink::protocol::upsert::{Contents, Damage};

const LEAST_PAUSE: Duration = Duration::from_secs(5);
/// Of the time that a count took, so that counting a large index costs the cluster little.
const PAUSE_FACTOR: u32 = 50;

/// What one index should hold. The names of the fields are stored.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Counts {
    documents: BTreeMap<FeedId, i64>,
    /// When that was so, in milliseconds since 1970.
    at: i64,
    /// What the last count found, until it is reported.
    #[serde(skip)]
    damage: Option<Damage>,
    /// The feeds whose numbers this claim has counted, and which are therefore exact.
    #[serde(skip)]
    counted: BTreeSet<FeedId>,
    #[serde(skip)]
    next_count: Option<Instant>,
}

/// A checkpoint may have been stored without one.
impl Contents for Option<Counts> {
    fn is_empty(&self) -> bool {
        false
    }

    fn damage_since(&self, _: &Self) -> Option<Damage> {
        self.as_ref()?.damage
    }
}

impl Counts {
    async fn recount(&mut self, cluster: &Cluster, index: &str) -> Result<()> {
        let filters = |also: Value| {
            let filter = |feed| json!([of_feed(feed), also]);
            Vec::from_iter(self.documents.keys().map(filter))
        };
        let found = count(cluster, index, filters(json!({"match_all": {}}))).await?;
        let found = BTreeMap::from_iter(self.documents.keys().cloned().zip(found));
        let mut missing = Vec::from_iter(self.documents.iter().map(|(feed, n)| n - found[feed]));
        if self.next_count.is_none() && missing.iter().any(|&n| n > 0) {
            let since = filters(json!({"range": {"at": {"gte": self.at}}}));
            let deleted = count(cluster, DELETIONS, since).await?;
            missing.iter_mut().zip(deleted).for_each(|(n, d)| *n -= d);
        }
        // One too many is a copy, or a deleted document that a very late write has brought back.
        let is_wrong = |(feed, n)| n > 0 || n < 0 && self.counted.contains(feed);
        let is_damaged = found.keys().zip(missing).any(is_wrong);
        self.documents = found;
        self.documents.retain(|_, n| *n > 0);
        self.counted = self.documents.keys().cloned().collect();
        self.damage = is_damaged.then_some(match self.documents.is_empty() {
            true => Damage::AllRows,
            false => Damage::SomeRows,
        });
        Ok(())
    }
}

/// By index.
#[derive(Default)]
pub struct CountsByIndex(Mutex<HashMap<String, Counts>>);

impl CountsByIndex {
    fn all(&self) -> MutexGuard<'_, HashMap<String, Counts>> {
        self.0.lock()
    }

    pub fn set(&self, index: &str, counts: Counts) {
        self.all().insert(index.into(), counts);
    }

    /// `gains` has, for each action, how many documents the index gained by it.
    pub fn note(&self, index: &str, actions: &[Action<'_>], gains: &[i8]) {
        let mut all = self.all();
        let counts = all.entry(index.into()).or_default();
        let mut gains = gains.iter().copied().map(i64::from);
        for run in actions.chunk_by(|a, b| a.feed() == b.feed()) {
            let documents = counts.documents.entry(FeedId(run[0].feed().into()));
            *documents.or_default() += gains.by_ref().take(run.len()).sum::<i64>();
        }
    }

    /// No write to the index may be under way.
    pub async fn take(&self, cluster: &Cluster, index: &str) -> Result<Counts> {
        let (mut counts, began) = (self.all().remove(index).unwrap_or_default(), Instant::now());
        counts.damage = None;
        if counts.next_count.is_none_or(|due| due <= began) {
            if !counts.documents.is_empty() {
                counts.recount(cluster, index).await?;
            }
            counts.next_count = Some(began + LEAST_PAUSE.max(began.elapsed() * PAUSE_FACTOR));
        }
        counts.at = chrono::Utc::now().timestamp_millis();
        self.set(index, counts.clone());
        Ok(counts)
    }
}
