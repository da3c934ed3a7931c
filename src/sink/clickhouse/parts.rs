//! Tells from the names of a table's parts whether it has lost or changed rows.
//!
//! A part is named `PARTITION_FIRST_LAST_LEVEL[_MUTATION]`. ClickHouse numbers inserts and mutations
//! in rising order, and a merged part spans the numbers of those it replaces. So under inserts and
//! merges alone, a partition's span of numbers only grows, as does the count that its parts cover,
//! and the highest mutation stays the same.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::server::{Server, TIMEOUT};
use crate::model::Result;
use crate::sink::protocol::upsert::{Contents, Damage};

/// The names of the fields are stored.
#[derive(Default, Clone, Serialize, Deserialize)]
pub struct Parts {
    /// The first and last insert of each partition.
    spans: BTreeMap<String, (u64, u64)>,
    /// How many numbers its parts span in all.
    covered: u64,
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
            "SELECT n, part[1] AS id, min(toUInt64(part[2])), max(toUInt64(part[3])), \
             max(toUInt64OrZero(part[5])), toUInt64(sum(toUInt64(part[3]) - toUInt64(part[2]) + 1)) FROM ({}) GROUP BY n, id SETTINGS apply_deleted_mask = 0",
            Vec::from_iter(selects).join(" UNION ALL ")
        );
        let mut all = vec![Self::default(); tables.len()];
        let rows = server.fetch::<(u64, String, u64, u64, u64, u64)>(TIMEOUT, &sql);
        for (index, partition, first, last, mutation, covered) in rows.await? {
            if let Some(parts) = all.get_mut(index as usize) {
                parts.spans.insert(partition, (first, last));
                parts.covered += covered;
                parts.mutation = parts.mutation.max(mutation);
            }
        }
        Ok(all)
    }
}

impl Contents for Parts {
    fn is_empty(&self) -> bool {
        self.spans.is_empty()
    }

    fn damage_since(&self, earlier: &Self) -> Option<Damage> {
        let (mut all_remain, mut any_remains) = (self.covered >= earlier.covered, false);
        for (partition, (first, last)) in &earlier.spans {
            let now = self.spans.get(partition);
            all_remain &= now.is_some_and(|now| now.0 <= *first && now.1 >= *last);
            any_remains |= now.is_some_and(|now| now.0 <= *last);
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
