//! Keeps one destination equal to the source. The engine has no clock, no timers and no retries: it
//! does a step when it is told to, so the simulation can drive it as the runtime does.
//!
//! Its state is a [`Checkpoint`] of tracks. Whatever is wrong with a sink (it is new, the pipeline was
//! edited, the subgraph has a new version, the log has a gap, a repair was asked for), the cure is the
//! same: the affected feeds are retired, and a track that loads them takes their place.
//!
//! | File | Job |
//! |---|---|
//! | `bind` | Which feeds a plan has, given the deployments that its subgraphs resolve to. |
//! | `route` | One feed's rows and changes, from versions. |
//! | `arrange` | Which tracks should exist. |
//! | `review` | Whether each track can go on from where it is, and by which way. |
//! | `load` | A track's way from waiting to serving. |
//! | `loss` | What a load may not throw away. |
//! | `follow` | Applying the log. |
//! | `catch_up` | Applying blocks read from the tables. |
//! | `survivors` | Entities that seem deleted, but have another live version. |
//! | `output` | Batches for the sink. |

mod arrange;
mod catch_up;
mod follow;
mod live;
mod load;
mod loss;
mod output;
mod report;
mod review;
mod survivors;

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::plan::BoundPlan;
pub use report::{Counters, StreamReport};

use crate::checkpoint::{Checkpoint, Phase, RetiredFeed, StreamRecord};
use crate::model::{ChainVersion, Deployment, Error, Lsn, Position, Result, StreamKey};
use crate::sink::{Flush, Sink};
use crate::source::Source;
use live::{Activity, Live};
use output::Output;

#[derive(Debug, Clone, Copy)]
pub struct Settings {
    /// Go on although history or a field is lost.
    pub accept_loss: bool,
    /// A backlog of more log than this is read from the tables, where they allow it.
    pub catch_up_bytes: u64,
}

/// What has changed since the last commit, in rising order of hurry.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Uncommitted {
    Nothing,
    /// Only places in the log, which lets the slot advance.
    Places,
    /// A load's work, which no reader waits for.
    Load,
    Blocks,
}

pub struct Engine {
    source: Arc<dyn Source>,
    output: Output,
    settings: Settings,
    layout: BoundPlan,
    /// The checkpoint's tracks, until the first layout says what they follow.
    stored: Vec<StreamRecord>,
    tracks: Vec<Live>,
    retired: Vec<RetiredFeed>,
    sequence: u64,
    epoch: u32,
    uncommitted: Uncommitted,
    /// Per shard, the earliest place in the log that the last durable checkpoint needs.
    durable: BTreeMap<String, Lsn>,
    settled: bool,
    wants_review: bool,
    reverts: u64,
    /// Where the tracks were at the last commit.
    committed: Vec<(Phase, Position)>,
    advances: u64,
}

impl Engine {
    /// Takes the sink over. Call [`arrange`](Self::arrange) next.
    pub async fn open(
        source: Arc<dyn Source>,
        mut sink: Box<dyn Sink>,
        settings: Settings,
    ) -> Result<Self> {
        let Checkpoint {
            sequence,
            epoch,
            streams: tracks,
            retired,
            ..
        } = sink.claim().await?.unwrap_or_default();
        Ok(Self {
            source,
            output: Output::new(sink),
            settings,
            layout: BoundPlan::default(),
            // What a claim finds may not be durable yet, so it releases nothing until it is.
            durable: tracks
                .iter()
                .map(|t| (t.deployment.shard.clone(), Lsn::default()))
                .collect(),
            settled: tracks.is_empty(),
            committed: places(&tracks),
            advances: 0,
            stored: tracks,
            tracks: Vec::new(),
            retired,
            sequence,
            epoch,
            uncommitted: Uncommitted::Nothing,
            wants_review: true,
            reverts: 0,
        })
    }

    pub fn tracks(&self) -> impl Iterator<Item = &StreamRecord> {
        self.stored
            .iter()
            .chain(self.tracks.iter().map(|live| &live.track))
    }

    /// Does one piece of work that needs no log: a chunk, a slice, or the end of a load. Returns
    /// whether there was any.
    pub async fn work(&mut self) -> Result<bool> {
        for index in 0..self.tracks.len() {
            if self.catch_up(index).await? || self.finish_load(index).await? {
                return Ok(true);
            }
        }
        let copying = self
            .tracks
            .iter()
            .position(|live| matches!(live.activity, Activity::Copying(_)));
        match copying {
            Some(index) => self.copy_chunk(index).await.map(|()| true),
            None => Ok(false),
        }
    }

