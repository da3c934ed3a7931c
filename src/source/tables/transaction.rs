//! Transactions that read entity tables without holding up graph-node.
//!
//! A statement is sent when its future is first polled, so futures that are joined take one round
//! trip together, and run in their order.

use std::pin::pin;

use futures_util::future::{join, join_all, maybe_done};
use futures_util::{TryStreamExt, poll};
use tokio_postgres::error::SqlState;
use tokio_postgres::{Client, CopyOutStream, Statement};

use super::head;
use super::relation::{Relation, parse};
use crate::database::classify;
use crate::interpret::Version;
use crate::model::{Deployment, Error, Result};
use crate::source::SourceState;

/// How long a read that could be split may keep its tables locked.
pub(super) const SPLITTABLE: &str = "set local statement_timeout = '5s'";

/// Makes the planner take an order from an index, and so read by that index.
pub(super) const BY_INDEX: &str = "set local enable_sort = off;";

/// For a read that [`copy_and_end`] left unfinished, and that cannot be made smaller.
pub(super) fn cancelled() -> Error {
    Error::transient("the source cancelled a read of its tables")
}

/// Begins a transaction, and returns the deployment's state in its snapshot.
pub(super) async fn begin(
    client: &Client,
    deployment: &Deployment,
    relations: &[&Relation<'_>],
    settings: &str,
) -> Result<SourceState> {
    let (locked, state) = join(
        lock(client, relations, settings),
        head::require(client, deployment),
    )
    .await;
    locked.and(state)
}

/// Locks before the snapshot is taken: a snapshot older than a prune rebuild would see only part of
/// the new table. The lock timeout is below the deadlock timeout, so graph-node is never the victim,
/// and Postgres ends the transaction itself should graphtap stall in it.
pub(super) async fn lock(
    client: &Client,
    relations: &[&Relation<'_>],
    settings: &str,
) -> Result<()> {
    let names: Vec<&str> = relations
        .iter()
        .map(|relation| relation.name.as_str())
        .collect();
    let sql = format!(
        "begin isolation level repeatable read, read only;
         set local lock_timeout = '500ms';
         set local idle_in_transaction_session_timeout = '10s';
         set local max_parallel_workers_per_gather = 0; {settings}
         lock table {} in access share mode",
        names.join(", ")
    );
    client
        .batch_execute(&sql)
        .await
        .map_err(|error| match error.code() {
        Some(&SqlState::UNDEFINED_TABLE | &SqlState::INVALID_SCHEMA_NAME)
        // A prune rebuild drops the role's grant with the old table; the next set-up restores it.
        | Some(&SqlState::INSUFFICIENT_PRIVILEGE) => Error::transient(classify(error).message),
        _ => classify(error),
    })
}

pub(super) async fn end(client: &Client) -> Result<()> {
    client.batch_execute("rollback").await.map_err(classify)
}

/// The statements that copy what these selects give. Preparing them touches no table.
pub(super) async fn prepare(client: &Client, selects: &[String]) -> Result<Vec<Statement>> {
    let prepare = async |select| {
        let sql = format!("copy ({select}) to stdout (format binary)");
        client.prepare(&sql).await.map_err(classify)
    };
    join_all(selects.iter().map(prepare))
        .await
        .into_iter()
        .collect()
}

/// Hands each version that the statements give to `take`, with its statement's index, and ends the
/// transaction. Returns false if a statement was cancelled, as a `splittable` one is when it is slow.
///
/// All the statements are sent at once. That saves round trips, and on a slow network the server
/// does not sit idle in the transaction while its last rows are on their way.
pub(super) async fn copy_and_end(
    client: &Client,
    statements: &[Statement],
    splittable: bool,
    mut take: impl FnMut(usize, Version) -> Result<()>,
) -> Result<bool> {
    let mut limit = pin!(maybe_done(client.batch_execute(if splittable {
        SPLITTABLE
    } else {
        ""
    })));
    let _ = poll!(&mut limit);
    let mut copies = Vec::new();
    for statement in statements {
        let mut copy = Box::pin(maybe_done(client.copy_out(statement)));
        let _ = poll!(&mut copy);
        copies.push(copy);
    }
    let mut ending = pin!(maybe_done(end(client)));
    let _ = poll!(&mut ending);

    (&mut limit).await;
    limit.take_output().transpose().map_err(classify)?;
    let mut is_whole = Ok(true);
    for (index, mut copy) in copies.into_iter().enumerate() {
        if is_whole == Ok(true) {
            (&mut copy).await;
            if let Some(rows) = copy.as_mut().take_output() {
                is_whole = receive(rows, |version| take(index, version)).await;
            }
        }
    }
    (&mut ending).await;
    let is_whole = is_whole?;
    ending.take_output().transpose()?;
    Ok(is_whole)
}

async fn receive(
    rows: Result<CopyOutStream, tokio_postgres::Error>,
    mut take: impl FnMut(Version) -> Result<()>,
) -> Result<bool> {
    let failed = |error: tokio_postgres::Error| match error.code() {
        Some(&SqlState::QUERY_CANCELED) => Ok(false),
        _ => Err(classify(error)),
    };
    let mut rows = match rows {
        Ok(rows) => pin!(rows),
        Err(error) => return failed(error),
    };
    loop {
        match rows.try_next().await {
            Ok(Some(message)) => parse(message)?.map_or(Ok(()), &mut take)?,
            Ok(None) => return Ok(true),
            Err(error) => return failed(error),
        }
    }
}
