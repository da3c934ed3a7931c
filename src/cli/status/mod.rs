//! `graphtap status`: the report that `run` leaves in the source, beside graph-node's own.

mod delivery;

use std::collections::{BTreeMap, BTreeSet};
use std::io::IsTerminal;
use std::time::Duration;

use serde::Serialize;

use self::delivery::Delivery;
use super::list::retained_wal;
use super::output::{self, cell, count, narrow_table};
use crate::endpoints::{live_fault, live_phase};
use crate::engine::StreamReport;
use crate::model::{DeploymentKey, Error, Result, nearest, printable};
use crate::pipeline::{Plan, SubgraphRef, is_deployment_id};
use crate::runtime::{DestinationReport, Report};
use crate::source::catalog::{Catalog, Indexing, PRIMARY};
use crate::source::{Registration, Shard, registrations};

const REFRESH: Duration = Duration::from_secs(1);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";
/// `run` reports every two seconds.
const STALE_SECONDS: f64 = 10.0;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The pipeline's file, or its name as `graphtap list` shows it
    #[arg(value_name = "FILE|NAME")]
    pipeline: String,
    /// Refresh every second
    #[arg(long, short)]
    watch: bool,
    /// Print JSON, one line for each refresh
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Status {
    pipeline: String,
    /// `running`, `stopped` or `never run`.
    state: &'static str,
    reported_seconds_ago: Option<f64>,
    errors: Vec<String>,
    /// For the error that stopped the pipeline.
    remedy: Option<String>,
    #[serde(skip)]
    stopped_by_error: bool,
    sinks: Vec<Delivery>,
    subgraphs: Vec<Subgraph>,
    shards: BTreeMap<String, Registration>,
}

#[derive(Serialize)]
struct Subgraph {
    subgraph: String,
    deployment: String,
    blocks_behind_chain: Option<i64>,
    removed: bool,
    indexing: Option<Indexing>,
}

pub async fn status(args: Args, catalog: &Catalog) -> Result<()> {
    let (name, plan) = super::pipeline_named(&args.pipeline)?;
    let primary = Shard::primary(&name, catalog.shards());
    let redraws = args.watch && !args.json && std::io::stdout().is_terminal();
    loop {
        let status = catalog
            .shards()
            .primary()
            .promptly(read(&name, plan.as_ref(), &primary, catalog))
            .await;
        let status = match status {
            Ok(status) => status,
            Err(error) if args.watch && error.is_transient() => {
                tracing::warn!("{error}");
                tokio::time::sleep(REFRESH).await;
                continue;
            }
            Err(error) => return Err(error),
        };
        let text = if args.json {
            output::json(&status)?
        } else {
            status.to_text()
        };
        let is_read = output::offer(&format!(
            "{}{text}",
            if redraws { CLEAR_SCREEN } else { "" }
        ))?;
        if !args.watch && status.stopped_by_error {
            return Err(Error::definite(
                "the pipeline, or one of its sinks, has stopped with an error",
            ));
        }
        if !args.watch || !is_read {
            return Ok(());
        }
        tokio::time::sleep(REFRESH).await;
    }
}

async fn read(
    name: &str,
    plan: Option<&Plan>,
    primary: &Shard,
    catalog: &Catalog,
) -> Result<Status> {
    let mut known = registrations(catalog.shards().primary()).await?;
    let registration = known.extract_if(.., |known| known.name == name).next();
    if registration.is_none() && plan.is_none() {
        return Err(super::unknown_pipeline(name)
            .remedy(nearest(name, known.iter().map(|known| &known.name))));
    }
    let report = registration
        .as_ref()
        .and_then(|registration| registration.report.as_deref());
    let report: Report = report
        .map_or(Ok(Report::default()), serde_json::from_str)
        .map_err(|error| {
            Error::definite(format!("the pipeline's report cannot be read: {error}"))
                .remedy("use the version of graphtap that runs it")
        })?;
    let running = primary.is_locked().await?;
    let age = registration
        .as_ref()
        .and_then(|registration| registration.reported_seconds_ago);
    let live = running && !report.stopped && age.is_some_and(|age| age < STALE_SECONDS);
    let mut status = Status {
        pipeline: name.into(),
        state: match (running, &registration) {
            (true, _) => "running",
            (false, Some(_)) => "stopped",
            (false, None) => "never run",
        },
        reported_seconds_ago: age,
        errors: Vec::from_iter(report.error.clone()),
        remedy: report.remedy.clone(),
        stopped_by_error: report.stopped && report.error.is_some()
            || report
                .destinations
                .iter()
                .any(|destination| destination.stopped),
        sinks: Vec::new(),
        subgraphs: Vec::new(),
        shards: registration
            .map(|registration| (PRIMARY.into(), registration))
            .into_iter()
            .collect(),
    };
    let followed = status.add_subgraphs(&report, plan, catalog).await;
    for shard in followed.iter().map(|key| &key.shard) {
        if let (false, Ok(link)) = (
            status.shards.contains_key(shard),
            catalog.shards().get(shard),
        ) {
            // A shard that is away has already been reported with its subgraphs.
            let known = registrations(link).await.unwrap_or_default();
            status.shards.extend(
                known
                    .into_iter()
                    .find(|known| known.name == name)
                    .map(|known| (shard.clone(), known)),
            );
        }
    }
    for destination in &report.destinations {
        status.add_sinks(destination, live.then_some(report.unix_millis));
    }
    Ok(status)
}

