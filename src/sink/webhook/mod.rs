//! The `webhook` sink: changes as JSON in POST requests, one at a time and in order.

mod options;
mod reply;

use std::time::Duration;

use async_trait::async_trait;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use hmac::{Hmac, KeyInit, Mac};
use reqwest::header::{CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue};
use reqwest::{Client, Url, redirect};
use serde::Deserialize;
use sha2::Sha256;

use self::options::WebhookOptions;
use self::reply::Mask;
use super::encoding::Encoding;
use super::protocol::events::{self, Event, Limits, SendError, Transport};
use super::{Context, Destination, Feed, OptionsFormat, SecretKey, Sink, SinkType};
use crate::config::{Credentials, Secret};
use crate::model::{Error, Result, causes, digest};

const TIMEOUT: Duration = Duration::from_secs(30);

pub static TYPE: SinkType = SinkType {
    name: "webhook",
    options: OptionsFormat::of::<WebhookOptions>(),
    secret: SecretKey::Optional("An `httpauth` secret, sent as a header."),
    presets: &[options::PRESET],
    capabilities: |destination| {
        destination
            .options()
            .map(limits)
            .unwrap_or_default()
            .capabilities()
    },
    connect: |destination, context| Box::pin(async { connect(destination, context) }),
};

struct Webhook {
    options: WebhookOptions,
    client: Client,
    url: Url,
    signer: Option<Hmac<Sha256>>,
    mask: Mask,
}

fn limits(options: &WebhookOptions) -> Limits {
    Limits {
        events: options.rows_per_request(),
        ..Limits::default()
    }
}

fn connect(destination: &Destination, context: &Context) -> Result<Box<dyn Sink>> {
    let (name, options) = (&destination.name, destination.options::<WebhookOptions>()?);
    let url = Url::parse(&options.url).map_err(|_| Error::invalid("`url` is not a URL"))?;
    let key = options.signing_secret_name.as_deref();
    let key = key.map(|name| context.secrets.get(name)).transpose()?;
    let mut headers = headers(options, destination.secret.as_ref())?;
    let values = headers
        .values()
        .filter_map(|value| std::str::from_utf8(value.as_bytes()).ok());
    let mask = Mask::new(&url, values.chain(key.iter().map(Secret::expose)));
    headers
        .entry(CONTENT_TYPE)
        .or_insert(HeaderValue::from_static("application/json"));
    let client = Client::builder()
        .user_agent(concat!("graphtap/", env!("CARGO_PKG_VERSION")))
        .default_headers(headers)
        .redirect(redirect::Policy::none())
        .timeout(TIMEOUT)
        .build();
    let webhook = Webhook {
        options: options.clone(),
        client: client.map_err(|error| Error::definite(causes(&error)))?,
        url,
        signer: key.as_ref().map(signer).transpose()?,
        mask,
    };
    Ok(events::over(context, &format!("webhook {name}"), webhook))
}

#[async_trait]
impl Transport for Webhook {
    fn encoding(&self, _feed: &Feed) -> Result<Encoding> {
        Ok(self.options.encoding())
    }

    fn limits(&self) -> Limits {
        limits(&self.options)
    }

    async fn send(&mut self, events: &[Event<'_>]) -> Result<(), SendError> {
        let (id, body) = match events {
            [event] if self.options.one_row_per_request() => (event.id.clone(), event.json.clone()),
            _ => (
                digest(events.iter().map(|event| &event.id), 32),
                array(events),
            ),
        };
        let now = chrono::Utc::now().timestamp();
        let mut request = self.client.post(self.url.clone());
        request = request
            .header("webhook-id", &id)
            .header("webhook-timestamp", now);
        if let Some(signer) = &self.signer {
            request = request.header("webhook-signature", sign(signer, &id, now, &body));
        }
        // The rest of a URL may be a secret.
        let origin = self.url.origin().ascii_serialization();
        let sent = request.body(body).send().await;
        let mut response =
            sent.map_err(|error| Error::transient(causes(&error.without_url())).at(&origin))?;
        if !response.status().is_success() {
            return Err(reply::refusal(response, &origin, &self.mask).await);
        }
        // A connection is reused only once its reply has been read.
        while let Ok(Some(_)) = response.chunk().await {}
        Ok(())
    }
}

fn array(events: &[Event<'_>]) -> Vec<u8> {
    let mut body = Vec::new();
    for event in events {
        body.push(if body.is_empty() { b'[' } else { b',' });
        body.extend_from_slice(&event.json);
    }
    body.push(b']');
    body
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct HttpAuth {
    secret_key: String,
    secret_value: String,
}

impl Credentials for HttpAuth {
    const TYPE: &str = "httpauth";
    const REMEDY: &str =
        r#"write it as {"type": "httpauth", "secretKey": "Authorization", "secretValue": "…"}"#;
}

fn headers(options: &WebhookOptions, secret: Option<&Secret>) -> Result<HeaderMap> {
    let unusable = || Error::definite("the secret is not an HTTP header").remedy(HttpAuth::REMEDY);
    let auth = secret.map(HttpAuth::parse).transpose()?;
    let auth = auth
        .iter()
        .map(|auth| (&auth.secret_key, &auth.secret_value));
    let mut headers = HeaderMap::new();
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
