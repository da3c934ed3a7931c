use std::path::Path;

use super::*;
use crate::model::ErrorKind;

const ID: &str = "Qm11111111111111111111111111111111111111111111";
const SOURCES: &str = "\
sources:
  pools:
    type: subgraph_entity
    name: Pool
    subgraphs:
      - name: dex
";

fn plan(text: &str) -> Plan {
    super::parse(text, Path::new("dir/p.yaml")).unwrap_or_else(|error| panic!("{error}"))
}

fn error(text: &str) -> String {
    let error = super::parse(text, Path::new("p.yaml")).unwrap_err();
    assert_eq!(error.kind, ErrorKind::Invalid);
    error.to_string()
}

/// A file whose one sink has these lines, from line 10 on.
fn with_sink(lines: &str) -> String {
    let lines = lines.replace('\n', "\n    ");
    format!("{SOURCES}sinks:\n  out:\n    from: pools\n    {lines}\n")
}

#[track_caller]
fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "`{part}` is not in:\n{text}");
}

#[test]
fn both_dialects_give_one_plan() {
    let old = plan(&format!(
        "
name: p
resourceSize: s
definition:
  sources:
    - type: subgraphEntity
      description: anything
      referenceName: pools
      deployments: [{{id: {ID}}}]
      entity: {{name: pool}}
      startAt: latest
      inOrder: true
      filter: fee > 0
  transforms:
    - {{referenceName: history, type: sql, sql: select * from pools, primaryKey: 'vid, id'}}
  sinks:
    - type: postgres
      sourceStreamName: history
      secretName: DB
      schema: s
      table: t
      sinkBufferMaxRows: 500
      sinkBufferInterval: 1s
      schemaOverride: {{someColumn: jsonb}}
"
    ));
    let new = plan(&format!(
        "
apiVersion: 3
sources:
  pools:
    type: subgraph_entity
    name: pool
    subgraphs: [{{name: dex, version: {ID}}}]
    start_at: latest
    filter: fee > 0
transforms:
  history: {{sql: select * from pools, primary_key: [vid, id]}}
sinks:
  postgres_history:
    type: postgres
    from: history
    secret_name: DB
    schema: s
    table: t
    batch_size: 500
    batch_flush_interval: 1s
    schema_override: {{someColumn: jsonb}}
"
    ));
    assert_eq!(old, new);
    assert_eq!(
        new.sources[0].subgraphs,
        [SubgraphRef::Deployment(ID.into())]
    );
    assert_eq!(new.transforms[0].primary_key, ["vid", "id"]);
    assert!(new.sources[0].start_at_latest);
}

#[test]
fn a_namespace_names_the_stream() {
    let plan = plan(&format!(
        "sources: [{{type: subgraphEntity, namespace: dex, deployments: [{{id: {ID}}}], entity: {{name: pool}}}}]
sinks: [{{type: print, sourceStreamName: dex.pool}}, {{type: print, sourceStreamName: dex.pool}}]"
    ));
    assert_eq!(plan.sources[0].name, "dex.pool");
    assert_ne!(plan.sinks[0].name, plan.sinks[1].name);
}

#[test]
fn a_file_as_editors_save_it_reads_like_a_clean_one() {
    let clean =
        with_sink("type: kafka\nsecret_name: K\ntopic: t\ntopic_partitions: 3\nupsert_mode: false");
    let saved =
        with_sink("<<: *kafka # é\ntopic: *topic\ntopic_partitions: \"3\"\nupsert_mode: 'False'");
    let anchors = "x-kafka: &kafka {type: kafka, secret_name: K, topic: &topic t}\ntransforms:\n";
    let saved = format!("\u{feff}---\n{anchors}{saved}").replace('\n', "\r\n");
    assert_eq!(plan(&saved), plan(&clean));
}

#[test]
fn what_looks_like_a_number_stays_as_typed() {
    let text = with_sink(
        "type: webhook\nurl: http://h/é\nheaders: {A: &a 0x10, B: 1.10, C: no, D: *a, 7: 1e999}",
    );
    let plan = plan(&text.replace("name: dex", "{name: dex, version: 1.10}"));
    assert_has(&plan.notes[0], "`version: 1.10` has no effect");
    let headers = r#"{"7": "1e999", "A": "0x10", "B": "1.10", "C": "no", "D": "0x10"}"#;
    assert_has(&format!("{:?}", plan.sinks[0].options), headers);
}

