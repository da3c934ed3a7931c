//! graph-node has been known to leave a version live beside its successor. When only the successor
//! ends, the entity lives on as the older version, of which the log says nothing. So where that can
//! happen, the tables are asked before an entity is deleted.
//!
//! They may have moved on by then. Whatever has touched the older version since is further on in
//! the log and puts the entity right, so it is enough never to take a later fork's version for it.
//! The transaction that wrote a row tells which it is, unless pruning has since copied the row. Then
//! the table is reloaded.

use std::collections::BTreeSet;
use std::sync::Arc;

use hashbrown::HashMap;

use super::feeds::{FeedSet, Provenance};
use crate::interpret::{EntityChange, EntityDelta, EntityDeltas, Version, VersionEvent};
use crate::model::{Block, Deployment, Error, Position, Result};
use crate::source::{Ending, Found, Source, SourceState};
use crate::spill::{Merge, Sorted};

const ENTITIES_PER_LOOKUP: usize = 1000;

/// Answers for the deltas of some events, in their order. It reads ahead of them, to ask for many
/// entities at once.
pub struct OlderVersions<'a> {
    source: Arc<dyn Source>,
    deployment: Arc<Deployment>,
    doubtful: DoubtfulDeletes,
    /// Of the server that the events came from.
    postmaster_start: i64,
    from: Provenance<'a>,
    events: &'a Sorted<VersionEvent>,
    delivered: Block,
    read_ahead: Option<EntityDeltas<Merge<'a, VersionEvent>>>,
    /// How many deltas `read_ahead` has passed.
    passed: u64,
    /// The doubtful ones among them that have not been looked up, each with its number.
    waiting: Vec<(u64, Ending)>,
    /// Fewer where the versions are large.
    per_lookup: usize,
    /// By table and id.
    found: HashMap<(usize, Vec<u8>), Vec<Version>>,
    /// The tables for which some answer may have been wrong.
    pub uncertain: BTreeSet<usize>,
}

/// Which deletes may be wrong.
struct DoubtfulDeletes {
    tables: Vec<usize>,
    reverted_to: Option<Block>,
    /// graph-node closes stored versions by id, and so all of them together. Only a version that
    /// began after this block can have been inserted already closed.
    stored_by: Block,
}

impl DoubtfulDeletes {
    fn of(&self, delta: &EntityDelta<'_>) -> Option<Ending> {
        let ended = delta.removed()?;
        let doubtful = self.tables.binary_search(&delta.table).is_ok()
            && (self.reverted_to.is_some() || ended.lower > self.stored_by);
        doubtful.then(|| Ending {
            table: delta.table,
            id: ended.id().to_vec(),
            block: self.reverted_to.unwrap_or(delta.block),
        })
    }
}

impl<'a> OlderVersions<'a> {
    pub fn new(
        source: Arc<dyn Source>,
        feeds: &FeedSet,
        position: &Position,
        events: &'a Sorted<VersionEvent>,
        from: Provenance<'a>,
    ) -> Self {
        let (head, delivered) = (position.wal.head.block, position.blocks.delivered);
        Self {
            source,
            deployment: feeds.deployment.clone(),
            doubtful: DoubtfulDeletes {
                tables: feeds.latest_state_tables(),
                reverted_to: from.reverted_to,
                // Only a head is known to be the end of a transaction.
                stored_by: if delivered < head { Block::MIN } else { head },
            },
            postmaster_start: position.server.postmaster_start,
            from,
            events,
            delivered,
            read_ahead: None,
            passed: 0,
            waiting: Vec::new(),
            per_lookup: ENTITIES_PER_LOOKUP,
            found: HashMap::new(),
            uncertain: BTreeSet::new(),
        }
    }

    /// What the `number`th delta, counted from 1, does to its entity's latest version.
    pub async fn latest(
        &mut self,
        delta: &EntityDelta<'_>,
        number: u64,
    ) -> Result<Option<EntityChange>> {
        let Some(Ending { table, id, block }) = self.doubtful.of(delta) else {
            return Ok(delta.latest());
        };
        if self.passed < number
            || self
                .waiting
                .first()
                .is_some_and(|(next, _)| *next <= number)
        {
            self.look_up_from(number).await?;
        }
        let versions = self.found.get(&(table, id)).into_iter().flatten();
        let after = versions
            .map(|version| version.clone().as_of(block))
            .filter(|version| version.lower <= block && version.upper.is_none())
            .max_by_key(|version| (version.lower, version.vid));
        Ok(delta
            .latest()
            .map(|change| EntityChange { after, ..change }))
    }

    async fn look_up_from(&mut self, number: u64) -> Result<()> {
        let deltas = || EntityDeltas::new(self.events.iter(), self.delivered);
        let deltas = self.read_ahead.get_or_insert_with(deltas);
        while self.waiting.len() < self.per_lookup
            && let Some(delta) = deltas.next_delta()?
        {
            self.passed += 1;
            let ending = self.doubtful.of(&delta).filter(|_| self.passed >= number);
            self.waiting
                .extend(ending.map(|ending| (self.passed, ending)));
        }
        self.found.clear();
        let place = format!("reading deployment {}", self.deployment.key.hash);
        let (state, found) = loop {
            let count = self.per_lookup.min(self.waiting.len());
            let endings = Vec::from_iter(
                self.waiting[..count]
                    .iter()
                    .map(|(_, ending)| ending.clone()),
            );
            match self
                .read(&endings)
                .await
                .map_err(|error| error.at(&place).in_source())?
            {
                None => self.per_lookup = count.div_ceil(8),
                Some(answer) => {
                    self.waiting.drain(..count);
                    break answer;
                }
            }
        };
        self.per_lookup = (2 * self.per_lookup).min(ENTITIES_PER_LOOKUP);
        for row in found {
            if state.reorgs == self.from.chain_version.reorgs || row.written.precedes(self.from.xid)
            {
                let key = (row.table, row.version.id().to_vec());
                self.found.entry(key).or_default().push(row.version);
            } else if row.may_be_copy {
                self.uncertain.insert(row.table);
            }
        }
        Ok(())
    }

    /// Whatever this finds is from the events' own server, in a state that includes them.
    async fn read(&self, endings: &[Ending]) -> Result<Option<(SourceState, Vec<Found>)>> {
        let is_sound = |(state, found): &(SourceState, Vec<Found>)| {
            found.is_empty()
                || state.postmaster_start == self.postmaster_start
                    && state.chain_version() >= Some(self.from.chain_version)
        };
        for _ in 0..2 {
            let answer = self.source.still_live(&self.deployment, endings).await?;
            if answer.as_ref().is_none_or(is_sound) {
                return Ok(answer);
            }
            // The log can show a commit before the tables do. Taking a snapshot point waits for that.
            self.source.snapshot_point(&self.deployment).await?;
        }
        Err(Error::transient(
            "the source restarted while its tables were being read",
        ))
    }
}
