//! Reads the three spellings of a connection. No error quotes a value, which may be a password.

use std::collections::BTreeMap;
use std::time::Duration;

use percent_encoding::percent_decode_str;
use regex::Regex;
use serde_json::Value;

use super::tls::{Mode, Tls};
use crate::config::Secret;
use crate::model::{Error, Result, printable};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// libpq's keys that graphtap sets itself, or that change nothing for it.
const IGNORED: &[&str] = &[
    "application_name",
    "fallback_application_name",
    "client_encoding",
    "keepalives",
    "keepalives_idle",
    "keepalives_interval",
    "keepalives_count",
    "tcp_user_timeout",
    "replication",
    "sslcompression",
];

#[derive(PartialEq, Eq)]
pub struct Address {
    pub host: String,
    pub port: u16,
    pub user: String,
    pub password: Option<Secret>,
    pub dbname: String,
    pub options: Option<String>,
    pub connect_timeout: Duration,
    pub tls: Tls,
    pub binds_channel: bool,
    pub direct_tls: bool,
    pub needs_writable: bool,
}

type Keys = BTreeMap<String, String>;

impl Address {
    pub fn parse(text: &str) -> Result<Self> {
        let text = text.trim_start_matches('\u{feff}').trim();
        let keys = if text.starts_with('{') {
            json_keys(text)
        } else if text.split('=').next().is_some_and(|s| s.contains("://")) {
            url_keys(text)
        } else {
            pair_keys(text)
        };
        keys.and_then(Self::from_keys)
    }

    fn from_keys(mut keys: Keys) -> Result<Self> {
        keys.retain(|key, value| !value.is_empty() && !IGNORED.contains(&key.as_str()));
        let mut choice = |key: &str, yes: &[&str], no: &[&str]| match keys.remove(key) {
            Some(value) if yes.contains(&value.as_str()) => Ok(true),
            Some(value) if !no.contains(&value.as_str()) => Err(malformed(&format!(
                "`{key}` must be one of {}",
                [yes, no].concat().join(", ")
            ))),
            _ => Ok(false),
        };
        let binds_channel = choice("channel_binding", &["require"], &["prefer", "disable"])?;
        let direct_tls = choice("sslnegotiation", &["direct"], &["postgres"])?;
        let needs_writable = choice("target_session_attrs", &["read-write", "primary"], &["any"])?;
        let wants_tls = choice("ssl", &["true"], &["false"])?;
        choice("gssencmode", &[], &["disable", "prefer"])?;

        let mode = keys.remove("sslmode");
        let mode = mode.as_deref().or(wants_tls.then_some("require"));
        let mode = mode
            .map(|name| {
                Mode::named(name).ok_or_else(|| {
                    malformed("`sslmode` must be one of disable, allow, prefer, require, verify-ca, verify-full")
                })
            })
            .transpose()?;
        let identity = match (keys.remove("sslcert"), keys.remove("sslkey")) {
            (Some(certificate), Some(key)) => Some((certificate, key)),
            (None, None) => None,
            _ => return Err(malformed("`sslcert` and `sslkey` go together")),
        };
        let port = keys.remove("port").map_or(Ok(5432), |port| port.parse());
        let timeout = keys.remove("connect_timeout").map_or(Ok(0), |s| s.parse());
        let user = keys.remove("user").or_else(|| std::env::var("PGUSER").ok());
        let user = user.ok_or_else(|| malformed("it names no user"))?;
        let password = keys.remove("password");
        let address = Self {
            host: keys.remove("host").unwrap_or_else(|| "localhost".into()),
            port: port.map_err(|_| malformed("the port is not a number up to 65535"))?,
            password: password
                .or_else(|| std::env::var("PGPASSWORD").ok())
                .map(Secret::new),
            dbname: keys.remove("dbname").unwrap_or_else(|| user.clone()),
            user,
            options: keys.remove("options"),
            connect_timeout: match timeout {
                Ok(0_u32) => CONNECT_TIMEOUT,
                Ok(seconds) => Duration::from_secs(seconds.into()),
                Err(_) => return Err(malformed("`connect_timeout` is not a number of seconds")),
            },
            tls: Tls::new(mode, keys.remove("sslrootcert"), identity),
            binds_channel,
            direct_tls,
            needs_writable,
        };
        if address.host.contains(',') {
            return Err(malformed("it names several hosts, and graphtap takes one"));
        }
        match keys.keys().next() {
            Some(key) => Err(malformed(&format!(
                "`{}` is not a supported key",
                printable(key)
            ))),
            None => Ok(address),
        }
    }
}

fn malformed(cause: &str) -> Error {
    Error::invalid(format!("the Postgres address cannot be used: {cause}")).remedy(
        "write postgresql://USER:PASSWORD@HOST:PORT/DATABASE, with any / or % in the password as %2F or %25",
    )
}

fn pattern(source: &str) -> Result<Regex> {
    Regex::new(source).map_err(|error| Error::definite(error.to_string()))
}

