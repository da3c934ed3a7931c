//! The sink's `graphtap` schema: checkpoints, progress, and which feed feeds which table.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use serde::{Deserialize, Serialize};
use tokio_postgres::Row;
use tokio_postgres::error::SqlState;

use super::catalog::{self, Table};
use super::ddl::create_schema;
use super::errors::{explain, read_only};
use super::list_domains;
use super::request::{Param, Request, requirement};
use super::session::{IN_TRANSACTION, Session};
use crate::checkpoint::Incarnation;
use crate::database::literal;
use crate::model::{Error, FeedId, Result};
use crate::sink::protocol::table::errors::{fenced, other_writer};
use crate::sink::protocol::table::{
    Baseline, Commit, Fence, LoadPath, Progress, Registration, RunningLoad,
};

pub const PLACE: &str = "the schema `graphtap`";

/// Of the rows of `graphtap.feeds`.
const FORMAT: u32 = 1;

/// Each table's name, columns, and the privilege that default privileges may give other roles on it.
/// `checkpoints.sequence` is the fence. `feeds.relation` is a `regclass`, so that it survives a dump.
const TABLES: [(&str, &str, &str); 4] = [
    (
        "checkpoints",
        "pipeline text primary key,
         sequence bigint not null,
         checkpoint text not null",
        "",
    ),
    (
        "progress",
        "pipeline text,
         subgraph text,
         confirmations bigint,
         deployment text not null,
         network text not null,
         block_number integer,
         block_hash bytea,
         updated_at timestamptz not null,
         primary key (pipeline, subgraph, confirmations)",
        "SELECT",
    ),
    (
        "feeds",
        "feed text primary key,
         format integer not null,
         pipeline text not null,
         network text not null,
         target text not null,
         relation regclass not null,
         made boolean not null,
         adopting boolean not null,
         incarnation uuid not null default gen_random_uuid(),
         loaded boolean not null default false,
         load text,
         route text",
        "",
    ),
    (
        "displaced",
        "target text,
         key bytea,
         feed text,
         content jsonb not null,
         since timestamptz not null default clock_timestamp(),
         primary key (target, key, feed)",
        "",
    ),
];

/// The columns that version 0.1 did not have.
const MIGRATION: &str = "
    alter table graphtap.feeds
    add if not exists revision text not null default '',
    add if not exists empty boolean not null default false,
    add if not exists staging bigint,
    add if not exists baseline jsonb,
    add if not exists unwatched_since xid";

/// The tables that exist, whether they need no [`MIGRATION`], and how many domains there are.
const INSTALLED: &str = "
    with own as (select c.oid, relname from pg_class c join pg_namespace n on n.oid = relnamespace
                 where nspname = 'graphtap' and relname = any (array(select json_array_elements_text($1)::name)))
    select json_build_array(array(select relname from own), exists (
        select from own join pg_attribute on attrelid = oid
        where relname = 'feeds' and attname = 'unwatched_since'), (
        select count(*) from pg_type join pg_namespace n on n.oid = typnamespace
        where nspname = 'graphtap' and typtype = 'd'))::text";

/// The clock gives a fence that no earlier writer holds, even after a restore.
const CLAIM: &str = "
    with marked as (
        update graphtap.feeds f set unwatched_since = c.xmin from graphtap.checkpoints c
        where c.pipeline = $1 and f.pipeline = $1 and f.unwatched_since is null)
    insert into graphtap.checkpoints as stored
    values ($1, extract(epoch from clock_timestamp()) * 1000000, 'null')
    on conflict (pipeline) do update set sequence = greatest(excluded.sequence, stored.sequence + 1)
    returning sequence::text";

