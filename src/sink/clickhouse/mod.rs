//! The `clickhouse` sink: the versioned upsert protocol over ReplacingMergeTree tables.

mod definition;
mod fit;
mod options;
mod parts;
mod secret;
mod server;
mod sql;
mod table;
mod types;

use std::sync::Arc;

use async_trait::async_trait;
use futures_util::future::{join, try_join_all};

use self::definition::{DURABLE, Definition, mark};
use self::fit::{Fit, Wanted};
use self::options::{CHECKPOINTS, ClickHouseOptions};
use self::parts::Parts;
use self::secret::Login;
use self::server::{SCAN_TIMEOUT, Server, TIMEOUT};
use self::sql::{ident, literal};
use self::table::{Scanned, Table};
use self::types::write_string;
use super::inspect::{RowSummary, Scope};
use super::protocol::upsert::{self, Observation, Scan, Sweep, UpsertSink, UpsertStore};
use super::{Feed, OptionsFormat, SecretKey, SinkType};
use crate::model::{Error, Result, printable};

pub static TYPE: SinkType = SinkType {
    name: "clickhouse",
    options: OptionsFormat::of::<ClickHouseOptions>(),
    secret: SecretKey::Required("The secret that holds the server's URL."),
    presets: &[options::PRESET],
    capabilities: |_| upsert::CAPABILITIES,
    connect: |destination, context| {
        Box::pin(async {
            let server = Server::connect(Login::parse(destination.required_secret()?)?).await?;
            let id = server
                .fetch::<String>(TIMEOUT, "SELECT toString(serverUUID())")
                .await?;
            context.reserve(
                format!("{} {}", id.concat(), server.database),
                &destination.name,
            )?;
            Ok(Box::new(UpsertSink::new(destination, context, ClickHouse(server))) as _)
        })
    },
};

struct ClickHouse(Server);

impl ClickHouse {
    /// Only ClickHouse Cloud's servers all have the same rows.
    async fn check_one_server(&self) -> Result<()> {
        let sql = "SELECT if(getSetting('cloud_mode'), '', toString(serverUUID()))";
        // Requests at the same time take a connection each.
        let servers =
            try_join_all([sql; 4].map(|sql| self.0.fetch::<String>(TIMEOUT, sql))).await?;
        if servers.iter().all(|server| *server == servers[0]) {
            return Ok(());
        }
        Err(Error::definite(
            "the address leads to several servers, which would each get some of the rows",
        )
        .remedy("give the address of one of them"))
    }

    async fn check_checkpoints(&self) -> Result<()> {
        let Some(table) = Definition::find(&self.0, &[CHECKPOINTS]).await?.pop() else {
            return Ok(());
        };
        let remedy = "drop it: graphtap makes it again, and reloads the pipelines that used it";
        if !table.replaces_by(&["sequence"]) {
            return Err(table.other_engine("sequence").remedy(remedy));
        }
        if !table.sorts_by("pipeline") {
            return Err(Error::definite("it is not ordered by `pipeline`").remedy(remedy));
        }
        table.check(&self.0, &["sequence", "checkpoint"]).await
    }
}

#[async_trait]
impl UpsertStore for ClickHouse {
    type Table = Table;
    type Contents = Parts;

    async fn check(&self, feeds: &[Arc<Feed>], all: bool) -> Vec<Error> {
        if let Err(error) = self.check_one_server().await {
            return vec![error];
        }
        let checkpoints = self.check_checkpoints().await.err();
        let mut errors =
            Vec::from_iter(checkpoints.map(|error| error.at(format!("table `{CHECKPOINTS}`"))));
        if all {
            errors.extend(super::unused_overrides(
                feeds,
                |options: &ClickHouseOptions| &options.schema_override,
            ));
        }
        errors
    }

    async fn open(&self, feed: &Feed, create: bool) -> Result<Option<Table>> {
        let wanted = Wanted::new(&self.0, feed).await?;
        let mut fit = wanted.fit().await?;
        if create && let Fit::After(statement) = &fit {
            self.0.execute(TIMEOUT, statement).await?;
            fit = wanted.fit().await?;
        }
        Ok(match fit {
            Fit::Ready(table) => Some(table),
            Fit::After(_) => None,
        })
    }

