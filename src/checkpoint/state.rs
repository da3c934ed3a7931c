use super::sent::Sent;
use std::sync::Arc;

use crate::model::{
    Block, ChainVersion, DeploymentKey, Error, FeedId, Head, HeadWrite, Lsn, Position, Result,
    STATE_TARGET, ScanCursor, ServerIdentity, StreamKey, printable,
};

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Checkpoint {
    /// Raised by one with every commit.
    pub sequence: u64,
    /// The epoch of the latest load.
    pub epoch: u32,
    /// `None` in a checkpoint of release 0.1.
    pub source: Option<SourceId>,
    pub streams: Vec<StreamRecord>,
    pub retired: Vec<RetiredFeed>,
    /// Tells the state of the queries from an earlier copy of it, if the sink has no transactions.
    pub state_token: Option<u32>,
}

/// Tells one graph-node's database from another's.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct SourceId {
    /// Tokens, with spaces between. Some of them last through a failover, a restore, a rename or an
    /// upgrade.
    pub id: String,
    /// Its host and database, for messages.
    pub name: String,
}

impl SourceId {
    pub fn is_same_source(&self, other: &Self) -> bool {
        let mut tokens = self.id.split(' ');
        tokens.any(|token| other.id.split(' ').any(|other| other == token))
    }
}

/// Feeds that follow one deployment from one position. A key has at most one stream that serves
/// readers and one that loads.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct StreamRecord {
    pub key: StreamKey,
    pub deployment: DeploymentKey,
    pub phase: Phase,
    /// While the phase is `Wait`, where the load may begin, or else the default.
    pub position: Position,
    /// In order of id.
    pub feeds: Vec<FeedRecord>,
}

/// What outlives a restart of the engine's `StreamState`, which explains each phase.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    Wait,
    Copy(ScanCursor),
    Replay {
        until: ChainVersion,
        pruned: Option<Block>,
    },
    Serve,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct FeedRecord {
    pub id: FeedId,
    /// The table, topic or path.
    pub target: String,
    /// Changes with anything in the file that would change the rows.
    pub fingerprint: String,
    pub incarnation: Incarnation,
    pub epoch: u32,
    /// Under `start_at: latest`, versions that began at or below this block are left out.
    pub after: Option<Block>,
    /// While a load that only goes forward is unfinished, what it must leave out.
    pub sent: Option<Sent>,
    /// For history, the block from which the sink's is complete.
    pub history_from: Option<Block>,
    /// For mutable entities of a pruned subgraph, no revert that the sink's rows lack goes below this
    /// block. While the feed serves, those are reverts yet to come; in a load, those since the old rows.
    pub settled: Option<Block>,
    /// The entity's fields that the sink holds under their own names. They are kept here because
    /// graph-node forgets them when it removes the deployment.
    /// Shared, since every commit copies every record.
    pub fields: Arc<[String]>,
    /// The column that has each version's block range: empty if none does, and `None` if not recorded.
    pub range_column: Option<String>,
    /// The count of reverts and the block of its last event, if those are not its stream's own, as
    /// they are not for the result of a query.
    pub last_event: Option<(u32, Block)>,
}

/// Tells whether a target is still the one that a feed was loaded into. A change of either part
/// reloads the feed.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Incarnation {
    /// Changes when the target loses its rows, as when it is dropped and made again. Has no `+`.
    pub rows: String,
    /// Changes when the target still has its rows, but they must be written again.
    pub revision: String,
}

/// A feed whose rows are in the sink but are no longer kept current.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RetiredFeed {
    pub key: StreamKey,
    pub deployment: DeploymentKey,
    /// The state that its rows equal, if they ever did and the source has not since been wiped.
    pub exact_at: Option<ChainVersion>,
    /// As in the [`Position`] of that state.
    pub written_by: Option<HeadWrite>,
    /// `None` if release 0.1 retired it.
    pub read_from: Option<ReadFrom>,
    pub feed: FeedRecord,
}

