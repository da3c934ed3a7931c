//! Looks at the source, and decides for each track whether it can go on, and by which way.

use super::Engine;
use super::live::Activity;
use crate::checkpoint::Phase;
use crate::interpret::ReloadReason::{self, Unexplained};
use crate::model::{ChainVersion, Position, Result};
use crate::source::SourceState;

const RESTORED: ReloadReason =
    Unexplained("the source is not where it was; it may have been restored");

impl Engine {
    /// Whether a review should not wait for its turn.
    pub fn wants_review(&self) -> bool {
        self.wants_review
    }

    /// Call about once a second. The slot must not advance meanwhile, since a track may take up a
    /// place in the log that [`holds`](Self::holds) does not yet give.
    pub async fn review(&mut self) -> Result<()> {
        self.wants_review = false;
        let mut lost = Vec::new();
        for index in 0..self.tracks.len() {
            let live = &mut self.tracks[index];
            live.trouble = None;
            let state = self.source.state(&live.deployment).await;
            let oddity = match (live.tolerate(state)?, live.track.phase) {
                (None, _) => None,
                (Some(None), Phase::Wait) => {
                    live.wait(format!(
                        "deployment {} was removed; the sink keeps its data",
                        live.deployment.key.hash
                    ));
                    None
                }
                (Some(None), _) => Some(ReloadReason::Removed),
                (Some(Some(state)), phase) => {
                    live.source = Some(state.clone());
                    live.slices.refused = false;
                    match phase {
                        Phase::Wait => self.start_load(index, &state).await.map(|()| None)?,
                        _ => self.review_track(index, &state).await?,
                    }
                }
            };
            lost.extend(oddity.map(|oddity| (index, oddity)));
        }
        if !lost.is_empty() || self.wants_review {
            self.reload(lost).await?;
        }
        self.evict_leftovers().await
    }

    /// Returns why the track must be loaded again, if so.
    async fn review_track(
        &mut self,
        index: usize,
        state: &SourceState,
    ) -> Result<Option<ReloadReason>> {
        let live = &mut self.tracks[index];
        if live.track.position.wal.lsn > state.lsn {
            return Ok(Some(RESTORED));
        }
        // Such a sink may hold writes past its position that the new server never had.
        if state.timeline != live.track.position.server.timeline && !self.output.capabilities.atomic
        {
            return Ok(Some(Unexplained(
                "the source has failed over or been restored",
            )));
        }
        if state.postmaster_start != live.track.position.server.postmaster_start
            && live.is_ahead_of_head()
        {
            return Ok(Some(Unexplained(
                "the source restarted while its tables were being read",
            )));
        }
        if is_behind(state, &live.track.position) {
            // The log can show a commit just before the tables do, which an anchor waits out.
            let anchor = self.source.snapshot_point(&live.deployment).await;
            let behind = live
                .tolerate(anchor)?
                .map(|anchor| is_behind(&anchor.state, &live.track.position));
            return Ok((behind == Some(true)).then_some(RESTORED));
        }
        match live.activity {
            Activity::Idle => self.resume(index, state).await,
            Activity::Following => {
                let position = &live.track.position;
                let unmet = live
                    .expected
                    .filter(|(stamp, _)| position.chain_version() < *stamp);
                match unmet {
                    None => {
                        live.expected = state.chain_version().map(|stamp| (stamp, state.lsn));
                        live.slow_slices = 0;
                    }
                    Some((_, place)) if position.wal.lsn >= place => return Ok(Some(RESTORED)),
                    Some(_) if state.lsn.since(position.wal.lsn) > self.settings.catch_up_bytes => {
                        // What was read so far must be known to be whole before the jump hides a gap.
                        self.flush().await?;
                        self.try_jump(index, state, false).await?;
                    }
                    Some(_) => {}
                }
                Ok(None)
            }
            Activity::Copying(_) | Activity::Jumping { .. } => Ok(None),
        }
    }

