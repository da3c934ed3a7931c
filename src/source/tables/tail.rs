//! Finds a table's newest versions.

use tokio_postgres::error::SqlState;

use super::relation::Relation;
use crate::database::{column, ident};
use crate::model::{Deployment, Result, printable};
use crate::source::connections::Connections;

/// The vid from which the table has about `count` versions.
pub async fn start(
    db: &Connections,
    deployment: &Deployment,
    table: usize,
    count: u32,
) -> Result<i64> {
    let name = Relation::of(deployment, table)?.name;
    let sql = format!("select vid from {name} order by vid desc offset {count} limit 1");
    match db.try_query(&sql, &[]).await? {
        Ok(rows) => rows.first().map_or(Ok(i64::MIN), |row| column(row, 0)),
        // The least privileged role may read a table only while a pipeline taps it.
        Err(error) if error.code() == Some(&SqlState::INSUFFICIENT_PRIVILEGE) => {
            let (schema, role) = (ident(&deployment.schema), ident(db.database().user()));
            Err(db.refusal(
                printable(&format!("does not let {role} read {name}")),
                printable(&format!(
                    "have an administrator run: GRANT USAGE ON SCHEMA {schema} TO {role}; \
                     GRANT SELECT ON ALL TABLES IN SCHEMA {schema} TO {role}"
                )),
            ))
        }
        Err(error) => Err(db.explain(error)),
    }
}
