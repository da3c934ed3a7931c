use std::sync::Arc;

use async_trait::async_trait;
use futures_util::future::BoxFuture;
use futures_util::stream::BoxStream;

use super::vids::VidRanges;
use crate::interpret::{Transaction, Version, VersionEvent};
use crate::model::{
    Block, ChainVersion, Deployment, Error, Head, HeadWrite, Lsn, Result, ScanCursor,
    ServerIdentity, StreamKey, Xid,
};
use crate::spill::Sorted;

/// What the engine asks of the source, besides the log. Tables are indexes into the deployment's.
#[async_trait]
pub trait Source: Send + Sync {
    /// One answer for each deployment, at the cost of one. `None` once it is removed.
    async fn states(&self, deployments: &[&Deployment]) -> Vec<Result<Option<SourceState>>>;

    async fn state(&self, deployment: &Deployment) -> Result<Option<SourceState>> {
        self.states(&[deployment]).await.pop().unwrap_or(Ok(None))
    }

    /// Makes the log carry these tables from now on, and says since when it has.
    async fn tap(&self, deployment: &Deployment, tables: &[usize]) -> Result<WalCoverage>;

    /// For each span, whether the log has carried its tables without a break. A prune rebuild that
    /// no guard saw leaves no sign in the log, so this is asked after reading from it and before
    /// committing what was read.
    async fn covers(&self, spans: &[WalSpan]) -> Vec<Result<bool>>;

    /// One shard's log from a place on, with only the moves of these deployments' heads. It fails
    /// where the source cannot give that, and the whole log must do.
    fn head_log(&self, shard: &str, deployments: Vec<Arc<Deployment>>, from: Lsn) -> HeadLog;

    async fn snapshot_point(&self, deployment: &Deployment) -> Result<SnapshotPoint>;

    /// Reads tables in short transactions, a little ahead of the consumer.
    fn scan(&self, scan: Scan) -> BoxStream<'static, Result<Chunk>>;

    /// Starts reading what some blocks did, from the tables and in one snapshot.
    fn read_blocks(&self, request: BlockRangeRequest)
    -> BoxFuture<'static, Result<BlockRangeRead>>;

    /// The versions that the tables, in the returned state, show as live at these endings' blocks.
    /// `None` if there are several endings and their versions would take too much memory.
    async fn still_live(
        &self,
        deployment: &Deployment,
        endings: &[Ending],
    ) -> Result<Option<(SourceState, Vec<Found>)>>;

    /// Which of a mutable table's versions that closed up to `through` were written after `since`.
    /// Without that, any may have been.
    async fn rewrites(
        &self,
        deployment: &Deployment,
        table: usize,
        through: Block,
        since: Option<Xid>,
    ) -> Result<Rewrites>;

    /// Stores these deployments' heads beside them, under the server's identity.
    async fn note_heads(&self, deployments: &[&Deployment]) -> Result<()>;

    /// The past of the deployment's server. Its timelines take a connection, so only if `timelines`.
    async fn history(&self, deployment: &Deployment, timelines: bool) -> Result<ServerHistory>;

    /// Keeps a short text about a folder of state, where a restore of that folder cannot take it back.
    async fn store_receipt(&self, folder: &str, text: &str) -> Result<()>;

    async fn receipt(&self, folder: &str) -> Result<Option<String>>;
}

#[derive(Debug, Clone, Default)]
pub struct ServerHistory {
    /// The last that it has from each server, of one deployment.
    pub notes: Vec<HeadNote>,
    /// Each timeline that led to its own, and where it left that.
    pub timelines: Vec<(i32, Lsn)>,
}

/// A state that a deployment had on a server. Any database that has the note went through that state.
#[derive(Debug, Clone, Copy)]
pub struct HeadNote {
    pub server: ServerIdentity,
    pub at: ChainVersion,
    pub written_by: HeadWrite,
}

/// Each block is one in which a version closed.
#[derive(Debug, Clone, Copy)]
pub struct Rewrites {
    /// The last that has not been written since, so that no revert went below it.
    pub last_kept: Option<Block>,
    /// The first after that, unless the table is untraceable.
    pub first_rewritten: Option<Block>,
    /// The table cannot tell where a revert went: the role may not read it, or it may have been
    /// copied since, which makes all of its versions look rewritten.
    pub is_untraceable: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct SourceState {
    /// `None` before the first block, and during a graft or copy.
    pub head: Option<Head>,
    pub reorgs: i32,
    /// graph-node refuses a revert to below this block, and only ever raises it. Nothing else bounds
    /// a revert that was not seen, since it counts a rewind of any depth as one.
    pub revert_floor: Block,
    /// Versions that closed at or below this block may have been pruned.
    pub earliest: Block,
    /// Whether `earliest` is past the subgraph's start.
    pub pruned: bool,
    /// The block before the first that the subgraph indexes.
    pub start_block: Block,
    /// A version that began after this block has a vid that begins with its block.
    pub block_vids_after: Option<Block>,
    /// How many blocks of history graph-node keeps.
    pub history_blocks: i32,
    /// At or past the commit of everything above.
    pub lsn: Lsn,
    /// Every transaction before this one had ended.
    pub xid: Xid,
    /// The last transaction to write the head.
    pub head_write: HeadWrite,
    pub unix_millis: i64,
    /// When the server started.
    pub postmaster_start: i64,
    pub timeline: i32,
}

impl SourceState {
    pub fn server(&self) -> ServerIdentity {
        ServerIdentity {
            postmaster_start: self.postmaster_start,
            timeline: self.timeline,
        }
    }

