//! The one gate for loss. Before a load, a removal of rows or a release of WAL, it says what would
//! go that cannot be read again. `run` and `validate` both ask it, and `consent` decides.
//!
//! | Step | Would lose | When |
//! |---|---|---|
//! | A load replaces a history | Versions | The source has pruned some that the sink lacks, or the new version has pruned some that the sink has |
//! | The same, where the rows have no block range | Pruned versions | They cannot be told from those that a reorg or an edit has taken |
//! | A load starts past the sink's block | Events | The sink keeps events, and pruning has passed its block |
//! | A load brings a new version | A field's values | The version lacks a field that the sink holds, and the source does not say `dropped_fields: clear` |
//! | A former feed's rows are removed | Its history, or all of them | Neither its deployment nor the one that takes its place has it all; or both are missing |
//! | WAL is released | Versions or events | The subgraph prunes, so that the log may be their only copy |

use std::collections::{BTreeMap, HashMap};

use super::consent::Loss;
use crate::checkpoint::{Checkpoint, RetiredFeed};
use crate::model::{Block, ChainVersion, DeploymentKey, Position};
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
    at: ChainVersion,
    /// It cannot read versions that closed at or below this block.
    pruned: Option<Block>,
    /// How far back a reorg that the sink missed may have gone.
    reorg_reach: Block,
}

impl<'a> ProposedLoad<'a> {
    /// Whatever closed after the load's block is replayed, so pruning past it takes nothing more.
    pub fn new(
        binding: &'a Binding,
        position: &Position,
        state: &SourceState,
        pruned: Option<Block>,
    ) -> Self {
        let at = position.delivered();
        Self {
            binding,
            at,
            pruned: pruned.map(|pruned| pruned.min(at.block)),
            reorg_reach: state.reorg_reach(),
        }
    }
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

/// A loss, apart from the targets that suffer it.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Cause {
    HistoryGap {
        /// The block up to which the old history stays, if any of it does.
        held: Option<Block>,
        first: Block,
        pruned: Block,
    },
    EventGap {
        held: Block,
        pruned: Block,
    },
    UnmarkedHistory,
    Field {
        name: String,
        old: String,
    },
    FormerHistory {
        subgraph: String,
        pruned: Option<Block>,
    },
}

