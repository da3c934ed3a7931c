//! The replication connection, under huge transactions and on a slow network.

use super::accounts;
use crate::positions::{BOTH, ends_exact, started, unrelated_writes};
use crate::support::*;

const SPILLED: &str = "select spill_bytes from pg_stat_replication_slots";

fn until_streaming(w: &World, run: &mut Running) {
    run.until("it streams", || {
        w.source
            .has("pg_stat_replication where state = 'streaming'")
    });
}

#[test]
fn a_huge_transaction_on_other_tables_is_not_spilled_in_the_source() {
    let w = World::on(
        Postgres::with(&["logical_decoding_work_mem=256kB"]),
        Layout::v1(),
    );
    let mut run = started(&w, &w.tap(&mirror(BOTH, BOTH)));
    until_streaming(&w, &mut run);
    unrelated_writes(&w.source, 5000);
    w.subgraph.random_blocks(2);
    ends_exact(&w, &mut run);
    run.until("the server has counted it", || {
        w.source
            .has("pg_stat_replication_slots where spill_bytes + stream_bytes > 2e6")
    });
    assert_eq!(w.source.value(SPILLED), "0");
}

#[test]
fn of_a_transaction_that_arrives_in_parts_only_what_commits_counts() {
    let w = World::on(
        Postgres::with(&["logical_decoding_work_mem=64kB"]),
        Layout::v1(),
    );
    w.subgraph.bulk("account", 2000);
    let mut run = started(&w, &w.tap(&mirror(BOTH, BOTH)));
    until_streaming(&w, &mut run);
    let wipe = format!("delete from {}", w.subgraph.table("account"));
    w.source.run(&format!("begin; {wipe}; rollback"));

    let writes = Vec::from_iter((0..300).map(|n| set("account", &format!("new{n}"))));
    let block = w.subgraph.batch_sql(&[writes]);
    let mut writer = w.source.client();
    let undone = format!(
        "savepoint a; savepoint b; {wipe} where vid % 2 = 0; release b; {wipe}; rollback to a"
    );
    writer
        .batch_execute(&format!("begin; {undone}; {block}; {undone}"))
        .unwrap();
    // Another transaction's parts come in between.
    unrelated_writes(&w.source, 500);
    writer.batch_execute("commit").unwrap();
    ends_exact(&w, &mut run);
    w.subgraph.bulk("account", 2000);
    w.subgraph.revert(1);
    w.subgraph.random_blocks(2);
    ends_exact(&w, &mut run);
    assert!(!run.stderr().contains("reloading"));
}

#[test]
fn a_role_that_loses_replication_stops_the_pipeline() {
    let w = World::new();
    w.postgres.role("tap", "replication");
    w.subgraph.give_to("tap");
    w.source.run("grant create on database source to tap");
    let mut run = started(&w, &accounts(&w).source(&w.source.url_as("tap")));
    until_streaming(&w, &mut run);
    w.source.run("alter role tap noreplication");
    w.source
        .run("select pg_terminate_backend(pid) from pg_stat_replication");
    run.until_logged("the REPLICATION privilege");
    assert!(!run.stderr().contains("walsender; retrying"));
    run.wait().fails(1, &["REPLICATION"]);
}
