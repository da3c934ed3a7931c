//! The engine's [`Sink`] over a database's tables: what goes where, and in which transaction.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use async_trait::async_trait;

use super::copied_keys::CopiedKeys;
use super::description::Dialect;
use super::progress::{self, ProgressRows};
use super::reader::Reader;
use super::registration::{LoadPath, Registration, revised};
use super::store::{Commit, Fence, Store};
use super::target::{RowSet, Target, place};
use super::{load, setup};
use crate::checkpoint::{self, Checkpoint, Incarnation};
use crate::model::{Change, Error, FeedId, Result};
use crate::sink::inspect::Inspect;
use crate::sink::{Capabilities, Context, Feed, Flush, Load, LoadedFeed, Sink, Stage};

pub const CAPABILITIES: Capabilities = Capabilities {
    atomic: true,
    state_only: true,
    stages: true,
    keeps_events: false,
    only_forward: false,
    commit_every: None,
};

/// What is known of a prepared feed.
struct Prepared<D> {
    /// As last described. Two deployments share a feed's id while one serves and the other loads.
    targets: Vec<Arc<Target<D>>>,
    path: Option<LoadPath>,
    empty: bool,
}

pub struct TableSink<S: Store> {
    db: Reader<S>,
    context: Context,
    fence: Fence,
    feeds: HashMap<FeedId, Prepared<S::Details>>,
    /// The feeds that have ever been served.
    relied_on: HashSet<FeedId>,
    copied_keys: CopiedKeys,
    /// As last written.
    progress: Option<ProgressRows>,
    /// The open transaction has work that may be committed only with a checkpoint.
    uncommitted: bool,
    /// The feeds whose first rows are in the open transaction.
    filled: Vec<FeedId>,
    /// Tables, each with a feed whose rows go at the commit, after a load has taken over what it can.
    evictions: Vec<(String, FeedId)>,
}

impl<S: Store> TableSink<S> {
    pub fn new(store: S, context: &Context) -> Self {
        Self {
            db: Reader::new(store, &context.pipeline),
            context: context.clone(),
            fence: Fence::default(),
            feeds: HashMap::new(),
            relied_on: HashSet::new(),
            copied_keys: CopiedKeys::default(),
            progress: None,
            uncommitted: false,
            filled: Vec::new(),
            evictions: Vec::new(),
        }
    }

    /// The feed's target, which no other pipeline may alter until the next commit.
    async fn lock(&mut self, feed: &Arc<Feed>) -> Result<Target<S::Details>> {
        self.db.store.lock(feed).await?;
        setup::open(&mut self.db.store, &self.context.pipeline, feed).await
    }

    /// Keeps a new description, and drops those of the same table that it outdates.
    fn remember(&mut self, target: Target<S::Details>) -> Result<Arc<Target<S::Details>>> {
        let target = Arc::new(target);
        let baseline = target.table.baseline();
        for prepared in self.feeds.values_mut() {
            prepared.targets.retain(|other| {
                other.table.name != target.table.name
                    || other.feed != target.feed && other.table.baseline() == baseline
            });
        }
        let own = target.registered()?;
        if own.loaded {
            self.relied_on.insert(own.feed.clone());
        }
        let prepared = self.feeds.entry(own.feed.clone()).or_insert(Prepared {
            targets: Vec::new(),
            path: None,
            empty: own.empty,
        });
        prepared.path = own.load.as_ref().map(|load| load.path);
        prepared.targets.push(target.clone());
        Ok(target.clone())
    }

    async fn target(&mut self, feed: &Arc<Feed>) -> Result<Arc<Target<S::Details>>> {
        let known = self.feeds.get(&feed.id).map_or(&[][..], |f| &f.targets);
        let same =
            |target: &&Arc<Target<_>>| Arc::ptr_eq(&target.feed, feed) || target.feed == *feed;
        if let Some(target) = known.iter().find(same) {
            return Ok(target.clone());
        }
        let target = setup::open(&mut self.db.store, &self.context.pipeline, feed).await?;
        self.remember(target)
    }

    async fn end_transaction(&mut self, commit: Commit<'_>) -> Result<()> {
        let (fence, filled) = (self.fence, std::mem::take(&mut self.filled));
        let commit = Commit {
            fence,
            filled,
            ..commit
        };
        self.db.store.commit(commit).await?;
        (self.fence, self.uncommitted) = (Fence(fence.0 + 1), false);
        Ok(())
    }

    /// Ends a transaction that only set-up has opened. The next commit may be far off, and until
    /// then the transaction would hold its locks and stall the creation of replication slots.
    async fn end_setup(&mut self) -> Result<()> {
        match self.uncommitted {
            true => Ok(()),
            false => self.end_transaction(Commit::default()).await,
        }
    }

