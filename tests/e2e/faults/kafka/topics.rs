//! What is done to a topic, before the pipeline starts and while it runs.

use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::{Offset, TopicPartitionList};

use super::*;

/// `KEY BALANCE` for the latest record of each key in each partition, as compaction leaves them.
fn after_compaction(a: &Accounts) -> Vec<String> {
    let records = a.records().into_iter();
    let last = BTreeMap::from_iter(records.map(|r| ((r.key.clone(), r.partition), r)));
    let live = last
        .values()
        .filter(|record| record.headers["graphtap.op"] != "d");
    let text = |record: &Record| {
        let balance = &record.value.as_ref().unwrap()["balance"];
        format!("{} {}", record.key, balance.as_str().unwrap())
    };
    BTreeSet::from_iter(live.map(|record| (text(record), record.partition)))
        .into_iter()
        .map(|(text, _)| text)
        .collect()
}

fn grow(topic: &str, count: usize) {
    let more = NewPartitions::new(topic, count);
    let grown = admin(async |admin, options| admin.create_partitions([&more], options).await);
    grown.unwrap().remove(0).unwrap();
}

#[test]
fn a_topic_of_release_0_1_is_reloaded_only_if_its_partitions_grew() {
    let a = Accounts::new("topic_partitions: 2");
    let ids = (0..40).map(|n| account(&format!("k{n}"), 1));
    a.w.subgraph.block(&Vec::from_iter(ids));
    a.tap.once().succeeds();
    let consumer: BaseConsumer = client()
        .set("group.id", "graphtap.topics")
        .create()
        .unwrap();
    // That release's tag ended before the number of partitions.
    let as_released = || {
        let mut first = TopicPartitionList::new();
        first.add_partition(&a.topic, 0);
        let found = consumer.committed_offsets(first.clone(), PATIENCE).unwrap();
        let tag = found.find_partition(&a.topic, 0).unwrap();
        let mut old = first.find_partition(&a.topic, 0).unwrap();
        old.set_offset(tag.offset()).unwrap();
        old.set_metadata(Vec::from_iter(tag.metadata().split(' ').take(3)).join(" "));
        consumer.commit(&first, CommitMode::Sync).unwrap();
    };
    as_released();
    assert!(!a.tap.once().succeeds().stderr.contains("loading"));

    as_released();
    grow(&a.topic, 5);
    eventually("the broker shows them", || {
        Kafka::shared().topics()[&a.topic]["partitions"][4].is_object()
    });
    a.tap.once().succeeds().logs(&["has gained partitions"]);
    assert_eq!(after_compaction(&a), live_balances(&[&a.w.subgraph]));
    a.tap.on_file(&["verify"]).succeeds();
}

#[test]
fn added_partitions_leave_no_row_behind() {
    for keys in [
        "topic_partitions: 2",
        "topic_partitions: 2, upsert_mode: false",
    ] {
        let a = Accounts::new(keys);
        let write = |count, balance| {
            let ids = (0..count).map(|n| account(&format!("k{n}"), balance));
            a.w.subgraph.block(&Vec::from_iter(ids));
        };
        let is_exact = || after_compaction(&a) == live_balances(&[&a.w.subgraph]);
        write(40, 1);
        a.tap.once().succeeds();
        grow(&a.topic, 5);
        eventually("verify sees the stale rows", || {
            let output = a.tap.on_file(&["verify"]);
            output.code == Some(1) && output.stdout.contains("in partition")
        });
        write(30, 2);
        let mut run = a.tap.run();
        run.until("the old partitions are clean", is_exact);
        grow(&a.topic, 7);
        write(20, 3);
        run.until("the rows have moved again", || {
            is_exact() && a.records().iter().any(|record| record.partition == 6)
        });
        a.tap.on_file(&["verify"]).succeeds();
        assert_each_once(&a.records());
    }
}

