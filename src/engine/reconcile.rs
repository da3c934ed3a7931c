//! Makes the checkpoint's streams match the plan: keeps what still fits, retires the rest, and adds
//! a stream that loads whatever a subgraph then lacks.

use std::collections::{BTreeMap, BTreeSet};

use super::forward;
use crate::checkpoint::{Checkpoint, FeedRecord, Phase, RetiredFeed, StreamRecord};
use crate::interpret::ReloadReason;
use crate::model::{FeedId, Position};
use crate::plan::{Binding, BoundPlan, FeedMapping, StreamPlan};
use crate::sink::Capabilities;

/// Why something that fits the plan must be loaded again all the same.
#[derive(Debug, Clone)]
pub enum Invalid {
    /// The stream cannot go on from its position.
    Position(ReloadReason),
    /// One feed's rows are wrong or gone.
    Feed(FeedId),
}

#[derive(Default)]
pub struct Reconciled {
    /// Each binding has just its stream's feeds, in the same order.
    pub streams: Vec<(StreamRecord, Binding)>,
    pub retired: Vec<RetiredFeed>,
    /// The feeds whose loads will not be finished.
    pub abandoned: Vec<FeedId>,
}

/// `invalid` names streams by their place in the checkpoint.
pub fn reconcile(
    plan: &BoundPlan,
    checkpoint: &Checkpoint,
    invalid: &[(usize, Invalid)],
    capabilities: Capabilities,
) -> Reconciled {
    let mut result = Reconciled {
        retired: checkpoint.retired.clone(),
        ..Reconciled::default()
    };
    let mut streams = Vec::from_iter(checkpoint.streams.iter().map(Candidate::new));
    for (index, cause) in invalid {
        streams[*index].invalidate(cause);
    }

    // Where loads are not staged, a new version's load overwrites the old one's rows as it goes.
    let begun = checkpoint
        .streams
        .iter()
        .filter(|load| !load.serves() && load.phase != Phase::Wait);
    let overwriting = BTreeMap::from_iter(
        begun
            .filter(|_| !capabilities.stages)
            .map(|load| (&load.key, &load.deployment)),
    );
    for stream in streams.iter_mut().filter(|stream| stream.record.serves()) {
        let StreamRecord {
            key,
            deployment,
            feeds,
            ..
        } = stream.record;
        if overwriting.get(key).is_some_and(|new| *new != deployment) {
            stream.wrong_feeds.extend(feeds.iter().map(|feed| &feed.id));
        }
        result.keep_serving(stream, plan, capabilities);
    }
    let wanted = plan.streams.iter();
    let mut wanted = Vec::from_iter(wanted.filter_map(|plan| result.load_for(plan, capabilities)));
    for stream in streams.iter().filter(|stream| !stream.record.serves()) {
        match wanted.iter().position(|binding| stream.loads(binding)) {
            Some(index) => (result.streams).push((stream.record.clone(), wanted.remove(index))),
            None => result.abandon(stream.record, capabilities),
        }
    }
    let truncated = streams
        .iter()
        .filter(|stream| stream.lost == Some(ReloadReason::Truncated));
    for stream in truncated {
        let wiped = &stream.record.deployment;
        for old in &mut result.retired {
            forward::note_truncated(old, wiped, capabilities);
            old.exact_at.take_if(|_| old.deployment == *wiped);
        }
    }
    for binding in wanted {
        let position = result.inherited_position(&binding, &streams);
        let position = position.filter(|_| capabilities.keeps_events);
        let record = waiting(&binding, position.unwrap_or_default());
        result.streams.push((record, binding));
    }
    // An input that no query reads has left nothing behind.
    (result.retired).retain(|old| !old.feed.is_input() || plan.has_feed(&old.feed.id));
    result
}

/// A stored stream, and what of it is known to be wrong.
struct Candidate<'a> {
    record: &'a StreamRecord,
    lost: Option<ReloadReason>,
    wrong_feeds: BTreeSet<&'a FeedId>,
}

impl<'a> Candidate<'a> {
    fn new(record: &'a StreamRecord) -> Self {
        Self {
            record,
            lost: None,
            wrong_feeds: BTreeSet::new(),
        }
    }

    fn invalidate(&mut self, cause: &'a Invalid) {
        match cause {
            Invalid::Position(reason) => self.lost = Some(*reason),
            Invalid::Feed(id) => drop(self.wrong_feeds.insert(id)),
        }
    }

    fn fits(&self, feed: &FeedRecord, mapping: &FeedMapping) -> bool {
        self.lost.is_none() && !self.wrong_feeds.contains(&feed.id) && mapping.is_loaded_as(feed)
    }

    /// Whether this stream keeps the feeds of the same query that `own` must be loaded with.
    ///
    /// - A result needs its inputs. Otherwise a block that is delivered again after a crash would give
    ///   it other events than it did before.
    /// - If a result goes forward, each of the query's feeds needs all the others. Otherwise the inputs
    ///   would take blocks while the result loads, and it would never send those.
    fn keeps_related_feeds(
        &self,
        own: &FeedMapping,
        binding: &Binding,
        capabilities: Capabilities,
    ) -> bool {
        let Some(query) = own.role.query() else {
            return true;
        };
        let mappings = binding.mappings.iter();
        let mut others = mappings.filter(|it| it.role.query().is_some_and(|it| it.id == query.id));
        let needs_all = (others.clone()).any(|it| forward::goes_forward(capabilities, it));
        others.all(|other| {
            !(needs_all || own.role.reads(&other.role))
                || self.record.feeds.iter().any(|it| self.fits(it, other))
        })
    }

