//! The webhook sink.

use std::collections::BTreeMap;
use std::process::Command;
use std::time::Duration;

use serde_json::{Value, json};

use crate::support::*;

fn pipeline(receiver: &Receiver, more_keys: &str, entity: &str) -> String {
    pipeline_to(
        &format!(
            "type: webhook, url: '{}?token=hunter2', {more_keys}",
            receiver.url()
        ),
        &[entity],
        &[],
    )
}

#[test]
fn a_receiver_that_fails_one_call_in_five_follows_a_real_graph_node() {
    let receiver = Receiver::new(|n| (if n % 5 == 4 { 500 } else { 200 }, vec![]));
    let tap = Tap::new(&pipeline(&receiver, "batch_size: 3", "specimen"));
    through_reorgs_and_kills(
        &tap,
        || !receiver.calls().is_empty(),
        |demo| {
            demo.assert_latest_rows("specimen", &receiver.state());
        },
    );
    let mut by_id = BTreeMap::new();
    for event in receiver.events() {
        let first = by_id
            .entry(event["_gs_event_id"].to_string())
            .or_insert(event.clone());
        assert_eq!(*first, event, "two events share an id");
    }
}

#[test]
fn a_flaky_receiver_gets_a_load_and_a_backlog_once_and_can_follow_a_reload() {
    let w = World::new();
    let receiver = Receiver::new(|n| (if n % 5 == 4 { 503 } else { 204 }, vec![]));
    let tap = w.tap(&pipeline(&receiver, "", "account"));
    for _ in 0..2 {
        w.subgraph.bulk("account", 2000);
        tap.once().succeeds();
    }
    assert_eq!(receiver.events().len(), 4000);
    w.subgraph.assert_latest_rows("account", &receiver.state());

    lose_slot(&w.source);
    w.subgraph.block(&[remove(
        "account",
        receiver.state()[0]["id"].as_str().unwrap(),
    )]);
    tap.once().succeeds();
    w.subgraph.assert_latest_rows("account", &receiver.state());
}

#[test]
fn a_single_row_comes_with_its_headers_and_a_signature_by_each_key() {
    let (w, receiver) = (World::new(), Receiver::accepting());
    let keys = "one_row_per_request: true, envelope: debezium, headers: {X-Team: 7}, \
                secret_name: AUTH, signing_secret_name: KEY";
    let auth = r#"{"type": "httpauth", "secretKey": "Authorization", "secretValue": "Bearer b"}"#;
    let tap = w
        .tap(&pipeline(&receiver, keys, "account"))
        .secret("AUTH", auth);
    w.subgraph
        .block(&[set("account", "a"), set("account", "b")]);
    tap.clone()
        .secret("KEY", "not base64!")
        .once()
        .fails(1, &["signing secret"]);
    tap.secret("KEY", "whsec_c2VjcmV0 whsec_bmV3ZXI=")
        .once()
        .succeeds();

    let calls = receiver.calls();
    assert_eq!(calls.len(), 2);
    let header = |name| calls[0].headers[name].to_str().unwrap();
    assert_eq!(
        [
            header("x-team"),
            header("authorization"),
            header("content-type")
        ],
        ["7", "Bearer b", "application/json"]
    );
    assert_eq!(
        receiver.events()[0]["source"]["event_id"],
        header("webhook-id")
    );
    let signed = format!(
        "{}.{}.{}",
        header("webhook-id"),
        header("webhook-timestamp"),
        calls[0].body
    );
    let signatures = ["secret", "newer"].map(|key| {
        let openssl = r#"printf %s "$0" | openssl dgst -sha256 -hmac "$1" -binary | base64"#;
        let mut bash = Command::new("bash");
        let digest = bash.args(["-c", openssl, &signed, key]).output().unwrap();
        format!("v1,{}", String::from_utf8(digest.stdout).unwrap().trim())
    });
    assert_eq!(header("webhook-signature"), signatures.join(" "));
}

