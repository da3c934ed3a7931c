//! Reports as Prometheus metrics. They are built anew for each scrape, so no series goes stale.

use std::fmt;
use std::sync::atomic::AtomicU64;

use prometheus_client::encoding::text;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::{Metric, Registry};

use super::readiness::{faults, sink_fault};
use crate::engine::StreamReport;
use crate::runtime::Report;

type Labels = Vec<(&'static str, String)>;
type Gauges = Family<Labels, Gauge<f64, AtomicU64>>;
type Counters = Family<Labels, Counter>;

struct Metrics {
    ready: Gauges,
    standby: Gauges,
    retained_wal: Gauges,
    sink_up: Gauges,
    changes: Counters,
    input_changes: Counters,
    state_bytes: Gauges,
    reverts: Counters,
    retries: Counters,
    block: Gauges,
    lag_blocks: Gauges,
    lag_seconds: Gauges,
    lag_bytes: Gauges,
    load_progress: Gauges,
    load_rows: Gauges,
}

pub fn encode(reports: &[(String, Report)], now_millis: i64) -> Result<String, fmt::Error> {
    let mut registry = Registry::with_prefix("graphtap");
    let metrics = Metrics::register(&mut registry);
    for (pipeline, report) in reports {
        metrics.add(pipeline, report, now_millis);
    }
    let mut encoded = String::new();
    text::encode(&mut encoded, &registry).map(|()| encoded)
}

impl Metrics {
    fn register(registry: &mut Registry) -> Self {
        fn family<M: Metric + Clone + Default>(
            registry: &mut Registry,
            name: &str,
            help: &str,
        ) -> M {
            let family = M::default();
            registry.register(name, help, family.clone());
            family
        }
        let r = registry;
        Self {
            ready: family(
                r,
                "ready",
                "1 while the pipeline is ready, as /readyz judges",
            ),
            standby: family(r, "standby", "1 while another process runs the pipeline"),
            retained_wal: family(
                r,
                "retained_wal_bytes",
                "The log that the pipeline's slot has not confirmed",
            ),
            sink_up: family(r, "sink_up", "1 while the sink answers"),
            changes: family(r, "changes", "Changes written to the sink"),
            input_changes: family(
                r,
                "query_changes",
                "Changes that joins and aggregates took in",
            ),
            state_bytes: family(
                r,
                "state_bytes",
                "The state of joins and aggregates on disk",
            ),
            reverts: family(r, "reverts", "Reverts of a subgraph that reached the sink"),
            retries: family(r, "retries", "Passing failures of the sink or the source"),
            block: family(r, "block", "The block that the sink's readers see"),
            lag_blocks: family(
                r,
                "lag_blocks",
                "Blocks between the sink and the subgraph's head, less confirmations",
            ),
            lag_seconds: family(
                r,
                "lag_seconds",
                "Age of the last change applied, while others are outstanding",
            ),
            lag_bytes: family(
                r,
                "lag_bytes",
                "The log between the sink's position and the source's end",
            ),
            load_progress: family(
                r,
                "load_progress_ratio",
                "From 0 to 1, while a load is under way",
            ),
            load_rows: family(r, "load_rows", "Rows read by the load under way"),
        }
    }

    fn add(&self, pipeline: &str, report: &Report, now_millis: i64) {
        let labels = vec![("pipeline", pipeline.to_owned())];
        set(
            &self.ready,
            &labels,
            faults(report, now_millis).is_empty().into(),
        );
        set(&self.standby, &labels, report.standby.into());
        if report.standby {
            return;
        }
        for (shard, bytes) in &report.retained_wal {
            set(
                &self.retained_wal,
                &with(&labels, "shard", shard),
                *bytes as f64,
            );
        }
        for destination in &report.destinations {
            let labels = with(&labels, "sink", &destination.name);
            let up = !report.stopped && sink_fault(destination, now_millis).is_none();
            set(&self.sink_up, &labels, up.into());
            self.changes
                .get_or_create(&labels)
                .inc_by(destination.changes);
            self.reverts
                .get_or_create(&labels)
                .inc_by(destination.reverts);
            self.retries
                .get_or_create(&labels)
                .inc_by(destination.retries);
            if let Some(bytes) = destination.state_bytes {
                set(&self.state_bytes, &labels, bytes as f64);
                (self.input_changes.get_or_create(&labels)).inc_by(destination.input_changes);
            }
            for stream in &destination.streams {
                let labels = with(&labels, "subgraph", &stream.key.subgraph);
                let confirmations = stream.key.confirmations.to_string();
                self.add_stream(&with(&labels, "confirmations", &confirmations), stream);
            }
        }
    }

    /// The labels name a subgraph, of whose streams one at most serves and one loads.
    fn add_stream(&self, labels: &Labels, stream: &StreamReport) {
        if let Some(block) = stream.block {
            set(&self.block, labels, block.into());
            set(&self.lag_seconds, labels, stream.lag_seconds);
            set(&self.lag_bytes, labels, stream.lag_bytes as f64);
        }
        if let Some(blocks) = stream.lag_blocks() {
            set(&self.lag_blocks, labels, blocks.into());
        }
        if let Some(progress) = stream.load_progress {
            set(&self.load_progress, labels, progress);
            set(&self.load_rows, labels, stream.loaded_rows as f64);
        }
    }
}

fn set(gauges: &Gauges, labels: &Labels, value: f64) {
    gauges.get_or_create(labels).set(value);
}

fn with(labels: &Labels, name: &'static str, value: &str) -> Labels {
    labels
        .iter()
        .cloned()
        .chain([(name, value.to_owned())])
        .collect()
}
