//! Memory is bounded in bytes, and the disk is needed only for what does not fit in it.

use crate::positions::{BOTH, ends_exact, unrelated_writes};
use crate::support::*;

/// What a release build's code leaves of 150 MB.
pub const DATA_LIMIT: usize = 135_000_000;
const NOTES: &[&str] = &["note"];

fn notes() -> World {
    let postgres = Postgres::with(&["default_toast_compression=lz4"]);
    World::on(
        postgres,
        Layout::entity("Note", "note", "body: String", "body text"),
    )
}

/// One block that saves the notes `large-1` and so on, each with a body of `bytes`.
fn save(w: &World, count: usize, bytes: usize, closes: bool) {
    let (table, block) = (w.subgraph.table("note"), w.subgraph.head().unwrap() + 1);
    w.source.run(&format!(
        "update {table} set block_range = int4range(lower(block_range), {block})
          where {closes} and upper_inf(block_range) and id like 'large-%';
         insert into {table}
         select ({block}::int8 << 32) + n, '[{block},)', 'large-' || n, repeat(rpad({block} || ' ' || n, 1000), {})
           from generate_series(1, {count}) n;
         {}",
        bytes / 1000,
        w.subgraph.batch_sql(&[vec![]])
    ));
}

/// Waits for the sink, and compares without fetching the bodies.
#[track_caller]
fn check(w: &World, run: &mut Running, path: &str) {
    run.catch_up(&w.sink, &w.subgraph);
    let summary = "id, octet_length(body), left(body, 20)";
    let table = w.subgraph.table("note");
    let source = format!(
        "select distinct on (id) {summary} from {table} where upper_inf(block_range) order by id, vid desc"
    );
    let sink = format!("select {summary} from note order by id");
    assert!(
        w.source.rows(&source) == w.sink.rows(&sink),
        "{path} is wrong"
    );
    let peak = run.peak_data();
    println!("{path}: {} MB", peak / 1_000_000);
    assert!(peak < DATA_LIMIT, "{path} took {} MB", peak / 1_000_000);
}

#[test]
fn large_values_take_bounded_memory_on_every_path() {
    let (count, bytes) = (20, 10_000_000);
    let w = notes();
    let tap = w.tap(&mirror(NOTES, &[]));
    w.subgraph.bulk("note", 5000);
    save(&w, count, bytes, true);
    let mut run = tap.run();
    check(&w, &mut run, "a load");
    run.kill();

    let mut run = tap.run();
    run.until("it streams", || w.source.has("pg_stat_replication"));
    save(&w, count, bytes, true);
    check(&w, &mut run, "the log");
    w.subgraph.revert(1);
    check(&w, &mut run, "a revert");
    run.kill();

    let mut run = tap.run();
    save(&w, count, 1000, false);
    check(&w, &mut run, "a second live version");
    w.subgraph.revert(1);
    check(&w, &mut run, "a look-up of older versions");
    run.terminate().succeeds();

    save(&w, count, bytes, true);
    unrelated_writes(&w.source, 20_000);
    let mut run = tap.run();
    check(&w, &mut run, "a backlog");
    run.terminate().succeeds();

    w.sink
        .run("update note set body = 'wrong' where id = 'large-1'");
    let (mut verify, mut peak) = (tap.spawn(&["verify", "pipeline.yaml"]), 0);
    eventually("verify ends", || {
        peak = verify.try_peak_data().unwrap_or(peak);
        !verify.is_alive()
    });
    verify.wait().fails(1, &[]).prints(&["large-1"]);
    println!("verify: {} MB", peak / 1_000_000);
    assert!(
        (1..DATA_LIMIT).contains(&peak),
        "verify took {} MB",
        peak / 1_000_000
    );
}

#[test]
fn a_row_over_128_mib_comes_through_the_log() {
    let w = notes();
    w.subgraph.block(&[set("note", "small")]);
    let mut run = w.tap(&mirror(NOTES, &[])).run();
    run.catch_up(&w.sink, &w.subgraph);
    run.until("it streams", || w.source.has("pg_stat_replication"));
    save(&w, 1, 135_000_000, true);
    // After a revert, the tables cannot stand in for the log.
    w.subgraph.block(&[]);
    w.subgraph.revert(1);
    run.catch_up(&w.sink, &w.subgraph);
    assert_eq!(
        w.sink.value("select max(octet_length(body)) from note"),
        "135000000"
    );
    assert!(!run.stderr().contains("retrying"));
}

#[test]
fn a_backlog_of_small_blocks_needs_no_temporary_folder() {
    let w = World::new();
    let parent = temp_dir();
    let folder = parent.path().join("absent");
    let tap = w
        .tap(&mirror(BOTH, BOTH))
        .env("TMPDIR", folder.to_str().unwrap());
    w.subgraph.bulk("account", 1500);
    tap.once().succeeds();
    (0..20).for_each(|_| _ = w.subgraph.bulk("account", 1500));
    let mut run = tap.run();
    ends_exact(&w, &mut run);

    // One block that does not fit in memory does need it.
    w.subgraph.bulk("account", 30_000);
    run.until_logged(&format!("a temporary file in {}", folder.display()));
    run.until_logged("set TMPDIR");
    std::fs::create_dir(&folder).unwrap();
    ends_exact(&w, &mut run);
}

/// Through a load, a backlog and a reload. `tap` has the sink.
fn assert_bounded(w: &World, tap: &Tap, count: usize, bytes: usize) {
    w.subgraph.block(&[]);
    for path in ["a load", "a backlog", "a reload"] {
        save(w, count, bytes, true);
        if path == "a reload" {
            let yaml = std::fs::read_to_string(tap.file()).unwrap();
            tap.edit(&yaml.replace("name: note,", "name: note, filter: \"id <> ''\","));
        }
        let (mut run, mut peak) = (tap.spawn(&["run", "--once", "pipeline.yaml"]), 0);
        eventually("it ends", || {
            peak = run.try_peak_data().unwrap_or_default().max(peak);
            !run.is_alive()
        });
        assert_eq!(
            run.wait().succeeds().stderr.contains("loading"),
            path != "a backlog"
        );
        println!("{path}: {} MB", peak / 1_000_000);
        assert!(
            (1..DATA_LIMIT).contains(&peak),
            "{path} took {} MB",
            peak / 1_000_000
        );
    }
}

#[cfg(feature = "clickhouse")]
#[test]
fn large_values_take_bounded_memory_into_clickhouse() {
    let (w, clickhouse) = (notes(), ClickHouse::new());
    let tap = w.tap(&pipeline_to(
        "type: clickhouse, table: note, secret_name: C",
        NOTES,
        &[],
    ));
    assert_bounded(&w, &tap.secret("C", &clickhouse.url()), 16, 10_000_000);
}

#[cfg(feature = "mysql")]
#[test]
fn large_values_take_bounded_memory_into_mysql() {
    let (w, db) = (notes(), MySql::new(Flavor::MariaDb));
    let tap = w.tap(&db.pipeline("", NOTES, &[]));
    assert_bounded(&w, &tap.secret("MYSQL", &db.url()), 16, 10_000_000);
}

#[cfg(feature = "kafka")]
#[test]
fn large_values_take_bounded_memory_into_kafka() {
    let (w, kafka) = (notes(), Kafka::shared());
    let topic = kafka.topic("large");
    let sink = format!("type: kafka, topic: {topic}, secret_name: K");
    let tap = w.tap(&format!(
        "name: {topic}\n{}",
        pipeline_to(&sink, NOTES, &[])
    ));
    assert_bounded(&w, &tap.secret("K", &kafka.secret()), 180, 900_000);
}
