//! JSON events in batches, for a destination that can only be sent to.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::time::Instant;

use super::fence::Fence;
use super::log::{EventLog, LoadEnd};
use super::marker;
use super::stream::EventStream;
use crate::model::{Change, Error, FeedId, Result};
use crate::retry::Backoff;
use crate::sink::encoding::Encoding;
use crate::sink::json::{JsonEncoder, add_member};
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
    fn encoding(&self, feed: &Feed) -> Result<Encoding>;

    /// Returns once the peer has all of the events, of which there is at least one. It must not wait
    /// for ever on a silent peer, and may be called again after a transient error.
    async fn send(&mut self, events: &[Event<'_>]) -> Result<(), SendError>;

    fn limits(&self) -> Limits {
        Limits::default()
    }
}

pub struct Event<'a> {
    pub id: String,
    /// One object, with no line break.
    pub json: Vec<u8>,
    pub change: &'a Change,
}

impl<'a> Event<'a> {
    fn new(encoder: &JsonEncoder, feed: &FeedId, change: &'a Change) -> Result<Self> {
        let (mut id, mut json) = (String::with_capacity(64), Vec::with_capacity(1024));
        change.write_event_id(feed, &mut id);
        encoder.encode_standalone(change, &id, &mut json)?;
        Ok(Self { id, json, change })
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

pub enum SendError {
    /// The batch is split. The error is reported only if a single event is too large.
    TooLarge(Error),
    Other(Error),
}

impl From<Error> for SendError {
    fn from(error: Error) -> Self {
        Self::Other(error)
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
    async fn deliver(&mut self, feed: &Feed, mut events: &[Event<'_>]) -> Result<()> {
        let mut count = events.len();
        while !events.is_empty() {
            let (part, rest) = events.split_at(count.min(events.len()));
            match (self.send(part).await, part) {
                (Ok(()), _) => events = rest,
                (Err(SendError::Other(error)), _) => return Err(error),
                (Err(SendError::TooLarge(error)), [one]) => {
                    return Err(feed.in_row(error, one.change));
                }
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
    async fn append(&mut self, feed: &Arc<Feed>, changes: Vec<Change>) -> Result<()> {
        let encoder = JsonEncoder::new(feed, self.transport.encoding(feed)?, true);
        let (mut batch, mut bytes) = (Vec::new(), 0);
        for change in &changes {
            let event = Event::new(&encoder, &feed.id, change);
            let event = event.map_err(|error| feed.in_row(error, change))?;
            if batch.len() >= self.limits.events || bytes + event.json.len() > self.limits.bytes {
                self.deliver(feed, &batch).await?;
                batch.clear();
                bytes = 0;
            }
            bytes += event.json.len();
            batch.push(event);
        }
        self.deliver(feed, &batch).await
    }

    async fn mark(&mut self, feed: &Arc<Feed>, end: &LoadEnd) -> Result<()> {
        let Some(details) = marker::details(&feed.shape, end) else {
            return Ok(());
        };
        let delete = marker::delete(&feed.shape, end)?;
        let encoder = JsonEncoder::new(feed, self.transport.encoding(feed)?, true);
        let mut event = Event::new(&encoder, &end.feed, &delete)?;
        add_member(&mut event.json, marker::MEMBER, &details);
        self.deliver(feed, &[event]).await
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
