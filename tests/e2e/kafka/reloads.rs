//! Loads into a topic that already has records.

use super::*;

/// Prunes the blocks that the sink missed, so that only a reload can bring it up to date.
fn past_pruning(a: &Accounts) -> Tap {
    a.w.subgraph.prune_by_delete(a.w.subgraph.head().unwrap());
    a.tap.clone().arg("--accept-loss")
}

#[test]
fn a_reload_publishes_only_the_differences_in_every_format() {
    for (keys, removal) in [
        ("", "gone d load -"),
        ("envelope: debezium", "gone d load -"),
        ("upsert_mode: false", "gone d load 3"),
        ("upsert_mode: false, envelope: debezium", "gone d load 3"),
    ] {
        let a = Accounts::new(keys);
        a.w.subgraph.block(&[
            account("same", 1),
            account("changed", 2),
            account("gone", 3),
        ]);
        a.tap.once().succeeds();
        a.w.subgraph
            .block(&[account("same", 9), account("brief", 4)]);
        a.w.subgraph.block(&[remove("account", "brief")]);
        a.tap.once().succeeds();
        produce(&a.topic, "theirs={\"balance\":\"0\"}\n", &[]);
        lose_slot(&a.w.source);
        a.w.subgraph.block(&[
            account("changed", 5),
            remove("account", "gone"),
            account("new", 6),
        ]);
        let tap = past_pruning(&a);
        let mut added = a.added_by(|| _ = tap.once().succeeds());
        added.sort();
        assert_eq!(
            added,
            ["changed r load 5", removal, "new r load 6"],
            "{keys}"
        );
        if keys == "upsert_mode: false" {
            let last = &Kafka::shared().fold(&a.topic)["gone"];
            assert_eq!(last["_gs_op"], "d");
            assert_eq!(topic_config(&a.topic, "retention.ms"), "-1");
        }
    }
}

#[test]
fn a_reload_keeps_the_history_that_the_source_has_pruned() {
    let a = Accounts::new("");
    let group = format!("properties: {{group.id: {}}}", a.topic);
    let yaml =
        pipeline(&a.topic, "account", &["demo"], &group).replace("from: rows", "from: versions");
    a.tap
        .edit(&(yaml + "transforms: {versions: {sql: select * from rows, primary_key: vid}}"));
    for balance in 1..=4 {
        a.w.subgraph.block(&[account("a", balance)]);
    }
    a.tap.once().succeeds();
    a.w.subgraph.prune_by_delete(3);
    a.tap.once().succeeds();
    lose_slot(&a.w.source);
    a.w.subgraph.revert(1);
    a.tap.once().succeeds();
    assert_eq!(
        balances(&Kafka::shared().fold(&a.topic)),
        ["a 1", "a 2", "a 3"]
    );

    // The broker does this itself to a pipeline that has been stopped for a week.
    let expired = admin(async |admin, options| admin.delete_groups(&[&a.topic], options).await);
    expired.unwrap().remove(0).unwrap();
    let added = a.added_by(|| _ = a.tap.once().succeeds().logs(&["0 differences"]));
    assert_eq!(added, [""; 0]);
}

#[test]
fn a_new_version_is_published_as_its_differences() {
    let a = Accounts::new("");
    a.w.subgraph.block(&[account("same", 1)]);
    a.w.subgraph.block(&[account("old", 2)]);
    let mut run = a.tap.run();
    run.until("the first version is loaded", || a.is_exact());
    let added = a.added_by(|| {
        let next = a.w.subgraph.graft(Layout::v1(), 1);
        next.finish_copy(1);
        next.block(&[account("new", 3)]);
        run.until("the second version is served", || {
            balances(&Kafka::shared().fold(&a.topic)) == live_balances(&[&next])
        });
    });
    assert_same_rows("records", &["new r load 3", "old d load -"], &added);
}

#[test]
fn keys_are_widened_while_subgraphs_share_a_topic() {
    let a = Accounts::new("");
    let other = Imitation::deploy_with(&a.w.source, "other", Layout::v1().on("othernet"));
    a.w.subgraph.block(&[account("a", 1)]);
    other.block(&[account("a", 2), account("b", 3)]);
    let fold_after = |subgraphs| {
        a.tap.edit(&pipeline(&a.topic, "account", subgraphs, ""));
        a.tap.once().succeeds();
        Kafka::shared().fold(&a.topic)
    };
    assert!(fold_after(&["demo"]).keys().eq(["a"]));

    let both = fold_after(&["demo", "other"]);
    assert_eq!(balances(&both), ["a 1", "a 2", "b 3"]);
    for (key, row) in &both {
        assert_eq!(
            *key,
            format!(
                "{}:{}",
                row["id"].as_str().unwrap(),
                row["_gs_gid"].as_str().unwrap()
            )
        );
    }

    let alone = fold_after(&["other"]);
    assert_eq!(balances(&alone), ["a 2", "b 3"]);
    assert!(alone.keys().eq(["a", "b"]));
}

