//! Hands each call to a thread that owns the log, because its client and the sorting both block.

use std::sync::{Arc, mpsc};

use async_trait::async_trait;
use tokio::sync::oneshot;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::publisher::Publisher;
use super::record_log::RecordLog;
use crate::checkpoint::{Checkpoint, Incarnation};
use crate::model::{Change, Error, FeedId, Result};
use crate::sink::inspect::{Inspect, Reading, RowSummary, Rows, Scope};
use crate::sink::protocol::events::fence::Fence;
use crate::sink::protocol::events::log::{Checkpoints, EventLog, ReadBack};
use crate::sink::protocol::events::stream::EventStream;
use crate::sink::{Capabilities, Context, Destination, Feed, Flush, Keep, Load, Sink};

pub const CAPABILITIES: Capabilities = Capabilities {
    atomic: true,
    state_only: false,
    stages: false,
    keeps_events: true,
    only_forward: false,
    // A few seconds of work, far within a log's limit on a transaction.
    commit_every: Some(100_000),
};

/// Gets the publisher, or the error that has ended it.
type Job = Box<dyn FnOnce(&mut Result<Publisher>) + Send>;

struct LogThread {
    jobs: mpsc::Sender<Job>,
    place: String,
    /// The last append, which runs while the engine makes the next.
    unfinished: Option<oneshot::Receiver<Result<()>>>,
    _closes: DropGuard,
}

/// The sink that writes to the log which `connect` gives. `place` is put in front of its errors. The
/// token is cancelled when the sink is dropped, and the log must then stop waiting.
pub fn over_records<L: RecordLog + 'static>(
    context: &Context,
    destination: &Destination,
    place: String,
    connect: impl FnOnce(CancellationToken) -> Result<L> + Send + 'static,
) -> Result<Box<dyn Sink>> {
    let (closed, adopt) = (CancellationToken::new(), context.adopt);
    let (jobs, queue) = mpsc::channel::<Job>();
    let log = LogThread {
        jobs,
        place,
        unfinished: None,
        _closes: closed.clone().drop_guard(),
    };
    let serve = move || {
        let mut state = connect(closed).map(|log| Publisher::new(Box::new(log), adopt));
        queue.into_iter().for_each(|job| job(&mut state));
    };
    let thread = std::thread::Builder::new().name("log".into()).spawn(serve);
    thread.map_err(|error| Error::transient(format!("cannot start a thread: {error}")))?;
    let fence = Fence::new(context, &format!("log {}", destination.name));
    Ok(EventStream::boxed(fence, log))
}

impl LogThread {
    /// After a failure every later job fails alike, so nothing can commit half a write.
    fn submit<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Publisher) -> Result<T> + Send + 'static,
    ) -> oneshot::Receiver<Result<T>> {
        let (reply, answer) = oneshot::channel();
        let job = move |state: &mut Result<Publisher>| {
            let result = state.as_mut().map_err(|error| error.clone()).and_then(work);
            // Closing the log takes a while, so it comes after the reply.
            let failure = result.as_ref().err().cloned();
            let _ = reply.send(result);
            if let Some(error) = failure {
                *state = Err(error);
            }
        };
        // If the thread is gone, so is `reply`, which `finish` reports.
        let _ = self.jobs.send(Box::new(job));
        answer
    }

    async fn finish<T>(&self, answer: oneshot::Receiver<Result<T>>) -> Result<T> {
        let ended = |_| Err(Error::transient("the sink's thread has ended"));
        let result = answer.await.unwrap_or_else(ended);
        result.map_err(|error| error.at(&self.place))
    }

    async fn call<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Publisher) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.finish(self.submit(work)).await
    }
}

#[async_trait]
impl EventLog for LogThread {
    fn checkpoints(&mut self) -> Option<&mut dyn Checkpoints> {
        Some(self)
    }

