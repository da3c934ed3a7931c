//! What `status`, readiness and exit codes say when something fails.

use crate::monitoring::Endpoints;
use crate::positions::unrelated_writes;
use crate::support::*;

const ACCOUNT: &[&str] = &["account"];

#[test]
fn a_sinks_fault_stops_only_that_sink() {
    let w = World::new();
    let second = w.postgres.database("second");
    let yaml = mirror(ACCOUNT, &[])
        + "  picky: {type: postgres, from: account, schema: public, table: account, secret_name: PICKY}\n";
    let tap = w.tap(&yaml).secret("PICKY", &second.url());
    let http = Endpoints::new();
    let listening = tap.clone().env("GRAPHTAP_LISTEN", &http.address);
    w.subgraph.random_blocks(3);
    let mut run = listening.run();
    run.catch_up(&second, &w.subgraph);

    let others_go_on = |mut run: Running, cause: &str| {
        run.until("readiness names the sink", || {
            let ready = http.get("/readyz");
            ready.starts_with("503")
                && ready.contains("stopped: sink `picky`")
                && ready.contains(cause)
        });
        w.subgraph.random_blocks(3);
        run.catch_up(&w.sink, &w.subgraph);
        run.until("status names it", || {
            let status = tap.on_file(&["status"]);
            status.code == Some(1)
                && status.stdout.contains("running")
                && status.stdout.contains(cause)
        });
        let sinks = tap.on_file(&["status", "--json"]).json()["sinks"].clone();
        assert_eq!(
            (&sinks[1]["sinks"][0], &sinks[1]["phase"]),
            (&"picky".into(), &"stopped".into())
        );
        run.terminate().fails(1, &[cause]);
    };
    second.run("alter table account add constraint no_b check (id <> 'b')");
    w.subgraph.block(&[set("account", "b")]);
    others_go_on(run, "no_b");
    others_go_on(
        listening
            .secret("PICKY", &w.postgres.db("gone").url())
            .run(),
        "gone",
    );

    second.run("alter table account drop constraint no_b");
    assert!(!tap.once().succeeds().stderr.contains("loading"));
    w.subgraph.assert_latest("account", &second, "account");
    tap.on_file(&["status"]).succeeds();
}

#[test]
fn status_of_a_pipeline_that_an_error_stopped_fails_with_the_remedy_and_the_true_lag() {
    let w = World::on(Postgres::start(), Layout::v2());
    w.subgraph.random_blocks(10);
    let tap = w.tap(&mirror(ACCOUNT, &[]));
    tap.once().succeeds();
    Imitation::deploy(&w.source, "demo").random_blocks(17);
    tap.once().fails(1, &["account.nickname"]);
    for name in ["pipeline.yaml", "pipeline"] {
        let status = tap.command(&["status", name]);
        status.fails(1, &["stopped"]).prints(&[
            "account.nickname",
            "help: pin deployment",
            "7 blocks",
        ]);
    }
    tap.clone()
        .secret("SINK", &w.postgres.db("gone").url())
        .once()
        .fails(1, &["gone"]);
    tap.on_file(&["status"])
        .fails(1, &[])
        .prints(&["gone", "7 blocks"]);
}

#[test]
fn a_load_that_progresses_ends_however_much_wal_is_written() {
    let w = World::new();
    w.subgraph.bulk("account", 3000);
    let tap = w
        .tap(&mirror(ACCOUNT, &[]))
        .chunk_rows(10)
        .arg("--max-retained-wal=256KiB");
    let proxy = Proxy::to(w.postgres.port);
    let mut run = tap.source(&w.source.url_via(&proxy)).run();
    run.until_logged("loading");
    for _ in 0..3 {
        proxy.stall();
        unrelated_writes(&w.source, 5000);
        std::thread::sleep(std::time::Duration::from_millis(2100));
        proxy.resume();
        std::thread::sleep(std::time::Duration::from_millis(100));
    }
    run.catch_up(&w.sink, &w.subgraph);
    assert_eq!(run.stderr().matches("loading").count(), 1);
    assert!(!run.stderr().contains("releasing"));
    w.assert_mirrored(ACCOUNT, &[]);
}

#[test]
fn a_failing_source_is_retried_and_the_sink_keeps_its_connection() {
    let w = World::new();
    w.subgraph.random_blocks(3);
    let mut run = w.tap(&mirror(ACCOUNT, &[])).run();
    run.catch_up(&w.sink, &w.subgraph);
    let graphtaps = |database| {
        format!(
            "pg_stat_activity where datname = '{database}' and application_name = 'graphtap' and backend_type = 'client backend'"
        )
    };
    // The look at the publication, which comes just before each commit, waits for this lock.
    let mut locker = w.source.client();
    run.until("the sink has one connection", || {
        w.sink.count(&graphtaps("sink")) == 1
    });
    let connection = w
        .sink
        .value(&format!("select pid from {}", graphtaps("sink")));
    let mut block = w.source.client();
    block
        .batch_execute(&format!(
            "begin; {}",
            w.subgraph.batch_sql(&[vec![set("account", "x")]])
        ))
        .unwrap();
    locker
        .batch_execute("begin; lock table graphtap.tapped")
        .unwrap();
    block.batch_execute("commit").unwrap();
    let waiting = format!("{} and wait_event_type = 'Lock'", graphtaps("source"));
    run.until("graphtap waits", || w.source.has(&waiting));
    w.source
        .run(&format!("select pg_terminate_backend(pid) from {waiting}"));
    locker.batch_execute("commit").unwrap();
    run.catch_up(&w.sink, &w.subgraph);
    assert!(!run.stderr().contains("sink `"));
    assert_eq!(
        w.sink
            .value(&format!("select pid from {}", graphtaps("sink"))),
        connection
    );
}
