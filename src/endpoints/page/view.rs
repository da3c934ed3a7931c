//! What the page shows of a pipeline's report.

use std::collections::BTreeMap;

use serde::Serialize;

use super::graph::Graph;
use super::rates::Rates;
use crate::endpoints::readiness::{live_fault, live_phase, without_rows};
use crate::engine::StreamReport;
use crate::model::Block;
use crate::runtime::{DestinationReport, Report};

#[derive(Serialize)]
pub struct PipelineView<'a> {
    name: String,
    /// `healthy`, `starting`, `loading`, `failing`, `standby` or `stopped`.
    state: &'static str,
    problems: Vec<Problem>,
    retained_wal_bytes: BTreeMap<String, u64>,
    graph: Option<&'a Graph>,
    destinations: Vec<DestinationView>,
}

#[derive(PartialEq, Serialize)]
struct Problem {
    message: String,
    remedy: Option<String>,
    /// False while graphtap retries.
    stopped: bool,
}

#[derive(Serialize)]
struct DestinationView {
    kind: String,
    /// Until it has streams.
    phase: String,
    rates: Vec<f64>,
    streams: Vec<StreamView>,
}

#[derive(Serialize)]
struct StreamView {
    subgraph: String,
    deployment: String,
    network: String,
    phase: String,
    block: Option<Block>,
    head: Option<Block>,
    /// A sink that is not working does not see the head move, so its lag is unknown.
    lag_blocks: Option<Block>,
    lag_seconds: f64,
    load_progress: Option<f64>,
    loaded_rows: u64,
    waiting: Option<String>,
}

impl<'a> PipelineView<'a> {
    pub fn new(
        name: String,
        report: &Report,
        graphs: &'a BTreeMap<String, Graph>,
        rates: &Rates,
        now: i64,
    ) -> Self {
        let destination = |own: &DestinationReport| {
            let phase = |stream: Option<&StreamReport>| match report {
                Report { stopped: true, .. } => "stopped".into(),
                Report { standby: true, .. } => "standby".into(),
                _ => live_phase(own, stream, now),
            };
            let stream = |stream| StreamView::new(stream, phase(Some(stream)));
            DestinationView {
                kind: own.kind.clone(),
                phase: phase(None),
                rates: rates.of(&name, &own.name),
                streams: own.streams.iter().map(stream).collect(),
            }
        };
        let destinations = Vec::from_iter(report.destinations.iter().map(destination));
        let problems = problems(report, now);
        let streams = || destinations.iter().flat_map(|own| &own.streams);
        let any_is = |phases: &[&str]| streams().any(|stream| phases.contains(&&*stream.phase));
        let state = match report {
            Report { stopped: true, .. } => "stopped",
            _ if !problems.is_empty() => "failing",
            Report { standby: true, .. } => "standby",
            _ if any_is(&["loading", "replaying", "waiting"]) => "loading",
            _ if any_is(&["starting"]) || streams().next().is_none() => "starting",
            _ => "healthy",
        };
        Self {
            graph: graphs.get(&name),
            name,
            state,
            problems,
            retained_wal_bytes: report.retained_wal.clone(),
            destinations,
        }
    }
}

impl StreamView {
    fn new(stream: &StreamReport, phase: String) -> Self {
        let works = phase == stream.phase.to_string();
        Self {
            subgraph: stream.key.subgraph.clone(),
            deployment: stream.deployment.hash.clone(),
            network: stream.deployment.network.clone(),
            phase,
            block: stream.block,
            head: stream.head,
            lag_blocks: stream.lag_blocks().filter(|_| works),
            lag_seconds: stream.lag_seconds,
            load_progress: stream.load_progress,
            loaded_rows: stream.loaded_rows,
            waiting: stream.waiting.clone().filter(|_| works),
        }
    }
}

fn problems(report: &Report, now: i64) -> Vec<Problem> {
    let mut all = Vec::new();
    let mut add = |message: Option<String>, remedy: &Option<String>, stopped| {
        let problem = message.map(|message| Problem {
            message: without_rows(&message),
            remedy: remedy.clone(),
            stopped,
        });
        all.extend(problem.filter(|problem| !all.contains(problem)));
    };
    add(report.error.clone(), &report.remedy, report.stopped);
    let is_active = !report.stopped && !report.standby;
    for own in report.destinations.iter().filter(|_| is_active) {
        add(live_fault(own, now), &own.remedy, own.stopped);
        add(own.held_wal.clone(), &None, false);
        for stream in &own.streams {
            add(stream.error.clone(), &None, false);
        }
    }
    all
}
