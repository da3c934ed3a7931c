//! The real graph-node's life, with results in Postgres and Kafka.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use regex::Regex;
use serde_json::Value;

use super::{Transform, assert_results, create_views, pipeline};
use crate::support::*;

const SOURCES: &[&str] = &["account", "transfer", "market_daily_snapshot"];

const TRANSFORMS: &[Transform<'_>] = &[
    Transform {
        name: "volume",
        key: "day",
        sql: "SELECT day, SUM(daily_volume_usd) AS volume, COUNT(*) AS pools
              FROM market_daily_snapshot GROUP BY day",
    },
    Transform {
        name: "named",
        key: "id",
        sql: "SELECT t.id, t.amount, a.name AS sender, b.name AS receiver FROM transfer t
              JOIN account a ON a.id = t.\"from\" LEFT JOIN account b ON b.id = t.\"to\"",
    },
    Transform {
        name: "leaders",
        key: "place",
        sql: "SELECT * FROM (SELECT id, balance, ROW_NUMBER() OVER (ORDER BY balance DESC, vid) AS place
              FROM account) ranked WHERE place <= 3",
    },
];

/// A row as Postgres or Kafka has it in JSON, spelled alike.
fn spell(row: &Value) -> String {
    static ZEROS: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"^(-?\d+\.\d*[1-9])0+$|^(-?\d+)\.0+$").unwrap());
    let fields = row.as_object().unwrap().iter();
    let fields = fields.filter(|(name, _)| !name.starts_with("_gs_"));
    let fields = fields.map(|(name, value)| {
        let text = value.as_str().map_or(value.to_string(), str::to_owned);
        (name, ZEROS.replace(&text, "$1$2").replace("\\x", "0x"))
    });
    format!("{:?}", BTreeMap::from_iter(fields))
}

#[test]
fn results_equal_the_query_on_the_source_through_a_subgraphs_life() {
    let (live, kafka) = (Live::with(GraphNode::PRUNE_BY_REBUILD), Kafka::shared());
    let old = live.node.deploy("demo", &["--prune", "25"]);
    live.node.mine(20);
    let prefix = kafka.topic("queries");
    let topic = |it: &Transform<'_>| format!("{prefix}.{}", it.name);
    let mut yaml =
        format!("name: {prefix}\n") + &pipeline(SOURCES, TRANSFORMS).replace("\\\"", "`");
    for it in TRANSFORMS {
        let (name, topic) = (it.name, topic(it));
        yaml += &format!(
            "  {name}_topic: {{type: kafka, from: {name}, topic: {topic}, secret_name: KAFKA}}\n"
        );
    }
    let tap = live.tap(&yaml).secret("KAFKA", &kafka.secret());
    let check = |run: &mut Running, deployment: &Deployment| {
        live.node.sync(deployment);
        run.catch_up(&live.sink, deployment);
        // A view would keep graph-node from swapping its table.
        create_views(deployment, SOURCES);
        assert_results(&live.source, &live.sink, TRANSFORMS);
        let expected = TRANSFORMS.iter().map(|it| {
            let rows = live.source.column(&format!(
                "select (select jsonb_object_agg(key, value) from jsonb_each_text(to_jsonb(q))) from ({}) q",
                it.sql
            ));
            let mut rows = Vec::from_iter(rows.iter().map(|row| spell(&row.parse::<Value>().unwrap())));
            rows.sort();
            assert!(!rows.is_empty());
            (topic(it), rows)
        });
        let expected = Vec::from_iter(expected);
        (live.source).run(&format!("drop view {}", SOURCES.join(", ")));
        for (topic, expected) in expected {
            run.until(&format!("{topic} has {expected:?}"), || {
                let mut rows = Vec::from_iter(kafka.fold(&topic).values().map(spell));
                rows.sort();
                rows == expected
            });
        }
    };
    live.node.sync(&old);
    let mut run = tap.run();
    check(&mut run, &old);

    let oid = old.oid("account");
    for round in 1.. {
        assert!(round < 10, "graph-node rebuilt no table");
        live.node.mine(35);
        live.node.sync(&old);
        live.node.reorg(1 + round % 5);
        run.kill();
        run = tap.run();
        check(&mut run, &old);
        if round > 1 && old.oid("account") != oid {
            break;
        }
    }

    let new = live.node.deploy("demo", &["--v2"]);
    live.node.mine(3);
    live.node.sync(&new);
    live.node.reorg(2);
    check(&mut run, &new);
    run.terminate().succeeds();
    tap.once().succeeds();

    let records = || Vec::from_iter(TRANSFORMS.iter().map(|it| kafka.records(&topic(it))));
    let before = records();
    std::fs::remove_dir_all(tap.state_dir()).unwrap();
    tap.once().succeeds().logs(&["building its state again"]);
    assert!(records() == before, "an unchanged key got a record");

    live.node.mine(3);
    live.node.sync(&new);
    live.node.reorg(2);
    check(&mut tap.run(), &new);
    tap.on_file(&["verify"]).succeeds();
}
