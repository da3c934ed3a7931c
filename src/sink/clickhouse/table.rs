//! Makes a feed's table, or checks that an existing one fits.

use serde::Deserialize;

use super::layout::{Layout, NULL_LISTS, Slot};
use super::options::ClickHouseOptions;
use super::server::{Server, ident, literal};
use super::types::{ColumnType, default_name};
use crate::checkpoint::FORMAT;
use crate::model::{Error, Result, nearest, printable};
use crate::sink::Feed;

const VERSION: &str = "_gs_version";
/// So that a power cut cannot keep a checkpoint and lose the rows before it.
pub const DURABLE: &str = "fsync_after_insert = 1, fsync_part_directory = 1";

#[derive(clickhouse::Row, Deserialize)]
pub struct Existing {
    pub name: String,
    pub incarnation: String,
    engine_full: String,
    sorting_key: String,
    comment: String,
}

#[derive(clickhouse::Row, Deserialize)]
struct ExistingColumn {
    name: String,
    type_name: String,
    is_in_sorting_key: u8,
}

/// Those of the tables that exist.
pub async fn find(
    server: &Server,
    tables: impl IntoIterator<Item = &str>,
) -> Result<Vec<Existing>> {
    // Only some database engines give tables a UUID; a table of ours has its time in its comment.
    let sql = format!(
        "SELECT name, if(empty(uuid), comment, toString(uuid)) AS incarnation, engine_full, \
         sorting_key, comment FROM system.tables WHERE database = {} AND name IN ({})",
        literal(&server.database),
        Vec::from_iter(tables.into_iter().map(literal)).join(", ")
    );
    server.fetch(&sql).await
}

/// Starts the comment of a table that graphtap made.
pub fn mark() -> String {
    format!("graphtap format {FORMAT}")
}

pub fn options(feed: &Feed) -> Result<&ClickHouseOptions> {
    feed.options.get()
}

/// The table that a feed needs.
pub struct Wanted<'a> {
    server: &'a Server,
    feed: &'a Feed,
    options: &'a ClickHouseOptions,
    /// The type of each of the feed's columns, as the server spells it.
    types: Vec<String>,
    /// The sort key. It ends with `_gs_gid`, since it cannot be widened once the table is shared.
    order: Vec<usize>,
}

/// What is to be done with the table as it is.
pub enum Fit {
    Ready(Layout),
    After(String),
}

impl<'a> Wanted<'a> {
    pub async fn new(server: &'a Server, feed: &'a Feed) -> Result<Self> {
        let (options, shape) = (options(feed)?, &feed.shape);
        let mut order = match options.order() {
            None => shape.key.clone(),
            Some(names) => names
                .iter()
                .map(|name| feed.column(name, "primary_key_override"))
                .collect::<Result<_>>()?,
        };
        if !order.contains(&shape.gid()) {
            order.push(shape.gid());
        }
        let mut types = Vec::new();
        for (index, column) in shape.columns.iter().enumerate() {
            let Some(asked) = options.schema_override.get(&column.name) else {
                let is_key = index == shape.gid() || shape.key.contains(&index);
                types.push(default_name(column.ty, !is_key));
                continue;
            };
            let place = format!("`schema_override` of `{}`", printable(&column.name));
            let sql = format!(
                "SELECT toTypeName(defaultValueOfTypeName({}))",
                literal(asked)
            );
            let name: Vec<String> = server.fetch(&sql).await.map_err(|error| error.at(&place))?;
            let name = name.concat();
            if ColumnType::parse(&name, column.ty).is_none() {
                return Err(Error::definite(format!("{name} cannot hold a {} exactly", column.ty))
                    .remedy("use an integer, Decimal, DateTime, String or FixedString type, or an Array of one")
                    .at(place));
            }
            types.push(name);
        }
        Ok(Self {
            server,
            feed,
            options,
            types,
            order,
        })
    }

    fn version(&self) -> &str {
        self.options
            .version_column_name
            .as_deref()
            .unwrap_or(VERSION)
    }

