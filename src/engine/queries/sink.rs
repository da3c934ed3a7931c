//! The sink as the engine sees it: with the state of the destination's queries before it.

use std::collections::{BTreeMap, VecDeque};
use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
use tokio::task::block_in_place;

use super::catalog::{out_of_step, stream_of};
use super::loads::QueryLoads;
use super::mappings::Mappings;
use super::output::{Moment, Output, OutputPhase, ResultLoadStep};
use super::query::Query;
use super::receipt::Receipts;
use crate::checkpoint::{Checkpoint, Incarnation};
use crate::engine::batches::Batches;
use crate::model::{Change, Error, FeedId, Result};
use crate::plan::{BoundPlan, FeedMapping, Role};
use crate::sink::{Capabilities, Feed, Flush, Load, LoadStep, LoadedFeed, Sink, Stage};
use crate::source::Source;
use crate::state::Database;

const QUEUE_BYTES: usize = 2 << 20;

pub struct QuerySink {
    sink: Box<dyn Sink>,
    /// `None` if the user has no folder for caches, and has named no other.
    folder: Option<PathBuf>,
    database: Option<Database>,
    queries: BTreeMap<String, Query>,
    mappings: Mappings,
    /// As last committed.
    checkpoint: Checkpoint,
    /// What this connection's checkpoints have.
    state_token: Option<u32>,
    receipts: Receipts,
    /// Changes of inputs, in order, those of one block together.
    queue: VecDeque<(Moment, Arc<FeedMapping>, Vec<Change>)>,
    queue_bytes: usize,
    /// Changes of results.
    batches: Batches,
}

impl QuerySink {
    pub fn new(
        sink: Box<dyn Sink>,
        source: Arc<dyn Source>,
        capabilities: Capabilities,
        folder: Option<PathBuf>,
        claimed: &Checkpoint,
    ) -> Self {
        Self {
            sink,
            receipts: Receipts::new(source, folder.as_deref()),
            folder,
            database: None,
            queries: BTreeMap::new(),
            mappings: Mappings::default(),
            checkpoint: claimed.clone(),
            state_token: (!capabilities.atomic).then(|| fastrand::u32(..)),
            queue: VecDeque::new(),
            queue_bytes: 0,
            batches: Batches::new(capabilities),
        }
    }

    /// Must come before the first plan is set.
    pub async fn read_receipt(&mut self) -> Result<()> {
        match self.checkpoint.state_token {
            Some(token) => self.receipts.read(token).await,
            None => Ok(()),
        }
    }

    /// Opens the state of the plan's queries, and removes any other. Their changes must be committed.
    pub fn set_plan(&mut self, plan: &BoundPlan) -> Result<()> {
        self.mappings = Mappings::new(plan);
        let plans = self.mappings.queries();
        self.queries.retain(|id, _| plans.contains_key(id.as_str()));
        if plans.is_empty() {
            self.database = None;
            // Usually there is none, and one that cannot be removed does no harm.
            let _ = self.folder.as_ref().map(std::fs::remove_dir_all);
            return Ok(());
        }
        let folder = self.folder.as_ref().ok_or_else(|| {
            Error::definite("joins and aggregates need a folder for their state, and this user has none for caches")
                .remedy("give one with --state-dir or GRAPHTAP_STATE_DIR")
        })?;
        block_in_place(|| {
            let database = match &mut self.database {
                Some(database) => database,
                unopened => unopened.insert(Database::open(folder)?),
            };
            database.retain(|id| plans.contains_key(id))?;
            for (id, plan) in plans {
                if !self.queries.contains_key(id) {
                    let noted_log = self.receipts.take(id);
                    let query = Query::open(database, plan.clone(), &self.checkpoint, noted_log)?;
                    self.queries.insert(id.into(), query);
                }
            }
            Ok(())
        })
    }

    pub fn has_queries(&self) -> bool {
        !self.queries.is_empty()
    }

    pub fn disk_bytes(&self) -> u64 {
        self.database.as_ref().map_or(0, Database::disk_bytes)
    }

    /// Of results, since the engine opened.
    pub fn changes(&self) -> u64 {
        self.batches.changes
    }

