//! Saves Kafka topics as JSON, and makes them again: their settings, their committed records, and
//! the offset that graphtap leaves on each.

use std::collections::BTreeMap;

use rdkafka::admin::{
    AdminClient, AdminOptions, ConfigSource, NewTopic, ResourceSpecifier, TopicReplication,
};
use rdkafka::client::DefaultClientContext;
use rdkafka::config::FromClientConfig;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{FutureProducer, FutureRecord};
use rdkafka::{ClientConfig, Offset, TopicPartitionList};
use serde::{Deserialize, Serialize};
use tokio::runtime::Runtime;

use crate::support::{Kafka, PATIENCE, eventually};

#[derive(Serialize, Deserialize)]
pub struct SavedTopic {
    name: String,
    partitions: i32,
    settings: BTreeMap<String, String>,
    /// The offset committed on partition 0, and its metadata.
    offset: Option<(i64, String)>,
    records: Vec<SavedRecord>,
}

/// As kcat prints it.
#[derive(Serialize, Deserialize)]
struct SavedRecord {
    partition: i32,
    key: String,
    payload: Option<String>,
    /// Names and values in turn.
    headers: Vec<String>,
}

fn client<T: FromClientConfig>() -> T {
    ClientConfig::new()
        .set("bootstrap.servers", Kafka::shared().bootstrap())
        .set("group.id", "graphtap.topics")
        .create()
        .unwrap()
}

/// A pipeline's topics, which all have its name in theirs, with their numbers of partitions.
pub fn of_pipeline(pipeline: &str) -> BTreeMap<String, i32> {
    let consumer: BaseConsumer = client();
    let metadata = consumer.fetch_metadata(None, PATIENCE).unwrap();
    let topics = metadata.topics().iter();
    topics
        .filter(|topic| topic.name().contains(pipeline))
        .map(|topic| (topic.name().into(), topic.partitions().len() as i32))
        .collect()
}

/// Whether graphtap keeps the topic for itself.
pub fn is_internal(topic: &str) -> bool {
    topic.starts_with("graphtap.")
}

impl SavedTopic {
    pub fn read(name: &str, partitions: i32) -> Self {
        let admin: AdminClient<DefaultClientContext> = client();
        let topic = [ResourceSpecifier::Topic(name)];
        let described = admin.describe_configs(&topic, &AdminOptions::new());
        let mut described = Runtime::new().unwrap().block_on(described).unwrap();
        let settings = described.remove(0).unwrap().entries.into_iter();
        let settings = settings.filter(|entry| entry.source == ConfigSource::DynamicTopic);

        let mut first = TopicPartitionList::new();
        first.add_partition(name, 0);
        let offsets = client::<BaseConsumer>().committed_offsets(first, PATIENCE);
        let offsets = offsets.unwrap();
        let committed = offsets.find_partition(name, 0).unwrap();

        let mut kcat = Kafka::shared().kcat();
        kcat.args(["-CJeq", "-X", "isolation.level=read_committed", "-t", name]);
        let lines = String::from_utf8(kcat.output().unwrap().stdout).unwrap();
        let records = lines
            .lines()
            .map(|line| serde_json::from_str(line).unwrap());
        let mut records = Vec::from_iter(records);
        if is_internal(name) {
            // As compaction would leave it.
            records.drain(..records.len() - 1);
        }
        Self {
            name: name.into(),
            partitions,
            settings: BTreeMap::from_iter(settings.map(|entry| (entry.name, entry.value.unwrap()))),
            offset: match committed.offset() {
                Offset::Offset(offset) => Some((offset, committed.metadata().into())),
                _ => None,
            },
            records,
        }
    }

    pub fn restore(&self) {
        let runtime = Runtime::new().unwrap();
        let mut topic = NewTopic::new(&self.name, self.partitions, TopicReplication::Fixed(1));
        for (name, value) in &self.settings {
            topic = topic.set(name, value);
        }
        let admin: AdminClient<DefaultClientContext> = client();
        let created = runtime.block_on(admin.create_topics([&topic], &AdminOptions::new()));
        created.unwrap().remove(0).unwrap();
        eventually("the topic is there", || {
            Kafka::shared().has_topic(&self.name)
        });

        let producer: FutureProducer = client();
        for saved in &self.records {
            let headers = saved.headers.chunks(2).map(|pair| Header {
                key: &pair[0],
                value: Some(&pair[1]),
            });
            let mut record = FutureRecord::to(&self.name)
                .partition(saved.partition)
                .key(&saved.key)
                .headers(headers.fold(OwnedHeaders::new(), OwnedHeaders::insert));
            record.payload = saved.payload.as_ref();
            runtime.block_on(producer.send(record, PATIENCE)).unwrap();
        }

        if let Some((offset, metadata)) = &self.offset {
            let mut offsets = TopicPartitionList::new();
            let mut first = offsets.add_partition(&self.name, 0);
            first.set_offset(Offset::Offset(*offset)).unwrap();
            first.set_metadata(metadata);
            let consumer: BaseConsumer = client();
            eventually("the group has a coordinator", || {
                consumer.commit(&offsets, CommitMode::Sync).is_ok()
            });
        }
    }
}
