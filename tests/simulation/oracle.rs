//! Judges, apart from the engine's own gate, whether anything went that the user had not accepted.

use std::collections::{BTreeMap, BTreeSet};

use graphtap::checkpoint::{Checkpoint, FeedRecord, RetiredFeed, StreamRecord};
use graphtap::engine::Loss;
use graphtap::model::{Block, FeedId};
use graphtap::sink::{Feed, Load};

use crate::database::World;
use crate::repeats::Repeats;
use crate::subgraph::{ACCOUNT, Stored};

const HISTORY: &str = "accepted history gap";
const EVENTS: &str = "accepted event gap";
const FIELD: &str = "accepted dropped field";
const REWIND: &str = "accepted unseen rewind";
const FORK: &str = "accepted unseen fork";
const REPEAT: &str = "accepted repeat";

#[derive(Default)]
pub struct Oracle {
    /// The kind of loss, the deployment being loaded and, if the sink held that same one, its block.
    accepted: BTreeSet<(&'static str, i32, Option<Block>)>,
    /// Per feed of the latest state, the block after which it must have had every version.
    events_from: BTreeMap<FeedId, Block>,
    /// By feed and deployment.
    published: BTreeSet<(FeedId, i32, Stored)>,
    /// Either side was, so that the past is no longer what it was.
    pub was_restored: bool,
    pub repeats: Repeats,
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

    /// Whether the pruned part of the deployment's history may be from a fork that is gone.
    pub fn accepts_rewind(&self, deployment: i32) -> bool {
        self.kinds.contains(&(REWIND, deployment))
    }

    /// Whether a sink that only goes forward has had every change since it began, of one chain.
    pub fn is_unbroken(&self, world: &World) -> bool {
        let is_gap = |(kind, _): &(&str, i32)| [EVENTS, FORK].contains(kind);
        let mut subgraphs = world.database.subgraphs.iter();
        !(self.was_restored
            || self.repeats.has_switched
            || self.kinds.iter().any(is_gap)
            || subgraphs.any(|subgraph| subgraph.was_truncated))
    }

    /// A history may begin later, and a field may go, only if that was accepted.
    pub fn check_commit(&self, earlier: &Checkpoint, now: &Checkpoint) {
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

    pub fn load_begins(&mut self, feed: &Feed, load: &Load, stored: &Checkpoint, world: &World) {
        let id = feed.deployment.id;
        let old = held(stored).find(|old| same_block(old, &feed.id, id).is_some());
        let subgraph = &world.database.subgraphs[id as usize - 1];
        let from = self.events_from.entry(feed.id.clone()).or_default();
        match old.and_then(|old| old.exact_at) {
            Some(at) if self.accepted.contains(&(EVENTS, id, Some(at.block))) => {
                *from = load.block.max(*from)
            }
            // A reorg that no slot saw may have replaced blocks that have since been pruned.
            Some(at) if at.reorgs != subgraph.reorgs => {
                *from = at.block.min(subgraph.earliest).max(*from);
            }
            Some(_) => {}
            None => *from = load.block,
        }
    }

    pub fn publish(&mut self, feed: &Feed, row: Stored) {
        self.published
            .insert((feed.id.clone(), feed.deployment.id, row));
    }

    /// Every version was published, even one that came and went while the sink was away.
    pub fn assert_no_event_missed(&self, serving: &StreamRecord, world: &mut World) {
        let feed = serving
            .feeds
            .iter()
            .find(|feed| feed.target.ends_with("account"));
        let Some(FeedRecord { id, .. }) = feed.filter(|_| !self.was_restored) else {
            return;
        };
        world.count("checked events");
        let blocks = self.events_from[id] + 1..=serving.position.blocks.delivered;
        for row in world.database.subgraphs[serving.deployment.id as usize - 1].unpruned() {
            let event = (
                id.clone(),
                serving.deployment.id,
                Stored { upper: None, ..row },
            );
            let is_owed = row.table == ACCOUNT && blocks.contains(&row.lower);
            assert!(
                !is_owed || self.published.contains(&event),
                "{row:?} was never published"
            );
        }
    }
}
