//! Compares one feed's rows in its sink with the source, at the sink's own block.
//!
//! The sink gives its rows and its checkpoint from one moment. The source's tables keep history, so
//! they can be read as of that block afterwards, in short transactions, unless pruning passes it.
//!
//! A reorg in between may undo the sink's block, and then the two can differ though nothing is
//! wrong. But a reorg does not make a wrong row right, so a key that agrees in any attempt is
//! settled. A difference counts only from an attempt whose block is known to have stood throughout:
//! either there was no reorg, or the running pipeline saw that none went below it.

use std::collections::HashSet;
use std::ops::RangeInclusive;

use futures_util::{StreamExt, TryFutureExt, TryStreamExt, stream};

use super::finding::Verdict;
use super::reorgs;
use super::tally::{Pruned, Tally};
use crate::checkpoint::Checkpoint;
use crate::model::{Block, ChainVersion, Change, DeploymentKey, Error};
use crate::plan::{Binding, BoundFeed, FeedMapping, FeedRows, ResultRows};
use crate::runtime::Pipeline;
use crate::sink::inspect::{Gathered, Inspect, Ranges, RowStatus, RowSummary, Rows, Scope};
use crate::source::{ScanTable, Selection, Source, SourceState};

/// Each keeps one of the source's cores busy.
const DIGESTS_AT_ONCE: usize = 2;

#[derive(Clone)]
pub struct Comparison<'a> {
    pipeline: &'a Pipeline,
    binding: &'a Binding,
    mapping: &'a FeedMapping,
    /// Those of a query's result.
    inputs: Vec<BoundFeed<'a>>,
    /// Ranges that one attempt has found right stay so for the next.
    scope: Scope,
    tries_digests: bool,
    /// The next attempt may end once one range is known to differ.
    tries_one_range: bool,
    /// The keys that have differed in every attempt so far, if that is known.
    unsettled: Option<HashSet<Vec<u8>>>,
    interrupted: bool,
}

/// How much is to be found.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Extent {
    AllDifferences,
    /// Enough for a repair, whose reload compares every row anyway.
    AnyDifference,
}

/// Why an attempt gave no verdict.
pub enum NoVerdict {
    /// The checkpoint does not have the feed as the file describes it.
    NotLoaded,
    /// If the error is transient, another attempt may do better.
    Failed(Error),
}

impl From<Error> for NoVerdict {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// What the checkpoint says of the feed.
#[derive(Clone, Copy)]
struct SinkPosition {
    at: ChainVersion,
    epoch: u32,
    after: Option<Block>,
}

/// A read of a deployment as of the sink's state, and the source's count of reorgs at its end.
struct Read<'a> {
    deployment: &'a DeploymentKey,
    at: ChainVersion,
    reorgs: i32,
}

impl<'a> Comparison<'a> {
    pub fn new(
        pipeline: &'a Pipeline,
        bindings: &'a [Binding],
        (binding, mapping): BoundFeed<'a>,
        extent: Extent,
    ) -> Self {
        let sql = &mapping.sql;
        let age_column = mapping.range_column.or(mapping.vid_column);
        Self {
            pipeline,
            binding,
            mapping,
            inputs: ResultRows::inputs(bindings, mapping),
            scope: Scope {
                feed: mapping.feed.clone(),
                volatile: mapping.volatile.clone(),
                range_column: age_column.filter(|_| mapping.keeps_pruned_versions()),
                ranges: None,
            },
            tries_digests: mapping.role.query().is_none()
                && mapping.in_order
                && !sql.projects()
                && !sql.filters()
                && sql.key_is_stable(),
            tries_one_range: extent == Extent::AnyDifference,
            unsettled: None,
            interrupted: false,
        }
    }

    pub async fn attempt(&mut self, sink: &mut dyn Inspect) -> Result<Verdict, NoVerdict> {
        if self.tries_digests
            && let Some(block) = self.compare_digests(sink).await?
        {
            return Ok(Verdict::Equal {
                block,
                unchecked: 0,
            });
        }
        let is_long = |ranges: &Ranges| ranges.open.len() > 1;
        if std::mem::take(&mut self.tries_one_range)
            && self.scope.ranges.as_ref().is_some_and(is_long)
        {
            // A copy, since agreement there settles nothing about the other ranges' keys.
            let mut part = self.clone();
            (part.scope.ranges.iter_mut()).for_each(|ranges| ranges.open.truncate(1));
            if let verdict @ Verdict::Different { .. } = part.compare_rows(sink).await? {
                return Ok(verdict);
            }
        }
        self.compare_rows(sink).await
    }

