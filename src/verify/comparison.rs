//! Compares one feed's rows in its sink with the source, at the sink's own block.
//!
//! The sink gives its rows and its checkpoint from one moment. The source's tables keep history, so
//! they can be read as of that block afterwards, in short transactions. That holds only while no
//! revert has happened since and pruning has not passed the block; every read checks both, and
//! otherwise the attempt is given up, never judged.

use std::ops::RangeInclusive;

use futures_util::TryStreamExt;

use super::finding::{Differences, Verdict};
use crate::checkpoint::Checkpoint;
use crate::model::{
    Block, BlockRange, Cause, ChainVersion, Change, Error, EventId, Op, Result, ScanCursor,
};
use crate::plan::{Binding, Builders, FeedMapping};
use crate::sink::inspect::{Inspect, Ranges, RowStatus, RowSummary, Rows, Scope};
use crate::source::{PostgresSource, Scan, ScanTable, Selection, Source, SourceState};

pub struct Comparison<'a> {
    source: &'a PostgresSource,
    binding: &'a Binding,
    route: &'a FeedMapping,
    /// Ranges that one attempt has found right stay so for the next.
    scope: Scope,
    tries_digests: bool,
}

/// Where the sink stands.
#[derive(Clone, Copy)]
struct Moment {
    stamp: ChainVersion,
    epoch: u32,
    part: ScanTable,
}

impl<'a> Comparison<'a> {
    pub fn new(source: &'a PostgresSource, binding: &'a Binding, route: &'a FeedMapping) -> Self {
        let mapping = &route.sql;
        Self {
            source,
            binding,
            route,
            scope: Scope {
                feed: route.feed.clone(),
                volatile: route.volatile.clone(),
                range_column: route.range_column.filter(|_| route.feed.history),
                ranges: None,
            },
            tries_digests: route.in_order
                && !mapping.projects()
                && !mapping.filters()
                && mapping.key_is_stable(),
        }
    }

    /// A transient error says why another attempt may do better.
    pub async fn attempt(&mut self, sink: &mut dyn Inspect) -> Result<Verdict> {
        if self.tries_digests
            && let Some(block) = self.compare_digests(sink).await?
        {
            return Ok(Verdict::Equal { block });
        }
        let reading = sink.rows(&self.scope).await?;
        let moment = self.moment(reading.checkpoint.as_ref())?;
        let Some(stored) = reading.content else {
            let reason = "it does not exist, or has lost its key".into();
            return Ok(Verdict::Absent { reason });
        };
        let (mut expected, mut state) = (Rows::default(), SourceState::default());
        for vids in self.open_spans() {
            state = self.expect(sink, moment, vids, &mut expected).await?;
        }
        let mut differences = Box::<Differences>::default();
        stored.join(expected, |stored, expected| {
            self.judge(stored, expected, &state, &mut differences)
        })?;
        let Moment {
            stamp: ChainVersion { block, .. },
            epoch,
            ..
        } = moment;
        Ok(match differences.kinds().count() {
            0 => Verdict::Equal { block },
            _ => Verdict::Different {
                block,
                epoch,
                differences,
            },
        })
    }

    fn moment(&self, checkpoint: Option<&Checkpoint>) -> Result<Moment> {
        let served = checkpoint.and_then(|checkpoint| checkpoint.served(&self.route.feed.id));
        let served = served.filter(|(track, feed)| {
            track.deployment == self.binding.deployment.key
                && feed.fingerprint == self.route.fingerprint
        });
        let (track, feed) = served.ok_or_else(not_loaded)?;
        let position = &track.position;
        if position.events.partial > 0 {
            return Err(Error::transient("a rewind is being delivered"));
        }
        Ok(Moment {
            stamp: ChainVersion {
                reorgs: position.wal.reorgs,
                block: position.blocks.delivered,
            },
            epoch: feed.epoch,
            part: ScanTable {
                table: self.route.table,
                history: self.route.feed.history,
                after: feed.after,
            },
        })
    }

    /// Closes the ranges whose digests agree. Returns the block if that leaves none open.
    async fn compare_digests(&mut self, sink: &mut dyn Inspect) -> Result<Option<Block>> {
        let deployment = &*self.binding.deployment;
        if self.scope.ranges.is_none() {
            let starts = self
                .source
                .range_starts(deployment, self.route.table)
                .await?;
            let open = (0..starts.len()).collect();
            self.scope.ranges = Some(Ranges { starts, open });
        }
        let pruned = self
            .source
            .state(deployment)
            .await?
            .map_or(0, |state| state.earliest);
        let reading = sink.digests(&self.scope, pruned).await?;
        let Some(digests) = reading.content else {
            (self.tries_digests, self.scope.ranges) = (false, None);
            return Ok(None);
        };
        let Moment { stamp, part, .. } = self.moment(reading.checkpoint.as_ref())?;
        let selection = Selection {
            deployment,
            part,
            block: stamp.block,
            pruned,
        };
        let Some(ranges) = &mut self.scope.ranges else {
            return Ok(None);
        };
        for index in ranges.open.clone() {
            let (digest, state) = self
                .source
                .digest(&selection, vids(ranges, index..=index))
                .await?;
            can_read_as_of(&state, stamp)?;
            if digests.get(index) == Some(&digest) {
                ranges.open.retain(|open| *open != index);
            }
        }
        self.tries_digests = false;
        Ok(ranges.open.is_empty().then_some(stamp.block))
    }

