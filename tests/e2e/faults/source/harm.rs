//! graph-node and the server's other clients go on as if graphtap were not there.

use std::time::Duration;

use super::*;
use crate::positions::{slot_has_passed, unrelated_writes};

const BOUND: &str = "show max_slot_wal_keep_size";

fn unbounded() -> World {
    let w = World::on(Postgres::with(&["max_slot_wal_keep_size=-1"]), Layout::v1());
    save(&w.subgraph, 2);
    w
}

/// Runs the output of `validate --print-sql` with psql, as `admin`.
fn set_up(w: &World, admin: &str, role: &str) {
    let tap = accounts(w).source(&w.source.url_as(role));
    let script = tap.dir().join("set-up.sql");
    std::fs::write(
        &script,
        &tap.on_file(&["validate", "--print-sql"]).succeeds().stdout,
    )
    .unwrap();
    let mut psql = std::process::Command::new("psql");
    let psql = psql
        .args(["-X", "-v", "ON_ERROR_STOP=1", &w.source.url_as(admin), "-f"])
        .arg(script);
    let output = psql.output().unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
}

#[test]
fn a_superuser_bounds_the_wal_until_the_last_pipeline_is_deleted() {
    let w = unbounded();
    let first = accounts(&w);
    first
        .validate()
        .succeeds()
        .prints(&["max_slot_wal_keep_size"]);
    assert_eq!(w.source.value(BOUND), "-1");
    first
        .once()
        .succeeds()
        .logs(&["set max_slot_wal_keep_size to 20 GB"]);
    let second = w.tap(&format!("name: second\n{}", mirror(&["pool"], &[])));
    second.once().succeeds();
    first.on_file(&["delete", "--yes"]).succeeds();
    assert_ne!(w.source.value(BOUND), "-1");
    second.on_file(&["delete", "--yes"]).succeeds();
    eventually("the bound is gone", || w.source.value(BOUND) == "-1");
}

#[test]
fn a_slot_that_nothing_would_bound_is_refused_unless_it_exists() {
    let w = unbounded();
    w.source
        .run("select pg_create_physical_replication_slot('standby')");
    let tap = accounts(&w);
    let texts = [
        "max_slot_wal_keep_size",
        "other slots",
        "parameter group",
        "--unbounded-wal",
    ];
    tap.validate().fails(1, &texts);
    tap.once().fails(1, &texts);
    assert!(!w.source.has("pg_publication"));
    tap.on_file(&["run", "--once", "--unbounded-wal"])
        .succeeds();
    tap.once().succeeds().logs(&["without bound"]);
    assert_eq!(w.source.value(BOUND), "-1");
}

#[test]
fn a_repair_leaves_the_wal_unbounded_if_the_last_run_was_told_to() {
    let w = unbounded();
    let tap = accounts(&w);
    tap.on_file(&["run", "--once", "--unbounded-wal"])
        .succeeds();
    tap.on_file(&["reload"]).succeeds();
    lose_slot(&w.source);
    w.sink.run("delete from account");
    tap.on_file(&["verify", "--repair"]).succeeds();
    w.assert_mirrored(BOTH, BOTH);
    assert!(!w.source.has(
        "pg_file_settings where sourcefile like '%auto.conf' and name = 'max_slot_wal_keep_size'"
    ));
    assert_eq!(w.source.value(BOUND), "-1");
}

#[test]
fn the_printed_sql_bounds_the_wal_for_a_role_that_cannot() {
    let w = unbounded();
    w.postgres.role("tap", "replication");
    set_up(&w, "postgres", "tap");
    eventually("the bound is set", || w.source.value(BOUND) == "20GB");
    accounts(&w)
        .source(&w.source.url_as("tap"))
        .once()
        .succeeds();
    w.assert_mirrored(BOTH, BOTH);
}

