//! The engine's [`Sink`] over a database's tables: what goes where, and in which transaction.

use std::collections::{HashMap, HashSet};
use std::slice::from_ref;
use std::sync::Arc;

use async_trait::async_trait;

use super::background::{self, Job};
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
use crate::sink::{Capabilities, Context, Feed, Flush, Load, LoadStep, LoadedFeed, Sink, Stage};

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
    job: Option<Job<S>>,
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
            job: None,
        }
    }

    /// The feed's target, which no other pipeline may alter until the next commit.
    async fn lock(&mut self, feed: &Arc<Feed>) -> Result<Target<S::Details>> {
        self.await_tables(from_ref(feed)).await?;
        self.db.store.lock(feed).await?;
        setup::open(&mut self.db.store, &self.context.pipeline, feed).await
    }

    /// Waits for the job in the background, if it has such a feed.
    async fn await_job(&mut self, concerns: impl Fn(&Feed) -> bool) -> Result<()> {
        let Some(job) = self
            .job
            .take_if(|job| job.feeds.iter().any(|feed| concerns(feed)))
        else {
            return Ok(());
        };
        let (other, targets) = job.outcome().await?;
        self.db.store.rejoin(other);
        targets
            .into_iter()
            .try_for_each(|target| self.remember(target).map(drop))
    }

    /// Waits until no other connection of the pipeline works on these feeds' tables.
    async fn await_tables(&mut self, feeds: &[Arc<Feed>]) -> Result<()> {
        self.await_job(|own| feeds.iter().any(|feed| feed.target == own.target))
            .await
    }

    async fn targets(&mut self, feeds: &[Arc<Feed>]) -> Result<Vec<Arc<Target<S::Details>>>> {
        let mut targets = Vec::new();
        for feed in feeds {
            targets.push(self.target(feed).await?);
        }
        Ok(targets)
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
        self.await_job(|own| stage != Stage::Live && own.id == feed.id)
            .await?;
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
            (Stage::Replay, Some(LoadPath::InPlace | LoadPath::Merged)) => false,
            (Stage::Live, None | Some(LoadPath::Staged)) => false,
            // The table is new, and the load that fills it brings these changes too.
            (
                Stage::Live,
                Some(LoadPath::Upserted | LoadPath::AppendedWithoutKey | LoadPath::InPlace),
            ) => {
                return Ok(());
            }
            (Stage::Copy | Stage::Replay, _) | (Stage::Live, Some(LoadPath::Merged)) => {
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
        self.await_tables(feeds).await?;
        let mut incarnations = Vec::new();
        for run in setup::runs::<S>(feeds) {
            let targets = setup::prepare(&mut self.db.store, &self.context, run).await?;
            self.end_setup().await?;
            for target in targets {
                incarnations.push(self.remember(target)?.registered()?.incarnation.clone());
            }
        }
        Ok(incarnations)
    }

    async fn begin_load(&mut self, feeds: &[Arc<Feed>], load: &Load, resume: bool) -> Result<bool> {
        self.await_tables(feeds).await?;
        if resume {
            let targets = self.targets(feeds).await?;
            return load::resumes(&mut self.db.store, &targets, load).await;
        }
        self.uncommitted = true;
        for run in setup::runs::<S>(feeds) {
            let mut targets = setup::lock(&mut self.db.store, &self.context.pipeline, run).await?;
            load::begin(&mut self.db.store, &mut targets, load).await?;
            for target in targets {
                self.copied_keys.forget(&target.feed.id);
                self.remember(target)?;
            }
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

    async fn run_ahead(&mut self, step: &LoadStep) -> Result<bool> {
        let feeds = step.feeds();
        match &self.job {
            Some(job) if job.feeds == feeds && !job.is_done() => return Ok(false),
            Some(job) if job.is_done() => {
                let is_own = job.feeds == feeds;
                self.await_job(|_| true).await?;
                if is_own {
                    return Ok(true);
                }
            }
            _ => {}
        }
        let Some(loans) = background::loans(step, &self.targets(&feeds).await?) else {
            return Ok(true);
        };
        // A pooler may have no process for a second connection while this one is in a transaction.
        if self.job.is_some() || self.uncommitted {
            return Ok(false);
        }
        let other = self.db.store.split(self.fence, &loans).await?;
        self.job = other.map(|other| Job::start(other, &self.context.pipeline, step));
        Ok(self.job.is_none())
    }

    async fn end_copy(&mut self, feeds: &[Arc<Feed>], _load: &Load) -> Result<()> {
        self.await_tables(feeds).await?;
        self.uncommitted = true;
        for run in setup::runs::<S>(feeds) {
            for mut target in setup::lock(&mut self.db.store, &self.context.pipeline, run).await? {
                load::end_copy(&mut self.db.store, &mut target).await?;
                self.remember(target)?;
            }
        }
        Ok(())
    }

    async fn finish_load(&mut self, loaded: &[LoadedFeed], _load: &Load) -> Result<()> {
        let feeds = Vec::from_iter(loaded.iter().map(|loaded| loaded.feed.clone()));
        self.await_tables(&feeds).await?;
        self.uncommitted = true;
        let mut loaded = loaded.iter();
        for run in setup::runs::<S>(&feeds) {
            let targets = setup::lock(&mut self.db.store, &self.context.pipeline, run).await?;
            for (mut target, loaded) in targets.into_iter().zip(&mut loaded) {
                load::finish(&mut self.db.store, &mut target, loaded).await?;
                self.remember(target)?;
            }
        }
        Ok(())
    }

    async fn abandon_load(&mut self, feed: &FeedId) -> Result<()> {
        self.await_job(|own| own.id == *feed).await?;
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
