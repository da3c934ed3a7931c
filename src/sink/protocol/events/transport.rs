//! JSON events in batches, for a destination that can only be sent to.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use serde_json::Value;
use tokio::time::Instant;

use super::fence::Fence;
use super::log::{EventLog, LoadEnd};
use super::marker;
use super::ops::Ops;
use super::stream::EventStream;
use crate::model::{Change, Error, Op, Result};
use crate::retry::Backoff;
use crate::sink::json::{JsonEncoder, add_member};
use crate::sink::send_error::SendError;
use crate::sink::{Capabilities, Context, Feed, Flush, Sink};

/// Bounds what a crash repeats.
const BATCHES_PER_CHECKPOINT: u64 = 100;
/// A failed sink resumes from its checkpoint, so a flaky or rate-limited peer might never get
/// through a backlog. A batch that has others behind it in that way is retried for this long.
const RETRY_TIME: Duration = Duration::from_secs(5);
/// The same for a peer that says when to come back.
const RETRY_TIME_IF_ASKED: Duration = Duration::from_secs(120);

#[async_trait]
pub trait Transport: Send + 'static {
    /// Fails if the sink's keys do not fit the feed.
    fn format(&self, feed: &Feed) -> Result<Box<dyn EventFormat>>;

    fn ops(&self, feed: &Feed) -> Result<Ops>;

    /// Fails if the peer is known not to take events. Sends none.
    async fn check(&mut self) -> Result<()> {
        Ok(())
    }

    /// Returns once the peer has all of the events, of which there is at least one. It must not wait
    /// for ever on a silent peer, and may be called again after a transient error. A batch that is too
    /// large is split.
    async fn send(&mut self, events: &[Event<'_>]) -> Result<(), SendError>;

    fn limits(&self) -> Limits {
        Limits::default()
    }
}

/// Spells one feed's events. [`JsonEncoder`] is the usual one.
pub trait EventFormat: Send + Sync {
    fn write(&self, change: &Change, id: &str, out: &mut Vec<u8>) -> Result<()>;

    /// Appends the marker that ends a reload, or nothing if the format has none.
    fn write_marker(
        &self,
        delete: &Change,
        id: &str,
        end: &Value,
        out: &mut Vec<u8>,
    ) -> Result<()> {
        self.write(delete, id, out)?;
        add_member(out, marker::MEMBER, end);
        Ok(())
    }
}

impl EventFormat for JsonEncoder {
    fn write(&self, change: &Change, id: &str, out: &mut Vec<u8>) -> Result<()> {
        self.encode_standalone(change, id, out)
    }
}

pub struct Event<'a> {
    pub id: String,
    /// As the transport's format wrote it.
    pub json: Vec<u8>,
    pub feed: &'a Feed,
    pub change: &'a Change,
}

impl Event<'_> {
    /// Names the row in an error about it.
    pub fn blame(&self, error: Error) -> Error {
        self.feed.in_row(error, self.change)
    }
}

/// The most in one batch. A larger event is sent alone.
#[derive(Debug, Clone, Copy)]
pub struct Limits {
    pub events: usize,
    pub bytes: usize,
}

impl Limits {
    /// Those of a sink whose transport has these limits.
    pub fn capabilities(self) -> Capabilities {
        Capabilities {
            keeps_events: true,
            only_forward: true,
            commit_every: Some(self.events as u64 * BATCHES_PER_CHECKPOINT),
            ..Capabilities::default()
        }
    }
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            events: 10_000,
            bytes: 1_000_000,
        }
    }
}

/// The sink that sends through `transport`. `key` is that of [`Fence::new`].
pub fn over(context: &Context, key: &str, transport: impl Transport) -> Box<dyn Sink> {
    let fence = Fence::new(context, key);
    let log = JsonLog {
        fence: fence.clone(),
        limits: transport.limits(),
        transport: Box::new(transport),
        sent: 0,
    };
    EventStream::boxed(fence, log)
}

struct JsonLog {
    fence: Arc<Fence>,
    transport: Box<dyn Transport>,
    limits: Limits,
    /// Batches since the last checkpoint.
    sent: u64,
}

