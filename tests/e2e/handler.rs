//! The `handler` transform.

use std::sync::atomic::{AtomicU32, Ordering};

use serde_json::{Value, json};

use crate::support::*;

/// An endpoint that answers each row of an array.
fn handler(answer: impl Fn(Value) -> Value + Send + Sync + 'static) -> Receiver {
    Receiver::answering(move |_, body| {
        let rows: Vec<Value> = serde_json::from_str(body).unwrap();
        (
            200,
            Value::from_iter(rows.into_iter().map(&answer)).to_string(),
        )
    })
}

/// From an entity, through the handler `t` with these keys, to a table of the entity's name.
fn pipeline(entity: &str, endpoint: &Receiver, keys: &str) -> String {
    format!(
        "sources:
  rows: {{type: subgraph_entity, name: {entity}, subgraphs: [{{name: demo}}]}}
sinks:
  out: {{type: postgres, from: t, schema: public, table: {entity}, secret_name: SINK}}
transforms:
  t: {{type: handler, from: rows, url: '{}', {keys}}}
",
        endpoint.url()
    )
}

#[test]
fn a_flaky_handler_that_never_answers_the_same_follows_a_real_graph_node() {
    let calls = AtomicU32::new(0);
    let endpoint = Receiver::answering(move |_, body| {
        let call = calls.fetch_add(1, Ordering::Relaxed);
        let mut rows: Vec<Value> = serde_json::from_str(body).unwrap();
        for row in &mut rows {
            (row["call"], row["seen"]) = (call.into(), row["vid"].clone());
        }
        (
            if call % 7 == 6 { 503 } else { 200 },
            json!(rows).to_string(),
        )
    });
    let postgres = Postgres::start();
    let sink = postgres.database("sink");
    let keys = "primary_key: id, batch_size: 3, schema_override: {call: integer, seen: bigint}";
    let tap = Tap::new(&pipeline("specimen", &endpoint, keys)).secret("SINK", &sink.url());
    through_reorgs_and_kills(
        &tap,
        || endpoint.call_count() > 0,
        |demo| {
            demo.assert_latest("specimen", &sink, "specimen");
            assert!(!sink.has("specimen where seen is distinct from vid or call is null"));
            let verifier = tap.clone().source(&demo.db.url());
            verifier.on_file(&["verify"]).succeeds();
            sink.run("delete from specimen where vid = (select min(vid) from specimen)");
            assert_ne!(verifier.on_file(&["verify"]).code, Some(0));
        },
    );
    assert!(endpoint.events().iter().all(|row| row["_gs_op"] != "d"));
}

