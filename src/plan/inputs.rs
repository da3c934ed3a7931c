//! The entity tables that a source reads, and the columns that SQL sees of them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::model::{
    CHAIN_COLUMN, Column, Deployment, Error, GID_COLUMN, Result, Scalar, Table, Type,
};
use crate::pipeline::{Entities, SourcePlan};
use crate::source::catalog::find_table;
use crate::transform::SourceColumns;

/// A deployment for each subgraph, by the label that the plan gives it.
pub type Deployments = BTreeMap<String, Arc<Deployment>>;

/// One subgraph's table for a source.
pub struct SourceTable<'a> {
    pub subgraph: &'a str,
    pub deployment: &'a Arc<Deployment>,
    pub index: usize,
    pub table: &'a Table,
}

/// The tables that a list of entities or `*` stands for. A source of one entity has none.
pub fn wildcard_tables<'a>(
    source: &SourcePlan,
    deployments: &'a Deployments,
) -> Result<BTreeSet<&'a str>> {
    let (Entities::Listed(names) | Entities::AllBut(names)) = &source.entities else {
        return Ok(BTreeSet::new());
    };
    let own = source.subgraphs.iter();
    let own = Vec::from_iter(own.filter_map(|subgraph| deployments.get(subgraph.label())));
    let place = || format!("source `{}`", source.name);
    // A new version may drop what `exclude` names, so the preflight judges those names.
    if matches!(source.entities, Entities::Listed(_)) {
        for name in names {
            has_entity(source, deployments, name)?;
        }
    }
    let tables = own.iter().flat_map(|deployment| &deployment.tables);
    let chosen = tables.filter(|table| is_chosen(&source.entities, table));
    let chosen = BTreeSet::from_iter(chosen.map(|table| table.name.as_str()));
    if chosen.is_empty() && !names.is_empty() && !own.is_empty() {
        let error = Error::definite("`exclude` leaves no entity");
        return Err(error.remedy("exclude fewer").at(place()));
    }
    Ok(chosen)
}

/// Fails unless one of the source's subgraphs has it. False if none of them is resolved.
pub fn has_entity(source: &SourcePlan, deployments: &Deployments, name: &str) -> Result<bool> {
    let own = source.subgraphs.iter();
    let own = own.filter_map(|subgraph| deployments.get(subgraph.label()));
    let found = own.map(|deployment| find_table(deployment, name));
    let found = found.reduce(Result::or).transpose();
    let found = found.map_err(|error| error.at(format!("source `{}`", source.name)))?;
    Ok(found.is_some())
}

fn is_chosen(entities: &Entities, table: &Table) -> bool {
    let is_named = |name: &String| *name == table.name || *name == table.entity;
    match entities {
        Entities::One(name) => is_named(name),
        Entities::Listed(names) => names.iter().any(is_named),
        Entities::AllBut(names) => !names.iter().any(is_named),
    }
}

/// `wildcard` is the entity that a list or `*` stands for.
pub fn source_tables<'a>(
    source: &'a SourcePlan,
    deployments: &'a Deployments,
    wildcard: Option<&str>,
) -> Result<Vec<SourceTable<'a>>> {
    let mut tables = Vec::new();
    for subgraph in source.subgraphs.iter().map(|subgraph| subgraph.label()) {
        let place = || format!("source `{}`, subgraph {subgraph}", source.name);
        let deployment = deployments.get(subgraph);
        let deployment =
            deployment.ok_or_else(|| Error::definite("it is not resolved").at(place()))?;
        let index = match &source.entities {
            Entities::One(entity) => {
                Some(find_table(deployment, entity).map_err(|error| error.at(place()))?)
            }
            several => deployment.tables.iter().position(|table| {
                Some(table.name.as_str()) == wildcard && is_chosen(several, table)
            }),
        };
        let found = index.and_then(|index| Some((index, deployment.tables.get(index)?)));
        tables.extend(found.map(|(index, table)| SourceTable {
            subgraph,
            deployment,
            index,
            table,
        }));
    }
    Ok(tables)
}

/// A source's columns: every field that any of its subgraphs has, between graphtap's own.
pub fn input_columns(tables: &[SourceTable<'_>]) -> Result<SourceColumns> {
    let conflict = |message: String| {
        Error::definite(message).remedy("give these subgraphs a source and a table each")
    };
    let mut fields: Vec<(Column, &str)> = Vec::new();
    let immutable = tables.first().is_some_and(|first| first.table.immutable);
    for input in tables {
        if input.table.immutable != immutable {
            return Err(conflict(format!(
                "`{}` is immutable in only some of its subgraphs",
                input.table.name
            )));
        }
        for column in &input.table.columns {
            match fields.iter().find(|(known, _)| known.name == column.name) {
                None => fields.push((column.clone(), input.subgraph)),
                Some((known, _)) if known.ty == column.ty => {}
                Some((known, subgraph)) => {
                    return Err(conflict(format!(
                        "`{}.{}` is {} in {subgraph} but {} in {}",
                        input.table.name, column.name, known.ty, column.ty, input.subgraph
                    )));
                }
            }
        }
    }
    let (name, ty) = if immutable {
        ("block", Scalar::Int)
    } else {
        ("block_range", Scalar::Text)
    };
    let taken = fields.iter().any(|(field, _)| field.name == name);
    let blocks = Column::new(
        if taken {
            format!("_gs_{name}")
        } else {
            name.into()
        },
        Type::of(ty),
    );
    let ours = [CHAIN_COLUMN, GID_COLUMN].map(|name| Column::new(name, Type::of(Scalar::Text)));
    let mut required = Vec::from_iter(fields.iter().map(|(field, _)| field.name.clone()));
    required.retain(|name| tables.iter().all(|it| it.table.required.contains(name)));
    let fields = fields.into_iter().map(|(field, _)| field);
    let first = [Column::new("vid", Type::of(Scalar::Int8)), blocks];
    let columns = first.into_iter().chain(fields).chain(ours).collect();
    Ok(SourceColumns { columns, required })
}
