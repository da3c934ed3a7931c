//! The Kafka sink against a real broker, read by kcat.

mod avro;
mod faults;
mod flink;
mod records;
mod reloads;

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write as _;
use std::thread::sleep;
use std::time::Duration;

use rdkafka::ClientConfig;
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, ResourceSpecifier, TopicReplication};
use rdkafka::client::DefaultClientContext;
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use serde_json::{Value, json};

use crate::support::*;

/// A pipeline named like its topic, from one entity of some subgraphs. `keys` are the sink's.
pub fn pipeline(topic: &str, entity: &str, subgraphs: &[&str], keys: &str) -> String {
    let subgraphs = Vec::from_iter(subgraphs.iter().map(|name| json!({"name": name})));
    format!(
        "name: {topic}
sources:
  rows: {{type: subgraph_entity, name: {entity}, subgraphs: {}}}
sinks:
  out: {{type: kafka, from: rows, topic: {topic}, secret_name: KAFKA, {keys}}}
",
        json!(subgraphs)
    )
}

/// The accounts of `demo`, into a new topic of the shared broker.
pub struct Accounts {
    pub w: World,
    pub topic: String,
    pub tap: Tap,
}

impl Accounts {
    pub fn new(keys: &str) -> Self {
        let (w, topic) = (World::new(), Kafka::shared().topic("accounts"));
        let tap = w.tap(&pipeline(&topic, "account", &["demo"], keys));
        let tap = tap.secret("KAFKA", &Kafka::shared().secret());
        Self { w, topic, tap }
    }

    pub fn records(&self) -> Vec<Record> {
        Kafka::shared().records(&self.topic)
    }

    /// The records that `work` adds to a topic of one partition, as [`summary`] gives them.
    pub fn added_by(&self, work: impl FnOnce()) -> Vec<String> {
        let before = self.records().len();
        work();
        self.records()[before..].iter().map(summary).collect()
    }

    pub fn is_exact(&self) -> bool {
        balances(&Kafka::shared().fold(&self.topic)) == live_balances(&[&self.w.subgraph])
    }
}

/// `KEY OP CAUSE BALANCE`, with `-` for a tombstone's balance.
pub fn summary(record: &Record) -> String {
    let row = record.value.as_ref().map(|value| {
        let rows = [&value["after"], &value["before"], value];
        rows.into_iter()
            .find_map(|row| row["balance"].as_str())
            .unwrap()
    });
    let header = |name: &str| &record.headers[&format!("graphtap.{name}")];
    format!(
        "{} {} {} {}",
        record.key,
        header("op"),
        header("cause"),
        row.unwrap_or("-")
    )
}

pub fn balances(rows: &BTreeMap<String, Value>) -> Vec<String> {
    let text = |row: &Value| {
        format!(
            "{} {}",
            row["id"].as_str().unwrap(),
            row["balance"].as_str().unwrap()
        )
    };
    let mut balances: Vec<_> = rows.values().map(text).collect();
    balances.sort();
    balances
}

pub fn live_balances(subgraphs: &[&Deployment]) -> Vec<String> {
    let live = |subgraph: &&Deployment| {
        let table = subgraph.table("account");
        subgraph.db.column(&format!(
            "select id || ' ' || balance from {table} where upper_inf(block_range)"
        ))
    };
    let mut balances: Vec<_> = subgraphs.iter().flat_map(live).collect();
    balances.sort();
    balances
}

#[track_caller]
pub fn assert_each_once(records: &[Record]) {
    let ids = Vec::from_iter(
        records
            .iter()
            .map(|record| &record.headers["graphtap.event_id"]),
    );
    assert_same_rows(
        "event ids",
        &Vec::from_iter(BTreeSet::from_iter(&ids)),
        &ids,
    );
}

pub fn account(id: &str, balance: u32) -> Write {
    set("account", id).with("balance", balance)
}

pub fn client() -> ClientConfig {
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", Kafka::shared().bootstrap());
    config
}

pub fn admin<T>(
    work: impl AsyncFnOnce(&AdminClient<DefaultClientContext>, &AdminOptions) -> T,
) -> T {
    let options = AdminOptions::new().operation_timeout(Some(PATIENCE));
    let runtime = tokio::runtime::Builder::new_current_thread()
        .build()
        .unwrap();
    runtime.block_on(work(&client().create().unwrap(), &options))
}

pub fn topic_config(topic: &str, name: &str) -> String {
    let topic = [ResourceSpecifier::Topic(topic)];
    let configs = admin(async |admin, options| admin.describe_configs(&topic, options).await);
    configs
        .unwrap()
        .remove(0)
        .unwrap()
        .get(name)
        .unwrap()
        .value
        .clone()
        .unwrap()
}

/// Writes `KEY=VALUE` lines as another program would. An empty value is a tombstone.
pub fn produce(topic: &str, lines: &str, options: &[&str]) {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(lines.as_bytes()).unwrap();
    let mut kcat = Kafka::shared().kcat();
    kcat.args(["-P", "-Z", "-K=", "-t", topic])
        .args(options)
        .arg("-l")
        .arg(file.path());
    assert!(kcat.status().unwrap().success());
}

/// The checkpoint topics that are named after a pipeline or its transactional ids.
pub fn checkpoint_topics(pipeline: &str) -> Vec<String> {
    let is_its = |name: &String| {
        let id = name.strip_prefix("graphtap.").unwrap_or(name);
        id.starts_with(&format!("{pipeline}.")) && id.contains(".checkpoint-")
    };
    Kafka::shared()
        .topics()
        .into_keys()
        .filter(is_its)
        .collect()
}
