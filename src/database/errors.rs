//! Which of Postgres's errors pass by themselves. Only an error's type and code decide.

use std::error::Error as _;
use std::io;

use rustls::AlertDescription;
use tokio_postgres::error::DbError;

use crate::model::{Error, printable};

/// The classes and codes, from the appendix of Postgres's manual, that a retry can cure.
const TRANSIENT: &[&str] = &[
    "08",    // A lost connection. PgBouncer has 08P01 for a full pool and a server that is away.
    "25006", // Read-only: a standby, or a provider's answer to a full quota.
    "25P03", // The idle transaction timed out.
    "25P04", // The transaction timed out.
    "40",    // A deadlock or a serialization failure.
    "53000", // Resources ran out, unlike 53400, which is a limit that someone has set.
    "53100", // The disk is full.
    "53200", // Memory ran out.
    "53300", // Too many connections.
    "55006", // The object is in use.
    "55P03", // A lock was not granted.
    "57",    // A cancel, a shutdown or a start-up.
    "58",    // The operating system failed.
    "72000", // The snapshot is too old.
    "F0",    // The server cannot read its configuration.
    "HV00N", // A foreign server is away.
    "XX000", // Neon's proxy and Supavisor have it for a restart and a full pool, Postgres for races with DDL.
];

pub const CHECK_PASSWORD: &str = "check the user and password in the URL";

/// An error message from a server.
#[derive(Debug, Default)]
pub struct ServerError {
    pub code: String,
    pub message: String,
    pub detail: Option<String>,
    pub hint: Option<String>,
    /// The file of Postgres's source that raised it. A pooler gives none.
    pub file: Option<String>,
}

impl From<&DbError> for ServerError {
    fn from(error: &DbError) -> Self {
        Self {
            code: error.code().code().into(),
            message: error.message().into(),
            detail: error.detail().map(Into::into),
            hint: error.hint().map(Into::into),
            file: error.file().map(Into::into),
        }
    }
}

impl ServerError {
    pub fn to_error(&self) -> Error {
        let message = printable(&match &self.detail {
            Some(detail) => format!("{} ({})", self.message, detail.replace('\n', " ")),
            None => self.message.clone(),
        });
        let code = self.code.as_str();
        // These two codes have many other causes, which the place in Postgres's source rules out.
        let classified = match (code, self.file.as_deref()) {
            ("55000", Some("xlogfuncs.c")) => {
                return Error::transient(format!("the server is a standby: {message}"));
            }
            // A prepared statement has outlived a change to its table.
            ("0A000", Some("plancache.c")) => Error::transient(message),
            _ if TRANSIENT.iter().any(|prefix| code.starts_with(prefix)) => {
                Error::transient(message)
            }
            _ => Error::definite(message),
        };
        let remedy = match code {
            "28P01" => Some(CHECK_PASSWORD),
            "28000" => {
                Some("check the user and sslmode in the URL against the server's pg_hba.conf")
            }
            "3D000" => Some("check the database's name in the URL"),
            "42501" => {
                Some("grant that to graphtap's role; docs/operations.md lists what it needs")
            }
            _ => self.hint.as_deref(),
        };
        match remedy {
            Some(remedy) => classified.remedy(printable(remedy)),
            None => classified,
        }
    }
}

/// A failure that the caller may still want to tell apart.
#[derive(Debug)]
pub enum Failure {
    Server(ServerError),
    Io(io::Error),
    Other(Error),
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

impl Failure {
    pub fn to_error(&self) -> Error {
        match self {
            Self::Server(error) => error.to_error(),
            Self::Io(error) => from_io(error, printable(&error.to_string())),
            Self::Other(error) => error.clone(),
        }
    }
}

pub fn classify(error: tokio_postgres::Error) -> Error {
    if let Some(server) = error.as_db_error() {
        return ServerError::from(server).to_error();
    }
    let message = match error.source() {
        Some(cause) => format!("{error}: {cause}"),
        None => error.to_string(),
    };
    match error.source().and_then(|cause| cause.downcast_ref()) {
        Some(cause) => from_io(cause, message),
        None if error.is_closed() => Error::transient(message),
        None => Error::definite(message),
    }
}

/// Of TLS's failures, only a certificate or a protocol that one end refuses is there to stay.
fn from_io(error: &io::Error, message: String) -> Error {
    use AlertDescription::*;
    use rustls::Error::*;
    let remedy = match error.get_ref().and_then(|cause| cause.downcast_ref()) {
        Some(InvalidCertificate(_) | NoCertificatesPresented) => {
            "give the certificate of the server's authority as sslrootcert=FILE, and connect by a name that the server's certificate holds"
        }
        Some(AlertReceived(
            BadCertificate
            | UnsupportedCertificate
            | CertificateRevoked
            | CertificateExpired
            | CertificateUnknown
            | UnknownCA
            | CertificateRequired,
        )) => {
            "give a certificate that the server trusts as sslcert=FILE, and its key as sslkey=FILE"
        }
        Some(PeerIncompatible(_) | AlertReceived(ProtocolVersion | InsufficientSecurity)) => {
            "let the server use TLS 1.2 or 1.3, within the address's ssl_min_protocol_version and ssl_max_protocol_version"
        }
        _ => return Error::transient(message),
    };
    Error::definite(message).remedy(remedy)
}

/// A value of a result's row.
pub fn column<'a, T: tokio_postgres::types::FromSql<'a>>(
    row: &'a tokio_postgres::Row,
    index: usize,
) -> Result<T, Error> {
    row.try_get(index).map_err(classify)
}