    pub fn query_loads(&self) -> QueryLoads<'_> {
        QueryLoads {
            queries: &self.queries,
            mappings: &self.mappings,
            checkpoint: &self.checkpoint,
            capabilities: self.batches.capabilities,
        }
    }

    /// Returns false if that is no longer the next step. The changes of inputs must be committed.
    pub async fn take_step(&mut self, step: ResultLoadStep) -> Result<bool> {
        let Some(next) = self.query_loads().next().filter(|next| next.step == step) else {
            return Ok(false);
        };
        let query = self.queries.get_mut(&next.query).ok_or_else(out_of_step)?;
        let output = &mut query.catalog.outputs[next.output];
        let (feeds, load) = (Vec::from_iter(output.prepared.clone()), output.load());
        match step {
            ResultLoadStep::Begin => {
                self.sink.begin_load(&feeds, &load, false).await?;
                output.phase = match next.goes_forward {
                    true => OutputPhase::Copied,
                    false => OutputPhase::Copying(None),
                };
            }
            ResultLoadStep::Chunk => {
                block_in_place(|| query.copy_chunk(next.output, &mut self.batches))?;
                self.batches.write_to(&mut *self.sink).await?;
            }
            ResultLoadStep::End => {
                self.sink.end_copy(&feeds, &load).await?;
                output.phase = OutputPhase::Replaying;
            }
        }
        Ok(true)
    }

    /// Whether a crash could take back changes of inputs, while the sink kept what was made of them.
    pub fn has_changes_at_risk(&self) -> bool {
        !self.batches.capabilities.atomic
            && (!self.queue.is_empty() || self.queries.values().any(|it| it.has_moved))
    }

    pub fn has_garbage(&self) -> bool {
        self.queries
            .values()
            .any(|query| !query.catalog.garbage.is_empty())
    }

    pub fn collect_garbage(&mut self) -> Result<()> {
        block_in_place(|| {
            self.queries
                .values_mut()
                .try_for_each(Query::collect_garbage)
        })
    }

    /// Does some work that makes events, as often as it takes, and writes them.
    async fn run(&mut self, mut work: impl FnMut(&mut Self) -> Result<bool> + Send) -> Result<()> {
        loop {
            let (is_done, mut has_noted) = (block_in_place(|| work(self))?, false);
            for query in self.queries.values_mut() {
                has_noted |= block_in_place(|| query.note_sent())?;
            }
            if has_noted {
                let logs = (self.queries.iter()).map(|(id, it)| (id.clone(), it.noted_log));
                let logs = BTreeMap::from_iter(logs);
                self.receipts.write(self.state_token, logs).await?;
            }
            self.batches.write_to(&mut *self.sink).await?;
            if is_done {
                return Ok(());
            }
        }
    }

    /// Writes all that the changes of inputs so far do to the results. It must come before a commit
    /// and before a load is abandoned, since both count every block so far as sent.
    pub async fn write_results(&mut self) -> Result<()> {
        if !self.has_queries() {
            return Ok(());
        }
        self.run(|own| Ok(own.apply_queue()? && own.for_each_query(Query::make_events)?))
            .await?;
        self.run(|own| own.for_each_query(Query::send_backlogs))
            .await
    }

    /// Stops, and returns false, at a query that needs the batches to be written first.
    fn for_each_query(
        &mut self,
        work: fn(&mut Query, &mut Batches) -> Result<bool>,
    ) -> Result<bool> {
        for query in self.queries.values_mut() {
            if !work(query, &mut self.batches)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Returns false if the batches must be written first.
    fn apply_queue(&mut self) -> Result<bool> {
        while let Some((moment, mapping, changes)) = self.queue.front() {
            let (query, Role::Input(_, index)) =
                (query_of(&mut self.queries, mapping)?, &mapping.role)
            else {
                return Err(out_of_step());
            };
            if query.input(*index).is_live(moment.id.epoch) {
                if self.batches.capabilities.has_every_block()
                    && query.is_before(moment)
                    && !query.make_events(&mut self.batches)?
                {
                    return Ok(false);
                }
                query.begin(*moment)?;
            }
            let mut input = query.input(*index);
            changes.iter().try_for_each(|change| input.apply(change))?;
            self.queue.pop_front();
        }
        self.queue_bytes = 0;
        Ok(true)
    }

    /// Lets an input's load replace its rows. Their events are made at the next commit.
    fn replace_input(&mut self, mapping: &FeedMapping, index: usize, load: &Load) -> Result<()> {
        let query = query_of(&mut self.queries, mapping)?;
        query.begin(Moment::outside_blocks(load.block))?;
        block_in_place(|| query.input(index).replace())
    }
}

fn query_of<'a>(
    queries: &'a mut BTreeMap<String, Query>,
    mapping: &FeedMapping,
) -> Result<&'a mut Query> {
    let plan = mapping.role.query();
    plan.and_then(|plan| queries.get_mut(&plan.id))
        .ok_or_else(out_of_step)
}

