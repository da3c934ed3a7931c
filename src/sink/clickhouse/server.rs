//! The connection to ClickHouse: its address, its errors, and quoting.

use std::time::Duration;

use bytes::Bytes;
use clickhouse::error::Error as ClientError;
use clickhouse::{Client, RowOwned, RowRead};
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use url::Url;

use crate::config::Secret;
use crate::model::{Error, Result, causes, printable};

const TIMEOUT: Duration = Duration::from_secs(60);
/// For statements that read a whole table.
pub const SCAN_TIMEOUT: Duration = Duration::from_secs(3600);
/// Each is compressed by itself.
const BLOCK_BYTES: usize = 1 << 20;

#[derive(Clone)]
pub struct Server {
    client: Client,
    /// Holds no secret.
    address: String,
    pub database: String,
}

#[derive(Deserialize, Default)]
#[serde(rename_all = "camelCase")]
struct Login {
    url: String,
    username: Option<String>,
    password: Option<String>,
    database_name: Option<String>,
}

impl Server {
    /// The secret is a URL, or Goldsky's JSON.
    pub fn new(secret: &Secret) -> Result<Self> {
        let (url, login) = parse(secret.expose()).ok_or_else(|| {
            Error::definite("the secret is not the address of a ClickHouse server").remedy(
                "write it as http://USER:PASSWORD@HOST:8123/DATABASE, or as JSON with `url`, \
                 `username`, `password` and `databaseName`",
            )
        })?;
        // The client panics without them, even for plain HTTP.
        if rustls_native_certs::load_native_certs().certs.is_empty() {
            return Err(
                Error::definite("this system has no certificate authorities")
                    .remedy("install the ca-certificates package, or set SSL_CERT_FILE"),
            );
        }
        let mut client = Client::default()
            .with_url(&url)
            .with_product_info("graphtap", env!("CARGO_PKG_VERSION"));
        if let Some(user) = login.username {
            client = client.with_user(user);
        }
        if let Some(password) = login.password {
            client = client.with_password(password);
        }
        Ok(Self {
            // An insert that has returned must be stored, in order, even if it repeats another.
            client: client
                .with_setting("async_insert", "0")
                .with_setting("insert_deduplicate", "0"),
            address: url,
            database: login.database_name.unwrap_or_else(|| "default".into()),
        })
    }

    pub fn qualify(&self, table: &str) -> String {
        format!("{}.{}", ident(&self.database), ident(table))
    }

    pub async fn execute(&self, sql: &str) -> Result<()> {
        self.execute_within(TIMEOUT, sql).await
    }

    pub async fn execute_within(&self, limit: Duration, sql: &str) -> Result<()> {
        self.within(limit, self.client.query_raw(sql).execute())
            .await
    }

    pub async fn fetch<T: RowOwned + RowRead>(&self, sql: &str) -> Result<Vec<T>> {
        self.fetch_within(TIMEOUT, sql).await
    }

    pub async fn fetch_within<T: RowOwned + RowRead>(
        &self,
        limit: Duration,
        sql: &str,
    ) -> Result<Vec<T>> {
        self.within(limit, self.client.query_raw(sql).fetch_all())
            .await
    }

    /// Streams a result of any size.
    pub async fn for_each<T: RowOwned + RowRead>(
        &self,
        sql: &str,
        mut take: impl FnMut(T) -> Result<()>,
    ) -> Result<()> {
        let mut rows = self
            .within(TIMEOUT, async { self.client.query_raw(sql).fetch::<T>() })
            .await?;
        while let Some(row) = self.within(SCAN_TIMEOUT, rows.next()).await? {
            take(row)?;
        }
        Ok(())
    }

    pub async fn insert(&self, statement: &str, mut rows: Bytes) -> Result<()> {
        let mut insert = self.client.insert_formatted_with(statement);
        let sent = async move {
            while !rows.is_empty() {
                insert
                    .send(rows.split_to(rows.len().min(BLOCK_BYTES)))
                    .await?;
            }
            insert.end().await
        };
        self.within(TIMEOUT, sent).await
    }

