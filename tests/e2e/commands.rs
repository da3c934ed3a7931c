//! `list`, `validate`, `status` and `delete`.

use std::fs;

use serde_json::{Value, json};

use crate::support::*;

/// All that graphtap may change in a source.
fn footprint(source: &Db) -> Vec<String> {
    source.column(
        "select format('slot %s', slot_name) from pg_replication_slots where database = current_database()
         union all select format('publication %s', pubname) from pg_publication
         union all select format('trigger %s', evtname) from pg_event_trigger
         union all select format('function %s', oid::regprocedure) from pg_proc where proname ~ '^(tap|untap|unpublish|guard)$'
         union all select format('schema %s %s', nspname, coalesce(nspacl, acldefault('n', nspowner)))
                     from pg_namespace where nspname ~ '^(sgd|subgraphs|graphtap|public)'
         union all select format('table %s %s %s', oid::regclass, relreplident, coalesce(relacl, acldefault('r', relowner)))
                     from pg_class where relkind = 'r' and relnamespace::regnamespace::text ~ '^(sgd|subgraphs|graphtap|public)'
         order by 1",
    )
}

#[track_caller]
fn report(tap: &Tap, args: &[&str]) -> Value {
    tap.command(&[args, &["--json"]].concat()).succeeds().json()
}

#[test]
fn list_shows_graph_nodes_account_of_each_subgraph() {
    let w = World::new();
    w.subgraph.bulk("pool", 30);
    w.subgraph.set_chain_head(8);
    let pending = Imitation::deploy_pending(&w.source, "demo", Layout::v2());
    let far = w.postgres.database("far");
    Imitation::deploy_in_shard(&w.source, ("far", &far), "elsewhere", Layout::v1());
    let tap = w.tap("");

    let listed = tap.command(&["list"]);
    listed
        .succeeds()
        .prints(&["demo (pending)", &pending.id, "elsewhere"])
        .logs(&["--graph-node-config"]);
    let indexing = |index: usize| report(&tap, &["list"])["subgraphs"][index]["indexing"].take();
    assert_eq!(
        (&indexing(0)["head"], &indexing(0)["chain_head"]),
        (&json!(1), &json!(8))
    );

    let (current, next) = (w.subgraph.number, pending.number);
    for (sql, state) in [
        (
            format!("update subgraphs.deployment set synced_at = now() where id = {current}"),
            "synced",
        ),
        (
            format!(
                "update subgraphs.subgraph_deployment_assignment set paused_at = now() where id = {current}"
            ),
            "paused",
        ),
        (
            format!("delete from subgraphs.subgraph_deployment_assignment where id = {current}"),
            "unassigned",
        ),
    ] {
        w.source.run(&sql);
        assert_eq!(indexing(0)["state"], state);
    }
    w.source.run(&format!(
        "insert into subgraphs.copy_state values ({current}, {next}, '', 1);
         insert into subgraphs.copy_table_state (entity_type, dst, next_vid, target_vid, batch_size, finished_at)
         values ('Pool', {next}, 1, 1, 1, now()), ('Account', {next}, 0, 1, 1, null); analyze sgd1.pool"
    ));
    tap.command(&["list"]).prints(&["copying (1 of 2 tables)"]);

    let layout = tap.command(&["list", "demo"]);
    layout.succeeds().prints(&[
        "Pool (table pool): mutable, about 30 rows",
        "TickStats_hour",
        "[BigInt]",
    ]);
    assert_eq!(
        report(&tap, &["list", &pending.id])["entities"][1]["entity"],
        "Badge"
    );
}

#[test]
fn validate_reports_every_problem_at_once_and_changes_nothing() {
    let w = World::on(
        Postgres::with(&["wal_level=replica", "max_slot_wal_keep_size=-1"]),
        Layout::v1(),
    );
    let yaml = mirror(&["acount", "pol"], &[])
        + "  other: {type: postgres, from: pol, schema: s, table: t, secret_name: UNSET}\n";
    let (tap, before) = (w.tap(&yaml), footprint(&w.source));

    let problems = ["`UNSET`", "`acount`", "`pol`", "wal_level"];
    tap.validate()
        .fails(1, &problems)
        .prints(&["max_slot_wal_keep_size", "free replication slots"]);
    let verdict = tap.on_file(&["validate", "--json"]).json();
    assert_eq!(verdict["valid"], false);
    assert_eq!(
        verdict["problems"].as_array().unwrap().len(),
        problems.len()
    );
    assert_eq!(footprint(&w.source), before);

    Tap::new(&yaml)
        .on_file(&["validate", "--offline"])
        .succeeds();
    Tap::new("sinks: [")
        .on_file(&["validate", "--offline"])
        .fails(2, &["pipeline.yaml:1"]);
}

