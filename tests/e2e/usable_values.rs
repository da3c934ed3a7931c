//! The keys that choose entities, and the types that their values arrive in.

use crate::support::*;

fn entities(source_keys: &str, sink_keys: &str) -> String {
    format!(
        "
sources:
  some: {{type: subgraph_entity, subgraphs: [{{name: demo}}], {source_keys}}}
sinks:
  out: {{type: postgres, from: some, secret_name: SINK, schema: public, table: '{{entity}}', {sink_keys}}}"
    )
}

#[test]
fn a_source_lists_its_entities_or_excludes_some() {
    let w = World::new();
    w.subgraph.random_blocks(10);
    let tables = || {
        w.sink
            .column("select tablename from pg_tables where schemaname = 'public' order by 1")
    };
    let tap = w.tap("");
    for (keys, code, message) in [
        ("name: [account, pol]", 1, "the nearest names are `pool`"),
        ("name: '*', exclude: [tik]", 1, "has no entity `tik`"),
        ("name: pool, exclude: [tick]", 2, "`exclude` goes with"),
        ("name: []", 2, "`name` is empty"),
    ] {
        tap.edit(&entities(keys, ""));
        tap.once().fails(code, &[message]);
    }
    tap.edit(&entities("name: [pool]", "").replace("{entity}", "one"));
    tap.once().fails(2, &["must contain `{entity}`"]);
    w.assert_untouched();

    tap.edit(&entities("name: [account, MarketDailySnapshot]", ""));
    tap.once().succeeds();
    assert_eq!(tables(), ["account", "market_daily_snapshot"]);
    w.assert_mirrored(&["account", "market_daily_snapshot"], &[]);

    let all_but = "name: '*', exclude: [Specimen, tick, tick_stats_hour, tick_stats_day]";
    tap.edit(&entities(all_but, ""));
    w.subgraph.random_blocks(5);
    tap.once().succeeds();
    let left = ["account", "market_daily_snapshot", "pool", "transfer"];
    assert_eq!(tables(), left);
    w.assert_mirrored(&left, &[]);
}

#[test]
fn a_new_version_may_drop_an_excluded_entity() {
    let w = World::on(Postgres::start(), Layout::v2());
    w.subgraph.block(&[set("account", "a")]);
    let yaml = entities("name: '*', exclude: [badge], dropped_fields: clear", "");
    let tap = w.tap(&yaml);
    let mut run = tap.run();
    run.catch_up(&w.sink, &w.subgraph);
    let new = Imitation::deploy(&w.source, "demo");
    new.random_blocks(3);
    run.catch_up(&w.sink, &new);
    run.terminate().succeeds();

    w.subgraph.remove();
    tap.edit(&yaml.replace("[badge]", "[badge, tik]"));
    (0..2).for_each(|_| _ = tap.once().fails(1, &["has no entity `tik`"]));
    tap.edit(&yaml);
    new.random_blocks(3);
    tap.validate().succeeds();
    tap.once().succeeds();
    assert!(new.is_delivered_to(&w.sink));
}

#[test]
fn a_dropped_field_is_cleared_if_the_source_says_so() {
    let w = World::on(Postgres::start(), Layout::v2());
    w.subgraph
        .block(&[set("account", "a").with("nickname", "n")]);
    let tap = w.tap(&entities("name: account, dropped_fields: stop", ""));
    tap.once().succeeds();
    let new = Imitation::deploy(&w.source, "demo");
    new.block(&[set("account", "a")]);
    new.random_blocks(3);
    tap.once()
        .fails(1, &["account.nickname", "`dropped_fields: clear`"]);
    assert_eq!(w.sink.count("account where nickname = 'n'"), 1);

    tap.edit(&entities("name: account, dropped_fields: clear", ""));
    tap.validate().succeeds();
    tap.once().succeeds();
    new.assert_latest("account", &w.sink, "account");
    assert_eq!(w.sink.count("account where nickname is not null"), 0);
}

