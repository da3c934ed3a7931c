//! Connections to Postgres, for the source and for sinks.

mod address;
mod digest;
mod errors;
mod link;
mod quote;
mod tls;
mod watchdog;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinHandle;
use tokio_postgres::config::{ChannelBinding, SslNegotiation, TargetSessionAttrs};
use tokio_postgres::{Client, Config};

use crate::config::Secret;
use crate::model::{Error, Result, printable};
use address::Address;
pub use digest::{EMPTY_DIGEST, digest_of};
pub use errors::{classify, column};
pub use link::Link;
pub use quote::{ident, literal};
use tls::{Mode, Tls};
use watchdog::Watchdog;

// A peer that vanishes is noticed after 30 seconds, whether or not data is in flight.
const KEEPALIVE_IDLE: Duration = Duration::from_secs(15);
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(5);
const KEEPALIVE_COUNT: u32 = 3;
const UNACKNOWLEDGED_LIMIT: Duration = Duration::from_secs(30);

/// Overrides whatever a role, a database or the URL sets that would change a result.
/// `transaction_timeout` exists only from Postgres 17.
const SESSION_SETTINGS: &str = "\
    SET statement_timeout = 0; SET lock_timeout = 0; \
    SET idle_in_transaction_session_timeout = 0; \
    SET DateStyle = 'ISO, MDY'; SET TimeZone = 'UTC'; SET bytea_output = 'hex'; \
    SET standard_conforming_strings = on; SET jit = off; \
    SET default_transaction_isolation = 'read committed'; \
    SELECT pg_catalog.set_config(name, '0', false) FROM pg_catalog.pg_settings \
    WHERE name IN ('idle_session_timeout', 'transaction_timeout')";

/// Where a database is and how to log in. Prints as `host:port/dbname`, never with a secret.
#[derive(Clone, PartialEq, Eq)]
pub struct Database(Arc<Address>);

impl Database {
    /// Reads a URL, libpq's `key=value` form, or Goldsky's `jdbc` JSON.
    pub fn parse(secret: &Secret) -> Result<Self> {
        Address::parse(secret.expose()).map(|address| Self(Arc::new(address)))
    }

    pub fn user(&self) -> &str {
        &self.0.user
    }

    /// No call on the client waits for ever on a connection that has gone silent.
    pub async fn connect(&self) -> Result<Arc<Client>> {
        let watched = async {
            let (client, connection) = self.log_in().await?;
            let (watchdog, client) = (Watchdog::mark(self, &client).await?, Arc::new(client));
            tokio::spawn(watchdog.watch(Arc::downgrade(&client), connection));
            Ok(client)
        };
        // The limit covers the log-in too: a frozen server still accepts TCP connections.
        let limit = self.0.connect_timeout;
        tokio::time::timeout(limit, watched)
            .await
            .unwrap_or_else(|_| {
                Err(Error::transient(format!(
                    "no answer within {} seconds",
                    limit.as_secs()
                )))
            })
            .map_err(|error| error.at(format_args!("cannot connect to {self}")))
    }

    /// Returns the client, and the task that carries its messages.
    async fn log_in(&self) -> Result<(Client, JoinHandle<()>)> {
        let connector = self.0.tls.connector(self.0.binds_channel)?;
        let (client, connection) = self.config().connect(connector).await.map_err(classify)?;
        let connection = tokio::spawn(async move {
            // The client's next call reports the loss to someone who can act on it.
            if let Err(error) = connection.await {
                tracing::debug!("a Postgres connection ended: {}", classify(error).message);
            }
        });
        client
            .batch_execute(SESSION_SETTINGS)
            .await
            .map_err(classify)?;
        Ok((client, connection))
    }

    fn config(&self) -> Config {
        let address = &*self.0;
        let mut config = Config::new();
        config
            .host(&address.host)
            .port(address.port)
            .user(&address.user)
            .dbname(&address.dbname)
            .application_name("graphtap")
            .ssl_mode(address.tls.mode.negotiation())
            .keepalives_idle(KEEPALIVE_IDLE)
            .keepalives_interval(KEEPALIVE_INTERVAL)
            .keepalives_retries(KEEPALIVE_COUNT)
            .tcp_user_timeout(UNACKNOWLEDGED_LIMIT);
        if let Some(password) = &address.password {
            config.password(password.expose());
        }
        if let Some(options) = &address.options {
            config.options(options);
        }
        if address.binds_channel {
            config.channel_binding(ChannelBinding::Require);
        }
        if address.direct_tls {
            config.ssl_negotiation(SslNegotiation::Direct);
        }
        if address.needs_writable {
            config.target_session_attrs(TargetSessionAttrs::ReadWrite);
        }
        config
    }

    /// The same database, as pg_walstream's `PgReplicationConnection::connect` takes it.
    pub fn replication_conninfo(&self) -> Result<Secret> {
        let address = &*self.0;
        let lacking = [
            (address.host.starts_with('/'), "a Unix socket"),
            (address.tls.identity.is_some(), "a client certificate"),
            (address.binds_channel, "channel_binding=require"),
        ];
        if let Some((_, feature)) = lacking.iter().find(|(used, _)| *used) {
            return Err(
                Error::definite(format!("{self}: the log cannot be read with {feature}"))
                    .remedy("connect over TCP with a password; sslmode=verify-full proves the server's identity"),
            );
        }
        let Tls { mode, roots, .. } = &address.tls;
        let roots = roots.clone().filter(|_| *mode >= Mode::VerifyCa);
        let password = address.password.as_ref().map(|p| p.expose().to_owned());
        let seconds = |duration: Duration| Some(duration.as_secs().to_string());
        let pairs = [
            ("host", Some(address.host.clone())),
            ("port", Some(address.port.to_string())),
            ("user", Some(address.user.clone())),
            ("password", password),
            ("dbname", Some(address.dbname.clone())),
            ("sslmode", Some(mode.name().into())),
            ("sslrootcert", roots),
            (
                "sslnegotiation",
                address.direct_tls.then(|| "direct".into()),
            ),
            ("replication", Some("database".into())),
            ("application_name", Some("graphtap".into())),
            ("connect_timeout", seconds(address.connect_timeout)),
            ("keepalives_idle", seconds(KEEPALIVE_IDLE)),
            ("keepalives_interval", seconds(KEEPALIVE_INTERVAL)),
            ("keepalives_count", Some(KEEPALIVE_COUNT.to_string())),
            (
                "tcp_user_timeout",
                Some(UNACKNOWLEDGED_LIMIT.as_millis().to_string()),
            ),
        ];
        // pg_walstream doubles a quote, where libpq puts a backslash before it.
        let words: Vec<String> = pairs
            .into_iter()
            .filter_map(|(key, value)| Some(format!("{key}='{}'", value?.replace('\'', "''"))))
            .collect();
        Ok(Secret::new(words.join(" ")))
    }
}

impl fmt::Display for Database {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Address {
            host, port, dbname, ..
        } = &*self.0;
        f.write_str(&printable(&format!("{host}:{port}/{dbname}")))
    }
}

impl fmt::Debug for Database {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
