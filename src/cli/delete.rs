//! `graphtap delete`: undoes what `run` did to the source.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::ask::Question;
use super::output;
use crate::model::{Error, Result, nearest, printable};
use crate::runtime::Report;
use crate::source::catalog::Catalog;
use crate::source::{
    PostgresSource, Registration, Remains, Shard, SourceOptions, UNINSTALL, registrations,
};

/// How long to keep asking for the lock on a table that graph-node is using.
const PATIENCE: Duration = Duration::from_secs(60);
const PAUSE: Duration = Duration::from_millis(500);

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The pipeline's file, or its name as `graphtap list` shows it
    #[arg(value_name = "FILE|NAME")]
    pipeline: String,
    /// Do not ask first
    #[arg(long, short)]
    yes: bool,
}

pub async fn delete(args: Args, catalog: &Catalog) -> Result<()> {
    let (name, plan) = super::pipeline_named(&args.pipeline)?;
    let shown = printable(&name);
    let source = PostgresSource::new(&name, catalog.shards(), SourceOptions::default());
    let mut shards = Vec::new();
    let mut known = BTreeSet::new();
    for (shard, link) in catalog.shards().all() {
        for registration in registrations(link).await? {
            if registration.name == name {
                check_reach(&registration, catalog)?;
            }
            known.insert(registration.name);
        }
        let shard = source.shard(shard)?;
        shards.extend(shard.is_used().await?.then_some(shard));
    }
    match (shards.is_empty(), plan) {
        (false, _) => {}
        (true, Some(_)) => {
            return output::print(&format!("The source holds nothing of {shown}.\n"));
        }
        (true, None) => {
            return Err(super::unknown_pipeline(&name).remedy(nearest(&name, known)));
        }
    }

    let Some(_lock) = source.primary().try_lock().await? else {
        return Err(Error::definite(format!("the pipeline {shown} is running"))
            .remedy("stop `graphtap run`, and any standby of it, first"));
    };
    if !args.yes {
        let text =
            format!("Delete the slot and publication of {shown}? Its sinks keep their data.");
        Question {
            text: &text,
            flag: "--yes",
        }
        .confirm()?;
    }
    // The primary comes last, so that an interrupted delete still shows in `list`.
    for shard in shards.iter().rev() {
        let database = shard.link().database();
        let remains = remove(shard).await?;
        if shard.reset_wal_bound().await? {
            output::print(&format!(
                "Reset max_slot_wal_keep_size in {database}, which graphtap had set.\n"
            ))?;
        }
        let more = match remains {
            Remains::Nothing => {
                " It was the last, so graphtap's schema and guard are gone too.".into()
            }
            Remains::OtherPipelines => String::new(),
            Remains::Schema => format!(
                " It was the last. To remove graphtap's schema and guard too, have whoever installed them run:\n\n{UNINSTALL}"
            ),
        };
        output::print(&format!("Deleted {shown} from {database}.{more}\n"))?;
    }
    Ok(())
}

/// A slot left in a shard that cannot be reached would retain WAL with nothing to show for it.
fn check_reach(registration: &Registration, catalog: &Catalog) -> Result<()> {
    let report = registration
        .report
        .as_deref()
        .and_then(|json| serde_json::from_str::<Report>(json).ok());
    let destinations = report.into_iter().flat_map(|report| report.destinations);
    let mut tracks = destinations.flat_map(|destination| destination.streams);
    tracks.try_for_each(|track| catalog.shards().get(&track.deployment.shard).map(drop))
}

async fn remove(shard: &Shard) -> Result<Remains> {
    let start = Instant::now();
    let mut said = None;
    loop {
        match shard.remove().await {
            Err(error) if error.is_transient() && start.elapsed() < PATIENCE => {
                if said.as_ref() != Some(&error) {
                    tracing::warn!("{}", error.message);
                }
                said = Some(error);
                tokio::time::sleep(PAUSE).await;
            }
            Err(error) if error.is_transient() => {
                return Err(
                    error.remedy("run `graphtap delete` again later; it goes on where it stopped")
                );
            }
            done => return done,
        }
    }
}
