//! One table at a time, and several files at once.

use std::fs;

use crate::support::*;

fn on(tap: &Tap, command: &str, args: &[&str]) -> Output {
    tap.command(&[&[command, "pipeline.yaml"], args].concat())
}

#[test]
fn reload_and_verify_touch_only_their_targets() {
    let w = World::new();
    w.subgraph.bulk("pool", 5);
    w.subgraph.bulk("account", 5);
    let far = w.postgres.database("far");
    let yaml = mirror(&["account", "pool"], &[])
        + "  far: {type: postgres, from: account, schema: public, table: account, secret_name: FAR}\n";
    let tap = w.tap(&yaml).secret("FAR", &far.url());
    on(&tap, "reload", &[]).fails(1, &["has not run", "graphtap run"]);
    w.assert_untouched();
    tap.once().succeeds();
    on(&tap, "reload", &["public.acount"]).fails(2, &["`public.account`"]);
    on(&tap, "verify", &["fra"]).fails(2, &["`fra`"]);

    let tables = [(&w.sink, "account"), (&w.sink, "pool"), (&far, "account")];
    let damage = || tables.map(|(db, table)| db.run(&format!("update {table} set name = 'wrong'")));
    let wrong = || tables.map(|(db, table)| db.has(&format!("{table} where name = 'wrong'")));
    for running in [false, true] {
        let mut run = running.then(|| tap.run());
        if let Some(run) = &mut run {
            w.subgraph.block(&[]);
            run.catch_up(&far, &w.subgraph);
        }
        damage();
        on(&tap, "reload", &["public.pool"])
            .succeeds()
            .prints(&["Reloaded public.pool in the sink to_pool."]);
        assert_eq!(wrong(), [true, false, true]);
        on(&tap, "verify", &["to_pool"]).succeeds();

        // The same table in another database is another sink's.
        on(&tap, "reload", &["far"]).succeeds();
        assert_eq!(wrong(), [true, false, false]);
        on(&tap, "verify", &["public.account"])
            .fails(1, &["1 of 2 feeds"])
            .prints(&["account in to_account (account of demo): differs"]);

        damage();
        on(&tap, "verify", &["to_account", "--repair"]).succeeds();
        assert_eq!(wrong(), [false, true, true]);
        on(&tap, "reload", &[]).succeeds();
        w.assert_mirrored(&["account", "pool"], &[]);
        w.subgraph.assert_latest("account", &far, "account");

        if let Some(run) = run {
            tap.edit(&yaml.replace("table: pool", "table: pools"));
            on(&tap, "reload", &["to_pool"]).fails(1, &["another version of the file"]);
            run.terminate().succeeds();
        }
    }
}

#[test]
fn reload_fails_while_a_target_waits_for_its_subgraph() {
    let w = World::new();
    let tap = w.tap(&mirror(&["account"], &[]));
    tap.once().succeeds();
    on(&tap, "reload", &[]).fails(1, &["`to_account` is not reloaded yet"]);

    let mut run = tap.run();
    run.until_logged("to have a head");
    let mut reload = tap.spawn(&["reload", "pipeline.yaml"]);
    reload.until_logged("running pipeline: demo: waiting for deployment");
    reload.kill();
    run.terminate().succeeds();

    w.subgraph.block(&[set("account", "a")]);
    on(&tap, "reload", &[]).succeeds().prints(&["Reloaded"]);
    w.assert_mirrored(&["account"], &[]);
}

