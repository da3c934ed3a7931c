//! Judges a sink's rows and events by working each stream out from the model's tables.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use graphtap::checkpoint::{Checkpoint, FeedRecord, StreamRecord};
use graphtap::model::{Block, Cause, DeploymentKey, FeedId, Op};
use graphtap::plan::{BoundPlan, FeedMapping};

use super::sql::{Form, SOURCES, Stream};
use crate::contents::{Contents, line};
use crate::database::World;
use crate::repeats::Repeats;
use crate::sink::{Commit, Event, Judge, Kind};
use crate::subgraph::{ACCOUNT, Stored, TRANSFER};

#[derive(Default)]
pub struct Oracle {
    /// What each feed was ever bound as, by its id and fingerprint. An input has no stream.
    feeds: HashMap<(FeedId, String), (Arc<FeedMapping>, Option<Stream>)>,
    /// For each feed, epoch, block and key, how many changes it has had.
    changes: HashMap<(FeedId, u32, Block, Vec<u8>), usize>,
    repeats: Repeats,
    /// The block that `start_at: latest` stands for.
    start: Option<Block>,
    /// Whether a sink that only goes forward may lack events by right.
    pub has_gap: bool,
}

fn table(chain: &[Stored], source: usize, block: Block, after: Option<Block>) -> Vec<Stored> {
    let table = [ACCOUNT, TRANSFER][usize::from(SOURCES[source].2 == "transfer")];
    let rows = (chain.iter()).filter(|row| row.table == table && Some(row.lower) > after);
    rows.filter_map(|row| row.seen_at(block, false)).collect()
}

/// A state of a source that a feed has: the deployment, its reorgs, the block, and the feed's `after`.
type Place<'a> = (&'a DeploymentKey, i32, Block, Option<Block>);

fn place<'a>(stream: &'a StreamRecord, feed: &FeedRecord) -> Place<'a> {
    let at = stream.position.delivered();
    (&stream.deployment, at.reorgs, at.block, feed.after)
}

impl Judge for Oracle {
    fn judge(&mut self, commit: &Commit<'_>, world: &mut World) {
        let checkpoint = &commit.contents.checkpoint;
        match commit.kind {
            Kind::Topic => self.check_blocks(checkpoint, commit.events, world),
            Kind::Forward => {
                self.check_alerts(checkpoint, commit.events, world);
                self.check_abandoned(commit.contents);
            }
            Kind::Table | Kind::Versioned => {}
        }
        if commit.kind.capabilities().atomic {
            self.assert_exact(commit.contents, world);
        }
        if commit.is_durable {
            self.check_start(checkpoint);
        }
    }
}

impl Oracle {
    pub fn learn(&mut self, plan: &BoundPlan, streams: &[Stream]) {
        for mapping in plan.bindings().flat_map(|binding| &binding.mappings) {
            let is_own = |it: &&Stream| mapping.feed.target.ends_with(&format!(".{}", it.name()));
            let key = (mapping.feed.id.clone(), mapping.fingerprint.clone());
            let stream = streams.iter().find(is_own).copied();
            self.feeds.insert(key, (mapping.clone(), stream));
        }
    }

    fn known(&self, feed: &FeedRecord) -> &(Arc<FeedMapping>, Option<Stream>) {
        &self.feeds[&(feed.id.clone(), feed.fingerprint.clone())]
    }