/// libpq's grammar rather than the web's: the host may be empty, and `#` or `?` may be in a password.
fn url_keys(text: &str) -> Result<Keys> {
    let url = pattern(
        r"(?x) ^ (?:jdbc:)? postgres(?:ql)?://
          (?: (?<user>[^:@/]*) (?: :(?<password>[^/]*) )? @ )?
          (?: \[(?<ipv6>[^\]]*)\] | (?<host>[^:/?@]*) ) (?: :(?<port>\d*) )?
          (?: /(?<dbname>[^?@]*) )? (?: \?(?<query>.*) )? $",
    )?;
    let parts = url
        .captures(text)
        .ok_or_else(|| malformed("it is not a postgresql:// URL with one host"))?;
    let decode = |part: &str| match percent_decode_str(part).decode_utf8() {
        Ok(text) => Ok(text.into_owned()),
        Err(_) => Err(malformed("a %-escape in it is not UTF-8")),
    };
    let mut keys = Keys::new();
    for group in ["user", "password", "ipv6", "host", "port", "dbname"] {
        if let Some(part) = parts.name(group) {
            let key = if group == "ipv6" { "host" } else { group };
            keys.insert(key.into(), decode(part.as_str())?);
        }
    }
    let query = parts.name("query").map_or("", |query| query.as_str());
    for pair in query.split('&').filter(|pair| !pair.is_empty()) {
        let (key, value) = pair
            .split_once('=')
            .filter(|(key, _)| !key.contains('@'))
            .ok_or_else(|| malformed("what follows its ? is not key=value"))?;
        keys.insert(key.into(), decode(value)?);
    }
    Ok(keys)
}

fn pair_keys(text: &str) -> Result<Keys> {
    let pair = pattern(r"^(\w+)\s*=\s*(?:'((?:[^'\\]|\\.)*)'|((?:[^\s'\\]|\\.)+|$))\s*")?;
    let escape = pattern(r"\\(.)")?;
    let mut keys = Keys::new();
    let mut rest = text;
    while keys.is_empty() || !rest.is_empty() {
        let (whole, [key, value]) = pair
            .captures(rest)
            .ok_or_else(|| malformed("it is neither a URL, key=value pairs nor JSON"))?
            .extract();
        keys.insert(key.into(), escape.replace_all(value, "$1").into_owned());
        rest = rest.strip_prefix(whole).unwrap_or_default();
    }
    Ok(keys)
}

fn json_keys(text: &str) -> Result<Keys> {
    let fields: BTreeMap<String, Value> = serde_json::from_str(text).map_err(|error| {
        malformed(&format!(
            "its JSON breaks at line {}, column {}",
            error.line(),
            error.column()
        ))
    })?;
    let mut keys = Keys::new();
    for (key, value) in fields {
        let value = match value {
            Value::Null => continue,
            Value::String(text) => text,
            other => other.to_string(),
        };
        match (key.as_str(), value.as_str()) {
            ("type", "jdbc") | ("protocol", "postgres" | "postgresql") => None,
            ("type", _) => return Err(malformed("its `type` is not jdbc")),
            ("protocol", _) => return Err(malformed("its `protocol` is not postgresql")),
            ("databaseName", _) => keys.insert("dbname".into(), value),
            _ => keys.insert(key, value),
        };
    }
    Ok(keys)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_means_the_same() {
        let spellings = [
            "postgresql://tap:it's%20a%2F%23@db:6432/graph?sslmode=require",
            "postgres://tap:it's%20a%2F#@db:6432/graph?ssl=true&application_name=x",
            r"host=db port = 6432 user=tap password='it\'s a/#' dbname=graph sslmode=require",
            r#"{"type":"jdbc","protocol":"postgresql","host":"db","port":"6432","databaseName":"graph",
                "user":"tap","password":"it's a/#","ssl":true}"#,
        ];
        for spelling in spellings {
            let address = Address::parse(spelling).unwrap();
            assert_eq!((address.host.as_str(), address.port), ("db", 6432));
            assert_eq!((&*address.user, &*address.dbname), ("tap", "graph"));
            assert_eq!(address.password, Some(Secret::new("it's a/#")));
            assert_eq!(address.tls.mode, Mode::Require);
        }
    }

    #[test]
    fn a_refusal_never_quotes_the_password() {
        for text in [
            "postgresql://tap:12/hunter2@db/graph",
            "postgresql://tap:12/?hunter2@db/graph?sslmode=require",
            "postgresql://tap:hunter2/graph",
            "mysql://tap:hunter2@db/graph",
            "host=db user=tap password=a hunter2",
            "user=tap sslmode=hunter2",
            r#"{"password": hunter2}"#,
            "hunter2",
            "",
        ] {
            let error = Address::parse(text).err().expect(text);
            assert!(!error.to_string().contains("hunter2"), "{error}");
        }
    }
}
