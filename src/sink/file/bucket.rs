//! An S3 bucket.

use std::fs::File;
use std::io::Seek;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Key};
use object_store::buffered::BufWriter;
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt, RetryConfig};
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::sync::Mutex;
use url::Url;

use super::store::io_error;
use crate::config::Secret;
use crate::model::{Error, Result, causes, printable};

/// The smallest that S3 takes.
const PART_BYTES: usize = 5 << 20;
const SMALL_BYTES: u64 = 1 << 20;

pub struct Bucket {
    name: String,
    store: Arc<dyn ObjectStore>,
    /// Held by the upload of a large file, whose parts take memory.
    large_upload: Mutex<()>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Login {
    access_key_id: String,
    secret_access_key: String,
    session_token: Option<String>,
    region: Option<String>,
    endpoint: Option<String>,
}

impl Bucket {
    pub fn new(path: &str, secret: Option<&Secret>) -> Result<Self> {
        let builder = match secret {
            Some(secret) => from_secret(secret)?,
            None => from_environment()?,
        };
        // S3 fails a request now and then by design, and one failure would repeat a whole roll.
        let retry = RetryConfig {
            max_retries: 3,
            retry_timeout: Duration::from_secs(10),
            ..RetryConfig::default()
        };
        let store = builder
            .with_bucket_name(split(path).0)
            .with_retry(retry)
            .build();
        Ok(Self {
            name: split(path).0.into(),
            store: Arc::new(store.map_err(|error| Error::definite(causes(&error)))?),
            large_upload: Mutex::new(()),
        })
    }

    pub fn holds(&self, path: &str) -> bool {
        split(path).0 == self.name
    }

    pub async fn check(&self, path: &str) -> Result<()> {
        let first = self.store.list(Some(&key(path)?)).next().await;
        first
            .transpose()
            .map(drop)
            .map_err(|error| failed(path, &error))
    }

    pub async fn get(&self, path: &str) -> Result<Option<Vec<u8>>> {
        let key = key(path)?;
        match async { self.store.get(&key).await?.bytes().await }.await {
            Ok(bytes) => Ok(Some(bytes.into())),
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            Err(error) => Err(failed(path, &error)),
        }
    }

