//! Foreign keys and unique indexes that the subgraph's rows keep at every block.

use super::assert_refused;
use crate::support::*;

const TABLES: &[&str] = &["pool", "token"];

fn layout() -> Layout {
    let columns = "vid int8 primary key, block_range int4range not null, id text not null";
    Layout::custom(
        "type Token @entity(immutable: false) { id: ID!, symbol: String! }
         type Pool @entity(immutable: false) { id: ID!, token: Token!, note: String! }",
        &format!(
            "create table sgdN.token ({columns}, symbol text not null);
             create table sgdN.pool ({columns}, token text not null, note text not null)"
        ),
    )
}

fn token(id: &str, symbol: &str) -> Write {
    set("token", id).with("symbol", symbol)
}

fn pool(id: &str, token: &str) -> Write {
    set("pool", id).with("token", token)
}

fn loaded() -> (World, Tap) {
    let w = World::on(Postgres::start(), layout());
    w.subgraph
        .block(&[token("a", "A"), token("b", "B"), pool("p", "a")]);
    let tap = w.tap(&mirror(TABLES, &[]));
    tap.once().succeeds();
    (w, tap)
}

#[test]
fn a_foreign_key_that_would_remove_or_change_rows_is_refused() {
    let (w, tap) = loaded();
    w.sink.run("create table watched (token text)");
    w.subgraph.block(&[token("c", "C")]);
    for (table, action) in [
        ("pool", "on delete cascade"),
        ("pool", "on delete set null"),
        ("pool", "on update set default"),
        ("watched", "on delete cascade"),
    ] {
        w.sink.run(&format!(
            "alter table {table} add constraint link foreign key (token) references token {action}"
        ));
        assert_refused(&w, &tap, &["`link`", action, "DROP CONSTRAINT"]);
        w.sink
            .run(&format!("alter table {table} drop constraint link"));
    }

    // A row of the user's own stands in the way of a delete, but not of a reload or of a rebirth.
    w.sink.run(
        "alter table watched add constraint link foreign key (token) references token on update cascade;
         insert into watched values ('b'); update token set symbol = 'wrong'",
    );
    w.subgraph.block(&[remove("token", "b")]);
    w.subgraph.block(&[token("b", "B")]);
    w.subgraph.revert(2);
    lose_slot(&w.source);
    tap.once().succeeds();
    w.assert_mirrored(TABLES, &[]);
    w.subgraph.block(&[remove("token", "b")]);
    tap.once().fails(1, &["public.token", "link"]);
    assert_eq!(w.sink.count("watched"), 1);
}

#[test]
fn constraints_that_hold_at_every_block_hold_in_the_sink() {
    for constraints in [
        "alter table pool add foreign key (token) references token;
         create unique index on token (symbol)",
        "alter table pool add foreign key (token) references token deferrable;
         alter table token add unique (symbol) deferrable",
        "alter table pool add foreign key (token) references token;
         create unique index on token (lower(symbol)) where symbol <> ''",
    ] {
        let (w, tap) = loaded();
        w.sink.run(constraints);
        w.sink.run(
            "alter table token add mine text, add number int generated always as identity;
             update token set mine = id",
        );
        let own = || {
            w.sink
                .column("select mine || number from token where id in ('a', 'b') order by id")
        };
        let before = own();
        tap.validate().succeeds();
        let mut run = tap.run();
        let mut settle = |subgraph: &Imitation| {
            run.catch_up(&w.sink, subgraph);
            for table in TABLES {
                subgraph.assert_latest(table, &w.sink, table);
            }
        };
        let s = &w.subgraph;
        s.block(&[
            token("a", "B"),
            token("b", "A"),
            token("c", "C"),
            pool("q", "c"),
        ]);
        settle(s);
        s.block(&[remove("token", "c"), token("d", "C"), pool("q", "d")]);
        settle(s);
        s.revert(2);
        settle(s);

        // The pools fill several batches before their token comes.
        let wide = |n| pool(&format!("wide-{n}"), "z").with("note", "x".repeat(100_000));
        s.block(
            &(0..50)
                .map(wide)
                .chain([token("z", "Z")])
                .collect::<Vec<_>>(),
        );
        settle(s);
        s.revert(1);
        settle(s);

        // Only one of the two tables has to be loaded again.
        w.sink
            .run("alter table token drop symbol cascade, add symbol text");
        s.block(&[token("e", "E"), pool("r", "e")]);
        settle(s);
        w.sink.run("create unique index on token (symbol)");

        let next = Imitation::deploy_with(&w.source, "demo", layout());
        next.block(&[
            token("a", "B"),
            token("b", "E"),
            token("n", "A"),
            pool("p", "n"),
        ]);
        next.skip_to(10);
        settle(&next);
        assert_eq!(own(), before);
    }
}

#[test]
fn a_subgraph_can_leave_tables_that_a_foreign_key_ties_together() {
    let w = World::new();
    let other = Imitation::deploy_with(&w.source, "other", Layout::v1().on("othernet"));
    for subgraph in [&w.subgraph, &other] {
        subgraph.block(&[set("account", "a")]);
    }
    let yaml = |subgraphs: &str| {
        mirror_of(
            &format!("subgraphs: [{subgraphs}]"),
            &["account"],
            &["account"],
        )
    };
    let tap = w.tap(&yaml("{name: demo}, {name: other}"));
    tap.once().succeeds();
    w.sink.run(
        "create unique index on account (id, _gs_chain);
         alter table account_history add foreign key (id, _gs_chain) references account (id, _gs_chain)",
    );
    tap.edit(&yaml("{name: demo}"));
    tap.once().succeeds();
    w.assert_mirrored(&["account"], &["account"]);
}
