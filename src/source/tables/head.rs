//! Reads a deployment's head, and ties it to a place in the log.

use std::time::Duration;

use tokio_postgres::types::{PgLsn, Type};
use tokio_postgres::{Client, Row};

use crate::database::{classify, column};
use crate::model::{Deployment, Error, Head, Lsn, Result, Xid};
use crate::source::{SnapshotPoint, SourceState};

const STATE: &str = "
    select h.block_number::int4, encode(h.block_hash, 'hex'), d.reorg_count, d.max_reorg_depth,
           d.earliest_block_number, d.earliest_block_number > coalesce(m.start_block_number, 0) + 1,
           coalesce(m.history_blocks, 2147483647), pg_current_wal_insert_lsn(),
           (extract(epoch from clock_timestamp()) * 1000)::int8,
           (extract(epoch from pg_postmaster_start_time()) * 1000000)::int8,
           ('x' || left(pg_walfile_name(pg_current_wal_lsn()), 8))::bit(32)::int4,
           pg_snapshot_xmin(pg_current_snapshot())::xid::text::oid
      from subgraphs.head h
      join subgraphs.deployment d using (id)
      left join subgraphs.subgraph_manifest m using (id)
     where h.id = $1";

/// The transactions that have moved some head and are not yet visible, among `$1` if given.
const HEAD_WRITERS: &str = "
    select coalesce(array_agg(virtualtransaction), '{}'), min(pid) from pg_locks
     where relation = 'subgraphs.head'::regclass and mode = 'RowExclusiveLock' and granted
       and database = (select oid from pg_database where datname = current_database())
       and ($1::text[] is null or virtualtransaction = any($1))";

pub fn lsn(row: &Row, index: usize) -> Result<Lsn> {
    Ok(Lsn(
        column::<Option<PgLsn>>(row, index)?.map_or(0, u64::from)
    ))
}

pub async fn read(client: &Client, deployment: &Deployment) -> Result<Option<SourceState>> {
    let rows = client
        .query_typed(STATE, &[(&deployment.key.id, Type::INT4)])
        .await;
    let Some(row) = rows.map_err(classify)?.pop() else {
        return Ok(None);
    };
    let hash = column::<Option<String>>(&row, 1)?.unwrap_or_default();
    Ok(Some(SourceState {
        head: column::<Option<i32>>(&row, 0)?.map(|block| Head { block, hash }),
        reorgs: column(&row, 2)?,
        deepest_reorg: column(&row, 3)?,
        earliest: column(&row, 4)?,
        pruned: column(&row, 5)?,
        history_blocks: column(&row, 6)?,
        lsn: lsn(&row, 7)?,
        unix_millis: column(&row, 8)?,
        postmaster_start: column(&row, 9)?,
        timeline: column(&row, 10)?,
        xid: Xid(column(&row, 11)?),
    }))
}

pub async fn require(client: &Client, deployment: &Deployment) -> Result<SourceState> {
    let removed = || Error::transient(format!("deployment {} was removed", deployment.key.hash));
    read(client, deployment).await?.ok_or_else(removed)
}

/// A commit is in the log a moment before it is visible, and keeps its locks until it is. So once
/// the holders of a write lock on `head` at some LSN are gone, a read sees all that the log has
/// before that LSN. This needs no second slot, and does not wait for unrelated transactions.
pub async fn snapshot_point(client: &Client, deployment: &Deployment) -> Result<SnapshotPoint> {
    let first = require(client, deployment).await?;
    let mut writers: Option<Vec<String>> = None;
    let mut pid = None;
    for attempt in 0..40 {
        let rows = client
            .query_typed(HEAD_WRITERS, &[(&writers, Type::TEXT_ARRAY)])
            .await;
        if let Some(row) = rows.map_err(classify)?.pop() {
            writers = Some(column(&row, 0)?);
            pid = column::<Option<i32>>(&row, 1)?;
        }
        if writers.as_ref().is_none_or(Vec::is_empty) {
            let state = require(client, deployment).await?;
            if state.reorgs != first.reorgs {
                return Err(Error::transient("waiting for a moment between two reverts"));
            }
            return Ok(SnapshotPoint {
                lsn: first.lsn,
                state,
            });
        }
        tokio::time::sleep(Duration::from_millis(attempt)).await;
    }
    Err(Error::transient(format!(
        "waiting for the open transaction of process {}, which has written subgraphs.head",
        pid.unwrap_or_default()
    )))
}
