//! Compares sinks with the source, and has the pipeline's writer mend those that differ.
//! `docs/verify.md` is the manual.

mod comparison;
mod finding;
mod reorgs;
mod tally;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use self::comparison::{Comparison, NoVerdict};
pub use self::finding::{Differences, Finding, Keys, Verdict};
use crate::checkpoint::Checkpoint;
use crate::model::{Error, FeedId, Result};
use crate::plan::{Binding, Deployments, FeedMapping, bind};
use crate::runtime::{self, Pipeline};
use crate::sink::{Destination, Sink};

const PAUSE: Duration = Duration::from_millis(200);
/// However long each takes, so that one reorg does not end the matter for a large table.
const LEAST_ATTEMPTS: u32 = 3;

pub struct Verifier {
    /// Made with `once`, since a repair may have to run it.
    pub pipeline: Arc<Pipeline>,
    /// How long to go on trying a feed while the source cannot be read as of the sink's block.
    pub patience: Duration,
}

impl Verifier {
    pub async fn verify(&self) -> Result<Vec<Finding>> {
        self.verify_where(&|_| true).await
    }

    async fn verify_where(&self, wanted: &dyn Fn(&FeedId) -> bool) -> Result<Vec<Finding>> {
        let Pipeline {
            catalog,
            destinations,
            ..
        } = &*self.pipeline;
        catalog.check().await?;
        let mut current = Deployments::new();
        for subgraph in self.pipeline.subgraphs() {
            current.insert(
                subgraph.label().into(),
                catalog.resolve(subgraph).await?.current,
            );
        }
        let mut findings = Vec::new();
        for destination in destinations {
            let mut sink = None;
            let checkpoint = async {
                self.connected(destination, &mut sink)
                    .await?
                    .checkpoint()
                    .await
            }
            .await;
            let stored = checkpoint.as_ref().ok().and_then(Option::as_ref);
            for binding in self.bindings(destination, &current, stored).await? {
                for mapping in binding
                    .mappings
                    .iter()
                    .filter(|mapping| wanted(&mapping.feed.id))
                {
                    let verdict = match &checkpoint {
                        Ok(_) => {
                            self.verify_feed(destination, &mut sink, &binding, mapping)
                                .await
                        }
                        Err(error) => Err(error.clone()),
                    };
                    let feed = &mapping.feed;
                    findings.push(Finding {
                        sink: feed.sink.clone(),
                        target: feed.target.clone(),
                        subgraph: feed.subgraph.clone(),
                        entity: feed.entity.clone(),
                        feed: feed.id.clone(),
                        repaired: false,
                        verdict: verdict.unwrap_or_else(|error| Verdict::Inconclusive {
                            reason: error.to_string(),
                        }),
                    });
                }
            }
        }
        findings.sort_by(|a, b| {
            (&a.sink, &a.target, &a.subgraph).cmp(&(&b.sink, &b.target, &b.subgraph))
        });
        Ok(findings)
    }

