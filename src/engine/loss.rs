//! The one gate for loss. Before a load, a removal of rows or a release of WAL, it says what would
//! go that cannot be read again. `run` and `validate` both ask it, and `consent` decides.
//!
//! | Step | Would lose | When |
//! |---|---|---|
//! | A load replaces a history | Versions | The source has pruned some that the sink lacks, or the new version has pruned some that the sink has |
//! | The same, after a new fork that the old rows lack | Their being right | Pruning has passed the lowest block that it may have begun at |
//! | The same, where the rows have no block range | Pruned versions | They cannot be told from those that a reorg or an edit has taken |
//! | A load starts past the sink's block | Events | The sink keeps events, and pruning has passed its block |
//! | The same, after a new fork that the sink lacks | Events | `gap` cannot tell how far back it went |
//! | A load goes [`forward`] | The undoing of events, or their coming once | It follows a new fork that the sink lacks, or a part of another deployment's copy |
//! | A load brings a new version | A field's values | The version lacks, or may lack, a field that the sink holds, and the source does not say `dropped_fields: clear` |
//! | A former feed's rows are removed | Its history, or all of them | Neither its deployment nor the one that takes its place has it all; or both are missing |
//! | WAL is released (`release`) | Versions or events | The subgraph prunes, so that the log may be their only copy |
//!
//! A new fork comes by a revert, or by a failover or a restore that takes blocks from the source.

use std::collections::{BTreeMap, HashMap};

use super::ancestry::Parting;
use super::consent::Loss;
use super::forward::{self, Progress};
use super::loss_cause::Cause;
use crate::checkpoint::{Checkpoint, FeedRecord, RetiredFeed, Sent};
use crate::model::{Block, DeploymentKey, FeedId, Position};
use crate::plan::{Binding, BoundPlan, FeedMapping};
use crate::sink::{Capabilities, Keep};
use crate::source::SourceState;

/// A deployment that is missing here has been removed.
pub type SourceStates = HashMap<DeploymentKey, SourceState>;

pub struct Gate<'a> {
    pub checkpoint: &'a Checkpoint,
    pub plan: &'a BoundPlan,
    pub capabilities: Capabilities,
    /// Of the deployments whose history the sink has from former feeds.
    pub former: &'a SourceStates,
}

/// A load that is about to begin or to end.
pub struct ProposedLoad<'a> {
    binding: &'a Binding,
    position: &'a Position,
    /// It cannot read versions that closed at or below this block.
    pruned: Option<Block>,
    /// The default once it has begun, since the gate has then been asked about that.
    start: Start,
}

impl<'a> ProposedLoad<'a> {
    /// Whatever closed after the load's block is replayed, so pruning past it takes nothing more.
    pub fn new(binding: &'a Binding, position: &'a Position, pruned: Option<Block>) -> Self {
        Self {
            binding,
            position,
            pruned: pruned.map(|pruned| pruned.min(position.blocks.delivered)),
            start: Start::default(),
        }
    }

    pub fn starting(self, start: Start) -> Self {
        Self { start, ..self }
    }

    fn parting(&self, mapping: &FeedMapping) -> Option<&Parting> {
        self.start.partings.get(&mapping.feed.id)
    }

    fn deployment(&self) -> &DeploymentKey {
        &self.binding.deployment.key
    }

    fn reorgs(&self) -> i32 {
        self.position.wal.reorgs
    }
}

/// How a load follows on from what the sink has.
#[derive(Default)]
pub struct Start {
    /// It reads the log from where the sink's events stopped, and so skips none.
    pub continues_log: bool,
    /// The feeds that may hold blocks which a failover or a restore has taken from the source.
    pub partings: BTreeMap<FeedId, Parting>,
    /// A new fork may begin below the load's block, and `gap` cannot tell where.
    pub may_miss_fork: bool,
}

/// What a load's [`FeedRecord`] begins with.
pub struct Beginning {
    pub after: Option<Block>,
    pub sent: Option<Sent>,
    pub settled: Option<Block>,
}

