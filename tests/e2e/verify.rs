//! `graphtap verify`: it finds what differs, raises no false alarm, and mends with `--repair`.

use serde_json::{Value, json};

use crate::support::*;

/// What differs, as `{TARGET: {KIND: [KEY...]}}`, or `{TARGET: RESULT}` without a comparison.
#[track_caller]
pub fn problems(tap: &Tap, args: &[&str]) -> Value {
    let output = tap.on_file(&[&["verify", "--json"], args].concat());
    let report = output.json();
    let mut problems = json!({});
    for feed in report["feeds"].as_array().unwrap() {
        let target = feed["target"]
            .as_str()
            .unwrap()
            .trim_start_matches("public.");
        match feed["result"].as_str().unwrap() {
            "equal" => {}
            "different" => {
                for kind in ["missing", "extra", "changed", "foreign"] {
                    let mut keys = feed[kind]["keys"].as_array().unwrap().clone();
                    keys.sort_by_key(Value::to_string);
                    if !keys.is_empty() {
                        problems[target][kind] = keys.into();
                    }
                }
            }
            other => problems[target] = other.into(),
        }
    }
    let ok = problems == json!({});
    assert_eq!(
        (&report["ok"], output.code),
        (&json!(ok), Some((!ok).into()))
    );
    problems
}

#[track_caller]
fn assert_clean(tap: &Tap) {
    assert_eq!(problems(tap, &[]), json!({}));
}

fn accounts(ids: &[&str]) -> Vec<Write> {
    ids.iter().map(|id| set("account", id)).collect()
}