#[test]
fn payload_version_1_wraps_rows_and_markers() {
    let (w, receiver) = (World::new(), Receiver::accepting());
    let tap = w.tap(&pipeline(&receiver, "payload_version: 1", "account"));
    through_a_reload(&w, &tap);
    let rows = Vec::from_iter(receiver.events().into_iter().map(|event| {
        let row = &event["data"];
        assert_eq!(
            event,
            json!({"metadata": {"op": row["_gs_op"]}, "data": row})
        );
        row.clone()
    }));
    assert!(rows.iter().any(|row| row["_gs_load_end"].is_object()));
    w.subgraph
        .assert_latest_rows("account", &rows_by_recipe(&rows));
}

#[test]
fn a_receiver_of_goldskys_subgraph_webhooks_gets_its_form_and_its_secret() {
    let (w, receiver) = (World::new(), Receiver::accepting());
    let keys = "envelope: goldsky_webhook, secret_name: HOOK";
    let tap = w.tap(&pipeline(&receiver, keys, "account"));
    let tap = tap.secret("HOOK", "whs_01ABC");
    let balance = |balance| set("account", "a").with("balance", balance);
    for write in [balance(1), balance(2), remove("account", "a")] {
        w.subgraph.block(&[write]);
        tap.once().succeeds();
    }
    let summaries = receiver.calls().into_iter().map(|call| {
        let event: Value = call.body.parse().unwrap();
        assert_eq!(call.headers["goldsky-webhook-secret"], "whs_01ABC");
        assert_eq!(event["id"], call.headers["webhook-id"].to_str().unwrap());
        assert_eq!(event["data_source"], format!("demo/{}", w.subgraph.id));
        assert_eq!(event["entity"], "account");
        assert_eq!(event["webhook_name"], "to_account");
        let data = &event["data"];
        json!([event["op"], data["old"]["balance"], data["new"]["balance"]])
    });
    assert_eq!(
        Value::from_iter(summaries),
        json!([
            ["INSERT", null, "1"],
            ["UPDATE", "1", "2"],
            ["DELETE", "2", null]
        ])
    );
}

#[test]
fn retry_after_is_honoured() {
    let w = World::new();
    let receiver = Receiver::new(|n| {
        if n == 0 {
            (429, vec![("retry-after", "2".into())])
        } else {
            (200, vec![])
        }
    });
    w.subgraph.bulk("account", 1);
    w.tap(&pipeline(&receiver, "", "account")).once().succeeds();
    let [refused, accepted] = &receiver.calls()[..] else {
        panic!("expected two calls")
    };
    assert!(accepted.at - refused.at >= Duration::from_secs(2));
    assert_eq!(
        refused.headers["webhook-id"],
        accepted.headers["webhook-id"]
    );
}

#[test]
fn a_refusal_is_named_a_redirect_is_not_followed_and_nothing_is_skipped() {
    let (w, good) = (World::new(), Receiver::accepting());
    w.subgraph.bulk("account", 3);
    let refusing = Receiver::new(|_| (401, vec![("retry-after", "100".into())]));
    let tap = w.tap(&pipeline(&refusing, "", "account"));
    let mut run = tap.run();
    run.until_logged("401 Unauthorized");
    assert!(!run.terminate().succeeds().stderr.contains("hunter2"));

    let location = good.url();
    let moved = Receiver::new(move |_| (307, vec![("location", location.clone())]));
    tap.edit(&pipeline(&moved, "", "account"));
    assert!(
        !tap.once()
            .fails(1, &["307", "follows no redirects"])
            .stderr
            .contains("hunter2")
    );
    assert!(good.calls().is_empty());

    tap.edit(&pipeline(&good, "", "account"));
    tap.once().succeeds();
    w.subgraph.assert_latest_rows("account", &good.state());
}

#[test]
fn the_example_runs() {
    let (w, receiver) = (World::new(), Receiver::accepting());
    let example =
        include_str!("../../config/webhook.yaml").replace("3000", &receiver.port.to_string());
    let tap = w.tap(&example).secret("SIGNING_KEY", "whsec_c2VjcmV0");
    for transfers in [1, 2] {
        w.subgraph.bulk("transfer", transfers);
        w.subgraph.skip_to(10 * transfers as i32);
        tap.once().succeeds();
    }
    assert_eq!(receiver.events().len(), 2);
}
