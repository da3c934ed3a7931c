use std::collections::BTreeMap;
use std::num::NonZeroU32;

use reqwest::header::{HeaderName, HeaderValue};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::config::{Node, Problem};
use crate::sink::encoding::{Encoding, Envelope, JsonValues};
use crate::sink::{AnyOptions, Preset, SinkOptions, TargetQuestion};

pub const PRESET: Preset = Preset {
    name: "webhook",
    label: "A webhook",
    target: TargetQuestion::Url("URL:"),
    // Flat rows of several entities at one URL could not be told apart.
    keys: &[("url", "{target}"), ("envelope", "debezium")],
    secret_name: |_| None,
    secret_example: r#"{"type":"httpauth","secretKey":"Authorization","secretValue":"Bearer TOKEN"}"#,
};

#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
pub struct WebhookOptions {
    #[schemars(extend("writeOnly" = true))]
    pub url: String,
    /// The secret that signs requests by the Standard Webhooks convention.
    pub signing_secret_name: Option<String>,
    #[serde(default)]
    #[schemars(with = "Option<BTreeMap<String, serde_json::Value>>", extend("writeOnly" = true))]
    pub headers: BTreeMap<String, String>,
    /// Send one object per request, not an array.
    one_row_per_request: Option<bool>,
    /// The most rows in one request. The default is 100.
    batch_size: Option<NonZeroU32>,
    envelope: Option<Envelope>,
    json_values: Option<JsonValues>,
    /// Must be 0: flat rows.
    payload_version: Option<u32>,
    /// No effect: changes are sent at once.
    batch_flush_interval: Option<String>,
}

impl WebhookOptions {
    pub fn one_row_per_request(&self) -> bool {
        self.one_row_per_request.unwrap_or(false)
    }

    pub fn rows_per_request(&self) -> usize {
        match self.one_row_per_request() {
            true => 1,
            false => self.batch_size.map_or(100, |rows| rows.get() as usize),
        }
    }

    pub fn encoding(&self) -> Encoding {
        Encoding::new(self.envelope, self.json_values)
    }
}

impl SinkOptions for WebhookOptions {
    fn check(&mut self, node: &Node) -> Result<(), Problem> {
        if self.payload_version.is_some_and(|version| version != 0) {
            return node.refuse(
                "payload_version",
                "graphtap supports only `payload_version: 0`",
                "remove the key for flat rows, or use `envelope: debezium`",
            );
        }
        if !url::Url::parse(&self.url).is_ok_and(|url| matches!(url.scheme(), "http" | "https")) {
            let remedy = "start it with http:// or https://";
            return node.refuse("url", "`url` is not a URL", remedy);
        }
        for header in node.get("headers").map_or(Ok(&[][..]), Node::entries)? {
            let value: String = header.value.decode()?;
            if HeaderName::try_from(&header.key).is_err() || HeaderValue::try_from(value).is_err() {
                return Err(Problem::new("this is not a valid HTTP header")
                    .remedy("a name has no spaces, and a value no line breaks")
                    .at(header.place));
            }
        }
        node.check_secret_name("signing_secret_name", self.signing_secret_name.as_deref())
    }

    fn fingerprint(&self) -> String {
        self.encoding().fingerprint()
    }

    fn shares_destination(&self, _other: &AnyOptions) -> bool {
        false
    }
}
