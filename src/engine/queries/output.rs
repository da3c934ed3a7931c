//! One load of a result's feed, and the changes that follow it.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::model::{Block, Cause, Change, EventId, FeedId, Op};
use crate::plan::result_row;
use crate::sink::{Feed, Load, Stage};
use crate::state::Table;
use crate::transform::dataflow::{Digest, ResultChange};

#[derive(Serialize, Deserialize)]
pub struct Output {
    pub feed: FeedId,
    pub epoch: u32,
    pub deployment: i32,
    /// Which of the query's results it has.
    pub result: usize,
    pub phase: OutputPhase,
    /// The block that the load began at.
    pub start: Block,
    /// Of its last events, as [`EventId`] has them. The count also rises where a change of one
    /// subgraph follows a higher block of another, so that the pair always does.
    pub last: (u32, Block),
    /// The keys that changed while it could take no changes, each with a row that it had.
    pub backlog: Option<Table>,
    /// Once the sink has been told of the feed on this connection.
    #[serde(skip)]
    pub prepared: Option<Arc<Feed>>,
    /// How many events the present block has had.
    #[serde(skip)]
    pub events: i64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum OutputPhase {
    /// Its stream is copying tables.
    Waiting,
    /// It begins once all its inputs have been copied.
    Due,
    /// The rows after this key are next.
    Copying(Option<Digest>),
    /// Every row has been written.
    Copied,
    Replaying,
    Live,
}

/// What is next in the load of a result.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ResultLoadStep {
    Begin,
    Chunk,
    End,
}

/// The block or the revert that some changes of the inputs belong to.
#[derive(Clone, Copy)]
pub struct Moment {
    pub deployment: i32,
    pub stage: Stage,
    pub id: EventId,
    pub unix_millis: i64,
}

impl Moment {
    pub fn of(feed: &Feed, stage: Stage, change: &Change) -> Self {
        Self {
            deployment: feed.deployment.id,
            stage,
            id: change.id,
            unix_millis: change.unix_millis,
        }
    }

    /// For changes that no block made, such as the differences of an input's new load.
    pub fn outside_blocks(block: Block) -> Self {
        Self {
            deployment: 0,
            stage: Stage::Copy,
            id: EventId::of_load(0, block, 0),
            unix_millis: chrono::Utc::now().timestamp_millis(),
        }
    }

    pub fn is_same(&self, other: &Self) -> bool {
        (self.deployment, self.stage) == (other.deployment, other.stage)
            && self.id.is_same_block(&other.id)
    }
}

impl Output {
    pub fn new(feed: &Arc<Feed>, result: usize, load: &Load) -> Self {
        Self {
            feed: feed.id.clone(),
            epoch: load.epoch,
            deployment: feed.deployment.id,
            result,
            phase: OutputPhase::Waiting,
            start: load.block,
            last: (0, load.block),
            backlog: None,
            prepared: Some(feed.clone()),
            events: 0,
        }
    }

    pub fn is_of(&self, feed: &Feed) -> bool {
        self.feed == feed.id && self.deployment == feed.deployment.id
    }

    pub fn load(&self) -> Load {
        Load {
            epoch: self.epoch,
            block: self.start,
        }
    }

    /// Whether the sink has been told of its load.
    pub fn has_begun(&self) -> bool {
        !matches!(self.phase, OutputPhase::Waiting | OutputPhase::Due)
    }

    /// Where its changes go, if it can take any now.
    pub fn destination(&self) -> Option<(Arc<Feed>, Stage)> {
        let stage = match self.phase {
            OutputPhase::Replaying => Stage::Replay,
            OutputPhase::Live => Stage::Live,
            _ => return None,
        };
        Some((self.prepared.clone()?, stage))
    }

    /// The next event of a block. A block's events come in order of key, so that a repeat has the same ids.
    pub fn event(&mut self, change: &ResultChange, moment: &Moment) -> Option<Change> {
        let (block, is_revert) = (moment.id.block, moment.id.cause == Cause::Revert);
        if self.events == 0 {
            self.last = (
                self.last.0 + u32::from(is_revert || block <= self.last.1),
                block,
            );
        }
        self.events += 1;
        let row = |row| result_row(&self.feed, &change.key, row);
        let (op, row, before) = match (change.before.as_ref(), change.after.as_ref()) {
            (None, Some(after)) => (Op::Create, row(after), None),
            (Some(before), Some(after)) => (Op::Update, row(after), Some(row(before))),
            (before, None) => (Op::Delete, row(before?), None),
        };
        Some(Change {
            op,
            row,
            before,
            id: EventId {
                epoch: self.epoch,
                undone: self.last.0,
                block,
                vid: self.events,
                item: 0,
                cause: if is_revert {
                    Cause::Revert
                } else {
                    Cause::Block
                },
            },
            unix_millis: moment.unix_millis,
        })
    }
}
