//! Which pipeline a file is, and which slot is its own.

use super::*;

#[test]
fn an_unrelated_file_of_the_same_name_is_refused() {
    let w = World::new();
    Imitation::deploy(&w.source, "other").random_blocks(3);
    let first = accounts(&w);
    let mut run = started(&w, &first);
    let second = w.tap(&mirror_of("subgraphs: [{name: other}]", &["pool"], &[]));
    let texts = ["shares no subgraph and no target", "`name:`"];
    second.validate().fails(1, &texts);
    second.run().wait().fails(1, &texts);
    w.subgraph.random_blocks(3);
    ends_exact(&w, &mut run);
    run.terminate().succeeds();
    second.once().fails(1, &texts);
    assert!(!first.once().succeeds().stderr.contains("loading"));
}

#[test]
fn a_renamed_database_keeps_its_one_slot() {
    let w = World::new();
    save(&w.subgraph, 3);
    accounts(&w).once().succeeds();
    save(&w.subgraph, 3);
    w.source.disconnect();
    eventually("the database is renamed", || {
        w.sink
            .try_rows("alter database source rename to renamed")
            .is_ok()
    });
    let source = w.postgres.db("renamed");
    let tap = accounts(&w).source(&source.url());
    assert!(!tap.once().succeeds().stderr.contains("loading"));
    assert_eq!(w.sink.count("account_history"), 6);
    assert_eq!(source.count("pg_replication_slots"), 1);
    tap.on_file(&["delete", "--yes"]).succeeds();
    assert!(!source.has("pg_replication_slots"));
}
