//! Loads a query's inputs into their tables, and passes their changes to its operators.

use super::catalog::{Catalog, Loaded, out_of_step};
use crate::model::{Change, FeedId, Op, Result, Row};
use crate::plan::input_row;
use crate::state::{Store, Table};
use crate::transform::dataflow::Executor;

const PAGE_ROWS: usize = 4096;

/// One input feed of a query.
pub struct InputFeed<'a> {
    pub store: &'a mut Store,
    pub executor: &'a mut Executor,
    pub catalog: &'a mut Catalog,
    /// Among the query's input feeds, and the dataflow's input that it belongs to.
    pub index: usize,
    pub input: usize,
}

impl InputFeed<'_> {
    /// The first load goes straight to the operators.
    pub fn begin_load(&mut self, feed: &FeedId, epoch: u32) {
        let (feed, table) = (feed.clone(), self.catalog.new_table());
        let tables = &mut self.catalog.inputs[self.index];
        let place = match tables.live {
            Some(_) => &mut tables.staged,
            None => &mut tables.live,
        };
        let old = place.replace(Loaded { feed, epoch, table });
        self.catalog.garbage.extend(old.map(|old| old.table));
    }

    /// Whether a change of this load would reach the operators.
    pub fn is_live(&self, epoch: u32) -> bool {
        let live = self.catalog.inputs[self.index].live.as_ref();
        live.is_some_and(|live| live.epoch == epoch)
    }

    pub fn apply(&mut self, change: &Change) -> Result<()> {
        let (key, row) = input_row(&change.row);
        let (row, tables) = (
            (change.op != Op::Delete).then_some(&row),
            &self.catalog.inputs[self.index],
        );
        let is_own = |loaded: &&Loaded| loaded.epoch == change.id.epoch;
        if let Some(live) = tables.live.as_ref().filter(is_own) {
            return (self.executor).upsert(self.store, self.input, &live.table.key(&[&key]), row);
        }
        let staged = tables.staged.as_ref().filter(is_own);
        let staged = staged.ok_or_else(out_of_step)?;
        self.store
            .put(&staged.table.key(&[&key]), row.map(Row::encoded))
    }

    /// Lets the staged table replace the live one, and gives the operators their differences.
    pub fn replace(&mut self) -> Result<()> {
        let tables = &mut self.catalog.inputs[self.index];
        let Some(new) = tables.staged.take() else {
            return Ok(());
        };
        let (mut news, old) = (Cursor::new(new.table), tables.live.replace(new));
        let Some(old) = old else {
            return Ok(());
        };
        self.catalog.garbage.push(old.table);
        let mut olds = Cursor::new(old.table);
        while let Some(key) = [olds.peek(self.store)?, news.peek(self.store)?]
            .into_iter()
            .flatten()
            .min()
        {
            let (before, after) = (olds.take(&key), news.take(&key));
            (self.executor).update(self.store, self.input, before.as_ref(), after.as_ref())?;
        }
        Ok(())
    }
}

/// Reads an input's table in order of key.
struct Cursor {
    table: Table,
    /// The last first.
    page: Vec<([u8; 16], Row)>,
    /// `None` at the end.
    after: Option<Vec<u8>>,
}

impl Cursor {
    fn new(table: Table) -> Self {
        let (page, after) = (Vec::new(), Some(table.key(&[])));
        Self { table, page, after }
    }

    fn peek(&mut self, store: &mut Store) -> Result<Option<[u8; 16]>> {
        if let Some(after) = self.after.take_if(|_| self.page.is_empty()) {
            let page = store.scan(&self.table.key(&[]), Some(&after), PAGE_ROWS)?;
            self.after = page.last().map(|(key, _)| key.clone());
            self.page.extend(page.iter().rev().map(|(key, row)| {
                (
                    key.last_chunk().copied().unwrap_or_default(),
                    Row::copied(row),
                )
            }));
        }
        Ok(self.page.last().map(|(key, _)| *key))
    }

    fn take(&mut self, key: &[u8; 16]) -> Option<Row> {
        self.page.pop_if(|(own, _)| own == key).map(|(_, row)| row)
    }
}

/// Empties a part of the tables that are no longer needed. `after` is where the last call stopped.
pub fn collect_garbage(
    store: &mut Store,
    catalog: &mut Catalog,
    after: &mut Option<Vec<u8>>,
) -> Result<()> {
    let Some(table) = catalog.garbage.first() else {
        return Ok(());
    };
    let page = store.scan(&table.key(&[]), after.as_deref(), PAGE_ROWS)?;
    *after = page.last().map(|(key, _)| key.clone());
    if page.is_empty() {
        catalog.garbage.remove(0);
    }
    page.iter().try_for_each(|(key, _)| store.put(key, None))
}