    async fn compare_rows(&mut self, sink: &mut dyn Inspect) -> Result<Verdict, NoVerdict> {
        let reading = sink.rows(&self.scope).await?;
        let position = sink_position((self.binding, self.mapping), reading.checkpoint.as_ref())?;
        let Some(stored) = reading.content else {
            let reason = "it does not exist, or has lost its key".into();
            return Ok(Verdict::Absent { reason });
        };
        let state_dir = self.pipeline.options.state_dir.as_deref();
        let (expected, pruned, mut reads) = match ResultRows::new(self.mapping, state_dir)? {
            Some(rows) => {
                self.expected_result(sink, rows, reading.checkpoint.as_ref())
                    .await?
            }
            None => self.expected_rows(sink, position).await?,
        };
        reads.retain(|read| read.reorgs != read.at.reorgs);
        let mut tally = Tally::new(pruned);
        stored.join(expected, |stored, expected| tally.add(stored, expected))?;

        let Tally {
            differences,
            keys,
            unchecked,
            ..
        } = tally;
        let SinkPosition { at, epoch, .. } = position;
        let block = at.block;
        self.unsettled = match (self.unsettled.take(), keys) {
            (Some(earlier), Some(now)) => Some(&earlier & &now),
            (earlier, now) => earlier.or(now),
        };
        let (differs, undisturbed) = (differences.kinds().next().is_some(), reads.is_empty());
        if !differs || !undisturbed && self.unsettled.as_ref().is_some_and(HashSet::is_empty) {
            return Ok(Verdict::Equal { block, unchecked });
        }
        // Waiting for the pipeline's report takes seconds, and a second attempt often settles it.
        let asks = std::mem::replace(&mut self.interrupted, true);
        let mut has_stood = true;
        for Read {
            deployment,
            at,
            reorgs,
        } in reads
        {
            has_stood =
                has_stood && asks && reorgs::spared(self.pipeline, deployment, at, reorgs).await?;
        }
        if has_stood {
            let differences = differences.into();
            return Ok(Verdict::Different {
                block,
                unchecked,
                epoch,
                differences,
            });
        }
        Err(moved_on("has had a reorg since", block).into())
    }

