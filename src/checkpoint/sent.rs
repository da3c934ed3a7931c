//! How much of a feed has been sent to a sink that must get no block twice.

use crate::model::{Block, ChainVersion, DeploymentKey};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Sent {
    /// The deployment that `reorgs` and `copied` are of.
    pub deployment: DeploymentKey,
    /// Every change up to this block.
    pub block: Block,
    /// The reverts up to this count have been undone in the sink. `None` after a truncate, when the
    /// deployment is as good as a new one.
    pub reorgs: Option<i32>,
    /// What unfinished copies sent beyond `block`: each one's own block, and its last vid.
    pub copied: Vec<(Block, i64)>,
}

impl Sent {
    pub fn through(deployment: &DeploymentKey, at: ChainVersion) -> Self {
        Self {
            deployment: deployment.clone(),
            block: at.block,
            reorgs: Some(at.reorgs),
            copied: Vec::new(),
        }
    }

    /// Whether it includes what `block` did to the version `vid`.
    pub fn has(&self, block: Block, vid: i64) -> bool {
        let copied = |(through, last): &(Block, i64)| block <= *through && vid <= *last;
        block <= self.block || self.copied.iter().any(copied)
    }

    /// The last block of which anything has been sent.
    pub fn reach(&self) -> Block {
        let copied = self.copied.iter().map(|(through, _)| *through);
        copied.fold(self.block, Block::max)
    }

    pub fn add_blocks(&mut self, through: Block) {
        self.block = self.block.max(through);
        self.copied.retain(|(block, _)| *block > through);
    }

    /// A copy as of `block` has sent the versions up to `vid`.
    pub fn add_copy(&mut self, block: Block, vid: i64) {
        if !self.has(block, vid) {
            (self.copied).retain(|(through, last)| *through > block || *last > vid);
            self.copied.push((block, vid));
        }
    }

    /// The stream, which held `from`, has undone its own blocks after `to`. If later ones had been
    /// sent, those are not undone, and so the count stays behind.
    pub fn revert(&mut self, from: ChainVersion, to: ChainVersion) {
        if self.reorgs == Some(from.reorgs) && self.reach() <= from.block.max(to.block) {
            self.reorgs = Some(to.reorgs);
        }
        self.block = self.block.min(to.block);
        for (through, _) in &mut self.copied {
            *through = to.block.min(*through);
        }
    }
}
