//! Sinks whose events each make something happen, and so must not be sent twice.

use std::sync::atomic::{AtomicU32, Ordering};

use serde_json::{Value, json};

use crate::support::*;

/// Posts the ids of an entity's rows that pass a condition.
fn alert(entity: &str, condition: &str, keys: &str) -> String {
    format!(
        r#"
sources:
  rows: {{type: subgraph_entity, name: {entity}, subgraphs: [{{name: demo}}], start_at: latest}}
transforms:
  chosen:
    primary_key: id
    sql: select id, vid, cast(vid as string) as body from rows where {condition}
sinks:
  chat: {{type: webhook, from: chosen, url_secret_name: URL, {keys}}}
"#
    )
}

fn summaries(events: &[Value]) -> Vec<String> {
    let summary = |event: &Value| format!("{} {}", event["_gs_op"], event["id"]).replace('"', "");
    events.iter().map(summary).collect()
}

#[test]
fn an_edit_a_gap_and_a_new_version_repeat_no_change_and_miss_none() {
    let (w, receiver) = (World::new(), Receiver::accepting());
    let tap = w.tap(&alert("account", "true", ""));
    let tap = tap.secret("URL", &receiver.url());
    w.subgraph.block(&[set("account", "old")]);
    tap.once().succeeds();
    w.subgraph.block(&[set("account", "a")]);
    tap.once().succeeds();

    w.subgraph.block(&[set("account", "b")]);
    tap.edit(&alert("account", "vid >= 0", ""));
    tap.once().succeeds();

    lose_slot(&w.source);
    let head = w.subgraph.block(&[set("account", "a")]);
    tap.once().succeeds();

    let next = w.subgraph.graft(Layout::v1(), head);
    next.finish_copy(head);
    next.block(&[set("account", "c")]);
    next.block(&[remove("account", "b")]);
    tap.once().succeeds();

    tap.edit(&alert("account", "true", "").replace("latest", "latest, confirmations: 2"));
    tap.once().succeeds();
    next.skip_to(next.block(&[set("account", "d")]) + 2);
    tap.once().succeeds();
    assert_eq!(
        summaries(&receiver.events()),
        ["i a", "i b", "u a", "i c", "d b", "i d"]
    );
}

#[test]
fn an_edit_during_a_backlog_goes_on_from_the_last_checkpoint() {
    let (w, calls) = (World::new(), AtomicU32::new(0));
    let receiver = Receiver::answering(move |_, _| match calls.fetch_add(1, Ordering::Relaxed) {
        220 => (410, String::new()),
        _ => (200, String::new()),
    });
    let keys = "one_row_per_request: true";
    let tap = w.tap(&alert("account", "true", keys));
    let tap = tap.secret("URL", &receiver.url());
    w.subgraph.block(&[set("account", "old")]);
    tap.once().succeeds();

    lose_slot(&w.source);
    let block = |n| vec![set("account", &format!("a{n}"))];
    w.subgraph.batch(&Vec::from_iter((0..250).map(block)));
    tap.once().fails(1, &["410 Gone"]);
    tap.edit(&alert("account", "vid >= 0", keys));
    tap.once().succeeds();

    let events = receiver.events();
    for n in 0..250 {
        let id = format!("a{n}");
        let times = events.iter().filter(|event| event["id"] == id).count();
        // A checkpoint follows at most a hundred requests.
        assert!(times == 1 || times == 2 && n >= 100, "{id}: {times} times");
    }
}

#[test]
fn a_truncate_repeats_no_block() {
    let (w, receiver) = (World::new(), Receiver::accepting());
    let tap = w.tap(&alert("account", "true", ""));
    let tap = tap.secret("URL", &receiver.url());
    let index = |ids: &[&str]| {
        for id in ids {
            w.subgraph.block(&[set("account", id)]);
        }
        tap.once().succeeds();
    };
    index(&["old"]);
    index(&["a", "b"]);
    w.subgraph.truncate();
    index(&["old", "a"]);
    index(&["b", "c", "c"]);
    assert_eq!(summaries(&receiver.events()), ["i a", "i b", "i c", "u c"]);
}

