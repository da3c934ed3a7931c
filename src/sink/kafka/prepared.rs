//! The topics that a connection writes to: their incarnations, and the check that they stay as they are.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::cluster::Cluster;
use super::tags::{self, RENEWAL_AGE, RENEWAL_AGE_AT_START, Revision, Tag};
use super::topic::{Topic, TopicState, at_topic};
use super::{checkpoints, upgrade};
use crate::checkpoint::{Checkpoint, Incarnation};
use crate::model::{Error, FeedId, Result};
use crate::sink::Feed;
use crate::sink::protocol::events::read_back::sharing;

const CHECK_INTERVAL: Duration = Duration::from_secs(2);

pub struct PreparedTopics {
    cluster: Arc<Cluster>,
    /// What the checkpoint said of each topic when it was claimed.
    stored: BTreeMap<String, Incarnation>,
    prepared: BTreeMap<String, (Topic, Tag)>,
    /// The feeds that it had prepared.
    feeds: BTreeSet<FeedId>,
    /// Runs beside the commits, so as not to delay them.
    checking: Option<JoinHandle<Result<()>>>,
    checked: Instant,
}

impl PreparedTopics {
    pub fn new(cluster: &Arc<Cluster>) -> Self {
        Self {
            cluster: cluster.clone(),
            stored: BTreeMap::new(),
            prepared: BTreeMap::new(),
            feeds: BTreeSet::new(),
            checking: None,
            checked: Instant::now(),
        }
    }

    pub fn remember(&mut self, checkpoint: &Checkpoint) {
        for feed in checkpoint.prepared_feeds() {
            (self.stored).insert(feed.target.clone(), feed.incarnation.clone());
            self.feeds.insert(feed.id.clone());
        }
    }

    /// Keys stay with the count that a topic was prepared with, until a reload moves them.
    pub fn partitions(&self, topic: &str) -> Result<Option<i32>> {
        let prepared = self.prepared.get(topic);
        prepared.map_or_else(
            || self.cluster.partitions(topic),
            |(_, tag)| Ok(tag.partitions),
        )
    }

    pub fn prepare(&mut self, feed: &Feed, batch_size: usize) -> Result<Incarnation> {
        let (cluster, topic) = (&*self.cluster, Topic::of(feed.options.get()?));
        let (name, created) = (&feed.target, topic.ensure(cluster, false)?);
        let state = inspect(cluster, &topic, batch_size)?;
        let tag = tags::update(cluster, name, RENEWAL_AGE_AT_START, |found| {
            let mut tag = self.next_tag(feed, found, created, &state)?;
            if sharing::is_at_risk(feed) {
                let known = (self.stored.get(name)).filter(|_| self.feeds.contains(&feed.id));
                let joins = !tag.is_of(known);
                tag.claims.add(&cluster.settings, feed, joins)?;
            }
            // Feeds that are already prepared would go on under the old tag.
            match self.prepared.get(name) {
                Some((_, known)) if !tag.continues(known) => Err(Error::transient(REPLACED)),
                _ => Ok(tag),
            }
        })?;

        // A topic with a new token may still have rows, such as history that the source has pruned.
        let is_new = |old| !tag.is_of(Some(old));
        if self.stored.get(name).is_some_and(is_new) && cluster.written(name)?.is_empty() {
            self.stored.remove(name);
        }
        let rows = self.stored.get(name).map_or(&tag.token, |old| &old.rows);
        let widened = feed.shape.widens && (feed.shared || tag.owner.is_none());
        let token = &tag.token;
        let incarnation = Incarnation {
            rows: rows.clone(),
            revision: Revision { token, widened }.stored(),
        };
        self.prepared.insert(name.clone(), (topic, tag));
        Ok(incarnation)
    }

    /// The tag that the topic should have from now on.
    fn next_tag(
        &self,
        feed: &Feed,
        found: Option<Tag>,
        created: bool,
        state: &TopicState,
    ) -> Result<Tag> {
        let (cluster, topic) = (&self.cluster, &feed.target);
        let Some(tag) = found.clone().filter(|_| !created) else {
            // If a shared topic's tag has expired, the other pipeline's records are still there.
            let (old, mut tag) = (self.stored.get(topic), Tag::new(&cluster.settings, state));
            let was_shared = old.is_some_and(|old| Revision::of(old).widened) && !feed.shared;
            if was_shared && !cluster.written(topic)?.is_empty() {
                tag.owner = None;
            }
            // A pipeline that did not create the topic may still have been the first to claim it.
            tag.claims = found.map(|found| found.claims).unwrap_or_default();
            return Ok(tag);
        };
        let mut change = tag.change(state);
        // The tag of release 0.1 is about to be replaced, so this scan happens once.
        if tag.partitions.is_none() {
            change = upgrade::reason_to_reload(cluster, feed, state.partitions)?.or(change);
        }
        change.inspect(|change| tracing::warn!("topic `{topic}`: reloading it, because {change}"));
        Ok(tag.updated(&cluster.settings, state, change.is_some()))
    }

    /// Reports the last check of all topics, and starts the next when it is due.
    pub fn probe(&mut self, batch_size: usize) -> Result<()> {
        if let Some(done) = self.checking.take_if(|check| check.is_finished()) {
            self.checked = Instant::now();
            let failed = |_| Error::transient("the check of the topics has failed");
            done.join().map_err(failed)??;
        }
        if self.checking.is_some() || self.checked.elapsed() < CHECK_INTERVAL {
            return Ok(());
        }
        let (cluster, prepared) = (self.cluster.clone(), self.prepared.clone());
        let thread = std::thread::Builder::new().spawn(move || {
            let own = checkpoints::topic(&cluster.settings);
            own.inspect(&cluster).map_err(at_topic(&own.name))?;
            prepared.iter().try_for_each(|(name, (topic, tag))| {
                check(&cluster, topic, tag, batch_size).map_err(at_topic(name))
            })
        });
        let failed = |error| Error::transient(format!("cannot start a thread: {error}"));
        self.checking = Some(thread.map_err(failed)?);
        Ok(())
    }
}

const REPLACED: &str =
    "it has been deleted or changed, or another pipeline has begun to write to it";

/// Fails if the topic no longer has this tag, or needs another. Renews the tag when that is due.
fn check(cluster: &Cluster, topic: &Topic, tag: &Tag, batch_size: usize) -> Result<()> {
    cluster.errors.check()?;
    let change = tag.change(&inspect(cluster, topic, batch_size)?);
    let same = |now: Option<Tag>| {
        let now = now.filter(|now| now.continues(tag));
        now.ok_or_else(|| Error::transient(REPLACED))
    };
    let (now, age) = tags::read_with_age(cluster, &topic.name)?;
    same(now)?;
    // Another pipeline may be renewing it too. If not, the next check tries again.
    if age > RENEWAL_AGE
        && let Err(error) = tags::update(cluster, &topic.name, RENEWAL_AGE, same)
    {
        tracing::debug!(
            "cannot renew the tag of `{}`: {}",
            topic.name,
            error.message
        );
    }
    change.map_or(Ok(()), |change| Err(Error::transient(change)))
}

fn inspect(cluster: &Cluster, topic: &Topic, batch_size: usize) -> Result<TopicState> {
    let state = topic.inspect(cluster)?;
    // The next connection makes its batches smaller.
    if state.largest_batch < batch_size {
        return Err(Error::transient("its `max.message.bytes` has been lowered"));
    }
    Ok(state)
}
