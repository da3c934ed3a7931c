//! graph-node has been known to leave a version live beside its successor. When only the successor
//! ends, the entity lives on as the older version, of which the log says nothing. So where that can
//! happen, the tables are asked before an entity is deleted.
//!
//! They may have moved on by then. Whatever has touched the older version since is further on in
//! the log and puts the entity right, so it is enough never to take a later fork's version for it.

use std::sync::Arc;

use hashbrown::HashMap;

use super::follow::Origin;
use super::live::Live;
use crate::interpret::{EntityChange, EntityDelta, EntityDeltas, Version, VersionEvent};
use crate::model::{Block, ChainVersion, Deployment, Error, Result, Xid};
use crate::source::{Ending, Found, Source, SourceState};
use crate::spill::{Merge, Sorted};

const ENDINGS_PER_LOOKUP: usize = 1000;

/// Answers for the steps of some marks, in their order. It reads ahead of them, to ask for many
/// entities at once.
pub(super) struct Survivors<'a> {
    source: Arc<dyn Source>,
    deployment: Arc<Deployment>,
    doubts: Doubts,
    /// The source that the marks came from.
    server: i64,
    stamp: ChainVersion,
    xid: Xid,
    marks: &'a Sorted<VersionEvent>,
    held: Block,
    scout: Option<EntityDeltas<Merge<'a, VersionEvent>>>,
    /// How many steps the scout has passed.
    scouted: u64,
    /// By table and id.
    found: HashMap<(usize, Vec<u8>), Vec<Version>>,
}

/// Which deletes may be wrong.
struct Doubts {
    /// The mutable tables whose latest state some feed wants, in order.
    tables: Vec<usize>,
    reverted_to: Option<Block>,
    /// graph-node closes stored versions by id, and so all of them together. Only a version that
    /// began after this block can have been inserted already closed.
    stored_by: Block,
}

impl Doubts {
    fn about(&self, step: &EntityDelta<'_>) -> Option<Ending> {
        let ended = step.removed()?;
        let doubtful = self.tables.binary_search(&step.table).is_ok()
            && (self.reverted_to.is_some() || ended.lower > self.stored_by);
        doubtful.then(|| Ending {
            table: step.table,
            id: ended.id().to_vec(),
            block: self.reverted_to.unwrap_or(step.block),
        })
    }
}

impl<'a> Survivors<'a> {
    pub fn new(
        source: Arc<dyn Source>,
        live: &Live,
        marks: &'a Sorted<VersionEvent>,
        origin: Origin<'_>,
    ) -> Self {
        let wants_latest = |&feed: &usize| {
            let route = &live.routes[feed];
            !route.feed.history && !route.immutable
        };
        let tables = live.readers.iter();
        let tables = tables.filter(|(_, feeds)| feeds.iter().any(wants_latest));
        let position = &live.track.position;
        Self {
            source,
            deployment: live.deployment.clone(),
            doubts: Doubts {
                tables: tables.map(|(&table, _)| table).collect(),
                reverted_to: origin.reverted_to,
                stored_by: match live.confirmations() {
                    0 => position.wal.head.block,
                    _ => Block::MIN,
                },
            },
            server: position.server.postmaster_start,
            stamp: origin.stamp,
            xid: origin.xid,
            marks,
            held: position.blocks.delivered,
            scout: None,
            scouted: 0,
            found: HashMap::new(),
        }
    }

    /// What the `number`th step, counted from 1, does to its entity's latest version.
    pub async fn latest(
        &mut self,
        step: &EntityDelta<'_>,
        number: u64,
    ) -> Result<Option<EntityChange>> {
        let Some(Ending { table, id, block }) = self.doubts.about(step) else {
            return Ok(step.latest());
        };
        if self.scouted < number {
            self.look_up_from(number).await?;
        }
        let versions = self.found.get(&(table, id)).into_iter().flatten();
        let after = versions
            .map(|version| version.clone().as_of(block))
            .filter(|version| version.lower <= block && version.upper.is_none())
            .max_by_key(|version| (version.lower, version.vid));
        Ok(step.latest().map(|change| EntityChange { after, ..change }))
    }

    async fn look_up_from(&mut self, number: u64) -> Result<()> {
        let scout = self
            .scout
            .get_or_insert_with(|| EntityDeltas::new(self.marks.iter(), self.held));
        let mut endings = Vec::new();
        while endings.len() < ENDINGS_PER_LOOKUP
            && let Some(step) = scout.next_delta()?
        {
            self.scouted += 1;
            if self.scouted >= number {
                endings.extend(self.doubts.about(&step));
            }
        }
        let read = self.read(&endings).await;
        let hash = &self.deployment.key.hash;
        let (state, found) =
            read.map_err(|error| error.at(format_args!("reading deployment {hash}")))?;
        self.found.clear();
        for row in found {
            if state.reorgs == self.stamp.reorgs || row.written.precedes(self.xid) {
                let key = (row.table, row.version.id().to_vec());
                self.found.entry(key).or_default().push(row.version);
            }
        }
        Ok(())
    }

    /// Whatever this finds is from the marks' own server, in a state that includes them.
    async fn read(&self, endings: &[Ending]) -> Result<(SourceState, Vec<Found>)> {
        let is_sound = |(state, found): &(SourceState, Vec<Found>)| {
            found.is_empty()
                || state.postmaster_start == self.server
                    && state.chain_version() >= Some(self.stamp)
        };
        let first = self.source.still_live(&self.deployment, endings).await?;
        if is_sound(&first) {
            return Ok(first);
        }
        // The log can show a commit before the tables do, which an anchor waits out.
        self.source.snapshot_point(&self.deployment).await?;
        let second = self.source.still_live(&self.deployment, endings).await?;
        Some(second).filter(is_sound).ok_or_else(|| {
            Error::transient("the source restarted while its tables were being read")
        })
    }
}