fn load_of<'a>(query: &'a mut Query, feed: &Feed) -> Result<&'a mut Output> {
    let mut outputs = query.catalog.outputs.iter_mut();
    outputs
        .find(|it| it.is_of(feed) && it.phase != OutputPhase::Live)
        .ok_or_else(out_of_step)
}

fn without_inputs(feeds: &[Arc<Feed>]) -> Vec<Arc<Feed>> {
    Vec::from_iter(feeds.iter().filter(|feed| !feed.is_input()).cloned())
}

#[async_trait]
impl Sink for QuerySink {
    async fn check(&mut self, feeds: &[Arc<Feed>]) -> Vec<Error> {
        self.sink.check(&without_inputs(feeds)).await
    }

    async fn checkpoint(&mut self) -> Result<Option<Checkpoint>> {
        self.sink.checkpoint().await
    }

    async fn claim(&mut self) -> Result<Option<Checkpoint>> {
        self.sink.claim().await
    }

    async fn prepare(&mut self, feeds: &[Arc<Feed>]) -> Result<Vec<Incarnation>> {
        let own = [
            without_inputs(feeds),
            self.query_loads().unprepared_results(feeds),
        ]
        .concat();
        let mut incarnations = self
            .batches
            .prepare(&mut *self.sink, &own)
            .await?
            .into_iter();
        let outputs = self
            .queries
            .values_mut()
            .flat_map(|query| &mut query.catalog.outputs);
        for output in outputs.filter(|output| output.phase == OutputPhase::Live) {
            if let Some(feed) = own.iter().find(|feed| output.is_of(feed)) {
                output.prepared = Some(feed.clone());
            }
        }
        let incarnation =
            |feed: &Arc<Feed>| (!feed.is_input()).then(|| incarnations.next()).flatten();
        Ok(feeds
            .iter()
            .map(incarnation)
            .map(Option::unwrap_or_default)
            .collect())
    }

    fn needs_old_rows(&self, feed: &Feed) -> bool {
        self.sink.needs_old_rows(feed)
    }

    async fn begin_load(&mut self, feeds: &[Arc<Feed>], load: &Load, resume: bool) -> Result<bool> {
        let (own, mut others) = self.mappings.split(feeds);
        if resume {
            let loads = self.query_loads();
            let begun = loads
                .of_results(feeds)
                .filter(|(_, output)| output.has_begun());
            let begun = Vec::from_iter(begun.map(|(_, output)| &output.feed));
            others.extend(
                feeds
                    .iter()
                    .filter(|feed| begun.contains(&&feed.id))
                    .cloned(),
            );
        }
        if !others.is_empty() && !self.sink.begin_load(&others, load, resume).await? {
            return Ok(false);
        }
        for mapping in own {
            let (query, feed) = (query_of(&mut self.queries, &mapping)?, &mapping.feed);
            match (&mapping.role, resume) {
                (Role::Input(_, index), false) => {
                    query.input(*index).begin_load(&feed.id, load.epoch)
                }
                (Role::Result(_, result), false) => {
                    query.catalog.drop_outputs(|output| output.is_of(feed));
                    query.catalog.outputs.push(Output::new(feed, *result, load));
                }
                (Role::Result(..), true) => load_of(query, feed)?.prepared = Some(feed.clone()),
                _ => {}
            }
        }
        Ok(true)
    }

    async fn write(&mut self, feed: &Arc<Feed>, stage: Stage, changes: Vec<Change>) -> Result<()> {
        if !feed.is_input() {
            return self.sink.write(feed, stage, changes).await;
        }
        let mapping = self.mappings.get(feed).ok_or_else(out_of_step)?.clone();
        if let Some(last) = changes.last() {
            self.queue_bytes += changes.iter().map(Change::size).sum::<usize>();
            self.queue
                .push_back((Moment::of(feed, stage, last), mapping, changes));
        }
        match self.queue_bytes > QUEUE_BYTES {
            true => self.run(Self::apply_queue).await,
            false => Ok(()),
        }
    }