impl Status {
    /// Those that `run` last followed, and those that the file's names now stand for.
    async fn add_subgraphs(
        &mut self,
        report: &Report,
        plan: Option<&Plan>,
        catalog: &Catalog,
    ) -> Vec<DeploymentKey> {
        let streams = report
            .destinations
            .iter()
            .flat_map(|destination| &destination.streams);
        let mut followed: BTreeMap<(String, i32), DeploymentKey> = streams
            .map(|stream| {
                (
                    (stream.key.subgraph.clone(), stream.deployment.id),
                    stream.deployment.clone(),
                )
            })
            .collect();
        let named = plan
            .iter()
            .flat_map(|plan| &plan.sources)
            .flat_map(|source| &source.subgraphs);
        let mut named = BTreeSet::from_iter(named.cloned());
        if plan.is_none() {
            named.extend(
                followed
                    .keys()
                    .map(|(label, _)| match is_deployment_id(label) {
                        true => SubgraphRef::Deployment(label.clone()),
                        false => SubgraphRef::Name(label.clone()),
                    }),
            );
        }
        for subgraph in &named {
            match catalog.resolve(subgraph).await {
                Ok(now) => drop(followed.insert(
                    (subgraph.label().into(), now.current.key.id),
                    now.current.key.clone(),
                )),
                Err(error) => self.add_error(error),
            }
        }
        let indexing = catalog.indexing(&Vec::from_iter(followed.values())).await;
        for (((subgraph, _), key), found) in followed.iter().zip(indexing) {
            let removed = matches!(found, Ok(None));
            let indexing = found.map_err(|error| self.add_error(error)).ok().flatten();
            self.subgraphs.push(Subgraph {
                subgraph: subgraph.clone(),
                deployment: key.hash.clone(),
                blocks_behind_chain: indexing.as_ref().and_then(Indexing::blocks_behind_chain),
                removed,
                indexing,
            });
        }
        followed.into_values().collect()
    }

    fn add_error(&mut self, error: Error) {
        if !self.errors.contains(&error.message) {
            self.errors.push(error.message);
        }
    }

