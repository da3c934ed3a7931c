//! The main job, against graph-node's writes imitated in SQL.

use serde_json::json;

use crate::support::*;

#[test]
fn once_loads_and_then_delivers_what_was_committed_since() {
    let w = World::new();
    let tap = w.tap(&mirror(ENTITIES, MUTABLE));
    for _ in 0..3 {
        (0..30).for_each(|_| w.subgraph.random_step());
        w.subgraph.random_blocks(1);
        tap.once().succeeds();
        assert!(w.subgraph.is_delivered_to(&w.sink));
        // A first load cannot have the versions that were pruned before it.
        w.assert_mirrored(ENTITIES, &[]);
    }
}

#[test]
fn once_ends_although_the_subgraph_keeps_writing() {
    let w = World::new();
    let head = w.subgraph.random_blocks(10);
    let _writer = w.subgraph.keep_writing();
    eventually("it is well under way", || {
        w.subgraph.head() > Some(head + 20)
    });
    w.tap(&mirror(ENTITIES, &[])).once().succeeds();
    assert!(w.sink.progress(&w.subgraph.id) > Some(head));
}

#[test]
fn a_stream_stays_exact_through_blocks_batches_reverts_and_prunes() {
    let w = World::new();
    let mut run = w.tap(&mirror(ENTITIES, ENTITIES)).run();
    w.subgraph.random_blocks(3);
    run.catch_up(&w.sink, &w.subgraph);
    for _ in 0..4 {
        (0..40).for_each(|_| w.subgraph.random_step());
        run.catch_up(&w.sink, &w.subgraph);
        w.assert_mirrored(ENTITIES, ENTITIES);
    }
    assert!(w.subgraph.earliest_block() > 0);
}

#[test]
fn readers_see_whole_blocks_across_tables() {
    let w = World::new();
    let write = |n: i32| {
        w.subgraph.block(&[
            set("account", "a").with("balance", n),
            set("pool", "\\x01").with("tx_count", n),
        ])
    };
    write(1);
    let mut run = w.tap(&mirror(&["account", "pool"], &[])).run();
    run.catch_up(&w.sink, &w.subgraph);
    std::thread::scope(|scope| {
        scope.spawn(|| (2..=150).for_each(|n| _ = write(n)));
        run.until("the last block has arrived", || {
            let seen = w
                .sink
                .rows(
                    "select balance, tx_count, block_number from account, pool, graphtap.progress",
                )
                .concat();
            assert_eq!(seen, vec![seen[2].clone(); 3]);
            seen[2].as_deref() == Some("150")
        });
    });
}

#[test]
fn progress_follows_a_head_that_moves_without_writes() {
    let w = World::new();
    w.subgraph.block(&[set("account", "a")]);
    let mut run = w.tap(&mirror(&["account"], &[])).run();
    run.catch_up(&w.sink, &w.subgraph);
    w.subgraph.skip_to(1000);
    run.catch_up(&w.sink, &w.subgraph);
    let progress = w
        .sink
        .value("select concat_ws(' ', pipeline, deployment, block_number) from graphtap.progress");
    assert_eq!(progress, format!("pipeline {} 1000", w.subgraph.id));
}

#[test]
fn a_created_table_has_graph_nodes_columns_and_ours() {
    let w = World::new();
    w.subgraph.random_blocks(20);
    w.tap(&mirror(&["account", "transfer", "specimen"], &[]))
        .once()
        .succeeds();
    let columns = |table: &str| {
        w.sink.value(&format!(
            "select string_agg(attname || ' ' || format_type(atttypid, atttypmod), ', ' order by attnum) \
             from pg_attribute where attrelid = '{table}'::regclass and attnum > 0"
        ))
    };
    let ours = "_gs_chain text, _gs_gid text";
    assert_eq!(
        columns("account"),
        format!(
            "vid bigint, block_range text, id text, name text, balance numeric, tier text, {ours}"
        )
    );
    assert_eq!(
        columns("transfer"),
        format!("vid bigint, block integer, id bytea, from text, to text, amount numeric, {ours}")
    );
    assert!(columns("specimen").ends_with(&format!("tiers text[], group bytea[], {ours}")));
    assert_eq!(
        w.sink.value("select distinct _gs_chain from account"),
        "devnet"
    );
}

