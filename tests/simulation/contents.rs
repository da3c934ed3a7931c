//! What a model sink holds.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use graphtap::checkpoint::Checkpoint;
use graphtap::model::{Change, EventId, FeedId, Op, Row, Value};
use graphtap::sink::{Feed, Keep, Load};

/// A row's values as text, in order, without those that are NULL or graphtap's own.
pub type Line = Vec<String>;

pub fn line(feed: &Feed, row: &Row) -> Line {
    let columns = feed.shape.columns[..feed.shape.gid()].iter().enumerate();
    let columns = columns.filter(|(_, column)| column.name != "_gs_chain");
    let values = columns.filter_map(|(index, column)| {
        let (field, mut text) = (row.field(index)?, String::new());
        let value = Value::decode(column.ty, Some(field)).unwrap();
        value.write_text(&mut text).unwrap();
        Some(text)
    });
    values.collect()
}

/// The last change to one key.
#[derive(Clone, Default)]
pub struct Entry {
    version: u128,
    /// `None` after a delete.
    row: Option<(Arc<Feed>, Row)>,
}

impl Entry {
    fn is_kept(&self, keep: Keep) -> bool {
        self.row.as_ref().is_some_and(|(_, row)| keep.holds(row))
    }
}

/// By feed and `_gs_gid`.
pub type Rows = BTreeMap<FeedId, Arc<BTreeMap<Vec<u8>, Entry>>>;

#[derive(Clone, Default)]
pub struct Contents {
    pub checkpoint: Checkpoint,
    pub rows: Rows,
    pub staged: Rows,
    /// The feeds whose loads have replaced their rows ahead of their end.
    pub merged: BTreeSet<FeedId>,
    /// How often each target was dropped.
    pub drops: BTreeMap<String, u32>,
}

/// With `highest_wins`, a change of a lower version than the key's last is ignored.
pub fn apply(rows: &mut Rows, feed: &Arc<Feed>, change: &Change, highest_wins: bool) {
    let key = change.row.field(feed.shape.gid()).unwrap().to_vec();
    let rows = Arc::make_mut(rows.entry(feed.id.clone()).or_default());
    let (entry, version) = (rows.entry(key).or_default(), change.id.version());
    if !highest_wins || version >= entry.version {
        let row = (change.op != Op::Delete).then(|| (feed.clone(), change.row.clone()));
        *entry = Entry { version, row };
    }
}

impl Contents {
    pub fn rows_of(&self, feed: &FeedId) -> impl Iterator<Item = &(Arc<Feed>, Row)> {
        let entries = self.rows.get(feed).into_iter().flat_map(|it| it.values());
        entries.filter_map(|entry| entry.row.as_ref())
    }

    pub fn lines(&self, feed: &FeedId) -> Vec<Line> {
        Vec::from_iter(self.rows_of(feed).map(|(feed, row)| line(feed, row)))
    }

    /// Lets a staged load replace the feed's rows.
    pub fn merge(&mut self, feed: &FeedId, keep: Keep) {
        let staged = self.staged.remove(feed).unwrap_or_default();
        let rows = Arc::make_mut(self.rows.entry(feed.clone()).or_default());
        rows.retain(|_, entry| entry.is_kept(keep));
        rows.extend(Arc::unwrap_or_clone(staged));
        self.merged.insert(feed.clone());
    }

    /// Deletes the feed's rows from before a load.
    pub fn sweep(&mut self, feed: &FeedId, load: &Load, keep: Keep) {
        let version = EventId::of_load(load.epoch, load.block, 0).version();
        for entry in Arc::make_mut(self.rows.entry(feed.clone()).or_default()).values_mut() {
            if entry.version < version && !entry.is_kept(keep) {
                *entry = Entry { version, row: None };
            }
        }
    }

    pub fn forget_load(&mut self, feed: &FeedId) {
        self.staged.remove(feed);
        self.merged.remove(feed);
    }
}
