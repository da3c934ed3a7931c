//! What a graph-node holds, and how its indexing is going.

use std::collections::{BTreeSet, HashMap};
use std::fmt;

use futures_util::future::join_all;
use serde::Serialize;
use tokio_postgres::Row;
use tokio_postgres::types::{FromSqlOwned, ToSql, Type};

use super::query::query;
use super::shards::Shards;
use crate::database::{Link, column};
use crate::model::{Block, Deployment, DeploymentKey, Result};

/// The active copy of a deployment, under one of its names or under none.
#[derive(Debug, Clone)]
pub struct Entry {
    pub name: Option<String>,
    /// It takes over the name once it has synced.
    pub pending: bool,
    pub key: DeploymentKey,
}

/// graph-node's own account of a deployment.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Indexing {
    #[serde(flatten)]
    pub activity: Activity,
    pub head: Option<Block>,
    pub chain_head: Option<i64>,
    pub earliest_block: Block,
    /// `healthy`, `unhealthy` or `failed`.
    pub health: String,
    pub non_fatal_errors: i32,
    /// The message of the fatal error, else of the latest other one.
    pub error: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
#[serde(tag = "state", rename_all = "snake_case")]
pub enum Activity {
    Failed,
    Paused,
    Unassigned,
    /// A graft or a copy is filling the tables.
    Copying {
        tables_copied: i64,
        tables: i64,
    },
    /// It has not yet reached the chain's head.
    Syncing,
    Synced,
}

impl Indexing {
    pub fn blocks_behind_chain(&self) -> Option<i64> {
        Some((self.chain_head? - i64::from(self.head?)).max(0))
    }
}

impl fmt::Display for Activity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Failed => f.write_str("failed"),
            Self::Paused => f.write_str("paused"),
            Self::Unassigned => f.write_str("unassigned"),
            Self::Copying {
                tables_copied,
                tables,
            } => {
                write!(f, "copying ({tables_copied} of {tables} tables)")
            }
            Self::Syncing => f.write_str("syncing"),
            Self::Synced => f.write_str("synced"),
        }
    }
}

/// Whether each assigned deployment is paused.
type Assignments = HashMap<i32, bool>;

pub async fn entries(shards: &Shards) -> Result<Vec<Entry>> {
    let rows = query(
        shards.primary(),
        "SELECT DISTINCT ON (s.name, d.id) s.name, d.id, d.subgraph::text, d.shard, d.network,
                s.name IS NOT NULL AND v.id IS DISTINCT FROM s.current_version AS pending
         FROM public.deployment_schemas d
         LEFT JOIN (subgraphs.subgraph s JOIN subgraphs.subgraph_version v
                    ON v.id IN (s.current_version, s.pending_version)) ON v.deployment = d.subgraph
         WHERE d.active ORDER BY s.name, d.id, pending",
        &[],
    )
    .await?;
    let entry = |row: &Row| {
        Ok(Entry {
            name: column(row, 0)?,
            key: DeploymentKey {
                id: column(row, 1)?,
                hash: column(row, 2)?,
                shard: column(row, 3)?,
                network: column(row, 4)?,
            },
            pending: column(row, 5)?,
        })
    };
    rows.iter().map(entry).collect()
}

pub async fn indexing(shards: &Shards, keys: &[&DeploymentKey]) -> Vec<Result<Option<Indexing>>> {
    let (assignments, chain_heads) = tokio::join!(assignments(shards), chain_heads(shards));
    let assignments = assignments.ok();
    let ids: Vec<i32> = keys.iter().map(|key| key.id).collect();
    let mut answers = HashMap::new();
    for shard in keys.iter().map(|key| &key.shard).collect::<BTreeSet<_>>() {
        let found = match shards.get(shard) {
            Ok(link) => read_indexing(link, &ids, assignments.as_ref()).await,
            Err(error) => Err(error),
        };
        answers.insert(shard, found);
    }
    let answer = |key: &&DeploymentKey| {
        let found = answers.get(&key.shard).map(Result::as_ref).transpose();
        let indexing = found
            .map_err(Clone::clone)?
            .and_then(|all| all.get(&key.id));
        Ok(indexing.map(|indexing| Indexing {
            chain_head: chain_heads.get(&key.network).copied(),
            ..indexing.clone()
        }))
    };
    keys.iter().map(answer).collect()
}

