//! What the destinations need of the source: which log, and which tables in it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use parking_lot::{Mutex, MutexGuard};

use crate::engine::WalRetention;
use crate::model::{Deployment, Lsn};
use crate::source::Tapped;

type TablesByShard = BTreeMap<String, BTreeSet<Tapped>>;

pub struct Demand {
    retention: Mutex<WalRetention>,
    /// Per destination, once it has said.
    tables: Mutex<Vec<Option<TablesByShard>>>,
}

impl Demand {
    pub fn new(destinations: usize, max_retained_wal: u64) -> Self {
        Self {
            retention: WalRetention::new(destinations, max_retained_wal, Instant::now()).into(),
            tables: vec![None; destinations].into(),
        }
    }

    pub fn retention(&self) -> MutexGuard<'_, WalRetention> {
        self.retention.lock()
    }

    /// How far the shard's slot, now at `confirmed`, may advance in a log that ends at `end`.
    pub fn floor(&self, shard: &str, confirmed: Lsn, end: Lsn) -> Lsn {
        self.retention()
            .floor(shard, confirmed, end, Instant::now())
    }

    pub fn need_tables(&self, destination: usize, tables: &[(Arc<Deployment>, Vec<usize>)]) {
        let mut needed = TablesByShard::new();
        for (deployment, tables) in tables {
            let shard = needed.entry(deployment.key.shard.clone()).or_default();
            shard.extend(Tapped::needed_for(deployment, tables));
        }
        self.tables.lock()[destination] = Some(needed);
    }

    /// The shard's tables that some destination needs, once all have said.
    pub fn tables(&self, shard: &str) -> Option<BTreeSet<Tapped>> {
        let mut tables = BTreeSet::new();
        for needed in self.tables.lock().iter() {
            tables.extend(needed.as_ref()?.get(shard).into_iter().flatten().cloned());
        }
        Some(tables)
    }
}
