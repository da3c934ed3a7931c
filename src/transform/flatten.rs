//! Flattens a stream, through every select and transform that it reads, into expressions over the
//! rows of its sources, and of an operator wherever the SQL needs one.

use std::collections::HashMap;
use std::rc::Rc;

use super::relation::Relation;
use super::select::{InputResolver, Planner};
use super::source::{self, ColumnsOf};
use super::stateful::Operators;
use super::streams::{Body, StreamGraph};
use super::syntax::{Input, Query};
use super::union::unite;
use crate::model::{Error, Result};

/// Binds each stream and each WITH query once, however often it is read.
pub struct Flattener<'a, 'p> {
    streams: &'a mut StreamGraph<'p>,
    columns: ColumnsOf<'a>,
    known: HashMap<String, Rc<Relation>>,
    queries: HashMap<*const Query, Rc<Relation>>,
    /// Of the transforms so far.
    operators: usize,
}

impl<'a, 'p> Flattener<'a, 'p> {
    pub fn new(streams: &'a mut StreamGraph<'p>, columns: ColumnsOf<'a>) -> Self {
        Self {
            streams,
            columns,
            known: HashMap::new(),
            queries: HashMap::new(),
            operators: 0,
        }
    }

    pub fn stream(&mut self, name: &str) -> Result<Rc<Relation>> {
        if let Some(known) = self.known.get(name) {
            return Ok(known.clone());
        }
        let (parsed, plan) = (self.streams.get(name)?, self.streams.plan);
        let relation = match &parsed.body {
            Body::Transform(query) => {
                let operators = Operators::new(plan, &parsed.sql, &parsed.identity);
                let relation = self.input(&operators, &Input::Query(query.clone()))?;
                self.operators += operators.count();
                operators.check_count(self.operators, query.selects[0].at)?;
                relation
            }
            Body::Source { index, filter } => {
                let (sql, columns) = (&parsed.sql, (self.columns)(*index)?);
                source::relation(sql, name, *index, columns, filter.as_ref())?.into()
            }
        };
        self.known.insert(name.into(), relation.clone());
        Ok(relation)
    }
}

impl InputResolver for Flattener<'_, '_> {
    fn input(&mut self, operators: &Operators<'_>, input: &Input) -> Result<Rc<Relation>> {
        let query = match input {
            Input::Stream(name) => return self.stream(&name.text),
            Input::Query(query) => query,
        };
        if let Some(known) = self.queries.get(&Rc::as_ptr(query)) {
            return Ok(known.clone());
        }
        let mut union: Option<Relation> = None;
        for select in &query.selects {
            let relation = Planner::new(self, operators).select(select)?;
            union = Some(match union {
                Some(union) => unite(operators.sql, select.at, union, relation)?,
                None => relation,
            });
        }
        let relation = Rc::new(union.ok_or_else(|| Error::invalid("a query has no SELECT"))?);
        self.queries.insert(Rc::as_ptr(query), relation.clone());
        Ok(relation)
    }
}
