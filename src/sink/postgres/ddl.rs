//! Creates and alters the feeds' tables, and checks beforehand that it may.

use std::collections::HashSet;
use std::sync::LazyLock;

use regex::Regex;
use tokio_postgres::error::SqlState;

use super::catalog::{Details, Target, quoted_name};
use super::errors::explain;
use super::hypertable;
use super::merge::WORK_MEM;
use super::request::{Param, Request};
use super::rows::{join, options, quoted_list};
use super::session::Session;
use super::types::{cast, natural};
use super::views::Dependents;
use crate::database::{ident, literal};
use crate::model::{Error, Result, printable};
use crate::sink::Feed;
use crate::sink::protocol::table::{Alteration, Dialect, Overrides, names, place};

const MAX_NAME_BYTES: usize = 63;

/// Matches `schema.table`. graph-node shares `public`, where only its own tables are off limits.
static GRAPH_NODES: LazyLock<Option<Regex>> = LazyLock::new(|| {
    Regex::new(
        r"(?x)^(sgd\d+|prune\d+|chain\d+|subgraphs|info|sharded|primary_public|shard_.+_subgraphs)\.
        |^public\.(deployment_schemas|unused_deployments|active_copies|chains|ens_names|db_version
        |ethereum_(networks|blocks)|eth_call_(cache|meta)|large_notifications
        |__diesel_schema_migrations)$",
    )
    .ok()
});

/// Whether the role may create a table in the schema, or else the schema.
const MAY_CREATE: &str = "
    select coalesce((select has_schema_privilege(oid, 'create') and has_schema_privilege(oid, 'usage')
                     from pg_namespace where nspname = $1),
                    has_database_privilege(current_database(), 'create'))::text";

pub fn check_names(feed: &Feed) -> Result<()> {
    let options = options(feed)?;
    let columns = feed.shape.columns.iter().map(|column| &column.name);
    let mut all = [&options.schema, &options.table].into_iter().chain(columns);
    let illegal =
        |name: &&String| name.is_empty() || name.len() > MAX_NAME_BYTES || name.contains('\0');
    if let Some(name) = all.find(illegal) {
        let cause = format!("Postgres cannot hold the name `{}`", printable(name));
        let remedy = format!("use a name of 1 to {MAX_NAME_BYTES} bytes");
        return Err(Error::definite(cause).remedy(remedy).at(place(feed)));
    }
    Ok(())
}

pub fn check_schema(feed: &Feed, has_graph_node: bool) -> Result<()> {
    let schema = options(feed)?.schema.as_str();
    let is_like_graph_nodes = (GRAPH_NODES.as_ref()).is_none_or(|own| own.is_match(&feed.target));
    let owner = if schema == "graphtap" {
        "graphtap"
    } else if schema.starts_with("pg_") || schema == "information_schema" {
        "Postgres"
    } else if is_like_graph_nodes && has_graph_node {
        "graph-node"
    } else {
        return Ok(());
    };
    let trespass = Error::definite(format!("it points into {owner}'s own schemas"));
    let remedy = "give the sink another `schema`, or another database";
    Err(trespass.remedy(remedy).at(place(feed)))
}

pub async fn check_may_create(session: &mut Session, schema: &str) -> Result<()> {
    let request = Request::reused(MAY_CREATE, [Param::text(schema)]);
    if session.json([request]).await? {
        return Ok(());
    }
    let schema = printable(&ident(schema));
    Err(Error::definite(format!(
        "the sink's role lacks the privilege to create tables in the schema {schema}"
    ))
    .remedy(format!(
        "GRANT USAGE, CREATE ON SCHEMA {schema} TO that role, or GRANT CREATE ON DATABASE \
         if there is no such schema"
    )))
}

/// Looks first, because `IF NOT EXISTS` needs the right to create even when there is nothing to do.
pub async fn create_schema(session: &mut Session, schema: &str) -> Result<()> {
    let exists = format!(
        "select from pg_namespace where nspname = {}",
        literal(schema)
    );
    if !session.exists(&exists).await? {
        session.lock("schemas").await?;
        if !session.exists(&exists).await? {
            let create = format!("create schema {}", ident(schema));
            session.run(create).await?;
        }
    }
    Ok(())
}

/// A key of a partitioned table, quoted.
fn key_with<'a>(key: &[String], partitioned_by: impl IntoIterator<Item = &'a String>) -> String {
    let more = partitioned_by
        .into_iter()
        .filter(|name| !key.contains(name));
    quoted_list(&[key, &Vec::from_iter(more.cloned())].concat())
}

/// The statement that makes the feed's new table a hypertable, if it is to be one.
pub async fn conversion(
    session: &mut Session,
    feed: &Feed,
    overrides: &Overrides,
) -> Result<Option<String>> {
    let (Some(table), options) = (hypertable::of(feed), options(feed)?) else {
        return Ok(None);
    };
    let time = &feed.shape.columns[feed.column(&table.time_column, "timestamp_column")?];
    let ty = overrides
        .get(&time.name)
        .cloned()
        .unwrap_or_else(|| natural(time.ty));
    let name = quoted_name(&options.schema, &options.table);
    hypertable::conversion(session, table, &name, &ty.base)
        .await
        .map(Some)
        .map_err(|error| error.at(place(feed)))
}

