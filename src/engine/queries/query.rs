//! One query's state, and the events that its results owe the sink.

use std::sync::Arc;

use super::catalog::{Catalog, InputTables, stream_of};
use super::inputs::{InputFeed, collect_garbage};
use super::note::Note;
use super::output::{Moment, Output, OutputPhase, ResultLoadStep};
use crate::checkpoint::{Checkpoint, FeedRecord, StreamRecord};
use crate::engine::batches::Batches;
use crate::model::{Cause, Change, EventId, Result, Row, RowBuilder, digest};
use crate::plan::{QueryPlan, result_row};
use crate::sink::Stage;
use crate::state::{Commit, Database, Store};
use crate::transform::dataflow::{Digest, Executor, ResultChange};

pub struct Query {
    pub plan: Arc<QueryPlan>,
    pub catalog: Catalog,
    /// Whether its rows have changed since the sink's last durable commit.
    pub has_moved: bool,
    /// The length of its store's log after this connection's last note.
    pub noted_log: u64,
    store: Store,
    executor: Executor,
    /// Of the changes whose events have not all been made.
    moment: Option<Moment>,
    /// The notes that are not stored yet.
    sent: RowBuilder,
    /// Whether any were made since the sink's last durable commit. Every later event then needs one.
    has_notes: bool,
    /// Where the scans of a backlog and of the garbage have come to.
    backlog_cursor: Option<Vec<u8>>,
    garbage_cursor: Option<Vec<u8>>,
}

/// The commit of a query's store that goes with a checkpoint.
fn commit_for(plan: &QueryPlan, checkpoint: &Checkpoint) -> Commit {
    let part = |stream: &StreamRecord| {
        let feeds = stream.feeds.iter().filter(|feed| plan.has(feed));
        let spell = |it: &FeedRecord| format!("{} {} {:?} ", it.id, it.epoch, it.last_event);
        let feeds = String::from_iter(feeds.map(spell));
        let (at, phase) = (stream.position.delivered(), stream.phase);
        // The checkpoint does not say how far the load of a result has come.
        let step = (!stream.serves()).then_some(checkpoint.sequence);
        (!feeds.is_empty()).then(|| {
            format!(
                "{feeds}{} {phase:?} {step:?} {} {}",
                stream.deployment.id, at.reorgs, at.block
            )
        })
    };
    let token = checkpoint.state_token.map(|token| token.to_string());
    Commit {
        sequence: checkpoint.sequence,
        tag: digest(checkpoint.streams.iter().filter_map(part).chain(token), 32),
    }
}

impl Query {
    /// A state whose log is shorter than `noted_log` lacks notes, and is emptied.
    pub fn open(
        database: &Database,
        plan: Arc<QueryPlan>,
        checkpoint: &Checkpoint,
        noted_log: u64,
    ) -> Result<Self> {
        let open = || Store::open(database, &plan.id, &commit_for(&plan, checkpoint));
        let mut store = open()?;
        if store.log_length() < noted_log {
            drop(store);
            database.retain(|other| other != plan.id)?;
            store = open()?;
        }
        let executor = Executor::new(plan.dataflow.clone());
        let mut catalog = Catalog::read(&mut store, plan.feeds.len(), executor.first_free_table())?;
        let mut has_notes = false;
        store.visit_notes(|store, written| {
            for note in Note::read_all(written) {
                for index in 0..catalog.outputs.len() {
                    let output = &mut catalog.outputs[index];
                    if (output.epoch, output.feed.0.as_bytes()) == (note.epoch, note.feed) {
                        output.last.0 = output.last.0.max(note.undone + 1);
                        defer(
                            store,
                            &mut catalog,
                            index,
                            &note.key,
                            &Row::copied(note.row),
                        )?;
                    }
                }
            }
            has_notes = true;
            Ok(())
        })?;
        Ok(Self {
            plan,
            catalog,
            has_moved: false,
            noted_log: 0,
            store,
            executor,
            moment: None,
            sent: RowBuilder::default(),
            has_notes,
            backlog_cursor: None,
            garbage_cursor: None,
        })
    }

