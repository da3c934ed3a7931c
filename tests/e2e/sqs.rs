//! The SQS sink, against ElasticMQ, and against a mock for the replies that only AWS gives.

use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use crate::support::*;

fn pipeline(url: &str, entity: &str) -> String {
    let keys = format!("type: sqs, queue_url: '{url}', secret_name: SQS");
    pipeline_to(&keys, &[entity], &[])
}

fn mock_url(mock: &Receiver) -> String {
    format!("http://127.0.0.1:{}/1/mock.fifo", mock.port)
}

fn refusal(code: &str) -> (u16, String) {
    let kind = format!("com.amazon.coral.service#{code}");
    let reply = json!({"__type": kind, "message": "your token is hunter2"});
    (400, reply.to_string())
}

#[test]
fn both_kinds_of_queue_follow_a_real_graph_node() {
    let (fifo, standard) = (Queue::fifo(), Queue::standard());
    let other = format!(
        "  other: {{type: sqs, from: specimen, url: '{}', fail_on_error: false}}",
        standard.url()
    );
    let tap = Tap::new(&(pipeline(&fifo.url(), "specimen") + &other))
        .secret("SQS", Queue::SECRET)
        .env("AWS_ACCESS_KEY_ID", "id")
        .env("AWS_SECRET_ACCESS_KEY", "key");
    through_reorgs_and_kills(
        &tap,
        || !fifo.messages().is_empty(),
        |demo| {
            demo.assert_latest_rows("specimen", &rows_by_recipe(&fifo.events()));
            demo.assert_latest_rows("specimen", &standard.state());
        },
    );
}

#[test]
fn the_example_takes_any_text_and_stops_at_a_row_that_is_too_large() {
    let (w, queue) = (World::new(), Queue::fifo());
    let aws = "https://sqs.us-east-1.amazonaws.com/123456789012/accounts.fifo";
    let example = include_str!("../../config/sqs.yaml");
    assert!(example.contains(aws));
    let example = example.replace(aws, &queue.url());
    let tap = w.tap(&example.replace("Account", "Specimen"));
    let tap = tap.secret("SQS_SINK", "sqs://id:key@us-east-1");
    write_awkward_values(&w.subgraph);
    w.subgraph
        .block(&[set("specimen", "1").with("text", "\u{1}\u{fffe}\u{ffff}")]);
    tap.once().succeeds();
    w.subgraph.assert_latest_rows("specimen", &queue.state());
    for (message, event) in queue.messages().iter().zip(queue.events()) {
        let id = &message["MessageAttributes"]["graphtap.event_id"]["StringValue"];
        assert_eq!(*id, event["_gs_event_id"]);
        assert_eq!(message["Attributes"]["MessageGroupId"], event["_gs_gid"]);
    }

    w.subgraph
        .block(&[set("specimen", "2").with("text", "x".repeat(1_100_000))]);
    tap.once()
        .fails(1, &["specimen `2` at block", "MaximumMessageSize"]);
}

#[test]
fn a_message_that_fails_is_sent_again_before_the_next_of_its_key() {
    let (w, stored) = (World::new(), Arc::new(Mutex::new(Vec::new())));
    let (seen, count) = (stored.clone(), Mutex::new(0));
    let mock = Receiver::answering(move |headers, body| {
        if headers["x-amz-target"] != "AmazonSQS.SendMessageBatch" {
            return refusal("AccessDeniedException");
        }
        let (request, mut successful, mut failed) = (body.parse::<Value>(), vec![], vec![]);
        for entry in request.unwrap()["Entries"].as_array().unwrap() {
            let mut count = count.lock().unwrap();
            *count += 1;
            if *count % 4 == 0 {
                failed.push(
                    json!({"Id": entry["Id"], "SenderFault": false, "Code": "InternalError"}),
                );
                continue;
            }
            successful.push(json!({"Id": entry["Id"]}));
            let event: Value = entry["MessageBody"].as_str().unwrap().parse().unwrap();
            seen.lock().unwrap().push(event);
        }
        (
            200,
            json!({"Successful": successful, "Failed": failed}).to_string(),
        )
    });
    let tap = w.tap(&pipeline(&mock_url(&mock), "account"));
    let tap = tap.secret("SQS", Queue::SECRET);
    let block = |n| vec![set("account", "a").with("balance", n), set("account", "b")];
    w.subgraph.block(&block(0));
    tap.once().succeeds();
    w.subgraph.batch(&Vec::from_iter((1..6).map(block)));
    tap.once().succeeds();

    let (stored, mut balances) = (stored.lock().unwrap(), Vec::new());
    // As SQS does, this drops the repeats.
    for event in stored.iter().filter(|event| event["id"] == "a") {
        if !balances.contains(&event["balance"]) {
            balances.push(event["balance"].clone());
        }
    }
    assert_eq!(balances, ["0", "1", "2", "3", "4", "5"]);
    let signature = mock.calls()[0].headers["authorization"].clone();
    assert!(
        signature
            .to_str()
            .unwrap()
            .contains("/eu-west-2/sqs/aws4_request")
    );
}

#[test]
fn a_missing_queue_and_wrong_keys_are_named_before_anything_is_changed() {
    let (w, queue) = (World::new(), Queue::standard());
    let mock = Receiver::answering(|_, _| refusal("UnrecognizedClientException"));
    w.subgraph.bulk("account", 1);
    for (url, secret, cause) in [
        (queue.url() + "x", Queue::SECRET, "create the queue"),
        (mock_url(&mock), Queue::SECRET, "check the secret's keys"),
        (queue.url(), "hunter2", "the secret cannot be used"),
    ] {
        let tap = w.tap(&pipeline(&url, "account")).secret("SQS", secret);
        assert!(!tap.once().fails(1, &[cause]).stderr.contains("hunter2"));
    }
    let tap = w.tap(&pipeline(&queue.url(), "account").replace(", secret_name: SQS", ""));
    tap.once().fails(1, &["no credentials for SQS"]);
    w.assert_untouched();
}
