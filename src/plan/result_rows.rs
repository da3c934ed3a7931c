//! Works out a query's result from the source, in a state of its own that is then thrown away.

use std::path::Path;

use tokio::task::block_in_place;

use super::bind::Binding;
use super::feed_mapping::FeedMapping;
use super::feed_rows::FeedRows;
use super::query_rows::{input_row, result_row};
use super::role::Role;
use crate::model::{Block, Change, Error, EventId, FeedId, Result, printable};
use crate::source::{Source, SourceState};
use crate::state::{Commit, Database, Scratch, Store};
use crate::transform::dataflow::{Digest, Executor};

/// A feed, with the stream that it belongs to.
pub type BoundFeed<'a> = (&'a Binding, &'a FeedMapping);

pub struct ResultRows {
    executor: Executor,
    store: Store,
    feed: FeedId,
    result: usize,
    after: Option<Digest>,
    /// Last, so that the store is closed before this removes it.
    _folder: Scratch,
}

impl ResultRows {
    /// `None` unless the feed is a result. The state goes in `state_dir`, since the folder for
    /// temporary files is often small.
    pub fn new(mapping: &FeedMapping, state_dir: Option<&Path>) -> Result<Option<Self>> {
        let Role::Result(query, result) = &mapping.role else {
            return Ok(None);
        };
        let parent = state_dir.map_or_else(std::env::temp_dir, Path::to_path_buf);
        let folder = Scratch::new(&parent).map_err(|error| {
            let parent = printable(&parent.to_string_lossy());
            Error::definite(format!("no folder can be made in {parent}: {error}"))
                .remedy("give --state-dir another folder")
        })?;
        let database = Database::open(&folder.path().join("state"))?;
        Ok(Some(Self {
            executor: Executor::new(query.dataflow.clone()),
            store: Store::open(&database, &query.id, &Commit::default())?,
            feed: mapping.feed.id.clone(),
            result: *result,
            after: None,
            _folder: folder,
        }))
    }

    /// The feeds whose rows it must be given.
    pub fn inputs<'a>(bindings: &'a [Binding], result: &FeedMapping) -> Vec<BoundFeed<'a>> {
        let own = |binding: &'a Binding| binding.mappings.iter().map(move |it| (binding, &**it));
        let all = bindings.iter().flat_map(own);
        all.filter(|(_, input)| result.role.reads(&input.role))
            .collect()
    }

    /// Reads an input as of a block, and gives `visit` each state of the source that it was read in.
    /// `after` is the block at which `start_at: latest` began.
    pub async fn add(
        &mut self,
        source: &dyn Source,
        (binding, input): BoundFeed<'_>,
        (block, after): (Block, Option<Block>),
        mut visit: impl FnMut(&SourceState) -> Result<()>,
    ) -> Result<()> {
        let Role::Input(query, index) = &input.role else {
            return Ok(());
        };
        let table = self.executor.first_free_table().plus(*index as u32);
        let mut rows = FeedRows::new(source, binding, input, block, after, i64::MIN..=i64::MAX);
        while let Some(batch) = rows.next().await? {
            visit(&batch.state)?;
            let mut rows = batch.required.iter().map(|change| input_row(&change.row));
            block_in_place(|| {
                rows.try_for_each(|(key, row)| {
                    let (input, key) = (query.feeds[*index].input, table.key(&[&key]));
                    self.executor
                        .upsert(&mut self.store, input, &key, Some(&row))
                })
            })?;
            self.store.forget_history();
        }
        Ok(())
    }

    /// Reads every input as of its subgraph's head, less confirmations. Returns those blocks.
    pub async fn add_latest(
        &mut self,
        source: &dyn Source,
        inputs: &[BoundFeed<'_>],
    ) -> Result<Vec<(String, Block)>> {
        let mut blocks = Vec::new();
        for own in inputs.chunk_by(|a, b| a.0.key == b.0.key) {
            let Binding {
                key, deployment, ..
            } = own[0].0;
            let Some(head) = source.state(deployment).await?.and_then(|state| state.head) else {
                continue;
            };
            let block = head.block.saturating_sub_unsigned(key.confirmations);
            for input in own {
                self.add(source, *input, (block, None), |_| Ok(())).await?;
            }
            blocks.push((key.subgraph.clone(), block));
        }
        Ok(blocks)
    }

    /// Some rows, once all the inputs have been added.
    pub fn next_rows(&mut self) -> Result<Option<Vec<Change>>> {
        let rows = block_in_place(|| {
            if self.after.is_none() {
                self.executor.settle(&mut self.store)?;
                self.executor.check(&mut self.store)?;
            }
            self.executor
                .result(self.result)?
                .rows(&mut self.store, self.after.as_ref())
        })?;
        let Some((last, _)) = rows.last() else {
            return Ok(None);
        };
        self.after = Some(*last);
        let id = EventId::of_load(0, 0, 0);
        let rows = rows
            .iter()
            .map(|(key, row)| result_row(&self.feed, key, row));
        let changes = rows.map(|row| Change::read(row, id, 0));
        Ok(Some(changes.collect()))
    }
}
