//! The SQL that `validate --print-sql` gives an administrator.

use std::time::Duration;

use futures_util::future::join_all;

use super::catalog::Shards;
use super::connections::Connections;
use super::state::schema::grant_sql;
use super::wal::bound::{WalBound, psql_script};
use crate::database::{Link, ident};
use crate::model::printable;

/// How long a shard gets to say whether its WAL is bounded.
const PATIENCE: Duration = Duration::from_secs(3);

/// Lets `role` run pipelines. The part that needs psql is left out where `shards` are known not to
/// need it, so that any client can run the rest.
pub async fn setup_sql(role: &str, shards: Option<&Shards>) -> String {
    let mut sql = format!(
        "-- Run this in each of graph-node's databases, as a superuser or as the administrator of a managed\n\
         -- server. It can be run again. It expects a server with wal_level = logical, and a role:\n\
         --   create role {} login replication password '...';\n\n{}",
        printable(&ident(role)),
        grant_sql(role)
    );
    let links = shards.into_iter().flat_map(Shards::all);
    let bounded = join_all(links.map(|(_, link)| is_bounded(link))).await;
    if bounded.is_empty() || bounded.contains(&false) {
        sql = format!("{sql}\n{}", psql_script());
    }
    sql
}

async fn is_bounded(link: &Link) -> bool {
    let db = Connections::new(link.database());
    let bound = tokio::time::timeout(PATIENCE, WalBound::read(&db)).await;
    matches!(bound, Ok(Ok(bound)) if bound.is_set())
}
