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
    let yaml = std::fs::read_to_string(servers.tap.file()).unwrap();
    let (rest, sinks) = yaml.rsplit_once("sinks:").unwrap();
    let sinks = sinks.lines().filter(|line| line.contains("*postgres"));
    servers.tap.edit(&format!(
        "{rest}sinks:\n{}",
        Vec::from_iter(sinks).join("\n")
    ));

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
