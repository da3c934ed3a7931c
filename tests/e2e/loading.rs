//! Loads, and catching up from the tables, while the source does its worst.

use std::time::Duration;

use crate::support::*;

const ACCOUNT: &[&str] = &["account"];

/// Waits until a load has committed some of its rows.
fn part_loaded(w: &World, run: &mut Running) {
    run.until("some rows are loaded", || w.sink.has("account"));
    assert_eq!(w.sink.progress(&w.subgraph.id), None);
}

#[test]
fn a_killed_load_resumes_where_it_was() {
    let w = World::new();
    w.subgraph.random_blocks(20);
    w.subgraph.bulk("account", 6000);
    let tap = w.tap(&mirror(ACCOUNT, ACCOUNT));
    let proxy = Proxy::to(w.postgres.port);
    let mut run = tap.clone().slow_load(&w.source, &proxy).run();
    part_loaded(&w, &mut run);
    run.kill();
    let first = w.sink.value("select min(xmin::text::int8) from account");
    w.subgraph.random_blocks(10);
    assert!(!tap.once().succeeds().stderr.contains("loading"));
    w.assert_mirrored(ACCOUNT, ACCOUNT);
    assert!(
        w.sink
            .has(&format!("account where xmin::text::int8 = {first}"))
    );
}

#[test]
fn blocks_a_reorg_and_a_rebuild_during_a_load_wait_for_nothing() {
    let w = World::new();
    w.subgraph.random_blocks(20);
    w.subgraph.bulk("account", 3000);
    w.subgraph.random_blocks(5);
    let (tap, proxy) = (w.tap(&mirror(ACCOUNT, &[])), Proxy::to(w.postgres.port));
    let mut run = tap.slow_load(&w.source, &proxy).run();
    part_loaded(&w, &mut run);
    // From here on, any wait of graph-node's for more than a moment fails the test.
    w.source
        .run("alter database source set lock_timeout = '2s'");
    w.source.disconnect();
    w.subgraph.revert(4);
    w.subgraph.bulk("account", 3000);
    let head = w.subgraph.random_blocks(10);
    w.subgraph.prune_by_rebuild(head - 2);
    assert_eq!(
        w.sink.progress(&w.subgraph.id),
        None,
        "the load ended too soon"
    );
    proxy.delay(Duration::ZERO);
    run.catch_up(&w.sink, &w.subgraph);
    w.assert_mirrored(ACCOUNT, &[]);
}

#[test]
fn slot_creation_says_whose_transaction_it_waits_for() {
    let w = World::new();
    w.subgraph.random_blocks(3);
    let mut other = w.source.client();
    other
        .batch_execute("begin; select pg_current_xact_id()")
        .unwrap();
    let pid: i32 = other
        .query_one("select pg_backend_pid()", &[])
        .unwrap()
        .get(0);
    let mut run = w.tap(&mirror(ACCOUNT, &[])).run();
    run.until_logged(&format!("waits for the open transaction of process {pid}"));
    other.batch_execute("commit").unwrap();
    run.catch_up(&w.sink, &w.subgraph);
}

#[test]
fn queries_do_not_pile_up_behind_set_up_during_an_index_build() {
    let w = World::new();
    w.subgraph.random_blocks(3);
    let (mut build, table) = (w.source.client(), w.subgraph.table("account"));
    build
        .batch_execute(&format!(
            "begin; lock table {table} in share update exclusive mode"
        ))
        .unwrap();
    let mut run = w.tap(&mirror(ACCOUNT, &[])).run();
    run.until_logged("waiting for a lock on");
    w.source
        .run("alter database source set lock_timeout = '2s'");
    w.source.disconnect();
    for _ in 0..2 {
        run.until("it queues again", || {
            w.source.has("pg_locks where not granted")
        });
        w.subgraph.block(&[set("account", "a")]);
    }
    build.batch_execute("commit").unwrap();
    run.catch_up(&w.sink, &w.subgraph);
    w.assert_mirrored(ACCOUNT, &[]);
}

