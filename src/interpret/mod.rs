//! Row changes in, entity changes out. No I/O and no clock.
//!
//! Whatever happens to a version leaves a [`VersionEvent`]: it opens or closes at a block, or a revert
//! undoes its opening or its closing. Sorted, the marks of one entity at one block lie side by side,
//! so [`EntityDeltas`] pairs them in one pass and in block order, however large the transaction. The log
//! (through a [`Recorder`]) and the tables (through [`Version::events_within`]) give the same marks
//! for the same blocks, which is why a sink can be fed from either.

mod mark;
mod recorder;
mod steps;
mod verdict;

pub use mark::{Kind, Version, VersionEvent};
pub use recorder::{DeploymentTransaction, Recorder, ReloadReason, Transaction};
pub use steps::{EntityChange, EntityDelta, EntityDeltas};
pub use verdict::HeadMove;
