//! Flattens a stream, through every select and transform that it reads, into expressions over the
//! rows of its sources.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use sqlparser::tokenizer::Location;

use super::bind::{Binder, Qualifier};
use super::expr::{Expr, Operation};
use super::facts::{CHAIN, FIELD, Facts, GID, ID, VID};
use super::fingerprint;
use super::limits::{ARMS, COLUMNS};
use super::relation::{Arm, BLOCK_INDEX, ID_INDEX, Relation, VID_INDEX};
use super::sql::Sql;
use super::streams::{Body, StreamGraph};
use super::syntax::{Input, OutputItem, Query, Select, SyntaxNode, Term};
use super::unnest;
use crate::model::{Column, Error, GID_COLUMN, Result};

/// Binds each stream and each WITH query once, however often it is read.
pub struct Flattener<'a, 'p> {
    streams: &'a mut StreamGraph<'p>,
    inputs: &'a dyn Fn(usize) -> Result<Vec<Column>>,
    sources: HashMap<usize, Rc<Relation>>,
    queries: HashMap<*const Query, Rc<Relation>>,
}

impl<'a, 'p> Flattener<'a, 'p> {
    pub fn new(
        streams: &'a mut StreamGraph<'p>,
        inputs: &'a dyn Fn(usize) -> Result<Vec<Column>>,
    ) -> Self {
        Self {
            streams,
            inputs,
            sources: HashMap::new(),
            queries: HashMap::new(),
        }
    }

    pub fn stream(&mut self, name: &str) -> Result<Rc<Relation>> {
        let parsed = self.streams.get(name)?;
        match &parsed.body {
            Body::Transform(query) => self.query(&parsed.sql, query),
            Body::Source { index, filter } => {
                if let Some(known) = self.sources.get(index) {
                    return Ok(known.clone());
                }
                let columns = (self.inputs)(*index)?;
                let relation =
                    Rc::new(source(&parsed.sql, name, *index, columns, filter.as_ref())?);
                self.sources.insert(*index, relation.clone());
                Ok(relation)
            }
        }
    }

    fn query(&mut self, sql: &Sql, query: &Rc<Query>) -> Result<Rc<Relation>> {
        if let Some(known) = self.queries.get(&Rc::as_ptr(query)) {
            return Ok(known.clone());
        }
        let mut union: Option<Relation> = None;
        for select in &query.selects {
            let input = match &select.from {
                Input::Stream(name) => self.stream(&name.text)?,
                Input::Query(query) => self.query(sql, query)?,
            };
            let relation = project(sql, select, &input)?;
            union = Some(match union {
                Some(union) => unite(sql, select.at, union, relation)?,
                None => relation,
            });
        }
        let relation = Rc::new(union.ok_or_else(|| Error::invalid("a query has no SELECT"))?);
        self.queries.insert(Rc::as_ptr(query), relation.clone());
        Ok(relation)
    }
}

fn source(
    sql: &Sql,
    name: &str,
    source: usize,
    columns: Vec<Column>,
    filter: Option<&SyntaxNode>,
) -> Result<Relation> {
    let field = |(index, column): (usize, &Column)| Expr {
        op: Operation::Field(index, column.ty),
        args: Vec::new(),
        ty: column.ty.into(),
        facts: match (index, columns.len() - index) {
            (VID_INDEX, _) => Facts::of_system_column(VID),
            (BLOCK_INDEX, _) => Facts::of_system_column(FIELD),
            (ID_INDEX, _) => Facts::of_system_column(ID),
            (_, 2) => Facts::of_system_column(CHAIN),
            (_, 1) => Facts::of_system_column(GID),
            _ => Facts::reading(FIELD),
        },
        depth: 1,
        at: Location::empty(),
    };
    let mut fields: Vec<Expr> = columns.iter().enumerate().map(field).collect();
    let gid = fields
        .pop()
        .ok_or_else(|| Error::invalid("a source has no columns"))?;
    let names: Vec<String> = columns
        .into_iter()
        .take(fields.len())
        .map(|column| column.name)
        .collect();
    let mut arm = Arm {
        source,
        filters: Vec::new(),
        expansions: Vec::new(),
        columns: fields,
        gid,
        slots: 0,
    };
    let qualifiers = [Qualifier::new(name, 0..names.len())];
    let mut binder = Binder::new(sql, &qualifiers, &names, &arm);
    let condition = filter.map(|filter| binder.condition(filter)).transpose()?;
    arm.slots = binder.slots;
    arm.filters.extend(condition);
    let fingerprint = fingerprint::of_source(filter);
    Ok(Relation {
        names,
        arms: vec![arm],
        takes_every_field: true,
        fingerprint,
    })
}

