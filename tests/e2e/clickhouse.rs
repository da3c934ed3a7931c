//! The ClickHouse sink, on ClickHouse's own engine.

use serde_json::json;

use crate::support::*;

const SINK: &str = "type: clickhouse, table: STREAM, secret_name: CLICKHOUSE";

fn setup(more_keys: &str, latest: &[&str], history: &[&str]) -> (World, ClickHouse, Tap) {
    let (w, clickhouse) = (World::new(), ClickHouse::new());
    let tap = w.tap(&pipeline_to(
        &format!("{SINK}, {more_keys}"),
        latest,
        history,
    ));
    let tap = tap.secret("CLICKHOUSE", &clickhouse.url());
    (w, clickhouse, tap)
}

#[test]
fn final_equals_a_real_graph_node_through_reorgs_and_kills() {
    let clickhouse = ClickHouse::new();
    let tap =
        Tap::new(&pipeline_to(SINK, ENTITIES, &["pool"])).secret("CLICKHOUSE", &clickhouse.url());
    through_reorgs_and_kills(
        &tap,
        || !clickhouse.state("account").is_empty(),
        |demo| {
            for table in ENTITIES {
                demo.assert_latest_rows(table, &clickhouse.state(table));
            }
            demo.assert_history_rows("pool", &clickhouse.state("pool_history"));
        },
    );
}

#[test]
fn the_default_types_lose_nothing() {
    let (w, clickhouse, tap) = setup("batch_size: 5", &["specimen"], &[]);
    write_awkward_values(&w.subgraph);
    tap.once().succeeds();
    w.subgraph
        .assert_latest_rows("specimen", &clickhouse.state("specimen"));
}

#[test]
fn a_reload_removes_what_vanished_and_keeps_pruned_history() {
    let (w, clickhouse, tap) = setup("", &["account"], &["account"]);
    through_a_reload(&w, &tap);
    w.subgraph
        .assert_latest_rows("account", &clickhouse.state("account"));
    w.subgraph
        .assert_history_rows("account", &clickhouse.state("account_history"));
}

#[test]
fn blocks_are_gathered_for_the_flush_interval_and_a_stop_loses_none() {
    let (w, clickhouse, tap) = setup("batch_flush_interval: 1h", &["account"], &[]);
    w.subgraph.bulk("account", 3);
    let mut run = tap.run();
    run.until_logged("; streaming");
    for _ in 0..10 {
        w.subgraph.bulk("account", 3);
    }
    let end = w.source.value("select pg_current_wal_lsn()");
    let read = format!("pg_stat_replication where write_lsn >= '{end}'");
    run.until("the blocks have been read", || w.source.has(&read));
    assert_eq!(clickhouse.state("account").len(), 3);
    run.terminate().succeeds();
    tap.once().succeeds();
    w.subgraph
        .assert_latest_rows("account", &clickhouse.state("account"));
}

#[test]
fn a_row_moves_within_a_custom_sort_key() {
    let (w, clickhouse, tap) = setup("primary_key_override: 'tier, name'", &["account"], &[]);
    w.subgraph.random_blocks(5);
    tap.once().succeeds();
    w.subgraph.random_batch(20);
    w.subgraph.revert(3);
    w.subgraph.random_blocks(2);
    tap.once().succeeds();
    w.subgraph
        .assert_latest_rows("account", &clickhouse.state("account"));
    let order = clickhouse
        .run("SELECT sorting_key FROM system.tables WHERE database = 'DB' AND name = 'account'");
    assert_eq!(order, [json!({"sorting_key": "tier, name, _gs_gid"})]);
}

#[test]
fn it_follows_a_dropped_table_an_outage_and_a_new_version() {
    let (w, clickhouse, tap) = setup("", &["account"], &[]);
    let proxy = Proxy::to(clickhouse.port);
    let agrees = |subgraph: &Imitation| {
        subgraph.lines_of("account", &clickhouse.state("account")) == subgraph.latest("account")
    };
    w.subgraph.bulk("account", 20);
    let mut run = tap
        .secret("CLICKHOUSE", &clickhouse.url_on(proxy.port))
        .run();
    run.until("it has loaded", || agrees(&w.subgraph));
    clickhouse.run("DROP TABLE DB.account");
    run.until("it has reloaded", || agrees(&w.subgraph));

    proxy.refuse();
    w.subgraph.bulk("account", 30);
    run.until_logged("ClickHouse at");
    proxy.resume();
    run.until("it has caught up", || agrees(&w.subgraph));

    let next = Imitation::deploy_with(&w.source, "demo", Layout::v2());
    next.skip_to(5);
    next.block(&[set("account", "new").with("nickname", "n")]);
    run.until("it has switched", || agrees(&next));
}

