//! Finds a destination's checkpoint by the topics that it is about.
//!
//! A pipeline has one compacted topic for checkpoints on each cluster. A record's key lists the
//! `topic` of each sink in the destination that wrote it, and a topic's checkpoint is the last record
//! that lists it. So edits that reorder, split or join destinations, or change their properties, lose
//! none.
//!
//! Release 0.1 had a topic for each transactional id, and one key. Its records are matched by their
//! feeds' topics, and count only where there is no newer one.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{ControlFlow, Range};

use rdkafka::Message;
use rdkafka::message::OwnedMessage;
use serde::de::DeserializeOwned;

use super::cluster::{Cluster, Extent};
use super::producer::Producer;
use super::records::{header, headers};
use super::settings::{Settings, default_transactional_id};
use super::tags;
use super::topic::{Content, Topic, at_topic, is_legal};
use crate::checkpoint::{self, Checkpoint, FeedRecord};
use crate::model::{Result, digest};
use crate::sink::ENTITY_PLACEHOLDER;
use crate::sink::protocol::events::read_back::Loads;

const FIRST_LOADS: &str = "graphtap.first_loads";
const ADOPTING: &str = "graphtap.adopting";
const PRODUCER: &str = "graphtap.transactional_id";
const OLD_KEY: &[u8] = b"checkpoint";
/// How many Kafka destinations a pipeline of release 0.1 is searched for.
const OLD_DESTINATIONS: usize = 64;

pub fn topic(settings: &Settings) -> Topic {
    let sinks = || settings.sinks.iter().map(Topic::of);
    Topic {
        name: topic_name(&default_transactional_id(&settings.context.pipeline, 0)),
        content: Content::Checkpoints,
        partitions: Some(1),
        replicas: sinks().filter_map(|topic| topic.replicas).max(),
        may_lose: sinks().all(|topic| topic.may_lose),
    }
}

fn topic_name(id: &str) -> String {
    let legal: String = id.chars().filter(|c| is_legal(*c)).take(200).collect();
    // Kafka refuses two topics that differ only in `.` against `_`.
    format!("{legal}.checkpoint-{}", digest([id], 6))
}

/// Whether a sink's `topic` could stand for this name.
pub fn matches(template: &str, name: &str) -> bool {
    match (
        template.split_once(ENTITY_PLACEHOLDER),
        template.rsplit_once(ENTITY_PLACEHOLDER),
    ) {
        (Some((start, _)), Some((_, end))) => name.starts_with(start) && name.ends_with(end),
        _ => template == name,
    }
}

#[derive(Default)]
pub struct Search {
    pub found: Option<(Checkpoint, Loads)>,
    /// The transactional ids that wrote what was found.
    pub producers: BTreeSet<String>,
    /// Topics of release 0.1 whose checkpoint only this destination needs.
    old_topics: Vec<String>,
    /// The sinks' topics whose checkpoint is yet to be found.
    wanted: BTreeSet<String>,
    /// The last checkpoint that our transactional id wrote, about other topics. Those may have been
    /// renamed, or a pipeline of the same name may read another source, and must not be fenced.
    fallback: Option<Checkpoint>,
}

impl Search {
    /// Without `wait`, a transaction that is open hides the checkpoints behind it.
    pub fn run(cluster: &Cluster, wait: bool) -> Result<Self> {
        let (settings, mut search) = (&cluster.settings, Self::default());
        search
            .wanted
            .extend(settings.sinks.iter().map(|sink| sink.topic.clone()));
        let (own, first) = (
            &settings.transactional_id,
            default_transactional_id(&settings.context.pipeline, 0),
        );
        let mut old = BTreeMap::from([(first.clone(), search.read(cluster, &first, wait)?)]);
        if !search.wanted.is_empty() {
            let names = cluster.topic_names()?;
            let ids = (1..OLD_DESTINATIONS)
                .map(|n| default_transactional_id(&settings.context.pipeline, n));
            for id in BTreeSet::from_iter(ids.chain([own.clone()])) {
                if id != first && names.contains(&topic_name(&id)) {
                    old.insert(id.clone(), search.read(cluster, &id, wait)?);
                }
            }
        }
        for (id, record) in old.remove_entry(own).into_iter().chain(old) {
            record.map_or(Ok(()), |record| search.consider(settings, &record, &id))?;
        }
        let fallback = search
            .fallback
            .take()
            .map(|checkpoint| (checkpoint, Loads::default()));
        search.found = search.found.or(fallback);
        Ok(search)
    }

