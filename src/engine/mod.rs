//! Keeps one destination equal to the source.
//!
//! The [`Engine`] takes an [`Event`] and returns its [`Needs`]. It has no clock, timers or retries,
//! so the simulation drives it exactly as the runtime does.
//!
//! It holds one or two streams for each subgraph: one that serves readers, and one that loads.
//! `state` says what each state of a stream means and what ends it. Whatever is wrong with a sink
//! (it is new, the file was edited, the subgraph has a new version, the log has a gap, a repair was
//! asked for), the cure is the same: `reconcile` retires the affected feeds and adds a stream that
//! loads them.
//!
//! | Free of I/O | Decides |
//! |---|---|
//! | `reconcile` | Which streams should exist, given the plan and the checkpoint |
//! | `owner` | Whether a checkpoint is this pipeline's |
//! | `continuity` | Whether a position still holds on this server, and how to go on from it |
//! | `loss`, `release`, `loss_cause`, `consent` | Whether a step would lose something, what, and whether the user has accepted that |
//! | `forward` | Where a sink that must get no block twice goes on |
//! | `late_inputs` | Which loads of a query's `start_at: latest` a revert has overtaken |
//! | `reverts` | Whether the tables can stand in for a backlog that has reverts |
//! | `retention` | How much of the log the slot must keep |
//! | `together` | Which streams' loads share a commit |
//! | `forecast` | What the above would decide, for `validate` |
//!
//! | With I/O | Does |
//! |---|---|
//! | `machine` | Handles events, and decides what to do next |
//! | `loading`, `delivery` | The steps of a load; those of a block or a revert |
//! | `eviction` | Removes the rows of feeds that have left a target |
//! | `check` | Resumes a paused stream, and notices one that lags or is lost |
//! | `routine_check` | Spares a tick that check, and blocks the wait for it, while all is well |
//! | `coverage` | Makes sure that the log which was read carried all of the tables |
//! | `replica` | What those share: commits, reconciling and the gate |
//! | `streams` | What streams must know of each other: which replaces which, and when |
//! | `stream`, `state` | One stream, and the transitions of its load |
//! | `gap` | Finds where a load begins, for `run` and `validate` alike |
//! | `ancestry`, `noted_heads` | Notes the heads in the source, and finds by them what a failover or a restore has taken |
//! | `load` | Copies the tables |
//! | `follower` | Moves a position block by block, from the log or the tables |
//! | `catch_up` | Reads blocks from the tables |
//! | `search` | Reads the log of heads, for `reverts` |
//! | `older_versions` | Finds entities that seem deleted but have another live version |
//! | `queries`, `result_load` | Joins and aggregates, between the feeds and the sink |
//! | `feeds`, `batches`, `writer` | Turns versions into each feed's changes, and takes those to the sink |

mod ancestry;
mod batches;
mod catch_up;
mod check;
mod consent;
mod continuity;
mod coverage;
mod delivery;
mod event;
mod eviction;
mod feeds;
mod follower;
mod forecast;
mod forward;
mod gap;
mod late_inputs;
mod load;
mod loading;
mod loss;
mod loss_cause;
mod machine;
mod noted_heads;
mod older_versions;
mod owner;
mod queries;
mod recent_reverts;
mod reconcile;
mod release;
mod replica;
mod report;
mod result_load;
mod retention;
mod reverts;
mod routine_check;
mod search;
mod settings;
mod state;
mod stream;
mod streams;
mod together;
mod writer;

pub use consent::{Consent, Loss};
pub use event::{Event, Needs, Retain, WalRequest};
pub use forecast::{Action, Forecast, Observation, Step};
pub use forward::goes_forward;
pub use loss::SourceStates;
pub use machine::Engine;
pub use owner::check_owner;
pub use release::losses_by_release;
pub use report::{Counters, StreamPhase, StreamReport};
pub use retention::WalRetention;
pub use routine_check::RoutineCheck;
pub use settings::Settings;
pub use streams::{Goals, former_states};