#[test]
fn validate_says_what_run_would_do() {
    let w = World::new();
    let other = Imitation::deploy(&w.source, "other");
    other.random_blocks(3);
    w.subgraph.random_blocks(3);
    let both = "subgraphs: [{name: demo}, {name: other}]";
    let tap = w.tap(&mirror_of(both, &["account", "pool"], &[]));
    let steps = || {
        let step = |step: &Value| {
            ["action", "target", "subgraph"]
                .map(|key| step[key].as_str().unwrap())
                .join(" ")
        };
        Vec::from_iter(
            report(&tap, &["validate", "pipeline.yaml"])["steps"]
                .as_array()
                .unwrap()
                .iter()
                .map(step),
        )
    };
    assert_eq!(steps()[0], "load public.account demo");
    w.assert_untouched();
    tap.once().succeeds();
    tap.validate().prints(&["resume after block 3", &other.id]);

    tap.edit(&mirror_of(
        "subgraphs: [{name: demo}], filter: 'vid > 0'",
        &["account", "tick"],
        &[],
    ));
    assert_eq!(
        steps(),
        [
            "reload public.account demo",
            "remove public.account other",
            "leave public.pool demo",
            "leave public.pool other",
            "load public.tick demo",
        ]
    );
}

#[test]
fn status_tells_the_two_lags_apart_whether_or_not_run_is_up() {
    let w = World::new();
    w.subgraph.random_blocks(5);
    w.subgraph.set_chain_head(100);
    let tap = w.tap(&mirror(&["account"], &[]));
    // It needs no sink's secret.
    let status = || {
        report(
            &tap.clone().without_env("SINK"),
            &["status", "pipeline.yaml"],
        )
    };
    assert_eq!(status()["state"], "never run");

    let mut run = tap.run();
    let mut watch = tap.spawn(&["status", "pipeline.yaml", "--watch"]);
    watch.until_printed("streaming");
    let writer = w.subgraph.keep_writing();
    run.until("it shows a rate", || {
        status()["sinks"][0]["changes_per_second"].as_f64() > Some(0.0)
    });
    writer.stop();
    run.catch_up(&w.sink, &w.subgraph);
    run.terminate().succeeds();
    watch.until_printed("stopped");

    let delivered = w.subgraph.head().unwrap();
    w.subgraph.set_chain_head(w.subgraph.random_blocks(4) + 70);
    let down = status();
    assert_eq!(
        (&down["state"], &down["sinks"][0]["block"]),
        (&json!("stopped"), &json!(delivered))
    );
    assert_eq!(down["sinks"][0]["lag_blocks"], 4);
    assert_eq!(down["subgraphs"][0]["blocks_behind_chain"], 70);
    assert!(down["shards"]["primary"]["retained_wal_bytes"].as_i64() > Some(0));
    tap.command(&["status", "pipeline"])
        .succeeds()
        .prints(&["4 blocks", "70 blocks"]);
    tap.command(&["status", "pipline"])
        .fails(2, &["`pipeline`"]);
}

#[test]
fn delete_leaves_the_source_as_it_was_once_no_pipeline_needs_it() {
    let w = World::new();
    w.subgraph.random_blocks(10);
    let before = footprint(&w.source);
    let first = w.tap(&mirror(&["account", "pool"], &[]));
    let archive = w.postgres.database("archive");
    let second = w
        .tap(&format!("name: second\n{}", mirror(&[], &["account"])))
        .secret("SINK", &archive.url());
    first.once().succeeds();
    let mut run = second.run();
    run.catch_up(&archive, &w.subgraph);
    w.subgraph.prune_by_rebuild(5);

    second
        .on_file(&["delete", "--yes"])
        .fails(1, &["is running"]);
    first.on_file(&["delete"]).fails(2, &["--yes"]);
    let mut terminal = first.on_terminal("delete pipeline.yaml");
    terminal.answer("keep their data", "y\r");
    terminal.answer("progress rows", "n\r");
    assert_eq!(terminal.exit_code(), Some(0));
    let whole_rows = "pg_class where relreplident = 'f' and relnamespace = 'sgd1'::regnamespace";
    assert_eq!(
        w.source
            .column(&format!("select relname from {whole_rows}")),
        ["account"]
    );
    w.subgraph.random_blocks(5);
    run.catch_up(&archive, &w.subgraph);
    w.subgraph
        .assert_history("account", &archive, "account_history");

    // An abandoned pipeline is found and deleted without its file.
    run.kill();
    fs::remove_file(second.file()).unwrap();
    eventually("it shows as stopped", || {
        report(&second, &["list"])["pipelines"][0]["running"] == false
    });
    second.command(&["delete", "second", "--yes"]).succeeds();
    assert_eq!(footprint(&w.source), before);
    assert!(w.sink.has("account") && archive.has("account_history"));

    first
        .on_file(&["delete", "--yes"])
        .succeeds()
        .prints(&["nothing"]);
    first.once().succeeds();
    w.assert_mirrored(&["account", "pool"], &[]);
}

