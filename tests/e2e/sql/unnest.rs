//! UNNEST: several rows of one entity.

use super::{assert_fails, assert_same_query, transform};
use crate::support::*;

#[test]
fn a_key_must_tell_an_entitys_rows_apart() {
    let ordered = "FROM t, UNNEST(tags) WITH ORDINALITY AS u (tag, n)";
    let twice = format!("{ordered}, UNNEST(amounts) WITH ORDINALITY AS v (part, m)");
    let distinct = "FROM t CROSS JOIN UNNEST(ARRAY_DISTINCT(tags)) AS u (tag)";
    for (select, from, key, is_unique) in [
        ("*", ordered, "id, n", true),
        ("*", ordered, "vid, n", true),
        ("u.*", ordered, "_gs_gid, n", true),
        ("t.id || '-' || u.n AS k", ordered, "k", true),
        ("*", &twice, "id, n, m", true),
        ("*", distinct, "id, tag", true),
        ("*", ordered, "id", false),
        ("*", ordered, "_gs_gid", false),
        ("*", ordered, "id, tag", false),
        ("id, n + small AS k", ordered, "id, k", false),
        ("*", &twice, "id, n", false),
        ("id, LOWER(tag) AS k", distinct, "id, k", false),
    ] {
        let stream = transform(&format!("SELECT {select} {from}"), key);
        match is_unique {
            true => assert_eq!(stream.unwrap().history, key.contains("vid")),
            false => assert_fails(stream, "could share it"),
        }
    }
    for (select, key) in [("*", "n"), ("id || n AS k", "k")] {
        assert_fails(
            transform(&format!("SELECT {select} {ordered}"), key),
            "it needs state",
        );
    }
    let print = |select: &str, from: &str| {
        let stream = transform(&format!("SELECT id AS a, n AS b, {select} {from}"), "a, b");
        stream.unwrap().branches[0].transform.fingerprint()
    };
    assert_ne!(print("t.*", ordered), print("u.*", ordered));
    assert_ne!(
        print("*", ordered),
        print("*", &ordered.replace("tags", "amounts"))
    );
}

const PIPELINE: &str = "
sources:
  specimen: {type: subgraph_entity, name: specimen, subgraphs: [{name: demo}]}
transforms:
  items:
    primary_key: id, n
    sql: |
      SELECT s.id, u.* FROM specimen s CROSS JOIN UNNEST(ints) WITH ORDINALITY AS u (item, n)
      WHERE item <> 0
  members:
    primary_key: id, item
    sql: SELECT id, item FROM specimen, UNNEST(ARRAY_DISTINCT(ARRAY_REMOVE(ints, NULL))) AS u (item)
  versions:
    primary_key: vid, n, m
    sql: |
      SELECT vid, block_range, n, item, m, word
      FROM (SELECT * FROM specimen, UNNEST(ints) WITH ORDINALITY AS u (item, n) WHERE n < 3),
           UNNEST(texts) WITH ORDINALITY AS v (word, m)
sinks:
  items: {type: postgres, from: items, secret_name: SINK, schema: public, table: items}
  members: {type: postgres, from: members, secret_name: SINK, schema: public, table: members}
  versions: {type: postgres, from: versions, secret_name: SINK, schema: public, table: versions}
";

const ITEMS: &str =
    "from {specimen}, unnest(ints) with ordinality u (item, n) where item <> 0 order by id, n";

fn with_ints(id: &str, ints: &str) -> Write {
    set("specimen", id).with("ints", ints)
}

/// Lists that grow, shrink, change order and vanish, with a reorg among them.
fn churn(subgraph: &Imitation) {
    subgraph.block(&[with_ints("1", "{1,2,3}"), with_ints("2", "{7,7,NULL}")]);
    subgraph.block(&[with_ints("1", "{3,0}"), with_ints("2", "{7,8,9,10}")]);
    subgraph.block(&[with_ints("1", "{}"), remove("specimen", "2")]);
    subgraph.revert(2);
    subgraph.random_batch(4);
    subgraph.block(&[with_ints("1", "{2,1}"), with_ints("3", "{4,5,6}")]);
}

