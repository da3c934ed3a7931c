//! What version 0.1.0 stored in the source and the sinks must go on working.
//!
//! All of `fixtures/` but the pipeline files was written by that version's binary, through the
//! ignored tests in `record`. Never edit or record it again to make a test pass: users hold the
//! same bytes.

mod files;
mod identities;
mod record;
mod scenarios;
mod servers;
mod topics;
mod upgrade;
