//! Seeded tests of the real interpreter and engine against a model graph-node and model sinks.
//!
//! `GRAPHTAP_SEEDS=100000` runs more seeds, from `GRAPHTAP_FIRST_SEED` on, and `GRAPHTAP_SEED=17`
//! just one, with a trace.

mod contents;
mod database;
mod driver;
mod interpreter;
mod oracle;
mod queries;
mod repeats;
mod runtime;
mod sink;
mod source;
mod subgraph;
mod tables;

use std::ops::Range;

fn seeds(default: u64) -> Range<u64> {
    let number = |name| {
        std::env::var(name)
            .ok()
            .map(|text| text.parse::<u64>().expect("a number"))
    };
    match number("GRAPHTAP_SEED") {
        Some(seed) => seed..seed + 1,
        None => {
            let first = number("GRAPHTAP_FIRST_SEED").unwrap_or(0);
            first..first + number("GRAPHTAP_SEEDS").unwrap_or(default)
        }
    }
}

/// Names the seed of a failing run.
struct Seed(u64);

impl Drop for Seed {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("repeat with GRAPHTAP_SEED={}", self.0);
        }
    }
}

#[macro_export]
macro_rules! trace {
    ($($words:tt)*) => {
        if *$crate::TRACING {
            eprintln!($($words)*);
        }
    };
}

static TRACING: std::sync::LazyLock<bool> =
    std::sync::LazyLock::new(|| std::env::var_os("GRAPHTAP_SEED").is_some());

fn show_logs() {
    if *TRACING {
        let logs = tracing_subscriber::fmt().without_time().with_test_writer();
        let _ = logs.try_init();
    }
}

#[test]
fn sinks_equal_the_source_at_every_commit() {
    show_logs();
    let mut seen = database::Tally::default();
    let seeds = seeds(1000);
    for seed in seeds.clone() {
        let _seed = Seed(seed);
        driver::run(seed, &mut seen);
    }
    println!("{} seeds: {seen:?}", seeds.clone().count());
    if seeds.count() >= 1000 {
        // A simulation that never takes a path says nothing about it.
        for path in [
            "checked commit",
            "net slice",
            "full slice",
            "refused slice",
            "partial revert",
            "lost reply",
            "accepted history gap",
            "accepted event gap",
            "accepted dropped field",
            "accepted unseen rewind",
            "accepted unseen fork",
            "unseen fork",
            "checked events",
            "checked events after a restore",
            "checked forward commit",
            "forward reload",
            "forward truncate",
            "forward copy",
            "failed start",
            "removed deployment",
            "graft",
            "long load",
            "early merge",
            "release",
            "refused release",
            "switch",
            "unguarded swap",
            "restore",
            "false survivor",
            "passed revert",
            "early answer",
            "routine check",
            "whole survey",
            "survey above a floor",
        ] {
            assert!(seen.get(path) > Some(&20), "too few runs had a {path}");
        }
        // It takes a gap, a reorg and a prune at once.
        assert!(seen.contains_key("accepted untraced fork"));
    }
}

#[test]
fn results_equal_their_queries_at_every_commit() {
    show_logs();
    let (mut seen, seeds) = (database::Tally::default(), seeds(40));
    // It fails if an alert is loaded again apart from one of its inputs.
    let rare = (!*TRACING).then_some(2175);
    for seed in seeds.clone().chain(rare) {
        let _seed = Seed(seed);
        queries::run(seed, &mut seen);
    }
    println!("{} seeds: {seen:?}", seeds.clone().count());
    if seeds.count() >= 40 {
        for path in [
            "checked result",
            "checked join across subgraphs",
            "checked event",
            "repeated event",
            "crash between commits",
            "lost state",
            "stale state",
            "switch",
            "forward reload",
        ] {
            assert!(seen.get(path) > Some(&0), "no run had a {path}");
        }
    }
}

#[test]
fn the_interpreter_agrees_with_a_plain_model() {
    for seed in seeds(1000) {
        let _seed = Seed(seed);
        interpreter::run(seed);
    }
}