    fn follows(&self, binding: &Binding) -> bool {
        (&self.record.key, &self.record.deployment) == (&binding.key, &binding.deployment.key)
    }

    fn loads(&self, binding: &Binding) -> bool {
        let mut pairs = self.record.feeds.iter().zip(&binding.mappings);
        self.follows(binding)
            && self.record.feeds.len() == binding.mappings.len()
            && pairs.all(|(feed, mapping)| self.fits(feed, mapping))
    }
}

impl Reconciled {
    /// Keeps the feeds that the file still describes as they were loaded.
    fn keep_serving(
        &mut self,
        stream: &Candidate<'_>,
        plan: &BoundPlan,
        capabilities: Capabilities,
    ) {
        let record = stream.record;
        let binding = plan.binding(&record.key, &record.deployment);
        let (mut feeds, mut mappings) = (Vec::new(), Vec::new());
        for feed in &record.feeds {
            let mut planned = binding.iter().flat_map(|binding| &binding.mappings);
            let planned = planned.find(|mapping| stream.fits(feed, mapping));
            match planned.filter(|it| {
                binding.is_some_and(|own| stream.keeps_related_feeds(it, own, capabilities))
            }) {
                Some(mapping) => {
                    feeds.push(FeedRecord {
                        fields: mapping.fields[..].into(),
                        range_column: mapping.range_column_name(),
                        ..feed.clone()
                    });
                    mappings.push(mapping.clone());
                }
                None => {
                    // Release 0.1 recorded no fields.
                    let mut planned = binding.iter().flat_map(|binding| &binding.mappings);
                    let same = planned.find(|new| new.feed.id == feed.id && feed.fields.is_empty());
                    let fields =
                        same.map_or(feed.fields.clone(), |mapping| mapping.fields[..].into());
                    self.retire(
                        record,
                        &FeedRecord {
                            fields,
                            ..feed.clone()
                        },
                    );
                }
            }
        }
        if let Some(binding) = binding.filter(|_| !feeds.is_empty()) {
            let record = StreamRecord {
                feeds,
                ..record.clone()
            };
            self.streams.push((
                record,
                Binding {
                    mappings,
                    ..binding.clone()
                },
            ));
        }
    }

    /// What the subgraph should be loading: the feeds that its current version lacks, or else its
    /// pending version, if that can be done unseen.
    fn load_for(&self, plan: &StreamPlan, capabilities: Capabilities) -> Option<Binding> {
        let mut missing = plan.current.clone();
        let serving = self
            .streams
            .iter()
            .map(|(record, _)| record)
            .find(|record| {
                record.key == missing.key && record.deployment == missing.deployment.key
            });
        let served = BTreeSet::from_iter(serving.iter().flat_map(|s| &s.feeds).map(|f| &f.id));
        missing
            .mappings
            .retain(|mapping| !served.contains(&mapping.feed.id));
        if missing.mappings.is_empty() {
            return plan.pending.clone().filter(|_| capabilities.stages);
        }
        Some(missing)
    }

    fn abandon(&mut self, load: &StreamRecord, capabilities: Capabilities) {
        for feed in load.feeds.iter().filter(|_| load.phase != Phase::Wait) {
            self.abandoned.push(feed.id.clone());
            // The record of the rows that the load was to replace says more than the load's own.
            let serving = self.streams.iter().filter(|(record, _)| record.serves());
            let serving = serving.flat_map(|(record, _)| &record.feeds);
            let mut known = serving.chain(self.retired.iter().map(|old| &old.feed));
            if !known.any(|known| known.id == feed.id) {
                self.retire(load, feed);
            }
            if let Some(old) = self.retired.iter_mut().find(|old| old.feed.id == feed.id) {
                forward::note_abandoned(old, (load, feed), capabilities);
            }
        }
    }

    fn retire(&mut self, stream: &StreamRecord, feed: &FeedRecord) {
        self.retired.retain(|old| old.feed.id != feed.id);
        self.retired.push(stream.retire(feed));
    }

    /// The position up to which all of these feeds that the sink has were delivered, if that still
    /// holds. A load from there replays every later change from the log, even those that pruning has
    /// taken from the tables.
    fn inherited_position(&self, binding: &Binding, streams: &[Candidate<'_>]) -> Option<Position> {
        let ids = binding.mappings.iter().map(|mapping| &mapping.feed.id);
        let held =
            Vec::from_iter(ids.filter(|id| self.retired.iter().any(|old| old.feed.id == **id)));
        let had_all = streams.iter().find(|stream| {
            let has = |id: &&FeedId| stream.record.feeds.iter().any(|feed| feed.id == **id);
            stream.lost.is_none()
                && stream.follows(binding)
                && !held.is_empty()
                && held.iter().all(has)
        });
        had_all?.record.position().cloned()
    }
}

fn waiting(binding: &Binding, position: Position) -> StreamRecord {
    let feeds = binding.mappings.iter().map(|mapping| FeedRecord {
        id: mapping.feed.id.clone(),
        target: mapping.feed.target.clone(),
        fingerprint: mapping.fingerprint.clone(),
        incarnation: Default::default(),
        epoch: 0,
        after: None,
        sent: None,
        history_from: None,
        settled: None,
        fields: mapping.fields[..].into(),
        range_column: mapping.range_column_name(),
        last_event: None,
    });
    StreamRecord {
        key: binding.key.clone(),
        deployment: binding.deployment.key.clone(),
        phase: Phase::Wait,
        position,
        feeds: feeds.collect(),
    }
}
