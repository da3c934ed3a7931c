//! The `blackhole` sink, which discards changes.

use std::sync::Arc;

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::Deserialize;

use super::protocol::events::{EventLog, EventStream, Fence};
use super::{
    AnyOptions, Capabilities, Feed, OptionsFormat, SecretKey, SinkOptions, SinkPlan, SinkType,
};
use crate::model::{Change, Result};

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

struct Blackhole;

#[async_trait]
impl EventLog for Blackhole {
    async fn append(&mut self, _feed: &Arc<Feed>, _changes: Vec<Change>) -> Result<()> {
        Ok(())
    }
}
