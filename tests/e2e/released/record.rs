//! Writes `fixtures/`, given a build of commit c2b52ed:
//!
//! ```sh
//! GRAPHTAP_BINARY=PATH scripts/test --test e2e released::record -- --ignored
//! ```

use std::process::Command;
use std::time::Duration;

use regex::Regex;

use super::files::fixtures;
use super::identities;
use super::scenarios::{Loading, Serving, account, transfer};
use super::servers::{Servers, SourceServer, files_under, pad_log, text, write_file};
use super::topics::{self, SavedTopic};
use crate::support::*;

/// Well past where the log of a new cluster ends, on any version.
const FIRST_LSN: &str = "0/6000000";

#[test]
#[ignore = "rewrites the fixtures"]
fn identities() {
    require_released_binary();
    let path = fixtures("identities").join("feeds.txt");
    write_file(&path, lines(identities::stored_feeds()));
}

#[test]
#[ignore = "rewrites the fixtures"]
fn serving() {
    let mut scenario = Serving::deploy();
    let Serving { servers, other } = &mut scenario;
    let recorder = Recorder::start(servers);
    let demo = servers.world.subgraph.clone();
    demo.block(&[account("a", "Ann", 10), account("b", "Bo:b", 20)]);
    demo.block(&[account("a", "Ann", 30), transfer(1)]);
    demo.block(&[account("c", "Çy 🦀", 40), transfer(2)]);
    for balance in 1..=3 {
        other.block(&[account("a", "Amy", balance)]);
    }
    other.prune_by_delete(2);
    let retired = "  retired: {<<: *postgres, from: accounts, table: retired}\n";
    servers.tap.edit(&(servers.yaml() + retired));
    servers.run_once();

    servers.tap.edit(&servers.yaml());
    demo.block(&[account("d", "Dee", 50), remove("account", "c")]);
    demo.revert(1);
    demo.block(&[account("b", "Bob", 25), transfer(3)]);
    demo.block(&[account("e", "Eve", 60), remove("account", "c")]);
    demo.prune_by_delete(2);
    servers.run_once();

    recorder.save_state(servers);
    scenario.go_on();
    recorder.save("delivered.txt", lines(scenario.servers.delivered()));
}

