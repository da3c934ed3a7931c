//! The `webhook` sink: changes as JSON in POST requests, one at a time and in order.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use chrono::{DateTime, Utc};
use hmac::{Hmac, KeyInit, Mac};
use reqwest::header::{CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue, RETRY_AFTER};
use reqwest::{Client, Response, StatusCode, Url, redirect};
use serde::Deserialize;
use sha2::Sha256;
use tokio::time::Instant;

use super::json::JsonEncoder;
use super::{Bookmark, Capabilities, Context, Feed, Flush, Sink, Stage};
use crate::checkpoint::{Checkpoint, Incarnation};
use crate::model::{Change, Error, Result, causes, digest};
use crate::pipeline::{Envelope, Secret, WebhookOptions};
use crate::retry::Backoff;

const TIMEOUT: Duration = Duration::from_secs(30);
/// Resuming from the checkpoint repeats requests, so a flaky endpoint would never get through a
/// backlog. A request is therefore retried in place for this long before the sink fails.
const PATIENCE: Duration = Duration::from_secs(5);
/// The same for an endpoint that says when to come back.
const PACED_PATIENCE: Duration = Duration::from_secs(120);
/// Bounds what a crash repeats.
const REQUESTS_PER_COMMIT: u64 = 100;

pub struct WebhookSink {
    bookmark: Bookmark,
    options: WebhookOptions,
    client: Client,
    url: Url,
    signer: Option<Hmac<Sha256>>,
    /// Since the checkpoint was last stored.
    requests: u64,
}

impl WebhookSink {
    pub fn new(
        context: &Context,
        name: &str,
        options: &WebhookOptions,
        secret: Option<&Secret>,
    ) -> Result<Self> {
        let signer = options.signing_secret_name.as_deref();
        let signer = signer.map(|name| self::signer(&context.secrets.get(name)?));
        let client = Client::builder()
            .user_agent(concat!("graphtap/", env!("CARGO_PKG_VERSION")))
            .default_headers(headers(options, secret)?)
            .redirect(redirect::Policy::none())
            .timeout(TIMEOUT)
            .build();
        Ok(Self {
            bookmark: Bookmark::new(context, format!("webhook {name}")),
            options: options.clone(),
            client: client.map_err(|error| Error::definite(causes(&error)))?,
            url: Url::parse(&options.url).map_err(|_| Error::invalid("`url` is not a URL"))?,
            signer: signer.transpose()?,
            requests: 0,
        })
    }

    fn rows_per_request(&self) -> usize {
        if self.options.one_row_per_request {
            1
        } else {
            self.options.batch_size.max(1)
        }
    }

    /// A request's `webhook-id` and body.
    fn request(
        &self,
        feed: &Feed,
        encoder: &JsonEncoder,
        changes: &[Change],
    ) -> Result<(String, Bytes)> {
        let single = self.options.one_row_per_request;
        let mut ids = Vec::with_capacity(changes.len());
        let mut body = Vec::new();
        for change in changes {
            if !single {
                body.push(if ids.is_empty() { b'[' } else { b',' });
            }
            let mut id = String::new();
            change.write_event_id(&feed.id, &mut id);
            encoder.encode_with_id(change, &id, &mut body)?;
            if self.options.encoding.envelope == Envelope::Row {
                // A request has no header per row, so the id joins the row's object.
                body.pop();
                body.extend_from_slice(format!(r#","_gs_event_id":"{id}"}}"#).as_bytes());
            }
            ids.push(id);
        }
        if single {
            return Ok((ids.concat(), body.into()));
        }
        body.push(b']');
        Ok((digest(ids, 32), body.into()))
    }

    async fn deliver(&self, feed: &Feed, id: &str, body: Bytes) -> Result<()> {
        let (mut failing_since, mut backoff) = (None, Backoff::default());
        loop {
            let Err(error) = self.post(id, body.clone()).await else {
                return Ok(());
            };
            // The rest of a URL may be a secret.
            let error = error.at(self.url.origin().ascii_serialization());
            let error = error.in_sink(&feed.sink);
            if !error.is_transient() {
                return Err(error);
            }
            let wait = backoff.after(&error);
            let patience = error.retry_after.map_or(PATIENCE, |_| PACED_PATIENCE);
            if failing_since.get_or_insert_with(Instant::now).elapsed() + wait > patience {
                return Err(error);
            }

            tokio::time::sleep(wait).await;
        }
    }

    async fn post(&self, id: &str, body: Bytes) -> Result<()> {
        let now = Utc::now().timestamp();
        let mut request = self.client.post(self.url.clone());
        request = request
            .header("webhook-id", id)
            .header("webhook-timestamp", now);
        if let Some(signer) = &self.signer {
            request = request.header("webhook-signature", sign(signer, id, now, &body));
        }
        let sent = request.body(body).send().await;
        let mut response = sent.map_err(|error| Error::transient(causes(&error.without_url())))?;
        if !response.status().is_success() {
            return Err(refusal(&response));
        }
        // A connection is reused only once its reply has been read.
        while let Ok(Some(_)) = response.chunk().await {}
        Ok(())
    }
}

/// Leaves out the reply's body, which may echo the request's credentials.
fn refusal(response: &Response) -> Error {
    let status = response.status();
    let message = format!("the endpoint answered {status}");
    if status.is_redirection() {
        return Error::definite(message)
            .remedy("graphtap follows no redirects: set `url` to the final address");
    }
    let mut error = match status {
        StatusCode::PAYLOAD_TOO_LARGE => {
            Error::definite(message).remedy("lower `batch_size`, or raise the endpoint's limit")
        }
        StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
            Error::transient(message).remedy("check the sink's `headers` and secrets")
        }
        _ => Error::transient(message),
    };
    let asked = response
        .headers()
        .get(RETRY_AFTER)
        .and_then(|value| value.to_str().ok());
    error.retry_after = asked.and_then(|asked| retry_after(asked, Utc::now()));
    error
}

/// Seconds, or an HTTP date.
fn retry_after(header: &str, now: DateTime<Utc>) -> Option<Duration> {
    match header.parse() {
        Ok(seconds) => Some(Duration::from_secs(seconds)),
        Err(_) => (DateTime::parse_from_rfc2822(header).ok()?.to_utc() - now)
            .to_std()
            .ok(),
    }
}

fn headers(options: &WebhookOptions, secret: Option<&Secret>) -> Result<HeaderMap> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct HttpAuth {
        secret_key: String,
        secret_value: String,
    }
    let unusable = || {
        Error::definite("the secret is not an HTTP header").remedy(
            r#"write it as {"type": "httpauth", "secretKey": "Authorization", "secretValue": "…"}"#,
        )
    };
    let auth = secret.map(|secret| serde_json::from_str::<HttpAuth>(secret.expose()));
    let auth = auth.transpose().map_err(|_| unusable())?;
    let auth = auth
        .iter()
        .map(|auth| (&auth.secret_key, &auth.secret_value));
    let mut headers = HeaderMap::new();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    for (name, value) in options.headers.iter().chain(auth) {
        let mut value = HeaderValue::try_from(value).map_err(|_| unusable())?;
        value.set_sensitive(true);
        let name = HeaderName::try_from(name).map_err(|_| unusable())?;
        headers
            .try_insert(name, value)
            .map_err(|_| Error::invalid("there are too many `headers`"))?;
    }
    Ok(headers)
}

