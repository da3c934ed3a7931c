//! Where the server is, and how to log in.

use serde::Deserialize;

use crate::config::{Credentials, Secret, SecretUrl};
use crate::model::{Error, Result};

/// The fields of Goldsky's JSON, and the parameters of a URL.
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Fields {
    url: Option<String>,
    #[serde(alias = "user")]
    username: Option<String>,
    password: Option<String>,
    #[serde(alias = "database")]
    database_name: Option<String>,
    ssl: Option<bool>,
    secure: Option<bool>,
}

impl Credentials for Fields {
    const TYPE: &str = "clickHouse";
    const REMEDY: &str = "write it as https://USER:PASSWORD@HOST:8443/DATABASE, whose only \
        parameters are `secure`, `user`, `password` and `database`, or as JSON with `url`, \
        `username`, `password`, `databaseName` and `ssl`";

    /// The rest of the URL is read by [`Login::parse`], so that a parameter may override it.
    fn url_fields(_url: &SecretUrl) -> Option<Vec<(&'static str, String)>> {
        Some(Vec::new())
    }
}

#[derive(PartialEq)]
pub struct Login {
    /// Of the HTTP interface. Holds no secret.
    pub address: String,
    pub user: Option<String>,
    pub password: Option<String>,
    pub database: String,
}

impl Login {
    /// A field of the JSON counts before a parameter of the URL, and that before the URL's own part.
    pub fn parse(secret: &Secret) -> Result<Self> {
        let unusable = |cause: &str| Fields::unusable(cause);
        let (json, url) = if secret.is_json() {
            let mut json = Fields::parse(secret)?;
            let url = json
                .url
                .take()
                .ok_or_else(|| unusable("the key `url` is missing"))?;
            (json, Secret::new(url))
        } else {
            (Fields::default(), secret.clone())
        };
        let query = Fields::parse(&url)?;
        let url = SecretUrl::parse(url.expose()).map_err(|cause| unusable(&cause))?;
        let tls = [json.ssl, json.secure, query.ssl, query.secure].contains(&Some(true));
        let (scheme, usual_port) = match url.scheme.trim_start_matches("clickhouse:") {
            "http" if !tls => ("http", 80),
            "http" | "https" => ("https", 443),
            "clickhouse" if !tls => ("http", 8123),
            "clickhouse" | "clickhouses" => ("https", 8443),
            _ => return Err(unusable("its scheme is not http, https or clickhouse")),
        };
        let Some((host, port)) = url.host().filter(|_| query.url.is_none()) else {
            return Err(unusable("it names several hosts, and graphtap takes one"));
        };

        if matches!(port, Some(9000 | 9440)) && !url.scheme.contains("http") {
            return Err(
                Error::definite("the secret has the port of ClickHouse's native protocol")
                    .remedy("give that of its HTTP interface: 8123, or 8443 with `?secure=1`"),
            );
        }
        let given = |part: String| Some(part).filter(|part| !part.is_empty());
        let database = json
            .database_name
            .or(query.database_name)
            .or(given(url.path));
        Ok(Self {
            address: format!("{scheme}://{host}:{}", port.unwrap_or(usual_port)),
            user: json.username.or(query.username).or(given(url.user)),
            password: json.password.or(query.password).or(given(url.password)),
            database: database.unwrap_or_else(|| "default".into()),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(secret: &str) -> Result<Login> {
        Login::parse(&Secret::new(secret))
    }

    #[test]
    fn every_way_to_ask_for_tls_gets_it() {
        let login = parse("https://me:p%40ss@h:8443/db").unwrap();
        assert_eq!([&login.address, &login.database], ["https://h:8443", "db"]);
        assert_eq!(login.password.as_deref(), Some("p@ss"));
        for secret in [
            "http://me:p%40ss@h:8443/db?secure=1",
            "clickhouse://h?secure&user=me&password=p%40ss&database=db",
            "jdbc:clickhouse:https://me:p%40ss@h:8443/db?ssl=false",
            r#"{"type": "clickHouse", "url": "clickhouse://h/db?ssl=True", "username": "me", "password": "p@ss"}"#,
            r#"{"url": "http://me:p%40ss@h:8443/other", "databaseName": "db", "ssl": true}"#,
        ] {
            assert!(parse(secret).unwrap() == login, "{secret}");
        }
        for secret in [
            "postgres://h/db",
            "http://me:12/34@h/db",
            "http://a,b",
            "clickhouse://h:9000",
        ] {
            assert!(parse(secret).is_err(), "{secret}");
        }
    }
}
