//! `run --listen`, logs, and the files in docker/ and config/ that rely on them.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use regex::Regex;
use serde_json::Value;

use crate::support::*;

pub struct Endpoints {
    pub address: String,
    client: reqwest::blocking::Client,
}

impl Endpoints {
    pub fn new() -> Self {
        Self {
            address: format!("127.0.0.1:{}", free_port()),
            client: reqwest::blocking::Client::builder()
                .no_proxy()
                .build()
                .unwrap(),
        }
    }

    /// The status, then the body.
    pub fn get(&self, path: &str) -> String {
        match self
            .client
            .get(format!("http://{}{path}", self.address))
            .send()
        {
            Ok(reply) => format!("{} {}", reply.status().as_u16(), reply.text().unwrap()),
            Err(error) => error.to_string(),
        }
    }

    pub fn is_ready(&self) -> bool {
        self.get("/readyz") == "200 ok\n"
    }

    pub fn metric(&self, name: &str) -> Option<f64> {
        let metrics = self.get("/metrics");
        let line = metrics
            .lines()
            .find(|line| line.starts_with(&format!("{name}{{")))?;
        line.rsplit(' ').next()?.parse().ok()
    }
}

fn project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

#[test]
fn readiness_falls_with_the_sink_or_the_source_and_recovers() {
    let w = World::new();
    w.subgraph.random_blocks(5);
    let (source, sink) = (Proxy::to(w.postgres.port), Proxy::to(w.postgres.port));
    let tap = w
        .tap(&mirror(&["account"], &[]))
        .secret("SINK", &w.sink.url_via(&sink));
    let http = Endpoints::new();
    let mut run = tap.clone().source(&w.source.url_via(&source)).spawn(&[
        "run",
        "pipeline.yaml",
        "--listen",
        &http.address,
    ]);
    run.catch_up(&w.sink, &w.subgraph);

    type Fault = fn(&Proxy);
    let faults: [(_, Fault, String); 3] = [
        (&sink, Proxy::refuse, "sink `to_account`".into()),
        (&sink, Proxy::stall, "sink `to_account`".into()),
        (&source, Proxy::refuse, format!(":{}/source", source.port)),
    ];
    for (proxy, fault, culprit) in faults {
        let head = w.subgraph.head().map(f64::from);
        run.until("it is ready", || {
            http.is_ready() && http.metric("graphtap_block") == head
        });
        fault(proxy);
        run.until("readiness names the culprit", || {
            let answer = http.get("/readyz");
            answer.starts_with("503") && answer.contains(&culprit)
        });
        assert_eq!(http.get("/healthz"), "200 ok\n");
        w.subgraph.random_blocks(3);
        if culprit.starts_with("sink") {
            run.until("status names it too", || {
                let status = tap.on_file(&["status"]).stdout.clone();
                ["blocked", "3 blocks", &culprit]
                    .iter()
                    .all(|text| status.contains(text))
            });
        }
        proxy.resume();
        run.catch_up(&w.sink, &w.subgraph);
    }
    run.until("it is ready", || http.is_ready());
    assert!(http.metric("graphtap_retries_total") > Some(0.0));
    w.assert_mirrored(&["account"], &[]);

    // A standby must be ready, or a rolling update would never stop the old process.
    let other = Endpoints::new();
    let mut standby = tap.spawn(&["run", "pipeline.yaml", "--listen", &other.address]);
    standby.until("the standby is ready", || other.is_ready());
    assert_eq!(other.metric("graphtap_standby"), Some(1.0));
}

#[test]
fn of_two_sinks_only_the_one_that_is_down_is_named() {
    let w = World::new();
    w.subgraph.random_blocks(5);
    let (second, proxy) = (w.postgres.database("second"), Proxy::to(w.postgres.port));
    let yaml = mirror(&["account"], &[])
        + "  far: {type: postgres, from: account, schema: public, table: account, secret_name: FAR}\n";
    let (tap, http) = (
        w.tap(&yaml).secret("FAR", &second.url_via(&proxy)),
        Endpoints::new(),
    );
    let mut run = tap.spawn(&["run", "pipeline.yaml", "--listen", &http.address]);
    run.catch_up(&second, &w.subgraph);

    proxy.refuse();
    w.subgraph.random_blocks(3);
    run.catch_up(&w.sink, &w.subgraph);
    let blames_far =
        |text: &str| text.contains("sink `far`") && !text.contains("sink `to_account`");
    run.until("readiness names it", || blames_far(&http.get("/readyz")));
    run.until("status names it", || {
        blames_far(&tap.on_file(&["status"]).stdout)
    });

    proxy.resume();
    run.catch_up(&second, &w.subgraph);
    w.subgraph.assert_latest("account", &second, "account");
    run.until("it is ready", || http.is_ready());
}

