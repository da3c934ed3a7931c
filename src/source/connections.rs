//! One pipeline's connections to one of graph-node's databases.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::BytesMut;
use futures_util::future::{join, join_all};
use parking_lot::Mutex;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::{PgLsn, ToSql, Type};
use tokio_postgres::{Client, Row, Statement};

use crate::database::{Database, Link, classify, column};
use crate::model::{Error, Lsn, Result};

/// The remedy for a privilege that the role lacks.
pub const PRINT_SQL: &str = "have a superuser, or the administrator of a managed server, run the output of `graphtap validate FILE --print-sql`";

/// How many dedicated connections are kept for reuse.
const IDLE_LIMIT: usize = 2;

type Parameters<'a> = &'a [&'a (dyn ToSql + Sync)];
type Prepared = (Arc<Client>, HashMap<String, Statement>);

pub struct Connections {
    /// Not shared with the catalog or other pipelines, so that their queries never delay a commit.
    pub link: Link,
    prepared: Mutex<Option<Prepared>>,
    idle: Mutex<Vec<Arc<Client>>>,
}

impl Connections {
    pub fn new(database: &Database) -> Self {
        Self {
            link: Link::new(database.clone()),
            prepared: Default::default(),
            idle: Default::default(),
        }
    }

    pub fn database(&self) -> &Database {
        self.link.database()
    }

    /// Runs a statement that is parsed once per connection. The inner error is the server's, for a
    /// caller that expects some code.
    pub async fn try_query(
        &self,
        sql: &str,
        parameters: Parameters<'_>,
    ) -> Result<Result<Vec<Row>, tokio_postgres::Error>> {
        let client = self.link.client().await?;
        if let Some(statement) = self.statement(&client, sql) {
            return Ok(client.query(&statement, parameters).await);
        }
        // The first run goes as text, so that preparing it takes no round trip of its own.
        let first_run = async {
            match with_types(parameters) {
                Some(typed) => client.query_typed(sql, &typed).await,
                None => client.query(sql, parameters).await,
            }
        };
        let (rows, statement) = join(first_run, client.prepare(sql)).await;
        if let Ok(statement) = statement {
            let mut prepared = self.prepared.lock();
            prepared.take_if(|(known, _)| !Arc::ptr_eq(known, &client));
            let (_, statements) = prepared.get_or_insert_with(|| (client.clone(), HashMap::new()));
            statements.insert(sql.into(), statement);
        }
        Ok(rows)
    }

    fn statement(&self, client: &Arc<Client>, sql: &str) -> Option<Statement> {
        let prepared = self.prepared.lock();
        let (_, statements) = prepared
            .as_ref()
            .filter(|(known, _)| Arc::ptr_eq(known, client))?;
        statements.get(sql).cloned()
    }

    pub async fn query(&self, sql: &str, parameters: Parameters<'_>) -> Result<Vec<Row>> {
        let rows = self.try_query(sql, parameters).await?;
        rows.map_err(|error| self.explain(error))
    }

    pub async fn query_one(&self, sql: &str, parameters: Parameters<'_>) -> Result<Row> {
        let row = self.query(sql, parameters).await?.pop();
        row.ok_or_else(|| Error::transient(format!("the source {} gave no row", self.database())))
    }

    /// Reads graphtap's own tables, which do not exist before the first run.
    pub async fn query_stored(&self, sql: &str, parameters: Parameters<'_>) -> Result<Vec<Row>> {
        match self.try_query(sql, parameters).await? {
            Err(error) if error.code() == Some(&SqlState::UNDEFINED_TABLE) => Ok(Vec::new()),
            rows => rows.map_err(|error| self.explain(error)),
        }
    }

    /// Runs several statements as one transaction.
    pub async fn execute(&self, sql: &str) -> Result<()> {
        let done = self.link.client().await?.batch_execute(sql).await;
        done.map_err(|error| self.explain(error))
    }

    /// A connection for the caller's own transactions. One that fails is dropped, not given back.
    pub async fn dedicated(&self) -> Result<Arc<Client>> {
        let idle = self.idle.lock().pop();
        match idle.filter(|client| !client.is_closed()) {
            Some(client) => Ok(client),
            None => self.database().connect().await,
        }
    }

    pub fn give_back(&self, client: Arc<Client>) {
        let mut idle = self.idle.lock();
        if idle.len() < IDLE_LIMIT {
            idle.push(client);
        }
    }

    /// Opens the connections that are kept for reuse, once the source has let the shared one in.
    /// Whoever needs one that fails will hear why.
    pub async fn connect_ahead(&self) {
        if self.link.client().await.is_ok() {
            let clients = join_all((0..IDLE_LIMIT).map(|_| self.dedicated())).await;
            clients
                .into_iter()
                .flatten()
                .for_each(|client| self.give_back(client));
        }
    }

    pub fn explain(&self, error: tokio_postgres::Error) -> Error {
        let code = error.code().cloned();
        let error = classify(error).at(format_args!("the source {}", self.database()));
        match code {
            Some(SqlState::INSUFFICIENT_PRIVILEGE) => error.remedy(PRINT_SQL),
            // The next set-up makes again what was dropped, or finds the deployment removed.
            Some(
                SqlState::UNDEFINED_TABLE
                | SqlState::INVALID_SCHEMA_NAME
                | SqlState::UNDEFINED_FUNCTION
                | SqlState::UNDEFINED_OBJECT,
            ) => Error::transient(error.message),
            _ => error,
        }
    }

    /// A definite error whose cause goes on from "the source HOST".
    pub fn refusal(&self, cause: impl std::fmt::Display, remedy: impl Into<String>) -> Error {
        Error::definite(format!("the source {} {cause}", self.database())).remedy(remedy)
    }
}

/// Each parameter with a type that it can be sent as. That of a text is left to the server.
fn with_types<'a>(parameters: Parameters<'a>) -> Option<Vec<(&'a (dyn ToSql + Sync), Type)>> {
    let types = [
        Type::UNKNOWN,
        Type::INT4,
        Type::INT8,
        Type::BOOL,
        Type::TEXT_ARRAY,
    ];
    let typed = |parameter: &&'a (dyn ToSql + Sync)| {
        let accepts = |ty: &&Type| parameter.to_sql_checked(ty, &mut BytesMut::new()).is_ok();
        Some((*parameter, types.iter().find(accepts)?.clone()))
    };
    parameters.iter().map(typed).collect()
}

/// A `pg_lsn` of a result's row. NULL is the start of the WAL.
pub fn lsn(row: &Row, index: usize) -> Result<Lsn> {
    let lsn = column::<Option<PgLsn>>(row, index)?;
    Ok(Lsn(lsn.map_or(0, u64::from)))
}
