//! Files that readers would get wrong.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::support::*;

const PARQUET: &str = "type: file, format: parquet, path: lake/STREAM";
const READ_TABLE: &str =
    "import pyarrow.parquet as pq; rows = pq.read_table('lake/account').to_pylist()";
const READ_DATASET: &str = "import pyarrow.dataset as ds
rows = ds.dataset('lake/account', partitioning='hive').to_table().to_pylist()";

#[test]
fn pyarrow_and_duckdb_read_the_layout_with_any_partition_column() {
    let w = World::new();
    write_awkward_values(&w.subgraph);
    let columns = [
        "_gs_chain",
        "text",
        "long",
        "big_int",
        "bytes",
        "time",
        "ints",
        "nothing",
    ];
    let sink = |column| {
        format!(
            "\n  by_{column}: {{from: all, type: file, format: parquet, path: lake/{column}, partition_columns: {column}}}"
        )
    };
    let tap = w.tap(&format!(
        "
sources:
  specimen: {{type: subgraph_entity, name: specimen, subgraphs: [{{name: demo}}]}}
transforms:
  all: {{sql: 'select *, nullif(1, 1) as nothing from specimen', primary_key: id}}
sinks:{}",
        String::from_iter(columns.map(sink))
    ));
    tap.once().succeeds();
    for column in columns {
        let folder = tap.dir().join("lake").join(column);
        let lake = Lake(&folder);
        for rows in [
            lake.state(),
            lake.pyarrow_state(),
            lake.pyarrow(READ_TABLE),
            lake.pyarrow(READ_DATASET),
        ] {
            w.subgraph.assert_latest_rows("specimen", &rows);
        }
    }
}

#[test]
fn a_folder_with_the_earlier_partition_names_keeps_them() {
    let w = World::new();
    let keys = format!("{PARQUET}, partition_columns: _gs_chain");
    let tap = w.tap(&pipeline_to(&keys, &["account"], &[]));
    let folder = tap.dir().join("lake/account");
    let lake = Lake(&folder);
    w.subgraph.random_blocks(5);
    tap.once().succeeds();
    fs::rename(
        folder.join("by_gs_chain=devnet"),
        folder.join("_gs_chain=devnet"),
    )
    .unwrap();
    w.subgraph.random_blocks(10);
    assert!(!tap.once().succeeds().stderr.contains("loading"));
    assert!(
        lake.files()
            .iter()
            .all(|name| name.starts_with("_gs_chain=devnet/"))
    );
    w.subgraph.assert_latest_rows("account", &lake.state());
    w.subgraph
        .assert_latest_rows("account", &lake.pyarrow_state());
    let all = READ_TABLE.replace("')", "', partitioning=None, ignore_prefixes=['_graphtap'])");
    assert!(lake.pyarrow(&all).len() > lake.state().len());
}

#[test]
fn the_documented_query_gives_the_original_of_every_text_in_csv() {
    let w = World::new();
    let long = "é\"\n".repeat(1 << 20);
    let texts = [
        "-887220", "+1", "=A1", "@x", " =x", "'", "''a", "\t", "\r", "\n=", "a\rb", "a\r\nb",
        "＝1", " a ", "#", &long,
    ];
    let specimen = |(id, text): (usize, &&str)| set("specimen", &id.to_string()).with("text", text);
    w.subgraph
        .block(&Vec::from_iter(texts.iter().enumerate().map(specimen)));
    let tap = w.tap(&pipeline_to(
        "type: file, format: csv, path: lake",
        &["specimen"],
        &[],
    ));
    tap.once().succeeds();
    let folder = tap.dir().join("lake");
    w.subgraph
        .assert_latest_rows("specimen", &Lake(&folder).csv_state());
    let file = fs::read_to_string(folder.join(&Lake(&folder).files()[0])).unwrap();
    for inert in [r#","'-887220","#, r#","'=A1","#, r#","' =x","#] {
        assert!(file.contains(inert), "{inert}");
    }
}

fn own_files(folder: &Path, part: &str) -> Vec<PathBuf> {
    let files = fs::read_dir(folder.join("_graphtap"))
        .unwrap()
        .map(|file| file.unwrap().path());
    let mut files = Vec::from_iter(
        files.filter(|path| path.file_name().unwrap().to_string_lossy().contains(part)),
    );
    files.sort();
    files
}

