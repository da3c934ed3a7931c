//! What a pipeline's sinks share.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use parking_lot::Mutex;

use crate::checkpoint::CheckpointStore;
use crate::config::Secrets;
use crate::model::{Error, Result, printable};

/// What a sink may need besides its own options.
#[derive(Clone)]
pub struct Context {
    pub pipeline: String,
    pub secrets: Secrets,
    /// `run --adopt`: take over rows that no graphtap pipeline wrote.
    pub adopt: bool,
    pub store: Arc<dyn CheckpointStore>,
    /// For each place, the destination that reached it first.
    places: Arc<Mutex<BTreeMap<String, String>>>,
    /// For each target, the networks whose rows some feed of this run adopts there.
    adopting: Arc<Mutex<BTreeMap<String, BTreeSet<String>>>>,
}

impl Context {
    pub fn new(
        pipeline: &str,
        secrets: Secrets,
        adopt: bool,
        store: Arc<dyn CheckpointStore>,
    ) -> Self {
        Self {
            pipeline: pipeline.into(),
            secrets,
            adopt,
            store,
            places: Arc::default(),
            adopting: Arc::default(),
        }
    }

    /// Refuses a second destination in a place that has one checkpoint per pipeline, where each would
    /// take the other's. Only the server can tell that two secrets lead there.
    pub fn reserve(&self, place: String, destination: &str) -> Result<()> {
        let mut places = self.places.lock();
        let first = places.entry(place).or_insert_with(|| destination.into());
        if first == destination {
            return Ok(());
        }
        let cause = format!(
            "sink `{}` reaches the same database or topic, by another secret or other `properties`",
            printable(first)
        );
        Err(Error::definite(cause).remedy("give both sinks the same secret and `properties`"))
    }

    pub fn set_adopting(&self, target: &str, networks: BTreeSet<String>) {
        self.adopting.lock().insert(target.into(), networks);
    }

    pub fn adopting(&self, target: &str) -> BTreeSet<String> {
        self.adopting
            .lock()
            .get(target)
            .cloned()
            .unwrap_or_default()
    }
}
