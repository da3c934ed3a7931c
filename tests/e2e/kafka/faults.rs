//! Connecting, fencing, and the errors that stop a pipeline.

use super::*;

#[test]
fn a_stale_instance_is_fenced_and_tries_again() {
    let a = Accounts::new(&format!(
        "properties: {{transactional.id: {}}}",
        Kafka::shared().topic("fenced")
    ));
    a.w.subgraph.block(&[account("a", 1)]);
    let mut run = a.tap.run();
    run.until("it has loaded", || a.is_exact());
    let yaml = std::fs::read_to_string(a.tap.file()).unwrap();
    let id = yaml
        .split("transactional.id: ")
        .nth(1)
        .unwrap()
        .split('}')
        .next()
        .unwrap();
    let newer: BaseProducer = client().set("transactional.id", id).create().unwrap();
    newer.init_transactions(PATIENCE).unwrap();
    a.w.subgraph.block(&[account("a", 2)]);
    run.until_logged("has taken over");
    run.until("it has taken the id back", || a.is_exact());
    assert_eq!(a.records().len(), 2);
}

#[test]
fn a_silent_broker_is_given_up_and_found_again() {
    let (a, proxy) = (Accounts::new(""), Kafka::shared().proxy());
    a.w.subgraph.block(&[account("a", 1)]);
    let mut run = a
        .tap
        .clone()
        .secret("KAFKA", &format!("127.0.0.1:{}", proxy.port))
        .run();
    run.until_logged("; streaming");
    proxy.go_silent();
    a.w.subgraph.block(&[account("a", 2)]);
    run.until("the block has arrived", || a.is_exact());
    assert_each_once(&a.records());
}

#[test]
fn kafka_and_postgres_share_a_slot_and_resume_from_their_own_positions() {
    let (a, proxy) = (Accounts::new(""), Kafka::shared().proxy());
    let postgres =
        "  table: {type: postgres, from: rows, schema: public, table: account, secret_name: SINK}";
    a.tap
        .edit(&(pipeline(&a.topic, "account", &["demo"], "") + postgres));
    let tap = a
        .tap
        .clone()
        .secret("KAFKA", &format!("127.0.0.1:{}", proxy.port));
    a.w.subgraph.block(&[account("a", 1)]);
    tap.once().succeeds();
    let mut run = tap.run();
    proxy.refuse();
    for balance in 2..=4 {
        a.w.subgraph.block(&[account("a", balance)]);
    }
    run.catch_up(&a.w.sink, &a.w.subgraph);
    run.kill();
    proxy.resume();
    let added = a.added_by(|| _ = tap.once().succeeds());
    assert_eq!(added, ["a u block 2", "a u block 3", "a u block 4"]);
    a.w.assert_mirrored(&["account"], &[]);
    assert_eq!(a.w.source.count("pg_replication_slots"), 1);
}

fn tls_secret(kafka: &Kafka, password: &str) -> String {
    let (user, port, ca) = (Kafka::USER, kafka.tls_port, kafka.ca_file());
    format!(
        "kafkas://{user}:{password}@127.0.0.1:{port}?ssl.ca.location={}",
        ca.display()
    )
}

#[test]
fn it_connects_over_tls_with_scram_or_plain() {
    let kafka = Kafka::shared();
    let a = Accounts::new(&format!(
        "properties: {{ssl.ca.location: {}}}",
        kafka.ca_file().display()
    ));
    let goldskys = |mechanism: &str| {
        let secret = json!({
            "type": "kafka", "bootstrapServers": format!("127.0.0.1:{}", kafka.tls_port),
            "securityProtocol": "SASL_SSL", "saslMechanism": mechanism,
            "saslJaasUsername": Kafka::USER, "saslJaasPassword": Kafka::PASSWORD,
        });
        secret.to_string()
    };
    for secret in [
        tls_secret(kafka, Kafka::PASSWORD),
        goldskys("SCRAM-SHA-256"),
        goldskys("PLAIN"),
    ] {
        a.w.subgraph.block(&[set("account", "a")]);
        a.tap.clone().secret("KAFKA", &secret).once().succeeds();
        assert!(a.is_exact());
    }
}

