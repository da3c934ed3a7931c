//! Everything that can be checked before anything is changed.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures_util::future::join_all;

use super::{Pipeline, Resolution};
use crate::checkpoint::Checkpoint;
use crate::model::{Error, Result};
use crate::plan::{Binding, Deployments, bind};
use crate::sink::Destination;
use crate::source::{Findings, Identity, Source, Tapped};

/// A sink that takes longer counts as away.
const SINK_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Preflight {
    /// The subgraphs that resolve.
    pub resolution: Resolution,
    /// Per destination, its lanes and its checkpoint, as far as they are known.
    pub destinations: Vec<(Vec<Binding>, Option<Checkpoint>)>,
    /// Per shard in use. Their problems are moved to `problems`.
    pub shards: BTreeMap<String, Findings>,
    pub identity: Identity,
    /// A transient one says that something could not be checked.
    pub problems: Vec<Error>,
}

impl Pipeline {
    /// Fails only if the catalog cannot be read at all.
    pub async fn preflight(&self) -> Result<Preflight> {
        self.catalog.check().await?;
        let mut preflight = Preflight::default();
        let mut resolved = true;
        for subgraph in self.subgraphs() {
            match self.catalog.resolve(subgraph).await {
                Ok(found) => drop(preflight.resolution.insert(subgraph.label().into(), found)),
                Err(error) if error.is_transient() => return Err(error),
                Err(error) => {
                    resolved = false;
                    preflight.problems.push(error);
                }
            }
        }
        let current: Deployments = preflight
            .resolution
            .iter()
            .map(|(label, now)| (label.clone(), now.current.clone()))
            .collect();

        let checks = self
            .destinations
            .iter()
            .map(|destination| self.check(destination, &current, resolved));
        let checked = join_all(checks).await;
        let mut tables: BTreeMap<&str, BTreeSet<Tapped>> = BTreeMap::new();
        for Binding {
            key: lane,
            deployment,
            mappings: routes,
        } in checked.iter().flat_map(|(lanes, ..)| lanes)
        {
            let read: Vec<usize> = routes.iter().map(|route| route.table).collect();
            tables
                .entry(&deployment.key.shard)
                .or_default()
                .extend(Tapped::needed_for(deployment, &read));
            if lane.confirmations > 0 {
                let state = self.source.state(deployment).await;
                let refusal =
                    state.and_then(|state| state.map_or(Ok(()), |state| state.allows(lane)));
                preflight.problems.extend(refusal.err());
            }
        }
        if tables.is_empty() {
            tables.insert(&self.source.primary().name, BTreeSet::new());
        }
        for (shard, tables) in tables {
            match async { self.source.shard(shard)?.preflight(&tables).await }.await {
                Ok(mut findings) => {
                    preflight.problems.append(&mut findings.problems);
                    preflight.shards.insert(shard.into(), findings);
                }
                Err(error) => preflight.problems.push(error),
            }
        }
        preflight.identity = Identity::new(self.digest());
        for (label, deployment) in &current {
            preflight.identity.add_subgraph(label, &deployment.key.hash);
        }
        for (lanes, checkpoint, problems) in checked {
            let mappings = lanes.iter().flat_map(|lane| &lane.mappings);
            let stored = (problems.is_empty()).then(|| checkpoint.clone().unwrap_or_default());
            let targets = mappings.map(|mapping| mapping.feed.target.clone());
            preflight.identity.add_targets(targets, stored.as_ref());
            preflight.destinations.push((lanes, checkpoint));
            preflight.problems.extend(problems);
        }
        if preflight.problems.iter().all(Error::is_transient) {
            let checked = self.store.check_identity(&preflight.identity).await;
            preflight.problems.extend(checked.err());
        }
        let mut seen = BTreeSet::new();
        preflight
            .problems
            .retain(|problem| seen.insert(problem.message.clone()));
        Ok(preflight)
    }

    async fn check(
        &self,
        destination: &Destination,
        current: &Deployments,
        resolved: bool,
    ) -> (Vec<Binding>, Option<Checkpoint>, Vec<Error>) {
        let (mut lanes, mut problems) = (Vec::new(), Vec::new());
        match resolved.then(|| bind(&self.plan, &destination.sinks, current)) {
            Some(Ok(bound)) => lanes = bound,
            // One at a time, to report every sink's problem.
            Some(Err(_)) => problems.extend(
                destination
                    .sinks
                    .chunks(1)
                    .filter_map(|sink| bind(&self.plan, sink, current).err()),
            ),
            None => {}
        }
        let feeds: Vec<_> = lanes
            .iter()
            .flat_map(|lane| &lane.mappings)
            .map(|route| route.feed.clone())
            .collect();
        let look = async {
            let mut sink = destination.connect(&self.context).await?;
            problems.extend(sink.check(&feeds).await);
            sink.checkpoint().await
        };
        let looked = tokio::time::timeout(SINK_TIMEOUT, look).await;
        let checkpoint = looked
            .unwrap_or_else(|_| Err(Error::transient("it does not answer")))
            .unwrap_or_else(|error| {
                problems.push(error.in_sink(&destination.name));
                None
            });
        (lanes, checkpoint, problems)
    }
}
