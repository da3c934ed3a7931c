//! Changes to the source's set-up, which are mended or named.

use super::*;

fn publication(w: &World) -> String {
    w.source.value("select slot from graphtap.pipelines")
}

/// Each hides a block's changes from the log, and is undone before graphtap looks.
#[test]
fn a_gap_in_the_log_is_found_though_its_cause_was_undone() {
    let w = World::new();
    let tap = accounts(&w);
    save(&w.subgraph, 2);
    tap.once().succeeds();
    let p = format!("alter publication {}", publication(&w));
    let changes = [
        [
            format!("{p} set (publish = 'insert')"),
            format!("{p} set (publish = 'insert, update, delete, truncate')"),
        ],
        [
            format!("{p} drop table sgd1.account"),
            format!("{p} add table sgd1.account"),
        ],
        [
            "alter table sgd1.account replica identity default".into(),
            "alter table sgd1.account replica identity full".into(),
        ],
        [
            "alter table sgd1.account alter balance type numeric using balance + 1".into(),
            "select".into(),
        ],
    ];
    for [change, undo] in changes {
        w.source.run(&change);
        save(&w.subgraph, 2);
        w.subgraph.revert(1);
        w.source.run(&undo);
        tap.once().succeeds();
        w.subgraph.assert_latest("account", &w.sink, "account");
        tap.on_file(&["verify"]).succeeds();
    }
}

#[test]
fn a_publication_that_withholds_changes_is_mended_while_running() {
    let w = World::new();
    let mut run = started(&w, &accounts(&w));
    w.source.run(&format!(
        "alter publication {} set (publish = 'insert')",
        publication(&w)
    ));
    save(&w.subgraph, 3);
    w.subgraph.block(&[remove("account", "a")]);
    ends_exact(&w, &mut run);
    assert!(
        !w.source
            .has("pg_publication where not (pubupdate and pubdelete)")
    );
}

#[test]
fn what_cannot_be_followed_is_named_and_its_remedy_works() {
    let w = World::new();
    w.postgres.role("graph", "");
    w.subgraph.give_to("graph");
    w.postgres.role("tap", "replication in role graph");
    save(&w.subgraph, 2);
    let tap = accounts(&w).source(&w.source.url_as("tap"));
    for (change, text, remedy) in [
        (
            "alter table sgd1.account set unlogged",
            "SET LOGGED",
            "alter table sgd1.account set logged",
        ),
        (
            "create table child () inherits (sgd1.account)",
            "NO INHERIT",
            "alter table child no inherit sgd1.account",
        ),
        (
            "alter table sgd1.account enable row level security, force row level security",
            "BYPASSRLS",
            "alter role tap bypassrls",
        ),
    ] {
        w.source.run(change);
        save(&w.subgraph, 1);
        tap.validate().fails(1, &[text]);
        tap.once().fails(1, &[text]);
        w.source.run(remedy);
        tap.once().succeeds();
        w.assert_mirrored(BOTH, BOTH);
    }
}

#[test]
fn an_entity_called_schema_keeps_its_types_beside_fulltext_directives() {
    let layout = Layout::custom(
        "type Schema @entity(immutable: false) { id: ID!, amount: BigInt }
         type _Schema_ @fulltext(name: \"search\", language: en, algorithm: rank, include: [])",
        "create table sgdN.schema (vid int8 primary key, block_range int4range not null, id text not null, amount numeric)",
    );
    let w = World::on(Postgres::start(), layout);
    w.subgraph.block(&[set("schema", "a").with("amount", 7)]);
    let tap = w
        .tap(&pipeline_to("type: print", &["schema"], &[]).replace("name: schema", "name: Schema"));
    assert_eq!(
        tap.once().succeeds().json_lines()[0]["after"]["amount"],
        "7"
    );
}