    async fn within<T>(
        &self,
        limit: Duration,
        call: impl Future<Output = Result<T, ClientError>>,
    ) -> Result<T> {
        let result = tokio::time::timeout(limit, call)
            .await
            .unwrap_or(Err(ClientError::TimedOut));
        result.map_err(|error| classify(&error).at(format_args!("ClickHouse at {}", self.address)))
    }
}

/// The server's HTTP address, and the rest of what the secret says.
fn parse(secret: &str) -> Option<(String, Login)> {
    let mut login = if secret.starts_with('{') {
        serde_json::from_str(secret).ok()?
    } else {
        Login {
            url: secret.into(),
            ..Login::default()
        }
    };
    let url = Url::parse(login.url.trim_start_matches("jdbc:")).ok()?;
    let ssl = url
        .query_pairs()
        .any(|(key, value)| matches!(&*key, "ssl" | "secure") && value == "true");
    let (scheme, usual_port) = match url.scheme() {
        "http" if !ssl => ("http", 80),
        "http" | "https" => ("https", 443),
        "clickhouse" if ssl => ("https", 8443),
        "clickhouse" => ("http", 8123),
        _ => return None,
    };
    for (field, in_url) in [
        (&mut login.username, url.username()),
        (&mut login.password, url.password().unwrap_or_default()),
        (&mut login.database_name, url.path().trim_matches('/')),
    ] {
        let in_url = percent_decode_str(in_url).decode_utf8().ok()?.into_owned();
        *field = field
            .take()
            .into_iter()
            .chain([in_url])
            .find(|value| !value.is_empty());
    }
    // Only a password with a bare `/`, `?` or `#` puts an `@` there.
    let rest = &url[url::Position::BeforePath..];
    let address = format!(
        "{scheme}://{}:{}",
        url.host()?,
        url.port().unwrap_or(usual_port)
    );
    (!rest.contains('@')).then_some((address, login))
}

fn classify(error: &ClientError) -> Error {
    let reply = match error {
        ClientError::BadResponse(reply) => reply,
        ClientError::Network(_)
        | ClientError::TimedOut
        | ClientError::Decompression(_)
        | ClientError::NotEnoughData => {
            return Error::transient(causes(error));
        }
        _ => return Error::definite(causes(error)),
    };
    let message: String = printable(reply).chars().take(500).collect();
    let code = reply
        .strip_prefix("Code: ")
        .and_then(|rest| rest.split('.').next()?.parse().ok());
    match code {
        Some(192..=195 | 516) => {
            Error::definite(message).remedy("correct the user and password in the secret")
        }
        Some(164 | 291 | 452 | 497) => Error::definite(message).remedy(
            "grant the user CREATE TABLE, ALTER ADD COLUMN, INSERT and SELECT on the database",
        ),
        // The statement, a type or a value is refused, and would be again.
        Some(
            6
            | 15
            | 27
            | 33
            | 36
            | 42..=44
            | 46..=50
            | 53
            | 62
            | 69
            | 70
            | 115
            | 169
            | 349
            | 395
            | 469,
        ) => Error::definite(message),
        _ => Error::transient(message),
    }
}

fn quote(text: &str, mark: char) -> String {
    format!(
        "{mark}{}{mark}",
        text.replace('\\', r"\\")
            .replace(mark, &format!("\\{mark}"))
    )
}

pub fn ident(name: &str) -> String {
    quote(name, '`')
}

pub fn literal(text: &str) -> String {
    quote(text, '\'')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_a_url_or_goldskys_json() {
        let (address, login) = parse("http://me:p%40ss@h:8123/db").unwrap();
        assert_eq!(address, "http://h:8123");
        assert_eq!(login.password.unwrap(), "p@ss");
        assert_eq!(login.database_name.unwrap(), "db");

        let json = r#"{"type": "clickHouse", "url": "clickhouse://h?ssl=true", "username": "me"}"#;
        let (address, login) = parse(json).unwrap();
        assert_eq!(address, "https://h:8443");
        assert_eq!(login.username.unwrap(), "me");
        assert_eq!(login.database_name, None);

        assert!(parse("postgres://h/db").is_none());
        assert!(parse("http://me:12/34@h/db").is_none());
    }
}
