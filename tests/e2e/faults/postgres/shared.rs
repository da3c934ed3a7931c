//! Several feeds that write the same keys to one table.

use crate::support::*;

/// The accounts of `subgraph` under a key that any subgraph's can equal.
fn parts(subgraph: &str, keys: &str) -> [String; 3] {
    [
        format!(
            "  {subgraph}: {{type: subgraph_entity, name: account, subgraphs: [{{name: {subgraph}}}]}}\n"
        ),
        format!(
            "  {subgraph}_keyed: {{sql: \"select 'k' || id as owner, balance from {subgraph}\", primary_key: owner}}\n"
        ),
        format!(
            "  to_{subgraph}: {{type: postgres, from: {subgraph}_keyed, schema: public, table: account, secret_name: SINK, {keys}}}\n"
        ),
    ]
}

fn file(name: &str, subgraphs: &[&str], keys: &str) -> String {
    let [sources, transforms, sinks] =
        [0, 1, 2].map(|n| String::from_iter(subgraphs.iter().map(|s| parts(s, keys)[n].clone())));
    format!("name: {name}\nsources:\n{sources}transforms:\n{transforms}sinks:\n{sinks}")
}

fn balance(id: &str, value: u32) -> Write {
    set("account", id).with("balance", value)
}

fn balances(w: &World) -> Vec<String> {
    w.sink
        .column("select owner || balance from account order by 1")
}

#[test]
fn a_key_goes_back_to_another_feed_when_its_holder_leaves() {
    let w = World::new();
    let other = Imitation::deploy(&w.source, "other");
    w.subgraph
        .block(&[balance("a", 1), balance("b", 1), balance("c", 1)]);
    other.block(&[]);
    let tap = w.tap(&file("both", &["demo", "other"], ""));
    tap.once().succeeds();
    other.block(&[balance("a", 2), balance("b", 2), balance("c", 2)]);
    tap.once().succeeds();
    assert_eq!(balances(&w), ["ka2", "kb2", "kc2"]);

    w.subgraph.block(&[remove("account", "b")]);
    other.block(&[remove("account", "a"), remove("account", "b")]);
    tap.once().succeeds();
    assert_eq!(balances(&w), ["ka1", "kc2"]);

    tap.edit(&file("both", &["demo"], ""));
    tap.once().succeeds();
    assert_eq!(balances(&w), ["ka1", "kc1"]);
    tap.on_file(&["verify"]).succeeds();
}

#[test]
fn a_running_pipeline_learns_that_another_has_joined_its_table() {
    let w = World::new();
    let other = Imitation::deploy(&w.source, "other");
    w.subgraph.block(&[balance("a", 1)]);
    other.block(&[balance("b", 2)]);
    let mut first = w.tap(&file("first", &["demo"], "")).run();
    first.catch_up(&w.sink, &w.subgraph);
    w.tap(&file("second", &["other"], "")).once().succeeds();
    w.subgraph.block(&[balance("b", 1)]);
    first.catch_up(&w.sink, &w.subgraph);
    assert_eq!(balances(&w), ["ka1", "kb1"]);
    w.subgraph.revert(1);
    first.catch_up(&w.sink, &w.subgraph);
    assert_eq!(balances(&w), ["ka1", "kb2"]);
}

/// With and without a constraint between rows, which changes how they are written.
#[test]
fn the_greatest_conditional_value_holds_each_key_through_random_histories() {
    for constraint in ["", "create unique index on account (balance)"] {
        let w = World::new();
        let subgraphs = [w.subgraph.clone(), Imitation::deploy(&w.source, "other")];
        subgraphs
            .iter()
            .for_each(|subgraph| _ = subgraph.block(&[]));
        let tap = w.tap(&file(
            "both",
            &["demo", "other"],
            "conditional_upsert_column: balance",
        ));
        tap.once().succeeds();
        w.sink.run(&format!("select; {constraint}"));
        let (mut run, mut rng) = (tap.run(), fastrand::Rng::with_seed(7));
        for step in 0..60 {
            let (subgraph, id) = (&subgraphs[rng.usize(..2)], ["a", "b", "c"][rng.usize(..3)]);
            match rng.u8(..6) {
                0 if subgraph.head() > Some(1) => subgraph.revert(1),
                1 | 2 => _ = subgraph.block(&[remove("account", id)]),
                _ => _ = subgraph.block(&[balance(id, rng.u32(..50) * 100 + step)]),
            }
            if step == 40 {
                run.kill();
                lose_slot(&w.source);
                subgraph.block(&[]);
                subgraph.revert(1);
                subgraph.block(&[]);
                run = tap.run();
            }
            subgraphs
                .iter()
                .for_each(|subgraph| run.catch_up(&w.sink, subgraph));
            let greatest = "select 'k' || id || max(balance) from (select id, balance, block_range from sgd1.account
                            union all select id, balance, block_range from sgd2.account) a
                            where upper_inf(block_range) group by id order by 1";
            assert_eq!(balances(&w), w.source.column(greatest), "step {step}");
        }
    }
}
