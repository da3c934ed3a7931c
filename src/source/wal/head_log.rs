//! Reads the moves of heads alone, through a publication that has no entity table.
//!
//! It does so by SQL: a replication connection makes system calls for every record of the WAL,
//! published or not, and takes ten times as long. The pipeline's slot may be in use by other
//! destinations, so a temporary copy of it is read.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use tokio::time::{Instant, sleep_until, timeout_at};
use tokio_postgres::types::{PgLsn, Type};
use tokio_postgres::{Client, Row};

use super::decode::Decoder;
use super::parser::TransactionParser;
use crate::database::{classify, column, literal};
use crate::model::{Deployment, Error, Lsn, Result};
use crate::source::connections::{Connections, lsn};
use crate::source::contract::HeadMoves;

/// Why the log of the slot `$1` cannot be read from `$3` through the publication `$2`. The server's
/// last free slot is left to others.
const OBSTACLE: &str = "
    select case
      when confirmed is null or confirmed > $3 then 'the slot has moved on'
      when 2 > (select count(*) from graphtap.tapped where slot = $2 and since <= confirmed)
        then 'it is older than the publication ' || $2
      when 2 > current_setting('max_replication_slots')::int4 - (select count(*) from pg_replication_slots)
        then 'max_replication_slots leaves no slot to spare'
    end from (select (select confirmed_flush_lsn from pg_replication_slots where slot_name = $1::text)) s (confirmed)";

const CHANGES: &str = "
    select data from pg_logical_slot_get_binary_changes($1::name, $2::pg_lsn, null,
      'proto_version', '2', 'streaming', 'on', 'binary', 'true', 'publication_names', $3)";

/// The server gives nothing until it has decoded all that was asked for. A revert of the sink's own
/// block comes early and ends the search, so the log is asked for in growing parts until a head has moved.
const FIRST_BYTES: u64 = 32 << 20;
const GROWTH: u64 = 4;
/// The longest that a part takes, so that the engine goes on meanwhile.
const TICK: Duration = Duration::from_millis(250);
const MOST_TRANSACTIONS: usize = 4096;

/// The name of the publication of heads that goes with a slot.
pub fn publication_name(slot: &str) -> String {
    format!("{slot}_head")
}

pub struct HeadReader {
    /// The copy goes with it.
    client: Arc<Client>,
    copy: String,
    publication: String,
    parser: TransactionParser,
    reached: Lsn,
    /// How much to ask for next.
    part_bytes: u64,
    /// The messages that are being received, and where their log ends.
    asked: Option<(BoxStream<'static, Result<Row>>, Lsn)>,
}

impl HeadReader {
    pub async fn open(
        db: &Connections,
        slot: &str,
        deployments: Vec<Arc<Deployment>>,
        from: Lsn,
    ) -> Result<Self> {
        let (publication, place) = (publication_name(slot), PgLsn::from(from.0));
        let ask = async { db.query_one(OBSTACLE, &[&slot, &publication, &place]).await };
        if let Some(obstacle) = column::<Option<String>>(&db.link.promptly(ask).await?, 0)? {
            return Err(Error::transient(obstacle));
        }
        let (client, copy) = (
            db.dedicated().await?,
            format!("graphtap_heads_{:016x}", fastrand::u64(..)),
        );
        // If graphtap stops, the server notices and decodes no further.
        let sql = format!(
            "set client_connection_check_interval = '1s';
             select pg_copy_logical_replication_slot({}, '{copy}', true)",
            literal(slot)
        );
        client.batch_execute(&sql).await.map_err(classify)?;
        Ok(Self {
            client,
            copy,
            publication,
            parser: TransactionParser::new(Decoder::new(deployments)),
            reached: from,
            part_bytes: FIRST_BYTES,
            asked: None,
        })
    }

    pub async fn next(&mut self) -> Result<HeadMoves> {
        let (mut transactions, deadline) = (Vec::new(), Instant::now() + TICK);
        if self.asked.is_none() && !self.ask().await? {
            sleep_until(deadline).await;
        }
        while let Some((messages, end)) = &mut self.asked
            && transactions.len() < MOST_TRANSACTIONS
        {
            let transaction = if self.parser.is_replaying() {
                self.parser.replay()?
            } else {
                let Ok(message) = timeout_at(deadline, messages.try_next()).await else {
                    break;
                };
                let Some(message) = message? else {
                    (self.reached, self.asked) = (*end, None);
                    break;
                };
                self.parser
                    .receive(Bytes::copy_from_slice(column(&message, 0)?))?
            };
            transactions.extend(transaction.filter(|found| !found.deployments.is_empty()));
        }
        if !transactions.is_empty() {
            self.part_bytes = u64::MAX;
        }
        Ok(HeadMoves {
            transactions,
            reached: self.reached,
        })
    }

    /// Returns whether there is more log.
    async fn ask(&mut self) -> Result<bool> {
        let flushed = self
            .client
            .query_typed_one("select pg_current_wal_flush_lsn()", &[])
            .await;
        let limit = Lsn(self.reached.0.saturating_add(self.part_bytes));
        let end = lsn(&flushed.map_err(classify)?, 0)?.min(limit);
        if end <= self.reached {
            return Ok(false);
        }
        let parameters = [self.copy.clone(), end.to_string(), self.publication.clone()];
        let (client, parameters) = (
            self.client.clone(),
            parameters.map(|text| (text, Type::TEXT)),
        );
        let messages = async move { client.query_typed_raw(CHANGES, parameters).await };
        let messages = stream::once(messages).try_flatten().map_err(classify);
        // Each call sends the transactions in progress from their start.
        self.parser.forget_in_progress();
        self.asked = Some((messages.boxed(), end));
        self.part_bytes = self.part_bytes.saturating_mul(GROWTH);
        Ok(true)
    }
}
