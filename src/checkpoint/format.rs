//! The stored form of a checkpoint. Every name in this file's types is part of the format, and
//! golden files pin it. A field may be added if its absence has a meaning; any other change needs a
//! new [`FORMAT`] and a migration.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::sent;
use super::state::{self, Checkpoint};
use crate::model::{self, Error, Result};

/// The version of everything that graphtap stores, in sinks and in the source.
pub const FORMAT: u32 = 1;

pub fn encode(checkpoint: &Checkpoint) -> String {
    let stored = Envelope {
        format: FORMAT,
        checkpoint: Stored::from(checkpoint.clone()),
    };
    // Plain structs with string keys always serialise.
    serde_json::to_string(&stored).unwrap_or_default()
}

pub fn decode(json: &[u8]) -> Result<Checkpoint> {
    let unreadable = |error| {
        Error::definite(format!("the stored checkpoint is unreadable: {error}"))
            .remedy("delete it, and graphtap reloads the sink")
    };
    let stored: Envelope<serde_json::Value> = serde_json::from_slice(json).map_err(unreadable)?;
    if stored.format != FORMAT {
        return Err(Error::definite(format!(
            "the stored checkpoint has format {}, and this graphtap reads format {FORMAT}",
            stored.format
        ))
        .remedy("upgrade graphtap"));
    }
    let stored: Stored = serde_json::from_value(stored.checkpoint).map_err(unreadable)?;
    Ok(stored.into())
}

#[derive(Serialize, Deserialize)]
struct Envelope<T> {
    format: u32,
    checkpoint: T,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    sequence: u64,
    epoch: u32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    source: Option<Source>,
    tracks: Vec<Track>,
    retired: Vec<Retired>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    state_token: Option<u32>,
}

#[derive(Serialize, Deserialize)]
struct Track {
    lane: Lane,
    deployment: Deployment,
    phase: Phase,
    position: Position,
    feeds: Vec<Feed>,
}

#[derive(Serialize, Deserialize)]
struct Retired {
    lane: Lane,
    deployment: Deployment,
    exact_at: Option<Stamp>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    written_by: Option<HeadWrite>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    read_from: Option<ReadFrom>,
    feed: Feed,
}