    pub fn uncommitted(&self) -> Uncommitted {
        self.uncommitted
    }

    /// Whether the last commit is durable.
    pub fn is_settled(&self) -> bool {
        self.settled
    }

    fn changed(&mut self, what: Uncommitted) {
        self.uncommitted = self.uncommitted.max(what);
    }

    pub async fn commit(&mut self, flush: Flush) -> Result<()> {
        self.flush().await?;
        self.sequence += 1;
        let checkpoint = Checkpoint {
            sequence: self.sequence,
            epoch: self.epoch,
            source: None,
            streams: self.tracks().cloned().collect(),
            retired: self.retired.clone(),
        };
        self.settled = self.output.commit(&checkpoint, flush).await?;
        self.uncommitted = Uncommitted::Nothing;
        let committed = places(&checkpoint.streams);
        self.advances += u64::from(committed != self.committed);
        self.committed = committed;
        if self.settled {
            self.durable = self.needed_from(BTreeMap::new());
        }
        Ok(())
    }

    /// Writes what is batched, and makes sure that the log it came from was whole.
    async fn flush(&mut self) -> Result<()> {
        self.output.flush().await?;
        for live in self.tracks.iter_mut().filter(|live| live.read_log) {
            if !self
                .source
                .covers(&live.deployment, &live.tables(), live.covered_from)
                .await?
            {
                return Err(Error::transient(format!(
                    "a table of {} has left the publication: it was dropped, or rebuilt with no guard",
                    live.track.key.subgraph
                )));
            }
            live.read_log = false;
        }
        Ok(())
    }

    pub async fn probe(&mut self) -> Result<()> {
        self.output.sink.probe().await
    }

    /// Per shard, the place from which the slot must keep the log.
    pub fn holds(&self) -> BTreeMap<String, Lsn> {
        self.needed_from(self.durable.clone())
    }

    fn needed_from(&self, mut places: BTreeMap<String, Lsn>) -> BTreeMap<String, Lsn> {
        for track in self.tracks().filter(|track| track.phase != Phase::Wait) {
            let place = places
                .entry(track.deployment.shard.clone())
                .or_insert(track.position.wal.lsn);
            *place = track.position.wal.lsn.min(*place);
        }
        places
    }

    /// The tables that the log must carry.
    pub fn tapped(&self) -> impl Iterator<Item = (&Arc<Deployment>, Vec<usize>)> {
        self.tracks
            .iter()
            .map(|live| (&live.deployment, live.tables()))
    }

    /// The deployments whose log [`apply`](Self::apply) expects next, each from a place. No
    /// transaction after that place may be left out.
    pub fn following(&self) -> impl Iterator<Item = (&Arc<Deployment>, Lsn)> {
        let following = self.tracks.iter().filter(|live| live.follows());
        following.map(|live| (&live.deployment, live.track.position.wal.lsn))
    }

    /// Whether every lane has delivered all that it can of the source as it was when first asked.
    /// `started` remembers those states.
    pub fn has_delivered(&self, started: &mut BTreeMap<(StreamKey, i32), ChainVersion>) -> bool {
        let mut delivered = !self.wants_review;
        for live in self
            .tracks
            .iter()
            .filter(|live| !self.layout.is_pending(&live.track))
        {
            let StreamRecord {
                key: lane,
                deployment,
                phase,
                position,
                ..
            } = &live.track;
            let target = live.source.as_ref().and_then(|state| state.chain_version());
            let target =
                target.map(|now| *started.entry((lane.clone(), deployment.id)).or_insert(now));
            let level =
                live.follows() && !live.lacks_blocks() && Some(position.chain_version()) >= target;
            delivered &= live.trouble.is_none()
                && match phase {
                    Phase::Wait => live.waiting.is_some(),
                    Phase::Copy(_) => false,
                    Phase::Replay { .. } => {
                        level && Some(position.blocks.delivered) < self.block_to_reach(&live.track)
                    }
                    Phase::Serve => level,
                };
        }
        delivered
    }
}

fn places(tracks: &[StreamRecord]) -> Vec<(Phase, Position)> {
    tracks
        .iter()
        .map(|track| (track.phase, track.position.clone()))
        .collect()
}
