//! The file sink, read by DuckDB with the documented queries.

use std::fs;

use crate::support::*;

const PARQUET: &str = "type: file, format: parquet, path: lake/STREAM";

#[test]
fn the_documented_query_equals_a_real_graph_node_on_disk_and_on_s3() {
    let s3 = S3::shared();
    let rolling = "type: file, format: parquet, batch_size: 2kB, batch_flush_interval: 100ms";
    let tap = Tap::new(&format!(
        "
sources:
  all: {{type: subgraph_entity, name: '*', subgraphs: [{{name: demo}}]}}
  pool: {{type: subgraph_entity, name: pool, subgraphs: [{{name: demo}}]}}
transforms:
  versions: {{sql: select * from pool, primary_key: vid}}
sinks:
  disk: {{from: all, path: 'lake/{{entity}}', {rolling}}}
  history: {{from: versions, path: history, {rolling}}}
  bucket: {{from: all, path: 's3://lake/real/{{entity}}', secret_name: S3, partition_columns: _gs_chain, {rolling}}}
"
    ));
    let tap = tap.secret("S3", &s3.secret());
    let lake = tap.dir().join("lake");
    through_reorgs_and_kills(
        &tap,
        || !Lake(&lake).files().is_empty(),
        |demo| {
            let bucket = s3.download("real");
            for table in ENTITIES {
                demo.assert_latest_rows(table, &Lake(&lake.join(table)).state());
                demo.assert_latest_rows(table, &Lake(&bucket.path().join(table)).state());
            }
            demo.assert_history_rows("pool", &Lake(&tap.dir().join("history")).history());
        },
    );
    assert!(
        Lake(&lake)
            .files()
            .iter()
            .all(|name| name.ends_with(".parquet"))
    );
}