#[derive(Serialize, Deserialize)]
struct ReadFrom {
    server: i64,
    timeline: i32,
    head: Option<Head>,
    before: Option<u64>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Phase {
    Wait,
    Copy { table: usize, vid: i64 },
    Replay { until: Stamp, pruned: Option<i32> },
    Serve,
}

#[derive(Serialize, Deserialize)]
struct Position {
    lineage: String,
    server: i64,
    timeline: i32,
    lsn: u64,
    reorgs: i32,
    head: Head,
    overlaps: bool,
    block: i32,
    due: i32,
    undone: u32,
    partial: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    written_by: Option<HeadWrite>,
}

#[derive(Serialize, Deserialize)]
struct HeadWrite(u32, u32);

#[derive(Serialize, Deserialize)]
struct Feed {
    id: String,
    target: String,
    fingerprint: String,
    /// `ROWS` or `ROWS+REVISION`.
    incarnation: String,
    epoch: u32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    after: Option<i32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    history_from: Option<i32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    sent: Option<Sent>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    settled: Option<i32>,
    #[serde(default, skip_serializing_if = "<[_]>::is_empty")]
    fields: Arc<[String]>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    range_column: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    last_event: Option<(u32, i32)>,
}

/// Declares a stored struct whose fields today have the names of the program's. If one of those is
/// renamed this stops compiling, where deriving from the program's type would change the format.
macro_rules! stored_as_is {
    ($stored:ident for $own:path { $($field:ident: $type:ty),* }) => {
        #[derive(Serialize, Deserialize)]
        struct $stored { $($field: $type),* }

        impl From<$own> for $stored {
            fn from(own: $own) -> Self {
                Self { $($field: own.$field.into()),* }
            }
        }

        impl From<$stored> for $own {
            fn from(stored: $stored) -> Self {
                Self { $($field: stored.$field.into()),* }
            }
        }
    };
}

stored_as_is!(Source for state::SourceId { id: String, name: String });
stored_as_is!(Lane for model::StreamKey { subgraph: String, confirmations: u32 });
stored_as_is!(Deployment for model::DeploymentKey { id: i32, hash: String, shard: String, network: String });
stored_as_is!(Sent for sent::Sent { deployment: Deployment, block: i32, reorgs: Option<i32>, copied: Vec<(i32, i64)> });
stored_as_is!(Head for model::Head { block: i32, hash: String });
stored_as_is!(Stamp for model::ChainVersion { reorgs: i32, block: i32 });

fn convert<A: Into<B>, B>(items: Vec<A>) -> Vec<B> {
    items.into_iter().map(Into::into).collect()
}

impl From<Checkpoint> for Stored {
    fn from(own: Checkpoint) -> Self {
        let track = |stream: state::StreamRecord| Track {
            lane: stream.key.into(),
            deployment: stream.deployment.into(),
            phase: stream.phase.into(),
            position: stream.position.into(),
            feeds: convert(stream.feeds),
        };
        let retired = |old: state::RetiredFeed| Retired {
            lane: old.key.into(),
            deployment: old.deployment.into(),
            exact_at: old.exact_at.map(Into::into),
            written_by: old.written_by.map(Into::into),
            read_from: old.read_from.map(Into::into),
            feed: old.feed.into(),
        };
        Self {
            sequence: own.sequence,
            epoch: own.epoch,
            source: own.source.map(Into::into),
            tracks: own.streams.into_iter().map(track).collect(),
            retired: own.retired.into_iter().map(retired).collect(),
            state_token: own.state_token,
        }
    }
}

impl From<Stored> for Checkpoint {
    fn from(stored: Stored) -> Self {
        let stream = |track: Track| state::StreamRecord {
            key: track.lane.into(),
            deployment: track.deployment.into(),
            phase: track.phase.into(),
            position: track.position.into(),
            feeds: convert(track.feeds),
        };
        let retired = |old: Retired| state::RetiredFeed {
            key: old.lane.into(),
            deployment: old.deployment.into(),
            exact_at: old.exact_at.map(Into::into),
            written_by: old.written_by.map(Into::into),
            read_from: old.read_from.map(Into::into),
            feed: old.feed.into(),
        };
        Self {
            sequence: stored.sequence,
            epoch: stored.epoch,
            source: stored.source.map(Into::into),
            streams: stored.tracks.into_iter().map(stream).collect(),
            retired: stored.retired.into_iter().map(retired).collect(),
            state_token: stored.state_token,
        }
    }
}

impl From<state::Phase> for Phase {
    fn from(own: state::Phase) -> Self {
        match own {
            state::Phase::Wait => Self::Wait,
            state::Phase::Copy(model::ScanCursor { table, vid }) => Self::Copy { table, vid },
            state::Phase::Replay { until, pruned } => Self::Replay {
                until: until.into(),
                pruned,
            },
            state::Phase::Serve => Self::Serve,
        }
    }
}

impl From<Phase> for state::Phase {
    fn from(stored: Phase) -> Self {
        match stored {
            Phase::Wait => Self::Wait,
            Phase::Copy { table, vid } => Self::Copy(model::ScanCursor { table, vid }),
            Phase::Replay { until, pruned } => Self::Replay {
                until: until.into(),
                pruned,
            },
            Phase::Serve => Self::Serve,
        }
    }
}

impl From<model::HeadWrite> for HeadWrite {
    fn from(own: model::HeadWrite) -> Self {
        Self(own.xid.0, own.table_oid)
    }
}

impl From<HeadWrite> for model::HeadWrite {
    fn from(HeadWrite(xid, table_oid): HeadWrite) -> Self {
        let xid = model::Xid(xid);
        Self { xid, table_oid }
    }
}

impl From<state::ReadFrom> for ReadFrom {
    fn from(own: state::ReadFrom) -> Self {
        Self {
            server: own.server.postmaster_start,
            timeline: own.server.timeline,
            head: own.head.map(Into::into),
            before: own.before.map(|lsn| lsn.0),
        }
    }
}

impl From<ReadFrom> for state::ReadFrom {
    fn from(stored: ReadFrom) -> Self {
        Self {
            server: model::ServerIdentity {
                postmaster_start: stored.server,
                timeline: stored.timeline,
            },
            head: stored.head.map(Into::into),
            before: stored.before.map(model::Lsn),
        }
    }
}

impl From<model::Position> for Position {
    fn from(own: model::Position) -> Self {
        Self {
            lineage: own.wal.slot_generation,
            server: own.server.postmaster_start,
            timeline: own.server.timeline,
            lsn: own.wal.lsn.0,
            reorgs: own.wal.reorgs,
            head: own.wal.head.into(),
            overlaps: own.wal.overlaps,
            block: own.blocks.delivered,
            due: own.blocks.target,
            undone: own.events.revert_count,
            partial: own.events.partial,
            written_by: own.written_by.map(Into::into),
        }
    }
}

impl From<Position> for model::Position {
    fn from(stored: Position) -> Self {
        Self {
            server: model::ServerIdentity {
                postmaster_start: stored.server,
                timeline: stored.timeline,
            },
            wal: model::WalCursor {
                slot_generation: stored.lineage,
                lsn: model::Lsn(stored.lsn),
                reorgs: stored.reorgs,
                head: stored.head.into(),
                overlaps: stored.overlaps,
            },
            blocks: model::BlockProgress {
                delivered: stored.block,
                target: stored.due,
            },
            events: model::EventNumbering {
                revert_count: stored.undone,
                partial: stored.partial,
            },
            written_by: stored.written_by.map(Into::into),
        }
    }
}

impl From<state::FeedRecord> for Feed {
    fn from(own: state::FeedRecord) -> Self {
        let state::Incarnation { rows, revision } = own.incarnation;
        Self {
            id: own.id.0,
            target: own.target,
            fingerprint: own.fingerprint,
            incarnation: match revision.as_str() {
                "" => rows,
                _ => format!("{rows}+{revision}"),
            },
            epoch: own.epoch,
            after: own.after,
            history_from: own.history_from,
            sent: own.sent.map(Into::into),
            settled: own.settled,
            fields: own.fields,
            range_column: own.range_column,
            last_event: own.last_event,
        }
    }
}

impl From<Feed> for state::FeedRecord {
    fn from(stored: Feed) -> Self {
        let token = stored.incarnation;
        let (rows, revision) = token.split_once('+').unwrap_or((&token, ""));
        Self {
            id: model::FeedId(stored.id),
            target: stored.target,
            fingerprint: stored.fingerprint,
            incarnation: state::Incarnation {
                rows: rows.into(),
                revision: revision.into(),
            },
            epoch: stored.epoch,
            after: stored.after,
            history_from: stored.history_from,
            sent: stored.sent.map(Into::into),
            settled: stored.settled,
            fields: stored.fields,
            range_column: stored.range_column,
            last_event: stored.last_event,
        }
    }
}
