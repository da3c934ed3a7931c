//! Decides what a transaction means to a reader at some position.
//!
//! Every head move names the head that it started from. Requiring that to be the reader's own
//! catches any gap in the log, whatever made it: a restore, a failover, or a lost commit.

use super::{DeploymentTransaction, ReloadReason};
use crate::model::{Head, Position};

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
