//! Someone changes a mirrored table, or graphtap's own.

use super::{as_role, assert_refused, with_accounts};
use crate::support::*;

fn loads(log: &str) -> usize {
    log.matches(": loading ").count()
}

#[test]
fn a_truncated_table_is_filled_again_before_progress_moves() {
    let w = with_accounts();
    let tap = w.tap(&mirror(&["account", "pool"], &[]));
    let mut run = tap.run();
    run.catch_up(&w.sink, &w.subgraph);
    // The first block writes to the truncated table, and the second only to another.
    for write in [set("account", "a"), set("pool", r"\x01")] {
        w.sink.run("truncate account");
        w.subgraph.block(&[write]);
        run.catch_up(&w.sink, &w.subgraph);
        w.assert_mirrored(&["account", "pool"], &[]);
    }
    w.sink.run("truncate account");
    run.until("an idle table is filled", || w.sink.count("account") == 201);
    run.terminate().succeeds();

    for damage in [
        "truncate account",
        "create temp table few on commit drop as table account limit 5;
         truncate account; insert into account table few",
        "alter table account alter balance type float4; alter table account alter balance type numeric",
        "alter table account drop name; alter table account add name text",
        "alter table account rename name to x; alter table account rename tier to name;
         alter table account rename x to tier",
        "create table copy (like account including all); insert into copy table account limit 5;
         alter table account rename to old; alter table copy rename to account",
    ] {
        w.sink.run(damage);
        w.sink.run("vacuum full");
        tap.once().succeeds();
        w.assert_mirrored(&["account"], &[]);
    }
}

#[test]
fn maintenance_reloads_nothing_and_a_lost_partition_is_filled_again() {
    let w = with_accounts();
    w.sink.run(
        "create table account (vid int8, block_range text, id text primary key, name text,
                               balance numeric, tier text) partition by hash (id);
         create table even partition of account for values with (modulus 2, remainder 0);
         create table odd partition of account for values with (modulus 2, remainder 1)",
    );
    let tap = w.tap(&mirror(&["account", "pool"], &["account"]));
    tap.once().succeeds();
    w.sink.run("vacuum full freeze");
    let mut run = tap.run();
    for maintenance in [
        "cluster account_history using account_history_pkey",
        "vacuum full account",
        "reindex table account_history",
        "create index on account (name); alter table pool add note text default 'mine'",
    ] {
        w.sink.run(maintenance);
        w.subgraph.block(&[set("account", "a")]);
        run.catch_up(&w.sink, &w.subgraph);
    }
    assert_eq!(loads(&run.stderr()), 0);

    w.sink.run("truncate odd");
    w.subgraph.block(&[]);
    run.catch_up(&w.sink, &w.subgraph);
    w.assert_mirrored(&["account"], &["account"]);
}

#[test]
fn a_change_that_would_make_rows_wrong_is_named_and_its_remedy_works() {
    let w = with_accounts();
    w.sink.run(
        "create domain cents as numeric(30,2);
         create collation caseless (provider = icu, locale = 'und-u-ks-level2', deterministic = false)",
    );
    let tap = w.tap(&mirror(&["account"], &[]));
    tap.once().succeeds();
    let numeric = "alter table account alter balance type numeric";
    for (change, named, remedy) in [
        (
            "alter balance type numeric(60,18)",
            "`balance` is numeric(60,18)",
            numeric,
        ),
        (
            "alter balance type float8",
            "`balance` is double precision",
            numeric,
        ),
        (
            "alter balance type int8 using 0",
            "`balance` is bigint",
            numeric,
        ),
        (
            "alter balance type cents using 0",
            "`balance` is cents",
            numeric,
        ),
        (
            "alter name type varchar(99)",
            "`name` is character varying(99)",
            "alter table account alter name type text",
        ),
        (
            "alter id type text collate caseless",
            "nondeterministic",
            "alter table account alter id type text collate \"default\"",
        ),
        (
            "drop tier",
            "no column `tier`",
            "alter table account add tier text",
        ),
        (
            "rename name to title",
            "renamed to `title`",
            "alter table account rename title to name",
        ),
        (
            "drop constraint account_pkey",
            "no primary key",
            "alter table account add primary key (id)",
        ),
        (
            "drop constraint account_pkey, add primary key (vid)",
            "primary key is (vid)",
            "alter table account drop constraint account_pkey, add primary key (id)",
        ),
        (
            "set unlogged",
            "SET LOGGED",
            "alter table account set logged",
        ),
        (
            "set (fillfactor = 90); create table heir () inherits (account)",
            "heir inherits",
            "alter table heir no inherit account",
        ),
        (
            "set (fillfactor = 80); create rule keep as on delete to account do instead nothing",
            "rule `keep`",
            "drop rule keep on account",
        ),
    ] {
        let mut run = tap.run();
        w.subgraph.block(&[set("account", "gone")]);
        run.catch_up(&w.sink, &w.subgraph);
        w.sink.run(&format!("alter table account {change}"));
        w.subgraph
            .block(&[set("account", "a"), remove("account", "gone")]);
        run.wait().fails(1, &["public.account", named]);
        assert!(!w.subgraph.is_delivered_to(&w.sink), "{change}");
        tap.validate().fails(1, &[named]);
        assert_eq!(tap.on_file(&["verify"]).code, Some(1), "{change}");

        w.sink.run(remedy);
        tap.once().succeeds();
        w.assert_mirrored(&["account"], &[]);
    }

    w.sink
        .run("alter table account alter balance type numeric(60,18)");
    let named = "SINK, schema_override: {balance: 'numeric(60,18)'}";
    tap.edit(&mirror(&["account"], &[]).replace("SINK", named));
    tap.once().succeeds();
    tap.on_file(&["verify"]).succeeds();
}

