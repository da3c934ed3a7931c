//! `graphtap preview`.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::support::*;

/// Its sink's secret is never set.
fn with_sql(w: &World, sql: &str) -> Tap {
    Tap::new(&format!(
        "sources:
  account: {{type: subgraph_entity, name: account, subgraphs: [{{name: demo}}]}}
  all: {{type: subgraph_entity, name: '*', subgraphs: [{{name: demo}}]}}
transforms: {{shaped: {{sql: \"{sql}\", primary_key: id}}}}
sinks: {{out: {{type: postgres, from: shaped, schema: s, table: t, secret_name: UNSET}}}}"
    ))
    .source(&w.source.url())
}

fn preview(tap: &Tap, args: &[&str]) -> Output {
    tap.command(&[&["preview", "pipeline.yaml"], args].concat())
}

#[test]
fn it_shows_what_a_sink_would_get_and_changes_nothing() {
    let w = World::new();
    let sql = "select id, name, balance * 2 as twice from account where balance > 1";
    let tap = with_sql(&w, sql);
    preview(&tap, &["shaped"])
        .succeeds()
        .prints(&["twice", "BigInt", "no blocks yet"]);

    let account = |id, balance| set("account", id).with("balance", balance);
    w.subgraph
        .block(&[account("a", 5), account("b", 1), account("c", 7)]);
    w.subgraph.block(&[
        account("a", 6).with("name", "\x1b[2J\u{9b}"),
        remove("account", "c"),
        account("d", 2),
    ]);
    let rows = preview(&tap, &["shaped", "--json"]).succeeds().json_lines();
    let pairs = rows.iter().map(|row| json!([row["id"], row["twice"]]));
    assert_eq!(Value::from_iter(pairs), json!([["a", "12"], ["d", "4"]]));
    let first = preview(&tap, &["shaped", "--json", "--limit=1"]);
    assert_eq!(first.json_lines(), rows[..1]);
    let text = preview(&tap, &["shaped"]);
    text.prints(&["shaped: key id; 2 rows of demo at block 2", "12"]);
    for output in [first, text] {
        assert!(!output.stdout.contains(['\x1b', '\u{9b}']));
    }

    w.subgraph.random_blocks(20);
    let all = preview(&tap, &[]);
    all.succeeds()
        .prints(&["account: key", "all/pool: key", "total_value_locked_usd"]);
    assert!(all.stdout.lines().all(|line| line.chars().count() <= 100));
    let rows = preview(&tap, &["all", "--json", "--limit=1000"]).json_lines();
    for table in ["pool", "specimen"] {
        let stream = format!("all/{table}");
        let own = rows.iter().filter(|row| row["_gs_stream"] == stream);
        w.subgraph
            .assert_latest_rows(table, &Vec::from_iter(own.cloned()));
    }

    preview(&tap, &["shapd"]).fails(2, &["`shaped`"]);
    let failing = with_sql(
        &w,
        "select id, cast(balance * 1e30 as int) as n from account",
    );
    w.subgraph.block(&[account("e", 9)]);
    preview(&failing, &["shaped", "--limit=1000"])
        .fails(1, &["of demo at block"])
        .prints(&["_gs_gid"]);
    w.assert_untouched();
    assert!(!w.source.has("pg_namespace where nspname = 'graphtap'"));
}

#[test]
fn it_is_quick_on_a_table_whose_first_million_versions_are_replaced() {
    let w = World::new();
    w.subgraph.block(&[]);
    w.subgraph.skip_to(5);
    w.source.run(&format!(
        "create table old (like {0} including defaults); alter table old add primary key (vid);
         insert into old (vid, block_range, id, name, balance, tier)
         select n, int4range(1, case when n <= 1000000 then 2 end), n, 'x', n, 'GOLD'
         from generate_series(1, 1000020) n;
         drop table {0}; alter table old rename to account; alter table account set schema {1}",
        w.subgraph.table("account"),
        w.subgraph.schema
    ));
    let timed = |sql| {
        let (tap, start) = (with_sql(&w, sql), Instant::now());
        let output = preview(&tap, &["shaped", "--json", "--patience=50ms"]);
        // Other tests share the machine.
        assert!(start.elapsed() < Duration::from_secs(5));
        output
    };
    let rows = timed("select id from account").succeeds().json_lines();
    assert_eq!((rows.len(), &rows[0]["id"]), (10, &json!("1000001")));
    let none = timed("select id from account where balance < 0");
    none.succeeds().logs(&["only a part", "--patience"]);
    assert_eq!(none.stdout, "");
}

#[test]
fn the_least_privileged_role_is_told_what_it_lacks() {
    let w = World::new();
    w.postgres.role("tap", "replication");
    w.subgraph.block(&[set("account", "a")]);
    let tap = with_sql(&w, "select id from account").source(&w.source.url_as("tap"));
    w.source
        .run(&tap.on_file(&["validate", "--print-sql"]).succeeds().stdout);
    let refused = preview(&tap, &["shaped"]);
    refused.fails(1, &["GRANT SELECT"]).prints(&["_gs_gid"]);
    w.source.run(refused.stderr.split_once("run:").unwrap().1);
    let rows = preview(&tap, &["shaped", "--json"]).succeeds().json_lines();
    assert_eq!(rows[0]["id"], "a");
}