#[test]
fn every_problem_has_its_place_and_remedy() {
    let text = format!(
        "{SOURCES}sinks:\n  a:\n    type: print\n    from: pool\n  b:\n    type: kafka\n    topik: t\n"
    );
    assert_eq!(
        error(&text),
        "\
p.yaml:10:11: unknown stream `pool`
   10 |     from: pool
      |           ^
  help: the nearest names are `pools`
p.yaml:13:5: unknown key `topik`
   13 |     topik: …
      |     ^
  help: the nearest names are `topic`"
    );
}

#[test]
fn bad_sinks_are_refused_by_name() {
    for (lines, message) in [
        (
            "type: rockset",
            "10:11: graphtap does not support `rockset`",
        ),
        ("type: postgress", "unknown value `postgress`"),
        ("table: t", "8:3: the key `type` is missing"),
        (
            "type: postgres\nsecret_name: S\ntable: t",
            "8:3: the key `schema` is missing",
        ),
        (
            "type: postgres\ntable: {entity}",
            "quote a value that starts with `{`",
        ),
        (
            "type: postgres\nbatch_size: 0",
            "11:17: expected a number above 0",
        ),
        ("type: postgres\nbatch_size: -1", "expected a whole number"),
        (
            "type: kafka\ntopic: t\ndata_format: avro\nenvelope: debezium",
            "`envelope` is only for JSON",
        ),
        (
            "type: kafka\nupsert_mode: maybe",
            "expected `true` or `false`",
        ),
        (
            "type: clickHouse\nsecretName: S\ntable: t\nappendOnlyMode: false",
            "append_only_mode: false",
        ),
        (
            "type: webhook\nurl: http://h\npayload_version: 2",
            "payload_version",
        ),
        ("type: webhook", "the key `url` is missing"),
        (
            "type: webhook\nurl: http://h\nurl_secret_name: U",
            "the URL is given twice",
        ),
        (
            "type: webhook\nurl: http://h\nenvelope: debezium\nbody_column: b",
            "both choose the body's form",
        ),
        ("type: print\nops: []", "`ops` is empty"),
        (
            "type: print\nops: [create]",
            "use one of `insert`, `update`, `delete`",
        ),
        ("type: file\nformat: csv\npath: az://b", "`path` must be"),
        ("type: file\nformat: csv\npath: ' '", "`path` is empty"),
        (
            "type: file\nformat: csv\npath: p\nbatch_size: big",
            "expected a file size",
        ),
        (
            "type: print\nsourceStreamName: pools",
            "`from` is given twice",
        ),
        ("type: print\nfrom: pools", "p.yaml:11:5: invalid YAML"),
    ] {
        assert_has(&error(&with_sink(lines)), message);
    }
}

#[test]
fn goldskys_other_keys_are_accepted_or_have_an_alternative() {
    const FILE: &str = "type: file\nformat: csv\npath: p";
    for lines in [
        &format!(
            "{FILE}\nautoCompaction: true\nshuffle_by_partition: true\nrolling_policy_check_interval: 1min"
        ),
        "type: kafka\ntopic: t\nsecret_name: S\nmessage_max_bytes: 1000000\nbatch_size: 10000\nbatch_flush_interval: 100",
    ] {
        super::parse(&with_sink(lines), "p.yaml".as_ref()).unwrap();
    }
    for (lines, alternative) in [
        ("type: dynamodb", "the nearest is `sqs`"),
        ("type: eventbridge_partner", "the nearest is `sqs`"),
        ("type: goldskyClickhouse", "the nearest is `clickhouse`"),
        ("type: pubsub", "the nearest is `kafka`"),
        ("type: rockset", "the nearest is `clickhouse`"),
        ("type: clickhouse\ntable: t\ndatabase: d", "`databaseName`"),
        (&format!("{FILE}\ndedupTTLMinutes: 5"), "each key's last"),
        (&format!("{FILE}\nlww_column: vid"), "each key's last"),
    ] {
        let error = error(&with_sink(lines));
        assert_has(&error, "does not support");
        assert_has(&error, alternative);
    }
}

