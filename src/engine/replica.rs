//! A destination's streams with their source and their sink, and the steps that involve all three.

use std::sync::Arc;

use futures_util::future::join;

use super::consent::Loss;
use super::coverage::{self, Verify};
use super::loss::{Gate, SourceStates, former_feeds};
use super::noted_heads::{NotedHeads, needs_notes};
use super::reconcile::Invalid;
use super::settings::Settings;
use super::streams::{StreamSet, former_states};
use super::writer::{SinkWriter, Uncommitted};
use crate::checkpoint::Checkpoint;
use crate::model::Result;
use crate::sink::{Flush, Sink};
use crate::source::{HeadLog, Source};

pub struct Replica {
    pub source: Arc<dyn Source>,
    pub writer: SinkWriter,
    pub streams: StreamSet,
    pub settings: Settings,
    pub due: Due,
    /// How many full checks of the source have begun.
    pub checks: u64,
    /// All that the gate found when it refused, accepted or not.
    pub losses: Vec<Loss>,
    pub reverts: u64,
    /// Open while some stream searches it.
    pub head_log: Option<HeadLog>,
    pub noted_heads: NotedHeads,
}

/// What a [`Gate`] borrows, apart from the plan.
pub struct GateInputs {
    checkpoint: Checkpoint,
    former: SourceStates,
}

/// What the engine's next piece of work includes.
#[derive(Clone, Copy, Default)]
pub struct Due {
    /// A full check of the source, at its start.
    pub check: bool,
    /// A durable commit and a probe of the sink.
    pub tick: bool,
}

impl Due {
    pub fn is_any(self) -> bool {
        self.check || self.tick
    }
}

impl Replica {
    pub fn check_soon(&mut self) {
        self.due.check = true;
    }

    /// Takes up the streams that the sink has stored, and loads again what the queries' state lacks.
    pub async fn resume(&mut self, claimed: &Checkpoint) -> Result<()> {
        self.writer.sink.read_receipt().await?;
        self.writer.sink.set_plan(&self.streams.plan)?;
        let mut invalid = Vec::new();
        for (index, feed) in self.writer.sink.query_loads().lost_feeds() {
            if !feed.is_input() {
                let target = &feed.target;
                tracing::info!(
                    "{target}: building its state again, since --state-dir does not have it"
                );
            }
            invalid.push((index, Invalid::Feed(feed.id.clone())));
        }
        self.reconcile_with(claimed, &invalid).await?;
        // The new `state_token` must be durable before any result is sent.
        if self.writer.sink.has_queries() && !self.writer.capabilities().atomic {
            self.commit(Flush::Final).await?;
        }
        Ok(())
    }

    /// Writes all changes so far, and makes sure that the log which was read carried all of the tables.
    async fn flush(&mut self, verify: Verify) -> Result<()> {
        let verified = coverage::verify(&*self.source, &mut self.streams.running, verify);
        let (verified, written) = join(verified, self.writer.write_batches()).await;
        written.and(verified)?;
        self.writer.write_results().await
    }

    pub async fn commit(&mut self, flush: Flush) -> Result<()> {
        let verify = match flush {
            Flush::Quick => Verify::Changed,
            Flush::Durable | Flush::Final => Verify::All,
        };
        self.commit_verified(flush, verify).await
    }

    pub async fn commit_verified(&mut self, flush: Flush, verify: Verify) -> Result<()> {
        self.flush(verify).await?;
        if flush == Flush::Final {
            self.noted_heads.forget();
            self.note_heads().await;
        }
        self.commit_flushed(flush).await
    }

    /// At a tick or a stop, before its commit. A copy of the source that has a checkpoint from then
    /// has the notes too.
    pub async fn note_heads(&mut self) {
        let capabilities = self.writer.capabilities();
        let streams = (self.streams.running.iter())
            .filter(|stream| stream.source_error.is_none() && needs_notes(stream, capabilities));
        let seen = streams.filter_map(|it| Some((&*it.feeds.deployment, it.observed.as_ref()?)));
        self.noted_heads.update(seen.collect(), &*self.source).await;
    }

    async fn commit_flushed(&mut self, flush: Flush) -> Result<()> {
        self.writer.commit(self.streams.checkpoint(), flush).await?;
        let mut followers = self
            .streams
            .running
            .iter()
            .filter_map(|s| s.state.follower());
        if followers.any(|follower| follower.unverified().is_some()) {
            self.writer.changed(Uncommitted::Lsn);
        }
        for stream in self
            .streams
            .running
            .iter_mut()
            .filter(|stream| stream.serves())
        {
            stream.committed_block = stream
                .state
                .position()
                .map(|position| position.blocks.delivered);
        }
        Ok(())
    }

    /// Some of a sink's steps must not find writes uncommitted. Neither may tapping: it would mend
    /// the publication and so hide a gap in the log that they came from, and a new slot waits for
    /// all open transactions, which are ours too if the sink is on that server.
    pub async fn commit_writes(&mut self) -> Result<()> {
        self.flush(Verify::All).await?;
        match self.writer.uncommitted > Uncommitted::Lsn {
            true => self.commit_flushed(Flush::Quick).await,
            false => Ok(()),
        }
    }

    pub async fn reconcile(&mut self, invalid: &[(usize, Invalid)]) -> Result<()> {
        self.flush(Verify::All).await?;
        self.reconcile_with(&self.streams.checkpoint(), invalid)
            .await
    }

    async fn reconcile_with(
        &mut self,
        stored: &Checkpoint,
        invalid: &[(usize, Invalid)],
    ) -> Result<()> {
        for feed in self
            .streams
            .reconcile(stored, invalid, self.writer.capabilities())
        {
            self.writer.sink.abandon_load(&feed).await?;
        }
        let now = self.streams.checkpoint();
        if (&now.streams, &now.retired) != (&stored.streams, &stored.retired) {
            self.writer.changed(Uncommitted::Blocks);
        }
        self.check_soon();
        Ok(())
    }

    pub async fn gate_inputs(&mut self) -> Result<GateInputs> {
        let (checkpoint, plan) = (self.streams.checkpoint(), &self.streams.plan);
        let former = former_feeds(&checkpoint.retired, plan);
        let leaving = former.filter(|old| plan.has_target(&old.feed.target));
        let deployments = leaving.map(|old| &old.deployment).collect();
        let former = former_states(&*self.source, deployments).await?;
        Ok(GateInputs { checkpoint, former })
    }

    pub fn gate<'a>(&'a self, inputs: &'a GateInputs) -> Gate<'a> {
        Gate {
            checkpoint: &inputs.checkpoint,
            plan: &self.streams.plan,
            capabilities: self.writer.capabilities(),
            former: &inputs.former,
        }
    }

    /// Fails unless the user has accepted all that the gate found.
    pub fn require_consent(&mut self, losses: Vec<Loss>) -> Result<()> {
        let checked = self.settings.consent.check(&losses);
        checked.inspect_err(|_| self.losses = losses)
    }
}
