//! A bucket of S3, or of Google Cloud Storage, which has the same protocol for HMAC keys.

use std::fs::File;
use std::io::Seek;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt};
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Key};
use object_store::buffered::BufWriter;
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt, RetryConfig};
use serde::Deserialize;
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::sync::Mutex;
use url::Url;

use super::disk::io_error;
use super::s3_errors::{failed, field};
use crate::config::{Credentials, Secret, SecretUrl};
use crate::model::{Error, Result, causes, printable};
use crate::sink::aws::{self, is_name};
use crate::sink::endpoint::web_url;

/// The smallest that S3 takes.
const PART_BYTES: usize = 5 << 20;
const SMALL_BYTES: u64 = 1 << 20;
const GOOGLE: &str = "https://storage.googleapis.com";

pub struct Bucket {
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

impl Credentials for Login {
    const TYPE: &str = "s3";
    const REMEDY: &str = "write it as https://KEY:SECRET@ENDPOINT?region=REGION, or as JSON with \
        `accessKeyId`, `secretAccessKey`, `region` and, for a store other than AWS, `endpoint`";

    fn url_fields(url: &SecretUrl) -> Option<Vec<(&'static str, String)>> {
        let endpoint = url.address();
        matches!(&*url.scheme, "http" | "https").then(|| {
            vec![
                ("accessKeyId", url.user.clone()),
                ("secretAccessKey", url.password.clone()),
                ("endpoint", endpoint.trim_end_matches('/').into()),
            ]
        })
    }
}

/// The scheme and the bucket of a path that has them.
pub fn bucket_of(path: &str) -> Option<(&str, &str)> {
    let (scheme, rest) = path.split_once("://")?;
    Some((scheme, rest.split('/').next()?))
}

impl Bucket {
    pub fn new((scheme, name): (&str, &str), secret: Option<&Secret>) -> Result<Self> {
        let builder = match (secret, scheme) {
            (Some(secret), _) => from_secret(secret, scheme, name)?,
            // AWS's variables are not for Google to see.
            (None, "gs") => {
                return Err(
                    Error::definite("there are no credentials for Google Cloud Storage").remedy(
                        "give the sink a `secret_name` whose value is a service account's HMAC key",
                    ),
                );
            }
            (None, _) => aws::from_environment("S3")?,
        };
        // S3 fails a request now and then by design, and one failure would repeat many files.
        let retry = RetryConfig {
            max_retries: 3,
            retry_timeout: Duration::from_secs(10),
            ..RetryConfig::default()
        };
        // Only an endpoint that says http:// is ever reached without TLS.
        let endpoint = builder.get_config_value(&Key::Endpoint);
        let builder = match endpoint.is_some_and(|url| url.starts_with("http://")) {
            true => builder.with_allow_http(true),
            false => builder,
        };
        let store = builder.with_bucket_name(name).with_retry(retry).build();
        Ok(Self {
            store: Arc::new(store.map_err(|error| Error::definite(causes(&error)))?),
            large_upload: Mutex::new(()),
        })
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
            // Any other 404 is no proof that the file is missing.
            Err(error) if field(&error, "Code") == Some("NoSuchKey") => Ok(None),
            Err(error) => Err(failed(path, &error)),
        }
    }

    /// Adds each object's key from `folder` on, and its size.
    pub async fn list<T: Extend<(String, u64)>>(&self, folder: &str, mut files: T) -> Result<T> {
        let prefix = key(folder)?;
        let mut objects = self
            .store
            .list(Some(&prefix))
            .map_err(|error| failed(folder, &error));
        while let Some(object) = objects.try_next().await? {
            let path = object.location.as_ref().strip_prefix(prefix.as_ref());
            files.extend(path.map(|path| (path.trim_start_matches('/').into(), object.size)));
        }
        Ok(files)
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

fn key(path: &str) -> Result<Path> {
    let key = path.splitn(4, '/').nth(3).unwrap_or_default();
    Path::parse(key).map_err(|error| Error::definite(printable(&error.to_string())))
}

/// Its keys are the only credentials used: with them the client asks no metadata service.
fn from_secret(secret: &Secret, scheme: &str, bucket: &str) -> Result<AmazonS3Builder> {
    if scheme == "gs" && secret.expose().contains("\"service_account\"") {
        return Err(Error::definite("the secret is a service account's key file, not an HMAC key")
            .remedy("run `gcloud storage hmac create ACCOUNT`, and give its `accessKeyId` and `secretAccessKey` as JSON"));
    }
    let mut login = Login::parse(secret)?;
    if scheme == "gs" {
        login.endpoint.get_or_insert_with(|| GOOGLE.into());
        login.region.get_or_insert_with(|| "auto".into());
    }
    if let Some(name) = login.unusable_field() {
        let cause = format!("the secret cannot be used: its `{name}` is not valid");
        return Err(Error::definite(cause).remedy(Login::REMEDY));
    }
    // Some stores show their URL with the bucket, which the client adds.
    if let Some(endpoint) = login.endpoint.as_mut().filter(|_| !secret.is_json())
        && Url::parse(endpoint).is_ok_and(|url| url.path() == format!("/{bucket}"))
    {
        endpoint.truncate(endpoint.len().saturating_sub(bucket.len() + 1));
    }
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
    Ok(given.fold(AmazonS3Builder::new(), |builder, (key, value)| {
        builder.with_config(key, value)
    }))
}

impl Login {
    /// The client panics on what cannot go in a URL or a header.
    fn unusable_field(&self) -> Option<&'static str> {
        let is_token = |text: &String| text.chars().all(|c| c.is_ascii_graphic());
        let is_endpoint = |text: &String| {
            web_url(text).is_some() && is_token(text) && !text.contains(['@', '?', '#'])
        };
        let usable = [
            ("accessKeyId", is_token(&self.access_key_id)),
            ("sessionToken", self.session_token.iter().all(is_token)),
            ("endpoint", self.endpoint.iter().all(is_endpoint)),
            ("region", self.region.as_deref().is_none_or(is_name)),
        ];
        usable
            .into_iter()
            .find_map(|(name, usable)| (!usable).then_some(name))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_gs_path_leads_to_google() {
        let secret = Secret::new(r#"{"accessKeyId": "GOOG1", "secretAccessKey": "key"}"#);
        let endpoint = |scheme| {
            let builder = from_secret(&secret, scheme, "lake").unwrap();
            builder.get_config_value(&Key::Endpoint)
        };
        assert_eq!(endpoint("gs").unwrap(), "https://storage.googleapis.com");
        assert_eq!(endpoint("s3"), None);
    }
}
