//! The `handler` transform, which has an HTTP endpoint rewrite rows.
//!
//! The engine makes the handler's input, as it would for `SELECT * FROM input`. The calls come last,
//! in a [`Handled`] around the sink, where they can wait and be batched. Which rows exist, and under
//! which keys, is therefore decided without the handler. It is not asked about deletes and may not
//! change a key, so reorgs and reloads are right even if it never answers the same twice.

mod answer;
mod call;
mod handled;
mod layout;
mod options;
mod spool;
mod values;

pub use handled::Handled;
pub use options::Handler;
