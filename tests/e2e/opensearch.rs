//! The OpenSearch sink, on a real OpenSearch.

use serde_json::{Value, json};

use crate::support::*;
use crate::verify::problems;

fn setup(more_keys: &str, latest: &[&str], history: &[&str]) -> (World, OpenSearch, Tap) {
    let (w, search) = (World::new(), OpenSearch::new());
    let tap = w.tap(&search.pipeline(more_keys, latest, history));
    let tap = tap.secret("SEARCH", &search.url());
    (w, search, tap)
}

fn agrees(subgraph: &Imitation, search: &OpenSearch) -> bool {
    subgraph.lines_of("account", &search.state("account")) == subgraph.latest("account")
}

/// The path of the pipeline's.
fn checkpoint(search: &OpenSearch) -> String {
    let id = graphtap::model::digest([&search.prefix], 32);
    format!("graphtap_checkpoints/_doc/{id}")
}

#[test]
fn it_equals_a_real_graph_node_through_reorgs_and_kills() {
    let search = OpenSearch::new();
    let tap = Tap::new(&search.pipeline("", ENTITIES, &["pool"])).secret("SEARCH", &search.url());
    let elastic = OpenSearch::new();
    let other = elastic.pipeline("", &["specimen"], &[]);
    let other = other.replace("opensearch", "elasticsearch");
    std::fs::write(tap.dir().join("other.yaml"), other).unwrap();
    through_reorgs_and_kills(
        &tap.arg("other.yaml"),
        || !search.state("account").is_empty(),
        |demo| {
            for table in ENTITIES {
                demo.assert_latest_rows(table, &search.state(table));
            }
            demo.assert_history_rows("pool", &search.state("pool_history"));
            demo.assert_latest_rows("specimen", &elastic.state("specimen"));
        },
    );
}

#[test]
fn the_mappings_lose_nothing_and_can_be_searched() {
    let (w, search, tap) = setup("", &["specimen"], &[]);
    write_awkward_values(&w.subgraph);
    let long = format!("{} needle", "🦀".repeat(10_000));
    w.subgraph
        .block(&[set("specimen", "930").with("text", long)]);
    tap.once().succeeds();
    w.subgraph
        .assert_latest_rows("specimen", &search.state("specimen"));
    assert_eq!(problems(&tap, &[]), json!({}));
    let instant = "2024-02-29T01:02:03Z";
    for (query, id) in [
        (json!({"term": {"big_int": "9".repeat(1000)}}), "922"),
        (
            json!({"range": {"big_int.number": {"gt": 1.15e77, "lt": 1.16e77}}}),
            "921",
        ),
        (json!({"term": {"long": i64::MIN}}), "921"),
        (
            json!({"range": {"time": {"gte": instant, "lte": instant}}}),
            "923",
        ),
        (json!({"match": {"text.text": "Needle"}}), "930"),
    ] {
        let found = search.find("specimen", query.clone());
        assert_eq!(
            Vec::from_iter(found.iter().map(|row| &row["id"])),
            [id],
            "{query}"
        );
    }
}

#[test]
fn a_reload_removes_what_vanished_and_keeps_pruned_history() {
    let (w, search, tap) = setup("", &["account"], &["account"]);
    // Enough for several requests and pages.
    w.subgraph.bulk("account", 3_000);
    through_a_reload(&w, &tap);
    w.subgraph
        .assert_latest_rows("account", &search.state("account"));
    w.subgraph
        .assert_history_rows("account", &search.state("account_history"));
    assert_eq!(problems(&tap, &[]), json!({}));
}

