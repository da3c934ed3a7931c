//! Sinks stay equal to their queries while entities change and blocks are reverted.

use serde_json::json;

use super::assert_same_query;
use crate::support::*;

/// A transform's name, key and SQL; then the columns to compare, and the same query for Postgres.
const QUERIES: &[[&str; 5]] = &[
    [
        "gold",
        "id",
        "SELECT * FROM account WHERE tier = 'GOLD' OR balance > 1e10",
        "vid, block_range, id, name, balance, tier, _gs_chain",
        "select vid, block_range, id, name, balance, tier, 'devnet' from {account} where tier = 'GOLD' or balance > 1e10",
    ],
    [
        "gold_by_tier",
        "tier, id",
        "SELECT tier, id, UPPER(name) AS shout FROM gold WHERE name NOT LIKE 'c%'",
        "tier, id, shout",
        "select tier, id, upper(name) from {account} where (tier = 'GOLD' or balance > 1e10) and name not like 'c%'",
    ],
    [
        "scaled",
        "k",
        "WITH p AS (SELECT *, fee_growth / 1e18 AS growth FROM pool) \
         SELECT CONCAT(_gs_chain, '-', LOWER(HEX(id)), '-', SIGN(tick)) AS k, growth, growth * token_0_price AS worth \
         FROM p WHERE tick BETWEEN -100 AND 100",
        "k, growth, worth",
        "select concat('devnet-', encode(id, 'hex'), '-', sign(tick)), fee_growth * 1e-18, fee_growth * 1e-18 * token_0_price \
         from {pool} where tick between -100 and 100",
    ],
    [
        "silver_versions",
        "vid",
        "SELECT vid, id, block_range, balance FROM account WHERE tier = 'SILVER'",
        "vid, id, block_range, balance",
        "select vid, id, block_range, balance from {account*} where tier = 'SILVER'",
    ],
    [
        "closed_versions",
        "k",
        "SELECT id || '@' || vid AS k, SPLIT_INDEX(block_range, ',', 1) AS ending FROM account WHERE block_range NOT LIKE '%,)'",
        "k, ending",
        "select id || '@' || vid, upper(block_range) || ')' from {account*} where not upper_inf(block_range)",
    ],
    [
        "either",
        "id",
        "SELECT id, balance AS n FROM account WHERE tier <> 'GOLD' UNION ALL SELECT id, 0.5 FROM account WHERE tier <> 'BRONZE'",
        "id, n",
        "select id, balance from {account} where tier <> 'GOLD' union all select id, 0.5 from {account} where tier <> 'BRONZE'",
    ],
    [
        "specimens",
        "id",
        "SELECT id, COALESCE(text, '?') || tier AS label, long + `order` AS total, big_ints[1] AS head, ARRAY_REVERSE(ints) AS ints, \
         FLOOR(`time` TO HOUR) AS `hour` FROM specimen WHERE flag IS NOT FALSE",
        "id, label, total, head, ints, hour",
        "select id, coalesce(text, '?') || tier, long::numeric + \"order\", big_ints[1], \
         case when cardinality(ints) = 2 then array[ints[2], ints[1]] else ints end, date_trunc('hour', time) \
         from {specimen} where flag is not false",
    ],
    [
        "odd_transfers",
        "_gs_gid",
        "SELECT block, `from`, amount FROM transfer WHERE MOD(amount, 2) = 1",
        "block, \"from\", amount",
        "select \"block$\", \"from\", amount from {transfer} where amount % 2 = 1",
    ],
];

