//! What a run would do to one destination, and what it would lose. It changes nothing.

use super::adoption::{self, Adoption};
use super::pipeline::Pipeline;
use crate::checkpoint::Checkpoint;
use crate::engine::{Forecast, Loss, Observation, former_states};
use crate::model::{Lsn, Result};
use crate::plan::BoundPlan;
use crate::sink::Destination;
use crate::source::{Source, WalCoverage, WalSpan};

pub struct DestinationForecast {
    pub name: String,
    pub plan: BoundPlan,
    pub engine: Forecast,
    pub adoptions: Vec<Adoption>,
    pub adoption_losses: Vec<Loss>,
}

impl DestinationForecast {
    pub(super) async fn new(
        pipeline: &Pipeline,
        destination: &Destination,
        plan: BoundPlan,
        stored: &Checkpoint,
        adopts: bool,
    ) -> Result<Self> {
        let observation = observe(pipeline, &plan, stored).await?;
        let (adoptions, adoption_losses) = match adopts {
            true => adoption::foresee(pipeline, destination, &plan, stored).await?,
            false => Default::default(),
        };
        let (source, capabilities) = (&*pipeline.source, destination.capabilities());
        Ok(Self {
            name: destination.name.clone(),
            engine: Forecast::new(&plan, stored, source, &observation, capabilities).await?,
            plan,
            adoptions,
            adoption_losses,
        })
    }

    pub fn losses(&self) -> Vec<Loss> {
        [&self.engine.losses[..], &self.adoption_losses].concat()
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
        let span = WalSpan {
            deployment: deployment.clone(),
            tables,
            since: position.wal.lsn,
            until: None,
        };
        let covered = source.covers(&[span]).await.pop().unwrap_or(Ok(false))?;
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
