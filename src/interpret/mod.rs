//! Row changes in, entity changes out. No I/O and no clock.
//!
//! Whatever happens to a version is a [`VersionEvent`]: it opens or closes at a block, or a revert
//! undoes its opening or its closing. Sorted, the events of one entity at one block lie side by
//! side, so [`EntityDeltas`] pairs them in one pass and in block order, however large the
//! transaction. The log (through a [`Recorder`]) and the tables (through
//! [`Version::events_within`]) give the same events for the same blocks, which is why a sink can be
//! fed from either.

mod deltas;
mod recorder;
mod transaction;
mod version;

pub use deltas::{EntityChange, EntityDelta, EntityDeltas};
pub use recorder::Recorder;
pub use transaction::{DeploymentTransaction, HeadMove, ReloadReason, Transaction};
pub use version::{Kind, Version, VersionEvent};