fn newest_file(folder: &Path) -> PathBuf {
    folder.join(Lake(folder).files().into_iter().max().unwrap())
}

#[test]
fn files_that_go_missing_are_made_good() {
    let w = World::new();
    let keys = "type: file, format: parquet, path: 'lake/{entity}', batch_flush_interval: 100ms";
    let tap = w.tap(&pipeline_to(keys, &["account"], &[]));
    let (folder, backup) = (tap.dir().join("lake/account"), tap.dir().join("backup"));
    let lake = Lake(&folder);
    let add = |id| {
        w.subgraph.block(&[set("account", id)]);
        tap.once().succeeds();
    };
    let assert_mended = |reloads: bool| {
        assert_eq!(tap.once().succeeds().stderr.contains("loading"), reloads);
        w.subgraph.assert_latest_rows("account", &lake.state());
    };
    add("a");
    add("b");
    fs::remove_file(newest_file(&folder)).unwrap();
    assert_mended(true);
    assert_mended(false);

    // The folder is restored from a backup, but the checkpoint, which is above it, is not.
    let copied = std::process::Command::new("cp")
        .arg("-r")
        .args([&folder, &backup])
        .status();
    assert!(copied.unwrap().success());
    add("c");
    fs::remove_dir_all(&folder).unwrap();
    fs::rename(&backup, &folder).unwrap();
    assert_mended(true);

    // Only a load's record hides a row that a reorg took unseen.
    add("forked");
    lose_slot(&w.source);
    w.subgraph.revert(1);
    assert_mended(true);
    fs::remove_file(own_files(&folder, "load-").last().unwrap()).unwrap();
    fs::remove_file(&own_files(&folder, ".token")[0]).unwrap();
    assert_mended(false);

    add("d");
    let (mut run, loads) = (tap.run(), own_files(&folder, "load-").len());
    run.until("it streams", || w.source.has("pg_stat_replication"));
    fs::remove_file(newest_file(&folder)).unwrap();
    run.until("it has reloaded", || {
        own_files(&folder, "load-").len() > loads
    });
    run.terminate().succeeds().logs(&["allow_deleted_files"]);
    assert_mended(false);

    tap.edit(&pipeline_to(
        &format!("{keys}, allow_deleted_files: true"),
        &["account"],
        &[],
    ));
    fs::remove_file(newest_file(&folder)).unwrap();
    assert!(!tap.once().succeeds().stderr.contains("loading"));
}

#[test]
fn a_lost_token_does_not_void_pruned_history() {
    let w = World::new();
    let tap = w.tap(&pipeline_to(PARQUET, &[], &["account"]));
    let folder = tap.dir().join("lake/account_history");
    let head = w.subgraph.random_blocks(15);
    tap.once().succeeds();
    w.subgraph.prune_by_delete(head - 2);
    w.subgraph.block(&[set("account", "new")]);
    tap.once().succeeds();
    fs::remove_file(&own_files(&folder, ".token")[0]).unwrap();
    fs::remove_file(newest_file(&folder)).unwrap();
    tap.once().succeeds().logs(&["files were deleted"]);
    w.subgraph
        .assert_history_rows("account", &Lake(&folder).history());
}

#[test]
fn another_writer_in_the_folder_cannot_double_a_row() {
    let w = World::new();
    w.subgraph.random_blocks(10);
    let yaml = pipeline_to("type: file, format: parquet, path: lake", &["account"], &[]);
    let inner = "  inner: {from: account, type: file, format: parquet, path: lake/inner}";
    let tap = w.tap(&format!("{yaml}{inner}"));
    let folder = tap.dir().join("lake");
    tap.once().succeeds();
    w.subgraph
        .assert_latest_rows("account", &Lake(&folder).state());

    let absolute = yaml.replace("path: lake", &format!("path: {}", folder.display()));
    for other in [
        format!("name: renamed\n{yaml}"),
        format!("{absolute}{inner}"),
    ] {
        tap.edit(&other);
        tap.validate()
            .fails(1, &["pipeline `pipeline`", "each row twice"]);
        tap.once()
            .fails(1, &["pipeline `pipeline`", "each row twice"]);
    }

    let other = Imitation::deploy(&w.source, "other");
    other.block(&[set("account", "other")]);
    tap.edit(&format!("name: other\n{}", yaml.replace("demo", "other")));
    tap.once().succeeds();
    let is_others = |row: &Value| row["id"] == "other";
    let (others, own): (Vec<_>, Vec<_>) = Lake(&folder).state().into_iter().partition(is_others);
    other.assert_latest_rows("account", &others);
    w.subgraph.assert_latest_rows("account", &own);
}

