//! Records that this pipeline did not write.

use super::*;

#[test]
fn adopting_a_history_keeps_what_the_source_has_pruned() {
    let a = Accounts::new("");
    a.tap
        .edit(&transformed(&a.topic, "demo", "select * from rows", "vid"));
    for balance in 1..=4 {
        a.w.subgraph.block(&[account("a", balance)]);
    }
    a.w.subgraph.prune_by_delete(3);
    create_topic(&a.topic, &[("cleanup.policy", "compact")]);
    let line = |(key, balance, range)| {
        format!(
            "{key}={}\n",
            json!({"id": "a", "balance": balance, "block_range": range})
        )
    };
    let theirs = [(901, "1", "[1,2)"), (902, "2", "[2,3)"), (903, "9", "[3,)")];
    produce(&a.topic, &String::from_iter(theirs.map(line)), &[]);
    a.tap.clone().arg("--adopt").once().succeeds();
    let rows = Kafka::shared().fold(&a.topic);
    assert_eq!(balances(&rows), ["a 1", "a 2", "a 3", "a 4"]);
}

#[test]
fn another_programs_record_is_overwritten_only_with_consent() {
    let a = Accounts::new("");
    a.w.subgraph.block(&[account("a", 1), account("b", 2)]);
    create_topic(&a.topic, &[("cleanup.policy", "compact")]);
    produce(
        &a.topic,
        "a=theirs\nb=theirs\nb=\nc=theirs\n"
            .replace("theirs", "{}")
            .as_str(),
        &[],
    );
    a.tap
        .once()
        .fails(1, &["overwrite 1 of", "key `a`", "--adopt"]);
    assert_eq!(a.records().len(), 4);
    a.tap.clone().arg("--adopt").once().succeeds();
    assert!(a.is_exact());
}

#[test]
fn pipelines_may_not_share_a_topic_under_keys_that_could_collide() {
    let a = Accounts::new("");
    let sql = "select id, balance, _gs_chain, 'x' as kind from rows";
    let yaml = |subgraph, key| transformed(&a.topic, subgraph, sql, key);
    a.w.subgraph.block(&[account("a", 1)]);
    a.tap.edit(&yaml("demo", "id, _gs_chain"));
    a.tap.once().succeeds();
    let second = |subgraph, key| {
        let yaml = yaml(subgraph, key).replacen("name: ", "name: second-", 1);
        a.w.tap(&yaml).secret("KAFKA", &Kafka::shared().secret())
    };
    for key in ["id, kind", "id, _gs_chain"] {
        for output in [second("demo", key).validate(), second("demo", key).once()] {
            output.fails(1, &["another pipeline", "_gs_gid"]);
        }
    }
    let other = Imitation::deploy_with(&a.w.source, "other", Layout::v1().on("othernet"));
    other.block(&[account("a", 2)]);
    second("other", "id, _gs_chain").once().succeeds();
    a.tap.once().succeeds();
    assert_eq!(balances(&Kafka::shared().fold(&a.topic)), ["a 1", "a 2"]);
}

#[test]
fn of_two_pipelines_that_could_collide_only_one_gets_an_empty_topic() {
    let a = Accounts::new("");
    a.w.subgraph.block(&[]);
    let sql = "select id, balance, 'x' as kind from rows";
    let yaml = transformed(&a.topic, "demo", sql, "id, kind");
    let taps = ["first", "second"].map(|name| {
        let yaml = yaml.replacen("name: ", &format!("name: {name}-"), 1);
        a.w.tap(&yaml).secret("KAFKA", &Kafka::shared().secret())
    });
    let runs = (taps.each_ref()).map(|tap| tap.spawn(&["run", "--once", "pipeline.yaml"]));
    let ends = runs.map(Running::wait);
    let loser = usize::from(ends[0].code == Some(0));
    ends[1 - loser].succeeds();
    ends[loser].fails(1, &["another pipeline", "_gs_gid"]);
    taps[loser].validate().fails(1, &["another pipeline"]);

    a.w.subgraph.block(&[account("a", 1)]);
    taps[loser].clone().arg("--adopt").once().succeeds();
    assert!(a.is_exact());

    // A topic that is made again belongs to whichever comes first.
    let deleted = admin(async |admin, options| admin.delete_topics(&[&a.topic], options).await);
    deleted.unwrap().remove(0).unwrap();
    eventually("the topic is gone", || !Kafka::shared().has_topic(&a.topic));
    taps[1 - loser].once().succeeds();
    for output in [taps[loser].validate(), taps[loser].once()] {
        output.fails(1, &["another pipeline"]);
    }
}

#[test]
fn an_interrupted_adoption_goes_on_without_the_flag() {
    let a = Accounts::new("");
    let large = String::from_iter((0..4000).map(|_| fastrand::alphanumeric()));
    a.w.subgraph
        .block(&[account("a", 1), account("b", 2).with("name", large)]);
    let compact = ("cleanup.policy", "compact");
    create_topic(&a.topic, &[compact, ("max.message.bytes", "2000")]);
    produce(&a.topic, "a={}\nvanished={}\n", &[]);
    a.tap
        .clone()
        .arg("--adopt")
        .once()
        .fails(1, &["max.message.bytes"]);

    configure(&a.topic, &[compact, ("max.message.bytes", "1000000")]);
    a.tap.once().succeeds();
    assert!(a.is_exact());

    // Once it has ended, another program's records are left alone again.
    produce(&a.topic, "theirs={}\n", &[]);
    a.tap.on_file(&["reload"]).succeeds();
    assert!(Kafka::shared().fold(&a.topic).contains_key("theirs"));
}

/// A third pipeline, which needs no claim of its own, could else wipe out the first one's, and let the
/// second in beside it. The test plays the first, between its read of the tag and its write.
#[test]
fn every_write_of_a_tag_shuts_out_a_claim_that_is_under_way() {
    use rdkafka::consumer::{BaseConsumer, Consumer};
    use rdkafka::producer::{BaseProducer, Producer};
    use rdkafka::{Offset, TopicPartitionList};

    let a = Accounts::new("");
    a.w.subgraph.block(&[account("a", 1)]);
    let lock = format!(
        "graphtap.topics.{}",
        graphtap::model::digest([&a.topic], 12)
    );
    let group: BaseConsumer = (client().set("group.id", "graphtap.topics").create()).unwrap();
    let may_write_after = |other: &dyn Fn()| {
        let first: BaseProducer = client().set("transactional.id", &lock).create().unwrap();
        first.init_transactions(PATIENCE).unwrap();
        other();
        let mut offsets = TopicPartitionList::new();
        (offsets.add_partition_offset(&a.topic, 0, Offset::Offset(1))).unwrap();
        first.begin_transaction().unwrap();
        let metadata = group.group_metadata().unwrap();
        let sent = first.send_offsets_to_transaction(&offsets, &metadata, PATIENCE);
        sent.and_then(|()| first.abort_transaction(PATIENCE))
            .is_ok()
    };
    assert!(!may_write_after(&|| _ = a.tap.once().succeeds()));
    // A start that changes nothing writes nothing.
    assert!(may_write_after(&|| _ = a.tap.once().succeeds()));
    assert!(a.is_exact());
}
