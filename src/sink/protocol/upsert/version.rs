use crate::model::{Block, Cause, EventId};

/// From the top: 32 bits of epoch, 32 of revert count, and 64 of block. Tables store it, so the
/// layout must never change.
#[derive(Debug, Clone, Copy)]
pub struct Version(pub u128);

impl Version {
    pub fn of(id: &EventId) -> Self {
        match id.cause {
            Cause::Load => Self::of_load(id.epoch),
            Cause::Block | Cause::Revert => Self::of_block(id.epoch, id.undone, id.block),
        }
    }

    /// The lowest of its epoch.
    pub fn of_load(epoch: u32) -> Self {
        Self(u128::from(epoch) << 96)
    }

    pub fn of_block(epoch: u32, reverts: u32, block: Block) -> Self {
        let block = (i64::from(block) + (1 << 32)) as u128;
        Self(Self::of_load(epoch).0 | u128::from(reverts) << 64 | block)
    }

    /// Loses to this version, and to no earlier one.
    pub fn just_below(self) -> Self {
        Self(self.0.saturating_sub(1))
    }
}