    /// `live_at` is the time of the report, if it speaks of the present.
    fn add_sinks(&mut self, destination: &DestinationReport, live_at: Option<i64>) {
        let fault = match live_at {
            Some(now) => live_fault(destination, now),
            None => (destination.error.clone()).or(destination.source_error.clone()),
        };
        self.errors
            .extend(destination.held_wal.clone().filter(|_| live_at.is_some()));
        let phase = |stream: Option<&StreamReport>| match live_at {
            Some(now) => live_phase(destination, stream, now),
            None if self.state == "running" && !destination.stopped => "unknown".to_owned(),
            None => "stopped".to_owned(),
        };
        let common = || Delivery {
            sinks: destination.sinks.clone(),
            sink_type: destination.kind.clone(),
            destination: output::sinks(&destination.kind, &destination.sinks),
            phase: phase(None),
            error: fault.clone(),
            remedy: destination.remedy.clone(),
            ..Delivery::default()
        };
        let delivery = |stream: &StreamReport| {
            let flows = live_at.is_some() && fault.is_none() && stream.error.is_none();
            // A sink that is not working has not seen the head move since, nor a new version take over.
            let versions = self
                .subgraphs
                .iter()
                .filter(|known| known.subgraph == stream.key.subgraph);
            let head = versions
                .filter_map(|version| version.indexing.as_ref()?.head)
                .max();
            let head = if flows {
                stream.head
            } else {
                head.or(stream.head)
            };
            Delivery {
                sinks: stream.sinks.clone(),
                subgraph: Some(stream.key.subgraph.clone()),
                deployment: Some(stream.deployment.hash.clone()),
                phase: phase(Some(stream)),
                load_progress: stream.load_progress,
                block: stream.block,
                lag_blocks: StreamReport {
                    head,
                    ..stream.clone()
                }
                .lag_blocks(),
                lag_seconds: (flows && stream.block.is_some()).then_some(stream.lag_seconds),
                changes_per_second: live_at.map(|_| destination.changes_per_second),
                state_bytes: destination.state_bytes,
                waiting: stream.waiting.clone().filter(|_| flows),
                error: fault.clone().or(stream.error.clone()),
                ..common()
            }
        };
        let mut deliveries: Vec<Delivery> = destination.streams.iter().map(delivery).collect();
        if deliveries.is_empty() {
            deliveries.push(common());
        }
        self.sinks.append(&mut deliveries);
    }

    fn to_text(&self) -> String {
        let seen = self
            .reported_seconds_ago
            .filter(|age| self.state != "running" || *age >= STALE_SECONDS);
        let seen = seen.map_or_else(String::new, |age| {
            format!(", last seen {} ago", output::duration(age))
        });
        let mut parts = vec![format!(
            "{}: {}{seen}\n",
            printable(&self.pipeline),
            self.state
        )];
        parts.extend(delivery::tables(&self.sinks));
        if !self.subgraphs.is_empty() {
            let titles = [
                "SUBGRAPH",
                "DEPLOYMENT",
                "HEAD",
                "BEHIND CHAIN",
                "GRAPH-NODE",
            ];
            parts.push(narrow_table(
                titles,
                self.subgraphs.iter().map(Subgraph::to_row),
            ));
        }
        if !self.shards.is_empty() {
            let shards = self
                .shards
                .iter()
                .map(|(shard, held)| [shard.clone(), held.slot.clone(), retained_wal(held)]);
            parts.push(narrow_table(["SHARD", "SLOT", "RETAINED WAL"], shards));
        }
        let remedies = std::iter::once(&self.remedy).chain(std::iter::repeat(&None));
        let of_sinks = self
            .sinks
            .iter()
            .filter_map(|sink| Some((sink.error.as_ref()?, &sink.remedy)));
        let errors =
            self.errors
                .iter()
                .zip(remedies)
                .chain(of_sinks)
                .flat_map(|(error, remedy)| {
                    let error = Error {
                        remedy: remedy.clone(),
                        ..Error::definite(error)
                    };
                    Vec::from_iter(format!("error: {error}").lines().map(String::from))
                });
        let waits = delivery::waits(&self.sinks);
        let theirs = self.subgraphs.iter().filter_map(|subgraph| {
            let error = subgraph.indexing.as_ref()?.error.as_ref()?;
            Some(format!("graph-node, on {}: {error}", subgraph.subgraph))
        });
        let notes: indexmap::IndexSet<String> = errors.chain(waits).chain(theirs).collect();
        if !notes.is_empty() {
            parts.push(output::lines(&Vec::from_iter(notes)));
        }
        parts.join("\n")
    }
}

impl Subgraph {
    fn to_row(&self) -> [String; 5] {
        let state = match &self.indexing {
            Some(Indexing {
                activity,
                non_fatal_errors: 0,
                ..
            }) => activity.to_string(),
            Some(indexing) => format!(
                "{}, {}",
                indexing.activity,
                count(indexing.non_fatal_errors, "non-fatal error")
            ),
            None if self.removed => "removed".into(),
            None => "unknown".into(),
        };
        [
            self.subgraph.clone(),
            self.deployment.clone(),
            cell(self.indexing.as_ref().and_then(|indexing| indexing.head)),
            cell(
                self.blocks_behind_chain
                    .map(|blocks| count(blocks, "block")),
            ),
            state,
        ]
    }
}
