//! The `print` sink, which writes one line of JSON per change to standard output.

use std::io::{Write, stdout};

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::Deserialize;

use super::encoding::{Encoding, Envelope, JsonValues};
use super::json::{JsonEncoder, inert};
use super::protocol::events::{self, Event, EventFormat, Limits, Ops, SendError, Transport};
use super::{
    AnyOptions, Feed, OptionsFormat, Preset, SecretKey, SinkOptions, SinkType, TargetQuestion,
};
use crate::config::{Node, Problem};
use crate::model::{Error, Result};

pub static PRINT: SinkType = SinkType {
    name: "print",
    options: OptionsFormat::of::<PrintOptions>(),
    secret: SecretKey::None,
    presets: &[Preset {
        name: "print",
        label: "Standard output, as JSON lines",
        target: TargetQuestion::None,
        keys: &[],
        secret_name: |_| None,
        secret_example: "",
    }],
    capabilities: |_| Limits::default().capabilities(),
    connect: |_, context| Box::pin(async { Ok(events::over(context, "print", Print)) }),
};

#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
struct PrintOptions {
    envelope: Option<Envelope>,
    json_values: Option<JsonValues>,
    /// Only these events are printed. The default is all.
    #[serde(default)]
    ops: Ops,
}

impl SinkOptions for PrintOptions {
    fn check(&mut self, node: &Node) -> Result<(), Problem> {
        self.ops.check(node)
    }

    fn shares_destination(&self, _other: &AnyOptions) -> bool {
        true
    }
}

struct Print;

#[async_trait]
impl Transport for Print {
    fn format(&self, feed: &Feed) -> Result<Box<dyn EventFormat>> {
        let options: &PrintOptions = feed.options.get()?;
        let envelope = options.envelope.or(Some(Envelope::Debezium));
        let encoding = Encoding::new(envelope, options.json_values);
        Ok(Box::new(JsonEncoder::new(feed, encoding, true)))
    }

    fn ops(&self, feed: &Feed) -> Result<Ops> {
        Ok(feed.options.get::<PrintOptions>()?.ops.clone())
    }

    async fn send(&mut self, events: &[Event<'_>]) -> Result<(), SendError> {
        let mut lines = String::new();
        for event in events {
            lines.extend([&inert(&String::from_utf8_lossy(&event.json)), "\n"]);
        }
        // One call, so that the lines of two pipelines in one process never mix.
        let written = tokio::task::spawn_blocking(move || stdout().write_all(lines.as_bytes()));
        let written = written.await.unwrap_or_else(|error| Err(error.into()));
        written.map_err(|error| {
            Error::definite(format!("cannot write to standard output: {error}")).into()
        })
    }
}
