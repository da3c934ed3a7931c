//! All that one pipeline has in one of graph-node's databases: its schema, registry entry,
//! publications, slot and lock. Each has a module, and this one sets them up in order.

use std::collections::{BTreeSet, HashSet};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use futures_util::FutureExt;
use futures_util::future::{join4, try_join, try_join3};
use parking_lot::Mutex;

use super::catalog::{PRIMARY, Shards, check_layout};
use super::connections::Connections;
use super::contract::WalCoverage;
use super::preflight::{self, Findings, Preflight};
use super::state::claim::Written;
use super::state::lock::{Locker, PipelineLock};
use super::state::registry::{Registry, Remains, SlotName, unlisted_names};
use super::state::schema::{Guard, Installation};
use super::tables::readers::Readers;
use super::wal::bound::{Response, WalBound};
use super::wal::decode::Decoder;
use super::wal::head_log;
use super::wal::publication::{Publication, Tapped, Verified};
use super::wal::slot::{ReplicationSlot, Slot};
use super::wal::stream::Wal;
use super::wal::synchronous;
use super::wal::watch::Watch;
use crate::database::Link;
use crate::model::{Deployment, Lsn, Result};

#[derive(Debug, Clone, Copy, Default)]
pub struct SourceOptions {
    /// Rows per chunk, in place of sizing chunks by their bytes.
    pub chunk_rows: Option<i64>,
    /// Whether a slot may be made although nothing bounds the WAL that it retains.
    pub unbounded_wal: bool,
    /// The runtime's own limit, which the server's must exceed.
    pub max_retained_wal: u64,
}

/// What is done or said once in a process's life.
#[derive(PartialEq, Eq, Hash)]
enum Once {
    TryGuard,
    WarnOfGuard,
    RemoveLeftovers,
}

/// What the shard has of graphtap's, before anything is installed.
struct Found {
    slot: SlotName,
    installation: Installation,
    /// It counts only if the role may use the installation.
    format: Result<()>,
}

pub struct Shard {
    pub name: String,
    pub(super) pipeline: String,
    pub(super) db: Arc<Connections>,
    /// The primary's, in every shard.
    pub(super) locker: Arc<Locker>,
    options: SourceOptions,
    /// Held while the publication or the slot is changed.
    changing: tokio::sync::Mutex<()>,
    slot_name: Mutex<Option<String>>,
    verified: Verified,
    readers: Mutex<Weak<Readers>>,
    heads_verified: Verified,
    publishes_heads: AtomicBool,
    pub(super) watch: Watch,
    pub(super) written: Arc<Written>,
    done: Mutex<HashSet<Once>>,
    wal_was_bounded: AtomicBool,
    may_confirm: AtomicBool,
    slot_was_seen: AtomicBool,
}

impl Shard {
    /// The primary, with default options.
    pub fn primary(pipeline: &str, shards: &Shards) -> Self {
        Self::with(
            pipeline,
            PRIMARY,
            shards.primary(),
            None,
            SourceOptions::default(),
        )
    }

    /// `primary` is `None` for the primary itself.
    pub(super) fn with(
        pipeline: &str,
        name: &str,
        link: &Link,
        primary: Option<&Self>,
        options: SourceOptions,
    ) -> Self {
        let db = Arc::new(Connections::new(link.database()));
        Self {
            name: name.into(),
            pipeline: pipeline.into(),
            locker: match primary {
                Some(primary) => primary.locker.clone(),
                None => Arc::new(Locker::new(db.clone(), pipeline)),
            },
            db,
            options,
            changing: Default::default(),
            slot_name: Default::default(),
            verified: Default::default(),
            readers: Default::default(),
            heads_verified: Default::default(),
            publishes_heads: Default::default(),
            watch: Default::default(),
            written: Default::default(),
            done: Default::default(),
            wal_was_bounded: Default::default(),
            may_confirm: Default::default(),
            slot_was_seen: Default::default(),
        }
    }

    pub fn link(&self) -> &Link {
        &self.db.link
    }

    /// The same for all scans that exist at one time.
    pub(super) fn readers(&self) -> Arc<Readers> {
        let mut known = self.readers.lock();
        let readers = known.upgrade();
        let readers = readers.unwrap_or_else(|| Arc::new(Readers::new(self.db.clone())));
        *known = Arc::downgrade(&readers);
        readers
    }

