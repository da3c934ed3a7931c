//! A sink's secret, which is a URL or Goldsky's JSON, as a typed struct.

use percent_encoding::percent_decode_str;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::node::{Content, Entry, Node};
use super::problem::{Place, Problem};
use super::secret::Secret;
use crate::model::{Error, Result, printable};

/// The fields of one kind of secret. Both forms are read by the struct's `Deserialize`, so a JSON
/// field or URL parameter that it does not declare is refused by name. An empty value is absent.
/// Fields should be text, `bool`, `u16` or `u32`: the error for an enum would quote the value.
pub trait Credentials: DeserializeOwned {
    /// The `type` of Goldsky's JSON.
    const TYPE: &'static str;
    /// The remedy for a secret that cannot be read.
    const REMEDY: &'static str;

    /// The fields that a URL gives besides its parameters, or `None` if it is not of this kind.
    fn url_fields(_url: &SecretUrl) -> Option<Vec<(&'static str, String)>> {
        None
    }

    fn parse(secret: &Secret) -> Result<Self> {
        let fields = if secret.is_json() {
            json_fields(secret.expose(), Self::TYPE)
        } else {
            SecretUrl::parse(secret.expose()).and_then(|url| {
                let parts =
                    Self::url_fields(&url).ok_or("it is not in a form that this sink takes")?;
                let parts = parts.into_iter().map(|(name, value)| (name.into(), value));
                Ok(parts.chain(url.parameters).collect())
            })
        };
        fields
            .and_then(decode)
            .map_err(|cause| Self::unusable(&cause))
    }

    /// `cause` must not quote a value.
    fn unusable(cause: &str) -> Error {
        Error::definite(format!("the secret cannot be used: {}", printable(cause)))
            .remedy(Self::REMEDY)
    }
}

/// `SCHEME://USER:PASSWORD@HOSTS/PATH?NAME=VALUE`, percent-decoded. A missing part is empty. This is
/// not a [`url::Url`], which cannot have several hosts and drops a port that is the scheme's default.
#[derive(Default)]
pub struct SecretUrl {
    /// In lower case, without `jdbc:`.
    pub scheme: String,
    pub user: String,
    pub password: String,
    /// As written, with ports: `a:9092,b:9092`.
    pub hosts: String,
    /// Without the slashes around it.
    pub path: String,
    pub parameters: Vec<(String, String)>,
}

impl SecretUrl {
    /// The error says why without quoting the text.
    pub fn parse(text: &str) -> Result<Self, String> {
        let (scheme, rest) = text.split_once("://").unwrap_or(("", text));
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (authority, path) = rest.split_once('/').unwrap_or((rest, ""));
        let (login, hosts) = authority.rsplit_once('@').unwrap_or(("", authority));
        let (user, password) = login.split_once(':').unwrap_or((login, ""));
        // A bare `/` or `?` in a password would put the rest of it where errors show it.
        if path.contains('@') || login.is_empty() && query.contains('@') {
            return Err("it has a `/`, `?` or `@` that is not percent-encoded".into());
        }

        if !hosts.split(',').all(|host| host_and_port(host).is_some()) {
            return Err("it is not JSON, nor a URL with HOST:PORT".into());
        }
        let decode = |part: &str| match percent_decode_str(part).decode_utf8() {
            Ok(text) => Ok(text.into_owned()),
            Err(_) => Err("it has a `%` escape that is not UTF-8".to_owned()),
        };
        let parameter = |pair: &str| match pair.split_once('=') {
            Some((name, value)) => Ok((decode(name)?, decode(value)?)),
            None if matches!(pair, "ssl" | "secure") => Ok((pair.into(), "true".into())),
            // It may be the end of a password that has a bare `&`.
            None => Err("it has a parameter without a value".to_owned()),
        };
        let pairs = query.split('&').filter(|pair| !pair.is_empty());
        Ok(Self {
            scheme: scheme.to_lowercase().trim_start_matches("jdbc:").into(),
            user: decode(user)?,
            password: decode(password)?,
            hosts: hosts.into(),
            path: decode(path.trim_matches('/'))?,
            parameters: pairs.map(parameter).collect::<Result<_, _>>()?,
        })
    }

    /// Its host and port, unless it has several.
    pub fn host(&self) -> Option<(String, Option<u16>)> {
        host_and_port(&self.hosts).filter(|_| !self.hosts.contains(','))
    }

    /// Without the login and the parameters.
    pub fn address(&self) -> String {
        format!("{}://{}/{}", self.scheme, self.hosts, self.path)
    }
}

