//! What can go wrong with the state's folder, its disk and the memory.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::{Transform, assert_results, create_views, pipeline};
use crate::monitoring::Endpoints;
use crate::support::*;

const TIERS: &[Transform<'_>] = &[Transform {
    name: "tiers",
    key: "tier",
    sql: "SELECT tier, SUM(balance) AS total, COUNT(*) AS n FROM account GROUP BY tier",
}];

fn world() -> (World, Tap) {
    let w = World::new();
    w.subgraph.bulk("account", 2000);
    w.subgraph.random_blocks(5);
    create_views(&w.subgraph, &["account"]);
    let tap = w.tap(&pipeline(&["account"], TIERS));
    (w, tap)
}

fn save(w: &World) {
    let block = w.subgraph.head().unwrap();
    (w.subgraph).block(&[set("account", "a").with("balance", block)]);
}

fn files(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|it| it.unwrap().path());
    let within = |path: PathBuf| match path.is_dir() {
        true => files(&path),
        false => vec![path],
    };
    paths.flat_map(within).collect()
}

/// Each of these leaves alone the hole at the end of a journal.
fn truncate(file: &Path) {
    let bytes = fs::read(file).unwrap();
    fs::write(file, &bytes[..written(&bytes) / 2]).unwrap();
}

fn garble(file: &Path) {
    let mut bytes = fs::read(file).unwrap();
    let length = written(&bytes);
    bytes.truncate(length + 64);
    let middle = &mut bytes[length / 4..length - length / 4];
    middle.iter_mut().for_each(|byte| *byte ^= 0x55);
    fs::write(file, bytes).unwrap();
}

fn remove_file(file: &Path) {
    fs::remove_file(file).unwrap();
}

fn written(bytes: &[u8]) -> usize {
    let zeros = [0; 4096];
    let hole = bytes.chunks(zeros.len()).position(|page| page == zeros);
    hole.map_or(bytes.len(), |page| page * zeros.len())
}

#[test]
fn a_damaged_folder_is_built_again() {
    let (w, tap) = world();
    tap.once().succeeds();
    for damage in [truncate, garble, remove_file] {
        for kind in [r"\.jnl$", "/version$", "/current$", "/tables/", r"/v\d+$"] {
            let pattern = regex::Regex::new(kind).unwrap();
            let mut files = files(&tap.state_dir());
            files.retain(|file| pattern.is_match(file.to_str().unwrap()));
            assert!(!files.is_empty(), "there is no {kind}");
            files.iter().for_each(|file| damage(file));
            save(&w);
            tap.once().succeeds();
            assert_results(&w.source, &w.sink, TIERS);
        }
    }
}

#[test]
fn a_standby_with_another_folder_takes_over_and_hands_back() {
    let (w, first) = world();
    let elsewhere = first.dir().join("elsewhere");
    let second = (first.clone()).env("GRAPHTAP_STATE_DIR", elsewhere.to_str().unwrap());
    let mut run = first.run();
    run.catch_up(&w.sink, &w.subgraph);
    // The second time, the standby's folder is there, but behind.
    for tap in [&second, &first] {
        let mut standby = tap.run();
        standby.until_logged("waiting as a standby");
        save(&w);
        run.catch_up(&w.sink, &w.subgraph);
        run.kill();
        w.subgraph.revert(1);
        w.subgraph.random_blocks(3);
        standby.until_logged("building its state again");
        standby.catch_up(&w.sink, &w.subgraph);
        assert_results(&w.source, &w.sink, TIERS);
        run = standby;
    }
}

#[test]
fn a_full_disk_blocks_names_itself_and_recovers() {
    let ((w, tap), http) = (world(), Endpoints::new());
    // Past a limit on the size of files, writes fail as they do on a full disk.
    let command = "trap '' XFSZ; exec graphtap run pipeline.yaml --listen";
    let mut run = tap.spawn_shell(&format!("{command} {}", http.address));
    let pid = run.process.pid();
    let limit = |bytes: &str| {
        let arguments = [format!("--pid={pid}"), format!("--fsize={bytes}:")];
        let status = Command::new("prlimit").args(arguments).status();
        assert!(status.unwrap().success());
    };
    run.catch_up(&w.sink, &w.subgraph);
    save(&w);
    run.until("the metrics have the state", || {
        http.metric("graphtap_state_bytes") > Some(100_000.0)
            && http.metric("graphtap_query_changes_total") > Some(2000.0)
    });
    run.until("status has its size", || {
        tap.on_file(&["status"]).stdout.contains("B of state")
    });
    run.catch_up(&w.sink, &w.subgraph);

    limit("50000");
    save(&w);
    let folder = tap.state_dir();
    run.until("status names the folder", || {
        let status = tap.on_file(&["status"]).stdout.clone();
        let texts = ["blocked", folder.to_str().unwrap(), "cannot be written"];
        texts.iter().all(|text| status.contains(text))
    });
    assert!(!http.is_ready() && !w.subgraph.is_delivered_to(&w.sink));

    limit("unlimited");
    run.catch_up(&w.sink, &w.subgraph);
    assert_results(&w.source, &w.sink, TIERS);
    let output = run.terminate();
    assert!(!output.succeeds().stderr.contains("building its state"));
}

