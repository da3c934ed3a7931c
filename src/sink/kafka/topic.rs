//! Creates topics, and checks what exactness rests on in them.
//!
//! | What can change, from Kafka's reference of topic settings and its admin API | Answer |
//! |---|---|
//! | `cleanup.policy`, `retention.ms`, `retention.bytes` | Refused where rows would expire, or events be compacted away |
//! | `unclean.leader.election.enable` | Off in new topics, refused where the topic turns it on |
//! | `min.insync.replicas`, the replication factor | 2 of 3 in new topics. Too few replicas delay a write. |
//! | `max.message.bytes`, `max.decompressed.message.bytes` | Batches are made to fit. A larger record stops the sink. |
//! | `message.timestamp.*` | Nothing is ordered by time. A refused timestamp stops the sink. |
//! | CreatePartitions, DeleteRecords, DeleteTopics | The topic is reloaded (`tags.rs`). |
//! | `delete.retention.ms`, `*.compaction.lag.ms`, `min.cleanable.dirty.ratio` | They bound how far a consumer may lag, and leave each key's latest record. |
//! | `segment.*`, `flush.*`, `index.*`, `compression.*`, `local.*`, `remote.*`, `preallocate`, throttles | They change how records are stored, not which. |

use std::time::{Duration, Instant};

use rdkafka::admin::{ConfigEntry, ConfigSource, NewTopic, TopicReplication};
use rdkafka::error::RDKafkaErrorCode as Code;

use super::cluster::Cluster;
use super::errors::{TIMEOUT, classify_code};
use super::options::KafkaOptions;
use crate::model::{Error, Result, printable};

type Setting = (&'static str, &'static str);