pub async fn create(session: &mut Session, tables: &[(&Feed, &Overrides)]) -> Result<()> {
    let (mut schemas, mut names) = (HashSet::new(), Vec::new());
    for (feed, overrides) in tables {
        let (session, schema) = (session.at(place(feed)), &options(feed)?.schema);
        if schemas.insert(schema) {
            create_schema(session, schema).await?;
        }
        names.push(create_table(session, feed, overrides).await?);
    }
    let names = Vec::from_iter(names.iter().map(String::as_str));
    session.revoke_defaults(&names, "SELECT").await
}

/// Returns its name.
async fn create_table(session: &mut Session, feed: &Feed, overrides: &Overrides) -> Result<String> {
    let options = options(feed)?;
    let columns = feed.shape.columns.iter().map(|column| {
        let ty = overrides.get(&column.name).cloned();
        Details::definition(column, &ty.unwrap_or_else(|| natural(column.ty)))
    });
    let (name, columns) = (
        quoted_name(&options.schema, &options.table),
        join(columns, ", "),
    );
    let time = hypertable::of(feed).map(|table| &table.time_column);
    let key = key_with(&names(&feed.shape, &feed.key()), time);
    let create = format!("create table {name} ({columns}, primary key ({key}))");
    session.change(Request::once(create, [])).await?;
    if let Some(conversion) = conversion(session, feed, overrides).await? {
        session.run(conversion).await?;
    }
    // A history with true ranges is kept to be asked "as of a block", for all entities or for one.
    let range = overrides.get("block_range");
    if feed.history && range.is_some_and(|ty| ty.base == "int4range") {
        let by_block = format!("create index on {name} using gist (block_range)");
        session.run(by_block).await?;
        if feed.shape.position("id").is_some() && !overrides.contains_key("id") {
            let by_id = format!("create index on {name} (id, lower(block_range))");
            session.run(by_id).await?;
        }
    }
    Ok(name)
}

pub async fn alter(session: &mut Session, target: &Target, what: Alteration<'_>) -> Result<()> {
    let table = &target.table;
    if let Alteration::Columns = what {
        let dependents = Dependents::find(session, target).await?;
        dependents.drop_views(session).await?;
        session.run(alter_columns(target)).await?;
        return dependents.create_views(session).await;
    }
    if let Some(key) = table.details.indexes.iter().find(|index| index.primary) {
        let nullable = key.columns.iter();
        let nullable = nullable.map(|name| format!(", alter column {} drop not null", ident(name)));
        let (name, constraint, nullable) = (&table.name, ident(&key.name), join(nullable, ""));
        let sql = format!("alter table {name} drop constraint {constraint}{nullable}");
        session.run(sql).await?;
    }
    let Alteration::Key(key) = what else {
        return Ok(());
    };
    let newest = table.column("vid").map_or("ctid", |_| "vid");
    add_key(
        session,
        &target.feed,
        &table.name,
        &key_with(key, &table.details.partitioned_by),
        newest,
    )
    .await
}

fn alter_columns(target: &Target) -> String {
    let definition = |column| Details::definition(column, &target.wanted_type(column));
    let added = target
        .missing()
        .map(|column| format!("add column {}", definition(column)));
    let retyped = target.mistyped().map(|(column, stored)| {
        let (name, to) = (ident(&column.name), target.wanted_type(column));
        let value = match stored.ty == natural(column.ty) {
            true => cast(&name, column.ty, &to),
            false => format!("{name}::{}", to.base),
        };
        format!("alter column {name} type {} using {value}", to.full)
    });
    format!(
        "alter table {} {}",
        target.table.name,
        join(added.chain(retyped), ", ")
    )
}

/// Where a key repeats, the row with the highest `newest` stays.
pub async fn add_key(
    session: &mut Session,
    feed: &Feed,
    table: &str,
    key: &str,
    newest: &str,
) -> Result<()> {
    let add = format!("alter table {table} add primary key ({key})");
    match session.attempt(&add, true).await? {
        Err(error) if error.code() == Some(&SqlState::UNIQUE_VIOLATION) => {}
        result => {
            return result
                .map(drop)
                .map_err(|error| explain(error).at(place(feed)));
        }
    }
    session.run(WORK_MEM).await?;
    let remove = format!(
        "with older as (delete from {table} where ctid = any (array(
            select ctid from (
                select ctid, row_number() over (partition by {key} order by {newest} desc, ctid desc)
                from {table}) ranked
            where row_number > 1)) returning 1)
         select count(*)::text from older"
    );
    let older: u64 = session.json([Request::once(remove, [])]).await?;
    tracing::warn!(
        "{}: the load found more than one live version of a key; the newest wins over {older} older",
        place(feed)
    );
    session.run(add).await
}
