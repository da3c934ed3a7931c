//! The sink's `graphtap` schema: checkpoints, progress, and which feed feeds which table.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::session::{Params, Session};
use crate::checkpoint::{Checkpoint, FORMAT};
use crate::database::ident;
use crate::model::{Block, Error, FeedId, Result, StreamKey};
use crate::sink::Feed;

/// `feeds.relation` is a `regclass`, so that it survives a dump and restore of the database.
const TABLES: [&str; 3] = [
    "create table if not exists graphtap.checkpoints (
        pipeline text primary key,
        sequence bigint not null,
        checkpoint text not null)",
    "create table if not exists graphtap.progress (
        pipeline text,
        subgraph text,
        confirmations bigint,
        deployment text not null,
        network text not null,
        block_number integer,
        block_hash bytea,
        updated_at timestamptz not null,
        primary key (pipeline, subgraph, confirmations))",
    "create table if not exists graphtap.feeds (
        feed text primary key,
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
        route text)",
];

/// A sequence other than the expected one becomes NULL, which raises and so aborts the commit.
const SAVE_CHECKPOINT: &str = "
    insert into graphtap.checkpoints as stored values ($1, $2, $3)
    on conflict (pipeline) do update
    set sequence = case when stored.sequence = $4 then excluded.sequence end,
        checkpoint = excluded.checkpoint";

const SAVE_PROGRESS: &str = "
    insert into graphtap.progress values ($1, $2, $3, $4, $5, $6, decode($7, 'hex'), clock_timestamp())
    on conflict (pipeline, subgraph, confirmations) do update
    set deployment = excluded.deployment, network = excluded.network, updated_at = excluded.updated_at,
        block_number = excluded.block_number, block_hash = excluded.block_hash
    where excluded.block_number is not null or progress.block_number is null";

const TRIM_PROGRESS: &str = "
    delete from graphtap.progress where pipeline = $1
    and (subgraph, confirmations) not in (select * from unnest($2::text[], $3::bigint[]))";

#[derive(Clone, PartialEq)]
struct Progress {
    deployment: String,
    network: String,
    block: Option<Block>,
    hash: Option<String>,
}

/// One pipeline's checkpoint and progress rows.
pub struct Ledger {
    pipeline: Arc<str>,
    /// The stored sequence, as last read or written.
    sequence: Option<i64>,
    /// As last written. A lane that is only retired has no value, and keeps its row.
    progress: Option<BTreeMap<StreamKey, Option<Progress>>>,
}

impl Ledger {
    pub fn new(pipeline: &str) -> Self {
        Self {
            pipeline: pipeline.into(),
            sequence: None,
            progress: None,
        }
    }

    pub async fn read(&self, session: &mut Session) -> Result<Option<Checkpoint>> {
        if !has_table(session, "checkpoints").await? {
            return Ok(None);
        }
        let sql = "select checkpoint from graphtap.checkpoints where pipeline = $1";
        let rows = session.query(sql, &[&&*self.pipeline]).await?;
        rows.first()
            .map(|row| crate::checkpoint::decode(row.get::<_, &str>(0).as_bytes()))
            .transpose()
    }

    pub async fn claim(&mut self, session: &mut Session) -> Result<Option<Checkpoint>> {
        if session.ask("select pg_is_in_recovery()", &[]).await? {
            return Err(Error::transient("the database is a read-only standby"));
        }
        let lock = "select pg_try_advisory_lock(hashtextextended('graphtap writer ' || $1, 0))";
        if !session.ask(lock, &[&&*self.pipeline]).await? {
            let pipeline = &self.pipeline;
            return Err(Error::transient(format!(
                "another connection is writing the pipeline `{pipeline}` to this database"
            ))
            .remedy(
                "this one takes over when that one stops; \
                 if both are this pipeline's sinks, give them the same secret",
            ));
        }
        if !is_complete(session).await? {
            session.lock("ledger").await?;
            create_schema(session, "graphtap").await?;
            for table in TABLES {
                session.execute(table).await?;
            }
            session.commit(false).await?;
        }
        let checkpoint = self.read(session).await?;
        self.sequence = checkpoint.as_ref().map(|stored| stored.sequence as i64);
        Ok(checkpoint)
    }