#[test]
fn bad_streams_are_refused_by_name() {
    let good = with_sink("type: file\nformat: csv\npath: out");
    for (from, to, message) in [
        ("subgraph_entity", "dataset", "does not support `dataset`"),
        (
            "Pool",
            "Pool\n    start_at: 1700000000",
            "`start_at` must be",
        ),
        ("Pool", "'*'", "`path` must contain `{entity}`"),
        ("Pool", "*", "quote a value that starts with `*`"),
        (
            "- name: dex",
            "- name: dex\n      - name: dex",
            "lists `dex` twice",
        ),
        (
            "- name: dex",
            "[{name: a, version: 1}, {name: a, version: 2}]",
            "as version `1` and as `2`",
        ),
        ("- name: dex", "[]", "names no subgraph"),
        (
            "sinks:",
            "transforms: {t: {url: u, type: handler}}\nsinks:",
            "the key `from` is missing",
        ),
        (
            "sinks:",
            "transforms: {pools: {}}\nsinks:",
            "two streams are named `pools`",
        ),
        (
            "name: Pool",
            "name:\u{a0}Pool",
            "4:10: this is a no-break space",
        ),
        (
            "sources:",
            "```yaml\nsources:",
            "1:1: a Markdown code fence",
        ),
        ("sinks:", "sink:", "unknown key `sink`"),
        ("sinks:", "---\nsinks:", "second YAML document"),
    ] {
        let error = error(&good.replace(from, to));
        assert_has(&error, message);
        assert_eq!(error.matches("p.yaml").count(), 1, "{error}");
    }
    assert_has(&error(SOURCES), "the pipeline has no sinks");
    assert_has(&error(""), "the pipeline has no sources");
}

#[test]
fn no_error_shows_a_secret() {
    for lines in [
        "type: webhook\nurl: htp://me:hunter2@h",
        "type: webhook\nurl: hooks.example/hunter2",
        "type: webhook\nurl: http://h\nheaders: Bearer hunter2",
        "type: webhook\nurl: http://h\nheaders:\n  Bad Name: hunter2",
        "type: webhook\nurl: http://h\nheaders:\n  Auth: hunter2: x",
        "type: webhook\nurl: http://h\nheaders:\n  Auth: *hunter2",
        "type: webhook\nurl: http://h\nheaders:\n  Auth: \"hunter2",
        "type: webhook\nurl: http://h\nheaders: {Auth hunter2}",
        "type: webhook\nurl: http://h\nheaders: {Auth: hunter2, Auth: hunter2}",
        "type: webhook\nurl: http://h\nheaders: {name: hunter2, hunter2: [hunter2]}",
        "type: webhook\nurl: http://h\nAuthorization: hunter2",
        "type: webhook\nurl: http://h\nsecret_name: postgres://me:hunter2@h",
        "type: webhook\nbatch_size: x # hunter2",
        "type: kafka\nproperties: [sasl.password=hunter2]",
        "type: kafka\nproperties:\n  sasl.password: [hunter2]",
        "type: file\nformat: csv\npath: s3://me:hunter2@bucket",
    ] {
        let error = error(&with_sink(lines));
        assert!(!error.contains("hunter2"), "{error}");
    }
}

#[test]
fn oversized_files_are_refused() {
    assert_has(&error(&" ".repeat(3 << 20)), "larger than 2 MiB");
    let mut laughs = "x-0: &a0 [x, x]\n".to_owned();
    for level in 1..25 {
        laughs += &format!("x-{level}: &a{level} [*a{0}, *a{0}]\n", level - 1);
    }
    let wide = format!(
        "x-0: &a {}\nx-1: [{}]",
        "x".repeat(1 << 20),
        "*a, ".repeat(20)
    );
    let deep = format!("x-0: {}{}", "[".repeat(40), "]".repeat(40));
    for text in [laughs, wide, deep] {
        assert_has(&error(&text), "the limits are 32 levels");
    }
}

#[test]
fn the_examples_are_valid() {
    for entry in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/config")).unwrap() {
        let path = entry.unwrap().path();
        let is_yaml = path
            .extension()
            .is_some_and(|extension| extension == "yaml");
        // The alerts are Prometheus's.
        if is_yaml && !path.ends_with("alerts.yaml") {
            super::read(&path).unwrap_or_else(|error| panic!("{error}"));
        }
    }
}

#[test]
fn the_committed_schema_is_current() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/config/pipeline.schema.json");
    if std::env::var_os("UPDATE_SCHEMA").is_some() {
        std::fs::write(path, json_schema()).unwrap();
    }
    let committed = std::fs::read_to_string(path).unwrap();
    assert!(
        committed == json_schema(),
        "run this test with UPDATE_SCHEMA=1"
    );
}