#[test]
fn a_table_added_during_a_block_gets_that_blocks_rows() {
    let w = World::new();
    w.subgraph.random_blocks(3);
    let tap = w.tap(&mirror(&["pool"], &[]));
    tap.once().succeeds();
    let mut block = w.source.client();
    let writes = w.subgraph.batch_sql(&[vec![set("account", "in flight")]]);
    block.batch_execute(&format!("begin; {writes}")).unwrap();
    tap.edit(&mirror(&["pool", "account"], &[]));
    let mut run = tap.run();
    run.until_logged("waiting for");
    block.batch_execute("commit").unwrap();
    run.until_logged("loaded public.account;");
    run.until("the row has arrived", || {
        w.sink.has("account where id = 'in flight'")
    });
    w.assert_mirrored(&["pool", "account"], &[]);
}

#[test]
fn a_reload_drops_removed_entities_and_keeps_pruned_history() {
    let w = World::new();
    (0..10).for_each(|_| {
        _ = w
            .subgraph
            .block(&[set("account", "a"), set("account", "b")])
    });
    let tap = w.tap(&mirror(ACCOUNT, ACCOUNT));
    tap.once().succeeds();
    w.subgraph.block(&[remove("account", "a")]);
    w.subgraph.prune_by_delete(8);
    lose_slot(&w.source);
    tap.once().succeeds().logs(&["reloading"]);
    w.assert_mirrored(ACCOUNT, ACCOUNT);
    assert_eq!(w.sink.column("select id from account"), ["b"]);
    assert_eq!(w.sink.count("account_history"), 20);
}

#[test]
fn a_first_history_load_says_where_pruned_history_begins() {
    let w = World::new();
    w.subgraph.random_blocks(20);
    w.subgraph.prune_by_delete(12);
    w.tap(&mirror(&[], ACCOUNT))
        .once()
        .succeeds()
        .logs(&["begins at block 12"]);
}

#[test]
fn the_roles_own_settings_change_nothing() {
    let w = World::new();
    w.postgres.role("odd", "superuser");
    for setting in [
        "statement_timeout = 1",
        "datestyle = 'SQL, DMY'",
        "bytea_output = escape",
        "timezone = 'Asia/Kathmandu'",
        "search_path = ''",
        "default_transaction_isolation = serializable",
    ] {
        w.source.run(&format!("alter role odd set {setting}"));
    }
    let tap = w
        .tap(&mirror(ENTITIES, MUTABLE))
        .source(&w.source.url_as("odd"))
        .secret("SINK", &w.sink.url_as("odd"));
    for _ in 0..2 {
        w.subgraph.random_blocks(20);
        tap.once().succeeds();
        w.assert_mirrored(ENTITIES, MUTABLE);
    }
}

#[test]
fn a_backlog_from_the_tables_gives_the_same_events_as_the_log() {
    let w = World::new();
    w.subgraph.random_blocks(5);
    let yaml = mirror(ENTITIES, MUTABLE)
        + "  out: {type: print, from: account}\n  versions: {type: print, from: account_history}\n";
    let tables_sink = w.postgres.database("from_tables");
    let from_log = w.tap(&format!("name: log\n{yaml}"));
    let from_tables = w
        .tap(&format!("name: tables\n{yaml}"))
        .secret("SINK", &tables_sink.url())
        .env("GRAPHTAP_CATCH_UP_BYTES", "0");
    let events = |tap: &Tap| -> Vec<String> {
        let lines = tap.once().succeeds().json_lines();
        let event = |line: &serde_json::Value| {
            let row = |side: &str| {
                format!(
                    "{} {} {}",
                    line[side]["id"], line[side]["block_range"], line[side]["balance"]
                )
            };
            format!(
                "{} {} {} {}",
                line["source"]["block"],
                line["op"],
                row("before"),
                row("after")
            )
        };
        lines.iter().map(event).collect()
    };
    assert_same_rows("loads", &events(&from_log), &events(&from_tables));

    w.subgraph.random_blocks(20);
    w.subgraph.random_batch(30);
    let decoded = || {
        w.source
            .value("select total_bytes from pg_stat_replication_slots where slot_name ~ 'tables'")
    };
    let (before, expected) = (decoded(), events(&from_log));
    assert!(expected.len() > 50);
    assert_same_rows("events", &expected, &events(&from_tables));
    assert_eq!(decoded(), before, "the log was decoded");
    for table in ENTITIES {
        w.subgraph.assert_latest(table, &tables_sink, table);
    }
    w.subgraph
        .assert_history("pool", &tables_sink, "pool_history");
}