#[test]
fn it_follows_a_deleted_index_a_lost_checkpoint_and_a_new_version() {
    let (w, search, tap) = setup("", &["account"], &[]);
    w.subgraph
        .block(&[set("account", "a"), set("account", "b")]);
    let mut run = tap.run();
    run.until("it has loaded", || agrees(&w.subgraph, &search));
    search.call("DELETE ~account", Value::Null);
    w.subgraph
        .block(&[remove("account", "a"), set("account", "c")]);
    run.until("it has reloaded", || agrees(&w.subgraph, &search));
    run.terminate().succeeds();

    // The documents keep the versions that the lost checkpoint led to, here by a clock far ahead.
    let state = checkpoint(&search);
    let stored = search.call(&format!("GET {state}"), Value::Null);
    let ahead = format!("PUT {state}?version_type=external&version={}", 1_u64 << 62);
    search.call(&ahead, stored["_source"].clone());
    w.subgraph.block(&["b", "c"].map(|id| set("account", id)));
    tap.once().succeeds();
    search.call(&format!("DELETE {state}"), Value::Null);
    w.subgraph
        .block(&[remove("account", "b"), set("account", "c")]);
    let mut run = tap.run();
    run.until("it has loaded anew", || agrees(&w.subgraph, &search));

    let next = Imitation::deploy_with(&w.source, "demo", Layout::v2());
    next.skip_to(5);
    next.block(&[set("account", "new").with("nickname", "n")]);
    run.until("it has switched", || agrees(&next, &search));
    assert_eq!(
        search
            .find("account", json!({"term": {"nickname": "n"}}))
            .len(),
        1
    );

    search.call(
        "PUT ~account/_settings",
        json!({"translog.durability": "async"}),
    );
    run.wait().fails(1, &["index.translog.durability"]);
}

#[test]
fn documents_that_a_user_deletes_are_loaded_again() {
    let (w, search, tap) = setup("", &["account"], &[]);
    let delete = |id: &str| {
        search.state("account");
        let query = json!({"query": {"term": {"id": id}}});
        assert_eq!(
            search.call("POST ~account/_delete_by_query", query)["deleted"],
            1
        );
    };
    w.subgraph
        .block(&["a", "b", "c"].map(|id| set("account", id)));
    tap.once().succeeds();
    delete("a");
    let mut run = tap.run();
    run.until("it has found a loss at its start", || {
        agrees(&w.subgraph, &search)
    });

    // New documents make up for it in number, and those of others do not count.
    run.until("it streams", || w.source.has("pg_stat_replication"));
    delete("b");
    search.call("PUT ~account/_doc/mine", json!({"note": "mine"}));
    let mut added = 0;
    run.until("it has found a loss while it writes", || {
        added += 1;
        w.subgraph.block(&[set("account", &format!("new{added}"))]);
        !search
            .find("account", json!({"term": {"id": "b"}}))
            .is_empty()
    });
    run.terminate()
        .succeeds()
        .logs(&["has lost or changed rows"]);
    tap.once().succeeds();
    search.call("DELETE ~account/_doc/mine", Value::Null);
    assert!(agrees(&w.subgraph, &search));
}

#[test]
fn its_own_deletes_and_a_crash_reload_nothing() {
    let (w, search, tap) = setup("", &["account"], &[]);
    w.subgraph
        .block(&["stays", "goes", "swept"].map(|id| set("account", id)));
    tap.once().succeeds();
    lose_slot(&w.source);
    w.subgraph.block(&[remove("account", "swept")]);
    tap.once().succeeds();
    let version = || search.find("account", json!({"term": {"id": "stays"}}))[0].clone();
    let (loaded, proxy) = (version(), Proxy::to(search.port));

    w.subgraph.block(&[remove("account", "goes")]);
    proxy.drop_reply_to("_account/_bulk");
    let url = format!("http://127.0.0.1:{}", proxy.port);
    tap.clone().secret("SEARCH", &url).once().succeeds();
    assert_eq!(proxy.dropped_replies(), 1);
    tap.once().succeeds();
    assert!(agrees(&w.subgraph, &search));
    assert_eq!(version(), loaded);
}

#[test]
fn its_alias_is_taken_off_a_copy_of_the_index() {
    let (w, search, tap) = setup("", &["account"], &[]);
    w.subgraph.block(&[set("account", "a")]);
    let mut run = tap.run();
    run.until("it streams", || w.source.has("pg_stat_replication"));
    let alias = format!("Graphtap-{}_account", search.prefix);
    search.call(
        "PUT ~copy",
        json!({"aliases": {alias: {}, format!("{}-mine", search.prefix): {}}}),
    );
    w.subgraph.block(&[set("account", "b")]);
    run.until("it has gone on", || agrees(&w.subgraph, &search));
    assert_eq!(search.state("copy"), [Value::Null; 0]);
    let copy = search.call("GET ~copy/_alias", Value::Null);
    assert_eq!(
        copy[format!("{}_copy", search.prefix)]["aliases"],
        json!({format!("{}-mine", search.prefix): {}})
    );
}

