//! The queries that people write, as their readers see them.

use serde_json::Value;

use super::{Transform, assert_results, create_views, lines, pipeline};
use crate::support::*;

const SOURCES: &[&str] = &["account", "pool", "transfer", "market_daily_snapshot"];

const TRANSFORMS: &[Transform<'_>] = &[
    Transform {
        name: "volume",
        key: "pool, week",
        sql: "SELECT pool, day / 7 AS week, SUM(daily_volume_usd) AS volume, COUNT(*) AS days
              FROM market_daily_snapshot GROUP BY pool, day / 7",
    },
    Transform {
        name: "named",
        key: "id",
        sql: "SELECT t.id, t.amount, a.name AS sender, b.name AS receiver FROM transfer t
              LEFT JOIN account a ON a.id = t.\"from\" LEFT JOIN account b ON b.id = t.\"to\"",
    },
    Transform {
        name: "leaders",
        key: "place",
        sql: "SELECT * FROM (SELECT id, balance, ROW_NUMBER() OVER (ORDER BY balance DESC, vid) AS place
              FROM account) ranked WHERE place <= 3",
    },
    Transform {
        name: "totals",
        key: "name",
        sql: "SELECT 'pools' AS name, COUNT(*) AS n, MAX(liquidity) AS most FROM pool",
    },
];

fn yaml() -> String {
    pipeline(SOURCES, TRANSFORMS).replace("\\\"", "`")
}

fn world() -> World {
    let w = World::new();
    w.subgraph.random_blocks(12);
    let transfer = set("transfer", r"\xff").with("from", "a").with("to", "b");
    w.subgraph.block(&[set("account", "a"), transfer]);
    create_views(&w.subgraph, SOURCES);
    w
}

fn lose_state(tap: &Tap) {
    std::fs::remove_dir_all(tap.state_dir()).unwrap();
}

/// Each row's place on disk, which any write changes.
fn row_versions(sink: &Db) -> Vec<String> {
    let select =
        |it: &Transform<'_>| format!("select concat(xmin, ctid, _gs_gid) from {}", it.name);
    let mut rows = sink.column(&Vec::from_iter(TRANSFORMS.iter().map(select)).join(" union all "));
    rows.sort();
    rows
}

#[test]
fn results_follow_blocks_reorgs_gaps_and_a_lost_state() {
    let w = world();
    let tap = w.tap(&yaml()).chunk_rows(5);
    tap.validate().succeeds().prints(&["load", "public.volume"]);
    let check = || {
        tap.once().succeeds();
        assert_results(&w.source, &w.sink, TRANSFORMS);
        assert!(w.subgraph.is_delivered_to(&w.sink));
    };
    check();
    assert!(w.sink.has("named where sender is not null"));
    let key =
        "select pg_get_constraintdef(oid) from pg_constraint where conrelid = 'volume'::regclass";
    assert_eq!(w.sink.value(key), "PRIMARY KEY (pool, week)");

    w.subgraph.random_batch(4);
    w.subgraph.revert(6);
    w.subgraph.random_blocks(3);
    assert!(!tap.once().succeeds().stderr.contains("load"));
    assert_results(&w.source, &w.sink, TRANSFORMS);

    let before = row_versions(&w.sink);
    lose_state(&tap);
    tap.once().succeeds().logs(&["building its state again"]);
    assert_eq!(row_versions(&w.sink), before);

    w.subgraph.random_blocks(5);
    lose_slot(&w.source);
    check();

    tap.on_file(&["verify"]).succeeds().prints(&["volume"]);
    w.sink.run("update totals set n = n + 1");
    tap.on_file(&["verify"]).fails(1, &[]);
    tap.on_file(&["verify", "--repair"]).succeeds();
    w.sink.run("drop table leaders");
    check();

    tap.on_file(&["delete", "--yes"]).succeeds();
    assert_eq!(std::fs::read_dir(tap.state_dir()).unwrap().count(), 0);
}

