//! Judges whether a sink equals the source and, apart from the engine's own gate, whether anything
//! went that the user had not accepted.

use std::collections::{BTreeMap, BTreeSet};

use graphtap::checkpoint::{Checkpoint, FeedRecord, RetiredFeed, StreamRecord};
use graphtap::engine::Loss;
use graphtap::model::{Block, FeedId, Op};
use graphtap::sink::{Feed, Load};

use crate::contents::Contents;
use crate::database::{Database, World};
use crate::repeats::Repeats;
use crate::sink::{Commit, Judge, Kind};
use crate::subgraph::{ACCOUNT, Stored, Subgraph, TRANSFER};

const HISTORY: &str = "accepted history gap";
const EVENTS: &str = "accepted event gap";
const FIELD: &str = "accepted dropped field";
const REWIND: &str = "accepted unseen rewind";
const FORK: &str = "accepted unseen fork";
const UNTRACED: &str = "accepted untraced fork";
const REPEAT: &str = "accepted repeat";

#[derive(Default)]
pub struct Oracle {
    /// The kind of loss, the deployment being loaded and, if the sink held that same one, its block.
    accepted: BTreeSet<(&'static str, i32, Option<Block>)>,
    /// Per feed of the latest state, the block after which it must have had every version.
    events_from: BTreeMap<FeedId, Block>,
    /// By feed and deployment.
    published: BTreeSet<(FeedId, i32, Stored)>,
    pub sink_was_restored: bool,
    source_was_restored: bool,
    /// The versions that the source reverted, which a restore then brought back. As in any backlog, a
    /// sink may have passed over them.
    revived: BTreeSet<Stored>,
    repeats: Repeats,
    /// The kind of each accepted loss, with the deployment being loaded.
    kinds: BTreeSet<(&'static str, i32)>,
}

/// What the sink holds exactly of each feed.
fn held(checkpoint: &Checkpoint) -> impl Iterator<Item = RetiredFeed> {
    let serving = checkpoint.streams.iter().filter(|stream| stream.serves());
    let served = serving.flat_map(|stream| stream.feeds.iter().map(|feed| stream.retire(feed)));
    served
        .chain(checkpoint.retired.clone())
        .filter(|old| old.exact_at.is_some())
}

/// The sink's block, if it is of this very feed and deployment.
fn same_block(old: &RetiredFeed, feed: &FeedId, deployment: i32) -> Option<Block> {
    let same = old.feed.id == *feed && old.deployment.id == deployment;
    old.exact_at.filter(|_| same).map(|at| at.block)
}

impl Judge for Oracle {
    fn load_begins(&mut self, feed: &Feed, load: &Load, stored: &Checkpoint) {
        let id = feed.deployment.id;
        let old = held(stored).find(|old| same_block(old, &feed.id, id).is_some());
        let from = self.events_from.entry(feed.id.clone()).or_default();
        match old.and_then(|old| old.exact_at) {
            Some(at) if self.accepted.contains(&(EVENTS, id, Some(at.block))) => {
                *from = load.block.max(*from)
            }
            Some(at) if self.accepted.contains(&(UNTRACED, id, Some(at.block))) => {
                *from = at.block.min(load.block).max(*from);
            }
            Some(_) => {}
            None => *from = load.block,
        }
    }

    fn judge(&mut self, commit: &Commit<'_>, world: &mut World) {
        let (kind, checkpoint) = (commit.kind, &commit.contents.checkpoint);
        self.check_losses(commit.earlier, checkpoint);
        if kind == Kind::Forward && !self.sink_was_restored && !self.source_was_restored {
            self.repeats.check_commit(checkpoint, commit.events, world);
        }
        if kind != Kind::Versioned {
            self.assert_exact(kind, commit.contents, world);
        }
        for (_, feed, change) in commit.events {
            if kind.keeps_events() && change.op != Op::Delete {
                let row = Stored::parse(&change.row, ACCOUNT).unwrap();
                (self.published).insert((feed.id.clone(), feed.deployment.id, row));
            }
        }
    }
}

impl Oracle {
    /// Returns the kind of loss.
    pub fn accept(&mut self, loss: &Loss, checkpoint: &Checkpoint) -> &'static str {
        let kinds = [
            ("history", HISTORY),
            ("would remove rows", HISTORY),
            ("has no field", FIELD),
            ("the events in", EVENTS),
            ("a rewind may", REWIND),
            ("a reorg that the log", FORK),
            ("how far back it went", UNTRACED),
            ("twice", REPEAT),
        ];
        let (_, kind) = kinds
            .into_iter()
            .rfind(|(text, _)| loss.message.contains(text))
            .unwrap();
        for load in checkpoint.streams.iter().filter(|stream| !stream.serves()) {
            let id = load.deployment.id;
            self.kinds.insert((kind, id));
            for new in &load.feeds {
                let old = held(checkpoint).filter(|old| old.feed.target == new.target);
                self.accepted
                    .extend(old.map(|old| (kind, id, same_block(&old, &new.id, id))));
            }
        }
        kind
    }

    pub fn source_is_restored(&mut self, now: &Database, backup: &Database) {
        self.source_was_restored = true;
        let versions = |database: &Database| {
            let rows = database.subgraphs.iter().flat_map(Subgraph::unpruned);
            BTreeSet::from_iter(rows.map(|row| Stored { upper: None, ..row }))
        };
        self.revived.extend(&versions(backup) - &versions(now));
    }

    /// Whether the pruned part of the deployment's history may be from a fork that is gone.
    fn accepts_rewind(&self, deployment: i32) -> bool {
        self.kinds.contains(&(REWIND, deployment))
    }

    /// Whether a sink that only goes forward has had every change since it began, of one chain.
    fn is_unbroken(&self, world: &World) -> bool {
        let is_gap = |(kind, _): &(&str, i32)| [EVENTS, FORK].contains(kind);
        let mut subgraphs = world.database.subgraphs.iter();
        // `repeats` knows one history of reverts, so it has not followed what came after a restore.
        let may_have_switched = self.source_was_restored && subgraphs.len() > 1;
        !(self.sink_was_restored
            || may_have_switched
            || self.repeats.has_switched
            || self.kinds.iter().any(is_gap)
            || subgraphs.any(|subgraph| subgraph.was_truncated))
    }

    /// A history may begin later, and a field may go, only if that was accepted.
    fn check_losses(&self, earlier: &Checkpoint, now: &Checkpoint) {
        for stream in now.streams.iter().filter(|stream| stream.serves()) {
            let id = stream.deployment.id;
            for (new, old) in stream
                .feeds
                .iter()
                .flat_map(|new| held(earlier).map(move |old| (new, old)))
            {
                let accepted = |kind| {
                    self.accepted
                        .contains(&(kind, id, same_block(&old, &new.id, id)))
                };
                let FeedRecord {
                    history_from,
                    fields,
                    target,
                    ..
                } = &old.feed;
                let cut = *target == new.target
                    && history_from.is_some()
                    && new.history_from > *history_from;
                assert!(!cut || accepted(HISTORY), "history was lost unasked");
                let dropped = old.feed.id == new.id && *fields != new.fields;
                assert!(!dropped || accepted(FIELD), "a field was lost unasked");
            }
        }
    }

    /// Every version was published, even one that came and went while the sink was away.
    pub fn assert_no_event_missed(&self, serving: &StreamRecord, world: &mut World) {
        let feed = serving
            .feeds
            .iter()
            .find(|feed| feed.target.ends_with("account"));
        let Some(FeedRecord { id, .. }) = feed.filter(|_| !self.sink_was_restored) else {
            return;
        };
        world.count("checked events");
        if self.source_was_restored {
            world.count("checked events after a restore");
        }
        let blocks = self.events_from[id] + 1..=serving.position.blocks.delivered;
        for row in world.database.subgraphs[serving.deployment.id as usize - 1].unpruned() {
            let event = (
                id.clone(),
                serving.deployment.id,
                Stored { upper: None, ..row },
            );
            let is_owed = row.table == ACCOUNT
                && blocks.contains(&row.lower)
                && !self.revived.contains(&event.2);
            assert!(
                !is_owed || self.published.contains(&event),
                "{row:?} was never published"
            );
        }
    }

    /// Every serving feed holds what the source did at the recorded block.
    pub fn assert_exact(&self, kind: Kind, contents: &Contents, world: &mut World) {
        if kind == Kind::Forward {
            if !self.is_unbroken(world) {
                return;
            }
            world.count("checked forward commit");
        }
        for stream in contents
            .checkpoint
            .streams
            .iter()
            .filter(|stream| stream.serves())
        {
            if stream.position.events.partial > 0 {
                world.count("partial revert");
                continue;
            }
            world.count("checked commit");
            // The model's chain goes another way after a restore, which pruning can then hide for good.
            let unknowable = match self.accepts_rewind(stream.deployment.id) {
                true => world.database.subgraphs[stream.deployment.id as usize - 1].earliest,
                false => world.pruned_since_restore(&stream.deployment),
            };
            for feed in &stream.feeds {
                let table = if feed.target.ends_with("transfer") {
                    TRANSFER
                } else {
                    ACCOUNT
                };
                let rows = contents.rows_of(&feed.id);
                let held = Vec::from_iter(rows.map(|(_, row)| Stored::parse(row, table).unwrap()));
                let differences: Vec<_> = world
                    .chains(&stream.deployment, stream.position.wal.reorgs)
                    .map(|chain| differ(stream, feed, table, &held, chain, unknowable))
                    .collect();
                assert!(
                    differences.iter().any(Vec::is_empty),
                    "{} differs at {:?} in {differences:?}",
                    feed.target,
                    stream.position
                );
            }
        }
    }
}

fn differ(
    stream: &StreamRecord,
    feed: &FeedRecord,
    table: usize,
    held: &[Stored],
    chain: &[Stored],
    unknowable: Block,
) -> Vec<Stored> {
    let history = feed.target.ends_with("history");
    let matches = |row: &Stored| !feed.target.ends_with("rich") || row.value >= 40;
    let seen = chain
        .iter()
        .filter(|row| row.table == table)
        .filter_map(|row| row.seen_at(stream.position.blocks.delivered, history));
    let expected: BTreeSet<Stored> = seen.filter(matches).collect();
    let unique: BTreeSet<Stored> = held.iter().copied().collect();
    assert_eq!(unique.len(), held.len(), "{} has a row twice", feed.target);
    // Pruned history may be anything. Versions from before `start_at` may be absent, but not wrong.
    let excused = |row: &&Stored| {
        row.upper
            .is_some_and(|upper| upper <= feed.history_from.unwrap_or(0).max(unknowable))
            || Some(row.lower) <= feed.after && expected.contains(row)
    };
    expected
        .symmetric_difference(&unique)
        .filter(|row| !excused(row))
        .copied()
        .collect()
}
