//! Change data capture for graph-node. `docs/architecture.md` is the map of these modules; each
//! imports only from those listed above it.

pub mod model;

pub mod checkpoint;
pub mod config;
pub mod retry;
pub mod spill;
pub mod state;

pub mod compare;

pub mod database;

pub mod sink;

pub mod pipeline;

pub mod transform;

pub mod interpret;

pub mod source;

pub mod plan;

pub mod engine;

pub mod runtime;

pub mod endpoints;
pub mod verify;

pub mod cli;
