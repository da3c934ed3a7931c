//! Everything that can be checked before anything is changed, for `run` and `validate` alike.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures_util::future::join_all;

use super::pipeline::{Pipeline, Resolution};
use crate::checkpoint::{Checkpoint, SourceId};
use crate::engine::{Forecast, Observation, check_owner, former_states};
use crate::model::{Error, Lsn, Result, digest};
use crate::plan::{Binding, BoundPlan, Deployments, bind};
use crate::sink::Destination;
use crate::source::{Findings, Identity, Source, Tapped, WalCoverage};

/// A sink that takes longer counts as away.
const SINK_TIMEOUT: Duration = Duration::from_secs(10);

/// A transient problem says that something could not be checked.
pub struct Preflight {
    pub source: SourceId,
    /// The subgraphs that resolve.
    pub resolution: Resolution,
    pub destinations: Vec<DestinationCheck>,
    /// Per shard in use. Their problems are moved to `problems`.
    pub shards: BTreeMap<String, Findings>,
    /// Those that concern all destinations.
    pub problems: Vec<Error>,
    pub identity: Identity,
    /// Whether the source has another pipeline under this one's name.
    pub name_is_taken: bool,
}

#[derive(Default)]
pub struct DestinationCheck {
    pub plan: BoundPlan,
    /// `None` if the sink could not be asked.
    pub checkpoint: Option<Checkpoint>,
    pub problems: Vec<Error>,
}

impl Preflight {
    /// Fails only if the catalog cannot be read at all.
    pub async fn run(pipeline: &Pipeline) -> Result<Self> {
        pipeline.catalog.check().await?;
        let mut preflight = Self {
            source: pipeline.store.source_id().await?,
            resolution: Resolution::new(),
            destinations: Vec::new(),
            shards: BTreeMap::new(),
            problems: Vec::new(),
            identity: Identity::new(digest([format!("{:?}", pipeline.plan)], 16)),
            name_is_taken: false,
        };
        for subgraph in pipeline.subgraphs() {
            match pipeline.catalog.resolve(subgraph).await {
                Ok(found) => drop(preflight.resolution.insert(subgraph.label().into(), found)),
                Err(error) if error.is_transient() => return Err(error),
                Err(error) => preflight.problems.push(error),
            }
        }
        let checks = pipeline
            .destinations
            .iter()
            .map(|destination| preflight.check_destination(pipeline, destination));
        preflight.destinations = join_all(checks).await;
        if preflight.problems.is_empty() {
            preflight.check_identity(pipeline).await?;
        }
        preflight.check_shards(pipeline).await;
        Ok(preflight)
    }

    /// The pipeline's problems and then each destination's, none twice.
    pub fn all_problems(&self) -> Vec<Error> {
        let all = self
            .problems
            .iter()
            .chain(self.destinations.iter().flat_map(|check| &check.problems));
        let mut seen = BTreeSet::new();
        all.filter(|problem| seen.insert(&problem.message))
            .cloned()
            .collect()
    }

    async fn check_destination(
        &self,
        pipeline: &Pipeline,
        destination: &Destination,
    ) -> DestinationCheck {
        let mut check = DestinationCheck::default();
        let resolved = self.problems.is_empty();
        if resolved {
            match pipeline
                .bind(destination, &self.resolution, &Checkpoint::default())
                .await
            {
                Ok(plan) => check.plan = plan,
                Err(_) => check.problems = self.binding_problems(pipeline, destination),
            }
        }
        let feeds = Vec::from_iter(check.plan.feeds().cloned());
        let look = async {
            let mut sink = destination.connect(&pipeline.context).await?;
            let problems = sink.check(&feeds).await;
            check.problems.extend(problems);
            let stored = sink.checkpoint().await?.unwrap_or_default();
            if !feeds.is_empty() && !pipeline.options.adopt {
                // What the sink finds wrong with another source's rows would only mislead.
                check_owner(&stored, &self.source, &check.plan)
                    .inspect_err(|_| check.problems.clear())?;
            }
            Ok(stored)
        };
        let looked = tokio::time::timeout(SINK_TIMEOUT, look).await;
        match looked.unwrap_or_else(|_| Err(Error::transient("it does not answer"))) {
            Ok(stored) => check.checkpoint = Some(stored),
            Err(error) => check.problems.push(error.in_sink(&destination.name)),
        }
        check
    }

    /// Binds one sink at a time, to report every sink's problem.
    fn binding_problems(&self, pipeline: &Pipeline, destination: &Destination) -> Vec<Error> {
        let current = self
            .resolution
            .iter()
            .map(|(label, now)| (label.clone(), now.current.clone()));
        let current = Deployments::from_iter(current);
        let sinks = destination.sinks.chunks(1).chain([&destination.sinks[..]]);
        sinks
            .filter_map(|sinks| bind(&pipeline.plan, sinks, &current).err())
            .collect()
    }

