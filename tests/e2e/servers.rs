//! The source's or the sink's whole server crashes, is restored, or fails over.

use crate::positions::{BOTH, ends_exact, started, unrelated_writes};
use crate::support::*;

/// A source and a sink on servers of their own.
fn apart() -> (World, Postgres) {
    apart_on(Postgres::start())
}

fn apart_on(source: Postgres) -> (World, Postgres) {
    let (mut w, other) = (World::on(source, Layout::v1()), Postgres::start());
    w.sink = other.database("sink");
    (w, other)
}

#[test]
fn a_crash_of_either_database_needs_no_reload() {
    let (mut w, mut sink_server) = apart();
    let mut run = started(&w, &w.tap(&mirror(BOTH, BOTH)));
    let writer = w.subgraph.keep_writing();
    for server in [&mut w.postgres, &mut sink_server] {
        let block = w.sink.progress(&w.subgraph.id);
        server.crash();
        server.resume();
        run.until("blocks arrive again", || {
            w.sink.progress(&w.subgraph.id) > block.map(|block| block + 5)
        });
    }
    writer.stop();
    ends_exact(&w, &mut run);
    assert!(!run.stderr().contains("reloading"));
}

#[test]
fn a_blocked_sink_does_not_hold_up_the_sources_shutdown() {
    let (mut w, _sink_server) = apart();
    let mut run = started(&w, &w.tap(&mirror(BOTH, BOTH)));
    let mut blocker = w.sink.client();
    blocker.batch_execute("begin; lock table account").unwrap();
    // With room in the queue, and with none.
    for rows in [1, 40_000] {
        w.subgraph.bulk("account", rows);
        w.subgraph.bulk("account", 1);
        run.until("the sink is blocked", || {
            w.sink.has("pg_locks where not granted")
        });
        w.postgres.restart();
    }
    blocker.batch_execute("commit").unwrap();
    ends_exact(&w, &mut run);
}

#[test]
fn a_restored_source_is_detected_even_when_its_log_has_caught_up() {
    // Behind the sink, level with it, and ahead of it by a backlog that the tables could serve.
    for (blocks, noise) in [(2, 0), (10, 5000), (30, 40_000)] {
        let (mut w, _sink_server) = apart();
        let tap = w.tap(&mirror(BOTH, BOTH));
        w.subgraph.random_blocks(5);
        tap.once().succeeds();
        let backup = w.postgres.backup();
        (0..10).for_each(|n| _ = w.subgraph.block(&[set("account", &format!("lost{n}"))]));
        tap.once().succeeds();

        w.postgres.restore(&backup);
        w.subgraph.random_blocks(blocks);
        unrelated_writes(&w.source, noise);
        tap.once().succeeds().logs(&["restored"]);
        w.assert_mirrored(BOTH, BOTH);
    }
}

#[test]
fn a_slot_past_the_end_of_a_restored_log_is_replaced() {
    let (mut w, _sink_server) = apart();
    let tap = w.tap(&mirror(BOTH, BOTH));
    w.subgraph.random_blocks(5);
    tap.once().succeeds();
    let backup = w.postgres.backup();
    unrelated_writes(&w.source, 20_000);
    w.subgraph.random_blocks(5);
    // Postgres stores a slot's place when its horizon moves, which takes a checkpoint.
    for _ in 0..2 {
        w.source.run("checkpoint");
        tap.once().succeeds();
    }
    let later = w.postgres.backup();
    let slots = |backup: &tempfile::TempDir| backup.path().join("data/pg_replslot");
    std::fs::remove_dir_all(slots(&backup)).unwrap();
    std::fs::rename(slots(&later), slots(&backup)).unwrap();

    w.postgres.restore(&backup);
    assert!(
        w.source
            .has("pg_replication_slots where confirmed_flush_lsn > pg_current_wal_lsn()")
    );
    tap.once()
        .succeeds()
        .logs(&["created the replication slot"]);
    w.assert_mirrored(BOTH, BOTH);
}

#[test]
fn a_restored_sink_is_reloaded() {
    let (w, mut sink_server) = apart();
    let tap = w.tap(&mirror(BOTH, BOTH));
    w.subgraph.random_blocks(5);
    tap.once().succeeds();
    let backup = sink_server.backup();
    w.subgraph.revert(2);
    w.subgraph.random_blocks(10);
    tap.once().succeeds();
    sink_server.restore(&backup);
    tap.once().succeeds().logs(&["reloading"]);
    w.assert_mirrored(BOTH, BOTH);
}

