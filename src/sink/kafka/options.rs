use std::collections::BTreeMap;
use std::num::NonZeroU16;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::config::{Node, Problem};
use crate::sink::encoding::{Encoding, Envelope, JsonValues};
use crate::sink::{AnyOptions, Preset, SinkOptions, TargetQuestion};

pub const PRESET: Preset = Preset {
    name: "kafka",
    label: "Kafka topics",
    target: TargetQuestion::Name("Prefix of the topics:"),
    keys: &[("topic", "{target}.{table}")],
    secret_name: |_| Some("KAFKA_SINK"),
    secret_example: "kafka://HOST:9092",
};

#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
pub struct KafkaOptions {
    /// `{entity}` stands for the entity's table name.
    pub topic: String,
    /// How many partitions a new topic gets.
    pub topic_partitions: Option<NonZeroU16>,
    /// How many replicas a new topic gets. The default is 3, if the cluster has that many brokers.
    pub topic_replication_factor: Option<NonZeroU16>,
    /// Accepts a topic whose settings let it lose records, as by retention.
    pub allow_lossy_topic: Option<bool>,
    /// Whether a delete is a tombstone. The default is true.
    upsert_mode: Option<bool>,
    envelope: Option<Envelope>,
    json_values: Option<JsonValues>,
    /// Passed to librdkafka.
    #[serde(default)]
    #[schemars(with = "Option<BTreeMap<String, serde_json::Value>>", extend("writeOnly" = true))]
    pub properties: BTreeMap<String, String>,
    /// `avro` needs a schema registry, which the secret names.
    data_format: Option<DataFormat>,
    /// No effect.
    parallelism: Option<u32>,
    /// No effect: the topic's own limit applies.
    message_max_bytes: Option<u32>,
    /// No effect: batches are as large as the backlog and the topic allow.
    batch_size: Option<u32>,
    /// No effect: changes are published at once.
    #[schemars(extend("type" = ["string", "integer"]))]
    batch_flush_interval: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum DataFormat {
    Json,
    Avro,
}

impl KafkaOptions {
    pub fn upsert_mode(&self) -> bool {
        self.upsert_mode.unwrap_or(true)
    }

    pub fn is_avro(&self) -> bool {
        self.data_format == Some(DataFormat::Avro)
    }

    pub fn encoding(&self) -> Encoding {
        Encoding::new(self.envelope, self.json_values)
    }
}

impl SinkOptions for KafkaOptions {
    fn check(&mut self, node: &Node) -> Result<(), Problem> {
        let key = match (self.envelope, self.json_values) {
            _ if !self.is_avro() => return Ok(()),
            (Some(Envelope::Debezium), _) => "envelope",
            (_, Some(JsonValues::Goldsky)) => "json_values",
            _ => return Ok(()),
        };
        let message = format!("`{key}` is only for JSON");
        node.refuse(key, &message, "remove it, or `data_format: avro`")
    }

    fn target_key(&mut self) -> Option<(&'static str, &mut String)> {
        Some(("topic", &mut self.topic))
    }

    fn target(&self) -> Option<String> {
        Some(self.topic.clone())
    }

    fn fingerprint(&self) -> String {
        let format = if self.is_avro() { " avro" } else { "" };
        format!(
            "{} {}{format}",
            self.encoding().fingerprint(),
            self.upsert_mode()
        )
    }

    fn needs_distinct_keys(&self) -> bool {
        true
    }

    fn shares_destination(&self, other: &AnyOptions) -> bool {
        let other = other.get::<Self>();
        other.is_ok_and(|other| other.properties == self.properties)
    }
}
