use std::sync::Arc;

use async_trait::async_trait;

use super::Feed;
use super::inspect::Inspect;
use crate::checkpoint::{Checkpoint, Incarnation};
use crate::model::{Block, BlockRange, Change, Error, FeedId, Result, Row};

/// One connection to a destination, shared by all of a pipeline's feeds into it.
///
/// The engine calls [`claim`](Self::claim) once, then any of the writing methods, then
/// [`commit`](Self::commit), and so on. A feed is [`prepare`](Self::prepare)d before anything else
/// is done with it. A load of a feed is:
///
/// 1. `begin_load`, and again with `resume` after each reconnect;
/// 2. `write` at [`Stage::Copy`], with rows in vid order, among which a key may repeat;
/// 3. `end_copy`;
/// 4. `write` at [`Stage::Replay`];
/// 5. `finish_load`, after which its writes are at [`Stage::Live`].
///
/// The steps other than `write` take all of a stream's feeds at once, so that a distant sink need
/// not spend round trips on each.
///
/// Commits fall anywhere between these steps, but no `write`, of any feed, is uncommitted at
/// `begin_load`, `end_copy`, `evict` or `finish_load`: Kafka cannot read a topic past its own open
/// transaction.
///
/// A sink retries at most a single request, and briefly. It says whether an error is transient or
/// definite; after either, or if a call's future is dropped, the sink is dropped, and a new one
/// resumes from the last durable checkpoint. No call may hang for ever on a peer that has gone silent.
#[async_trait]
pub trait Sink: Send {
    /// Every reason why these feeds could not be written. Changes nothing and fences no one.
    async fn check(&mut self, feeds: &[Arc<Feed>]) -> Vec<Error>;

    /// The stored checkpoint. Changes nothing and fences no one.
    async fn checkpoint(&mut self) -> Result<Option<Checkpoint>>;

    /// Becomes the pipeline's only writer, and returns the checkpoint to resume from.
    async fn claim(&mut self) -> Result<Option<Checkpoint>>;

    /// Makes each feed's target exist and fit, and returns their incarnations. May be called again
    /// at any time.
    async fn prepare(&mut self, feeds: &[Arc<Feed>]) -> Result<Vec<Incarnation>>;

    /// Whether a prepared feed needs every change whole, although the sink is `state_only`.
    fn needs_old_rows(&self, _feed: &Feed) -> bool {
        false
    }

    /// Starts a load afresh, which a commit follows, or with `resume` goes on with the one that the checkpoint records.
    /// Returns false if any feed cannot resume; the engine then starts a new load.
    async fn begin_load(
        &mut self,
        _feeds: &[Arc<Feed>],
        _load: &Load,
        _resume: bool,
    ) -> Result<bool> {
        Ok(true)
    }

    /// Writes a few megabytes at most. It may return before the work is done, and leave an error
    /// to a later call.
    async fn write(&mut self, feed: &Arc<Feed>, stage: Stage, changes: Vec<Change>) -> Result<()>;

    /// Offers the sink to do the slow part of a load's next step in the background, while other feeds
    /// are written. It is asked again until it returns true: that is done, or is left to the step
    /// itself. The load stands still meanwhile, at a committed position.
    ///
    /// After [`LoadStep::Finish`] readers may see the load's rows, and more of the replay may follow.
    async fn run_ahead(&mut self, _step: &LoadStep) -> Result<bool> {
        Ok(true)
    }

    async fn end_copy(&mut self, _feeds: &[Arc<Feed>], _load: &Load) -> Result<()> {
        Ok(())
    }

    /// Removes each feed's rows that the load did not write, except those to keep.
    async fn finish_load(&mut self, _feeds: &[LoadedFeed], _load: &Load) -> Result<()> {
        Ok(())
    }

    /// Forgets a load that will not be finished. The feed may not have been prepared.
    async fn abandon_load(&mut self, _feed: &FeedId) -> Result<()> {
        Ok(())
    }

