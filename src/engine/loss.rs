//! What a load would lose: history that the source has pruned, and fields that a new version lacks.

use super::Engine;
use crate::checkpoint::RetiredFeed;
use crate::model::{Block, Error, Result};
use crate::plan::FeedMapping;
use crate::sink::Keep;
use crate::source::SourceState;

const ACCEPT: &str = "run once with --accept-loss";

impl Engine {
    /// The history that the sink has of this route's feed.
    fn earlier_history(&self, route: &FeedMapping) -> Option<RetiredFeed> {
        let earlier = self
            .earlier(&route.feed.id)
            .filter(|_| route.feed.history && !route.immutable)?;
        (earlier.exact_at.is_some() && earlier.feed.history_from.is_some()).then_some(earlier)
    }

    /// The first block of history that the sink would lack after this track's load, which cannot
    /// read versions that closed at or below `pruned`.
    fn first_lost_block(&self, index: usize, route: &FeedMapping, pruned: Block) -> Option<Block> {
        let (live, earlier) = (&self.tracks[index], self.earlier_history(route)?);
        let complete_to = match earlier.exact_at? {
            // Another deployment's vids mean other rows, so none of its history can stay.
            _ if earlier.deployment != live.track.deployment => earlier.feed.history_from?,
            at if at.reorgs == live.track.position.wal.reorgs => at.block,
            // The sink's last blocks may be from a fork that is gone.
            at => at.block - live.source.as_ref().map_or(0, SourceState::reorg_reach),
        };
        (pruned > complete_to).then_some(complete_to + 1)
    }

    pub(super) fn refuse_lost_history(&self, index: usize, pruned: Option<Block>) -> Result<()> {
        let (live, Some(pruned)) = (
            &self.tracks[index],
            pruned.filter(|_| !self.settings.accept_loss),
        ) else {
            return Ok(());
        };
        for route in &live.routes {
            let mut replaced = self
                .leftovers(&route.feed.target)
                .map(|(_, old)| old.feed.history_from);
            if !route.immutable && replaced.any(|from| from.is_some_and(|from| from < pruned)) {
                let cause = format!(
                    "{}: the edit would remove history from {} that the source has pruned, up to block {pruned}",
                    live.track.key.subgraph, route.feed.target
                );
                let remedy = format!("undo the edit, use a new table or topic, or {ACCEPT}");
                return Err(Error::definite(cause).remedy(remedy));
            }
            if let Some(first) = self.first_lost_block(index, route, pruned) {
                return Err(Error::definite(format!(
                    "{}: the history in {} would have a gap: deployment {} has pruned blocks {first} to {pruned}",
                    live.track.key.subgraph, route.feed.target, live.deployment.key.hash
                ))
                .remedy(format!("send the history to a new table or topic, or {ACCEPT} to go on without those blocks")));
            }
        }
        Ok(())
    }

    /// Which of the sink's rows outlive the load, and from which block its history is then complete.
    pub(super) fn kept_history(
        &self,
        index: usize,
        route: &FeedMapping,
        pruned: Option<Block>,
    ) -> (Keep, Option<Block>) {
        let live = &self.tracks[index];
        let Some(pruned) = pruned.filter(|_| route.feed.history && !route.immutable) else {
            return (Keep::Nothing, route.feed.history.then_some(0));
        };
        let earlier = self
            .earlier_history(route)
            .filter(|old| old.deployment == live.track.deployment);
        // Rows that no checkpoint explains were adopted, or outlived theirs, and may be the only copy.
        let unexplained = self.earlier(&route.feed.id).is_none_or(|old| {
            old.feed.history_from.is_none() && old.deployment == live.track.deployment
        });
        let keep = match (&earlier, route.range_column) {
            (_, Some(column)) if earlier.is_some() || unexplained => Keep::ClosedBy {
                column,
                block: pruned,
            },
            (Some(_), _) => Keep::Everything,
            (None, _) => Keep::Nothing,
        };
        let unbroken = earlier.filter(|_| self.first_lost_block(index, route, pruned).is_none());
        let from = unbroken.and_then(|old| old.feed.history_from).unwrap_or_else(|| {
            tracing::warn!(
                "{}: the source has pruned older versions, so the history in {} begins at block {pruned}",
                live.track.key.subgraph,
                route.feed.target
            );
            pruned
        });
        (keep, Some(from))
    }

    pub(super) fn refuse_lost_fields(&self, index: usize) -> Result<()> {
        let new = &self.tracks[index];
        let old = self.serving(&new.track.key).map(|old| &self.tracks[old]);
        let Some(old) = old.filter(|_| !self.settings.accept_loss) else {
            return Ok(());
        };
        for before in &old.routes {
            let after = new
                .routes
                .iter()
                .find(|after| after.feed.id == before.feed.id);
            let has = after.and_then(|after| new.deployment.tables.get(after.table));
            let (Some(had), Some(has)) = (old.deployment.tables.get(before.table), has) else {
                continue;
            };
            let lost = had.columns.iter().find(|field| {
                before.feed.shape.position(&field.name).is_some()
                    && !has.columns.iter().any(|kept| kept.name == field.name)
            });
            if let Some(field) = lost {
                return Err(Error::definite(format!(
                    "{}: the new version {} has no field `{}.{}`, whose values {} holds",
                    new.track.key.subgraph, new.deployment.key.hash, had.name, field.name, before.feed.target
                ))
                .remedy(format!(
                    "pin deployment {} in the pipeline, select the remaining fields in a transform, or {ACCEPT}",
                    old.deployment.key.hash
                )));
            }
        }
        Ok(())
    }
}
