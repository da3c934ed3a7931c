//! Turns sorted events into entity changes.

use super::version::{Kind, Version, VersionEvent};
use crate::model::{Block, Result};

/// Has a `before`, an `after`, or both.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct EntityChange {
    pub before: Option<Version>,
    pub after: Option<Version>,
}

/// Groups events by entity and block.
pub struct EntityDeltas<I> {
    events: I,
    held: Block,
    group: Vec<VersionEvent>,
    ahead: Option<VersionEvent>,
}

/// What one block, or one revert, did to one entity.
pub struct EntityDelta<'a> {
    pub block: Block,
    pub table: usize,
    events: &'a [VersionEvent],
}

impl<I: Iterator<Item = Result<VersionEvent>>> EntityDeltas<I> {
    /// The deltas for a reader that holds block `held`: it needs only later blocks, and a revert can
    /// undo only what it has seen.
    pub fn new(events: I, held: Block) -> Self {
        Self {
            events,
            held,
            group: Vec::new(),
            ahead: None,
        }
    }

    fn next_event(&mut self) -> Result<Option<VersionEvent>> {
        for event in self.events.by_ref() {
            let mut event = event?;
            let matters = match event.kind {
                Kind::Open | Kind::Close => event.block > self.held,
                Kind::Unopen => {
                    event.version = event.version.as_of(self.held);
                    event.version.lower <= self.held
                }
                Kind::Unclose => event.version.upper.is_some_and(|upper| upper <= self.held),
            };
            if matters {
                return Ok(Some(event));
            }
        }
        Ok(None)
    }

    pub fn next_delta(&mut self) -> Result<Option<EntityDelta<'_>>> {
        let first = match self.ahead.take() {
            None => self.next_event()?,
            ahead => ahead,
        };
        let Some(first) = first else { return Ok(None) };
        let (block, table) = (first.block, first.table);
        // An undone version that had closed changes only history. As a delta of its own, it keeps
        // deltas small when a rewind undoes the whole past of a busy entity.
        let alone = first.kind == Kind::Unopen && first.version.upper.is_some();
        self.group.clear();
        self.group.push(first);
        while !alone && let Some(event) = self.next_event()? {
            if self.group[0].cmp_delta(&event).is_ne() {
                self.ahead = Some(event);
                break;
            }
            self.group.push(event);
        }
        Ok(Some(EntityDelta {
            block,
            table,
            events: &self.group,
        }))
    }
}

impl EntityDelta<'_> {
    /// The change to the entity's latest version. Of several live versions, the newest counts.
    pub fn latest(&self) -> Option<EntityChange> {
        let newest = |role: fn(&VersionEvent) -> bool| {
            self.events
                .iter()
                .rfind(|event| role(event))
                .map(VersionEvent::live)
        };
        let (before, after) = (
            newest(VersionEvent::ends_a_live_version),
            newest(VersionEvent::starts_a_live_version),
        );
        (before.is_some() || after.is_some()).then_some(EntityChange { before, after })
    }

    /// The version that ends, if none takes its place.
    pub fn removed(&self) -> Option<&Version> {
        if self.events.iter().any(VersionEvent::starts_a_live_version) {
            return None;
        }
        let ended = self
            .events
            .iter()
            .rfind(|event| event.ends_a_live_version());
        ended.map(|event| &event.version)
    }

    /// The changes to the entity's versions, each a row of its own.
    pub fn history(&self) -> impl Iterator<Item = EntityChange> {
        self.events.iter().map(|event| {
            let version = Some(event.version.clone());
            match event.kind {
                Kind::Open => EntityChange {
                    before: None,
                    after: version,
                },
                Kind::Close => EntityChange {
                    before: Some(event.live()),
                    after: version,
                },
                Kind::Unopen => EntityChange {
                    before: version,
                    after: None,
                },
                Kind::Unclose => EntityChange {
                    before: version,
                    after: Some(event.live()),
                },
            }
        })
    }

    /// An entity of which several versions were live at once, which graph-node should not allow.
    pub fn doubled(&self) -> Option<&Version> {
        let twice =
            |role: fn(&VersionEvent) -> bool| self.events.iter().filter(|event| role(event)).nth(1);
        let event =
            twice(VersionEvent::ends_a_live_version).or(twice(VersionEvent::starts_a_live_version));
        event.map(|event| &event.version)
    }
}