#[test]
fn pipelines_that_share_a_topic_leave_each_others_rows_alone() {
    let a = Accounts::new("");
    let other = Imitation::deploy(&a.w.source, "other");
    a.w.subgraph.block(&[account("a", 1), account("b", 2)]);
    other.block(&[account("a", 3), account("b", 4)]);
    let mut first = a.tap.run();
    first.until("the first pipeline has loaded", || a.is_exact());
    let yaml = pipeline(&a.topic, "account", &["other"], "").replacen("name: ", "name: second-", 1);
    let second = a.w.tap(&yaml).secret("KAFKA", &Kafka::shared().secret());
    second.once().succeeds();
    other.block(&[remove("account", "a")]);
    second.once().succeeds();
    first.until("every key is widened", || {
        let rows = Kafka::shared().fold(&a.topic);
        rows.keys().all(|key| key.contains(':')) && balances(&rows) == ["a 1", "b 2", "b 4"]
    });
}

#[test]
fn another_producers_open_transaction_hides_nothing() {
    let a = Accounts::new("");
    a.w.subgraph.block(&[account("a", 1)]);
    a.tap.once().succeeds();
    let stranger: BaseProducer = client()
        .set("transactional.id", format!("stranger-{}", a.topic))
        .create()
        .unwrap();
    stranger.init_transactions(PATIENCE).unwrap();
    stranger.begin_transaction().unwrap();
    stranger
        .send(BaseRecord::to(&a.topic).key("theirs").payload("{}"))
        .unwrap();
    stranger.flush(PATIENCE).unwrap();

    // Both the checkpoint and this record now lie behind the stranger's transaction.
    a.w.subgraph.block(&[account("hidden", 2)]);
    a.tap.once().succeeds();
    a.tap.once().succeeds();
    lose_slot(&a.w.source);
    a.w.subgraph.block(&[remove("account", "hidden")]);
    let mut run = past_pruning(&a).run();
    run.until_logged("open transaction");
    stranger.abort_transaction(PATIENCE).unwrap();
    run.until("the reload has ended", || a.records().len() >= 3);
    let seen: Vec<_> = a.records().iter().map(summary).collect();
    assert_eq!(seen, ["a r load 1", "hidden c block 2", "hidden d load -"]);
}

#[test]
fn a_topic_that_is_deleted_and_made_again_is_filled_again() {
    let a = Accounts::new("");
    a.w.subgraph.bulk("account", 20);
    let replace = |recreate: bool| {
        admin(async |admin, options| {
            admin
                .delete_topics(&[&a.topic], options)
                .await
                .unwrap()
                .remove(0)
                .unwrap();
            if recreate {
                let topic = NewTopic::new(&a.topic, 2, TopicReplication::Fixed(1))
                    .set("cleanup.policy", "compact");
                admin
                    .create_topics([&topic], options)
                    .await
                    .unwrap()
                    .remove(0)
                    .unwrap();
            }
        });
    };
    a.tap.once().succeeds();
    replace(false);
    eventually("the topic is gone", || !Kafka::shared().has_topic(&a.topic));
    let mut run = a.tap.run();
    run.until("the topic is back", || a.is_exact());
    replace(true);
    run.until("the new topic is filled", || {
        a.is_exact() && a.records().iter().any(|record| record.partition == 1)
    });
}

#[test]
fn a_killed_load_goes_on_where_it_stopped() {
    let a = Accounts::new("");
    a.w.subgraph.bulk("account", 3000);
    let tap = a.tap.clone().chunk_rows(10);
    let mut run = tap.run();
    run.until("the load has begun", || !a.records().is_empty());
    run.kill();
    a.tap.once().succeeds();
    let records = a.records();
    let epoch = |record: &Record| {
        record.headers["graphtap.event_id"]
            .split('-')
            .nth(1)
            .map(String::from)
    };
    assert_eq!(BTreeSet::from_iter(records.iter().map(epoch)).len(), 1);
    assert_eq!(records.len(), 3000);
    assert!(a.is_exact());
}
