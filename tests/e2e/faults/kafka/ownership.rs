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
