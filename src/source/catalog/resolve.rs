//! From the names in a pipeline file to deployments.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::{join_all, try_join};
use parking_lot::Mutex;
use tokio_postgres::Row;
use tokio_postgres::types::Type;

use super::inventory::{self, Entry, Indexing};
use super::layout::{self, read_layout};
use super::query::query;
use super::shards::Shards;
use crate::database::{column, ident};
use crate::model::{Deployment, DeploymentKey, Error, Result, nearest, printable};
use crate::pipeline::{SubgraphRef, is_deployment_id};
use crate::source::connections::PRINT_SQL;

/// The known values of `deployment_schemas.version`. They differ only in where data sources are kept.
const LAYOUT_VERSIONS: [i32; 2] = [0, 1];

/// What a name or an id stands for.
#[derive(Debug, Clone, PartialEq)]
pub struct Resolved {
    pub current: Arc<Deployment>,
    /// The version that takes over the name once it has synced.
    pub pending: Option<Arc<Deployment>>,
}

pub struct Catalog {
    shards: Shards,
    layouts: Mutex<HashMap<DeploymentKey, Arc<Deployment>>>,
}

impl Catalog {
    pub fn new(shards: Shards) -> Self {
        Self {
            shards,
            layouts: Mutex::default(),
        }
    }

    pub fn shards(&self) -> &Shards {
        &self.shards
    }

    /// Is the primary graph-node's database, of version 0.39 or later, and readable?
    pub async fn check(&self) -> Result<()> {
        const NEEDED: [&str; 7] = [
            "public.deployment_schemas",
            "subgraphs.subgraph",
            "subgraphs.subgraph_version",
            "subgraphs.subgraph_manifest",
            "subgraphs.head",
            "subgraphs.deployment",
            "subgraphs.graph_node_versions",
        ];
        let primary = self.shards.primary();
        let rows = query(
            primary,
            "SELECT n.nspname || '.' || c.relname,
                    has_schema_privilege(n.oid, 'USAGE') AND has_table_privilege(c.oid, 'SELECT'),
                    row_security_active(c.oid)
             FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace
             WHERE n.nspname || '.' || c.relname = ANY($1)",
            &[(&NEEDED.as_slice(), Type::TEXT_ARRAY)],
        )
        .await?;
        let database = primary.database();
        let mut readable = BTreeMap::<String, bool>::new();
        for row in &rows {
            let table = column(row, 0)?;
            if column(row, 2)? {
                let role = printable(&ident(database.user()));
                return Err(Error::definite(format!(
                    "{database} has row security on {table}, which may hide rows from the role {role}"
                ))
                .remedy(format!("run `ALTER ROLE {role} BYPASSRLS`")));
            }
            readable.insert(table, column(row, 1)?);
        }
        if !readable.contains_key("public.deployment_schemas") {
            return Err(Error::definite(format!(
                "{database} is not graph-node's database: it has no table public.deployment_schemas"
            ))
            .remedy(
                "pass the URL that graph-node gets as --postgres-url, once graph-node has started",
            ));
        }
        if let Some(missing) = NEEDED.iter().find(|name| !readable.contains_key(**name)) {
            return Err(Error::definite(format!(
                "{database} has no table {missing}, so its graph-node is older than 0.39"
            ))
            .remedy("upgrade graph-node to 0.39 or later"));
        }
        readable.retain(|_, readable| !*readable);
        if readable.is_empty() {
            return Ok(());
        }
        let names: Vec<String> = readable.into_keys().collect();
        Err(Error::definite(format!(
            "{database}: permission denied to read {}",
            names.join(", ")
        ))
        .remedy(PRINT_SQL))
    }

    /// [`Self::check`] and [`Self::resolve_all`] side by side. The first says better what is wrong.
    pub async fn check_and_resolve(
        &self,
        subgraphs: &[&SubgraphRef],
    ) -> Result<Vec<Result<Resolved>>> {
        try_join(self.check(), self.resolve_all(subgraphs).map(Ok))
            .await?
            .1
    }

    pub async fn resolve(&self, subgraph: &SubgraphRef) -> Result<Resolved> {
        let versions = self.versions(&[subgraph]).await?;
        self.resolved(subgraph, &versions.concat()).await
    }

    /// One answer for each subgraph. It takes one cheap query once the layouts are known, so that it
    /// can be polled.
    pub async fn resolve_all(&self, subgraphs: &[&SubgraphRef]) -> Result<Vec<Result<Resolved>>> {
        let (versions, mut answers) = (self.versions(subgraphs).await?, Vec::new());
        for (subgraph, rows) in subgraphs.iter().zip(&versions) {
            answers.push(self.resolved(subgraph, rows));
        }
        Ok(join_all(answers).await)
    }

    /// Each subgraph's versions, the current one first.
    async fn versions(&self, subgraphs: &[&SubgraphRef]) -> Result<Vec<Vec<Row>>> {
        let sql = "
            SELECT v.hash, d.id, d.shard, d.network, d.version, asked.place
            FROM unnest($1, $2) WITH ORDINALITY asked (label, is_name, place)
            CROSS JOIN LATERAL (
                SELECT v.deployment AS hash, v.id IS DISTINCT FROM s.current_version AS pending
                FROM subgraphs.subgraph s
                JOIN subgraphs.subgraph_version v ON v.id IN (s.current_version, s.pending_version)
                WHERE is_name AND s.name = label
                UNION ALL
                SELECT DISTINCT subgraph::text, false
                FROM public.deployment_schemas WHERE NOT is_name AND subgraph = label) v
            LEFT JOIN public.deployment_schemas d ON d.subgraph = v.hash AND d.active
            ORDER BY v.pending";
        let labels = Vec::from_iter(subgraphs.iter().map(|subgraph| subgraph.label()));
        let is_name = Vec::from_iter(subgraphs.iter().map(|s| matches!(s, SubgraphRef::Name(_))));
        let parameters = [
            (&labels as _, Type::TEXT_ARRAY),
            (&is_name as _, Type::BOOL_ARRAY),
        ];
        let mut versions = vec![Vec::new(); subgraphs.len()];
        for row in query(self.shards.primary(), sql, &parameters).await? {
            versions[column::<i64>(&row, 5)? as usize - 1].push(row);
        }
        Ok(versions)
    }

