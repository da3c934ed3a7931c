//! A sink behind its handlers. The engine sees the feeds as they go in, and the sink as they come out.

use std::collections::HashMap;
use std::sync::Arc;

use async_trait::async_trait;
use futures_util::{StreamExt, TryStreamExt, stream};

use super::call::{Caller, in_handler};
use super::layout::Layout;
use super::options::Handler;
use super::spool::Spool;
use crate::checkpoint::{Checkpoint, Incarnation};
use crate::config::Secrets;
use crate::model::{Block, Change, DeploymentKey, Error, FeedId, Result, RowBuilder};
use crate::sink::batches::batches;
use crate::sink::contract::{Capabilities, Flush, Keep, Load, LoadStep, LoadedFeed, Sink, Stage};
use crate::sink::feed::Feed;
use crate::sink::inspect::{Inspect, Reading, RowSummary, Rows, Scope};

const REQUESTS_IN_FLIGHT: usize = 8;
/// Of the rows in one request, and of the answered ones that wait to be written.
const BATCH_BYTES: usize = 1 << 20;

pub struct Handled {
    sink: Box<dyn Sink>,
    secrets: Secrets,
    /// By sink name, in the order that rows pass through them.
    handlers: HashMap<String, Vec<Handler>>,
    /// By transform name. Made at first use, so that `verify` needs no handler's secret.
    callers: HashMap<String, Arc<Caller>>,
    routes: HashMap<(FeedId, DeploymentKey), Arc<Route>>,
    /// Whether the sink's transactions must be short. Kafka ends one after two minutes, so it gets no
    /// row until the handlers have answered for all of them.
    must_be_brief: bool,
    spool: Option<Spool>,
}

/// One feed's way through its handlers, of which there may be none.
struct Route {
    input: Arc<Feed>,
    steps: Vec<(Handler, Layout)>,
    output: Arc<Feed>,
}

impl Route {
    fn unchanged(&self, column: usize) -> Option<usize> {
        let mut layouts = self.steps.iter().map(|(_, layout)| layout);
        layouts.try_fold(column, |column, layout| layout.unchanged(column))
    }

    /// No handler is asked again, so whatever one may have changed cannot be compared.
    fn scope(&self, scope: &Scope) -> Scope {
        let computable =
            (0..self.input.shape.columns.len()).filter(|n| !scope.volatile.contains(n));
        let computable = Vec::from_iter(computable.filter_map(|n| self.unchanged(n)));
        let columns = 0..self.output.shape.columns.len();
        Scope {
            feed: self.output.clone(),
            volatile: columns.filter(|n| !computable.contains(n)).collect(),
            range_column: scope.range_column.and_then(|n| self.unchanged(n)),
            ..scope.clone()
        }
    }

    fn unanswered(&self, mut changes: Vec<Change>) -> Vec<Change> {
        let mut builder = RowBuilder::default();
        for (_, layout) in &self.steps {
            for change in &mut changes {
                change.row = layout.unanswered(&change.row, &mut builder);
            }
        }
        changes
    }
}

impl Handled {
    /// Returns the sink itself if nothing that it gets passes through a handler.
    pub fn around(
        sink: Box<dyn Sink>,
        capabilities: Capabilities,
        handlers: HashMap<String, Vec<Handler>>,
        secrets: &Secrets,
    ) -> Box<dyn Sink> {
        if handlers.values().all(Vec::is_empty) {
            return sink;
        }
        Box::new(Self {
            sink,
            secrets: secrets.clone(),
            handlers,
            callers: HashMap::new(),
            routes: HashMap::new(),
            must_be_brief: capabilities.atomic && capabilities.commit_every.is_some(),
            spool: None,
        })
    }

    async fn pass_on(&mut self, feed: &Arc<Feed>, stage: Stage, rows: Vec<Change>) -> Result<()> {
        match self.must_be_brief {
            true => self
                .spool
                .get_or_insert_with(Spool::new)
                .push(feed, stage, rows),
            false => self.sink.write(feed, stage, rows).await,
        }
    }

    /// The sink, once it has every row.
    async fn written(&mut self) -> Result<&mut dyn Sink> {
        if let Some(spool) = self.spool.take() {
            spool.write_to(&mut *self.sink).await?;
        }
        Ok(&mut *self.sink)
    }

