//! The keys that say how events are spelled in JSON.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Encoding {
    pub envelope: Envelope,
    pub values: JsonValues,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Envelope {
    Row,
    Debezium,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum JsonValues {
    Graphql,
    Goldsky,
}

impl Encoding {
    pub fn new(envelope: Option<Envelope>, values: Option<JsonValues>) -> Self {
        Self {
            envelope: envelope.unwrap_or(Envelope::Row),
            values: values.unwrap_or(JsonValues::Graphql),
        }
    }

    /// Part of stored fingerprints, so it must never change.
    pub fn fingerprint(self) -> String {
        let envelope = match self.envelope {
            Envelope::Row => "Row",
            Envelope::Debezium => "Debezium",
        };
        let values = match self.values {
            JsonValues::Graphql => "Graphql",
            JsonValues::Goldsky => "Goldsky",
        };
        format!("Encoding {{ envelope: {envelope}, values: {values} }}")
    }
}