fn signer(secret: &Secret) -> Result<Hmac<Sha256>> {
    let key = STANDARD
        .decode(secret.expose().trim_start_matches("whsec_"))
        .ok();
    let signer = key
        .filter(|key| !key.is_empty())
        .and_then(|key| Hmac::new_from_slice(&key).ok());
    signer.ok_or_else(|| {
        Error::definite("the signing secret is not `whsec_` and base64")
            .remedy("make one with: echo whsec_$(openssl rand -base64 32)")
    })
}

fn sign(signer: &Hmac<Sha256>, id: &str, timestamp: i64, body: &[u8]) -> String {
    let signer = signer
        .clone()
        .chain_update(format!("{id}.{timestamp}."))
        .chain_update(body);
    format!("v1,{}", STANDARD.encode(signer.finalize().into_bytes()))
}

#[async_trait]
impl Sink for WebhookSink {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            commit_every: Some(self.rows_per_request() as u64 * REQUESTS_PER_COMMIT),
            ..Capabilities::default()
        }
    }

    async fn check(&mut self, _feeds: &[Arc<Feed>]) -> Vec<Error> {
        Vec::new()
    }

    async fn checkpoint(&mut self) -> Result<Option<Checkpoint>> {
        self.bookmark.read().await
    }

    async fn claim(&mut self) -> Result<Option<Checkpoint>> {
        self.bookmark.read().await
    }

    async fn prepare(&mut self, _feed: &Arc<Feed>) -> Result<Incarnation> {
        Ok(Incarnation::default())
    }

    async fn write(&mut self, feed: &Arc<Feed>, _stage: Stage, changes: Vec<Change>) -> Result<()> {
        let encoder = JsonEncoder::new(feed, self.options.encoding, true);
        for batch in changes.chunks(self.rows_per_request()) {
            let (id, body) = self.request(feed, &encoder, batch)?;
            self.deliver(feed, &id, body).await?;
            self.requests += 1;
        }
        Ok(())
    }

    async fn commit(&mut self, checkpoint: &Checkpoint, flush: Flush) -> Result<bool> {
        let flush = if self.requests < REQUESTS_PER_COMMIT {
            flush
        } else {
            Flush::Durable
        };
        let stored = self.bookmark.commit(checkpoint, flush).await?;
        if stored {
            self.requests = 0;
        }
        Ok(stored)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_is_seconds_or_a_date() {
        let now = "2026-01-01T00:00:00Z".parse().unwrap();
        let seconds = |header| retry_after(header, now).map(|wait| wait.as_secs());
        assert_eq!(seconds("7"), Some(7));
        assert_eq!(seconds("Thu, 01 Jan 2026 00:01:30 GMT"), Some(90));
        assert_eq!(seconds("Wed, 31 Dec 2025 00:00:00 GMT"), None);
        assert_eq!(seconds("soon"), None);
    }
}