    async fn apply(&mut self, feed: &Arc<Feed>, stage: Stage, changes: &[Change]) -> Result<()> {
        let mut path = self.feeds.get(&feed.id).and_then(|prepared| prepared.path);
        if (stage, path) == (Stage::Copy, Some(LoadPath::Upserted))
            && !self.copied_keys.admits(feed, changes)
        {
            let mut target = self.lock(feed).await?;
            load::drop_key(&mut self.db.store, &mut target).await?;
            self.remember(target)?;
            path = Some(LoadPath::AppendedWithoutKey);
        }
        let staged = match (stage, path) {
            (Stage::Copy, Some(LoadPath::Upserted)) => false,
            (Stage::Copy, Some(path))
                if path != LoadPath::InPlace || !S::Details::LOADS_WITHOUT_KEY =>
            {
                return self.db.store.copy(feed, path, changes).await;
            }
            (Stage::Replay, Some(LoadPath::Staged)) => true,
            (Stage::Replay, Some(LoadPath::InPlace)) => false,
            (Stage::Live, None | Some(LoadPath::Staged)) => false,
            // The table is new, and the load that fills it brings these changes too.
            (
                Stage::Live,
                Some(LoadPath::Upserted | LoadPath::AppendedWithoutKey | LoadPath::InPlace),
            ) => {
                return Ok(());
            }
            (Stage::Copy | Stage::Replay, _) => {
                return Err(Error::transient("its load is out of step").at(place(feed)));
            }
        };
        let target = self.target(feed).await?;
        self.db.store.write(&target, staged, changes).await
    }

    async fn save(&mut self, checkpoint: &Checkpoint, durable: bool) -> Result<()> {
        self.reload_linked(checkpoint).await?;
        self.db.store.flush().await?;
        for (table, gone) in std::mem::take(&mut self.evictions) {
            self.db
                .store
                .delete(&table, RowSet::WrittenBy(&gone))
                .await?;
        }
        let (rows, known) = (
            progress::of(checkpoint, &self.relied_on),
            self.progress.take(),
        );
        let is_new = |(key, row): &(_, _)| known.as_ref().and_then(|k| k.get(*key)) != Some(*row);
        let same_keys = known.as_ref().is_some_and(|k| k.keys().eq(rows.keys()));
        let commit = Commit {
            checkpoint: Some(checkpoint::encode(checkpoint)),
            progress: rows
                .iter()
                .filter(is_new)
                .flat_map(|(_, row)| row)
                .collect(),
            keys: (!same_keys).then(|| rows.keys().collect()),
            durable,
            ..Commit::default()
        };
        self.end_transaction(commit).await?;
        self.progress = Some(rows);
        Ok(())
    }

    /// A table that stands still while it reloads would break its foreign keys to one that moves on.
    /// So that one gets a new revision, and the next connection reloads the two together.
    async fn reload_linked(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        let mut stale = Vec::new();
        for loading in checkpoint.streams.iter().filter(|stream| !stream.serves()) {
            let targets = self.feeds.values().filter_map(|feed| feed.targets.first());
            let tied = targets.filter(|target| load::is_tied_to(target, loading, checkpoint));
            stale.extend(tied.map(|target| target.feed.clone()));
        }
        let Some(first) = stale.first() else {
            return Ok(());
        };
        self.db.store.rollback().await?;
        for feed in &stale {
            let mut own = self.lock(feed).await?.registered()?.clone();
            own.incarnation = revised(&own.incarnation);
            self.db.store.register(&own).await?;
        }
        self.end_transaction(Commit::default()).await?;
        let cause = "it must reload too, since a foreign key ties it to a table that does";
        Err(Error::transient(cause).at(place(first)))
    }

    /// A write can fail on a change to its table before the commit would notice that change. The
    /// next connection then names it better, or copes with it.
    async fn diagnose(&mut self, result: Result<()>) -> Result<()> {
        if result.as_ref().is_err_and(|error| !error.is_transient()) {
            self.db.store.rollback().await?;
            self.db.store.probe(self.fence).await?;
        }
        result
    }
}

#[async_trait]
impl<S: Store> Sink for TableSink<S> {
    async fn check(&mut self, feeds: &[Arc<Feed>]) -> Vec<Error> {
        setup::check(&mut self.db.store, &self.context, feeds).await
    }

    async fn checkpoint(&mut self) -> Result<Option<Checkpoint>> {
        self.db.checkpoint().await
    }

    async fn claim(&mut self) -> Result<Option<Checkpoint>> {
        self.fence = self.db.store.claim().await?;
        let checkpoint = self.checkpoint().await?;
        for checkpoint in checkpoint.iter() {
            let serving = checkpoint.streams.iter().filter(|stream| stream.serves());
            let served = serving.flat_map(|stream| &stream.feeds);
            self.relied_on.extend(served.map(|feed| feed.id.clone()));
        }
        Ok(checkpoint)
    }

