//! The sinks other than Postgres, through kills and a lost state.

use serde_json::Value;

use super::create_views;
use crate::support::*;

/// One subgraph's events are repeated after a crash, and those of two are not.
const STREAMS: [(&str, &str); 2] = [
    (
        "sums",
        "SELECT CAST(tier AS VARCHAR) AS id, SUM(CHAR_LENGTH(name)) AS n FROM account GROUP BY tier",
    ),
    (
        "pairs",
        "SELECT a.id, COUNT(*) AS n FROM account a JOIN theirs b
         ON CAST(a.tier AS VARCHAR) = CAST(b.tier AS VARCHAR) GROUP BY a.id",
    ),
];

/// `keys` are each sink's, with `STREAM` for its stream, and `state` gives a stream's rows.
fn ends_exact(
    keys: &str,
    secrets: &[(&str, String)],
    verifies: bool,
    state: impl Fn(&str) -> Vec<Value>,
) {
    let w = World::new();
    let other = Imitation::deploy(&w.source, "other");
    w.subgraph.random_batch(10);
    other.random_batch(30);
    create_views(&other, &["account"]);
    w.source.run("alter view account rename to theirs");
    create_views(&w.subgraph, &["account"]);
    let mut yaml = String::from(
        "sources:
  account: {type: subgraph_entity, name: account, subgraphs: [{name: demo}]}
  theirs: {type: subgraph_entity, name: account, subgraphs: [{name: other}]}
transforms:\n",
    );
    let mut sinks = String::from("sinks:\n");
    for (name, sql) in STREAMS {
        yaml += &format!("  {name}: {{primary_key: id, sql: {}}}\n", Value::from(sql));
        let keys = keys.replace("STREAM", name);
        sinks += &format!("  to_{name}: {{from: {name}, {keys}}}\n");
    }
    let tap = (secrets.iter()).fold(w.tap(&(yaml + &sinks)), |tap, (name, value)| {
        tap.secret(name, value)
    });
    tap.once().succeeds();

    let writers = [w.subgraph.keep_writing(), other.keep_writing()];
    for round in 0..4 {
        let (mut run, before) = (tap.run(), STREAMS.map(|(name, _)| state(name)));
        run.until("both results move", || {
            (STREAMS.iter().zip(&before)).all(|((name, _), before)| state(name) != *before)
        });
        if verifies && round == 1 {
            // A reorg may leave it without a verdict, but it must never find a difference.
            run.until("verify has a verdict", || {
                let output = tap.on_file(&["verify"]);
                assert!(
                    !output.stdout.contains("differs at"),
                    "verify found a difference"
                );
                output.code == Some(0)
            });
        }
        run.kill();
        eventually("the slot is free", || {
            !w.source.has("pg_replication_slots where active")
        });
        if round == 2 {
            std::fs::remove_dir_all(tap.state_dir()).unwrap();
        }
    }
    drop(writers);
    tap.once().succeeds();
    for (name, sql) in STREAMS {
        let line = |row: &Value| format!("{} {}", row["id"], row["n"]).replace('"', "");
        let expected = (w.source).column(&format!("select id || ' ' || n from ({sql}) q"));
        assert!(!expected.is_empty());
        let found = Vec::from_iter(state(name).iter().map(line));
        assert_same_rows(name, &expected, &found);
    }
    if verifies {
        tap.on_file(&["verify"]).succeeds();
    }
}

#[cfg(feature = "clickhouse")]
#[test]
fn clickhouse_ends_exact() {
    let db = ClickHouse::new();
    let keys = "type: clickhouse, table: STREAM, secret_name: DB";
    ends_exact(keys, &[("DB", db.url())], true, |table| db.state(table));
}

#[cfg(feature = "mysql")]
#[test]
fn mysql_ends_exact() {
    let db = MySql::new(Flavor::MySql);
    let schema = &db.database;
    let keys = format!("type: mysql, schema: {schema}, table: STREAM, secret_name: DB");
    ends_exact(&keys, &[("DB", db.url())], true, |table| db.state(table));
}

#[cfg(feature = "webhook")]
#[test]
fn a_webhook_ends_exact() {
    let (sums, pairs) = (Receiver::accepting(), Receiver::accepting());
    let secrets = [("URL_sums", sums.url()), ("URL_pairs", pairs.url())];
    let keys = "type: webhook, url_secret_name: URL_STREAM";
    ends_exact(keys, &secrets, false, |name| match name {
        "sums" => sums.state(),
        _ => pairs.state(),
    });
}