#[test]
fn a_value_that_does_not_fit_stops_the_pipeline_and_is_not_lost() {
    let (w, clickhouse, tap) = setup("schema_override: {balance: UInt256}", &["account"], &[]);
    w.subgraph
        .block(&[set("account", "rich").with("balance", "1".repeat(78))]);
    tap.once().succeeds();
    w.subgraph
        .assert_latest_rows("account", &clickhouse.state("account"));
    w.subgraph
        .block(&[set("account", "poor").with("balance", "-1")]);
    tap.once().fails(
        1,
        &[
            "account `poor` at block 2",
            "`balance` (UInt256)",
            "-1 does not fit",
        ],
    );

    clickhouse.run("ALTER TABLE DB.account MODIFY COLUMN balance String");
    tap.edit(&pipeline_to(SINK, &["account"], &[]));
    tap.once().succeeds();
    w.subgraph
        .assert_latest_rows("account", &clickhouse.state("account"));
}

#[test]
fn a_table_of_another_shape_is_named_before_any_write() {
    let (w, clickhouse, tap) = setup("", &["account"], &[]);
    w.subgraph.bulk("account", 3);
    clickhouse.run("CREATE DATABASE DB");
    let fitting = "CREATE OR REPLACE TABLE DB.account (vid Int64, block_range String, id String, name String, \
         balance String, tier LowCardinality(String), note String DEFAULT 'mine', _gs_chain String, _gs_gid String, \
         _gs_version UInt128, is_deleted UInt8) ENGINE = ReplacingMergeTree(_gs_version, is_deleted) ORDER BY id";
    for (from, to, cause) in [
        (
            "ReplacingMergeTree(_gs_version, is_deleted)",
            "MergeTree",
            "engine is MergeTree",
        ),
        ("balance String", "balance Int64", "`balance` is Int64"),
        ("name String,", "", "ADD COLUMN IF NOT EXISTS `name`"),
        (
            "BY id",
            "BY (tier, id)",
            "`tier` is not in the stream's key",
        ),
        ("BY id", "BY lower(id)", "would merge different rows"),
    ] {
        clickhouse.run(&fitting.replace(from, to));
        tap.once().fails(1, &["table `account`", cause]);
        w.assert_untouched();
    }
    clickhouse.run(fitting);
    tap.once().succeeds();
    w.subgraph
        .assert_latest_rows("account", &clickhouse.state("account"));
}

#[test]
fn bad_settings_are_named() {
    let (w, clickhouse, tap) = setup("", &["account"], &[]);
    w.subgraph.bulk("account", 1);
    let refused = tap
        .clone()
        .secret(
            "CLICKHOUSE",
            &clickhouse.url().replace("graphtap-password", "hunter2"),
        )
        .once();
    assert!(
        !refused
            .fails(1, &["authentication failed"])
            .stderr
            .contains("hunter2")
    );
    for (keys, cause) in [
        (
            "schema_override: {balanse: Int256}",
            "nearest names are `balance`",
        ),
        (
            "schema_override: {balance: Float64}",
            "Float64 cannot hold a BigInt exactly",
        ),
        ("schema_override: {balance: Uint7}", "unknown data type"),
        ("primary_key_override: nam", "nearest names are `name`"),
    ] {
        tap.edit(&pipeline_to(&format!("{SINK}, {keys}"), &["account"], &[]));
        tap.once().fails(1, &[cause]);
    }
    assert!(clickhouse.run("SHOW DATABASES LIKE 'DB'").is_empty());
}

#[test]
fn awkward_names_are_quoted_and_clashes_resolved() {
    let layout = Layout::entity("Note", "note", "isDeleted: Boolean", "is_deleted boolean");
    let (w, clickhouse) = (World::on(Postgres::start(), layout), ClickHouse::new());
    let sink = r#"type: clickhouse, table: "it's `a\\?", secret_name: CLICKHOUSE"#;
    w.subgraph
        .block(&[set("note", "a").with("is_deleted", true)]);
    w.tap(&pipeline_to(sink, &["note"], &[]))
        .secret("CLICKHOUSE", &clickhouse.url())
        .once()
        .succeeds();
    let rows = clickhouse.run(r#"SELECT id, is_deleted FROM DB."it's `a\\?" FINAL"#);
    assert_eq!(rows, [json!({"id": "a", "is_deleted": true})]);
}

#[test]
fn the_example_runs() {
    let (w, clickhouse, tap) = setup("", &[], &[]);
    w.subgraph
        .block(&[set("transfer", "\\x01").with("amount", -7)]);
    tap.edit(include_str!("../../config/clickhouse.yaml"));
    tap.once().succeeds();
    assert_eq!(
        clickhouse.run("SELECT toString(amount * 2) AS n FROM DB.transfer FINAL"),
        [json!({"n": "-14"})]
    );
}