#[test]
fn row_security_works_where_it_hides_nothing_from_graphtap() {
    let w = with_accounts();
    let tap = as_role(&w, w.tap(&mirror(&["account"], &[])), "writer");
    tap.once().succeeds();
    w.sink.run(
        "alter table account enable row level security, force row level security;
         create policy reads on account for select using (true);
         create policy inserts on account for insert with check (true);
         create policy updates on account for update using (true)",
    );
    w.subgraph.block(&[remove("account", "bulk-1001")]);
    assert_refused(&w, &tap, &["row security", "DELETE", "CREATE POLICY"]);

    w.sink
        .run("create policy deletes on account for delete to writer using (true)");
    let mut run = tap.run();
    run.catch_up(&w.sink, &w.subgraph);
    w.sink.run("truncate account");
    w.subgraph.block(&[set("account", "a")]);
    run.catch_up(&w.sink, &w.subgraph);
    w.assert_mirrored(&["account"], &[]);

    w.sink
        .run("create policy narrow on account as restrictive using (id <> 'a')");
    w.subgraph.block(&[remove("account", "a")]);
    run.wait().fails(1, &["`narrow` could hide rows"]);
    assert!(!w.subgraph.is_delivered_to(&w.sink));
    tap.on_file(&["verify"]).fails(1, &[]).prints(&["`narrow`"]);
}

#[test]
fn a_trigger_may_set_other_columns_but_not_skip_or_change_rows() {
    let w = with_accounts();
    let tap = w.tap(&mirror(&["account"], &[]));
    tap.once().succeeds();
    let act = |body: &str| {
        w.sink.run(&format!(
            "create or replace function act() returns trigger language plpgsql as
             $$ begin {body}; return coalesce(new, old); end $$"
        ));
    };
    act("new.touched = now()");
    w.sink.run(
        "alter table account add touched timestamptz;
         create trigger act before insert or update or delete on account for each row execute function act()",
    );
    let harmless = "if tg_op <> 'DELETE' then new.touched = now(); end if";
    for (body, write) in [
        (
            "if tg_op = 'DELETE' then return null; end if",
            remove("account", "bulk-1001"),
        ),
        ("return null", set("account", "a")),
        ("new.balance = 7", set("account", "a")),
    ] {
        act(body);
        w.subgraph.block(&[write]);
        tap.once().fails(1, &["trigger", "`act`"]);
        assert!(!w.subgraph.is_delivered_to(&w.sink));
        act(harmless);
        tap.once().succeeds();
        w.assert_mirrored(&["account"], &[]);
    }
    assert!(w.sink.has("account where touched is not null"));

    act("new.name = 'mine'");
    w.sink.run("truncate account");
    tap.once().fails(1, &["trigger", "`act`"]);
}

#[test]
fn edits_to_graphtaps_own_tables_are_mended_or_named() {
    let w = with_accounts();
    let tap = w.tap(&mirror(&["account"], &[]));
    let mut run = tap.run();
    run.catch_up(&w.sink, &w.subgraph);
    for edit in [
        "update graphtap.progress set block_number = 99",
        "delete from graphtap.progress",
        "drop table graphtap.progress",
    ] {
        w.sink.run(edit);
        run.catch_up(&w.sink, &w.subgraph);
    }
    for edit in [
        "truncate graphtap.feeds",
        "delete from graphtap.checkpoints",
    ] {
        w.sink.run(edit);
        w.subgraph.random_blocks(2);
        run.catch_up(&w.sink, &w.subgraph);
        w.assert_mirrored(&["account"], &[]);
    }
    w.sink.run("alter table graphtap.checkpoints set unlogged");
    run.wait().fails(1, &["graphtap.checkpoints", "UNLOGGED"]);
    tap.validate().fails(1, &["UNLOGGED"]);
}
