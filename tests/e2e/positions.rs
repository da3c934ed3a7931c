//! Faults around the sink's position and the slot: nothing is lost, doubled or resumed across a gap.

use crate::support::*;

pub const BOTH: &[&str] = &["account"];

/// A pipeline that has caught up with a few blocks.
pub fn started(w: &World, tap: &Tap) -> Running {
    w.subgraph.random_blocks(10);
    let mut run = tap.run();
    run.catch_up(&w.sink, &w.subgraph);
    run
}

#[track_caller]
pub fn ends_exact(w: &World, run: &mut Running) {
    run.catch_up(&w.sink, &w.subgraph);
    w.assert_mirrored(BOTH, BOTH);
}

pub fn slot_has_passed(source: &Db, lsn: &str) -> bool {
    source.has(&format!(
        "pg_replication_slots where confirmed_flush_lsn >= '{lsn}'"
    ))
}

/// Writes log that no pipeline wants, and returns where it ends.
pub fn unrelated_writes(source: &Db, rows: usize) -> String {
    source.run(&format!(
        "create table if not exists noise (text text);
         insert into noise select repeat('x', 500) from generate_series(1, {rows})"
    ));
    source.value("select pg_current_wal_lsn()")
}

/// Records every write to the sink's `account`.
fn audit(sink: &Db) {
    sink.run(
        "create table audit (vid int8);
         create function audit() returns trigger language plpgsql
           as 'begin insert into public.audit values (new.vid); return null; end';
         create trigger audit after insert or update on account for each row execute function audit()",
    );
}

#[test]
fn a_kill_between_the_commit_and_the_feedback_applies_nothing_twice() {
    let w = World::new();
    let proxy = Proxy::to(w.postgres.port);
    let tap = w.tap(&mirror(BOTH, BOTH));
    let mut run = started(&w, &tap.clone().source(&w.source.url_via(&proxy)));
    audit(&w.sink);
    w.subgraph.block(&[set("account", "a")]);
    let end = w.source.value("select pg_current_wal_lsn()");
    run.catch_up(&w.sink, &w.subgraph);
    proxy.stall_requests();
    run.kill();
    proxy.cut();
    assert!(!slot_has_passed(&w.source, &end));

    w.subgraph.block(&[set("account", "b")]);
    ends_exact(&w, &mut tap.run());
    assert_eq!(w.sink.count("audit"), 2);
}

#[test]
fn a_commit_whose_reply_is_lost_is_not_repeated() {
    let w = World::new();
    let proxy = Proxy::to(w.postgres.port);
    let mut run = started(
        &w,
        &w.tap(&mirror(BOTH, BOTH))
            .secret("SINK", &w.sink.url_via(&proxy)),
    );
    audit(&w.sink);
    for round in 1..=3 {
        proxy.drop_reply_to("commit");
        w.subgraph.block(&[set("account", "a")]);
        run.until("the reply is lost", || proxy.dropped_replies() == round);
        w.subgraph.block(&[set("account", &format!("b{round}"))]);
        ends_exact(&w, &mut run);
    }
    assert_eq!(w.sink.count("audit"), 6);
}

#[test]
fn keepalives_do_not_confirm_an_unwritten_batch() {
    let w = World::new();
    let proxy = Proxy::to(w.postgres.port);
    let tap = w.tap(&mirror(BOTH, BOTH));
    let mut run = started(&w, &tap.clone().secret("SINK", &w.sink.url_via(&proxy)));
    proxy.stall();
    w.subgraph.block(&[set("account", "a")]);
    let end = unrelated_writes(&w.source, 100);
    run.until("it has answered a later keepalive", || {
        w.source
            .has(&format!("pg_stat_replication where write_lsn >= '{end}'"))
    });
    assert!(!slot_has_passed(&w.source, &end));
    run.kill();
    proxy.cut();
    let mut run = tap.run();
    ends_exact(&w, &mut run);
    assert!(!run.stderr().contains("reloading"));
}

#[test]
fn the_slot_advances_while_the_subgraph_is_idle() {
    let w = World::new();
    let mut run = started(&w, &w.tap(&mirror(BOTH, BOTH)));
    Imitation::deploy(&w.source, "other").random_blocks(20);
    let end = unrelated_writes(&w.source, 100);
    run.until("the slot has advanced", || slot_has_passed(&w.source, &end));
}

#[test]
fn a_sink_may_block_for_longer_than_the_senders_timeout() {
    let w = World::on(Postgres::with(&["wal_sender_timeout=2s"]), Layout::v1());
    let mut run = started(&w, &w.tap(&mirror(BOTH, BOTH)));
    let mut blocker = w.sink.client();
    blocker.batch_execute("begin; lock table account").unwrap();
    w.subgraph.block(&[set("account", "a")]);
    let sender = w.source.value("select now()");
    run.until("a sender has outlived its timeout", || {
        w.source.has(&format!("pg_stat_replication where backend_start < '{sender}' and now() > '{sender}'::timestamptz + '4s'"))
    });
    let before = run.peak_memory();
    (0..30).for_each(|_| _ = w.subgraph.bulk("account", 2000));
    run.until("the full queue has made it let go", || {
        !w.source.has("pg_stat_replication")
    });
    assert!(run.peak_memory() < before + (30 << 20));
    blocker.batch_execute("commit").unwrap();
    ends_exact(&w, &mut run);
    assert!(!w.postgres.log().contains("replication timeout"));
    assert!(!run.stderr().contains("reloading"));
}