    async fn connected<'a>(
        &self,
        destination: &Destination,
        sink: &'a mut Option<Box<dyn Sink>>,
    ) -> Result<&'a mut Box<dyn Sink>> {
        Ok(match sink {
            Some(sink) => sink,
            None => sink.insert(destination.connect(&self.pipeline.context).await?),
        })
    }

    /// Each stream with the deployment that serves it, which a new version may be about to replace.
    async fn bindings(
        &self,
        destination: &Destination,
        current: &Deployments,
        checkpoint: Option<&Checkpoint>,
    ) -> Result<Vec<Binding>> {
        let Pipeline { plan, catalog, .. } = &*self.pipeline;
        let mut bindings = bind(plan, &destination.sinks, current)?;
        for binding in &mut bindings {
            let mut streams = checkpoint.iter().flat_map(|checkpoint| &checkpoint.streams);
            let former = streams.find(|stream| {
                stream.serves()
                    && stream.key == binding.key
                    && stream.deployment != binding.deployment.key
            });
            if let Some(stream) = former
                && let Some(deployment) = catalog.deployment(&stream.deployment).await?
            {
                let mut deployments = current.clone();
                deployments.insert(stream.key.subgraph.clone(), deployment);
                let mut rebound = bind(plan, &destination.sinks, &deployments)
                    .into_iter()
                    .flatten();
                if let Some(former) = rebound.find(|former| former.key == stream.key) {
                    *binding = former;
                }
            }
        }
        Ok(bindings)
    }

    async fn verify_feed(
        &self,
        destination: &Destination,
        connection: &mut Option<Box<dyn Sink>>,
        binding: &Binding,
        mapping: &FeedMapping,
    ) -> Result<Verdict> {
        let mut comparison = Comparison::new(&self.pipeline, binding, mapping);
        let (start, mut attempts) = (Instant::now(), 0);
        loop {
            let Some(sink) = self.connected(destination, connection).await?.inspect() else {
                return Ok(Verdict::Skipped);
            };
            let error = match comparison.attempt(sink).await {
                Ok(verdict) => return Ok(verdict),
                Err(error) => error,
            };
            // It may be in the middle of a transaction.
            *connection = None;
            attempts += 1;
            // Without a writer, the sink's block stays where it is.
            let moves = self.is_running().await?;
            let error = match error {
                NoVerdict::Failed(error) => error,
                NoVerdict::NotLoaded if moves => Error::transient("its load has not ended"),
                NoVerdict::NotLoaded => {
                    let reason = "it has not been loaded as the file describes it".into();
                    return Ok(Verdict::Absent { reason });
                }
            };
            if !error.is_transient()
                || attempts >= LEAST_ATTEMPTS && (!moves || start.elapsed() > self.patience)
            {
                return Err(error);
            }
            sleep(PAUSE).await;
        }
    }

    async fn is_running(&self) -> Result<bool> {
        self.pipeline.source.primary().is_locked().await
    }

    /// Verifies, has what is wrong reloaded, and verifies that again. A sink writes only the
    /// differences on a reload.
    pub async fn repair(&self) -> Result<Vec<Finding>> {
        let mut findings = self.verify().await?;
        let unsure = |finding: &Finding| {
            matches!(
                finding.verdict,
                Verdict::Inconclusive { .. } | Verdict::Absent { .. }
            )
        };
        if findings.iter().any(unsure) {
            // Running the pipeline loads what is absent, and brings a stale block up to date.
            let feeds = findings
                .iter()
                .filter(|finding| unsure(finding))
                .map(|finding| finding.feed.clone());
            let feeds = feeds.collect();
            let ran = self.run_unless_running().await?;
            self.revise(&mut findings, &feeds, ran).await?;
        }
        let mut requested = Vec::new();
        for Finding {
            sink,
            feed,
            target,
            verdict,
            ..
        } in &findings
        {
            if let Verdict::Different {
                epoch, differences, ..
            } = verdict
            {
                for (kind, keys) in differences.kinds() {
                    tracing::info!("{target}: {} {kind}, to be repaired", keys.count);
                }
                self.pipeline.store.request_repair(feed, *epoch).await?;
                requested.push((sink.clone(), feed.clone(), *epoch));
            }
        }
        if !requested.is_empty() {
            while !self.are_reloaded(&requested).await? {
                if self.run_unless_running().await? {
                    break;
                }
                self.check_not_stopped(&requested).await?;
                sleep(PAUSE).await;
            }
            let feeds = requested.into_iter().map(|(_, feed, _)| feed).collect();
            self.revise(&mut findings, &feeds, true).await?;
        }
        Ok(findings)
    }

    /// Returns whether this process ran the pipeline.
    async fn run_unless_running(&self) -> Result<bool> {
        if self.is_running().await? {
            return Ok(false);
        }
        let pipeline = self.pipeline.clone();
        let (run, reports) = (
            runtime::run(pipeline.clone(), CancellationToken::new()),
            &pipeline.monitor,
        );
        // Another process may have taken the lock just now, and would then never give it up.
        let overtaken = async {
            while !reports.report().standby {
                sleep(PAUSE).await;
            }
        };
        tokio::select! {
            ended = run => ended.map(|()| true),
            () = overtaken => Ok(false),
        }
    }

    /// The running pipeline would never reload a sink that an error has stopped.
    async fn check_not_stopped(&self, requested: &[(String, FeedId, u32)]) -> Result<()> {
        let report = self.pipeline.last_report().await?;
        let mut stopped = report.destinations.into_iter().filter(|sink| sink.stopped);
        let Some(sink) =
            stopped.find(|sink| requested.iter().any(|(name, ..)| sink.sinks.contains(name)))
        else {
            return Ok(());
        };
        let error = Error::definite(sink.error.unwrap_or_default());
        Err(error.remedy("mend that, and start `graphtap run` again; it then makes the repair"))
    }

    async fn are_reloaded(&self, requested: &[(String, FeedId, u32)]) -> Result<bool> {
        let mut reloaded = BTreeSet::new();
        for destination in &self.pipeline.destinations {
            let read = async {
                destination
                    .connect(&self.pipeline.context)
                    .await?
                    .checkpoint()
                    .await
            };
            let checkpoint = match timeout(self.patience, read).await {
                Ok(Err(error)) if !error.is_transient() => return Err(error),
                read => read.ok().and_then(Result::ok).flatten().unwrap_or_default(),
            };
            let is_newer = |(sink, feed, epoch): &&(String, FeedId, u32)| {
                destination.sinks.iter().any(|own| own.name == *sink)
                    && checkpoint
                        .served(feed)
                        .is_some_and(|(_, state)| state.epoch > *epoch)
            };
            reloaded.extend(requested.iter().filter(is_newer));
        }
        Ok(reloaded.len() == requested.len())
    }

    /// Replaces the findings of these feeds with new ones.
    async fn revise(
        &self,
        findings: &mut [Finding],
        feeds: &BTreeSet<FeedId>,
        repaired: bool,
    ) -> Result<()> {
        for new in self.verify_where(&|feed| feeds.contains(feed)).await? {
            if let Some(old) = findings
                .iter_mut()
                .find(|old| (&old.sink, &old.feed) == (&new.sink, &new.feed))
            {
                let reloaded = !matches!(old.verdict, Verdict::Inconclusive { .. });
                *old = Finding {
                    repaired: repaired && reloaded,
                    ..new
                };
            }
        }
        Ok(())
    }
}