    /// Considers the last record of each key, newest first, until it has found what it wants or
    /// comes to a record of release 0.1, which it returns.
    fn read(&mut self, cluster: &Cluster, id: &str, wait: bool) -> Result<Option<OwnedMessage>> {
        let topic = topic_name(id);
        let mut unread = unread(cluster, &topic, wait).map_err(at_topic(&topic))?;
        let (mut window, mut seen) = (8_i64, BTreeSet::new());
        while !self.wanted.is_empty() && !unread.is_empty() {
            let start = unread.start.max(unread.end - window);
            let last = last_of_each_key(cluster, &topic, [(0, start..unread.end)].into());
            let last = last.map_err(at_topic(&topic))?;
            let mut last =
                Vec::from_iter(last.into_iter().filter(|(key, _)| seen.insert(key.clone())));
            last.sort_by_key(|(_, record)| -record.offset());
            for (key, record) in last {
                if key == OLD_KEY && record.payload().is_some() {
                    return Ok(Some(record));
                }
                let producer = header(&record, PRODUCER).unwrap_or_default();
                self.consider(&cluster.settings, &record, producer)
                    .map_err(at_topic(&topic))?;
            }
            (unread.end, window) = (start, window.saturating_mul(8));
        }
        Ok(None)
    }

    fn consider(
        &mut self,
        settings: &Settings,
        record: &OwnedMessage,
        producer: &str,
    ) -> Result<()> {
        let (key, is_own) = (
            record.key().unwrap_or_default(),
            producer == settings.transactional_id,
        );
        let lists = |topic: &String| {
            key.split(|byte| *byte == b',')
                .any(|one| one == topic.as_bytes())
        };
        let by_feeds = is_own || key == OLD_KEY;
        let Some(json) = record
            .payload()
            .filter(|_| by_feeds || self.wanted.iter().any(lists))
        else {
            return Ok(());
        };
        let checkpoint = checkpoint::decode(json)?;
        let has_feed = |topic: &String| feeds(&checkpoint).any(|feed| matches(topic, &feed.target));
        let covers = |topic: &String| lists(topic) || by_feeds && has_feed(topic);
        let covered = Vec::from_iter(self.wanted.extract_if(.., covers));
        if covered.is_empty() {
            self.fallback = self.fallback.take().or(is_own.then_some(checkpoint));
            return Ok(());
        }
        let is_covered =
            |feed: &FeedRecord| covered.iter().any(|topic| matches(topic, &feed.target));
        self.producers.insert(producer.into());
        if key == OLD_KEY && feeds(&checkpoint).all(is_covered) {
            self.old_topics.push(topic_name(producer));
        }
        let loads = Loads {
            first: json_header(record, FIRST_LOADS),
            adopting: json_header(record, ADOPTING),
        };
        match &mut self.found {
            Some((newer, newer_loads)) => {
                join(newer, checkpoint, is_covered);
                newer_loads.adopting.extend(loads.adopting);
            }
            None => self.found = Some((checkpoint, loads)),
        }
        Ok(())
    }

    /// Adds the checkpoint to the transaction, and the first time deletes those that it replaces, so
    /// that they cannot come back if this one is deleted.
    pub fn write(
        &mut self,
        settings: &Settings,
        producer: &mut Producer,
        (checkpoint, loads): (&Checkpoint, &Loads),
    ) -> Result<()> {
        let topic = topic_name(&default_transactional_id(&settings.context.pipeline, 0));
        for old in self.old_topics.drain(..) {
            producer.send(&old, 0, OLD_KEY, None, headers([]))?;
        }
        // The comma at the end tells the key of a topic called `checkpoint` from `OLD_KEY`.
        let key = BTreeSet::from_iter(settings.sinks.iter().map(|sink| format!("{},", sink.topic)));
        let first_loads = serde_json::to_string(&loads.first).unwrap_or_default();
        let adopting = serde_json::to_string(&loads.adopting).unwrap_or_default();
        let headers = headers([
            (FIRST_LOADS, &*first_loads),
            (ADOPTING, &adopting),
            (PRODUCER, &settings.transactional_id),
        ]);
        let (key, json) = (String::from_iter(key), checkpoint::encode(checkpoint));
        producer.send(&topic, 0, key.as_bytes(), Some(json.as_bytes()), headers)
    }
}