    pub fn input(&mut self, index: usize) -> InputFeed<'_> {
        InputFeed {
            store: &mut self.store,
            executor: &mut self.executor,
            catalog: &mut self.catalog,
            index,
            input: self.plan.feeds[index].input,
        }
    }

    /// Whether the changes so far are of another block, whose events must be made first.
    pub fn is_before(&self, moment: &Moment) -> bool {
        self.moment.is_some_and(|own| !own.is_same(moment))
    }

    /// Must come before any change reaches the operators.
    pub fn begin(&mut self, moment: Moment) -> Result<()> {
        self.has_moved = true;
        if self.moment.replace(moment).is_none() {
            for result in 0..self.plan.dataflow.results() {
                let mut outputs = self.catalog.outputs.iter();
                self.executor.result(result)?.is_watched =
                    outputs.any(|it| it.result == result && it.has_begun());
            }
        }
        Ok(())
    }

    /// Makes the events of the changes so far. Returns false if it must be called again, after the
    /// batches have been written.
    pub fn make_events(&mut self, batches: &mut Batches) -> Result<bool> {
        let Some(moment) = self.moment else {
            return Ok(true);
        };
        self.settle()?;
        let is_repeatable = self.plan.has_one_stream() && moment.id.cause != Cause::Load;
        for result in 0..self.plan.dataflow.results() {
            while let Some(changes) = self
                .executor
                .result(result)?
                .take_changes(&mut self.store)?
            {
                for index in 0..self.catalog.outputs.len() {
                    let output = &self.catalog.outputs[index];
                    if output.result == result && output.has_begun() {
                        self.send(index, &changes, (&moment, is_repeatable), batches)?;
                    }
                }
                if batches.is_full() {
                    return Ok(false);
                }
            }
        }
        self.end_block();
        Ok(true)
    }

    fn end_block(&mut self) {
        self.catalog
            .outputs
            .iter_mut()
            .for_each(|output| output.events = 0);
        self.moment = None;
    }

    /// While an input is loading, the rows are in no state that the source had, and may fail.
    fn settle(&mut self) -> Result<()> {
        self.executor.settle(&mut self.store)?;
        match self.catalog.inputs.iter().all(|input| input.is_exact) {
            true => self.executor.check(&mut self.store),
            false => Ok(()),
        }
    }

    fn send(
        &mut self,
        index: usize,
        changes: &[ResultChange],
        (moment, is_repeatable): (&Moment, bool),
        batches: &mut Batches,
    ) -> Result<()> {
        let destination = self.catalog.outputs[index].destination();
        for change in changes {
            let Some(row) = change.before.as_ref().or(change.after.as_ref()) else {
                continue;
            };
            let Some((feed, stage)) = &destination else {
                defer(&mut self.store, &mut self.catalog, index, &change.key, row)?;
                continue;
            };
            let output = &mut self.catalog.outputs[index];
            if let Some(event) = output.event(change, moment) {
                batches.push(feed, *stage, event);
            }
            self.has_notes |=
                !(batches.capabilities.atomic || is_repeatable && moment.stage == *stage);
            if self.has_notes {
                let note = Note {
                    epoch: output.epoch,
                    undone: output.last.0,
                    feed: output.feed.0.as_bytes(),
                    key: change.key,
                    row: change.after.as_ref().unwrap_or(row).encoded(),
                };
                note.write(&mut self.sent);
            }
        }
        Ok(())
    }

    /// Must come before the batches are written. Returns whether there was anything to note.
    pub fn note_sent(&mut self) -> Result<bool> {
        if self.sent.fields().rest().is_empty() {
            return Ok(false);
        }
        self.store.note(self.sent.finish().encoded())?;
        self.noted_log = self.store.log_length();
        Ok(true)
    }

    /// Makes an event for each key of a backlog that can be sent now. Returns as `make_events` does.
    pub fn send_backlogs(&mut self, batches: &mut Batches) -> Result<bool> {
        for index in 0..self.catalog.outputs.len() {
            let output = &self.catalog.outputs[index];
            let (Some(table), Some(_)) = (output.backlog, output.destination()) else {
                continue;
            };
            let (result, moment) = (output.result, Moment::outside_blocks(output.last.1));
            loop {
                let page =
                    self.store
                        .scan(&table.key(&[]), self.backlog_cursor.as_deref(), 1024)?;
                self.backlog_cursor = page.last().map(|(key, _)| key.clone());
                if page.is_empty() {
                    break;
                }
                for (stored_key, before) in page {
                    self.store.put(&stored_key, None)?;
                    let key = stored_key.last_chunk().copied().unwrap_or_default();
                    let after = self.executor.result(result)?.get(&mut self.store, &key)?;
                    let before = Some(Row::copied(&before));
                    self.send(
                        index,
                        &[ResultChange { key, before, after }],
                        (&moment, false),
                        batches,
                    )?;
                    if batches.is_full() {
                        self.backlog_cursor = Some(stored_key);
                        return Ok(false);
                    }
                }
            }
            self.catalog.outputs[index].backlog = None;
        }
        self.end_block();
        Ok(true)
    }

    /// The subgraph of an input that the output lacks, by `has`.
    pub fn lacking(&self, output: &Output, has: impl Fn(&InputTables) -> bool) -> Option<&str> {
        let inputs = self.plan.dataflow.inputs_of(output.result);
        let mut feeds = self.plan.feeds.iter().zip(&self.catalog.inputs);
        let (feed, _) =
            feeds.find(|(feed, tables)| inputs.contains(&feed.input) && !has(tables))?;
        Some(&feed.stream.subgraph)
    }

    pub fn next_step(&self, output: &Output) -> Option<ResultLoadStep> {
        output.prepared.as_ref()?;
        match output.phase {
            OutputPhase::Due if self.lacking(output, |it| it.is_copied).is_none() => {
                Some(ResultLoadStep::Begin)
            }
            OutputPhase::Copying(_) => Some(ResultLoadStep::Chunk),
            OutputPhase::Copied => Some(ResultLoadStep::End),
            _ => None,
        }
    }

    /// The next rows of an output's load. The changes so far must have had their events.
    pub fn copy_chunk(&mut self, index: usize, batches: &mut Batches) -> Result<()> {
        self.settle()?;
        let output = &mut self.catalog.outputs[index];
        while let (OutputPhase::Copying(after), Some(feed), false) =
            (output.phase, &output.prepared, batches.is_full())
        {
            let rows = self
                .executor
                .result(output.result)?
                .rows(&mut self.store, after.as_ref())?;
            output.phase = rows.last().map_or(OutputPhase::Copied, |(key, _)| {
                OutputPhase::Copying(Some(*key))
            });
            let unix_millis = chrono::Utc::now().timestamp_millis();
            for (key, row) in rows {
                // If it is sent again, this is the row that it replaces.
                if let Some(key) = output.backlog.map(|table| table.key(&[&key]))
                    && self.store.get(&key)?.is_some()
                {
                    self.store.put(&key, Some(row.encoded()))?;
                }
                let row = result_row(&output.feed, &key, &row);
                let id = EventId::of_load(output.epoch, output.start, 0);
                batches.push(feed, Stage::Copy, Change::read(row, id, unix_millis));
            }
        }
        Ok(())
    }

    pub fn collect_garbage(&mut self) -> Result<()> {
        collect_garbage(&mut self.store, &mut self.catalog, &mut self.garbage_cursor)
    }

    /// Comes before the sink's commit, and after all events have been made.
    pub fn commit(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        let was_exact = self.catalog.inputs.iter().all(|input| input.is_exact);
        self.catalog.note_exact(checkpoint);
        if !was_exact {
            self.settle()?;
        }
        self.catalog
            .drop_outputs(|output| stream_of(checkpoint, &output.feed, output.epoch).is_none());
        for input in &mut self.catalog.inputs {
            let abandoned = input
                .staged
                .take_if(|it| stream_of(checkpoint, &it.feed, it.epoch).is_none());
            self.catalog.garbage.extend(abandoned.map(|it| it.table));
        }
        self.catalog.write(&mut self.store)?;
        self.store.commit(commit_for(&self.plan, checkpoint))
    }

    /// The sink has made the last commit durable.
    pub fn release(&mut self) {
        self.store.release();
        (self.has_notes, self.has_moved) = (false, false);
    }
}

/// Puts a key in an output's backlog, unless it is there.
fn defer(
    store: &mut Store,
    catalog: &mut Catalog,
    output: usize,
    key: &Digest,
    row: &Row,
) -> Result<()> {
    let table = catalog.outputs[output]
        .backlog
        .unwrap_or_else(|| catalog.new_table());
    catalog.outputs[output].backlog = Some(table);
    let key = table.key(&[key]);
    match store.get(&key)? {
        Some(_) => Ok(()),
        None => store.put(&key, Some(row.encoded())),
    }
}
