//! The Postgres sink's tables: users' own, adopted, shared and overridden.

use crate::support::{Db, Imitation, Layout, Postgres, World, mirror, remove, set};

const ACCOUNT: &str =
    "vid bigint, block_range text, id text, name text, balance numeric, tier text";

/// `select` from the accounts of `subgraphs` into the table `account`.
fn pipeline(name: &str, subgraphs: &str, select: &str, key: &str, sink_keys: &str) -> String {
    format!(
        "name: {name}
sources:
  account: {{type: subgraph_entity, name: account, subgraphs: [{subgraphs}]}}
transforms:
  shaped: {{sql: 'select {select} from account', primary_key: {key}}}
sinks:
  out: {{type: postgres, from: shaped, schema: public, table: account, secret_name: SINK, {sink_keys}}}"
    )
}

fn plain(name: &str, subgraphs: &str) -> String {
    pipeline(name, subgraphs, "*", "id", "")
}

fn primary_key(sink: &Db) -> String {
    sink.value(
        "select pg_get_constraintdef(oid) from pg_constraint
         where conrelid = 'account'::regclass and contype = 'p'",
    )
}

fn with_accounts() -> World {
    let w = World::new();
    w.subgraph
        .block(&[set("account", "a"), set("account", "b")]);
    w
}

fn other_chain(w: &World) -> Imitation {
    let other = Imitation::deploy_with(&w.source, "other", Layout::v1().on("othernet"));
    other.block(&[set("account", "a"), set("account", "c")]);
    other
}

#[test]
fn a_users_table_keeps_its_columns_views_and_triggers_through_a_new_version() {
    let w = with_accounts();
    w.sink.run(
        "create table account (
            note text default 'new', id varchar primary key, vid numeric, block_range text,
            name text, balance text, tier text);
         create view names as select name from account;
         create table audit (id text);
         create function audit() returns trigger language plpgsql as
            $$ begin insert into audit values (old.id); return null; end $$;
         create trigger audit after delete on account for each row execute function audit()",
    );
    let tap = w.tap(&mirror(&["account"], &[]));
    tap.once().succeeds();
    w.sink.run("update account set note = 'mine'");
    w.subgraph
        .block(&[set("account", "a"), remove("account", "b")]);
    tap.once().succeeds();
    w.assert_mirrored(&["account"], &[]);

    let next = Imitation::deploy_with(&w.source, "demo", Layout::v2());
    next.block(&[
        set("account", "a").with("nickname", "ace"),
        set("account", "z"),
    ]);
    next.skip_to(5);
    tap.once().succeeds();
    next.assert_latest("account", &w.sink, "account");
    assert_eq!(
        w.sink.column("select note from account order by id"),
        ["mine", "new"]
    );
    assert_eq!(w.sink.column("select id from audit"), ["b"]);
    assert_eq!(w.sink.count("names"), 2);
}

#[test]
fn every_misfit_is_named_before_any_write() {
    let w = with_accounts();
    let tap = w.tap(&mirror(&["account"], &[]));
    let keyed = |columns: String| format!("{columns}, primary key (id)");
    for (columns, named) in [
        (
            keyed(ACCOUNT.replace(", tier text", "")),
            "no column `tier`",
        ),
        (
            keyed(ACCOUNT.replace("numeric", "numeric(78)")),
            "`balance` is numeric(78,0)",
        ),
        (
            keyed(ACCOUNT.replace("numeric", "float8")),
            "`balance` is double precision",
        ),
        (
            keyed(ACCOUNT.replace("name text", "name varchar(9)")),
            "`name` is character varying(9)",
        ),
        (
            keyed(ACCOUNT.replace("bigint", "integer")),
            "`vid` is integer",
        ),
        (
            keyed(format!("{ACCOUNT}, owner text not null")),
            "`owner` is NOT NULL",
        ),
        (
            keyed(format!("{ACCOUNT} generated always as (id) stored")),
            "`tier` is generated",
        ),
        (
            format!("{ACCOUNT}, primary key (vid)"),
            "primary key is (vid)",
        ),
        (ACCOUNT.into(), "no primary key"),
    ] {
        w.sink.run(&format!("create table account ({columns})"));
        tap.once().fails(1, &["public.account", named]);
        w.sink.run("drop table account");
        w.assert_untouched();
    }
    w.sink.run("create view account as select 1");
    tap.once().fails(1, &["not a table"]);
}

#[test]
fn fifty_sinks_share_a_connection_and_ignore_other_tables() {
    let w = with_accounts();
    w.sink
        .run("create type odd as (a point, b xml); create table neighbour (x odd[], y tsquery)");
    let sink = |n| {
        format!(
            "  copy_{n}: {{type: postgres, from: account, schema: public, table: copy_{n}, secret_name: SINK}}\n"
        )
    };
    let yaml = mirror(&["account"], &[]) + &(1..50).map(sink).collect::<String>();
    let mut run = w.tap(&yaml).run();
    run.catch_up(&w.sink, &w.subgraph);
    w.subgraph.block(&[set("account", "a")]);
    run.catch_up(&w.sink, &w.subgraph);
    w.subgraph.assert_latest("account", &w.sink, "copy_49");
    let connections = "pg_stat_activity where datname = 'sink' and application_name = 'graphtap'";
    assert!(w.sink.count(connections) <= 2);
}

