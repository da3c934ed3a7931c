//! Has the pipeline's writer load feeds again, and is that writer if there is none.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::targets::{Chosen, Targets};
use crate::checkpoint::Checkpoint;
use crate::model::{Error, FeedId, Result, printable};
use crate::runtime::{self, Pipeline};
use crate::sink::{Destination, Feed};
use crate::source::registrations;

pub const PAUSE: Duration = Duration::from_millis(200);
/// A sink that takes longer to give its checkpoint counts as away.
const SINK_TIMEOUT: Duration = Duration::from_secs(60);

/// A feed that is to be loaded after the load of this epoch.
pub struct Request {
    pub sink: String,
    pub feed: FeedId,
    pub epoch: u32,
}

/// The pipeline is made with `once`, since it may have to be run.
pub struct Reloader<'a>(pub &'a Arc<Pipeline>);

impl Reloader<'_> {
    /// Returns the targets' feeds, once all are served again.
    pub async fn reload(&self, targets: &Targets) -> Result<Vec<Arc<Feed>>> {
        let chosen = targets.choose(self.0, &self.0.resolve().await?)?;
        self.check_pipeline().await?;
        let (mut all, mut requests) = (Vec::new(), Vec::new());
        for Chosen { destination, feeds } in chosen {
            let stored = self.checkpoint(destination).await;
            let stored = stored.map_err(|error| error.in_sink(&destination.name))?;
            requests.extend(feeds.iter().map(|feed| Request {
                sink: feed.sink.clone(),
                feed: feed.id.clone(),
                // One that is not served is about to be loaded anyway.
                epoch: stored.served(&feed.id).map_or(0, |(_, held)| held.epoch),
            }));
            all.extend(feeds);
        }
        let Some(Request { sink, .. }) = self.fulfil(requests).await?.pop() else {
            return Ok(all);
        };
        let cause = format!("the sink `{}` is not reloaded yet", printable(&sink));
        Err(Error::definite(cause)
            .remedy("`graphtap run` reloads it, once its subgraph has the blocks for that"))
    }

    async fn check_pipeline(&self) -> Result<()> {
        let (pipeline, name) = (self.0, printable(&self.0.plan.name));
        let known = registrations(pipeline.source.primary().link()).await?;
        // Running it would leave a slot behind that no one expects.
        if known.iter().all(|known| known.name != pipeline.plan.name) {
            let cause = format!("the pipeline {name} has not run on this source");
            return Err(Error::definite(cause).remedy("`graphtap run` loads it"));
        }
        let identity = pipeline.identity();
        if self.is_running().await? && pipeline.store.runs_other_plan(&identity).await? {
            let cause =
                format!("{name} is running with another version of the file or of graphtap");
            return Err(Error::definite(cause)
                .remedy("start `graphtap run` again with this one, which loads what was edited"));
        }
        Ok(())
    }

    /// The requests are stored, so the reloads happen even if this process ends. Returns those that
    /// its own run left open, since a single run does not wait for a subgraph's blocks.
    pub async fn fulfil(&self, mut open: Vec<Request>) -> Result<Vec<Request>> {
        for Request { sink, feed, epoch } in &open {
            let feed = feed.in_sink(sink);
            self.0.store.request_repair(&feed, *epoch).await?;
        }
        let mut said = None;
        loop {
            let ran = self.run_unless_running().await?;
            self.remove_fulfilled(&mut open).await?;
            if ran || open.is_empty() {
                return Ok(open);
            }
            let reason = self.reason_to_wait(&open).await?;
            if said.as_ref() != Some(&reason) {
                tracing::info!("{}", said.insert(reason));
            }
            sleep(PAUSE).await;
        }
    }

    pub async fn is_running(&self) -> Result<bool> {
        self.0.source.primary().is_locked().await
    }

    /// Returns whether this process ran the pipeline.
    pub async fn run_unless_running(&self) -> Result<bool> {
        if self.is_running().await? {
            return Ok(false);
        }
        let run = runtime::run(self.0.clone(), CancellationToken::new());
        // Another process may have taken the lock just now, and would then never give it up.
        let overtaken = async {
            while !self.0.monitor.report().standby {
                sleep(PAUSE).await;
            }
        };
        tokio::select! {
            ended = run => ended.map(|()| true),
            () = overtaken => Ok(false),
        }
    }

    /// Fails if the running pipeline would never meet a request.
    async fn reason_to_wait(&self, open: &[Request]) -> Result<String> {
        let (report, mut reason) = (self.0.last_report().await?, None);
        // Otherwise the report is still the last run's.
        let is_current = !report.stopped && !report.destinations.is_empty();
        for Request { sink, .. } in open.iter().filter(|_| is_current) {
            let mut all = report.destinations.iter();
            let Some(own) = all.find(|own| own.sinks.contains(sink)) else {
                let cause = format!("the running pipeline has no sink `{}`", printable(sink));
                return Err(
                    Error::definite(cause).remedy("start `graphtap run` again with this file")
                );
            };
            if own.stopped {
                return Err(
                    Error::definite(own.error.clone().unwrap_or_default()).remedy(
                        "mend that, and start `graphtap run` again; it then makes the repair",
                    ),
                );
            }
            let error = own.error.as_ref().or(own.source_error.as_ref());
            let mut streams = own
                .streams
                .iter()
                .filter(|stream| stream.sinks.contains(sink));
            let wait =
                streams.find_map(|stream| Some((&stream.key.subgraph, stream.waiting.as_ref()?)));
            reason = reason
                .or(error.map(|error| format!(", which retries: {error}")))
                .or(wait.map(|(subgraph, wait)| format!(": {}: {wait}", printable(subgraph))));
        }
        let reason = reason.unwrap_or_default();
        Ok(format!("waiting for the running pipeline{reason}"))
    }

    async fn remove_fulfilled(&self, open: &mut Vec<Request>) -> Result<()> {
        for destination in &self.0.destinations {
            let is_own = |it: &Request| destination.sinks.iter().any(|own| own.name == it.sink);
            if !open.iter().any(is_own) {
                continue;
            }
            let stored = match self.checkpoint(destination).await {
                Err(error) if error.is_transient() => continue,
                stored => stored?,
            };
            open.retain(|request| {
                let served = stored.served(&request.feed).filter(|_| is_own(request));
                served.is_none_or(|(_, held)| held.epoch <= request.epoch)
            });
        }
        Ok(())
    }

    async fn checkpoint(&self, destination: &Destination) -> Result<Checkpoint> {
        let read = async {
            let mut sink = destination.connect(&self.0.context).await?;
            sink.checkpoint().await
        };
        let read = timeout(SINK_TIMEOUT, read).await;
        let stored = read.map_err(|_| Error::transient("it does not answer"))?;
        stored.map(Option::unwrap_or_default)
    }
}