static SAVE: LazyLock<Arc<str>> = LazyLock::new(|| {
    let sql = format!(
        "with saved as (
            update graphtap.checkpoints set sequence = sequence + 1, checkpoint = coalesce($3, checkpoint)
            where pipeline = $1 and sequence = $2 and {IN_TRANSACTION} returning pipeline),
         moved as (
            insert into graphtap.progress
            select pipeline, subgraph, confirmations, deployment, network,
                   block_number, decode(block_hash, 'hex'), clock_timestamp()
            from saved, json_to_recordset($4) new (subgraph text, confirmations int8, deployment text,
                                                   network text, block_number int4, block_hash text)
            on conflict (pipeline, subgraph, confirmations) do update
            set deployment = excluded.deployment, network = excluded.network, updated_at = excluded.updated_at,
                block_number = excluded.block_number, block_hash = excluded.block_hash
            where excluded.block_number is not null or progress.block_number is null)
         {}",
        requirement("exists (table saved)")
    );
    sql.into()
});

const REGISTER: &str = "
    insert into graphtap.feeds select * from json_populate_record(null::graphtap.feeds, $1)
    on conflict (feed) do update
    set (format, pipeline, network, target, relation, made, adopting, incarnation, revision, loaded,
         load, route, staging, baseline, unwatched_since)
      = (excluded.format, excluded.pipeline, excluded.network, excluded.target, excluded.relation,
         excluded.made, excluded.adopting, excluded.incarnation, excluded.revision, excluded.loaded,
         excluded.load, excluded.route, excluded.staging, excluded.baseline, excluded.unwatched_since)";

/// Those of the tables that exist. Fails while the database takes no writes.
pub async fn describe(session: &mut Session) -> Result<Vec<(&'static str, Table)>> {
    let names = TABLES.map(|(name, ..)| ["graphtap", name]);
    let sql = "select where current_setting('transaction_read_only')::bool";
    let (found, is_read_only) =
        catalog::describe(session, &names, Some(Request::once(sql, []))).await?;
    if !is_read_only.is_empty() {
        return Err(read_only());
    }
    let named = |(table, [_, name]): (Result<Option<_>>, [_; 2])| {
        Some(table.transpose()?.map(|table| (name, table)))
    };
    found.into_iter().zip(names).filter_map(named).collect()
}

pub async fn checkpoint(session: &mut Session, pipeline: &str) -> Result<Option<String>> {
    let sql = "select to_json(checkpoint)::text from graphtap.checkpoints
               where pipeline = $1 and checkpoint <> 'null'";
    session
        .json([Request::reused(sql, [Param::text(pipeline)])])
        .await
}

/// The keys of the locks that a pipeline's transactions hold: those of its writer, and those that
/// work in the background.
fn lock_keys(pipeline: &str) -> [String; 2] {
    let key = |kind| {
        format!(
            "hashtextextended('graphtap {kind} ' || {}, 0)",
            literal(pipeline)
        )
    };
    ["writer", "background"].map(key)
}

/// Waits a little for an earlier writer's transactions, and then ends them. Whoever claims holds the
/// pipeline's lock in the source, so that writer is frozen, cut off, or about to stop.
async fn displace_writer(session: &mut Session, pipeline: &str) -> Result<()> {
    let [writer, background] = lock_keys(pipeline);
    let take =
        format!("select pg_advisory_xact_lock({writer}), pg_advisory_xact_lock({background})");
    let wait = format!("set local lock_timeout = '3s'; {take}");
    // Only the role that logged in may end its processes, not one that it became.
    let end = format!(
        "set local role none;
         select pg_terminate_backend(pid) from pg_locks join pg_database d on d.oid = database
         where locktype = 'advisory' and granted and objsubid = 1 and datname = current_database()
           and (classid::int8 << 32 | objid::int8) in ({writer}, {background})"
    );
    for _ in 0..2 {
        match session.attempt(&wait, false).await? {
            Ok(_) => {
                session.become_writer(&writer);
                return session.queue(Request::once(take, [])).await;
            }
            Err(error) if error.code() == Some(&SqlState::LOCK_NOT_AVAILABLE) => {}
            Err(error) => return Err(explain(error)),
        }
        // If this role may not, that transaction's idle timeout does it.
        let _ = session.attempt(&end, false).await?;
    }
    Err(other_writer(pipeline))
}