    pub async fn upload(&self, path: &str, mut file: File) -> Result<()> {
        let size = file.stream_position().map_err(io_error)?;
        file.rewind().map_err(io_error)?;
        let _turn = if size > SMALL_BYTES {
            Some(self.large_upload.lock().await)
        } else {
            None
        };
        let mut reader = BufReader::with_capacity(256 << 10, tokio::fs::File::from_std(file));
        let writer = BufWriter::with_capacity(self.store.clone(), key(path)?, PART_BYTES);
        let mut writer = writer.with_max_concurrency(2);
        if let Err(error) = tokio::io::copy_buf(&mut reader, &mut writer).await {
            // The parts are billed until this succeeds, but the first error is the one to report.
            let _ = writer.abort().await;
            return Err(failed(path, &error));
        }
        writer
            .shutdown()
            .await
            .map_err(|error| failed(path, &error))
    }
}

/// The bucket and the key.
fn split(path: &str) -> (&str, &str) {
    let rest = path.split_once("://").map_or(path, |(_, rest)| rest);
    rest.split_once('/').unwrap_or((rest, ""))
}

fn key(path: &str) -> Result<Path> {
    Path::parse(split(path).1).map_err(|error| Error::definite(printable(&error.to_string())))
}

/// Its keys are the only credentials used: with them the client asks no metadata service.
fn from_secret(secret: &Secret) -> Result<AmazonS3Builder> {
    let from_url = || {
        let url = Url::parse(secret.expose()).ok()?;
        let decode = |part| Some(percent_decode_str(part).decode_utf8().ok()?.into_owned());
        let region = url.query_pairs().find(|(name, _)| name == "region");
        Some(Login {
            access_key_id: decode(url.username())?,
            secret_access_key: decode(url.password()?)?,
            session_token: None,
            region: region.map(|(_, region)| region.into_owned()),
            endpoint: Some(url.origin().ascii_serialization()),
        })
    };
    let login = serde_json::from_str(secret.expose()).ok().or_else(from_url);
    let login = login.filter(Login::is_usable).ok_or_else(|| {
        Error::definite("the secret is not an S3 login").remedy(
            "write it as https://KEY:SECRET@ENDPOINT?region=REGION, or as JSON with `accessKeyId`, \
             `secretAccessKey`, `region` and, for a store other than AWS, `endpoint`",
        )
    })?;
    let plain = login
        .endpoint
        .as_ref()
        .is_some_and(|endpoint| endpoint.starts_with("http://"));
    let settings = [
        (Key::AccessKeyId, Some(login.access_key_id)),
        (Key::SecretAccessKey, Some(login.secret_access_key)),
        (Key::Token, login.session_token),
        (Key::Region, login.region),
        (Key::Endpoint, login.endpoint),
    ];
    let given = settings
        .into_iter()
        .filter_map(|(key, value)| Some((key, value?)));
    let builder = AmazonS3Builder::new().with_allow_http(plain);
    Ok(given.fold(builder, |builder, (key, value)| {
        builder.with_config(key, value)
    }))
}

impl Login {
    /// The client panics on what cannot go in a URL or a header.
    fn is_usable(&self) -> bool {
        let is_endpoint = |text: &String| {
            let web = Url::parse(text).is_ok_and(|url| matches!(url.scheme(), "http" | "https"));
            web && !text.contains(['@', '?', '#'])
        };
        let is_region = |text: &String| text.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
        let mut sent = [&self.access_key_id]
            .into_iter()
            .chain(&self.session_token)
            .chain(&self.endpoint);
        sent.all(|text| text.chars().all(|c| c.is_ascii_graphic()))
            && self.endpoint.iter().all(is_endpoint)
            && self.region.iter().all(is_region)
    }
}

/// AWS's variables. An instance's metadata service is asked only if one of them names it.
fn from_environment() -> Result<AmazonS3Builder> {
    let builder = AmazonS3Builder::from_env();
    let ways: [&[Key]; 5] = [
        &[Key::AccessKeyId],
        &[Key::WebIdentityTokenFile, Key::RoleArn],
        &[Key::ContainerCredentialsRelativeUri],
        &[
            Key::ContainerCredentialsFullUri,
            Key::ContainerAuthorizationTokenFile,
        ],
        &[Key::MetadataEndpoint],
    ];
    if ways.iter().any(|keys| {
        keys.iter()
            .all(|key| builder.get_config_value(key).is_some())
    }) {
        return Ok(builder);
    }
    Err(Error::definite("there are no credentials for S3").remedy(
        "give the sink a `secret_name`, or set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
    ))
}

/// Keeps only the code of S3's reply, whose body may echo credentials.
fn failed(path: &str, error: &(dyn std::error::Error + 'static)) -> Error {
    let text = causes(error);
    let code = text
        .split_once("<Code>")
        .and_then(|(_, rest)| rest.split('<').next());
    let error = match code.map(printable) {
        None => Error::transient(text),
        Some(code) => {
            let message = format!("S3 answered {code}");
            match code.as_str() {
                "NoSuchBucket" | "InvalidBucketName" => {
                    Error::definite(message).remedy("create the bucket, or correct `path`")
                }
                "AccessDenied"
                | "InvalidAccessKeyId"
                | "SignatureDoesNotMatch"
                | "InvalidToken" => Error::definite(message).remedy(
                    "the secret's key must be allowed to list, get and put objects under `path`",
                ),
                "PermanentRedirect" | "AuthorizationHeaderMalformed" => {
                    Error::definite(message).remedy("give the bucket's `region` in the secret")
                }
                "KeyTooLongError" => {
                    Error::definite(message).remedy("use fewer `partition_columns`")
                }
                _ => Error::transient(message),
            }
        }
    };
    error.at(printable(path))
}
