use crate::model::{Block, Cause, EventId};

/// An [`EventId::version`].
#[derive(Debug, Clone, Copy)]
pub struct Version(pub u128);

impl Version {
    pub fn of(id: &EventId) -> Self {
        Self(id.version())
    }

    /// The lowest of its epoch.
    pub fn of_load(epoch: u32) -> Self {
        Self::of(&EventId::of_load(epoch, 0, 0))
    }

    pub fn of_block(epoch: u32, reverts: u32, block: Block) -> Self {
        Self::of(&EventId {
            undone: reverts,
            cause: Cause::Block,
            ..EventId::of_load(epoch, block, 0)
        })
    }

    /// Loses to this version, and to no earlier one.
    pub fn just_below(self) -> Self {
        Self(self.0.saturating_sub(1))
    }
}
