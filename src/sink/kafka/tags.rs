//! Tells a topic from an earlier one of the same name, and notices what else calls for a reload.
//!
//! The client library does not show a topic's id. But the broker deletes a topic's committed offsets
//! along with it, and an offset can carry text. So graphtap commits one such tag on each topic, in a
//! group that consumes nothing. A lost tag only costs a reload, which then finds no differences. Pipelines
//! that share a topic share its tag, and a write that missed another's could drop that one's claim. So
//! a tag is written under a [`Lock`], and only if it changes or grows old.

use std::time::SystemTime;

use rdkafka::consumer::{CommitMode, Consumer};
use rdkafka::{Offset, TopicPartitionList};

use super::claims::Claims;
use super::cluster::Cluster;
use super::errors::{BackgroundErrors, classify};
use super::producer::Producer;
use super::settings::Settings;
use super::topic::TopicState;
use crate::checkpoint::{FORMAT, Incarnation};
use crate::model::{Error, Result, digest};

/// A tag's offset is this, which no monitor reports as lagging, plus the second that it was written in.
const BASE_OFFSET: i64 = 1 << 53;
/// The broker forgets a tag that is not committed again, by default after a week. A running pipeline
/// renews one of this age, in seconds.
pub const RENEWAL_AGE: u64 = 3600;
/// A start waits for each renewal, so it renews only one of this age.
pub const RENEWAL_AGE_AT_START: u64 = 12 * 3600;
const SHARED: &str = "shared";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Tag {
    /// A new one reloads every feed of the topic, in every pipeline.
    pub token: String,
    /// A digest of the only pipeline that writes to the topic. `None` if several do.
    pub owner: Option<String>,
    /// `None` in a tag of release 0.1.
    pub partitions: Option<i32>,
    deleted: i64,
    pub claims: Claims,
}

impl Tag {
    pub fn new(settings: &Settings, state: &TopicState) -> Self {
        let owner = digest([&settings.context.pipeline], 12);
        Self {
            token: digest([&owner, &format!("{:?}", SystemTime::now())], 16),
            owner: Some(owner),
            partitions: Some(state.partitions),
            deleted: state.deleted.unwrap_or(0),
            claims: Claims::default(),
        }
    }

    pub fn is_only_ours(&self, settings: &Settings) -> bool {
        // Release 0.1 named the pipeline by its `transactional.id`, if the file set one.
        let names = [&settings.context.pipeline, &settings.transactional_id];
        names
            .iter()
            .any(|name| self.owner == Some(digest([name], 12)))
    }

    /// Whether a feed was loaded under this very token.
    pub fn is_of(&self, loaded: Option<&Incarnation>) -> bool {
        loaded.is_some_and(|loaded| Revision::of(loaded).token == self.token)
    }

    /// Whether it is that tag, with at most some more claims.
    pub fn continues(&self, earlier: &Self) -> bool {
        let claims = self.claims.clone();
        self.claims.includes(&earlier.claims)
            && *self
                == Self {
                    claims,
                    ..earlier.clone()
                }
    }

    /// What has happened to the topic since it was tagged, if that calls for a reload.
    pub fn change(&self, state: &TopicState) -> Option<&'static str> {
        if self
            .partitions
            .is_some_and(|count| count != state.partitions)
        {
            return Some("its number of partitions has changed, which moves keys");
        }
        (state.deleted > Some(self.deleted)).then_some("records have been deleted from it")
    }

    /// The tag once this pipeline writes to the topic as it is now.
    pub fn updated(self, settings: &Settings, state: &TopicState, reload: bool) -> Self {
        let new = Self::new(settings, state);
        Self {
            owner: new.owner.filter(|_| self.is_only_ours(settings)),
            token: if reload { new.token } else { self.token },
            partitions: new.partitions,
            deleted: self.deleted.max(new.deleted),
            claims: self.claims,
        }
    }

    fn parse(text: &str) -> Option<Self> {
        let mut words = text.strip_prefix(&format!("{FORMAT} "))?.split(' ');
        Some(Self {
            token: words.next()?.into(),
            owner: Some(words.next()?.into()).filter(|owner| owner != SHARED),
            partitions: words.next().and_then(|count| count.parse().ok()),
            deleted: words
                .next()
                .and_then(|count| count.parse().ok())
                .unwrap_or(0),
            claims: Claims::parse(words),
        })
    }
}

