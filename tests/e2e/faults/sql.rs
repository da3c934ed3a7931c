//! SQL and pipeline files whose cost must stay bounded, or whose keys could collide.

use std::time::{Duration, Instant};

use crate::support::*;

#[test]
fn sql_cannot_build_an_unbounded_row() {
    let w = World::new();
    w.subgraph
        .block(&[set("account", "a").with("name", "x".repeat(1 << 20))]);
    let many = |count: usize, value: &str| vec![value; count].join(", ");
    let tap = |columns: &str| {
        w.tap(&format!(
            "sources: {{a: {{type: subgraph_entity, name: account, subgraphs: [{{name: demo}}]}}}}
transforms:
  big: {{primary_key: id, sql: \"SELECT id, name, REPEAT(name, 16) AS big FROM a\"}}
  out: {{primary_key: id, sql: \"SELECT id, {columns} FROM big\"}}
sinks: {{out: {{type: blackhole, from: out}}}}"
        ))
    };
    for columns in [
        many(20, "REPEAT(name, 16)"),
        many(20, "REPEAT('0123456789abcdef', 1048576)"),
        many(20, "big"),
        many(400, "name"),
        format!("LENGTH(GREATEST({}))", many(20, "big")),
    ] {
        let mut run = tap(&columns).run();
        let mut peak = 0;
        eventually("graphtap stops", || {
            peak = run.try_peak_memory().unwrap_or(peak);
            !run.is_alive()
        });
        run.wait().fails(1, &["account `a`", "64 MiB for one row"]);
        assert!(peak < 300 << 20, "{columns:.40} took {peak} bytes");
    }
    // Values that are no longer needed do not count.
    tap(&format!(
        "big, {}",
        many(8, "OCTET_LENGTH(REPEAT(name, 16))")
    ))
    .once()
    .succeeds();
}

#[test]
fn checking_a_large_file_takes_time_in_proportion() {
    let source = "{type: subgraph_entity, name: a, subgraphs: [{name: a}]}";
    let file = |count: usize, sql: &dyn Fn(usize) -> String| {
        let transform = |n| format!("  t{n}: {{primary_key: id, sql: \"{}\"}}\n", sql(n));
        let transforms = String::from_iter((0..count).map(transform));
        format!(
            "sources: {{s: {source}}}\ntransforms:\n{transforms}sinks: {{out: {{type: print, from: t0}}}}"
        )
    };
    let time = |yaml: String, code: i32| {
        let (tap, start) = (Tap::new(&yaml), Instant::now());
        let output = tap.on_file(&["validate", "--offline"]);
        assert_eq!(output.code, Some(code));
        (start.elapsed(), output.stderr.lines().count())
    };
    let from = |stream: String| format!("SELECT * FROM {stream}");
    let allowed = time(file(10_000, &|_| from("s".into())), 0).0 * 4 + Duration::from_secs(1);

    let with = |n| format!("q{n} AS ({})", from(format!("t{}", n + 1)));
    let with = format!(
        "WITH {} {}",
        Vec::from_iter((0..9_000).map(with)).join(", "),
        from("q0".into())
    );
    let long_name = "x".repeat(1 << 20);
    for (what, yaml, code) in [
        (
            "unknown streams",
            file(10_000, &|n| from(format!("unknown{n}"))),
            2,
        ),
        (
            "unknown functions",
            file(10_000, &|n| format!("SELECT f{n}(id) FROM s")),
            2,
        ),
        (
            "a long unknown name",
            file(10_000, &|n| {
                from(if n == 0 {
                    long_name.clone()
                } else {
                    "t0".into()
                })
            }),
            2,
        ),
        (
            "late names",
            file(10_000, &|n| {
                from(if n < 9_999 { "t9999" } else { "s" }.into())
            }),
            0,
        ),
        (
            "WITH queries",
            file(9_001, &|n| {
                if n == 0 {
                    with.clone()
                } else {
                    from("s".into())
                }
            }),
            0,
        ),
    ] {
        let (took, lines) = time(yaml, code);
        assert!(took < allowed, "{what} took {took:?}, against {allowed:?}");
        assert!(lines <= 100, "{what} gave {lines} lines");
    }
}

#[test]
fn an_id_that_spells_another_network_overwrites_no_row() {
    let w = World::on(Postgres::start(), Layout::v1().on("base"));
    let other = Imitation::deploy_with(&w.source, "other", Layout::v1().on("base-sepolia"));
    let yaml = |table: &str, key: &str| {
        format!(
            "sources: {{a: {{type: subgraph_entity, name: account, subgraphs: [{{name: demo}}, {{name: other}}]}}}}
transforms: {{out: {{primary_key: '{key}', sql: \"SELECT _gs_chain || '-' || id AS k, _gs_chain FROM a\"}}}}
sinks: {{out: {{type: postgres, from: out, schema: public, table: {table}, secret_name: SINK}}}}"
        )
    };
    let tap = w.tap(&yaml("joined", "k"));
    w.subgraph.block(&[set("account", "1")]);
    other.block(&[set("account", "1")]);
    tap.once().succeeds();
    w.subgraph.block(&[set("account", "sepolia-1")]);
    tap.once()
        .fails(1, &["account `sepolia-1`", "column of its own"]);
    let chains = w.sink.column("select _gs_chain from joined order by k");
    assert_eq!(chains, ["base", "base-sepolia"]);

    tap.edit(&yaml("apart", "k, _gs_chain"));
    tap.once().succeeds();
    assert_eq!(w.sink.count("apart"), 3);
}