    /// Goldsky's name for one of our columns, unless the entity has a field of that name.
    fn own_name(&self, usual: &str) -> String {
        match self.feed.shape.position(usual) {
            Some(_) => format!("_gs_{usual}"),
            None => usual.into(),
        }
    }

    /// The columns that graphtap writes, with their types.
    fn columns(&self, deleted: &str) -> Vec<(String, String)> {
        let columns = &self.feed.shape.columns;
        let mut all = Vec::from_iter(
            columns
                .iter()
                .map(|c| c.name.clone())
                .zip(self.types.clone()),
        );
        if self.types.iter().any(|name| name.starts_with("Array(")) {
            all.push((NULL_LISTS.into(), "Array(LowCardinality(String))".into()));
        }
        all.push((self.version().into(), "UInt128".into()));
        all.push((deleted.into(), "UInt8".into()));
        all
    }

    fn order_names(&self) -> Vec<&str> {
        self.names(&self.order)
    }

    fn names(&self, indexes: &[usize]) -> Vec<&str> {
        let columns = indexes
            .iter()
            .filter_map(|index| self.feed.shape.columns.get(*index));
        columns.map(|column| column.name.as_str()).collect()
    }

    fn create(&self) -> String {
        let deleted = self.own_name("is_deleted");
        let columns = self.columns(&deleted);
        let mut columns = Vec::from_iter(
            columns
                .iter()
                .map(|(name, ty)| format!("{} {ty}", ident(name))),
        );
        columns.push(format!(
            "{} DateTime DEFAULT now()",
            ident(&self.own_name("insert_time"))
        ));
        format!(
            "CREATE TABLE IF NOT EXISTS {} ({}) ENGINE = ReplacingMergeTree({}, {}) ORDER BY ({}) \
             SETTINGS allow_nullable_key = 1, {DURABLE} COMMENT {}",
            self.server.qualify(&self.options.table),
            columns.join(", "),
            ident(self.version()),
            ident(&deleted),
            Vec::from_iter(self.order_names().into_iter().map(ident)).join(", "),
            literal(&format!("{}, made {}", mark(), chrono::Utc::now())),
        )
    }

    /// Changes nothing.
    pub async fn fit(&self) -> Result<Fit> {
        let version = self.version();
        if self.feed.shape.position(version).is_some()
            || matches!(version, "is_deleted" | "insert_time")
        {
            return Err(Error::definite(format!(
                "another column is named `{}`",
                printable(version)
            ))
            .remedy("give `version_column_name` a name of its own, or leave it out"));
        }
        let Some(table) = find(self.server, [self.options.table.as_str()])
            .await?
            .pop()
        else {
            return Ok(Fit::After(self.create()));
        };
        let sql = format!(
            "SELECT name, type AS type_name, is_in_sorting_key FROM system.columns \
             WHERE database = {} AND table = {}",
            literal(&self.server.database),
            literal(&table.name)
        );
        let existing: Vec<ExistingColumn> = self.server.fetch(&sql).await?;
        let deleted = self.check_engine(&table)?;
        self.check_order(&table, &existing)?;

        let (mut slots, mut additions) = (Vec::new(), Vec::new());
        let wanted = self.columns(&deleted);
        for (index, (name, wanted)) in wanted.iter().enumerate() {
            let Some(found) = existing.iter().find(|column| column.name == *name) else {
                additions.push(format!("ADD COLUMN IF NOT EXISTS {} {wanted}", ident(name)));
                continue;
            };
            let other_type = || {
                let (name, found) = (printable(name), printable(&found.type_name));
                Error::definite(format!("the column `{name}` is {found}, not {wanted}"))
                    .remedy("alter the column, or give its type in `schema_override`")
            };
            match self.feed.shape.columns.get(index) {
                Some(column) => {
                    let types = ColumnType::parse(&found.type_name, column.ty)
                        .zip(ColumnType::parse(wanted, column.ty));
                    let (ty, _) = types
                        .filter(|(found, wanted)| found.matches(wanted))
                        .ok_or_else(other_type)?;
                    slots.push(Slot {
                        column: column.clone(),
                        ty,
                        type_name: found.type_name.clone(),
                        sorts: found.is_in_sorting_key != 0,
                    });
                }
                None if found.type_name == *wanted => {}
                None => return Err(other_type().remedy("alter the column, or drop the table")),
            }
        }
        let name = self.server.qualify(&table.name);
        if additions.is_empty() {
            return Ok(Fit::Ready(Layout::new(
                name,
                table.incarnation,
                slots,
                version,
                &deleted,
            )));
        }
        let alter = format!("ALTER TABLE {name} {}", additions.join(", "));
        if table.comment.starts_with(&mark()) {
            return Ok(Fit::After(alter));
        }
        Err(Error::definite("the table lacks columns").remedy(printable(&alter)))
    }