#[test]
#[ignore = "rewrites the fixtures"]
fn loading() {
    let mut scenario = Loading::deploy();
    let servers = &mut scenario.servers;
    let recorder = Recorder::start(servers);
    let (demo, sink) = (servers.world.subgraph.clone(), servers.world.sink.clone());
    let ids = ('a'..='l').map(String::from);
    demo.block(&Vec::from_iter(ids.map(|id| account(&id, "Someone", 30))));
    demo.block(&[account("b", "Bob", 40), transfer(1), transfer(2)]);
    scenario.other.block(&[account("a", "Old", 1)]);
    scenario.pending.block(&[account("a", "New", 2)]);

    // A first run puts the tables in the publication, so that the second needs no lock for that.
    let yaml = servers.yaml();
    servers
        .tap
        .edit(yaml.split("  # Added later").next().unwrap());
    let mut run = servers.tap.run();
    run.until("the pending version is staged", || {
        sink.has(r#"graphtap.checkpoints where checkpoint like '%"replay"%"serve"%' or checkpoint like '%"serve"%"replay"%'"#)
            && demo.db.has(r#"graphtap.positions where checkpoint like '%"serve"%'"#)
    });
    run.terminate().succeeds();

    // Each release of the lock lets the loads that are queued for it read one row.
    let mut locker = demo.db.client();
    let lock = format!("begin; lock table {}", demo.table("account"));
    locker.batch_execute(&lock).unwrap();
    servers.tap.edit(&yaml);
    let mut run = servers.tap.clone().chunk_rows(1).run();
    run.until("six destinations load", || {
        let status = servers.tap.on_file(&["status"]);
        status.stdout.contains("loading") && !status.stdout.contains("starting")
    });
    for _ in 0..10 {
        std::thread::sleep(Duration::from_millis(700));
        locker.batch_execute(&format!("commit; {lock}")).unwrap();
    }
    std::thread::sleep(Duration::from_secs(2));
    servers.printed += &run.terminate().succeeds().stdout;
    drop(locker);
    let within_a_table = Regex::new(r#""copy":\{"table":0,"vid":\d"#).unwrap();
    let interrupted = servers.checkpoints().into_iter();
    let interrupted = interrupted.filter(|json| within_a_table.is_match(json));
    assert_eq!(interrupted.count(), 6, "a load missed its turns; try again");

    recorder.save_state(servers);
    scenario.go_on();
    recorder.save("delivered.txt", lines(scenario.servers.delivered()));
}

fn require_released_binary() {
    std::env::var("GRAPHTAP_BINARY").expect("GRAPHTAP_BINARY must name the released binary");
}

fn lines(lines: impl IntoIterator<Item = String>) -> String {
    lines.into_iter().map(|line| line + "\n").collect()
}

struct Recorder {
    scenario: &'static str,
    /// The dumps of the source and of the Postgres sink, before any block.
    before: [Vec<String>; 2],
}

impl Recorder {
    fn start(servers: &Servers) -> Self {
        require_released_binary();
        let World { source, sink, .. } = &servers.world;
        pad_log(source, FIRST_LSN);
        Self {
            scenario: servers.scenario,
            before: [source, sink].map(dump),
        }
    }

    fn save(&self, name: &str, bytes: impl AsRef<[u8]>) {
        write_file(&fixtures(self.scenario).join(name), bytes);
    }

    fn save_state(&self, servers: &Servers) {
        let World { source, sink, .. } = &servers.world;
        let server = serde_json::to_string(&SourceServer::read(source)).unwrap();
        self.save("server.json", lines([server]));
        self.save("source.sql", changes(&self.before[0], source));
        self.save("postgres.sql", changes(&self.before[1], sink));
        let topics = topics::of_pipeline(&servers.pipeline()).into_iter();
        let topics = topics.map(|(name, partitions)| SavedTopic::read(&name, partitions));
        let topics = topics.map(|topic| serde_json::to_string(&topic).unwrap());
        let topics = Vec::from_iter(topics).join(",\n");
        self.save("kafka.json", format!("[\n{topics}\n]\n"));
        self.save("clickhouse.sql", dump_clickhouse(servers));
        // There is none before the first recording.
        let _ = std::fs::remove_dir_all(fixtures(self.scenario).join("lake"));
        for (path, bytes) in files_under(&servers.lake()) {
            self.save(&format!("lake/{}", path.display()), bytes);
        }
        let calls = servers.receiver.calls().into_iter();
        self.save("webhook.jsonl", lines(calls.map(|call| call.body)));
        self.save("print.jsonl", &servers.printed);
        self.save("checkpoints.jsonl", lines(servers.checkpoints()));
    }
}

/// pg_dump's statements. A table's rows are one statement.
fn dump(db: &Db) -> Vec<String> {
    let script = r#"source scripts/lib.sh
        "$(postgres_bin)/pg_dump" --no-owner --column-inserts --rows-per-insert=1000 "$0""#;
    let mut command = Command::new("bash");
    let output = command.args(["-c", script, &db.url()]).output().unwrap();
    assert!(output.status.success());
    let comments = Regex::new(r"(?m)^(--|\\).*\n").unwrap();
    let sql = comments.replace_all(str::from_utf8(&output.stdout).unwrap(), "");
    sql.split(";\n\n").map(|part| part.trim().into()).collect()
}

/// The SQL that takes a database from an earlier dump to its present state.
fn changes(before: &[String], db: &Db) -> String {
    let new = dump(db).into_iter().filter(|sql| !before.contains(sql));
    lines(new.map(|sql| match sql.strip_prefix("INSERT INTO ") {
        Some(rest) => format!("DELETE FROM {};\n{sql};", rest.split(' ').next().unwrap()),
        None => sql + ";",
    }))
}

fn dump_clickhouse(servers: &Servers) -> String {
    let clickhouse = &servers.clickhouse;
    let mut sql = "CREATE DATABASE DB;\n".to_owned();
    for name in servers.clickhouse_tables() {
        let table = clickhouse.run(&format!(
            "SELECT create_table_query, uuid FROM system.tables WHERE database = 'DB' AND name = '{name}'"
        ));
        let create = text(&table[0]["create_table_query"]);
        let (uuid, definition) = (text(&table[0]["uuid"]), create.split_once('(').unwrap().1);
        sql += &format!("CREATE TABLE DB.{name} UUID '{uuid}' ({definition};\n");
        let latest = if name.starts_with("graphtap_") {
            "FINAL"
        } else {
            ""
        };
        let rows = clickhouse.run(&format!(
            "SELECT formatRowNoNewline('Values', *) AS row FROM DB.{name} {latest}"
        ));
        let rows = Vec::from_iter(rows.iter().map(|row| text(&row["row"])));
        if !rows.is_empty() {
            sql += &format!("INSERT INTO DB.{name} VALUES\n{};\n", rows.join(",\n"));
        }
    }
    sql
}
