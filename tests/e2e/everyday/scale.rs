//! What is printed for 21 subgraphs and 91 tables.

use crate::support::*;

/// Seven subgraphs have five tables, and the others four. Each has a source and a sink.
pub fn large_pipeline(w: &World) -> String {
    let (mut sources, mut sinks) = (String::new(), String::new());
    for n in 0..21 {
        let (name, version) = (format!("dex/chain-{n}"), "version: 1.0.0");
        Imitation::deploy(&w.source, &name).random_blocks(1 + n % 3);
        for entity in &ENTITIES[..if n < 7 { 5 } else { 4 }] {
            sources += &format!(
                "\n  {entity}_{n}: {{type: subgraph_entity, name: {entity}, subgraphs: [{{name: {name}, {version}}}]}}"
            );
            sinks += &format!(
                "\n  {entity}_{n}: {{type: postgres, from: {entity}_{n}, schema: chain_{n}, table: {entity}, secret_name: SINK}}"
            );
        }
    }
    format!("sources:{sources}\nsinks:{sinks}\n")
}

#[track_caller]
fn assert_fits(text: &str, most_lines: usize) {
    println!("{text}");
    assert!(text.lines().count() <= most_lines);
    assert!(text.lines().all(|line| line.chars().count() <= 100));
}

#[test]
fn validate_status_and_the_log_stay_short_and_name_the_sink() {
    let w = World::new();
    let yaml = large_pipeline(&w);
    let tap = w.tap(&yaml);
    let fresh = tap.validate();
    fresh.succeeds().prints(&[
        "For the postgres sinks account_0, pool_0 and 89 more",
        "load from about",
        "and 83 more",
    ]);
    assert_fits(&fresh.stdout, 40);
    let steps = tap.on_file(&["validate", "--json"]).json()["steps"].take();
    assert_eq!(steps.as_array().unwrap().len(), 91);
    assert_eq!(steps[0]["sink"], "account_0");

    let mut run = tap.run();
    let status = || tap.on_file(&["status"]).stdout.clone();
    run.until("all stream alike", || {
        let status = status();
        let mut rows = status.lines().filter(|row| row.contains("streaming"));
        rows.any(|row| row.contains("and 20 more"))
    });
    assert_fits(&status(), 35);
    let all = tap.on_file(&["status", "--json"]).json()["sinks"].take();
    assert_eq!(all.as_array().unwrap().len(), 21);
    let log = run.terminate().stderr.clone();
    let loads = Vec::from_iter(log.lines().filter(|line| line.contains(": load")));
    assert_fits(&loads.join("\n"), 42);
    let deployment = &all[0]["deployment"].as_str().unwrap()[..8];
    let line = format!("dex/chain-0 {deployment} → account_0 +4: loaded 5 targets");
    assert!(log.contains(&line) && log.lines().count() < 50, "{log}");

    // The one that is edited stands out, and so does its namesake of another type.
    let edited = yaml.replace(
        "name: pool, subgraphs: [{name: dex/chain-3,",
        "filter: vid > 0, name: pool, subgraphs: [{name: dex/chain-3,",
    );
    tap.edit(&(edited + "  chain_3.pool: {type: blackhole, from: pool_3}\n"));
    let edited = tap.validate();
    assert_fits(&edited.stdout, 42);
    let (postgres, other) = edited.stdout.split_once("For the blackhole sink").unwrap();
    let reload = postgres.lines().find(|line| line.contains("reload"));
    assert!(reload.unwrap().ends_with(": chain_3.pool") && other.contains(": chain_3.pool"));
}
