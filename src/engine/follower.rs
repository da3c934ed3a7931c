//! Moves a position on block by block, from the log or from the tables.

use super::catch_up::{BlockReader, Blocks, Read};
use super::continuity::{self, RESTORED};
use super::feeds::FeedSet;
use crate::interpret::ReloadReason;
use crate::model::{Block, ChainVersion, Head, Lsn, Position, Result};
use crate::source::{BlockRangeRequest, SnapshotPoint, Source, SourceState};

/// After so many reads that took too long, the log is preferred to the tables.
const SLOW_READS: u32 = 3;

pub struct Follower {
    pub position: Position,
    confirmations: u32,
    input: Input,
    /// The log that has been read, but not yet shown to have carried all of the tables.
    unverified: Option<Unverified>,
    /// Whether an earlier run may have written blocks that the position does not record.
    may_be_ahead: bool,
    /// Since it was last level with the source. Reads are slow without graph-node's indexes.
    slow_reads: u32,
    /// When the source committed the last transaction that was applied.
    pub applied_unix_millis: Option<i64>,
}

/// Where the next blocks come from.
enum Input {
    /// Nowhere, until a check of the source says how to go on.
    Paused,
    /// The log moves the head. It brings the blocks too, unless the sink is behind the head, as under
    /// `confirmations`; then they are read from the tables.
    Wal {
        /// A state that the source had, and a place in the log by which it must be reached.
        expected: Option<(ChainVersion, Lsn)>,
        /// `None` after a refused read, until the head moves or the next check.
        reader: Option<BlockReader>,
    },
    /// The tables bring the blocks up to a snapshot point, where the log takes over.
    Tables {
        point: SnapshotPoint,
        /// The slot's present generation, if the log before the point has a gap.
        gap: Option<String>,
        reader: BlockReader,
    },
}

#[derive(Clone, Copy)]
pub struct Unverified {
    pub from: Lsn,
    /// Whether it had more than a new place in the log, which can be taken back.
    pub applied: bool,
}

/// What a check of a stream that follows the log finds.
pub enum Lag {
    Small,
    Backlog,
    Lost(ReloadReason),
}

impl Follower {
    pub fn paused(position: Position, confirmations: u32, may_be_ahead: bool) -> Self {
        Self {
            position,
            confirmations,
            input: Input::Paused,
            unverified: None,
            may_be_ahead,
            slow_reads: 0,
            applied_unix_millis: None,
        }
    }

    pub fn is_paused(&self) -> bool {
        matches!(self.input, Input::Paused)
    }

    pub fn follows_wal(&self) -> bool {
        matches!(self.input, Input::Wal { .. })
    }

    pub fn is_catching_up(&self) -> bool {
        matches!(self.input, Input::Tables { .. })
    }

    /// Whether it follows the log, and the sink has all that it should of the head.
    pub fn is_current(&self) -> bool {
        self.follows_wal() && !self.position.lacks_blocks()
    }

    /// Whether the log's blocks are passed over, to be read from the tables when their turn comes.
    pub fn withholds(&self) -> bool {
        self.confirmations > 0 || self.position.lacks_blocks()
    }

    pub fn pause(&mut self) {
        self.input = Input::Paused;
        // Nothing then waits for the source's answer before it can commit.
        if let Some(unverified) = self.unverified.take_if(|unverified| !unverified.applied) {
            self.position.wal.lsn = unverified.from;
        }
    }

    pub fn resume_wal(&mut self, expected: Option<&SourceState>) {
        self.input = Input::Wal {
            expected: expected.and_then(|state| Some((state.chain_version()?, state.lsn))),
            reader: Some(BlockReader::default()),
        };
    }

    pub fn may_catch_up(&self, state: &SourceState) -> bool {
        continuity::can_read_tables(state, &self.position) && !self.prefers_wal()
    }

    fn prefers_wal(&self) -> bool {
        self.slow_reads >= SLOW_READS && self.confirmations == 0
    }

    pub fn start_catch_up(&mut self, point: SnapshotPoint, gap: Option<String>) {
        let blocks = self
            .target_at(&point)
            .abs_diff(self.position.blocks.delivered);
        let reader = BlockReader::for_backlog(blocks, point.lsn.since(self.position.wal.lsn));
        self.input = Input::Tables { point, gap, reader };
    }

    /// A backlog is log that was there at the last check already, and is still unread.
    pub fn check_lag(&mut self, state: &SourceState, backlog_bytes: u64) -> Lag {
        let Input::Wal { expected, reader } = &mut self.input else {
            return Lag::Small;
        };
        reader.get_or_insert_default();
        let (reached, lsn) = (self.position.chain_version(), self.position.wal.lsn);
        match expected.filter(|(version, _)| reached < *version) {
            Some((_, place)) if lsn >= place => return Lag::Lost(RESTORED),
            Some(_) if state.lsn.since(lsn) > backlog_bytes => return Lag::Backlog,
            Some(_) => {}
            None => {
                *expected = state.chain_version().map(|version| (version, state.lsn));
                self.slow_reads = 0;
            }
        }
        Lag::Small
    }

    fn target_for(&self, head: Block) -> Block {
        let confirmed = head.saturating_sub_unsigned(self.confirmations);
        self.position.blocks.target.max(confirmed)
    }

    fn target_at(&self, point: &SnapshotPoint) -> Block {
        self.target_for(
            point
                .state
                .head
                .as_ref()
                .map_or(Block::MIN, |head| head.block),
        )
    }

