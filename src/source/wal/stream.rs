//! The replication connection. This is the only file that knows pg_walstream.

use std::sync::Arc;
use std::time::Duration;

use bytes::Buf;
use pg_walstream::{
    CancellationToken, LogicalReplicationMessage as Message, LogicalReplicationParser,
    PgReplicationConnection, ReplicationError, TupleData,
};

use super::decode::{Cell, Decoder, Tuple};
use crate::database::ident;
use crate::interpret::Transaction;
use crate::model::{Error, Lsn, POSTGRES_EPOCH_MICROS, Result, Xid};
use crate::source::Shard;

const START_TIMEOUT: Duration = Duration::from_secs(30);

pub enum WalEvent {
    Transaction(Transaction),
    /// The server is alive. It has sent every transaction before `reached`, if that is given.
    Keepalive {
        reached: Option<Lsn>,
        wants_reply: bool,
    },
}

pub struct Wal {
    connection: PgReplicationConnection,
    parser: LogicalReplicationParser,
    decoder: Decoder,
    never: CancellationToken,
    /// The transaction that is being sent.
    open: Option<Xid>,
    messages: u64,
}

fn failed(error: ReplicationError) -> Error {
    let message = format!("the replication connection: {error}");
    match error {
        ReplicationError::Authentication(_) | ReplicationError::Config(_) => {
            Error::definite(message)
                .remedy("the role needs REPLICATION, and pg_hba.conf must let it connect")
        }
        _ => Error::transient(message),
    }
}

impl Tuple for TupleData {
    fn cell(&self, index: usize) -> Cell<'_> {
        match self.columns.get(index) {
            Some(column) if column.is_binary() => Cell::Value(column.as_bytes()),
            Some(column) if column.is_null() => Cell::Null,
            _ => Cell::Unsent,
        }
    }
}

impl Wal {
    /// Streams the transactions that commit at or after `from`, which the slot must still hold.
    pub async fn start(shard: &Arc<Shard>, from: Lsn, decoder: Decoder) -> Result<Self> {
        let (conninfo, slot) = (
            shard.link.database().replication_conninfo()?,
            shard.slot_name().await?,
        );
        // Setting up blocks the thread.
        let connect = tokio::task::spawn_blocking(move || {
            let mut connection = PgReplicationConnection::connect(conninfo.expose())?;
            connection.exec(
                "SET statement_timeout = 0; SET idle_in_transaction_session_timeout = 0; \
                 SET client_encoding = 'UTF8'",
            )?;
            // With no timeout, a sender whose connection has gone silent would keep the slot for ever.
            connection.exec(
                "SELECT set_config('wal_sender_timeout', '60s', false) \
                 WHERE current_setting('wal_sender_timeout') = '0'",
            )?;
            let publication = ident(&slot);
            let options = [
                ("proto_version", "1"),
                ("binary", "true"),
                ("publication_names", &publication),
            ];
            connection.start_replication(&slot, from.0, &options)?;
            Ok(connection)
        });
        let Ok(Ok(connection)) = tokio::time::timeout(START_TIMEOUT, connect).await else {
            return Err(Error::transient(
                "the source did not start replication in time",
            ));
        };
        Ok(Self {
            connection: connection.map_err(failed)?,
            parser: LogicalReplicationParser::with_protocol_version(1),
            decoder,
            never: CancellationToken::new(),
            open: None,
            messages: 0,
        })
    }

    /// How many messages have arrived, which shows life during a long transaction.
    pub fn messages(&self) -> u64 {
        self.messages
    }

    /// Loses nothing if it is dropped before it returns.
    pub async fn next(&mut self) -> Result<WalEvent> {
        let short = || Error::transient("the source sent a truncated replication message");
        loop {
            let mut frame = self
                .connection
                .get_copy_data_async(&self.never)
                .await
                .map_err(failed)?;
            self.messages += 1;
            match frame.try_get_u8().map_err(|_| short())? {
                b'k' => {
                    let sent = Lsn(frame.try_get_u64().map_err(|_| short())?);
                    let reached = self.open.is_none().then_some(sent);
                    return Ok(WalEvent::Keepalive {
                        reached,
                        wants_reply: frame.last() == Some(&1),
                    });
                }
                b'w' if frame.len() > 24 => {
                    frame.advance(24);
                    let message = self.parser.parse_wal_message_bytes(frame).map_err(failed)?;
                    if let Some(transaction) = self.decode(message.message)? {
                        return Ok(WalEvent::Transaction(transaction));
                    }
                }
                _ => return Err(short()),
            }
        }
    }

    fn decode(&mut self, message: Message) -> Result<Option<Transaction>> {
        match message {
            Message::Begin { xid, .. } => self.open = Some(Xid(xid)),
            Message::Relation {
                relation_id,
                namespace,
                relation_name,
                columns,
                ..
            } => {
                let columns: Vec<&str> = columns.iter().map(|column| &*column.name).collect();
                self.decoder
                    .relation(relation_id, &namespace, &relation_name, &columns)?;
            }
            Message::Insert { relation_id, tuple } => self.decoder.insert(relation_id, &tuple)?,
            Message::Update {
                relation_id,
                old_tuple,
                new_tuple,
                key_type,
            } => {
                let old = old_tuple.as_ref().filter(|_| key_type == Some('O'));
                self.decoder.update(relation_id, old, &new_tuple)?;
            }
            Message::Delete {
                relation_id,
                old_tuple,
                key_type,
            } => {
                self.decoder
                    .delete(relation_id, (key_type == 'O').then_some(&old_tuple))?;
            }
            Message::Truncate { relation_ids, .. } => {
                relation_ids
                    .into_iter()
                    .for_each(|relation| self.decoder.truncate(relation));
            }
            Message::Commit {
                commit_lsn,
                end_lsn,
                timestamp,
                ..
            } => {
                return Ok(Some(Transaction {
                    commit: Lsn(commit_lsn),
                    end: Lsn(end_lsn),
                    xid: self.open.take().unwrap_or_default(),
                    unix_millis: (timestamp + POSTGRES_EPOCH_MICROS) / 1000,
                    deployments: self.decoder.commit()?,
                }));
            }
            _ => {}
        }
        Ok(None)
    }

    /// Tells the server what has arrived and, if given, what it may let go of.
    ///
    /// A server that is shutting down waits until its last message is confirmed or, if the reply
    /// confirms nothing, merely received. So a reply without `confirmed` never holds it up.
    pub async fn reply(&mut self, received: Lsn, confirmed: Option<Lsn>, ping: bool) -> Result<()> {
        let confirmed = confirmed.unwrap_or_default().0;
        let send = self
            .connection
            .send_standby_status_update(received.0, confirmed, confirmed, ping);
        match tokio::time::timeout(START_TIMEOUT, send).await {
            Ok(sent) => sent.map_err(failed),
            Err(_) => Err(Error::transient("the source takes no replies")),
        }
    }
}
