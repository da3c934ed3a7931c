//! Moves a position on block by block, from the log or from the tables.

use std::collections::VecDeque;

use super::catch_up::{BlockReader, Blocks, Read};
use super::continuity::{self, RESTORED};
use super::feeds::FeedSet;
use super::reverts::{Fork, RevertSearch};
use crate::interpret::ReloadReason;
use crate::model::{Block, ChainVersion, Head, Lsn, Position, Result};
use crate::source::{BlockRangeRequest, SnapshotPoint, Source, SourceState, VidRanges};

/// After so many reads that took too long, the log is preferred to the tables.
const SLOW_READS: u32 = 3;
/// Searching a backlog for reverts costs less than decoding one such share of it.
const SEARCH_SHARE: i64 = 16;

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
    /// No search for reverts begins before this place in the log.
    next_search: Lsn,
    /// Whether that is the end of a revert below the sink's block, so that one begins at once.
    awaits_revert: bool,
    vids: VidRanges,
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
    /// Nowhere, until the log of heads has shown how deep the backlog's reverts went.
    Search(Box<RevertSearch>),
    /// The tables bring the blocks up to a snapshot point, where the log takes over.
    Tables {
        point: SnapshotPoint,
        /// The slot's present generation, if the log before the point has a gap.
        gap: Option<String>,
        reader: BlockReader,
        /// The reverts on the way that the position has not passed.
        forks: VecDeque<Fork>,
        /// The block from which the search for them has paid off.
        worth_searching: Block,
    },
}

#[derive(Clone, Copy)]
pub struct Unverified {
    pub from: Lsn,
    /// The end of its last transaction for the stream. A mere place in the log can be taken back.
    pub applied_until: Option<Lsn>,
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
            next_search: Lsn::default(),
            awaits_revert: false,
            vids: VidRanges::default(),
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
        matches!(self.input, Input::Tables { .. } | Input::Search(_))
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
        (self.input, self.vids) = (Input::Paused, VidRanges::default());
        // Nothing then waits for the source's answer before it can commit.
        if let Some(unverified) = self
            .unverified
            .take_if(|unverified| unverified.applied_until.is_none())
        {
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
        self.may_catch_up_at(state, self.position.wal.reorgs)
    }

    /// Given that no revert up to this count went below the sink's block.
    fn may_catch_up_at(&self, state: &SourceState, reorgs: i32) -> bool {
        let mut position = self.position.clone();
        position.wal.reorgs = reorgs;
        continuity::can_read_tables(state, &position) && !self.prefers_wal()
    }

    fn prefers_wal(&self) -> bool {
        self.slow_reads >= SLOW_READS && self.confirmations == 0
    }

    pub fn start_catch_up(&mut self, point: SnapshotPoint, gap: Option<String>) {
        let blocks = self
            .target_at(&point)
            .abs_diff(self.position.blocks.delivered);
        let reader = BlockReader::for_backlog(blocks, point.lsn.since(self.position.wal.lsn));
        self.vids = VidRanges::default();
        self.input = Input::Tables {
            point,
            gap,
            reader,
            forks: VecDeque::new(),
            worth_searching: Block::MIN,
        };
    }

    /// Begins to search the backlog, if only its reverts keep the tables from standing in for it.
    pub fn try_search(&mut self, state: &SourceState) {
        let position = &self.position;
        if state.reorgs > position.wal.reorgs
            && position.wal.lsn >= self.next_search
            && self.may_catch_up_at(state, state.reorgs)
        {
            let search = RevertSearch::new(position, self.withholds(), state);
            self.input = Input::Search(search.into());
        }
    }

    pub fn search(&mut self) -> Option<&mut RevertSearch> {
        match &mut self.input {
            Input::Search(search) => Some(search),
            _ => None,
        }
    }

    /// For a search that has all the reverts that it knew of, and a point taken since.
    pub fn end_search(&mut self, point: SnapshotPoint) {
        let Some(reorgs) = self.search().map(|search| search.reorgs()) else {
            return;
        };
        if !self.may_catch_up_at(&point.state, reorgs.max(point.state.reorgs)) {
            return self.give_up_search();
        }
        let found = match self.search() {
            Some(search) if point.state.reorgs > reorgs => return search.extend_to(&point.state),
            search => search.map(RevertSearch::take_forks).unwrap_or_default(),
        };
        let delivered = self.position.blocks.delivered;
        let share = (i64::from(self.target_at(&point)) - i64::from(delivered)) / SEARCH_SHARE;
        self.start_catch_up(point, None);
        if let Input::Tables {
            forks,
            worth_searching,
            ..
        } = &mut self.input
        {
            (*forks, *worth_searching) = (found, delivered + 1 + share as Block);
        }
    }

    /// Follows the log past the reverts that the search was for.
    pub fn give_up_search(&mut self) {
        if let Some(until) = self.search().map(|search| search.until()) {
            self.follow_wal_to(until, false);
        }
    }

    pub fn follow_wal_through_revert(&mut self, end: Lsn) {
        self.follow_wal_to(end, true);
    }

    fn follow_wal_to(&mut self, place: Lsn, is_revert: bool) {
        (self.next_search, self.awaits_revert) = (place, is_revert);
        self.resume_wal(None);
    }