    /// Closes the ranges whose digests agree. Returns the block if that leaves none open.
    async fn compare_digests(
        &mut self,
        sink: &mut dyn Inspect,
    ) -> Result<Option<Block>, NoVerdict> {
        let (source, deployment) = (&self.pipeline.source, &*self.binding.deployment);
        if self.scope.ranges.is_none() {
            let starts = source.range_starts(deployment, self.mapping.table).await?;
            let open = (0..starts.len()).collect();
            self.scope.ranges = Some(Ranges { starts, open });
        }
        let pruned = source
            .state(deployment)
            .await?
            .map_or(0, |state| state.earliest);
        let reading = sink.digests(&self.scope, pruned).await?;
        let Some(digests) = reading.content else {
            (self.tries_digests, self.scope.ranges) = (false, None);
            return Ok(None);
        };
        let SinkPosition { at, after, .. } =
            sink_position((self.binding, self.mapping), reading.checkpoint.as_ref())?;
        let part = ScanTable {
            table: self.mapping.table,
            history: self.mapping.feed.history,
            after,
        };
        let selection = Selection {
            deployment,
            part,
            block: at.block,
            pruned,
        };
        let Some(ranges) = &mut self.scope.ranges else {
            return Ok(None);
        };
        let selection = &selection;
        let asked = Vec::from_iter(ranges.open.iter().map(|&index| {
            let digest = source.digest(selection, vids(ranges, index..=index));
            digest.map_ok(move |answer| (index, answer))
        }));
        let mut answers = stream::iter(asked).buffered(DIGESTS_AT_ONCE);
        while let Some((index, (digest, state))) = answers.try_next().await? {
            check_readable(&state, at)?;
            if digests.get(index) == Some(&digest) {
                ranges.open.retain(|open| *open != index);
            }
        }
        self.tries_digests = false;
        Ok(ranges.open.is_empty().then_some(at.block))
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

    /// Runs the query afresh, on each input as of the sink's block of its subgraph.
    async fn expected_result(
        &self,
        sink: &mut dyn Inspect,
        mut rows: ResultRows,
        checkpoint: Option<&Checkpoint>,
    ) -> Result<(Rows, Pruned, Vec<Read<'a>>), NoVerdict> {
        let (mut expected, mut reads) = (Rows::default(), Vec::new());
        for &input in &self.inputs {
            let SinkPosition { at, after, .. } = sink_position(input, checkpoint)?;
            let (deployment, mut reorgs) = (&input.0.deployment.key, at.reorgs);
            let visit = |state: &SourceState| {
                reorgs = state.reorgs;
                check_readable(state, at)
            };
            rows.add(&*self.pipeline.source, input, (at.block, after), visit)
                .await?;
            reads.push(Read {
                deployment,
                at,
                reorgs,
            });
        }
        while let Some(changes) = rows.next_rows()? {
            let summaries = sink.expect(&self.scope, changes).await?;
            summaries
                .iter()
                .try_for_each(|summary| expected.push(summary))?;
        }
        Ok((expected, Pruned::Nothing, reads))
    }

    /// The rows that the sink should have, and those that it may have besides.
    async fn expected_rows(
        &self,
        sink: &mut dyn Inspect,
        SinkPosition { at, after, .. }: SinkPosition,
    ) -> Result<(Rows, Pruned, Vec<Read<'a>>), Error> {
        let (source, mapping) = (&*self.pipeline.source, self.mapping);
        let (mut expected, mut state, mut recent_vid) =
            (Rows::default(), SourceState::default(), None);
        let mut gathered: [Gathered; 2] = Default::default();
        let mut expect = async |rows: [Option<Vec<Change>>; 2]| {
            let statuses = [RowStatus::Ours, RowStatus::Optional];
            for ((status, gathered), rows) in statuses.into_iter().zip(&mut gathered).zip(rows) {
                if let Some(changes) = gathered.add(rows) {
                    for summary in sink.expect(&self.scope, changes).await? {
                        expected.push(&RowSummary { status, ..summary })?;
                    }
                }
            }
            Ok::<_, Error>(())
        };
        for vids in self.open_spans() {
            let mut rows = FeedRows::new(source, self.binding, mapping, at.block, after, vids);
            while let Some(batch) = rows.next().await? {
                check_readable(&batch.state, at)?;
                let pruned_since = batch.state.earliest > state.earliest;
                recent_vid = recent_vid
                    .filter(|_| !pruned_since)
                    .or(batch.first_recent_vid);
                state = batch.state;
                expect([Some(batch.required), Some(batch.optional)]).await?;
            }
        }
        expect([None, None]).await?;
        let pruned = match mapping.range_column {
            _ if !mapping.keeps_pruned_versions() => Pruned::Nothing,
            Some(_) => Pruned::ClosedBy(state.earliest),
            None if state.pruned => Pruned::Before { vid: recent_vid },
            None => Pruned::Nothing,
        };
        let (deployment, reorgs) = (&self.binding.deployment.key, state.reorgs);
        Ok((
            expected,
            pruned,
            vec![Read {
                deployment,
                at,
                reorgs,
            }],
        ))
    }
}

fn sink_position(
    (binding, mapping): BoundFeed<'_>,
    checkpoint: Option<&Checkpoint>,
) -> Result<SinkPosition, NoVerdict> {
    let served = checkpoint.and_then(|checkpoint| checkpoint.served(&mapping.feed.id));
    let served = served.filter(|(stream, feed)| {
        stream.deployment == binding.deployment.key && mapping.is_loaded_as(feed)
    });
    let (stream, feed) = served.ok_or(NoVerdict::NotLoaded)?;
    let position = &stream.position;
    if position.events.partial > 0 {
        return Err(Error::transient("a rewind is being delivered").into());
    }
    Ok(SinkPosition {
        at: position.delivered(),
        epoch: feed.epoch,
        after: feed.after,
    })
}

fn vids(ranges: &Ranges, indexes: RangeInclusive<usize>) -> RangeInclusive<i64> {
    let first = ranges.starts.get(*indexes.start()).copied();
    let next = ranges.starts.get(indexes.end() + 1);
    first.unwrap_or(i64::MAX)..=next.map_or(i64::MAX, |next| next - 1)
}

/// Fails unless the tables have the sink's block, on whichever fork.
fn check_readable(state: &SourceState, at: ChainVersion) -> Result<(), Error> {
    let has_block = state
        .head
        .as_ref()
        .is_some_and(|head| head.block >= at.block);
    let what = if state.earliest > at.block {
        "has pruned its history past"
    } else if has_block && state.reorgs >= at.reorgs {
        return Ok(());
    } else if state.reorgs > at.reorgs {
        "has had a reorg since"
    } else {
        "is behind"
    };
    Err(moved_on(what, at.block))
}

fn moved_on(what: &str, block: Block) -> Error {
    Error::transient(format!("the source {what} the sink's block {block}"))
}
