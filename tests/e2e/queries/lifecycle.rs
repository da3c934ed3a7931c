//! Queries through edits, new versions, subgraphs that are not there yet, and adoption.

use super::{Transform, assert_results, create_views, pipeline};
use crate::support::*;

#[cfg(feature = "webhook")]
fn alert(names_from: &str, condition: &str) -> String {
    format!(
        "
sources:
  transfers: {{type: subgraph_entity, name: transfer, subgraphs: [{{name: demo}}], start_at: latest}}
  accounts: {{type: subgraph_entity, name: account, subgraphs: [{{name: {names_from}}}]}}
transforms:
  large:
    primary_key: id
    sql: SELECT t.id, t.amount, a.name FROM transfers t JOIN accounts a ON a.id = t.`from` WHERE {condition}
sinks:
  chat: {{type: webhook, from: large, url_secret_name: URL}}
"
    )
}

#[cfg(feature = "webhook")]
#[test]
fn an_edit_a_lost_state_a_gap_and_a_new_version_repeat_no_alert_and_miss_none() {
    for names_from in ["demo", "other"] {
        let (w, receiver) = (World::new(), Receiver::accepting());
        let other = Imitation::deploy(&w.source, "other");
        for subgraph in [&w.subgraph, &other] {
            subgraph.bulk("account", 100);
            subgraph.block(&[set("account", "a").with("name", "Ann")]);
        }
        let tap = w.tap(&alert(names_from, "t.amount > 0"));
        let tap = tap.secret("URL", &receiver.url()).chunk_rows(2);
        let transfer = |subgraph: &Imitation, amount: u8| {
            let write = set("transfer", &format!("\\x{amount:02x}"));
            let block = subgraph.block(&[write.with("from", "a").with("amount", amount)]);
            tap.once().succeeds();
            block
        };
        transfer(&w.subgraph, 9);
        transfer(&w.subgraph, 1);
        tap.edit(&alert(names_from, "t.amount >= 1"));
        transfer(&w.subgraph, 2);
        std::fs::remove_dir_all(tap.state_dir()).unwrap();
        transfer(&w.subgraph, 3);
        lose_slot(&w.source);
        let head = transfer(&w.subgraph, 4);
        let next = w.subgraph.graft(Layout::v2(), head);
        next.finish_copy(head);
        transfer(&next, 5);

        let events = receiver.events();
        let events =
            (events.iter()).map(|it| format!("{}{}{}", it["_gs_op"], it["amount"], it["name"]));
        assert_eq!(
            Vec::from_iter(events).join(" ").replace('"', ""),
            "i1Ann i2Ann i3Ann i4Ann i5Ann",
            "with names from {names_from}"
        );
    }
}

#[test]
fn a_new_version_may_change_a_columns_type_and_add_one_under_a_star() {
    let layout = |fields, columns| Layout::entity("Note", "note", fields, columns);
    let w = World::on(
        Postgres::start(),
        layout("score: Int!", "score int4 not null"),
    );
    let best = [Transform {
        name: "best",
        key: "id",
        sql: "SELECT * FROM note ORDER BY score DESC LIMIT 2",
    }];
    let scores = [("a", 1), ("b", 2), ("c", 3)];
    (w.subgraph).block(&scores.map(|(id, score)| set("note", id).with("score", score)));
    let mut run = w.tap(&pipeline(&["note"], &best)).run();
    run.catch_up(&w.sink, &w.subgraph);

    let large = "9".repeat(30);
    let versions = [
        layout("score: BigInt!", "score numeric not null"),
        layout(
            "score: BigInt!, body: String",
            "score numeric not null, body text",
        ),
    ];
    for (layout, block) in versions.into_iter().zip([10, 20]) {
        let next = Imitation::deploy_pending(&w.source, "demo", layout);
        let notes = [("a", &*large), ("b", "2"), ("d", "1")];
        next.block(&notes.map(|(id, score)| set("note", id).with("score", score)));
        next.skip_to(block);
        next.promote();
        run.catch_up(&w.sink, &next);
        next.block(&[set("note", "e").with("score", 7)]);
        run.catch_up(&w.sink, &next);
        let rows = w.sink.column("select id || score from best order by id");
        assert_eq!(rows, [format!("a{large}"), "e7".into()]);
    }
    assert!(
        w.sink
            .has("pg_attribute where attrelid = 'best'::regclass and attname = 'body'")
    );
}

