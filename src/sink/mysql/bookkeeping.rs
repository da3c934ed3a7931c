//! graphtap's tables in the secret's database: checkpoints, progress, and which feed feeds which table.

use super::ddl::table_options;
use super::session::{Session, TIMEOUT, lock_name};
use super::sql::{ident, list, literal, staging_table};
use crate::model::{Error, Result};
use crate::sink::protocol::table::errors::{fenced, other_writer};
use crate::sink::protocol::table::{Commit, Fence, Progress, Registration};

/// Each table's name and columns. `graphtap_checkpoints.fence` is the fence.
pub const TABLES: [(&str, &str); 3] = [
    (
        "graphtap_checkpoints",
        "pipeline varchar(255) PRIMARY KEY, fence bigint NOT NULL, checkpoint longtext",
    ),
    (
        "graphtap_progress",
        "pipeline varchar(255), subgraph varchar(255), confirmations bigint,
         deployment text NOT NULL, network text NOT NULL, block_number int, block_hash blob,
         updated_at datetime(6) NOT NULL, PRIMARY KEY (pipeline, subgraph, confirmations)",
    ),
    (
        "graphtap_feeds",
        "feed varchar(32) PRIMARY KEY, pipeline varchar(255) NOT NULL, target text NOT NULL,
         is_empty boolean NOT NULL, registration longtext NOT NULL",
    ),
];

/// The server is asked only until it has said yes.
async fn has_table(session: &mut Session, name: &str) -> Result<bool> {
    let is_known = |session: &Session| session.own_tables.iter().any(|own| own == name);
    if !is_known(session) {
        let sql = format!(
            "SELECT table_name FROM information_schema.tables WHERE table_schema = DATABASE() AND table_name IN ({})",
            list(TABLES.map(|(name, _)| format!("'{name}'")))
        );
        session.own_tables = session.rows(&sql).await?.concat();
    }
    Ok(is_known(session))
}

pub async fn checkpoint(session: &mut Session, pipeline: &str) -> Result<Option<String>> {
    if !has_table(session, "graphtap_checkpoints").await? {
        return Ok(None);
    }
    let pipeline = literal(pipeline);
    let sql = format!(
        "SELECT checkpoint FROM graphtap_checkpoints WHERE pipeline = {pipeline} AND checkpoint IS NOT NULL"
    );
    Ok(session.rows(&sql).await?.concat().pop())
}

/// Ends an earlier writer's connection, whose DDL would commit without a look at the fence. Whoever
/// claims holds the pipeline's lock in the source, so that writer is frozen, cut off or stopping.
async fn displace_writer(session: &mut Session, pipeline: &str) -> Result<()> {
    let lock = lock_name(&["writer", &session.database, pipeline]);
    if session.try_lock(&lock, 1).await? {
        return Ok(());
    }
    let holder = session
        .rows(&format!("SELECT IS_USED_LOCK({lock})"))
        .await?;
    if let Ok(holder) = holder.concat().concat().parse::<u64>() {
        // It may have just ended, or be another user's.
        let _ = session.run(&format!("KILL {holder}"), TIMEOUT).await;
    }
    if session.try_lock(&lock, 10).await? {
        return Ok(());
    }
    Err(other_writer(pipeline))
}

pub async fn claim(session: &mut Session, pipeline: &str) -> Result<Fence> {
    displace_writer(session, pipeline).await?;
    for (name, _) in TABLES {
        if !has_table(session, name).await? {
            let options = table_options(session);
            let create = |(name, columns)| {
                format!("CREATE TABLE IF NOT EXISTS {name} ({columns}) {options}")
            };
            session.define(&TABLES.map(create).join(";")).await?;
            session.own_tables = TABLES.map(|(name, _)| name.into()).into();
        }
    }
    // A crash can come between a merge's commit and the drop of its staging table.
    let feeds = registrations(session, "pipeline", pipeline).await?;
    let idle = feeds.iter().filter(|feed| feed.load.is_none());
    let idle = list(idle.map(|feed| ident(&staging_table(&feed.feed))));
    if !idle.is_empty() {
        session
            .define(&format!("DROP TABLE IF EXISTS {idle}"))
            .await?;
    }
    // The clock gives a fence that no earlier writer holds, even after a restore.
    let (pipeline, now) = (literal(pipeline), chrono::Utc::now().timestamp_micros());
    let claim = format!(
        "INSERT INTO graphtap_checkpoints VALUES ({pipeline}, {now}, NULL)
         ON DUPLICATE KEY UPDATE fence = GREATEST(fence + 1, {now})"
    );
    session.postpone(claim).await?;
    let fence = session.rows(&select_fence(&pipeline)).await?;
    session.commit().await?;
    fence
        .concat()
        .concat()
        .parse()
        .map(Fence)
        .map_err(|_| fenced())
}

fn select_fence(pipeline: &str) -> String {
    format!("SELECT fence FROM graphtap_checkpoints WHERE pipeline = {pipeline}")
}