const COMPACT: Setting = ("cleanup.policy", "compact");
const KEEP_FOR_EVER: Setting = ("retention.ms", "-1");
const UNCLEAN: &str = "unclean.leader.election.enable";
const BROKERS_DEFAULT: i32 = -1;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Content {
    /// The latest record of a key is its whole truth.
    Rows,
    /// Deletes are records too, and every record counts.
    Events,
    Checkpoints,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Topic {
    pub name: String,
    pub content: Content,
    /// For a new topic, as the file gives them.
    pub partitions: Option<i32>,
    pub replicas: Option<i32>,
    pub may_lose: bool,
}

/// What is found of a topic whose settings are acceptable.
pub struct TopicState {
    pub partitions: i32,
    /// How many offsets have gone from the partitions' starts, unless some are meant to go.
    pub deleted: Option<i64>,
    pub largest_batch: usize,
    /// What could not be checked, or is a risk that the topic has from the broker.
    pub warning: Option<&'static str>,
}

impl Topic {
    pub fn of(options: &KafkaOptions) -> Self {
        Self {
            name: options.topic.clone(),
            content: if options.upsert_mode() {
                Content::Rows
            } else {
                Content::Events
            },
            partitions: options.topic_partitions.map(|count| count.get().into()),
            replicas: options
                .topic_replication_factor
                .map(|count| count.get().into()),
            may_lose: options.allow_lossy_topic == Some(true),
        }
    }

    /// Makes sure that the topic exists or, with `dry_run`, that it could. Returns whether it was
    /// missing and no one else made it.
    pub fn ensure(&self, cluster: &Cluster, dry_run: bool) -> Result<bool> {
        if !(1..=249).contains(&self.name.len()) || !self.name.chars().all(is_legal) {
            return Err(Error::invalid("that is not a legal name")
                .remedy("use 1 to 249 letters, digits, dots, dashes and underscores"));
        }
        if cluster.partitions(&self.name)?.is_some() {
            return Ok(false);
        }
        let mut new = self.ideal(cluster.metadata(Some(&self.name))?.brokers().len());
        let mut refusal = cluster.create(&new, dry_run)?;
        if let Some(Code::PolicyViolation | Code::InvalidConfig | Code::InvalidReplicationFactor) =
            refusal
        {
            self.keep_allowed(cluster, &mut new)?;
            refusal = cluster.create(&new, dry_run)?;
        }
        if let Some(code) = refusal.filter(|code| *code != Code::TopicAlreadyExists) {
            return Err(classify_code(code, &format!("cannot create it: {code}")));
        }
        // The controller answers before the brokers have heard of the topic.
        let start = Instant::now();
        while !dry_run && cluster.partitions(&self.name)?.is_none() {
            if start.elapsed() > TIMEOUT {
                return Err(Error::transient("it was created, but does not appear"));
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        Ok(refusal.is_none())
    }

    fn ideal(&self, brokers: usize) -> NewTopic<'_> {
        // A hosted cluster may show one address for many brokers, and then knows best.
        let most = if brokers > 1 {
            brokers.min(3) as i32
        } else {
            BROKERS_DEFAULT
        };
        let replicas = self.replicas.unwrap_or(most);
        let partitions = self.partitions.unwrap_or(BROKERS_DEFAULT);
        let mut new = NewTopic::new(&self.name, partitions, TopicReplication::Fixed(replicas));
        new.config = match self.content {
            // A week's grace lets consumers see every version.
            Content::Rows => vec![COMPACT, ("min.compaction.lag.ms", "604800000")],
            Content::Events => vec![("cleanup.policy", "delete"), KEEP_FOR_EVER],
            // Only closed segments are compacted.
            Content::Checkpoints => vec![COMPACT, ("segment.bytes", "67108864")],
        };
        new.config.push((UNCLEAN, "false"));
        new.config
            .extend((replicas >= 3).then_some(("min.insync.replicas", "2")));
        new
    }

    /// Leaves out what the broker forbids. Its refusal does not say which setting that is.
    fn keep_allowed(&self, cluster: &Cluster, new: &mut NewTopic<'_>) -> Result<()> {
        let allows = |new: &NewTopic<'_>| cluster.create(new, true).map(|code| code.is_none());
        let mut wanted = std::mem::take(&mut new.config);
        if self.replicas.is_none() && !allows(new)? {
            new.replication = TopicReplication::Fixed(BROKERS_DEFAULT);
            wanted.retain(|(name, _)| *name != "min.insync.replicas");
        }
        if !allows(new)? {
            return Ok(());
        }
        wanted.reverse();
        while let Some(setting) = wanted.pop() {
            new.config.push(setting);
            if !allows(new)? {
                new.config.pop();
                let (topic, (name, value)) = (&self.name, setting);
                tracing::warn!(
                    "topic `{topic}`: leaving out {name}={value}, which the broker forbids"
                );
                wanted.extend((setting == COMPACT).then_some(KEEP_FOR_EVER));
            }
        }
        let keeps_rows = new.config.contains(&COMPACT) || new.config.contains(&KEEP_FOR_EVER);
        if !keeps_rows && self.content != Content::Events && !self.may_lose {
            let cause =
                "the broker allows neither compaction nor endless retention, so rows would expire";
            return Err(Error::definite(cause)
                .remedy("create the topic yourself, or set `allow_lossy_topic: true`"));
        }
        Ok(())
    }

    /// Fails if the topic is missing, or its settings would lose records.
    pub fn inspect(&self, cluster: &Cluster) -> Result<TopicState> {
        let partitions = cluster.partitions(&self.name)?;
        let partitions = partitions.ok_or_else(|| Error::transient("it has been deleted"))?;
        let config = cluster.configs(&[&self.name])?;
        let entry = |name| config.iter().find(|entry| entry.name == name);
        let value = |name| entry(name).and_then(|entry| entry.value.as_deref());
        let policy = value("cleanup.policy");
        let has =
            |word| policy.is_some_and(|policy| policy.split(',').any(|one| one.trim() == word));
        let limits = ["retention.ms", "retention.bytes"]
            .into_iter()
            .filter(|_| has("delete"));
        let expiry = limits
            .filter_map(|name| Some((name, value(name)?)))
            .find(|(_, limit)| !limit.starts_with('-'));
        let unclean = entry(UNCLEAN).filter(|_| value(UNCLEAN) == Some("true"));

        let policy = printable(policy.unwrap_or_default());
        let problem = match (self.content, expiry) {
            _ if self.may_lose => None,
            (Content::Events, _) if has("compact") => Some((
                format!(
                    "cleanup.policy={policy} would compact events away, which `upsert_mode: false` is to keep"
                ),
                "cleanup.policy=delete,retention.ms=-1".into(),
            )),
            (Content::Rows | Content::Checkpoints, Some((name, limit))) => Some((
                format!(
                    "cleanup.policy={policy} with {name}={} lets records expire that are still current",
                    printable(limit)
                ),
                "cleanup.policy=compact".into(),
            )),
            _ => unclean
                .filter(|entry| entry.source == ConfigSource::DynamicTopic)
                .map(|_| {
                    (
                        format!("{UNCLEAN}=true lets a failover lose committed records"),
                        format!("{UNCLEAN}=false"),
                    )
                }),
        };
        if let Some((cause, mend)) = problem {
            return Err(Error::definite(cause).remedy(format!(
                "run `kafka-configs.sh --bootstrap-server {} --alter --entity-type topics --entity-name {} --add-config {mend}`, or set `allow_lossy_topic: true` if that is meant",
                cluster.settings.brokers(),
                self.name,
            )));
        }
        let keeps_all = match self.content {
            Content::Rows => true,
            Content::Events => !config.is_empty() && expiry.is_none(),
            Content::Checkpoints => false,
        };
        let deleted =
            (keeps_all && !self.may_lose).then(|| cluster.deleted(&self.name, partitions));
        Ok(TopicState {
            partitions,
            deleted: deleted.transpose()?,
            largest_batch: largest_batch(&config),
            warning: match unclean {
                _ if self.may_lose => None,
                Some(_) => Some(
                    "the broker allows unclean leader elections, which can lose committed records; set unclean.leader.election.enable=false on the topic",
                ),
                None => config.is_empty().then_some(
                    "its settings cannot be checked; allow the Kafka user to DescribeConfigs it",
                ),
            },
        })
    }
}

/// The largest batch that these settings, of any number of topics, all allow.
pub fn largest_batch(config: &[ConfigEntry]) -> usize {
    let names = ["max.message.bytes", "max.decompressed.message.bytes"];
    let limits = config.iter().filter(|entry| names.contains(&&*entry.name));
    let limits = limits.filter_map(|entry| entry.value.as_ref()?.parse().ok());
    limits.min().unwrap_or(usize::MAX)
}

/// Whether a topic's name may have this character.
pub fn is_legal(c: char) -> bool {
    c.is_ascii_alphanumeric() || ".-_".contains(c)
}

pub fn at_topic(topic: &str) -> impl Fn(Error) -> Error {
    move |error| error.at(format_args!("topic `{}`", printable(topic)))
}
