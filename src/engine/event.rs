//! What goes into the engine, and what comes out.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::routine_check::RoutineCheck;
use crate::interpret::Transaction;
use crate::model::{Deployment, Error, FeedId, Lsn};
use crate::plan::BoundPlan;

/// Events may come in any order, as long as the last [`Needs`] have been met.
pub enum Event {
    /// The pipeline's subgraphs now resolve to other deployments.
    Plan(BoundPlan),
    /// Reload each of these feeds, unless it has been loaded since the given epoch.
    Repair(BTreeMap<FeedId, u32>),
    /// The requested log up to `reached` holds no transaction but this one.
    Wal {
        shard: String,
        transaction: Option<Arc<Transaction>>,
        reached: Lsn,
    },
    WalFailed {
        shard: String,
        error: Error,
    },
    /// About a second has passed. It may bring the answer to an earlier
    /// [`begin_check`](super::Engine::begin_check).
    Tick(Option<RoutineCheck>),
    /// Nothing else is waiting, or has had its turn: commit, and do a piece of work.
    Continue,
    /// Make everything durable. No event follows.
    Stop,
}

/// What the engine needs before its next event.
#[derive(Debug, Clone, Default)]
pub struct Needs {
    /// It has work left, and wants [`Event::Continue`].
    pub busy: bool,
    /// Per shard, the log that it expects next. No transaction of it may be left out.
    pub wal: BTreeMap<String, WalRequest>,
    pub retain: Retain,
    /// The tables that the log must carry, given whenever the engine may be about to add one.
    pub tables: Option<Vec<(Arc<Deployment>, Vec<usize>)>>,
    /// A passing failure of the source that has paused some stream since the last tick.
    pub source_error: Option<Error>,
}

#[derive(Debug, Clone)]
pub struct WalRequest {
    pub deployments: Vec<Arc<Deployment>>,
    pub from: Lsn,
}

impl WalRequest {
    /// Whether a stream of these deployments' log that has come to `at` still has all of it.
    pub fn is_within(&self, deployments: &[Arc<Deployment>], at: Lsn) -> bool {
        let streamed = |wanted: &Arc<Deployment>| {
            deployments
                .iter()
                .any(|known| known.key.id == wanted.key.id)
        };
        self.from >= at && self.deployments.iter().all(streamed)
    }
}

/// The log that the slot must keep for a destination.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum Retain {
    /// All that it still has: the destination's positions are unknown, or about to be chosen.
    #[default]
    All,
    /// From these places on. A shard that is not named is not needed.
    From(BTreeMap<String, Lsn>),
}
