//! Clusters, and the way to them.

use super::*;

#[test]
fn topics_get_three_replicas_and_only_the_settings_that_are_allowed() {
    // This forbids our `min.compaction.lag.ms`.
    let kafka = Kafka::with(&["log.cleaner.max.compaction.lag.ms=86400000"]);
    let _others = [2, 3].map(|id| kafka.add_broker(id));
    let w = World::new();
    w.subgraph.block(&[account("a", 1)]);
    for (topic, keys, count) in [("three", "", 3), ("two", "topic_replication_factor: 2", 2)] {
        let tap = w.tap(&pipeline(topic, "account", &["demo"], keys));
        let tap = tap.secret("KAFKA", &kafka.secret());
        tap.once()
            .succeeds()
            .logs(&["leaving out min.compaction.lag.ms"]);
        let mut topics = kafka.topics();
        topics.retain(|name, _| name.contains(topic));
        let replicas = topics
            .values()
            .map(|topic| topic["partitions"][0]["replicas"].as_array().unwrap().len());
        assert_eq!(Vec::from_iter(replicas), [count; 2]);
        assert_eq!(kafka.records(topic).len(), 1);
    }
}

#[test]
fn settings_that_are_unknown_or_unsafe_are_refused_by_name() {
    let (a, broker) = (Accounts::new(""), Kafka::shared().bootstrap());
    a.w.subgraph.block(&[account("a", 1)]);
    let with = |name: &str, value: &str| {
        json!({"bootstrapServers": broker, "securityProtocol": "PLAINTEXT", name: value})
            .to_string()
    };
    for (secret, properties, name) in [
        (with("securityProtocl", "SSL"), "", "securityProtocl"),
        (with("saslJaasUsername", "me"), "", "SASL user"),
        (format!("kafka://{broker}?ssl=true"), "", "`ssl`"),
        (
            format!("kafka://{broker}?ssl.ca.location=ca.pem"),
            "",
            "plain text",
        ),
        (
            format!("kafkas://{broker}"),
            "security.protocol: plaintext",
            "plain text",
        ),
        (broker.clone(), "partitioner: random", "`partitioner`"),
        (broker.clone(), "topic.acks: 0", "`topic.acks`"),
        (
            broker.clone(),
            "allow.auto.create.topics: true",
            "`allow.auto.create.topics`",
        ),
    ] {
        let keys = format!("properties: {{{properties}}}");
        a.tap.edit(&pipeline(&a.topic, "account", &["demo"], &keys));
        let tap = a.tap.clone().secret("KAFKA", &secret);
        for output in [tap.validate(), tap.once()] {
            assert_ne!(output.code, Some(0), "{name}");
            output.logs(&[name]);
        }
    }
    assert!(!Kafka::shared().has_topic(&a.topic));
}