    /// Removes the rows of `gone`, which no longer feeds the target of `feed`. If `feed` replaces
    /// it, this comes before `finish_load`, in the same commit.
    async fn evict(&mut self, _feed: &Arc<Feed>, _gone: &FeedId, _load: &Load) -> Result<()> {
        Ok(())
    }

    /// Ends the work since the last commit. Returns whether this checkpoint, and all before it,
    /// would now survive a crash; it must at [`Flush::Final`]. A checkpoint never becomes durable
    /// before its data.
    async fn commit(&mut self, checkpoint: &Checkpoint, flush: Flush) -> Result<bool>;

    /// Fails if the destination is away or a target has vanished. Called every few seconds, between
    /// a commit and the next write.
    async fn probe(&mut self) -> Result<()> {
        Ok(())
    }

    /// For `delete`, in place of a claim: removes what would make the pipeline seem alive, and says
    /// what that was. The rows stay.
    async fn forget(&mut self) -> Result<Option<&'static str>> {
        Ok(None)
    }

    /// The way to read the sink back, if it has one.
    fn inspect(&mut self) -> Option<&mut dyn Inspect> {
        None
    }
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Capabilities {
    /// Work since the last commit is undone if the sink is dropped.
    pub atomic: bool,
    /// Holds state, not events: it gets only the last change per key in each write.
    pub state_only: bool,
    /// Readers see nothing of a reload until `finish_load`, so a feed can serve while it loads.
    pub stages: bool,
    /// Its readers act on each change, so a version that came and went during a gap is owed to them.
    pub keeps_events: bool,
    /// Under `start_at: latest`, a reload adds to what was sent: it repeats no block and removes no row.
    pub only_forward: bool,
    /// Wants a commit after this many changes, even within one source transaction.
    pub commit_every: Option<u64>,
}

impl Capabilities {
    /// Whether it gets each block's changes, and not just the net effect of several blocks.
    pub fn has_every_block(self) -> bool {
        !(self.atomic && self.state_only)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Copy,
    Replay,
    Live,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Flush {
    /// Readers are waiting; durability can come later.
    Quick,
    /// About once a second while anything is not durable: make it so, if that is cheap.
    Durable,
    /// The pipeline is stopping.
    Final,
}

/// For the events that a sink makes up itself, such as the tombstone of a vanished key.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Load {
    /// Higher than that of any row written before the load began.
    pub epoch: u32,
    pub block: Block,
}

/// A step that can take long.
#[derive(Debug, Clone)]
pub enum LoadStep {
    EndCopy(Vec<Arc<Feed>>),
    /// Only for feeds that are not served, and that take the place of no other feed or deployment.
    Finish(Vec<LoadedFeed>),
}

impl LoadStep {
    pub fn feeds(&self) -> Vec<Arc<Feed>> {
        match self {
            Self::EndCopy(feeds) => feeds.clone(),
            Self::Finish(loaded) => loaded.iter().map(|loaded| loaded.feed.clone()).collect(),
        }
    }
}

/// A feed whose load is about to replace its rows.
#[derive(Debug, Clone)]
pub struct LoadedFeed {
    pub feed: Arc<Feed>,
    pub keep: Keep,
    /// The columns of fields that the subgraph no longer has, which become NULL in all of its rows.
    pub dropped: Vec<String>,
}

/// The rows that outlive a reload because the source has pruned them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Keep {
    Nothing,
    /// Those whose block range, the text in `column`, ends at or below `block`.
    ClosedBy {
        column: usize,
        block: Block,
    },
    /// The rows have no block range to tell by.
    Everything,
}

impl Keep {
    pub fn holds(&self, row: &Row) -> bool {
        self.keeps(|column| std::str::from_utf8(row.field(column)?).ok())
    }

    /// The same for a row in another form, of which `text_in` gives a column.
    pub fn keeps<T: AsRef<str>>(&self, text_in: impl FnOnce(usize) -> Option<T>) -> bool {
        match *self {
            Self::Nothing => false,
            Self::Everything => true,
            Self::ClosedBy { column, block } => text_in(column)
                .and_then(|range| BlockRange::parse(range.as_ref()))
                .is_some_and(|range| range.closed_by(block)),
        }
    }
}