#[test]
fn delete_reaches_every_shard_or_changes_nothing() {
    let w = World::new();
    let far = w.postgres.database("far");
    Imitation::deploy_in_shard(&w.source, ("far", &far), "elsewhere", Layout::v1())
        .random_blocks(3);
    let before = [footprint(&w.source), footprint(&far)];
    let primary_only = w.tap(&mirror_of("subgraphs: [{name: elsewhere}]", &["pool"], &[]));
    let config = format!(
        "store.primary.connection = '{}'\nstore.far.connection = '{}'",
        w.source.url(),
        far.url()
    );
    fs::write(primary_only.dir().join("node.toml"), config).unwrap();
    let tap = primary_only.clone().arg("--graph-node-config=node.toml");
    tap.once().succeeds();
    assert!(report(&tap, &["status", "pipeline"])["shards"]["far"]["retained_wal_bytes"].is_i64());

    primary_only
        .on_file(&["delete", "--yes"])
        .fails(1, &["`far`", "--graph-node-config"]);
    tap.on_file(&["delete", "--yes"]).succeeds();
    assert_eq!([footprint(&w.source), footprint(&far)], before);
}

#[test]
fn delete_spares_a_sink_that_shares_the_sources_database() {
    let w = World::new();
    w.subgraph.random_blocks(3);
    let tap = w
        .tap(&mirror(&["account"], &[]).replace("public", "mirror"))
        .secret("SINK", &w.source.url());
    tap.once().succeeds();
    tap.on_file(&["delete", "--yes"]).succeeds();
    assert!(w.source.has("graphtap.progress") && !w.source.has("pg_event_trigger"));
}

#[test]
fn the_least_privileged_role_can_use_every_command() {
    let w = World::new();
    w.postgres.role("graph", "");
    w.postgres.role("tap", "replication");
    w.subgraph.give_to("graph");
    w.subgraph.random_blocks(10);
    let tap = w
        .tap(&mirror(&["account"], &["pool"]))
        .source(&w.source.url_as("tap"));
    let before = footprint(&w.source);
    tap.validate().fails(1, &["--print-sql"]);
    w.source
        .run(&tap.on_file(&["validate", "--print-sql"]).succeeds().stdout);
    tap.validate().succeeds();

    let mut run = tap.run();
    run.catch_up(&w.sink, &w.subgraph);
    w.subgraph.prune_by_rebuild(5);
    w.subgraph.random_blocks(10);
    run.catch_up(&w.sink, &w.subgraph);
    w.assert_mirrored(&["account"], &["pool"]);
    for command in [
        "list",
        "list demo",
        "status pipeline",
        "create x --subgraph demo --sink print",
    ] {
        assert_eq!(
            tap.command(&Vec::from_iter(command.split(' ')))
                .succeeds()
                .stderr,
            ""
        );
    }
    assert!(!run.terminate().stderr.contains("reloading"));

    let deleted = tap.on_file(&["delete", "--yes"]);
    w.source
        .run(deleted.succeeds().stdout.split_once("run:").unwrap().1);
    w.source.run("drop owned by tap");
    assert_eq!(footprint(&w.source), before);
}

#[test]
fn no_command_shows_a_secret() {
    let w = World::on(Postgres::with_tls(), Layout::v1());
    w.postgres.role("keeper", "superuser");
    w.subgraph.random_blocks(3);
    let (source, sink) = (w.source.url_as("keeper"), w.sink.url_as("keeper"));
    let wrong = |url: &str| url.replace("-password", "-password-wrong");
    let mangled = |url: &str| url.replace("-password", "-password/");
    let mut outputs = Vec::new();
    for (source, sink) in [
        (source.clone(), sink.clone()),
        (wrong(&source), sink.clone()),
        (mangled(&source), sink.clone()),
        (source.clone(), wrong(&sink)),
        (source.clone(), mangled(&sink)),
    ] {
        let tap = w
            .tap(&mirror(&["account"], &[]))
            .source(&source)
            .secret("SINK", &sink)
            .arg("--verbose");
        for command in [
            "run --help",
            "run --once pipeline.yaml",
            "run --once pipeline.yaml --log-format json",
            "validate pipeline.yaml --json",
            "validate pipeline.yaml --print-sql",
            "status pipeline.yaml --json",
            "list",
            // A URL where it does not belong.
            &format!("list {source}"),
            &format!("list demo {source}"),
            &format!("run --once pipeline.yaml {source}"),
            &format!("validate {source} --json"),
            &format!("create x --subgraph demo --sink postgres --secret {sink}"),
        ] {
            let output = tap.command(&Vec::from_iter(command.split(' ')));
            outputs.push(
                format!("{command}: {}{}", output.stdout, output.stderr).split_off(command.len()),
            );
        }
    }
    outputs.extend(w.source.column("select p::text from graphtap.pipelines p"));
    assert!(outputs.concat().contains("password authentication failed"));
    for output in outputs {
        assert!(!output.contains("keeper-password"), "{output}");
    }
}

#[test]
fn a_schema_and_completions_need_no_source() {
    let tap = Tap::new("");
    assert!(tap.command(&["schema"]).succeeds().json()["$schema"].is_string());
    for shell in ["bash", "zsh", "fish"] {
        tap.command(&["completions", shell])
            .succeeds()
            .prints(&["print-sql"]);
    }
}
