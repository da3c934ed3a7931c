//! What a topic gets, and in which order.

use super::*;

#[test]
fn every_version_is_published_in_order_and_a_reorg_is_undone() {
    let a = Accounts::new("");
    let subgraph = &a.w.subgraph;
    subgraph.block(&[account("a", 1), account("b", 2)]);
    a.tap.validate().succeeds();
    assert!(!Kafka::shared().has_topic(&a.topic));
    a.tap.once().succeeds();
    subgraph.batch(&[
        vec![account("a", 3)],
        vec![account("a", 4)],
        vec![remove("account", "b")],
        vec![account("c", 5)],
    ]);
    a.tap.once().succeeds();
    subgraph.revert_to(2);
    a.tap.once().succeeds();

    let records = a.records();
    let mut seen: Vec<_> = records.iter().map(summary).collect();
    seen[6..].sort();
    let expected = [
        "a r load 1",
        "b r load 2",
        "a u block 3",
        "a u block 4",
        "b d block -",
        "c c block 5",
        "a u revert 3",
        "b c revert 2",
        "c d revert -",
    ];
    assert_eq!(seen, expected);
    assert_eq!(records[3].headers["graphtap.block"], "3");
    assert_eq!(records[3].headers["graphtap.deployment"], subgraph.id);
    assert_each_once(&records);
    assert_eq!(topic_config(&a.topic, "cleanup.policy"), "compact");
}

#[test]
fn keys_go_to_the_partitions_that_the_java_client_picks() {
    let a = Accounts::new("topic_partitions: 7");
    // What the Java client's `Utils.murmur2` gives for these keys.
    let hashes = [
        ("21", -973_932_308_i64),
        ("foobar", -790_332_482),
        ("abc", 479_470_107),
    ];
    a.w.subgraph.block(&hashes.map(|(id, _)| account(id, 1)));
    a.tap.once().succeeds();
    let found = BTreeMap::from_iter(
        a.records()
            .into_iter()
            .map(|record| (record.key, record.partition)),
    );
    assert_eq!(
        found,
        hashes
            .map(|(id, hash)| (id.into(), (hash & 0x7fff_ffff) % 7))
            .into()
    );
}

#[test]
fn topics_equal_graphql_through_reorgs_prunes_kills_and_a_broker_restart() {
    let (postgres, mut kafka) = (Postgres::start(), Kafka::with(&[]));
    let db = postgres.database("graph");
    let node = GraphNode::with(&db, &db.url(), GraphNode::PRUNE_BY_REBUILD);
    let demo = node.deploy("demo", &["--prune", "40"]);
    let yaml = pipeline("all", "'*'", &["demo"], "topic_partitions: 2")
        .replace("topic: all", "topic: 'demo.{entity}'");
    let tap = Tap::new(&yaml)
        .source(&db.url())
        .secret("KAFKA", &kafka.secret());
    node.mine(20);
    node.sync(&demo);
    let oid = demo.oid("pool");
    let mut random = fastrand::Rng::with_seed(4);
    let mut run = tap.run();
    for round in 0..12 {
        node.mine(random.u32(1..25));
        sleep(Duration::from_millis(random.u64(..600)));
        if round == 6 {
            kafka.crash();
            node.mine(5);
            kafka.resume();
        } else if round % 3 != 0 {
            run.kill();
            run = tap.run();
        }
        node.sync(&demo);
        node.reorg(random.u32(1..5));
    }
    node.sync(&demo);
    assert_ne!(demo.oid("pool"), oid, "graph-node has rebuilt no table");

    for table in ENTITIES {
        let (topic, entities) = (format!("demo.{table}"), node.entities(&demo, table));
        let text = |row: &Value| {
            let fields = entities[0].as_object().unwrap().keys();
            json!(Vec::from_iter(fields.map(|field| &row[field]))).to_string()
        };
        let expected = BTreeSet::from_iter(entities.iter().map(text));
        run.until(&format!("{topic} equals GraphQL"), || {
            let rows = kafka.fold(&topic);
            rows.len() == expected.len() && BTreeSet::from_iter(rows.values().map(text)) == expected
        });
        assert_each_once(&kafka.records(&topic));
    }
    let records = kafka.records("demo.pool");
    assert!(
        records
            .iter()
            .any(|record| record.headers["graphtap.cause"] == "revert")
    );
}

#[test]
fn a_backlog_omits_reverted_blocks_and_keeps_the_ids_that_the_log_gives() {
    let (w, kafka) = (World::new(), Kafka::shared());
    w.subgraph.random_blocks(3);
    let topics = ["log", "tables"].map(|name| kafka.topic(name));
    let [from_log, from_tables] = topics.each_ref().map(|topic| {
        let tap = w.tap(&pipeline(
            topic,
            "account",
            &["demo"],
            "topic_partitions: 1",
        ));
        tap.secret("KAFKA", &kafka.secret())
    });
    let taps = [from_log, crate::backlog::eager(from_tables)];
    let run_both = || taps.iter().for_each(|tap| _ = tap.once().succeeds());
    run_both();
    for _ in 0..2 {
        w.subgraph.block(&[set("account", "a")]);
        w.subgraph.revert(2);
        crate::backlog::write_forks(&w.subgraph);
        run_both();
    }

    let [all, kept] = topics.each_ref().map(|topic| {
        let records = kafka.records(topic).into_iter();
        let changes = records.filter(|record| record.headers["graphtap.cause"] != "load");
        // An id begins with the feed and the epoch, which differ.
        Vec::from_iter(changes.map(|record| {
            let id = record.headers["graphtap.event_id"].splitn(3, '-').last();
            format!("{} {}", id.unwrap(), summary(&record))
        }))
    });
    let reverted = |events: &[String]| events.iter().any(|event| event.contains("reverted"));
    assert!(reverted(&all) && !reverted(&kept));
    let mut rest = all.iter();
    for event in &kept {
        assert!(
            rest.any(|known| known == event),
            "{event} is not in {all:#?}"
        );
    }
    assert_eq!(
        balances(&kafka.fold(&topics[1])),
        live_balances(&[&w.subgraph])
    );
}
