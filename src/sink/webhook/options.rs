use std::collections::BTreeMap;
use std::num::NonZeroU32;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::config::{Node, Problem};
use crate::sink::encoding::{Encoding, Envelope, JsonValues};
use crate::sink::protocol::events::Ops;
use crate::sink::{AnyOptions, Preset, SinkOptions, TargetQuestion, endpoint};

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
    pub url: Option<String>,
    /// The secret that holds the URL, in place of `url`.
    pub url_secret_name: Option<String>,
    /// The secret whose keys sign requests by the Standard Webhooks convention.
    pub signing_secret_name: Option<String>,
    #[serde(default)]
    #[schemars(with = "Option<BTreeMap<String, serde_json::Value>>", extend("writeOnly" = true))]
    pub headers: BTreeMap<String, String>,
    /// Send one object per request, not an array.
    one_row_per_request: Option<bool>,
    /// The most rows in one request. The default is 100.
    batch_size: Option<NonZeroU32>,
    /// Only these events are sent. The default is all.
    #[serde(default)]
    pub ops: Ops,
    /// Send one request per row, whose body is the JSON in this column.
    pub body_column: Option<String>,
    envelope: Option<WebhookEnvelope>,
    json_values: Option<JsonValues>,
    /// 0 (the default) sends bare rows. 1 puts each in `data`, beside `metadata`.
    payload_version: Option<u32>,
    /// No effect: changes are sent at once.
    batch_flush_interval: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum WebhookEnvelope {
    Row,
    Debezium,
    GoldskyWebhook,
}

impl WebhookOptions {
    pub fn one_row_per_request(&self) -> bool {
        let implied = self.body_column.is_some() || self.is_goldsky_webhook();
        self.one_row_per_request.unwrap_or(implied)
    }

    pub fn rows_per_request(&self) -> usize {
        match self.one_row_per_request() {
            true => 1,
            false => self.batch_size.map_or(100, |rows| rows.get() as usize),
        }
    }

    pub fn is_goldsky_webhook(&self) -> bool {
        self.envelope == Some(WebhookEnvelope::GoldskyWebhook)
    }

    pub fn has_metadata(&self) -> bool {
        self.payload_version == Some(1)
    }

    pub fn encoding(&self) -> Encoding {
        let is_debezium = self.envelope == Some(WebhookEnvelope::Debezium);
        Encoding::new(is_debezium.then_some(Envelope::Debezium), self.json_values)
    }

    fn check_form(&self, node: &Node) -> Result<(), Problem> {
        let has_envelope = !matches!(self.envelope, None | Some(WebhookEnvelope::Row));
        let forms = [
            ("envelope", has_envelope),
            ("payload_version", self.has_metadata()),
            ("body_column", self.body_column.is_some()),
        ];
        let mut chosen = forms.iter().filter(|(_, is_set)| *is_set);
        if let (Some((first, _)), Some((second, _))) = (chosen.next(), chosen.next()) {
            let message = format!("`{first}` and `{second}` both choose the body's form");
            return node.refuse(second, &message, "remove one of them");
        }
        if self.body_column.is_some() && !self.one_row_per_request() {
            let message = "`body_column` sends one row per request";
            return node.refuse("one_row_per_request", message, "remove this key");
        }
        Ok(())
    }
}

impl SinkOptions for WebhookOptions {
    fn check(&mut self, node: &Node) -> Result<(), Problem> {
        endpoint::check_payload_version(node, self.payload_version)?;
        endpoint::check_keys(node, self.url.as_deref(), self.url_secret_name.as_deref())?;
        self.check_form(node)?;
        self.ops.check(node)?;
        node.check_secret_name("signing_secret_name", self.signing_secret_name.as_deref())
    }

    fn fingerprint(&self) -> String {
        let form = match &self.body_column {
            Some(name) => format!(" body_column {name}"),
            None if self.is_goldsky_webhook() => " goldsky_webhook".into(),
            None if self.has_metadata() => " payload_version 1".into(),
            None => String::new(),
        };
        self.encoding().fingerprint() + &form
    }

    fn shares_destination(&self, _other: &AnyOptions) -> bool {
        false
    }
}
