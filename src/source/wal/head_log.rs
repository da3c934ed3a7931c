//! Reads the moves of heads alone, through a publication that has no entity table. The server
//! then passes over a backlog's rows many times faster than it would send them.
//!
//! The pipeline's slot may be in use by other destinations, so a temporary copy of it is read.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::{Instant, MissedTickBehavior};
use tokio_postgres::types::PgLsn;

use super::decode::Decoder;
use super::stream::{SILENCE, Wal, WalEvent};
use crate::database::column;
use crate::model::{Deployment, Error, Lsn, Result};
use crate::source::connections::Connections;
use crate::source::contract::HeadMoves;

/// Why the log of the slot `$1` cannot be read from `$3` through the publication `$2`. The server's
/// last free slot and sender are left to others.
const OBSTACLE: &str = "
    select case
      when 2 > (select count(*) from graphtap.tapped where slot = $2 and since <= $3)
        then 'it is older than the publication ' || $2
      when not exists (select from pg_replication_slots where slot_name = $1 and confirmed_flush_lsn <= $3)
        then 'the slot has moved on'
      when 2 > current_setting('max_replication_slots')::int4 - (select count(*) from pg_replication_slots)
        then 'max_replication_slots leaves no slot to spare'
      when 2 > current_setting('max_wal_senders')::int4 - (select count(*) from pg_stat_replication)
        then 'max_wal_senders leaves no sender to spare'
    end";

const TICK: Duration = Duration::from_millis(250);
const MOST_TRANSACTIONS: usize = 4096;
/// A stream that no one reads would hold up the source's shutdown.
const PATIENCE: Duration = Duration::from_secs(10);

/// The name of the publication of heads that goes with a slot.
pub fn publication_name(slot: &str) -> String {
    format!("{slot}_head")
}

pub async fn open(
    db: &Connections,
    slot: &str,
    deployments: Vec<Arc<Deployment>>,
    from: Lsn,
) -> Result<Wal> {
    let (publication, place) = (publication_name(slot), PgLsn::from(from.0));
    let ask = async { db.query_one(OBSTACLE, &[&slot, &publication, &place]).await };
    match column::<Option<String>>(&db.link.promptly(ask).await?, 0)? {
        Some(obstacle) => Err(Error::transient(obstacle)),
        None => Wal::start_copy(db, slot, &publication, from, Decoder::new(deployments)).await,
    }
}

/// Sends parts until no one wants them: one at each revert, and otherwise a few a second.
pub async fn read(mut wal: Wal, parts: &mpsc::Sender<Result<HeadMoves>>) -> Result<()> {
    let (mut transactions, mut reached) = (Vec::new(), Lsn::default());
    let mut heard = (0, Instant::now());
    let mut ticks = tokio::time::interval_at(Instant::now() + TICK, TICK);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        let is_due = tokio::select! {
            biased;
            () = parts.closed() => return Ok(()),
            _ = ticks.tick() => {
                if heard.0 != wal.messages() {
                    heard = (wal.messages(), Instant::now());
                } else if heard.1.elapsed() > SILENCE {
                    return Err(Error::transient("the log of heads has gone silent"));
                }
                wal.reply(reached, None, true).await?;
                true
            }
            event = wal.next() => match event? {
                WalEvent::Keepalive { reached: sent, .. } => {
                    reached = reached.max(sent.unwrap_or_default());
                    false
                }
                WalEvent::Transaction(transaction) => {
                    let reverts = transaction.deployments.iter().any(|own| own.revert.is_some());
                    reached = reached.max(transaction.end);
                    if !transaction.deployments.is_empty() {
                        transactions.push(transaction);
                    }
                    reverts || transactions.len() == MOST_TRANSACTIONS
                }
            },
        };
        if is_due {
            let transactions = std::mem::take(&mut transactions);
            let part = Ok(HeadMoves {
                transactions,
                reached,
            });
            let sent = parts.send_timeout(part, PATIENCE).await;
            sent.map_err(|_| Error::transient("the sink was too slow for the log of heads"))?;
        }
    }
}