#[test]
fn adopting_matches_rows_by_chain_and_id_and_updates_them_in_place() {
    let w = with_accounts();
    let other = other_chain(&w);
    w.sink.run(&format!(
        "create table account ({ACCOUNT}, _gs_chain text, _gs_gid text primary key, note text);
         insert into account (id, _gs_chain, _gs_gid, note) values
            ('a', 'devnet', '1', 'dev a'), ('a', 'devnet', '2', 'dev a'), ('a', 'othernet', '3', 'other a'),
            ('b', 'othernet', '4', 'not there'), ('a', 'retired', '5', 'no such chain')"
    ));
    let tap = w.tap(&plain("p", "{name: demo}, {name: other}"));
    tap.once()
        .fails(1, &["no graphtap pipeline wrote", "--adopt"]);
    assert_eq!(w.sink.count("account"), 5);

    tap.on_file(&["run", "--once", "--adopt"])
        .fails(1, &["`retired`", "`othernet`"]);
    tap.on_file(&["run", "--once", "--adopt", "--accept-loss"])
        .succeeds();
    let notes = "select note from account where note is not null order by note";
    assert_eq!(w.sink.column(notes), ["dev a", "other a"]);
    other.block(&[remove("account", "a")]);
    tap.once().succeeds();
    w.subgraph
        .assert_latest("account", &w.sink, "account where _gs_chain = 'devnet'");
    other.assert_latest("account", &w.sink, "account where _gs_chain <> 'devnet'");
}

#[test]
fn adopting_works_without_our_columns() {
    let w = with_accounts();
    w.sink.run(&format!(
        "create table account ({ACCOUNT}, primary key (id));
         insert into account (id) values ('a'), ('stale')"
    ));
    let tap = w.tap(&mirror(&["account"], &[]));
    tap.once().fails(1, &["--adopt"]);
    tap.on_file(&["run", "--once", "--adopt"]).succeeds();
    w.assert_mirrored(&["account"], &[]);
}

#[test]
fn adopting_keeps_history_that_the_source_has_pruned() {
    let w = with_accounts();
    w.subgraph.block(&[set("account", "a")]);
    w.subgraph.block(&[set("account", "a")]);
    let yaml = |name| pipeline(name, "{name: demo}", "*", "vid", "");
    w.tap(&yaml("before")).once().succeeds();
    w.sink
        .run("drop schema graphtap cascade; update account set _gs_gid = vid");
    w.subgraph.prune_by_delete(3);
    let tap = w.tap(&yaml("after"));
    tap.on_file(&["run", "--once", "--adopt"]).succeeds();
    w.subgraph.assert_history("account", &w.sink, "account");
}

#[test]
fn a_second_pipeline_widens_the_key_while_the_first_runs() {
    let w = with_accounts();
    let other = other_chain(&w);
    let mut first = w.tap(&plain("first", "{name: demo}")).run();
    first.catch_up(&w.sink, &w.subgraph);
    w.subgraph.block(&[set("account", "b")]);
    first.catch_up(&w.sink, &w.subgraph);
    assert_eq!(primary_key(&w.sink), "PRIMARY KEY (id)");

    w.tap(&plain("second", "{name: other}")).once().succeeds();
    assert_eq!(primary_key(&w.sink), "PRIMARY KEY (id, _gs_gid)");
    w.subgraph
        .block(&[remove("account", "a"), set("account", "c")]);
    first.catch_up(&w.sink, &w.subgraph);
    w.subgraph
        .assert_latest("account", &w.sink, "account where _gs_chain = 'devnet'");
    other.assert_latest("account", &w.sink, "account where _gs_chain = 'othernet'");
}

#[test]
fn a_users_table_is_never_widened() {
    let w = with_accounts();
    other_chain(&w);
    w.sink.run(&format!(
        "create table account ({ACCOUNT}, _gs_gid text, primary key (id))"
    ));
    w.tap(&plain("first", "{name: demo}")).once().succeeds();
    let second = w.tap(&plain("second", "{name: other}"));
    second.once().fails(1, &["`first` feeds it too", "_gs_gid"]);
    w.assert_mirrored(&["account"], &[]);
}