impl Gate<'_> {
    /// A load that `continues` from where the sink's events stopped skips none.
    pub fn before_load(&self, load: &ProposedLoad<'_>, continues: bool) -> Vec<Loss> {
        self.gather(load.binding, |mapping| {
            let held = self
                .held_events(load.binding, mapping)
                .filter(|_| !continues);
            let skipped = held.zip(load.pruned);
            let skipped = skipped.filter(|(held, pruned)| held < pruned);
            let gap = skipped.map(|(held, pruned)| Cause::EventGap { held, pruned });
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

    /// The block that a load must begin at, for a sink that keeps events to miss none. A feed that
    /// pruning has passed misses some wherever it begins, and must not cost the others theirs.
    pub fn resume_block(&self, binding: &Binding, earliest: Block) -> Option<Block> {
        let held = binding
            .mappings
            .iter()
            .filter_map(|m| self.held_events(binding, m));
        held.filter(|held| *held >= earliest).min()
    }

    /// Under `start_at: latest`, the block up to which a load leaves versions out, unless the feed is new.
    pub fn start_block(&self, binding: &Binding, mapping: &FeedMapping) -> Option<Block> {
        let old = self.checkpoint.held(&mapping.feed.id)?;
        let is_same_chain = old.deployment.network == binding.deployment.key.network;
        match old.exact_at {
            Some(at) if self.goes_forward(mapping) => is_same_chain.then_some(at.block),
            _ => old.feed.after,
        }
    }

    fn goes_forward(&self, mapping: &FeedMapping) -> bool {
        self.capabilities.only_forward && mapping.start_at_latest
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
        fields
            .chain(self.history_gap(load, mapping))
            .chain(self.unmarked_history(load, mapping))
            .chain(evicted)
            .collect()
    }

    /// The block up to which the sink has the feed's events.
    /// A history's rows say all that its events would, and immutable entities only ever appear.
    fn held_events(&self, binding: &Binding, mapping: &FeedMapping) -> Option<Block> {
        let changes = self.capabilities.keeps_events && !mapping.feed.history && !mapping.immutable;
        let (old, new) = (
            self.checkpoint.held(&mapping.feed.id)?,
            &binding.deployment.key,
        );
        let held = old.exact_at?.block;
        (changes && old.deployment.network == new.network).then_some(held)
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
        let stays = self.goes_forward(mapping)
            || old.deployment == load.binding.deployment.key && mapping.feed.history;
        let (held, reach) = match old.exact_at.filter(|_| stays) {
            // Another deployment's vids mean other rows, as do those after a truncate, so none of
            // the old history can stay. Nor can it in a feed that is no longer a history.
            None => (None, 0),
            Some(at) if at.reorgs == load.at.reorgs => (Some(at.block), 0),
            // The sink's last blocks may be from a fork that is gone.
            Some(at) => (Some(at.block), load.reorg_reach),
        };
        let first = held.unwrap_or(from) - reach + 1;
        (pruned >= first).then_some(Cause::HistoryGap {
            held,
            first,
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

    /// Each with the deployment that had it. SQL that names its columns has chosen what to keep.
    fn dropped_fields(&self, binding: &Binding, mapping: &FeedMapping) -> Vec<(String, String)> {
        let old = self.checkpoint.held(&mapping.feed.id);
        let old =
            old.filter(|old| old.exact_at.is_some() && old.deployment != binding.deployment.key);
        let (Some(old), Some(table)) = (old, binding.deployment.tables.get(mapping.table)) else {
            return Vec::new();
        };
        let dropped = old.feed.fields.into_iter().filter(|field| {
            !table.columns.iter().any(|column| column.name == *field)
                && (mapping.takes_every_field || mapping.feed.shape.position(field).is_some())
        });
        dropped
            .map(|field| (field, old.deployment.hash.clone()))
            .collect()
    }

    fn evicted(&self, mapping: &FeedMapping, load: Option<&ProposedLoad<'_>>) -> Vec<Cause> {
        let former = former_feeds(self.checkpoint, self.plan, &mapping.feed.target);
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
                && old.exact_at.is_some_and(|at| at.reorgs == load.at.reorgs)
        }
    }
}

impl Cause {
    fn describe(self, binding: &Binding, targets: &[&str]) -> Loss {
        let (subgraph, new) = (&binding.key.subgraph, &binding.deployment.key.hash);
        let named = list(targets);
        let (cause, message, remedy) = match self {
            Self::HistoryGap {
                held,
                first,
                pruned,
            } => (
                held.map_or(format!("history from {first}"), |held| {
                    format!("history {held}")
                }),
                format!(
                    "the history in {named} would have a gap: deployment {new} has pruned blocks {first} to {pruned}"
                ),
                "undo any edit that caused this, or use a new table or topic".into(),
            ),
            Self::EventGap { held, pruned } => (
                format!("events {held}"),
                format!(
                    "the events in {named} would have a gap: deployment {new} has pruned blocks {} to {pruned}, which the log no longer has either",
                    held + 1
                ),
                "pin a deployment that still has those blocks, or start a new topic or sink".into(),
            ),
            Self::UnmarkedHistory => (
                "unmarked".into(),
                format!(
                    "a reload would remove the versions in {named} that deployment {new} has pruned, since those rows have no `block_range` under its present name to tell them by"
                ),
                "undo the edit, or send the history, with `block_range`, to a new table or topic"
                    .into(),
            ),
            Self::Field { name, old } => (
                format!("field {name}"),
                format!("the new version {new} has no field `{name}`, whose values {named} holds"),
                format!(
                    "pin deployment {old} in the pipeline, select the remaining fields in a transform, or give the source `dropped_fields: clear`"
                ),
            ),
            Self::FormerHistory { subgraph, pruned } => (
                format!("former {subgraph}"),
                match pruned {
                    Some(block) => format!(
                        "the edit would remove history from {named} that the source has pruned, up to block {block}"
                    ),
                    None => format!(
                        "the edit would remove rows from {named} whose subgraph, {subgraph}, the source no longer has"
                    ),
                },
                "undo the edit, or use a new table or topic".into(),
            ),
        };
        let cause = [&cause, subgraph, new].map(String::as_str).into_iter();
        Loss::new(
            cause.chain(targets.iter().copied()),
            format!("{subgraph}: {message}"),
            remedy,
        )
    }
}

/// What releasing a destination's WAL would put at risk.
pub fn losses_by_release(
    plan: &BoundPlan,
    capabilities: Capabilities,
    states: &SourceStates,
) -> Vec<Loss> {
    let losses = plan.streams.iter().filter_map(|stream| {
        let Binding {
            key,
            deployment,
            mappings,
        } = &stream.current;
        let needs_versions = |m: &&_| {
            FeedMapping::keeps_pruned_versions(m) || capabilities.keeps_events && !m.immutable
        };
        let targets = mappings
            .iter()
            .map(|mapping| &**mapping)
            .filter(needs_versions);
        let targets = Vec::from_iter(targets.map(|mapping| mapping.feed.target.as_str()));
        let prunes = states
            .get(&deployment.key)
            .is_none_or(SourceState::may_prune);
        let message = format!(
            "{} is pruned, so the WAL may hold the only copy of changes that {} lacks",
            key.subgraph,
            list(&targets)
        );
        let cause = ["release", &key.subgraph]
            .into_iter()
            .chain(targets.iter().copied());
        (prunes && !targets.is_empty()).then(|| Loss::new(cause, message, "bring the sink back"))
    });
    losses.collect()
}

/// The retired feeds of a target that the plan no longer has, whose rows are to be removed. A target
/// that the plan no longer names keeps its rows.
pub fn former_feeds<'a>(
    checkpoint: &'a Checkpoint,
    plan: &'a BoundPlan,
    target: &'a str,
) -> impl Iterator<Item = &'a RetiredFeed> {
    let retired = checkpoint.retired.iter();
    retired.filter(move |old| old.feed.target == target && !plan.has_feed(&old.feed.id))
}

pub fn list(targets: &[&str]) -> String {
    match targets {
        [] => String::new(),
        [only] => (*only).into(),
        [first, second] => format!("{first} and {second}"),
        [first, others @ ..] => format!("{first} and {} more", others.len()),
    }
}
