//! The real graph-node indexes, reverts and prunes, and a Postgres sink stays exact. Latest state
//! is judged by GraphQL, and history by a twin deployment that is never pruned.

use serde_json::Value;

use crate::support::*;

impl Live {
    /// Single blocks, a reorg, and enough blocks at once to make a batch and set off a prune.
    fn eventful_round(&self, deployments: &[&Deployment], depth: u32) {
        let sync = || {
            deployments
                .iter()
                .for_each(|deployment| _ = self.node.sync(deployment))
        };
        self.node.mine(35);
        sync();
        self.node.reorg(depth);
        sync();
        self.node.mine(2);
        sync();
    }

    #[track_caller]
    fn assert_latest(&self, demo: &Deployment) {
        for table in ENTITIES {
            self.node.assert_graphql(demo, table, &self.sink, table);
            demo.assert_latest(table, &self.sink, table);
        }
    }

    #[track_caller]
    fn assert_history(&self, twin: &Deployment, sink: &Db) {
        for table in MUTABLE {
            twin.assert_history(table, sink, &format!("{table}_history"));
        }
    }

    /// A deployment that keeps 25 blocks, and its twin, a few blocks in.
    fn pruned_and_twin(&self) -> (Deployment, Deployment) {
        let pair = (
            self.node.deploy("demo", &["--prune", "25"]),
            self.node.deploy("twin", &[]),
        );
        self.node.mine(5);
        self.node.sync(&pair.0);
        pair
    }

    /// Rounds until pruning has taken versions out of `pool` on three occasions.
    fn prune_thrice(&self, demo: &Deployment, twin: &Deployment, mut after_each: impl FnMut()) {
        let pruned = || {
            self.source
                .count(&twin.table("pool"))
                .saturating_sub(self.source.count(&demo.table("pool")))
        };
        let mut prunes = 0;
        for round in 0..12 {
            let before = pruned();
            self.eventful_round(&[demo, twin], 1 + round % 5);
            after_each();
            prunes += usize::from(pruned() > before);
            if prunes == 3 {
                return;
            }
        }
        panic!("graph-node pruned only {prunes} times");
    }
}

#[test]
fn batches_reorgs_and_kills_during_load_and_stream() {
    let live = Live::new();
    let demo = live.node.deploy("demo", &[]);
    live.node.mine(120);
    live.node.sync(&demo);
    let tap = live.tap(&mirror(ENTITIES, MUTABLE));

    let proxy = Proxy::to(live.postgres.port);
    let mut run = tap.clone().slow_load(&live.source, &proxy).run();
    run.until("the load has begun", || live.sink.has("account_history"));
    run.kill();
    assert_eq!(
        live.sink.progress(&demo.id),
        None,
        "the load had already ended"
    );
    live.node.reorg(4);

    for depth in [1, 3, 8] {
        let mut run = tap.run();
        live.node.sync(&demo);
        run.catch_up(&live.sink, &demo);
        live.assert_latest(&demo);
        live.node.reorg(depth);
        let head = live.node.sync(&demo);
        live.node.mine(40);
        run.until("the batch is arriving", || {
            live.sink.progress(&demo.id) > Some(head)
        });
        run.kill();
        live.eventful_round(&[&demo], depth);
    }

    tap.once().succeeds();
    assert!(demo.is_delivered_to(&live.sink));
    live.assert_latest(&demo);
    live.assert_history(&demo, &live.sink);
}

#[test]
fn pruning_by_delete_takes_nothing_from_the_sink() {
    let live = Live::with(GraphNode::PRUNE_BY_DELETE);
    let (demo, twin) = live.pruned_and_twin();
    let mut run = live.tap(&mirror(ENTITIES, MUTABLE)).run();
    run.catch_up(&live.sink, &demo);
    let oid = demo.oid("pool");

    live.prune_thrice(&demo, &twin, || run.catch_up(&live.sink, &demo));

    assert_eq!(demo.oid("pool"), oid, "the table was rebuilt");
    live.assert_latest(&demo);
    live.assert_history(&twin, &live.sink);
}

