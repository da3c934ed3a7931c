//! Refuses feeds that could not be kept exact. Feeds that a sink already holds go on, since refusing
//! them would mend nothing.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::bind::Binding;
use super::feed_mapping::FeedMapping;
use crate::checkpoint::Checkpoint;
use crate::model::{Error, printable};

/// For a subgraph that prunes. A reload must remove the versions that a reorg took and keep those
/// that pruning took, and only a row's block range says which it is.
pub fn check_pruned_history(binding: &Binding, checkpoint: &Checkpoint) -> Vec<Error> {
    let refused = binding.mappings.iter().filter(|mapping| {
        mapping.keeps_pruned_versions()
            && mapping.range_column.is_none()
            && mapping.feed.options.target().is_some()
            && checkpoint
                .all_feeds()
                .all(|feed| feed.id != mapping.feed.id)
    });
    let refusal = |mapping: &Arc<FeedMapping>| {
        Error::definite(format!(
            "{} prunes old versions, and without `block_range` a reload of the history in `{}` \
             could not tell those from versions that a reorg has removed",
            binding.key.subgraph,
            printable(&mapping.feed.target)
        ))
        .remedy("select `block_range` too, unchanged, under any name")
        .in_sink(&mapping.feed.sink)
    };
    refused.map(refusal).collect()
}

/// Where a target holds one row per key and cannot bring back the one that it replaced, the feeds
/// that share it must never write the same key.
pub fn check_shared_keys<'a>(
    bindings: impl IntoIterator<Item = &'a Binding>,
    checkpoint: &Checkpoint,
) -> Vec<Error> {
    let mut targets: BTreeMap<&str, Vec<(&FeedMapping, bool)>> = BTreeMap::new();
    for mapping in bindings.into_iter().flat_map(|binding| &binding.mappings) {
        let feed = &mapping.feed;
        if feed.keys_overlap && feed.options.needs_distinct_keys() {
            let is_new = !checkpoint
                .all_feeds()
                .any(|stored| mapping.is_loaded_as(stored));
            targets
                .entry(&feed.target)
                .or_default()
                .push((mapping, is_new));
        }
    }
    let collision = |feeds: &Vec<(&FeedMapping, bool)>| {
        feeds.iter().enumerate().find_map(|(index, (b, b_is_new))| {
            let mut earlier = feeds[..index].iter();
            let (a, _) =
                earlier.find(|(a, a_is_new)| (*a_is_new || *b_is_new) && a.may_collide(b))?;
            Some(describe_collision(a, b))
        })
    };
    targets.values().filter_map(collision).collect()
}

fn describe_collision(a: &FeedMapping, b: &FeedMapping) -> Error {
    Error::definite(format!(
        "the sinks `{}` and `{}` could write the same key to `{}`, and a delete by one would then \
         remove the other's row",
        printable(&a.feed.sink),
        printable(&b.feed.sink),
        printable(&a.feed.target),
    ))
    .remedy("add `_gs_gid` to one `primary_key`, or to both a column that is a different constant in each")
}
