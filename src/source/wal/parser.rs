//! Makes whole transactions of pgoutput's messages. This is the only file that knows pg_walstream,
//! which parses each.

use bytes::{Buf, Bytes};
use hashbrown::HashMap;
use pg_walstream::{LogicalReplicationMessage as Message, LogicalReplicationParser, TupleData};

use super::decode::{Cell, Decoder, Tuple};
use super::in_progress::{Committed, InProgress};
use crate::interpret::Transaction;
use crate::model::{Error, Lsn, POSTGRES_EPOCH_MICROS, Result, Xid};
use crate::spill::temp_file_error;

pub struct TransactionParser {
    parser: LogicalReplicationParser,
    decoder: Decoder,
    state: State,
    in_progress: HashMap<u32, InProgress>,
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

impl TransactionParser {
    pub fn new(decoder: Decoder) -> Self {
        Self {
            parser: LogicalReplicationParser::with_protocol_version(2),
            decoder,
            state: State::Idle,
            in_progress: HashMap::new(),
        }
    }

    pub fn is_idle(&self) -> bool {
        matches!(self.state, State::Idle)
    }

    /// While it is, [`replay`](Self::replay) must be called in place of [`receive`](Self::receive).
    pub fn is_replaying(&self) -> bool {
        matches!(self.state, State::Replay(..))
    }

    pub fn forget_in_progress(&mut self) {
        self.in_progress.clear();
    }

    /// Sets the parts of transactions in progress aside, and decodes the rest.
    pub fn receive(&mut self, mut data: Bytes) -> Result<Option<Transaction>> {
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

    pub fn replay(&mut self) -> Result<Option<Transaction>> {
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
}

fn unreadable(cause: impl std::fmt::Display) -> Error {
    Error::transient(format!("a message of the log cannot be read: {cause}"))
}
