//! Random queries over random histories, run by graphtap and, after every block, by Postgres.

use fastrand::Rng;

use super::{Transform, assert_results, create_views, pipeline, random_sql};
use crate::support::*;

const QUERIES: usize = 40;
const STEPS: usize = 40;
const TABLES: [&str; 2] = ["one", "two"];

fn layout() -> Layout {
    let entity = |name| {
        format!(
            "type {name} @entity {{ id: ID!, k: Int, j: Int, v: BigDecimal, t: String, items: [Int] }}\n"
        )
    };
    let table = |name| {
        format!(
            "create table sgdN.{name} (vid bigint primary key, block_range int4range not null, \
             id text not null, k int, j int, v numeric, t text collate \"C\", items int[]);"
        )
    };
    Layout::custom(
        &["One", "Two"].map(entity).concat(),
        &TABLES.map(table).concat(),
    )
}

fn writes(rng: &mut Rng) -> Vec<Write> {
    let small = ["0", "1", "2", "3"];
    let huge = "115792089237316195423570985008687907853269984665640564039457584007913129639935";
    let columns: [(&str, &[&str]); 5] = [
        ("k", &small),
        ("j", &small[..3]),
        (
            "v",
            &[
                "0",
                "1",
                "1.5",
                "1.50",
                "-1.5",
                "-10000",
                "0.00001",
                "9999.9999",
                huge,
            ],
        ),
        ("t", &["", "a", "ab", "B", "é"]),
        ("items", &["{}", "{1}", "{1,1}", "{2,NULL,0}"]),
    ];
    let mut writes = Vec::new();
    for (table, id) in TABLES
        .iter()
        .flat_map(|table| (0..9).map(move |id| (table, id.to_string())))
    {
        match rng.usize(..12) {
            0 => writes.push(remove(table, &id)),
            1..=3 => writes.push(
                columns
                    .iter()
                    .fold(set(table, &id), |write, (name, values)| {
                        match values.get(rng.usize(..=values.len())) {
                            Some(value) => write.with(name, value),
                            None => write.null(name),
                        }
                    }),
            ),
            _ => {}
        }
    }
    writes
}

/// `GRAPHTAP_SEEDS=FIRST..END` runs others.
#[test]
fn random_queries_agree_with_postgres_after_every_block() {
    let seeds = std::env::var("GRAPHTAP_SEEDS").unwrap_or("0..1".into());
    let (first, end) = seeds.split_once("..").unwrap();
    for seed in first.parse::<u64>().unwrap()..end.parse().unwrap() {
        println!("seed {seed}");
        agree(&mut Rng::with_seed(seed));
    }
}

fn agree(rng: &mut Rng) {
    let w = World::on(Postgres::with(&["jit=off"]), layout());
    create_views(&w.subgraph, &TABLES);
    // Counting the rows that are alike gives any query a key.
    let queries = Vec::from_iter((0..QUERIES).map(|index| {
        let sql = random_sql::query(rng, 1 + index % 4 / 2 + index % 2, Some(index / 2));
        (
            format!("q{index}"),
            format!("SELECT k, j, v, t, COUNT(*) AS n FROM ({sql}) q GROUP BY k, j, v, t"),
        )
    }));
    let key = "k, j, v, t";
    let transforms = Vec::from_iter(
        queries
            .iter()
            .map(|(name, sql)| Transform { name, key, sql }),
    );
    let tap = w.tap(&pipeline(&TABLES, &transforms)).chunk_rows(4);
    w.subgraph.batch(&[writes(rng), writes(rng), writes(rng)]);
    let mut run = tap.run();
    for step in 0..STEPS {
        run.catch_up(&w.sink, &w.subgraph);
        assert_results(&w.source, &w.sink, &transforms);
        match rng.usize(..6) {
            0 if w.subgraph.head() > Some(3) => w.subgraph.revert(rng.i32(1..=3)),
            1 => drop(w.subgraph.batch(&[writes(rng), writes(rng)])),
            _ => drop(w.subgraph.block(&writes(rng))),
        }
        if step == STEPS / 2 {
            run.kill();
            run = tap.run();
        }
    }
    assert!(w.sink.has("q0") || w.sink.has("q1") || w.sink.has("q10"));
}