/// Deletes the pipeline's checkpoint topics, unless a namesake from another source shares them.
pub fn delete(cluster: &Cluster) -> Result<()> {
    let settings = &cluster.settings;
    let ours = Search::run(cluster, false)?.found;
    let ours = ours.and_then(|(checkpoint, _)| checkpoint.source);
    let ids =
        (0..OLD_DESTINATIONS).map(|n| default_transactional_id(&settings.context.pipeline, n));
    let topics = BTreeSet::from_iter(ids.map(|id| topic_name(&id)));
    let own = topic(settings).name;
    let ending = settings.context.pipeline.rsplit_once('.');
    let is_numbered = ending.is_some_and(|(_, number)| number.parse::<usize>().is_ok());
    for topic in cluster
        .topic_names()?
        .iter()
        .filter(|name| topics.contains(*name))
    {
        let delete = || {
            let last = last_of_each_key(cluster, topic, cluster.written(topic)?)?;
            // In release 0.1, the second topic of `dex` had the name that the pipeline `dex.2` uses.
            if *topic != own && last.keys().any(|key| key != OLD_KEY) {
                return Ok(());
            }
            if let Some(old) = last.get(OLD_KEY).and_then(Message::payload)
                && (*topic != own || is_numbered)
                && !is_ours(cluster, &checkpoint::decode(old)?)?
            {
                return Ok(());
            }
            for (json, ours) in last
                .values()
                .filter_map(|last| last.payload().zip(ours.as_ref()))
            {
                checkpoint::decode(json)?.check_source(ours)?;
            }
            cluster.delete(topic)
        };
        delete().map_err(at_topic(topic))?;
    }
    Ok(())
}

/// Whether a checkpoint of release 0.1 is about this destination's topics, which no one else writes.
fn is_ours(cluster: &Cluster, checkpoint: &Checkpoint) -> Result<bool> {
    let settings = &cluster.settings;
    let is_named = |topic: &&String| {
        settings
            .sinks
            .iter()
            .any(|sink| matches(&sink.topic, topic))
    };
    let topics = feeds(checkpoint).map(|feed| &feed.target).filter(is_named);
    for topic in BTreeSet::from_iter(topics) {
        if cluster.partitions(topic)?.is_none()
            || tags::read(cluster, topic)?.is_none_or(|tag| tag.is_only_ours(settings))
        {
            return Ok(true);
        }
    }
    Ok(false)
}

fn last_of_each_key(
    cluster: &Cluster,
    topic: &str,
    extent: Extent,
) -> Result<BTreeMap<Vec<u8>, OwnedMessage>> {
    let mut last = BTreeMap::new();
    cluster.scan(topic, extent, |record| {
        last.insert(record.key().unwrap_or_default().to_vec(), record.detach());
        Ok(ControlFlow::Continue(()))
    })?;
    Ok(last)
}

fn json_header<T: DeserializeOwned + Default>(record: &OwnedMessage, name: &str) -> T {
    let value = header(record, name).and_then(|json| serde_json::from_str(json).ok());
    value.unwrap_or_default()
}

fn unread(cluster: &Cluster, topic: &str, wait: bool) -> Result<Range<i64>> {
    match cluster.partitions(topic)? {
        Some(_) if wait => Ok(cluster.readable(topic)?.remove(&0).unwrap_or_default()),
        Some(_) => cluster.stable(topic, 0),
        None => Ok(0..0),
    }
}

fn feeds(checkpoint: &Checkpoint) -> impl Iterator<Item = &FeedRecord> {
    checkpoint.streams.iter().flat_map(|stream| &stream.feeds)
}

/// Takes in some feeds of a destination that was another one. They were at a position of their own,
/// so they come as retired feeds, which the engine brings up to date from there.
fn join(newer: &mut Checkpoint, older: Checkpoint, wanted: impl Fn(&FeedRecord) -> bool) {
    let mut joining = older.retired;
    for stream in older.streams.iter().filter(|stream| stream.serves()) {
        joining.extend(stream.feeds.iter().map(|feed| stream.retire(feed)));
    }
    joining.retain(|old| wanted(&old.feed) && feeds(newer).all(|feed| feed.id != old.feed.id));
    newer
        .retired
        .retain(|stale| joining.iter().all(|old| old.feed.id != stale.feed.id));
    newer.retired.extend(joining);
    newer.epoch = newer.epoch.max(older.epoch);
}
