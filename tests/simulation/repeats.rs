//! Judges, apart from the engine's own record, whether a sink that only goes forward got a block twice.

use std::collections::{BTreeMap, BTreeSet};

use graphtap::checkpoint::{Checkpoint, Phase};
use graphtap::model::{Block, Cause, FeedId};

use crate::database::World;
use crate::sink::Event;
use crate::subgraph::{ACCOUNT, Stored};

#[derive(Default)]
pub struct Repeats {
    feeds: BTreeMap<FeedId, Sent>,
    /// Whether some feed has gone on in another deployment, whose earlier blocks differ.
    pub has_switched: bool,
}

#[derive(Default)]
struct Sent {
    epoch: u32,
    deployment: i32,
    reorgs: i32,
    /// The last whole block of earlier epochs, and of all, less what reverts have undone.
    earlier: Block,
    through: Block,
    /// Each with its deployment, and that one's count of reverts at the time.
    copied: BTreeSet<(i32, i32, Stored)>,
}

impl Sent {
    fn revert_until(&mut self, reorgs: i32, targets: &[Block]) {
        for to in targets
            .iter()
            .take(reorgs as usize)
            .skip(self.reorgs as usize)
        {
            (self.earlier, self.through) = (self.earlier.min(*to), self.through.min(*to));
        }
        self.reorgs = reorgs;
    }
}

impl Repeats {
    pub fn check_commit(&mut self, checkpoint: &Checkpoint, events: &[Event], world: &mut World) {
        // A commit may both send reverts and retire their feed.
        for old in &checkpoint.retired {
            let Some(sent) = self.feeds.get_mut(&old.feed.id) else {
                continue;
            };
            let served = old.exact_at.filter(|_| sent.epoch == old.feed.epoch);
            let loaded = old.feed.sent.as_ref();
            let loaded = loaded.filter(|it| it.deployment.id == sent.deployment);
            let subgraph = &world.database.subgraphs[sent.deployment as usize - 1];
            // A truncate takes the count out of the record, but the log was followed up to it.
            let mut truncates = subgraph.truncates.iter().copied();
            let truncate = truncates.find(|reorgs| *reorgs >= sent.reorgs);
            let loaded = loaded.and_then(|it| it.reorgs.or(truncate));
            let reorgs = served.map(|at| at.reorgs).max(loaded);
            if let Some(reorgs) = reorgs.filter(|reorgs| *reorgs > sent.reorgs) {
                sent.revert_until(reorgs, &subgraph.revert_targets);
            }
        }
        let begun = (checkpoint.streams.iter()).filter(|stream| stream.phase != Phase::Wait);
        for (stream, feed) in begun.flat_map(|s| s.feeds.iter().map(move |feed| (s, feed))) {
            let sent = self.feeds.entry(feed.id.clone()).or_default();
            let (id, reorgs) = (stream.deployment.id, stream.position.wal.reorgs);
            let subgraph = &world.database.subgraphs[id as usize - 1];
            let (targets, was_truncated) =
                (subgraph.revert_targets.clone(), subgraph.was_truncated);
            if feed.epoch < sent.epoch {
                continue;
            } else if feed.epoch > sent.epoch {
                if sent.epoch > 0 && sent.deployment == id {
                    world.count(if was_truncated {
                        "forward truncate"
                    } else {
                        "forward reload"
                    });
                }
                self.has_switched |= sent.epoch > 0 && sent.deployment != id;
                (sent.epoch, sent.deployment, sent.reorgs) = (feed.epoch, id, reorgs);
                sent.earlier = sent.through;
            }
            sent.revert_until(reorgs, &targets);
            for (event, _, change) in events.iter().filter(|(_, own, _)| own.id == feed.id) {
                let row = Stored::parse(&change.row, ACCOUNT).unwrap();
                let is_new = match change.id.cause {
                    Cause::Revert => true,
                    Cause::Block => change.id.block > sent.earlier,
                    Cause::Load => {
                        world.count("forward copy");
                        row.upper.unwrap_or(row.lower) > sent.earlier
                            && sent.copied.insert((id, targets.len() as i32, row))
                    }
                };
                assert!(is_new, "{event} repeats {row:?}");
            }
            if !matches!(stream.phase, Phase::Copy(_)) {
                sent.through = sent.through.max(stream.position.blocks.delivered);
            }
        }
        (self.feeds).retain(|id, _| checkpoint.all_feeds().any(|feed| feed.id == *id));
    }
}