    async fn observe(&self, targets: &[&str]) -> Result<Vec<Observation<Parts>>> {
        let (tables, parts) = join(
            Definition::find(&self.0, targets),
            Parts::of(&self.0, targets),
        )
        .await;
        let tables = tables?;
        let find = |target: &&str| {
            let dropped =
                || Error::transient(format!("the table `{}` was dropped", printable(target)));
            tables
                .iter()
                .find(|table| table.name == *target)
                .ok_or_else(dropped)
        };
        let tables = targets.iter().map(find).collect::<Result<Vec<_>>>()?;
        let observations = tables
            .into_iter()
            .zip(parts?)
            .map(|(table, contents)| Observation {
                id: table.id.clone(),
                definition: table.digest,
                contents,
            });
        Ok(observations.collect())
    }

    async fn insert(&self, table: &Table, rows: Vec<u8>, _rank: u64) -> Result<()> {
        let statement = format!("{} FORMAT RowBinaryWithNamesAndTypes", table.insert_into());
        self.0
            .insert(&statement, [table.header.clone(), rows.into()])
            .await
    }

    async fn sweep(&self, table: &Table, sweep: &Sweep<'_>) -> Result<()> {
        let (any, replace) = table.sweep(sweep);
        if self.0.fetch::<u8>(SCAN_TIMEOUT, &any).await?.is_empty() {
            return Ok(());
        }
        self.0.execute(SCAN_TIMEOUT, &replace).await
    }

    async fn scan(
        &self,
        table: &Table,
        scope: &Scope,
        scan: &Scan,
        visit: &mut (dyn FnMut(RowSummary) -> Result<()> + Send),
    ) -> Result<()> {
        let take = |Scanned {
                        label,
                        range,
                        key,
                        fingerprint,
                    }| {
            visit(RowSummary {
                key: key.into(),
                label,
                fingerprint: fingerprint.into(),
                block_range: scope.range_column.map(|_| range),
                ..RowSummary::default()
            })
        };
        self.0.for_each(&table.scan(scope, scan), take).await
    }

    async fn read_state(&self, pipeline: &str) -> Result<Option<(u64, String)>> {
        if Definition::find(&self.0, &[CHECKPOINTS]).await?.is_empty() {
            return Ok(None);
        }
        let sql = format!(
            "SELECT sequence, checkpoint FROM {} WHERE pipeline = {} ORDER BY sequence DESC LIMIT 1",
            self.0.qualify(CHECKPOINTS),
            literal(pipeline)
        );
        Ok(self.0.fetch(TIMEOUT, &sql).await?.pop())
    }

    async fn create_state(&self) -> Result<()> {
        let Self(server) = self;
        // Asking first spares the user a privilege.
        let known = format!(
            "SELECT name FROM system.databases WHERE name = {}",
            literal(&server.database)
        );
        if server.fetch::<String>(TIMEOUT, &known).await?.is_empty() {
            let create = format!("CREATE DATABASE IF NOT EXISTS {}", ident(&server.database));
            server.execute(TIMEOUT, &create).await?;
        }
        let create = format!(
            "CREATE TABLE IF NOT EXISTS {} (pipeline String, sequence UInt64, checkpoint String) \
             ENGINE = ReplacingMergeTree(sequence) ORDER BY pipeline SETTINGS {DURABLE} COMMENT {}",
            server.qualify(CHECKPOINTS),
            literal(&mark())
        );
        server.execute(TIMEOUT, &create).await
    }

    async fn write_state(&self, pipeline: &str, rank: u64, text: &str) -> Result<()> {
        let mut row = Vec::new();
        write_string(pipeline.as_bytes(), &mut row);
        row.extend_from_slice(&rank.to_le_bytes());
        write_string(text.as_bytes(), &mut row);
        let table = self.0.qualify(CHECKPOINTS);
        let insert =
            format!("INSERT INTO {table} (pipeline, sequence, checkpoint) FORMAT RowBinary");
        self.0.insert(&insert, [row.into()]).await
    }
}