pub fn await_replay(w: &World, standby: &Postgres) {
    let end = w.source.value("select pg_current_wal_flush_lsn()");
    let replayed = format!("pg_last_wal_replay_lsn() as lsn where lsn >= '{end}'");
    eventually("the standby has caught up", || {
        standby.db("source").has(&replayed)
    });
}

#[test]
fn a_failover_without_the_slot_means_a_reload() {
    let (mut w, _sink_server) = apart();
    let standby = w.postgres.standby(&[]);
    let tap = w.tap(&mirror(BOTH, BOTH));
    let mut run = started(&w, &tap);
    await_replay(&w, &standby);
    // The address leads to the standby for a while before it is promoted.
    w.postgres.give_address_to(standby);
    run.until_logged("the server is a standby");
    let mut late = tap.run();
    late.until_logged("is a standby");
    late.terminate().succeeds();
    let unknown = w.tap(&format!("name: new\n{}", mirror(&["pool"], &[])));
    unknown
        .once()
        .fails(1, &["is a standby", "graph-node writes to"]);
    w.source.run("select pg_promote()");
    w.subgraph.random_blocks(8);
    run.until_logged("reloading");
    ends_exact(&w, &mut run);
}

#[test]
fn an_address_that_moves_on_from_a_standby_is_followed() {
    let (mut w, _sink_server) = apart();
    let (standby, proxy) = (w.postgres.standby(&[]), Proxy::to(w.postgres.port));
    let tap = w.tap(&mirror(BOTH, BOTH)).source(&w.source.url_via(&proxy));
    let mut run = started(&w, &tap);
    await_replay(&w, &standby);
    proxy.redirect(standby.port);
    proxy.cut();
    run.until_logged("the server is a standby");
    proxy.redirect(w.postgres.port);
    w.subgraph.random_blocks(5);
    ends_exact(&w, &mut run);
    assert!(!run.stderr().contains("reloading"));
    run.until("it has its lock on the primary", || {
        w.source.has(
            "pg_locks where locktype = 'advisory'
                and classid::int8 << 32 | objid::int8 = hashtextextended('graphtap pipeline pipeline', 0)",
        )
    });
}

/// A running pipeline, and a standby that has a lasting copy of its slot.
fn with_synced_slot(w: &mut World) -> (Running, Postgres) {
    let standby = w
        .postgres
        .standby(&["sync_replication_slots=on", "hot_standby_feedback=on"]);
    let mut run = started(w, &w.tap(&mirror(BOTH, BOTH)));
    run.until("the standby has the slot", || {
        // The copy is temporary until the original has passed the standby's own horizon.
        w.subgraph.random_blocks(1);
        w.source.run("select pg_log_standby_snapshot()");
        standby
            .db("source")
            .has("pg_replication_slots where synced and not temporary")
    });
    run.catch_up(&w.sink, &w.subgraph);
    (run, standby)
}

#[test]
fn a_failover_with_a_synced_slot_needs_no_reload() {
    let (mut w, _sink_server) = apart_on(Postgres::of_version("18"));
    let (mut run, standby) = with_synced_slot(&mut w);
    w.source
        .run("alter system set synchronized_standby_slots = 'standby'");
    w.source.run("select pg_reload_conf()");
    // The sink lacks a reorg, which only the log that the standby kept can tell it of.
    let mut blocker = w.sink.client();
    blocker.batch_execute("begin; lock table account").unwrap();
    w.subgraph.block(&[set("account", "undone")]);
    w.subgraph.revert(4);
    w.subgraph.random_blocks(5);
    await_replay(&w, &standby);
    w.postgres.fail_over_to(standby);
    blocker.batch_execute("commit").unwrap();
    w.subgraph.random_blocks(5);
    ends_exact(&w, &mut run);
    assert!(!run.stderr().contains("reloading"));
}

#[test]
fn a_failover_to_a_standby_behind_the_sink_means_a_reload() {
    let (mut w, _sink_server) = apart_on(Postgres::of_version("18"));
    let (mut run, mut standby) = with_synced_slot(&mut w);
    standby.stop();
    w.subgraph.block(&[set("account", "lost")]);
    run.catch_up(&w.sink, &w.subgraph);
    run.kill();
    w.postgres.fail_over_to(standby);
    // The new primary passes the sink, in blocks and in WAL.
    w.subgraph.random_blocks(5);
    unrelated_writes(&w.source, 5000);
    assert!(w.source.has("pg_replication_slots where failover"));
    let tap = w.tap(&mirror(BOTH, BOTH));
    tap.once().succeeds().logs(&["reloading"]);
    w.assert_mirrored(BOTH, BOTH);
}