#[test]
fn every_value_comes_back_exact_in_each_form() {
    let (w, echo) = (
        World::new(),
        Receiver::answering(|_, body| (200, body.into())),
    );
    write_awkward_values(&w.subgraph);
    let auth = r#"{"type": "httpauth", "secretKey": "X-Key", "secretValue": "k"}"#;
    let tap = w.tap("").secret("AUTH", auth);
    for (keys, opening) in [
        ("json_values: graphql", r#"[{"vid":""#),
        (
            "json_values: goldsky, payload_version: 1, one_row_per_request: true",
            r#"{"metadata":{"op":"i"},"data":{"vid":"#,
        ),
    ] {
        let keys = format!("primary_key: id, secret_name: AUTH, headers: {{X-Team: 7}}, {keys}");
        tap.edit(&pipeline("specimen", &echo, &keys));
        tap.once().succeeds();
        w.assert_mirrored(&["specimen"], &[]);
        let call = echo.calls().pop().unwrap();
        assert!(call.body.starts_with(opening), "{}", call.body);
        assert_eq!(
            [&call.headers["x-key"], &call.headers["x-team"]],
            ["k", "7"]
        );
    }
}

#[test]
fn the_example_sends_only_its_columns_and_keeps_many_batches_in_order() {
    let w = World::new();
    let endpoint = handler(|row| {
        assert_eq!(row.as_object().unwrap().len(), 3);
        json!({"label": format!("{}!", row["id"].as_str().unwrap()), "lable": 1})
    });
    let example = include_str!("../../config/handler.yaml");
    let tap = w.tap(&example.replace("3000", &endpoint.port.to_string()));
    w.subgraph.bulk("account", 2500);
    let preview = tap.command(&["preview", "pipeline.yaml", "labelled"]);
    preview.succeeds().logs(&["calls no handler"]);
    assert_eq!(endpoint.call_count(), 0);
    tap.once()
        .succeeds()
        .logs(&["`lable` in its replies is no column"]);
    through_a_reload(&w, &tap);
    w.assert_mirrored(&["account"], &[]);
    assert!(!w.sink.has("account where label is distinct from id || '!'"));
}

#[test]
fn chained_handlers_reshape_a_history_that_keeps_its_pruned_versions() {
    let w = World::new();
    let first =
        handler(|row| json!({"balance": [row["balance"], null], "at": "2024-02-29T00:00:00Z"}));
    let second =
        handler(|row| json!({"size": row["balance"].as_array().unwrap().len() as f64 * 1e30}));
    let keys =
        "primary_key: vid, schema_override: {id: null, balance: array<decimal>, at: timestamp}";
    let file = pipeline("account", &first, keys).replace("from: t", "from: u");
    let tap = w.tap(&format!(
        "{file}  u: {{type: handler, from: t, primary_key: vid, url_secret_name: URL, schemaOverride: {{size: double}}}}"
    ));
    let tap = tap.secret("URL", &second.url());
    for balance in 1..=3 {
        w.subgraph
            .block(&[set("account", "a").with("balance", balance)]);
        tap.once().succeeds();
    }
    w.subgraph.prune_by_delete(2);
    tap.once().succeeds();
    lose_slot(&w.source);
    w.subgraph.revert(1);
    w.subgraph.block(&[set("account", "a").with("balance", 4)]);
    tap.once().succeeds();
    let rows = "select balance from account where size = 2e30 and at = '2024-02-29Z' order by vid";
    assert_eq!(w.sink.column(rows), ["{1,NULL}", "{2,NULL}", "{4,NULL}"]);
    assert!(
        !w.sink
            .has("pg_attribute where attrelid = 'account'::regclass and attname = 'id'")
    );
}

#[test]
fn no_event_shows_a_value_that_the_handler_has_replaced() {
    let (w, endpoint) = (World::new(), handler(|_| json!({"balance": 0})));
    let file = pipeline(
        "account",
        &endpoint,
        "primary_key: id, payload_columns: balance",
    );
    let tap = w.tap(&file.replace("sinks:", "sinks:\n  events: {type: print, from: t}"));
    let (balance, mut events) = (|n| set("account", "a").with("balance", n), Vec::new());
    for write in [balance(1), balance(2), remove("account", "a")] {
        w.subgraph.block(&[write]);
        events.extend(tap.once().succeeds().json_lines());
    }
    let sides = events.iter().map(|event| {
        let (before, after) = (&event["before"], &event["after"]);
        json!([before["id"], before["balance"], after["balance"]])
    });
    let expected = json!([[null, null, "0"], ["a", null, "0"], ["a", null, null]]);
    assert_eq!(Value::from_iter(sides), expected);
}

#[cfg(feature = "kafka")]
#[test]
fn a_handler_may_take_longer_than_a_kafka_transaction() {
    let (w, kafka) = (World::new(), Kafka::shared());
    let endpoint = handler(|row| {
        if row["id"] == "slow" {
            std::thread::sleep(std::time::Duration::from_secs(4));
        }
        json!({"padding": "x".repeat(100_000)})
    });
    let keys = "primary_key: id, batch_size: 5, schema_override: {padding: string}";
    let sink = "type: kafka, from: t, topic: slow, properties: {transaction.timeout.ms: 3000}";
    let file = pipeline("account", &endpoint, keys);
    let file = file.replace(
        "type: postgres, from: t, schema: public, table: account",
        sink,
    );
    let tap = w
        .tap(&format!("name: slow\n{file}"))
        .secret("SINK", &kafka.secret());
    w.subgraph.block(&[set("account", "first")]);
    tap.once().succeeds();
    // More than memory holds comes before the slow row, in the same block.
    let ids = (0..60).map(|n| format!("a{n}")).chain(["slow".into()]);
    w.subgraph
        .block(&Vec::from_iter(ids.map(|id| set("account", &id))));
    tap.once().succeeds();
    let rows = Vec::from_iter(kafka.fold("slow").into_values());
    w.subgraph.assert_latest_rows("account", &rows);
    assert!(
        rows.iter()
            .all(|row| row["padding"].as_str().unwrap().len() == 100_000)
    );
    assert_eq!(kafka.records("slow").len(), rows.len());
}

#[cfg(feature = "clickhouse")]
#[test]
fn a_sink_that_finds_rows_by_a_handlers_column_is_refused() {
    let (w, endpoint, store) = (World::new(), handler(|row| row), ClickHouse::new());
    w.subgraph.bulk("account", 3);
    let file = pipeline("account", &endpoint, "primary_key: id");
    let file = file.replace("postgres", "clickhouse");
    let tap = w.tap(&file.replace("schema: public", "primary_key_override: 'balance, id'"));
    let tap = tap.secret("SINK", &store.url());
    tap.once().fails(1, &["finds a row by more than its key"]);
    assert_eq!(endpoint.call_count(), 0);

    tap.edit(&file.replace("schema: public, table: account", "table: by_key"));
    through_a_reload(&w, &tap);
    w.subgraph
        .assert_latest_rows("account", &store.state("by_key"));
    tap.on_file(&["verify"]).succeeds();
}

#[test]
fn a_wrong_file_or_reply_is_named_and_nothing_is_written() {
    let (w, unused) = (World::new(), Receiver::accepting());
    w.subgraph
        .block(&[set("account", "a"), set("account", "b")]);
    let tap = w.tap("");
    for (keys, status, cause) in [
        ("payload_columns: [blance]", 1, "`balance`"),
        ("schema_override: {id: null}", 1, "part of the key"),
        ("schema_override: {x: money}", 2, "not a type"),
        ("secret_name: UNSET", 1, "`UNSET` is not set"),
        (
            "}\n  u: {primary_key: id, sql: select * from t",
            2,
            "SQL cannot read",
        ),
    ] {
        tap.edit(&pipeline(
            "account",
            &unused,
            &format!("primary_key: id, {keys}"),
        ));
        tap.once().fails(status, &[cause]);
    }
    w.assert_untouched();
    assert_eq!(unused.call_count(), 0);

    for (reply, row, cause) in [
        ("<html>", "a", "not a JSON array"),
        ("[{}]", "a", "answered 2 rows with 1"),
        ("[{}, null]", "b", "is not an object"),
        (r#"[{"id": "b"}, {"id": "a"}]"#, "a", "has changed `id`"),
        (
            r#"[{}, {"balance": 1.5}]"#,
            "b",
            "`balance` is not a whole number",
        ),
        (
            r#"[{"balance": 1e999999999}, {}]"#,
            "a",
            "`balance` is not a whole number",
        ),
    ] {
        let endpoint = Receiver::answering(move |_, _| (200, reply.into()));
        tap.edit(&pipeline("account", &endpoint, "primary_key: id"));
        let place = format!("transform `t`: account `{row}` at block");
        tap.once().fails(1, &[&place, cause]);
    }
    assert!(!w.sink.has("account"));
}
