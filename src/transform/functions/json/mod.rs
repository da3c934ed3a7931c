//! Building and reading JSON. `parse/json.rs` says which arguments a call's clauses become.

mod document;
mod path;
pub mod read;
pub mod write;
