//! Under `start_at: latest`, a sink whose events each make something happen only goes forward: a
//! reload repeats no block and removes no row.
//!
//! Such a load waits until the deployment has every block that was sent, and begins at the last of
//! them. So it has nothing to copy, and replays whole blocks. Only where pruning has passed that
//! block does it copy the versions that began since. Its record's [`Sent`] says what to leave out,
//! and outlives a truncate and a load that is given up.

use crate::checkpoint::{FeedRecord, Phase, ReadFrom, RetiredFeed, Sent, StreamRecord};
use crate::model::{Block, DeploymentKey, Position};
use crate::plan::{Binding, FeedMapping};
use crate::sink::Capabilities;

pub fn goes_forward(capabilities: Capabilities, mapping: &FeedMapping) -> bool {
    // A query needs every row of its inputs again. Its result goes forward in their place.
    capabilities.only_forward && mapping.start_at_latest && !mapping.feed.is_input()
}

/// How far a feed that goes forward has come.
pub struct Progress {
    /// As in a [`FeedRecord`].
    pub after: Option<Block>,
    pub sent: Sent,
}

impl Progress {
    /// `None` if the feed begins anew, since nothing of that network has been sent.
    pub fn of(old: &RetiredFeed, new: &DeploymentKey) -> Option<Self> {
        let sent = sent(old).filter(|sent| sent.deployment.network == new.network)?;
        let after = old.feed.after;
        Some(Self { after, sent })
    }

    /// For a feed that begins at this position.
    pub fn none(deployment: &DeploymentKey, at: &Position) -> Self {
        Self {
            after: Some(at.blocks.delivered),
            sent: Sent::through(deployment, at.delivered()),
        }
    }

    /// Whether the deployment's vids and count of reverts are those that it knows.
    fn is_of(&self, deployment: &DeploymentKey) -> bool {
        self.sent.deployment == *deployment && self.sent.reorgs.is_some()
    }

    /// Whether a revert that the sink never got may have replaced rows that it did get. An earlier
    /// revert may have sent it rows from before its first block.
    pub fn misses_revert(&self, deployment: &DeploymentKey, reorgs: i32) -> bool {
        self.is_of(deployment) && self.sent.reorgs != Some(reorgs)
    }

    /// Whether a part of a copy was sent that cannot be told from the rest in this deployment.
    pub fn loses_copy(&self, deployment: &DeploymentKey) -> bool {
        !self.is_of(deployment) && !self.sent.copied.is_empty()
    }

    /// The same for a load that begins at this position, once the gate has agreed.
    pub fn go_on(mut self, deployment: &DeploymentKey, at: &Position) -> Self {
        if !self.is_of(deployment) {
            // The sink knows none of the earlier versions by their new vids.
            self.after = Some(self.sent.block);
            self.sent.copied.clear();
        }
        (self.sent.deployment, self.sent.reorgs) = (deployment.clone(), Some(at.wal.reorgs));
        self
    }
}

fn sent(old: &RetiredFeed) -> Option<Sent> {
    let served = || Some(Sent::through(&old.deployment, old.exact_at?));
    old.feed.sent.clone().or_else(served)
}

/// The block that a load must wait for, as after a truncate or when `confirmations` is raised.
pub fn block_to_reach(
    retired: &[RetiredFeed],
    binding: &Binding,
    capabilities: Capabilities,
) -> Option<Block> {
    let forward = (binding.mappings.iter()).filter(|mapping| goes_forward(capabilities, mapping));
    let sent = forward.filter_map(|mapping| {
        let old = retired.iter().find(|old| old.feed.id == mapping.feed.id)?;
        Some(Progress::of(old, &binding.deployment.key)?.sent.reach())
    });
    sent.max()
}

/// Adds to `old` what a load that is given up has sent of the feed.
pub fn note_abandoned(
    old: &mut RetiredFeed,
    (load, feed): (&StreamRecord, &FeedRecord),
    capabilities: Capabilities,
) {
    let mut sent = feed.sent.clone();
    if capabilities.only_forward && matches!(load.phase, Phase::Replay { .. }) {
        let at = load.position.delivered();
        (sent.get_or_insert_with(|| Sent::through(&load.deployment, at))).add_blocks(at.block);
    }
    if feed.sent.is_some() {
        old.written_by = load.position.written_by;
        old.read_from = Some(ReadFrom::of(&load.position));
    }
    if sent.is_some() {
        (old.feed.after, old.feed.sent) = (feed.after, sent);
    }
}

/// Keeps the block that was sent, before a truncate of `deployment` voids the rest of `old`.
pub fn note_truncated(
    old: &mut RetiredFeed,
    deployment: &DeploymentKey,
    capabilities: Capabilities,
) {
    let sent = sent(old).filter(|sent| capabilities.only_forward && sent.deployment == *deployment);
    if let Some(sent) = sent {
        old.feed.sent = Some(Sent {
            reorgs: None,
            ..sent
        });
    }
}
