//! Awkward values, names and histories arrive exactly.

use serde_json::{Value, json};

use crate::support::*;

/// Rows reach a sink in three ways: live from the log, as a backlog, and in a first load. This
/// checks latest state and history by each, and returns what the first one prints.
#[track_caller]
fn every_way(w: &World, table: &str, write: impl Fn(&Imitation)) -> Printed {
    let yaml = |name: &str| {
        let sink = |stream| {
            format!(
                "{{type: postgres, from: {stream}, schema: {name}, table: {stream}, secret_name: SINK}}"
            )
        };
        format!(
            "name: {name}
             \nsources: {{latest: {{type: subgraph_entity, name: {table}, subgraphs: [{{name: demo}}]}}}}
             \ntransforms: {{history: {{sql: select * from latest, primary_key: vid}}}}
             \nsinks:\n  a: {}\n  b: {}\n",
            sink("latest"),
            sink("history")
        )
    };
    let check = |name: &str| {
        w.subgraph
            .assert_latest(table, &w.sink, &format!("{name}.latest"));
        w.subgraph
            .assert_history(table, &w.sink, &format!("{name}.history"));
    };
    w.subgraph.block(&[]);
    let backlog = w.tap(&yaml("backlog"));
    backlog.once().succeeds();
    let mut live = w
        .tap(&(yaml("live") + "  c: {type: print, from: latest}"))
        .run();
    let caught_up = || {
        let at = format!(
            "pipeline = 'live' and encode(block_hash, 'hex') = '{}'",
            w.subgraph.head_hash()
        );
        w.sink.has(&format!("graphtap.progress where {at}"))
    };
    live.until("it streams", caught_up);

    write(&w.subgraph);

    live.until("it has caught up", caught_up);
    check("live");
    backlog.once().succeeds();
    check("backlog");
    w.tap(&yaml("load")).once().succeeds();
    check("load");
    Printed(live)
}

struct Printed(Running);

impl Printed {
    /// Each event's row after the change, once there are so many.
    #[track_caller]
    fn rows(self, count: usize) -> Vec<Value> {
        eventually("all is printed", || {
            self.0.stdout().lines().count() >= count
        });
        let events = self.0.terminate().succeeds().json_lines();
        assert_eq!(events.len(), count);
        events.iter().map(|event| event["after"].clone()).collect()
    }
}

fn printed(rows: &[Value], column: &str) -> Vec<Value> {
    rows.iter().map(|row| row[column].clone()).collect()
}

fn world_of(layout: Layout) -> World {
    World::on(Postgres::start(), layout)
}

/// Text that Postgres cannot compress.
fn noise(length: usize) -> String {
    let mut rng = fastrand::Rng::with_seed(length as u64);
    (0..length).map(|_| rng.alphanumeric()).collect()
}

#[test]
fn extreme_numbers_are_neither_rounded_nor_wrapped() {
    let max = "115792089237316195423570985008687907853269984665640564039457584007913129639935";
    let integers = [max.into(), format!("-{max}"), "9".repeat(1000), "0".into()];
    let decimals = [
        format!("0.{}1", "0".repeat(6142)),
        format!("-1{}", "0".repeat(6144)),
        "0.1".into(),
        format!("1.{}", "3".repeat(33)),
    ];
    let rows = every_way(&World::new(), "specimen", |subgraph| {
        for (integer, decimal) in integers.iter().zip(&decimals) {
            let specimen = set("specimen", &i64::MIN.to_string())
                .with("big_int", integer)
                .with("big_decimal", decimal);
            subgraph.block(&[specimen
                .with("big_ints", format!("{{{integer},1}}"))
                .with("long", i64::MAX)]);
        }
    })
    .rows(integers.len());
    assert_eq!(printed(&rows, "big_int"), integers);
    assert_eq!(printed(&rows, "big_decimal"), decimals);
    assert_eq!(printed(&rows, "big_ints")[0], json!([max, "1"]));
    assert_eq!(printed(&rows, "id")[0], "-9223372036854775808");
    assert_eq!(printed(&rows, "long")[0], "9223372036854775807");
}

#[test]
fn a_large_unchanged_field_is_whole_through_a_clamp_and_a_reopen() {
    let w = World::new();
    let large = noise(300_000);
    let rows = every_way(&w, "account", |subgraph| {
        subgraph.block(&[
            set("account", "a").with("name", &large),
            set("account", "b").with("name", &large),
        ]);
        subgraph.block(&[
            set("account", "a").with("name", "small"),
            remove("account", "b"),
        ]);
        subgraph.revert(1);
    })
    .rows(6);
    assert_eq!(w.sink.count("live.latest where length(name) = 300000"), 2);
    assert!(printed(&rows, "name").ends_with(&[json!(large), json!(large)]));
}