#[test]
fn settings_that_lose_records_are_refused_unless_they_are_meant() {
    let a = Accounts::new("");
    a.w.subgraph.block(&[account("a", 1)]);
    create_topic(&a.topic, &[]);
    let edit = |keys: &str| a.tap.edit(&pipeline(&a.topic, "account", &["demo"], keys));
    let compact = ("cleanup.policy", "compact");
    let by_size = [
        ("cleanup.policy", "compact,delete"),
        ("retention.ms", "-1"),
        ("retention.bytes", "9999999"),
    ];
    let unclean = [compact, ("unclean.leader.election.enable", "true")];
    for (settings, keys, cause, mend) in [
        (
            &[][..],
            "",
            "retention.ms=604800000",
            "cleanup.policy=compact",
        ),
        (
            &by_size,
            "",
            "retention.bytes=9999999",
            "cleanup.policy=compact",
        ),
        (
            &unclean,
            "",
            "failover",
            "unclean.leader.election.enable=false",
        ),
        (
            &[compact],
            "upsert_mode: false",
            "compact events",
            "cleanup.policy=delete",
        ),
    ] {
        configure(&a.topic, settings);
        edit(keys);
        for output in [a.tap.validate(), a.tap.once()] {
            output.fails(1, &[cause, "kafka-configs.sh", mend, "allow_lossy_topic"]);
        }
    }
    assert_eq!(a.records(), []);
    edit("upsert_mode: false, allow_lossy_topic: true");
    a.tap.once().succeeds();

    edit("");
    let mut run = a.tap.run();
    a.w.subgraph.block(&[account("a", 2)]);
    run.until("it streams", || a.is_exact());
    configure(&a.topic, &[("cleanup.policy", "delete")]);
    run.wait().fails(1, &["retention.ms", "kafka-configs.sh"]);

    configure(&a.topic, &[compact]);
    let checkpoints = checkpoint_topics(&a.topic).remove(0);
    configure(&checkpoints, &[("cleanup.policy", "delete")]);
    a.tap
        .once()
        .fails(1, &[&checkpoints, "cleanup.policy=compact"]);
}

#[test]
fn deleted_records_are_published_again() {
    let a = Accounts::new("");
    create_topic(
        &a.topic,
        &[("cleanup.policy", "compact,delete"), ("retention.ms", "-1")],
    );
    a.w.subgraph.bulk("account", 20);
    let mut run = a.tap.run();
    run.until("it has loaded", || a.is_exact());
    let mut before = TopicPartitionList::new();
    before
        .add_partition_offset(&a.topic, 0, Offset::Offset(12))
        .unwrap();
    admin(async |admin, options| admin.delete_records(&before, options).await).unwrap();
    run.until("the rows are back", || a.is_exact());
    assert_eq!(a.records().len(), 20);
}

#[test]
fn batches_fit_a_topic_with_a_small_limit() {
    let a = Accounts::new("properties: {linger.ms: 50}");
    create_topic(
        &a.topic,
        &[("cleanup.policy", "compact"), ("max.message.bytes", "4000")],
    );
    a.w.subgraph.bulk("account", 2000);
    a.tap.once().succeeds();
    assert!(a.is_exact());
}

#[test]
fn keys_of_several_columns_are_distinct() {
    let a = Accounts::new("");
    a.tap.edit(&transformed(
        &a.topic,
        "demo",
        "select name, id, balance from rows",
        "name, id",
    ));
    let named = |name: &str, id| account(id, 1).with("name", name);
    a.w.subgraph
        .block(&[named("a:b", "c"), named("a", "b:c"), named("a", "b")]);
    a.tap.once().succeeds();
    let keys = Vec::from_iter(Kafka::shared().fold(&a.topic).into_keys());
    assert_eq!(keys, [r#"["a\u003ab","c"]"#, "a:b", "a:b:c"]);
    a.tap.on_file(&["verify"]).succeeds();

    // As release 0.1 left it: the row under its bare key, and a tag with fewer words.
    let moved = a
        .records()
        .into_iter()
        .find(|record| record.key.starts_with('['))
        .unwrap();
    let header = format!("graphtap.event_id={}", moved.headers["graphtap.event_id"]);
    let lines = format!("{}=\na:b:c={}\n", moved.key, moved.value.unwrap());
    produce(&a.topic, &lines, &["-H", &header]);
    shorten_tag(&a.topic);
    a.tap.once().succeeds().logs(&["2 differences"]);
    assert!(a.is_exact());
}

fn shorten_tag(topic: &str) {
    use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
    let group: BaseConsumer = client()
        .set("group.id", "graphtap.topics")
        .create()
        .unwrap();
    let mut offsets = TopicPartitionList::new();
    offsets.add_partition(topic, 0);
    let found = group.committed_offsets(offsets.clone(), PATIENCE).unwrap();
    let tag = Vec::from_iter(found.elements()[0].metadata().split(' ').take(3)).join(" ");
    offsets.set_all_offsets(Offset::Offset(1 << 53)).unwrap();
    offsets.elements()[0].set_metadata(tag);
    group.commit(&offsets, CommitMode::Sync).unwrap();
}
