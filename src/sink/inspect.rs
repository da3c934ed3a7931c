//! Reading a sink back, for `graphtap verify`.

use std::sync::Arc;

use async_trait::async_trait;

use super::Feed;
use crate::checkpoint::Checkpoint;
use crate::compare::{Entry, Side};
use crate::model::{Block, Change, Result};

/// A sink that can say what it holds. Nothing here changes its data or fences the writer.
///
/// Rows are compared by their [`Print`]s, which the sink makes both for the rows that it has and
/// for those that it should have. So only the sink need know how it stores a value.
#[async_trait]
pub trait Inspect: Send {
    /// The feed's rows, and the checkpoint that they are exact at.
    async fn rows(&mut self, scope: &Scope) -> Result<Reading<Rows>>;

    /// The prints that the last call of `rows` would have found, had these been written.
    async fn expect(&mut self, scope: &Scope, changes: Vec<Change>) -> Result<Vec<Print>>;

    /// For a feed that copies a table as it is: one [`digest_of`](crate::database::digest_of) per range
    /// of the scope, without the versions that closed by `pruned`. No content means no digests.
    async fn digests(&mut self, _scope: &Scope, _pruned: Block) -> Result<Reading<Vec<String>>> {
        Ok(Reading {
            checkpoint: None,
            content: None,
        })
    }
}

/// What to read.
#[derive(Clone)]
pub struct Scope {
    pub feed: Arc<Feed>,
    /// Columns that cannot be computed again, which prints leave out.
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
pub struct Print {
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
    pub standing: Standing,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Standing {
    #[default]
    Ours,
    /// The key has no row.
    Removed,
    /// Nothing can be said of the key, as when another feed has rightly taken it.
    Unknown,
    /// No pipeline wrote the row, and it has no business there.
    Foreign,
    /// Of an expected row: the sink need not have it.
    Optional,
}

/// Any number of prints.
#[derive(Default)]
pub struct Rows(Side);

impl Rows {
    pub fn push(&mut self, print: &Print) -> Result<()> {
        let standing = [print.standing as u8];
        let fields = [
            Some(&standing[..]),
            Some(print.label.as_bytes()),
            Some(&print.fingerprint),
            print.block_range.as_ref().map(String::as_bytes),
        ];
        let rank = (print.rank ^ i128::MIN).to_be_bytes();
        self.0.push(&print.key, &rank, fields).map(drop)
    }

    /// Calls `visit` once for every key that either has. The prints lack `key` and `rank`.
    pub fn join(
        self,
        other: Self,
        mut visit: impl FnMut(Option<Print>, Option<Print>),
    ) -> Result<()> {
        self.0.join(other.0, |left, right| {
            visit(left.map(unpack), right.map(unpack));
            Ok(())
        })
    }
}

fn unpack(entry: Entry) -> Print {
    use Standing::{Foreign, Optional, Ours, Removed, Unknown};
    let text = |index| Some(String::from_utf8_lossy(entry.field(index)?).into_owned());
    let stored = |standing: &Standing| entry.field(0) == Some(&[*standing as u8]);
    Print {
        standing: [Removed, Unknown, Foreign, Optional]
            .into_iter()
            .find(stored)
            .unwrap_or(Ours),
        label: text(1).unwrap_or_default(),
        fingerprint: entry.field(2).unwrap_or_default().into(),
        block_range: text(3),
        ..Print::default()
    }
}
