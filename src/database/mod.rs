//! Connections to Postgres, for the source and for sinks.
//!
//! | Step | Files |
//! |---|---|
//! | Reading an address as libpq does | `conninfo`, `defaults`, `address` |
//! | Reaching a server and logging in | `hosts`, `socket`, `tls`, `certificate`, `wire`, `login` |
//! | SQL, through tokio-postgres | `client`, `backend`, `watchdog`, `link` |
//! | The replication protocol | `replication` |
//!
//! `connect` puts them together.

mod address;
mod backend;
mod certificate;
mod client;
mod connect;
mod conninfo;
mod defaults;
mod digest;
mod errors;
mod hosts;
mod link;
mod login;

mod replication;
mod socket;
mod tls;
mod watchdog;
mod wire;

pub use connect::{Database, Stateless};
pub use digest::{EMPTY_DIGEST, digest_of};
pub use errors::{classify, column};
pub use link::Link;
pub use postgres_protocol::escape::{escape_identifier as ident, escape_literal as literal};
pub use replication::{Replication, ReplicationMessage};