#[test]
fn old_notes_of_deletes_are_purged() {
    let (w, search, tap) = setup("", &["account"], &[]);
    w.subgraph.block(&[set("account", "a")]);
    tap.once().succeeds();
    let note = |hours: i64| format!("graphtap_deletions/_doc/{}-{hours}", search.prefix);
    for hours in [23, 25] {
        let at = chrono::Utc::now().timestamp_millis() - hours * 3_600_000;
        search.call(
            &format!("PUT {}?refresh=true", note(hours)),
            json!({"at": at}),
        );
    }
    // A purge has a bound, so that it ends within the timeout. One that fails is made again.
    let proxy = Proxy::to(search.port);
    proxy.drop_reply_to("_delete_by_query?conflicts=proceed&max_docs=");
    w.subgraph.block(&[remove("account", "a")]);
    let url = format!("http://127.0.0.1:{}", proxy.port);
    tap.secret("SEARCH", &url).once().succeeds();
    assert_eq!(proxy.dropped_replies(), 1);
    let remains = |hours| {
        search
            .try_call(&format!("GET {}", note(hours)), Value::Null)
            .is_ok()
    };
    assert_eq!([23, 25].map(remains), [true, false]);
    assert!(agrees(&w.subgraph, &search));
}

#[test]
fn a_late_repeat_never_wins() {
    let (w, search, tap) = setup("", &["account"], &[]);
    w.subgraph
        .block(&[set("account", "changes"), set("account", "goes")]);
    tap.once().succeeds();
    search.state("account");
    let earlier = search.call("POST ~account/_search", json!({"version": true}));
    w.subgraph
        .block(&[set("account", "changes"), remove("account", "goes")]);
    tap.once().succeeds();
    let earlier = earlier["hits"]["hits"].as_array().unwrap();
    assert_eq!(earlier.len(), 2);
    for hit in earlier {
        let (id, version) = (hit["_id"].as_str().unwrap(), &hit["_version"]);
        let repeat = format!("PUT ~account/_doc/{id}?version={version}&version_type=external_gte");
        assert_eq!(
            search
                .try_call(&repeat, hit["_source"].clone())
                .unwrap_err()["status"],
            409
        );
    }
}

#[test]
fn verify_finds_damage_and_raises_no_alarm_while_rows_come_and_go() {
    let (w, search, tap) = setup("", &["account"], &[]);
    w.subgraph.block(&["b", "c"].map(|id| set("account", id)));
    tap.once().succeeds();
    search.state("account");
    let only = |id: &str| json!({"term": {"id": id}});
    search.call(
        "POST ~account/_delete_by_query",
        json!({"query": only("b")}),
    );
    let wrong = json!({"query": only("c"), "script": "ctx._source.name = 'wrong'"});
    search.call("POST ~account/_update_by_query", wrong);
    let index = format!("{}_account", search.prefix);
    assert_eq!(
        problems(&tap, &[]),
        json!({index: {"missing": ["b"], "changed": ["c"]}})
    );
    assert_eq!(problems(&tap, &["--repair"]), json!({}));

    // As after a crash, the documents are ahead of the checkpoint.
    let state = checkpoint(&search);
    let earlier = search.call(&format!("GET {state}"), Value::Null);
    w.subgraph.block(&[
        remove("account", "b"),
        set("account", "c"),
        set("account", "d"),
    ]);
    tap.once().succeeds();
    search.call(&format!("PUT {state}"), earlier["_source"].clone());
    assert_eq!(problems(&tap, &[]), json!({}));
}

#[test]
fn a_value_that_does_not_fit_is_named_and_not_lost() {
    let (w, search, tap) = setup("schema_override: {balance: long}", &["account"], &[]);
    w.subgraph.block(&[
        set("account", "poor").with("balance", 1),
        set("account", "rich").with("balance", "9".repeat(30)),
    ]);
    tap.once()
        .fails(1, &["row `rich`", "[balance]", "wider type"]);
    tap.edit(&search.pipeline("", &["account"], &[]));
    tap.once()
        .fails(1, &["`balance` is long", "delete the index"]);
    search.call("DELETE ~account", Value::Null);
    tap.once().succeeds();
    assert!(agrees(&w.subgraph, &search));
}

