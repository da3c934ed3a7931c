//! Starts from what the released binary left, and must deliver just what that binary went on to.

use super::files::fixture_lines;
use super::scenarios::{Loading, Serving};
use super::servers::{Servers, feeds};
use crate::support::*;

#[test]
fn a_serving_pipeline_goes_on() {
    let mut scenario = Serving::deploy();
    scenario.servers.restore();
    let tap = scenario.servers.tap.clone();
    let status = tap.on_file(&["status"]);
    status.succeeds().prints(&["stopped", "demo", "other"]);
    let plan = tap.on_file(&["validate", "--json"]).succeeds().json();
    let steps = plan["steps"].as_array().unwrap().iter();
    assert_eq!(
        Vec::from_iter(steps.map(|step| &step["action"])),
        ["resume"; 23]
    );
    tap.on_file(&["verify"]).succeeds();

    scenario.go_on();
    assert_went_on(&scenario.servers);
    assert_deletes(&scenario.servers);
}

#[test]
fn an_interrupted_load_goes_on() {
    let mut scenario = Loading::deploy();
    scenario.servers.restore();
    let tap = scenario.servers.tap.clone();
    tap.on_file(&["status"]).succeeds().prints(&["demo"]);
    tap.validate().succeeds();

    scenario.go_on();
    assert_went_on(&scenario.servers);
    let sink = &scenario.servers.world.sink;
    scenario.pending.assert_latest("account", sink, "other");
    scenario.empty.assert_latest("account", sink, "empty");
}

#[test]
fn what_the_released_binary_let_go_wrong_is_mended() {
    let servers = Serving::deploy().servers;
    servers.restore_source();
    let World { subgraph, sink, .. } = &servers.world;
    servers.restore_dump(sink, "postgres.sql");
    keep_sinks(&servers, "*postgres");

    sink.run("truncate history; alter table account alter balance type float8");
    servers.tap.validate().fails(1, &["TYPE numeric"]);
    sink.run("alter table account alter balance type numeric using balance + 1");
    servers.tap.once().succeeds();
    subgraph.assert_latest("account", sink, "account");
    assert_eq!(
        sink.count("history"),
        subgraph.db.count(&subgraph.table("account"))
    );
}

#[test]
fn a_dropped_field_is_named_though_its_deployment_went_before_the_upgrade() {
    let servers = Serving::deploy().servers;
    servers.restore_source();
    let (
        World {
            subgraph,
            source,
            sink,
            ..
        },
        tap,
    ) = (&servers.world, &servers.tap);
    servers.restore_dump(sink, "postgres.sql");
    let layout = Layout::entity("Account", "account", "balance: BigInt!", "balance numeric");
    let new = Imitation::deploy_with(source, "demo", layout);
    new.bulk("account", 3);
    new.skip_to(20);
    subgraph.remove();

    // Nothing tells what was printed, nor who added a column.
    keep_sinks(&servers, "print_recent");
    tap.validate().fails(1, &["may lack a field"]);
    keep_sinks(&servers, "postgres_account");
    sink.run("alter table account add mine text");
    tap.validate().fails(1, &["may lack a field"]);

    sink.run("alter table account drop mine");
    for output in [tap.validate(), tap.once()] {
        output.fails(1, &["has no field `account.name`"]);
    }
    tap.on_file(&["run", "--once", "--accept-loss"]).succeeds();
    assert_eq!(sink.column("select name is null from account"), ["t"; 3]);
}

/// Leaves the recorded file only the sinks whose lines have this text.
fn keep_sinks(servers: &Servers, text: &str) {
    let yaml = servers.yaml();
    let (rest, sinks) = yaml.rsplit_once("sinks:").unwrap();
    let sinks = Vec::from_iter(sinks.lines().filter(|line| line.contains(text))).join("\n");
    servers.tap.edit(&format!("{rest}sinks:\n{sinks}"));
}

#[test]
fn a_pipeline_is_deleted_without_running_again() {
    let servers = Serving::deploy().servers;
    servers.restore_source();
    assert_deletes(&servers);
}

/// No reload, no event repeated or renamed, and every sink exact.
fn assert_went_on(servers: &Servers) {
    let released = fixture_lines(servers.scenario, "delivered.txt");
    assert_same_rows("what was delivered", &released, &servers.delivered());

    let fields = ["target", "id", "epoch"];
    let before = feeds(
        &fixture_lines(servers.scenario, "checkpoints.jsonl"),
        &fields,
    );
    for feed in feeds(&servers.checkpoints(), &fields) {
        let had_not_begun = feed.contains("public.empty");
        assert!(had_not_begun || before.contains(&feed), "reloaded: {feed}");
    }

    let World { subgraph, sink, .. } = &servers.world;
    subgraph.assert_latest("account", sink, "account");
    subgraph.assert_history("account", sink, "history");
    let topic = Kafka::shared().fold(&format!("{}.account", servers.pipeline()));
    for rows in [
        topic.into_values().collect(),
        servers.clickhouse.state("account"),
        servers.receiver.state(),
        Lake(&servers.lake().join("parquet")).state(),
        Lake(&servers.lake().join("csv")).csv_state(),
    ] {
        subgraph.assert_latest_rows("account", &rows);
    }
    servers.tap.on_file(&["verify"]).succeeds();
}

fn assert_deletes(servers: &Servers) {
    servers.tap.on_file(&["delete", "--yes"]).succeeds();
    for trace in [
        "pg_replication_slots",
        "pg_publication",
        "pg_event_trigger",
        "pg_namespace where nspname = 'graphtap'",
        "pg_class where relreplident = 'f'",
    ] {
        assert_eq!(servers.world.source.count(trace), 0, "{trace}");
    }
}
