//! `graphtap list`: the subgraphs and pipelines of a graph-node, or one subgraph's entities.

use bytesize::ByteSize;
use serde::Serialize;

use super::output::{self, cell, table};
use crate::model::{Result, printable};
use crate::source::catalog::{Catalog, Indexing};
use crate::source::{Registration, Shard, registrations};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A subgraph's name or deployment id, to list its entities
    subgraph: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Overview {
    subgraphs: Vec<Subgraph>,
    pipelines: Vec<Pipeline>,
}

#[derive(Serialize)]
struct Subgraph {
    name: Option<String>,
    pending: bool,
    deployment: String,
    network: String,
    shard: String,
    schema: String,
    /// `None` when its shard cannot be read.
    indexing: Option<Indexing>,
}

#[derive(Serialize)]
struct Pipeline {
    #[serde(flatten)]
    registration: Registration,
    shard: String,
    running: bool,
}

#[derive(Serialize)]
struct Layout<'a> {
    deployment: &'a str,
    network: &'a str,
    shard: &'a str,
    schema: &'a str,
    pending_deployment: Option<&'a str>,
    entities: Vec<Entity<'a>>,
}

#[derive(Serialize)]
struct Entity<'a> {
    entity: &'a str,
    table: &'a str,
    immutable: bool,
    /// Counts every stored version.
    estimated_rows: i64,
    fields: Vec<Field<'a>>,
}

#[derive(Serialize)]
struct Field<'a> {
    name: &'a str,
    r#type: String,
}

pub async fn list(args: Args, catalog: &Catalog) -> Result<()> {
    catalog.check().await?;
    if let Some(subgraph) = &args.subgraph {
        return list_entities(subgraph, args.json, catalog).await;
    }
    let overview = Overview {
        subgraphs: subgraphs(catalog).await?,
        pipelines: pipelines(catalog).await?,
    };
    output::print(&if args.json {
        output::json(&overview)?
    } else {
        overview.to_text()
    })
}

async fn subgraphs(catalog: &Catalog) -> Result<Vec<Subgraph>> {
    let entries = catalog.entries().await?;
    let keys: Vec<_> = entries.iter().map(|entry| &entry.key).collect();
    let indexing = catalog.indexing(&keys).await;
    let failures = indexing.iter().filter_map(|found| found.as_ref().err());
    for failure in failures
        .map(ToString::to_string)
        .collect::<std::collections::BTreeSet<_>>()
    {
        tracing::warn!("{failure}");
    }
    let subgraphs = entries
        .into_iter()
        .zip(indexing)
        .map(|(entry, indexing)| Subgraph {
            name: entry.name,
            pending: entry.pending,
            schema: format!("sgd{}", entry.key.id),
            deployment: entry.key.hash,
            network: entry.key.network,
            shard: entry.key.shard,
            indexing: indexing.ok().flatten(),
        });
    Ok(subgraphs.collect())
}

async fn pipelines(catalog: &Catalog) -> Result<Vec<Pipeline>> {
    let mut pipelines = Vec::new();
    for (shard, link) in catalog.shards().all() {
        let found = registrations(link).await.unwrap_or_else(|error| {
            tracing::warn!(
                "the pipelines in the shard {} cannot be listed: {error}",
                printable(shard)
            );
            Vec::new()
        });
        for registration in found {
            let primary = Shard::primary(&registration.name, catalog.shards());
            pipelines.push(Pipeline {
                running: primary.is_locked().await?,
                shard: shard.into(),
                registration,
            });
        }
    }
    pipelines.sort_by(|a, b| a.registration.name.cmp(&b.registration.name));
    Ok(pipelines)
}

