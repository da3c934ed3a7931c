//! What the `timescalehypertable` sink adds to the Postgres sink: it makes its tables hypertables.

use super::catalog::Target;
use super::options::{Hypertable, PostgresOptions};
use super::request::{Param, Request};
use super::session::Session;
use crate::database::literal;
use crate::model::{Error, GID_COLUMN, Result, printable};
use crate::sink::Feed;
use crate::sink::protocol::table::{names, place};

/// TimescaleDB's default for times, which it wants spelled out for integers.
const CHUNK_SECONDS: u32 = 7 * 24 * 3600;

pub fn of(feed: &Feed) -> Option<&Hypertable> {
    feed.options
        .get::<PostgresOptions>()
        .ok()?
        .hypertable
        .as_ref()
}

/// A `primary_key` of other columns would merge entities, or keep a row for each of one's times.
pub fn check_key(feed: &Feed) -> Result<()> {
    let Some(table) = of(feed) else {
        return Ok(());
    };
    let checked = feed.column(&table.time_column, "timestamp_column");
    checked.map_err(|error| error.at(place(feed)))?;
    let own = names(&feed.shape, &feed.shape.key);
    let is_implied = |name: &String| *name == table.time_column || name == GID_COLUMN;
    let within =
        |a: &[String], b: &[String]| a.iter().all(|name| is_implied(name) || b.contains(name));
    if within(&table.key, &own)
        && (within(&own, &table.key) || table.key.iter().any(|name| name == GID_COLUMN))
    {
        return Ok(());
    }
    let (given, own) = (table.key.join(", "), own.join(", "));
    let cause = format!("`primary_key` is ({given}), but the stream's key is ({own})");
    let remedy = format!("write `primary_key: {own}`, or give the stream that key in a transform");
    Err(Error::definite(printable(&cause))
        .remedy(printable(&remedy))
        .at(place(feed)))
}

pub fn hazard(target: &Target) -> Option<Error> {
    let column = &of(&target.feed)?.time_column;
    let cause = format!("it is not partitioned by `{}`", printable(column));
    let remedy = "make it a hypertable with create_hypertable, or write `type: postgres`";
    let is_partitioned = target.table.details.partitioned_by.contains(column);
    (!is_partitioned).then(|| Error::definite(cause).remedy(remedy))
}

/// The statement that makes the new table `name` a hypertable.
pub async fn conversion(
    session: &mut Session,
    table: &Hypertable,
    name: &str,
    time_type: &str,
) -> Result<String> {
    let sql = "select json_build_array(
                   (select extnamespace::regnamespace::text from pg_extension where extname = 'timescaledb'),
                   (select format_type(prorettype, null) from pg_proc where oid = to_regproc($1)))::text";
    let request = Request::once(sql, [Param::optional_text(table.function.as_deref())]);
    let (schema, returned): (Option<String>, Option<String>) = session.json([request]).await?;
    let refusal =
        |cause: String, remedy: &str| Err(Error::definite(printable(&cause)).remedy(remedy));
    let Some(schema) = schema else {
        let remedy = "CREATE EXTENSION timescaledb; or make the table yourself, partitioned by `timestamp_column`";
        return refusal("the database does not have TimescaleDB".into(), remedy);
    };
    let mut arguments = format!(
        "{}::regclass, {}::name",
        literal(name),
        literal(&table.time_column)
    );
    if let Some(function) = &table.function {
        if returned.is_none() {
            return refusal(
                format!("the database has no single function `{function}`"),
                "create it, or remove the key",
            );
        }
        arguments += &format!(", time_partitioning_func => {}::regproc", literal(function));
    }
    match returned.as_deref().unwrap_or(time_type) {
        "integer" | "bigint" => arguments += &format!(", chunk_time_interval => {CHUNK_SECONDS}"),
        ty if ty == "date" || ty.starts_with("timestamp") => {}
        ty => {
            let remedy = "name a time or an integer in `timestamp_column`";
            return refusal(
                format!("TimescaleDB cannot partition by a value of type {ty}"),
                remedy,
            );
        }
    }
    Ok(format!("select {schema}.create_hypertable({arguments})"))
}