    /// Queues the checkpoint, and the progress rows that it changes.
    pub async fn save(&mut self, session: &mut Session, checkpoint: &Checkpoint) -> Result<()> {
        let place = &Arc::from("the checkpoint");
        let statement = session.statement(SAVE_CHECKPOINT).await?;
        let (pipeline, json) = (self.pipeline.clone(), crate::checkpoint::encode(checkpoint));
        let sequence = checkpoint.sequence as i64;
        let expected = self.sequence.replace(sequence);
        let save = session.queue(place, 0, |client| async move {
            let params: Params = &[&&*pipeline, &sequence, &json, &expected];
            client.execute(&statement, params).await
        });
        save.await?;

        let lanes = progress_of(checkpoint);
        let known = self.progress.take();
        for (lane, progress) in &lanes {
            let Some(new) = progress.clone() else {
                continue;
            };
            if known.as_ref().and_then(|known| known.get(lane)) == Some(progress) {
                continue;
            }
            let statement = session.statement(SAVE_PROGRESS).await?;
            let (pipeline, lane) = (self.pipeline.clone(), lane.clone());
            let save = session.queue(place, 0, |client| async move {
                let params: Params = &[
                    &&*pipeline,
                    &lane.subgraph,
                    &i64::from(lane.confirmations),
                    &new.deployment,
                    &new.network,
                    &new.block,
                    &new.hash,
                ];
                client.execute(&statement, params).await
            });
            save.await?;
        }
        if known.is_none_or(|known| !known.keys().eq(lanes.keys())) {
            let (subgraphs, confirmations): (Vec<&str>, Vec<i64>) = lanes
                .keys()
                .map(|lane| (lane.subgraph.as_str(), i64::from(lane.confirmations)))
                .unzip();
            let params: Params = &[&&*self.pipeline, &subgraphs, &confirmations];
            session.query(TRIM_PROGRESS, params).await?;
        }
        self.progress = Some(lanes);
        Ok(())
    }
}

fn progress_of(checkpoint: &Checkpoint) -> BTreeMap<StreamKey, Option<Progress>> {
    let retired = checkpoint.retired.iter();
    let mut lanes: BTreeMap<_, _> = retired.map(|feed| (feed.key.clone(), None)).collect();
    for track in &checkpoint.streams {
        let row = lanes.entry(track.key.clone()).or_insert(None);
        if track.serves() || row.is_none() {
            let position = track.serves().then_some(&track.position);
            *row = Some(Progress {
                deployment: track.deployment.hash.clone(),
                network: track.deployment.network.clone(),
                block: position.map(|position| position.blocks.delivered),
                hash: position.and_then(|position| position.hash().map(str::to_owned)),
            });
        }
    }
    lanes
}

async fn has_table(session: &mut Session, name: &str) -> Result<bool> {
    let sql =
        "select exists (select from pg_tables where schemaname = 'graphtap' and tablename = $1)";
    session.ask(sql, &[&name]).await
}

pub async fn is_complete(session: &mut Session) -> Result<bool> {
    let sql = "select count(*) = 3 from pg_tables
               where schemaname = 'graphtap' and tablename in ('checkpoints', 'progress', 'feeds')";
    session.ask(sql, &[]).await
}

/// Looks first, because `IF NOT EXISTS` needs the right to create even when there is nothing to do.
pub async fn create_schema(session: &mut Session, schema: &str) -> Result<()> {
    let exists = "select exists (select from pg_namespace where nspname = $1)";
    if !session.ask(exists, &[&schema]).await? {
        session.lock("schemas").await?;
        if !session.ask(exists, &[&schema]).await? {
            let create = format!("create schema {}", ident(schema));
            session.execute(&create).await?;
        }
    }
    Ok(())
}

/// Where a load in progress puts its rows.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Route {
    Staging,
    /// Into the table itself, whose key is dropped meanwhile.
    Keyless,
    /// The same, once the key is back.
    Direct,
}