#[test]
fn bad_settings_stop_with_their_cause() {
    let (a, kafka) = (Accounts::new(""), Kafka::shared());
    a.w.subgraph.block(&[account("a", 1)]);
    let wrong = a
        .tap
        .clone()
        .secret("KAFKA", &tls_secret(kafka, "hunter2"))
        .once();
    wrong.fails(1, &["authentication", "password"]);
    assert!(!wrong.stderr.contains("hunter2"));
    let untrusted = format!(
        "kafkas://{}:{}@127.0.0.1:{}",
        Kafka::USER,
        Kafka::PASSWORD,
        kafka.tls_port
    );
    a.tap
        .clone()
        .secret("KAFKA", &untrusted)
        .once()
        .fails(1, &["certificate", "ssl.ca.location"]);

    for (keys, cause) in [
        ("data_format: protobuf", "protobuf"),
        ("properties: {lingr.ms: 5}", "lingr.ms"),
        ("properties: {acks: 1}", "acks"),
    ] {
        a.tap.edit(&pipeline(&a.topic, "account", &["demo"], keys));
        a.tap.once().fails(2, &[cause]);
    }
    assert!(!kafka.has_topic(&a.topic));
}

#[test]
fn an_oversized_record_stops_the_pipeline_and_is_not_skipped() {
    let a = Accounts::new("");
    a.w.subgraph.block(&[account("a", 1)]);
    a.tap.once().succeeds();
    let mut random = fastrand::Rng::with_seed(3);
    let name = String::from_iter(std::iter::repeat_with(|| random.alphanumeric()).take(1_500_000));
    a.w.subgraph
        .block(&[account("b", 2), account("whale", 3).with("name", name)]);
    for _ in 0..2 {
        a.tap
            .once()
            .fails(1, &["account", "whale", "max.message.bytes"]);
    }
    assert_eq!(a.records().len(), 1);

    let raised = rdkafka::admin::AlterConfig::new(ResourceSpecifier::Topic(&a.topic));
    let raised = [raised
        .set("max.message.bytes", "4000000")
        .set("cleanup.policy", "compact")];
    admin(async |admin, options| admin.alter_configs(&raised, options).await.unwrap());
    eventually("the topic takes it", || a.tap.once().code == Some(0));
    assert!(a.is_exact());
}

#[test]
fn a_missing_permission_stops_with_its_cause() {
    let kafka = Kafka::with_tls(&[
        "authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users=User:ANONYMOUS",
    ]);
    let w = World::new();
    w.subgraph.block(&[account("a", 1)]);
    let tap = w.tap(&pipeline("accounts", "account", &["demo"], ""));
    let tap = tap.secret("KAFKA", &tls_secret(&kafka, Kafka::PASSWORD));
    // These are the ACLs in docs/kafka.md, granted in the order that graphtap misses them.
    let steps: [(&str, &str, &[&str], &str); 5] = [
        (
            "TOPIC",
            "graphtap.",
            &["CREATE", "READ", "WRITE"],
            "topic `graphtap.accounts",
        ),
        ("GROUP", "graphtap.", &["READ"], "group"),
        ("TOPIC", "accounts", &["CREATE", "READ"], "topic `accounts`"),
        (
            "TRANSACTIONAL_ID",
            "graphtap.",
            &["WRITE"],
            "transactional id",
        ),
        ("TOPIC", "accounts", &["WRITE"], "accounts"),
    ];
    for (resource, prefix, operations, missing) in steps {
        tap.once().fails(1, &["authorization failed", missing]);
        kafka.allow(resource, prefix, operations);
    }
    tap.once().succeeds();
    assert_eq!(kafka.records("accounts").len(), 1);
}
