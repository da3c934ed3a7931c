//! Reading blocks from the tables: past reorgs, and by ranges of vids.

use crate::positions::BOTH;
use crate::support::*;

const DECODES: &str = "decoding the backlog up to its last reorg";

/// Takes any lag for a backlog.
pub fn eager(tap: Tap) -> Tap {
    tap.env("GRAPHTAP_CATCH_UP_BYTES", "0")
}

/// Blocks, batches and reorgs, none of which goes below the first block.
pub fn write_forks(subgraph: &Imitation) {
    for depth in [2, 1, 6, 3] {
        subgraph.block(&[set("account", "a"), set("account", "b")]);
        subgraph.random_batch(3);
        subgraph.block(&[set("account", "reverted"), remove("account", "a")]);
        subgraph.revert(depth);
    }
    subgraph.block(&[set("account", "b")]);
}

/// Loaded, and then stopped.
fn loaded(w: &World) -> Tap {
    w.subgraph.random_blocks(5);
    let tap = eager(w.tap(&mirror(MUTABLE, BOTH)));
    tap.once().succeeds();
    tap
}

/// How often the heads alone have been read, and how often the whole log.
fn streams(w: &World) -> (usize, usize) {
    let log = w.postgres.log();
    let count = |text| log.matches(text).count();
    (
        count("pg_copy_logical_replication_slot"),
        count("command: START_REPLICATION"),
    )
}

fn logging_streams() -> World {
    World::on(
        Postgres::with(&["log_replication_commands=on", "log_statement=all"]),
        Layout::v1(),
    )
}

#[test]
fn only_a_reorg_below_the_sinks_block_is_read_from_the_log() {
    let w = logging_streams();
    let tap = loaded(&w);
    let (_, before) = streams(&w);
    write_forks(&w.subgraph);
    tap.once().succeeds();
    w.assert_mirrored(MUTABLE, BOTH);
    assert_eq!(streams(&w), (1, before));

    w.subgraph.random_blocks(2);
    w.subgraph.revert(4);
    write_forks(&w.subgraph);
    assert!(!tap.once().succeeds().stderr.contains("reloading"));
    w.assert_mirrored(MUTABLE, BOTH);
    assert_eq!(streams(&w), (3, before + 1));
    eventually("the copies of the slot have gone", || {
        w.source.count("pg_replication_slots") == 1
    });
}

#[test]
fn the_subgraphs_of_a_shard_are_searched_for_reorgs_together() {
    let w = logging_streams();
    let other = Imitation::deploy(&w.source, "other");
    let keys = "subgraphs: [{name: demo}, {name: other}]";
    let tap = eager(w.tap(&mirror_of(keys, BOTH, &[])));
    let both = [&w.subgraph, &other];
    both.iter().for_each(|each| _ = each.random_blocks(2));
    tap.once().succeeds();
    both.into_iter().for_each(write_forks);
    tap.once().succeeds();
    tap.on_file(&["verify"]).succeeds();
    assert_eq!(streams(&w).0, 1);
}

#[test]
fn a_backlog_is_decoded_where_the_heads_cannot_be_read_alone() {
    let w = World::on(Postgres::with(&["max_replication_slots=3"]), Layout::v1());
    let tap = loaded(&w);
    let heads = w
        .source
        .value("select slot || '_head' from graphtap.pipelines");
    let set = |what| format!("alter publication {heads} set (publish = '{what}')");
    for (change, undo, reason) in [
        (
            "select pg_create_physical_replication_slot('other')".into(),
            "select pg_drop_replication_slot('other')".into(),
            "no slot to spare",
        ),
        // As release 0.1.0 left the source.
        (
            format!("drop publication {heads}; delete from graphtap.tapped where slot = '{heads}'"),
            "select".into(),
            "older than the publication",
        ),
        (
            set("insert"),
            set("insert, update, delete, truncate"),
            "older than the publication",
        ),
    ] {
        w.source.run(&change);
        write_forks(&w.subgraph);
        let output = tap.once();
        output.succeeds().logs(&[DECODES, reason]);
        assert!(!output.stderr.contains("reloading"));
        w.assert_mirrored(MUTABLE, BOTH);
        w.source.run(&undo);
        tap.once().succeeds();
    }
    write_forks(&w.subgraph);
    assert!(!tap.once().succeeds().stderr.contains(DECODES));
    w.assert_mirrored(MUTABLE, BOTH);
}

#[test]
fn a_sink_without_transactions_gets_every_reorg_of_a_backlog() {
    let w = World::new();
    w.subgraph.random_blocks(2);
    let tap = eager(w.tap(&pipeline_to("type: print", BOTH, &[])));
    tap.once().succeeds();
    write_forks(&w.subgraph);
    let events = tap.once().succeeds().json_lines();
    let removed = events
        .iter()
        .filter(|event| event["before"]["id"] == "reverted");
    assert_eq!(removed.count(), 4);
}