#[test]
fn an_id_that_is_stored_out_of_line_is_whole() {
    let w = world_of(Layout::entity("Note", "note", "body: String", "body text"));
    let id = noise(2400);
    every_way(&w, "note", |subgraph| {
        subgraph.block(&[set("note", &id).with("body", "first")]);
        subgraph.block(&[set("note", &id).with("body", "second")]);
        subgraph.block(&[remove("note", &id)]);
        subgraph.revert(1);
    });
    assert!(w.source.has(
        &w.source.value(
            "select reltoastrelid::regclass from pg_class where oid = 'sgd1.note'::regclass"
        )
    ));
    assert_eq!(
        w.sink.value("select id || body from live.latest"),
        id + "second"
    );
}

#[test]
fn awkward_text_and_lists_stay_distinct() {
    let texts = [
        "",
        "NULL",
        "\\N",
        "\\.",
        " ",
        "a\tb",
        "a\r\nb",
        "'; --",
        "\"",
        "{a,b}",
        "\\",
        "🦀",
        "\u{1b}[2J",
    ];
    let lists = [
        "{}",
        "{\"\"}",
        "{\"NULL\"}",
        "{NULL}",
        r#"{"a,b","{","\"","\\"}"#,
    ];
    let w = world_of(Layout::entity(
        "Note",
        "note",
        "body: String, tags: [String]",
        "body text, tags text[]",
    ));
    let rows = every_way(&w, "note", |subgraph| {
        for text in texts {
            subgraph.block(&[set("note", text).with("body", text).null("tags")]);
        }
        for list in lists {
            subgraph.block(&[set("note", "list").null("body").with("tags", list)]);
        }
    })
    .rows(texts.len() + lists.len());
    assert_eq!(printed(&rows, "id")[..texts.len()], texts);
    assert_eq!(printed(&rows, "body")[..texts.len()], texts);
    assert_eq!(printed(&rows, "body")[texts.len()], Value::Null);
    assert_eq!(
        json!(printed(&rows, "tags")[texts.len() - 1..]),
        json!([null, [], [""], ["NULL"], [null], ["a,b", "{", "\"", "\\"]])
    );
}