#[test]
fn an_edit_during_a_copy_repeats_nothing_that_the_copy_has_sent() {
    let (w, calls) = (World::new(), AtomicU32::new(0));
    let receiver = Receiver::answering(move |_, _| match calls.fetch_add(1, Ordering::Relaxed) {
        220 => (410, String::new()),
        _ => (200, String::new()),
    });
    let keys = "one_row_per_request: true";
    let tap = w.tap(&alert("transfer", "true", keys)).chunk_rows(50);
    let tap = tap.secret("URL", &receiver.url());
    w.subgraph.bulk("transfer", 1);
    tap.once().succeeds();

    // Pruning leaves immutable rows, but their blocks can no longer be read one by one.
    lose_slot(&w.source);
    w.subgraph.bulk("transfer", 250);
    w.subgraph.skip_to(10);
    w.subgraph.prune_by_delete(5);
    tap.once().fails(1, &["410 Gone"]);
    tap.edit(&alert("transfer", "vid >= 0", keys));
    tap.once().succeeds();

    let events = receiver.events();
    let vids = format!(
        "select vid from {} order by 1",
        w.subgraph.table("transfer")
    );
    for (n, vid) in w.source.column(&vids).iter().skip(1).enumerate() {
        let times = events.iter().filter(|event| event["vid"] == *vid).count();
        // Those after the last checkpoint come again.
        assert!(times == 1 || times == 2 && n >= 100, "{n}: {times} times");
    }
}

#[test]
fn a_reorg_during_a_copy_repeats_nothing() {
    let (w, receiver) = (World::new(), HeldReceiver::new());
    let tap = w.tap(&alert("transfer", "true", "batch_size: 5"));
    let tap = tap.chunk_rows(5).secret("URL", &receiver.inner.url());
    w.subgraph.bulk("transfer", 1);
    tap.once().succeeds();

    lose_slot(&w.source);
    w.subgraph.bulk("transfer", 200);
    w.subgraph.skip_to(10);
    w.subgraph.prune_by_delete(5);
    w.subgraph.bulk("transfer", 5);
    let mut run = receiver.run_and_hold(&tap, || {
        w.subgraph.revert(1);
        w.subgraph.bulk("transfer", 5);
        w.subgraph.bulk("transfer", 1);
    });

    let table = w.subgraph.table("transfer");
    let vids = w
        .source
        .column(&format!("select vid from {table} order by 1"));
    let sent = || Vec::from_iter(receiver.inner.events().iter().map(|it| it["vid"].clone()));
    run.until("it has the last row", || {
        sent().contains(&json!(vids.last()))
    });
    assert_eq!(json!(sent()), json!(vids[1..]));
}

#[test]
fn a_reorg_is_undone_after_an_edit_and_asked_about_after_a_gap() {
    let (w, receiver) = (World::new(), Receiver::accepting());
    let yaml = |condition| {
        alert("account", condition, "")
            .replace("key: id", "key: vid")
            .replace("id, vid,", "id, vid, block_range,")
    };
    let tap = w.tap(&yaml("true")).secret("URL", &receiver.url());
    let save = |id| _ = w.subgraph.block(&[set("account", id)]);
    save("old");
    tap.once().succeeds();
    save("a");
    save("b");
    tap.once().succeeds();

    w.subgraph.revert(1);
    save("a");
    tap.edit(&yaml("vid >= 0"));
    tap.once().succeeds();
    // A version from before the edit is still closed.
    let mut events = summaries(&receiver.events());
    events[3..].sort();
    assert_eq!(events, ["i a", "i b", "d b", "i a", "u a"]);

    lose_slot(&w.source);
    w.subgraph.revert(1);
    save("c");
    save("d");
    for output in [tap.validate(), tap.once()] {
        output.fails(
            1,
            &["has been sent, up to 3 or later", "start_at: earliest"],
        );
    }
    tap.on_file(&["run", "--once", "--accept-loss"]).succeeds();
    assert_eq!(summaries(&receiver.events()[5..]), ["i d"]);
}