#[cfg(feature = "webhook")]
#[test]
fn once_ends_while_a_joined_subgraph_has_no_head_and_says_what_it_waits_for() {
    let (w, receiver) = (World::new(), Receiver::accepting());
    let other = Imitation::deploy(&w.source, "other");
    let transfer = |id| set("transfer", id).with("from", "a").with("amount", 5);
    w.subgraph.block(&[transfer("\\x01")]);
    let yaml = alert("other", "true")
        + "  table: {type: postgres, from: large, schema: public, table: large, secret_name: SINK}\n";
    let tap = w.tap(&yaml).secret("URL", &receiver.url());
    let waits = ["waiting for other to be loaded"];
    tap.once().succeeds().logs(&waits);
    w.subgraph.block(&[transfer("\\x02")]);
    tap.once().succeeds().logs(&waits);

    other.block(&[set("account", "a")]);
    tap.once().succeeds();
    assert_eq!(w.sink.column("select encode(id, 'hex') from large"), ["02"]);
    let events = receiver.events();
    assert_eq!(Vec::from_iter(events.iter().map(|it| &it["id"])), ["0x02"]);
}

#[test]
fn the_example_file_runs_as_it_is() {
    let w = World::new();
    let mutable = "vid int8 primary key, block_range int4range not null, id text not null";
    let layout = Layout::custom(
        "type Swap @entity(immutable: true) { id: ID!, pool: Pool!, sender: Bytes!, amountUSD: BigDecimal!, timestamp: BigInt! }
         type Pool @entity(immutable: false) { id: ID!, token0: Token!, token1: Token! }
         type Token @entity(immutable: false) { id: ID!, symbol: String! }",
        &format!(
            "create table sgdN.swap (vid int8 primary key, \"block$\" int4 not null, id text not null, pool text not null,
                                     sender bytea not null, amount_usd numeric not null, timestamp numeric not null);
             create table sgdN.pool ({mutable}, token_0 text not null, token_1 text not null);
             create table sgdN.token ({mutable}, symbol text not null)"
        ),
    );
    let swap = |id, sender, amount, day: i32| {
        let swap = set("swap", id).with("pool", "p").with("sender", sender);
        (swap.with("amount_usd", amount)).with("timestamp", day * 86_400 + 5)
    };
    Imitation::deploy_with(&w.source, "acme/dex", layout).block(&[
        set("token", "a").with("symbol", "ETH"),
        set("token", "b").with("symbol", "DAI"),
        set("pool", "p").with("token_0", "a").with("token_1", "b"),
        swap("1", "\\x01", "1.5", 1),
        swap("2", "\\x02", "2", 1),
        swap("3", "\\x01", "4", 2),
    ]);
    let tap = w.tap(include_str!("../../../config/queries.yaml"));
    let tap = tap.secret("MIRROR", &w.sink.url());
    tap.once().succeeds();
    let rows = |columns: &str, table: &str| {
        (w.sink).column(&format!(
            "select concat_ws(' ', {columns}) from dex.{table} order by 1"
        ))
    };
    assert_eq!(
        rows(
            "pool, extract(epoch from day)::int, volume, swaps",
            "daily_volume"
        ),
        ["p 172800 4 1", "p 86400 3.5 2"]
    );
    assert_eq!(
        rows("id, symbol_0, symbol_1", "named_swaps"),
        ["1 ETH DAI", "2 ETH DAI", "3 ETH DAI"]
    );
    assert_eq!(
        rows("place, sender, volume", "leaderboard"),
        ["1 \\x01 5.5", "2 \\x02 2"]
    );
    tap.on_file(&["verify"]).succeeds();
}

#[test]
fn a_table_that_a_cron_job_filled_is_adopted() {
    let w = World::new();
    let account = |id, name| set("account", id).with("name", name);
    (w.subgraph).block(&[account("a", "Ann"), account("b", "Ann"), account("c", "Bo")]);
    create_views(&w.subgraph, &["account"]);
    w.sink.run(
        "create table names (name text primary key, n int8);
         insert into names values ('Ann', 1), ('Cy', 1)",
    );
    let names = [Transform {
        name: "names",
        key: "name",
        sql: "SELECT name, COUNT(*) AS n FROM account GROUP BY name",
    }];
    let tap = w.tap(&pipeline(&["account"], &names));
    tap.once().fails(1, &["--adopt"]);
    let forecast = tap.on_file(&["validate", "--adopt"]);
    let words = Vec::from_iter(forecast.succeeds().stdout.split_whitespace()).join(" ");
    let counts = "MATCH INSERT DELETE KEEP public.names - 1 0 1 0 public.names devnet 0 1 0 0";
    assert!(words.contains(counts), "{words}");
    assert!(w.sink.has("names where name = 'Cy'"));
    tap.on_file(&["run", "--once", "--adopt"]).succeeds();
    assert_results(&w.source, &w.sink, &names);
}