#[test]
fn reserved_words_and_the_longest_names_are_quoted() {
    let long = "n".repeat(63);
    let fields = format!("select: Int, order: Int, user: String, block: Int, {long}nnn: Int");
    let columns = format!(r#""select" int4, "order" int4, "user" text, block int4, {long} int4"#);
    for (entity, table) in [("Table".to_string(), "table"), (format!("N{long}"), &long)] {
        every_way(
            &world_of(Layout::entity(&entity, table, &fields, &columns)),
            table,
            |subgraph| {
                subgraph.random_blocks(10);
                subgraph.revert(3);
            },
        );
    }
}

#[test]
fn an_immutable_entitys_own_block_field_keeps_its_name() {
    let w = world_of(Layout::custom(
        "type Swap @entity(immutable: true) { id: ID!, block: BigInt!, blockRange: String! }",
        r#"create table sgdN.swap (vid int8 primary key, "block$" int4, id text, block numeric, block_range text)"#,
    ));
    let tap = w.tap(&mirror(&["swap"], &[]));
    for id in ["loaded", "streamed"] {
        w.subgraph.block(&[set("swap", id)
            .with("block", 777)
            .with("block_range", "mine")]);
        tap.once().succeeds();
    }
    let rows = w
        .sink
        .column("select concat_ws(' ', id, _gs_block, block, block_range) from swap order by id");
    assert_eq!(rows, ["loaded 1 777 mine", "streamed 2 777 mine"]);
}

#[test]
fn quotes_in_a_table_name_stay_text() {
    let w = World::new();
    let (schema, table) = ("Odd 'schema'", r#"a"; drop table b; --%s$1"#);
    let place = format!("schema: {}, table: {}", json!(schema), json!(table));
    let tap = w.tap(&mirror(&["account"], &[]).replace("schema: public, table: account", &place));
    for _ in 0..2 {
        w.subgraph.random_blocks(15);
        tap.once().succeeds();
        w.subgraph.assert_latest(
            "account",
            &w.sink,
            &format!("{}.{}", ident(schema), ident(table)),
        );
    }
}

#[test]
fn a_revert_reuses_a_vid_for_another_entity() {
    let w = World::new();
    every_way(&w, "account", |subgraph| {
        subgraph.block(&[set("account", "a")]);
        subgraph.block(&[set("account", "a"), set("account", "b")]);
        subgraph.revert(1);
        subgraph.block(&[set("account", "c"), set("account", "a")]);
    });
    let history = w
        .sink
        .column("select concat(id, block_range, vid & 255) from live.history order by vid");
    assert_eq!(history, ["a[2,3)0", "c[3,)0", "a[3,)1"]);
}

#[test]
fn a_reverted_removal_brings_the_entity_back() {
    let w = World::new();
    let rows = every_way(&w, "account", |subgraph| {
        subgraph.block(&[set("account", "a").with("balance", 7)]);
        subgraph.block(&[remove("account", "a")]);
        subgraph.revert(1);
    })
    .rows(3);
    assert_eq!(
        w.sink
            .value("select concat(id, block_range, balance) from live.latest"),
        "a[2,)7"
    );
    assert_eq!(printed(&rows, "balance").last(), Some(&json!("7")));
}

/// Writes blocks that fail to close the versions before them.
fn without_closing(subgraph: &Imitation, blocks: &[Vec<Write>]) {
    let sql = subgraph.batch_sql(blocks);
    subgraph.db.run(&sql[sql.find("insert into").unwrap()..]);
}

#[test]
fn the_newest_of_two_live_versions_wins() {
    let w = World::new();
    every_way(&w, "account", |subgraph| {
        subgraph.block(&[set("account", "a").with("balance", 1)]);
        without_closing(subgraph, &[vec![set("account", "a").with("balance", 2)]]);
    });
    assert_eq!(
        w.source.count("sgd1.account where upper_inf(block_range)"),
        2
    );
    assert_eq!(w.sink.value("select balance from live.latest"), "2");
    w.tap(&mirror(&["account"], &[]))
        .once()
        .succeeds()
        .logs(&["warn", "live version"]);
}

#[test]
fn the_older_of_two_live_versions_returns_when_the_newer_is_reverted() {
    // Ids of each type, and more of them than one look-up takes.
    for (table, prefix) in [("account", "it's \\"), ("pool", "\\x"), ("specimen", "")] {
        let ids = (1000..2200).map(|n| set(table, &format!("{prefix}{n}")));
        let all = Vec::from_iter(ids);
        every_way(&World::new(), table, |subgraph| {
            subgraph.block(&all);
            without_closing(subgraph, std::slice::from_ref(&all));
            subgraph.block(&[]);
            without_closing(subgraph, &[all[..5].to_vec()]);
            subgraph.revert(1);
            subgraph.revert(2);
            // The backlog's reader finds the tables a revert further on.
            subgraph.block(&[]);
            subgraph.revert(1);
        });
    }
}

#[test]
fn the_older_of_two_live_versions_returns_though_a_reorg_and_a_rebuild_follow() {
    let w = World::new();
    let tap = w.tap(&mirror(&["account"], &[]));
    w.subgraph.block(&[set("account", "a").with("balance", 1)]);
    without_closing(&w.subgraph, &[vec![set("account", "a").with("balance", 2)]]);
    tap.once().succeeds();
    w.subgraph.revert(1);
    w.subgraph.block(&[]);
    w.subgraph.revert(1);
    w.subgraph.prune_by_rebuild(1);
    tap.once().succeeds();
    assert_eq!(w.sink.column("select balance from account"), ["1"]);
}

#[test]
fn the_older_of_two_live_versions_returns_when_a_batch_removes_the_newer() {
    let w = World::new();
    let from_tables = w
        .tap(&mirror(&["account"], &[]))
        .env("GRAPHTAP_CATCH_UP_BYTES", "0");
    let Printed(live) = every_way(&w, "account", |subgraph| {
        subgraph.block(&[set("account", "a").with("balance", 1)]);
        from_tables.once().succeeds();
        let newer = set("account", "a").with("balance", 2);
        without_closing(subgraph, &[vec![newer], vec![remove("account", "a")]]);
    });
    from_tables.once().succeeds();
    for table in ["live.latest", "account"] {
        assert_eq!(w.sink.value(&format!("select balance from {table}")), "1");
    }
    assert!(live.stderr().contains("`a` had two live versions"));
}

#[test]
fn a_batch_that_awaits_a_standby_still_removes_its_entities() {
    let settings = [
        "synchronous_standby_names=absent",
        "synchronous_commit=local",
    ];
    let w = World::on(Postgres::with(&settings), Layout::v1());
    w.subgraph.block(&[set("account", "a")]);
    let mut run = w.tap(&mirror(&["account"], &[])).run();
    run.catch_up(&w.sink, &w.subgraph);
    let blocks = [vec![set("account", "a")], vec![remove("account", "a")]];
    let batch = format!(
        "set local synchronous_commit = on; {}",
        w.subgraph.batch_sql(&blocks)
    );
    std::thread::scope(|scope| {
        // It is in the log, but the tables show the first version as live.
        scope.spawn(|| w.source.run(&batch));
        run.until("the batch has long been in the log", || {
            w.source
                .has("pg_stat_activity where wait_event = 'SyncRep' and now() > query_start + '3s'")
        });
        w.source.run(
            "select pg_cancel_backend(pid) from pg_stat_activity where wait_event = 'SyncRep'",
        );
    });
    run.catch_up(&w.sink, &w.subgraph);
    assert_eq!(w.sink.count("account"), 0);
    assert!(!run.stderr().contains("reloading"));
}

#[test]
fn a_later_fork_is_not_taken_for_an_older_live_version() {
    let w = World::new();
    w.subgraph.block(&[]);
    let tap = w.tap(
        "sources: {rows: {type: subgraph_entity, name: account, subgraphs: [{name: demo}]}}
         \nsinks: {out: {type: print, from: rows}}",
    );
    tap.once().succeeds();
    w.subgraph.block(&[]);
    w.subgraph.block(&[set("account", "a")]);
    w.subgraph.revert(1);
    w.subgraph.revert(1);
    // It is now live at the block that the first revert went back to.
    w.subgraph.block(&[set("account", "a")]);
    let events = tap.once().succeeds().json_lines();
    assert_eq!(printed(&events, "op"), ["c", "d", "c"]);
}

#[test]
fn a_rewind_may_move_the_head_forward() {
    every_way(&World::new(), "account", |subgraph| {
        let head = subgraph.random_blocks(15);
        subgraph.revert_to(head + 100);
        subgraph.random_blocks(5);
        subgraph.revert_to(head - 5);
        subgraph.revert_to(head + 50);
    });
}

#[test]
fn a_truncate_empties_the_sink_and_indexing_starts_again() {
    let w = World::new();
    every_way(&w, "account", |subgraph| {
        subgraph.block(&[set("account", "gone"), set("account", "back")]);
        subgraph.truncate();
        subgraph.block(&[set("account", "back")]);
    });
    assert_eq!(
        w.sink.column("select id || block_range from live.history"),
        ["back[1,)"]
    );
}

#[test]
fn a_rewind_of_a_million_rows_takes_bounded_memory() {
    let w = world_of(Layout::entity("Note", "note", "body: String", "body text"));
    w.subgraph.bulk("note", 1000);
    w.subgraph.bulk("note", 1_000_000);
    let tap = w.tap(&mirror(&["note"], &[]));
    tap.once().succeeds();
    let mut run = tap.run();

    w.subgraph.revert(1);

    run.catch_up(&w.sink, &w.subgraph);
    w.assert_mirrored(&["note"], &[]);
    assert!(
        run.peak_memory() < 128 << 20,
        "graphtap held {} MiB",
        run.peak_memory() >> 20
    );
}

#[test]
fn a_failed_deployment_keeps_its_data_and_status_says_why() {
    let w = World::new();
    w.subgraph.random_blocks(10);
    let tap = w.tap(&mirror(&["account"], &[]));
    let mut run = tap.run();
    run.catch_up(&w.sink, &w.subgraph);
    w.subgraph.fail("the mapping divided by zero");
    run.until("status names the failure", || {
        tap.on_file(&["status"]).stdout.contains("divided by zero")
    });
    w.assert_mirrored(&["account"], &[]);
}

#[test]
fn a_removed_deployment_keeps_its_data_and_status_says_why() {
    let w = World::new();
    w.subgraph.bulk("account", 10);
    let tap = w.tap(&mirror(&["account"], &[]));
    let mut run = tap.run();
    run.catch_up(&w.sink, &w.subgraph);
    w.subgraph.remove();
    run.until("status names the removal", || {
        tap.on_file(&["status"]).stdout.contains("removed")
    });
    assert_eq!(w.sink.count("account"), 10);
}
