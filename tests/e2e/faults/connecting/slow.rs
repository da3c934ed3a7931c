//! A connection that is slow is not taken for dead. Each case takes a minute, so they run together.

use std::process::Command;
use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use super::url_at;
use crate::support::*;

/// Longer than any of graphtap's limits on silence.
const SLOW: Duration = Duration::from_secs(55);
/// Over half of the `wal_sender_timeout` that graphtap sets.
const ANSWER_DUE: Duration = Duration::from_secs(33);
const ROW_BYTES: u32 = 20_000_000;
/// Lets the stopped process `$1` have half a millisecond of CPU time. On a busy machine it might get
/// none in a pause by the clock, and would then truly be silent.
const RUN_FOR_A_MOMENT: &str = "
    read -r before _ </proc/$1/schedstat
    kill -CONT $1
    while read -r now _ </proc/$1/schedstat && ((now - before < 500000 && SECONDS < 5)); do :; done
    kill -STOP $1";

#[derive(Clone, Copy, PartialEq)]
enum Leg {
    Load,
    Log,
}

#[test]
fn slow_rows_and_a_busy_sender_are_waited_for() {
    scope(|scope| {
        scope.spawn(|| one_row_crosses_a_slow_network(Leg::Load));
        scope.spawn(|| one_row_crosses_a_slow_network(Leg::Log));
        scope.spawn(a_sender_skips_a_huge_transaction);
    });
}

fn notes(settings: &[&str]) -> World {
    let layout = Layout::entity("Note", "note", "body: String", "body text");
    let w = World::on(Postgres::with(settings), layout);
    w.subgraph.block(&[set("note", "small")]);
    w
}

#[track_caller]
fn streaming(w: &World, tap: &Tap) -> Running {
    let mut run = tap.run();
    run.catch_up(&w.sink, &w.subgraph);
    run.until("it streams", || {
        w.source
            .has("pg_stat_replication where state = 'streaming'")
    });
    run
}

fn one_row_crosses_a_slow_network(leg: Leg) {
    let w = notes(&[]);
    let server = w.postgres.port;
    let port = listen(move |client| {
        forward(client, server, |reply| {
            sleep(SLOW * reply.len() as u32 / ROW_BYTES)
        });
    });
    let tap = w
        .tap(&mirror(&["note"], &[]))
        .source(&url_at(&w.source, port));
    let early = (leg == Leg::Log).then(|| streaming(&w, &tap));
    let body = "x".repeat(ROW_BYTES as usize);
    w.subgraph.block(&[set("note", "large").with("body", body)]);
    let mut run = early.unwrap_or_else(|| tap.run());
    // The row takes this long by design, which must not use up the wait.
    sleep(SLOW);
    run.catch_up(&w.sink, &w.subgraph);
    assert_eq!(w.sink.count("note"), 2);
    assert!(!run.stderr().contains("retrying"));
}

/// The sender is let run only for moments, so that a small transaction takes it as long as a huge one.
fn a_sender_skips_a_huge_transaction() {
    let w = notes(&["wal_sender_timeout=10min", "logical_decoding_work_mem=1GB"]);
    let mut run = streaming(&w, &w.tap(&mirror(&["note"], &[])));
    let mut writer = w.source.client();
    w.source.run("create table other (n int)");
    writer
        .batch_execute("begin; insert into other select generate_series(1, 1500000)")
        .unwrap();
    let written = w.source.value("select pg_current_wal_lsn()");
    run.until("the sender has read it", || {
        w.source.has(&format!(
            "pg_stat_replication where sent_lsn + 65536 >= '{written}'"
        ))
    });
    let pid = w.source.value("select pid from pg_stat_replication");
    let signal = |script: &str| {
        Command::new("bash")
            .args(["-c", script, "-", &pid])
            .status()
    };
    signal("kill -STOP $1").unwrap();
    writer.batch_execute("commit").unwrap();
    let started = Instant::now();
    // It begins to skip, and is next run when an answer is due. With more turns meanwhile it might
    // come to freeing the transaction, during which Postgres answers nothing.
    signal(RUN_FOR_A_MOMENT).unwrap();
    sleep(ANSWER_DUE);
    while started.elapsed() < SLOW {
        signal(RUN_FOR_A_MOMENT).unwrap();
        sleep(Duration::from_secs(2));
    }
    signal("kill -CONT $1").unwrap();
    w.subgraph.block(&[set("note", "later")]);
    run.catch_up(&w.sink, &w.subgraph);
    assert!(!run.stderr().contains("retrying"));
}