#[test]
fn each_table_equals_its_query_on_a_real_graph_node_through_reorgs() {
    let live = Live::new();
    let demo = live.node.deploy("demo", &[]);
    live.node.mine(40);
    live.node.sync(&demo);
    let source = |name| {
        (
            name,
            json!({"type": "subgraph_entity", "name": name, "subgraphs": [{"name": "demo"}]}),
        )
    };
    let transform =
        |&[name, key, sql, ..]: &[&'static str; 5]| (name, json!({"sql": sql, "primary_key": key}));
    let sink = |&[name, ..]: &[&'static str; 5]| {
        (
            name,
            json!({"type": "postgres", "from": name, "schema": "public", "table": name, "secret_name": "SINK"}),
        )
    };
    let file = json!({
        "sources": serde_json::Value::from_iter(["account", "pool", "specimen", "transfer"].map(source)),
        "transforms": serde_json::Value::from_iter(QUERIES.iter().map(transform)),
        "sinks": serde_json::Value::from_iter(QUERIES.iter().map(sink)),
    });
    let tap = live.tap(&file.to_string());
    let mut filled = [false; QUERIES.len()];
    let mut check = |run: &mut Running| {
        live.node.sync(&demo);
        run.catch_up(&live.sink, &demo);
        for ([name, _, _, columns, query], filled) in QUERIES.iter().zip(&mut filled) {
            assert_same_query(
                &demo,
                query,
                &live.sink,
                &format!("select {columns} from {name}"),
            );
            *filled |= live.sink.has(name);
        }
    };
    let mut run = tap.run();
    for depth in [1, 6, 3, 9] {
        check(&mut run);
        live.node.reorg(depth);
        check(&mut run);
        live.node.mine(4);
    }
    // A batch and a reorg while graphtap is away.
    run.kill();
    live.node.mine(30);
    live.node.sync(&demo);
    live.node.reorg(5);
    check(&mut tap.run());
    assert_eq!(filled, [true; QUERIES.len()]);
}

fn accounts(sql: &str, key: &str, sink: &str) -> String {
    format!(
        "sources: {{account: {{type: subgraph_entity, name: account, subgraphs: [{{name: demo}}]}}}}\n\
         transforms: {{out: {{sql: \"{sql}\", primary_key: [{key}]}}}}\n\
         sinks: {{out: {{from: out, {sink}}}}}"
    )
}

const TABLE: &str = "type: postgres, schema: public, table: result, secret_name: SINK";

fn account(id: &str, name: &str, balance: i32) -> Write {
    set("account", id)
        .with("name", name)
        .with("balance", balance)
}

#[test]
fn matching_and_changing_a_key_are_creates_and_deletes_and_reverts_undo_them() {
    let w = World::new();
    w.subgraph.block(&[account("a", "ash", 10)]);
    let sql = "SELECT name, id, balance FROM account WHERE balance >= 10";
    let run = w.tap(&accounts(sql, "name, id", "type: print")).run();
    let mut seen = 0;
    let mut expect = |events: &[&str]| {
        eventually("the events are printed", || {
            run.stdout().matches('\n').count() >= seen + events.len()
        });
        let brief = |line: &str| {
            let event: serde_json::Value = serde_json::from_str(line).unwrap();
            let row = |side: &str| format!("{}:{}", event[side]["name"], event[side]["balance"]);
            format!("{} {} {}", event["op"], row("before"), row("after"))
                .replace('"', "")
                .replace("null:null", "-")
        };
        assert_eq!(
            Vec::from_iter(run.stdout().lines().skip(seen).map(brief)),
            events
        );
        seen += events.len();
    };
    expect(&["r - ash:10"]);
    // Each block, its events, and the events of its revert.
    let steps: [(Write, &[&str], &[&str]); 6] = [
        (
            account("a", "ash", 11),
            &["u ash:10 ash:11"],
            &["u ash:11 ash:10"],
        ),
        (account("a", "ash", 9), &["d ash:11 -"], &["c - ash:11"]),
        (account("a", "ash", 8), &[], &[]),
        (account("a", "ash", 12), &["c - ash:12"], &["d ash:12 -"]),
        (
            account("a", "elm", 12),
            &["d ash:12 -", "c - elm:12"],
            &["d elm:12 -", "c - ash:12"],
        ),
        (remove("account", "a"), &["d elm:12 -"], &["c - elm:12"]),
    ];
    for (write, events, _) in &steps {
        w.subgraph.block(std::slice::from_ref(write));
        expect(events);
    }
    for (_, _, events) in steps.iter().rev() {
        w.subgraph.revert(1);
        expect(events);
    }
}

#[test]
fn a_bad_value_names_its_entity_and_nothing_is_lost_once_the_sql_is_mended() {
    let w = World::new();
    w.subgraph.block(&[account("a", "ash", 4)]);
    let shares = |divisor| {
        accounts(
            &format!("SELECT id, 100 / {divisor} AS share FROM account"),
            "id",
            TABLE,
        )
    };
    let tap = w.tap(&shares("balance"));
    tap.once().succeeds();
    w.subgraph
        .block(&[account("b", "birch", 5), account("broke", "elm", 0)]);
    w.subgraph.block(&[account("c", "cedar", 8)]);
    let names = [
        "division by zero",
        "account `broke`",
        "block 2",
        "line 1, column 12",
        "NULLIF",
    ];
    tap.once().fails(1, &names);
    assert_eq!(w.sink.column("select id from result"), ["a"]);

    let loading = accounts(
        "SELECT id, CAST(balance * 1e9 AS INT) AS n FROM account WHERE id = 'c'",
        "id",
        "type: blackhole",
    );
    w.tap(&format!("name: loading\n{loading}")).once().fails(
        1,
        &[
            "cannot be cast to INT",
            "account `c`",
            "block 3",
            "TRY_CAST",
        ],
    );

    tap.edit(&shares("NULLIF(balance, 0)"));
    tap.once().succeeds();
    assert_eq!(
        w.sink.column("select share from result order by id"),
        ["25", "20", "NULL", "12.5"]
    );
}

#[test]
fn bad_sql_and_a_shared_key_are_refused_before_anything_is_written() {
    let w = World::new();
    w.subgraph.random_blocks(3);
    for (sql, key, texts) in [
        (
            "SELECT id, balanse FROM account",
            "id",
            ["SELECT id, balanse", "^", "`balance`"],
        ),
        (
            "SELECT tier, name FROM account GROUP BY tier, name",
            "tier",
            ["primary key `tier`", "could share", "make it `tier, name`"],
        ),
        (
            "SELECT tier, RANK() OVER (ORDER BY id) FROM account",
            "tier",
            ["RANK with OVER is not supported", "^", "view"],
        ),
    ] {
        let tap = w.tap(&accounts(sql, key, TABLE));
        tap.validate().fails(2, &texts);
        tap.once().fails(2, &texts);
    }
    Imitation::deploy(&w.source, "twin");
    let merged = accounts("SELECT * FROM account", "id, _gs_chain", TABLE)
        .replace("{name: demo}", "{name: demo}, {name: twin}");
    w.tap(&merged)
        .once()
        .fails(2, &["network `devnet`", "add `_gs_gid`"]);
    let join = accounts(
        "SELECT * FROM account a JOIN account b ON a.id < b.id",
        "id",
        TABLE,
    );
    Tap::new(&join)
        .on_file(&["validate", "--offline"])
        .fails(2, &["no equality", "pipeline.yaml"]);
    w.assert_untouched();
}

#[test]
fn verify_looks_through_sql_and_past_the_clock() {
    let w = World::new();
    w.subgraph
        .block(&[account("a", "ash", 4), account("b", "birch", 0)]);
    let sql = "SELECT id, balance * 2 AS twice, NOW() AS seen, UUID() AS tag FROM account WHERE balance > 0";
    let tap = w.tap(&accounts(sql, "id", TABLE));
    tap.once().succeeds();
    tap.on_file(&["verify"]).succeeds();
    w.sink.run("update result set twice = 9");
    tap.on_file(&["verify"]).fails(1, &[]);
}

#[test]
fn the_example_file_and_views_of_its_tables_follow_the_source() {
    let w = World::new();
    w.subgraph.random_blocks(30);
    let mut run = w
        .tap(include_str!("../../../config/sql.yaml"))
        .secret("MIRROR", &w.sink.url())
        .run();
    run.catch_up(&w.sink, &w.subgraph);
    w.sink.run(
        "create view balances as select account, sum(amount), max(block) from ledger group by account;
         create view last_entries as select distinct on (account) * from ledger order by account, block desc",
    );
    w.subgraph.random_blocks(20);
    w.subgraph.revert(25);
    run.catch_up(&w.sink, &w.subgraph);

    let entries = "from {transfer}, lateral (values (\"from\", -amount), (\"to\", amount)) e (account, n) where amount > 0 group by account";
    for (on_source, on_sink) in [
        (
            &*format!("select account, sum(n), max(\"block$\") {entries}"),
            "table balances",
        ),
        (
            &format!("select account, max(\"block$\") {entries}"),
            "select account, block from last_entries",
        ),
        (
            "select 'devnet:0x' || encode(id, 'hex'), liquidity * 1e-18 from {pool} where fee_tier > 0",
            "select pool, liquidity from paid_pools",
        ),
    ] {
        assert_same_query(&w.subgraph, on_source, &w.sink, on_sink);
        assert!(w.sink.has(&format!("({on_sink}) q")), "{on_sink} is empty");
    }
}
