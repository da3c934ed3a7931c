//! One destination's topics, as the event stream protocol needs them.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;

use rdkafka::consumer::Consumer;
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

use super::avro::{self, Registry};
use super::checkpoints::{self, Search};
use super::cluster::Cluster;
use super::errors::{TIMEOUT, classify};
use super::format::{Format, avro_encoder};
use super::prepared::PreparedTopics;
use super::producer::Producer;
use super::settings::Settings;
use super::tags::Revision;
use super::topic::{Topic, at_topic, largest_batch};
use super::{records, tags};
use crate::checkpoint::{Checkpoint, Incarnation};
use crate::model::{Error, Result};
use crate::sink::Feed;
use crate::sink::protocol::events::read_back::{Loads, Record, RecordFormat, RecordLog, Visitor};

pub struct KafkaLog {
    /// First, so that it aborts its transaction before anything else is closed.
    producer: Option<Producer>,
    cluster: Arc<Cluster>,
    cluster_id: String,
    checkpoints: Search,
    topics: PreparedTopics,
    registry: Rc<Registry>,
}

impl KafkaLog {
    pub fn connect(settings: Settings, closed: CancellationToken, runtime: Handle) -> Result<Self> {
        settings
            .producer()
            .create_native_config()
            .map_err(classify)?;
        let topic = checkpoints::topic(&settings).name;
        let cluster = Cluster::connect(&settings, &topic, &closed, &runtime)?;
        let id = cluster.consumer.client().fetch_cluster_id(TIMEOUT);
        let cluster = Arc::new(cluster);
        Ok(Self {
            producer: None,
            cluster_id: id.unwrap_or_else(|| settings.brokers()),
            checkpoints: Search::default(),
            topics: PreparedTopics::new(&cluster),
            registry: Rc::new(Registry::new(settings.registry, runtime, closed)),
            cluster,
        })
    }

    fn reserve(&self, topic: &str) -> Result<()> {
        let Settings { context, name, .. } = &self.cluster.settings;
        context
            .reserve(format!("{} {topic}", self.cluster_id), name)
            .map_err(at_topic(topic))
    }

    fn check_schema(&self, feed: &Feed) -> Result<()> {
        let check = |avro: avro::Encoder| self.registry.check(&feed.target, &avro.schema);
        avro_encoder(feed)?.map_or(Ok(()), check)
    }

    fn check_topic(&self, topic: &Topic) -> Result<()> {
        if !topic.ensure(&self.cluster, true)?
            && let Some(warning) = topic.inspect(&self.cluster)?.warning
        {
            tracing::warn!("topic `{}`: {warning}", topic.name);
        }
        Ok(())
    }
}

impl RecordLog for KafkaLog {
    fn check(&self, feeds: &[Arc<Feed>]) -> Vec<Error> {
        let check = |topic: &Topic| self.check_topic(topic).map_err(at_topic(&topic.name)).err();
        if let Some(error) = check(&checkpoints::topic(&self.cluster.settings)) {
            return vec![error];
        }
        if let Some(error) = feeds
            .iter()
            .find_map(|feed| self.reserve(&feed.target).err())
        {
            return vec![error];
        }
        let misfit = |feed: &Arc<Feed>| {
            self.check_schema(feed)
                .map_err(at_topic(&feed.target))
                .err()
        };
        if let Some(error) = feeds.iter().find_map(misfit) {
            return vec![error];
        }
        let topics = feeds
            .iter()
            .filter_map(|feed| feed.options.get().ok().map(Topic::of));
        BTreeSet::from_iter(topics)
            .iter()
            .filter_map(check)
            .collect()
    }

    fn checkpoint(&self) -> Result<Option<Checkpoint>> {
        let found = Search::run(&self.cluster, false)?.found;
        Ok(found.map(|(checkpoint, _)| checkpoint))
    }

