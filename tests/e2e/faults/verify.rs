//! `verify` gives a verdict, and `validate --adopt` says what `--adopt` would do.

use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::json;

use crate::support::*;

#[test]
fn verify_gives_a_verdict_between_frequent_reorgs() {
    for confirmations in [0, 10] {
        let w = World::new();
        w.subgraph.bulk("account", 2000);
        w.subgraph.skip_to(20);
        let keys = format!("subgraphs: [{{name: demo}}], confirmations: {confirmations}");
        let tap = w.tap(&mirror_of(&keys, &["account"], &[]));
        let mut run = tap.run();
        run.until("it streams", || w.sink.progress(&w.subgraph.id).is_some());
        let (slow, stop) = (tap.clone().chunk_rows(4), AtomicBool::new(false));
        let verdicts = std::thread::scope(|scope| {
            scope.spawn(|| {
                while !stop.load(Ordering::Relaxed) {
                    (0..4).for_each(|_| _ = w.subgraph.block(&[set("account", "busy")]));
                    w.subgraph.revert(2);
                    std::thread::sleep(std::time::Duration::from_millis(30));
                }
            });
            let verdicts = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
                let equal = slow.on_file(&["verify"]);
                w.sink.run(
                    "update account set balance = -1 where vid = (select min(vid) from account)",
                );
                (equal, slow.on_file(&["verify"]))
            }));
            stop.store(true, Ordering::Relaxed);
            verdicts
        });
        let (equal, different) = verdicts.unwrap();
        equal.succeeds().prints(&["equal at block"]);
        different.fails(1, &["--repair"]).prints(&["1 changed"]);
    }
}

#[test]
fn adopting_counts_rows_by_chain_and_refuses_a_chain_that_matches_nothing() {
    let w = World::new();
    w.subgraph
        .block(&["a", "b", "c"].map(|id| set("account", id)));
    w.sink.run(
        "create table account (vid bigint, block_range text, id text, name text, balance numeric, tier text,
                               _gs_chain text, _gs_gid text primary key, note text);
         insert into account (id, _gs_chain, _gs_gid, note)
         select id, 'ethereum', id, 'mine' from unnest('{a,b,stale}'::text[]) id",
    );
    let tap = w.tap(&mirror(&["account"], &[])).arg("--adopt");
    let texts = ["delete all 3 rows", "`ethereum`", "`devnet`"];
    tap.validate().fails(1, &texts);
    tap.once().fails(1, &texts);
    assert_eq!(w.sink.count("account where note = 'mine'"), 3);

    w.sink.run("update account set _gs_chain = 'devnet'");
    assert_eq!(
        tap.on_file(&["validate", "--json"]).succeeds().json()["adoptions"],
        json!([{"target": "public.account", "chain": "devnet", "matched": 2, "inserted": 1, "deleted": 1, "kept": 0}])
    );
    tap.validate().prints(&["ADOPTING", "devnet"]);
    tap.once().succeeds();
    assert_eq!(w.sink.count("account where note = 'mine'"), 2);
}

#[test]
fn adopting_waits_for_a_sink_that_is_away_and_spares_the_chain_of_a_later_feed() {
    let w = World::new();
    let other = Imitation::deploy_with(&w.source, "other", Layout::v1().on("othernet"));
    w.subgraph.block(&[set("account", "a")]);
    w.sink.run(
        "create table account (vid bigint, block_range text, id text, name text, balance numeric, tier text,
                               _gs_chain text, _gs_gid text primary key, note text);
         insert into account (id, _gs_chain, _gs_gid, note)
         select 'a', chain, chain, 'mine' from unnest('{ethereum,othernet}'::text[]) chain",
    );
    let proxy = Proxy::to(w.postgres.port);
    let tap = w
        .tap(&mirror(&["account"], &[]))
        .secret("SINK", &w.sink.url_via(&proxy))
        .arg("--adopt");
    let yaml = mirror_of("subgraphs: [{name: other}]", &["account"], &[]);
    std::fs::write(tap.dir().join("later.yaml"), yaml).unwrap();
    proxy.refuse();
    let mut run = tap.run();
    run.until_logged("retrying");
    proxy.resume();
    run.wait().fails(1, &["`ethereum`"]);

    w.sink
        .run("update account set _gs_chain = 'devnet' where _gs_chain = 'ethereum'");
    let mut run = tap.spawn(&["run", "pipeline.yaml", "later.yaml", "--accept-loss"]);
    run.catch_up(&w.sink, &w.subgraph);
    other.block(&[set("account", "a")]);
    run.catch_up(&w.sink, &other);
    assert_eq!(w.sink.count("account where note = 'mine'"), 2);
}

#[test]
fn a_repair_names_a_sink_that_an_error_has_stopped() {
    let w = World::new();
    w.subgraph.bulk("account", 3);
    let tap = w.tap(&(mirror(&["account"], &[]) + "  other: {type: blackhole, from: account}"));
    let mut run = tap.run();
    run.catch_up(&w.sink, &w.subgraph);
    w.sink.run("update account set balance = -1; alter table account add constraint no_b check (id <> 'b')");
    w.subgraph.block(&[set("account", "b")]);
    run.until_logged("a sink has stopped");
    tap.on_file(&["verify", "--repair"]).fails(1, &["no_b"]);
}