pub async fn claim(session: &mut Session, pipeline: &str) -> Result<Fence> {
    displace_writer(session, pipeline).await?;
    session.lock("bookkeeping").await?;
    let names = Param::json(&TABLES.map(|(name, ..)| name));
    let (present, is_migrated, domains): (Vec<String>, bool, usize) =
        session.json([Request::once(INSTALLED, [names])]).await?;
    if present.is_empty() {
        create_schema(session, "graphtap").await?;
    }
    let mut created = BTreeMap::<_, Vec<_>>::new();
    for (name, columns, public) in TABLES {
        if !present.iter().any(|table| table == name) {
            let table = format!("graphtap.{name}");
            session
                .run(format!("create table {table} ({columns})"))
                .await?;
            created.entry(public).or_default().push(table);
        }
    }
    for (public, tables) in created {
        let tables = Vec::from_iter(tables.iter().map(String::as_str));
        session.revoke_defaults(&tables, public).await?;
    }
    if !is_migrated {
        session.run(MIGRATION).await?;
    }
    if domains < list_domains::ITEMS.len() {
        session.run(list_domains::create()).await?;
    }
    let fence = session
        .json([Request::once(CLAIM, [Param::text(pipeline)])])
        .await?;
    session.commit(true).await?;
    Ok(Fence(fence))
}

fn holds_fence(pipeline: &str, fence: Fence) -> Request {
    let ours = "exists (select from graphtap.checkpoints where pipeline = $1 and sequence = $2)";
    let params = [Param::text(pipeline), Param::int8(fence.0)];
    Request::reused(requirement(ours), params).or(fenced())
}

/// Begins a transaction beside the writer's. It need not move the fence: no claim came before it,
/// and none succeeds until it has ended.
pub async fn begin_background(session: &mut Session, pipeline: &str, fence: Fence) -> Result<()> {
    let [_, background] = lock_keys(pipeline);
    session.become_writer(&background);
    session.queue(holds_fence(pipeline, fence)).await?;
    session.drain().await
}

/// Queues all of a commit but the `COMMIT`.
pub async fn save(session: &mut Session, pipeline: &str, commit: &Commit<'_>) -> Result<()> {
    let pipeline = Param::text(pipeline);
    if !commit.filled.is_empty() {
        let feeds: Vec<_> = commit.filled.iter().map(|feed| &feed.0).collect();
        let sql = format!(
            "update graphtap.feeds set empty = false
             where feed in (select json_array_elements_text($1)) and {IN_TRANSACTION}"
        );
        session
            .queue(Request::once(sql, [Param::json(&feeds)]))
            .await?;
    }
    if let Some(keys) = &commit.keys {
        let keys: Vec<_> = keys
            .iter()
            .map(|k| (&k.subgraph, k.confirmations))
            .collect();
        let sql = format!(
            "delete from graphtap.progress where pipeline = $1 and {IN_TRANSACTION}
             and jsonb_build_array(subgraph, confirmations) not in (select jsonb_array_elements($2::jsonb))"
        );
        session
            .queue(Request::once(sql, [pipeline.clone(), Param::json(&keys)]))
            .await?;
    }
    let params = [
        pipeline,
        Param::int8(commit.fence.0),
        Param::optional_text(commit.checkpoint.as_deref()),
        Param::json(&commit.progress),
    ];
    session
        .queue(Request::reused(SAVE.clone(), params).or(fenced()))
        .await
}

/// The progress rows, once `check` and the fence have held.
pub async fn probe(
    session: &mut Session,
    pipeline: &str,
    fence: Fence,
    check: Request,
) -> Result<Vec<Progress>> {
    let progress = "
        select coalesce(json_agg(p), '[]')::text from (
            select subgraph, confirmations, deployment, network, block_number,
                   encode(block_hash, 'hex') as block_hash
            from graphtap.progress where pipeline = $1 and confirmations between 0 and 4294967295) p";
    let progress = Request::reused(progress, [Param::text(pipeline)]);
    session
        .json([check, holds_fence(pipeline, fence), progress])
        .await
}