    async fn check_identity(&mut self, pipeline: &Pipeline) -> Result<()> {
        for (label, now) in &self.resolution {
            self.identity.add_subgraph(label, &now.current.key.hash);
        }
        for check in &self.destinations {
            let targets = check.plan.feeds().map(|feed| feed.target.clone());
            self.identity
                .add_targets(targets, check.checkpoint.as_ref());
        }
        match pipeline.store.check_identity(&self.identity).await {
            Err(error) if !error.is_transient() => {
                self.problems.push(error);
                self.name_is_taken = true;
                Ok(())
            }
            checked => checked,
        }
    }

    async fn check_shards(&mut self, pipeline: &Pipeline) {
        let source = &pipeline.source;
        let mut tables: BTreeMap<&str, BTreeSet<Tapped>> = BTreeMap::new();
        for stream in self
            .destinations
            .iter()
            .flat_map(|check| &check.plan.streams)
        {
            let Binding {
                key,
                deployment,
                mappings,
            } = &stream.current;
            let read = Vec::from_iter(mappings.iter().map(|mapping| mapping.table));
            tables
                .entry(&deployment.key.shard)
                .or_default()
                .extend(Tapped::needed_for(deployment, &read));
            if key.confirmations > 0 {
                let state = source.state(deployment).await;
                let refusal =
                    state.and_then(|state| state.map_or(Ok(()), |state| state.allows(key)));
                self.problems.extend(refusal.err());
            }
        }
        if tables.is_empty() {
            tables.insert(&source.primary().name, BTreeSet::new());
        }
        for (shard, tables) in tables {
            match async { source.shard(shard)?.preflight(&tables).await }.await {
                Ok(mut findings) => {
                    self.problems.append(&mut findings.problems);
                    self.shards.insert(shard.into(), findings);
                }
                Err(error) => self.problems.push(error),
            }
        }
    }

    /// What a run would do to each destination that could be asked, and what it would lose.
    pub async fn forecasts<'a>(
        &self,
        pipeline: &'a Pipeline,
    ) -> Result<Vec<(&'a Destination, BoundPlan, Forecast)>> {
        let mut forecasts = Vec::new();
        for (destination, check) in pipeline.destinations.iter().zip(&self.destinations) {
            let Some(stored) = check
                .checkpoint
                .as_ref()
                .filter(|_| !check.plan.streams.is_empty())
            else {
                continue;
            };
            let plan = pipeline.bind(destination, &self.resolution, stored).await?;
            let observation = observe(pipeline, &plan, stored).await?;
            let forecast = Forecast::new(&plan, stored, &observation, destination.capabilities());
            forecasts.push((destination, plan, forecast));
        }
        Ok(forecasts)
    }
}

/// Reads what a run would learn by tapping the tables, without tapping them.
async fn observe(
    pipeline: &Pipeline,
    plan: &BoundPlan,
    stored: &Checkpoint,
) -> Result<Observation> {
    let source = &*pipeline.source;
    let mut observation = Observation {
        states: pipeline.states(plan).await?,
        ..Observation::default()
    };
    let streams = stored.streams.iter().map(|stream| &stream.deployment);
    let others = streams.chain(stored.retired.iter().map(|old| &old.deployment));
    let others = Vec::from_iter(others.filter(|key| !observation.states.contains_key(key)));
    observation
        .states
        .extend(former_states(source, others).await?);
    for stream in &stored.streams {
        let (Some(position), Some(binding)) = (
            stream.position(),
            plan.binding(&stream.key, &stream.deployment),
        ) else {
            continue;
        };
        let deployment = &binding.deployment;
        let slot = source.shard(&deployment.key.shard)?.slot().await?;
        let Some((generation, slot)) = source.generation(deployment).await?.zip(slot) else {
            continue;
        };
        let stored = binding
            .mappings
            .iter()
            .filter(|mapping| stream.feeds.iter().any(|feed| feed.id == mapping.feed.id));
        let tables = Vec::from_iter(stored.map(|mapping| mapping.table));
        let covered = source.covers(deployment, &tables, position.wal.lsn).await?;
        let coverage = WalCoverage {
            generation,
            slot_from: slot.confirmed,
            tables_from: if covered { Lsn(0) } else { Lsn(u64::MAX) },
        };
        observation
            .coverage
            .insert((stream.key.clone(), stream.deployment.clone()), coverage);
    }
    Ok(observation)
}
