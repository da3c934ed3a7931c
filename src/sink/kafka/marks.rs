//! Tells a topic from an earlier one of the same name, and notices when pipelines share it.
//!
//! The client library does not show a topic's id. But the broker deletes a topic's committed
//! offsets along with it, and an offset can carry a note. So graphtap commits one such mark on each
//! topic, in a group that consumes nothing. A lost mark only costs a reload, which then finds no
//! differences. Two pipelines that mark a topic at once may overwrite each other; the one that lost
//! sees that at its next check and marks the topic as shared.

use std::collections::BTreeMap;
use std::time::{Duration, Instant, SystemTime};

use rdkafka::consumer::{CommitMode, Consumer};
use rdkafka::{Offset, TopicPartitionList};

use super::cluster::Cluster;
use super::errors::classify;
use crate::checkpoint::FORMAT;
use crate::model::{Error, Result, digest};

/// The broker forgets an offset that is not committed again, by default after a week.
const RENEWAL: Duration = Duration::from_secs(600);
/// So far ahead that no monitor reports the group as lagging.
const OFFSET: Offset = Offset::Offset(1 << 53);
const SHARED: &str = "shared";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Mark {
    pub token: String,
    /// A digest of the only writer's name, or [`SHARED`].
    writer: String,
}

impl Mark {
    pub fn is_shared(&self) -> bool {
        self.writer == SHARED
    }

    fn parse(note: &str) -> Option<Self> {
        let (token, writer) = note.strip_prefix(&format!("{FORMAT} "))?.split_once(' ')?;
        Some(Self {
            token: token.into(),
            writer: writer.into(),
        })
    }
}

/// The marks of the topics that this sink has prepared.
pub struct Marks {
    known: BTreeMap<String, Mark>,
    renewed: Instant,
}

impl Marks {
    pub fn new() -> Self {
        Self {
            known: BTreeMap::new(),
            renewed: Instant::now(),
        }
    }

    /// Marks the topic as one that this pipeline writes. `created` voids any earlier mark.
    pub fn place(&mut self, cluster: &Cluster, topic: &str, created: bool) -> Result<Mark> {
        let me = digest([&cluster.settings.writer], 12);
        let found = read(cluster, [topic])?.remove(topic).filter(|_| !created);
        let mark = match found {
            Some(mark) if mark.writer == me => mark,
            Some(Mark { token, .. }) => Mark {
                token,
                writer: SHARED.into(),
            },
            None => Mark {
                token: digest([&me, &format!("{:?}", SystemTime::now())], 16),
                writer: me,
            },
        };
        // Feeds that are already prepared would go on with the old mark.
        if self.known.get(topic).is_some_and(|known| *known != mark) {
            return Err(changed(topic));
        }
        write(cluster, [(topic, &mark)])?;
        self.known.insert(topic.into(), mark.clone());
        Ok(mark)
    }

    /// Fails if a topic is not the one it was.
    pub fn check(&mut self, cluster: &Cluster) -> Result<()> {
        let marks = || {
            self.known
                .iter()
                .map(|(topic, mark)| (topic.as_str(), mark))
        };
        let found = read(cluster, marks().map(|(topic, _)| topic))?;
        if let Some((topic, _)) = marks().find(|(topic, mark)| found.get(*topic) != Some(mark)) {
            return Err(changed(topic));
        }
        if self.renewed.elapsed() > RENEWAL && !self.known.is_empty() {
            write(cluster, marks())?;
            self.renewed = Instant::now();
        }
        Ok(())
    }
}

fn changed(topic: &str) -> Error {
    Error::transient(format!(
        "topic `{topic}` has been deleted, or another pipeline has begun to write to it"
    ))
}

pub fn read<'a>(
    cluster: &Cluster,
    topics: impl IntoIterator<Item = &'a str>,
) -> Result<BTreeMap<String, Mark>> {
    let mut wanted = TopicPartitionList::new();
    for topic in topics {
        wanted.add_partition(topic, 0);
    }
    if wanted.count() == 0 {
        return Ok(BTreeMap::new());
    }
    let found = cluster.ask(|timeout| {
        let found = cluster
            .consumer
            .committed_offsets(wanted.clone(), timeout)?;
        found
            .elements()
            .iter()
            .try_for_each(|offset| offset.error())?;
        Ok(found)
    })?;
    let marks = found
        .elements()
        .into_iter()
        .filter_map(|offset| Some((offset.topic().into(), Mark::parse(offset.metadata())?)));
    Ok(marks.collect())
}

fn write<'a>(
    cluster: &Cluster,
    marks: impl IntoIterator<Item = (&'a str, &'a Mark)>,
) -> Result<()> {
    let mut offsets = TopicPartitionList::new();
    for (topic, Mark { token, writer }) in marks {
        let mut offset = offsets.add_partition(topic, 0);
        offset.set_offset(OFFSET).map_err(classify)?;
        offset.set_metadata(format!("{FORMAT} {token} {writer}"));
    }
    cluster.ask(|_| cluster.consumer.commit(&offsets, CommitMode::Sync))
}