async fn assignments(shards: &Shards) -> Result<Assignments> {
    let sql = "SELECT id, paused_at IS NOT NULL FROM subgraphs.subgraph_deployment_assignment";
    pairs(shards.primary(), sql, &[]).await
}

/// A chain is kept in any one shard, so those that answer are all asked.
async fn chain_heads(shards: &Shards) -> HashMap<String, i64> {
    let sql = "SELECT name::text, head_block_number FROM public.ethereum_networks
               WHERE head_block_number IS NOT NULL";
    let answers = join_all(shards.all().map(|(_, link)| pairs(link, sql, &[]))).await;
    answers.into_iter().flatten().flatten().collect()
}

pub async fn estimated_rows(
    shards: &Shards,
    deployment: &Deployment,
) -> Result<HashMap<String, i64>> {
    pairs(
        shards.get(&deployment.key.shard)?,
        "SELECT c.relname::text, greatest(c.reltuples::int8, pg_stat_get_live_tuples(c.oid))
         FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace
         WHERE n.nspname = $1 AND c.relkind = 'r'",
        &[(&deployment.schema, Type::TEXT)],
    )
    .await
}

async fn pairs<K, V>(
    link: &Link,
    sql: &str,
    params: &[(&(dyn ToSql + Sync), Type)],
) -> Result<HashMap<K, V>>
where
    K: FromSqlOwned + Eq + std::hash::Hash,
    V: FromSqlOwned,
{
    let rows = query(link, sql, params).await?;
    rows.iter()
        .map(|row| Ok((column(row, 0)?, column(row, 1)?)))
        .collect()
}

/// Without `assignments`, as when the primary is away, every deployment counts as assigned.
async fn read_indexing(
    shard: &Link,
    ids: &[i32],
    assignments: Option<&Assignments>,
) -> Result<HashMap<i32, Indexing>> {
    let rows = query(
        shard,
        "SELECT id, h.block_number::int4, d.earliest_block_number, d.health::text,
                d.synced_at IS NOT NULL, coalesce(cardinality(d.non_fatal_errors), 0),
                (SELECT left(e.message, 1000) FROM subgraphs.subgraph_error e
                 WHERE e.id = coalesce(d.fatal_error, d.non_fatal_errors[cardinality(d.non_fatal_errors)])
                 LIMIT 1),
                copy.tables_copied, copy.tables
         FROM subgraphs.head h JOIN subgraphs.deployment d USING (id),
         LATERAL (SELECT count(t.finished_at) AS tables_copied, count(*) AS tables
                  FROM subgraphs.copy_table_state t WHERE t.dst = h.id AND h.block_number IS NULL) copy
         WHERE id = ANY($1)",
        &[(&ids, Type::INT4_ARRAY)],
    )
    .await?;
    let read = |row: &Row| {
        let (id, health): (i32, String) = (column(row, 0)?, column(row, 3)?);
        let (tables_copied, tables) = (column(row, 7)?, column(row, 8)?);
        let activity = match assignments.map(|all| all.get(&id)) {
            _ if health == "failed" => Activity::Failed,
            Some(None) => Activity::Unassigned,
            Some(Some(true)) => Activity::Paused,
            _ if tables > 0 => Activity::Copying {
                tables_copied,
                tables,
            },
            _ if column(row, 4)? => Activity::Synced,
            _ => Activity::Syncing,
        };
        let indexing = Indexing {
            activity,
            head: column(row, 1)?,
            chain_head: None,
            earliest_block: column(row, 2)?,
            health,
            non_fatal_errors: column(row, 5)?,
            error: column(row, 6)?,
        };
        Ok((id, indexing))
    };
    rows.iter().map(read).collect()
}
