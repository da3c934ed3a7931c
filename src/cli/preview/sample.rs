//! A few rows of a stream, found in bounded time and memory however large its tables are.

use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use crate::model::{Block, Result, Row};
use crate::plan::{Binding, BoundFeed, FeedMapping, FeedRows, ResultRows};
use crate::source::{PostgresSource, Source};

/// A busy entity's first versions have all been replaced, and a filter often asks for recent ones.
/// So where the start of a table has too few rows, this many versions at its end are read too.
const TAIL_VERSIONS: u32 = 5000;
/// Those take milliseconds. On a busy source, a late answer is better than an empty one.
const TAIL_PATIENCE: Duration = Duration::from_secs(3);
const MOST_BYTES: usize = 64 << 20;

#[derive(Default)]
pub struct Sample {
    pub rows: Vec<Row>,
    /// Each subgraph that has a block, and the one that it was read at.
    pub blocks: Vec<(String, Block)>,
    /// Why there may be more rows, although there are fewer than the limit.
    pub cut_short: Option<&'static str>,
    bytes: usize,
}

/// The search in one feed's table.
struct Search<'a> {
    source: &'a PostgresSource,
    feed: (&'a Binding, &'a FeedMapping),
    block: Block,
    limit: usize,
    rows: Vec<Row>,
    next_vid: i64,
}

impl Sample {
    /// The feeds take turns, so that each subgraph and each arm of a union shows.
    pub async fn read(
        source: &PostgresSource,
        feeds: &[(&Binding, &FeedMapping)],
        limit: usize,
        patience: Duration,
    ) -> Result<Self> {
        let (mut sample, mut turns) = (Self::default(), Vec::new());
        let share = patience.min(Duration::from_secs(86_400)) / feeds.len().max(1) as u32;
        for &(binding, mapping) in feeds {
            let head = source.state(&binding.deployment).await?;
            let Some(head) = head.and_then(|state| state.head) else {
                continue;
            };
            let block = head
                .block
                .saturating_sub_unsigned(binding.key.confirmations);
            let read_at = (binding.key.subgraph.clone(), block);
            if !sample.blocks.contains(&read_at) {
                sample.blocks.push(read_at);
            }
            if limit == 0 {
                continue;
            }
            let tail = source.tail(&binding.deployment, mapping.table, TAIL_VERSIONS);
            let tail = tail.await?;
            let mut search = Search {
                source,
                feed: (binding, mapping),
                block,
                limit,
                rows: Vec::new(),
                next_vid: i64::MIN,
            };
            if !sample.search(&mut search, share).await? {
                let skips = tail > search.next_vid;
                search.next_vid = search.next_vid.max(tail);
                if !sample.search(&mut search, TAIL_PATIENCE).await? || skips {
                    sample.cut_short.get_or_insert(
                        "only a part of its rows was searched; --patience allows more time",
                    );
                }
            }
            turns.extend(search.rows.into_iter().enumerate());
        }
        turns.sort_by_key(|(turn, _)| *turn);
        sample.rows = turns.into_iter().map(|(_, row)| row).take(limit).collect();
        sample.cut_short.take_if(|_| sample.rows.len() == limit);
        Ok(sample)
    }

    /// A part of the inputs would give wrong sums, so this reads them whole.
    pub async fn of_result(
        source: &PostgresSource,
        mut rows: ResultRows,
        inputs: &[BoundFeed<'_>],
        limit: usize,
    ) -> Result<Self> {
        let mut sample = Self::default();
        if limit == 0 {
            return Self::read(source, inputs, 0, Duration::ZERO).await;
        }
        sample.blocks = rows.add_latest(source, inputs).await?;
        while let Some(changes) = rows.next_rows()? {
            for change in changes {
                if sample.rows.len() == limit || !sample.has_room(change.size()) {
                    return Ok(sample);
                }
                sample.rows.push(change.row);
            }
        }
        Ok(sample)
    }

    fn has_room(&mut self, bytes: usize) -> bool {
        if self.bytes > MOST_BYTES {
            self.cut_short = Some("a preview holds at most 64 MiB of rows");
            return false;
        }
        self.bytes += bytes;
        true
    }

    /// False if time ran out. The first batch is always awaited, for the sake of a distant source.
    async fn search(&mut self, search: &mut Search<'_>, time: Duration) -> Result<bool> {
        let ((binding, mapping), vids) = (search.feed, search.next_vid..=i64::MAX);
        let mut rows = FeedRows::new(search.source, binding, mapping, search.block, None, vids);
        let deadline = Instant::now() + time;
        let mut next = rows.next().await?;
        while let Some(batch) = next {
            for change in batch.required {
                if !self.has_room(change.size()) {
                    return Ok(true);
                }
                search.next_vid = change.id.vid.saturating_add(1);
                // A row shares its memory with the rest of its batch.
                search.rows.push(Row::copied(change.row.encoded()));
                if search.rows.len() == search.limit {
                    return Ok(true);
                }
            }
            // A read that is ready never times out.
            let late = Instant::now() > deadline;
            next = match timeout_at(deadline, rows.next()).await {
                Ok(Ok(None)) => None,
                Ok(read) if !late => read?,
                _ => return Ok(false),
            };
        }
        Ok(true)
    }
}
