//! A pipeline file with its source and destinations, as every command needs it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

use super::monitor::{Monitor, Report};
use crate::checkpoint::{Checkpoint, StreamRecord};
use crate::config::Secrets;
use crate::engine::SourceStates;
use crate::model::{Error, Result, digest};
use crate::pipeline::{Plan, SourcePlan, SubgraphRef};
use crate::plan::{BoundPlan, Deployments};
use crate::sink::{Context, Destination, SinkPlan};
use crate::source::catalog::{Catalog, Resolved, Shards};
use crate::source::{Identity, PostgresSource, Source, SourceOptions, Store, registrations};

/// What each subgraph of the plan resolves to, by its label.
pub type Resolution = BTreeMap<String, Resolved>;

pub fn current_deployments(resolution: &Resolution) -> Deployments {
    let current = |(label, now): (&String, &Resolved)| (label.clone(), now.current.clone());
    resolution.iter().map(current).collect()
}

#[derive(Debug, Clone)]
pub struct Options {
    pub once: bool,
    pub adopt: bool,
    /// All that one `run` was given. Under `adopt`, each leaves the others their chains' rows.
    pub peers: Vec<Plan>,
    /// The ids of the losses that may happen. An empty list stands for those that the last run stopped at.
    pub accept_loss: Option<Vec<String>>,
    pub max_retained_wal: u64,
    /// False for a repair, which does not know the limit that the pipeline runs under.
    pub releases_wal: bool,
    pub unbounded_wal: bool,
    pub chunk_rows: Option<i64>,
    pub catch_up_bytes: u64,
    /// Holds a folder for each pipeline that has joins or aggregates.
    pub state_dir: Option<PathBuf>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            once: false,
            adopt: false,
            peers: Vec::new(),
            accept_loss: None,
            max_retained_wal: 10 << 30,
            releases_wal: true,
            unbounded_wal: false,
            chunk_rows: None,
            catch_up_bytes: 8 << 20,
            state_dir: None,
        }
    }
}

pub struct Pipeline {
    pub plan: Plan,
    pub options: Options,
    pub catalog: Catalog,
    pub source: Arc<PostgresSource>,
    pub store: Store,
    pub destinations: Vec<Destination>,
    pub context: Context,
    pub monitor: Monitor,
}

impl Pipeline {
    /// Connects to nothing yet.
    pub fn new(plan: Plan, shards: Shards, secrets: Secrets, options: Options) -> Result<Self> {
        let destinations = Destination::all(&plan.sinks, &secrets)?;
        let source_options = SourceOptions {
            chunk_rows: options.chunk_rows,
            unbounded_wal: options.unbounded_wal,
            max_retained_wal: options.max_retained_wal,
        };
        let source = Arc::new(PostgresSource::new(&plan.name, &shards, source_options));
        let store = Store(source.primary().clone());
        let context = Context::new(&plan.name, secrets, options.adopt, Arc::new(store.clone()));
        let monitor = Monitor::new(&destinations);
        monitor.update(|report| report.unbounded_wal = options.unbounded_wal);
        Ok(Self {
            plan,
            options,
            catalog: Catalog::new(shards),
            source,
            store,
            monitor,
            destinations,
            context,
        })
    }

    /// As far as the plan alone tells.
    pub fn identity(&self) -> Identity {
        Identity::new(digest([format!("{:?}", self.plan)], 16))
    }

    /// The subgraphs that some sink reads.
    pub fn subgraphs(&self) -> BTreeSet<&SubgraphRef> {
        self.subgraphs_of(&self.plan.sinks)
    }

    pub fn subgraphs_of(&self, sinks: &[SinkPlan]) -> BTreeSet<&SubgraphRef> {
        let sources = self.sources_of(sinks);
        sources.flat_map(|source| &source.subgraphs).collect()
    }

    pub fn sources_of(&self, sinks: &[SinkPlan]) -> impl Iterator<Item = &SourcePlan> {
        let read = sinks
            .iter()
            .filter_map(|sink| crate::transform::sources_of(&self.plan, &sink.from).ok());
        read.flatten()
            .filter_map(|index| self.plan.sources.get(index))
    }

    /// Fails unless every subgraph resolves.
    pub async fn resolve(&self) -> Result<Resolution> {
        let subgraphs = Vec::from_iter(self.subgraphs());
        let answers = self.catalog.check_and_resolve(&subgraphs).await?;
        let answers = subgraphs.iter().zip(answers);
        answers
            .map(|(subgraph, answer)| Ok((subgraph.label().into(), answer?)))
            .collect()
    }

    /// What the destination should hold. The checkpoint says which former versions still serve.
    pub async fn bind(
        &self,
        destination: &Destination,
        resolution: &Resolution,
        checkpoint: &Checkpoint,
    ) -> Result<BoundPlan> {
        let current = current_deployments(resolution);
        let (mut pending, mut former) = (Deployments::new(), Deployments::new());
        for (label, now) in resolution {
            pending.extend(now.pending.clone().map(|next| (label.clone(), next)));
        }
        for StreamRecord {
            key, deployment, ..
        } in checkpoint.streams.iter().filter(|stream| stream.serves())
        {
            if current
                .get(&key.subgraph)
                .is_none_or(|now| now.key == *deployment)
            {
                continue;
            }
            match self.catalog.deployment(deployment).await {
                Ok(old) => former.extend(old.map(|old| (key.subgraph.clone(), old))),
                Err(error) if error.is_transient() => return Err(Error::in_source(error)),
                // The sink keeps its rows all the same, until the new version replaces them.
                Err(error) => tracing::warn!(
                    "{}: cannot go on with deployment {}: {}",
                    key.subgraph,
                    deployment.hash,
                    error.message
                ),
            }
        }
        BoundPlan::new(&self.plan, &destination.sinks, &current, &pending, &former)
    }

    /// As the pipeline last stored it in the source.
    pub async fn last_report(&self) -> Result<Report> {
        let all = registrations(self.source.primary().link()).await?;
        let own = all.into_iter().find(|known| known.name == self.plan.name);
        let stored = own.and_then(|own| own.report);
        // A later release's report may be unreadable, and nothing but hints depends on it.
        Ok(stored
            .and_then(|json| serde_json::from_str(&json).ok())
            .unwrap_or_default())
    }

    /// Of the deployments that are current in the plan.
    pub async fn states(&self, plan: &BoundPlan) -> Result<SourceStates> {
        let deployments = Vec::from_iter(plan.streams.iter().map(|s| &*s.current.deployment));
        let mut states = SourceStates::new();
        let found = self.source.states(&deployments).await;
        for (deployment, state) in deployments.iter().zip(found) {
            states.extend(state?.map(|state| (deployment.key.clone(), state)));
        }
        Ok(states)
    }
}