/// The stored [`Incarnation::revision`]. A change of keys is a reload too.
pub struct Revision<'a> {
    pub token: &'a str,
    pub widened: bool,
}

impl<'a> Revision<'a> {
    const WIDENED: &'static str = "+wide";

    pub fn of(incarnation: &'a Incarnation) -> Self {
        let token = incarnation.revision.strip_suffix(Self::WIDENED);
        Self {
            token: token.unwrap_or(&incarnation.revision),
            widened: token.is_some(),
        }
    }

    pub fn stored(&self) -> String {
        [self.token, if self.widened { Self::WIDENED } else { "" }].concat()
    }
}

pub fn read(cluster: &Cluster, topic: &str) -> Result<Option<Tag>> {
    Ok(read_with_age(cluster, topic)?.0)
}

/// Also its age in seconds.
pub fn read_with_age(cluster: &Cluster, topic: &str) -> Result<(Option<Tag>, u64)> {
    let mut wanted = TopicPartitionList::new();
    wanted.add_partition(topic, 0);
    cluster.request(|timeout| {
        let found = cluster
            .consumer
            .committed_offsets(wanted.clone(), timeout)?;
        let Some(offset) = found.elements().pop() else {
            return Ok((None, 0));
        };
        offset.error()?;
        let age = offset_now().abs_diff(offset.offset().to_raw().unwrap_or_default());
        Ok((Tag::parse(offset.metadata()), age))
    })
}

/// Replaces the topic's tag by what `next` makes of it, and returns that.
pub fn update(
    cluster: &Cluster,
    topic: &str,
    renewal_age: u64,
    next: impl Fn(Option<Tag>) -> Result<Tag>,
) -> Result<Tag> {
    let (found, age) = read_with_age(cluster, topic)?;
    let mut tag = next(found.clone())?;
    if found.as_ref() == Some(&tag) && age <= renewal_age {
        return Ok(tag);
    }
    let lock = match Lock::take(cluster, topic) {
        // Release 0.1 took no lock, so its user may be allowed only the pipeline's own id.
        Err(error) if !error.is_transient() && tag.claims == Claims::default() => {
            let offsets = offsets(topic, &tag)?;
            cluster.request(|_| cluster.consumer.commit(&offsets, CommitMode::Sync))?;
            return Ok(tag);
        }
        lock => lock?,
    };
    let locked = read(cluster, topic)?;
    if locked != found {
        tag = next(locked)?;
    }
    lock.write(cluster, topic, &tag)?;
    Ok(tag)
}

/// Taken before a tag is read, it writes one only if no one has taken it since. It is a transactional
/// id of the topic's own, whose earlier holder the broker fences, however late that one's write comes.
struct Lock(Producer);

impl Lock {
    fn take(cluster: &Cluster, topic: &str) -> Result<Self> {
        let mut settings = cluster.settings.clone();
        settings.transactional_id = format!("graphtap.topics.{}", digest([topic], 12));
        Producer::fenced(&settings, &BackgroundErrors::default(), usize::MAX).map(Self)
    }

    fn write(mut self, cluster: &Cluster, topic: &str, tag: &Tag) -> Result<()> {
        let group = cluster.consumer.group_metadata();
        let group = group.ok_or_else(|| Error::transient("the consumer has no group"))?;
        self.0.send_offsets(&offsets(topic, tag)?, &group)?;
        self.0.commit()?;
        // Closing waits for the client's threads, which takes as long as all the rest.
        drop(std::thread::Builder::new().spawn(|| drop(self)));
        Ok(())
    }
}

fn offset_now() -> i64 {
    BASE_OFFSET + chrono::Utc::now().timestamp()
}

fn offsets(topic: &str, tag: &Tag) -> Result<TopicPartitionList> {
    let (owner, partitions) = (tag.owner.as_deref(), tag.partitions.unwrap_or(0));
    let (token, owner, deleted) = (&tag.token, owner.unwrap_or(SHARED), tag.deleted);
    let mut offsets = TopicPartitionList::new();
    let mut offset = offsets.add_partition(topic, 0);
    let now = Offset::Offset(offset_now());
    offset.set_offset(now).map_err(classify)?;
    let claims = &tag.claims;
    offset.set_metadata(format!(
        "{FORMAT} {token} {owner} {partitions} {deleted}{claims}"
    ));
    Ok(offsets)
}
