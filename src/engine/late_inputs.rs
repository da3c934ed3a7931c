//! A subgraph's queries share the block of their `start_at: latest`, which a revert below it lowers.
//! A load that began after such a revert, but before the serving stream came to it, has the old block.
//! It would lack rows that the other queries have, or that its own had, so it begins again.

use super::feeds::Member;
use super::reconcile::Invalid;
use super::streams::StreamSet;

/// Each with the index of its load.
pub fn late_inputs(streams: &StreamSet) -> Vec<(usize, Invalid)> {
    let start_of = |member: &Member| member.record.after.filter(|_| member.record.is_input());
    let loads = (streams.running.iter().enumerate()).filter(|(_, stream)| !stream.serves());
    let late = loads.filter_map(|(index, load)| {
        let serving = &streams.running[streams.predecessor(load)?];
        let start = serving.feeds.iter().filter_map(start_of).min()?;
        let input = load.feeds.iter().find(|it| start_of(it) > Some(start))?;
        Some((index, Invalid::Feed(input.record.id.clone())))
    });
    late.collect()
}