#[test]
fn metrics_count_what_happened_and_include_all_that_alerts_and_the_dashboard_name() {
    let w = World::new();
    w.subgraph.bulk("account", 1000);
    let http = Endpoints::new();
    let tap = w.tap(&mirror(&["account"], &[])).chunk_rows(1);
    let mut run = tap.spawn(&["run", "pipeline.yaml", "--listen", &http.address]);
    let mut scraped = String::new();
    run.until("the load shows", || {
        scraped = http.get("/metrics");
        scraped.contains("graphtap_load_rows{")
    });
    run.kill();

    let tap = tap.chunk_rows(1000);
    let mut run = tap.spawn(&["run", "pipeline.yaml", "--listen", &http.address]);
    run.catch_up(&w.sink, &w.subgraph);
    run.until("it streams", || http.metric("graphtap_block") == Some(1.0));
    let loaded = http.metric("graphtap_changes_total").unwrap();
    w.subgraph
        .block(&[set("account", "a"), set("account", "b")]);
    run.catch_up(&w.sink, &w.subgraph);
    w.subgraph.revert(1);
    run.until("the counters have moved", || {
        http.metric("graphtap_changes_total") == Some(loaded + 4.0)
            && http.metric("graphtap_reverts_total") == Some(1.0)
            && http.metric("graphtap_lag_blocks") == Some(0.0)
            && http.metric("graphtap_retained_wal_bytes").is_some()
    });
    scraped += &http.get("/metrics");
    run.kill();

    let counts = "{counts: {sql: select count(*) as n from account, primary_key: n}}";
    tap.edit(
        &(mirror(&["account"], &[]).replace("{}", counts)
            + "  to_counts: {type: blackhole, from: counts}\n"),
    );
    let mut run = tap.spawn(&["run", "pipeline.yaml", "--listen", &http.address]);
    run.until("a query has its metrics", || {
        http.metric("graphtap_state_bytes").is_some()
    });
    scraped += &http.get("/metrics");

    let names = Regex::new(r"\bgraphtap_(?:[a-z]+_)*[a-z]+\b").unwrap();
    for file in [
        "config/alerts.yaml",
        "config/dashboard.json",
        "docs/operations.md",
    ] {
        let text = fs::read_to_string(project(file)).unwrap();
        assert!(names.is_match(&text));
        for name in names.find_iter(&text).map(|name| name.as_str()) {
            assert!(
                scraped.contains(&format!("\n{name}{{")),
                "{file} names {name}"
            );
        }
    }
}

#[test]
fn files_in_one_run_fail_independently_and_log_as_json() {
    let w = World::new();
    w.subgraph.random_blocks(3);
    let tap = w.tap(&mirror(&["account"], &[]));
    fs::write(tap.dir().join("broken.yaml"), "sinks: [").unwrap();
    fs::write(tap.dir().join("unknown.yaml"), mirror(&["pol"], &[])).unwrap();
    fs::write(tap.dir().join("later.yaml"), mirror(&["pool"], &[])).unwrap();
    let http = Endpoints::new();
    let files = [
        "run",
        "broken.yaml",
        "unknown.yaml",
        "later.yaml",
        "pipeline.yaml",
    ];
    let mut run = tap.spawn(
        &[
            &files[..],
            &["--log-format=json", "--listen", &http.address],
        ]
        .concat(),
    );
    run.until("two pipelines stream", || {
        w.sink
            .has("graphtap.progress having count(block_number) = 2")
    });

    w.sink.run("alter table pool add check (name <> 'refused')");
    w.subgraph
        .block(&[set("pool", "\\x01").with("name", "refused")]);
    run.until("the third has failed", || {
        http.get("/readyz").contains("later: stopped")
    });
    let head = w.subgraph.random_blocks(3);
    run.until("the fourth goes on", || {
        w.sink.has(&format!(
            "graphtap.progress where pipeline = 'pipeline' and block_number = {head}"
        ))
    });
    w.assert_mirrored(&["account"], &[]);
    let answer = http.get("/readyz");
    assert!(
        answer.contains("broken.yaml: stopped") && answer.contains("unknown: stopped"),
        "{answer}"
    );
    tap.command(&["status", "later"])
        .prints(&["stopped", "check constraint"]);

    let ended = run.terminate();
    assert_eq!(ended.code, Some(2));
    let lines = ended
        .stderr
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap());
    let failed = lines
        .filter(|line| line["level"] == "ERROR")
        .filter_map(|line| Some(line["span"]["pipeline"].as_str()?.to_owned()));
    assert_eq!(Vec::from_iter(failed), ["broken.yaml", "unknown", "later"]);
}

#[test]
fn the_container_files_and_alert_rules_pass_their_checkers() {
    install("checkers");
    let check = |tool: &str, args: &[&str]| {
        let output = Command::new(project(".tools").join(tool))
            .args(args)
            .current_dir(project("."))
            .envs(["SOURCE_PASSWORD", "SINK_PASSWORD", "ETHEREUM_RPC"].map(|name| (name, "x")))
            .output()
            .unwrap();
        assert!(output.status.success(), "{output:?}");
    };
    check(
        "compose/bin/docker-compose",
        &["-f", "docker/compose.yaml", "config", "--quiet"],
    );
    check(
        "kubernetes-validate/bin/kubernetes-validate",
        &["--strict", "docker/kubernetes.yaml"],
    );
    let promtool = "promtool/usr/bin/promtool";
    check(promtool, &["check", "rules", "config/alerts.yaml"]);

    // The dashboard's queries are checked as rules too.
    let dashboard = fs::read_to_string(project("config/dashboard.json")).unwrap();
    let dashboard: Value =
        serde_json::from_str(&dashboard.replace("$__rate_interval", "1m")).unwrap();
    let panels = dashboard["panels"].as_array().unwrap().iter();
    let rules = panels.map(|panel| serde_json::json!({"record": format!("panel{}", panel["id"]), "expr": panel["targets"][0]["expr"]}));
    let tap = Tap::new(
        &serde_json::json!({"groups": [{"name": "panels", "rules": Vec::from_iter(rules)}]})
            .to_string(),
    );
    check(promtool, &["check", "rules", tap.file().to_str().unwrap()]);

    tap.edit(&fs::read_to_string(project("docker/pipeline.yaml")).unwrap());
    tap.on_file(&["validate", "--offline"]).succeeds();
}
