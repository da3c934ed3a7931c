//! `data_format: avro`, read by Confluent's client.

use std::collections::BTreeMap;

use serde_json::Value;

use super::pipeline;
use crate::support::*;

fn state(records: &[(String, Value)]) -> Vec<Value> {
    let last = BTreeMap::from_iter(records.iter().cloned()).into_values();
    last.filter(|row| !row.is_null() && row["_gs_op"] != "d")
        .collect()
}

struct Topic {
    w: World,
    registry: Registry,
    name: String,
    tap: Tap,
}

impl Topic {
    fn new(entity: &str, keys: &str) -> Self {
        let (w, registry) = (World::new(), Registry::start());
        let name = Kafka::shared().topic("avro");
        let tap = w.tap(&pipeline(&name, entity, &["demo"], keys));
        let tap = tap.secret("KAFKA", &registry.secret());
        Self {
            w,
            registry,
            name,
            tap,
        }
    }

    fn records(&self) -> Vec<(String, Value)> {
        self.registry
            .records(std::slice::from_ref(&self.name))
            .remove(0)
    }
}

#[test]
fn the_example_follows_a_real_graph_node() {
    let (kafka, registry) = (Kafka::shared(), Registry::start());
    let example = include_str!("../../../config/kafka-avro.yaml");
    let tap = Tap::new(&format!("name: avro-example\n{example}"));
    let tap = tap.secret("KAFKA", &registry.secret());
    through_reorgs_and_kills(
        &tap,
        || kafka.has_topic("avro.account"),
        |demo| {
            let topics = Vec::from_iter(ENTITIES.iter().map(|table| format!("avro.{table}")));
            for (table, records) in ENTITIES.iter().zip(registry.records(&topics)) {
                demo.assert_latest_rows(table, &state(&records));
            }
        },
    );
}

#[test]
fn values_are_exact_and_a_reload_publishes_only_differences() {
    let t = Topic::new("specimen", "data_format: avro, upsert_mode: false");
    write_awkward_values(&t.w.subgraph);
    let head = t.w.subgraph.head().unwrap();
    t.tap.validate().succeeds();
    assert_eq!(t.registry.subjects(), [""; 0]);
    t.w.subgraph
        .block(&[set("specimen", "1"), set("specimen", "2")]);
    t.tap.once().succeeds();
    t.tap.on_file(&["verify"]).succeeds();
    assert_eq!(t.registry.subjects(), [format!("{}-value", t.name)]);
    let before = t.records();
    t.w.subgraph.assert_latest_rows("specimen", &state(&before));

    lose_slot(&t.w.source);
    t.w.subgraph.revert_to(head);
    t.tap.once().succeeds();
    let after = t.records();
    assert_eq!(after.len(), before.len() + 2);
    for (key, delete) in &after[before.len()..] {
        let (_, mut last) = before.iter().rfind(|(old, _)| old == key).unwrap().clone();
        last["_gs_op"] = "d".into();
        assert_eq!(*delete, last);
    }
}

#[test]
fn an_added_column_evolves_the_schema_and_a_changed_type_is_refused_first() {
    let t = Topic::new("account", "data_format: avro");
    let select = |columns: &str, format: &str| {
        let file = pipeline(
            &t.name,
            "account",
            &["demo"],
            &format!("data_format: {format}"),
        );
        let transform =
            format!("transforms:\n  t: {{primary_key: id, sql: 'select {columns} from rows'}}");
        t.tap
            .edit(&(file.replace("from: rows", "from: t") + &transform));
    };
    t.w.subgraph
        .block(&[set("account", "a").with("balance", 7)]);
    for columns in ["id, balance", "id, balance, 1 as `1 a.b`"] {
        select(columns, "avro");
        t.tap.once().succeeds();
    }
    t.tap.on_file(&["verify"]).succeeds();

    select("id, cast(balance as int) as balance", "avro");
    for output in [t.tap.validate(), t.tap.once()] {
        output.fails(1, &["incompatible with subject", "use a new topic"]);
    }
    let [(_, first), (_, second)] = &t.records()[..] else {
        panic!("expected two records")
    };
    assert_eq!(
        (&first["balance"], &second["_1_a__b"]),
        (&"7".into(), &1.into())
    );

    for format in ["json", "avro"] {
        select("id, balance", format);
        t.tap.once().succeeds().logs(&["published 1 differences"]);
    }
    t.tap.on_file(&["verify"]).succeeds();
}

#[test]
fn a_registry_that_is_missing_or_refuses_is_named_and_an_outage_is_waited_out() {
    let t = Topic::new("account", "data_format: avro");
    t.w.subgraph.bulk("account", 3);
    let secret = t.registry.secret();
    for (secret, cause) in [
        (Kafka::shared().secret(), "`schemaRegistryUrl`"),
        (secret.replace("%41", ""), "answered 401"),
        (
            secret.replace(&t.registry.url(), &(t.registry.url() + "/v9")),
            "check the registry's URL",
        ),
    ] {
        let output = t.tap.clone().secret("KAFKA", &secret).once();
        assert!(!output.fails(1, &[cause]).stderr.contains("hunter2"));
    }
    t.w.assert_untouched();

    let proxy = Proxy::to(t.registry.port);
    proxy.refuse();
    let secret = format!(
        "kafka://{}?schema.registry.url=http://127.0.0.1:{}&basic.auth.user.info=me:{}",
        Kafka::shared().bootstrap(),
        proxy.port,
        Registry::PASSWORD.replace('%', "%25")
    );
    let tap = t.tap.clone().secret("KAFKA", &secret);
    let mut run = tap.spawn(&["run", "--once", "pipeline.yaml"]);
    run.until_logged("the schema registry");
    proxy.resume();
    run.wait().succeeds();
    t.w.subgraph
        .assert_latest_rows("account", &state(&t.records()));
}
