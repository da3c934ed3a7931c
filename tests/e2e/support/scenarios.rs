//! The scenarios that the tests of every sink run.

use super::{
    Db, Deployment, GraphNode, Imitation, Postgres, Tap, World, eventually, mirror_of, remove, set,
};

/// Sources for these entities, and history transforms, as in [`super::mirror`]. Each stream gets a
/// sink with the given keys, in which `STREAM` stands for its name.
pub fn pipeline_to(keys: &str, latest: &[&str], history: &[&str]) -> String {
    let mirror = mirror_of("subgraphs: [{name: demo}]", latest, history);
    let streams = latest.iter().map(|name| name.to_string());
    let sinks = streams
        .chain(history.iter().map(|name| format!("{name}_history")))
        .map(|stream| {
            format!(
                "\n  to_{stream}: {{from: {stream}, {}}}",
                keys.replace("STREAM", &stream)
            )
        });
    format!(
        "{}sinks:{}\n",
        mirror.split_once("sinks:").unwrap().0,
        sinks.collect::<String>()
    )
}

/// Runs the pipeline on a real graph-node, killing it during its load and between reorgs, and then
/// runs it to the end.
pub fn through_reorgs_and_kills(
    tap: &Tap,
    mut has_delivered: impl FnMut() -> bool,
    check: impl FnOnce(&Deployment),
) {
    let postgres = Postgres::start();
    let db = postgres.database("graph");
    let node = GraphNode::start(&db);
    let demo = node.deploy("demo", &[]);
    let tap = tap.clone().source(&db.url());
    node.mine(80);
    node.sync(&demo);

    let mut run = tap.clone().chunk_rows(10).run();
    run.until("the sink has some rows", &mut has_delivered);
    run.kill();
    tap.once().succeeds();
    for (blocks, depth) in [(5, 3), (25, 6), (2, 1)] {
        let mut run = tap.run();
        run.until("it streams", || db.has("pg_replication_slots where active"));
        node.mine(blocks);
        node.sync(&demo);
        node.reorg(depth);
        node.sync(&demo);
        run.kill();
        until_slot_is_free(&db);
    }
    tap.once().succeeds();
    check(&demo);
}

/// Delivers some accounts, and reloads them after a revert, a removal and a prune that it missed.
pub fn through_a_reload(w: &World, tap: &Tap) {
    w.subgraph
        .block(&[set("account", "goes"), set("account", "stays")]);
    tap.once().succeeds();
    let delivered = w.subgraph.random_blocks(10);
    w.subgraph.prune_by_delete(delivered - 4);
    tap.once().succeeds();
    lose_slot(&w.source);
    w.subgraph.revert(2);
    w.subgraph.block(&[remove("account", "goes")]);
    tap.once().succeeds();
}

fn until_slot_is_free(source: &Db) {
    eventually("the slot is free", || {
        !source.has("pg_replication_slots where active")
    });
}

/// Makes the next run reload.
pub fn lose_slot(source: &Db) {
    until_slot_is_free(source);
    source.run("select pg_drop_replication_slot(slot_name) from pg_replication_slots");
}

/// Specimens with the values that encodings get wrong.
pub fn write_awkward_values(subgraph: &Imitation) {
    const MAX: &str =
        "115792089237316195423570985008687907853269984665640564039457584007913129639935";
    let texts = [
        "",
        "NULL",
        "\\N",
        "a\t\"b\",\r\n{🦀}",
        "=1+1",
        "'quoted",
        "-5",
        "../../up",
    ];
    let specimen = |id: usize| set("specimen", &(900 + id).to_string());
    let mut writes = Vec::from_iter(
        texts
            .iter()
            .enumerate()
            .map(|(id, text)| specimen(id).with("text", text)),
    );
    writes.extend([
        specimen(20)
            .null("text")
            .null("texts")
            .with("ints", "{}")
            .with("bytes", "\\x"),
        specimen(21)
            .with("big_int", MAX)
            .with("big_decimal", "1e-6143")
            .with("long", i64::MIN),
        specimen(22)
            .with("big_int", "9".repeat(1000))
            .with("big_ints", format!("{{-{MAX},0}}")),
        specimen(23)
            .with("texts", r#"{"",NULL,"NULL"}"#)
            .with("time", "2024-02-29 01:02:03.000004+00"),
    ]);
    subgraph.block(&writes);
}