fn project(sql: &Sql, select: &Select, input: &Relation) -> Result<Relation> {
    let (input, qualifiers) = unnest::apply(sql, select, input)?;
    let (mut names, mut arms, mut takes_every_field) = (Vec::new(), Vec::new(), false);
    for arm in &input.arms {
        let mut binder = Binder::new(sql, &qualifiers, &input.names, arm);
        let mut columns = Vec::new();
        names.clear();
        for item in &select.items {
            match item {
                OutputItem::Star { qualifier } => {
                    let at = qualifier.as_ref().map_or(select.at, |name| name.at);
                    let range =
                        binder.columns_of(qualifier.as_ref().map(|name| &*name.text), at)?;
                    takes_every_field |= input.takes_every_field && range.start == 0;
                    names.extend_from_slice(&input.names[range.clone()]);
                    columns.extend(arm.columns[range].iter().map(|column| Expr {
                        at: select.at,
                        ..column.clone()
                    }));
                }
                OutputItem::Value { node, alias } => {
                    let expr = binder.bind(node)?.shared(&mut binder.slots);
                    let name = match (alias, &node.term) {
                        (Some(name), _) | (None, Term::Column { name, .. }) => name.clone(),
                        _ => format!("EXPR${}", names.len()),
                    };
                    if name != GID_COLUMN {
                        names.push(name);
                        columns.push(expr);
                    } else if expr.field() != arm.gid.field() {
                        let error =
                            sql.error(node.at, "graphtap writes the column `_gs_gid` itself");
                        return Err(error.remedy("give this one another name"));
                    }
                }
            }
            if names.len() >= COLUMNS {
                return Err(sql.error(select.at, format!("a select has {COLUMNS} columns or more")));
            }
        }
        let mut filters = arm.filters.clone();
        filters.extend(
            select
                .filter
                .as_ref()
                .map(|filter| binder.condition(filter))
                .transpose()?,
        );
        arms.push(Arm {
            source: arm.source,
            filters,
            expansions: arm.expansions.clone(),
            columns,
            gid: arm.gid.clone(),
            slots: binder.slots,
        });
    }
    number_repeats(&mut names);
    let fingerprint = fingerprint::of_select(&input.fingerprint, select);
    Ok(Relation {
        names,
        arms,
        takes_every_field,
        fingerprint,
    })
}

/// As in Flink, a second `amount` becomes `amount0`.
fn number_repeats(names: &mut [String]) {
    let mut taken = HashSet::new();
    for name in names {
        let (stem, mut number) = (name.clone(), 0);
        while !taken.insert(name.clone()) {
            *name = format!("{stem}{number}");
            number += 1;
        }
    }
}

fn unite(sql: &Sql, at: Location, mut union: Relation, next: Relation) -> Result<Relation> {
    let (expected, found) = (union.names.len(), next.names.len());
    if expected != found {
        let message = format!(
            "this select has {found} columns, but the first of the UNION ALL has {expected}"
        );
        return Err(sql
            .error(at, message)
            .remedy("select the same columns, in the same order"));
    }
    if union.arms.len() + next.arms.len() > ARMS {
        return Err(sql.error(at, format!("a stream unites more than {ARMS} selects")));
    }
    let first_new = union.arms.len();
    union.arms.extend(next.arms);
    union.takes_every_field |= next.takes_every_field;
    for (index, name) in union.names.iter().enumerate() {
        let (old, new) = (
            &union.arms[0].columns[index],
            &union.arms[first_new].columns[index],
        );
        let ty = old.ty.common(new.ty).ok_or_else(|| {
            let message = format!(
                "column `{name}` is {} here, but {} earlier in the UNION ALL",
                new.ty, old.ty
            );
            sql.error(new.at, message)
                .remedy("columns are matched by position; reorder them, or CAST one")
        })?;
        union
            .arms
            .iter_mut()
            .for_each(|arm| arm.columns[index].ty = ty);
    }
    union.fingerprint = fingerprint::of_union(&union.fingerprint, &next.fingerprint);
    Ok(union)
}
