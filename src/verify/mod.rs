//! Compares sinks with the source, and has the pipeline's writer mend those that differ.
//! `docs/verify.md` is the manual.

mod comparison;
mod finding;
mod reload;
mod reorgs;
mod tally;
mod targets;
mod verifier;

pub use finding::{Differences, Finding, Keys, Verdict};
pub use reload::Reloader;
pub use targets::Targets;
pub use verifier::Verifier;
