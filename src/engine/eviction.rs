//! Removes the rows of feeds that have left a target which other feeds still write.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::replica::Replica;
use super::writer::Uncommitted;
use crate::model::Result;
use crate::sink::{Feed, Flush, Load, Sink};

/// For this feed's target. The gate has been asked.
pub async fn evict(replica: &mut Replica, feed: &Arc<Feed>, load: &Load) -> Result<()> {
    while let Some(gone) = replica.streams.take_former_feed(&feed.target) {
        tracing::info!("removing the rows of a former feed from {}", feed.target);
        // A feed that was itself still loading may be younger than the one that evicts it.
        let epoch = load.epoch.max(gone.feed.epoch + 1);
        replica.streams.epoch = replica.streams.epoch.max(epoch);
        replica
            .writer
            .sink
            .evict(feed, &gone.feed.id, &Load { epoch, ..*load })
            .await?;
        replica.writer.changed(Uncommitted::Blocks);
    }
    Ok(())
}

/// They go in one commit, since a foreign key may tie their tables together.
pub async fn evict_former_feeds(replica: &mut Replica) -> Result<()> {
    let evictions = replica.streams.evictions();
    for index in BTreeSet::from_iter(evictions.values()) {
        let binding = replica.streams.running[*index].binding();
        let inputs = replica.gate_inputs().await?;
        replica.require_consent(replica.gate(&inputs).before_eviction(&binding))?;
    }
    if !evictions.is_empty() {
        replica.streams.epoch += 1;
        replica.commit(Flush::Quick).await?;
    }
    let epoch = replica.streams.epoch;
    for (target, index) in evictions {
        let stream = &replica.streams.running[index];
        let (feeds, load) = (
            stream.feeds.sink_feeds(),
            Load {
                epoch,
                ..stream.load()
            },
        );
        if let Some(feed) = feeds.iter().find(|feed| feed.target == target) {
            evict(replica, feed, &load).await?;
        }
    }
    Ok(())
}