impl JsonLog {
    /// Sends a batch, in parts if the peer finds it too large.
    async fn deliver(&mut self, mut events: &[Event<'_>]) -> Result<()> {
        let mut count = events.len();
        while !events.is_empty() {
            let (part, rest) = events.split_at(count.min(events.len()));
            match (self.send(part).await, part) {
                (Ok(()), _) => events = rest,
                (Err(SendError::Other(error)), _) => return Err(error),
                (Err(SendError::TooLarge(error)), [one]) => return Err(one.blame(error)),
                (Err(SendError::TooLarge(_)), _) => {
                    count = part.len() / 2;
                    let bytes: usize = part.iter().map(|event| event.json.len()).sum();
                    self.limits.bytes = bytes / 2;
                }
            }
        }
        Ok(())
    }

    async fn send(&mut self, events: &[Event<'_>]) -> Result<(), SendError> {
        let (mut failing_since, mut backoff) = (None, Backoff::default());
        loop {
            self.fence.check()?;
            let error = match self.transport.send(events).await {
                Err(SendError::Other(error)) if error.is_transient() && self.sent > 0 => error,
                result => return result.map(|()| self.sent += 1),
            };
            let pause = backoff.after(&error);
            let time = error
                .retry_after
                .map_or(RETRY_TIME, |_| RETRY_TIME_IF_ASKED);
            if failing_since.get_or_insert_with(Instant::now).elapsed() + pause > time {
                return Err(error.into());
            }
            tokio::time::sleep(pause).await;
        }
    }
}

#[async_trait]
impl EventLog for JsonLog {
    async fn check(&mut self, feeds: &[Arc<Feed>]) -> Vec<Error> {
        let misfit = |feed: &Arc<Feed>| self.transport.format(feed).err();
        let errors = Vec::from_iter(feeds.iter().find_map(misfit));
        let refusal = self.transport.check().await.err();
        errors.into_iter().chain(refusal).collect()
    }

    async fn append(&mut self, feed: &Arc<Feed>, mut changes: Vec<Change>) -> Result<()> {
        let (format, ops) = (self.transport.format(feed)?, self.transport.ops(feed)?);
        changes.retain(|change| ops.includes(change.op));
        let (mut batch, mut bytes) = (Vec::new(), 0);
        for change in &changes {
            let mut event = Event {
                id: String::with_capacity(64),
                json: Vec::with_capacity(1024),
                feed,
                change,
            };
            change.write_event_id(&feed.id, &mut event.id);
            let written = format.write(change, &event.id, &mut event.json);
            written.map_err(|error| event.blame(error))?;
            if batch.len() >= self.limits.events || bytes + event.json.len() > self.limits.bytes {
                self.deliver(&batch).await?;
                batch.clear();
                bytes = 0;
            }
            bytes += event.json.len();
            batch.push(event);
        }
        self.deliver(&batch).await
    }

    async fn mark(&mut self, feed: &Arc<Feed>, end: &LoadEnd) -> Result<()> {
        let sends_deletes = self.transport.ops(feed)?.includes(Op::Delete);
        let Some(details) = marker::details(&feed.shape, end).filter(|_| sends_deletes) else {
            return Ok(());
        };
        let change = &marker::delete(&feed.shape, end)?;
        let (format, mut id, mut json) = (self.transport.format(feed)?, String::new(), Vec::new());
        change.write_event_id(&end.feed, &mut id);
        format.write_marker(change, &id, &details, &mut json)?;
        if json.is_empty() {
            return Ok(());
        }
        let event = Event {
            id,
            json,
            feed,
            change,
        };
        self.deliver(&[event]).await
    }

    /// A checkpoint costs graph-node's database a write, so there is none for each block.
    async fn flush(&mut self, flush: Flush) -> Result<bool> {
        let due = flush != Flush::Quick || self.sent >= BATCHES_PER_CHECKPOINT;
        if due {
            self.sent = 0;
        }
        Ok(due)
    }
}
