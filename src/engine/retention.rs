//! How much of the log the slot must keep for a pipeline's destinations.
//!
//! The slot follows the slowest destination. One that holds more than the limit and is not catching
//! up becomes overdue, and its log is released once the loss gate has allowed that. One that has
//! stopped with an error counts as silent. Where all have, the process ends long before that, so a
//! failed start releases nothing.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::event::Retain;
use crate::model::Lsn;

/// How long a destination may make no progress before it counts as blocked: while it fails, while it
/// is merely silent, and while it loads, where building a key takes one long statement.
const FAILING: Duration = Duration::from_secs(10);
const SILENT: Duration = Duration::from_secs(300);
const LOADING: Duration = Duration::from_secs(3600);
/// A destination that streams is overdue once it has fallen back by this many times the limit.
const TOO_SLOW: u64 = 4;

pub struct WalRetention {
    holders: Vec<Holder>,
    limit: u64,
}

/// One destination.
struct Holder {
    retain: Retain,
    health: Health,
    /// Per shard, the least that it has been behind since it last loaded.
    closest: BTreeMap<String, u64>,
    /// The shards in which it is overdue, each with whether the gate has allowed the release.
    overdue: BTreeMap<String, bool>,
}

#[derive(Clone, Copy)]
enum Health {
    Working {
        since: Instant,
        loading: bool,
    },
    Failing {
        since: Instant,
    },
    Stopped {
        since: Instant,
    },
    /// It has delivered all that `--once` asks for.
    Done,
}

impl WalRetention {
    pub fn new(destinations: usize, limit: u64, now: Instant) -> Self {
        let holder = |_| Holder {
            retain: Retain::All,
            health: Health::Working {
                since: now,
                loading: false,
            },
            closest: BTreeMap::new(),
            overdue: BTreeMap::new(),
        };
        Self {
            holders: (0..destinations).map(holder).collect(),
            limit,
        }
    }

    pub fn retain(&mut self, destination: usize, retain: Retain) {
        self.holders[destination].retain = retain;
    }

    /// The destination has committed something new. While it is `loading` the tables, for a load or a
    /// backlog, its place in the log stands still by design.
    pub fn progressed(&mut self, destination: usize, loading: bool, now: Instant) {
        let holder = &mut self.holders[destination];
        if matches!(holder.health, Health::Working { loading: true, .. }) {
            holder.closest.clear();
        }
        holder.health = Health::Working {
            since: now,
            loading,
        };
    }

    pub fn failed(&mut self, destination: usize, now: Instant) {
        let health = &mut self.holders[destination].health;
        if let Health::Working { .. } = health {
            *health = Health::Failing { since: now };
        }
    }

    pub fn stopped(&mut self, destination: usize, now: Instant) {
        self.holders[destination].health = Health::Stopped { since: now };
    }

    pub fn done(&mut self, destination: usize) {
        self.holders[destination].health = Health::Done;
    }

    /// Whether the destination's log would be released, if the gate allowed it.
    pub fn awaits_release(&self, destination: usize) -> bool {
        self.holders[destination]
            .overdue
            .values()
            .any(|allowed| !allowed)
    }

    pub fn allow_release(&mut self, destination: usize) {
        let overdue = self.holders[destination].overdue.values_mut();
        overdue.for_each(|allowed| *allowed = true);
    }

    /// How far the shard's slot, now at `confirmed`, may advance in a log that ends at `end`.
    pub fn floor(&mut self, shard: &str, confirmed: Lsn, end: Lsn, now: Instant) -> Lsn {
        let needed = self.holders.iter_mut().filter_map(|holder| {
            let wanted = match &holder.retain {
                Retain::All => confirmed,
                Retain::From(places) => places.get(shard).copied().unwrap_or(end),
            };
            let from = wanted.max(confirmed);
            let behind = end.since(from);
            let closest = holder.closest.entry(shard.into()).or_insert(behind);
            *closest = behind.min(*closest);
            let fallen_back = (behind - *closest) / TOO_SLOW > self.limit;
            let (blocked, too_slow) = match holder.health {
                Health::Working {
                    since,
                    loading: true,
                } => (now - since > LOADING, false),
                Health::Working { since, .. } => (now - since > SILENT, fallen_back),
                Health::Failing { since } => (now - since > FAILING, false),
                Health::Stopped { since } => (now - since > SILENT, false),
                Health::Done => (false, false),
            };
            // Once the slot has passed a blocked destination, keeping more for it is of no use.
            let released = holder.overdue.get(shard) == Some(&true);
            if !(too_slow || blocked && (released && wanted < confirmed || behind > self.limit)) {
                holder.overdue.remove(shard);
                return Some(from);
            }
            holder.overdue.entry(shard.into()).or_insert(false);
            (!released).then_some(from)
        });
        needed.min().unwrap_or(end).min(end).max(confirmed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One destination at 10, with a limit of 100.
    fn retention() -> (WalRetention, Instant) {
        let start = Instant::now();
        let mut retention = WalRetention::new(1, 100, start);
        retention.retain(0, Retain::From([("shard".to_owned(), Lsn(10))].into()));
        (retention, start)
    }

    /// With a gate that allows whatever is asked.
    fn floor((retention, start): &mut (WalRetention, Instant), seconds: u64, end: u64) -> u64 {
        let now = *start + Duration::from_secs(seconds);
        retention.floor("shard", Lsn(5), Lsn(end), now);
        retention.allow_release(0);
        retention.floor("shard", Lsn(5), Lsn(end), now).0
    }

    #[test]
    fn a_failing_sink_keeps_its_log_up_to_the_limit() {
        let r = &mut retention();
        r.0.failed(0, r.1);
        assert_eq!(
            [floor(r, 60, 110), floor(r, 1, 200), floor(r, 60, 200)],
            [10, 10, 200]
        );
    }

    #[test]
    fn nothing_is_released_unasked_or_soon_after_a_stop() {
        let r = &mut retention();
        r.0.failed(0, r.1);
        for _ in 0..2 {
            assert_eq!(r.0.floor("shard", Lsn(5), Lsn(5000), r.1 + SILENT), Lsn(10));
        }
        assert!(r.0.awaits_release(0));
        r.0.done(0);
        assert_eq!(floor(r, 9000, 5000), 10);
        r.0.stopped(0, r.1);
        assert_eq!([floor(r, 200, 5000), floor(r, 400, 5000)], [10, 5000]);
    }

    #[test]
    fn a_sink_that_works_on_a_large_backlog_keeps_it() {
        let r = &mut retention();
        assert_eq!([floor(r, 60, 5000), floor(r, 400, 5000)], [10, 5000]);
        r.0.progressed(0, true, r.1);
        assert_eq!(floor(r, 400, 5000), 10);
    }

    #[test]
    fn a_sink_that_keeps_falling_back_is_released_unless_it_loads() {
        let r = &mut retention();
        assert_eq!(
            [floor(r, 0, 20), floor(r, 0, 400), floor(r, 0, 500)],
            [10, 10, 500]
        );
        r.0.progressed(0, true, r.1);
        assert_eq!([floor(r, 0, 20), floor(r, 0, 9000)], [10, 10]);
        r.0.progressed(0, false, r.1);
        assert_eq!(floor(r, 0, 9000), 10);
    }
}