    /// Where a result's input serves. While that loads again, the result has whatever it had.
    fn input<'a>(
        &self,
        checkpoint: &'a Checkpoint,
        result: &FeedMapping,
        source: usize,
    ) -> Option<Place<'a>> {
        let mut serving = checkpoint.streams.iter().filter(|it| it.serves());
        serving.find_map(|stream| {
            let input = stream.feeds.iter().find(|feed| {
                let (input, _) = self.known(feed);
                result.role.reads(&input.role)
                    && (&*input.feed.subgraph, &*input.feed.entity)
                        == (SOURCES[source].1, SOURCES[source].2)
            });
            Some(place(stream, input?))
        })
    }

    /// Each serving feed must hold its stream's rows, at the blocks that the checkpoint has. Returns
    /// how many it could judge.
    pub fn assert_exact(&self, contents: &Contents, world: &mut World) -> usize {
        let (checkpoint, mut judged) = (&contents.checkpoint, 0);
        let serving = checkpoint.streams.iter().filter(|it| it.serves());
        for own in serving.filter(|it| it.position.events.partial == 0) {
            for feed in &own.feeds {
                let (mapping, Some(stream)) = self.known(feed) else {
                    continue;
                };
                let places = stream.sources().iter().map(|source| {
                    let (deployment, reorgs, block, after) = match mapping.role.query() {
                        Some(_) => self.input(checkpoint, mapping, *source)?,
                        None => place(own, feed),
                    };
                    let chain = world.chains(deployment, reorgs).next().unwrap();
                    Some(table(chain, *source, block, after))
                });
                let Some(tables) = places.collect::<Option<Vec<_>>>() else {
                    continue;
                };
                let expected = stream.rows(&Vec::from_iter(tables.iter().map(|it| &it[..])));
                let mut held = contents.lines(&feed.id);
                held.sort();
                assert_eq!(held, Vec::from_iter(expected), "{stream:?}");
                world.count(match stream.form {
                    Form::Ours | Form::Theirs => "checked table",
                    Form::Across | Form::Back => "checked join across subgraphs",
                    _ => "checked result",
                });
                judged += 1;
            }
        }
        judged
    }

    /// No edit, new version or lost state may move the start of a query's `start_at: latest` on.
    fn check_start(&mut self, checkpoint: &Checkpoint) {
        let serving = checkpoint.streams.iter().filter(|it| it.serves());
        let inputs = serving.flat_map(|it| &it.feeds);
        let inputs = inputs.filter(|feed| self.known(feed).1.is_none());
        let starts = BTreeSet::from_iter(inputs.filter_map(|feed| feed.after));
        if let (Some(start), Some(last)) = (self.start, starts.last()) {
            assert!(*last <= start, "the start moved from {start} to {last}");
        }
        self.start = starts.last().copied().or(self.start);
    }

    /// As when no stream has `start_at: latest` any more.
    pub fn forget_start(&mut self) {
        self.start = None;
    }

    /// A block gives a key of one subgraph's result one change, to a row that the block had.
    fn check_blocks(&mut self, checkpoint: &Checkpoint, events: &[Event], world: &mut World) {
        for (event, feed, change) in events.iter().filter(|it| it.2.id.cause == Cause::Block) {
            let Some((own, record)) = checkpoint.served(&feed.id) else {
                continue;
            };
            let (Some(stream), block) = (self.known(record).1, change.id.block) else {
                continue;
            };
            if !matches!(stream.form, Form::Sums | Form::LargeSums | Form::Pairs)
                || record.epoch != change.id.epoch
            {
                continue;
            }
            let subgraph = &world.database.subgraphs[own.deployment.id as usize - 1];
            let reverts = subgraph.revert_targets.iter().filter(|to| **to < block);
            let key = change.row.field(feed.shape.gid()).unwrap().to_vec();
            let count = (self.changes)
                .entry((feed.id.clone(), record.epoch, block, key))
                .or_default();
            *count += 1;
            assert!(*count <= 1 + reverts.count(), "{event} is a second change");
            let mut chains = (0..=subgraph.reorgs).flat_map(|n| world.chains(&own.deployment, n));
            let is_whole = chains.any(|chain| {
                let tables = stream.sources().iter();
                let tables = Vec::from_iter(tables.map(|it| table(chain, *it, block, None)));
                let rows = stream.rows(&Vec::from_iter(tables.iter().map(|it| &it[..])));
                rows.contains(&line(feed, &change.row)) != (change.op == Op::Delete)
            });
            assert!(is_whole, "{event} is of no whole block");
            drop(chains);
            world.count("checked event");
        }
    }

    /// A sink that only goes forward may get no alert twice.
    fn check_alerts(&mut self, checkpoint: &Checkpoint, events: &[Event], world: &mut World) {
        // A truncate can end a load before any commit has shown `Repeats` its reverts.
        if world.database.subgraphs.iter().any(|it| it.was_truncated) {
            self.has_gap = true;
            return;
        }
        let mut results = checkpoint.clone();
        for stream in &mut results.streams {
            stream.feeds.retain(|feed| self.known(feed).1.is_some());
        }
        let is_alert = |(_, _, change): &&Event| matches!(change.op, Op::Create | Op::Read);
        let alerts = Vec::from_iter(events.iter().filter(is_alert).cloned());
        self.repeats.check_commit(&results, &alerts, world);
        self.has_gap |= self.repeats.has_switched;
    }

    /// A load that is given up must have taken back the alerts of each block that it saw reverted.
    fn check_abandoned(&self, contents: &Contents) {
        let checkpoint = &contents.checkpoint;
        for old in checkpoint.retired.iter().filter(|_| !self.has_gap) {
            let Some(sent) = old.feed.sent.as_ref().filter(|it| it.copied.is_empty()) else {
                continue;
            };
            let is_loading = |stream: &StreamRecord| {
                (stream.feeds.iter()).any(|it| it.id == old.feed.id && it.epoch > 0)
            };
            if !checkpoint.streams.iter().any(is_loading) {
                for alert in contents.lines(&old.feed.id) {
                    let block: Block = alert[1].parse().unwrap();
                    assert!(block <= sent.block, "{alert:?} was not taken back");
                }
            }
        }
    }
}
