//! Everything that can be checked before anything is changed, for `run` and `validate` alike.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{join_all, try_join3};

use super::forecast::DestinationForecast;
use super::former_fields;
use super::pipeline::{Pipeline, Resolution, current_deployments};
use crate::checkpoint::{Checkpoint, SourceId};
use crate::engine::check_owner;
use crate::model::{Error, Result};
use crate::pipeline::Entities;
use crate::plan::{Binding, BoundPlan, bind, exactness, has_entity};
use crate::sink::{Capabilities, Destination, Sink};
use crate::source::{Findings, Identity, Source, SourceState, Tapped};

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
    /// The check's connection, if the worker may go on with it.
    pub sink: Option<Box<dyn Sink>>,
    pub problems: Vec<Error>,
}

impl Preflight {
    /// Fails only if the catalog cannot be read at all.
    pub async fn run(pipeline: &Pipeline) -> Result<Self> {
        let subgraphs = Vec::from_iter(pipeline.subgraphs());
        // The catalog's error says better what is wrong with a source.
        let (answers, source, stored) = try_join3(
            pipeline.catalog.check_and_resolve(&subgraphs),
            pipeline.store.source_id().map(Ok),
            pipeline.store.identity().map(Ok),
        )
        .await?;
        let mut preflight = Self {
            source: source?,
            resolution: Resolution::new(),
            destinations: Vec::new(),
            shards: BTreeMap::new(),
            problems: Vec::new(),
            identity: pipeline.identity(),
            name_is_taken: false,
        };
        let mut unresolved = BTreeMap::new();
        for (subgraph, answer) in subgraphs.into_iter().zip(answers) {
            match answer {
                Ok(found) => drop(preflight.resolution.insert(subgraph.label().into(), found)),
                Err(error) if error.is_transient() => return Err(error),
                Err(error) => drop(unresolved.insert(subgraph, error)),
            }
        }
        let typos = preflight.check_exclusions(pipeline, &stored)?;
        let mut checks = Vec::new();
        for destination in &pipeline.destinations {
            let read = pipeline.subgraphs_of(&destination.sinks).into_iter();
            let problems = read.filter_map(|subgraph| unresolved.get(subgraph).cloned());
            let sources = pipeline.sources_of(&destination.sinks);
            let problems = problems.chain(sources.filter_map(|own| typos.get(&own.name).cloned()));
            checks.push(
                preflight
                    .bind(pipeline, destination, problems.collect())
                    .await,
            );
        }
        let streams = checks.iter().flat_map(|check| &check.plan.streams);
        let bindings = Vec::from_iter(streams.map(|stream| stream.current.clone()));
        let checks = (pipeline.destinations.iter().zip(checks))
            .map(|(destination, check)| preflight.check_sink(pipeline, destination, check));
        let problems;
        (preflight.destinations, (preflight.shards, problems)) =
            tokio::join!(join_all(checks), check_shards(pipeline, &bindings));
        if !preflight.resolution.is_empty() {
            preflight.check_identity(pipeline, stored)?;
        }
        preflight.problems.extend(problems);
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

    /// By source, a name in `exclude` that no subgraph has, nor had at an earlier start.
    fn check_exclusions(
        &mut self,
        pipeline: &Pipeline,
        stored: &Result<Option<Identity>>,
    ) -> Result<BTreeMap<String, Error>> {
        let (current, mut typos) = (current_deployments(&self.resolution), BTreeMap::new());
        for source in &pipeline.plan.sources {
            let Entities::AllBut(names) = &source.entities else {
                continue;
            };
            for name in names {
                let found = has_entity(source, &current, name);
                let is_known = |stored: Identity| stored.excluded.contains(name);
                if matches!(found, Ok(true)) || stored.clone()?.is_some_and(is_known) {
                    self.identity.excluded.insert(name.clone());
                } else if let Err(error) = found {
                    typos.entry(source.name.clone()).or_insert(error);
                }
            }
        }
        Ok(typos)
    }

    async fn bind(
        &self,
        pipeline: &Pipeline,
        destination: &Destination,
        problems: Vec<Error>,
    ) -> DestinationCheck {
        let mut check = DestinationCheck {
            problems,
            ..DestinationCheck::default()
        };
        if check.problems.is_empty() {
            match pipeline
                .bind(destination, &self.resolution, &Checkpoint::default())
                .await
            {
                Ok(plan) => check.plan = plan,
                Err(_) => check.problems = self.binding_problems(pipeline, destination),
            }
        }
        check
    }

    async fn check_sink(
        &self,
        pipeline: &Pipeline,
        destination: &Destination,
        mut check: DestinationCheck,
    ) -> DestinationCheck {
        let feeds = Vec::from_iter(check.plan.feeds().cloned());
        let look = async {
            let connect = async {
                let mut sink = destination.connect(&pipeline.context).await?;
                Ok((sink.checkpoint().await, sink))
            };
            let connected = tokio::time::timeout(SINK_TIMEOUT, connect).await;
            let (stored, mut sink) =
                connected.unwrap_or_else(|_| Err(Error::transient("it does not answer")))?;
            let stored = stored.map(Option::unwrap_or_default);
            if let (Ok(stored), false) = (&stored, feeds.is_empty() || pipeline.options.adopt) {
                check_owner(stored, &self.source, &check.plan)?;
            }
            check.problems.extend(sink.check(&feeds).await);
            let mut stored = stored?;
            former_fields::recall(&mut *sink, &mut stored, &check.plan).await?;
            Ok::<_, Error>((stored, sink))
        };
        match look.await {
            Ok((stored, sink)) => {
                check
                    .problems
                    .extend(inexact_feeds(pipeline, &check.plan, &stored).await);
                check.checkpoint = Some(stored);
                // A database's claim reads anew all that was read here, before the pipeline's lock.
                let Capabilities { atomic, stages, .. } = destination.capabilities();
                check.sink = (atomic && stages && check.problems.is_empty()).then_some(sink);
            }
            Err(error) => check.problems.push(error.in_sink(&destination.name)),
        }
        check
    }

    /// Binds one sink at a time, to report every sink's problem.
    fn binding_problems(&self, pipeline: &Pipeline, destination: &Destination) -> Vec<Error> {
        let current = current_deployments(&self.resolution);
        let sinks = destination.sinks.chunks(1).chain([&destination.sinks[..]]);
        sinks
            .filter_map(|sinks| bind(&pipeline.plan, sinks, &current).err())
            .collect()
    }

    fn check_identity(
        &mut self,
        pipeline: &Pipeline,
        stored: Result<Option<Identity>>,
    ) -> Result<()> {
        for (label, now) in &self.resolution {
            self.identity.add_subgraph(label, &now.current.key.hash);
        }
        for check in &self.destinations {
            let targets = check.plan.feeds().map(|feed| feed.target.clone());
            self.identity
                .add_targets(targets, check.checkpoint.as_ref());
        }
        match stored.and_then(|stored| {
            pipeline
                .store
                .check_identity(&self.identity, stored.as_ref())
        }) {
            Err(error) if !error.is_transient() => {
                self.problems.push(error);
                self.name_is_taken = true;
                Ok(())
            }
            checked => checked,
        }
    }

    /// For each destination that could be asked.
    pub async fn forecasts(&self, pipeline: &Pipeline) -> Result<Vec<DestinationForecast>> {
        let mut forecasts = Vec::new();
        for (destination, check) in pipeline.destinations.iter().zip(&self.destinations) {
            let stored = check.checkpoint.as_ref();
            if let Some(stored) = stored.filter(|_| !check.plan.streams.is_empty()) {
                let adopts = pipeline.options.adopt && check.problems.is_empty();
                let plan = pipeline.bind(destination, &self.resolution, stored).await?;
                forecasts.push(
                    DestinationForecast::new(pipeline, destination, plan, stored, adopts).await?,
                );
            }
        }
        Ok(forecasts)
    }
}

/// The findings for each shard in use, and apart from them the problems of all.
async fn check_shards(
    pipeline: &Pipeline,
    bindings: &[Binding],
) -> (BTreeMap<String, Findings>, Vec<Error>) {
    let (source, mut shards, mut problems) = (&pipeline.source, BTreeMap::new(), Vec::new());
    let mut tables: BTreeMap<&str, BTreeSet<Tapped>> = BTreeMap::new();
    for Binding {
        key,
        deployment,
        mappings,
    } in bindings
    {
        let read = Vec::from_iter(mappings.iter().map(|mapping| mapping.table));
        let tapped = tables.entry(&deployment.key.shard).or_default();
        tapped.extend(Tapped::needed_for(deployment, &read));
        if key.confirmations > 0 {
            let state = source.state(deployment).await;
            let refusal = state.and_then(|state| state.map_or(Ok(()), |state| state.allows(key)));
            problems.extend(refusal.err());
        }
    }
    if tables.is_empty() {
        tables.insert(&source.primary().name, BTreeSet::new());
    }
    for (shard, tables) in tables {
        match async { source.shard(shard)?.preflight(&tables).await }.await {
            Ok(mut findings) => {
                problems.append(&mut findings.problems);
                shards.insert(shard.into(), findings);
            }
            Err(error) => problems.push(error),
        }
    }
    (shards, problems)
}

pub(super) async fn inexact_feeds(
    pipeline: &Pipeline,
    plan: &BoundPlan,
    stored: &Checkpoint,
) -> Vec<Error> {
    let bindings = plan.streams.iter().map(|stream| &stream.current);
    let mut problems = exactness::check_shared_keys(bindings.clone(), stored);
    for binding in bindings {
        let mut if_pruned = exactness::check_pruned_history(binding, stored);
        if !if_pruned.is_empty() {
            match pipeline.source.state(&binding.deployment).await {
                Ok(state) => {
                    if_pruned.retain(|_| state.as_ref().is_some_and(SourceState::may_prune))
                }
                Err(error) => if_pruned = vec![error],
            }
        }
        problems.append(&mut if_pruned);
    }
    problems
}
