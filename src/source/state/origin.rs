//! Tells this graph-node's database from any other.
//!
//! No one value does. The cluster's identifier is lost in `pg_upgrade` or a dump, deployments come
//! and go, and `graphtap delete` removes whatever graphtap stored. So the id has several tokens, of
//! which one is enough to recognise the source.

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

const DATABASE: &str = "
    select concat_ws(' ', system_identifier, oid) from pg_control_system(), pg_database
     where datname = current_database()";

pub async fn source_id(db: &Connections) -> Result<SourceId> {
    let mut rows = match db.query(DATABASE, &[]).await {
        // A managed server may withhold `pg_control_system`.
        Err(error) if !error.is_transient() => Vec::new(),
        rows => rows?,
    };
    rows.extend(db.query(DEPLOYMENTS, &[]).await?);
    let tokens = (rows.iter()).map(|row| Ok(digest([column::<&str>(row, 0)?], TOKEN_LENGTH)));
    Ok(SourceId {
        id: tokens.collect::<Result<Vec<_>>>()?.join(" "),
        name: db.database().to_string(),
    })
}
