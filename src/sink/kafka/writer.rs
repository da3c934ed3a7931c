//! The sink's logic. Every method may block; `KafkaSink` runs them on a thread of their own.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::sync::Arc;

use super::cluster::{Blueprint, Cluster};
use super::marks::Marks;
use super::position::{self, FirstLoads};
use super::producer::Producer;
use super::record::{self, Format, Record};
use super::reload::{self, Claim, Held, Staged};
use super::settings::is_legal;
use crate::checkpoint::{Checkpoint, FeedRecord, Incarnation};
use crate::model::{Change, Error, FeedId, Result, printable};
use crate::sink::{Feed, Flush, Keep, Load};

/// What all staged loads together hold in memory.
const STAGING_MEMORY: usize = 4 << 20;

/// The latest record of a key is its whole truth. A week's grace lets consumers see every version.
const STATE_TOPIC: &[(&str, &str)] = &[
    ("cleanup.policy", "compact"),
    ("min.compaction.lag.ms", "604800000"),
];
/// With deletes as records, the state can be rebuilt only from all of them.
const LOG_TOPIC: &[(&str, &str)] = &[("cleanup.policy", "delete"), ("retention.ms", "-1")];

/// Ends the incarnation of a feed whose keys are widened, so that a change of keys is a reload.
pub const WIDENED: &str = "+wide";

pub struct Writer {
    /// First, so that it aborts its transaction before anything else is closed.
    producer: Option<Producer>,
    pub cluster: Cluster,
    adopt: bool,
    marks: Marks,
    /// Whether other pipelines write to the topic, for every prepared topic.
    shared: BTreeMap<String, bool>,
    formats: BTreeMap<FeedId, Arc<Format>>,
    /// What the checkpoint said of each topic when it was claimed.
    stored: BTreeMap<String, FeedRecord>,
    epoch: u32,
    first_loads: FirstLoads,
    staged: BTreeMap<FeedId, Staged>,
    staged_bytes: usize,
    /// Something other than the position has changed since the last commit.
    owes_checkpoint: bool,
    record: Record,
}

impl Writer {
    pub fn new(cluster: Cluster, adopt: bool) -> Self {
        Self {
            producer: None,
            cluster,
            adopt,
            marks: Marks::new(),
            shared: BTreeMap::new(),
            formats: BTreeMap::new(),
            stored: BTreeMap::new(),
            epoch: 0,
            first_loads: FirstLoads::new(),
            staged: BTreeMap::new(),
            staged_bytes: 0,
            owes_checkpoint: false,
            record: Record::default(),
        }
    }

    pub fn check(&self, feeds: &[Arc<Feed>]) -> Vec<Error> {
        let own = self.cluster.settings.checkpoint_topic();
        let config = self.cluster.settings.producer().create_native_config();
        let reachable = config.map_err(super::errors::classify).and_then(|_| {
            let ensured = self.cluster.ensure(&position::blueprint(&own), true);
            ensured.map_err(at_topic(&own))
        });
        if let Err(error) = reachable {
            return vec![error];
        }
        let topics: BTreeMap<&str, &Arc<Feed>> =
            feeds.iter().map(|feed| (&*feed.target, feed)).collect();
        let problem = |(topic, feed): (&str, &Arc<Feed>)| {
            let ensured = blueprint(feed).and_then(|topic| self.cluster.ensure(&topic, true));
            ensured.map_err(at_topic(topic)).err()
        };
        topics.into_iter().filter_map(problem).collect()
    }

    pub fn checkpoint(&self) -> Result<Option<Checkpoint>> {
        let topic = self.cluster.settings.checkpoint_topic();
        Ok(position::read(&self.cluster, &topic)
            .map_err(at_topic(&topic))?
            .0)
    }

    pub fn claim(&mut self) -> Result<Option<Checkpoint>> {
        let cluster = &self.cluster;
        let producer = Producer::new(&cluster.settings, &cluster.alarms)?;
        let topic = cluster.settings.checkpoint_topic();
        let created = cluster.ensure(&position::blueprint(&topic), false);
        let created = created.map_err(at_topic(&topic))?;
        producer.fence()?;
        producer.warm(&topic, "the checkpoint")?;
        self.producer = Some(producer);
        self.marks.place(cluster, &topic, created)?;
        let checkpoint;
        (checkpoint, self.first_loads) =
            position::read(cluster, &topic).map_err(at_topic(&topic))?;
        if let Some(Checkpoint {
            streams: tracks,
            retired,
            ..
        }) = &checkpoint
        {
            let retired = retired.iter().map(|retired| &retired.feed);
            let feeds = retired.chain(tracks.iter().flat_map(|track| &track.feeds));
            let prepared = feeds.filter(|feed| !feed.incarnation.rows.is_empty());
            self.stored
                .extend(prepared.map(|feed| (feed.target.clone(), feed.clone())));
        }
        Ok(checkpoint)
    }