#[test]
fn a_result_commits_with_its_inputs_tables_also_across_subgraphs_and_versions() {
    let w = World::new();
    let other = Imitation::deploy(&w.source, "other");
    w.subgraph.random_blocks(8);
    other.random_blocks(20);
    let both = [Transform {
        name: "sums",
        key: "id",
        sql: "SELECT id, account.balance + theirs.balance AS total FROM account FULL JOIN theirs USING (id)",
    }];
    let mut yaml = pipeline(&["account"], &both).replace(
        "transforms:",
        "  theirs: {type: subgraph_entity, name: account, subgraphs: [{name: other}], confirmations: 2}\ntransforms:",
    );
    for name in ["account", "theirs"] {
        yaml += &format!(
            "  {name}: {{type: postgres, from: {name}, schema: public, table: {name}, secret_name: SINK}}\n"
        );
    }
    let tap = w.tap(&yaml);
    tap.once().succeeds();
    let differences = format!(
        "((select id, total from sums except {0}) union all ({0} except select id, total from sums)) d",
        both[0].sql
    );
    let mut run = tap.run();
    let mut watch = |what: &str, is_done: &mut dyn FnMut() -> bool| {
        run.until(what, || {
            assert_eq!(w.sink.count(&differences), 0);
            is_done()
        })
    };
    let writers = [w.subgraph.keep_writing(), other.keep_writing()];
    let goal = w.subgraph.head().map(|head| head + 20);
    watch("blocks", &mut || w.sink.progress(&w.subgraph.id) > goal);
    drop(writers);

    for (name, old) in [("other", &other), ("demo", &w.subgraph)] {
        let next = Imitation::deploy_pending(&w.source, name, Layout::v2());
        next.random_batch(10);
        next.skip_to(old.head().unwrap() + 300);
        next.promote();
        watch("the new version", &mut || {
            w.sink.progress(&next.id).is_some()
        });
    }
    assert!(w.sink.has("sums"));
    run.terminate().succeeds();
    tap.on_file(&["verify"]).succeeds();
}

fn brief(events: &[Value], columns: [&str; 2]) -> String {
    let brief = |event: &Value| {
        let row = if event["op"] == "d" {
            &event["before"]
        } else {
            &event["after"]
        };
        format!(
            "{}{}:{}={}",
            event["op"], event["source"]["block"], row[columns[0]], row[columns[1]]
        )
    };
    let mut events = Vec::from_iter(events.iter().map(|event| brief(event).replace('"', "")));
    events.sort();
    events.join(" ")
}

fn printing(sql: &str, key: &str) -> String {
    let yaml = pipeline(
        &["account"],
        &[Transform {
            name: "out",
            key,
            sql,
        }],
    );
    format!(
        "{}sinks:\n  print: {{type: print, from: out}}\n",
        yaml.split("sinks:").next().unwrap()
    )
}

fn account(id: &str, tier: &str, balance: i32) -> Write {
    set("account", id)
        .with("tier", tier)
        .with("balance", balance)
}

#[test]
fn each_block_gives_each_key_at_most_one_event() {
    let w = World::new();
    w.subgraph
        .block(&[account("a", "GOLD", 1), account("b", "GOLD", 2)]);
    let tap = w.tap(&printing(
        "SELECT tier, SUM(balance) AS total FROM account GROUP BY tier",
        "tier",
    ));
    let events = || brief(&tap.once().succeeds().json_lines(), ["tier", "total"]);
    assert_eq!(events(), "r1:GOLD=3");
    w.subgraph.batch(&[
        vec![account("a", "GOLD", 10), account("b", "GOLD", 20)],
        vec![account("a", "GOLD", 20), account("b", "GOLD", 10)],
        vec![account("a", "SILVER", 5), remove("account", "b")],
    ]);
    assert_eq!(events(), "c4:SILVER=5 d4:GOLD=30 u2:GOLD=30");
    w.subgraph.revert(3);
    assert_eq!(events(), "c1:GOLD=3 d1:SILVER=5");
}