#[test]
fn each_immutable_row_is_posted_once_as_its_body_column() {
    let (w, receiver) = (World::new(), Receiver::accepting());
    let keys = "ops: [insert], body_column: body";
    let tap = w.tap(&alert("transfer", "true", keys));
    let tap = tap.secret("URL", &receiver.url());
    w.subgraph.bulk("transfer", 1);
    tap.once().succeeds();
    w.subgraph.bulk("transfer", 2);
    tap.once().succeeds();

    let head = w.subgraph.bulk("transfer", 2);
    tap.edit(&alert("transfer", "vid >= 0", keys));
    tap.once().succeeds();

    let next = w.subgraph.graft(Layout::v1(), head);
    next.finish_copy(head);
    next.bulk("transfer", 2);
    tap.once().succeeds();
    let vids = format!("select vid from {} order by 1", next.table("transfer"));
    let vids = w.source.column(&vids);

    next.revert(1);
    tap.once().succeeds();
    let bodies = receiver.calls().into_iter().map(|call| call.body);
    assert_same_rows("bodies", &vids[1..], &Vec::from_iter(bodies));
}

#[test]
fn the_example_posts_each_large_transfer_once() {
    let (w, receiver) = (World::new(), Receiver::accepting());
    let example = include_str!("../../config/chat-alert.yaml");
    let tap = w.tap(example).secret("CHAT_URL", &receiver.url());
    let mut ids = 10..;
    let mut transfer = |amount: u32| {
        let write = set("transfer", &format!("\\x{}", ids.next().unwrap()));
        let write = write.with("from", "\"alice\"").with("to", "bob");
        w.subgraph.block(&[write.with("amount", amount)])
    };
    for amount in [9_000_000, 5, 2_000_000] {
        w.subgraph.skip_to(transfer(amount) + 3);
        tap.once().succeeds();
    }
    transfer(8_000_000);
    tap.once().succeeds();
    w.subgraph.revert(1);
    w.subgraph.skip_to(transfer(7) + 3);
    tap.edit(&example.replace("1000000", "1"));
    tap.validate().succeeds().prints(&["has not been sent"]);
    tap.once().succeeds();
    tap.on_file(&["reload"]).succeeds();
    let texts = ["2000000", "7"].map(|n| json!({"text": format!("\"alice\" sent {n} to bob")}));
    assert_eq!(receiver.events(), texts);
}

#[test]
fn print_shows_only_the_chosen_ops() {
    let w = World::new();
    let keys = "type: print, envelope: row, ops: [update, delete]";
    let tap = w.tap(&pipeline_to(keys, &["account"], &[]));
    w.subgraph.block(&[set("account", "a")]);
    assert_eq!(tap.once().succeeds().stdout, "");
    w.subgraph
        .block(&[set("account", "a"), set("account", "b")]);
    w.subgraph.block(&[remove("account", "b")]);
    let printed = tap.once().succeeds().json_lines();
    assert_eq!(summaries(&printed), ["u a", "d b"]);
}

#[test]
fn a_wrong_url_or_body_is_named_and_nothing_is_posted() {
    let (w, receiver) = (World::new(), Receiver::accepting());
    let tap = w.tap("").secret("URL", &receiver.url());
    w.subgraph.block(&[set("account", "old")]);
    for (column, cause) in [("bdy", "nearest names are `body`"), ("vid", "is Int8")] {
        tap.edit(&alert("account", "true", &format!("body_column: {column}")));
        tap.once().fails(1, &[cause]);
    }
    tap.edit(&alert("account", "true", "body_column: id"));
    let garbled = tap.clone().secret("URL", "hooks.example/hunter2").once();
    garbled.fails(1, &["the secret `URL` is not a URL"]);
    assert!(!garbled.stderr.contains("hunter2"));
    w.assert_untouched();

    tap.once().succeeds();
    w.subgraph.block(&[set("account", "alice")]);
    tap.once()
        .fails(1, &["account `alice` at block", "is not JSON"]);
    assert_eq!(receiver.call_count(), 0);
}
