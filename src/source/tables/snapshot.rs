//! Ties a state of a deployment's tables to a place in the WAL, with no second slot.
//!
//! A load or a catch-up reads the tables at some head, and must then take up the WAL with nothing
//! missed and no revert applied twice. A *snapshot point* is an LSN and a state such that
//!
//! 1. the state includes every transaction of the deployment whose commit is before the LSN, and
//! 2. the transactions after the LSN that it includes are blocks up to its head, never reverts. The
//!    engine knows those by their block, and skips them.
//!
//! Reading the LSN and then the state is not enough. A commit is in the WAL before it is visible:
//! for a moment, or for as long as a synchronous standby takes to answer.
//!
//! ```text
//! writer:    update head ─── commit record ─────────────── visible ─ locks released
//! graphtap:                           read LSN ─ look ─ wait ……………………………… read state
//! ```
//!
//! # Proof
//!
//! Every transaction that changes the deployment's entities also updates its row in
//! `subgraphs.head`; pruning does not, but changes no entity. Call one *late* if its commit is
//! before the LSN, but it is not visible to the look that follows.
//!
//! - **At most one is late.** A transaction can update the row only once the last one to do so is
//!   visible. If that was after the look, it also commits after the LSN.
//! - **The look finds it.** It updated the version of the row that the look sees, so that version's
//!   `xmax` is its id, the id of a subtransaction, which is higher, or a multixact. And unless it
//!   has become visible meanwhile, it still holds its write lock on the table. So it is among the
//!   holders of that lock whose id is not above `xmax`; or, if `xmax` may be a multixact, among all.
//! - **The wait outlasts it.** It ends when those have released their locks, which follows becoming
//!   visible; or when the row has a newer version, which can only be the late one's or a later one's.
//!
//! The state that is read next therefore meets (1). It meets (2) if its `reorg_count` is the one
//! that was read together with the LSN: every revert raises that count, and a revert that this first
//! read saw had committed before the LSN. Otherwise the attempt is made again.
//!
//! Transactions on other deployments are not waited for, however long they take, but for one case:
//! this row's last update was rolled back after such a transaction began, and none has followed.
//!
//! # The alternative
//!
//! A temporary slot exports a snapshot that is exact at its LSN. But it needs a free slot, waits for
//! every open transaction on the server, and keeps one transaction open for the whole load, which
//! would hold up graph-node's pruning.

use std::time::Duration;

use futures_util::future::try_join3;
use tokio_postgres::Client;
use tokio_postgres::types::Type;

use super::head;
use crate::database::{classify, column};
use crate::model::{Deployment, Error, Result};
use crate::source::contract::SnapshotPoint;

/// The version of the head `$1`, and the transactions that may have replaced it and are not yet
/// visible: among `$2` if that is given.
const LOOK: &str = "
    with locks as materialized (select * from pg_locks where granted)
    select h.xmin::text, coalesce(w.transactions, '{}'), w.pid
      from subgraphs.head h join pg_class c on c.oid = h.tableoid, lateral (
           select array_agg(l.virtualtransaction), min(l.pid) from locks l
            where l.relation = c.oid and l.mode = 'RowExclusiveLock'
              and l.database = (select oid from pg_database where datname = current_database())
              and case when $2 is not null then l.virtualtransaction = any ($2)
                       when h.xmax = '0' then false
                       when mxid_age(h.xmax) between 1 and mxid_age(c.relminmxid) then true
                       else h.xmax <> h.xmin and exists (
                              select from locks x
                               where x.virtualtransaction = l.virtualtransaction
                                 and x.mode = 'ExclusiveLock' and age(x.transactionid) >= age(h.xmax))
                  end) w (transactions, pid)
     where h.id = $1";

/// The pause between two looks grows by a millisecond each time.
const LOOKS: u64 = 40;

pub async fn snapshot_point(client: &Client, deployment: &Deployment) -> Result<SnapshotPoint> {
    // These run in their order, and take one round trip. The last counts if there was no wait.
    let read = || head::require(client, deployment);
    let (first, waited, mut state) =
        try_join3(read(), await_late_commit(client, deployment), read()).await?;
    if waited {
        state = read().await?;
    }
    if state.reorgs != first.reorgs {
        return Err(Error::transient("waiting for a moment between two reverts"));
    }
    Ok(SnapshotPoint {
        lsn: first.lsn,
        state,
    })
}

/// Returns whether it took more than one look.
async fn await_late_commit(client: &Client, deployment: &Deployment) -> Result<bool> {
    let (mut first_version, mut suspects, mut pid) = (None, None::<Vec<String>>, None::<i32>);
    for look in 0..LOOKS {
        let parameters = [
            (&deployment.key.id as _, Type::INT4),
            (&suspects as _, Type::TEXT_ARRAY),
        ];
        let rows = client.query_typed(LOOK, &parameters).await;
        // The next read reports a removed deployment.
        let Some(row) = rows.map_err(classify)?.pop() else {
            return Ok(look > 0);
        };
        let (version, open): (String, Vec<String>) = (column(&row, 0)?, column(&row, 1)?);
        if open.is_empty() || *first_version.get_or_insert_with(|| version.clone()) != version {
            return Ok(look > 0);
        }
        (suspects, pid) = (Some(open), column(&row, 2)?);
        tokio::time::sleep(Duration::from_millis(look)).await;
    }
    Err(Error::transient(format!(
        "waiting for the open transaction of process {}, which has written subgraphs.head",
        pid.unwrap_or_default()
    )))
}