#[test]
fn values_are_exact_and_stay_inert_in_cells_and_folder_names() {
    let w = World::new();
    write_awkward_values(&w.subgraph);
    let csv = "  csv: {type: file, from: specimen, format: csv, path: lake/csv}";
    let tap = w.tap(
        &(pipeline_to(
            &format!("{PARQUET}, partition_columns: 'text, big_int'"),
            &["specimen"],
            &[],
        ) + csv),
    );
    tap.once().succeeds();
    let (parquet, csv) = (tap.dir().join("lake/specimen"), tap.dir().join("lake/csv"));
    w.subgraph
        .assert_latest_rows("specimen", &Lake(&parquet).state());
    w.subgraph
        .assert_latest_rows("specimen", &Lake(&csv).csv_state());

    let files = Lake(&parquet).files();
    assert!(
        files
            .iter()
            .any(|name| name.starts_with("by_text=%2E%2E%2F%2E%2E%2Fup/by_big_int="))
    );
    assert!(files.iter().all(|name| name.split('/').count() == 3));
    let text = fs::read_to_string(csv.join(&Lake(&csv).files()[0])).unwrap();
    assert!(text.contains(r#","'=1+1","#));
}

#[test]
fn a_reload_voids_what_vanished_and_keeps_pruned_history() {
    let w = World::new();
    let tap = w.tap(&pipeline_to(
        &format!("{PARQUET}, partition_columns: tier"),
        &["account"],
        &["account"],
    ));
    let (latest, history) = (
        tap.dir().join("lake/account"),
        tap.dir().join("lake/account_history"),
    );
    through_a_reload(&w, &tap);
    w.subgraph
        .assert_latest_rows("account", &Lake(&latest).state());
    w.subgraph
        .assert_history_rows("account", &Lake(&history).history());

    // A pinned deployment is another feed, which replaces this one.
    let next = Imitation::deploy_with(&w.source, "other", Layout::v2());
    next.block(&[set("account", "new").with("nickname", "n")]);
    let pinned = format!("deployments: [{{id: {}}}]", next.id);
    tap.edit(
        &pipeline_to(PARQUET, &["account"], &[]).replace("subgraphs: [{name: demo}]", &pinned),
    );
    tap.once().succeeds();
    next.assert_latest_rows("account", &Lake(&latest).state());
}

#[test]
fn files_roll_by_time_and_a_deleted_folder_is_loaded_again() {
    let w = World::new();
    let tap = w.tap(&pipeline_to(
        &format!("{PARQUET}, batch_flush_interval: 1s"),
        &["account"],
        &[],
    ));
    let folder = tap.dir().join("lake/account");
    let lake = Lake(&folder);
    w.subgraph.bulk("account", 3);
    tap.once().succeeds();
    let mut run = tap.run();
    w.subgraph.bulk("account", 5);
    run.until("a second file appears", || lake.files().len() == 2);
    w.subgraph.assert_latest_rows("account", &lake.state());

    fs::rename(&folder, tap.dir().join("gone")).unwrap();
    run.until("it has reloaded", || lake.has_loaded());
    w.subgraph.assert_latest_rows("account", &lake.state());
}

#[test]
fn a_large_load_rolls_by_size_and_uploads_in_parts() {
    let (w, s3) = (World::new(), S3::shared());
    w.subgraph.bulk("pool", 25_000);
    let keys = "type: file, format: csv, path: s3://lake/large, secret_name: S3, batch_size: 6MB";
    let secret = format!("http://graphtap:graphtap-password@127.0.0.1:{}", s3.port);
    w.tap(&pipeline_to(keys, &["pool"], &[]))
        .secret("S3", &secret)
        .once()
        .succeeds();
    let copy = s3.download("large");
    let lake = Lake(copy.path());
    let sizes = Vec::from_iter(
        lake.files()
            .iter()
            .map(|name| copy.path().join(name).metadata().unwrap().len()),
    );
    assert!(
        sizes.len() > 1 && sizes.iter().any(|size| *size > 5 << 20),
        "{sizes:?}"
    );
    w.subgraph.assert_latest_rows("pool", &lake.csv_state());
}

#[test]
fn a_gs_path_is_written_with_an_hmac_key_and_never_with_awss_variables() {
    let (w, s3) = (World::new(), S3::shared());
    let keys = "type: file, format: parquet, path: gs://lake/google";
    let tap = w.tap(&pipeline_to(keys, &["account"], &[]));
    let tap = tap
        .env("AWS_ACCESS_KEY_ID", "graphtap")
        .env("AWS_SECRET_ACCESS_KEY", "graphtap-password")
        .env("AWS_ENDPOINT", &format!("http://127.0.0.1:{}", s3.port));
    tap.once().fails(1, &["no credentials for Google"]);

    tap.edit(&pipeline_to(
        &format!("{keys}, secret_name: GCS"),
        &["account"],
        &[],
    ));
    let key_file = r#"{"type": "service_account", "private_key": "hunter2"}"#;
    let refused = tap.clone().secret("GCS", key_file).once();
    assert!(
        !refused
            .fails(1, &["hmac create"])
            .stderr
            .contains("hunter2")
    );

    through_a_reload(&w, &tap.secret("GCS", &s3.secret()));
    let rows = Lake(s3.download("google").path()).state();
    w.subgraph.assert_latest_rows("account", &rows);
}

#[test]
fn a_path_that_cannot_be_written_is_named() {
    let (w, s3) = (World::new(), S3::shared());
    w.subgraph.bulk("account", 1);
    let tap = w.tap("").secret("S3", &s3.secret());
    let tap = tap.secret(
        "WRONG",
        &s3.secret().replace("graphtap-password", "hunter2"),
    );
    let tap = tap.secret("GARBLED", "hunter2");
    for (keys, cause) in [
        ("path: pipeline.yaml/out", "pipeline.yaml/out"),
        (
            "path: out, partition_columns: teir",
            "nearest names are `tier`",
        ),
        ("path: s3://missing/out, secret_name: S3", "NoSuchBucket"),
        (
            "path: s3://lake/out, secret_name: WRONG",
            "SignatureDoesNotMatch",
        ),
        (
            "path: s3://lake/out, secret_name: GARBLED",
            "the secret cannot be used",
        ),
    ] {
        tap.edit(&pipeline_to(
            &format!("type: file, format: csv, {keys}"),
            &["account"],
            &[],
        ));
        assert!(!tap.once().fails(1, &[cause]).stderr.contains("hunter2"));
        w.assert_untouched();
    }
}

#[test]
fn edits_to_the_paths_lose_nothing_and_reload_only_what_they_must() {
    let w = World::new();
    let tap = w.tap(&pipeline_to(PARQUET, &["account", "pool"], &[]));
    let folder = tap.dir().join("lake/pool");
    let lake = Lake(&folder);
    w.subgraph.bulk("pool", 3);
    tap.once().succeeds();
    tap.edit(&pipeline_to(PARQUET, &["pool"], &[]));
    tap.once().succeeds();
    assert_eq!(lake.files().len(), 1);

    // The same folder under another `path`, and back to one whose checkpoint is now stale.
    for path in ["'lake/{entity}'", "lake/pool"] {
        tap.edit(&pipeline_to(
            &format!("type: file, format: parquet, path: {path}"),
            &["pool"],
            &[],
        ));
        w.subgraph.bulk("pool", 3);
        tap.once().succeeds();
        w.subgraph.assert_latest_rows("pool", &lake.state());
    }
}

#[test]
fn the_example_runs() {
    let w = World::new();
    w.subgraph.random_blocks(10);
    let tap = w.tap(include_str!("../../config/file.yaml"));
    tap.once().succeeds();
    w.subgraph
        .assert_latest_rows("pool", &Lake(&tap.dir().join("lake/pool")).state());
}