impl Route {
    fn name(self) -> &'static str {
        match self {
            Self::Staging => "staging",
            Self::Keyless => "keyless",
            Self::Direct => "direct",
        }
    }

    fn named(name: &str) -> Option<Self> {
        let all = [Self::Staging, Self::Keyless, Self::Direct];
        all.into_iter().find(|route| route.name() == name)
    }
}

/// A row of `graphtap.feeds`.
#[derive(Debug, Clone)]
pub struct Feeder {
    pub id: FeedId,
    pub pipeline: String,
    pub network: String,
    /// The quoted name of its table.
    pub target: String,
    /// graphtap created the table.
    pub made: bool,
    /// Its first load takes over the rows that no pipeline wrote.
    pub adopting: bool,
    pub incarnation: String,
    /// It has finished a load into this table.
    pub loaded: bool,
    /// Names the load in progress.
    pub load: Option<String>,
    pub route: Option<Route>,
}

impl Feeder {
    /// The feeders of the table that now has this name, and not of one that had it before.
    pub async fn of_table(session: &mut Session, target: &str, oid: u32) -> Result<Vec<Self>> {
        if !has_table(session, "feeds").await? {
            return Ok(Vec::new());
        }
        let sql = "select *, incarnation::text as token from graphtap.feeds
                   where target = $1 and relation::oid = $2";
        let rows = session.query(sql, &[&target, &oid]).await?;
        rows.iter().map(Self::from_row).collect()
    }

    /// The feeder, if its table still exists.
    pub async fn find(session: &mut Session, feed: &FeedId) -> Result<Option<Self>> {
        let sql = "select *, incarnation::text as token from graphtap.feeds
                   where feed = $1 and relation = to_regclass(target)";
        let rows = session.query(sql, &[&feed.0]).await?;
        rows.first().map(Self::from_row).transpose()
    }

    fn from_row(row: &tokio_postgres::Row) -> Result<Self> {
        let format: i32 = row.get("format");
        if format != FORMAT as i32 {
            return Err(Error::definite(format!(
                "graphtap.feeds has format {format}, and this graphtap reads format {FORMAT}"
            ))
            .remedy("upgrade graphtap"));
        }
        Ok(Self {
            id: FeedId(row.get("feed")),
            pipeline: row.get("pipeline"),
            network: row.get("network"),
            target: row.get("target"),
            made: row.get("made"),
            adopting: row.get("adopting"),
            incarnation: row.get("token"),
            loaded: row.get("loaded"),
            load: row.get("load"),
            route: row.get::<_, Option<&str>>("route").and_then(Route::named),
        })
    }

    pub async fn register(
        session: &mut Session,
        pipeline: &str,
        feed: &Feed,
        target: &str,
        made: bool,
        adopting: bool,
    ) -> Result<()> {
        Self::remove(session, &feed.id).await?;
        let sql = "insert into graphtap.feeds values ($1, $2, $3, $4, $5, to_regclass($5), $6, $7)";
        let (id, format, network) = (&feed.id.0, FORMAT as i32, &feed.deployment.network);
        let params: Params = &[id, &format, &pipeline, network, &target, &made, &adopting];
        session.query(sql, params).await.map(drop)
    }

    pub async fn remove(session: &mut Session, feed: &FeedId) -> Result<()> {
        session.begin().await;
        let sql = "delete from graphtap.feeds where feed = $1";
        session.query(sql, &[&feed.0]).await.map(drop)
    }

    /// Stores the fields that a load changes.
    pub async fn save(&self, session: &mut Session) -> Result<()> {
        session.begin().await;
        let sql = "update graphtap.feeds set adopting = $2, loaded = $3, load = $4, route = $5
                   where feed = $1";
        let (id, route) = (&self.id.0, self.route.map(Route::name));
        let params: Params = &[id, &self.adopting, &self.loaded, &self.load, &route];
        session.query(sql, params).await.map(drop)
    }

    /// Its load writes into the table itself, which no reader relies on yet.
    pub fn loads_in_place(&self) -> bool {
        matches!(self.route, Some(Route::Keyless | Route::Direct))
    }
}
