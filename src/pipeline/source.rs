//! Reads one source of a pipeline file.

use std::collections::HashSet;

use indexmap::IndexMap;

use super::format::{DroppedFields, EntityNames, EntitySource};
use super::plan::{Entities, SourcePlan, SubgraphRef};
use crate::config::{Node, Problem};
use crate::model::{Block, printable};

/// Leaves the name to the caller.
pub fn read(
    source: EntitySource,
    entities: Entities,
    node: &Node,
    labels: &mut VersionLabels,
) -> Result<SourcePlan, Problem> {
    let mut subgraphs = Vec::new();
    for deployment in source.deployments.unwrap_or_default() {
        subgraphs.push(SubgraphRef::Deployment(
            node.filled("deployments", deployment.id)?,
        ));
    }
    for subgraph in source.subgraphs.unwrap_or_default() {
        let named = labels.subgraph(node.filled("subgraphs", subgraph.name)?, subgraph.version);
        subgraphs.push(named.map_err(|problem| problem.at(node.place_of("subgraphs")))?);
    }
    if subgraphs.is_empty() {
        return Err(Problem::new("the source names no subgraph")
            .remedy("add `subgraphs: [{name: …}]` or `deployments: [{id: …}]`"));
    }
    let mut seen = HashSet::new();
    if let Some(twice) = subgraphs.iter().find(|subgraph| !seen.insert(*subgraph)) {
        return Err(Problem::new(format!(
            "the source lists `{}` twice",
            twice.label()
        )));
    }

    let start_at_latest = match source.start_at.as_deref() {
        None | Some("earliest") => false,
        Some("latest") => true,
        Some(_) => {
            return Err(Problem::new("`start_at` must be `earliest` or `latest`")
                .remedy("graphtap does not support a time or offsets; use a `filter`")
                .at(node.place_of("start_at")));
        }
    };
    let confirmations = source.confirmations.unwrap_or(0);
    if Block::try_from(confirmations).is_err() {
        return Err(
            Problem::new(format!("`confirmations` is above {}", Block::MAX))
                .at(node.place_of("confirmations")),
        );
    }
    Ok(SourcePlan {
        name: String::new(),
        entities,
        subgraphs,
        filter: source.filter.filter(|filter| !filter.trim().is_empty()),
        start_at_latest,
        confirmations,
        clears_dropped_fields: source.dropped_fields == Some(DroppedFields::Clear),
    })
}

pub fn entities(source: &EntitySource, node: &Node) -> Result<Entities, Problem> {
    let entities = match (&source.name, &source.entity) {
        (Some(EntityNames::One(name)), None) => Entities::One(node.filled("name", name.clone())?),
        (Some(EntityNames::List(names)), None) => {
            node.filled("name", names.concat())?;
            Entities::Listed(names.clone())
        }
        (None, Some(entity)) => Entities::One(node.filled("entity", entity.name.clone())?),
        _ => {
            return Err(Problem::new("a source must name its entity once")
                .remedy("give either `name` or `entity: {name}`"));
        }
    };
    match (entities, source.exclude.clone()) {
        (Entities::One(name), excluded) if name == "*" => {
            Ok(Entities::AllBut(excluded.unwrap_or_default()))
        }
        (entities, None) => Ok(entities),
        (_, Some(_)) => node.refuse(
            "exclude",
            "`exclude` goes with `name: \"*\"`",
            "list only the entities that you want, or write that",
        ),
    }
}

/// The `version` that the file gives each subgraph's name, where that is no deployment id.
#[derive(Default)]
pub struct VersionLabels(IndexMap<String, String>);

impl VersionLabels {
    fn subgraph(&mut self, name: String, version: Option<String>) -> Result<SubgraphRef, Problem> {
        let Some(label) = version else {
            return Ok(SubgraphRef::Name(name));
        };
        if is_deployment_id(&label) {
            return Ok(SubgraphRef::Deployment(label));
        }
        match self.0.get(&name) {
            None => {
                self.0.insert(name.clone(), label);
            }
            Some(first) if *first == label => {}
            Some(first) => {
                return Err(Problem::new(format!(
                    "`{name}` is used as version `{first}` and as `{label}`, but graph-node has no \
                     version labels to tell them apart"
                ))
                .remedy("give each `version` as a deployment id"));
            }
        }
        Ok(SubgraphRef::Name(name))
    }

    pub fn note(&self) -> Option<String> {
        let (name, label) = self.0.first()?;
        let others = match self.0.len() - 1 {
            0 => String::new(),
            more => format!(", like {more} more with a label"),
        };
        Some(printable(&format!(
            "graph-node has no version labels, so `version: {label}` has no effect: \
             `{name}` follows its current version{others}"
        )))
    }
}

pub fn is_deployment_id(text: &str) -> bool {
    text.len() == 46 && text.starts_with("Qm") && text.chars().all(|c| c.is_ascii_alphanumeric())
}
