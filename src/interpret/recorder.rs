//! Collects what one source transaction did to one deployment.

use super::transaction::{DeploymentTransaction, ReloadReason};
use super::version::{Kind, Version, VersionEvent};
use crate::model::{Block, Head, Result};
use crate::spill::Sorter;

pub struct Recorder {
    deployment: i32,
    heads: Option<(Option<Head>, Option<Head>)>,
    revert: Option<(i32, i32)>,
    reload: Option<ReloadReason>,
    store: Sorter<VersionEvent>,
    wrote: bool,
    undid: bool,
    pruned: bool,
}

impl Recorder {
    pub fn new(deployment: i32, store: Sorter<VersionEvent>) -> Self {
        Self {
            deployment,
            heads: None,
            revert: None,
            reload: None,
            store,
            wrote: false,
            undid: false,
            pruned: false,
        }
    }

    pub fn deployment(&self) -> i32 {
        self.deployment
    }

    pub fn head(&mut self, old: Option<Head>, new: Option<Head>) {
        let first = self.heads.take().map_or(old, |(first, _)| first);
        self.heads = Some((first, new));
    }

    pub fn reorg_count(&mut self, old: i32, new: i32) {
        if old != new {
            self.revert = Some((self.revert.map_or(old, |(first, _)| first), new));
        }
    }

    /// A batch inserts superseded versions already closed.
    pub fn insert(&mut self, table: usize, version: Version) -> Result<()> {
        self.wrote = true;
        version
            .events_within(table, Block::MIN, Block::MAX)
            .try_for_each(|event| self.store.push(event))
    }

    /// `old`'s range now ends at `upper`.
    pub fn update(&mut self, table: usize, old: Version, upper: Option<Block>) -> Result<()> {
        match (old.upper, upper) {
            (None, Some(block)) => {
                self.wrote = true;
                let version = Version { upper, ..old };
                self.store.push(VersionEvent {
                    block,
                    table,
                    kind: Kind::Close,
                    version,
                })
            }
            (Some(_), None) => self.undo(table, Kind::Unclose, old),
            (before, after) => {
                if before != after {
                    self.require_reload(ReloadReason::Unexplained(
                        "a closed version's range was changed",
                    ));
                }
                Ok(())
            }
        }
    }

    pub fn delete(&mut self, table: usize, old: Version) -> Result<()> {
        // A revert announces itself first, so any other delete of a closed version is pruning.
        if self.revert.is_none() && old.upper.is_some() {
            self.pruned = true;
            return Ok(());
        }
        self.undo(table, Kind::Unopen, old)
    }

    fn undo(&mut self, table: usize, kind: Kind, version: Version) -> Result<()> {
        self.undid = true;
        self.store.push(VersionEvent {
            block: 0,
            table,
            kind,
            version,
        })
    }

    pub fn require_reload(&mut self, reload: ReloadReason) {
        if self.reload != Some(ReloadReason::Truncated) {
            self.reload = Some(reload);
        }
    }

    pub fn finish(mut self) -> Result<DeploymentTransaction> {
        let advanced = self.heads.as_ref().is_some_and(|(old, new)| old != new);
        if self.revert.is_some() && (self.wrote || self.pruned) {
            self.require_reload(ReloadReason::Unexplained(
                "a revert shared its transaction with other writes",
            ));
        } else if self.revert.is_none() && (self.undid || self.wrote && !advanced) {
            self.require_reload(ReloadReason::Unexplained(
                "entities were changed outside any block",
            ));
        }
        let Self {
            deployment,
            heads,
            revert,
            reload,
            store,
            ..
        } = self;
        Ok(DeploymentTransaction {
            deployment,
            heads,
            revert,
            reload,
            events: store.finish()?,
        })
    }
}
