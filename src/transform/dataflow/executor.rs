//! Passes weighted rows along a dataflow's edges.

use std::sync::Arc;

use super::aggregate::Aggregate;
use super::errors::{self, ERRORS};
use super::graph::{Dataflow, Node, Step};
use super::join::Join;
use super::operator::Operator;
use super::rank::Rank;
use super::result::ResultTable;
use crate::model::{Result, Row, RowBuilder};
use crate::state::{Store, Table};
use crate::transform::datum::mistyped;

const TABLES_PER_NODE: u32 = 4;

pub struct Executor {
    dataflow: Arc<Dataflow>,
    /// One for each node.
    running: Vec<Running>,
    rows: RowBuilder,
}

enum Running {
    Input,
    Operator(Box<dyn Operator>),
    Result(Box<ResultTable>),
}

fn tables_of(node: usize) -> Table {
    ERRORS.plus(1 + TABLES_PER_NODE * node as u32)
}

impl Executor {
    pub fn new(dataflow: Arc<Dataflow>) -> Self {
        let running = dataflow.nodes.iter().enumerate().map(|(index, node)| {
            let tables = tables_of(index);
            match node.step.clone() {
                Step::Input => Running::Input,
                Step::Join(step) => Running::Operator(Box::new(Join::new(*step, tables))),
                Step::Aggregate(step) => Running::Operator(Box::new(Aggregate::new(step, tables))),
                Step::Rank(step) => Running::Operator(Box::new(Rank::new(step, tables))),
                Step::Result(step) => Running::Result(Box::new(ResultTable::new(step, tables))),
            }
        });
        Self {
            running: running.collect(),
            dataflow,
            rows: RowBuilder::default(),
        }
    }

    /// It uses no table from this one on.
    pub fn first_free_table(&self) -> Table {
        tables_of(self.running.len())
    }

    /// Stores or removes an entity's row under `key`, and passes on what that changes.
    pub fn upsert(
        &mut self,
        store: &mut Store,
        input: usize,
        key: &[u8],
        row: Option<&Row>,
    ) -> Result<()> {
        let before = store.get(key)?.map(|row| Row::copied(&row));
        store.put(key, row.map(Row::encoded))?;
        self.update(store, input, before.as_ref(), row)
    }

    /// The rows have the input's columns.
    pub fn update(
        &mut self,
        store: &mut Store,
        input: usize,
        before: Option<&Row>,
        after: Option<&Row>,
    ) -> Result<()> {
        let (nodes, from) = (&self.dataflow.nodes, self.dataflow.inputs[input].node);
        // The new row goes first, so that an outer join never sees a match go and come back.
        for (row, weight) in [(after, 1), (before, -1)] {
            if let Some(row) = row.filter(|_| after != before) {
                send(
                    nodes,
                    from,
                    &mut self.running[from + 1..],
                    &mut self.rows,
                    store,
                    (row, weight),
                )?;
            }
        }
        Ok(())
    }

    /// Brings every result up to date with the rows that were pushed.
    pub fn settle(&mut self, store: &mut Store) -> Result<()> {
        for index in 0..self.running.len() {
            let (earlier, later) = self.running.split_at_mut(index + 1);
            let (nodes, rows) = (&self.dataflow.nodes, &mut self.rows);
            match &mut earlier[index] {
                Running::Input => {}
                Running::Operator(operator) => operator
                    .flush(store, &mut |store, row, weight| {
                        send(nodes, index, later, rows, store, (row, weight))
                    })?,
                Running::Result(result) => result.flush(store)?,
            }
        }
        Ok(())
    }

    /// Fails if the SQL fails on the rows as they are now. They must be settled.
    pub fn check(&self, store: &mut Store) -> Result<()> {
        errors::check(store)?;
        self.running.iter().try_for_each(|running| match running {
            Running::Result(result) => result.check(store),
            _ => Ok(()),
        })
    }

    pub fn result(&mut self, result: usize) -> Result<&mut ResultTable> {
        match &mut self.running[self.dataflow.results[result].0] {
            Running::Result(result) => Ok(result),
            _ => Err(mistyped()),
        }
    }
}

/// `later` are the nodes after `from`.
fn send(
    nodes: &[Node],
    from: usize,
    later: &mut [Running],
    rows: &mut RowBuilder,
    store: &mut Store,
    (row, weight): (&Row, i64),
) -> Result<()> {
    for edge in &nodes[from].edges {
        let outputs = match edge.transform.apply(row, rows) {
            Ok(outputs) => outputs,
            Err(error) => {
                errors::add(store, &error, weight)?;
                continue;
            }
        };
        let (earlier, later) = later.split_at_mut(edge.to - from);
        for row in outputs {
            match earlier.last_mut() {
                Some(Running::Operator(operator)) => {
                    operator.push(store, edge.side, &row, weight, &mut |store, row, weight| {
                        // Each operator on the way adds a few frames to the stack.
                        stacker::maybe_grow(512 << 10, 8 << 20, || {
                            send(nodes, edge.to, later, rows, store, (row, weight))
                        })
                    })?
                }
                Some(Running::Result(result)) => result.push(store, &row, weight)?,
                Some(Running::Input) | None => {}
            }
        }
    }
    Ok(())
}
