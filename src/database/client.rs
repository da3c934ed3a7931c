//! Hands a session that has logged in to tokio-postgres.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_postgres::config::SslMode;
use tokio_postgres::error::SqlState;
use tokio_postgres::{Client, Config, NoTls, Row};
use tokio_util::task::AbortOnDropHandle;

use super::address::{Address, Host};
use super::errors::classify;
use super::hosts;
use super::login::Protocol;
use super::socket::{Stream, Traffic};
use crate::model::Result;

/// AuthenticationOk, then ReadyForQuery.
const WELCOME: &[u8] = b"R\0\0\0\x08\0\0\0\0Z\0\0\0\x05I";

/// A connection that no watchdog looks after, and on which nothing has been set.
pub struct RawClient {
    pub client: Arc<Client>,
    /// Carries the client's messages. Dropping it closes the connection, whatever is under way.
    pub task: AbortOnDropHandle<()>,
    pub host: Host,
    pub traffic: Arc<Traffic>,
    /// As the login gave it.
    pub process_id: i32,
}

impl RawClient {
    /// Tries the host `first` before the others.
    pub async fn open(address: &Address, first: Option<&Host>) -> Result<Self> {
        let session = hosts::open(address, Protocol::Sql, first).await;
        let session = session.map_err(|failure| failure.to_error())?;
        let stream = LoggedIn {
            welcome: [WELCOME, &session.wire.input].concat().into(),
            stream: session.wire.socket.stream,
        };
        let mut config = Config::new();
        config.user(&address.user).ssl_mode(SslMode::Disable);
        let (client, connection) = config.connect_raw(stream, NoTls).await.map_err(classify)?;
        let task = tokio::spawn(async move {
            // The client's next call reports the loss to someone who can act on it.
            if let Err(error) = connection.await {
                tracing::debug!("a Postgres connection ended: {}", classify(error).message);
            }
        });
        Ok(Self {
            client: Arc::new(client),
            task: AbortOnDropHandle::new(task),
            host: session.host,
            traffic: session.wire.socket.traffic,
            process_id: session.process_id,
        })
    }

    /// Runs a query that gives one row, while the role's own `statement_timeout` still holds. A
    /// new process fills its caches first, which a very short limit interrupts.
    pub async fn ask(&self, sql: &str) -> Result<Row> {
        let mut attempts = 1..50;
        loop {
            match self.client.query_typed_one(sql, &[]).await {
                Err(error)
                    if error.code() == Some(&SqlState::QUERY_CANCELED)
                        && attempts.next().is_some() => {}
                answer => return answer.map_err(classify),
            }
        }
    }

    /// Says goodbye to the server, which otherwise logs a lost connection.
    pub async fn close(self) {
        let Self { client, task, .. } = self;
        drop(client);
        let _ = task.await;
    }
}

/// tokio-postgres starts every connection with a login. This drops its startup message, and answers
/// as a server does that asks for no password.
struct LoggedIn {
    stream: Box<dyn Stream>,
    welcome: Bytes,
}

impl AsyncRead for LoggedIn {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.welcome.is_empty() {
            return Pin::new(&mut self.stream).poll_read(context, buffer);
        }
        let length = self.welcome.len().min(buffer.remaining());
        buffer.put_slice(&self.welcome.split_to(length));
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for LoggedIn {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        if self.welcome.starts_with(WELCOME) {
            return Poll::Ready(Ok(bytes.len()));
        }
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
