//! Receivers of `webhook` and `print` events: reloads, refusals and size.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::Value;

use crate::monitoring::Endpoints;
use crate::support::*;

fn to(receiver: &Receiver) -> String {
    format!("type: webhook, url: '{}'", receiver.url())
}

/// The latest accounts and their history, each to a webhook and to standard output.
struct Receivers {
    latest: Receiver,
    history: Receiver,
    printed: Vec<Value>,
    tap: Tap,
}

impl Receivers {
    fn new(w: &World) -> Self {
        let receivers = Self {
            latest: Receiver::accepting(),
            history: Receiver::accepting(),
            printed: Vec::new(),
            tap: w.tap(""),
        };
        receivers.edit("{name: demo}", "true");
        receivers
    }

    fn edit(&self, subgraphs: &str, filter: &str) {
        self.tap.edit(&format!(
            "
sources:
  account: {{type: subgraph_entity, name: account, subgraphs: [{subgraphs}], filter: \"{filter}\"}}
transforms:
  versions: {{sql: select * from account, primary_key: vid}}
sinks:
  latest: {{from: account, {}}}
  history: {{from: versions, {}, envelope: debezium, one_row_per_request: true}}
  printed_latest: {{from: account, type: print}}
  printed_history: {{from: versions, type: print, envelope: row}}",
            to(&self.latest),
            to(&self.history)
        ));
    }

    fn run(&mut self) {
        self.printed.extend(self.tap.once().succeeds().json_lines());
    }

    /// Runs the pipeline, and returns each receiver's rows: the latest, and the history.
    fn rows(&mut self) -> [(Vec<Value>, Vec<Value>); 2] {
        self.run();
        let printed = self.printed.iter().cloned();
        let printed = printed.partition(|event| event["_gs_op"].is_null());
        [(self.latest.events(), self.history.events()), printed]
            .map(|(latest, history)| (rows_by_recipe(&latest), rows_by_recipe(&history)))
    }

    #[track_caller]
    fn assert_exact(&mut self, subgraph: &Imitation) {
        for (latest, history) in self.rows() {
            subgraph.assert_latest_rows("account", &latest);
            subgraph.assert_history_rows("account", &history);
        }
        subgraph.assert_latest_rows("account", &self.latest.state());
    }
}

#[test]
fn the_documented_receiver_is_exact_after_every_kind_of_reload() {
    let w = World::new();
    let mut receivers = Receivers::new(&w);
    w.subgraph.random_blocks(10);
    w.subgraph.block(&[set("account", "forked")]);
    receivers.assert_exact(&w.subgraph);
    let is_marker = |event: &Value| !event["_gs_load_end"].is_null();
    assert!(!receivers.printed.iter().any(is_marker), "a first load");

    lose_slot(&w.source);
    w.subgraph.revert(4);
    w.subgraph.random_blocks(2);
    receivers.assert_exact(&w.subgraph);

    // An edit that leaves no rows, and its undoing.
    receivers.edit("{name: demo}", "id = 'nobody'");
    assert_eq!(receivers.rows(), [(vec![], vec![]), (vec![], vec![])]);
    receivers.edit("{name: demo}", "true");
    receivers.assert_exact(&w.subgraph);

    let next = Imitation::deploy_with(&w.source, "demo", Layout::v2());
    next.random_blocks(15);
    receivers.assert_exact(&next);

    // A feed comes, and the first one goes.
    let other = Imitation::deploy_with(&w.source, "other", Layout::v2());
    other.block(&[set("account", "other")]);
    receivers.edit("{name: demo}, {name: other}", "true");
    receivers.run();
    receivers.edit("{name: other}", "true");
    receivers.assert_exact(&other);

    // A repair sends all rows again, so it removes one that the log never told of.
    let sql = "select distinct (f ->> 'id'), (f ->> 'epoch')::int8 from graphtap.positions,
               jsonb_path_query(checkpoint::jsonb, '$.checkpoint.tracks[*].feeds[*]') as f";
    w.source.run(&format!(
        "insert into graphtap.repairs (pipeline, feed, epoch) select 'pipeline', * from ({sql}) as feeds"
    ));
    let before = receivers.latest.events().len();
    receivers.assert_exact(&other);
    assert!(receivers.latest.events()[before..].iter().any(is_marker));
}

#[test]
fn the_documented_receiver_keeps_pruned_history_and_drops_a_lost_fork() {
    let w = World::new();
    let mut receivers = Receivers::new(&w);
    for _ in 0..3 {
        w.subgraph.block(&[set("account", "old")]);
    }
    w.subgraph.skip_to(1000);
    for _ in 0..3 {
        w.subgraph.block(&[set("account", "forked")]);
    }
    receivers.run();
    w.subgraph.prune_by_delete(500);
    receivers.run();
    lose_slot(&w.source);
    w.subgraph.revert(3);
    w.subgraph.block(&[set("account", "new")]);
    receivers.assert_exact(&w.subgraph);
}

#[test]
fn a_marker_has_the_types_of_a_row_and_the_key_of_none() {
    let (w, receiver) = (World::new(), Receiver::accepting());
    let tap = w.tap(&pipeline_to(&to(&receiver), &["specimen"], &[]));
    w.subgraph.block(&[set("specimen", "0")]);
    tap.once().succeeds();
    w.subgraph.truncate();
    w.subgraph.block(&[]);
    tap.once().succeeds();
    let events = receiver.events();
    let (row, marker) = (&events[0], events.last().unwrap());
    assert_eq!(marker["_gs_op"], "d");
    assert!(marker["id"] != row["id"] && marker["_gs_gid"] != row["_gs_gid"]);
    for (name, value) in row.as_object().unwrap() {
        let same_type = std::mem::discriminant(value) == std::mem::discriminant(&marker[name]);
        assert!(same_type || value.is_null(), "{name}: {}", marker[name]);
    }
}

#[test]
fn a_batch_that_is_too_large_is_split_and_a_row_that_is_is_named() {
    let w = World::new();
    let receiver =
        Receiver::answering(|_, body| (if body.len() > 3000 { 413 } else { 200 }, "".into()));
    let tap = w.tap(&pipeline_to(&to(&receiver), &["specimen"], &[]));
    w.subgraph.bulk("specimen", 300);
    tap.once().succeeds();
    assert_eq!(receiver.events().len(), 300);
    w.subgraph.assert_latest_rows("specimen", &receiver.state());
    let refused = receiver
        .calls()
        .iter()
        .filter(|call| !call.accepted)
        .count();
    assert!(refused < 15, "{refused} requests were too large");

    w.subgraph
        .block(&[set("specimen", "777").with("text", "x".repeat(3000))]);
    tap.once().fails(1, &["specimen `777`", "413", "limit"]);
}

#[test]
fn an_endpoint_that_is_gone_stops_the_sink_and_its_reply_is_shown_without_secrets() {
    let w = World::new();
    w.subgraph.bulk("account", 1);
    let receiver = Receiver::answering(|headers, _| {
        let echo = format!("{:?} {:?}", headers["x-token"], headers["x-team"]);
        (
            410,
            format!(
                "no such\n\x1b[2Jhook%2Fsesame {echo} {}",
                "more ".repeat(9999)
            ),
        )
    });
    let keys = format!(
        "type: webhook, url: '{}/sesame', headers: {{X-Team: swordfish}}, secret_name: AUTH",
        receiver.url()
    );
    let tap = w.tap(&pipeline_to(&keys, &["account"], &[]));
    let auth = r#"{"type": "httpauth", "secretKey": "X-Token", "secretValue": "Bearer a/hunter2"}"#;
    let output = tap.secret("AUTH", auth).once();
    output.fails(1, &["410 Gone: no such", "change `url`"]);
    for hidden in [
        "hunter2",
        "swordfish",
        "sesame",
        "\x1b",
        &"more ".repeat(50),
    ] {
        assert!(!output.stderr.contains(hidden), "{hidden:?}");
    }
    assert_eq!(receiver.calls().len(), 1);
}

#[test]
fn a_webhook_that_always_refuses_is_blocked_throughout_with_the_start_of_its_reply() {
    let w = World::new();
    let accepts = Arc::new(AtomicBool::new(false));
    let accepting = accepts.clone();
    let receiver = Receiver::answering(move |_, _| match accepting.load(Ordering::SeqCst) {
        true => (200, String::new()),
        false => (400, r#"{"error": "balance must be a number"}"#.into()),
    });
    let http = Endpoints::new();
    let tap = w.tap(&pipeline_to(&to(&receiver), &["account"], &[]));
    w.subgraph.block(&[]);
    let mut run = tap.clone().env("GRAPHTAP_LISTEN", &http.address).run();
    run.until("it is ready", || http.is_ready());
    w.subgraph.block(&[set("account", "a")]);
    let is_blocked = || {
        let status = tap.on_file(&["status"]).stdout.clone();
        status.contains("blocked") && status.contains("balance must be a number")
    };
    run.until("status says why", is_blocked);
    let calls = receiver.call_count();
    while receiver.call_count() < calls + 3 {
        w.subgraph.block(&[]);
        assert!(!http.is_ready() && is_blocked());
    }

    accepts.store(true, Ordering::SeqCst);
    run.until("it is ready again", || http.is_ready());
    w.subgraph.assert_latest_rows("account", &receiver.state());
}
