//! Reads blocks from the tables instead of the log: to cross a backlog, which is several times
//! faster; to fill a gap in the log; and to deliver blocks as they gain their confirmations.
//!
//! # Why a catch-up is exact
//!
//! Say the sink holds block B, and the deployment's `reorg_count` was R then. A read takes, in one
//! snapshot, the source's state and every version that opened or closed in the blocks after B, up to
//! some block T. It is used only if in that snapshot
//!
//! - the count is still R. Then no revert has come since B, so the blocks up to B are those that the
//!   sink has, and no version that opened later has been deleted. `reverts` extends this to a later
//!   count, where no revert went below B;
//! - pruning has not passed B. It takes only versions that closed at or below its block, so every
//!   version that closed after B is still there;
//! - the head is at or past T, so those blocks are whole; and
//! - the server is one that `continuity` has vouched for.
//!
//! graph-node does nothing else to versions but open and close them, and each range records the
//! block of both. So the read holds exactly the opens and closes that the log has for those blocks,
//! and `interpret` makes the same changes of them, with the same ids. The sink then holds T, and the
//! argument repeats from there.
//!
//! A sink that keeps state and has transactions may get just the net effect of a read: each entity's
//! last version. That is right only on top of exactly the state at B, so not during a load's replay.
//!
//! To cross a backlog, T is the head at a snapshot point, and the log is taken up again at that
//! point's LSN. The position keeps its old LSN until T is reached. If a read is refused on the way,
//! the slot therefore still has the log, and it is followed from there, less the blocks that the
//! sink already has.

use futures_util::future::BoxFuture;

use crate::interpret::VersionEvent;
use crate::model::{Block, Result};
use crate::source::{BlockRangeRead, BlockRangeRequest, Source, SourceState, VidRanges};
use crate::spill::Sorted;

/// A read should hold twice the bytes of the last, within these bounds. It then ends before the sink
/// has taken the last.
const READ_BYTES: (u64, u64) = (4 << 20, 24 << 20);
/// The log that a catch-up's first read stands for. It is small, so that the sink soon has work.
const FIRST_READ_WAL_BYTES: u64 = 16 << 20;

/// Sizes successive reads, and starts each while the one before is being delivered.
#[derive(Default)]
pub struct BlockReader {
    /// How many blocks to ask for next, once that has been judged.
    span: Option<Block>,
    ahead: Option<(
        BlockRangeRequest,
        BoxFuture<'static, Result<BlockRangeRead>>,
    )>,
}

pub enum Read {
    Blocks(Blocks),
    /// The next read asks for fewer blocks.
    TooLarge,
    Refused(SourceState),
}

pub struct Blocks {
    pub events: Sorted<VersionEvent>,
    pub state: SourceState,
    pub vids: VidRanges,
    pub through: Block,
    /// The tables for which the events give only the net effect, in order.
    pub net: Vec<usize>,
}

impl BlockReader {
    /// For a backlog of so many blocks in so many bytes of log.
    pub fn for_backlog(blocks: u32, wal_bytes: u64) -> Self {
        let span = u64::from(blocks) * FIRST_READ_WAL_BYTES / wal_bytes.max(FIRST_READ_WAL_BYTES);
        Self {
            span: Some(span.max(1) as Block),
            ahead: None,
        }
    }

    /// Reads the first of the blocks that `rest` asks for.
    pub async fn next(&mut self, source: &dyn Source, mut rest: BlockRangeRequest) -> Result<Read> {
        let (request, read) = self
            .ahead
            .take()
            .unwrap_or_else(|| self.start(source, &rest));
        let span = u64::from(request.through.abs_diff(request.after.block));
        let (events, state, vids) = match read.await? {
            BlockRangeRead::Read {
                events,
                state,
                vids,
            } => (events, state, vids),
            BlockRangeRead::Refused(state) => return Ok(Read::Refused(state)),
            BlockRangeRead::TooLarge => {
                self.span = Some((span / 4).max(1) as Block);
                return Ok(Read::TooLarge);
            }
        };
        let bytes = events.size() as u64;
        let wanted = (2 * bytes).clamp(READ_BYTES.0, READ_BYTES.1);
        let fitting = span * wanted / bytes.max(wanted / 8);
        // A read that stopped short at the target says nothing against a longer one.
        let asked = self
            .span
            .filter(|asked| fitting > span && fitting < *asked as u64);
        self.span = asked.or(Some(fitting.clamp(1, Block::MAX as u64) as Block));
        if request.through < rest.through {
            (rest.after.block, rest.vids) = (request.through, vids.clone());
            self.ahead = Some(self.start(source, &rest));
        }
        let net = request.tables.iter().filter(|part| part.net);
        Ok(Read::Blocks(Blocks {
            events,
            state,
            vids,
            through: request.through,
            net: net.map(|part| part.table).collect(),
        }))
    }

    fn start(
        &self,
        source: &dyn Source,
        rest: &BlockRangeRequest,
    ) -> (
        BlockRangeRequest,
        BoxFuture<'static, Result<BlockRangeRead>>,
    ) {
        let end = rest
            .after
            .block
            .saturating_add(self.span.unwrap_or(Block::MAX));
        let request = BlockRangeRequest {
            through: rest.through.min(end),
            ..rest.clone()
        };
        (request.clone(), source.read_blocks(request))
    }
}
