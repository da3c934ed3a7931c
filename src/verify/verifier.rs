//! Takes each chosen feed through its attempts, and through a repair if it differs.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::comparison::{Comparison, Extent, NoVerdict};
use super::finding::{Finding, Verdict};
use super::reload::{PAUSE, Reloader, Request};
use super::targets::{Chosen, Targets};
use crate::checkpoint::Checkpoint;
use crate::model::{Error, FeedId, Result};
use crate::plan::{Binding, BoundPlan};
use crate::runtime::Pipeline;
use crate::sink::{Destination, Sink};

/// However long each takes, so that one reorg does not end the matter for a large table.
const LEAST_ATTEMPTS: u32 = 3;

pub struct Verifier {
    /// Made with `once`, since a repair may have to run it.
    pub pipeline: Arc<Pipeline>,
    /// How long to go on trying a feed while the source cannot be read as of the sink's block.
    pub patience: Duration,
    pub targets: Targets,
}

impl Verifier {
    pub async fn verify(&self) -> Result<Vec<Finding>> {
        self.verify_where(&|_| true, Extent::AllDifferences).await
    }

    async fn verify_where(
        &self,
        wanted: &dyn Fn(&FeedId) -> bool,
        extent: Extent,
    ) -> Result<Vec<Finding>> {
        let resolution = self.pipeline.resolve().await?;
        let mut findings = Vec::new();
        for Chosen { destination, .. } in self.targets.choose(&self.pipeline, &resolution)? {
            let mut sink = None;
            let checkpoint = async {
                self.connected(destination, &mut sink)
                    .await?
                    .checkpoint()
                    .await
            }
            .await;
            let stored = checkpoint.clone().ok().flatten().unwrap_or_default();
            let plan = self
                .pipeline
                .bind(destination, &resolution, &stored)
                .await?;
            let bindings = serving_bindings(&plan, &stored);
            for binding in &bindings {
                for mapping in binding.mappings.iter().filter(|mapping| {
                    self.targets.includes(&mapping.feed) && wanted(&mapping.feed.id)
                }) {
                    let verdict = match &checkpoint {
                        Ok(_) => {
                            self.verify_feed(
                                destination,
                                &mut sink,
                                Comparison::new(
                                    &self.pipeline,
                                    &bindings,
                                    (binding, mapping),
                                    extent,
                                ),
                            )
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

    async fn verify_feed(
        &self,
        destination: &Destination,
        connection: &mut Option<Box<dyn Sink>>,
        mut comparison: Comparison<'_>,
    ) -> Result<Verdict> {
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
            let moves = Reloader(&self.pipeline).is_running().await?;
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

    /// Verifies, has what is wrong reloaded, and verifies that again. A sink writes only the
    /// differences on a reload.
    pub async fn repair(&self) -> Result<Vec<Finding>> {
        let mut findings = self.verify_where(&|_| true, Extent::AnyDifference).await?;
        let reloader = Reloader(&self.pipeline);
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
            let ran = reloader.run_unless_running().await?;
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
                    tracing::info!("{target}: at least {} {kind}, to be repaired", keys.count);
                }
                requested.push(Request {
                    sink: sink.clone(),
                    feed: feed.clone(),
                    epoch: *epoch,
                });
            }
        }
        if !requested.is_empty() {
            let feeds = requested.iter().map(|it| it.feed.clone()).collect();
            reloader.fulfil(requested).await?;
            self.revise(&mut findings, &feeds, true).await?;
        }
        Ok(findings)
    }

    /// Replaces the findings of these feeds with new ones.
    async fn revise(
        &self,
        findings: &mut [Finding],
        feeds: &BTreeSet<FeedId>,
        repaired: bool,
    ) -> Result<()> {
        let is_wanted = |feed: &FeedId| feeds.contains(feed);
        for new in self
            .verify_where(&is_wanted, Extent::AllDifferences)
            .await?
        {
            if let Some(old) = findings
                .iter_mut()
                .find(|old| (&old.sink, &old.feed) == (&new.sink, &new.feed))
            {
                let reloaded = match old.verdict {
                    Verdict::Different { .. } | Verdict::Absent { .. } => true,
                    _ => old.repaired,
                };
                *old = Finding {
                    repaired: repaired && reloaded,
                    ..new
                };
            }
        }
        Ok(())
    }
}

/// Each stream with the deployment that serves it, which a new version may be about to replace.
fn serving_bindings(plan: &BoundPlan, stored: &Checkpoint) -> Vec<Binding> {
    let bindings = plan.streams.iter().map(|stream| {
        let mut streams = stored.streams.iter();
        let serving = streams.find(|it| it.serves() && it.key == stream.current.key);
        let serving = serving.and_then(|it| plan.binding(&it.key, &it.deployment));
        serving.unwrap_or(&stream.current).clone()
    });
    bindings.collect()
}