/// A stock server lets only a superuser create an event trigger. So for an administrator who may, the
/// test does the provider's part: it creates the triggers, and makes them the administrator's.
#[test]
fn an_administrator_who_is_no_superuser_can_set_up_a_managed_server() {
    for may_guard in [false, true] {
        let w = World::new();
        w.postgres.role("graph", "");
        w.subgraph.give_to("graph");
        w.postgres.role("admin", "in role graph");
        w.postgres.role("tap", "replication");
        set_up(&w, "admin", "tap");
        if may_guard {
            let sql = accounts(&w).on_file(&["validate", "--print-sql", "--role", "tap"]);
            let statements = sql.succeeds().stdout.split(';').map(str::trim);
            for create in statements.filter(|sql| sql.starts_with("create event trigger")) {
                w.source.run(create);
            }
            w.source
                .run("update pg_event_trigger set evtowner = 'admin'::regrole");
        }
        set_up(&w, "admin", "tap");
        let mut run = started(&w, &accounts(&w).source(&w.source.url_as("tap")));
        w.subgraph.prune_by_rebuild(5);
        w.subgraph.random_blocks(3);
        ends_exact(&w, &mut run);
        assert_eq!(run.stderr().contains("no guard"), !may_guard);
        // With graphtap away, only the guard can publish a rebuilt table.
        run.terminate().succeeds();
        w.subgraph.prune_by_rebuild(7);
        let published = "pg_publication_tables where tablename = 'account'";
        assert_eq!(w.source.has(published), may_guard);
    }
}

#[test]
fn graphtap_is_never_the_synchronous_standby() {
    let w = World::new();
    w.source
        .run("alter role postgres set synchronous_commit = local");
    w.source.disconnect();
    w.sink.disconnect();
    let print = pipeline_to("type: print", BOTH, &[]);
    let mut run = w.tap(&print).run();
    w.subgraph.block(&[set("account", "first")]);
    run.until_printed("first");
    let confirms = || {
        w.source
            .has("pg_stat_replication where flush_lsn is not null")
    };
    run.until("it confirms", confirms);

    alter_system(&w.source, "synchronous_standby_names", "*");
    run.until("it has stopped confirming", || !confirms());
    let end = unrelated_writes(&w.source, 40_000);
    w.subgraph.block(&[set("account", "second")]);
    run.until_printed("second");
    let most = w
        .source
        .value(&format!("select '{end}'::pg_lsn - 16 * 1024 * 1024"));
    run.until("the slot has advanced all the same", || {
        assert!(!confirms());
        slot_has_passed(&w.source, &most)
    });
    w.subgraph.block(&[set("account", "third")]);
    run.until_printed("third");
}

#[test]
fn a_frozen_process_is_replaced_by_its_standby_and_fenced() {
    let w = World::new();
    let tap = accounts(&w);
    let mut frozen = started(&w, &tap);
    let mut standby = tap.run();
    standby.until_logged("standby");
    frozen.process.signal("STOP");
    // The server ends the lock's session after twenty seconds.
    std::thread::sleep(Duration::from_secs(15));
    w.subgraph.random_blocks(3);
    ends_exact(&w, &mut standby);
    frozen.process.signal("CONT");
    frozen.until_logged("waiting as a standby");
    w.subgraph.random_blocks(3);
    ends_exact(&w, &mut standby);
}

#[test]
fn a_load_does_not_wait_for_another_subgraphs_rewind() {
    let w = World::new();
    let other = Imitation::deploy(&w.source, "other");
    save(&other, 3);
    let tap = w.tap(&mirror(&["pool"], &[]));
    w.subgraph.random_blocks(5);
    tap.once().succeeds();
    let mut rewind = w.source.client();
    let sql = format!(
        "begin; update subgraphs.head set block_number = 1 where id = {}",
        other.number
    );
    rewind.batch_execute(&sql).unwrap();
    tap.edit(&mirror(&["pool", "account"], &[]));
    tap.once().succeeds();
    w.assert_mirrored(&["pool", "account"], &[]);
}

#[test]
fn a_swap_that_commits_while_graphtap_waits_for_the_table_stops_nothing() {
    let w = World::new();
    w.subgraph.random_blocks(10);
    let tap = accounts(&w);
    for command in [
        &["run", "--once", "pipeline.yaml"][..],
        &["delete", "--yes", "pipeline.yaml"],
    ] {
        let mut swap = w.source.client();
        swap.batch_execute(
            "create schema if not exists copy;
             create table copy.account (like sgd1.account including all);
             insert into copy.account table sgd1.account",
        )
        .unwrap();
        swap.batch_execute(
            "begin; drop table sgd1.account; alter table copy.account set schema sgd1",
        )
        .unwrap();
        let waiting = tap.spawn(command);
        // The commit is sent by the server itself, the moment that it sees the wait.
        let commit = "do $$ begin
              while not exists (select from pg_locks where not granted and locktype = 'relation') loop
                perform pg_sleep(0.002);
              end loop;
            end $$; commit";
        swap.batch_execute(&format!("set local statement_timeout = '60s'; {commit}"))
            .unwrap();
        waiting.wait().succeeds();
    }
    w.assert_mirrored(BOTH, BOTH);
    assert!(!w.source.has("pg_replication_slots"));
}
