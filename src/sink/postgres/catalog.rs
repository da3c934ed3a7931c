//! A sink table as Postgres's catalog describes it.

use std::collections::HashSet;
use std::sync::{Arc, LazyLock};

use serde::Deserialize;
use tokio_postgres::Row;

use super::guard::{BINDS_ROLE, IS_CHILD, Part, SIGNATURE};
use super::options::PostgresOptions;
use super::request::{Param, Request};
use super::session::Session;
use super::types;
use crate::database::ident;
use crate::model::{Column, Error, GID_COLUMN, Result, Type, printable};
use crate::sink::Feed;
use crate::sink::protocol::table::{self, Dialect, Key, SqlType, TableColumn, names};

pub type Table = table::Table<Details>;
pub type Target = table::Target<Details>;

static DESCRIBE: LazyLock<Arc<str>> = LazyLock::new(|| {
    let sql = include_str!("describe.sql").replace("{signature}", &SIGNATURE);
    let sql = sql.replace("{binds_role}", BINDS_ROLE);
    sql.replace("{is_child}", IS_CHILD).into()
});

/// With parameters of its own, [`DESCRIBE`] would be planned anew for each of its first five runs,
/// which takes ten times as long as to run it.
const NAME_TABLES: &str = "select set_config('graphtap.tables', $1::text, true)";

const DIMENSIONS: &str = "
    select coalesce(json_agg(column_name), '[]')::text from timescaledb_information.dimensions
    where hypertable_schema = $1::name and hypertable_name = $2::name";

/// More than partition any table, and few enough to try every subset.
const MAX_PARTITION_COLUMNS: usize = 6;

#[derive(Deserialize)]
struct Description {
    oid: u32,
    is_table: bool,
    owned: bool,
    has_timescale: bool,
    columns: Vec<TableColumn>,
    #[serde(flatten)]
    details: Details,
}

#[derive(Debug, Deserialize)]
pub struct Details {
    /// In order of OID.
    pub parts: Vec<Part>,
    /// The sink's, quoted.
    pub role: String,
    pub missing_privileges: Vec<String>,
    /// The columns that are `GENERATED ALWAYS AS` an expression.
    pub computed: Vec<String>,
    /// The columns whose collation takes different texts as equal.
    pub loosely_collated: Vec<String>,
    /// The columns that decide a row's partition, or its chunk in a hypertable.
    pub partitioned_by: Vec<String>,
    /// The first column of each index.
    pub index_starts: Vec<String>,
    pub unlogged: Vec<String>,
    pub foreign_partitions: Vec<String>,
    /// The tables that inherit from it and are no partitions.
    pub children: Vec<String>,
    /// The rules that replace a statement, or that `ON CONFLICT` cannot go with.
    pub rules: Vec<String>,
    /// The user's triggers and rules that are enabled.
    pub triggers: Vec<String>,
    /// Those that bind this role, if row security does.
    pub policies: Option<Vec<Policy>>,
    pub foreign_keys: Vec<ForeignKey>,
    /// Unique and exclusion indexes, the primary key first.
    pub indexes: Vec<Index>,
}

#[derive(Debug, Deserialize)]
pub struct Policy {
    pub name: String,
    /// As `pg_policy.polcmd`.
    pub command: char,
    pub permissive: bool,
    /// Whether its `USING` is `true`, if it has one.
    pub shows_all: Option<bool>,
}

#[derive(Debug, Deserialize)]
pub struct ForeignKey {
    pub name: String,
    /// The table that refers.
    pub table: String,
    /// That is the described one.
    pub outgoing: bool,
    pub other_schema: String,
    pub other_table: String,
    pub on_delete: Action,
    pub on_update: Action,
    pub deferrable: bool,
    pub referenced: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
pub enum Action {
    #[serde(rename = "a")]
    None,
    #[serde(rename = "r")]
    Restrict,
    #[serde(rename = "c")]
    Cascade,
    #[serde(rename = "n")]
    SetNull,
    #[serde(rename = "d")]
    SetDefault,
}

impl ForeignKey {
    /// Checked at the end of each statement. `RESTRICT` is never deferred.
    pub fn immediate(&self) -> bool {
        !self.deferrable || [self.on_delete, self.on_update].contains(&Action::Restrict)
    }
}

#[derive(Debug, Deserialize)]
pub struct Index {
    pub name: String,
    pub primary: bool,
    /// Checked row by row.
    pub immediate: bool,
    /// `ON CONFLICT` can use it.
    pub arbiter: bool,
    /// Its key, less the expressions.
    pub columns: Vec<String>,
    /// Every column that it depends on.
    pub reads: Vec<String>,
    /// Two rows conflict only if they are equal, and not NULL, in `columns`.
    pub by_equality: bool,
    pub loosely_collated: bool,
    /// A foreign key or a view relies on it.
    pub depended_on: bool,
}

impl Index {
    /// What is left of the index without some of the columns that partition the table: see `partitions`.
    fn keys_within(&self, partitioned_by: &[String]) -> Vec<Key> {
        let mut keys = vec![self.columns.clone()];
        let optional = partitioned_by
            .iter()
            .filter(|name| self.columns.contains(name));
        for name in optional.take(MAX_PARTITION_COLUMNS) {
            for mut key in keys.clone() {
                key.retain(|column| column != name);
                keys.push(key);
            }
        }
        let key = |columns| Key {
            columns,
            primary: false,
        };
        keys.into_iter().skip(1).map(key).collect()
    }
}

impl Dialect for Details {
    const LOADS_WITHOUT_KEY: bool = true;

    fn quote(name: &str) -> String {
        ident(name)
    }

    fn natural(ty: Type) -> SqlType {
        types::natural(ty)
    }

