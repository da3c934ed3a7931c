//! How far each subgraph has come in each destination, with a row for all that are alike.

use bytesize::ByteSize;
use indexmap::IndexMap;
use serde::Serialize;

use crate::cli::output::{self, cell, count, narrow_table, some_of};
use crate::model::{Block, short_hash};

/// Up to this many that are alike keep a row each.
const SHOWN_APART: usize = 3;

/// Sinks that take one subgraph at one position.
#[derive(Default, Serialize)]
pub struct Delivery {
    pub sinks: Vec<String>,
    pub sink_type: String,
    /// Describes the sinks that share its connection.
    #[serde(skip)]
    pub destination: String,
    pub subgraph: Option<String>,
    pub deployment: Option<String>,
    pub phase: String,
    pub load_progress: Option<f64>,
    pub block: Option<Block>,
    /// Behind the subgraph, not counting confirmations.
    pub lag_blocks: Option<Block>,
    pub lag_seconds: Option<f64>,
    /// Of all that goes through the sinks' connection.
    pub changes_per_second: Option<f64>,
    /// Of the joins and aggregates of those sinks.
    pub state_bytes: Option<u64>,
    pub waiting: Option<String>,
    pub error: Option<String>,
    pub remedy: Option<String>,
}

/// A heading and a table for each destination.
pub fn tables(all: &[Delivery]) -> impl Iterator<Item = String> {
    all.chunk_by(|a, b| a.destination == b.destination)
        .map(|own| {
            let rate = own[0].changes_per_second;
            let rate = rate.map_or_else(String::new, |rate| format!(": {rate:.0} changes/s"));
            let state = own[0]
                .state_bytes
                .map(|bytes| format!(", with {} of state", ByteSize(bytes)));
            let rate = rate + &state.unwrap_or_default();
            let mut alike: IndexMap<_, Vec<&Delivery>> = IndexMap::new();
            for delivery in own {
                let kind = (&delivery.phase, delivery.lag_blocks > Some(0));
                alike.entry(kind).or_default().push(delivery);
            }
            let rows = alike.values_mut().flat_map(|alike| {
                alike.sort_by_key(|delivery| std::cmp::Reverse(delivery.lag_blocks));
                let together = if alike.len() > SHOWN_APART {
                    alike.len()
                } else {
                    1
                };
                alike.chunks(together).map(row)
            });
            let titles = [
                "SUBGRAPH",
                "DEPLOYMENT",
                "PHASE",
                "BLOCK",
                "BEHIND SUBGRAPH",
            ];
            output::wrap("", &format!("The {}{rate}", own[0].destination))
                + &narrow_table(titles, rows)
        })
}

/// The first is the furthest behind.
fn row(alike: &[&Delivery]) -> [String; 5] {
    let (first, alone) = (alike[0], alike.len() == 1);
    let subgraphs = Vec::from_iter(alike.iter().map(|own| cell(own.subgraph.as_ref())));
    let loaded: Option<f64> = alike.iter().map(|own| own.load_progress).sum();
    let percent = loaded.map_or_else(String::new, |done| {
        format!(" ({:.0}% loaded)", done * 100.0 / alike.len() as f64)
    });
    let late = first.lag_seconds.filter(|seconds| *seconds >= 1.0);
    let late = late.map_or_else(String::new, |late| format!(", {}", output::duration(late)));
    let lag = cell(first.lag_blocks.map(|blocks| count(blocks, "block"))) + &late;
    let same_block = alike.iter().all(|own| own.block == first.block);
    [
        some_of(&subgraphs, 1),
        cell(
            first
                .deployment
                .as_deref()
                .filter(|_| alone)
                .map(short_hash),
        ),
        first.phase.clone() + &percent,
        cell(first.block.filter(|_| same_block)),
        match !alone && first.lag_blocks > Some(0) {
            true => format!("up to {lag}"),
            false => lag,
        },
    ]
}

/// A line for each reason, with the subgraphs that wait for it.
pub fn waits(all: &[Delivery]) -> Vec<String> {
    let mut reasons: IndexMap<&String, indexmap::IndexSet<&String>> = IndexMap::new();
    for delivery in all {
        if let Some((reason, subgraph)) = delivery.waiting.as_ref().zip(delivery.subgraph.as_ref())
        {
            reasons.entry(reason).or_default().insert(subgraph);
        }
    }
    let lines = reasons
        .into_iter()
        .map(|(reason, all)| format!("{}: {reason}", some_of(&Vec::from_iter(all), 2)));
    lines.collect()
}
