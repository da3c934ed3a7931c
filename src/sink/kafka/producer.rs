//! Transactions, with a bound on the bytes in flight.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use rdkafka::bindings::rd_kafka_flush;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::ConsumerGroupMetadata;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::message::{DeliveryResult, OwnedHeaders};
use rdkafka::producer::{BaseRecord, Producer as _, ProducerContext, ThreadedProducer};
use rdkafka::{ClientContext, Message, TopicPartitionList};

use super::errors::{BackgroundErrors, POLL, TIMEOUT, classify, classify_code, lock};
use super::settings::Settings;
use crate::model::{Error, Result, printable};

/// The most memory that unacknowledged records hold.
const IN_FLIGHT: usize = 8 << 20;
/// What librdkafka allocates for a record and its headers, beyond the key and value.
const OVERHEAD: usize = 700;
/// librdkafka's thread spins during a flush, so a wait for room flushes only now and then.
const BETWEEN_FLUSHES: Duration = Duration::from_millis(10);
const BRIEF_FLUSH: Duration = Duration::from_millis(1);

pub struct Producer {
    inner: ThreadedProducer<Deliveries>,
    open: bool,
    pub batch_size: usize,
}

#[derive(Default)]
struct Deliveries {
    errors: BackgroundErrors,
    in_flight: AtomicUsize,
    /// Why the broker refused a record.
    refusal: Mutex<Option<Refusal>>,
    /// Signalled when `in_flight` falls to half its bound.
    drained: Condvar,
    /// What each topic holds, for messages.
    entities: Mutex<BTreeMap<String, BTreeSet<String>>>,
}

struct Refusal {
    size: usize,
    error: Error,
}

impl Producer {
    /// Shuts out every earlier producer with this transactional id, and ends the transaction that it
    /// left open.
    pub fn fenced(
        settings: &Settings,
        errors: &BackgroundErrors,
        largest_batch: usize,
    ) -> Result<Self> {
        let mut config = settings.producer();
        let wanted = config.get("batch.size").and_then(|size| size.parse().ok());
        let batch_size = largest_batch.min(wanted.unwrap_or(1));
        config.set("batch.size", batch_size.to_string());
        let deliveries = Deliveries {
            errors: errors.clone(),
            ..Deliveries::default()
        };
        let producer = Self {
            inner: config.create_with_context(deliveries).map_err(classify)?,
            open: false,
            batch_size,
        };
        let init = || producer.inner.init_transactions(POLL);
        producer.resume("the transaction coordinator does not answer", init)?;
        Ok(producer)
    }

    /// Looks up the topic's leaders now, so that its first record need not wait for that.
    pub fn prepare(&self, topic: &str, entity: &str) -> Result<()> {
        lock(&self.inner.context().entities)
            .entry(topic.into())
            .or_default()
            .insert(entity.into());
        let client = self.inner.client();
        client
            .fetch_metadata(Some(topic), TIMEOUT)
            .map_err(classify)?;
        Ok(())
    }

    /// Adds a record to the transaction, which it opens if need be.
    pub fn send(
        &mut self,
        topic: &str,
        partition: i32,
        key: &[u8],
        value: Option<&[u8]>,
        headers: OwnedHeaders,
    ) -> Result<()> {
        self.begin()?;
        let in_flight = &self.inner.context().in_flight;
        if in_flight.load(Ordering::Acquire) > IN_FLIGHT {
            self.drain_to(IN_FLIGHT / 2)?;
        }
        let size = key.len() + value.map_or(0, <[u8]>::len) + OVERHEAD;
        let mut record = BaseRecord::with_opaque_to(topic, size)
            .key(key)
            .headers(headers);
        (record.partition, record.payload) = (Some(partition), value);
        loop {
            in_flight.fetch_add(size, Ordering::AcqRel);
            let Err((error, unsent)) = self.inner.send(record) else {
                return Ok(());
            };
            let others = in_flight.fetch_sub(size, Ordering::AcqRel) - size;
            match error.rdkafka_error_code() {
                // Only if `properties` make librdkafka's queue smaller than ours.
                Some(Code::QueueFull) if others > 0 => self.drain_to(0)?,
                Some(Code::QueueFull | Code::MessageSizeTooLarge) => {
                    return Err(self.inner.context().too_large(topic, key, value).remedy(
                        "raise `message.max.bytes` and `queue.buffering.max.kbytes` in the sink's `properties`",
                    ));
                }
                _ => return Err(self.first_cause(classify(error).at(format!("topic `{topic}`")))),
            }
            record = unsent;
        }
    }

    /// The same for a group's offsets.
    pub fn send_offsets(
        &mut self,
        offsets: &TopicPartitionList,
        group: &ConsumerGroupMetadata,
    ) -> Result<()> {
        self.begin()?;
        let send = || (self.inner).send_offsets_to_transaction(offsets, group, TIMEOUT);
        self.resume("the group's coordinator does not answer", send)
            .map_err(|error| self.first_cause(error))
    }

    fn begin(&mut self) -> Result<()> {
        if !self.open {
            self.inner
                .begin_transaction()
                .map_err(|error| self.first_cause(classify(error)))?;
            self.open = true;
        }
        Ok(())
    }

    pub fn commit(&mut self) -> Result<()> {
        if !self.open {
            return Ok(());
        }
        self.drain_to(0)?;
        self.resume("the broker does not confirm a commit", || {
            // The bindings sleep for 100 ms if librdkafka has yet to free the last report.
            while !self.flush(POLL) {}
            self.inner.commit_transaction(POLL)
        })
        .map_err(|error| self.first_cause(error))?;
        self.open = false;
        Ok(())
    }

