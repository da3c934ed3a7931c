//! Runs a pipeline: tasks, timers, retries and the slot. It decides nothing about rows.
//!
//! ```text
//! WalReader (one per shard) ──transactions──► Worker (one per destination) ◄──► Engine ──► sink
//!  ▲                                            │  ▲
//!  └───────────────── Demand ◄──────────────────┘  └── deployments and repairs ── Upkeep
//! ```

mod adoption;
mod demand;
mod forecast;
mod former_fields;
mod monitor;
mod pipeline;
mod preflight;
mod state_folder;
mod subscriptions;
mod supervisor;
mod upkeep;
mod wal_reader;
mod worker;

pub use adoption::Adoption;
pub use forecast::DestinationForecast;
pub use monitor::{DestinationReport, Monitor, Report};
pub use pipeline::{Options, Pipeline, Resolution, current_deployments};
pub use preflight::{DestinationCheck, Preflight};
pub use state_folder::StateFolder;
pub use supervisor::run;