impl Overview {
    fn to_text(&self) -> String {
        let titles = [
            "SUBGRAPH",
            "DEPLOYMENT",
            "NETWORK",
            "SHARD",
            "HEAD",
            "BEHIND",
            "HEALTH",
            "STATE",
        ];
        let subgraphs = self.subgraphs.iter().map(|subgraph| {
            let indexing = subgraph.indexing.as_ref();
            [
                cell(subgraph.name.as_ref()) + if subgraph.pending { " (pending)" } else { "" },
                subgraph.deployment.clone(),
                subgraph.network.clone(),
                subgraph.shard.clone(),
                cell(indexing.and_then(|indexing| indexing.head)),
                cell(indexing.and_then(Indexing::blocks_behind_chain)),
                cell(indexing.map(|indexing| &indexing.health)),
                cell(indexing.map(|indexing| &indexing.activity)),
            ]
        });
        let subgraphs = table(titles, subgraphs);
        if self.pipelines.is_empty() {
            return subgraphs + "\nNo pipelines yet. `graphtap create NAME` writes one.\n";
        }
        let pipelines = self.pipelines.iter().map(
            |Pipeline {
                 registration,
                 shard,
                 running,
             }| {
                [
                    registration.name.clone(),
                    if *running { "running" } else { "stopped" }.into(),
                    shard.clone(),
                    cell(
                        registration
                            .reported_seconds_ago
                            .map(|seconds| output::duration(seconds) + " ago"),
                    ),
                    retained_wal(registration),
                ]
            },
        );
        subgraphs
            + "\n"
            + &table(
                ["PIPELINE", "STATE", "SHARD", "LAST SEEN", "RETAINED WAL"],
                pipelines,
            )
    }
}

pub fn retained_wal(registration: &Registration) -> String {
    if registration.slot_lost {
        return "none: the slot is lost".into();
    }
    cell(
        registration
            .retained_wal_bytes
            .map(|bytes| ByteSize(bytes.max(0).unsigned_abs())),
    )
}

async fn list_entities(subgraph: &str, json: bool, catalog: &Catalog) -> Result<()> {
    let resolved = catalog.resolve(&catalog.reference(subgraph).await?).await?;
    let deployment = &resolved.current;
    let rows = catalog.estimated_rows(deployment).await?;
    let entities = deployment.tables.iter().map(|table| Entity {
        entity: &table.entity,
        table: &table.name,
        immutable: table.immutable,
        estimated_rows: rows.get(&table.name).copied().unwrap_or_default(),
        fields: table
            .columns
            .iter()
            .map(|column| Field {
                name: &column.name,
                r#type: column.ty.to_string(),
            })
            .collect(),
    });
    let layout = Layout {
        deployment: &deployment.key.hash,
        network: &deployment.key.network,
        shard: &deployment.key.shard,
        schema: &deployment.schema,
        pending_deployment: resolved
            .pending
            .as_ref()
            .map(|pending| pending.key.hash.as_str()),
        entities: entities.collect(),
    };
    output::print(&if json {
        output::json(&layout)?
    } else {
        layout.to_text()
    })
}

impl Layout<'_> {
    fn to_text(&self) -> String {
        let Self {
            deployment,
            network,
            shard,
            schema,
            ..
        } = self;
        let mut lines = vec![format!(
            "{deployment} on {network}, in {schema} of the shard {shard}"
        )];
        lines.extend(
            self.pending_deployment
                .map(|pending| format!("{pending} is pending")),
        );
        for entity in &self.entities {
            let rows = output::count(entity.estimated_rows, "row");
            let kind = if entity.immutable {
                "immutable"
            } else {
                "mutable"
            };
            lines.push(String::new());
            lines.push(format!(
                "{} (table {}): {kind}, about {rows}",
                entity.entity, entity.table
            ));
            let width = entity
                .fields
                .iter()
                .map(|field| field.name.len())
                .max()
                .unwrap_or_default();
            lines.extend(
                entity
                    .fields
                    .iter()
                    .map(|field| format!("  {:width$}  {}", field.name, field.r#type)),
            );
        }
        output::lines(&lines)
    }
}
