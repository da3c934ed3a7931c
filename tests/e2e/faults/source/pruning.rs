//! How far back a deployment's tables can be trusted.

use super::*;

#[test]
fn a_grafts_start_block_hides_no_pruning() {
    for start_block in [0, 25] {
        let w = World::new();
        save(&w.subgraph, 30);
        let tap = w.tap(&mirror(&[], BOTH));
        tap.once().succeeds();
        w.subgraph.prune_by_delete(20);
        let graft = w.subgraph.graft(Layout::v1(), 26);
        graft.finish_copy(26);
        w.source.run(&format!(
            "update subgraphs.deployment set earliest_block_number = 20 where id = {0};
             update subgraphs.subgraph_manifest set start_block_number = {start_block} where id = {0}",
            graft.number
        ));
        save(&graft, 5);
        tap.validate().fails(1, &["would have a gap"]);
        tap.once().fails(1, &["would have a gap"]);
        assert_eq!(w.sink.count("account_history"), 30);
    }
}

/// Such a rebuild loses the version that closed at the block after its final one.
#[test]
fn a_rebuild_by_a_faulty_graph_node_is_not_taken_for_history() {
    let w = World::new();
    w.source
        .run("insert into subgraphs.graph_node_versions values (1, '', false, '0.41.1', 0, 41, 1)");
    save(&w.subgraph, 10);
    let tap = w.tap(&mirror(&[], BOTH));
    tap.once().succeeds();
    lose_slot(&w.source);
    save(&w.subgraph, 10);
    w.subgraph.prune_by_rebuild(10);
    w.source
        .run("delete from sgd1.account where upper(block_range) = 12");
    tap.once().fails(1, &["would have a gap"]);
}

fn without_block_range(w: &World) -> Tap {
    let yaml = mirror(&[], BOTH);
    w.tap(&yaml.replace(
        "select * from account",
        "'select vid, id, balance from account'",
    ))
}

#[test]
fn history_without_its_block_range_is_refused_where_the_subgraph_prunes() {
    let w = World::new();
    save(&w.subgraph, 3);
    w.source
        .run("update subgraphs.subgraph_manifest set history_blocks = 1000");
    let texts = ["prunes old versions", "select `block_range`"];
    without_block_range(&w).validate().fails(1, &texts);
    without_block_range(&w).once().fails(1, &texts);
    w.assert_untouched();
}

#[test]
fn history_that_had_no_block_range_when_pruning_began_is_never_left_stale() {
    let w = World::new();
    save(&w.subgraph, 600);
    let tap = without_block_range(&w);
    tap.once().succeeds();
    w.subgraph.prune_by_delete(10);
    tap.on_file(&["verify"])
        .succeeds()
        .prints(&["could not be compared"]);

    // Adding the column would take the pruned versions away.
    let edited = w.tap(&mirror(&[], BOTH));
    edited.validate().fails(1, &["no `block_range`"]);
    // With no reorg, whatever the source lacks was pruned.
    w.sink
        .run("delete from account_history where vid = (select max(vid) from account_history)");
    tap.on_file(&["verify", "--repair"]).succeeds();
    assert_eq!(w.sink.count("account_history"), 600);

    lose_slot(&w.source);
    w.subgraph.revert(2);
    tap.once().fails(1, &["no `block_range`", "--accept-loss="]);
    tap.on_file(&["run", "--once", "--accept-loss"]).succeeds();
    assert_eq!(
        w.sink.count("account_history"),
        w.source.count("sgd1.account")
    );
}

#[test]
fn a_rewind_in_a_gap_that_pruning_has_passed_is_asked_about() {
    let w = World::new();
    save(&w.subgraph, 10);
    w.subgraph.skip_to(1000);
    let tap = w.tap(&mirror(&[], BOTH));
    tap.once().succeeds();
    w.subgraph.prune_by_delete(3);
    tap.once().succeeds();

    // No revert goes below what had been pruned already.
    lose_slot(&w.source);
    w.subgraph.revert(2);
    w.subgraph.skip_to(1000);
    tap.once().succeeds().logs(&["reloading"]);
    w.assert_mirrored(&[], BOTH);

    lose_slot(&w.source);
    w.subgraph.revert_to(5);
    save(&w.subgraph, 2);
    w.subgraph.skip_to(1010);
    w.subgraph.prune_by_delete(20);
    for output in [tap.validate(), tap.once()] {
        output.fails(1, &["may be wrong in blocks 4 to 20", "--accept-loss="]);
    }
    tap.on_file(&["run", "--once", "--accept-loss"]).succeeds();
    tap.on_file(&["verify"]).succeeds();
}

#[test]
fn a_restore_that_pruning_has_passed_is_asked_about() {
    let (mut w, sink_server) = (World::new(), Postgres::start());
    w.sink = sink_server.database("sink");
    save(&w.subgraph, 5);
    let tap = w.tap(&mirror(&[], BOTH));
    tap.once().succeeds();
    let backup = w.postgres.backup();
    save(&w.subgraph, 5);
    w.subgraph.skip_to(1000);
    tap.once().succeeds();

    w.postgres.restore(&backup);
    save(&w.subgraph, 2);
    w.subgraph.skip_to(1010);
    w.subgraph.prune_by_delete(20);
    lose_slot(&w.source);
    for output in [tap.validate(), tap.once()] {
        output.fails(1, &["may be wrong in blocks 6 to 20", "--accept-loss="]);
    }
}
