//! Requests to the brokers, other than a producer's.

use std::collections::BTreeMap;
use std::ops::{ControlFlow, Range};
use std::sync::Mutex;
use std::thread::sleep;
use std::time::{Duration, Instant};

use rdkafka::admin::{AdminClient, AdminOptions, ConfigEntry, NewTopic, ResourceSpecifier};
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::message::BorrowedMessage;
use rdkafka::metadata::Metadata;
use rdkafka::{Message, Offset, TopicPartitionList};
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

use super::errors::{BackgroundErrors, POLL, TIMEOUT, classify, lock};
use super::settings::Settings;
use crate::model::{Error, Result};

/// A little more than the transaction timeout, after which the broker ends a dead writer's.
const OPEN_TRANSACTION_WAIT: Duration = Duration::from_secs(140);
const LOGIN_ATTEMPTS: u32 = 3;

/// Offsets to read, by partition.
pub type Extent = BTreeMap<i32, Range<i64>>;

pub struct Cluster {
    pub settings: Settings,
    pub errors: BackgroundErrors,
    pub consumer: BaseConsumer<BackgroundErrors>,
    admin: AdminClient<BackgroundErrors>,
    /// Held during a scan, so that no other thread polls its records away.
    polling: Mutex<()>,
    runtime: Handle,
}

impl Cluster {
    /// Returns once a broker has answered about `topic`.
    pub fn connect(
        settings: &Settings,
        topic: &str,
        closed: &CancellationToken,
        runtime: &Handle,
    ) -> Result<Self> {
        let mut attempt = 1;
        loop {
            let errors = BackgroundErrors {
                closed: closed.clone(),
                ..Default::default()
            };
            let consumer = settings.consumer().create_with_context(errors.clone());
            let admin = settings.admin().create_with_context(errors.clone());
            let cluster = Self {
                settings: settings.clone(),
                consumer: consumer.map_err(classify)?,
                admin: admin.map_err(classify)?,
                errors,
                polling: Mutex::default(),
                runtime: runtime.clone(),
            };
            let Err(error) = cluster.metadata(Some(topic)) else {
                return Ok(cluster);
            };
            let failed_login = lock(&cluster.errors.seen).failed_login.take();
            match failed_login {
                Some(_) if attempt < LOGIN_ATTEMPTS => attempt += 1,
                refusal => return Err(refusal.unwrap_or(error)),
            }
        }
    }

    /// Lets the consumer report what went wrong in the background, and fails if that is final.
    fn poll_errors(&self) -> Result<()> {
        if let Ok(_polling) = self.polling.try_lock() {
            let (wait, start) = (Duration::from_millis(1), Instant::now());
            while self.consumer.poll(wait).is_some() && start.elapsed() < 2 * wait {}
        }
        self.errors.check()
    }

    /// Repeats a request while it fails for a passing reason, such as a leader election. Each try
    /// gets longer, so a refusal is noticed early and a distant broker still has time.
    pub fn request<T>(&self, request: impl Fn(Duration) -> KafkaResult<T>) -> Result<T> {
        let start = Instant::now();
        loop {
            let error = match request(POLL + start.elapsed()) {
                Ok(answer) => return Ok(answer),
                Err(error) => classify(error),
            };
            self.poll_errors()?;
            if !error.is_transient() {
                return Err(error);
            }
            let all_down = std::mem::take(&mut lock(&self.errors.seen).all_down);
            if all_down || start.elapsed() > TIMEOUT {
                return Err(self.errors.explain(&error.message));
            }
            sleep(Duration::from_millis(20));
        }
    }

    /// The brokers, and one topic or all.
    pub fn metadata(&self, topic: Option<&str>) -> Result<Metadata> {
        self.request(|timeout| self.consumer.fetch_metadata(topic, timeout))
    }

    pub fn topic_names(&self) -> Result<Vec<String>> {
        let metadata = self.metadata(None)?;
        Ok(metadata
            .topics()
            .iter()
            .map(|topic| topic.name().into())
            .collect())
    }

    /// How many partitions the topic has; `None` if there is no such topic.
    pub fn partitions(&self, topic: &str) -> Result<Option<i32>> {
        self.request(|timeout| {
            let metadata = self.consumer.fetch_metadata(Some(topic), timeout)?;
            let found = metadata.topics().first();
            match found.map(|found| (found.partitions().len(), found.error().map(Code::from))) {
                Some((_, Some(Code::UnknownTopicOrPartition))) | Some((0, None)) | None => Ok(None),
                Some((count, None)) => Ok(Some(count as i32)),
                Some((_, Some(code))) => Err(KafkaError::MetadataFetch(code)),
            }
        })
    }

    /// Returns the code with which the broker refused, if it did.
    pub fn create(&self, topic: &NewTopic<'_>, dry_run: bool) -> Result<Option<Code>> {
        let options = admin_options().validate_only(dry_run);
        let results = self
            .runtime
            .block_on(self.admin.create_topics([topic], &options));
        Ok(results
            .map_err(classify)?
            .pop()
            .and_then(|result| Some(result.err()?.1)))
    }

