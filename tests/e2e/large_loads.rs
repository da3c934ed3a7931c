//! Loads that are read on several connections, and that end beside the live tables.

use crate::support::*;

const BOTH: &[&str] = &["account", "pool"];
/// Enough accounts for their key and their merge to go to the background.
const MANY: usize = 25_000;
const WAITS: &str = "pg_stat_activity where datname = 'sink' and wait_event_type = 'Lock'";

/// The pipeline of [`BOTH`], with a condition on its accounts.
fn with_accounts(condition: &str) -> String {
    let sql = format!(
        "transforms:\n  some: {{sql: select * from account where {condition}, primary_key: id}}"
    );
    let yaml = mirror(BOTH, &[]).replace("transforms: {}", &sql);
    yaml.replace("from: account", "from: some")
}

/// A pipeline whose reload of its accounts is stuck in its merge until the returned client commits.
fn stuck_in_a_merge(w: &World, sink_url: &str) -> (Tap, Running, postgres::Client) {
    w.subgraph
        .block(&[set("account", "old"), set("pool", "01")]);
    w.subgraph.bulk("account", MANY);
    let tap = w
        .tap(&with_accounts("id <> 'new'"))
        .secret("SINK", sink_url);
    tap.once().succeeds();
    w.subgraph.block(&[set("account", "new")]);
    let mut reader = w.sink.client();
    reader
        .batch_execute("begin; select from account where id = 'old' for update")
        .unwrap();
    tap.edit(&with_accounts("id <> 'old'"));
    let mut run = tap.run();
    run.until("the merge waits", || w.sink.has(WAITS));
    (tap, run, reader)
}

fn named_accounts(w: &World) -> Vec<String> {
    w.sink
        .column("select id from account where id !~ 'bulk' order by id")
}

#[test]
fn other_tables_go_on_while_a_reload_is_merged() {
    let w = World::new();
    let pooler = PgBouncer::to(&w.postgres);
    let (tap, mut run, mut reader) = stuck_in_a_merge(&w, &pooler.url(&w.sink));
    let progress = w.sink.progress(&w.subgraph.id);
    w.subgraph
        .block(&[set("pool", "02"), set("account", "later")]);
    run.until("the pool has arrived", || w.sink.count("pool") == 2);
    assert_eq!(named_accounts(&w), ["old"]);
    assert_eq!(w.sink.progress(&w.subgraph.id), progress);

    reader.batch_execute("commit").unwrap();
    run.catch_up(&w.sink, &w.subgraph);
    assert_eq!(named_accounts(&w), ["later", "new"]);
    assert!(!run.stderr().contains("WARN"), "{}", run.stderr());
    tap.on_file(&["verify"]).succeeds();
    w.sink.run("truncate account");
    run.until_logged("was dropped or replaced");
}

#[test]
fn a_merge_outlives_its_process_only_until_the_next_claim() {
    let w = World::new();
    let (tap, run, mut reader) = stuck_in_a_merge(&w, &w.sink.url());
    let orphan = format!(
        "pg_stat_activity where pid = {}",
        w.sink.value(&format!("select pid from {WAITS}"))
    );
    run.kill();
    let mut run = tap.run();
    run.until("it merges again", || {
        !w.sink.has(&orphan) && w.sink.has(WAITS)
    });

    // This time the merge is committed, but the load cannot end.
    let mut checkpoint = w.sink.client();
    checkpoint
        .batch_execute("begin; select from graphtap.checkpoints for update")
        .unwrap();
    reader.batch_execute("commit").unwrap();
    run.until("the merge is committed", || named_accounts(&w) == ["new"]);
    run.kill();
    checkpoint.batch_execute("commit").unwrap();
    assert!(w.sink.has("graphtap.feeds where route = 'merged'"));
    w.subgraph
        .block(&[remove("account", "new"), set("account", "later")]);
    assert!(!tap.once().succeeds().stderr.contains("loading"));
    assert_eq!(named_accounts(&w), ["later"]);
    tap.on_file(&["verify"]).succeeds();
}

#[test]
fn a_load_reads_on_at_most_four_connections_and_makes_do_with_one() {
    let w = World::on(
        Postgres::with(&["log_statement=all", "log_line_prefix=%p:"]),
        Layout::v1(),
    );
    w.subgraph.random_blocks(10);
    w.subgraph.bulk("account", 500);
    let tap = w.tap(&mirror(ENTITIES, MUTABLE)).chunk_rows(7);
    tap.once().succeeds();
    w.assert_mirrored(ENTITIES, MUTABLE);
    let log = w.postgres.log();
    let copies = log.lines().filter(|line| line.contains(": copy (select"));
    let readers =
        std::collections::HashSet::<_>::from_iter(copies.map(|line| line.split(':').next()));
    assert!((2..=4).contains(&readers.len()), "{readers:?}");

    let (sink, proxy) = (w.postgres.database("second"), Proxy::to(w.postgres.port));
    let tap = w.tap(&format!("name: second\n{}", mirror(&["account"], &[])));
    let tap = tap
        .chunk_rows(7)
        .source(&w.source.url_via(&proxy))
        .secret("SINK", &sink.url());
    proxy.refuse_after("offset 7 limit 1");
    let mut run = tap.arg("--verbose").run();
    run.until_logged("loaded public.account");
    proxy.resume();
    run.until_logged("reading on fewer connections");
    run.catch_up(&sink, &w.subgraph);
    w.subgraph.assert_latest("account", &sink, "account");
}