    fn route(&mut self, feed: &Arc<Feed>) -> Result<Arc<Route>> {
        let key = (feed.id.clone(), feed.deployment.clone());
        if let Some(known) = self
            .routes
            .get(&key)
            .filter(|known| Arc::ptr_eq(&known.input, feed))
        {
            return Ok(known.clone());
        }
        let (mut steps, mut output) = (Vec::new(), feed.clone());
        for handler in self.handlers.get(&feed.sink).into_iter().flatten() {
            let layout = Layout::new(handler, Feed::clone(&output)).map_err(in_handler(handler))?;
            output = Arc::new(layout.output.clone());
            steps.push((handler.clone(), layout));
        }
        let input = feed.clone();
        let route = Arc::new(Route {
            input,
            steps,
            output,
        });
        self.routes.insert(key, route.clone());
        Ok(route)
    }

    fn output(&mut self, feed: &Arc<Feed>) -> Result<Arc<Feed>> {
        Ok(self.route(feed)?.output.clone())
    }

    fn outputs(&mut self, feeds: &[Arc<Feed>]) -> Result<Vec<Arc<Feed>>> {
        feeds.iter().map(|feed| self.output(feed)).collect()
    }

    fn loaded_outputs(&mut self, feeds: &[LoadedFeed]) -> Result<Vec<LoadedFeed>> {
        let mut outputs = feeds.to_vec();
        for loaded in &mut outputs {
            let route = self.route(&loaded.feed)?;
            if let Keep::ClosedBy { column, .. } = &mut loaded.keep {
                let moved = route.unchanged(*column);
                *column = moved
                    .ok_or_else(|| Error::definite("a handler has dropped the block range"))?;
            }
            loaded.feed = route.output.clone();
        }
        Ok(outputs)
    }

    /// One for each of the route's steps.
    fn callers(&mut self, route: &Route) -> Result<Vec<Arc<Caller>>> {
        let caller = |(handler, _): &(Handler, Layout)| {
            if let Some(known) = self.callers.get(&handler.name) {
                return Ok(known.clone());
            }
            let new = Arc::new(Caller::new(handler, &self.secrets).map_err(in_handler(handler))?);
            self.callers.insert(handler.name.clone(), new.clone());
            Ok(new)
        };
        route.steps.iter().map(caller).collect()
    }

    fn inner(&mut self) -> Result<&mut dyn Inspect> {
        let inner = self.sink.inspect();
        inner.ok_or_else(|| Error::definite("the sink cannot be read back"))
    }
}

async fn rewrite(
    route: &Route,
    callers: &[Arc<Caller>],
    mut batch: Vec<Change>,
) -> Result<Vec<Change>> {
    for ((handler, layout), caller) in route.steps.iter().zip(callers) {
        let rewritten = caller.rewrite(layout, &mut batch).await;
        rewritten.map_err(in_handler(handler))?;
    }
    Ok(batch)
}

#[deny(
    clippy::missing_trait_methods,
    reason = "a default would hide the sink's own method"
)]
#[async_trait]
impl Sink for Handled {
    async fn check(&mut self, feeds: &[Arc<Feed>]) -> Vec<Error> {
        let output = |feed| {
            let route = self.route(feed)?;
            self.callers(&route).map(|_| route.output.clone())
        };
        let outputs: Result<Vec<_>> = feeds.iter().map(output).collect();
        match outputs {
            Ok(outputs) => self.sink.check(&outputs).await,
            Err(error) => vec![error],
        }
    }

    async fn checkpoint(&mut self) -> Result<Option<Checkpoint>> {
        self.sink.checkpoint().await
    }

    async fn claim(&mut self) -> Result<Option<Checkpoint>> {
        self.sink.claim().await
    }

    async fn prepare(&mut self, feeds: &[Arc<Feed>]) -> Result<Vec<Incarnation>> {
        let outputs = self.outputs(feeds)?;
        let incarnations = self.written().await?.prepare(&outputs).await?;
        for feed in feeds {
            let route = self.route(feed)?;
            if let Some((handler, _)) = route.steps.last()
                && self.sink.needs_old_rows(&route.output)
            {
                let cause = format!(
                    "{} finds a row by more than its key, but a handler's earlier answers are not kept",
                    feed.target
                );
                let remedy = "key and sort the table by the `primary_key` alone";
                return Err(in_handler(handler)(Error::definite(cause).remedy(remedy)));
            }
        }
        Ok(incarnations)
    }

    fn needs_old_rows(&self, feed: &Feed) -> bool {
        let handlers = self.handlers.get(&feed.sink);
        handlers.is_none_or(Vec::is_empty) && self.sink.needs_old_rows(feed)
    }

    async fn begin_load(&mut self, feeds: &[Arc<Feed>], load: &Load, resume: bool) -> Result<bool> {
        let outputs = self.outputs(feeds)?;
        self.written()
            .await?
            .begin_load(&outputs, load, resume)
            .await
    }