    pub fn chain_version(&self) -> Option<ChainVersion> {
        self.head.as_ref().map(|head| ChainVersion {
            reorgs: self.reorgs,
            block: head.block,
        })
    }

    /// The block at or below which closed versions may be missing, if any has been pruned.
    pub fn pruned_to(&self) -> Option<Block> {
        self.pruned.then_some(self.earliest)
    }

    pub fn may_prune(&self) -> bool {
        self.pruned || self.history_blocks < i32::MAX
    }

    /// Withheld blocks are read from the tables, which must keep them that long.
    pub fn allows(&self, stream: &StreamKey) -> Result<()> {
        if i64::from(stream.confirmations) < i64::from(self.history_blocks) {
            return Ok(());
        }
        Err(Error::definite(format!(
            "{}: `confirmations: {}` is beyond the {} blocks of history that graph-node keeps",
            stream.subgraph, stream.confirmations, self.history_blocks
        ))
        .remedy("lower `confirmations`, or raise the subgraph's `prune` hint"))
    }

    /// Whether the tables still say exactly what they did at `at`, and all that followed.
    pub fn can_read_as_of(&self, at: ChainVersion) -> bool {
        self.reorgs == at.reorgs && self.earliest <= at.block && self.chain_version() >= Some(at)
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct WalCoverage {
    pub generation: String,
    /// The slot has let go of the log before this.
    pub slot_from: Lsn,
    /// Before this, the log may lack changes to the tables.
    pub tables_from: Lsn,
}

/// A stretch of the log of some tables.
pub struct WalSpan {
    pub deployment: Arc<Deployment>,
    pub tables: Vec<usize>,
    pub since: Lsn,
    /// `None` for now.
    pub until: Option<Lsn>,
}

pub type HeadLog = BoxStream<'static, Result<HeadMoves>>;

/// A part of [`Source::head_log`].
pub struct HeadMoves {
    pub transactions: Vec<Transaction>,
    /// Every transaction before this has been given.
    pub reached: Lsn,
}

/// A state of the tables, and where the log takes over from it: `state` includes every transaction
/// before `lsn`, and of those after it only blocks up to its head, never a revert.
#[derive(Debug, Clone)]
pub struct SnapshotPoint {
    pub lsn: Lsn,
    pub state: SourceState,
}

#[derive(Debug, Clone)]
pub struct Scan {
    pub deployment: Arc<Deployment>,
    pub tables: Vec<ScanTable>,
    /// The versions come as they stood at this block.
    pub block: Block,
    pub from: ScanCursor,
}

impl Scan {
    /// Under `start_at: latest`, no version is both new enough and as old as the block.
    pub fn reads_nothing_of(&self, index: usize) -> bool {
        self.tables[index].after >= Some(self.block)
    }
}

#[derive(Debug, Clone, Copy)]
pub struct ScanTable {
    pub table: usize,
    /// Every version that began by the block, not just the live ones.
    pub history: bool,
    /// Only the versions that began after this block.
    pub after: Option<Block>,
}

/// Versions in vid order.
pub struct Chunk {
    pub table: usize,
    pub versions: Vec<Version>,
    pub next: ScanCursor,
    /// Roughly how much of the scan is done, from 0 to 1.
    pub progress: f64,
    /// No earlier than the snapshot that these versions, or any before them, were read in.
    pub state: SourceState,
}

impl Chunk {
    /// What a scan gave when its cursor said that there was more.
    pub fn required(next: Option<Result<Self>>) -> Result<Self> {
        next.unwrap_or_else(|| Err(Error::transient("a read of the tables ended early")))
    }
}

#[derive(Debug, Clone)]
pub struct BlockRangeRequest {
    pub deployment: Arc<Deployment>,
    pub tables: Vec<BlockRangeTable>,
    /// The state that the reader holds.
    pub after: ChainVersion,
    pub through: Block,
    /// As the last read left them.
    pub vids: VidRanges,
}

#[derive(Debug, Clone, Copy)]
pub struct BlockRangeTable {
    pub table: usize,
    /// Only the net effect: one step per entity, at the last block, with just the `id` of the
    /// version that it replaces.
    pub net: bool,
}

pub enum BlockRangeRead {
    Read {
        events: Sorted<VersionEvent>,
        state: SourceState,
        vids: VidRanges,
    },
    /// Reading so many blocks would hold the tables for too long.
    TooLarge,
    /// A revert or pruning means that the tables cannot say.
    Refused(SourceState),
}

/// An entity of a mutable table that seems not to exist at a block.
#[derive(Clone)]
pub struct Ending {
    pub table: usize,
    pub id: Vec<u8>,
    pub block: Block,
}

pub struct Found {
    pub table: usize,
    pub version: Version,
    /// The last transaction to write the row.
    pub written: Xid,
    /// Whether that may only have copied it, in a prune rebuild.
    pub may_be_copy: bool,
}
