//! What a source transaction did, and what that means to a reader at some position.
//!
//! Every change of the head names the head that it started from. Requiring that to be the reader's
//! own catches any gap in the log, whatever made it: a restore, a failover, or a lost commit.

use super::version::VersionEvent;
use crate::model::{Head, Lsn, Position, Xid};
use crate::spill::Sorted;

pub struct Transaction {
    /// Where its commit record starts.
    pub commit: Lsn,
    /// Where its commit record ends.
    pub end: Lsn,
    pub xid: Xid,
    pub unix_millis: i64,
    pub deployments: Vec<DeploymentTransaction>,
}

impl Transaction {
    pub fn size(&self) -> usize {
        size_of::<Self>()
            + self
                .deployments
                .iter()
                .map(|part| size_of::<DeploymentTransaction>() + part.events.size())
                .sum::<usize>()
    }
}

/// A transaction's effect on one deployment.
pub struct DeploymentTransaction {
    pub deployment: i32,
    /// The head before and after, if it was written. A head is `None` before the first block.
    pub heads: Option<(Option<Head>, Option<Head>)>,
    /// `reorg_count` before and after, if this is a revert. A lower head is no sign of one, since a
    /// rewind may move the head forward.
    pub revert: Option<(i32, i32)>,
    pub reload: Option<ReloadReason>,
    pub events: Sorted<VersionEvent>,
}

/// Something whose effect the log does not spell out, so that only a reload can be exact.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ReloadReason {
    Truncated,
    Removed,
    Unexplained(&'static str),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum HeadMove {
    /// Nothing that the reader lacks.
    Nothing,
    Forward(Head),
    Revert {
        to: Head,
        reorgs: i32,
    },
    /// The reader cannot follow.
    Lost(ReloadReason),
}

impl DeploymentTransaction {
    pub fn head_move(&self, position: &Position) -> HeadMove {
        let gap = HeadMove::Lost(ReloadReason::Unexplained(
            "the log does not continue from the sink's block; the source may have been restored",
        ));
        let here = Some(&position.wal.head);
        let (old, new) = match &self.heads {
            Some((old, new)) => (old.as_ref(), new.as_ref()),
            None => (here, here),
        };
        let block = |head: Option<&Head>| head.map(|head| head.block);
        let repeats = position.wal.overlaps && old != new && block(new) <= block(here);
        match (self.revert, self.reload, new) {
            (None, _, Some(_)) if repeats => HeadMove::Nothing,
            (_, Some(reload), _) => HeadMove::Lost(reload),
            (None, None, _) if old == new => HeadMove::Nothing,
            (None, None, Some(new)) if old == here && new.block > position.wal.head.block => {
                HeadMove::Forward(new.clone())
            }
            (Some((before, reorgs)), None, Some(new))
                if old == here && before == position.wal.reorgs =>
            {
                HeadMove::Revert {
                    to: new.clone(),
                    reorgs,
                }
            }
            _ => gap,
        }
    }
}
