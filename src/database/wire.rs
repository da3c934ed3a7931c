//! Sends and receives whole messages of Postgres's protocol, for the login and for replication.

use std::io;

use bytes::BytesMut;
use fallible_iterator::FallibleIterator;
use postgres_protocol::message::backend::{ErrorResponseBody, Header, Message};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::errors::{Failure, ServerError};
use super::socket::Socket;

const READ_BYTES: usize = 128 << 10;

pub struct Wire {
    pub socket: Socket,
    /// What has arrived and not been handed out.
    pub input: BytesMut,
    /// What the next [`Self::flush`] sends.
    pub output: BytesMut,
    /// Until the login ends, a long message means a peer that is not Postgres.
    pub message_limit: usize,
}

impl Wire {
    pub fn new(socket: Socket) -> Self {
        Self {
            socket,
            input: BytesMut::new(),
            output: BytesMut::new(),
            message_limit: 64 << 10,
        }
    }

    pub async fn flush(&mut self) -> io::Result<()> {
        self.socket.stream.write_all_buf(&mut self.output).await?;
        self.socket.stream.flush().await
    }

    /// The next message, with its header. Notices are skipped, and an error message is a failure.
    /// Loses nothing if it is dropped before it returns.
    pub async fn receive(&mut self) -> Result<BytesMut, Failure> {
        loop {
            let header = Header::parse(&self.input)?;
            let length = header.map_or(5, |header| header.len() as usize + 1);
            if length > self.message_limit {
                return Err(unexpected());
            } else if self.input.len() < length {
                self.read(length).await?;
                continue;
            }
            let mut message = match length > READ_BYTES && length == self.input.len() {
                true => std::mem::take(&mut self.input),
                false => self.input.split_to(length),
            };
            match message[0] {
                b'N' => {}
                b'E' => match Message::parse(&mut message)? {
                    Some(Message::ErrorResponse(body)) => {
                        return Err(Failure::Server(server_error(&body)?));
                    }
                    _ => return Err(unexpected()),
                },
                _ => return Ok(message),
            }
        }
    }

    /// Reads more of a message. A long one gets an allocation of its own size, which goes with it.
    async fn read(&mut self, length: usize) -> io::Result<()> {
        if length > READ_BYTES && self.input.capacity() != length {
            let mut exact = BytesMut::with_capacity(length);
            exact.extend_from_slice(&self.input);
            self.input = exact;
        } else if self.input.capacity() < length {
            self.input.reserve(READ_BYTES);
        }
        match self.socket.stream.read_buf(&mut self.input).await? {
            0 => Err(io::Error::other("the server closed the connection")),
            _ => Ok(()),
        }
    }
}

pub fn unexpected() -> Failure {
    io::Error::other("the server sent something that Postgres does not").into()
}

fn server_error(body: &ErrorResponseBody) -> io::Result<ServerError> {
    let (mut error, mut fields) = (ServerError::default(), body.fields());
    while let Some(field) = fields.next()? {
        let value = String::from_utf8_lossy(field.value_bytes()).into_owned();
        match field.type_() {
            b'C' => error.code = value,
            b'M' => error.message = value,
            b'D' => error.detail = Some(value),
            b'H' => error.hint = Some(value),
            b'F' => error.file = Some(value),
            _ => {}
        }
    }
    Ok(error)
}
