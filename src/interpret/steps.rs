//! Turns sorted marks into entity changes.

use super::{Kind, Version, VersionEvent};
use crate::model::{Block, Result};

/// Has a `before`, an `after`, or both.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct EntityChange {
    pub before: Option<Version>,
    pub after: Option<Version>,
}

/// Groups marks by entity and block.
pub struct EntityDeltas<I> {
    marks: I,
    held: Block,
    step: Vec<VersionEvent>,
    ahead: Option<VersionEvent>,
}

/// What one block, or one revert, did to one entity.
pub struct EntityDelta<'a> {
    pub block: Block,
    pub table: usize,
    marks: &'a [VersionEvent],
}

impl<I: Iterator<Item = Result<VersionEvent>>> EntityDeltas<I> {
    /// The steps for a reader that holds block `held`: it needs only later blocks, and a revert can
    /// undo only what it has seen.
    pub fn new(marks: I, held: Block) -> Self {
        Self {
            marks,
            held,
            step: Vec::new(),
            ahead: None,
        }
    }

    fn next_mark(&mut self) -> Result<Option<VersionEvent>> {
        for mark in self.marks.by_ref() {
            let mut mark = mark?;
            let matters = match mark.kind {
                Kind::Open | Kind::Close => mark.block > self.held,
                Kind::Unopen => {
                    mark.version = mark.version.as_of(self.held);
                    mark.version.lower <= self.held
                }
                Kind::Unclose => mark.version.upper.is_some_and(|upper| upper <= self.held),
            };
            if matters {
                return Ok(Some(mark));
            }
        }
        Ok(None)
    }

    pub fn next_delta(&mut self) -> Result<Option<EntityDelta<'_>>> {
        let first = match self.ahead.take() {
            None => self.next_mark()?,
            ahead => ahead,
        };
        let Some(first) = first else { return Ok(None) };
        let (block, table) = (first.block, first.table);
        // An undone version that had closed changes only history. As a step of its own, it keeps
        // steps small when a rewind undoes the whole past of a busy entity.
        let alone = first.kind == Kind::Unopen && first.version.upper.is_some();
        self.step.clear();
        self.step.push(first);
        while !alone && let Some(mark) = self.next_mark()? {
            if self.step[0].cmp_step(&mark).is_ne() {
                self.ahead = Some(mark);
                break;
            }
            self.step.push(mark);
        }
        Ok(Some(EntityDelta {
            block,
            table,
            marks: &self.step,
        }))
    }
}

impl VersionEvent {
    fn live(&self) -> Version {
        Version {
            upper: None,
            ..self.version.clone()
        }
    }

    fn ends_a_live_version(&self) -> bool {
        self.kind == Kind::Close || self.kind == Kind::Unopen && self.version.upper.is_none()
    }

    fn starts_a_live_version(&self) -> bool {
        matches!(self.kind, Kind::Open | Kind::Unclose)
    }
}

impl EntityDelta<'_> {
    /// The change to the entity's latest version. Of several live versions, the newest counts.
    pub fn latest(&self) -> Option<EntityChange> {
        let newest = |role: fn(&VersionEvent) -> bool| {
            self.marks.iter().rfind(|m| role(m)).map(VersionEvent::live)
        };
        let (before, after) = (
            newest(VersionEvent::ends_a_live_version),
            newest(VersionEvent::starts_a_live_version),
        );
        (before.is_some() || after.is_some()).then_some(EntityChange { before, after })
    }

    /// The version that ends, if none takes its place.
    pub fn removed(&self) -> Option<&Version> {
        if self.marks.iter().any(VersionEvent::starts_a_live_version) {
            return None;
        }
        let ended = self.marks.iter().rfind(|mark| mark.ends_a_live_version());
        ended.map(|mark| &mark.version)
    }

    /// The changes to the entity's versions, each a row of its own.
    pub fn history(&self) -> impl Iterator<Item = EntityChange> {
        self.marks.iter().map(|mark| {
            let marked = Some(mark.version.clone());
            match mark.kind {
                Kind::Open => EntityChange {
                    before: None,
                    after: marked,
                },
                Kind::Close => EntityChange {
                    before: Some(mark.live()),
                    after: marked,
                },
                Kind::Unopen => EntityChange {
                    before: marked,
                    after: None,
                },
                Kind::Unclose => EntityChange {
                    before: marked,
                    after: Some(mark.live()),
                },
            }
        })
    }

    /// An entity of which several versions were live at once, which graph-node should not allow.
    pub fn doubled(&self) -> Option<&Version> {
        let twice = |role: fn(&VersionEvent) -> bool| self.marks.iter().filter(|m| role(m)).nth(1);
        let mark =
            twice(VersionEvent::ends_a_live_version).or(twice(VersionEvent::starts_a_live_version));
        mark.map(|mark| &mark.version)
    }
}