    fn holds(wide: &str, narrow: &str) -> bool {
        types::holds(wide, narrow)
    }

    fn definition(column: &Column, ty: &SqlType) -> String {
        let opaque = column.name == GID_COLUMN && ty.full == "text";
        let collation = if opaque { " collate \"C\"" } else { "" };
        format!("{} {}{collation}", ident(&column.name), ty.full)
    }

    fn retype(column: &Column, ty: &SqlType) -> String {
        format!("ALTER COLUMN {} TYPE {}", ident(&column.name), ty.full)
    }
}

pub fn quoted_name(schema: &str, table: &str) -> String {
    format!("{}.{}", ident(schema), ident(table))
}

pub fn table_name(feed: &Feed) -> Result<String> {
    let options: &PostgresOptions = feed.options.get()?;
    Ok(quoted_name(&options.schema, &options.table))
}

/// The database's identity, and which it has of the tables by which graphtap and graph-node show.
pub async fn survey(session: &mut Session) -> Result<(String, HashSet<String>)> {
    let sql = "
        select json_build_array(concat(pg_postmaster_start_time(), current_database()), array(
            select relname from pg_class c join pg_namespace n on n.oid = relnamespace
            where (nspname, relname) in (('graphtap', 'checkpoints'), ('graphtap', 'feeds'),
                                         ('public', 'deployment_schemas'))))::text";
    session.json([Request::once(sql, [])]).await
}

pub async fn exists(session: &mut Session, schema: &str, table: &str) -> Result<bool> {
    let sql = "select exists (select from pg_class c join pg_namespace n on n.oid = relnamespace
                              where nspname = $1::name and relname = $2::name)::text";
    let request = Request::reused(sql, [schema, table].map(Param::text));
    session.json([request]).await
}

/// Each table, by schema and name and without its registrations; and the reply to `also`. All take
/// one round trip, or two where there is TimescaleDB.
pub async fn describe(
    session: &mut Session,
    names: &[[&str; 2]],
    also: Option<Request>,
) -> Result<(Vec<Result<Option<Table>>>, Vec<Row>)> {
    let mut requests = vec![
        Request::reused(NAME_TABLES, [Param::json(&names)]),
        Request::reused(DESCRIBE.clone(), []),
    ];
    requests.extend(also);
    let mut replies = session.read_each(requests).await?.into_iter().skip(1);
    let (rows, also) = (replies.next().unwrap_or_default(), replies.next());
    let found = rows.chunks(1).map(|row| session.parse(row));
    let mut found: Vec<Option<Description>> = found.collect::<Result<_>>()?;
    if found.iter().flatten().any(|table| table.has_timescale) {
        let request = |name: &[&str; 2]| Request::reused(DIMENSIONS, name.map(Param::text));
        let replies = session
            .read_each(names.iter().map(request).collect())
            .await?;
        for (table, reply) in found.iter_mut().zip(replies) {
            if let Some(table) = table {
                let dimensions: Vec<String> = session.parse(&reply)?;
                table.details.partitioned_by.extend(dimensions);
            }
        }
    }
    let tables = found.into_iter().zip(names);
    let tables = tables.map(|(found, name)| found.map(|found| described(*name, found)).transpose());
    Ok((tables.collect(), also.unwrap_or_default()))
}

fn described([schema, table]: [&str; 2], found: Description) -> Result<Table> {
    if !found.is_table {
        let cause = format!("`{schema}.{table}` exists, but is not a table");
        return Err(Error::definite(printable(&cause)).remedy("give the sink another `table`"));
    }
    let (name, mut details) = (quoted_name(schema, table), found.details);
    for root in details
        .parts
        .iter_mut()
        .filter(|part| part.oid == found.oid)
    {
        root.name = Some(name.clone());
    }
    let stored = |part: &Part| Some((part.oid.into(), part.file?.into()));
    let key = |index: &Index| Key {
        columns: index.columns.clone(),
        primary: index.primary,
    };
    let arbiters = || details.indexes.iter().filter(|index| index.arbiter);
    let narrower = arbiters().flat_map(|index| index.keys_within(&details.partitioned_by));
    let other = |key: &ForeignKey| format!("{}.{}", key.other_schema, key.other_table);
    Ok(Table {
        name,
        id: found.oid.into(),
        storage: details.parts.iter().filter_map(stored).collect(),
        owned: found.owned,
        columns: found.columns,
        keys: arbiters().map(key).chain(narrower).collect(),
        linked: details.foreign_keys.iter().map(other).collect(),
        plain: details.indexes.iter().all(|i| i.primary && !i.depended_on)
            && details.foreign_keys.is_empty()
            && details.triggers.is_empty()
            && details.partitioned_by.is_empty()
            && details.policies.is_none(),
        registrations: Vec::new(),
        details,
    })
}

/// The indexes under which a row may need a value that another row gives up in the same transaction.
pub fn contended_indexes(target: &Target) -> impl Iterator<Item = &Index> {
    let shape = &target.feed.shape;
    let mut identities = vec![vec![GID_COLUMN.to_owned()]];
    identities.extend(target.key().map(<[String]>::to_vec));
    identities.extend(shape.widens.then(|| names(shape, &shape.key)));
    target.table.details.indexes.iter().filter(move |index| {
        let within = |key: &Vec<String>| key.iter().all(|name| index.columns.contains(name));
        index.immediate
            && index
                .reads
                .iter()
                .any(|name| shape.position(name).is_some())
            && !identities.iter().any(within)
    })
}

/// Whether a constraint that holds at every block could fail between two statements.
pub fn is_constrained(target: &Target) -> bool {
    let mut foreign_keys = target.table.details.foreign_keys.iter();
    foreign_keys.any(ForeignKey::immediate) || contended_indexes(target).next().is_some()
}
