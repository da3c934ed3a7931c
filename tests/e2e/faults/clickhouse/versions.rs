//! Which of two rows wins, when writes repeat or come late.

use super::{SINK, Setup, TABLE};
use crate::support::*;

#[test]
fn a_reloads_tombstones_lose_to_its_rows() {
    let s = Setup::new();
    s.w.subgraph.block(&[set("account", "doomed")]);
    s.tap.once().succeeds();
    lose_slot(&s.w.source);
    s.w.subgraph.block(&[remove("account", "doomed")]);
    s.clickhouse.run("TRUNCATE TABLE DB.graphtap_checkpoints");
    s.tap.once().succeeds();
    s.assert_exact();
    // A replica that lacks a row of the reload would write such a tombstone for it.
    s.clickhouse.run(
        "INSERT INTO DB.account SELECT * REPLACE (1 AS is_deleted, \
         (SELECT max(_gs_version) FROM DB.account WHERE id = 'doomed') AS _gs_version) \
         FROM DB.account FINAL",
    );
    s.assert_exact();
}

#[test]
fn a_lost_checkpoint_leaves_no_stale_row_though_the_epochs_are_ahead_of_the_clock() {
    let s = Setup::new();
    s.w.subgraph.block(&[set("account", "doomed")]);
    s.tap.once().succeeds();
    // As after the loads of many subgraphs, each of which takes the next second.
    s.w.source.run(
        "update graphtap.positions
         set checkpoint = jsonb_set(checkpoint::jsonb, '{checkpoint,epoch}', '4000000000')::text
         where destination like 'clickhouse %'",
    );
    for writes in [vec![], vec![remove("account", "doomed")]] {
        s.w.subgraph.block(&writes);
        s.clickhouse.run("TRUNCATE TABLE DB.graphtap_checkpoints");
        s.tap.once().succeeds();
        s.assert_exact();
    }
    let epoch =
        "SELECT toString(bitShiftRight(max(_gs_version), 96)) FROM DB.account WHERE id != 'doomed'";
    assert_eq!(s.value(epoch), "4000000002");
}

#[test]
fn an_insert_that_repeats_another_is_stored() {
    let s = Setup::new();
    s.clickhouse.run(&format!(
        "{TABLE} SETTINGS non_replicated_deduplication_window = 100"
    ));
    // A sink that is away keeps the WAL, so that the block is repeated and not reloaded.
    let away = Proxy::to(s.w.postgres.port);
    let tap = s.tap.clone().secret("SINK", &s.w.sink.url_via(&away));
    tap.edit(&format!(
        "{}\n  away: {{type: postgres, from: account, schema: public, table: account, secret_name: SINK}}",
        pipeline_to(SINK, &["account"], &[]).trim_end()
    ));
    tap.once().succeeds();
    away.refuse();
    s.clickhouse
        .run("CREATE TABLE DB.saved ENGINE = Log AS SELECT * FROM DB.graphtap_checkpoints FINAL");
    s.w.subgraph.block(&[set("account", "a").with("name", "x")]);
    let deliver = || {
        let mut run = tap.run();
        run.until("the row is right", || s.is_exact());
        assert!(!run.terminate().stderr.contains("loading"));
    };
    deliver();
    s.clickhouse.run(
        "INSERT INTO DB.account SELECT * REPLACE ('y' AS name) FROM DB.account WHERE id = 'a'",
    );
    s.clickhouse.run("TRUNCATE TABLE DB.graphtap_checkpoints");
    s.clickhouse
        .run("INSERT INTO DB.graphtap_checkpoints SELECT * FROM DB.saved");
    assert!(!s.is_exact());
    deliver();
}

#[test]
fn a_late_checkpoint_of_an_earlier_process_loses() {
    let s = Setup::new();
    s.tap.once().succeeds();
    s.clickhouse
        .run("CREATE TABLE DB.saved ENGINE = Log AS SELECT * FROM DB.graphtap_checkpoints FINAL");
    s.w.subgraph.random_blocks(3);
    s.tap.once().succeeds();
    let checkpoint = "SELECT checkpoint FROM DB.graphtap_checkpoints FINAL";
    let newer = s.value(checkpoint);
    s.clickhouse.run(
        "INSERT INTO DB.graphtap_checkpoints SELECT pipeline, sequence + 1000000, checkpoint FROM DB.saved",
    );
    assert_eq!(s.value(checkpoint), newer);
}

#[test]
fn verify_sees_a_row_that_outranks_all_of_the_pipelines() {
    let s = Setup::new();
    s.w.subgraph.block(&[set("account", "a")]);
    s.tap.once().succeeds();
    s.clickhouse.run(
        "INSERT INTO DB.account SELECT * REPLACE ('wrong' AS name, \
         _gs_version + bitShiftLeft(toUInt128(1), 96) AS _gs_version) FROM DB.account WHERE id = 'a'",
    );
    s.tap
        .on_file(&["verify"])
        .fails(1, &[])
        .prints(&["changed"]);
}
