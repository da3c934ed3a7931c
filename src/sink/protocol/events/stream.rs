//! Turns the engine's calls into appends, markers and checkpoints.

use std::collections::BTreeSet;
use std::sync::Arc;

use async_trait::async_trait;

use super::log::{CheckpointPlace, EventLog, LoadEnd};
use crate::checkpoint::{Checkpoint, CheckpointStore, Claim, Incarnation};
use crate::model::{Change, Error, FeedId, Result};
use crate::sink::{Context, Feed, Flush, Keep, Load, Sink, Stage};

pub struct EventStream<L> {
    log: L,
    source: Arc<dyn CheckpointStore>,
    claim: Option<Box<dyn Claim>>,
    /// The feeds that have rows in the log, apart from those of a load under way.
    loaded: BTreeSet<FeedId>,
}

impl<L: EventLog> EventStream<L> {
    pub fn new(context: &Context, log: L) -> Self {
        Self {
            log,
            source: context.store.clone(),
            claim: None,
            loaded: BTreeSet::new(),
        }
    }
}

#[async_trait]
impl<L: EventLog> Sink for EventStream<L> {
    async fn check(&mut self, feeds: &[Arc<Feed>]) -> Vec<Error> {
        self.log.check(feeds).await
    }

    async fn checkpoint(&mut self) -> Result<Option<Checkpoint>> {
        match self.log.checkpoints() {
            CheckpointPlace::Source(key) => self.source.read(key).await,
            CheckpointPlace::Own(own) => own.read().await,
        }
    }

    async fn claim(&mut self) -> Result<Option<Checkpoint>> {
        let checkpoint = match self.log.checkpoints() {
            CheckpointPlace::Source(key) => {
                self.claim = Some(self.source.claim(key)?);
                self.source.read(key).await?
            }
            CheckpointPlace::Own(own) => own.claim().await?,
        };
        if let Some(checkpoint) = &checkpoint {
            let serving = checkpoint.streams.iter().filter(|stream| stream.serves());
            let retired = checkpoint.retired.iter().map(|retired| &retired.feed);
            let feeds = serving.flat_map(|stream| &stream.feeds).chain(retired);
            self.loaded.extend(feeds.map(|feed| feed.id.clone()));
        }
        Ok(checkpoint)
    }

    async fn prepare(&mut self, feed: &Arc<Feed>) -> Result<Incarnation> {
        self.log.prepare(feed).await
    }

    async fn write(&mut self, feed: &Arc<Feed>, _: Stage, changes: Vec<Change>) -> Result<()> {
        self.log.append(feed, changes).await
    }

    /// A dropped column needs nothing more, since every event is a whole row.
    async fn finish_load(
        &mut self,
        feed: &Arc<Feed>,
        load: &Load,
        keep: Keep,
        _dropped: &[String],
    ) -> Result<()> {
        let end = LoadEnd {
            feed: feed.id.clone(),
            load: *load,
            keep,
            replaces: !self.loaded.insert(feed.id.clone()),
        };
        self.log.mark(feed, &end).await
    }

    async fn abandon_load(&mut self, feed: &FeedId) -> Result<()> {
        self.loaded.insert(feed.clone());
        Ok(())
    }

    async fn evict(&mut self, feed: &Arc<Feed>, gone: &FeedId, load: &Load) -> Result<()> {
        let end = LoadEnd {
            feed: gone.clone(),
            load: *load,
            keep: Keep::Nothing,
            replaces: true,
        };
        self.log.mark(feed, &end).await
    }

    async fn commit(&mut self, checkpoint: &Checkpoint, flush: Flush) -> Result<bool> {
        if !self.log.flush(flush).await? {
            return Ok(false);
        }
        match self.log.checkpoints() {
            CheckpointPlace::Source(_) => {
                let unclaimed = || Error::transient("the checkpoint has not been claimed");
                self.claim
                    .as_ref()
                    .ok_or_else(unclaimed)?
                    .write(checkpoint)
                    .await
                    .map(|()| true)
            }
            CheckpointPlace::Own(own) => own.commit(checkpoint, flush).await,
        }
    }

    async fn probe(&mut self) -> Result<()> {
        self.log.probe().await
    }
}
