//! Reads whole transactions from the replication slot.

use std::time::Duration;

use super::decode::Decoder;
use super::parser::TransactionParser;
use super::slot::ReplicationSlot;
use crate::database::{Replication, ReplicationMessage, ident};
use crate::interpret::Transaction;
use crate::model::{Error, Lsn, Result};

const TIMEOUT: Duration = Duration::from_secs(30);
/// Readers ask for replies, which a server busy decoding gives within half of its own timeout.
pub const SILENCE: Duration = Duration::from_secs(45);

pub enum WalEvent {
    Transaction(Transaction),
    /// The server is alive. It has sent every transaction before `reached`, if that is given.
    Keepalive {
        reached: Option<Lsn>,
        wants_reply: bool,
    },
}

pub struct Wal {
    connection: Replication,
    parser: TransactionParser,
    messages: u64,
}

impl Wal {
    /// Streams the transactions that commit at or after `from`, which the slot must still hold.
    pub(in crate::source) async fn start(
        slot: &ReplicationSlot<'_>,
        from: Lsn,
        decoder: Decoder,
    ) -> Result<Self> {
        let link = &slot.db.link;
        link.promptly(slot.vacate()).await?;
        let slot = ident(&slot.name);
        let mut connection = link.database().connect_replication().await?;
        let command = format!(
            "START_REPLICATION SLOT {slot} LOGICAL {from}
             (proto_version '2', streaming 'on', binary 'true', publication_names '{slot}')"
        );
        let started = tokio::time::timeout(TIMEOUT, connection.execute(&command)).await;
        let started = started.map_err(|_| Error::transient("the source did not start it in time"));
        started.flatten().map_err(failed)?;
        Ok(Self {
            connection,
            parser: TransactionParser::new(decoder),
            messages: 0,
        })
    }

    /// Rises with every message and every byte, which shows life in a long transaction or row.
    pub fn messages(&self) -> u64 {
        self.messages + self.connection.received_bytes()
    }

    /// Loses nothing if it is dropped before it returns.
    pub async fn next(&mut self) -> Result<WalEvent> {
        loop {
            let transaction = if self.parser.is_replaying() {
                tokio::task::coop::consume_budget().await;
                self.parser.replay()?
            } else {
                match self.connection.next().await.map_err(failed)? {
                    ReplicationMessage::Data(data) => self.parser.receive(data)?,
                    ReplicationMessage::Keepalive { sent, wants_reply } => {
                        return Ok(WalEvent::Keepalive {
                            reached: self.parser.is_idle().then_some(sent),
                            wants_reply,
                        });
                    }
                }
            };
            self.messages += 1;
            if let Some(transaction) = transaction {
                return Ok(WalEvent::Transaction(transaction));
            }
        }
    }

    /// Tells the server what has arrived and, if given, what it may let go of.
    ///
    /// A server that is shutting down waits until its last message is confirmed or, if the reply
    /// confirms nothing, merely received. So a reply without `confirmed` never holds it up.
    pub async fn reply(&mut self, received: Lsn, confirmed: Option<Lsn>, ping: bool) -> Result<()> {
        let send = self
            .connection
            .reply(received, confirmed.unwrap_or_default(), ping);
        let sent = tokio::time::timeout(TIMEOUT, send).await;
        let sent = sent.map_err(|_| Error::transient("the source takes no replies"));
        sent.flatten().map_err(failed)
    }
}

fn failed(error: Error) -> Error {
    error.at("the replication connection")
}