    async fn write(&mut self, feed: &Arc<Feed>, stage: Stage, changes: Vec<Change>) -> Result<()> {
        let route = self.route(feed)?;
        let sizes = route
            .steps
            .iter()
            .map(|(handler, _)| handler.rows_per_request());
        let Some(rows) = sizes.max() else {
            return self.pass_on(feed, stage, changes).await;
        };
        let callers = self.callers(&route)?;
        let calls = batches(changes, rows, BATCH_BYTES, Change::size).into_iter();
        let calls = Vec::from_iter(calls.map(|batch| rewrite(&route, &callers, batch)));
        let mut answers = stream::iter(calls).buffered(REQUESTS_IN_FLIGHT);
        let (mut answered, mut bytes) = (Vec::new(), 0);
        while let Some(batch) = answers.try_next().await? {
            if bytes > BATCH_BYTES {
                self.pass_on(&route.output, stage, std::mem::take(&mut answered))
                    .await?;
                bytes = 0;
            }
            bytes += batch.iter().map(Change::size).sum::<usize>();
            answered.extend(batch);
        }
        self.pass_on(&route.output, stage, answered).await
    }

    async fn run_ahead(&mut self, step: &LoadStep) -> Result<bool> {
        let step = match step {
            LoadStep::EndCopy(feeds) => LoadStep::EndCopy(self.outputs(feeds)?),
            LoadStep::Finish(feeds) => LoadStep::Finish(self.loaded_outputs(feeds)?),
        };
        self.sink.run_ahead(&step).await
    }

    async fn end_copy(&mut self, feeds: &[Arc<Feed>], load: &Load) -> Result<()> {
        let outputs = self.outputs(feeds)?;
        self.written().await?.end_copy(&outputs, load).await
    }

    async fn finish_load(&mut self, feeds: &[LoadedFeed], load: &Load) -> Result<()> {
        let outputs = self.loaded_outputs(feeds)?;
        self.written().await?.finish_load(&outputs, load).await
    }

    async fn abandon_load(&mut self, feed: &FeedId) -> Result<()> {
        self.written().await?.abandon_load(feed).await
    }

    async fn evict(&mut self, feed: &Arc<Feed>, gone: &FeedId, load: &Load) -> Result<()> {
        let output = self.output(feed)?;
        self.written().await?.evict(&output, gone, load).await
    }

    async fn commit(&mut self, checkpoint: &Checkpoint, flush: Flush) -> Result<bool> {
        self.written().await?.commit(checkpoint, flush).await
    }

    async fn probe(&mut self) -> Result<()> {
        self.sink.probe().await
    }

    async fn forget(&mut self) -> Result<Option<&'static str>> {
        self.sink.forget().await
    }

    fn inspect(&mut self) -> Option<&mut dyn Inspect> {
        self.sink.inspect()?;
        Some(self)
    }
}

#[deny(
    clippy::missing_trait_methods,
    reason = "a default would hide the sink's own method"
)]
#[async_trait]
impl Inspect for Handled {
    async fn rows(&mut self, scope: &Scope) -> Result<Reading<Rows>> {
        let scope = self.route(&scope.feed)?.scope(scope);
        self.inner()?.rows(&scope).await
    }

    async fn expect(&mut self, scope: &Scope, changes: Vec<Change>) -> Result<Vec<RowSummary>> {
        let route = self.route(&scope.feed)?;
        self.inner()?
            .expect(&route.scope(scope), route.unanswered(changes))
            .await
    }

    async fn digests(&mut self, scope: &Scope, pruned: Block) -> Result<Reading<Vec<String>>> {
        if self.route(&scope.feed)?.steps.is_empty() {
            return self.inner()?.digests(scope, pruned).await;
        }
        Ok(Reading {
            checkpoint: None,
            content: None,
        })
    }

    async fn foreign_rows(&mut self, scope: &Scope) -> Result<Rows> {
        let scope = self.route(&scope.feed)?.scope(scope);
        self.inner()?.foreign_rows(&scope).await
    }

    async fn former_columns(&mut self, feed: &Arc<Feed>) -> Result<Option<Vec<String>>> {
        let feed = self.route(feed)?.output.clone();
        self.inner()?.former_columns(&feed).await
    }

    async fn adoption_keys(&mut self, scope: &Scope, rows: Vec<Change>) -> Result<Vec<Vec<u8>>> {
        let route = self.route(&scope.feed)?;
        self.inner()?
            .adoption_keys(&route.scope(scope), route.unanswered(rows))
            .await
    }
}
