//! What a user may do to a table, before graphtap writes to it and after.

use super::{SINK, Setup, TABLE};
use crate::support::*;

#[test]
fn a_table_that_cannot_stay_exact_is_refused_before_any_write() {
    let s = Setup::new();
    let day = "toDate(vid) + INTERVAL 1 DAY";
    for (from, to, cause) in [
        ("_gs_gid)", format!("_gs_gid) TTL {day}"), "REMOVE TTL"),
        (
            "_gs_gid)",
            format!("_gs_gid) TTL {day} RECOMPRESS CODEC(ZSTD), {day} GROUP BY id"),
            "GROUP BY id removes rows",
        ),
        ("name String", format!("name String TTL {day}"), "column `name` clears"),
        ("name String", "name String EPHEMERAL".into(), "`name` is EPHEMERAL"),
        ("name String", "name String MATERIALIZED id".into(), "REMOVE MATERIALIZED"),
        ("name String", "name String ALIAS id".into(), "REMOVE ALIAS"),
        ("(_gs_version, ", "(vid, ".into(), "engine is ReplacingMergeTree(vid, is_deleted)"),
        ("ORDER", "PARTITION BY is_deleted ORDER".into(), "partitioned by `is_deleted`"),
        (
            "UInt8) ENGINE = ReplacingMergeTree(_gs_version, is_deleted)",
            "UInt8, at Date DEFAULT today()) ENGINE = ReplacingMergeTree(_gs_version, is_deleted) PARTITION BY at".into(),
            "partitioned by `at`",
        ),
    ] {
        s.clickhouse.run(&TABLE.replacen(from, &to, 1));
        s.tap.validate().fails(1, &["table `account`", cause]);
    }
    s.tap.once().fails(1, &["partitioned by `at`"]);
    s.w.assert_untouched();

    s.clickhouse
        .run(&format!("{TABLE} TTL {day} RECOMPRESS CODEC(ZSTD)"));
    s.clickhouse.run(&format!(
        "ALTER TABLE DB.account ADD COLUMN note String TTL {day} COMMENT ' TTL ', \
         ADD COLUMN float Float64 MATERIALIZED toFloat64(balance)"
    ));
    s.clickhouse.run(
        "CREATE TABLE DB.graphtap_checkpoints (pipeline String, sequence UInt64, checkpoint String) \
         ENGINE = ReplacingMergeTree ORDER BY pipeline",
    );
    s.tap
        .validate()
        .fails(1, &["`graphtap_checkpoints`", "(sequence)"]);
    s.clickhouse.run("DROP TABLE DB.graphtap_checkpoints");
    s.w.subgraph.block(&[set("account", "gone")]);
    s.tap.once().succeeds();
    s.w.subgraph.block(&[remove("account", "gone")]);
    s.tap.once().succeeds();
    s.assert_exact();
}

#[test]
fn a_row_policy_is_named() {
    let database = "policed".into();
    let s = Setup::on(ClickHouse {
        database,
        ..ClickHouse::new()
    });
    s.clickhouse.run(TABLE);
    s.tap
        .validate()
        .fails(1, &["table `account`", "row policy"]);
    s.clickhouse
        .run("INSERT INTO DB.account (id) VALUES ('theirs')");
    s.tap.once().fails(1, &["a row policy hides rows"]);
    s.w.assert_untouched();
}

#[test]
fn lost_and_changed_rows_are_loaded_again() {
    let s = Setup::new();
    let mut run = s.tap.run();
    run.until("it has loaded", || s.is_exact());
    for damage in [
        "TRUNCATE TABLE DB.account",
        "ALTER TABLE DB.account DROP COLUMN name",
        "DELETE FROM DB.account WHERE id != 'busy'",
    ] {
        s.clickhouse.run(damage);
        s.w.subgraph.block(&[set("account", "busy")]);
        run.until(damage, || s.is_exact());
    }
    run.terminate().succeeds();
    for damage in [
        "DETACH PARTITION tuple()",
        "CLEAR COLUMN balance SETTINGS mutations_sync = 1",
    ] {
        s.clickhouse
            .run(&format!("ALTER TABLE DB.account {damage}"));
        s.tap.once().succeeds();
        s.assert_exact();
    }
}

#[test]
fn a_dropped_part_is_noticed_though_later_ones_make_up_the_count() {
    let s = Setup::new();
    s.tap.once().succeeds();
    s.clickhouse.run("SYSTEM STOP MERGES DB.account");
    for id in ["lost", "kept"] {
        s.w.subgraph.block(&[set("account", id)]);
        s.tap.once().succeeds();
    }
    let part = s.value("SELECT _part FROM DB.account WHERE id = 'lost'");
    let part = part.as_str().unwrap();
    s.clickhouse
        .run(&format!("ALTER TABLE DB.account DROP PART '{part}'"));
    s.clickhouse
        .run("INSERT INTO DB.account (id, is_deleted) VALUES ('theirs', 1)");
    s.tap.once().succeeds();
    s.assert_exact();
}

