//! A source as a relation.

use sqlparser::tokenizer::Location;

use super::expr::Expr;
use super::facts::{CHAIN, FIELD, Facts, GID, ID, VID};
use super::fingerprint;
use super::relation::{Arm, BLOCK_INDEX, ID_INDEX, Origin, Relation, VID_INDEX};
use super::rows::Rows;
use super::sql::Sql;
use super::syntax::SyntaxNode;
use crate::model::{Column, Error, Result};

#[derive(Clone)]
pub struct SourceColumns {
    /// `vid`, `block_range` or `block`, `id`, its fields, `_gs_chain` and `_gs_gid`.
    pub columns: Vec<Column>,
    /// The fields that are never NULL.
    pub required: Vec<String>,
}

/// Gives those of a source, by its index in the plan.
pub type ColumnsOf<'a> = &'a dyn Fn(usize) -> Result<SourceColumns>;

pub fn relation(
    sql: &Sql,
    name: &str,
    source: usize,
    SourceColumns { columns, required }: SourceColumns,
    filter: Option<&SyntaxNode>,
) -> Result<Relation> {
    let field = |(index, column): (usize, &Column)| {
        let facts = match (index, columns.len() - index) {
            (VID_INDEX, _) => Facts::of_system_column(VID),
            (BLOCK_INDEX, _) => Facts::of_system_column(FIELD),
            (ID_INDEX, _) => Facts::of_system_column(ID),
            (_, 2) => Facts::of_system_column(CHAIN),
            (_, 1) => Facts::of_system_column(GID),
            _ => Facts {
                required: required.contains(&column.name),
                ..Facts::reading(FIELD)
            },
        };
        Expr::of_field(index, column.ty.into(), facts, Location::empty())
    };
    let mut fields: Vec<Expr> = columns.iter().enumerate().map(field).collect();
    let gid = fields.pop();
    let names = columns.into_iter().take(fields.len());
    let relation = Relation {
        names: names.map(|column| column.name).collect(),
        arms: vec![Arm {
            origin: Origin::Source(source),
            filters: Vec::new(),
            expansions: Vec::new(),
            columns: fields,
            gid: gid.ok_or_else(|| Error::invalid("a source has no columns"))?,
            slots: 0,
        }],
        takes_every_field: true,
        fingerprint: fingerprint::of_source(filter),
    };
    let mut rows = Rows::new(&relation, &[name.into()]);
    filter.map_or(Ok(()), |filter| rows.filter(sql, filter))?;
    Ok(rows.relation)
}
