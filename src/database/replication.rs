//! A connection that speaks Postgres's streaming replication protocol.

use std::time::{Duration, SystemTime};

use bytes::{Buf, BufMut, Bytes};
use postgres_protocol::message::frontend;
use tokio::io::AsyncReadExt;

use super::errors::Failure;
use super::wire::Wire;
use crate::model::{Error, Lsn, POSTGRES_EPOCH_MICROS, Result, Row};

const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

pub enum ReplicationMessage {
    /// A message of the output plugin.
    Data(Bytes),
    Keepalive {
        sent: Lsn,
        wants_reply: bool,
    },
}

/// The wire is gone only once this is dropped.
pub struct Replication(Option<Wire>);

impl Replication {
    pub(super) fn new(wire: Wire) -> Self {
        Self(Some(wire))
    }

    fn wire(&mut self) -> Result<&mut Wire> {
        self.0
            .as_mut()
            .ok_or_else(|| Error::transient("it is closed"))
    }

    /// Runs a command, or SQL, to its end or to the start of its stream.
    pub async fn execute(&mut self, command: &str) -> Result<()> {
        self.row(command).await.map(drop)
    }

    /// The same, and returns its last row, whose fields are text.
    pub async fn row(&mut self, command: &str) -> Result<Row> {
        let run = async {
            let (wire, mut fields) = (self.wire()?, Bytes::new());
            frontend::query(command, &mut wire.output)?;
            wire.flush().await?;
            loop {
                let message = wire.receive().await?.freeze();
                match message[0] {
                    // After the kind come a length and a count.
                    b'D' if message.len() >= 7 => fields = message.slice(7..),
                    // ReadyForQuery and CopyBothResponse.
                    b'Z' | b'W' => return Ok(Row::from_encoded(fields)),
                    _ => {}
                }
            }
        };
        run.await.map_err(failed)
    }

    /// Loses nothing if it is dropped before it returns.
    pub async fn next(&mut self) -> Result<ReplicationMessage> {
        let wire = self.wire()?;
        loop {
            let mut message = wire.receive().await.map_err(failed)?.freeze();
            match message[..] {
                // After the kind come two LSNs and a time.
                [b'd', _, _, _, _, b'w', ..] if message.len() > 30 => {
                    message.advance(30);
                    return Ok(ReplicationMessage::Data(message));
                }
                [b'd', _, _, _, _, b'k', .., reply] if message.len() == 23 => {
                    return Ok(ReplicationMessage::Keepalive {
                        sent: Lsn((&message[6..]).get_u64()),
                        wants_reply: reply == 1,
                    });
                }
                // A setting has changed.
                [b'S', ..] => {}
                _ => return Err(Error::transient("the server has ended the stream")),
            }
        }
    }

    /// Sends a standby status update.
    pub async fn reply(&mut self, received: Lsn, flushed: Lsn, wants_reply: bool) -> Result<()> {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let wire = self.wire()?;
        wire.output.put_slice(b"d\0\0\0\x26r");
        for lsn in [received, flushed, flushed] {
            wire.output.put_u64(lsn.0);
        }
        wire.output
            .put_i64(now.as_micros() as i64 - POSTGRES_EPOCH_MICROS);
        wire.output.put_u8(wants_reply.into());
        wire.flush().await.map_err(|error| failed(error.into()))
    }

    pub fn received_bytes(&self) -> u64 {
        self.0
            .as_ref()
            .map_or(0, |wire| wire.socket.traffic.received())
    }
}

/// A slot or a publication that is gone or invalid is for the next check of the source to mend or
/// name, so only a denial is definite.
fn failed(failure: Failure) -> Error {
    match failure {
        Failure::Server(error) if error.code != "42501" => {
            Error::transient(error.to_error().message)
        }
        failure => failure.to_error(),
    }
}

impl Drop for Replication {
    /// Closing a socket with unread data resets it, and the server may then miss the last reply.
    fn drop(&mut self) {
        let (Some(mut wire), Ok(runtime)) = (self.0.take(), tokio::runtime::Handle::try_current())
        else {
            return;
        };
        let close = async move {
            frontend::terminate(&mut wire.output);
            wire.flush().await?;
            let mut unread = vec![0; 64 << 10];
            while wire.socket.stream.read(&mut unread).await? > 0 {}
            std::io::Result::Ok(())
        };
        runtime.spawn(tokio::time::timeout(CLOSE_TIMEOUT, close));
    }
}
