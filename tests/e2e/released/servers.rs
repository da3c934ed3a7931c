//! A source and one sink of every kind: what they hold, and how to put a recorded state into them.
//!
//! A state is restored as text, not as data folders, so that it opens on any version of each
//! server. The new cluster's log is padded up to the recorded LSN, so positions stay as they were
//! stored. Only what no new cluster can share is replaced: its start time and two columns of OIDs.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::files::{fixture, fixtures};
use super::topics::{self, SavedTopic};
use crate::support::*;

/// What a dump of the source does not show.
#[derive(Serialize, Deserialize)]
pub struct SourceServer {
    started: String,
    log_end: String,
    slot: String,
    slot_confirmed: String,
}

impl SourceServer {
    pub fn read(source: &Db) -> Self {
        let slot = |column| source.value(&format!("select {column} from pg_replication_slots"));
        Self {
            started: start_time(source),
            log_end: source.value("select pg_current_wal_insert_lsn()"),
            slot: slot("slot_name"),
            slot_confirmed: slot("confirmed_flush_lsn"),
        }
    }
}

fn start_time(db: &Db) -> String {
    db.value("select (extract(epoch from pg_postmaster_start_time()) * 1000000)::int8")
}

/// Writes to the log until it is just past `lsn`.
pub fn pad_log(db: &Db, lsn: &str) {
    db.run(&format!(
        "do $$ begin
           while pg_current_wal_insert_lsn() < '{lsn}' loop
             perform pg_logical_emit_message(true, 'padding', repeat('x', 8192));
             if '{lsn}' - pg_current_wal_insert_lsn() > 16 << 20 then perform pg_switch_wal(); end if;
           end loop;
         end $$"
    ));
}

/// Every file under a folder, by its path from there.
pub fn files_under(folder: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let mut files = BTreeMap::new();
    for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
        let name = PathBuf::from(entry.file_name());
        if entry.path().is_dir() {
            let inner = files_under(&entry.path()).into_iter();
            files.extend(inner.map(|(path, bytes)| (name.join(path), bytes)));
        } else {
            files.insert(name, fs::read(entry.path()).unwrap());
        }
    }
    files
}

pub fn write_file(path: &Path, bytes: impl AsRef<[u8]>) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, bytes).unwrap();
}

pub struct Servers {
    pub scenario: &'static str,
    pub world: World,
    pub clickhouse: ClickHouse,
    pub receiver: Receiver,
    pub tap: Tap,
    /// What the print sink has written, over all runs.
    pub printed: String,
}

impl Servers {
    pub fn start(scenario: &'static str, layout: Layout) -> Self {
        let world = World::on(Postgres::start(), layout);
        let (clickhouse, receiver) = (ClickHouse::new(), Receiver::accepting());
        let tap = world
            .tap("")
            .secret("KAFKA", &Kafka::shared().secret())
            .secret("CLICKHOUSE", &clickhouse.url());
        let servers = Self {
            scenario,
            world,
            clickhouse,
            receiver,
            tap,
            printed: String::new(),
        };
        servers.tap.edit(&servers.yaml());
        servers
    }

    pub fn pipeline(&self) -> String {
        format!("released-{}", self.scenario)
    }

    pub fn yaml(&self) -> String {
        fixture(self.scenario, "pipeline.yaml").replace("http://receiver", &self.receiver.url())
    }

    pub fn lake(&self) -> PathBuf {
        self.tap.dir().join("lake")
    }

    #[track_caller]
    pub fn run_once(&mut self) {
        self.printed += &self.tap.once().succeeds().stdout;
    }

    fn recorded_server(&self) -> SourceServer {
        serde_json::from_str(&fixture(self.scenario, "server.json")).unwrap()
    }

    /// Recorded text, as if this source had been running all along.
    fn with_start_time(&self, text: &str) -> String {
        text.replace(
            &self.recorded_server().started,
            &start_time(&self.world.source),
        )
    }

    fn recorded(&self, name: &str) -> String {
        self.with_start_time(&fixture(self.scenario, name))
    }

    pub fn restore_dump(&self, db: &Db, name: &str) {
        // Without triggers, a deployment's row outlives the replacing of its head's.
        db.run(&format!(
            "set local session_replication_role = replica; set local check_function_bodies = off; {}",
            self.recorded(name)
        ));
    }

    /// The subgraphs must have been deployed as they were for the recording.
    pub fn restore_source(&self) {
        let (source, server) = (&self.world.source, self.recorded_server());
        self.restore_dump(source, "source.sql");
        source.run(
            "update graphtap.pipelines set publication = (select oid from pg_publication);
             update graphtap.tapped set membership = (select oid from pg_publication_rel
               where prrelid = format('%I.%I', schema_name, table_name)::regclass)",
        );
        let (slot, confirmed) = (&server.slot, &server.slot_confirmed);
        source.run(&format!(
            "select pg_create_logical_replication_slot('{slot}', 'pgoutput')"
        ));
        pad_log(source, &server.log_end);
        source.run(&format!(
            "select pg_replication_slot_advance('{slot}', '{confirmed}')"
        ));
    }