/// `GRAPHTAP_FAN_OUT` sets the rows.
#[test]
fn one_change_to_very_many_rows_takes_bounded_memory() {
    let rows: usize = std::env::var("GRAPHTAP_FAN_OUT").map_or(5000, |it| it.parse().unwrap());
    let w = World::new();
    // Enough in all that the changes spill to disk, and that the state has tables.
    let bytes = (15_000_000 / rows).max(200);
    let name = |letter: &str| set("account", "a").with("name", letter.repeat(bytes));
    w.subgraph.block(&[name("x")]);
    w.subgraph.bulk("transfer", rows);
    let transfers = w.subgraph.table("transfer");
    w.source
        .run(&format!("update {transfers} set \"from\" = 'a'"));
    let named = [Transform {
        name: "named",
        key: "id",
        sql: "SELECT t.id, a.name FROM transfer t JOIN account a ON a.id = t.`from`",
    }];
    let tap = w.tap(&pipeline(&["account", "transfer"], &named));
    let mut run = tap.run();
    run.catch_up(&w.sink, &w.subgraph);
    w.subgraph.block(&[name("y")]);
    run.catch_up(&w.sink, &w.subgraph);
    assert_eq!(w.sink.count("named where name like 'y%'"), rows);
    let peak = run.peak_data();
    println!("{rows} rows: {} MB", peak / 1_000_000);
    assert!(peak < 240_000_000, "it took {} MB", peak / 1_000_000);
    run.terminate().succeeds();

    // Only a state of this size has tables, whose damage shows when they are read.
    let mut tables = files(&tap.state_dir());
    tables.retain(|file| file.to_str().unwrap().contains("/tables/"));
    tables.retain(|file| file.metadata().unwrap().len() > 100_000);
    assert!(!tables.is_empty());
    tables.iter().for_each(|file| garble(file));
    w.subgraph.block(&[remove("account", "a")]);
    tap.once().succeeds().logs(&["building its state again"]);
    assert!(!w.sink.has("named"));
}

#[test]
fn the_scratch_folder_of_a_killed_command_is_removed_and_that_of_a_live_one_is_not() {
    let (w, tap) = world();
    tap.once().succeeds();
    let scratch = || {
        let paths = fs::read_dir(tap.state_dir()).unwrap();
        let names = paths.map(|it| it.unwrap().file_name().into_string().unwrap());
        names
            .filter(|name| name.starts_with("graphtap-scratch-"))
            .count()
    };
    let mut verify = (tap.clone().chunk_rows(1)).spawn(&["verify", "pipeline.yaml"]);
    verify.until("it has a folder", || {
        let files = files(&tap.state_dir());
        (files.iter()).any(|it| it.ends_with("state/version"))
    });
    verify.process.signal("STOP");
    tap.on_file(&["preview"]).succeeds();
    assert_eq!(scratch(), 1);

    verify.kill();
    tap.on_file(&["preview"]).succeeds();
    assert_eq!(scratch(), 0);
    save(&w);
    assert!(!tap.once().succeeds().stderr.contains("building its state"));
}

#[cfg(feature = "webhook")]
#[test]
fn a_snapshot_of_a_running_folder_is_built_again_if_a_webhook_has_got_more() {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

    let (w, is_held) = (World::new(), Arc::new(AtomicBool::new(false)));
    let (holds, was_called) = (is_held.clone(), Arc::new(AtomicBool::new(false)));
    let called = was_called.clone();
    let receiver = Receiver::answering(move |_, _| {
        called.store(true, SeqCst);
        eventually("the request is let go", || !holds.load(SeqCst));
        (200, String::new())
    });
    let other = Imitation::deploy(&w.source, "other");
    for subgraph in [&w.subgraph, &other] {
        subgraph.block(&[set("account", "a")]);
    }
    let tap = w.tap(&format!(
        "sources:
  ours: {{type: subgraph_entity, name: account, subgraphs: [{{name: demo}}]}}
  theirs: {{type: subgraph_entity, name: account, subgraphs: [{{name: other}}]}}
transforms:
  joined: {{primary_key: id, sql: 'SELECT a.id, a.balance FROM ours a JOIN theirs b ON a.id = b.id'}}
sinks:
  hook: {{type: webhook, from: joined, url: '{}'}}",
        receiver.url()
    ));
    tap.once().succeeds();
    let (state, snapshot) = (tap.state_dir(), tap.dir().join("snapshot"));
    let copy = |from: &Path, to: &Path| {
        let _ = fs::remove_dir_all(to);
        let status = Command::new("cp").arg("-R").args([from, to]).status();
        assert!(status.unwrap().success());
    };
    let token = || {
        w.source.value(
            "select checkpoint::jsonb #>> '{checkpoint,state_token}' from graphtap.positions
              where checkpoint like '%state_token%'",
        )
    };
    for restores in [false, true] {
        let (earlier, mut run) = (token(), tap.run());
        run.until("it has connected", || token() != earlier);
        copy(&state, &snapshot);
        is_held.store(true, SeqCst);
        was_called.store(false, SeqCst);
        w.subgraph
            .block(&[set("account", "a").with("balance", 100 + i32::from(restores))]);
        run.until("it posts", || was_called.load(SeqCst));
        run.kill();
        is_held.store(false, SeqCst);
        if restores {
            copy(&snapshot, &state);
        }
        let output = tap.once();
        let is_built = output.succeeds().stderr.contains("building its state");
        assert_eq!(is_built, restores);
    }
}