/// The head then goes to the manifest's start block, which a graft may have above its rows.
#[test]
fn a_truncation_in_a_backlog_is_not_taken_for_a_reorg() {
    let w = World::new();
    w.subgraph.bulk("account", 3);
    let tap = eager(w.tap(&mirror(BOTH, &[])));
    tap.once().succeeds();
    w.subgraph.skip_to(9);
    w.source.run(
        "update subgraphs.subgraph_manifest set start_block_number = 5;
         update subgraphs.deployment set reorg_count = 1;
         update subgraphs.head set block_number = 5;
         truncate sgd1.account",
    );
    w.subgraph.block(&[set("account", "a")]);
    tap.once().succeeds();
    assert_eq!(w.sink.column("select id from account"), ["a"]);
}

/// A process reports its reads when it ends.
fn statistic(w: &World, sql: &str) -> f64 {
    w.source.disconnect();
    eventually("all others have left", || {
        w.source.count("pg_stat_activity where datname = 'source'") == 1
    });
    w.source.value(sql).parse().unwrap()
}

#[test]
fn a_backlog_is_read_without_scanning_the_table() {
    let w = World::on(Postgres::with(&["autovacuum=off"]), Layout::v1());
    w.subgraph.bulk("account", 10_000);
    let tap = loaded(&w);
    // Every page has removals of many blocks, so the planner would sooner scan for them.
    let first = w.subgraph.head().unwrap() + 1;
    w.source.run(&format!(
        "update sgd1.account set block_range = int4range(lower(block_range), {first} + abs(hashint8(vid) % 100))
          where upper_inf(block_range)"
    ));
    w.subgraph.skip_to(first + 100);
    w.source.run("analyze");
    let scans = "select seq_scan + pg_stat_get_numscans('sgd1.brin_account'::regclass)
                 from pg_stat_user_tables where relid = 'sgd1.account'::regclass";
    let before = statistic(&w, scans);
    tap.once().succeeds();
    assert_eq!(statistic(&w, scans), before);
    w.assert_mirrored(MUTABLE, BOTH);
}

#[test]
fn a_confirmed_block_is_read_without_scanning_the_table() {
    const BLOCKS: usize = 12;
    // A sequence costs one survey of the table in each process.
    for (by_sequence, most_scans) in [(false, 1.0), (true, 2.0)] {
        let w = World::on(Postgres::with(&["autovacuum=off"]), Layout::v1());
        w.subgraph.bulk("account", 30_000);
        w.subgraph.skip_to(10);
        if by_sequence {
            w.source.run(
                "update subgraphs.subgraph_manifest set spec_version = '0.0.5';
                 create sequence vids start 5000000000;
                 create function number() returns trigger language plpgsql
                   as 'begin new.vid = nextval(''public.vids''); return new; end';
                 create trigger number before insert on sgd1.account for each row execute function number()",
            );
        }
        let tap = w.tap(&mirror_of(
            "subgraphs: [{name: demo}], confirmations: 3",
            BOTH,
            &[],
        ));
        tap.once().succeeds();
        let pages_read = || {
            let sql = "select heap_blks_hit + heap_blks_read from pg_statio_user_tables where relid = 'sgd1.account'::regclass";
            statistic(&w, sql)
        };
        let before = pages_read();
        let mut run = tap.run();
        run.until("it streams", || w.source.has("pg_stat_replication"));
        for n in 0..BLOCKS {
            // A batch gives out its vids entity by entity, not block by block.
            let both = [set("account", "x"), set("account", "y")].to_vec();
            let head = w.subgraph.batch(&[both.clone(), both]);
            run.until("the block is confirmed", || {
                w.sink.progress(&w.subgraph.id) == Some(head - 3)
            });
            if n % 4 == 1 {
                // The imitation's revert would scan the table.
                w.source.run(&format!(
                    "update subgraphs.deployment set reorg_count = reorg_count + 1;
                     update subgraphs.head set block_number = {head} - 1;
                     delete from sgd1.account where id in ('x', 'y') and lower(block_range) = {head};
                     update sgd1.account set block_range = int4range({head} - 1, null)
                      where id in ('x', 'y') and upper(block_range) = {head}"
                ));
            }
        }
        run.terminate().succeeds();
        let pages = w
            .source
            .value("select pg_relation_size('sgd1.account') / 8192");
        let scans = (pages_read() - before) / pages.parse::<f64>().unwrap();
        assert!(scans < most_scans, "{scans} scans");
        let confirmed = w
            .subgraph
            .latest_at("account", w.subgraph.head().unwrap() - 3);
        let held = w.subgraph.mirrored("account", &w.sink, "account");
        assert_same_rows("accounts", &confirmed, &held);
    }
}
