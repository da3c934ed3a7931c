//! Poolers, default privileges and read-only modes, as hosted databases have them.

use std::time::{Duration, Instant};

use super::{as_role, with_accounts};
use crate::support::*;

/// All that a client can see of its session.
const SESSION: &str = "
    select concat_ws(' ', (select string_agg(name || '=' || setting, ' ' order by name) from pg_settings
                           where name <> 'application_name'),
                     (select count(*) from pg_prepared_statements), (select count(*) from pg_cursors),
                     (select count(*) from pg_locks where locktype = 'advisory' and pid = pg_backend_pid()),
                     pg_my_temp_schema())";

#[test]
fn other_clients_of_a_pooler_notice_nothing() {
    let w = with_accounts();
    w.subgraph.random_blocks(10);
    let pooler = PgBouncer::with(&w.postgres, &["default_pool_size=1"]);
    let mut client = pooler.client(&w.sink);
    let mut session = || {
        let answer = client.simple_query(SESSION).unwrap();
        let row = answer.iter().find_map(|message| match message {
            postgres::SimpleQueryMessage::Row(row) => row.get(0),
            _ => None,
        });
        row.unwrap().to_owned()
    };
    let untouched = session();
    let typed = "  typed: {type: postgres, from: account, schema: other, table: account, secret_name: SINK, \
                 schema_override: {tier: other.tier, balance: 'numeric(78,0)'}}\n";
    w.sink
        .run("create schema other; create type other.tier as enum ('BRONZE', 'SILVER', 'GOLD')");
    let tap = w.tap(&(mirror(ENTITIES, MUTABLE) + typed));
    let tap = tap.secret("SINK", &pooler.url(&w.sink));
    tap.validate().succeeds();
    assert_eq!(session(), untouched);

    let mut run = tap.run();
    run.catch_up(&w.sink, &w.subgraph);
    for _ in 0..20 {
        w.subgraph.random_step();
        assert_eq!(session(), untouched);
    }
    run.catch_up(&w.sink, &w.subgraph);
    assert!(!run.stderr().contains("WARN sink"), "{}", run.stderr());
    run.terminate().succeeds();
    w.assert_mirrored(ENTITIES, MUTABLE);
    w.sink.run("update account set name = 'wrong'");
    tap.on_file(&["verify", "--repair"])
        .succeeds()
        .prints(&["repaired"]);
    assert_eq!(session(), untouched);
}

#[test]
fn a_frozen_writer_is_displaced_and_fenced() {
    let w = with_accounts();
    let pooler = PgBouncer::to(&w.postgres);
    let tap = w.tap(&mirror(&["account"], &[]));
    let tap = tap.secret("SINK", &pooler.url(&w.sink));
    tap.once().succeeds();

    // It is frozen inside a transaction, whose first write has waited for a lock.
    let mut frozen = tap.run();
    frozen.until("it streams", || w.source.has("pg_stat_replication"));
    let mut blocker = w.sink.client();
    blocker.batch_execute("begin; lock table account").unwrap();
    let wide = |n| set("account", &format!("wide-{n}")).with("name", "x".repeat(100_000));
    w.subgraph.block(&Vec::from_iter((0..300).map(wide)));
    frozen.until("it waits", || w.sink.has("pg_locks where not granted"));
    frozen.process.signal("STOP");
    blocker.batch_execute("commit").unwrap();
    w.source.run(
        "select pg_terminate_backend(pid) from pg_stat_activity
         where datname = 'source' and application_name like 'graphtap%'",
    );

    w.subgraph.revert(1);
    w.subgraph.block(&[set("account", "a")]);
    let (started, mut run) = (Instant::now(), tap.run());
    run.catch_up(&w.sink, &w.subgraph);
    assert!(started.elapsed() < Duration::from_secs(30));
    frozen.process.signal("CONT");
    frozen.until_logged("WARN sink");
    w.subgraph.block(&[set("account", "b")]);
    run.catch_up(&w.sink, &w.subgraph);
    w.assert_mirrored(&["account"], &[]);
}

#[test]
fn two_secrets_for_one_database_are_refused() {
    let w = with_accounts();
    let pooler = PgBouncer::to(&w.postgres);
    let second = "  copy: {type: postgres, from: account, schema: public, table: copy, secret_name: POOLED}\n";
    let tap = w.tap(&(mirror(&["account"], &[]) + second));
    let tap = tap.secret("POOLED", &pooler.url(&w.sink));
    tap.validate().fails(1, &["same database", "same secret"]);
    tap.once().fails(1, &["same secret"]);
}

#[test]
fn default_privileges_let_no_one_write_and_expose_no_bookkeeping() {
    let w = with_accounts();
    let tap = as_role(&w, w.tap(&mirror(&["account"], &[])), "writer");
    w.postgres.role("anon", "");
    w.sink.run(
        "alter default privileges for role writer grant all on tables to anon;
         alter default privileges for role writer grant usage on schemas to anon;
         alter default privileges for role writer in schema public grant insert on tables to public",
    );
    tap.once().succeeds();
    let granted = "
        select string_agg(relname || ' ' || p, ', ' order by relname, p)
        from pg_stat_user_tables, unnest('{SELECT,INSERT,UPDATE,DELETE,TRUNCATE,REFERENCES,TRIGGER}'::text[]) p
        where has_table_privilege('anon', relid, p)";
    assert_eq!(w.sink.value(granted), "account SELECT, progress SELECT");

    w.sink.run(
        "grant update on account to anon; create unique index on account (vid); truncate account",
    );
    tap.once().succeeds();
    w.subgraph.block(&[set("account", "a")]);
    tap.once().succeeds();
    assert_eq!(
        w.sink.value(granted),
        "account SELECT, account UPDATE, progress SELECT"
    );
}

#[test]
fn a_read_only_database_is_waited_for() {
    let w = with_accounts();
    let tap = w.tap(&mirror(&["account"], &[]));
    let mut run = tap.run();
    run.catch_up(&w.sink, &w.subgraph);
    let read_only = |value: &str| {
        w.source.run(&format!(
            "alter database sink set default_transaction_read_only = {value}"
        ));
        w.source
            .run("select pg_terminate_backend(pid) from pg_stat_activity where datname = 'sink'");
    };
    read_only("on");
    w.subgraph.block(&[set("account", "a")]);
    run.until_logged("read-only");
    assert_eq!(w.sink.count("account"), 200);
    tap.on_file(&["verify"]).succeeds();
    run.terminate().succeeds();

    let mut run = tap.run();
    run.until_logged("read-only");
    read_only("off");
    run.catch_up(&w.sink, &w.subgraph);
    w.assert_mirrored(&["account"], &[]);
}
