//! Reads a deployment's head, and how far back its tables can be trusted.

use std::collections::HashMap;

use futures_util::future::try_join_all;
use tokio_postgres::types::Type;
use tokio_postgres::{Client, Row};

use crate::database::{classify, column};
use crate::model::{Block, Deployment, Error, Head, HeadWrite, Result, Xid};
use crate::source::connections::lsn;
use crate::source::contract::SourceState;

/// The start block of the graft or copy `$1`.
///
/// It takes its base's `earliest_block_number`, so the start block that counts is that of the first
/// deployment in the line. If that one is removed or in another shard, the last one that can be
/// found stands in, provided that it began where the line did: its start block is still the
/// earliest, `$2`, is below the graft, and is no coincidence of pruning.
const INHERITED_START: &str = "
    with recursive line as (
      select id, subgraph, graft_base, graft_block_number, 0 as depth
        from subgraphs.deployment where id = $1
      union all
      select b.id, b.subgraph, b.graft_base, b.graft_block_number, depth + 1
        from line l join subgraphs.deployment b on b.subgraph = l.graft_base and b.id <> l.id
       where depth < 1000)
    select (select case when l.graft_base is null
                          or b.start_block_number = $2
                             and b.start_block_number < l.graft_block_number
                             and (l.graft_base = l.subgraph or b.history_blocks = 2147483647)
                        then b.start_block_number end
              from line l left join subgraphs.subgraph_manifest b using (id)
             order by depth desc limit 1)::int4";

/// Whether a graph-node with the faulty prune rebuild may have had this deployment. Only making a
/// deployment records a version.
const PREDATES_FIX: &str = "exists (
    select from subgraphs.graph_node_versions v
     where (major, minor, patch) < (0, 41, 2) and v.id = coalesce(m.graph_node_version_id, v.id))";

/// Whether graph-node's record of its prunes can be read, and the age of the first sign that a
/// graph-node without the fault has run: its version, or a view that came with 0.42.
const FIX: &str = "
    select (select count(*) = 2 from pg_class
             where relnamespace = 'subgraphs'::regnamespace and has_table_privilege(oid, 'select')
               and relname in ('prune_state', 'prune_table_state')),
           (select max(case when age(xmin) < 0 then 2147483647 else age(xmin) end) from (
              select xmin from subgraphs.graph_node_versions where (major, minor, patch) >= (0, 41, 2)
              union all
              select xmin from pg_type where typname = 'entity_version_stats') signs)";

/// How many prunes the deployment `$1` has had, and the last final block of a rebuild that is older
/// than `$2`.
const FAULTY_REBUILDS: &str = "
    select count(*), max(final_block) filter (
             where age(p.xmin) > coalesce($2, -1) and exists (
               select from subgraphs.prune_table_state t
                where (t.id, t.run, t.strategy) = (p.id, p.run, 'r')))
      from subgraphs.prune_state p where id = $1";

/// A graft or a copy has its base's vids, up to its block.
const BLOCK_VIDS_AFTER: &str = "
    case when m.spec_version ~ '^1[.]([3-9]|[1-9][0-9])[.]'
         then case when d.graft_base is null then -1 else d.graft_block_number::int4 end end";

/// The two fields of a `ServerIdentity`.
pub const SERVER: &str = "
    (extract(epoch from pg_postmaster_start_time()) * 1000000)::int8,
    ('x' || left(pg_walfile_name(pg_current_wal_lsn()), 8))::bit(32)::int4";

/// graph-node's default for how many blocks are not yet final.
const REORG_THRESHOLD: Block = 250;