    pub fn prepare(&mut self, feed: &Arc<Feed>) -> Result<Incarnation> {
        let topic = &feed.target;
        let mark = blueprint(feed)
            .and_then(|topic| self.cluster.ensure(&topic, false))
            .and_then(|created| self.marks.place(&self.cluster, topic, created))
            .map_err(at_topic(topic))?;
        claimed(&mut self.producer)?.warm(topic, &feed.entity)?;
        self.assume_shared(feed, mark.is_shared());
        let widened = if self.format(feed)?.is_widened() {
            WIDENED
        } else {
            ""
        };
        let lifetime = self.lifetime(topic, &mark.token).map_err(at_topic(topic))?;
        Ok(Incarnation {
            rows: lifetime,
            revision: format!("{}{widened}", mark.token),
        })
    }

    pub fn assume_shared(&mut self, feed: &Feed, shared: bool) {
        self.shared.insert(feed.target.clone(), shared);
        self.formats.remove(&feed.id);
    }

    /// A mark can expire from a topic that still has its records. Those are reloaded to be sure,
    /// but must not be taken for lost: history that the source has pruned would go with them.
    fn lifetime(&mut self, topic: &str, token: &str) -> Result<String> {
        let Some(stored) = self.stored.get(topic) else {
            return Ok(token.into());
        };
        let is_same = stored.incarnation.revision.split('+').next() == Some(token);
        if is_same
            || self
                .cluster
                .written(topic)?
                .values()
                .any(|offsets| !offsets.is_empty())
        {
            return Ok(stored.incarnation.rows.clone());
        }
        self.stored.remove(topic);
        Ok(token.into())
    }

    /// Two feeds have one id while a subgraph moves to a new deployment.
    pub fn format(&mut self, feed: &Arc<Feed>) -> Result<Arc<Format>> {
        if let Some(format) = self
            .formats
            .get(&feed.id)
            .filter(|known| Arc::ptr_eq(&known.feed, feed))
        {
            return Ok(format.clone());
        }
        let shared = self
            .shared
            .get(&feed.target)
            .ok_or_else(|| misuse("a feed was not prepared"))?;
        let format = Arc::new(Format::new(feed, *shared)?);
        self.formats.insert(feed.id.clone(), format.clone());
        Ok(format)
    }

    pub fn begin_load(&mut self, feed: &Arc<Feed>, load: &Load, resume: bool) -> Result<bool> {
        if resume {
            return Ok(self.first_loads.get(&feed.id) == Some(&load.epoch));
        }
        self.before_reading()?;
        self.abandon_load(&feed.id);
        let (topic, mut reloads) = (&feed.target, false);
        let scanned = self.cluster.extent(topic).and_then(|extent| {
            self.cluster.scan(topic, extent, |message| {
                reloads = record::feeder(message).map_or(self.adopt, |id| id == feed.id.0);
                Ok(if reloads {
                    ControlFlow::Break(())
                } else {
                    ControlFlow::Continue(())
                })
            })
        });
        scanned.map_err(at_topic(topic))?;
        if reloads {
            self.staged.insert(feed.id.clone(), Staged::default());
        } else {
            self.first_loads.insert(feed.id.clone(), load.epoch);
        }
        Ok(true)
    }

    pub fn write(&mut self, feed: &Arc<Feed>, changes: &[Change]) -> Result<()> {
        let format = self.format(feed)?;
        let record = &mut self.record;
        let Some(staged) = self.staged.get_mut(&feed.id) else {
            let producer = claimed(&mut self.producer)?;
            return changes.iter().try_for_each(|change| {
                let headers = format.encode(change, record)?;
                producer.send(
                    format.topic(),
                    None,
                    record.key.as_bytes(),
                    &record.value,
                    headers,
                )
            });
        };
        for change in changes {
            self.staged_bytes += staged.push(&format, change, record)?;
        }
        if self.staged_bytes > STAGING_MEMORY {
            self.staged_bytes = 0;
            self.staged
                .values_mut()
                .try_for_each(|staged| staged.side.release())?;
        }
        Ok(())
    }