#[test]
fn goldskys_older_dialect_keeps_history_by_vid() {
    let w = World::new();
    w.subgraph.random_blocks(20);
    let id = &w.subgraph.id;
    let tap = w.tap(&format!(
        "
sources:
  - type: subgraphEntity
    deployments:
      - id: {id}
    referenceName: account
    entity:
      name: account
  - type: subgraphEntity
    deployments:
      - id: {id}
    referenceName: snapshots
    entity:
      name: market_daily_snapshot
transforms:
  - referenceName: every_version
    type: sql
    # A comment between keys.
    sql: >-
      select * from account
    primaryKey: vid
sinks:
  - type: postgres
    table: versions
    schema: goldsky
    secretName: SINK
    sourceStreamName: every_version
  - type: postgres
    table: snapshots
    schema: goldsky
    secretName: SINK
    sourceStreamName: snapshots
"
    ));
    tap.once().succeeds();
    w.subgraph.random_blocks(20);
    w.subgraph.revert(25);
    tap.once().succeeds();
    w.subgraph
        .assert_history("account", &w.sink, "goldsky.versions");
    w.subgraph
        .assert_latest("market_daily_snapshot", &w.sink, "goldsky.snapshots");
}

#[test]
fn an_entity_may_be_named_as_in_graphql_or_by_a_star() {
    let w = World::new();
    w.subgraph.random_blocks(20);
    w.tap(
        "sources:
           one: {type: subgraph_entity, name: MarketDailySnapshot, subgraphs: [{name: demo, version: 1.0}]}
           every: {type: subgraph_entity, name: '*', subgraphs: [{name: demo, version: 1.0}]}
         \nsinks:
           one_table: {type: postgres, from: one, schema: public, table: one, secret_name: SINK}
           a_table_each: {type: postgres, from: every, schema: public, table: '{entity}', secret_name: SINK}",
    )
    .once()
    .succeeds();
    w.subgraph
        .assert_latest("market_daily_snapshot", &w.sink, "one");
    w.assert_mirrored(ENTITIES, &[]);
    assert_eq!(
        w.sink.count("pg_tables where schemaname = 'public'"),
        ENTITIES.len() + 1
    );
}

