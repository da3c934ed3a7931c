//! Tables that are partitioned by a column outside the stream's key, such as a time.
//!
//! Postgres and TimescaleDB make every unique index hold that column, so no index can keep the key
//! itself unique. graphtap does: `reinsert` moves the row that has the same key in another partition.

use super::catalog::{Index, Target};
use crate::database::ident;
use crate::model::{Error, GID_COLUMN, printable};

/// The columns that an upsert's index has besides the target's key.
pub fn extra_columns(target: &Target) -> Vec<String> {
    let (details, key) = (&target.table.details, target.key().unwrap_or_default());
    let extra = |index: &Index| {
        let extra = index.columns.iter().filter(|name| !key.contains(name));
        let extra = Vec::from_iter(extra.cloned());
        let fits = extra.len() + key.len() == index.columns.len()
            && extra
                .iter()
                .all(|name| details.partitioned_by.contains(name));
        (index.arbiter && fits).then_some(extra)
    };
    let candidates = details.indexes.iter().filter_map(extra);
    candidates.min_by_key(Vec::len).unwrap_or_default()
}

pub fn hazards(target: &Target) -> Option<Error> {
    let (table, extra) = (&target.table, extra_columns(target));
    let key = target.key().filter(|_| !extra.is_empty())?;
    let unfed = extra
        .iter()
        .find(|name| target.feed.shape.position(name).is_none());
    let (cause, remedy) = if let Some(name) = unfed {
        (
            format!(
                "it is partitioned by `{name}`, which the stream does not have, so an update would add a row"
            ),
            "partition it by one of the stream's columns".into(),
        )
    } else if target.overlaps() {
        (
            "it is partitioned by a column outside its key, and several feeds may write one key"
                .into(),
            format!("add `{GID_COLUMN}` to its primary key"),
        )
    } else if !key
        .iter()
        .any(|name| table.details.index_starts.contains(name))
    {
        let columns = Vec::from_iter(key.iter().map(|name| ident(name))).join(", ");
        (
            format!("no index starts with ({columns}), so every write would read the whole table"),
            format!("CREATE INDEX ON {} ({columns})", table.name),
        )
    } else {
        return None;
    };
    Some(Error::definite(printable(&cause)).remedy(printable(&remedy)))
}
