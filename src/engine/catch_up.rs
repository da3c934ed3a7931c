//! Reads blocks from the tables instead of the log: to cross a backlog, which is several times
//! faster; to bridge a gap in the log; and to deliver blocks as they gain their confirmations.

use futures_util::future::BoxFuture;

use super::Engine;
use super::follow::Origin;
use super::live::{Activity, Live};
use crate::checkpoint::Phase;
use crate::model::{Block, ChainVersion, Result};
use crate::sink::{Capabilities, Flush};
use crate::source::{BlockRangeRead, BlockRangeRequest, BlockRangeTable, SnapshotPoint, Source};

/// A slice should hold about this many bytes of marks.
const SLICE_BYTES: u64 = 24 << 20;
/// The log that a jump's first slice stands for. It is small, so that the sink soon has work.
const FIRST_SLICE_LOG_BYTES: u64 = 32 << 20;

#[derive(Default)]
pub(super) struct Slices {
    /// How many blocks to ask for next, once that has been judged.
    span: Option<Block>,
    ahead: Option<Reading>,
    /// The tables could not speak, and will not until the log has moved on.
    pub refused: bool,
}

struct Reading {
    through: Block,
    net: Vec<usize>,
    slice: BoxFuture<'static, Result<BlockRangeRead>>,
}

impl Live {
    /// Whether the tables have proved slower than the log, as they are without graph-node's indexes.
    pub(super) fn prefers_log(&self) -> bool {
        self.slow_slices >= 3 && self.confirmations() == 0
    }

    pub(super) fn jump(&mut self, anchor: SnapshotPoint, log_has_gap: bool) {
        let backlog = anchor.lsn.since(self.track.position.wal.lsn);
        self.activity = Activity::Jumping {
            anchor,
            log_has_gap,
        };
        let blocks = u64::from(self.due().abs_diff(self.track.position.blocks.delivered));
        let span = blocks * FIRST_SLICE_LOG_BYTES / backlog.max(FIRST_SLICE_LOG_BYTES);
        self.slices = Slices {
            span: Some(span.max(1) as Block),
            ..Slices::default()
        };
    }

    fn read(&self, after: Block, source: &dyn Source, capabilities: Capabilities) -> Reading {
        let through = self
            .due()
            .min(after.saturating_add(self.slices.span.unwrap_or(Block::MAX)));
        // A net effect is right only on top of exactly the state at `after`.
        let exact = match self.track.phase {
            Phase::Replay { until, .. } => self.track.position.chain_version() >= until,
            _ => true,
        };
        let tables = self.readers.iter().map(|(&table, feeds)| {
            let mut routes = feeds.iter().map(|&feed| &self.routes[feed]);
            let by_id = routes.all(|route| !route.feed.history && route.sql.key_is_stable());
            BlockRangeTable {
                table,
                net: by_id && exact && capabilities.atomic && capabilities.state_only,
            }
        });
        let tables: Vec<BlockRangeTable> = tables.collect();
        let net = tables
            .iter()
            .filter(|part| part.net)
            .map(|part| part.table)
            .collect();
        let after = ChainVersion {
            block: after,
            ..self.held()
        };
        let request = BlockRangeRequest {
            deployment: self.deployment.clone(),
            tables,
            after,
            through,
        };
        Reading {
            through,
            net,
            slice: source.read_blocks(request),
        }
    }

    /// Takes up the log again at the anchor that the track has reached.
    fn land(&mut self) {
        let due = self.due();
        if let Activity::Jumping { anchor, .. } =
            std::mem::replace(&mut self.activity, Activity::Following)
        {
            let position = &mut self.track.position;
            position.wal.lsn = position.wal.lsn.max(anchor.lsn);
            position.wal.head = anchor.state.head.unwrap_or_default();
            position.wal.overlaps = true;
            position.blocks.target = due;
            self.covered_from = position.wal.lsn;
            self.applied_unix_millis = Some(anchor.state.unix_millis);
            self.slices = Slices::default();
            self.expected = None;
        }
    }
}

impl Engine {
    /// Delivers one slice if the track needs one. Returns whether it did anything.
    pub(super) async fn catch_up(&mut self, index: usize) -> Result<bool> {
        let live = &self.tracks[index];
        let jumping = matches!(live.activity, Activity::Jumping { .. });
        let trusted = live.source.as_ref().is_some_and(|state| {
            state.postmaster_start == live.track.position.server.postmaster_start
        });
        if !(jumping || live.follows() && live.lacks_blocks() && trusted && !live.slices.refused) {
            return Ok(false);
        }
        if live.lacks_blocks() {
            self.next_slice(index).await?;
        }
        let live = &mut self.tracks[index];
        self.uncommitted = self.uncommitted.max(live.hurry());
        if matches!(live.activity, Activity::Jumping { .. }) && !live.lacks_blocks() {
            let from = live.track.position.wal.lsn;
            live.land();
            if live.track.position.wal.lsn.since(from) > self.settings.catch_up_bytes {
                // Once this is durable, the slot can skip the backlog instead of decoding it.
                self.commit(Flush::Durable).await?;
            }
        }
        Ok(true)
    }

    async fn next_slice(&mut self, index: usize) -> Result<()> {
        let (live, capabilities) = (&mut self.tracks[index], self.output.capabilities);
        let after = live.track.position.blocks.delivered;
        let reading = live.slices.ahead.take();
        let Reading {
            through,
            net,
            slice,
        } = reading.unwrap_or_else(|| live.read(after, &*self.source, capabilities));
        let span = u64::from(through.abs_diff(after));
        match live.tolerate(slice.await)? {
            None => {}
            Some(BlockRangeRead::TooLarge) => {
                live.slices.span = Some((span / 4).max(1) as Block);
                live.slow_slices += 1;
                if live.prefers_log()
                    && matches!(
                        live.activity,
                        Activity::Jumping {
                            log_has_gap: false,
                            ..
                        }
                    )
                {
                    (live.activity, live.slices) = (Activity::Following, Slices::default());
                }
            }
            Some(BlockRangeRead::Refused(state)) => {
                let pruned = state.reorgs == live.held().reorgs && state.earliest > after;
                let gap = matches!(
                    live.activity,
                    Activity::Jumping {
                        log_has_gap: true,
                        ..
                    }
                );
                live.slices = Slices {
                    refused: true,
                    ..Slices::default()
                };
                live.activity = Activity::Following;
                if gap || pruned && live.lacks_blocks() {
                    // The log cannot take over, and the review decides what can.
                    live.pause();
                    self.wants_review = true;
                }
            }
            Some(BlockRangeRead::Read {
                events: marks,
                state,
            }) => {
                let fitting = span * SLICE_BYTES / (marks.size() as u64).max(SLICE_BYTES / 8);
                // A slice that stopped short at the due block says nothing against a longer one.
                let asked = live
                    .slices
                    .span
                    .filter(|asked| fitting > span && fitting < *asked as u64);
                live.slices.span = asked.or(Some(fitting.clamp(1, Block::MAX as u64) as Block));
                if through < live.due() {
                    live.slices.ahead = Some(live.read(through, &*self.source, capabilities));
                }
                self.deliver(
                    index,
                    &marks,
                    Origin {
                        reverted_to: None,
                        stamp: state.chain_version().unwrap_or_default(),
                        xid: state.xid,
                        unix_millis: state.unix_millis,
                        net: &net,
                    },
                )
                .await?;
                let live = &mut self.tracks[index];
                live.track.position.blocks.delivered = through;
                live.maybe_ahead &= live.lacks_blocks();
            }
        }
        Ok(())
    }
}
