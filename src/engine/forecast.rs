//! What a run would do and what it would lose, by the functions that the run itself uses.

use std::collections::HashMap;

use super::consent::Loss;
use super::continuity::{Resume, judge};
use super::gap::{WaitingLoad, choose_start};
use super::loss::{Gate, ProposedLoad, SourceStates, former_feeds};
use super::reconcile::{Invalid, reconcile};
use crate::checkpoint::{Checkpoint, Phase, StreamRecord};
use crate::interpret::ReloadReason;
use crate::model::{Block, DeploymentKey, FeedId, Result, StreamKey};
use crate::plan::{Binding, BoundPlan};
use crate::sink::Capabilities;
use crate::source::{SnapshotPoint, Source, WalCoverage};

/// The source as a run would find it.
#[derive(Default)]
pub struct Observation {
    /// Of every deployment in the plan or the checkpoint.
    pub states: SourceStates,
    /// Of each stored stream's tables.
    pub coverage: HashMap<(StreamKey, DeploymentKey), WalCoverage>,
}

#[derive(Default)]
pub struct Forecast {
    pub steps: Vec<Step>,
    pub losses: Vec<Loss>,
}

/// What would happen to one subgraph's rows in one table, topic or path.
pub struct Step {
    pub feed: FeedId,
    pub target: String,
    pub subgraph: String,
    pub action: Action,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Action {
    Resume {
        after: Block,
    },
    ResumeLoad,
    Load,
    Reload,
    /// The target stays in the file, and this feed of it does not.
    Remove,
    /// The file no longer names the target.
    Leave,
}

impl Forecast {
    pub async fn new(
        plan: &BoundPlan,
        stored: &Checkpoint,
        source: &dyn Source,
        observed: &Observation,
        capabilities: Capabilities,
    ) -> Result<Self> {
        let streams = stored.streams.iter().enumerate();
        let invalid = Vec::from_iter(streams.filter_map(|(index, stream)| {
            Some((
                index,
                Invalid::Position(observed.reload_reason(stream, capabilities)?),
            ))
        }));
        let next = reconcile(plan, stored, &invalid, capabilities);
        let checkpoint = Checkpoint {
            streams: next
                .streams
                .iter()
                .map(|(record, _)| record.clone())
                .collect(),
            retired: next.retired,
            ..Checkpoint::default()
        };
        let gate = Gate {
            checkpoint: &checkpoint,
            plan,
            capabilities,
            former: &observed.states,
        };
        let mut forecast = Self::default();
        for (record, binding) in &next.streams {
            if !plan.is_current(&record.key, &record.deployment) {
                continue;
            }
            forecast
                .losses
                .extend(observed.losses(&gate, record, binding, source).await?);
            let feeds = record.feeds.iter().filter(|feed| !feed.is_input());
            forecast.steps.extend(feeds.map(|feed| Step {
                feed: feed.id.clone(),
                target: feed.target.clone(),
                subgraph: record.key.subgraph.clone(),
                action: match record.phase {
                    Phase::Serve => Action::Resume {
                        after: record.position.blocks.delivered,
                    },
                    Phase::Wait if checkpoint.held(&feed.id).is_some() => Action::Reload,
                    Phase::Wait => Action::Load,
                    Phase::Copy(_) | Phase::Replay { .. } => Action::ResumeLoad,
                },
            }));
        }
        for old in former_feeds(&checkpoint.retired, plan) {
            let action = if plan.has_target(&old.feed.target) {
                Action::Remove
            } else if stored.retired.contains(old) {
                continue;
            } else {
                Action::Leave
            };
            forecast.steps.push(Step {
                feed: old.feed.id.clone(),
                target: old.feed.target.clone(),
                subgraph: old.key.subgraph.clone(),
                action,
            });
        }
        Ok(forecast)
    }
}

impl Observation {
    fn coverage(&self, stream: &StreamRecord) -> WalCoverage {
        let key = (stream.key.clone(), stream.deployment.clone());
        self.coverage.get(&key).cloned().unwrap_or_default()
    }

    fn reload_reason(
        &self,
        stream: &StreamRecord,
        capabilities: Capabilities,
    ) -> Option<ReloadReason> {
        if stream.phase == Phase::Wait {
            return None;
        }
        let Some(state) = self.states.get(&stream.deployment) else {
            return Some(ReloadReason::Removed);
        };
        let mut position = stream.position.clone();
        match judge(
            stream.phase,
            &mut position,
            state,
            &self.coverage(stream),
            capabilities,
        ) {
            Resume::Reload(reason) => Some(reason),
            Resume::FromWal | Resume::FromTables(_) => None,
        }
    }

    async fn losses(
        &self,
        gate: &Gate<'_>,
        stream: &StreamRecord,
        binding: &Binding,
        source: &dyn Source,
    ) -> Result<Vec<Loss>> {
        let Some(state) = self.states.get(&stream.deployment) else {
            return Ok(Vec::new());
        };
        let at = |position, pruned| ProposedLoad::new(binding, position, pruned);
        Ok(match stream.phase {
            Phase::Wait => {
                let waiting = WaitingLoad {
                    binding,
                    inherited: stream.position(),
                    attempt: None,
                    point: &SnapshotPoint {
                        lsn: state.lsn,
                        state: state.clone(),
                    },
                    coverage: &self.coverage(stream),
                };
                let choice = choose_start(gate, waiting, source).await?;
                let load = ProposedLoad::new(binding, &choice.position, state.pruned_to());
                gate.before_load(&load.starting(choice.start))
            }
            Phase::Copy(_) => gate.before_replacement(&at(&stream.position, state.pruned_to())),
            Phase::Replay { pruned, .. } => gate.before_replacement(&at(&stream.position, pruned)),
            Phase::Serve => gate.before_eviction(binding),
        })
    }
}
