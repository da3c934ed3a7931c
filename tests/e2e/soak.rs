//! Kills everything, again and again, under load. `scripts/soak` runs it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::support::*;

#[test]
#[ignore = "takes ten minutes"]
fn random_kills_leave_every_sink_exact() {
    let number = |name, default| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    let (kills, seed) = (number("GRAPHTAP_KILLS", 200), number("GRAPHTAP_SEED", 1));
    let mut random = fastrand::Rng::with_seed(seed);
    let (mut w, mut sink_server, mut kafka) = (World::new(), Postgres::start(), Kafka::with(&[]));
    w.sink = sink_server.database("sink");
    let yaml = mirror(ENTITIES, MUTABLE)
        + "  latest: {type: kafka, from: account, topic: latest, secret_name: KAFKA}\n"
        + "  versions: {type: kafka, from: pool_history, topic: versions, secret_name: KAFKA}\n";
    let tap = w.tap(&yaml).secret("KAFKA", &kafka.secret());
    w.subgraph.random_blocks(5);
    tap.once().succeeds();

    let writer = w.subgraph.keep_writing_and_pruning();
    let (mut run, mut victims) = (tap.run(), BTreeMap::<&str, u32>::new());
    for _ in 0..kills {
        std::thread::sleep(Duration::from_millis(random.u64(..2500)));
        let victim = match random.u8(..10) {
            0 => {
                kafka.crash();
                kafka.resume();
                "the broker"
            }
            1 | 2 => {
                w.postgres.crash();
                w.postgres.resume();
                "the source"
            }
            3 | 4 => {
                sink_server.crash();
                sink_server.resume();
                "the sink"
            }
            _ => {
                assert!(!run.stderr().contains("reloading"));
                run.kill();
                // Every other start reads its backlog from the tables where it can.
                let threshold = if random.bool() { "0" } else { "8000000" };
                run = tap.clone().env("GRAPHTAP_CATCH_UP_BYTES", threshold).run();
                "graphtap"
            }
        };
        *victims.entry(victim).or_default() += 1;
    }
    writer.stop();
    run.kill();
    tap.once().succeeds();

    let verified = tap.on_file(&["verify"]);
    println!("{}", verified.succeeds().stdout);
    w.assert_mirrored(ENTITIES, MUTABLE);
    let records = [kafka.records("latest"), kafka.records("versions")]
        .into_iter()
        .flatten();
    let ids: Vec<String> = records
        .map(|record| record.headers["graphtap.event_id"].clone())
        .collect();
    assert_eq!(
        BTreeSet::from_iter(&ids).len(),
        ids.len(),
        "an event came twice"
    );
    println!(
        "killed {victims:?}; block {:?}; {} records, each once",
        w.subgraph.head(),
        ids.len()
    );
}
