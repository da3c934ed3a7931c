//! The `kafka` sink. Records and the checkpoint commit in one transaction, so a `read_committed`
//! consumer sees each event once. `docs/kafka.md` is its manual.

mod cluster;
mod errors;
mod inspect;
mod marks;
mod options;
mod position;
mod producer;
mod record;
mod reload;
mod settings;
mod writer;

use std::sync::{Arc, mpsc};
use std::time::Duration;

use async_trait::async_trait;
use tokio::sync::oneshot;

use self::cluster::Cluster;
use self::errors::Alarms;
use self::options::KafkaOptions;
use self::settings::Settings;
use self::writer::Writer;
use super::inspect::Inspect;
use super::{Capabilities, Context, Destination, Feed, Flush, Keep, Load, Sink, Stage};
use super::{OptionsFormat, SecretKey, SinkType};
use crate::checkpoint::{Checkpoint, Incarnation};
use crate::model::{Change, Error, FeedId, Result};

/// How long the brokers may make no progress before the sink reports them as away.
const PATIENCE: Duration = Duration::from_secs(15);
/// The longest wait before looking at whether waiting still makes sense.
const SLICE: Duration = Duration::from_millis(250);
/// A few seconds of work, far within the transaction timeout.
const CHANGES_PER_TRANSACTION: u64 = 100_000;

pub static TYPE: SinkType = SinkType {
    name: "kafka",
    options: OptionsFormat::of::<KafkaOptions>(),
    secret: SecretKey::Required("The secret that names the brokers."),
    presets: &[options::PRESET],
    capabilities: |_| capabilities(),
    connect: |destination, context| {
        Box::pin(async { Ok(Box::new(KafkaSink::new(destination, context)?) as _) })
    },
};

fn capabilities() -> Capabilities {
    Capabilities {
        atomic: true,
        keeps_events: true,
        commit_every: Some(CHANGES_PER_TRANSACTION),
        ..Capabilities::default()
    }
}

/// Gets the writer, or the error that has ended it.
type Job = Box<dyn FnOnce(&mut Result<Writer>) + Send>;

/// Hands each call to a thread that owns the [`Writer`], because librdkafka blocks.
pub struct KafkaSink {
    jobs: mpsc::Sender<Job>,
    alarms: Alarms,
    brokers: String,
    /// The last write, which runs while the runtime makes the next.
    unfinished: Option<oneshot::Receiver<Result<()>>>,
}

impl KafkaSink {
    pub fn new(destination: &Destination, context: &Context) -> Result<Self> {
        let settings = Settings::new(
            destination.required_secret()?,
            &destination.options::<KafkaOptions>()?.properties,
            &context.pipeline,
            destination.ordinal,
        )?;
        // Keeps OpenSSL from freeing its state at exit, under librdkafka's threads.
        openssl_sys::init();
        let (alarms, brokers) = (Alarms::default(), settings.brokers());
        let cluster = Cluster::new(settings, alarms.clone(), tokio::runtime::Handle::current())?;
        let mut writer = Ok(Writer::new(cluster, context.adopt));
        let (jobs, queue) = mpsc::channel::<Job>();
        std::thread::Builder::new()
            .name("kafka".into())
            .spawn(move || queue.into_iter().for_each(|job| job(&mut writer)))
            .map_err(|error| Error::transient(format!("cannot start a thread: {error}")))?;
        Ok(Self {
            jobs,
            alarms,
            brokers,
            unfinished: None,
        })
    }

    /// After a failure every later job fails alike, so nothing can commit half a write.
    fn submit<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Writer) -> Result<T> + Send + 'static,
    ) -> oneshot::Receiver<Result<T>> {
        let (reply, answer) = oneshot::channel();
        let job = move |state: &mut Result<Writer>| {
            let result = state
                .as_mut()
                .map_err(|error| error.clone())
                .and_then(|writer| {
                    writer.cluster.alarms.check()?;
                    work(writer)
                });
            // Closing the writer takes a while, so it comes after the reply.
            let closed = result
                .as_ref()
                .err()
                .map(|error| std::mem::replace(state, Err(error.clone())));
            let _ = reply.send(result);
            drop(closed);
        };
        // If the thread is gone, so is `reply`, which `finish` reports.
        let _ = self.jobs.send(Box::new(job));
        answer
    }

    async fn finish<T>(&self, answer: oneshot::Receiver<Result<T>>) -> Result<T> {
        let ended = |_| Err(Error::transient("the sink's thread has ended"));
        answer
            .await
            .unwrap_or_else(ended)
            .map_err(|error| self.place(error))
    }

    fn place(&self, error: Error) -> Error {
        error.at(format_args!("Kafka at {}", self.brokers))
    }

    async fn call<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Writer) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.finish(self.submit(work)).await
    }
}

impl Drop for KafkaSink {
    fn drop(&mut self) {
        self.alarms.abandon();
    }
}

#[async_trait]
impl Sink for KafkaSink {
    async fn check(&mut self, feeds: &[Arc<Feed>]) -> Vec<Error> {
        let feeds = feeds.to_vec();
        match self.call(move |writer| Ok(writer.check(&feeds))).await {
            Ok(errors) => errors.into_iter().map(|error| self.place(error)).collect(),
            Err(error) => vec![error],
        }
    }

    async fn checkpoint(&mut self) -> Result<Option<Checkpoint>> {
        self.call(|writer| writer.checkpoint()).await
    }

    async fn claim(&mut self) -> Result<Option<Checkpoint>> {
        self.call(Writer::claim).await
    }

    async fn prepare(&mut self, feed: &Arc<Feed>) -> Result<Incarnation> {
        let feed = feed.clone();
        self.call(move |writer| writer.prepare(&feed)).await
    }

    async fn begin_load(&mut self, feed: &Arc<Feed>, load: &Load, resume: bool) -> Result<bool> {
        let (feed, load) = (feed.clone(), *load);
        self.call(move |writer| writer.begin_load(&feed, &load, resume))
            .await
    }

    async fn write(&mut self, feed: &Arc<Feed>, _stage: Stage, changes: Vec<Change>) -> Result<()> {
        let feed = feed.clone();
        let started = self.submit(move |writer| writer.write(&feed, &changes));
        match self.unfinished.replace(started) {
            Some(previous) => self.finish(previous).await,
            None => Ok(()),
        }
    }

    async fn finish_load(
        &mut self,
        feed: &Arc<Feed>,
        load: &Load,
        keep: Keep,
        _dropped: &[String],
    ) -> Result<()> {
        let (feed, load) = (feed.clone(), *load);
        self.call(move |writer| writer.finish_load(&feed, &load, keep))
            .await
    }

    async fn abandon_load(&mut self, feed: &FeedId) -> Result<()> {
        let feed = feed.clone();
        self.call(move |writer| {
            writer.abandon_load(&feed);
            Ok(())
        })
        .await
    }

    async fn evict(&mut self, feed: &Arc<Feed>, gone: &FeedId, load: &Load) -> Result<()> {
        let (feed, gone, load) = (feed.clone(), gone.clone(), *load);
        self.call(move |writer| writer.evict(&feed, &gone, &load))
            .await
    }

    async fn commit(&mut self, checkpoint: &Checkpoint, flush: Flush) -> Result<bool> {
        let checkpoint = checkpoint.clone();
        self.call(move |writer| writer.commit(&checkpoint, flush))
            .await
    }

    fn inspect(&mut self) -> Option<&mut dyn Inspect> {
        Some(self)
    }

    async fn probe(&mut self) -> Result<()> {
        self.call(Writer::probe).await
    }
}