    fn forget(&self) -> Result<Option<&'static str>> {
        checkpoints::delete(&self.cluster).map(|()| Some("the checkpoint topic"))
    }

    fn claim(&mut self) -> Result<Option<(Checkpoint, Loads)>> {
        let (cluster, settings) = (&*self.cluster, &self.cluster.settings);
        let topic = checkpoints::topic(settings);
        topic
            .ensure(cluster, false)
            .map_err(at_topic(&topic.name))?;
        // Topics yet to be made will have the broker's limit, as the checkpoint topic has.
        let names = cluster.topic_names()?;
        let is_ours = |name: &&str| {
            settings
                .sinks
                .iter()
                .any(|sink| checkpoints::matches(&sink.topic, name))
        };
        let ours = names.iter().map(String::as_str).filter(is_ours);
        let ours = BTreeSet::from_iter(ours.chain([&*topic.name]));
        let limit = largest_batch(&cluster.configs(&Vec::from_iter(ours))?);

        let producer = Producer::fenced(settings, &cluster.errors, limit)?;
        producer.prepare(&topic.name, "the checkpoint")?;
        for id in Search::run(cluster, false)?.producers {
            let mut former = settings.clone();
            former.transactional_id = id;
            if former.transactional_id != settings.transactional_id {
                Producer::fenced(&former, &cluster.errors, limit)?;
            }
        }
        (self.producer, self.checkpoints) = (Some(producer), Search::run(cluster, true)?);
        let found = self.checkpoints.found.take();
        found
            .iter()
            .for_each(|(checkpoint, _)| self.topics.remember(checkpoint));
        Ok(found)
    }

    fn is_claimed(&self, feed: &Feed, loaded: Option<&Incarnation>) -> Result<bool> {
        let (cluster, topic) = (&*self.cluster, &feed.target);
        let tag = || match cluster.partitions(topic)? {
            Some(_) => tags::read(cluster, topic),
            None => Ok(None),
        };
        let tag = tag().map_err(at_topic(topic))?;
        Ok(tag.is_some_and(|tag| !tag.is_of(loaded) && tag.claims.bars(&cluster.settings, feed)))
    }

    fn prepare(&mut self, feed: &Feed) -> Result<Incarnation> {
        if let Some(avro) = avro_encoder(feed)? {
            let registered = self.registry.register(&feed.target, &avro.schema);
            registered.map_err(at_topic(&feed.target))?;
        }
        let producer = claimed(&mut self.producer)?;
        let incarnation = self
            .topics
            .prepare(feed, producer.batch_size)
            .map_err(at_topic(&feed.target))?;
        producer.prepare(&feed.target, &feed.entity)?;
        Ok(incarnation)
    }

    fn format(&self, feed: &Feed, of: &Incarnation) -> Result<Option<Box<dyn RecordFormat>>> {
        let Some(partitions) = self
            .topics
            .partitions(&feed.target)
            .map_err(at_topic(&feed.target))?
        else {
            return Ok(None);
        };
        Ok(Some(Box::new(Format::new(
            feed,
            Revision::of(of).widened,
            partitions,
            self.registry.clone(),
        )?)))
    }

    fn scan(&self, topic: &str, visit: &mut Visitor<'_>) -> Result<()> {
        records::scan(&self.cluster, topic, visit).map_err(at_topic(topic))
    }

    fn append(&mut self, topic: &str, record: &Record<'_>) -> Result<()> {
        let (producer, headers) = (claimed(&mut self.producer)?, records::headers_of(record));
        producer.send(topic, record.partition, record.key, record.value, headers)
    }

    fn commit(&mut self, checkpoint: Option<(&Checkpoint, &Loads)>) -> Result<()> {
        self.cluster.errors.check()?;
        let producer = claimed(&mut self.producer)?;
        if let Some(checkpoint) = checkpoint {
            self.checkpoints
                .write(&self.cluster.settings, producer, checkpoint)?;
        }
        producer.commit()
    }

    fn probe(&mut self) -> Result<()> {
        self.topics.probe(claimed(&mut self.producer)?.batch_size)
    }
}

fn claimed(producer: &mut Option<Producer>) -> Result<&mut Producer> {
    producer
        .as_mut()
        .ok_or_else(|| Error::definite("the sink was not claimed"))
}
