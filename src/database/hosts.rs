//! Tries an address's hosts, each one's IP addresses, and TLS before plain text, until a login works.

use std::net::SocketAddr;

use tokio::net::lookup_host;

use super::address::{Address, Host, Target};
use super::errors::Failure;
use super::login::{Protocol, Session, log_in};
use super::socket::Socket;
use super::tls::Mode;
use crate::model::Error;

/// Logs in to the first host that suits the address. A definite error ends the search, as in libpq.
pub async fn open(
    address: &Address,
    protocol: Protocol,
    first: Option<&Host>,
) -> Result<Session, Failure> {
    let mut hosts = Vec::from_iter(&address.hosts);
    if address.shuffles_hosts {
        fastrand::shuffle(&mut hosts);
    }
    hosts.sort_by_key(|host| Some(*host) != first);
    let (mut standby, mut last) = (None, transient("the host's name has no IP address"));
    for host in hosts {
        let ips = within_timeout(address, resolve(host)).await;
        let ips = ips.unwrap_or_else(|failure| {
            last = failure;
            Vec::new()
        });
        for ip in ips {
            match within_timeout(address, attempt(address, host, ip, protocol)).await {
                Ok(session) if session.is_standby && address.target == Target::Any => {
                    standby.get_or_insert(session);
                }
                Ok(session) if session.is_standby => last = transient("the server is a standby"),
                Ok(session) if session.is_read_only && address.target == Target::ReadWrite => {
                    last = transient("the server is read-only");
                }
                Ok(session) => return Ok(session),
                Err(failure) if failure.to_error().is_transient() => last = failure,
                Err(failure) => return Err(failure),
            }
        }
    }
    standby.ok_or(last)
}

fn transient(message: impl Into<String>) -> Failure {
    Error::transient(message).into()
}

/// The limit covers the login too: a frozen server still accepts TCP connections.
pub async fn within_timeout<T>(
    address: &Address,
    work: impl Future<Output = Result<T, Failure>>,
) -> Result<T, Failure> {
    let limit = address.connect_timeout;
    let silent = |_| {
        Err(transient(format!(
            "no answer within {} seconds",
            limit.as_secs()
        )))
    };
    tokio::time::timeout(limit, work)
        .await
        .unwrap_or_else(silent)
}

/// `None` stands for a Unix socket.
async fn resolve(host: &Host) -> Result<Vec<Option<SocketAddr>>, Failure> {
    Ok(match host.ip {
        Some(ip) => vec![Some((ip, host.port).into())],
        None if host.is_socket() => vec![None],
        None => lookup_host((&*host.name, host.port))
            .await?
            .map(Some)
            .collect(),
    })
}

async fn attempt(
    address: &Address,
    host: &Host,
    ip: Option<SocketAddr>,
    protocol: Protocol,
) -> Result<Session, Failure> {
    let start = |socket| log_in(socket, address, host, protocol);
    let Some(ip) = ip else {
        return start(Socket::unix(address, host).await?).await;
    };
    let mut socket = Socket::tcp(ip).await?;
    if address.tls.mode == Mode::Disable || !socket.request_tls(address).await? {
        return start(socket).await;
    }
    let with_tls = match async { start(socket.encrypt(address, host).await?).await }.await {
        Err(failure) if address.tls.mode == Mode::Prefer => failure,
        outcome => return outcome,
    };
    if !matches!(with_tls, Failure::Io(_)) && !is_refused_by_hba(&with_tls) {
        return Err(with_tls);
    }
    match start(Socket::tcp(ip).await?).await {
        // The server wants TLS, so what went wrong with that is the cause.
        Err(failure) if is_refused_by_hba(&failure) => Err(with_tls),
        outcome => outcome,
    }
}

fn is_refused_by_hba(failure: &Failure) -> bool {
    matches!(failure, Failure::Server(error) if error.code == "28000")
}