    /// Leaves the log after the revert that a search stopped at. Returns whether it has paused.
    pub fn pause_after_deep_revert(&mut self) -> bool {
        let has_passed = self.awaits_revert && self.position.wal.lsn >= self.next_search;
        if has_passed {
            self.awaits_revert = false;
            self.pause();
        }
        has_passed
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
            _ => return None,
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
        let mut after = self.position.delivered();
        let (reader, has_gap) = match &mut self.input {
            Input::Tables {
                reader, gap, point, ..
            } => {
                after.reorgs = point.state.reorgs;
                (reader, gap.is_some())
            }
            Input::Wal {
                reader: Some(reader),
                ..
            } => (reader, false),
            _ => return Ok(None),
        };
        self.vids.by_block_after = state.block_vids_after;
        self.vids.confirmations = self.confirmations;
        let request = BlockRangeRequest {
            deployment: feeds.deployment.clone(),
            tables: feeds.block_range_tables(net),
            after,
            through,
            vids: self.vids.clone(),
        };
        match reader.next(source, request).await? {
            Read::Blocks(blocks) => {
                self.vids.clone_from(&blocks.vids);
                return Ok(Some(blocks));
            }
            Read::TooLarge => {
                self.slow_reads += 1;
                if self.is_catching_up() && !has_gap && self.prefers_wal() {
                    self.resume_wal(None);
                }
            }
            Read::Refused(state) => self.take_refusal(&state, has_gap),
        }
        Ok(None)
    }

    fn take_refusal(&mut self, state: &SourceState, has_gap: bool) {
        let pruned = continuity::is_pruned_past(state, &self.position);
        match &mut self.input {
            _ if has_gap || pruned && self.position.lacks_blocks() => self.pause(),
            Input::Wal { reader, .. } => *reader = None,
            Input::Tables {
                point,
                worth_searching,
                ..
            } => {
                let has_paid_off = self.position.blocks.delivered >= *worth_searching;
                if !has_paid_off {
                    self.next_search = point.lsn;
                }
                if has_paid_off && state.reorgs != point.state.reorgs {
                    // The check that follows searches again.
                    self.pause();
                } else {
                    self.input = Input::Wal {
                        expected: None,
                        reader: None,
                    };
                }
            }
            Input::Paused | Input::Search(_) => {}
        }
    }

    /// Moves the position past the reverts to `block` or lower. The sink has the blocks up to there.
    pub fn pass_forks(&mut self, block: Block) {
        while let Input::Tables { forks, .. } = &mut self.input
            && let Some(fork) = forks.pop_front_if(|fork| fork.wal.head.block <= block)
        {
            let (head, target) = (fork.wal.head.block, self.target_for(fork.wal.head.block));
            let position = &mut self.position;
            (position.wal, position.events.revert_count) = (fork.wal, fork.revert_count);
            position.blocks.delivered = position.blocks.delivered.max(head);
            position.blocks.target = target;
        }
    }

    pub fn blocks_delivered(&mut self, through: Block) {
        self.position.blocks.delivered = through;
        self.may_be_ahead &= match &self.input {
            Input::Tables { point, .. } => through < self.target_at(point),
            _ => self.position.lacks_blocks(),
        };
    }

    /// Moves on in the log as far as the delivered blocks allow, and takes it up at the snapshot
    /// point once that is reached.
    pub fn end_catch_up(&mut self) {
        self.pass_forks(self.position.blocks.delivered);
        let Input::Tables { point, gap, .. } = &self.input else {
            return;
        };
        let (target, position) = (self.target_at(point), &mut self.position);
        if position.blocks.delivered < target {
            return;
        }
        if let Some(generation) = gap {
            position.wal.slot_generation.clone_from(generation);
        }
        position.wal.lsn = position.wal.lsn.max(point.lsn);
        position.wal.head = point.state.head.clone().unwrap_or_default();
        (position.wal.reorgs, position.wal.overlaps) = (point.state.reorgs, true);
        position.blocks.target = target;
        self.applied_unix_millis = Some(point.state.unix_millis);
        self.resume_wal(None);
    }

    /// Notes that log from the position on is being relied on, and for a transaction of the
    /// stream's, where that ends.
    pub fn rely_on_wal(&mut self, applied_until: Option<Lsn>) {
        let from = self.position.wal.lsn;
        let unverified = self.unverified.get_or_insert(Unverified {
            from,
            applied_until,
        });
        unverified.applied_until = unverified.applied_until.max(applied_until);
    }

    pub fn unverified(&self) -> Option<Unverified> {
        self.unverified
    }

    pub fn has_applied_unverified(&self) -> bool {
        self.unverified
            .is_some_and(|unverified| unverified.applied_until.is_some())
    }

    pub fn mark_verified(&mut self, until: Option<Lsn>) {
        let rest = until.filter(|until| *until < self.position.wal.lsn);
        self.unverified = rest.map(|from| Unverified {
            from,
            applied_until: None,
        });
    }

    /// For an answer that may be older than the last transaction, or than the last answer.
    pub fn mark_idle_log_verified(&mut self, until: Lsn) {
        let is_news = |log: Unverified| log.applied_until.is_none() && log.from < until;
        if self.unverified.is_some_and(is_news) {
            self.mark_verified(Some(until));
        }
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
        if to.block < held {
            self.vids = VidRanges::default();
        }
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