#[test]
fn an_edit_may_change_the_key_and_the_columns_of_a_table_that_graphtap_made() {
    let w = with_accounts();
    w.subgraph.block(&[set("account", "a")]);
    let tap = w.tap(&pipeline("p", "{name: demo}", "id, name", "id", ""));
    tap.once().succeeds();
    tap.edit(&pipeline("p", "{name: demo}", "*", "vid", ""));
    tap.once().succeeds();
    assert_eq!(primary_key(&w.sink), "PRIMARY KEY (vid)");
    w.subgraph.assert_history("account", &w.sink, "account");
    tap.edit(&plain("p", "{name: demo}"));
    tap.once().succeeds();
    w.assert_mirrored(&["account"], &[]);
}

#[test]
fn overrides_cast_in_loads_and_streams() {
    let fields = "body: String, hash: Bytes, tags: [String!], hashes: [Bytes!], code: String";
    let columns = "body text, hash bytea, tags text[], hashes bytea[], code text";
    let w = World::on(
        Postgres::start(),
        Layout::entity("Note", "note", fields, columns),
    );
    let note = |id: &str, code: &str| {
        (set("note", id)
            .with("body", r#"{"n": 1}"#)
            .with("hash", r"\x1a2b"))
        .with("tags", "{x,y}")
        .with("hashes", r#"{"\\x01"}"#)
        .with("code", code)
    };
    let yaml = |overrides: &str| {
        mirror(&["note"], &[]).replace(
            "SINK",
            &format!("SINK, batch_size: 1, schema_override: {{{overrides}}}"),
        )
    };
    w.subgraph.block(&[note("a", "abc")]);
    for (overrides, named) in [
        ("bodi: jsonb", "`body`"),
        ("body: jsonc", "no type `jsonc`"),
        ("body: 'text); drop table x; --'", "no type"),
        ("hash: point", "cannot cast bytea to point"),
    ] {
        w.tap(&yaml(overrides))
            .once()
            .fails(1, &["schema_override", named]);
    }
    w.assert_untouched();

    let overrides = "body: jsonb, hash: text, tags: jsonb, hashes: 'text[]', code: varchar(3), block_range: int4range";
    let tap = w.tap(&yaml(overrides));
    tap.once().succeeds();
    w.subgraph.block(&[note("b", "abc"), note("c", "abc")]);
    tap.once().succeeds();
    let rows = "select concat_ws(' ', body -> 'n', hash, tags ->> 1, hashes[1], upper_inf(block_range)) from note";
    assert_eq!(w.sink.column(rows), ["1 0x1a2b y 0x01 t"; 3]);

    w.subgraph.block(&[note("d", "abcd")]);
    tap.once().fails(1, &["public.note", "too long"]);
    assert_eq!(w.sink.count("note"), 3);
}

#[test]
fn the_greater_conditional_value_wins_between_feeds_and_a_revert_still_lowers_it() {
    let w = World::new();
    let other = Imitation::deploy(&w.source, "other");
    let balance = |value: u32| [set("account", "a").with("balance", value)];
    w.subgraph.block(&balance(5));
    other.block(&balance(3));
    let (select, keys) = (
        "''k'' || id as owner, balance",
        "conditional_upsert_column: balance",
    );
    let taps = ["demo", "other"].map(|name| {
        w.tap(&pipeline(
            name,
            &format!("{{name: {name}}}"),
            select,
            "owner",
            keys,
        ))
    });
    let delivered = || {
        for tap in &taps {
            tap.once().succeeds();
        }
        w.sink.value("select balance from account")
    };
    assert_eq!(delivered(), "5");
    other.block(&balance(4));
    assert_eq!(delivered(), "5");
    other.block(&balance(7));
    assert_eq!(delivered(), "7");
    other.block(&balance(9));
    w.subgraph.block(&[remove("account", "a")]);
    assert_eq!(delivered(), "9");
    other.revert(1);
    assert_eq!(delivered(), "7");
}

#[test]
fn the_sink_may_be_the_sources_own_database() {
    let w = with_accounts();
    let yaml = mirror(&["account"], &[]).replace("schema: public", "schema: mirror");
    let mut run = w.tap(&yaml).secret("SINK", &w.source.url()).run();
    run.catch_up(&w.source, &w.subgraph);
    w.subgraph.random_blocks(5);
    run.catch_up(&w.source, &w.subgraph);
    w.subgraph
        .assert_latest("account", &w.source, "mirror.account");
}

#[test]
fn a_full_disk_is_waited_out() {
    let w = with_accounts();
    let mut run = w.tap(&mirror(&["account"], &[])).run();
    run.catch_up(&w.sink, &w.subgraph);
    w.sink.run(
        "create function full_disk() returns trigger language plpgsql as
            $$ begin raise disk_full using message = 'No space left on device'; end $$;
         create trigger full_disk before insert or update on account execute function full_disk()",
    );
    w.subgraph
        .block(&[set("account", "a"), remove("account", "b")]);
    run.until_logged("no space left");
    assert_eq!(w.sink.count("account"), 2);
    w.sink.run("drop trigger full_disk on account");
    run.catch_up(&w.sink, &w.subgraph);
    w.assert_mirrored(&["account"], &[]);
}
