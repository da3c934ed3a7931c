//! The protocol for a database with transactions. One transaction, from commit to commit, holds the
//! rows, the checkpoint and the progress, so every change is applied exactly once.
//!
//! **Fencing.** A [`Fence`] is stored beside the checkpoint. A claim gives it a value that it never
//! had, and a commit succeeds only if it finds the value that this writer left. That shuts out an
//! earlier writer, and also this one if a crash took back its last commits. No lock need outlive a
//! transaction, so a pooler may come between.
//!
//! **Changes to a table.** A table is examined before its first write, and watched from then on: no
//! commit succeeds if it has changed, and the next connection examines it again. A [`Baseline`] in
//! the feed's [`Registration`] shows what happened while nobody watched.
//!
//! **Loads.** The first load of a new table goes straight into it. Any other goes into a staging
//! table and is then merged, so readers see the old rows or the new. See [`LoadPath`]. `background`
//! says how a large load ends without holding up the other tables.
//!
//! **Round trips.** Each step is taken for many feeds at once: first all that must be read, in one
//! request, and then the changes, which are not waited for.
//!
//! A database implements [`Bookkeeping`], [`Tables`] and [`ReadBack`], and is wrapped in
//! [`TableSink`]. Its DDL may commit implicitly: DDL comes only when no change of a block is
//! uncommitted, and a step that is cut short is repeated or its load started again.

mod background;
mod copied_keys;
mod description;
pub mod errors;
mod load;
mod misfits;
mod progress;
mod reader;
mod registration;
mod setup;
mod sink;
mod store;
mod target;

pub use description::{Dialect, Key, Overrides, SqlType, Table, TableColumn};
pub use progress::Progress;
pub use registration::{Baseline, LoadPath, Registration, RunningLoad};
pub use sink::{CAPABILITIES, TableSink};
pub use store::{Alteration, Bookkeeping, Commit, Fence, Loan, ReadBack, Tables};
pub use target::{RowSet, Target, names, place, place_of_all};
