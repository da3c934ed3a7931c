//! Each destination's changes per second over the last two minutes.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::endpoints::reports::Reports;

const INTERVAL: Duration = Duration::from_secs(2);
const SAMPLES: usize = 60;

/// By pipeline and destination.
type Series = HashMap<(String, String), Samples>;

#[derive(Default)]
struct Samples {
    changes: u64,
    rates: VecDeque<f64>,
}

#[derive(Clone, Default)]
pub struct Rates(Arc<Mutex<Series>>);

impl Rates {
    /// Samples for as long as the process lives, so that a page that is opened has a past to show.
    pub fn follow(reports: Reports) -> Self {
        let rates = Self::default();
        let sampled = rates.clone();
        tokio::spawn(async move {
            loop {
                let start = Instant::now();
                tokio::time::sleep(INTERVAL).await;
                for (pipeline, report) in reports() {
                    for destination in report.destinations {
                        let mut series = sampled.0.lock();
                        let own = series.entry((pipeline.clone(), destination.name));
                        own.or_default().add(destination.changes, start.elapsed());
                    }
                }
            }
        });
        rates
    }

    /// The oldest first.
    pub fn of(&self, pipeline: &str, destination: &str) -> Vec<f64> {
        let series = self.0.lock();
        let own = series.get(&(pipeline.into(), destination.into()));
        own.map_or_else(Vec::new, |own| own.rates.clone().into())
    }
}

impl Samples {
    fn add(&mut self, changes: u64, time: Duration) {
        let new = changes.saturating_sub(std::mem::replace(&mut self.changes, changes));
        self.rates.push_back(new as f64 / time.as_secs_f64());
        if self.rates.len() > SAMPLES {
            self.rates.pop_front();
        }
    }
}