    /// The block up to which the tables are to be read now, if any. `state` is the source's last.
    fn read_target(&self, state: &SourceState) -> Option<Block> {
        let target = match &self.input {
            Input::Tables { point, .. } => self.target_at(point),
            Input::Wal {
                reader: Some(_), ..
            } if state.postmaster_start == self.position.server.postmaster_start => {
                self.position.blocks.target
            }
            Input::Wal { .. } | Input::Paused => return None,
        };
        (self.position.blocks.delivered < target).then_some(target)
    }

    /// Whether [`read_blocks`](Self::read_blocks) or [`end_catch_up`](Self::end_catch_up) has work.
    pub fn needs_tables(&self, state: &SourceState) -> bool {
        self.is_catching_up() || self.read_target(state).is_some()
    }

    /// The next blocks that the sink lacks, to be delivered and then passed to
    /// [`blocks_delivered`](Self::blocks_delivered). `net` allows just their net effect.
    pub async fn read_blocks(
        &mut self,
        source: &dyn Source,
        state: &SourceState,
        feeds: &FeedSet,
        net: bool,
    ) -> Result<Option<Blocks>> {
        let Some(through) = self.read_target(state) else {
            return Ok(None);
        };
        let (reader, has_gap) = match &mut self.input {
            Input::Tables { reader, gap, .. } => (reader, gap.is_some()),
            Input::Wal {
                reader: Some(reader),
                ..
            } => (reader, false),
            Input::Wal { .. } | Input::Paused => return Ok(None),
        };
        let request = BlockRangeRequest {
            deployment: feeds.deployment.clone(),
            tables: feeds.block_range_tables(net),
            after: self.position.delivered(),
            through,
        };
        match reader.next(source, request).await? {
            Read::Blocks(blocks) => return Ok(Some(blocks)),
            Read::TooLarge => {
                self.slow_reads += 1;
                if self.is_catching_up() && !has_gap && self.prefers_wal() {
                    self.resume_wal(None);
                }
            }
            Read::Refused(state) => {
                let pruned = continuity::is_pruned_past(&state, &self.position);
                if has_gap || pruned && self.position.lacks_blocks() {
                    self.pause();
                } else if let Input::Wal { reader, .. } = &mut self.input {
                    *reader = None;
                } else {
                    self.input = Input::Wal {
                        expected: None,
                        reader: None,
                    };
                }
            }
        }
        Ok(None)
    }

    pub fn blocks_delivered(&mut self, through: Block) {
        self.position.blocks.delivered = through;
        self.may_be_ahead &= match &self.input {
            Input::Tables { point, .. } => through < self.target_at(point),
            _ => self.position.lacks_blocks(),
        };
    }

    /// Takes up the log at the snapshot point, if that is reached. Returns the bytes of log skipped.
    pub fn end_catch_up(&mut self) -> u64 {
        let Input::Tables { point, gap, .. } = &self.input else {
            return 0;
        };
        let (target, position) = (self.target_at(point), &mut self.position);
        if position.blocks.delivered < target {
            return 0;
        }
        let skipped = point.lsn.since(position.wal.lsn);
        if let Some(generation) = gap {
            position.wal.slot_generation.clone_from(generation);
        }
        position.wal.lsn = position.wal.lsn.max(point.lsn);
        position.wal.head = point.state.head.clone().unwrap_or_default();
        position.wal.overlaps = true;
        position.blocks.target = target;
        self.applied_unix_millis = Some(point.state.unix_millis);
        self.resume_wal(None);
        skipped
    }

    /// Notes that log from the position on is being relied on.
    pub fn rely_on_wal(&mut self, applied: bool) {
        let from = self.position.wal.lsn;
        self.unverified
            .get_or_insert(Unverified { from, applied })
            .applied |= applied;
    }

    pub fn unverified(&self) -> Option<Unverified> {
        self.unverified
    }

    pub fn has_applied_unverified(&self) -> bool {
        self.unverified.is_some_and(|unverified| unverified.applied)
    }

    pub fn mark_verified(&mut self) {
        self.unverified = None;
    }

    /// The log does not repeat withheld blocks. A revert to `block` can then be undone only in a sink
    /// that holds just what the position says: not a load's chunks, nor writes past the checkpoint.
    pub fn can_revert_to(&self, block: Block, loading: bool, atomic: bool) -> bool {
        let blocks = self.position.blocks;
        let chunks = loading && block < blocks.delivered;
        let writes =
            self.may_be_ahead && !atomic && self.position.lacks_blocks() && block < blocks.target;
        !(self.withholds() && (chunks || writes))
    }

    /// After a block's changes have been delivered, or withheld.
    pub fn advance(&mut self, head: Head, withheld: bool) {
        if !withheld {
            self.position.blocks.delivered = self.position.blocks.delivered.max(head.block);
        }
        self.move_head(head);
    }

    /// After a revert's changes have been delivered. A rewind may also move the head forward.
    pub fn revert(&mut self, to: Head, reorgs: i32, withheld: bool) {
        let position = &mut self.position;
        let held = position.blocks.delivered;
        position.wal.reorgs = reorgs;
        position.events.revert_count += u32::from(to.block < held);
        position.events.partial = 0;
        position.blocks.target = position.blocks.target.min(to.block);
        position.blocks.delivered = if withheld {
            held.min(to.block)
        } else {
            to.block
        };
        // A read that is under way is of the old fork.
        if let Input::Wal { reader, .. } = &mut self.input {
            *reader = None;
        }
        self.move_head(to);
    }

    fn move_head(&mut self, head: Head) {
        self.position.blocks.target = self.target_for(head.block);
        self.position.wal.head = head;
        self.position.wal.overlaps = false;
        if let Input::Wal { reader, .. } = &mut self.input {
            reader.get_or_insert_default();
        }
    }
}
