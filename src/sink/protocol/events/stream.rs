//! Turns the engine's calls into appends, markers and checkpoints.

use std::collections::BTreeSet;
use std::sync::Arc;

use async_trait::async_trait;

use super::fence::Fence;
use super::log::{EventLog, LoadEnd};
use crate::checkpoint::{Checkpoint, Incarnation};
use crate::model::{Change, Error, FeedId, Result};
use crate::sink::inspect::Inspect;
use crate::sink::{Feed, Flush, Keep, Load, LoadedFeed, Sink, Stage};

pub struct EventStream<L> {
    log: L,
    fence: Arc<Fence>,
    /// The feeds that have rows in the log, apart from those of a load under way.
    loaded: BTreeSet<FeedId>,
}

impl<L: EventLog + 'static> EventStream<L> {
    pub fn boxed(fence: Arc<Fence>, log: L) -> Box<dyn Sink> {
        let loaded = BTreeSet::new();
        Box::new(Self { log, fence, loaded })
    }
}

#[async_trait]
impl<L: EventLog> Sink for EventStream<L> {
    async fn check(&mut self, feeds: &[Arc<Feed>]) -> Vec<Error> {
        self.log.check(feeds).await
    }

    async fn checkpoint(&mut self) -> Result<Option<Checkpoint>> {
        match self.log.checkpoints() {
            Some(own) => own.read().await,
            None => self.fence.read().await,
        }
    }

    async fn claim(&mut self) -> Result<Option<Checkpoint>> {
        self.fence.claim()?;
        let checkpoint = match self.log.checkpoints() {
            Some(own) => own.claim().await?,
            None => self.fence.read().await?,
        };
        if let Some(checkpoint) = &checkpoint {
            let retired = checkpoint.retired.iter().map(|retired| &retired.feed);
            let feeds = checkpoint.served_feeds().chain(retired);
            self.loaded.extend(feeds.map(|feed| feed.id.clone()));
        }
        Ok(checkpoint)
    }

    async fn prepare(&mut self, feeds: &[Arc<Feed>]) -> Result<Vec<Incarnation>> {
        let mut incarnations = Vec::new();
        for feed in feeds {
            self.fence.check()?;
            incarnations.push(self.log.prepare(feed).await?);
        }
        Ok(incarnations)
    }

    async fn begin_load(&mut self, feeds: &[Arc<Feed>], load: &Load, resume: bool) -> Result<bool> {
        for feed in feeds {
            if let Some(log) = self.log.read_back()
                && !log.begin_load(feed, *load, resume).await?
            {
                return Ok(false);
            }
        }
        Ok(true)
    }

    async fn write(&mut self, feed: &Arc<Feed>, _: Stage, changes: Vec<Change>) -> Result<()> {
        self.fence.check()?;
        self.log.append(feed, changes).await
    }

    async fn end_copy(&mut self, feeds: &[Arc<Feed>], load: &Load) -> Result<()> {
        if let Some(log) = self.log.read_back() {
            for feed in feeds {
                log.end_copy(feed, *load).await?;
            }
        }
        Ok(())
    }

    /// A dropped column needs nothing more, since every event is a whole row.
    async fn finish_load(&mut self, feeds: &[LoadedFeed], load: &Load) -> Result<()> {
        for LoadedFeed { feed, keep, .. } in feeds {
            if let Some(log) = self.log.read_back() {
                log.finish_load(feed, *load, *keep).await?;
                continue;
            }
            let end = LoadEnd {
                feed: feed.id.clone(),
                load: *load,
                keep: *keep,
                replaces: !self.loaded.insert(feed.id.clone()),
            };
            self.fence.check()?;
            self.log.mark(feed, &end).await?;
        }
        Ok(())
    }

    async fn abandon_load(&mut self, feed: &FeedId) -> Result<()> {
        self.loaded.insert(feed.clone());
        match self.log.read_back() {
            Some(log) => log.abandon_load(feed.clone()).await,
            None => Ok(()),
        }
    }

    async fn evict(&mut self, feed: &Arc<Feed>, gone: &FeedId, load: &Load) -> Result<()> {
        if let Some(log) = self.log.read_back() {
            return log.evict(feed, gone.clone(), *load).await;
        }
        let end = LoadEnd {
            feed: gone.clone(),
            load: *load,
            keep: Keep::Nothing,
            replaces: true,
        };
        self.fence.check()?;
        self.log.mark(feed, &end).await
    }

    async fn commit(&mut self, checkpoint: &Checkpoint, flush: Flush) -> Result<bool> {
        self.fence.check()?;
        if !self.log.flush(flush).await? {
            return Ok(false);
        }
        match self.log.checkpoints() {
            Some(own) => own.commit(checkpoint, flush).await,
            None => self.fence.write(checkpoint).await.map(|()| true),
        }
    }

    async fn probe(&mut self) -> Result<()> {
        self.log.probe().await
    }

    async fn forget(&mut self) -> Result<Option<&'static str>> {
        match self.log.checkpoints() {
            Some(own) => own.forget().await,
            None => Ok(None),
        }
    }

    fn inspect(&mut self) -> Option<&mut dyn Inspect> {
        Some(self.log.read_back()?)
    }
}
