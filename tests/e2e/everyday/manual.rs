//! Recipes in the docs, followed as they are written.

use crate::support::*;

#[test]
fn the_wizards_history_answers_for_any_block_by_index() {
    let w = World::new();
    let pool = |id, liquidity| set("pool", id).with("liquidity", liquidity);
    w.subgraph.bulk("pool", 2000);
    w.subgraph.skip_to(38);
    for liquidity in 39..45 {
        w.subgraph.block(&[pool("\\x88e6", liquidity)]);
    }
    w.subgraph.random_blocks(10);
    let tap = w.tap("").secret("POSTGRES_SINK", &w.sink.url());
    let commands = examples("postgres.md", "Time travel", "sh").concat();
    tap.shell(
        &commands
            .replace("acme/dex", "demo")
            .replace("run ", "run --once "),
    )
    .succeeds();
    w.subgraph.revert(3);
    w.subgraph.random_blocks(5);
    tap.command(&["run", "--once", "dex.yaml"]).succeeds();
    tap.command(&["verify", "dex.yaml"]).succeeds();
    w.subgraph
        .assert_history("pool", &w.sink, "dex.pool_history");

    w.sink.run("analyze");
    let [one, all] = &examples("postgres.md", "Time travel", "sql")[..] else {
        panic!("two queries are expected")
    };
    assert_eq!(w.sink.column(one), ["42"]);
    assert_eq!(
        w.sink.rows(all).len(),
        w.subgraph.latest_at("pool", 42).len()
    );
    let plan = |sql: &str| w.sink.column(&format!("explain {sql}")).concat();
    assert!(plan(one).contains("Index"), "{}", plan(one));
    assert!(plan(&all.replace("42", "0")).contains("block_range_idx"));

    // An immutable entity has no range to name.
    let flags = "--subgraph demo --keep history --entities Transfer --sink postgres";
    tap.shell(&format!(
        "graphtap create logs {flags}; graphtap validate logs.yaml"
    ))
    .succeeds();
}

#[test]
fn the_documented_grants_are_enough_for_the_schema_public() {
    let w = World::new();
    w.subgraph.random_blocks(5);
    let warehouse = w.postgres.database("warehouse");
    w.postgres.role("graphtap", "");
    warehouse.run(
        "revoke all on schema public from public; revoke temporary on database warehouse from public",
    );
    let tap = w.tap(&mirror(&["account"], &["pool"]));
    let tap = tap.secret("SINK", &warehouse.url_as("graphtap"));
    tap.validate().fails(1, &["GRANT"]);
    warehouse.run(&examples("postgres.md", "Privileges", "sql")[0]);
    tap.once().succeeds();
    warehouse.run("update account set name = 'wrong'");
    w.subgraph.random_blocks(5);
    tap.on_file(&["verify", "--repair"]).succeeds();
    w.subgraph.assert_latest("account", &warehouse, "account");
    w.subgraph
        .assert_history("pool", &warehouse, "pool_history");
}

#[test]
fn the_steps_for_leaving_goldsky_work_as_written() {
    let w = World::new();
    w.postgres.role("graph", "");
    w.subgraph.give_to("graph");
    w.subgraph
        .block(&[set("account", "a"), set("account", "b")]);
    // A role that Goldsky's set-up made, and a table that Goldsky filled, which is a little behind.
    w.postgres.role("goldsky_writer", "");
    w.sink.run(
        "grant create on database sink to goldsky_writer;
         grant usage, create on schema public to goldsky_writer;
         create table account (vid bigint, block_range text, id text, name text, balance numeric,
                               tier text, _gs_chain text, _gs_gid text primary key, note text);
         insert into account (id, balance, _gs_chain, _gs_gid, note)
         values ('a', 1, 'devnet', 'theirs-1', 'mine'), ('gone', 2, 'devnet', 'theirs-2', null);
         alter table account owner to goldsky_writer",
    );
    let secret = serde_json::json!({
        "type": "jdbc", "protocol": "postgresql", "host": "127.0.0.1", "port": w.postgres.port,
        "databaseName": "sink", "user": "goldsky_writer", "password": "goldsky_writer-password",
    });
    let tap = Tap::new(
        "name: accounts
apiVersion: 3
resource_size: s
sources:
  account: {type: subgraph_entity, name: account, subgraphs: [{name: demo, version: 1.0.0}]}
transforms: {}
sinks:
  out: {type: postgres, from: account, schema: public, table: account, secret_name: WAREHOUSE}",
    );
    // Only the addresses differ, and the last command would not end.
    let steps = examples("from-goldsky.md", "Moving from Goldsky", "sh").concat();
    let steps = steps
        .replace(
            "postgres://postgres:secret@localhost/graph-node",
            &w.source.url(),
        )
        .replace(
            "localhost/graph-node",
            &format!("127.0.0.1:{}/source", w.postgres.port),
        )
        .replace(
            "postgres://goldsky_writer:secret@db.example.com/app",
            &secret.to_string(),
        )
        .replace(
            "graphtap run pipeline.yaml",
            "graphtap run --once pipeline.yaml",
        );
    assert!(!steps.contains("localhost") && !steps.contains("example.com"));
    tap.shell(&steps)
        .succeeds()
        .prints(&["ADOPTING", "equal at block"]);
    w.subgraph.assert_latest("account", &w.sink, "account");
    let source = format!(
        "postgres://graphtap:secret@127.0.0.1:{}/source",
        w.postgres.port
    );
    let tap = tap.source(&source).secret("WAREHOUSE", &secret.to_string());
    w.subgraph.block(&[set("account", "c")]);
    tap.once().succeeds();
    tap.on_file(&["verify"]).succeeds();
    assert_eq!(
        w.sink.value("select note from account where id = 'a'"),
        "mine"
    );
}
