//! The one policy for transient errors: retry for ever, with pauses that double up to a limit.

use std::time::{Duration, Instant};

use crate::model::Error;

const FIRST: Duration = Duration::from_millis(100);
const LONGEST: Duration = Duration::from_secs(5);
/// A peer's own request for a pause is honoured up to here.
const LONGEST_ASKED: Duration = Duration::from_secs(3600);
/// An error that keeps recurring is logged this often.
const REMINDER: Duration = Duration::from_secs(60);

#[derive(Debug, Default)]
pub struct Backoff {
    pause: Duration,
    logged: Option<(String, Instant)>,
}

impl Backoff {
    /// Logs the error unless it has just been, and returns how long to wait before trying again.
    pub fn after(&mut self, error: &Error) -> Duration {
        let repeated = self
            .logged
            .as_ref()
            .is_some_and(|(last, at)| *last == error.message && at.elapsed() < REMINDER);
        if !repeated {
            let remedy = error
                .remedy
                .as_ref()
                .map(|remedy| format!(" (if it lasts, {remedy})"));
            tracing::warn!("{}; retrying{}", error.message, remedy.unwrap_or_default());
            self.logged = Some((error.message.clone(), Instant::now()));
        }
        self.pause = (self.pause * 2).clamp(FIRST, LONGEST);
        self.pause
            .max(error.retry_after.unwrap_or_default().min(LONGEST_ASKED))
    }

    /// Returns whether there had been errors.
    pub fn reset(&mut self) -> bool {
        std::mem::take(self).logged.is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_double_up_to_a_limit_unless_the_peer_asks_for_more() {
        let (mut backoff, mut error) = (Backoff::default(), Error::transient("away"));
        let pauses = Vec::from_iter((0..20).map(|_| backoff.after(&error)));
        assert_eq!(
            [pauses[0], pauses[2], pauses[19]],
            [FIRST, 4 * FIRST, LONGEST]
        );
        error.retry_after = Some(Duration::from_secs(90));
        assert_eq!(backoff.after(&error), Duration::from_secs(90));
    }
}