    fn first_time(&self, what: Once) -> bool {
        self.done.lock().insert(what)
    }

    fn has_lock(&self) -> bool {
        self.locker.session().is_ok()
    }

    fn registry(&self) -> Registry<'_> {
        Registry {
            db: &self.db,
            pipeline: &self.pipeline,
        }
    }

    /// Also the publication's name.
    pub async fn slot_name(&self) -> Result<String> {
        let known = self.slot_name.lock().clone();
        match known {
            Some(name) => Ok(name),
            None => Ok(self.choose_slot_name().await?.name),
        }
    }

    async fn choose_slot_name(&self) -> Result<SlotName> {
        let chosen = self.registry().choose_slot_name().await?;
        *self.slot_name.lock() = Some(chosen.name.clone());
        Ok(chosen)
    }

    fn parts(&self, name: String) -> (ReplicationSlot<'_>, Publication<'_>) {
        let slot = ReplicationSlot {
            db: &self.db,
            name: name.clone(),
            owned: self.has_lock(),
            was_seen: &self.slot_was_seen,
        };
        let publication = Publication {
            db: &self.db,
            pipeline: &self.pipeline,
            name,
            verified: &self.verified,
        };
        (slot, publication)
    }

    fn head_publication(&self, slot: &str) -> Publication<'_> {
        Publication {
            verified: &self.heads_verified,
            ..self.parts(head_log::publication_name(slot)).1
        }
    }

    /// Without that publication a backlog is only slower, so a failure waits for the next try.
    async fn publish_heads(&self, slot: &str, mends: bool) {
        if !self.publishes_heads.load(Ordering::Relaxed) {
            let publication = self.head_publication(slot);
            match publication.tap(&Tapped::heads().into(), mends).await {
                Ok(_) => self.publishes_heads.store(true, Ordering::Relaxed),
                Err(error) => tracing::debug!("cannot publish the heads: {}", error.message),
            }
        }
    }

    pub(super) async fn replication_slot(&self) -> Result<ReplicationSlot<'_>> {
        Ok(self.parts(self.slot_name().await?).0)
    }

    pub(super) async fn publication(&self) -> Result<Publication<'_>> {
        Ok(self.parts(self.slot_name().await?).1)
    }

    /// Saves the lock and the first work on the slot from waiting for their connections.
    pub async fn connect_ahead(&self) {
        self.db.connect_ahead().await;
    }

    /// `None` while another process holds the lock.
    pub async fn try_lock(&self) -> Result<Option<PipelineLock>> {
        self.locker.try_lock().await
    }

    /// Takes the lock again if its session was lost. Returns false if another process has it.
    pub async fn keep_lock(&self, lock: &mut PipelineLock) -> Result<bool> {
        self.locker.keep(lock).await
    }

    /// Whether some process runs the pipeline.
    pub async fn is_locked(&self) -> Result<bool> {
        self.locker.is_locked().await
    }

    pub async fn preflight(&self, tables: &BTreeSet<Tapped>) -> Result<Findings> {
        let (slot, server) = try_join(self.choose_slot_name(), preflight::server(&self.db)).await?;
        let (slot, publication) = self.parts(slot.name);
        let preflight = Preflight {
            db: &self.db,
            registry: self.registry(),
            slot,
            publication,
            unbounded_wal: self.options.unbounded_wal,
        };
        preflight.run(&server, tables).await
    }

    /// Installs what the role may of the schema and the guard, and lists the pipeline.
    pub async fn install(&self) -> Result<()> {
        self.install_over(self.find().await?).await.map(drop)
    }

    async fn find(&self) -> Result<Found> {
        let (slot, installation, format) = try_join3(
            self.choose_slot_name(),
            Installation::read(&self.db),
            self.registry().check_format().map(Ok),
        )
        .await?;
        Ok(Found {
            slot,
            installation,
            format,
        })
    }

    async fn install_over(&self, found: Found) -> Result<Installation> {
        let try_guard = self.first_time(Once::TryGuard);
        let installation = found.installation.ensure(&self.db, try_guard).await?;
        found.format?;
        if !found.slot.is_listed {
            self.registry().list(&found.slot.name).await?;
        }
        self.warn_if_unguarded(&installation);
        Ok(installation)
    }

    fn warn_if_unguarded(&self, installation: &Installation) {
        let state = match installation.guard {
            Guard::Active => return,
            Guard::Disabled => "the guard is disabled",
            Guard::Missing => "no guard is installed",
        };
        if self.first_time(Once::WarnOfGuard) {
            tracing::warn!(
                "{state} in {}, so each prune rebuild will cost a catch-up or a reload; \
                 `graphtap validate --print-sql` gives an administrator the SQL",
                self.db.database()
            );
        }
    }

    /// Sets up whatever the WAL needs to carry these tables of a deployment.
    pub(super) async fn tap(
        &self,
        deployment: &Deployment,
        tables: &[usize],
    ) -> Result<WalCoverage> {
        let _changing = self.changing.lock().await;
        let (found, bound) = try_join(self.find(), WalBound::read(&self.db)).await?;
        let (slot, publication) = self.parts(found.slot.name.clone());
        self.bound_wal(&bound, &slot).await?;
        let mends = self.install_over(found).await?.mends_publication();
        let tables = Tapped::needed_for(deployment, tables);
        let tables_from = publication.tap(&tables, mends).await?;
        let remove_leftovers = async {
            if self.first_time(Once::RemoveLeftovers)
                && let Err(error) = self.remove_leftovers().await
            {
                tracing::warn!(
                    "cannot remove an earlier slot or publication: {}",
                    error.message
                );
            }
        };
        let ((), (), rewrite, status) = join4(
            self.publish_heads(&slot.name, mends),
            remove_leftovers,
            publication.last_rewrite(&deployment.schema),
            slot.status(),
        )
        .await;
        let rewrite = rewrite?;
        if rewrite.is_some() {
            check_layout(self.link(), deployment).await?;
        }
        let slot = slot.ensure(status?.map(|(slot, _)| slot)).await?;
        Ok(WalCoverage {
            generation: generation(&slot, rewrite),
            slot_from: slot.confirmed,
            tables_from,
        })
    }

    async fn bound_wal(&self, bound: &WalBound<'_>, slot: &ReplicationSlot<'_>) -> Result<()> {
        if bound.is_set() {
            return Ok(());
        }
        let has_slot = slot.exists().await?;
        let is_set = match bound.response(has_slot, self.options.unbounded_wal) {
            Response::Nothing | Response::Warn => return Ok(()),
            Response::Refuse => false,
            Response::Set => match bound.set(self.options.max_retained_wal).await {
                Err(error) if !error.is_transient() => {
                    tracing::warn!("cannot bound the WAL: {}", error.message);
                    false
                }
                is_set => is_set?,
            },
        };
        match is_set || has_slot {
            true => Ok(()),
            false => Err(bound.refusal()),
        }
    }

    /// The generation that tapping the deployment would give, unless it would make a new slot.
    pub(super) async fn generation(&self, deployment: &Deployment) -> Result<Option<String>> {
        let Some(slot) = self.slot().await?.filter(|slot| slot.usable) else {
            return Ok(None);
        };
        let publication = self.publication().await?;
        let rewrite = publication.last_rewrite(&deployment.schema).await?;
        Ok(Some(generation(&slot, rewrite)))
    }

    pub async fn stream_wal(&self, from: Lsn, decoder: Decoder) -> Result<Wal> {
        self.link().promptly(self.check_standby_names()).await?;
        Wal::start(&self.replication_slot().await?, from, decoder).await
    }

    /// Whether a stream may confirm WAL. See `synchronous`.
    pub fn may_confirm(&self) -> bool {
        self.may_confirm.load(Ordering::Relaxed)
    }

    async fn check_standby_names(&self) -> Result<()> {
        let chosen = synchronous::would_be_chosen(&self.db).await?;
        self.may_confirm.store(!chosen, Ordering::Relaxed);
        Ok(())
    }

    /// Looks over the set-up, and mends or names what has changed. Call it every few seconds.
    pub async fn maintain(&self) -> Result<()> {
        self.check_standby_names().await?;
        // A tap that is under way may take long, and does the same.
        let (Ok(_changing), true) = (self.changing.try_lock(), self.has_lock()) else {
            return Ok(());
        };
        let installation = Installation::read(&self.db).await?;
        self.warn_if_unguarded(&installation);
        let bound = WalBound::read(&self.db).await?;
        if self.wal_was_bounded.swap(bound.is_set(), Ordering::Relaxed) && !bound.is_set() {
            tracing::warn!("{}", bound.warning());
        }
        let publication = self.publication().await?;
        let mends = installation.mends_publication();
        publication.maintain(mends).await?;
        let heads = self.head_publication(&publication.name);
        heads.maintain(mends).await
    }

    pub async fn slot(&self) -> Result<Option<Slot>> {
        let status = self.replication_slot().await?.status().await?;
        Ok(status.map(|(slot, _)| slot))
    }

    /// The slot, if there is one, and how far the WAL is on disk.
    pub async fn slot_and_log_end(&self) -> Result<Option<(Slot, Lsn)>> {
        let status = async { self.replication_slot().await?.status().await };
        self.link().promptly(status).await
    }

    /// Releases the WAL before `to`. Without the lock it does nothing, since the WAL may be another
    /// process's to keep.
    pub async fn advance_slot(&self, to: Lsn) -> Result<()> {
        let slot = self.replication_slot().await?;
        match slot.owned {
            true => slot.advance(to).await,
            false => Ok(()),
        }
    }

    /// Takes every table but `needed` out of the publication.
    pub async fn untap_all_but(&self, needed: impl Fn(&Tapped) -> bool) -> Result<()> {
        let _changing = self.changing.lock().await;
        self.locker.session()?;
        self.publication().await?.untap_all_but(needed).await
    }

    /// Drops the slot and the publications, and restores the tables that no other pipeline taps.
    pub async fn withdraw(&self) -> Result<()> {
        let _changing = self.changing.lock().await;
        self.withdraw_named(self.slot_name().await?).await
    }

    async fn withdraw_named(&self, name: String) -> Result<()> {
        self.locker.session()?;
        let (slot, publication) = self.parts(name);
        slot.remove().await?;
        if Installation::read(&self.db).await?.is_complete() {
            self.publishes_heads.store(false, Ordering::Relaxed);
            self.head_publication(&slot.name).remove().await?;
            publication.remove().await?;
        }
        Ok(())
    }

    /// The slots and publications here that are named as graphtap's, but that no pipeline lists.
    pub async fn unlisted_names(&self) -> Result<Vec<String>> {
        unlisted_names(&self.db).await
    }

    /// The pipeline's slots and publications that the registry does not list: from before a rename
    /// of the database under release 0.1, from the original of a copied database, or from before
    /// the `graphtap` schema was dropped.
    async fn leftovers(&self) -> Result<Vec<String>> {
        let mut names = self.unlisted_names().await?;
        names.retain(|name| self.registry().could_own(name));
        Ok(names)
    }

    async fn remove_leftovers(&self) -> Result<()> {
        for name in self.leftovers().await? {
            self.withdraw_named(name.clone()).await?;
            tracing::info!("removed {name}, an earlier slot or publication of this pipeline");
        }
        Ok(())
    }

    /// Whether the shard holds anything of the pipeline.
    pub async fn is_used(&self) -> Result<bool> {
        Ok(self.registry().listed_slot().await?.is_some() || !self.leftovers().await?.is_empty())
    }

    /// Removes all that the shard holds of the pipeline. It can be called again after an error.
    pub async fn remove(&self) -> Result<Remains> {
        self.remove_leftovers().await?;
        let Some(listed) = self.registry().listed_slot().await? else {
            return Ok(Remains::OtherPipelines);
        };
        if self.registry().could_own(&listed) {
            self.withdraw_named(listed).await?;
        }
        self.registry().forget().await
    }

    /// Undoes graphtap's bound on the server's WAL if no pipeline needs it. Returns whether it did.
    pub async fn reset_wal_bound(&self) -> Result<bool> {
        WalBound::read(&self.db).await?.reset_if_unused().await
    }
}

/// Changes whenever a deployment's sinks can no longer be brought up to date from the WAL.
fn generation(slot: &Slot, rewrite: Option<String>) -> String {
    match rewrite {
        Some(rewrite) => format!("{} {rewrite}", slot.generation),
        None => slot.generation.clone(),
    }
}
