//! Tells this graph-node's database from any other.
//!
//! No one value does. Servers made from one image share the cluster's identifier, deployments come
//! and go, and `graphtap delete` removes whatever graphtap stored. So the id has several tokens, of
//! which one is enough to recognise the source.

use futures_util::future::try_join;

use crate::checkpoint::SourceId;
use crate::database::column;
use crate::model::{Result, digest};
use crate::source::connections::Connections;

const TOKEN_LENGTH: usize = 12;

/// When the oldest and the newest deployments were made, to the microsecond.
const DEPLOYMENTS: &str = "
    select concat_ws(' ', id, subgraph, extract(epoch from created_at)) from public.deployment_schemas
     where id in ((select id from public.deployment_schemas order by id limit 3)
                  union (select id from public.deployment_schemas order by id desc limit 3))
     order by id";

/// Stores the pipeline's random token, unless it has one.
pub async fn mark(db: &Connections, pipeline: &str) -> Result<()> {
    let sql = "insert into graphtap.positions values ($1, 'source id', to_json(gen_random_uuid())::text) on conflict do nothing";
    db.query(sql, &[&pipeline]).await.map(drop)
}

pub async fn source_id(db: &Connections, pipeline: &str) -> Result<SourceId> {
    let sql = "select checkpoint from graphtap.positions where pipeline = $1 and destination = 'source id'";
    let (own, deployments) = try_join(
        db.query_stored(sql, &[&pipeline]),
        db.query(DEPLOYMENTS, &[]),
    )
    .await?;
    let tokens = (own.iter().chain(&deployments))
        .map(|row| Ok(digest([column::<&str>(row, 0)?], TOKEN_LENGTH)));
    Ok(SourceId {
        id: tokens.collect::<Result<Vec<_>>>()?.join(" "),
        name: db.database().to_string(),
    })
}
