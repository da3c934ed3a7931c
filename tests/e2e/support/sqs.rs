//! A queue on ElasticMQ, and its consumer.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{LazyLock, Mutex};

use reqwest::blocking::Client;
use serde_json::{Value, json};

use super::process::http;
use super::{Process, free_port, install, script};

static SERVER: LazyLock<(u16, Client, Process)> = LazyLock::new(|| {
    install("sqs");
    let port = free_port();
    let mut process = Process::spawn("ElasticMQ", script("services/sqs").arg(port.to_string()));
    process.until_listening(port);
    (port, http(), process)
});

pub struct Queue {
    pub port: u16,
    name: String,
    received: Mutex<Vec<Value>>,
}

impl Queue {
    pub const SECRET: &str = r#"{"type": "sqs", "accessKey": "id", "secretAccessKey": "hunter2", "region": "eu-west-2"}"#;

    pub fn standard() -> Self {
        Self::create("", json!({}))
    }

    pub fn fifo() -> Self {
        Self::create(".fifo", json!({"FifoQueue": "true"}))
    }

    fn create(suffix: &str, attributes: Value) -> Self {
        static QUEUES: AtomicU32 = AtomicU32::new(0);
        let name = format!("test-{}{suffix}", QUEUES.fetch_add(1, Ordering::Relaxed));
        call(
            "CreateQueue",
            json!({"QueueName": name, "Attributes": attributes}),
        );
        Self {
            port: SERVER.0,
            name,
            received: Mutex::default(),
        }
    }

    pub fn url(&self) -> String {
        self.url_on(self.port)
    }

    pub fn url_on(&self, port: u16) -> String {
        format!("http://127.0.0.1:{port}/000000000000/{}", self.name)
    }

    /// Every message so far, in the order received.
    pub fn messages(&self) -> Vec<Value> {
        let mut received = self.received.lock().unwrap();
        let request = json!({
            "QueueUrl": self.url(), "MaxNumberOfMessages": 10,
            "AttributeNames": ["All"], "MessageAttributeNames": ["All"],
        });
        loop {
            let reply = call("ReceiveMessage", request.clone());
            let Some(messages) = reply["Messages"].as_array().filter(|all| !all.is_empty()) else {
                return received.clone();
            };
            let receipts = messages.iter().map(|message| {
                json!({"Id": message["MessageId"], "ReceiptHandle": message["ReceiptHandle"]})
            });
            let entries = Value::from_iter(receipts);
            call(
                "DeleteMessageBatch",
                json!({"QueueUrl": self.url(), "Entries": entries}),
            );
            received.extend_from_slice(messages);
        }
    }

    pub fn events(&self) -> Vec<Value> {
        self.messages().iter().map(body).collect()
    }

    /// What a consumer holds that goes by versions, and not by order.
    pub fn state(&self) -> Vec<Value> {
        let mut messages = self.messages();
        messages.reverse();
        messages.sort_by_cached_key(|message| {
            message["MessageAttributes"]["graphtap.version"]["StringValue"].to_string()
        });
        let mut rows = BTreeMap::new();
        for row in messages.iter().map(body) {
            let epoch = |row: &Value| {
                let id = row["_gs_event_id"].as_str().unwrap();
                id.split('-').nth(1).unwrap().to_owned()
            };
            if row["_gs_load_end"].is_object() {
                rows.retain(|_, old| epoch(old) == epoch(&row));
            }
            rows.insert(row["_gs_gid"].to_string(), row);
        }
        rows.into_values()
            .filter(|row| row["_gs_op"] != "d")
            .collect()
    }
}

fn body(message: &Value) -> Value {
    message["Body"].as_str().unwrap().parse().unwrap()
}

fn call(action: &str, input: Value) -> Value {
    let (port, client, _) = &*SERVER;
    let request = client
        .post(format!("http://127.0.0.1:{port}/"))
        .header("content-type", "application/x-amz-json-1.0")
        .header("x-amz-target", format!("AmazonSQS.{action}"));
    let reply = request.body(input.to_string()).send().unwrap();
    let (status, text) = (reply.status(), reply.text().unwrap());
    assert!(status.is_success(), "{action}: {text}");
    text.parse().unwrap()
}