    async fn prepare(&mut self, feeds: &[Arc<Feed>]) -> Result<Vec<Incarnation>> {
        let mut incarnations = Vec::new();
        for feed in feeds {
            let target = setup::prepare(&mut self.db.store, &self.context, feed).await?;
            self.end_setup().await?;
            incarnations.push(self.remember(target)?.registered()?.incarnation.clone());
        }
        Ok(incarnations)
    }

    async fn begin_load(&mut self, feeds: &[Arc<Feed>], load: &Load, resume: bool) -> Result<bool> {
        for feed in feeds {
            if resume {
                let target = self.target(feed).await?;
                if !load::resumes(&mut self.db.store, &target, load).await? {
                    return Ok(false);
                }
                continue;
            }
            self.copied_keys.forget(&feed.id);
            let mut target = self.lock(feed).await?;
            load::begin(&mut self.db.store, &mut target, load).await?;
            self.remember(target)?;
            self.end_setup().await?;
        }
        Ok(true)
    }

    async fn write(&mut self, feed: &Arc<Feed>, stage: Stage, changes: Vec<Change>) -> Result<()> {
        self.uncommitted = true;
        let prepared = self.feeds.get_mut(&feed.id).filter(|_| !changes.is_empty());
        if prepared.is_some_and(|prepared| std::mem::take(&mut prepared.empty)) {
            self.filled.push(feed.id.clone());
        }
        let written = self.apply(feed, stage, &changes).await;
        self.diagnose(written).await
    }

    async fn end_copy(&mut self, feeds: &[Arc<Feed>], _load: &Load) -> Result<()> {
        self.uncommitted = true;
        for feed in feeds {
            let mut target = self.lock(feed).await?;
            load::end_copy(&mut self.db.store, &mut target).await?;
            self.remember(target)?;
        }
        Ok(())
    }

    async fn finish_load(&mut self, feeds: &[LoadedFeed], _load: &Load) -> Result<()> {
        self.uncommitted = true;
        for loaded in feeds {
            let mut target = self.lock(&loaded.feed).await?;
            load::finish(
                &mut self.db.store,
                &mut target,
                loaded.keep,
                &loaded.dropped,
            )
            .await?;
            self.remember(target)?;
        }
        Ok(())
    }

    async fn abandon_load(&mut self, feed: &FeedId) -> Result<()> {
        if let Some(prepared) = self.feeds.get_mut(feed) {
            prepared.path = None;
        }
        let own = self.db.store.registration(feed).await?;
        load::discard(&mut self.db.store, feed, own.as_ref()).await?;
        if let Some(own) = own {
            let own = Registration { load: None, ..own };
            self.db.store.register(&own).await?;
        }
        self.end_setup().await
    }

    async fn evict(&mut self, feed: &Arc<Feed>, gone: &FeedId, _load: &Load) -> Result<()> {
        self.uncommitted = true;
        let target = self.lock(feed).await?;
        self.db.store.unregister(gone).await?;
        self.feeds.remove(gone);
        let table = &target.table.name;
        match (target.table.has_gid(), target.exclusive()) {
            (true, true) => self.evictions.push((table.clone(), gone.clone())),
            (true, false) => self.db.store.evict(&target, gone).await?,
            // Every row is the one feed's, whose load reconciles them.
            (false, _) => {}
        }
        Ok(())
    }

    async fn commit(&mut self, checkpoint: &Checkpoint, flush: Flush) -> Result<bool> {
        let durable = flush != Flush::Quick;
        let saved = self.save(checkpoint, durable).await;
        self.diagnose(saved).await.map(|()| durable)
    }

    async fn probe(&mut self) -> Result<()> {
        let stored = self.db.store.probe(self.fence).await?;
        let edited = |rows: &ProgressRows| !self.uncommitted && !progress::is_stored(rows, &stored);
        if let Some(rows) = self.progress.clone().filter(edited) {
            let commit = Commit {
                progress: rows.values().flatten().collect(),
                ..Commit::default()
            };
            self.end_transaction(commit).await?;
        }
        Ok(())
    }

    /// The checkpoint stays, since it says what a later run would lose by loading these tables again.
    async fn forget(&mut self) -> Result<Option<&'static str>> {
        self.fence = self.db.store.claim().await?;
        let commit = Commit {
            keys: Some(Vec::new()),
            durable: true,
            ..Commit::default()
        };
        self.end_transaction(commit).await?;
        Ok(Some("the progress rows"))
    }

    fn inspect(&mut self) -> Option<&mut dyn Inspect> {
        Some(&mut self.db)
    }
}