/// What the end of a load does to one feed's old rows.
pub struct Replacement {
    pub keep: Keep,
    /// The block from which the history is then complete.
    pub history_from: Option<Block>,
    /// Whether that is later than it was, or than the subgraph's start.
    pub history_is_cut: bool,
    pub dropped_fields: Vec<String>,
}

impl Gate<'_> {
    pub fn before_load(&self, load: &ProposedLoad<'_>) -> Vec<Loss> {
        let (start, continues) = (&load.start, load.start.continues_log);
        self.gather(load.binding, |mapping| {
            let held = self.held_events(load.binding, mapping);
            let held =
                held.filter(|_| !mapping.immutable && (!continues || self.goes_forward(mapping)));
            let skipped = held.zip(load.pruned);
            let skipped = skipped.filter(|(held, pruned)| held < pruned);
            let gap = skipped.map(|(held, pruned)| Cause::EventGap { held, pruned });
            let forked = self.held_on_old_fork(load.binding, mapping, load.reorgs(), start);
            let untraced = forked.filter(|_| start.may_miss_fork);
            let gap = gap.or(untraced.map(|(held, _)| Cause::UntracedFork { held }));
            Vec::from_iter(gap.into_iter().chain(self.replaced(load, mapping)))
        })
    }

    pub fn before_replacement(&self, load: &ProposedLoad<'_>) -> Vec<Loss> {
        self.gather(load.binding, |mapping| self.replaced(load, mapping))
    }

    /// For former feeds of these targets that no load replaces.
    pub fn before_eviction(&self, binding: &Binding) -> Vec<Loss> {
        self.gather(binding, |mapping| self.evicted(mapping, None))
    }

    pub fn beginning(&self, load: &ProposedLoad<'_>, mapping: &FeedMapping) -> Beginning {
        let (new, at) = (load.deployment(), load.position);
        if self.goes_forward(mapping) {
            let Progress { after, sent } = match self.progress(load.binding, mapping) {
                Some(progress) => progress.go_on(new, at),
                None => Progress::none(new, at),
            };
            return Beginning {
                after,
                sent: Some(sent),
                settled: None,
            };
        }
        let (old, block) = (self.checkpoint.held(&mapping.feed.id), at.blocks.delivered);
        let after = match mapping.feed.is_input() {
            true => self.start_of_inputs(load.binding),
            false => old.and_then(|old| old.feed.after),
        };
        let after = after.unwrap_or(block);
        Beginning {
            after: mapping.start_at_latest.then_some(after.min(block)),
            sent: None,
            settled: self.settled(load, mapping),
        }
    }

    /// A subgraph's inputs share their `start_at: latest`, since an edit may exchange their ids.
    fn start_of_inputs(&self, binding: &Binding) -> Option<Block> {
        let serving = self.checkpoint.streams.iter().filter(|it| it.serves());
        let served = serving.flat_map(|it| it.feeds.iter().map(|feed| (&it.key, feed)));
        let retired = self.checkpoint.retired.iter().map(|it| (&it.key, &it.feed));
        let inputs = served
            .chain(retired)
            .filter(|(key, feed)| key.subgraph == binding.key.subgraph && feed.is_input());
        inputs.filter_map(|(_, feed)| feed.after).min()
    }

    fn goes_forward(&self, mapping: &FeedMapping) -> bool {
        forward::goes_forward(self.capabilities, mapping)
    }

    /// The feed's record in the stream that loads it.
    fn loading(&self, binding: &Binding, mapping: &FeedMapping) -> Option<&FeedRecord> {
        let mut streams = self.checkpoint.streams.iter();
        let load = streams.find(|stream| !stream.serves() && stream.key == binding.key)?;
        load.feeds.iter().find(|feed| feed.id == mapping.feed.id)
    }

    /// Of a feed that goes forward: by its load, if that has begun.
    fn progress(&self, binding: &Binding, mapping: &FeedMapping) -> Option<Progress> {
        if !self.goes_forward(mapping) {
            return None;
        }
        match self.loading(binding, mapping) {
            Some(FeedRecord {
                after,
                sent: Some(sent),
                ..
            }) => Some(Progress {
                after: *after,
                sent: sent.clone(),
            }),
            _ => Progress::of(
                &self.checkpoint.held(&mapping.feed.id)?,
                &binding.deployment.key,
            ),
        }
    }

    /// The lowest block that a fork since the old history may have gone back to, if that history stays.
    fn settled(&self, load: &ProposedLoad<'_>, mapping: &FeedMapping) -> Option<Block> {
        let old = self.held_history(mapping);
        let old = old.filter(|old| old.deployment == *load.deployment())?;
        let known = self
            .loading(load.binding, mapping)
            .and_then(|own| own.settled);
        let (block, floor) = (load.position.blocks.delivered, old.feed.settled);
        let shared = match load.parting(mapping) {
            Some(parting) => parting.shared_block(load.reorgs()).map(|it| it.min(block)),
            None => (old.exact_at?.reorgs == load.reorgs()).then_some(block),
        };
        known.or(shared).or(floor).or(old.feed.history_from)
    }

    pub fn replacement(&self, load: &ProposedLoad<'_>, mapping: &FeedMapping) -> Replacement {
        let dropped_fields = self.dropped_fields(load.binding, mapping);
        let mut replacement = Replacement {
            keep: Keep::Nothing,
            history_from: mapping.feed.history.then_some(0),
            history_is_cut: false,
            dropped_fields: Vec::from_iter(dropped_fields.into_iter().map(|(name, _)| name)),
        };
        if self.goes_forward(mapping) {
            // The load has sent none of the earlier rows again, so it says nothing about them.
            replacement.keep = Keep::Everything;
            return replacement;
        }
        let Some(pruned) = load.pruned.filter(|_| mapping.keeps_pruned_versions()) else {
            return replacement;
        };
        let is_same = |old: &RetiredFeed| old.deployment == load.binding.deployment.key;
        let earlier = self.held_history(mapping).filter(is_same);
        let earlier = earlier.filter(|old| tells_pruned_rows(load, mapping, old));
        // Rows that no checkpoint explains were adopted, or outlived theirs, and may be the only copy.
        let unexplained = (self.checkpoint.held(&mapping.feed.id))
            .is_none_or(|old| old.feed.history_from.is_none() && is_same(&old));
        replacement.keep = match mapping.range_column {
            Some(column) if earlier.is_some() || unexplained => Keep::ClosedBy {
                column,
                block: pruned,
            },
            None if earlier.is_some() => Keep::Everything,
            _ => Keep::Nothing,
        };
        let unbroken = earlier.filter(|_| self.history_gap(load, mapping).is_none());
        let from = unbroken.and_then(|old| old.feed.history_from);
        replacement.history_is_cut = from.is_none();
        replacement.history_from = from.or(Some(pruned));
        replacement
    }

    fn replaced(&self, load: &ProposedLoad<'_>, mapping: &FeedMapping) -> Vec<Cause> {
        let fields = self.dropped_fields(load.binding, mapping).into_iter();
        let fields = fields.filter(|_| !mapping.clears_dropped_fields);
        let fields = fields.map(|(name, old)| Cause::Field {
            name: format!("{}.{name}", mapping.feed.entity),
            old,
        });
        let evicted = self.evicted(mapping, Some(load));
        let old_rows = match self.goes_forward(mapping) {
            true => self.stray_events(load, mapping),
            false => (self.history_gap(load, mapping)).or_else(|| self.rewind(load, mapping)),
        };
        fields
            .chain(self.unknown_fields(load.binding, mapping))
            .chain(old_rows)
            .chain(self.unmarked_history(load, mapping))
            .chain(evicted)
            .collect()
    }

    fn stray_events(&self, load: &ProposedLoad<'_>, mapping: &FeedMapping) -> Option<Cause> {
        let progress = self.progress(load.binding, mapping)?;
        let misses_revert = progress.misses_revert(load.deployment(), load.reorgs());
        let sent = progress.sent.reach();
        let is_parted = |parting: &Parting| parting.shared_block(load.reorgs()) < Some(sent);
        if misses_revert || load.parting(mapping).is_some_and(is_parted) {
            return Some(Cause::SentFork { sent });
        }
        let sent = progress.sent.block;
        (progress.loses_copy(load.deployment())).then_some(Cause::SentCopy { sent })
    }

    /// The block up to which the sink has the feed's events.
    /// Where all rows are sent again, a history's say all that its events would, and immutable
    /// entities only ever appear.
    pub fn held_events(&self, binding: &Binding, mapping: &FeedMapping) -> Option<Block> {
        if self.goes_forward(mapping) {
            return Some(self.progress(binding, mapping)?.sent.block);
        }
        // The events are the result's, which may have come further than its input.
        if mapping.feed.is_input()
            && binding
                .mappings
                .iter()
                .any(|it| it.role.reads(&mapping.role))
        {
            return None;
        }
        let changes = self.capabilities.keeps_events && !mapping.feed.history && !mapping.immutable;
        let (old, new) = (
            self.checkpoint.held(&mapping.feed.id)?,
            &binding.deployment.key,
        );
        let held = old.exact_at?.block;
        (changes && old.deployment.network == new.network).then_some(held)
    }

    /// That block and the feed as it was there, if it is to be sent again and may lack a new fork.
    pub fn held_on_old_fork(
        &self,
        binding: &Binding,
        mapping: &FeedMapping,
        reorgs: i32,
        start: &Start,
    ) -> Option<(Block, RetiredFeed)> {
        let block = self.held_events(binding, mapping)?;
        let old = self.checkpoint.held(&mapping.feed.id)?;
        let lacks = old.deployment == binding.deployment.key && old.exact_at?.reorgs < reorgs
            || start.partings.contains_key(&old.feed.id);
        (lacks && !self.goes_forward(mapping)).then_some((block, old))
    }

    fn held_history(&self, mapping: &FeedMapping) -> Option<RetiredFeed> {
        let old = self.checkpoint.held(&mapping.feed.id)?;
        let is_whole = old.exact_at.is_some() && old.feed.history_from.is_some();
        (is_whole && mapping.keeps_pruned_versions()).then_some(old)
    }

    fn history_gap(&self, load: &ProposedLoad<'_>, mapping: &FeedMapping) -> Option<Cause> {
        let old = self
            .checkpoint
            .held(&mapping.feed.id)
            .filter(|_| !mapping.immutable)?;
        let (from, pruned) = (old.feed.history_from?, load.pruned?);
        // Another deployment's vids mean other rows, as do those after a truncate, so none of the old
        // history can stay. Nor can it in a feed that is no longer a history.
        let stays = old.deployment == *load.deployment() && mapping.feed.history;
        let held = old.exact_at.filter(|_| stays).map(|at| at.block);
        let first = held.unwrap_or(from) + 1;
        (pruned >= first).then_some(Cause::HistoryGap {
            held,
            first,
            pruned,
        })
    }

    /// A reload keeps the old versions that have been pruned, but those above the target of a revert
    /// are from a fork that is gone. Without a block range it keeps none after a revert.
    fn rewind(&self, load: &ProposedLoad<'_>, mapping: &FeedMapping) -> Option<Cause> {
        let (settled, pruned) = (self.settled(load, mapping)?, load.pruned?);
        let old = self.held_history(mapping)?;
        let held = old.exact_at?.block;
        (pruned > settled && tells_pruned_rows(load, mapping, &old)).then_some(Cause::Rewind {
            held,
            settled,
            pruned,
        })
    }

    fn unmarked_history(&self, load: &ProposedLoad<'_>, mapping: &FeedMapping) -> Option<Cause> {
        let old = self.held_history(mapping);
        let old = old.filter(|_| !self.goes_forward(mapping))?;
        let has_pruned_rows =
            old.deployment == load.binding.deployment.key && load.pruned > old.feed.history_from;
        (has_pruned_rows && !tells_pruned_rows(load, mapping, &old))
            .then_some(Cause::UnmarkedHistory)
    }

    /// The feed as a deployment other than this one left it.
    fn earlier_version(&self, binding: &Binding, mapping: &FeedMapping) -> Option<RetiredFeed> {
        let old = self.checkpoint.held(&mapping.feed.id);
        old.filter(|old| old.exact_at.is_some() && old.deployment != binding.deployment.key)
    }

    /// Release 0.1 recorded no fields. But unless the target is altered in place, where the column of
    /// one that has gone would be left stale, the fingerprint covers them.
    fn unknown_fields(&self, binding: &Binding, mapping: &FeedMapping) -> Option<Cause> {
        let old = self.earlier_version(binding, mapping)?;
        let is_unknown = old.feed.fields.is_empty() && !mapping.fields.is_empty();
        let is_harmless = !mapping.feed.options.alters_in_place()
            && (mapping.clears_dropped_fields || mapping.is_loaded_as(&old.feed));
        let old = old.deployment.hash;
        (is_unknown && mapping.takes_every_field && !is_harmless)
            .then_some(Cause::UnknownFields { old })
    }

    /// Each with the deployment that had it. SQL that names its columns has chosen what to keep.
    fn dropped_fields(&self, binding: &Binding, mapping: &FeedMapping) -> Vec<(String, String)> {
        let old = self.earlier_version(binding, mapping);
        let (Some(old), Some(table)) = (old, binding.deployment.tables.get(mapping.table)) else {
            return Vec::new();
        };
        let dropped = old.feed.fields.iter().filter(|&field| {
            !table.columns.iter().any(|column| column.name == *field)
                && (mapping.takes_every_field || mapping.feed.shape.position(field).is_some())
        });
        dropped
            .map(|field| (field.clone(), old.deployment.hash.clone()))
            .collect()
    }

    fn evicted(&self, mapping: &FeedMapping, load: Option<&ProposedLoad<'_>>) -> Vec<Cause> {
        let former = former_feeds(&self.checkpoint.retired, self.plan);
        let former = former.filter(|old| old.feed.target == mapping.feed.target);
        let lost = former.filter_map(|old| {
            let successor =
                load.filter(|load| load.binding.deployment.key.network == old.deployment.network);
            let from = old.feed.history_from.filter(|_| !mapping.immutable);
            let beyond = |pruned: Option<Block>| pruned.filter(|_| from.is_some() && pruned > from);
            let pruned = match (successor, self.former.get(&old.deployment)) {
                (Some(load), _) => Some(beyond(load.pruned)?),
                (None, Some(state)) => Some(beyond(state.pruned_to())?),
                (None, None) if old.exact_at.is_none() && from.is_none() => return None,
                (None, None) => None,
            };
            let subgraph = old.key.subgraph.clone();
            Some(Cause::FormerHistory { subgraph, pruned })
        });
        lost.collect()
    }

    /// One loss for each cause, however many targets it has.
    fn gather(&self, binding: &Binding, causes: impl Fn(&FeedMapping) -> Vec<Cause>) -> Vec<Loss> {
        let mut targets: BTreeMap<Cause, Vec<&str>> = BTreeMap::new();
        for mapping in &binding.mappings {
            for cause in causes(mapping) {
                targets.entry(cause).or_default().push(&mapping.feed.target);
            }
        }
        let losses = targets.into_iter();
        losses
            .map(|(cause, targets)| cause.describe(binding, &targets))
            .collect()
    }
}

/// Whether a load can tell which of the old rows that it did not read are pruned versions. Without
/// a block range they must all be, so neither a reorg nor an edit may have come between.
fn tells_pruned_rows(load: &ProposedLoad<'_>, mapping: &FeedMapping, old: &RetiredFeed) -> bool {
    match mapping.range_column {
        Some(_) => {
            old.feed.range_column.is_none() || old.feed.range_column == mapping.range_column_name()
        }
        None => {
            mapping.is_loaded_as(&old.feed)
                && old.exact_at.is_some_and(|at| at.reorgs == load.reorgs())
        }
    }
}

/// The retired feeds that the plan no longer has. Their rows are removed from a target that it still
/// names, and stay in any other.
pub fn former_feeds<'a>(
    retired: &'a [RetiredFeed],
    plan: &'a BoundPlan,
) -> impl Iterator<Item = &'a RetiredFeed> {
    retired.iter().filter(|old| !plan.has_feed(&old.feed.id))
}
