//! Reads the three spellings of an address into libpq's keys. No error quotes a value, which may
//! be a password.

use std::collections::BTreeMap;

use percent_encoding::percent_decode_str;
use regex::Regex;
use serde_json::Value;

use crate::model::{Error, Result};

pub type Keys = BTreeMap<String, String>;

/// Reads a URL, libpq's `key=value` form, or Goldsky's `jdbc` JSON. An empty value is left out.
pub fn parse(text: &str) -> Result<Keys> {
    let text = text.trim_start_matches('\u{feff}').trim();
    let mut keys = if text.starts_with('{') {
        json_keys(text)?
    } else if text.split('=').next().is_some_and(|s| s.contains("://")) {
        url_keys(text)?
    } else {
        pair_keys(text)?
    };
    keys.retain(|_, value| !value.is_empty());
    Ok(keys)
}

pub fn unusable(cause: &str) -> Error {
    Error::invalid(format!("the Postgres address cannot be used: {cause}"))
}

pub fn malformed(cause: &str) -> Error {
    unusable(cause).remedy(
        "write postgresql://USER:PASSWORD@HOST:PORT/DATABASE, with any / or % in the password as %2F or %25",
    )
}

fn pattern(source: &str) -> Result<Regex> {
    Regex::new(source).map_err(|error| Error::definite(error.to_string()))
}

/// libpq's grammar rather than the web's: there may be no host or several, and `#` or `?` may be in
/// a password.
fn url_keys(text: &str) -> Result<Keys> {
    let url = pattern(
        r"(?x) ^ (?:jdbc:)? postgres(?:ql)?://
          (?: (?<user>[^:@/]*) (?: :(?<password>[^/]*) )? @ )? (?<hosts>[^/?@]*)
          (?: /(?<dbname>[^?@]*) )? (?: \?(?<query>.*) )? $",
    )?;
    let host_and_port = pattern(r"^(?:\[([^\]]*)\]|([^:]*)):?(\d*)$")?;
    let not_a_url = || malformed("it is not a postgresql:// URL");
    let decode = |part: &str| match percent_decode_str(part).decode_utf8() {
        Ok(text) => Ok(text.into_owned()),
        Err(_) => Err(malformed("a %-escape in it is not UTF-8")),
    };
    let parts = url.captures(text).ok_or_else(not_a_url)?;
    let part = |name| parts.name(name).map_or("", |part| part.as_str());

    let mut keys = Keys::new();
    for key in ["user", "password", "dbname"] {
        keys.insert(key.into(), decode(part(key))?);
    }
    let (mut hosts, mut ports) = (Vec::new(), Vec::new());
    for entry in part("hosts").split(',') {
        let (_, [host, port]) = host_and_port
            .captures(entry)
            .ok_or_else(not_a_url)?
            .extract();
        hosts.push(decode(host)?);
        ports.push(port);
    }
    keys.insert("host".into(), hosts.join(","));
    keys.insert("port".into(), ports.join(","));
    for pair in part("query").split('&').filter(|pair| !pair.is_empty()) {
        let (key, value) = pair
            .split_once('=')
            .filter(|(key, _)| !key.contains('@'))
            .ok_or_else(|| malformed("what follows its ? is not key=value"))?;
        keys.insert(decode(key)?, decode(value)?);
    }
    Ok(keys)
}

fn pair_keys(text: &str) -> Result<Keys> {
    let pair =
        pattern(r"^(\w+)\s*=\s*(?:'((?:[^'\\]|\\.)*)'|((?:[^\s'\\]|\\.)(?:[^\s\\]|\\.)*|$))\s*")?;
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