#[test]
fn validate_and_delete_take_several_files() {
    let w = World::on(Postgres::with(&["max_replication_slots=2"]), Layout::v1());
    w.subgraph.random_blocks(3);
    let tap = w.tap("");
    for entity in ["account", "pool", "transfer", "acount"] {
        let file = tap.dir().join(format!("{entity}.yaml"));
        fs::write(file, mirror(&[entity], &[])).unwrap();
    }
    let command = |line: &str| tap.command(&Vec::from_iter(line.split(' ')));
    let mixed = command("validate --json acount.yaml missing.yaml pool.yaml");
    mixed.fails(1, &["acount.yaml: ", "cannot read missing.yaml"]);
    let valid = mixed.json_lines().into_iter().map(|it| it["valid"] == true);
    assert_eq!(Vec::from_iter(valid), [false, false, true]);
    command("validate account.yaml pool.yaml transfer.yaml").fails(1, &["need 3"]);
    command("validate pool.yaml pool.yaml").fails(2, &["two files"]);
    command("validate account.yaml pool.yaml")
        .succeeds()
        .prints(&["account is valid", "pool is valid"]);

    command("run --once account.yaml pool.yaml").succeeds();
    command("delete --yes account.yaml pol").fails(2, &["`pool`"]);
    command("delete --yes --clean-sinks account.yaml pool").fails(2, &["its file"]);
    assert_eq!(w.source.count("pg_replication_slots"), 2);
    command("delete --yes account.yaml pool")
        .succeeds()
        .logs(&["--clean-sinks"]);
    assert!(!w.source.has("pg_replication_slots"));
    assert_eq!(w.sink.count("graphtap.progress"), 2);

    command("delete --clean-sinks account.yaml").succeeds();
    let left = w.sink.column("select pipeline from graphtap.progress");
    assert_eq!(left, ["pool"]);
    w.assert_mirrored(&["account", "pool"], &[]);

    // A namesake on another source may not remove this one's.
    std::fs::copy(tap.dir().join("pool.yaml"), tap.dir().join("pool.yml")).unwrap();
    tap.command(&["delete", "--yes", "pool.yaml", "pool.yml"])
        .fails(2, &["are both the pipeline `pool`"]);

    let other = w.postgres.database("other");
    Imitation::deploy(&other, "demo");
    let namesake = tap.clone().source(&other.url());
    namesake
        .command(&["delete", "--clean-sinks", "pool.yaml"])
        .fails(1, &["left as it is"]);
    assert!(w.sink.has("graphtap.progress"));

    w.subgraph.random_blocks(3);
    command("run --once account.yaml").succeeds();
    w.assert_mirrored(&["account"], &[]);
    assert_eq!(w.sink.count("graphtap.progress"), 2);
}

#[cfg(feature = "kafka")]
#[test]
fn delete_offers_to_remove_the_checkpoint_topic() {
    let a = crate::kafka::Accounts::new("");
    a.w.subgraph.bulk("account", 5);
    a.tap.once().succeeds();
    let has_checkpoints = || {
        let prefix = format!("graphtap.{}.checkpoint", a.topic);
        let topics = Kafka::shared().topics();
        topics.keys().any(|topic| topic.starts_with(&prefix))
    };
    assert!(has_checkpoints());
    let mut terminal = a.tap.on_terminal("delete pipeline.yaml");
    terminal.answer("keep their data", "y\r");
    terminal.answer("checkpoint topics", "y\r");
    terminal.expect("Removed the checkpoint topic");
    assert_eq!(terminal.exit_code(), Some(0));
    eventually("the topic is gone", || !has_checkpoints());
    assert!(a.is_exact());

    a.w.subgraph.random_blocks(10);
    a.tap.once().succeeds();
    assert!(a.is_exact());
}

#[cfg(feature = "kafka")]
#[test]
fn delete_leaves_the_checkpoint_topic_of_a_pipeline_with_a_numbered_name() {
    use crate::kafka::{Accounts, checkpoint_topics, pipeline};
    let a = Accounts::new("");
    let name = format!("{}.2", a.topic);
    let other = a.w.tap(&pipeline(&name, "account", &["demo"], ""));
    let other = other.secret("KAFKA", &Kafka::shared().secret());
    a.w.subgraph.bulk("account", 5);
    a.tap.once().succeeds();
    other.once().succeeds();
    let kept = checkpoint_topics(&name);
    assert_eq!(kept.len(), 1);

    let delete = ["delete", "--yes", "--clean-sinks"];
    a.tap.on_file(&delete).succeeds();
    eventually("only its own topic is gone", || {
        checkpoint_topics(&a.topic) == kept
    });
    other.on_file(&["verify"]).succeeds();
}

#[cfg(feature = "webhook")]
#[test]
fn a_reload_sends_a_webhook_its_rows_again_but_none_from_before_its_start() {
    let w = World::new();
    w.subgraph.block(&[set("account", "old")]);
    let (all, alerts) = (Receiver::accepting(), Receiver::accepting());
    let source = "type: subgraph_entity, name: account, subgraphs: [{name: demo}]";
    let tap = w.tap(&format!(
        "sources: {{every: {{{source}}}, new: {{{source}, start_at: latest}}}}
sinks:
  all: {{type: webhook, from: every, url: '{}'}}
  alerts: {{type: webhook, from: new, url: '{}'}}",
        all.url(),
        alerts.url()
    ));
    let sent = |to: &Receiver, id: &str| to.events().iter().filter(|it| it["id"] == id).count();
    tap.once().succeeds();
    let mut run = tap.run();
    w.subgraph.block(&[set("account", "new")]);
    run.until("the alert is sent", || sent(&alerts, "new") == 1);
    on(&tap, "reload", &["all"]).succeeds();
    assert_eq!((sent(&all, "old"), sent(&alerts, "new")), (2, 1));
    on(&tap, "reload", &["alerts"]).succeeds();
    assert_eq!((sent(&all, "old"), sent(&alerts, "old")), (2, 0));
}
