//! The `print` sink, which writes one line of JSON per change to standard output, and the
//! `blackhole` sink, which discards changes.

use std::borrow::Cow;
use std::io::{Write, stdout};
use std::sync::Arc;

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::Deserialize;

use super::encoding::{Encoding, Envelope, JsonValues};
use super::json::JsonEncoder;
use super::protocol::events::{
    self, Event, EventFormat, EventLog, EventStream, Fence, Limits, Ops, SendError, Transport,
};
use super::{
    AnyOptions, Capabilities, Feed, OptionsFormat, Preset, SecretKey, SinkOptions, SinkPlan,
    SinkType, TargetQuestion,
};
use crate::config::{Node, Problem};
use crate::model::{Change, Error, Result};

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

pub static BLACKHOLE: SinkType = SinkType {
    name: "blackhole",
    options: OptionsFormat::of::<BlackholeOptions>(),
    secret: SecretKey::None,
    presets: &[],
    capabilities: |_| Capabilities::default(),
    connect: |_, context| {
        Box::pin(async {
            Ok(EventStream::boxed(
                Fence::new(context, "blackhole"),
                Blackhole,
            ))
        })
    },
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

#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
struct BlackholeOptions {}

impl SinkOptions for BlackholeOptions {
    fn shares_destination(&self, _other: &AnyOptions) -> bool {
        true
    }
}

/// A sink that discards the stream `from`.
pub fn blackhole(name: &str, from: &str) -> SinkPlan {
    SinkPlan {
        name: name.into(),
        from: from.into(),
        kind: &BLACKHOLE,
        secret_name: None,
        options: AnyOptions::new(BlackholeOptions {}),
        handlers: Vec::new(),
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

struct Blackhole;

#[async_trait]
impl EventLog for Blackhole {
    async fn append(&mut self, _feed: &Arc<Feed>, _changes: Vec<Change>) -> Result<()> {
        Ok(())
    }
}

/// Escapes the control characters that JSON allows in strings and that terminals obey.
pub fn inert(json: &str) -> Cow<'_, str> {
    let obeyed = |c: char| c.is_control() && c != '\n';
    if !json.contains(obeyed) {
        return json.into();
    }
    let mut safe = String::with_capacity(json.len());
    for c in json.chars() {
        if obeyed(c) {
            safe.push_str(&format!("\\u{:04x}", u32::from(c)));
        } else {
            safe.push(c);
        }
    }
    safe.into()
}

#[cfg(test)]
mod tests {
    #[test]
    fn text_cannot_drive_a_terminal() {
        assert_eq!(super::inert("\"é\u{9b}2J\"\n"), "\"é\\u009b2J\"\n");
    }
}
