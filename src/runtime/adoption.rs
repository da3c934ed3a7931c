//! What `--adopt` would do to the rows that no pipeline wrote, found by reading the sink back.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::pipeline::Pipeline;
use crate::checkpoint::Checkpoint;
use crate::engine::Loss;
use crate::model::{Block, BlockRange, CHAIN_COLUMN, Result, printable};
use crate::plan::{Binding, BoundPlan, Deployments, FeedMapping, FeedRows, ResultRows, bind};
use crate::sink::Destination;
use crate::sink::inspect::{Gathered, Inspect, RowStatus, RowSummary, Rows, Scope};
use crate::source::Source;

/// The rows of one chain in one table or topic.
#[derive(Debug, Clone, Default, Serialize)]
pub struct Adoption {
    pub target: String,
    /// `None` for rows that do not say.
    pub chain: Option<String>,
    /// Rows that the source has too, and that are updated in place.
    pub matched: u64,
    /// Rows that only the source has.
    pub inserted: u64,
    /// Rows that only the target has.
    pub deleted: u64,
    /// Of those, the history that the source has pruned, which stays.
    pub kept: u64,
}

/// By chain.
type Counts = BTreeMap<Option<String>, Adoption>;

/// The chains of one target that `--adopt` would only delete. That is no adoption: the chain has
/// another name here, its subgraph is not in the file, or this is the wrong table.
fn losses(adoptions: &[Adoption], networks: &BTreeSet<&str>) -> Vec<Loss> {
    let unmatched = adoptions
        .iter()
        .filter(|rows| rows.deleted > 0 && rows.matched + rows.kept == 0);
    let known =
        Vec::from_iter(networks.iter().map(|name| format!("`{}`", printable(name)))).join(", ");
    let loss = |Adoption {
                    target,
                    chain,
                    deleted,
                    ..
                }: &Adoption| {
        let which = match chain {
            Some(chain) => format!("whose `{CHAIN_COLUMN}` is `{:.100}`", printable(chain)),
            None => format!("that have no `{CHAIN_COLUMN}`"),
        };
        let remedy = match chain
            .as_deref()
            .is_some_and(|chain| networks.contains(chain))
        {
            true => {
                "check that this is the subgraph that filled it, and wait until that has synced"
                    .into()
            }
            false => format!(
                "graph-node calls the pipeline's networks {known}, so set `{CHAIN_COLUMN}` to that name; \
                 if the rows are another subgraph's, add it, or give its file to the same `run --adopt`"
            ),
        };
        let message = format!(
            "--adopt would delete all {deleted} rows of `{}` {which}, since none matches a row of the source",
            printable(target)
        );
        Loss::new(
            ["adopt", target, chain.as_deref().unwrap_or_default()],
            message,
            remedy,
        )
    };
    unmatched.map(loss).collect()
}

/// The adoptions of a destination's targets, and what they would lose.
pub async fn foresee(
    pipeline: &Pipeline,
    destination: &Destination,
    plan: &BoundPlan,
    checkpoint: &Checkpoint,
) -> Result<(Vec<Adoption>, Vec<Loss>)> {
    let mut targets: BTreeMap<&str, Vec<(&Binding, &FeedMapping)>> = BTreeMap::new();
    let bindings = Vec::from_iter(plan.streams.iter().map(|stream| stream.current.clone()));
    for binding in &bindings {
        for mapping in binding.mappings.iter().filter(|it| !it.feed.is_input()) {
            let served = checkpoint.served(&mapping.feed.id);
            if !served.is_some_and(|(_, feed)| mapping.is_loaded_as(feed)) {
                targets
                    .entry(&mapping.feed.target)
                    .or_default()
                    .push((binding, mapping));
            }
        }
    }
    let (mut all, mut lost) = (Vec::new(), Vec::new());
    let mut sink = destination.connect(&pipeline.context).await?;
    let Some(sink) = sink.inspect() else {
        return Ok((all, lost));
    };
    for (target, feeds) in targets {
        let mut counts = count(pipeline, sink, &bindings, &feeds).await?;
        if counts.is_empty() {
            continue;
        }
        let networks = BTreeSet::from_iter(
            feeds
                .iter()
                .map(|(binding, _)| &*binding.deployment.key.network),
        );
        let mut adopting = peer_networks(pipeline, target).await?;
        counts.retain(|chain, _| {
            chain
                .as_ref()
                .is_none_or(|chain| networks.contains(&**chain) || !adopting.contains(chain))
        });
        adopting.extend(networks.iter().map(|network| network.to_string()));
        pipeline.context.set_adopting(target, adopting);
        let adoptions = counts.into_iter().map(|(chain, rows)| Adoption {
            target: target.into(),
            chain,
            ..rows
        });
        let adoptions = Vec::from_iter(adoptions);
        lost.extend(losses(&adoptions, &networks));
        all.extend(adoptions);
    }
    Ok((all, lost))
}