/// A row of `graphtap.feeds`.
#[derive(Serialize, Deserialize)]
struct FeedRow {
    feed: String,
    format: u32,
    pipeline: String,
    network: String,
    target: String,
    relation: String,
    made: bool,
    adopting: bool,
    incarnation: String,
    #[serde(default)]
    revision: String,
    loaded: bool,
    #[serde(default)]
    empty: bool,
    load: Option<String>,
    route: Option<String>,
    staging: Option<u64>,
    baseline: Option<Baseline>,
    unwatched_since: Option<String>,
}

const ROUTES: [(&str, LoadPath); 5] = [
    ("merged", LoadPath::Merged),
    ("staging", LoadPath::Staged),
    ("keyed", LoadPath::Upserted),
    ("keyless", LoadPath::AppendedWithoutKey),
    ("direct", LoadPath::InPlace),
];

/// For the registrations whose `column` has one of the `values`, and whose table still has its name.
pub fn registrations_request(column: &str, values: &[String]) -> Request {
    let sql = format!(
        "select coalesce(json_agg(f), '[]')::text from graphtap.feeds f
         where {column} = any (array(select json_array_elements_text($1)))
           and relation = to_regclass(target)"
    );
    Request::reused(sql, [Param::json(&values)])
}

pub fn registrations(session: &Session, reply: &[Row]) -> Result<Vec<Registration>> {
    let rows: Vec<FeedRow> = session.parse(reply)?;
    let registration = |row: FeedRow| {
        if row.format != FORMAT {
            let cause = format!(
                "graphtap.feeds has format {}, and this graphtap reads format {FORMAT}",
                row.format
            );
            return Err(Error::definite(cause).remedy("upgrade graphtap"));
        }
        let route = ROUTES
            .iter()
            .find(|(name, _)| row.route.as_deref() == Some(name));
        Ok(Registration {
            feed: FeedId(row.feed),
            pipeline: row.pipeline,
            network: row.network,
            table: row.target,
            created_table: row.made,
            adopting: row.adopting,
            incarnation: Incarnation {
                rows: row.incarnation,
                revision: row.revision,
            },
            loaded: row.loaded,
            empty: row.empty,
            load: row.load.zip(route).map(|(name, &(_, path))| RunningLoad {
                name,
                path,
                staging: row.staging,
            }),
            baseline: row.baseline,
            unwatched_since: row.unwatched_since,
        })
    };
    rows.into_iter().map(registration).collect()
}

pub async fn register(session: &mut Session, registration: Registration) -> Result<()> {
    let load = registration.load.as_ref();
    let route = ROUTES
        .iter()
        .find(|(_, path)| load.is_some_and(|load| load.path == *path));
    let row = FeedRow {
        feed: registration.feed.0,
        format: FORMAT,
        pipeline: registration.pipeline,
        network: registration.network,
        target: registration.table.clone(),
        relation: registration.table,
        made: registration.created_table,
        adopting: registration.adopting,
        incarnation: registration.incarnation.rows,
        revision: registration.incarnation.revision,
        loaded: registration.loaded,
        empty: registration.empty,
        load: load.map(|load| load.name.clone()),
        route: route.map(|(name, _)| (*name).into()),
        staging: load.and_then(|load| load.staging),
        baseline: registration.baseline,
        unwatched_since: registration.unwatched_since,
    };
    session
        .change(Request::reused(REGISTER, [Param::json(&row)]))
        .await
}

pub async fn unregister(session: &mut Session, feed: &FeedId) -> Result<()> {
    let sql = "with gone as (delete from graphtap.feeds where feed = $1)
               delete from graphtap.displaced where feed = $1";
    session
        .change(Request::once(sql, [Param::text(&feed.0)]))
        .await
}

pub async fn interrupt_others(session: &mut Session, pipeline: &str, table: &str) -> Result<()> {
    let sql = "update graphtap.checkpoints set sequence = sequence + 1
               where pipeline <> $1 and pipeline in (select pipeline from graphtap.feeds where target = $2)";
    session
        .change(Request::once(
            sql,
            [Param::text(pipeline), Param::text(table)],
        ))
        .await
}
