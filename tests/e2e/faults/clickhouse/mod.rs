//! ClickHouse tables and settings that would give wrong rows.

mod connection;
mod tables;
mod versions;

use serde_json::Value;

use crate::support::*;

const SINK: &str = "type: clickhouse, table: STREAM, secret_name: CLICKHOUSE";
const TABLE: &str = "CREATE OR REPLACE TABLE DB.account (vid Int64, block_range String, id String, \
    name String, balance String, tier String, _gs_chain String, _gs_gid String, \
    _gs_version UInt128, is_deleted UInt8) ENGINE = ReplacingMergeTree(_gs_version, is_deleted) \
    ORDER BY (id, _gs_gid)";

/// A pipeline of accounts into a database that exists.
struct Setup {
    tap: Tap,
    clickhouse: ClickHouse,
    w: World,
}

impl Setup {
    fn new() -> Self {
        Self::on(ClickHouse::new())
    }

    fn on(clickhouse: ClickHouse) -> Self {
        let w = World::new();
        w.subgraph.bulk("account", 20);
        clickhouse.run("CREATE DATABASE DB");
        let tap = w.tap(&pipeline_to(SINK, &["account"], &[]));
        let tap = tap.secret("CLICKHOUSE", &clickhouse.url());
        Self { tap, clickhouse, w }
    }

    fn is_exact(&self) -> bool {
        let (subgraph, rows) = (&self.w.subgraph, self.clickhouse.state("account"));
        let whole = rows.iter().all(|row| row.get("name").is_some());
        whole && subgraph.lines_of("account", &rows) == subgraph.latest("account")
    }

    #[track_caller]
    fn assert_exact(&self) {
        let rows = self.clickhouse.state("account");
        self.w.subgraph.assert_latest_rows("account", &rows);
    }

    #[track_caller]
    fn value(&self, sql: &str) -> Value {
        self.clickhouse.run(&format!("SELECT ({sql}) AS value"))[0]["value"].take()
    }
}
