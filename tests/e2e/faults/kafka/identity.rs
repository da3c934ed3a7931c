//! Edits of a pipeline's Kafka sinks that must change no key and lose no checkpoint.

use super::*;

#[test]
fn destinations_keep_their_checkpoints_through_edits() {
    let (a, kafka) = (Accounts::new(""), Kafka::shared());
    let topic = |sink: &str| format!("{}.{sink}", a.topic);
    let head = pipeline(&a.topic, "account", &["demo"], "");
    let head = head.split("  out:").next().unwrap();
    let own_id = format!("transactional.id: {}", topic("id"));
    let (slow, slower) = ("linger.ms: 1", "linger.ms: 2");
    // Sinks with equal properties are one destination.
    let edits: [&[(&str, &str)]; 8] = [
        &[("x", ""), ("y", slow)],
        &[("y", slow), ("x", "")],
        &[("y", &own_id), ("x", slow)],
        &[("z", slower), ("y", ""), ("x", slow)],
        &[("y", ""), ("x", slow)],
        &[("x", ""), ("y", "")],
        &[("x", slower), ("y", "")],
        &[("y", "")],
    ];
    a.w.subgraph.block(&[account("a", 0)]);
    for (round, sinks) in (0..).zip(edits) {
        let sink = |(name, properties): &(&str, &str)| {
            let topic = topic(name);
            format!(
                "  {name}: {{type: kafka, from: rows, topic: {topic}, secret_name: KAFKA, properties: {{{properties}}}}}\n"
            )
        };
        a.tap
            .edit(&(head.to_owned() + &String::from_iter(sinks.iter().map(sink))));
        // Joining two destinations is a reload of one, so that round has no blocks to tell by.
        if round > 0 && round != 5 {
            a.w.subgraph.block(&[account("a", round)]);
        }
        a.tap.once().succeeds();
    }
    let events = |sink| Vec::from_iter(kafka.records(&topic(sink)).iter().map(summary));
    let mut expected = vec!["a r load 0".to_owned()];
    expected.extend([1, 2, 3, 4, 6, 7].map(|balance| format!("a u block {balance}")));
    assert_eq!(events("y"), expected);
    assert_eq!(events("x"), expected[..6]);
    assert_eq!(checkpoint_topics(&a.topic).len(), 1);
}

#[test]
fn two_destinations_may_not_write_one_topic() {
    let a = Accounts::new("");
    a.w.subgraph.block(&[account("a", 1)]);
    let yaml = pipeline(&a.topic, "account", &["demo"], "");
    let again = yaml.lines().last().unwrap().replace("out:", "again:");
    a.tap
        .edit(&format!("{yaml}{}\n", again.replace("KAFKA", "SAME")));
    let tap = a.tap.clone().secret("SAME", &Kafka::shared().bootstrap());
    for output in [tap.validate(), tap.once()] {
        output.fails(1, &["same database or topic", "the same secret"]);
    }
}

#[test]
fn a_pipeline_of_the_same_name_on_another_source_is_refused_and_fences_no_one() {
    let (a, other) = (Accounts::new(""), World::new());
    a.w.subgraph.block(&[account("a", 1)]);
    other.subgraph.block(&[account("b", 2)]);
    let mut first = a.tap.run();
    first.until("it has loaded", || a.is_exact());
    let yaml = pipeline(&a.topic, "account", &["demo"], "");
    let own_id = pipeline(
        &a.topic,
        "account",
        &["demo"],
        "properties: {transactional.id: other}",
    );
    for yaml in [yaml.replace("topic: ", "topic: other-"), own_id, yaml] {
        let second = other.tap(&yaml).secret("KAFKA", &Kafka::shared().secret());
        second.once().fails(1, &["another source"]);
    }
    a.w.subgraph.block(&[account("a", 3)]);
    first.until("it goes on", || a.is_exact());
    assert!(!first.stderr().contains("taken over"));
    assert_eq!(a.records().len(), 2);
}

#[test]
fn delete_tells_its_second_checkpoint_topic_of_release_0_1_from_a_numbered_pipelines() {
    let (a, kafka) = (Accounts::new(""), Kafka::shared());
    a.w.subgraph.block(&[account("a", 1)]);
    let name = format!("{}.2", a.topic);
    let numbered = a.w.tap(&pipeline(&name, "account", &["demo"], ""));
    let numbered = numbered.secret("KAFKA", &kafka.secret());
    let clean = |tap: &Tap| {
        _ = tap
            .on_file(&["delete", "--yes", "--clean-sinks"])
            .succeeds()
    };
    let [(_, ours), (topic, theirs)] =
        [(&a.tap, &a.topic), (&numbered, &name)].map(|(tap, name)| {
            tap.once().succeeds();
            let topic = checkpoint_topics(name).remove(0);
            let checkpoint = kafka.fold(&topic).into_values().next().unwrap();
            clean(tap);
            eventually("its topic is gone", || !kafka.has_topic(&topic));
            (topic, checkpoint)
        });

    // That release gave both the same name, and one key.
    for (checkpoint, owner, other) in [(theirs, &numbered, &a.tap), (ours, &a.tap, &numbered)] {
        create_topic(&topic, &[("cleanup.policy", "compact")]);
        produce(&topic, &format!("checkpoint={checkpoint}\n"), &[]);
        clean(other);
        assert_eq!(kafka.records(&topic).len(), 1);
        clean(owner);
        eventually("the topic is gone", || !kafka.has_topic(&topic));
    }
}