#[test]
fn a_file_that_is_deleted_from_s3_is_made_good() {
    let (w, s3) = (World::new(), S3::shared());
    let keys = "type: file, format: parquet, path: s3://lake/expiring, secret_name: S3, partition_columns: id";
    let tap = w
        .tap(&pipeline_to(keys, &["account"], &[]))
        .secret("S3", &s3.secret());
    w.subgraph
        .block(&[set("account", "a"), set("account", "b é/")]);
    tap.once().succeeds();
    assert!(!tap.once().succeeds().stderr.contains("loading"));
    s3.delete("expiring/by_id=a");
    tap.once().succeeds().logs(&["files were deleted"]);
    w.subgraph
        .assert_latest_rows("account", &Lake(s3.download("expiring").path()).state());
}

#[test]
fn s3_errors_are_sorted_by_their_code() {
    let w = World::new();
    w.subgraph.bulk("account", 1);
    let keys = "type: file, format: parquet, path: s3://lake/out, secret_name: S3";
    let tap = w.tap(&pipeline_to(keys, &["account"], &[]));
    let answering = |status, code: &str, more: &str| {
        let body = format!(
            "<Error><Code>{code}</Code><Message>NoSuchBucket hunter2</Message>{more}</Error>"
        );
        let s3 = Receiver::answering(move |_, _| (status, body.clone()));
        (tap.clone().secret("S3", &S3::secret_on(s3.port)), s3)
    };
    for (status, code, more, cause) in [
        (301, "PermanentRedirect", "", "the bucket's `region`"),
        (
            400,
            "AuthorizationHeaderMalformed",
            "<Region>eu-west-1</Region>",
            "eu-west-1",
        ),
        (
            400,
            "IllegalLocationConstraintException",
            "",
            "the bucket's `region`",
        ),
        (403, "AllAccessDisabled", "", "AllAccessDisabled"),
        (400, "KMS.DisabledException", "", "encryption key"),
        (501, "NotImplemented", "", "`endpoint`"),
    ] {
        let (tap, _s3) = answering(status, code, more);
        for output in [tap.validate(), tap.once()] {
            assert!(!output.fails(1, &[cause]).stderr.contains("hunter2"));
        }
    }
    for (status, code) in [
        (503, "SlowDown"),
        (403, "RequestTimeTooSkewed"),
        (400, "RequestTimeout"),
        (404, ""),
    ] {
        let (tap, _s3) = answering(status, code, "");
        let mut run = tap.run();
        run.until_logged("retrying");
        assert!(
            run.is_alive() && !run.stderr().contains("hunter2"),
            "{code}"
        );
    }
}

#[test]
fn an_unknown_parameter_in_a_secret_is_refused_by_name() {
    let (w, peer) = (World::new(), Receiver::accepting());
    w.subgraph.bulk("account", 1);
    let (file, webhook) = (
        "type: file, format: csv, path: s3://lake/out".to_owned(),
        format!("type: webhook, url: '{}'", peer.url()),
    );
    let url = format!("http://key:hunter2@127.0.0.1:{}", peer.port);
    let mut cases = vec![
        (&file, format!("{url}?ssl=true"), "`ssl`"),
        (
            &file,
            S3::secret_on(peer.port).replace("region", "regoin"),
            "`regoin`",
        ),
    ];
    if cfg!(feature = "webhook") {
        let auth = r#"{"secretKey": "A", "secretValue": "hunter2", "scheme": "Bearer"}"#;
        cases.push((&webhook, auth.into(), "`scheme`"));
    }
    for (keys, secret, name) in cases {
        let tap = w.tap(&pipeline_to(
            &format!("{keys}, secret_name: S"),
            &["account"],
            &[],
        ));
        let output = tap.secret("S", &secret).validate();
        assert!(!output.fails(1, &[name]).stderr.contains("hunter2"));
    }
    assert!(peer.calls().is_empty());
}