    async fn run_ahead(&mut self, step: &LoadStep) -> Result<bool> {
        match (step, self.mappings.split(&step.feeds())) {
            (_, (own, _)) if own.is_empty() => self.sink.run_ahead(step).await,
            (LoadStep::EndCopy(_), (_, others)) if !others.is_empty() => {
                self.sink.run_ahead(&LoadStep::EndCopy(others)).await
            }
            // A result must be seen to change together with its inputs' tables.
            _ => Ok(true),
        }
    }

    async fn end_copy(&mut self, feeds: &[Arc<Feed>], load: &Load) -> Result<()> {
        let (own, others) = self.mappings.split(feeds);
        for mapping in own {
            let query = query_of(&mut self.queries, &mapping)?;
            let Role::Input(_, index) = mapping.role else {
                load_of(query, &mapping.feed)?.phase = OutputPhase::Due;
                continue;
            };
            // Where readers see nothing of a load until it is finished, neither may a result that they read.
            let is_read = query
                .catalog
                .outputs
                .iter()
                .any(|it| it.phase == OutputPhase::Live);
            let tables = &mut query.catalog.inputs[index];
            let stream = tables
                .live
                .as_ref()
                .and_then(|it| stream_of(&self.checkpoint, &it.feed, it.epoch));
            let is_needed = stream.is_some_and(|it| it.serves()) || tables.is_exact && is_read;
            if !(self.batches.capabilities.stages && is_needed) {
                (tables.is_copied, tables.is_exact) = (true, false);
                self.replace_input(&mapping, index, load)?;
            }
        }
        match others.is_empty() {
            true => Ok(()),
            false => self.sink.end_copy(&others, load).await,
        }
    }

    async fn finish_load(&mut self, feeds: &[LoadedFeed], load: &Load) -> Result<()> {
        let own = Vec::from_iter(
            feeds
                .iter()
                .filter_map(|it| self.mappings.get(&it.feed))
                .cloned(),
        );
        for mapping in own {
            if let Role::Input(_, index) = mapping.role {
                self.replace_input(&mapping, index, load)?;
                continue;
            }
            let (query, feed) = (query_of(&mut self.queries, &mapping)?, &mapping.feed);
            load_of(query, feed)?.phase = OutputPhase::Live;
            for query in self.queries.values_mut() {
                query
                    .catalog
                    .drop_outputs(|it| it.feed == feed.id && it.epoch != load.epoch);
            }
        }
        let others = Vec::from_iter(feeds.iter().filter(|it| !it.feed.is_input()).cloned());
        match others.is_empty() {
            true => Ok(()),
            false => self.sink.finish_load(&others, load).await,
        }
    }

    async fn abandon_load(&mut self, feed: &FeedId) -> Result<()> {
        for query in self.queries.values_mut() {
            query
                .catalog
                .drop_outputs(|it| it.feed == *feed && it.phase != OutputPhase::Live);
        }
        self.sink.abandon_load(feed).await
    }

    async fn evict(&mut self, feed: &Arc<Feed>, gone: &FeedId, load: &Load) -> Result<()> {
        self.sink.evict(feed, gone, load).await
    }

    async fn commit(&mut self, checkpoint: &Checkpoint, flush: Flush) -> Result<bool> {
        if !self.has_queries() {
            return self.sink.commit(checkpoint, flush).await;
        }
        self.checkpoint.clone_from(checkpoint);
        self.checkpoint.state_token = self.state_token;
        let streams = self.checkpoint.streams.iter_mut();
        for feed in streams.flat_map(|stream| &mut stream.feeds) {
            let mut outputs = self.queries.values().flat_map(|it| &it.catalog.outputs);
            feed.last_event = outputs
                .find(|it| it.epoch == feed.epoch && it.feed == feed.id)
                .map(|it| it.last);
        }
        let mut queries = self.queries.values_mut();
        block_in_place(|| queries.try_for_each(|query| query.commit(&self.checkpoint)))?;
        let is_durable = self.sink.commit(&self.checkpoint, flush).await?;
        if is_durable {
            self.queries.values_mut().for_each(Query::release);
        }
        Ok(is_durable)
    }

    async fn probe(&mut self) -> Result<()> {
        self.sink.probe().await
    }
}