#[test]
fn tables_equal_postgres_unnest_through_updates_reorgs_and_reloads() {
    let w = World::new();
    let check = || {
        for (on_source, on_sink) in [
            (
                format!("select id, n, item {ITEMS}").as_str(),
                "select id, n, item from items order by id, n",
            ),
            (
                "select distinct id, item from {specimen}, unnest(ints) item
                 where item is not null order by 1, 2",
                "select id, item from members order by 1, 2",
            ),
            (
                "select vid, block_range, n, m, item, word from {specimen*},
                 unnest(ints) with ordinality u (item, n), unnest(texts) with ordinality v (word, m)
                 where n < 3 order by vid, n, m",
                "select vid, block_range, n, m, item, word from versions order by vid, n, m",
            ),
        ] {
            assert_same_query(&w.subgraph, on_source, &w.sink, on_sink);
        }
    };
    let tap = w.tap(PIPELINE).chunk_rows(5);
    churn(&w.subgraph);
    let mut run = tap.run();
    for _ in 0..4 {
        run.catch_up(&w.sink, &w.subgraph);
        check();
        churn(&w.subgraph);
        run.catch_up(&w.sink, &w.subgraph);
        w.subgraph.revert(3);
    }
    run.kill();
    // From the tables in place of the log, and then by a reload.
    tap.once().succeeds();
    w.subgraph.block(&[with_ints("1", "{1,2,3,4}")]);
    w.subgraph.block(&[with_ints("1", "{5}")]);
    let from_tables = tap.clone().env("GRAPHTAP_CATCH_UP_BYTES", "1");
    from_tables.once().succeeds();
    check();
    lose_slot(&w.source);
    churn(&w.subgraph);
    tap.once().succeeds();
    check();
    assert!(w.sink.has("versions where m > 1"));

    tap.on_file(&["verify"]).succeeds();
    w.sink.run("delete from items where id = 3 and n = 2");
    tap.on_file(&["verify"]).fails(1, &[]);
    tap.on_file(&["verify", "--repair"]).succeeds();
    check();
}

/// The pipeline's `items`, into another sink.
fn items_to(keys: &str) -> String {
    let (streams, _) = PIPELINE.split_once("sinks:").unwrap();
    format!("{streams}sinks:\n  out: {{from: items, {keys}}}")
}

#[test]
fn each_row_has_events_of_its_own() {
    let w = World::new();
    w.subgraph.block(&[with_ints("1", "{1,2}")]);
    let tap = w.tap(&items_to("type: print"));
    let mut events = tap.once().succeeds().json_lines();
    w.subgraph.block(&[with_ints("1", "{0,3,4,5}")]);
    w.subgraph.revert(1);
    w.subgraph.block(&[remove("specimen", "1")]);
    events.extend(tap.once().succeeds().json_lines());
    let brief = |event: &serde_json::Value| {
        let [before, after] = ["before", "after"].map(|side| &event[side]["item"]);
        format!("{}:{before}:{after}", event["op"].as_str().unwrap()).replace("null", "")
    };
    assert_eq!(
        Vec::from_iter(events.iter().map(brief)).join(" "),
        "r::1 r::2 d:1: u:2:3 c::4 c::5 d:4: d:5: c::1 u:3:2 d:1: d:2:"
    );
    let ids = events
        .iter()
        .map(|e| e["source"]["event_id"].as_str().unwrap());
    assert_eq!(
        std::collections::BTreeSet::from_iter(ids).len(),
        events.len()
    );
}

#[cfg(all(feature = "clickhouse", feature = "kafka"))]
#[test]
fn clickhouse_and_kafka_stay_exact() {
    let (w, house, kafka) = (World::new(), ClickHouse::new(), Kafka::shared());
    let topic = kafka.topic("items");
    let yaml = items_to("type: clickhouse, secret_name: HOUSE, table: items")
        + &format!("\n  log: {{type: kafka, from: items, secret_name: BROKER, topic: {topic}}}");
    let tap = w.tap(&yaml).secret("HOUSE", &house.url());
    let tap = tap.secret("BROKER", &kafka.secret());
    for round in 0..3 {
        churn(&w.subgraph);
        w.subgraph.revert(round % 2);
        if round == 2 {
            w.subgraph.block(&[with_ints("3", "{4}")]);
            lose_slot(&w.source);
        }
        tap.once().succeeds();
        let live = format!("(table {}) s", w.subgraph.table("specimen"));
        let items = ITEMS.replace("{specimen}", &live);
        let items = items.replace("where", "where upper_inf(block_range) and");
        let mut expected = w
            .source
            .column(&format!("select concat_ws(' ', id, n, item) {items}"));
        expected.sort();
        let records = Vec::from_iter(kafka.fold(&topic).into_values());
        for rows in [house.state("items"), records] {
            let line = |row: &serde_json::Value| {
                format!("{} {} {}", row["id"], row["n"], row["item"]).replace('"', "")
            };
            let mut found = Vec::from_iter(rows.iter().map(line));
            found.sort();
            assert_same_rows("items", &expected, &found);
        }
    }
    tap.on_file(&["verify"]).succeeds();
}

#[test]
fn an_entity_with_too_many_rows_stops_the_sink() {
    let w = World::new();
    let ints = format!("{{{}1}}", "1,".repeat(999));
    w.subgraph.block(&[with_ints("1", &ints)]);
    let square = "AS u (item, n), UNNEST(ints) WITH ORDINALITY AS v (other, m)\n      WHERE";
    let yaml = items_to("type: blackhole").replace("AS u (item, n)\n      WHERE", square);
    let yaml = yaml
        .replace("id, n\n", "id, n, m\n")
        .replace("u.* ", "u.*, m ");
    w.tap(&yaml)
        .once()
        .fails(1, &["specimen `1`", "more than 100000 items"]);
}
