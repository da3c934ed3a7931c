//! The example in docs/flink.md, as it is written.

use super::*;

fn example(heading: &str, language: &str) -> String {
    examples("flink.md", heading, language).concat()
}

/// The page's pipeline, and beside it the job's SELECT as a transform into Postgres.
fn pipeline_with(job: &str) -> String {
    let (_, select) = job.split_once("INSERT INTO received").unwrap();
    let select = json!(select.trim().trim_end_matches(';'));
    format!(
        "{}  ours: {{type: postgres, from: received, schema: public, table: received, secret_name: SINK}}
transforms:
  received: {{primary_key: tier, sql: {select}}}
",
        example("The pipeline", "yaml")
    )
}

fn member(id: &str, tier: &str) -> Write {
    set("account", id).with("tier", tier)
}

fn transfer(number: u8, to: &str, amount: u64) -> Write {
    set("transfer", &format!("\\x{number:02x}"))
        .with("to", to)
        .with("amount", amount)
}

#[test]
fn flink_gets_the_transforms_answer_through_updates_deletes_reorgs_and_a_reload() {
    install("flink");
    let (w, kafka) = (World::new(), Kafka::shared());
    let job = example("The job", "sql").replace("localhost:9092", &kafka.bootstrap());
    let tap = w.tap(&pipeline_with(&job));
    let tap = tap.secret("KAFKA", &kafka.secret());
    w.subgraph.block(&[
        member("a", "GOLD"),
        member("b", "GOLD"),
        member("c", "SILVER"),
        transfer(1, "a", 10u64.pow(19)),
        transfer(2, "b", 20),
        transfer(3, "c", 300),
    ]);
    tap.once().succeeds();

    let topic = [NewTopic::new("dex.received", 1, TopicReplication::Fixed(1))];
    let created = admin(async |admin, options| admin.create_topics(&topic, options).await);
    created.unwrap().remove(0).unwrap();
    let (folder, file) = (temp_dir(), tap.dir().join("job.sql"));
    std::fs::write(&file, job).unwrap();
    let mut command = script("services/flink");
    let mut flink = Process::spawn("flink", command.arg(folder.path()).arg(file));

    let mut both_give = |expected: &[&str]| {
        tap.once().succeeds();
        let ours = "select concat_ws(' ', tier, transfers, total) from received order by 1";
        assert_eq!(w.sink.column(ours), expected);
        flink.until(&format!("Flink has {expected:?}"), || {
            let line = |(tier, row): (String, Value)| {
                format!("{tier} {} {}", row["transfers"], row["total"])
            };
            Vec::from_iter(kafka.fold("dex.received").into_iter().map(line)) == expected
        });
    };
    let first = ["GOLD 2 10000000000000000020", "SILVER 1 300"];
    both_give(&first);

    w.subgraph
        .block(&[member("a", "BRONZE"), transfer(4, "b", 4000)]);
    w.subgraph.block(&[remove("account", "c")]);
    both_give(&["BRONZE 1 10000000000000000000", "GOLD 2 4020"]);

    w.subgraph.revert(2);
    both_give(&first);

    w.subgraph
        .block(&[remove("account", "a"), transfer(4, "c", 5)]);
    w.subgraph.block(&[transfer(5, "b", 1)]);
    both_give(&["GOLD 2 21", "SILVER 2 305"]);

    // A reorg in a gap in the log: a row returns, one changes, and one vanishes.
    w.subgraph.revert(2);
    w.subgraph.block(&[transfer(4, "c", 7)]);
    lose_slot(&w.source);
    both_give(&[first[0], "SILVER 2 307"]);
    let is_reloaded = |it: &Record| it.key == "0x04" && it.headers["graphtap.cause"] == "load";
    assert!(kafka.records("dex.transfer").iter().any(is_reloaded));
}