#[test]
fn an_index_that_cannot_stay_exact_is_named_before_any_write() {
    let (w, search, tap) = setup("", &["account"], &[]);
    w.subgraph.bulk("account", 3);
    for (index, cause) in [
        (
            json!({"settings": {"default_pipeline": "mine"}}),
            "index.default_pipeline",
        ),
        (json!({"settings": {"gc_deletes": "0s"}}), "undo a delete"),
        (
            json!({"mappings": {"_source": {"excludes": ["name"]}}}),
            "`_source`",
        ),
        (
            json!({"mappings": {"_routing": {"required": true}}}),
            "`_routing`",
        ),
        (
            json!({"mappings": {"properties": {"_gs_gid": {"type": "text"}}}}),
            "plain keyword",
        ),
    ] {
        search.call("PUT ~account", index);
        tap.once().fails(1, &["_account`", cause]);
        search.call("DELETE ~account", Value::Null);
    }
    search.call(
        "PUT ~other",
        json!({"aliases": {format!("{}_account", search.prefix): {}}}),
    );
    tap.once().fails(1, &["is an alias"]);
    search.call("DELETE ~other", Value::Null);
    search.call("PUT ~account/_doc/theirs", json!({"id": "a"}));
    tap.once()
        .fails(1, &["another program has written 1 doc", "a new index"]);
    search.call("DELETE ~account", Value::Null);
    w.assert_untouched();

    search.call(
        "PUT ~account",
        json!({"mappings": {"dynamic": "strict", "properties": {"name": {"type": "text"}}}}),
    );
    tap.once().succeeds();
    assert!(agrees(&w.subgraph, &search));
}

#[test]
fn bad_settings_and_replies_are_named() {
    let (w, search, tap) = setup("", &["account"], &[]);
    w.subgraph.bulk("account", 1);
    let guard = Receiver::answering(|_, _| (401, String::new()));
    let page = Receiver::answering(|_, _| (200, "<html>".into()));
    for (secret, cause) in [
        (
            format!("http://me:hunter2@127.0.0.1:{}", guard.port),
            "correct the user and password",
        ),
        (
            format!("http://me:hunter2@127.0.0.1:{}", page.port),
            "REST API",
        ),
        (
            format!("https://me:hunter2@127.0.0.1:{}", page.port),
            "HTTPS port",
        ),
        (format!("{}?key=hunter2", search.url()), "no parameters"),
    ] {
        let output = tap.clone().secret("SEARCH", &secret).once();
        assert!(!output.fails(1, &[cause]).stderr.contains("hunter2"));
    }
    assert_eq!(
        guard.calls()[0].headers["authorization"],
        "Basic bWU6aHVudGVyMg=="
    );
    tap.edit(&search.pipeline("schema_override: {balanse: long}", &["account"], &[]));
    tap.once().fails(1, &["nearest names are `balance`"]);
    tap.edit(
        &search
            .pipeline("", &["account"], &[])
            .replace("_account, secret", "_*, secret"),
    );
    tap.validate().fails(2, &["cannot have this name"]);
}

#[test]
fn the_example_and_the_wizards_file_run() {
    let (w, mut search, tap) = setup("", &[], &[]);
    w.subgraph.block(&[
        set("account", "a"),
        set("transfer", "\\x01").with("amount", -7),
    ]);
    let create = format!(
        "create {0} --subgraph demo --entities account --sink elasticsearch --target {0} --secret SEARCH",
        search.prefix
    );
    tap.command(&Vec::from_iter(create.split(' '))).succeeds();
    tap.command(&["run", "--once", &format!("{}.yaml", search.prefix)])
        .succeeds();
    assert!(agrees(&w.subgraph, &search));

    tap.edit(include_str!("../../config/opensearch.yaml"));
    tap.clone()
        .secret("OPENSEARCH", &search.url())
        .once()
        .succeeds();
    search.prefix = "demo".into();
    let negative = json!({"range": {"amount.number": {"lt": 0}}});
    assert_eq!(search.find("transfer", negative)[0]["amount"], "-7");
}
