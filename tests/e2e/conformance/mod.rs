//! What every sink must survive. To add a sink, implement [`Subject`] in a module named as its
//! `type`, and end it with `conformance!(TheType)`.

use std::collections::BTreeSet;
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::support::*;

/// Makes a test of each scenario.
macro_rules! conformance {
    ($subject:ty) => {
        conformance!($subject: refuses_a_write, fails_after_a_write, hangs, is_slow, is_reloaded);
    };
    ($subject:ty: $($scenario:ident),*) => {
        $(#[test]
        fn $scenario() {
            $crate::conformance::$scenario::<$subject>();
        })*
    };
}

#[cfg(feature = "clickhouse")]
mod clickhouse;
#[cfg(feature = "elasticsearch")]
mod elasticsearch;
#[cfg(feature = "file")]
mod file;
#[cfg(feature = "kafka")]
mod kafka;
#[cfg(feature = "mysql")]
mod mysql;
#[cfg(feature = "opensearch")]
mod opensearch;
mod postgres;
#[cfg(feature = "sqs")]
mod sqs;
mod timescalehypertable;
#[cfg(feature = "webhook")]
mod webhook;

#[test]
fn every_registered_sink_has_a_subject() {
    // These write to no system that could fail.
    let exempt = ["print", "blackhole"];
    let this_binary = std::env::current_exe().unwrap();
    let tests = Command::new(this_binary).arg("--list").output().unwrap();
    let tests = String::from_utf8(tests.stdout).unwrap();
    for name in graphtap::sink::TYPES.iter().map(|kind| kind.name) {
        assert!(
            exempt.contains(&name) || tests.contains(&format!("conformance::{name}::is_reloaded")),
            "add tests/e2e/conformance/{name}.rs"
        );
    }
}

/// A sink's system, which graphtap reaches through a proxy and the test reads directly.
pub trait Subject {
    /// Text in the request that completes a write.
    const COMMIT: &str;
    /// Whether a reload removes what has vanished from the source. An event log cannot.
    const REMOVES_ON_RELOAD: bool = true;

    fn start(world: &World) -> Self;

    fn proxy(&self) -> &Proxy;

    /// The sink's keys, but for `from`: `type: postgres, table: account, secret_name: SUBJECT`.
    fn keys(&self) -> String;

    /// The value of the secret `SUBJECT`.
    fn secret(&self) -> String {
        String::new()
    }

    /// The accounts that a reader now finds, each as `ID BALANCE`, in any order.
    fn accounts(&self) -> Vec<String>;

    /// The id of every event delivered, if the sink promises to deliver each only once.
    fn unique_event_ids(&self) -> Vec<String> {
        Vec::new()
    }
}

/// For [`Subject::accounts`].
#[allow(dead_code, reason = "a build may leave out the sinks that use it")]
fn balances(rows: &[serde_json::Value]) -> Vec<String> {
    let line = |row: &serde_json::Value| {
        [&row["id"], &row["balance"]]
            .map(|v| v.as_str().unwrap())
            .join(" ")
    };
    rows.iter().map(line).collect()
}

struct Trial<S> {
    subject: S,
    tap: Tap,
    world: World,
}

impl<S: Subject> Trial<S> {
    /// A pipeline that has loaded some accounts and is streaming.
    fn start() -> (Self, Running) {
        let world = World::new();
        world.subgraph.bulk("account", 50);
        let subject = S::start(&world);
        let yaml = format!(
            "name: conformance-{}
sources:
  account: {{type: subgraph_entity, name: account, subgraphs: [{{name: demo}}]}}
sinks:
  subject: {{from: account, {}}}",
            subject.proxy().port,
            subject.keys()
        );
        let tap = world.tap(&yaml).secret("SUBJECT", &subject.secret());
        let trial = Self {
            subject,
            tap,
            world,
        };
        let mut run = trial.tap.run();
        trial.settle(&mut run);
        // The rows can be there before the load has ended.
        run.until("it streams", || {
            trial.world.source.has("pg_stat_replication")
        });
        (trial, run)
    }

    /// Creates, updates, removals and a reorg.
    fn churn(&self) {
        let subgraph = &self.world.subgraph;
        subgraph.random_blocks(4);
        subgraph.revert(2);
        subgraph.random_batch(3);
        subgraph.block(&[set("account", "always")]);
    }

    fn expected(&self) -> Vec<String> {
        let table = self.world.subgraph.table("account");
        let sql = format!("select id || ' ' || balance from {table} where upper_inf(block_range)");
        self.world.source.column(&sql)
    }

    #[track_caller]
    fn settle(&self, run: &mut Running) {
        let mut expected = self.expected();
        expected.sort();
        run.until("the sink equals the source", || {
            let mut found = self.subject.accounts();
            found.sort();
            found == expected
        });
        let ids = self.subject.unique_event_ids();
        assert_same_rows(
            "event ids",
            &Vec::from_iter(BTreeSet::from_iter(&ids)),
            &ids,
        );
    }
}

fn refuses_a_write<S: Subject>() {
    let (trial, mut run) = Trial::<S>::start();
    let quiet = run.stderr().len();
    trial.subject.proxy().refuse();
    trial.churn();
    eventually("graphtap names the sink that is away", || {
        run.stderr()[quiet..].contains("subject")
    });
    trial.subject.proxy().resume();
    trial.settle(&mut run);
}

fn fails_after_a_write<S: Subject>() {
    let (trial, mut run) = Trial::<S>::start();
    let proxy = trial.subject.proxy();
    for round in 1..=3 {
        proxy.drop_reply_to(S::COMMIT);
        trial.churn();
        run.until("a reply is lost", || proxy.dropped_replies() == round);
        if round == 2 {
            run.kill();
            run = trial.tap.run();
        }
        trial.settle(&mut run);
    }
}

fn hangs<S: Subject>() {
    let (trial, mut run) = Trial::<S>::start();
    trial.subject.proxy().stall();
    trial.churn();
    let head = trial.world.source.value("select pg_current_wal_lsn()");
    run.until("graphtap has been sent the changes", || {
        let sent = format!("pg_stat_replication where sent_lsn >= '{head}'");
        trial.world.source.has(&sent)
    });
    let asked = Instant::now();
    run.terminate().succeeds();
    assert!(
        asked.elapsed() < Duration::from_secs(30),
        "an orchestrator would have killed it"
    );
    // What was held back now arrives late, beside the next instance's writes.
    let mut run = trial.tap.run();
    trial.churn();
    trial.subject.proxy().resume();
    trial.settle(&mut run);
}

fn is_slow<S: Subject>() {
    let (trial, mut run) = Trial::<S>::start();
    let writer = trial.world.subgraph.keep_writing();
    for _ in 0..8 {
        trial.subject.proxy().stall();
        sleep(Duration::from_millis(250));
        trial.subject.proxy().resume();
        sleep(Duration::from_millis(20));
    }
    writer.stop();
    trial.churn();
    trial.settle(&mut run);
}

fn is_reloaded<S: Subject>() {
    let (trial, mut run) = Trial::<S>::start();
    let World {
        source, subgraph, ..
    } = &trial.world;
    subgraph.block(&[set("account", "doomed"), set("account", "always")]);
    trial.settle(&mut run);
    run.terminate().succeeds();
    lose_slot(source);
    subgraph.block(&[set("account", "always"), set("account", "new")]);
    if S::REMOVES_ON_RELOAD {
        subgraph.block(&[remove("account", "doomed")]);
    }
    let mut run = trial.tap.run();
    trial.settle(&mut run);
    trial.churn();
    trial.settle(&mut run);
}
