//! Decides, key by key, whether the sink's row is what the source says.

use std::collections::HashSet;

use super::finding::Differences;
use crate::model::{Block, BlockRange};
use crate::sink::inspect::{RowStatus, RowSummary};

/// Bounds the keys that are remembered between attempts. Reorgs explain far fewer.
const REMEMBERED_BYTES: usize = 8 << 20;

/// Which of the sink's rows may be versions that the source has pruned.
#[derive(Debug, Clone, Copy)]
pub enum Pruned {
    Nothing,
    /// Those whose block range ends by this block.
    ClosedBy(Block),
    /// The rows have no block range. Vids rise with blocks, so those from this one on are too recent.
    Before {
        vid: Option<i64>,
    },
}

pub struct Tally {
    pruned: Pruned,
    pub differences: Differences,
    /// The keys that differ, unless they are too many.
    pub keys: Option<HashSet<Vec<u8>>>,
    key_bytes: usize,
    /// How many rows could not be compared.
    pub unchecked: u64,
}

impl Tally {
    pub fn new(pruned: Pruned) -> Self {
        Self {
            pruned,
            differences: Differences::default(),
            keys: Some(HashSet::new()),
            key_bytes: 0,
            unchecked: 0,
        }
    }

    pub fn add(&mut self, stored: Option<RowSummary>, expected: Option<RowSummary>) {
        let stored = stored.filter(|stored| stored.status != RowStatus::Removed);
        let (kind, row) = match (stored, expected) {
            (None, None) => return,
            (Some(stored), expected) if stored.status == RowStatus::Unknown => {
                self.unchecked += u64::from(expected.is_some());
                return;
            }
            (None, Some(expected)) if expected.status == RowStatus::Optional => return,
            (None, Some(expected)) => (&mut self.differences.missing, expected),
            (Some(stored), Some(expected)) if stored.fingerprint == expected.fingerprint => return,
            (Some(_), Some(expected)) => (&mut self.differences.changed, expected),
            (Some(stored), None) if stored.status == RowStatus::Foreign => {
                (&mut self.differences.foreign, stored)
            }
            (Some(stored), None) if self.pruned.may_hold(&stored) => {
                self.unchecked += u64::from(matches!(self.pruned, Pruned::Before { .. }));
                return;
            }
            (Some(stored), None) => (&mut self.differences.extra, stored),
        };
        kind.add(row.label);
        self.key_bytes += row.key.len() + size_of::<Vec<u8>>();
        match &mut self.keys {
            Some(keys) if self.key_bytes <= REMEMBERED_BYTES => drop(keys.insert(row.key)),
            keys => *keys = None,
        }
    }
}

impl Pruned {
    fn may_hold(self, row: &RowSummary) -> bool {
        let text = row.block_range.as_deref();
        match self {
            Self::Nothing => false,
            Self::ClosedBy(block) => text
                .and_then(BlockRange::parse)
                .is_some_and(|range| range.closed_by(block)),
            Self::Before { vid: recent } => {
                let vid = text.and_then(|text| text.parse::<i64>().ok());
                vid.zip(recent).is_none_or(|(vid, recent)| vid < recent)
            }
        }
    }
}
