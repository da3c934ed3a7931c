//! Decides which changes go to the log at once, and which are staged to be compared with it.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;

use super::diff::Reload;
use super::encoder::{Buffers, Encoder};
use super::record_log::{Loads, RecordLog};
use super::{sharing, summaries};
use crate::checkpoint::{Checkpoint, Incarnation};
use crate::model::{Change, Error, FeedId, Result};
use crate::sink::inspect::{Reading, RowSummary, Rows, Scope};
use crate::sink::{Feed, Flush, Keep, Load};

/// What all staged loads together hold in memory.
const STAGING_MEMORY: usize = 4 << 20;

pub struct Publisher {
    pub log: Box<dyn RecordLog>,
    adopt: bool,
    /// The feeds that have been loaded, whose reloads adopt nothing.
    loaded: BTreeSet<FeedId>,
    incarnations: BTreeMap<FeedId, Incarnation>,
    encoders: BTreeMap<FeedId, Rc<Encoder>>,
    buffers: Buffers,
    loads: Loads,
    reloads: BTreeMap<FeedId, Reload>,
    staged_bytes: usize,
    /// The epoch of the stored checkpoint, while nothing but positions has changed since.
    unchanged_epoch: Option<u32>,
}

impl Publisher {
    pub fn new(log: Box<dyn RecordLog>, adopt: bool) -> Self {
        Self {
            log,
            adopt,
            loaded: BTreeSet::new(),
            incarnations: BTreeMap::new(),
            encoders: BTreeMap::new(),
            buffers: Buffers::default(),
            loads: Loads::default(),
            reloads: BTreeMap::new(),
            staged_bytes: 0,
            unchanged_epoch: None,
        }
    }

    pub fn check(&self, feeds: &[Arc<Feed>]) -> Vec<Error> {
        let mut errors = self.log.check(feeds);
        if errors.is_empty() && !self.adopt {
            errors.extend(sharing::check(&*self.log, feeds).err());
        }
        errors
    }

    pub fn claim(&mut self) -> Result<Option<Checkpoint>> {
        let (checkpoint, loads) = self.log.claim()?.unzip();
        self.loads = loads.unwrap_or_default();
        let served = checkpoint.iter().flat_map(Checkpoint::served_feeds);
        self.loaded.extend(served.map(|feed| feed.id.clone()));
        Ok(checkpoint)
    }

    fn adopts(&self, feed: &Feed) -> bool {
        self.adopt && !self.loaded.contains(&feed.id) || self.loads.adopting.contains(&feed.id)
    }

    pub fn prepare(&mut self, feed: &Feed) -> Result<Incarnation> {
        let incarnation = self.log.prepare(feed)?;
        self.incarnations
            .insert(feed.id.clone(), incarnation.clone());
        self.encoders.remove(&feed.id);
        Ok(incarnation)
    }

    fn encoder(&mut self, feed: &Arc<Feed>) -> Result<Rc<Encoder>> {
        // Two feeds have one id while a subgraph moves to a new deployment.
        let known = self.encoders.get(&feed.id);
        if let Some(known) = known.filter(|known| Arc::ptr_eq(&known.feed, feed)) {
            return Ok(known.clone());
        }
        let incarnation = self.incarnations.get(&feed.id).cloned();
        let found = incarnation
            .map(|of| self.new_encoder(feed, &of))
            .transpose()?;
        let missing = || Error::transient(format!("`{}` has been deleted", feed.target));
        found.flatten().ok_or_else(missing)
    }

    fn new_encoder(&mut self, feed: &Arc<Feed>, of: &Incarnation) -> Result<Option<Rc<Encoder>>> {
        Ok(self.log.format(feed, of)?.map(|format| {
            let encoder = Rc::new(Encoder {
                feed: feed.clone(),
                format,
            });
            self.encoders.insert(feed.id.clone(), encoder.clone());
            encoder
        }))
    }

    pub fn begin_load(&mut self, feed: &Feed, load: &Load, resume: bool) -> Result<bool> {
        if resume {
            return Ok(self.loads.first.get(&feed.id) == Some(&load.epoch));
        }
        self.end_load(&feed.id);
        if self.adopts(feed) {
            self.loads.adopting.insert(feed.id.clone());
        }
        match Reload::begin(&*self.log, &feed.id, &feed.target, self.adopts(feed))? {
            Some(reload) => _ = self.reloads.insert(feed.id.clone(), reload),
            None => _ = self.loads.first.insert(feed.id.clone(), load.epoch),
        }
        Ok(true)
    }

