//! The connection to ClickHouse: its settings and its errors.

use std::time::Duration;

use bytes::Bytes;
use clickhouse::error::Error as ClientError;
use clickhouse::{Client, RowOwned, RowRead};

use super::secret::Login;
use super::sql::{ident, list, literal};
use crate::model::{Error, Result, causes, printable};
use crate::sink::tls;

pub const TIMEOUT: Duration = Duration::from_secs(60);
/// For statements that read a whole table.
pub const SCAN_TIMEOUT: Duration = Duration::from_secs(3600);
/// Each is compressed by itself.
const BLOCK_BYTES: usize = 1 << 20;

/// What exactness rests on among the settings that a user's profile may change. Every request sets
/// those that the server has.
const SETTINGS: &[(&str, &str)] = &[
    // An insert that has returned is stored, in order, even if it repeats another.
    ("async_insert", "0"),
    ("wait_for_async_insert", "1"),
    ("insert_deduplicate", "0"),
    ("deduplicate_insert", "disable"),
    ("deduplicate_insert_select", "disable"),
    ("max_partitions_per_insert_block", "0"),
    // The server refuses rows whose types are no longer the columns'.
    ("input_format_with_types_use_header", "1"),
    ("input_format_skip_unknown_fields", "0"),
    // A read sees all earlier inserts, also on another replica of ClickHouse Cloud.
    ("select_sequential_consistency", "1"),
    ("use_query_cache", "0"),
    // A read is whole, or fails.
    ("limit", "0"),
    ("offset", "0"),
    ("page", "0"),
    ("filter", ""),
    ("additional_result_filter", ""),
    ("additional_table_filters", "{}"),
    ("read_overflow_mode", "throw"),
    ("result_overflow_mode", "throw"),
    ("timeout_overflow_mode", "throw"),
    ("group_by_overflow_mode", "throw"),
    ("sort_overflow_mode", "throw"),
    // FINAL applies only where asked for, and shows a row that is left behind in another partition.
    ("final", "0"),
    ("do_not_merge_across_partitions_select_final", "1"),
    ("use_skip_indexes_if_final", "0"),
    ("apply_deleted_mask", "1"),
];

/// Codes of ClickHouse's `ErrorCodes.cpp` that no retry will change, with their remedies. Any other
/// may pass: a limit, a timeout, a read-only table, or one that was dropped or altered just now.
const DEFINITE: &[(&[u16], Option<&str>)] = &[
    (
        &[192, 193, 194, 195, 516, 720],
        Some("correct the user and password in the secret"),
    ),
    (
        &[164, 291, 497],
        Some("grant the user CREATE TABLE, ALTER ADD COLUMN, INSERT and SELECT on the database"),
    ),
    (
        &[277, 452, 472],
        Some("let the user's profile change this setting"),
    ),
    (
        &[469],
        Some("drop the constraint, or filter out the rows that break it"),
    ),
    (&[774], Some("reset the table's `table_readonly` setting")),
    // A statement or a type is refused.
    (
        &[
            1, 15, 36, 42, 43, 44, 46, 48, 50, 53, 56, 62, 80, 115, 169, 181, 344,
        ],
        None,
    ),
    // A value is refused, by an expression of the table or of a view on it.
    (
        &[
            6, 12, 25, 26, 27, 38, 41, 69, 70, 72, 128, 131, 153, 321, 349, 376, 395, 407, 467,
            675, 676,
        ],
        None,
    ),
];

pub struct Server {
    client: Client,
    address: String,
    pub database: String,
}

impl Server {
    pub async fn connect(login: Login) -> Result<Self> {
        // The client panics without them, even for plain HTTP.
        if rustls_native_certs::load_native_certs().certs.is_empty() {
            return Err(
                Error::definite("this system has no certificate authorities")
                    .remedy("install the ca-certificates package, or set SSL_CERT_FILE"),
            );
        }
        let mut client = Client::default()
            .with_url(&login.address)
            .with_product_info("graphtap", env!("CARGO_PKG_VERSION"))
            .with_setting("limit", "0")
            .with_setting("offset", "0");
        if let Some(user) = login.user {
            client = client.with_user(user);
        }
        if let Some(password) = login.password {
            client = client.with_password(password);
        }
        let mut server = Self {
            client,
            address: login.address,
            database: login.database,
        };
        let names = list(SETTINGS.iter().map(|(name, _)| literal(name)));
        let known = format!("SELECT groupArray(name) FROM system.settings WHERE name IN ({names})");
        let known = server.fetch::<Vec<String>>(TIMEOUT, &known).await?.concat();
        for &(name, value) in SETTINGS {
            if known.iter().any(|known| known == name) {
                server.client.set_setting(name, value);
            }
        }
        Ok(server)
    }

    pub fn qualify(&self, table: &str) -> String {
        format!("{}.{}", ident(&self.database), ident(table))
    }

    pub async fn execute(&self, limit: Duration, sql: &str) -> Result<()> {
        self.within(limit, self.client.query_raw(sql).execute())
            .await
    }

    pub async fn fetch<T: RowOwned + RowRead>(&self, limit: Duration, sql: &str) -> Result<Vec<T>> {
        self.within(limit, self.client.query_raw(sql).fetch_all())
            .await
    }

    /// Streams a result of any size.
    pub async fn for_each<T: RowOwned + RowRead>(
        &self,
        sql: &str,
        mut take: impl FnMut(T) -> Result<()>,
    ) -> Result<()> {
        let query = async { self.client.query_raw(sql).fetch::<T>() };
        let mut rows = self.within(TIMEOUT, query).await?;
        while let Some(row) = self.within(SCAN_TIMEOUT, rows.next()).await? {
            take(row)?;
        }
        Ok(())
    }

    pub async fn insert(
        &self,
        statement: &str,
        data: impl IntoIterator<Item = Bytes>,
    ) -> Result<()> {
        let mut insert = self.client.insert_formatted_with(statement);
        let sent = async move {
            for mut bytes in data {
                while !bytes.is_empty() {
                    insert
                        .send(bytes.split_to(bytes.len().min(BLOCK_BYTES)))
                        .await?;
                }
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

fn classify(error: &ClientError) -> Error {
    let reply = match error {
        ClientError::BadResponse(reply) => reply,
        ClientError::Network(cause) if tls::is_refusal(&**cause) => {
            return Error::definite(causes(error)).remedy(
                "give the server's HTTPS port; for a private authority, set SSL_CERT_FILE",
            );
        }
        ClientError::Network(_)
        | ClientError::TimedOut
        | ClientError::Decompression(_)
        | ClientError::NotEnoughData => return Error::transient(causes(error)),
        _ => return Error::definite(causes(error)),
    };
    let message: String = printable(reply).chars().take(500).collect();
    // The client has no field for the code, with which every reply of ClickHouse's starts.
    let code = reply.strip_prefix("Code: ").unwrap_or_default();
    let code = code
        .split(['.', ','])
        .next()
        .and_then(|code| code.parse().ok());
    match DEFINITE
        .iter()
        .find(|(codes, _)| code.is_some_and(|code| codes.contains(&code)))
    {
        Some((_, Some(remedy))) => Error::definite(message).remedy(*remedy),
        Some((_, None)) => Error::definite(message),
        None => Error::transient(message),
    }
}