    pub fn restore(&mut self) {
        self.restore_source();
        self.restore_dump(&self.world.sink, "postgres.sql");
        let topics: Vec<SavedTopic> = serde_json::from_str(&self.recorded("kafka.json")).unwrap();
        topics.iter().for_each(SavedTopic::restore);
        for statement in self.recorded("clickhouse.sql").split_terminator(";\n") {
            self.clickhouse.run(statement);
        }
        for (path, bytes) in files_under(&fixtures(self.scenario).join("lake")) {
            let text = str::from_utf8(&bytes).map(|text| self.with_start_time(text));
            write_file(&self.lake().join(path), text.map_or(bytes, Vec::from));
        }
        let client = reqwest::blocking::Client::builder().no_proxy().build();
        let client = client.unwrap();
        for body in self.recorded("webhook.jsonl").lines() {
            let request = client.post(self.receiver.url()).body(body.to_owned());
            request.send().unwrap();
        }
        self.printed = self.recorded("print.jsonl");
    }

    pub fn clickhouse_tables(&self) -> Vec<String> {
        let sql = "SELECT name FROM system.tables WHERE database = 'DB' ORDER BY name";
        let tables = self.clickhouse.run(sql);
        tables.iter().map(|table| text(&table["name"])).collect()
    }

    /// Every destination's checkpoint, as it is stored.
    pub fn checkpoints(&self) -> Vec<String> {
        let World { source, sink, .. } = &self.world;
        let mut all = sink.column("select checkpoint from graphtap.checkpoints");
        all.extend(source.column("select checkpoint from graphtap.positions where destination !~ '^(signature|heads) ' order by destination"));
        for topic in topics::of_pipeline(&self.pipeline()).into_keys() {
            if topics::is_internal(&topic) {
                let latest = Kafka::shared().fold(&topic);
                all.extend(latest.values().map(Value::to_string));
            }
        }
        let sql = "SELECT checkpoint FROM DB.graphtap_checkpoints FINAL";
        let rows = self.clickhouse.run(sql);
        all.extend(rows.iter().map(|row| text(&row["checkpoint"])));
        let mut files = files_under(&self.lake()).into_iter();
        let copy = files.find(|(path, _)| path.extension().is_some_and(|end| end == "checkpoint"));
        all.push(String::from_utf8(copy.unwrap().1).unwrap());
        all
    }

    /// A sorted line for each event that a sink has had, and for each row that a table holds. Event
    /// ids and ClickHouse's versions contain the epoch, so a reload changes them.
    pub fn delivered(&self) -> Vec<String> {
        let mut lines = Vec::new();
        let sink = &self.world.sink;
        for table in sink.column("select tablename from pg_tables where schemaname = 'public'") {
            let sql =
                format!("select concat_ws(' ', 'postgres {table}', _gs_gid, id) from {table}");
            lines.extend(sink.column(&sql));
        }
        for table in self.clickhouse_tables() {
            if !table.starts_with("graphtap_") {
                let sql = format!("SELECT _gs_gid, toString(_gs_version) v FROM DB.{table} FINAL");
                let line = |row: &Value| pair(&format!("clickhouse {table}"), row, "v");
                lines.extend(self.clickhouse.run(&sql).iter().map(line));
            }
        }
        for topic in topics::of_pipeline(&self.pipeline()).into_keys() {
            if !topics::is_internal(&topic) {
                lines.extend(Kafka::shared().records(&topic).iter().map(|record| {
                    let id = &record.headers["graphtap.event_id"];
                    format!("kafka {topic} {} {} {id}", record.partition, record.key)
                }));
            }
        }
        for format in ["csv", "parquet"] {
            let files = self.lake().join(format!("{format}/**/*.{format}"));
            let rows = duckdb(&format!(
                "SELECT _gs_gid, _gs_event_id \
                 FROM read_{format}('{}', union_by_name = true, hive_partitioning = false)",
                files.display()
            ));
            lines.extend(rows.iter().map(|row| pair(format, row, "_gs_event_id")));
        }
        let events = self.receiver.events();
        lines.extend(
            events
                .iter()
                .map(|row| pair("webhook", row, "_gs_event_id")),
        );
        lines.extend(self.printed.lines().map(|line| {
            let event: Value = line.parse().unwrap();
            let row = &event[if event["op"] == "d" {
                "before"
            } else {
                "after"
            }];
            let id = text(&event["source"]["event_id"]);
            format!("print {} {id}", text(&row["_gs_gid"]))
        }));
        lines.sort();
        lines
    }
}

pub fn text(value: &Value) -> String {
    value.as_str().unwrap().into()
}

fn pair(sink: &str, row: &Value, column: &str) -> String {
    format!("{sink} {} {}", text(&row["_gs_gid"]), text(&row[column]))
}

/// A sorted line of the given fields for each feed in these checkpoints.
pub fn feeds(checkpoints: &[String], fields: &[&str]) -> Vec<String> {
    let mut unread = Vec::from_iter(checkpoints.iter().map(|json| json.parse().unwrap()));
    let mut lines = Vec::new();
    while let Some(value) = unread.pop() {
        match value {
            Value::Object(feed) if feed.contains_key("fingerprint") => {
                let field = |name: &&str| feed.get(*name).unwrap_or(&Value::Null).to_string();
                lines.push(Vec::from_iter(fields.iter().map(field)).join(" "));
            }
            Value::Object(object) => unread.extend(object.into_values()),
            Value::Array(items) => unread.extend(items),
            _ => {}
        }
    }
    lines.sort();
    lines
}
