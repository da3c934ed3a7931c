//! How much of what a retired feed was given is in the past of the server that is there now.
//!
//! A failover or a restore can take the last blocks from the source. graph-node then indexes them
//! again, perhaps on another fork, and counts no reorg. The numbers of transactions and the places in
//! the log are used again too, so none of the three shows where the two histories parted.
//!
//! graphtap therefore notes each head in the source itself, at most once a second. A note is in a copy
//! only if the state that it describes is, and whatever the copy wrote later has a higher transaction.
//!
//! | The server | Has |
//! |---|---|
//! | Is the one that the feed was read from, or is at the feed's head | All |
//! | Has that one's note of the feed's state, or of a later one | All |
//! | Left that one's timeline after the feed's place in the log | All, though the last note did not reach it |
//! | Has only an earlier note, of that one or of an earlier run on its timeline | What came up to the note |
//! | Has none | No one knows what |

use std::collections::BTreeMap;

use crate::checkpoint::{ReadFrom, RetiredFeed};
use crate::model::{Block, Deployment, FeedId, Result};
use crate::plan::FeedMapping;
use crate::sink::Capabilities;
use crate::source::{HeadNote, ServerHistory, Source, SourceState};

/// A feed may hold blocks that the server never had.
#[derive(Clone, Copy)]
pub struct Parting {
    /// The last state that the two are known to share.
    pub after: Option<HeadNote>,
}

impl Parting {
    /// A block that the source has not replaced, if it has had no revert since.
    pub fn shared_block(&self, reorgs: i32) -> Option<Block> {
        let at = self.after?.at;
        (at.reorgs == reorgs).then_some(at.block)
    }
}

/// Whether a reload leaves something of the old blocks in the sink: events, or pruned versions.
pub fn keeps_old_blocks(capabilities: Capabilities, mapping: &FeedMapping) -> bool {
    capabilities.keeps_events || mapping.keeps_pruned_versions()
}

/// For those of the deployment's feeds that its server may have parted from.
pub async fn partings(
    feeds: &[RetiredFeed],
    deployment: &Deployment,
    state: &SourceState,
    source: &dyn Source,
) -> Result<BTreeMap<FeedId, Parting>> {
    let own = feeds.iter().filter(|old| old.deployment == deployment.key);
    let moved = own.filter_map(|old| Some((old, old.read_from.as_ref()?)));
    let moved = Vec::from_iter(
        moved.filter(|(old, from)| from.server != state.server() || is_from_dump(old, state)),
    );
    if moved.is_empty() {
        return Ok(BTreeMap::new());
    }
    let timelines = (moved.iter()).any(|(_, from)| from.server.timeline < state.timeline);
    let history = source.history(deployment, timelines).await?;
    let partings = moved.into_iter().filter_map(|(old, from)| {
        Some((old.feed.id.clone(), parting(old, from, state, &history)?))
    });
    Ok(partings.collect())
}

/// Whether a checkpoint that the source keeps may have gone back with it. The sink may then have been
/// sent any number of blocks that it does not record.
pub fn may_be_rolled_back(old: &RetiredFeed, state: &SourceState) -> bool {
    let from = old.read_from.as_ref();
    from.is_some_and(|from| from.server.timeline != state.timeline) || is_from_dump(old, state)
}

fn is_from_dump(old: &RetiredFeed, state: &SourceState) -> bool {
    (old.written_by).is_some_and(|it| it.table_oid != state.head_write.table_oid)
}

fn parting(
    old: &RetiredFeed,
    from: &ReadFrom,
    state: &SourceState,
    history: &ServerHistory,
) -> Option<Parting> {
    let sent = old.feed.sent.as_ref().and_then(|sent| sent.reorgs);
    let reorgs = sent.max(old.exact_at.map(|at| at.reorgs))?;
    if from.head.is_some() && (&from.head, reorgs) == (&state.head, state.reorgs) {
        return None;
    }
    let notes = history.notes.iter().copied().filter(|note| {
        note.server.timeline == from.server.timeline
            && (old.written_by).is_none_or(|it| it.table_oid == note.written_by.table_oid)
    });
    let started = |note: &HeadNote| note.server.postmaster_start;
    let (earlier, later): (Vec<_>, Vec<_>) =
        notes.partition(|note| started(note) <= from.server.postmaster_start);
    let after = earlier.into_iter().max_by_key(started);
    let is_noted = after.zip(old.written_by).is_some_and(|(note, write)| {
        note.at.reorgs >= reorgs && !note.written_by.xid.precedes(write.xid)
    });
    // A later run on the timeline may have been a restored copy, which used its places again.
    let is_in_log = later.is_empty()
        && !is_from_dump(old, state)
        && history.timelines.iter().any(|(timeline, end)| {
            *timeline == from.server.timeline && from.before.is_some_and(|lsn| lsn <= *end)
        });
    (!is_noted && !is_in_log).then_some(Parting { after })
}
