//! Refuses to join another pipeline in a log under keys that it may write too: the delete of one's row
//! would take the other's with it.

use std::ops::ControlFlow;
use std::sync::Arc;

use super::encoder::text_in;
use super::record_log::RecordLog;
use crate::checkpoint::Incarnation;
use crate::model::{CHAIN_COLUMN, Error, Result};
use crate::sink::Feed;

/// Whether another pipeline could write the feed's keys.
pub fn is_at_risk(feed: &Feed) -> bool {
    !feed.shape.key_when(true).contains(&feed.shape.gid())
}

pub fn has_chain_in_key(feed: &Feed) -> bool {
    let chain = feed.shape.position(CHAIN_COLUMN);
    chain.is_some_and(|chain| feed.shape.key.contains(&chain))
}

pub fn refusal(feed: &Feed) -> Error {
    let cause = format!(
        "another pipeline writes to `{}`, and could write the same keys",
        feed.target
    );
    Error::definite(cause).remedy(
        "add `_gs_gid` to the `primary_key`, or write somewhere else; if that pipeline is gone, run once with --adopt",
    )
}

pub(super) fn check(log: &dyn RecordLog, feeds: &[Arc<Feed>]) -> Result<()> {
    let at_risk = Vec::from_iter(feeds.iter().filter(|feed| is_at_risk(feed)));
    if at_risk.is_empty() {
        return Ok(());
    }
    let checkpoint = log.checkpoint()?.unwrap_or_default();
    for feed in at_risk {
        let known = (checkpoint.prepared_feeds()).filter(|known| known.id == feed.id);
        let loaded = known.last().map(|known| &known.incarnation);
        let joins = (checkpoint.prepared_feeds()).all(|known| known.target != feed.target);
        if log.is_claimed(feed, loaded)? || joins && could_collide(log, feed, feeds)? {
            return Err(refusal(feed));
        }
    }
    Ok(())
}

fn could_collide(log: &dyn RecordLog, feed: &Feed, ours: &[Arc<Feed>]) -> Result<bool> {
    let Some(format) = log.format(feed, &Incarnation::default())? else {
        return Ok(false);
    };
    let (by_chain, mut collides) = (has_chain_in_key(feed), false);
    log.scan(&feed.target, &mut |record| {
        // This pipeline has lost its checkpoint, and is not new here.
        if ours.iter().any(|feed| record.feed() == Some(&feed.id.0)) {
            collides = false;
            return Ok(ControlFlow::Break(()));
        }
        if let (Some(_), Some(value), false) = (record.feed(), record.live_value(), collides) {
            let chain = text_in(&format.flat_row_in(value)?.0, CHAIN_COLUMN);
            collides = !by_chain || chain.as_ref() == Some(&feed.deployment.network);
        }
        Ok(ControlFlow::Continue(()))
    })?;
    Ok(collides)
}