/// All of a commit but the `COMMIT`.
pub async fn save(session: &mut Session, pipeline: &str, commit: &Commit<'_>) -> Result<()> {
    let (pipeline, Fence(fence)) = (literal(pipeline), commit.fence);
    let checkpoint = commit
        .checkpoint
        .as_deref()
        .map_or("checkpoint".into(), literal);
    let save = format!(
        "UPDATE graphtap_checkpoints SET fence = fence + 1, checkpoint = {checkpoint}
         WHERE pipeline = {pipeline} AND fence = {fence}"
    );
    if session.change(&save, TIMEOUT).await? != 1 {
        return Err(fenced());
    }
    let mut statements = Vec::new();
    if !commit.filled.is_empty() {
        let feeds = list(commit.filled.iter().map(|feed| literal(&feed.0)));
        statements.push(format!(
            "UPDATE graphtap_feeds SET is_empty = FALSE WHERE feed IN ({feeds})"
        ));
    }
    if let Some(keys) = &commit.keys {
        let others = keys.iter().map(|key| {
            format!(
                " AND (subgraph, confirmations) <> ({}, {})",
                literal(&key.subgraph),
                key.confirmations
            )
        });
        let others = String::from_iter(others);
        statements.push(format!(
            "DELETE FROM graphtap_progress WHERE pipeline = {pipeline}{others}"
        ));
    }
    for row in &commit.progress {
        let [subgraph, deployment, network] =
            [&row.subgraph, &row.deployment, &row.network].map(|text| literal(text));
        let hash = row.block_hash.as_deref().map_or("NULL".into(), literal);
        let block = row
            .block_number
            .map_or("NULL".into(), |block| block.to_string());
        let values = format!(
            "graphtap_progress (pipeline, subgraph, confirmations, deployment, network, block_number, block_hash, updated_at)
             VALUES ({pipeline}, {subgraph}, {}, {deployment}, {network}, {block}, UNHEX({hash}), UTC_TIMESTAMP(6))",
            row.confirmations
        );
        statements.push(match row.block_number {
            Some(_) => format!("REPLACE INTO {values}"),
            None => format!(
                "INSERT INTO {values} ON DUPLICATE KEY UPDATE
                 deployment = IF(block_number IS NULL, {deployment}, deployment),
                 network = IF(block_number IS NULL, {network}, network)"
            ),
        });
    }
    for statement in statements {
        session.postpone(statement).await?;
    }
    Ok(())
}

/// The progress rows, if the fence holds.
pub async fn probe(
    session: &mut Session,
    pipeline: &str,
    Fence(fence): Fence,
) -> Result<Vec<Progress>> {
    let pipeline = literal(pipeline);
    let sql = format!(
        "SELECT subgraph, confirmations, deployment, network, block_number, LOWER(HEX(block_hash))
         FROM graphtap_progress WHERE pipeline = {pipeline}"
    );
    let [stored, rows] = session.results([&select_fence(&pipeline), &sql]).await?;
    if stored.concat() != [fence.to_string()] {
        return Err(fenced());
    }
    let progress = |row: Vec<String>| {
        let [subgraph, confirmations, deployment, network, block, hash] = row.try_into().ok()?;
        Some(Progress {
            subgraph,
            confirmations: confirmations.parse().ok()?,
            deployment,
            network,
            block_number: block.parse().ok(),
            block_hash: Some(hash).filter(|hash| !hash.is_empty()),
        })
    };
    Ok(rows.into_iter().filter_map(progress).collect())
}

/// The registrations whose `column` is `value`.
pub async fn registrations(
    session: &mut Session,
    column: &str,
    value: &str,
) -> Result<Vec<Registration>> {
    if !has_table(session, "graphtap_feeds").await? {
        return Ok(Vec::new());
    }
    let sql = format!(
        "SELECT is_empty, registration FROM graphtap_feeds WHERE {column} = {}",
        literal(value)
    );
    let registration = |row: Vec<String>| {
        let stored =
            serde_json::from_str(row.last().map_or("", String::as_str)).map_err(|error| {
                Error::definite(format!("a row of graphtap_feeds is unreadable: {error}"))
                    .remedy("upgrade graphtap; or delete the row, and its table is loaded again")
            })?;
        let empty = row.first().is_some_and(|empty| empty == "1");
        Ok(Registration { empty, ..stored })
    };
    session
        .rows(&sql)
        .await?
        .into_iter()
        .map(registration)
        .collect()
}

pub async fn register(session: &mut Session, own: &Registration) -> Result<()> {
    let json = serde_json::to_string(own).unwrap_or_default();
    let [feed, pipeline, target, json] =
        [&own.feed.0, &own.pipeline, &own.table, &json].map(|text| literal(text));
    let sql = format!(
        "INSERT INTO graphtap_feeds VALUES ({feed}, {pipeline}, {target}, {}, {json})
         ON DUPLICATE KEY UPDATE pipeline = {pipeline}, target = {target}, registration = {json}",
        own.empty
    );
    session.postpone(sql).await
}

/// Removes the registrations whose `column` is `value`.
pub async fn unregister(session: &mut Session, column: &str, value: &str) -> Result<()> {
    let sql = format!(
        "DELETE FROM graphtap_feeds WHERE {column} = {}",
        literal(value)
    );
    session.postpone(sql).await
}

pub async fn interrupt_others(session: &mut Session, pipeline: &str, table: &str) -> Result<()> {
    let sql = format!(
        "UPDATE graphtap_checkpoints SET fence = fence + 1
         WHERE pipeline <> {} AND pipeline IN (SELECT pipeline FROM graphtap_feeds WHERE target = {})",
        literal(pipeline),
        literal(table)
    );
    session.postpone(sql).await
}