    pub fn delete(&self, topic: &str) -> Result<()> {
        let request = self.admin.delete_topics(&[topic], &admin_options());
        let result = self.runtime.block_on(request).map_err(classify)?.pop();
        match result.and_then(|result| Some(result.err()?.1)) {
            None | Some(Code::UnknownTopicOrPartition) => Ok(()),
            Some(code) => Err(
                Error::definite(format!("the broker does not delete it: {code}"))
                    .remedy("give the user the ACL Delete on it, or delete it yourself"),
            ),
        }
    }

    /// The settings of all these topics, in one list. It has none that the user may not see.
    pub fn configs(&self, topics: &[&str]) -> Result<Vec<ConfigEntry>> {
        let topics = Vec::from_iter(topics.iter().map(|name| ResourceSpecifier::Topic(name)));
        let found = self
            .runtime
            .block_on(self.admin.describe_configs(&topics, &admin_options()));
        let found = found.map_err(classify)?.into_iter().flatten();
        Ok(found.flat_map(|topic| topic.entries).collect())
    }

    /// How many offsets the partitions have lost from their starts.
    pub fn deleted(&self, topic: &str, partitions: i32) -> Result<i64> {
        let starts = self.request(|timeout| {
            let starts = positions(topic, (0..partitions).map(|n| (n, Offset::Beginning)))?;
            let starts = self.consumer.offsets_for_times(starts, timeout)?;
            starts
                .elements()
                .iter()
                .try_for_each(|start| start.error())?;
            Ok(starts)
        })?;
        let starts = starts.elements().into_iter();
        Ok(starts
            .filter_map(|start| start.offset().to_raw())
            .map(|n| n.max(0))
            .sum())
    }

    /// The offsets that are below every open transaction.
    pub fn stable(&self, topic: &str, partition: i32) -> Result<Range<i64>> {
        let ends =
            self.request(|timeout| self.consumer.fetch_watermarks(topic, partition, timeout));
        ends.map(|(start, end)| start..end)
    }

    /// The partitions that anything has been written to, committed or not.
    pub fn written(&self, topic: &str) -> Result<Extent> {
        let count = self.partitions(topic)?;
        let count = count.ok_or_else(|| Error::transient("it has been deleted"))?;
        let (admin, mut extent) = (self.admin.inner(), Extent::new());
        for n in 0..count {
            let (start, end) = self.request(|timeout| admin.fetch_watermarks(topic, n, timeout))?;
            extent.extend((start < end).then_some((n, start..end)));
        }
        Ok(extent)
    }

    /// The same, once it can all be read: records that are committed may lie behind another
    /// producer's open transaction, so this waits for those to end.
    pub fn readable(&self, topic: &str) -> Result<Extent> {
        let (extent, start, mut told) = (self.written(topic)?, Instant::now(), false);
        for (&partition, offsets) in &extent {
            while self.stable(topic, partition)?.end < offsets.end {
                self.poll_errors()?;
                if start.elapsed() > Duration::from_secs(2) && !std::mem::replace(&mut told, true) {
                    tracing::info!(
                        "topic `{topic}`: waiting for another producer's open transaction"
                    );
                }
                if start.elapsed() > OPEN_TRANSACTION_WAIT {
                    return Err(Error::transient(format!(
                        "another producer keeps a transaction open on partition {partition}"
                    )));
                }
                sleep(Duration::from_millis(20));
            }
        }
        Ok(extent)
    }

    /// Shows `visit` the committed records in the extent, in order within each partition.
    pub fn scan(
        &self,
        topic: &str,
        mut extent: Extent,
        mut visit: impl FnMut(&BorrowedMessage<'_>) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        if extent.is_empty() {
            return Ok(());
        }
        let _polling = lock(&self.polling);
        let starts = extent
            .iter()
            .map(|(n, offsets)| (*n, Offset::Offset(offsets.start)));
        let assigned = positions(topic, starts).and_then(|starts| self.consumer.assign(&starts));
        assigned.map_err(classify)?;
        let mut heard = Instant::now();
        while !extent.is_empty() {
            match self.consumer.poll(POLL) {
                Some(Ok(message)) => {
                    heard = Instant::now();
                    let (partition, offset) = (message.partition(), message.offset());
                    let end = extent.get(&partition).map_or(0, |offsets| offsets.end);
                    if offset < end && visit(&message)?.is_break() {
                        break;
                    }
                    if offset + 1 >= end {
                        extent.remove(&partition);
                    }
                }
                Some(Err(KafkaError::PartitionEOF(partition))) => _ = extent.remove(&partition),
                _ if heard.elapsed() > TIMEOUT => {
                    return Err(self.errors.explain("the broker sends no records"));
                }
                _ => {}
            }
            self.errors.check()?;
        }
        self.consumer.unassign().map_err(classify)
    }
}

fn admin_options() -> AdminOptions {
    let options = AdminOptions::new().request_timeout(Some(TIMEOUT));
    options.operation_timeout(Some(TIMEOUT))
}

fn positions(
    topic: &str,
    mut offsets: impl Iterator<Item = (i32, Offset)>,
) -> KafkaResult<TopicPartitionList> {
    let mut list = TopicPartitionList::new();
    offsets
        .try_for_each(|(partition, offset)| list.add_partition_offset(topic, partition, offset))?;
    Ok(list)
}