/// The last server that is known to have had all that a feed was given.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ReadFrom {
    pub server: ServerIdentity,
    /// All of it is of this head's chain. `None` if later blocks were read from the tables.
    pub head: Option<Head>,
    /// All of it was committed before this. `None` if the tables were read ahead of the log.
    pub before: Option<Lsn>,
}

impl ReadFrom {
    pub fn of(position: &Position) -> Self {
        let Position { wal, blocks, .. } = position;
        let is_within_head = blocks.delivered <= wal.head.block && position.events.partial == 0;
        Self {
            server: position.server,
            head: is_within_head.then(|| wal.head.clone()),
            before: (is_within_head && !wal.overlaps).then_some(wal.lsn),
        }
    }
}

impl Checkpoint {
    /// Before a removal: fails if a pipeline of another source wrote it.
    pub fn check_source(&self, source: &SourceId) -> Result<()> {
        match &self.source {
            Some(owner) if !owner.is_same_source(source) => Err(Error::definite(format!(
                "it is left as it is, since a pipeline of this name from the source {} uses it",
                printable(&owner.name)
            ))),
            _ => Ok(()),
        }
    }

    /// The feed, if it is loaded and kept current.
    pub fn served(&self, id: &FeedId) -> Option<(&StreamRecord, &FeedRecord)> {
        let mut serving = self.streams.iter().filter(|stream| stream.serves());
        serving.find_map(|stream| Some((stream, stream.feeds.iter().find(|feed| feed.id == *id)?)))
    }

    pub fn served_feeds(&self) -> impl Iterator<Item = &FeedRecord> {
        let serving = self.streams.iter().filter(|stream| stream.serves());
        serving.flat_map(|stream| &stream.feeds)
    }

    /// The retired ones first.
    pub fn all_feeds(&self) -> impl Iterator<Item = &FeedRecord> {
        let retired = self.retired.iter().map(|old| &old.feed);
        retired.chain(self.streams.iter().flat_map(|stream| &stream.feeds))
    }

    /// Those whose targets have been prepared.
    pub fn prepared_feeds(&self) -> impl Iterator<Item = &FeedRecord> {
        (self.all_feeds()).filter(|feed| !feed.incarnation.rows.is_empty())
    }

    /// What the sink holds of the feed, apart from any load that is under way.
    pub fn held(&self, id: &FeedId) -> Option<RetiredFeed> {
        let served = self.served(id).map(|(stream, feed)| stream.retire(feed));
        served.or_else(|| self.retired.iter().find(|old| old.feed.id == *id).cloned())
    }
}

impl StreamRecord {
    /// `None` while it waits to begin a load at the source's head.
    pub fn position(&self) -> Option<&Position> {
        Some(&self.position).filter(|position| **position != Position::default())
    }

    /// What is remembered of one of its feeds, once that is no longer kept current.
    pub fn retire(&self, feed: &FeedRecord) -> RetiredFeed {
        RetiredFeed {
            key: self.key.clone(),
            deployment: self.deployment.clone(),
            exact_at: self.serves().then(|| self.position.delivered()),
            written_by: self.position.written_by,
            read_from: self.position().map(ReadFrom::of),
            feed: feed.clone(),
        }
    }

    pub fn serves(&self) -> bool {
        self.phase == Phase::Serve
    }
}

impl FeedRecord {
    pub fn is_input(&self) -> bool {
        self.target == STATE_TARGET
    }

    /// Whether a load must leave out what `block` did to the version `vid`.
    pub fn has_sent(&self, block: Block, vid: i64) -> bool {
        self.sent.as_ref().is_some_and(|sent| sent.has(block, vid))
    }

    /// The count of reverts and the block that its events have reached, when its stream is there.
    pub fn events_through(&self, position: &Position) -> (u32, Block) {
        (self.last_event).unwrap_or((position.events.revert_count, position.blocks.delivered))
    }
}

impl Incarnation {
    pub fn of_rows(rows: impl Into<String>) -> Self {
        Self {
            rows: rows.into(),
            revision: String::new(),
        }
    }
}
