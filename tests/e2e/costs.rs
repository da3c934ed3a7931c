//! What a pipeline costs its servers, counted in statements, connections and rows read.

use crate::support::*;

const ACCOUNT: &[&str] = &["account"];

/// A pipeline of `demo` and so many other subgraphs, each with a block.
fn beside_others(w: &World, count: usize) -> (Tap, Vec<Imitation>) {
    let deploy = |n| Imitation::deploy(&w.source, &format!("idle{n}"));
    let others = Vec::from_iter((0..count).map(deploy));
    let mut sources = String::new();
    let mut sinks = String::new();
    for (n, subgraph) in others.iter().enumerate() {
        subgraph.bulk("account", 3);
        sources += &format!(
            "\n  idle{n}: {{type: subgraph_entity, name: account, subgraphs: [{{name: idle{n}}}]}}"
        );
        sinks += &format!(
            "  to_idle{n}: {{type: postgres, from: idle{n}, schema: public, table: idle{n}, secret_name: SINK}}\n"
        );
    }
    w.subgraph.bulk("account", 3);
    let yaml = mirror(ACCOUNT, &[]).replace("sources:", &format!("sources:{sources}")) + &sinks;
    (w.tap(&yaml), others)
}

#[test]
fn idle_subgraphs_cost_a_block_no_queries_and_still_release_the_wal() {
    const IDLE: usize = 16;
    const BLOCKS: usize = 20;
    let w = World::on(Postgres::with(&["log_statement=all"]), Layout::v1());
    let (tap, others) = beside_others(&w, IDLE);
    let mut run = tap.run();
    for subgraph in others.iter().chain([&w.subgraph]) {
        run.catch_up(&w.sink, subgraph);
    }

    let checks = || w.postgres.log().matches("k.since, concat_ws").count();
    let before = checks();
    for _ in 0..BLOCKS {
        w.subgraph.random_blocks(1);
        run.catch_up(&w.sink, &w.subgraph);
    }
    let spent = checks() - before;
    assert!((BLOCKS..BLOCKS * IDLE / 3).contains(&spent), "{spent}");

    let end = w.source.value("select pg_current_wal_lsn()");
    let released = format!("pg_replication_slots where confirmed_flush_lsn >= '{end}'");
    run.until("the slot has moved on", || {
        w.subgraph.random_blocks(1);
        w.source.has(&released)
    });
    others[3].random_blocks(2);
    run.catch_up(&w.sink, &others[3]);
    others[3].assert_latest("account", &w.sink, "idle3");
}

#[test]
fn a_first_load_of_many_subgraphs_opens_few_connections() {
    let settings = ["log_connections=on", "log_line_prefix=%d:"];
    let w = World::on(Postgres::with(&settings), Layout::v1());
    let (tap, others) = beside_others(&w, 16);
    let opened = || {
        let log = w.postgres.log();
        let of_source = log.lines().filter(|line| line.starts_with("source:"));
        of_source
            .filter(|line| line.contains("LOG:  connection authorized"))
            .count()
    };
    let before = opened();
    tap.once().succeeds();
    let spent = opened() - before;
    assert!((1..12).contains(&spent), "{spent}");
    others[15].assert_latest("account", &w.sink, "idle15");
}

#[test]
fn a_first_load_of_many_subgraphs_takes_few_commits() {
    let w = World::on(Postgres::with(&["log_statement=all"]), Layout::v1());
    let (tap, others) = beside_others(&w, 24);
    tap.once().succeeds();
    let commits = w
        .postgres
        .log()
        .matches("update graphtap.checkpoints set")
        .count();
    assert!((3..24).contains(&commits), "{commits}");
    others[23].assert_latest("account", &w.sink, "idle23");
}

#[test]
fn many_tables_take_a_sink_no_more_round_trips_than_a_few() {
    let w = World::new();
    w.subgraph.random_blocks(20);
    let pooler = PgBouncer::to(&w.postgres);
    for (name, port) in [("direct", w.postgres.port), ("pooled", pooler.port)] {
        let (sink, proxy) = (w.postgres.database(name), Proxy::to(port));
        let copy = |n| {
            format!(
                "  copy{n}: {{type: postgres, from: account, schema: public, table: copy{n}, secret_name: SINK}}\n"
            )
        };
        let yaml = format!(
            "name: {name}\n{}{}",
            mirror(ENTITIES, &[]),
            String::from_iter((0..22).map(copy))
        );
        let tap = w.tap(&yaml).secret("SINK", &sink.url_via(&proxy));
        let [load, start] = [(); 2].map(|()| proxy.round_trips(|| _ = tap.once().succeeds()));
        assert!(
            (10..65).contains(&load) && (10..30).contains(&start),
            "{name}: {load}, {start}"
        );
        w.subgraph.assert_latest("account", &sink, "copy21");
        w.subgraph.assert_latest("specimen", &sink, "specimen");
    }
}

#[test]
fn a_start_with_nothing_to_do_takes_the_source_few_round_trips() {
    let w = World::new();
    w.subgraph.random_blocks(20);
    let proxy = Proxy::to(w.postgres.port);
    let tap = w.tap(&mirror(ENTITIES, &[]));
    let tap = tap.source(&w.source.url_via(&proxy));
    tap.once().succeeds();
    // Of all five connections, which log in side by side.
    let start = proxy.round_trips(|| _ = tap.once().succeeds());
    assert!((15..50).contains(&start), "{start}");
    w.assert_mirrored(ENTITIES, &[]);
}

#[test]
fn reading_a_sink_back_takes_no_round_trip_for_each_chunk() {
    const CHUNKS: usize = 100;
    let w = World::new();
    w.subgraph.bulk("account", 5 * CHUNKS);
    let (proxy, tap) = (Proxy::to(w.postgres.port), w.tap(&mirror(ACCOUNT, &[])));
    let tap = tap.chunk_rows(5).secret("SINK", &w.sink.url_via(&proxy));
    tap.once().succeeds();

    w.sink.run("update account set balance = -1");
    let verify = || {
        _ = tap
            .on_file(&["verify"])
            .fails(1, &[])
            .prints(&["500 changed"])
    };
    let spent = proxy.round_trips(verify);
    assert!((5..CHUNKS / 4).contains(&spent), "{spent}");
    let repair = tap.on_file(&["verify", "--repair"]);
    repair.succeeds().logs(&["at least 5 changed"]);
    w.assert_mirrored(ACCOUNT, &[]);

    w.sink
        .run("drop schema graphtap cascade; update account set _gs_gid = vid");
    let spent = proxy.round_trips(|| _ = tap.on_file(&["validate", "--adopt"]).succeeds());
    assert!((5..CHUNKS / 2).contains(&spent), "{spent}");
}

#[test]
fn start_at_latest_reads_none_of_the_old_rows() {
    let w = World::on(Postgres::with(&["log_statement=all"]), Layout::v1());
    w.subgraph.bulk("account", 1000);
    let keys = "subgraphs: [{name: demo}], start_at: latest";
    let tap = w.tap(&mirror_of(keys, ACCOUNT, &[]));
    tap.once().succeeds();
    assert!(!w.postgres.log().contains("where vid between"));
    w.subgraph.block(&[set("account", "new")]);
    tap.once().succeeds();
    assert_eq!(w.sink.column("select id from account"), ["new"]);

    tap.edit(&mirror(ACCOUNT, &[]));
    tap.once().succeeds();
    assert!(w.postgres.log().contains("where vid between"));
    w.assert_mirrored(ACCOUNT, &[]);
}
