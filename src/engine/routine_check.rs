//! A tick's questions to the source, asked while blocks go on, so that none waits for a round trip.
//!
//! The answers are older than the streams by then. So they are compared with the positions that the
//! streams had when they were asked, and the log that has continued those since vouches for the rest.
//! They can only show that all is well. Anything else is left to `check`, which asks again.

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join};

use super::continuity;
use super::coverage::{self, Verify};
use super::follower::{Follower, Lag};
use super::noted_heads::needs_notes;
use super::replica::Replica;
use super::stream::SubgraphStream;
use crate::checkpoint::Phase;
use crate::model::Lsn;
use crate::source::SourceState;

pub struct RoutineCheck {
    /// How many full checks had been made. Only those resume a stream, or start one.
    checks: u64,
    /// For each stream, the source's state and how far its log is verified. `None` if anything is amiss.
    answers: Option<Vec<(SourceState, Lsn)>>,
}

fn follower_of(stream: &SubgraphStream) -> Option<&Follower> {
    let follower = stream.state.follower();
    follower.filter(|follower| stream.serves() && follower.follows_wal())
}

impl RoutineCheck {
    /// `None` unless every stream serves readers from the log.
    pub(super) fn begin(replica: &Replica) -> Option<BoxFuture<'static, Self>> {
        let capabilities = replica.writer.capabilities();
        let (mut asked, mut spans) = (Vec::new(), Vec::new());
        for stream in &replica.streams.running {
            // Where the source keeps the checkpoint, the tick notes the head right before storing it.
            let notes = capabilities.atomic && needs_notes(stream, capabilities);
            let position = follower_of(stream)?.position.clone();
            asked.push((stream.feeds.deployment.clone(), position, notes));
            spans.extend(coverage::unverified(stream, Verify::All));
        }
        let (source, checks) = (replica.source.clone(), replica.checks);
        let noted_heads = replica.noted_heads.clone();
        let ask = async move {
            let deployments = Vec::from_iter(asked.iter().map(|(deployment, ..)| &**deployment));
            let (states, covered) = join(source.states(&deployments), source.covers(&spans)).await;
            let is_covered = covered.iter().all(|answer| *answer == Ok(true));
            let answers = states
                .into_iter()
                .zip(&asked)
                .map(|(state, (_, position, _))| {
                    let state = state.ok()??;
                    let lost =
                        continuity::check_server(Phase::Serve, position, &state, capabilities);
                    let holds = lost.is_none() && !continuity::is_behind(&state, position);
                    (is_covered && holds).then_some((state, position.wal.lsn))
                });
            let answers: Option<Vec<_>> = answers.collect();
            let seen = (asked.iter().zip(answers.iter().flatten()))
                .filter_map(|((it, _, notes), (state, _))| notes.then_some((&**it, state)));
            noted_heads.update(seen.collect(), &*source).await;
            Self { checks, answers }
        };
        Some(ask.boxed())
    }

    /// Returns whether it stands in for a full check.
    pub(super) fn finish(self, replica: &mut Replica) -> bool {
        let streams = &mut replica.streams.running;
        let is_current = self.checks == replica.checks
            && !replica.due.check
            && streams.iter().all(|stream| follower_of(stream).is_some());
        let Some(answers) = self.answers.filter(|_| is_current) else {
            return false;
        };
        streams
            .iter_mut()
            .zip(answers)
            .all(|(stream, (state, lsn))| {
                stream.observe(Some(&state));
                stream.state.follower_mut().is_some_and(|follower| {
                    follower.mark_idle_log_verified(lsn);
                    let lag = follower.check_lag(&state, replica.settings.catch_up_bytes);
                    matches!(lag, Lag::Small)
                })
            })
    }
}