/// The accounts through SQL, into the table `account`. `keys` are the sink's.
fn transformed(sql: &str, key: &str, keys: &str) -> String {
    format!(
        "sources: {{account: {{type: subgraph_entity, name: account, subgraphs: [{{name: demo}}]}}}}
transforms: {{shaped: {{sql: \"{sql}\", primary_key: {key}}}}}
sinks: {{out: {{type: postgres, from: shaped, schema: public, table: account, secret_name: SINK, {keys}}}}}"
    )
}

/// Loses `b`, changes `c`, and adds `ghost`.
const DAMAGE: &str = "
    delete from account where id = 'b';
    update account set balance = balance + 1 where id = 'c';
    create temp table ghost on commit drop as select * from account where id = 'a';
    update ghost set id = 'ghost', _gs_gid = left(_gs_gid, 11) || md5('ghost');
    insert into account select * from ghost";

#[test]
fn it_names_the_keys_that_differ_and_mends_only_those() {
    let copy = mirror(&["account"], &[]);
    let shaped = transformed("select id, balance from account", "id", "");
    for (yaml, with_writer) in [(&copy, true), (&copy, false), (&shaped, true)] {
        let w = World::new();
        w.subgraph.block(&accounts(&["a", "b"]));
        w.subgraph.bulk("account", 100);
        w.subgraph.block(&accounts(&["c"]));
        let tap = w.tap(yaml).chunk_rows(10);
        tap.once().succeeds();
        let _run = with_writer.then(|| {
            let mut run = tap.run();
            w.subgraph.block(&[]);
            run.catch_up(&w.sink, &w.subgraph);
            run
        });
        tap.on_file(&["verify"])
            .succeeds()
            .prints(&["public.account", "equal at block"]);

        w.sink.run(DAMAGE);
        let expected = json!({"account": {"missing": ["b"], "changed": ["c"], "extra": ["ghost"]}});
        assert_eq!(problems(&tap, &[]), expected);
        let shown = tap.on_file(&["verify"]);
        shown
            .fails(1, &["--repair"])
            .prints(&["1 missing: b", "1 changed: c", "1 extra: ghost"]);

        let untouched = || {
            w.sink
                .column("select xmin from account where id not in ('b', 'c', 'ghost') order by id")
        };
        let before = untouched();
        tap.on_file(&["verify", "--repair"])
            .succeeds()
            .prints(&["repaired"]);
        assert_eq!(untouched(), before);
        let balances = "select id || balance from account order by 1";
        let live = balances.replace("account", "sgd1.account where upper_inf(block_range)");
        assert_eq!(w.sink.column(balances), w.source.column(&live));
    }
}

#[test]
fn digests_spare_a_plain_copy_the_reading_of_its_rows() {
    let w = World::on(Postgres::with(&["log_statement=all"]), Layout::v1());
    ENTITIES
        .iter()
        .for_each(|table| _ = w.subgraph.bulk(table, 40));
    w.subgraph.bulk("pool", 400);
    w.subgraph.random_blocks(10);
    let tap = w.tap(&mirror(ENTITIES, MUTABLE)).chunk_rows(20);
    tap.once().succeeds();
    w.subgraph.random_blocks(3);
    let reads = || w.postgres.log().matches("copy (select").count();
    let loaded = reads();
    assert_clean(&tap);
    assert_eq!(reads(), loaded);

    let id = w
        .sink
        .value("select '0x' || encode(id, 'hex') from pool order by vid limit 1");
    w.sink
        .run("update pool set name = name || '!' where vid = (select min(vid) from pool)");
    assert_eq!(problems(&tap, &[]), json!({"pool": {"changed": [id]}}));
    // One range of twenty, and the five that the scan reads ahead.
    let chunks = reads() - loaded;
    assert!((1..=6).contains(&chunks), "{chunks} chunks were read");
}

#[test]
fn there_is_no_false_alarm_while_the_source_reorgs_and_prunes() {
    let w = World::new();
    w.subgraph.random_blocks(30);
    let mut yaml = mirror(&["account", "specimen"], &["pool"]);
    let mut tap = w.tap("").chunk_rows(50);
    let streams = cfg!(feature = "kafka").then_some(["account", "pool_history"]);
    for stream in streams.into_iter().flatten() {
        let topic = Kafka::shared().topic("verified");
        yaml = format!(
            "{yaml}  {topic}: {{type: kafka, from: {stream}, topic: {topic}, secret_name: KAFKA}}\n"
        );
        tap = tap.secret("KAFKA", &Kafka::shared().secret());
    }
    tap.edit(&format!("name: moving-{}\n{yaml}", w.postgres.port));
    tap.once().succeeds();
    let _run = tap.run();
    let writer = w.subgraph.keep_writing_and_pruning();
    let mut conclusive = std::collections::BTreeMap::new();
    eventually("verify has often judged each moving feed", || {
        let report = tap
            .on_file(&["verify", "--json", "--patience", "1s"])
            .json();
        for feed in report["feeds"].as_array().unwrap() {
            assert!(
                feed["result"] == "equal" || feed["result"] == "inconclusive",
                "{feed}"
            );
            *conclusive.entry(feed["target"].to_string()).or_insert(0) +=
                usize::from(feed["result"] == "equal");
        }
        conclusive.values().sum::<usize>() >= 20
            && conclusive.values().all(|times| *times >= 3)
            && w.subgraph.earliest_block() > 0
    });
    writer.stop();
    assert_clean(&tap);
}

#[test]
fn a_stopped_sink_is_judged_at_its_own_block_until_the_source_cannot_say() {
    let w = World::new();
    let block = w.subgraph.random_blocks(5);
    let tap = w.tap(&mirror(&["account"], &[]));
    assert_eq!(problems(&tap, &[]), json!({"account": "absent"}));
    w.assert_untouched();
    tap.once().succeeds();
    w.subgraph.random_blocks(5);
    tap.on_file(&["verify"])
        .succeeds()
        .prints(&[&format!("equal at block {block}")]);

    w.subgraph.revert(1);
    assert_clean(&tap);
    w.subgraph.revert_to(block - 1);
    w.subgraph.block(&accounts(&["other fork"]));
    tap.on_file(&["verify"])
        .fails(1, &["inconclusive"])
        .prints(&["reorg"]);
    tap.once().succeeds();
    w.subgraph.prune_by_delete(w.subgraph.random_blocks(5));
    tap.on_file(&["verify"])
        .fails(1, &["inconclusive"])
        .prints(&["pruned"]);
    assert_eq!(problems(&tap, &["--repair"]), json!({}));

    w.sink.run("drop table account");
    assert_eq!(problems(&tap, &[]), json!({"account": "absent"}));
    assert_eq!(problems(&tap, &["--repair"]), json!({}));
    w.assert_mirrored(&["account"], &[]);
}

#[test]
fn pruned_history_is_allowed_for_and_survives_a_repair() {
    let w = World::new();
    let tap = w.tap(&mirror(&[], &["account"]));
    (0..6).for_each(|_| _ = w.subgraph.block(&accounts(&["a"])));
    tap.once().succeeds();
    w.subgraph.prune_by_rebuild(4);
    assert_clean(&tap);
    let vid = w
        .sink
        .value("delete from account_history where block_range = '[5,6)' returning vid");
    assert_eq!(
        problems(&tap, &[]),
        json!({"account_history": {"missing": [vid]}})
    );
    assert_eq!(problems(&tap, &["--repair"]), json!({}));
    w.assert_mirrored(&[], &["account"]);
}

#[test]
fn what_came_before_start_at_latest_is_not_missed() {
    let w = World::new();
    w.subgraph.block(&accounts(&["old", "restored"]));
    w.subgraph.block(&[]);
    let keys = "subgraphs: [{name: demo}], start_at: latest";
    let tap = w.tap(&mirror_of(keys, &["account"], &["account"]));
    tap.once().succeeds();
    w.subgraph.block(&accounts(&["new"]));
    w.subgraph.block(&accounts(&["restored"]));
    tap.once().succeeds();
    w.subgraph.revert(1);
    tap.once().succeeds();
    assert_clean(&tap);
    w.sink.run("delete from account where id = 'new'");
    assert_eq!(
        problems(&tap, &[]),
        json!({"account": {"missing": ["new"]}})
    );
}

#[test]
fn casts_volatile_columns_and_filters_raise_no_alarm() {
    let w = World::new();
    let write = |id, balance| {
        set("account", id)
            .with("balance", balance)
            .with("name", r#"{"b": 1,  "a": 2}"#)
    };
    w.subgraph
        .block(&[write("a", 1), write("b", 20), write("c", 30)]);
    let sql = "select id, name, balance, now() as seen from account where balance > 10";
    let keys = "schema_override: {name: jsonb, balance: 'numeric(30,2)'}";
    let tap = w.tap(&transformed(sql, "id", keys));
    tap.once().succeeds();
    w.sink
        .run("alter table account add note text default 'mine'");
    assert_clean(&tap);
    w.sink.run(
        "update account set name = '{}' where id = 'b'; insert into account (id) values ('theirs')",
    );
    assert_eq!(
        problems(&tap, &[]),
        json!({"account": {"changed": ["b"], "foreign": ["theirs"]}})
    );
    assert_eq!(
        problems(&tap, &["--repair"]),
        json!({"account": {"foreign": ["theirs"]}})
    );
}

#[test]
fn subgraphs_in_one_table_and_a_version_still_in_service_are_told_apart() {
    let w = World::new();
    let other = Imitation::deploy_with(&w.source, "other", Layout::v2().on("othernet"));
    w.subgraph.block(&accounts(&["a"]));
    other.block(&accounts(&["a"]));
    let tap = w.tap(&mirror_of(
        "subgraphs: [{name: demo}, {name: other}]",
        &["account"],
        &[],
    ));
    tap.once().succeeds();
    Imitation::deploy(&w.source, "demo");
    assert_clean(&tap);
    w.sink
        .run("update account set name = 'wrong' where _gs_chain = 'othernet'");
    let shown = tap.on_file(&["verify"]);
    shown
        .fails(1, &["1 of 2"])
        .prints(&["of demo): equal", "of other): differs"]);
}

#[test]
fn of_two_live_versions_the_newest_counts() {
    let w = World::new();
    w.subgraph.block(&accounts(&["twice"]));
    w.subgraph.bulk("account", 30);
    w.subgraph.block(&accounts(&["twice"]));
    w.source
        .run("update sgd1.account set block_range = '[1,)' where block_range = '[1,3)'");
    let tap = w.tap(&mirror(&["account"], &[])).chunk_rows(5);
    tap.once().succeeds();
    assert_clean(&tap);
}

#[cfg(feature = "kafka")]
#[test]
fn a_topic_is_verified_and_repaired() {
    use crate::kafka::{Accounts, account, produce};

    for keys in [
        "",
        "envelope: debezium, upsert_mode: false, json_values: goldsky",
    ] {
        let a = Accounts::new(keys);
        a.w.subgraph
            .block(&["a", "b", "c", "d"].map(|id| account(id, 1)));
        a.tap.once().succeeds();
        a.w.subgraph.block(&[remove("account", "d")]);
        a.tap.once().succeeds();
        assert_clean(&a.tap);

        // As a tool would that copies records, headers and all.
        let first = a.records().remove(0);
        let header = format!("graphtap.event_id={}", first.headers["graphtap.event_id"]);
        let value = first.value.unwrap();
        produce(
            &a.topic,
            &format!("c={value}\nghost={value}\n"),
            &["-H", &header],
        );
        produce(&a.topic, "b=\ntheirs={}\n", &[]);
        let expected = json!({&a.topic: {"missing": ["b"], "changed": ["c"], "extra": ["ghost"]}});
        assert_eq!(problems(&a.tap, &[]), expected);
        let before = a.records().len();
        assert_eq!(problems(&a.tap, &["--repair"]), json!({}));
        let added = a.records().split_off(before);
        assert_same_rows(
            "keys",
            &["b", "c", "ghost"],
            &Vec::from_iter(added.iter().map(|record| &record.key)),
        );
    }
}

#[cfg(feature = "clickhouse")]
#[test]
fn a_clickhouse_table_is_verified_and_repaired() {
    let (w, clickhouse) = (World::new(), ClickHouse::new());
    let sink = "type: clickhouse, table: STREAM, secret_name: CLICKHOUSE";
    let tap = w.tap(&pipeline_to(sink, &["account", "specimen"], &["pool"]));
    let tap = tap.secret("CLICKHOUSE", &clickhouse.url());
    write_awkward_values(&w.subgraph);
    tap.once().succeeds();
    w.subgraph.random_blocks(10);
    w.subgraph.block(&accounts(&["b", "c"]));
    tap.once().succeeds();
    assert_clean(&tap);
    for damage in [
        "DELETE WHERE id = 'b'",
        "UPDATE name = 'wrong' WHERE id = 'c'",
    ] {
        clickhouse.run(&format!(
            "ALTER TABLE DB.account {damage} SETTINGS mutations_sync = 1"
        ));
    }
    assert_eq!(
        problems(&tap, &[]),
        json!({"account": {"missing": ["b"], "changed": ["c"]}})
    );
    assert_eq!(problems(&tap, &["--repair"]), json!({}));
}

#[test]
fn a_pipeline_that_cannot_be_read_back_is_not_called_verified() {
    let w = World::new();
    let tap = w.tap(&pipeline_to("type: blackhole", &["account"], &[]));
    tap.on_file(&["verify"])
        .fails(2, &["read back"])
        .prints(&["skipped"]);
}
