//! Reading a sink back, for `verify` and before `--adopt`.

use std::sync::Arc;

use async_trait::async_trait;

use super::feed::Feed;
use crate::checkpoint::Checkpoint;
use crate::compare::{Entry, Side};
use crate::model::{Block, Change, Result};

/// A sink that can say what it holds. Nothing here changes its data or fences the writer.
///
/// The sink makes a [`RowSummary`] both of each row that it has and of each that it should have, so
/// only the sink need know how it stores a value.
#[async_trait]
pub trait Inspect: Send {
    /// The feed's rows, and the checkpoint that they are exact at.
    async fn rows(&mut self, scope: &Scope) -> Result<Reading<Rows>>;

    /// The summaries that the last call of `rows` would have found, had these been written.
    async fn expect(&mut self, scope: &Scope, changes: Vec<Change>) -> Result<Vec<RowSummary>>;

    /// For a feed that copies a table as it is: one [`digest_of`](crate::database::digest_of) per range
    /// of the scope, without the versions that closed by `pruned`. No content means no digests.
    async fn digests(&mut self, _scope: &Scope, _pruned: Block) -> Result<Reading<Vec<String>>> {
        Ok(Reading {
            checkpoint: None,
            content: None,
        })
    }

    /// The target's rows that no pipeline wrote, and that a load under `--adopt` would update or
    /// delete. Their keys are what that load matches by, and they need no label or fingerprint.
    /// The feed may never have been prepared.
    async fn foreign_rows(&mut self, _scope: &Scope) -> Result<Rows> {
        Ok(Rows::default())
    }

    /// The target's columns that the feed lacks, if graphtap is known to have made them all.
    async fn former_columns(&mut self, _feed: &Arc<Feed>) -> Result<Option<Vec<String>>> {
        Ok(None)
    }

    /// For each of these rows, the key of the foreign row that it would take over.
    async fn adoption_keys(&mut self, _scope: &Scope, _rows: Vec<Change>) -> Result<Vec<Vec<u8>>> {
        Ok(Vec::new())
    }
}

/// Gathers rows for [`Inspect`], since each call may be a round trip.
#[derive(Default)]
pub struct Gathered {
    changes: Vec<Change>,
    bytes: usize,
}

impl Gathered {
    const BYTES: usize = 6 << 20;

    /// Returns all that it has, once that is enough or there are no more.
    pub fn add(&mut self, more: Option<Vec<Change>>) -> Option<Vec<Change>> {
        let is_last = more.is_none();
        for change in more.into_iter().flatten() {
            self.bytes += change.size();
            self.changes.push(change);
        }
        let is_due = self.bytes >= Self::BYTES || is_last && !self.changes.is_empty();
        is_due.then(|| std::mem::take(self).changes)
    }
}

/// What to read.
#[derive(Clone)]
pub struct Scope {
    pub feed: Arc<Feed>,
    /// Columns that cannot be computed again, which fingerprints leave out.
    pub volatile: Vec<usize>,
    /// For history, the column that has each version's block range.
    pub range_column: Option<usize>,
    /// Set only for a sink that has given digests.
    pub ranges: Option<Ranges>,
}

/// A table, cut into ranges by vid.
#[derive(Clone)]
pub struct Ranges {
    /// Each range's first vid, from `i64::MIN` up.
    pub starts: Vec<i64>,
    /// Indexes into `starts`, in order, of the ranges not yet known to be right.
    pub open: Vec<usize>,
}

pub struct Reading<T> {
    pub checkpoint: Option<Checkpoint>,
    /// `None` if the table or topic does not exist.
    pub content: Option<T>,
}

/// A row, reduced to what a comparison needs.
#[derive(Default)]
pub struct RowSummary {
    /// Equal for rows that replace each other.
    pub key: Vec<u8>,
    /// Among rows with one key, the highest counts. For an expected row it is the vid.
    pub rank: i128,
    /// The key as a person would write it.
    pub label: String,
    /// Equal for equal rows.
    pub fingerprint: Vec<u8>,
    /// The text in the scope's `range_column`.
    pub block_range: Option<String>,
    /// The `_gs_chain` of a row from [`Inspect::foreign_rows`], if it has one.
    pub chain: Option<String>,
    pub status: RowStatus,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum RowStatus {
    /// The feed wrote the row.
    #[default]
    Ours,
    /// The key has no row, as after a tombstone.
    Removed,
    /// The key cannot be compared, as when it has changed since the checkpoint.
    Unknown,
    /// No pipeline wrote the row.
    Foreign,
    /// Of an expected row: the sink need not have it.
    Optional,
}

/// Any number of summaries, on disk if need be.
#[derive(Default)]
pub struct Rows {
    sorted: Side,
    any: bool,
}

impl Rows {
    pub fn push(&mut self, row: &RowSummary) -> Result<()> {
        let status = [row.status as u8];
        let fields = [
            Some(&status[..]),
            Some(row.label.as_bytes()),
            Some(&row.fingerprint),
            row.block_range.as_ref().map(String::as_bytes),
            row.chain.as_ref().map(String::as_bytes),
        ];
        let rank = (row.rank ^ i128::MIN).to_be_bytes();
        self.any = true;
        self.sorted.push(&row.key, &rank, fields).map(drop)
    }

    pub fn is_empty(&self) -> bool {
        !self.any
    }

    /// Calls `visit` once for every key that either has. The summaries lack `rank`.
    pub fn join(
        self,
        other: Self,
        mut visit: impl FnMut(Option<RowSummary>, Option<RowSummary>),
    ) -> Result<()> {
        self.sorted.join(other.sorted, |left, right| {
            visit(left.map(unpack), right.map(unpack));
            Ok(())
        })
    }
}

fn unpack(entry: Entry) -> RowSummary {
    use RowStatus::{Foreign, Optional, Ours, Removed, Unknown};
    let text = |index| Some(String::from_utf8_lossy(entry.field(index)?).into_owned());
    let stored = |status: &RowStatus| entry.field(0) == Some(&[*status as u8]);
    RowSummary {
        key: entry.key().into(),
        rank: 0,
        label: text(1).unwrap_or_default(),
        fingerprint: entry.field(2).unwrap_or_default().into(),
        block_range: text(3),
        chain: text(4),
        status: [Removed, Unknown, Foreign, Optional]
            .into_iter()
            .find(stored)
            .unwrap_or(Ours),
    }
}