    /// The vids that are compared row by row.
    fn open_spans(&self) -> Vec<RangeInclusive<i64>> {
        let Some(ranges) = &self.scope.ranges else {
            return vec![i64::MIN..=i64::MAX];
        };
        let runs = ranges.open.chunk_by(|a, b| a + 1 == *b);
        runs.filter_map(|run| Some(vids(ranges, *run.first()?..=*run.last()?)))
            .collect()
    }

    /// Adds the prints of the rows that the sink should have, and returns the source's last state.
    async fn expect(
        &self,
        sink: &mut dyn Inspect,
        moment: Moment,
        vids: RangeInclusive<i64>,
        expected: &mut Rows,
    ) -> Result<SourceState> {
        let (deployment, route, block) = (&self.binding.deployment, self.route, moment.stamp.block);
        let from = ScanCursor {
            table: 0,
            vid: *vids.start(),
        };
        // Under `start_at: latest` a revert can bring back a version from before the start.
        let after = moment.part.after;
        let part = ScanTable {
            after: after.filter(|_| route.feed.history),
            ..moment.part
        };
        let scan = Scan {
            deployment: deployment.clone(),
            tables: vec![part],
            block,
            from,
        };
        let (mut chunks, mut builders) = (self.source.scan(scan), Builders::default());
        while let Some(chunk) = chunks.try_next().await? {
            can_read_as_of(&chunk.state, moment.stamp)?;
            let (mut due, mut optional) = (Vec::new(), Vec::new());
            for version in chunk
                .versions
                .iter()
                .filter(|version| vids.contains(&version.vid))
            {
                let row = route.row(version, &mut builders);
                let is_due = Some(version.lower) > after;
                let row = match row {
                    Err(error) if is_due => {
                        return Err(route.blame(
                            deployment.tables.get(route.table),
                            version,
                            error,
                        ));
                    }
                    row => row.ok().flatten(),
                };
                let id = EventId {
                    epoch: moment.epoch,
                    undone: 0,
                    block,
                    vid: version.vid,
                    cause: Cause::Load,
                };
                let changes = if is_due { &mut due } else { &mut optional };
                changes.extend(row.map(|row| Change {
                    op: Op::Read,
                    row,
                    before: None,
                    id,
                    unix_millis: 0,
                }));
            }
            let batches = [(RowStatus::Ours, due), (RowStatus::Optional, optional)];
            for (status, changes) in batches
                .into_iter()
                .filter(|(_, changes)| !changes.is_empty())
            {
                for print in sink.expect(&self.scope, changes).await? {
                    expected.push(&RowSummary { status, ..print })?;
                }
            }
            if chunk.next.table > 0 || chunk.next.vid > *vids.end() {
                return Ok(chunk.state);
            }
        }
        Err(Error::transient("a read of the tables ended early"))
    }

    fn judge(
        &self,
        stored: Option<RowSummary>,
        expected: Option<RowSummary>,
        state: &SourceState,
        found: &mut Differences,
    ) {
        let stored = stored.filter(|stored| stored.status != RowStatus::Removed);
        match (stored, expected) {
            (None, None)
            | (
                Some(RowSummary {
                    status: RowStatus::Unknown,
                    ..
                }),
                _,
            ) => {}
            (
                None,
                Some(RowSummary {
                    status: RowStatus::Optional,
                    ..
                }),
            ) => {}
            (None, Some(expected)) => found.missing.add(expected.label),
            (Some(stored), Some(expected)) if stored.fingerprint != expected.fingerprint => {
                found.changed.add(expected.label);
            }
            (Some(stored), None) if stored.status == RowStatus::Foreign => {
                found.foreign.add(stored.label)
            }
            (Some(stored), None) if !self.may_be_pruned(&stored, state) => {
                found.extra.add(stored.label)
            }
            (Some(_), _) => {}
        }
    }

    /// Whether the row could be history that only the sink still has.
    fn may_be_pruned(&self, row: &RowSummary, state: &SourceState) -> bool {
        let prunable = self.route.feed.history && !self.route.immutable;
        prunable
            && match &row.block_range {
                Some(range) => {
                    BlockRange::parse(range).is_some_and(|range| range.closed_by(state.earliest))
                }
                None => state.pruned,
            }
    }
}

pub fn not_loaded() -> Error {
    Error::transient("its load has not ended")
}

fn vids(ranges: &Ranges, indexes: RangeInclusive<usize>) -> RangeInclusive<i64> {
    let first = ranges
        .starts
        .get(*indexes.start())
        .copied()
        .unwrap_or(i64::MAX);
    first
        ..=ranges
            .starts
            .get(indexes.end() + 1)
            .map_or(i64::MAX, |next| next - 1)
}

fn can_read_as_of(state: &SourceState, stamp: ChainVersion) -> Result<()> {
    if state.can_read_as_of(stamp) {
        return Ok(());
    }
    let what = if state.reorgs > stamp.reorgs {
        "has had a reorg since"
    } else if state.earliest > stamp.block {
        "has pruned its history past"
    } else {
        "is behind"
    };
    Err(Error::transient(format!(
        "the source {what} the sink's block {}",
        stamp.block
    )))
}
