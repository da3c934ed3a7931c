//! Sorts the errors of MySQL and MariaDB into transient and definite ones, by their codes.

use mysql_async::{DriverError, Error as Client};

use crate::model::{Error, causes, printable};
use crate::sink::protocol::table::errors::CONSTRAINT_REMEDY;
use crate::sink::tls;

/// The user lacks a privilege on a database, a table or a column.
pub const DENIED: &[u16] = &[1044, 1142, 1143];

/// Codes of the two servers' error references that may pass.
const PASSING: &[&[u16]] = &[
    // Out of disk, memory or connections.
    &[
        3, 1021, 1030, 1037, 1038, 1040, 1041, 1114, 1129, 1135, 1203, 1206, 1226,
    ],
    // Shutting down, killed, timed out or cut off.
    &[
        1047, 1053, 1152, 1158, 1159, 1160, 1161, 1180, 1184, 1317, 1927, 1969, 3024, 3032, 4031,
    ],
    // A lock, or a conflict in a cluster.
    &[1020, 1205, 1213, 3058, 3100, 3101],
    // Read-only.
    &[1290, 1792, 1836, 3989],
    // A table has changed, and the next connection looks at it afresh.
    &[1050, 1054, 1146, 1412],
];

pub fn classify(error: &mysql_async::Error) -> Error {
    let Client::Server(reply) = error else {
        let no_tls = matches!(
            error,
            Client::Driver(DriverError::NoClientSslFlagFromServer)
        );
        return match error {
            _ if no_tls || tls::is_refusal(error) => Error::definite(causes(error))
                .remedy("turn on TLS in the server, or write `ssl=false`; for a private authority, set SSL_CERT_FILE"),
            Client::Driver(DriverError::UnknownAuthPlugin { .. }) => Error::definite(causes(error))
                .remedy("give the user caching_sha2_password or mysql_native_password"),
            _ => Error::transient(causes(error)),
        };
    };
    let message = format!("{:.500} (error {})", printable(&reply.message), reply.code);
    let remedy = match reply.code {
        code if PASSING.iter().any(|codes| codes.contains(&code)) => {
            return Error::transient(message);
        }
        code if DENIED.contains(&code) => {
            "GRANT SELECT, INSERT, UPDATE, DELETE, CREATE, ALTER, DROP ON that database TO the user"
        }
        1045 | 1698 => {
            "correct the user and password in the secret, and remove `ssl=false` if the user requires TLS"
        }
        1049 => "create that database, or correct the secret",
        1227 => "GRANT PROCESS ON *.* TO the user: graphtap needs it to notice a truncated table",
        1665 => "set binlog_format to ROW or MIXED",
        3159 => "remove `ssl=false` from the secret",
        1048 | 1062 | 1451 | 3819 | 4025 => CONSTRAINT_REMEDY,
        _ => return Error::definite(message),
    };
    Error::definite(message).remedy(remedy)
}
