//! Keeps the results of joins and aggregates in a destination.
//!
//! ```text
//!  streams ──► input feeds ──► input tables ──► operators ──► result tables ──► result feeds ──► sink
//!          └─► other feeds ───────────────────────────────────────────────────────────────────►
//! ```
//!
//! Each place where a query reads a source is a feed like any other, but its target is the state.
//! [`QuerySink`] stands before the sink, takes those feeds' changes, and writes what they do to each
//! result in the same commit. So a result is always at the blocks that the checkpoint gives its inputs,
//! and loads, gaps, `confirmations` and new versions need nothing of their own:
//!
//! - An input table holds each entity's row, so the repeats of a load's replay change nothing.
//! - An input that is loaded again goes into a second table, and only its differences from the first
//!   reach the operators. They do so when the sink's own readers would see the load.
//! - A result's feed belongs to the stream of its first input. It is loaded from the result's table,
//!   once all its inputs have been copied.
//! - A result is loaded again with any input of its own stream, so that the two share their blocks.
//! - A state that is not the checkpoint's is emptied. Its feeds are then missing, and are loaded again.
//! - A sink without transactions keeps what it got after its checkpoint, and only the state's notes
//!   say what that was. So each connection first commits a new `state_token`, and an earlier copy of
//!   the state, which lacks the later notes, is no longer the checkpoint's. `receipt` finds a copy
//!   that was taken since.
//!
//! Each destination has a state of its own. With a shared one, a blocked sink would hold up the others,
//! or a result could not commit with its inputs' tables: two destinations pass the blocks of two
//! subgraphs in different orders.

mod catalog;
mod inputs;
mod loads;
mod mappings;
mod note;
mod output;
mod query;
mod receipt;
mod sink;

pub use output::ResultLoadStep;
pub use sink::QuerySink;