#[test]
fn catching_up_from_the_tables_survives_kills_reorgs_and_prunes() {
    let w = World::new();
    w.subgraph.random_blocks(5);
    let tap = w
        .tap(&mirror(ENTITIES, &["pool"]))
        .env("GRAPHTAP_CATCH_UP_BYTES", "0");
    tap.once().succeeds();
    let mut random = fastrand::Rng::with_seed(1);
    for round in 0..8 {
        w.subgraph.random_batch(30);
        let run = tap.run();
        (0..random.usize(..6)).for_each(|_| w.subgraph.random_step());
        std::thread::sleep(std::time::Duration::from_millis(random.u64(..300)));
        run.kill();
        if round % 2 == 1 {
            tap.once().succeeds();
            w.assert_mirrored(ENTITIES, &["pool"]);
        }
    }
}

#[test]
fn a_slot_lost_during_a_load_is_made_again_beside_a_sink_on_the_same_server() {
    let w = World::new();
    w.subgraph.bulk("account", 3000);
    let (tap, proxy) = (w.tap(&mirror(ACCOUNT, &[])), Proxy::to(w.postgres.port));
    let mut run = tap.slow_load(&w.source, &proxy).run();
    part_loaded(&w, &mut run);
    // graphtap holds the slot for a moment whenever it advances it.
    run.until("the slot is dropped", || {
        w.source
            .has("(select pg_drop_replication_slot(slot_name) from pg_replication_slots) dropped")
    });
    assert_eq!(w.sink.progress(&w.subgraph.id), None);
    proxy.delay(Duration::ZERO);
    run.until_logged("reloading");
    run.catch_up(&w.sink, &w.subgraph);
    w.assert_mirrored(ACCOUNT, &[]);
}

#[test]
fn a_read_of_a_backlog_gives_way_to_whoever_waits_for_it() {
    let w = World::new();
    w.subgraph.random_blocks(3);
    w.postgres.role("slow", "replication");
    let tap = w
        .tap(&mirror(ACCOUNT, &[]))
        .source(&w.source.url_as("slow"))
        .env("GRAPHTAP_CATCH_UP_BYTES", "0");
    w.source.run(
        &tap.on_file(&["validate", "--print-sql", "--role", "slow"])
            .succeeds()
            .stdout,
    );
    tap.once().succeeds();
    let table = w.subgraph.table("account");
    // The planner evaluates an index's predicate, with the table already locked.
    w.source.run(&format!(
        "create function slow() returns bool immutable language sql
           as $$ select current_user <> 'slow' or pg_sleep(600) is not null $$;
         create index slow on {table} (id) where slow()"
    ));
    w.subgraph.block(&[set("account", "a")]);
    let mut run = tap.run();
    run.until("it is reading", || {
        w.source
            .has("pg_stat_activity where wait_event = 'PgSleep'")
    });
    w.source
        .run("begin; set local lock_timeout = '3s'; drop index sgd1.slow; commit");
    run.catch_up(&w.sink, &w.subgraph);
    w.assert_mirrored(ACCOUNT, &[]);
}
