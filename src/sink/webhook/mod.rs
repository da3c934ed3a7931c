//! The `webhook` sink: changes as JSON in POST requests, one at a time and in order.

mod options;
mod payload;
mod signature;

use std::time::Duration;

use async_trait::async_trait;

use self::options::WebhookOptions;
use self::signature::Signer;
use super::endpoint::{self, Endpoint, HttpAuth};
use super::protocol::events::{self, Event, EventFormat, Limits, Ops, SendError, Transport};
use super::{Context, Destination, Feed, OptionsFormat, SecretKey, Sink, SinkType};
use crate::config::{Credentials, Secret};
use crate::model::{Result, digest};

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
    endpoint: Endpoint,
    signer: Option<Signer>,
}

fn limits(options: &WebhookOptions) -> Limits {
    Limits {
        events: options.rows_per_request(),
        ..Limits::default()
    }
}

fn connect(destination: &Destination, context: &Context) -> Result<Box<dyn Sink>> {
    let (name, options) = (&destination.name, destination.options::<WebhookOptions>()?);
    let (url, url_secret_name) = (options.url.as_deref(), options.url_secret_name.as_deref());
    let url = endpoint::url(url, url_secret_name, &context.secrets)?;
    let keys = options.signing_secret_name.as_deref();
    let keys = keys.map(|name| context.secrets.get(name)).transpose()?;
    let secret = destination.secret.as_ref();
    let auth = secret.map(|secret| auth(options, secret)).transpose()?;
    let headers = endpoint::headers_with(&options.headers, auth);
    let webhook = Webhook {
        options: options.clone(),
        endpoint: Endpoint::new(url, &headers, keys.as_ref(), TIMEOUT)?,
        signer: keys.as_ref().map(Signer::new).transpose()?,
    };
    Ok(events::over(context, &format!("webhook {name}"), webhook))
}

fn auth(options: &WebhookOptions, secret: &Secret) -> Result<HttpAuth> {
    if !options.is_goldsky_webhook() || secret.is_json() {
        return HttpAuth::parse(secret);
    }
    Ok(HttpAuth {
        secret_key: "goldsky-webhook-secret".into(),
        secret_value: secret.expose().into(),
    })
}

#[async_trait]
impl Transport for Webhook {
    fn format(&self, feed: &Feed) -> Result<Box<dyn EventFormat>> {
        payload::format(&self.options, feed)
    }

    fn ops(&self, _feed: &Feed) -> Result<Ops> {
        Ok(self.options.ops.clone())
    }

    fn limits(&self) -> Limits {
        limits(&self.options)
    }

    async fn send(&mut self, events: &[Event<'_>]) -> Result<(), SendError> {
        let (id, body) = match events {
            [event] if self.options.one_row_per_request() => (event.id.clone(), event.json.clone()),
            _ => (
                digest(events.iter().map(|event| &event.id), 32),
                endpoint::json_array(events.iter().map(|event| &*event.json)),
            ),
        };
        let now = chrono::Utc::now().timestamp();
        let mut request = (self.endpoint.post())
            .header("webhook-id", &id)
            .header("webhook-timestamp", now);
        if let Some(signer) = &self.signer {
            request = request.header("webhook-signature", signer.sign(&id, now, &body));
        }
        let mut response = self.endpoint.send(request.body(body)).await?;
        // A connection is reused only once its reply has been read.
        while let Ok(Some(_)) = response.chunk().await {}
        Ok(())
    }
}
