//! Topics and brokers that would give wrong rows.

mod brokers;
mod failover;
mod identity;
mod ownership;
mod topics;

use std::collections::{BTreeMap, BTreeSet};

use rdkafka::admin::{AlterConfig, NewPartitions, NewTopic, ResourceSpecifier, TopicReplication};
use serde_json::json;

use crate::kafka::*;
use crate::support::*;

fn create_topic(name: &str, settings: &[(&str, &str)]) {
    let mut topic = NewTopic::new(name, 1, TopicReplication::Fixed(1));
    topic.config = settings.to_vec();
    let created = admin(async |admin, options| admin.create_topics([&topic], options).await);
    created.unwrap().remove(0).unwrap();
    eventually("the topic exists", || Kafka::shared().has_topic(name));
}

/// Every other setting goes back to the broker's.
fn configure(name: &str, settings: &[(&str, &str)]) {
    let mut config = AlterConfig::new(ResourceSpecifier::Topic(name));
    config.entries.extend(settings.iter().copied());
    let altered = admin(async |admin, options| admin.alter_configs([&config], options).await);
    altered.unwrap().remove(0).unwrap();
    eventually("the settings apply", || {
        settings
            .iter()
            .all(|(key, value)| topic_config(name, key) == *value)
    });
}

/// The accounts, through SQL.
fn transformed(topic: &str, subgraph: &str, sql: &str, key: &str) -> String {
    let yaml = pipeline(topic, "account", &[subgraph], "").replace("from: rows", "from: made");
    format!("{yaml}transforms: {{made: {{sql: \"{sql}\", primary_key: '{key}'}}}}\n")
}