    pub fn finish_load(&mut self, feed: &Arc<Feed>, load: &Load, keep: Keep) -> Result<()> {
        // Another pipeline may have marked the topic at the same moment as this one.
        self.marks.check(&self.cluster)?;
        self.first_loads.remove(&feed.id);
        self.owes_checkpoint = true;
        let Some(staged) = self.staged.remove(&feed.id) else {
            return Ok(());
        };
        self.reconcile(feed, load, Some(keep), staged)
    }

    pub fn abandon_load(&mut self, feed: &FeedId) {
        self.first_loads.remove(feed);
        self.staged.remove(feed);
        self.owes_checkpoint = true;
    }

    pub fn evict(&mut self, feed: &Arc<Feed>, gone: &FeedId, load: &Load) -> Result<()> {
        // Waiting for the load spares the keys that it takes over a tombstone.
        if let Some(staged) = self.staged.get_mut(&feed.id) {
            staged.evicted.push(gone.clone());
            return Ok(());
        }
        let mut nothing = Staged::default();
        nothing.evicted.push(gone.clone());
        self.reconcile(feed, load, None, nothing)
    }

    /// Without `keep`, the feed's own records are no part of this.
    fn reconcile(
        &mut self,
        feed: &Arc<Feed>,
        load: &Load,
        keep: Option<Keep>,
        staged: Staged,
    ) -> Result<()> {
        self.before_reading()?;
        let (format, topic) = (self.format(feed)?, &feed.target);
        let held = self.cluster.extent(topic).and_then(|extent| {
            Held::read(&self.cluster, &format, extent, |message| {
                match (record::feeder(message), keep) {
                    (Some(id), Some(keep)) if id == feed.id.0 => Claim::Ours(keep),
                    (Some(id), _) if staged.evicted.iter().any(|gone| gone.0 == id) => {
                        Claim::Ours(Keep::Nothing)
                    }
                    (None, Some(_)) if self.adopt => Claim::Ours(Keep::Nothing),
                    _ => Claim::Foreign,
                }
            })
        });
        let held = held.map_err(at_topic(topic))?;
        let producer = claimed(&mut self.producer)?;
        let count = reload::publish(producer, &format, load, held, staged.side)?;
        tracing::info!("topic `{topic}`: published {count} differences");
        Ok(())
    }

    fn before_reading(&mut self) -> Result<()> {
        self.owes_checkpoint = true;
        if claimed(&mut self.producer)?.is_open() {
            return Err(misuse("a load began or ended inside a transaction"));
        }
        Ok(())
    }

    pub fn commit(&mut self, checkpoint: &Checkpoint, flush: Flush) -> Result<bool> {
        let producer = claimed(&mut self.producer)?;
        // A transaction right behind another waits for it, so spend none on a position alone.
        let only_moves = !self.owes_checkpoint
            && checkpoint.epoch == self.epoch
            && checkpoint.streams.iter().all(|track| track.serves());
        if flush == Flush::Quick && only_moves && !producer.is_open() {
            return Ok(false);
        }
        let topic = self.cluster.settings.checkpoint_topic();
        position::write(producer, &topic, checkpoint, &self.first_loads)?;
        producer.commit()?;
        (self.owes_checkpoint, self.epoch) = (false, checkpoint.epoch);
        // The runtime probes only while it has nothing to settle.
        if flush == Flush::Durable {
            self.probe()?;
        }
        Ok(true)
    }

    pub fn probe(&mut self) -> Result<()> {
        self.marks.check(&self.cluster)
    }
}

fn blueprint(feed: &Feed) -> Result<Blueprint<'_>> {
    let (name, options) = (&*feed.target, record::options(feed)?);
    if !(1..=249).contains(&name.len()) || !name.chars().all(is_legal) {
        return Err(Error::invalid("that is not a legal name")
            .remedy("use 1 to 249 letters, digits, dots, dashes and underscores"));
    }
    Ok(Blueprint {
        name,
        partitions: options.topic_partitions.map(|count| count.get().into()),
        config: if options.upsert_mode() {
            STATE_TOPIC
        } else {
            LOG_TOPIC
        },
    })
}

pub fn at_topic(topic: &str) -> impl Fn(Error) -> Error {
    move |error| error.at(format_args!("topic `{}`", printable(topic)))
}

fn claimed(producer: &mut Option<Producer>) -> Result<&mut Producer> {
    producer
        .as_mut()
        .ok_or_else(|| misuse("the sink was not claimed"))
}

fn misuse(what: &str) -> Error {
    Error::definite(what).remedy("this is a bug in graphtap; please report it")
}