#[test]
fn the_guard_carries_a_role_with_no_other_rights_through_prune_rebuilds() {
    let live = Live::with(GraphNode::PRUNE_BY_REBUILD);
    let (demo, twin) = live.pruned_and_twin();
    live.postgres.role("tap", "replication");
    let tap = live
        .tap(&mirror(ENTITIES, MUTABLE))
        .source(&live.source.url_as("tap"));
    live.source
        .run(&tap.on_file(&["validate", "--print-sql"]).succeeds().stdout);
    let mut run = Some(tap.run());
    run.as_mut().unwrap().catch_up(&live.sink, &demo);
    let oid = demo.oid("pool");

    // graphtap is down for every other round, so pruning passes its block.
    live.prune_thrice(&demo, &twin, || match run.take() {
        Some(run) => run.kill(),
        None => run.insert(tap.run()).catch_up(&live.sink, &demo),
    });
    run.get_or_insert_with(|| tap.run())
        .catch_up(&live.sink, &demo);

    assert_ne!(demo.oid("pool"), oid, "the table was not rebuilt");
    live.assert_latest(&demo);
    live.assert_history(&twin, &live.sink);
}

#[test]
fn without_the_guard_latest_state_is_exact_and_history_is_exact_or_names_its_gap() {
    let live = Live::with(GraphNode::PRUNE_BY_REBUILD);
    let (demo, twin) = live.pruned_and_twin();
    live.postgres.role("tap", "replication in role graph");
    let archive = live.postgres.database("archive");
    let tap = |yaml: &str| live.tap(yaml).source(&live.source.url_as("tap"));
    let mut latest = tap(&mirror(ENTITIES, &[])).run();
    let mut history = tap(&format!("name: history\n{}", mirror(&[], MUTABLE)))
        .secret("SINK", &archive.url())
        .run();
    latest.catch_up(&live.sink, &demo);
    history.catch_up(&archive, &demo);
    assert!(!live.source.has("pg_event_trigger"));
    let oid = demo.oid("pool");

    live.prune_thrice(&demo, &twin, || latest.catch_up(&live.sink, &demo));

    assert_ne!(demo.oid("pool"), oid, "the table was not rebuilt");
    live.assert_latest(&demo);
    eventually("history is settled", || {
        !history.is_alive() || demo.is_delivered_to(&archive)
    });
    if history.is_alive() {
        live.assert_history(&twin, &archive);
    } else {
        history.wait().fails(1, &["prun", "block", "--accept-loss"]);
    }
}

#[test]
fn events_go_back_no_further_than_a_reorg_that_no_slot_saw_and_miss_none_of_its_versions() {
    let live = Live::new();
    let demo = live.node.deploy("demo", &[]);
    let tap = live.tap(&pipeline_to("type: print", &["account"], &[]));
    for _ in 0..2 {
        live.node.mine(15);
        live.node.sync(&demo);
        tap.once().succeeds();
    }
    let fork = demo.head().unwrap() - 10;
    lose_slot(&live.source);
    live.node.reorg(10);
    live.node.sync(&demo);

    let events = tap.once().succeeds().json_lines();
    let went_back = |event: &Value| event["source"]["block"].as_i64() < Some(fork.into());
    assert!(!events.iter().any(went_back));
    let table = demo.table("account");
    let versions = format!("select vid from {table} where lower(block_range) > {fork}");
    let closed =
        format!("{table} where lower(block_range) > {fork} and not upper_inf(block_range)");
    assert!(live.source.has(&closed), "no version came and went");
    for vid in live.source.column(&versions) {
        let is_sent = events.iter().any(|event| event["after"]["vid"] == vid);
        assert!(is_sent, "version {vid} is missing");
    }
}