    async fn resolved(&self, subgraph: &SubgraphRef, rows: &[Row]) -> Result<Resolved> {
        let label = subgraph.label();
        let Some(current) = rows.first() else {
            return Err(self.unknown(subgraph).await?);
        };
        let place = |error: Error| error.at(format_args!("subgraph {}", printable(label)));
        let current = self.active_copy(current).await.map_err(place)?;
        // A version that is not yet in use must not stop the one that is. Its fault is reported
        // when it takes over.
        let pending = match rows.get(1) {
            Some(row) => self.active_copy(row).await.ok(),
            None => None,
        };
        let pending = pending.filter(|pending| pending.key != current.key);
        Ok(Resolved { current, pending })
    }

    async fn active_copy(&self, row: &Row) -> Result<Arc<Deployment>> {
        let hash: String = column(row, 0)?;
        let Some(id) = column(row, 1)? else {
            return Err(Error::transient(format!("no copy of {hash} is active")));
        };
        let version: i32 = column(row, 4)?;
        if !LAYOUT_VERSIONS.contains(&version) {
            let cause = format!("{hash} has layout version {version}");
            return Err(layout::unknown_layout(&cause));
        }
        let key = DeploymentKey {
            id,
            hash,
            shard: column(row, 2)?,
            network: column(row, 3)?,
        };
        let known = self.layouts.lock().get(&key).cloned();
        match known {
            Some(deployment) => Ok(deployment),
            None => self.deployment(&key).await?.ok_or_else(|| {
                Error::transient(format!(
                    "graph-node has not yet made the tables of {}",
                    key.hash
                ))
            }),
        }
    }

    async fn unknown(&self, subgraph: &SubgraphRef) -> Result<Error> {
        let (kind, sql) = match subgraph {
            SubgraphRef::Name(_) => ("subgraph", "SELECT name FROM subgraphs.subgraph"),
            SubgraphRef::Deployment(_) => (
                "deployment",
                "SELECT subgraph FROM public.deployment_schemas",
            ),
        };
        let rows = query(self.shards.primary(), sql, &[]).await?;
        let known: Vec<&str> = rows
            .iter()
            .map(|row| column(row, 0))
            .collect::<Result<_>>()?;
        let label = printable(subgraph.label());
        Ok(if known.contains(&subgraph.label()) {
            Error::definite(format!("nothing is deployed as `{label}`"))
                .remedy("deploy a version under that name")
        } else {
            Error::definite(format!("this graph-node has no {kind} `{label}`")).remedy(format!(
                "{}; `graphtap list` shows them all",
                nearest(&label, known)
            ))
        })
    }

    /// A copy, active or not, read from its own shard alone. `None` once it is removed.
    pub async fn deployment(&self, key: &DeploymentKey) -> Result<Option<Arc<Deployment>>> {
        let shard = self.shards.get(&key.shard)?;
        let exists = "SELECT FROM subgraphs.head JOIN subgraphs.deployment d USING (id)
                      WHERE id = $1 AND d.subgraph = $2";
        let parameters = [(&key.id as _, Type::INT4), (&key.hash as _, Type::TEXT)];
        let known = self.layouts.lock().get(key).cloned();
        let layout = async {
            match known {
                Some(known) => Ok(Some(known)),
                None => Ok(read_layout(shard, key).await?.map(Arc::new)),
            }
        };
        let (rows, layout): (_, Result<_>) =
            try_join(query(shard, exists, &parameters), layout.map(Ok)).await?;
        if rows.is_empty() {
            self.layouts.lock().remove(key);
            return Ok(None);
        }
        let keep = |layout| {
            self.layouts
                .lock()
                .entry(key.clone())
                .or_insert(layout)
                .clone()
        };
        Ok(layout?.map(keep))
    }

    /// What someone means by a word that may be a name or a deployment id.
    pub async fn reference(&self, label: &str) -> Result<SubgraphRef> {
        let sql = "SELECT FROM public.deployment_schemas WHERE subgraph = $1";
        let copies = query(self.shards.primary(), sql, &[(&label, Type::TEXT)]).await?;
        Ok(if copies.is_empty() && !is_deployment_id(label) {
            SubgraphRef::Name(label.into())
        } else {
            SubgraphRef::Deployment(label.into())
        })
    }

    /// Every active deployment, in order of name, with the nameless last.
    pub async fn entries(&self) -> Result<Vec<Entry>> {
        inventory::entries(&self.shards).await
    }

    /// One answer for each key, in a few queries however many they are. `None` is a removed
    /// deployment. A shard that is away fails only its own.
    pub async fn indexing(&self, keys: &[&DeploymentKey]) -> Vec<Result<Option<Indexing>>> {
        inventory::indexing(&self.shards, keys).await
    }

    /// Postgres's estimate of each table's stored versions, by table name. It reads no table.
    pub async fn estimated_rows(&self, deployment: &Deployment) -> Result<HashMap<String, i64>> {
        inventory::estimated_rows(&self.shards, deployment).await
    }
}
