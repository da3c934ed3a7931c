//! `graphtap delete`: undoes what `run` did to the source.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::ask::Question;
use super::{Access, output};
use crate::checkpoint::SourceId;
use crate::model::{Error, Result, nearest, printable};
use crate::pipeline::Plan;
use crate::runtime::{Report, StateFolder};
use crate::sink::{Context, Destination};
use crate::source::catalog::Catalog;
use crate::source::{
    PipelineLock, PostgresSource, Registration, Remains, Shard, SourceOptions, Store, UNINSTALL,
    registrations,
};

/// How long to keep asking for the lock on a table that graph-node is using.
const PATIENCE: Duration = Duration::from_secs(60);
const PAUSE: Duration = Duration::from_millis(500);
const CLEAN_SINKS: Question<'_> = Question {
    text: "Also remove the progress rows and checkpoint topics from the sinks?",
    flag: "--clean-sinks",
};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Pipelines' files, or their names as `graphtap list` shows them
    #[arg(required = true, value_name = "FILE|NAME")]
    pipelines: Vec<String>,
    /// Also remove the progress rows and checkpoint topics from the sinks
    #[arg(long)]
    clean_sinks: bool,
    /// Do not ask first
    #[arg(long, short)]
    yes: bool,
}

pub async fn delete(args: Args, access: &Access) -> Result<()> {
    let catalog = access.catalog()?;
    // All are looked at first, so that one mistake deletes nothing.
    let mut all: Vec<Deletion> = Vec::new();
    let mut files = BTreeMap::new();
    for word in &args.pipelines {
        let (name, plan) = super::pipeline_named(word)?;
        if plan.is_some()
            && let Some(other) = files
                .insert(name.clone(), word)
                .filter(|other| *other != word)
        {
            let cause = format!("{other} and {word} are both the pipeline `{name}`");
            return Err(Error::invalid(printable(&cause)).remedy("give the one that it last ran"));
        }
        if all.iter().all(|known| known.name != name) {
            all.push(Deletion::find(name, plan, &catalog, access, args.clean_sinks).await?);
        }
    }
    let held = all.iter().filter(|one| !one.shards.is_empty());
    let held = Vec::from_iter(held.map(|one| printable(&one.name)));
    if !args.yes && !held.is_empty() {
        let names = output::some_of(&held, held.len());
        let text = format!("Delete the slot and publication of {names}? Sinks keep their data.");
        let flag = "--yes";
        Question { text: &text, flag }.confirm()?;
    }
    let may_clean = all.iter().any(|one| !one.destinations.is_empty());
    let cleans =
        args.clean_sinks || may_clean && !args.yes && !held.is_empty() && CLEAN_SINKS.agrees()?;

    // The source comes first: a sink that is away must not keep a slot there.
    for one in &all {
        one.remove_from_source().await?;
        if let Some(state_dir) = access.state_dir() {
            StateFolder::new(&state_dir, &one.source, &one.name).retain(&[]);
        }
    }
    let mut problems = Vec::new();
    for one in all.iter().filter(|_| cleans) {
        for destination in &one.destinations {
            let cleaned = one.clean(destination, access).await;
            problems.extend(
                cleaned
                    .map_err(|error| error.in_sink(&destination.name))
                    .err(),
            );
        }
    }
    if may_clean && !cleans {
        eprintln!("Progress rows and checkpoint topics stay; --clean-sinks removes them.");
    }
    Error::all(problems)
}

/// One pipeline, locked so that nothing starts it meanwhile.
struct Deletion {
    name: String,
    primary: Arc<Shard>,
    source: SourceId,
    /// Those that hold something of it.
    shards: Vec<Arc<Shard>>,
    /// Those that may, as far as their secrets are at hand.
    destinations: Vec<Destination>,
    _lock: PipelineLock,
}

impl Deletion {
    async fn find(
        name: String,
        plan: Option<Plan>,
        catalog: &Catalog,
        access: &Access,
        needs_sinks: bool,
    ) -> Result<Self> {
        let source = PostgresSource::new(&name, catalog.shards(), SourceOptions::default());
        let (mut shards, mut known) = (Vec::new(), BTreeSet::new());
        for (shard, link) in catalog.shards().all() {
            for registration in registrations(link).await? {
                if registration.name == name {
                    check_reach(&registration, catalog)?;
                }
                known.insert(registration.name);
            }
            let shard = source.shard(shard)?;
            shards.extend(shard.is_used().await?.then(|| shard.clone()));
        }
        let shown = printable(&name);
        let destinations = match plan {
            Some(plan) => Destination::all(&plan.sinks, &access.secrets()),
            None if shards.is_empty() => {
                return Err(super::unknown_pipeline(&name).remedy(nearest(&name, known)));
            }
            None => Err(Error::invalid(format!("the sinks of {shown} are unknown"))
                .remedy("give its file, or leave out --clean-sinks")),
        };
        let mut destinations = match destinations {
            Err(error) if needs_sinks => return Err(error),
            found => found.unwrap_or_default(),
        };
        // The others keep their position in the source, or among their own rows and files.
        destinations.retain(|destination| destination.capabilities().atomic);
        let primary = source.primary().clone();
        let Some(lock) = primary.try_lock().await? else {
            return Err(Error::definite(format!("the pipeline {shown} is running"))
                .remedy("stop `graphtap run`, and any standby of it, first"));
        };
        Ok(Self {
            name,
            source: Store(primary.clone()).source_id().await?,
            primary,
            shards,
            destinations,
            _lock: lock,
        })
    }

    async fn remove_from_source(&self) -> Result<()> {
        let shown = printable(&self.name);
        if self.shards.is_empty() {
            return output::print(&format!("The source holds nothing of {shown}.\n"));
        }
        // The primary comes last, so that an interrupted delete still shows in `list`.
        for shard in self.shards.iter().rev() {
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

    async fn clean(&self, destination: &Destination, access: &Access) -> Result<()> {
        let store = Arc::new(Store(self.primary.clone()));
        let context = Context::new(&self.name, access.secrets(), false, store);
        let mut sink = destination.connect(&context).await?;
        let Some(stored) = sink.checkpoint().await? else {
            return Ok(());
        };
        stored.check_source(&self.source)?;
        let removed = sink.forget().await?;
        let lines = removed.iter().map(|what| {
            let (sink, name) = (&destination.name, &self.name);
            format!("Removed {what} of {name} from the sink {sink}.")
        });
        output::print(&output::lines(&Vec::from_iter(lines)))
    }
}

/// A slot left in a shard that cannot be reached would retain WAL with nothing to show for it.
fn check_reach(registration: &Registration, catalog: &Catalog) -> Result<()> {
    let report = registration
        .report
        .as_deref()
        .and_then(|json| serde_json::from_str::<Report>(json).ok());
    let destinations = report.into_iter().flat_map(|report| report.destinations);
    let mut streams = destinations.flat_map(|destination| destination.streams);
    streams.try_for_each(|stream| catalog.shards().get(&stream.deployment.shard).map(drop))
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
