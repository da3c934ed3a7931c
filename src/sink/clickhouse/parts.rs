//! Tells from the names of a table's parts whether it has lost or changed rows.
//!
//! A part is named `PARTITION_FIRST_LAST_LEVEL[_MUTATION]`. ClickHouse numbers inserts and mutations
//! in rising order, and a merged part spans the numbers of those it replaces. So under inserts and
//! merges alone, the numbers that a partition's parts span stay spanned, and the highest mutation stays
//! the same. A merge can also span a part that was dropped, and then no name shows the loss.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::server::{Server, TIMEOUT};
use crate::model::Result;
use crate::sink::protocol::upsert::{Contents, Damage};

/// The names of the fields are stored.
#[derive(Default, Clone, Serialize, Deserialize)]
#[serde(default)]
pub struct Parts {
    /// For each partition, the first and last number of each unbroken run of its parts, in order.
    runs: BTreeMap<String, Vec<(u64, u64)>>,
    mutation: u64,
}

impl Parts {
    /// Reads the first row of each part, since `system.parts` takes a privilege.
    pub async fn of(server: &Server, tables: &[&str]) -> Result<Vec<Self>> {
        let selects = tables.iter().enumerate().map(|(index, table)| {
            let table = server.qualify(table);
            format!("SELECT toUInt64({index}) AS n, splitByChar('_', _part) AS part FROM {table} WHERE _part_offset = 0")
        });
        let sql = format!(
            "SELECT n, part[1], toUInt64(part[2]) AS first, toUInt64(part[3]), toUInt64OrZero(part[5]) \
             FROM ({}) ORDER BY first SETTINGS apply_deleted_mask = 0",
            Vec::from_iter(selects).join(" UNION ALL ")
        );
        let mut all = vec![Self::default(); tables.len()];
        let rows = server.fetch::<(u64, String, u64, u64, u64)>(TIMEOUT, &sql);
        for (index, partition, first, last, mutation) in rows.await? {
            if let Some(parts) = all.get_mut(index as usize) {
                let runs = parts.runs.entry(partition).or_default();
                match runs.last_mut().filter(|run| first <= run.1 + 1) {
                    Some(run) => run.1 = run.1.max(last),
                    None => runs.push((first, last)),
                }
                parts.mutation = parts.mutation.max(mutation);
            }
        }
        Ok(all)
    }
}

impl Contents for Parts {
    fn is_empty(&self) -> bool {
        self.runs.is_empty()
    }

    fn damage_since(&self, earlier: &Self) -> Option<Damage> {
        let (mut all_remain, mut any_remains) = (true, false);
        for (partition, runs) in &earlier.runs {
            let now = self.runs.get(partition).map_or(&[][..], Vec::as_slice);
            for (first, last) in runs {
                let next = now.get(now.partition_point(|run| run.1 < *first));
                all_remain &= next.is_some_and(|run| run.0 <= *first && run.1 >= *last);
                any_remains |= next.is_some_and(|run| run.0 <= *last);
            }
        }
        if earlier.is_empty() || all_remain && self.mutation <= earlier.mutation {
            return None;
        }
        Some(if any_remains {
            Damage::SomeRows
        } else {
            Damage::AllRows
        })
    }
}