    /// Returns the name of the column that marks deletes.
    fn check_engine(&self, table: &Existing) -> Result<String> {
        let engine = table
            .engine_full
            .split(" ORDER BY ")
            .next()
            .unwrap_or_default();
        let plain = engine.replace('`', "");
        let version = self.version();
        let replaces = |deleted: &&str| {
            let arguments = ['(', ' '].map(|before| format!("{before}{version}, {deleted})"));
            plain.contains("ReplacingMergeTree(") && arguments.iter().any(|end| plain.contains(end))
        };
        let free = |name: &&str| self.feed.shape.position(name).is_none();
        let deleted = ["is_deleted", "_gs_is_deleted"]
            .into_iter()
            .filter(free)
            .find(replaces);
        deleted.map(Into::into).ok_or_else(|| {
            let (engine, deleted) = (printable(engine), self.own_name("is_deleted"));
            Error::definite(format!(
                "the table's engine is {engine}, not ReplacingMergeTree({version}, {deleted})"
            ))
            .remedy("name another table, or drop this one so that graphtap makes it")
        })
    }

    /// A sort key must tell rows apart, and hold only what a delete carries.
    fn check_order(&self, table: &Existing, columns: &[ExistingColumn]) -> Result<()> {
        let shape = &self.feed.shape;
        let bare = Vec::from_iter(
            table
                .sorting_key
                .split(", ")
                .map(|part| part.trim_matches('`')),
        );
        let has = |indexes: &[usize]| self.names(indexes).iter().all(|name| bare.contains(name));
        let known = [self.order_names(), self.names(&shape.key)].concat();
        let mut sorting = columns
            .iter()
            .filter(|column| column.is_in_sorting_key != 0);
        let problem =
            if let Some(stray) = sorting.find(|column| !known.contains(&column.name.as_str())) {
                format!(
                    "`{}` is not in the stream's key or `primary_key_override`",
                    stray.name
                )
            } else if !has(&[shape.gid()]) && !has(&self.feed.key()) {
                "that would merge different rows".into()
            } else {
                return Ok(());
            };
        let problem = format!(
            "the table is ordered by ({}), but {problem}",
            table.sorting_key
        );
        let order = printable(&self.order_names().join(", "));
        Err(Error::definite(printable(&problem)).remedy(format!(
            "make it again with ORDER BY ({order}), or drop it so that graphtap does"
        )))
    }
}

/// With `{entity}`, a sink's override need only apply to one of its feeds.
pub fn check_overrides(feed: &Feed, all: &[std::sync::Arc<Feed>]) -> Result<()> {
    let siblings = all.iter().filter(|other| other.sink == feed.sink);
    let known = Vec::from_iter(
        siblings
            .flat_map(|other| &other.shape.columns)
            .map(|c| &c.name),
    );
    match options(feed)?
        .schema_override
        .keys()
        .find(|name| !known.contains(name))
    {
        None => Ok(()),
        Some(name) => Err(Error::definite(format!(
            "`schema_override` names an unknown column `{}`",
            printable(name)
        ))
        .remedy(nearest(name, known))),
    }
}
