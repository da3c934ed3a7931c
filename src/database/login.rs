//! The start of a session: the startup message, and authentication.
//!
//! tokio-postgres has this too, but it cannot ask for a replication connection, keeps the server's
//! process id to itself, and reports a missing password only as text.

use fallible_iterator::FallibleIterator;
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{
    ChannelBinding, SCRAM_SHA_256, SCRAM_SHA_256_PLUS, ScramSha256,
};
use postgres_protocol::message::backend::{AuthenticationSaslBody, Message};
use postgres_protocol::message::frontend;

use super::address::{Address, Host, Use};
use super::errors::{CHECK_PASSWORD, Failure};
use super::socket::Socket;
use super::wire::{Wire, unexpected};
use crate::config::Secret;
use crate::model::Error;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Protocol {
    Sql,
    Replication,
}

/// A connection that is ready for its first statement.
pub struct Session {
    pub wire: Wire,
    pub host: Host,
    /// As the login gave it. A pooler or a proxy makes one up.
    pub process_id: i32,
    pub is_standby: bool,
    pub is_read_only: bool,
}

pub async fn log_in(
    socket: Socket,
    address: &Address,
    host: &Host,
    protocol: Protocol,
) -> Result<Session, Failure> {
    let mut login = Login {
        wire: Wire::new(socket),
        address,
        host,
    };
    let mut parameters = vec![
        ("user", address.user.as_str()),
        ("database", &address.dbname),
        ("application_name", "graphtap"),
        ("client_encoding", "UTF8"),
    ];
    parameters.extend(
        address
            .options
            .as_deref()
            .map(|options| ("options", options)),
    );
    parameters.extend((protocol == Protocol::Replication).then_some(("replication", "database")));
    frontend::startup_message(parameters, &mut login.wire.output)
        .map_err(|_| Error::invalid("the address holds a NUL character"))?;
    login.authenticate().await?;

    let (mut process_id, mut is_standby, mut is_read_only) = (0, false, false);
    loop {
        match login.reply().await? {
            Message::BackendKeyData(key) => process_id = key.process_id(),
            Message::ParameterStatus(status) => match status.name()? {
                "in_hot_standby" => is_standby = status.value()? == "on",
                "default_transaction_read_only" => is_read_only = status.value()? == "on",
                _ => {}
            },
            Message::ReadyForQuery(_) => break,
            _ => return Err(unexpected()),
        }
    }
    login.wire.message_limit = usize::MAX;
    Ok(Session {
        wire: login.wire,
        host: host.clone(),
        process_id,
        is_standby,
        is_read_only,
    })
}

struct Login<'a> {
    wire: Wire,
    address: &'a Address,
    host: &'a Host,
}

impl Login<'_> {
    /// Sends what is waiting, and reads one message.
    async fn reply(&mut self) -> Result<Message, Failure> {
        self.wire.flush().await?;
        Message::parse(&mut self.wire.receive().await?)?.ok_or_else(unexpected)
    }

    async fn authenticate(&mut self) -> Result<(), Failure> {
        match self.reply().await? {
            Message::AuthenticationOk => return Ok(self.allow("none", false)?),
            Message::AuthenticationCleartextPassword => {
                self.allow("password", false)?;
                let password = self.password()?;
                frontend::password_message(password.expose().as_bytes(), &mut self.wire.output)?;
            }
            Message::AuthenticationMd5Password(request) => {
                self.allow("md5", false)?;
                let (user, password) = (self.address.user.as_bytes(), self.password()?);
                let hash = md5_hash(user, password.expose().as_bytes(), request.salt());
                frontend::password_message(hash.as_bytes(), &mut self.wire.output)?;
            }
            Message::AuthenticationSasl(request) => self.scram(&request).await?,
            Message::AuthenticationGss | Message::AuthenticationSspi => {
                return Err(unsupported("Kerberos").into());
            }
            _ => return Err(unexpected()),
        }
        match self.reply().await? {
            Message::AuthenticationOk => Ok(()),
            _ => Err(unexpected()),
        }
    }

    async fn scram(&mut self, request: &AuthenticationSaslBody) -> Result<(), Failure> {
        let offered: Vec<&str> = request.mechanisms().collect()?;
        let may_bind = self.address.channel_binding != Use::Disable;
        let hash = self
            .wire
            .socket
            .certificate_hash
            .take()
            .filter(|_| may_bind);
        let (mechanism, binding) = match hash {
            Some(hash) if offered.contains(&SCRAM_SHA_256_PLUS) => (
                SCRAM_SHA_256_PLUS,
                ChannelBinding::tls_server_end_point(hash),
            ),
            _ if !offered.contains(&SCRAM_SHA_256) => return Err(unsupported("OAuth").into()),
            Some(_) => (SCRAM_SHA_256, ChannelBinding::unrequested()),
            None => (SCRAM_SHA_256, ChannelBinding::unsupported()),
        };
        self.allow("scram-sha-256", mechanism == SCRAM_SHA_256_PLUS)?;
        let mut scram = ScramSha256::new(self.password()?.expose().as_bytes(), binding);
        frontend::sasl_initial_response(mechanism, scram.message(), &mut self.wire.output)?;
        let Message::AuthenticationSaslContinue(challenge) = self.reply().await? else {
            return Err(unexpected());
        };
        scram.update(challenge.data())?;
        frontend::sasl_response(scram.message(), &mut self.wire.output)?;
        // Poolers have one code for all their errors, but in reply to the proof it can mean one thing.
        let refusal = match self.reply().await {
            Ok(Message::AuthenticationSaslFinal(proof)) => match scram.finish(proof.data()) {
                Ok(()) => return Ok(()),
                Err(_) => "password authentication failed".into(),
            },
            Err(Failure::Server(error)) if ["08P01", "XX000"].contains(&&*error.code) => {
                error.to_error().message
            }
            Ok(_) => return Err(unexpected()),
            Err(failure) => return Err(failure),
        };
        Err(Error::definite(refusal).remedy(CHECK_PASSWORD).into())
    }

    /// Checks the server's choice against the address, before any password is sent.
    fn allow(&self, method: &str, binds_channel: bool) -> Result<(), Error> {
        let broken = if !self.address.authentication.contains(&method) {
            "require_auth"
        } else if self.address.channel_binding == Use::Require && !binds_channel {
            "channel_binding=require"
        } else {
            return Ok(());
        };
        Err(Error::definite(format!(
            "the server's authentication ({method}) does not meet {broken}"
        ))
        .remedy(
            "let pg_hba.conf ask for scram-sha-256 over TLS, or take that key out of the address",
        ))
    }

    fn password(&self) -> Result<Secret, Error> {
        self.address.password(self.host).ok_or_else(|| {
            Error::definite("the server asks for a password")
                .remedy("put it in the URL, in PGPASSWORD, or in ~/.pgpass")
        })
    }
}

fn unsupported(method: &str) -> Error {
    Error::definite(format!(
        "the server asks for {method}, which graphtap lacks"
    ))
    .remedy("let pg_hba.conf admit graphtap's role by password or client certificate")
}