/// Nothing, if the target has no foreign rows.
async fn count(
    pipeline: &Pipeline,
    sink: &mut dyn Inspect,
    bindings: &[Binding],
    feeds: &[(&Binding, &FeedMapping)],
) -> Result<Counts> {
    let scope = |mapping: &FeedMapping| Scope {
        feed: mapping.feed.clone(),
        volatile: Vec::new(),
        range_column: mapping
            .range_column
            .filter(|_| mapping.keeps_pruned_versions()),
        ranges: None,
    };
    let (source, mut counts) = (&*pipeline.source, Counts::new());
    let foreign = sink.foreign_rows(&scope(feeds[0].1)).await?;
    if foreign.is_empty() {
        return Ok(counts);
    }
    let (mut expected, mut pruned) = (Rows::default(), BTreeMap::<&str, Block>::new());
    for (binding, mapping) in feeds {
        let Some(state) = source.state(&binding.deployment).await? else {
            continue;
        };
        let Some(head) = state.head.filter(|_| !mapping.start_at_latest) else {
            continue;
        };
        let network = &binding.deployment.key.network;
        pruned.extend(state.pruned.then_some((&**network, state.earliest)));
        let block = head
            .block
            .saturating_sub_unsigned(binding.key.confirmations);
        // The table is not tapped yet, so the role may lack a grant, which this names.
        source.tail(&binding.deployment, mapping.table, 0).await?;
        let mut rows = FeedRows::new(source, binding, mapping, block, None, i64::MIN..=i64::MAX);
        let mut result = ResultRows::new(mapping, pipeline.options.state_dir.as_deref())?;
        if let Some(result) = &mut result {
            result
                .add_latest(source, &ResultRows::inputs(bindings, mapping))
                .await?;
        }
        let (mut gathered, mut has_more) = (Gathered::default(), true);
        while has_more {
            let changes = match &mut result {
                Some(result) => result.next_rows()?,
                None => rows.next().await?.map(|batch| batch.required),
            };
            has_more = changes.is_some();
            let Some(changes) = gathered.add(changes) else {
                continue;
            };
            for key in sink.adoption_keys(&scope(mapping), changes).await? {
                expected.push(&RowSummary {
                    key,
                    chain: Some(network.clone()),
                    ..RowSummary::default()
                })?;
            }
        }
    }
    let mut any = false;
    foreign.join(expected, |stored, expected| {
        let stored = stored.filter(|stored| stored.status == RowStatus::Foreign);
        any |= stored.is_some();
        match (stored, expected) {
            (Some(row), Some(_)) => counts.entry(row.chain).or_default().matched += 1,
            (None, Some(row)) => counts.entry(row.chain).or_default().inserted += 1,
            (Some(row), None) if is_pruned(&row, &pruned) => {
                counts.entry(row.chain).or_default().kept += 1
            }
            (Some(row), None) => counts.entry(row.chain).or_default().deleted += 1,
            (None, None) => {}
        }
    })?;
    counts.retain(|_, _| any);
    Ok(counts)
}

/// `pruned` has the block that each network's subgraph is pruned to.
fn is_pruned(row: &RowSummary, pruned: &BTreeMap<&str, Block>) -> bool {
    let block = match &row.chain {
        Some(chain) => pruned.get(&**chain),
        None => pruned.values().max(),
    };
    let range = row.block_range.as_deref().and_then(BlockRange::parse);
    range
        .zip(block)
        .is_some_and(|(range, block)| range.closed_by(*block))
}

/// The networks whose rows the other pipelines of this run adopt in a target of that name.
async fn peer_networks(pipeline: &Pipeline, target: &str) -> Result<BTreeSet<String>> {
    let mut networks = BTreeSet::new();
    for plan in pipeline
        .options
        .peers
        .iter()
        .filter(|plan| plan.name != pipeline.plan.name)
    {
        let mut deployments = Deployments::new();
        for subgraph in plan.sources.iter().flat_map(|source| &source.subgraphs) {
            match pipeline.catalog.resolve(subgraph).await {
                Ok(found) => drop(deployments.insert(subgraph.label().into(), found.current)),
                Err(error) if error.is_transient() => return Err(error),
                // That pipeline reports it, and adopts nothing.
                Err(_) => {}
            }
        }
        let bindings = bind(plan, &plan.sinks, &deployments).unwrap_or_default();
        let feeds = bindings
            .iter()
            .flat_map(|binding| &binding.mappings)
            .map(|mapping| &mapping.feed);
        networks.extend(
            feeds
                .filter(|feed| feed.target == target)
                .map(|feed| feed.deployment.network.clone()),
        );
    }
    Ok(networks)
}