/// By id, for those of the deployments that have not been removed.
pub async fn read(client: &Client, ids: &[i32]) -> Result<HashMap<i32, SourceState>> {
    let sql = format!(
        "select h.block_number::int4, encode(h.block_hash, 'hex'), d.reorg_count, h.id,
                d.earliest_block_number, m.start_block_number::int4,
                coalesce(m.history_blocks, 2147483647), pg_current_wal_insert_lsn(),
                (extract(epoch from clock_timestamp()) * 1000)::int8,
                {SERVER},
                pg_snapshot_xmin(pg_current_snapshot())::xid::text::oid,
                d.graft_base is not null, {PREDATES_FIX}, {BLOCK_VIDS_AFTER},
                h.xmin::text::oid, h.tableoid
           from subgraphs.head h
           join subgraphs.deployment d using (id)
           left join subgraphs.subgraph_manifest m using (id)
          where h.id = any ($1)"
    );
    let rows = client.query_typed(&sql, &[(&ids, Type::INT4_ARRAY)]).await;
    let mut states = Vec::new();
    for row in rows.map_err(classify)? {
        states.push(complete(client, row));
    }
    Ok(try_join_all(states).await?.into_iter().collect())
}

/// A graft, or a deployment that an old graph-node may have pruned, takes further queries.
async fn complete(client: &Client, row: Row) -> Result<(i32, SourceState)> {
    let id: i32 = column(&row, 3)?;
    let hash = column::<Option<String>>(&row, 1)?.unwrap_or_default();
    let mut start: Option<Block> = column(&row, 5)?;
    let mut state = SourceState {
        head: column::<Option<i32>>(&row, 0)?.map(|block| Head { block, hash }),
        reorgs: column(&row, 2)?,
        revert_floor: column(&row, 4)?,
        earliest: column(&row, 4)?,
        pruned: false,
        start_block: start.unwrap_or(0),
        block_vids_after: column(&row, 14)?,
        history_blocks: column(&row, 6)?,
        lsn: lsn(&row, 7)?,
        unix_millis: column(&row, 8)?,
        postmaster_start: column(&row, 9)?,
        timeline: column(&row, 10)?,
        xid: Xid(column(&row, 11)?),
        head_write: HeadWrite {
            xid: Xid(column(&row, 15)?),
            table_oid: column(&row, 16)?,
        },
    };
    if column(&row, 12)? {
        let parameters = [(&id as _, Type::INT4), (&state.earliest as _, Type::INT4)];
        let row = client.query_typed_one(INHERITED_START, &parameters).await;
        start = column(&row.map_err(classify)?, 0)?;
    }
    // `earliest_block_number` begins at the block before the start block, and only pruning raises it.
    state.pruned = state.head.is_some() && state.earliest > start.unwrap_or(-1).saturating_add(1);
    if let (true, true, Some(head)) = (state.pruned, column(&row, 13)?, &state.head) {
        let damaged = last_damaged_block(client, id, &state).await?;
        state.earliest = (state.earliest).max(damaged.unwrap_or_default().min(head.block));
    }
    Ok((id, state))
}

pub async fn require(client: &Client, deployment: &Deployment) -> Result<SourceState> {
    let removed = || Error::transient(format!("deployment {} was removed", deployment.key.hash));
    let id = deployment.key.id;
    read(client, &[id]).await?.remove(&id).ok_or_else(removed)
}

/// Before 0.41.2, a prune rebuild can drop versions that closed at the block after its final one.
/// Returns the last such block.
async fn last_damaged_block(
    client: &Client,
    id: i32,
    state: &SourceState,
) -> Result<Option<Block>> {
    let fix = client.query_typed_one(FIX, &[]).await.map_err(classify)?;
    let fix_age: Option<i32> = column(&fix, 1)?;
    if column(&fix, 0)? {
        let parameters = [(&id as _, Type::INT4), (&fix_age as _, Type::INT4)];
        let prunes = client.query_typed_one(FAULTY_REBUILDS, &parameters).await;
        let prunes = prunes.map_err(classify)?;
        if column::<i64>(&prunes, 0)? > 0 {
            return Ok(column::<Option<Block>>(&prunes, 1)?.map(|last_final| last_final + 1));
        }
    }
    // A graft has no record of its base's prunes, so their final block is worked out.
    let final_blocks = match state.history_blocks {
        Block::MAX => 1,
        kept => (kept - REORG_THRESHOLD).max(1),
    };
    let damaged = state.earliest.saturating_add(final_blocks + 1);
    Ok(fix_age.is_none().then_some(damaged))
}
