//! Finds the keys that release 0.1 may have left wrong in a topic.

use std::collections::BTreeSet;
use std::ops::ControlFlow;

use super::cluster::Cluster;
use super::format::{partition_of, row_in_json};
use super::records;
use crate::model::{CHAIN_COLUMN, Column, Result, Scalar};
use crate::sink::Feed;
use crate::sink::protocol::events::read_back::text_in;

/// Why the topic must be reloaded, if it must. This reads all of it.
pub fn reason_to_reload(
    cluster: &Cluster,
    feed: &Feed,
    partitions: i32,
) -> Result<Option<&'static str>> {
    if has_ambiguous_keys(cluster, feed)? {
        return Ok(Some("it has keys that could stand for several rows"));
    }
    let moved = has_moved_keys(cluster, feed, partitions)?;
    Ok(moved.then_some("it has gained partitions, which moves keys"))
}

fn has_moved_keys(cluster: &Cluster, feed: &Feed, partitions: i32) -> Result<bool> {
    let mut moved = false;
    if partitions > 1 {
        records::scan(cluster, &feed.target, &mut |record| {
            moved =
                record.feed().is_some() && record.partition != partition_of(record.key, partitions);
            Ok(if moved {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            })
        })?;
    }
    Ok(moved)
}

/// Whether release 0.1 left a row under a key that [`key_text`](crate::model::Row::key_text) now
/// spells otherwise, or that could hide such a row.
fn has_ambiguous_keys(cluster: &Cluster, feed: &Feed) -> Result<bool> {
    /// Past this many keys, whether they were deleted later is no longer tracked.
    const ENOUGH: usize = 10_000;
    let columns = Vec::from_iter(
        feed.shape
            .key
            .iter()
            .filter_map(|&n| feed.shape.columns.get(n)),
    );
    if columns.len() < 2 || feed.shape.key.contains(&feed.shape.gid()) {
        return Ok(false);
    }
    let is_plain =
        |column: &Column| column.name == CHAIN_COLUMN && !feed.deployment.network.contains(':');
    let texts = columns
        .iter()
        .filter(|column| column.ty.scalar == Scalar::Text && !is_plain(column));
    let (texts, mut live) = (texts.count(), BTreeSet::new());
    records::scan(cluster, &feed.target, &mut |record| {
        live.remove(record.key);
        if let (Some(_), Some(value)) = (record.feed(), record.live_value()) {
            let (row, parts) = (row_in_json(value).0, record.key.split(|byte| *byte == b':'));
            let is_empty = |column: &&Column| text_in(&row, &column.name).as_deref() == Some("");
            if texts > 1 && parts.clone().count() > columns.len()
                || parts.clone().any(<[u8]>::is_empty) && columns.iter().any(is_empty)
                || columns.iter().any(|column| column.ty.list)
            {
                live.insert(record.key.to_vec());
            }
        }
        Ok(if live.len() < ENOUGH {
            ControlFlow::Continue(())
        } else {
            ControlFlow::Break(())
        })
    })?;
    Ok(!live.is_empty())
}