    pub fn write(&mut self, feed: &Arc<Feed>, changes: &[Change]) -> Result<()> {
        let encoder = self.encoder(feed)?;
        let mut reload = self.reloads.get_mut(&feed.id);
        self.unchanged_epoch = None;
        for change in changes {
            let record = encoder.encode(change, &mut self.buffers)?;
            if let Some(reload) = &mut reload {
                self.staged_bytes += reload.push(&encoder, &record, &change.row)?;
            }
            if reload.as_ref().is_none_or(|reload| reload.is_copied) {
                self.log.append(&feed.target, &record)?;
            }
        }
        if self.staged_bytes > STAGING_MEMORY {
            self.staged_bytes = 0;
            self.reloads.values_mut().try_for_each(Reload::release)?;
        }
        Ok(())
    }

    pub fn end_copy(&mut self, feed: &Arc<Feed>, load: &Load) -> Result<()> {
        let (encoder, adopts) = (self.encoder(feed)?, self.adopts(feed));
        let reload = self.reloads.get_mut(&feed.id);
        reload.map_or(Ok(()), |reload| {
            reload.end_copy(&mut *self.log, &encoder, load, adopts)
        })
    }

    pub fn finish_load(&mut self, feed: &Arc<Feed>, load: &Load, keep: Keep) -> Result<()> {
        // A load must not count as done in a target that changed under it.
        self.log.prepare(feed)?;
        self.loaded.insert(feed.id.clone());
        self.loads.adopting.remove(&feed.id);
        let reload = self.end_load(&feed.id);
        reload.map_or(Ok(()), |reload| self.finish(reload, feed, load, keep))
    }

    pub fn end_load(&mut self, feed: &FeedId) -> Option<Reload> {
        self.unchanged_epoch = None;
        self.loads.first.remove(feed);
        self.reloads.remove(feed)
    }

    pub fn evict(&mut self, feed: &Arc<Feed>, gone: &FeedId, load: &Load) -> Result<()> {
        let encoder = self.encoder(feed)?;
        self.unchanged_epoch = None;
        self.finish(
            Reload::evicting(&*self.log, &encoder, gone)?,
            feed,
            load,
            Keep::Nothing,
        )
    }

    fn finish(&mut self, reload: Reload, feed: &Arc<Feed>, load: &Load, keep: Keep) -> Result<()> {
        let encoder = self.encoder(feed)?;
        let count = reload.finish(&mut *self.log, &encoder, load, keep)?;
        tracing::info!("`{}`: published {count} differences", feed.target);
        Ok(())
    }

    pub fn commit(&mut self, checkpoint: &Checkpoint, flush: Flush) -> Result<bool> {
        // A transaction right behind another waits for it, so spend none on a position alone.
        let only_moves = self.unchanged_epoch == Some(checkpoint.epoch)
            && checkpoint.streams.iter().all(|stream| stream.serves());
        if flush == Flush::Quick && only_moves {
            return Ok(false);
        }
        let planned = checkpoint.streams.iter().flat_map(|stream| &stream.feeds);
        (self.loads.adopting).retain(|id| planned.clone().any(|feed| feed.id == *id));
        self.log.commit(Some((checkpoint, &self.loads)))?;
        self.unchanged_epoch = Some(checkpoint.epoch);
        Ok(true)
    }

    pub fn rows(&mut self, scope: &Scope) -> Result<Reading<Rows>> {
        // The checkpoint is read first, so that the scan finds all of its records.
        let (checkpoint, mut content) = (self.log.checkpoint()?, None);
        if let Some(checkpoint) = &checkpoint
            && let Some((stream, feed)) = checkpoint.served(&scope.feed.id)
            && let Some(encoder) = self.new_encoder(&scope.feed, &feed.incarnation)?
        {
            let rows = summaries::stored(&*self.log, &encoder, scope, |headers| {
                summaries::is_later(headers, checkpoint, feed, &stream.position)
            });
            content = Some(rows?);
        }
        Ok(Reading {
            checkpoint,
            content,
        })
    }

    pub fn foreign_rows(&mut self, scope: &Scope) -> Result<Rows> {
        match self.new_encoder(&scope.feed, &Incarnation::default())? {
            Some(encoder) => summaries::foreign(&*self.log, &encoder, scope),
            None => Ok(Rows::default()),
        }
    }

    pub fn keys(&mut self, scope: &Scope, changes: &[Change]) -> Result<Vec<Vec<u8>>> {
        let format = &self.encoder(&scope.feed)?.format;
        changes
            .iter()
            .map(|change| format.key(&change.row).map(Vec::from))
            .collect()
    }

    pub fn expect(&mut self, scope: &Scope, changes: &[Change]) -> Result<Vec<RowSummary>> {
        let encoder = self.encoder(&scope.feed)?;
        let expected = changes
            .iter()
            .map(|change| summaries::expected(&encoder, scope, change));
        expected.collect()
    }
}
