//! The versioned upsert protocol, for stores that have no transactions but keep, of the rows with
//! one key, the one with the highest version. A store implements [`UpsertStore`], and
//! [`UpsertSink`] is its sink.
//!
//! | Concern | How it is met |
//! |---|---|
//! | Row versions | A [`Version`] follows from the change alone and rises with each change to a key. So a repeated or late write alters nothing. |
//! | Checkpoints | Written after the rows that they cover. A crash repeats some rows. |
//! | Fencing | A checkpoint is itself a versioned row, and each claim ranks above every write of the claims before it. Nothing is sent once the pipeline's lock may have passed to another process. |
//! | Stale rows | A load writes every row under a new epoch, then tombstones what is still under an older one. The tombstones rank below the load's rows, so they can never hide one. |
//! | Dropped targets | Each checkpoint has a record of what the tables then held. A table that has since lost or changed rows gets a new incarnation. |
//! | Read-back | The rows run ahead of the checkpoint, and a replaced row is gone, so keys that have changed since the checkpoint are not judged. |

mod batches;
mod sink;
mod state;
mod store;
mod version;

pub use sink::{CAPABILITIES, UpsertSink};
pub use store::{Contents, Damage, Observation, Placement, Scan, Sweep, UpsertStore, UpsertTable};
pub use version::Version;