    fn read_back(&mut self) -> Option<&mut dyn ReadBack> {
        Some(self)
    }

    async fn append(&mut self, feed: &Arc<Feed>, changes: Vec<Change>) -> Result<()> {
        let feed = feed.clone();
        let started = self.submit(move |it| it.write(&feed, &changes));
        match self.unfinished.replace(started) {
            Some(previous) => self.finish(previous).await,
            None => Ok(()),
        }
    }

    async fn flush(&mut self, _: Flush) -> Result<bool> {
        Ok(true)
    }

    async fn check(&mut self, feeds: &[Arc<Feed>]) -> Vec<Error> {
        let feeds = feeds.to_vec();
        match self.call(move |it| Ok(it.check(&feeds))).await {
            Ok(errors) => errors
                .into_iter()
                .map(|error| error.at(&self.place))
                .collect(),
            Err(error) => vec![error],
        }
    }

    async fn prepare(&mut self, feed: &Arc<Feed>) -> Result<Incarnation> {
        let feed = feed.clone();
        self.call(move |it| it.prepare(&feed)).await
    }

    async fn probe(&mut self) -> Result<()> {
        self.call(|it| it.log.probe()).await
    }
}

#[async_trait]
impl Checkpoints for LogThread {
    async fn read(&mut self) -> Result<Option<Checkpoint>> {
        self.call(|it| it.log.checkpoint()).await
    }

    async fn claim(&mut self) -> Result<Option<Checkpoint>> {
        self.call(Publisher::claim).await
    }

    async fn commit(&mut self, checkpoint: &Checkpoint, flush: Flush) -> Result<bool> {
        let checkpoint = checkpoint.clone();
        self.call(move |it| it.commit(&checkpoint, flush)).await
    }

    async fn forget(&mut self) -> Result<Option<&'static str>> {
        self.call(|it| it.log.forget()).await
    }
}

#[async_trait]
impl ReadBack for LogThread {
    async fn begin_load(&mut self, feed: &Arc<Feed>, load: Load, resume: bool) -> Result<bool> {
        let feed = feed.clone();
        self.call(move |it| it.begin_load(&feed, &load, resume))
            .await
    }

    async fn end_copy(&mut self, feed: &Arc<Feed>, load: Load) -> Result<()> {
        let feed = feed.clone();
        self.call(move |it| it.end_copy(&feed, &load)).await
    }

    async fn finish_load(&mut self, feed: &Arc<Feed>, load: Load, keep: Keep) -> Result<()> {
        let feed = feed.clone();
        self.call(move |it| it.finish_load(&feed, &load, keep))
            .await
    }

    async fn abandon_load(&mut self, feed: FeedId) -> Result<()> {
        self.call(move |it| Ok(it.end_load(&feed).is_some()))
            .await
            .map(drop)
    }

    async fn evict(&mut self, feed: &Arc<Feed>, gone: FeedId, load: Load) -> Result<()> {
        let feed = feed.clone();
        self.call(move |it| it.evict(&feed, &gone, &load)).await
    }
}

#[async_trait]
impl Inspect for LogThread {
    async fn rows(&mut self, scope: &Scope) -> Result<Reading<Rows>> {
        let scope = scope.clone();
        self.call(move |it| it.rows(&scope)).await
    }

    async fn foreign_rows(&mut self, scope: &Scope) -> Result<Rows> {
        let scope = scope.clone();
        self.call(move |it| it.foreign_rows(&scope)).await
    }

    async fn adoption_keys(&mut self, scope: &Scope, rows: Vec<Change>) -> Result<Vec<Vec<u8>>> {
        let scope = scope.clone();
        self.call(move |it| it.keys(&scope, &rows)).await
    }

    async fn expect(&mut self, scope: &Scope, changes: Vec<Change>) -> Result<Vec<RowSummary>> {
        let scope = scope.clone();
        self.call(move |it| it.expect(&scope, &changes)).await
    }
}
