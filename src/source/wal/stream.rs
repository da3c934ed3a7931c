//! Reads whole transactions from the replication slot. This is the only file that knows
//! pg_walstream, which parses pgoutput's messages.

use std::time::Duration;

use bytes::{Buf, Bytes};
use hashbrown::HashMap;
use pg_walstream::{LogicalReplicationMessage as Message, LogicalReplicationParser, TupleData};

use super::decode::{Cell, Decoder, Tuple};
use super::in_progress::{Committed, InProgress};
use super::slot::ReplicationSlot;
use crate::database::{Replication, ReplicationMessage, ident, literal};
use crate::interpret::Transaction;
use crate::model::{Error, Lsn, POSTGRES_EPOCH_MICROS, Result, Xid};
use crate::source::connections::Connections;
use crate::spill::temp_file_error;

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
    parser: LogicalReplicationParser,
    decoder: Decoder,
    state: State,
    in_progress: HashMap<u32, InProgress>,
    messages: u64,
}

enum State {
    Idle,
    /// Between a transaction's Begin and its Commit.
    Transaction(Xid),
    /// Within a part of a transaction that is still in progress.
    Part(u32, InProgress),
    /// That transaction has committed. Its messages are decoded, and then this commit.
    Replay(Xid, Committed, Box<Message>),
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
    pub(in crate::source) async fn start(
        slot: &ReplicationSlot<'_>,
        from: Lsn,
        decoder: Decoder,
    ) -> Result<Self> {
        let link = &slot.db.link;
        link.promptly(slot.vacate()).await?;
        let connection = link.database().connect_replication().await?;
        Self::stream(connection, &slot.name, &slot.name, from, decoder).await
    }

    /// The same through another publication, from a copy of the slot that goes with the connection.
    pub(super) async fn start_copy(
        db: &Connections,
        slot: &str,
        publication: &str,
        from: Lsn,
        decoder: Decoder,
    ) -> Result<Self> {
        let mut connection = db.database().connect_replication().await?;
        let copy = format!("graphtap_heads_{:016x}", fastrand::u64(..));
        let sql = format!(
            "select pg_copy_logical_replication_slot({}, '{copy}', true)",
            literal(slot)
        );
        execute(&mut connection, &sql).await?;
        Self::stream(connection, &copy, publication, from, decoder).await
    }

    async fn stream(
        mut connection: Replication,
        slot: &str,
        publication: &str,
        from: Lsn,
        decoder: Decoder,
    ) -> Result<Self> {
        let (slot, publication) = (ident(slot), ident(publication));
        let command = format!(
            "START_REPLICATION SLOT {slot} LOGICAL {from}
             (proto_version '2', streaming 'on', binary 'true', publication_names '{publication}')"
        );
        execute(&mut connection, &command).await?;
        Ok(Self {
            connection,
            parser: LogicalReplicationParser::with_protocol_version(2),
            decoder,
            state: State::Idle,
            in_progress: HashMap::new(),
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
            let transaction = if matches!(self.state, State::Replay(..)) {
                tokio::task::coop::consume_budget().await;
                self.replay()?
            } else {
                match self.connection.next().await.map_err(failed)? {
                    ReplicationMessage::Data(data) => self.receive(data)?,
                    ReplicationMessage::Keepalive { sent, wants_reply } => {
                        return Ok(WalEvent::Keepalive {
                            reached: matches!(self.state, State::Idle).then_some(sent),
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

    /// Sets the parts of transactions in progress aside, and decodes the rest.
    fn receive(&mut self, mut data: Bytes) -> Result<Option<Transaction>> {
        let xid = |mut rest: &[u8]| {
            rest.try_get_u32()
                .map_err(|_| unreadable("it is cut short"))
        };
        match (&data[..], &mut self.state) {
            // Stream Start.
            ([b'S', rest @ ..], _) => {
                let xid = xid(rest)?;
                self.state = State::Part(xid, self.in_progress.remove(&xid).unwrap_or_default());
            }
            // Stream Stop.
            ([b'E'], state) => {
                if let State::Part(xid, transaction) = std::mem::replace(state, State::Idle) {
                    self.in_progress.insert(xid, transaction);
                }
            }
            // Origin, the one message of a part that has no xid.
            ([b'O', ..], _) => {}
            (&[kind, ref rest @ ..], State::Part(_, transaction)) => {
                let xid = xid(rest)?;
                data.advance(5);
                transaction
                    .push(kind, xid, &data)
                    .map_err(temp_file_error)?;
            }
            _ => return self.parse(data),
        }
        Ok(None)
    }

    fn replay(&mut self) -> Result<Option<Transaction>> {
        if let State::Replay(_, messages, _) = &mut self.state
            && let Some(data) = messages.next().map_err(temp_file_error)?
        {
            return self.parse(data);
        }
        let State::Replay(xid, _, commit) = std::mem::replace(&mut self.state, State::Idle) else {
            return Ok(None);
        };
        self.state = State::Transaction(xid);
        self.decode(*commit)
    }

    fn parse(&mut self, data: Bytes) -> Result<Option<Transaction>> {
        let parsed = self.parser.parse_wal_message_bytes(data);
        self.decode(parsed.map_err(unreadable)?.message)
    }

    fn decode(&mut self, message: Message) -> Result<Option<Transaction>> {
        match message {
            Message::Begin { xid, .. } => self.state = State::Transaction(Xid(xid)),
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
                let State::Transaction(xid) = std::mem::replace(&mut self.state, State::Idle)
                else {
                    return Err(unreadable("it commits a transaction that has not begun"));
                };
                return Ok(Some(Transaction {
                    commit: Lsn(commit_lsn),
                    end: Lsn(end_lsn),
                    xid,
                    unix_millis: (timestamp + POSTGRES_EPOCH_MICROS) / 1000,
                    deployments: self.decoder.commit()?,
                }));
            }
            Message::StreamCommit {
                xid,
                flags,
                commit_lsn,
                end_lsn,
                timestamp,
            } => {
                let transaction = self.in_progress.remove(&xid).unwrap_or_default();
                let commit = Message::Commit {
                    flags,
                    commit_lsn,
                    end_lsn,
                    timestamp,
                };
                let messages = transaction.commit().map_err(temp_file_error)?;
                self.state = State::Replay(Xid(xid), messages, commit.into());
            }
            Message::StreamAbort {
                xid,
                subtransaction_xid,
                ..
            } => {
                if xid == subtransaction_xid {
                    self.in_progress.remove(&xid);
                } else if let Some(transaction) = self.in_progress.get_mut(&xid) {
                    transaction
                        .roll_back(subtransaction_xid)
                        .map_err(temp_file_error)?;
                }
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
        let send = self
            .connection
            .reply(received, confirmed.unwrap_or_default(), ping);
        let sent = tokio::time::timeout(TIMEOUT, send).await;
        let sent = sent.map_err(|_| Error::transient("the source takes no replies"));
        sent.flatten().map_err(failed)
    }
}

async fn execute(connection: &mut Replication, command: &str) -> Result<()> {
    let started = tokio::time::timeout(TIMEOUT, connection.execute(command)).await;
    let started = started.map_err(|_| Error::transient("the source did not start it in time"));
    started.flatten().map_err(failed)
}

fn failed(error: Error) -> Error {
    error.at("the replication connection")
}

fn unreadable(cause: impl std::fmt::Display) -> Error {
    Error::transient(format!("a message of the log cannot be read: {cause}"))
}
