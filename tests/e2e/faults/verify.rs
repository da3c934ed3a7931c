//! `verify` gives a verdict, and `validate --adopt` says what `--adopt` would do.

use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::json;

use crate::support::*;

#[test]
fn verify_gives_a_verdict_between_frequent_reorgs() {
    for confirmations in [0, 10] {
        let w = World::new();
        w.subgraph.bulk("account", 400);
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
                    std::thread::sleep(std::time::Duration::from_millis(60));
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
