//! Opens the byte stream to one server: TCP, with or without TLS, or a Unix socket.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use bytes::BytesMut;
use postgres_protocol::message::frontend;
use rustls::pki_types::ServerName;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream};
use tokio_util::io::{InspectReader, InspectWriter};

use super::address::{Address, Host, Use};
use super::certificate;
use super::defaults::socket_path;
use super::errors::Failure;
use super::tls::Mode;
use crate::model::{Error, printable};

// A peer that vanishes is noticed after 30 seconds, whether or not data is in flight.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new()
    .with_time(Duration::from_secs(15))
    .with_interval(Duration::from_secs(5))
    .with_retries(3);
#[cfg(target_os = "linux")]
const UNACKNOWLEDGED_LIMIT: Duration = Duration::from_secs(30);
/// What waits in the kernel counts as sent, so a slow upload would look stuck while that drains.
#[cfg(target_os = "linux")]
const UNSENT_BYTES: u32 = 1 << 20;

pub trait Stream: AsyncRead + AsyncWrite + Send + Sync + Unpin {}
impl<S: AsyncRead + AsyncWrite + Send + Sync + Unpin> Stream for S {}

/// The bytes that have crossed a connection, which show life in the middle of a large message.
#[derive(Default)]
pub struct Traffic {
    sent: AtomicU64,
    received: AtomicU64,
}

impl Traffic {
    pub fn sent(&self) -> u64 {
        self.sent.load(Relaxed)
    }

    pub fn received(&self) -> u64 {
        self.received.load(Relaxed)
    }
}

pub struct Socket {
    pub stream: Box<dyn Stream>,
    pub traffic: Arc<Traffic>,
    /// The hash of the server's certificate, to which SCRAM binds a login.
    pub certificate_hash: Option<Vec<u8>>,
}

impl Socket {
    fn new(stream: impl Stream + 'static) -> Self {
        let traffic = Arc::<Traffic>::default();
        let (reads, writes) = (traffic.clone(), traffic.clone());
        let stream = InspectReader::new(stream, move |bytes: &[u8]| {
            reads.received.fetch_add(bytes.len() as u64, Relaxed);
        });
        let stream = InspectWriter::new(stream, move |bytes: &[u8]| {
            writes.sent.fetch_add(bytes.len() as u64, Relaxed);
        });
        Self {
            stream: Box::new(stream),
            traffic,
            certificate_hash: None,
        }
    }

    pub async fn tcp(ip: SocketAddr) -> Result<Self, Failure> {
        let stream = TcpStream::connect(ip).await?;
        stream.set_nodelay(true)?;
        SockRef::from(&stream).set_tcp_keepalive(&KEEPALIVE)?;
        #[cfg(target_os = "linux")]
        {
            SockRef::from(&stream).set_tcp_user_timeout(Some(UNACKNOWLEDGED_LIMIT))?;
            SockRef::from(&stream).set_tcp_notsent_lowat(UNSENT_BYTES)?;
        }
        Ok(Self::new(stream))
    }

    pub async fn unix(address: &Address, host: &Host) -> Result<Self, Failure> {
        let folder = match host.name.strip_prefix('@') {
            Some(name) => format!("\0{name}"),
            None => host.name.clone(),
        };
        let stream = UnixStream::connect(socket_path(&folder, host.port)).await?;
        if let Some(peer) = &address.peer
            && user_id(peer) != Some(stream.peer_cred()?.uid())
        {
            let cause = format!("the server does not run as the user {}", printable(peer));
            return Err(Error::definite(cause).remedy("check `requirepeer`").into());
        }
        Ok(Self::new(stream))
    }

    /// Asks for TLS. False if the server has none, and the address allows that.
    pub async fn request_tls(&mut self, address: &Address) -> Result<bool, Failure> {
        if address.tls.direct {
            return Ok(true);
        }
        let mut request = BytesMut::new();
        frontend::ssl_request(&mut request);
        self.stream.write_all(&request).await?;
        let error = match self.stream.read_u8().await? {
            b'S' => return Ok(true),
            b'N' if address.tls.mode == Mode::Prefer => return Ok(false),
            b'N' => Error::definite("the server has no TLS, which the address requires")
                .remedy("turn on ssl in the server, or use sslmode=disable on a private network"),
            _ => Error::transient("the server is overloaded, or is not Postgres")
                .remedy("check the host and the port"),
        };
        Err(error.into())
    }

    pub async fn encrypt(self, address: &Address, host: &Host) -> Result<Self, Failure> {
        let connector = address
            .tls
            .connector(address.channel_binding == Use::Require)?;
        let name = ServerName::try_from(host.name.clone())
            .map_err(|_| Error::definite("the host's name is not one that TLS allows"))?;
        let stream = connector.connect(name, self.stream).await?;
        let certificate = stream
            .get_ref()
            .1
            .peer_certificates()
            .and_then(<[_]>::first);
        Ok(Self {
            certificate_hash: certificate.and_then(certificate::hash),
            stream: Box::new(stream),
            traffic: self.traffic,
        })
    }
}

fn user_id(name: &str) -> Option<u32> {
    let users = std::fs::read_to_string("/etc/passwd").ok()?;
    let entry = users
        .lines()
        .find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?;
    entry.split(':').nth(1)?.parse().ok()
}