#[test]
fn merges_and_harmless_changes_reload_nothing_and_harmful_ones_stop_the_sink() {
    let s = Setup::new();
    s.tap.once().succeeds();
    let epochs = "SELECT toString(max(bitShiftRight(_gs_version, 96))) FROM DB.account";
    let loaded = s.value(epochs);
    let mut run = s.tap.run();
    for change in [
        "OPTIMIZE TABLE DB.account FINAL",
        "ALTER TABLE DB.account ADD COLUMN mine String, ADD INDEX i name TYPE minmax",
    ] {
        s.w.subgraph.block(&[set("account", "busy")]);
        run.until("it has the block", || s.is_exact());
        s.clickhouse.run(change);
    }
    run.terminate().succeeds();
    s.tap.once().succeeds();
    assert_eq!(s.value(epochs), loaded);

    let mut run = s.tap.run();
    s.w.subgraph.block(&[set("account", "busy")]);
    run.until("it has the block", || s.is_exact());
    s.clickhouse
        .run("ALTER TABLE DB.account MODIFY TTL insert_time + INTERVAL 1 YEAR");
    run.wait().fails(1, &["REMOVE TTL"]);
    s.tap
        .on_file(&["verify"])
        .fails(1, &[])
        .prints(&["REMOVE TTL"]);

    s.clickhouse.run("ALTER TABLE DB.account REMOVE TTL");
    let mut run = s.tap.run();
    s.w.subgraph
        .block(&[set("account", "busy").with("balance", 7)]);
    run.until("it has the block", || s.is_exact());
    s.clickhouse
        .run("ALTER TABLE DB.account MODIFY COLUMN vid Nullable(Float64)");
    s.w.subgraph.block(&[set("account", "busy")]);
    run.wait().fails(1, &["`vid` is Nullable(Float64)"]);
}

#[test]
fn a_partitioned_table_is_exact_in_each_partition() {
    let s = Setup::new();
    s.clickhouse
        .run(&format!("{TABLE} PARTITION BY (_gs_chain, tier, vid % 3)"));
    let assert_exact = || {
        s.tap.once().succeeds();
        s.assert_exact();
        let apart = "SELECT count() FROM DB.account FINAL \
                     SETTINGS do_not_merge_across_partitions_select_final = 1";
        assert_eq!(s.value(apart), s.w.subgraph.latest("account").len());
    };
    s.w.subgraph.random_blocks(5);
    assert_exact();
    s.w.subgraph.random_blocks(20);
    s.w.subgraph.revert(3);
    s.w.subgraph.random_batch(10);
    assert_exact();
    s.tap.on_file(&["verify"]).succeeds();

    // A row that is left behind shows only once its partition is read by itself.
    s.clickhouse.run(
        "INSERT INTO DB.account SELECT * REPLACE (vid + 1 AS vid, toUInt128(1) AS _gs_version, \
         'ghost' AS tier) FROM DB.account FINAL LIMIT 1",
    );
    s.tap.on_file(&["verify"]).fails(1, &[]).prints(&["extra"]);

    let partition = s.value("SELECT any(_partition_id) FROM DB.account FINAL");
    let partition = partition.as_str().unwrap();
    s.clickhouse.run(&format!(
        "ALTER TABLE DB.account DROP PARTITION ID '{partition}'"
    ));
    s.w.subgraph.random_blocks(10);
    assert_exact();
}

#[test]
fn a_dropped_field_is_null_in_every_row() {
    let (w, clickhouse) = (
        World::on(Postgres::start(), Layout::v2()),
        ClickHouse::new(),
    );
    let tap = w.tap(&pipeline_to(SINK, &[], &["account"]));
    let tap = tap.secret("CLICKHOUSE", &clickhouse.url());
    for _ in 0..4 {
        w.subgraph
            .block(&[set("account", "a").with("nickname", "n")]);
    }
    tap.once().succeeds();
    let next = Imitation::deploy_with(&w.source, "demo", Layout::v1());
    for _ in 0..4 {
        next.block(&[set("account", "a")]);
    }
    next.prune_by_delete(3);
    tap.clone().arg("--accept-loss").once().succeeds();
    let rows = clickhouse.state("account_history");
    assert_eq!(rows.len(), w.source.count(&next.table("account")));
    assert!(rows.iter().all(|row| row["nickname"].is_null()), "{rows:?}");
}