#[test]
fn bytes_as_hex_are_found_by_their_usual_spelling() {
    let w = World::new();
    let pool = |id, token| set("pool", id).with("token_0", token);
    w.subgraph.block(&[
        pool(r"\x1a2b", r"\xff"),
        pool(r"\x00", r"\x"),
        set("specimen", "1").with("byte_strings", r#"{"\\x0a","\\x"}"#),
    ]);
    let tap = w.tap(&entities("name: [pool, specimen]", "bytes: raw"));
    tap.once().succeeds();
    assert_eq!(w.sink.count("pool where id = '0x1a2b'"), 0);

    tap.edit(&entities("name: [pool, specimen]", "bytes: hex"));
    tap.once().succeeds();
    assert_eq!(w.sink.count("pool where id = '0x1a2b'"), 1);
    w.subgraph
        .block(&[pool(r"\x1a2b", r"\xab"), remove("pool", r"\x00")]);
    tap.once().succeeds();
    assert_eq!(
        w.sink.column("select id || ' ' || token_0 from pool"),
        ["0x1a2b 0xab"]
    );
    assert_eq!(
        w.sink.value("select byte_strings from specimen"),
        "{0x0a,0x}"
    );
    tap.on_file(&["verify"]).succeeds();
}

#[cfg(feature = "file")]
#[test]
fn parquet_numbers_can_be_summed_and_never_overflow() {
    let w = World::new();
    let specimen = |id, whole: &str, fraction: &str| {
        let numbers = set("specimen", id).with("big_int", whole).with("long", -7);
        let numbers = numbers.with("big_decimals", "{0.5,NULL,-2}");
        numbers.with("big_decimal", fraction).null("big_ints")
    };
    w.subgraph.block(&[
        specimen("1", &"9".repeat(37), "-1.005"),
        specimen("2", "-1", "0.0000001").with("big_ints", format!("{{-{}}}", "9".repeat(76))),
    ]);
    let file = |types: &str| {
        let keys = format!("type: file, format: parquet, path: lake, schema_override: {{{types}}}");
        pipeline_to(&keys, &["specimen"], &[])
    };
    let tap = w.tap("");
    for (types, code, message) in [
        ("big_int: 'decimal(77,0)'", 2, "P from 1 to 76"),
        ("big_itn: double", 1, "the nearest names are `big_int`"),
        ("text: double", 1, "`text`, which is no number"),
    ] {
        tap.edit(&file(types));
        tap.validate().fails(code, &[message]);
    }
    tap.edit(&file(
        "big_int: 'decimal(38,0)', big_decimal: 'DECIMAL(10, 2)', big_decimals: double, \
         long: int, id: bigint, big_ints: 'decimal(76)'",
    ));
    tap.once().succeeds();
    let folder = tap.dir().join("lake");
    let sums = || {
        let sums = "sum(big_int), sum(big_decimal), sum(list_sum(big_decimals)), sum(long)";
        let files = folder.join("*.parquet");
        duckdb(&format!("select concat_ws(' ', {sums}) s from {files:?}"))[0]["s"].clone()
    };
    let expected = format!("{}8 -1.01 -3.0 -14", "9".repeat(36));
    assert_eq!(sums(), expected);
    let widest = "import pyarrow.parquet as pq
lists = pq.read_table('lake/account')['big_ints'].to_pylist()
rows = [{'n': str(items[0])} for items in lists if items]";
    let widest = Lake(&folder).pyarrow(widest);
    assert_eq!(widest[0]["n"], format!("-{}", "9".repeat(76)));

    w.subgraph
        .block(&[specimen("3", &format!("1{}", "0".repeat(38)), "0")]);
    let parts = ["specimen `3`", "`big_int`", "does not fit decimal(38,0)"];
    tap.once().fails(1, &parts);
    assert_eq!(sums(), expected);
}
