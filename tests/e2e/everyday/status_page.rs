//! The page at `/` of `--listen`, in a browser.

use serde_json::json;

use crate::monitoring::Endpoints;
use crate::support::*;

const MARKUP: &str = "<img src=x onerror=document.body.id=1>";

fn exchange(second: &str) -> String {
    format!(
        "name: exchange
sources:
  accounts: {{type: subgraph_entity, name: account, subgraphs: [{{name: demo}}, {{name: '{second}'}}]}}
  pools: {{type: subgraph_entity, name: pool, subgraphs: [{{name: demo}}]}}
  transfers: {{type: subgraph_entity, name: transfer, subgraphs: [{{name: demo}}]}}
transforms:
  pool_history: {{sql: select * from pools, primary_key: vid}}
  large_transfers: {{sql: select * from transfers where amount > 1000, primary_key: id}}
sinks:
  balances: {{type: postgres, from: accounts, schema: public, table: account, secret_name: SINK}}
  history: {{type: postgres, from: pool_history, schema: public, table: pool, secret_name: SINK}}
  alerts: {{type: postgres, from: large_transfers, schema: public, table: large, secret_name: FAR}}
"
    )
}

#[track_caller]
fn until_shown(run: &mut Running, browser: &Browser, selector: &str, text: &str) {
    run.until(&format!("{selector} shows {text:?}"), || {
        browser.texts(selector).iter().any(|it| it.contains(text))
    });
}

#[test]
fn it_follows_a_pipeline_through_loading_health_and_failure() {
    // The picture in the docs has a name that is easier on the eye.
    let second = match std::env::var_os("GRAPHTAP_SCREENSHOTS") {
        Some(_) => "acme/base",
        None => MARKUP,
    };
    let w = World::new();
    Imitation::deploy(&w.source, second).random_blocks(3);
    w.subgraph.bulk("account", 20_000);
    let (far, proxy) = (w.postgres.database("far"), Proxy::to(w.postgres.port));
    let (http, browser) = (Endpoints::new(), Browser::start());
    let tap = w.tap(&exchange(second)).secret("FAR", &far.url_via(&proxy));
    let tap = tap.env("GRAPHTAP_LISTEN", &http.address);
    let mut run = tap.clone().chunk_rows(1).run();
    run.until("it listens", || http.get("/").starts_with("200"));
    browser.open(&format!("http://{}/", http.address));

    until_shown(&mut run, &browser, ".heading .badge", "loading");
    run.until("the bar moves", || {
        browser.evaluate("document.querySelector('progress')?.value > 0.01") == true
    });
    browser.screenshot("loading");
    for (kind, names) in [
        ("subgraph", &[second, "demo"][..]),
        ("source", &["accounts", "pools", "transfers"]),
        ("transform", &["pool_history", "large_transfers"]),
        ("sink", &["balances, history", "alerts"]),
    ] {
        assert_eq!(browser.texts(&format!(".node.{kind} .name")), names);
    }
    // Nine edges, of which one passes the transforms in two parts.
    run.until("it has edges", || browser.texts(".edges path").len() == 10);
    run.kill();
    eventually("the page says that it is stale", || {
        browser.evaluate("document.title") == "no answer · graphtap"
    });

    let mut run = tap.run();
    until_shown(&mut run, &browser, ".heading .badge", "healthy");
    let writer = w.subgraph.keep_writing();
    run.until("it shows a rate", || browser.texts("dd")[0] != "0");
    if second != MARKUP {
        std::thread::sleep(std::time::Duration::from_secs(60));
    }
    browser.screenshot("healthy");
    writer.stop();
    let head = w.subgraph.head().unwrap().to_string();
    run.until("it shows the block, the lag and the WAL", || {
        let (rows, figures) = (browser.texts("tbody tr"), browser.texts("dl").concat());
        let row = format!("{head}\t0 blocks");
        rows.iter().any(|it| it.replace(',', "").ends_with(&row))
            && figures.contains("Retained WAL")
    });

    proxy.refuse();
    w.sink.run(&format!(
        "alter table account add constraint {} check (name <> 'private-value')",
        ident(MARKUP)
    ));
    w.subgraph
        .block(&[set("account", "a").with("name", "private-value")]);
    until_shown(&mut run, &browser, ".problem.bad", MARKUP);
    until_shown(&mut run, &browser, ".problem.bad", "drop or loosen it");
    until_shown(&mut run, &browser, ".problem.warn", "sink alerts");
    assert_eq!(browser.texts(".heading .badge"), ["failing"]);
    assert_eq!(browser.texts(".sink .badge"), ["stopped", "blocked"]);
    browser.screenshot("failing");
    let traces = "[document.images.length, document.body.id]";
    assert_eq!(browser.evaluate(traces), json!([0, ""]));
    let served = http.get("/status.json");
    assert!(!served.contains("private-value") && !served.contains(":postgres@"));
    let ready = http.get("/readyz");
    assert!(ready.contains(MARKUP) && !ready.contains("private-value"));
    let elsewhere =
        "performance.getEntriesByType('resource').filter(it => !it.name.startsWith(origin))";
    assert_eq!(browser.evaluate(elsewhere), json!([]));
}

#[test]
fn it_folds_a_large_pipeline_and_names_a_broken_file() {
    let w = World::new();
    let (http, browser) = (Endpoints::new(), Browser::start());
    let tap = w.tap(&super::scale::large_pipeline(&w));
    let files = ["run", "pipeline.yaml", "missing.yaml", "--listen"];
    let mut run = tap.spawn(&[&files[..], &[&http.address]].concat());
    run.until("it listens", || http.get("/").starts_with("200"));
    browser.open(&format!("http://{}/", http.address));
    until_shown(&mut run, &browser, "summary", "21 streams up to date");
    browser.screenshot("large");
    assert_eq!(browser.texts("h2"), ["missing.yaml", "pipeline"]);
    assert_eq!(browser.texts(".heading .badge"), ["stopped", "healthy"]);
    assert_eq!(browser.texts(".node").len(), 21 + 21 + 1);
    let fits = "document.documentElement.scrollWidth <= innerWidth";
    assert_eq!(browser.evaluate(fits), true);
}
