//! Ends a read of the tables as soon as graph-node waits for it.

use std::sync::Arc;
use std::time::Duration;

use tokio_postgres::Client;

use crate::database::{classify, column};
use crate::model::{Error, Result};
use crate::source::connections::Connections;

/// Runs a read on a connection of its own. `None` if it was ended because someone waited for it.
pub async fn unless_blocking<T, F: Future<Output = Result<T>>>(
    db: &Connections,
    read: impl FnOnce(Arc<Client>) -> F,
) -> Result<Option<T>> {
    let client = db.dedicated().await?;
    let pid = client.query_typed_one("select pg_backend_pid()", &[]).await;
    let pid = column(&pid.map_err(classify)?, 0)?;
    let read = tokio::select! {
        read = read(client.clone()) => read?,
        ended = end_once_blocking(db, pid) => return ended.map(|()| None),
    };
    db.give_back(client);
    Ok(Some(read))
}

/// The same for a read that cannot be made smaller.
pub async fn give_way<T, F: Future<Output = Result<T>>>(
    db: &Connections,
    read: impl FnOnce(Arc<Client>) -> F,
) -> Result<T> {
    let ended = "a read of the tables was ended because graph-node waited for it";
    (unless_blocking(db, read).await?).ok_or_else(|| Error::transient(ended))
}

/// Ends the reading process `pid` as soon as anyone waits for it. A prune's swap would wait with no
/// timeout, and hold up indexing meanwhile.
async fn end_once_blocking(db: &Connections, pid: i32) -> Result<()> {
    let sql = "select pg_terminate_backend($1) where exists (
                 select from pg_locks where not granted and $1 = any (pg_blocking_pids(pid)))";
    loop {
        tokio::time::sleep(Duration::from_millis(250)).await;
        if !db.query(sql, &[&pid]).await?.is_empty() {
            return Ok(());
        }
    }
}