#[test]
fn an_ended_sender_is_replaced() {
    let w = World::new();
    let mut run = started(&w, &w.tap(&mirror(BOTH, BOTH)));
    run.until("it streams", || w.source.has("pg_stat_replication"));
    w.source
        .run("select pg_terminate_backend(pid) from pg_stat_replication");
    w.subgraph.random_blocks(3);
    ends_exact(&w, &mut run);
    assert!(!run.stderr().contains("reloading"));
}

/// Stops the pipeline, lets the subgraph move on, does the damage, and expects a reload.
fn recovers_from(damage: impl Fn(&World, &str)) {
    let w = World::new();
    let tap = w.tap(&mirror(BOTH, BOTH));
    started(&w, &tap).terminate().succeeds();
    w.subgraph.revert(3);
    w.subgraph.random_blocks(10);
    eventually("the slot is free", || {
        w.source.has("pg_replication_slots where not active")
    });
    damage(
        &w,
        &w.source.value("select slot_name from pg_replication_slots"),
    );
    w.subgraph.random_blocks(3);
    tap.once().succeeds().logs(&["reloading"]);
    w.assert_mirrored(BOTH, BOTH);
}

#[test]
fn a_dropped_slot_means_a_reload() {
    recovers_from(|w, slot| {
        w.source
            .run(&format!("select pg_drop_replication_slot('{slot}')"))
    });
}

#[test]
fn a_recreated_slot_means_a_reload() {
    recovers_from(|w, slot| {
        w.source
            .run(&format!("select pg_drop_replication_slot('{slot}')"));
        w.source.run(&format!(
            "select pg_create_logical_replication_slot('{slot}', 'pgoutput')"
        ));
    });
}

#[test]
fn a_recreated_publication_means_a_reload() {
    recovers_from(|w, slot| {
        w.source.run(&format!(
            "drop publication {slot}; create publication {slot}"
        ))
    });
}

#[test]
fn an_invalidated_slot_means_a_reload() {
    recovers_from(|w, _| {
        w.source
            .run("alter system set max_slot_wal_keep_size = '1MB'");
        w.source.run("select pg_reload_conf()");
        eventually("the slot is lost", || {
            unrelated_writes(&w.source, 10);
            w.source.run("select pg_switch_wal()");
            w.source.run("checkpoint");
            w.source
                .has("pg_replication_slots where wal_status = 'lost'")
        });
    });
}

#[test]
fn a_slot_dropped_under_a_running_pipeline_means_a_reload() {
    let w = World::new();
    let mut run = started(&w, &w.tap(&mirror(BOTH, BOTH)));
    run.until("the slot is dropped", || {
        w.source
            .run("select pg_terminate_backend(pid) from pg_stat_replication");
        w.source
            .has("(select pg_drop_replication_slot(slot_name) from pg_replication_slots) dropped")
    });
    w.subgraph.random_blocks(5);
    ends_exact(&w, &mut run);
}

#[test]
fn a_dropped_table_is_loaded_again_while_idle() {
    let w = World::new();
    let mut run = started(&w, &w.tap(&mirror(BOTH, BOTH)));
    w.sink.run("drop table account");
    run.until_logged("dropped or replaced");
    run.until("the table is back", || {
        w.sink
            .has("pg_constraint where conrelid = 'account'::regclass and contype = 'p'")
    });
    w.subgraph.random_blocks(1);
    ends_exact(&w, &mut run);
}

#[test]
fn a_sink_that_stays_down_loses_its_place_and_the_others_go_on() {
    let w = World::new();
    let (second, proxy) = (w.postgres.database("second"), Proxy::to(w.postgres.port));
    let yaml = mirror(BOTH, BOTH)
        + "  far: {type: postgres, from: account, schema: public, table: account, secret_name: FAR}\n";
    let tap = w
        .tap(&yaml)
        .secret("FAR", &second.url_via(&proxy))
        .arg("--max-retained-wal=4MiB");
    let mut run = started(&w, &tap);
    run.catch_up(&second, &w.subgraph);

    // Within the limit, it keeps its place.
    proxy.refuse();
    w.subgraph.random_blocks(5);
    ends_exact(&w, &mut run);
    run.until_logged("sink `far`");
    proxy.resume();
    run.catch_up(&second, &w.subgraph);
    assert!(!run.stderr().contains("reloading"));

    proxy.refuse();
    w.subgraph.revert(2);
    w.subgraph.random_blocks(5);
    let end = unrelated_writes(&w.source, 20_000);
    run.until("the log is released", || slot_has_passed(&w.source, &end));
    ends_exact(&w, &mut run);
    proxy.resume();
    run.until_logged("reloading");
    run.catch_up(&second, &w.subgraph);
    w.subgraph.assert_latest("account", &second, "account");
}

#[test]
fn a_second_copy_waits_and_takes_over() {
    let w = World::new();
    let tap = w.tap(&mirror(BOTH, BOTH));
    let first = started(&w, &tap);
    let mut second = tap.run();
    second.until_logged("runs this pipeline; waiting as a standby");
    let writer = w.subgraph.keep_writing();
    first.kill();
    second.until_logged("taking over");
    writer.stop();
    ends_exact(&w, &mut second);
    assert!(!second.stderr().contains("loading"));
}

#[test]
fn a_different_plan_waits_and_takes_over_as_an_edit() {
    let w = World::new();
    let first = started(&w, &w.tap(&mirror(BOTH, BOTH)));
    let mut second = w.tap(&mirror(&["account", "pool"], BOTH)).run();
    second.until_logged("a different plan");
    assert!(!w.sink.has("pg_class where relname = 'pool'"));
    first.terminate().succeeds();
    second.until_logged("loaded public.pool;");
    w.subgraph.random_blocks(2);
    ends_exact(&w, &mut second);
    w.assert_mirrored(&["pool"], &[]);
}