/// An IPv6 address keeps its brackets.
fn host_and_port(text: &str) -> Option<(String, Option<u16>)> {
    let url = url::Url::parse(&format!("tcp://{}", text.trim())).ok()?;
    let host = url.host_str().filter(|_| url.fragment().is_none())?;
    Some((host.into(), url.port()))
}

fn json_fields(json: &str, wanted: &str) -> Result<Vec<(String, String)>, String> {
    // serde's own message may quote a value.
    let object: Map<String, Value> = serde_json::from_str(json).map_err(|error| {
        let (line, column) = (error.line(), error.column());
        format!("it is not valid JSON (line {line}, column {column})")
    })?;
    if let Some(Value::String(found)) = object.get("type")
        && !found.eq_ignore_ascii_case(wanted)
    {
        let is_name = found.len() <= 20 && found.chars().all(char::is_alphanumeric);
        let found = if is_name { found } else { "…" };
        return Err(format!("its `type` is `{found}`, not `{wanted}`"));
    }
    let field = |(name, value): (String, Value)| match value {
        Value::Null => Ok((name, String::new())),
        Value::String(text) => Ok((name, text)),
        Value::Bool(_) | Value::Number(_) => Ok((name, value.to_string())),
        Value::Array(_) | Value::Object(_) => Err(format!("`{name}` is not text")),
    };
    object.into_iter().map(field).collect()
}

fn decode<T: DeserializeOwned>(mut fields: Vec<(String, String)>) -> Result<T, String> {
    fields.retain(|(_, value)| !value.is_empty());
    // Each field gets a line of its own, so that a problem's place tells which it is about.
    let entries = fields.iter().zip(1..).map(|((name, value), line)| Entry {
        key: name.clone(),
        place: Place::default(),
        value: Node {
            place: Place { line, column: 1 },
            content: Content::Text(value.clone()),
        },
    });
    let node = Node {
        place: Place::default(),
        content: Content::Map(entries.collect()),
    };
    node.decode().map_err(|problem: Problem| {
        let field = problem
            .place
            .line
            .checked_sub(1)
            .and_then(|n| fields.get(n));
        match field {
            Some((name, _)) => format!("`{name}`: {problem}"),
            None => problem.to_string(),
        }
    })
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;

    use super::*;

    #[derive(Debug, PartialEq, Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Login {
        host_name: String,
        #[serde(alias = "key")]
        password: Option<String>,
        ssl: Option<bool>,
    }

    impl Credentials for Login {
        const TYPE: &str = "someStore";
        const REMEDY: &str = "write a URL";

        fn url_fields(url: &SecretUrl) -> Option<Vec<(&'static str, String)>> {
            let (hosts, password) = (url.hosts.clone(), url.password.clone());
            (url.scheme == "store").then(|| vec![("hostName", hosts), ("password", password)])
        }
    }

    fn parse(secret: &str) -> Result<Login> {
        Login::parse(&Secret::new(secret))
    }

    #[test]
    fn a_url_and_json_mean_the_same() {
        let json =
            r#"{"type": "somestore", "hostName": "a:1,[::1]:2", "password": "p@+s", "ssl": true}"#;
        for url in [
            "store://me:p%40+s@a:1,[::1]:2/?ssl=1",
            "jdbc:store://a:1,[::1]:2?key=p%40+s&ssl",
        ] {
            assert_eq!(parse(url).unwrap(), parse(json).unwrap());
        }
    }

    #[test]
    fn a_fault_is_named_without_any_value() {
        for (secret, cause) in [
            ("store://a?pasword=hunter2", "unknown key `pasword`"),
            ("store://a?ssl=hunter2", "`ssl`: expected `true` or `false`"),
            ("store://a?key=x&hunter2", "without a value"),
            ("store://me:hunter2@a?key=x", "given twice"),
            ("store://me:12/hunter2@a", "percent-encoded"),
            ("store://me:12?hunter2=@a", "percent-encoded"),
            ("store://me:hunter2", "nor a URL"),
            ("hunter2://a", "not in a form"),
            (r#"{"type": "jdbc"}"#, "`jdbc`, not `someStore`"),
            (r#"{"password": ["hunter2"]}"#, "`password` is not text"),
            (r#"{"password": hunter2}"#, "not valid JSON"),
            (r#"{"password": "hunter2"}"#, "`hostName` is missing"),
        ] {
            let error = parse(secret).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
            assert!(!error.contains("hunter2"), "{error}");
        }
    }
}
