//! What a server can show of its past: the heads that graphtap has noted in it, and its timelines.
//!
//! The notes of each run of a server are one record in `graphtap.positions`, so a later run never
//! overwrites them. Its key is `heads START TIMELINE OID`, and its value maps a deployment's id to
//! `[XID, REORGS, BLOCK]`.

use tokio_postgres::types::Type;

use crate::database::{Database, column};
use crate::model::{ChainVersion, HeadWrite, Lsn, Result, ServerIdentity, Xid};
use crate::source::connections::Connections;
use crate::source::contract::{HeadNote, ServerHistory};
use crate::source::tables::head::SERVER;

const NOTES: &str = "
    select key[2]::int8, key[3]::int4, key[4]::oid,
           (note ->> 0)::oid, (note ->> 1)::int4, (note ->> 2)::int4
      from (select string_to_array(destination, ' '), checkpoint::jsonb -> $2::int4::text
              from graphtap.positions
             where pipeline = $1 and destination like 'heads %' offset 0) notes (key, note)
     where note is not null";

pub async fn note_heads(db: &Connections, pipeline: &str, ids: &[i32]) -> Result<()> {
    let sql = format!(
        "insert into graphtap.positions
         select $1, concat_ws(' ', 'heads', {SERVER}, h.tableoid),
                jsonb_object_agg(h.id, jsonb_build_array(
                  h.xmin::text::int8, d.reorg_count, h.block_number::int4))::text
           from subgraphs.head h join subgraphs.deployment d using (id)
          where h.id = any ($2) and h.block_number is not null
          group by h.tableoid
             on conflict (pipeline, destination) do update
            set checkpoint = (positions.checkpoint::jsonb || excluded.checkpoint::jsonb)::text"
    );
    let parameters = [(&pipeline as _, Type::TEXT), (&ids as _, Type::INT4_ARRAY)];
    let done = db.link.client().await?.query_typed(&sql, &parameters).await;
    done.map(drop).map_err(|error| db.explain(error))
}

pub async fn read(
    db: &Connections,
    pipeline: &str,
    id: i32,
    timelines: bool,
) -> Result<ServerHistory> {
    let mut history = ServerHistory::default();
    for row in db.query_stored(NOTES, &[&pipeline, &id]).await? {
        history.notes.push(HeadNote {
            server: ServerIdentity {
                postmaster_start: column(&row, 0)?,
                timeline: column(&row, 1)?,
            },
            written_by: HeadWrite {
                table_oid: column(&row, 2)?,
                xid: Xid(column(&row, 3)?),
            },
            at: ChainVersion {
                reorgs: column(&row, 4)?,
                block: column(&row, 5)?,
            },
        });
    }
    if timelines {
        let own = db.query_one(&format!("select {SERVER}"), &[]).await?;
        match earlier_timelines(db.database(), column(&own, 1)?).await {
            Ok(earlier) => history.timelines = earlier,
            // A backup may have left the file out. The notes then show less, but nothing wrong.
            Err(error) => tracing::debug!("cannot read the timeline's history: {}", error.message),
        }
    }
    Ok(history)
}

/// Only a superuser can read the history file by SQL.
async fn earlier_timelines(database: &Database, own: i32) -> Result<Vec<(i32, Lsn)>> {
    let mut replication = database.connect_replication().await?;
    let row = replication.row(&format!("TIMELINE_HISTORY {own}")).await?;
    let file = String::from_utf8_lossy(row.field(1).unwrap_or_default());
    let entry = |line: &str| {
        let mut words = line.split_whitespace();
        let (timeline, (high, low)) = (words.next()?, words.next()?.split_once('/')?);
        let half = |hex| u64::from_str_radix(hex, 16).ok();
        Some((timeline.parse().ok()?, Lsn(half(high)? << 32 | half(low)?)))
    };
    Ok(file.lines().filter_map(entry).collect())
}
