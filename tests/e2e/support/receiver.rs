//! A webhook's endpoint.

use std::collections::{BTreeMap, BTreeSet};
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use axum::Router;
use axum::extract::DefaultBodyLimit;
use axum::http::{HeaderMap, StatusCode};
use axum::response::AppendHeaders;
use serde_json::Value;
use tokio::runtime::Runtime;

use super::manual::examples;
use super::process::stdout_of;
use super::temp_dir;

#[derive(Clone)]
pub struct Call {
    pub headers: HeaderMap,
    pub body: String,
    pub accepted: bool,
    pub at: Instant,
}

/// A status and headers.
pub type Reply = (u16, Vec<(&'static str, String)>);

pub struct Receiver {
    pub port: u16,
    calls: Arc<Mutex<Vec<Call>>>,
    _runtime: Runtime,
}

impl Receiver {
    pub fn accepting() -> Self {
        Self::new(|_| (200, vec![]))
    }

    /// `reply` gets the number of calls before this one.
    pub fn new(reply: impl Fn(usize) -> Reply + Send + Sync + 'static) -> Self {
        Self::start(move |n, _, _| (reply(n), String::new()))
    }

    /// `reply` gets the request's headers and body, and returns a status and a body.
    pub fn answering(
        reply: impl Fn(&HeaderMap, &str) -> (u16, String) + Send + Sync + 'static,
    ) -> Self {
        Self::start(move |_, headers, body| {
            let (status, text) = reply(headers, body);
            ((status, vec![]), text)
        })
    }

    fn start(
        reply: impl Fn(usize, &HeaderMap, &str) -> (Reply, String) + Send + Sync + 'static,
    ) -> Self {
        let (calls, reply) = (Arc::new(Mutex::new(Vec::new())), Arc::new(reply));
        let seen = calls.clone();
        let app = Router::new().fallback(async move |headers: HeaderMap, body: String| {
            let mut calls = seen.lock().unwrap();
            let ((status, extra), text) = reply(calls.len(), &headers, &body);
            calls.push(Call {
                headers,
                body,
                accepted: status < 300,
                at: Instant::now(),
            });
            (
                StatusCode::from_u16(status).unwrap(),
                AppendHeaders(extra),
                text,
            )
        });
        let app = app.layer(DefaultBodyLimit::disable());
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let port = listener.local_addr().unwrap().port();
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build()
            .unwrap();
        runtime.spawn(async {
            axum::serve(tokio::net::TcpListener::from_std(listener).unwrap(), app).await
        });
        Self {
            port,
            calls,
            _runtime: runtime,
        }
    }

    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}/hook", self.port)
    }

    pub fn calls(&self) -> Vec<Call> {
        self.calls.lock().unwrap().clone()
    }

    pub fn call_count(&self) -> usize {
        self.calls.lock().unwrap().len()
    }

    /// What the accepted calls held, in order.
    pub fn events(&self) -> Vec<Value> {
        let accepted = self.calls().into_iter().filter(|call| call.accepted);
        let events = accepted.flat_map(|call| match call.body.parse().unwrap() {
            Value::Array(events) => events,
            event => vec![event],
        });
        events.collect()
    }

    /// What a receiver holds that knows no markers: it drops a feed's flat rows when the epoch rises.
    pub fn state(&self) -> Vec<Value> {
        let (mut rows, mut epochs) = (BTreeMap::<String, Value>::new(), BTreeMap::new());
        let mut seen = BTreeSet::new();
        let events = self.events().into_iter();
        for row in events.filter(|row| seen.insert(row["_gs_event_id"].to_string())) {
            let id = Vec::from_iter(row["_gs_event_id"].as_str().unwrap().split('-'));
            let (feed, epoch): (&str, u32) = (id[0], id[1].parse().unwrap());
            if epochs.insert(feed.to_owned(), epoch) < Some(epoch) {
                rows.retain(|gid, _| !gid.starts_with(feed));
            }
            let gid = row["_gs_gid"].as_str().unwrap().to_owned();
            match row["_gs_op"] == "d" {
                true => rows.remove(&gid),
                false => rows.insert(gid, row),
            };
        }
        rows.into_values().collect()
    }
}

/// The rows that the receiver in `docs/events.md` holds after these events.
pub fn rows_by_recipe(events: &[Value]) -> Vec<Value> {
    let recipe = &examples("events.md", "Keeping the current state", "python")[0];
    let program = format!(
        "{recipe}
import json, sys
for event in json.load(open(sys.argv[1])): apply(event)
print(json.dumps([row for _, _, row in rows.values()]))"
    );
    let dir = temp_dir();
    let file = dir.path().join("events.json");
    std::fs::write(&file, Value::from(events).to_string()).unwrap();
    serde_json::from_str(&stdout_of(
        Command::new("python3").args(["-c", &program]).arg(file),
    ))
    .unwrap()
}
