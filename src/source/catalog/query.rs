use tokio_postgres::Row;
use tokio_postgres::types::{ToSql, Type};

use crate::database::{Link, classify};
use crate::model::Result;

/// One round trip, whose errors name the database.
pub async fn query(
    link: &Link,
    sql: &str,
    params: &[(&(dyn ToSql + Sync), Type)],
) -> Result<Vec<Row>> {
    let rows = link.client().await?.query_typed(sql, params).await;
    rows.map_err(|error| classify(error).at(link.database()))
}