#[test]
fn print_writes_one_line_for_each_change() {
    let w = World::new();
    let account = |id, balance: i32| set("account", id).with("balance", balance);
    w.subgraph.block(&[account("a", 1)]);
    let mut run = w
        .tap(
            "sources: {account: {type: subgraph_entity, name: account, subgraphs: [{name: demo}]}}
              \nsinks: {out: {type: print, from: account}}",
        )
        .run();
    run.until_printed(r#""balance":"1""#);
    w.subgraph.batch(&[
        vec![account("a", 2)],
        vec![account("b", 3)],
        vec![remove("account", "a")],
    ]);
    run.until_printed(r#""op":"d""#);
    w.subgraph.revert(1);
    run.until_printed("revert");

    let events = run.terminate().succeeds().json_lines();
    let brief = |e: &serde_json::Value| {
        json!([
            e["op"],
            e["source"]["cause"],
            e["before"]["balance"],
            e["after"]["balance"]
        ])
    };
    assert_eq!(
        Vec::from_iter(events.iter().map(brief)),
        [
            json!(["r", "load", null, "1"]),
            json!(["u", "block", "1", "2"]),
            json!(["c", "block", null, "3"]),
            json!(["d", "block", "2", null]),
            json!(["c", "revert", null, "2"]),
        ]
    );
    assert_eq!(
        Vec::from_iter(events[1..4].iter().map(|event| &event["source"]["block"])),
        [2, 3, 4]
    );
    assert_eq!(events[0]["source"]["deployment"], w.subgraph.id);
    let ids = std::collections::HashSet::<_>::from_iter(
        events
            .iter()
            .map(|event| event["source"]["event_id"].as_str().unwrap()),
    );
    assert_eq!(ids.len(), events.len());
}

#[test]
fn sigterm_stops_cleanly_during_a_load_and_during_a_stream() {
    let w = World::new();
    w.subgraph.bulk("account", 3000);
    let tap = w.tap(&mirror(&["account"], &["account"]));
    let proxy = Proxy::to(w.postgres.port);
    let mut run = tap.clone().slow_load(&w.source, &proxy).run();
    run.until("the load has begun", || w.sink.has("account"));
    run.terminate().succeeds();
    assert_eq!(
        w.sink.progress(&w.subgraph.id),
        None,
        "the load had already ended"
    );

    let writer = w.subgraph.keep_writing();
    let mut run = tap.run();
    run.until("it streams", || w.sink.progress(&w.subgraph.id) > Some(10));
    run.terminate().succeeds();
    writer.stop();

    tap.once().succeeds();
    w.assert_mirrored(&["account"], &["account"]);
}

#[test]
fn it_reconnects_to_both_databases() {
    let mut w = World::new();
    w.subgraph.random_blocks(5);
    let mut run = w.tap(&mirror(MUTABLE, MUTABLE)).run();
    run.catch_up(&w.sink, &w.subgraph);
    w.postgres.restart();
    w.subgraph.random_blocks(5);
    run.catch_up(&w.sink, &w.subgraph);
    w.assert_mirrored(MUTABLE, MUTABLE);
}

#[test]
fn source_and_sink_may_demand_tls_and_scram() {
    let w = World::on(Postgres::with_tls(), Layout::v1());
    w.subgraph.random_blocks(10);
    let verified = format!(
        "?sslmode=verify-full&sslrootcert={}",
        w.postgres.ca_file().display()
    );
    let goldskys = json!({
        "type": "jdbc", "protocol": "postgresql", "host": "localhost", "port": w.sink.port,
        "databaseName": "sink", "user": "postgres", "password": "postgres", "ssl": true,
    });
    // The last is libpq's default, which prefers TLS and does not verify it.
    for source in [
        w.source.url() + &verified,
        w.source.url() + "?sslmode=require",
        w.source.url(),
    ] {
        let mut run = w
            .tap(&mirror(MUTABLE, &[]))
            .source(&source)
            .secret("SINK", &goldskys.to_string())
            .run();
        run.until("it streams", || {
            w.source
                .has("pg_stat_replication join pg_stat_ssl using (pid) where ssl")
        });
        w.subgraph.random_blocks(5);
        run.catch_up(&w.sink, &w.subgraph);
        w.assert_mirrored(MUTABLE, &[]);
        run.terminate().succeeds();
    }
}

#[test]
fn set_up_is_repeatable_and_publishes_only_what_the_pipeline_needs() {
    let w = World::new();
    w.subgraph.random_blocks(5);
    let tap = w.tap(&mirror(&["account"], &[]));
    tap.validate().succeeds().prints(&[&w.subgraph.id]);
    w.assert_untouched();
    for _ in 0..2 {
        tap.once().succeeds();
        assert_eq!(
            w.source.count("pg_replication_slots where not temporary"),
            1
        );
        assert_eq!(
            w.source
                .column("select distinct tablename from pg_publication_tables order by 1"),
            ["account", "deployment", "head"]
        );
    }
    assert_eq!(w.source.column("select relname from pg_class where relreplident = 'f' and relnamespace = 'sgd1'::regnamespace"), ["account"]);
}

#[test]
fn a_rebuild_that_passes_the_sinks_block_loses_no_history_under_the_guard() {
    let w = World::new();
    w.subgraph.random_blocks(10);
    let tap = w.tap(&mirror(MUTABLE, MUTABLE));
    tap.once().succeeds();
    for _ in 0..2 {
        w.subgraph
            .prune_by_rebuild(w.subgraph.random_blocks(20) - 5);
        w.subgraph.revert(3);
    }
    tap.once().succeeds();
    w.assert_mirrored(MUTABLE, MUTABLE);
}

#[test]
fn without_the_guard_lost_history_stops_the_pipeline_until_the_gap_is_accepted() {
    let w = World::new();
    w.postgres.role("graph", "");
    w.postgres.role("tap", "replication in role graph");
    w.subgraph.give_to("graph");
    let write = |blocks| (0..blocks).for_each(|_| _ = w.subgraph.block(&[set("account", "a")]));
    write(10);
    let tap = w
        .tap(&mirror(&["account"], &["account"]))
        .source(&w.source.url_as("tap"));
    tap.once().succeeds();

    // The log carries nothing of the table that the first rebuild swaps in, and the second prunes it.
    w.subgraph.prune_by_rebuild(5);
    write(30);
    w.subgraph.prune_by_rebuild(37);

    tap.once().fails(1, &["prun", "37", "--accept-loss"]);
    assert_eq!(w.sink.count("account_history"), 10);
    tap.on_file(&["run", "--once", "--accept-loss"]).succeeds();
    w.assert_mirrored(&["account"], &[]);
    assert_eq!(
        w.sink.count("account_history where block_range like '%,)'"),
        1
    );
    assert_eq!(
        w.sink
            .count("account_history where lower(block_range::int4range) not between 10 and 36"),
        9 + 4
    );
}