#[test]
fn under_a_shared_key_the_newest_row_wins_and_the_one_before_returns() {
    let w = World::new();
    w.subgraph.block(&[account("b", "GOLD", 1)]);
    w.subgraph.block(&[account("a", "GOLD", 2)]);
    let tap = w.tap(&printing("SELECT tier, balance FROM account", "tier"));
    let events = || brief(&tap.once().succeeds().json_lines(), ["tier", "balance"]);
    assert_eq!(events(), "r2:GOLD=2");
    w.subgraph.block(&[account("b", "GOLD", 3)]);
    w.subgraph.block(&[remove("account", "b")]);
    w.subgraph.block(&[remove("account", "a")]);
    assert_eq!(events(), "d5:GOLD=2 u3:GOLD=3 u4:GOLD=2");
}

#[test]
fn only_an_error_in_a_whole_blocks_state_stops_the_sink() {
    let w = World::new();
    w.subgraph
        .block(&[account("a", "GOLD", 0), account("b", "GOLD", 4)]);
    let tap = w
        .tap(&printing(
            "SELECT tier, 8 / SUM(balance) AS part FROM account GROUP BY tier",
            "tier",
        ))
        .chunk_rows(1);
    let events = || brief(&tap.once().succeeds().json_lines(), ["tier", "part"]);
    assert_eq!(events(), "r1:GOLD=2");
    w.subgraph
        .block(&[account("a", "GOLD", -4), account("b", "GOLD", 5)]);
    assert_eq!(events(), "u2:GOLD=8");
    w.subgraph.block(&[account("a", "GOLD", -5)]);
    tap.once().fails(
        1,
        &["transform `out`, line 1", "division by zero", "NULLIF"],
    );
}

#[test]
fn a_preview_shows_the_whole_result() {
    let w = world();
    let tap = w.tap(&yaml());
    let rows = tap
        .command(&["preview", "pipeline.yaml", "totals", "--json"])
        .succeeds()
        .json_lines();
    let expected = lines(
        &w.source,
        [("n", "select count(*) as n from pool")].into_iter(),
    );
    assert_eq!(
        [format!("n {{\"n\": {}}}", rows[0]["n"].as_str().unwrap())],
        &expected[..]
    );
    tap.on_file(&["preview"])
        .succeeds()
        .prints(&["leaders: key place; 3 rows"]);
    w.assert_untouched();
    assert_eq!(std::fs::read_dir(tap.state_dir()).unwrap().count(), 0);
}

#[test]
fn a_pipeline_without_state_needs_no_folder() {
    let w = world();
    let tap = w.tap(&mirror(&["account"], &[]));
    tap.once().succeeds();
    assert!(!tap.state_dir().exists());
}

#[test]
fn a_condition_is_guarded_by_those_before_it_and_an_entity_has_one_gid() {
    let w = World::new();
    w.subgraph
        .block(&[account("a", "GOLD", 0), account("b", "GOLD", 4)]);
    let sql = "WITH w AS (SELECT _gs_gid AS g, * FROM account) SELECT x.id, y.balance FROM w x
               JOIN w y ON x.g = y.g WHERE x.balance > 0 AND 8 / y.balance = 2";
    let events = w.tap(&printing(sql, "id")).once().succeeds().json_lines();
    assert_eq!(brief(&events, ["id", "balance"]), "r1:b=4");
}

#[test]
fn a_version_that_drops_a_field_of_a_result_needs_consent() {
    let w = World::on(Postgres::start(), Layout::v2());
    w.subgraph.block(&[account("a", "GOLD", 1)]);
    let tap = w.tap(&printing("SELECT * FROM account", "tier"));
    tap.once().succeeds();
    Imitation::deploy(&w.source, "demo").random_blocks(3);
    tap.once().fails(1, &["has no field `account.nickname`"]);
}
