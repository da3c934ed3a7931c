//! `graphtap run`: runs pipelines until a signal stops them.

use std::path::PathBuf;
use std::sync::Arc;

use bytesize::ByteSize;
use clap::Args;
use futures_util::future::join_all;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::{Access, log, progress, read_plan, refuse_namesakes};
use crate::endpoints::{self, Graph, Reports};
use crate::model::{Error, Result, printable};
use crate::runtime::{self, Options, Pipeline, Report};

#[derive(Args)]
pub struct Run {
    /// Pipeline files
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Exit when all that was committed at the start is delivered
    #[arg(long)]
    once: bool,
    /// Serve a status page, /metrics, /healthz and /readyz, as on 127.0.0.1:9187
    #[arg(long, value_name = "ADDR", env = "GRAPHTAP_LISTEN")]
    listen: Option<String>,
    /// Take over rows that no graphtap pipeline wrote, and reconcile them
    #[arg(long)]
    adopt: bool,
    /// Go on despite these losses, by the ids in their errors; without ids, those that the last run stopped at
    #[arg(long, value_name = "ID", num_args = 0.., require_equals = true, value_delimiter = ',')]
    accept_loss: Option<Vec<String>>,
    /// The most WAL that a blocked sink may hold; past it, the WAL is released unless data would be lost
    #[arg(long, value_name = "SIZE", default_value_t = ByteSize(Options::default().max_retained_wal))]
    max_retained_wal: ByteSize,
    /// Make a slot although the source has no max_slot_wal_keep_size, so that its disk can fill
    #[arg(long)]
    unbounded_wal: bool,
    #[arg(long, hide = true, env = "GRAPHTAP_CHUNK_ROWS", value_parser = clap::value_parser!(i64).range(1..=1_000_000))]
    chunk_rows: Option<i64>,
    #[arg(long, hide = true, env = "GRAPHTAP_CATCH_UP_BYTES", default_value_t = Options::default().catch_up_bytes)]
    catch_up_bytes: u64,
}

impl Run {
    pub(super) async fn execute(self, access: &Access) -> Result<()> {
        let stop = stop_signal()?;
        let plans = Vec::from_iter(self.files.iter().map(|file| read_plan(file)));
        let options = Options {
            peers: plans
                .iter()
                .flatten()
                .filter(|_| self.adopt)
                .cloned()
                .collect(),
            once: self.once,
            adopt: self.adopt,
            max_retained_wal: self.max_retained_wal.as_u64(),
            releases_wal: true,
            unbounded_wal: self.unbounded_wal,
            chunk_rows: self.chunk_rows,
            accept_loss: self.accept_loss,
            catch_up_bytes: self.catch_up_bytes,
            state_dir: access.state_dir(),
        };
        // Each file stands alone: one that is broken, or fails later, stops no other.
        let several = self.files.len() > 1;
        let shards = access.shards();
        let (mut pipelines, mut broken) = (Vec::new(), Vec::new());
        for (file, plan) in self.files.iter().zip(plans) {
            let pipeline = plan.and_then(|plan| {
                Pipeline::new(plan, shards.clone()?, access.secrets(), options.clone())
            });
            match pipeline {
                Ok(pipeline) => pipelines.push(Arc::new(pipeline)),
                Err(error) => broken.push((log::shown(file), error)),
            }
        }
        let mut errors: Vec<Error> = broken.iter().map(|(_, error)| error.clone()).collect();
        errors.dedup();
        if pipelines.is_empty() {
            return Error::all(errors);
        }
        refuse_namesakes(pipelines.iter().map(|pipeline| &pipeline.plan))?;
        for (file, error) in &broken {
            tracing::info_span!("run", pipeline = %file).in_scope(|| log::report_in_log(error));
        }
        if let Some(address) = &self.listen {
            let graphs = pipelines.iter().map(|pipeline| {
                let graph = Graph::of(&pipeline.plan, &pipeline.destinations);
                (pipeline.plan.name.clone(), graph)
            });
            let reports = reports(pipelines.clone(), broken);
            endpoints::listen(address, reports, graphs.collect()).await?;
        }

        let runs = pipelines.iter().map(async |pipeline| {
            let (name, run) = (
                printable(&pipeline.plan.name),
                runtime::run(pipeline.clone(), stop.clone()),
            );
            if !several {
                return run.await;
            }
            let span = tracing::info_span!("run", pipeline = %name);
            run.instrument(span.clone()).await.map_err(|error| {
                span.in_scope(|| log::report_in_log(&error));
                error.at(format_args!("pipeline `{name}`"))
            })
        });
        let outcomes = progress::show_while(&pipelines, join_all(runs)).await;
        errors.extend(outcomes.into_iter().filter_map(Result::err));
        Error::all(errors)
    }
}

/// A broken file shows as a stopped pipeline. Its error quotes the file, so it stays in the log.
fn reports(pipelines: Vec<Arc<Pipeline>>, broken: Vec<(String, Error)>) -> Reports {
    let stopped = Report {
        stopped: true,
        error: Some("it could not start; the log says why".into()),
        ..Report::default()
    };
    Arc::new(move || {
        let live = pipelines
            .iter()
            .map(|pipeline| (pipeline.plan.name.clone(), pipeline.monitor.report()));
        let broken = broken
            .iter()
            .map(|(file, _)| (file.clone(), stopped.clone()));
        live.chain(broken).collect()
    })
}

/// Is cancelled by SIGTERM or Ctrl-C.
fn stop_signal() -> Result<CancellationToken> {
    let stop = CancellationToken::new();
    for kind in [SignalKind::terminate(), SignalKind::interrupt()] {
        let mut signals = signal(kind)
            .map_err(|error| Error::definite(format!("cannot listen for signals: {error}")))?;
        let stop = stop.clone();
        tokio::spawn(async move {
            signals.recv().await;
            stop.cancel();
        });
    }
    Ok(stop)
}
