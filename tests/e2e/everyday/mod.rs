//! The everyday jobs: seeing before running, one table at a time, reading the state, and following the docs.

mod manual;
mod preview;
mod scale;
mod status_page;
mod targets;