    /// Repeats a transactional call, which librdkafka resumes after a timeout.
    fn resume(&self, silence: &str, call: impl Fn() -> Result<(), KafkaError>) -> Result<()> {
        let errors = &self.inner.context().errors;
        let deadline = Instant::now() + TIMEOUT;
        loop {
            match call() {
                Err(KafkaError::Transaction(error)) if error.is_retriable() => errors.check()?,
                other => return other.map_err(classify),
            }
            if Instant::now() > deadline {
                return Err(errors.explain(silence));
            }
        }
    }

    /// For so long, sends batches that are not full too. Returns whether no record is left.
    #[allow(unsafe_code, reason = "the bindings' `flush` lets batches linger")]
    fn flush(&self, time: Duration) -> bool {
        let client = self.inner.client().native_ptr();
        // SAFETY: the client lives as long as `self`, and librdkafka allows the call from any thread.
        let code = unsafe { rd_kafka_flush(client, time.as_millis() as i32) };
        Code::from(code) == Code::NoError
    }

    fn drain_to(&self, bytes: usize) -> Result<()> {
        let deliveries = self.inner.context();
        let mut progress = (usize::MAX, Instant::now());
        loop {
            let refusal = lock(&deliveries.refusal);
            let in_flight = deliveries.in_flight.load(Ordering::Acquire);
            if in_flight <= bytes || refusal.is_some() {
                let refused = refusal.is_some();
                drop(refusal);
                if refused {
                    return Err(self.first_cause(Error::transient("the broker refused a record")));
                }
                return Ok(());
            }
            deliveries.errors.check()?;
            if in_flight < progress.0 {
                progress = (in_flight, Instant::now());
            } else if progress.1.elapsed() > TIMEOUT {
                return Err(deliveries.errors.explain("the broker takes no records"));
            }
            if bytes == 0 {
                drop(refusal);
                self.flush(POLL);
                continue;
            }
            // Full batches leave by themselves, but many partitions may have none.
            let woken = deliveries.drained.wait_timeout(refusal, BETWEEN_FLUSHES);
            let (refusal, wait) = woken.unwrap_or_else(PoisonError::into_inner);
            drop(refusal);
            if wait.timed_out() {
                self.flush(BRIEF_FLUSH);
            }
        }
    }

    /// Once a transaction has failed, every call reports only that. This finds the first cause.
    fn first_cause(&self, error: Error) -> Error {
        if let Some((code, reason)) = self.inner.client().fatal_error() {
            return classify_code(code, &reason);
        }
        // The transaction fails before its records are reported.
        self.flush(POLL);
        let refusal = lock(&self.inner.context().refusal);
        let refused = refusal.as_ref().map(|refusal| refusal.error.clone());
        // Asking for a new transaction is harmless, and is answered with why this one failed.
        let failed = self.inner.begin_transaction().err().map(classify);
        let causes = refused.into_iter().chain([error.clone()]).chain(failed);
        causes.min_by_key(Error::is_transient).unwrap_or(error)
    }
}

impl Drop for Producer {
    /// Consumers cannot read past an open transaction, so do not leave it to time out.
    fn drop(&mut self) {
        if self.open {
            let _ = self.inner.abort_transaction(Duration::from_secs(2));
        }
    }
}

impl ClientContext for Deliveries {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, message: &str) {
        self.errors.log(level, facility, message);
    }

    fn error(&self, error: KafkaError, reason: &str) {
        self.errors.error(error, reason);
    }
}

impl ProducerContext for Deliveries {
    type DeliveryOpaque = usize;

    fn delivery(&self, result: &DeliveryResult<'_>, size: usize) {
        if let Err((error, message)) = result {
            let (key, value) = (message.key(), message.payload());
            let error = match error.rdkafka_error_code() {
                Some(Code::MessageSizeTooLarge | Code::MessageBatchTooLarge) => self
                    .too_large(message.topic(), key.unwrap_or_default(), value)
                    .remedy("raise the topic's `max.message.bytes` above that size"),
                _ => classify(error.clone()).at(format!("topic `{}`", message.topic())),
            };
            // A whole batch is refused together; its largest record is the one to name.
            let rank = |refusal: &Refusal| (!refusal.error.is_transient(), refusal.size);
            let refused = Refusal { size, error };
            let mut known = lock(&self.refusal);
            if known
                .as_ref()
                .is_none_or(|known| rank(known) < rank(&refused))
            {
                *known = Some(refused);
            }
        }
        let left = self.in_flight.fetch_sub(size, Ordering::AcqRel) - size;
        if (left..left + size).contains(&(IN_FLIGHT / 2)) {
            let _waiter_is_asleep = lock(&self.refusal);
            self.drained.notify_all();
        }
    }
}

impl Deliveries {
    fn too_large(&self, topic: &str, key: &[u8], value: Option<&[u8]>) -> Error {
        let value = value.unwrap_or_default();
        let json: serde_json::Value = serde_json::from_slice(value).unwrap_or_default();
        let id = ["/id", "/after/id", "/before/id"]
            .iter()
            .find_map(|path| json.pointer(path));
        let entities = lock(&self.entities).get(topic).cloned().unwrap_or_default();
        Error::definite(printable(&format!(
            "topic `{topic}` does not take the {} bytes of the record for {} with key `{}`{}",
            key.len() + value.len(),
            Vec::from_iter(entities).join(" or "),
            String::from_utf8_lossy(key),
            id.map(|id| format!(" (id {id})")).unwrap_or_default(),
        )))
    }
}