    async fn resume(&mut self, index: usize, state: &SourceState) -> Result<Option<ReloadReason>> {
        if let Some(oddity) = self.introduce(index).await? {
            return Ok(Some(oddity));
        }
        // Tapping would mend the publication, and so hide a gap in what was read last. It may also
        // make a slot, which waits for open transactions: ours too, if the sink is on that server.
        self.commit_writes().await?;
        let live = &mut self.tracks[index];
        let coverage = self.source.tap(&live.deployment, &live.tables()).await;
        let Some(coverage) = live.tolerate(coverage)? else {
            return Ok(None);
        };
        let position = &live.track.position;
        if coverage.generation != position.wal.slot_generation {
            return Ok(Some(Unexplained(
                "its replication slot or publication was lost",
            )));
        }
        if coverage.slot_from > position.wal.lsn {
            return Ok(Some(Unexplained(
                "the slot no longer holds the log from the sink's position",
            )));
        }

        let level = state.chain_version() == Some(position.chain_version());
        if level {
            live.trust_source();
        }
        let position = &live.track.position;
        live.covered_from = position.wal.lsn;
        if let Phase::Copy(from) = live.track.phase {
            live.activity = Activity::Copying(self.source.scan(live.scan(from)));
            return Ok(None);
        }
        if live.lacks_blocks()
            && state.reorgs == position.wal.reorgs
            && state.earliest > position.blocks.delivered
        {
            return Ok(Some(Unexplained("pruning has passed the sink's block")));
        }
        if coverage.tables_from > position.wal.lsn {
            let bridged =
                self.try_jump(index, state, true).await? || self.tracks[index].trouble.is_some();
            return Ok(
                (!bridged).then_some(Unexplained("the log missed changes to one of its tables"))
            );
        }
        let far = state.lsn.since(position.wal.lsn) > self.settings.catch_up_bytes;
        live.activity = Activity::Following;
        live.expected = state.chain_version().map(|stamp| (stamp, state.lsn));
        if level || far {
            self.try_jump(index, state, false).await?;
        }
        Ok(None)
    }

    async fn try_jump(
        &mut self,
        index: usize,
        state: &SourceState,
        log_has_gap: bool,
    ) -> Result<bool> {
        let live = &mut self.tracks[index];
        if !live.may_read(state) || live.prefers_log() && !log_has_gap {
            return Ok(false);
        }
        let anchor = match self.source.snapshot_point(&live.deployment).await {
            // The log will do.
            Err(error) if error.is_transient() && !log_has_gap => None,
            anchor => live.tolerate(anchor)?,
        };
        let anchor = anchor.filter(|anchor| live.may_read(&anchor.state));
        Ok(anchor
            .map(|anchor| live.jump(anchor, log_has_gap))
            .is_some())
    }

    /// Prepares a stored track's feeds in the sink, and finds those whose targets were replaced.
    async fn introduce(&mut self, index: usize) -> Result<Option<ReloadReason>> {
        if self.tracks[index].introduced {
            return Ok(None);
        }
        if !self.tracks[index].track.serves() {
            self.commit_writes().await?;
        }
        let (live, sink) = (&mut self.tracks[index], &mut self.output.sink);
        let (load, serves) = (live.load(), live.track.serves());
        for (route, state) in live.routes.iter().zip(&mut live.track.feeds) {
            if sink.prepare(&route.feed).await? != state.incarnation {
                tracing::warn!("{} was dropped or replaced", state.target);
                state.condemn();
                self.wants_review = true;
            } else if !serves && !sink.begin_load(&route.feed, &load, true).await? {
                return Ok(Some(Unexplained("the sink cannot resume its load")));
            }
        }
        live.introduced = true;
        Ok(None)
    }
}

fn is_behind(state: &SourceState, position: &Position) -> bool {
    let furthest = ChainVersion {
        block: position.wal.head.block.max(position.blocks.delivered),
        ..position.chain_version()
    };
    state.chain_version() < Some(furthest)
        || state.chain_version() == Some(position.chain_version())
            && state.head.as_ref() != Some(&position.wal.head)
}
