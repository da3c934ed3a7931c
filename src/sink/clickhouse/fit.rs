//! Makes a feed's table, or checks that an existing one fits.

use serde::Deserialize;

use super::definition::{DURABLE, Definition, mark};
use super::options::ClickHouseOptions;
use super::server::{SCAN_TIMEOUT, Server, TIMEOUT};
use super::sql::{ident, list, literal};
use super::table::{NULL_LISTS, Slot, Table, belongs_to};
use super::types::{ColumnType, default_name};
use crate::model::{Error, FeedId, GID_COLUMN, Result, printable};
use crate::sink::Feed;
use crate::sink::protocol::upsert::Placement;

#[derive(clickhouse::Row, Deserialize)]
struct Existing {
    name: String,
    type_name: String,
    default_kind: String,
    is_in_sorting_key: bool,
    is_in_partition_key: bool,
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
    Ready(Table),
    After(String),
}

impl<'a> Wanted<'a> {
    pub async fn new(server: &'a Server, feed: &'a Feed) -> Result<Self> {
        let (options, shape) = (feed.options.get::<ClickHouseOptions>()?, &feed.shape);
        let version = options.version_column();
        if shape.position(version).is_some()
            || ["is_deleted", "insert_time", NULL_LISTS].contains(&version)
        {
            return Err(Error::definite(format!(
                "another column is named `{}`",
                printable(version)
            ))
            .remedy("give `version_column_name` a name of its own, or leave it out"));
        }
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
            let name = server.fetch::<String>(TIMEOUT, &sql).await;
            let name = name.map_err(|error| error.at(&place))?.concat();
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

    /// Goldsky's name for one of our columns, unless the entity has a field of that name.
    fn own_name(&self, usual: &str) -> String {
        match self.feed.shape.position(usual) {
            Some(_) => format!("_gs_{usual}"),
            None => usual.into(),
        }
    }

    /// The columns that graphtap writes, with their types.
    fn columns<'b>(&'b self, deleted: &'b str) -> Vec<(&'b str, &'b str)> {
        let names = self.feed.shape.columns.iter().map(|column| &*column.name);
        let mut all = Vec::from_iter(names.zip(self.types.iter().map(String::as_str)));
        if self.types.iter().any(|name| name.starts_with("Array(")) {
            all.push((NULL_LISTS, "Array(LowCardinality(String))"));
        }
        all.extend([
            (self.options.version_column(), "UInt128"),
            (deleted, "UInt8"),
        ]);
        all
    }

    fn names(&self, indexes: &[usize]) -> Vec<&str> {
        let columns = indexes
            .iter()
            .filter_map(|index| self.feed.shape.columns.get(*index));
        columns.map(|column| column.name.as_str()).collect()
    }

    fn create(&self) -> String {
        let deleted = self.own_name("is_deleted");
        let columns = self.columns(&deleted).into_iter();
        format!(
            "CREATE TABLE IF NOT EXISTS {} ({}, {} DateTime DEFAULT now()) \
             ENGINE = ReplacingMergeTree({}, {}) ORDER BY ({}) \
             SETTINGS allow_nullable_key = 1, {DURABLE} COMMENT {}",
            self.server.qualify(&self.options.table),
            list(columns.map(|(name, ty)| format!("{} {ty}", ident(name)))),
            ident(&self.own_name("insert_time")),
            ident(self.options.version_column()),
            ident(&deleted),
            list(self.names(&self.order).into_iter().map(ident)),
            literal(&format!("{}, made {}", mark(), chrono::Utc::now())),
        )
    }

    /// Changes nothing.
    pub async fn fit(&self) -> Result<Fit> {
        let Some(table) = Definition::find(self.server, &[&self.options.table])
            .await?
            .pop()
        else {
            return Ok(Fit::After(self.create()));
        };
        let deleted = self.check_engine(&table)?;
        let wanted = self.columns(deleted);
        let names = Vec::from_iter(wanted.iter().map(|(name, _)| *name));
        table.check(self.server, &names).await?;
        let sql = format!(
            "SELECT name, type AS type_name, default_kind, is_in_sorting_key, is_in_partition_key \
             FROM system.columns WHERE database = {} AND table = {}",
            literal(&self.server.database),
            literal(&table.name)
        );
        let existing: Vec<Existing> = self.server.fetch(TIMEOUT, &sql).await?;
        let has_gid = existing.iter().any(|column| column.name == GID_COLUMN);
        let has_others = has_gid && !table.sorts_by(GID_COLUMN) && self.has_other_writers().await?;
        self.check_keys(&table, &existing, has_others)?;

        let qualified = self.server.qualify(&table.name);
        let (mut slots, mut placement, mut header, mut additions) =
            (vec![], vec![], vec![], vec![]);
        for (index, &(name, wanted)) in wanted.iter().enumerate() {
            let Some(found) = existing.iter().find(|column| column.name == name) else {
                additions.push(format!("ADD COLUMN IF NOT EXISTS {} {wanted}", ident(name)));
                continue;
            };
            let misfit = |what: &str, remedy: &str| {
                let change = format!(
                    "ALTER TABLE {qualified} MODIFY COLUMN {} {remedy}",
                    ident(name)
                );
                Error::definite(printable(&format!("the column `{name}` is {what}")))
                    .remedy(printable(&change))
            };
            let other_type = |or| {
                misfit(
                    &format!("{}, not {wanted}", found.type_name),
                    &format!("{wanted}{or}"),
                )
            };
            let kind = found.default_kind.as_str();
            if !matches!(kind, "" | "DEFAULT") {
                let cause = format!("{kind}, so it does not store what graphtap writes");
                return Err(misfit(&cause, &format!("REMOVE {kind}")));
            }
            header.push((name, found.type_name.as_str()));
            let Some(column) = self.feed.shape.columns.get(index) else {
                match found.type_name == wanted {
                    true => continue,
                    false => return Err(other_type("")),
                }
            };
            let [ty, usual] = [&found.type_name, wanted].map(|ty| ColumnType::parse(ty, column.ty));
            let ty = ty.filter(|ty| usual.is_some_and(|usual| ty.matches(&usual)));
            slots.push(Slot {
                column: column.clone(),
                ty: ty.ok_or_else(|| other_type(", or give its type in `schema_override`"))?,
                type_name: found.type_name.clone(),
            });
            placement.push(match found.is_in_sorting_key || found.is_in_partition_key {
                false => Placement::None,
                true if table.sorts_by(name) => Placement::Key,
                true => Placement::Indirect,
            });
        }
        if additions.is_empty() {
            let table = Table::new(
                qualified,
                table.digest,
                self.options,
                &header,
                slots,
                placement,
            );
            return Ok(Fit::Ready(table));
        }
        let alter = format!("ALTER TABLE {qualified} {}", additions.join(", "));
        if table.comment.starts_with(&mark()) {
            return Ok(Fit::After(alter));
        }
        Err(Error::definite("the table lacks columns").remedy(printable(&alter)))
    }

    /// Once the feed has rows there, the table is not searched for those of other programs.
    async fn has_other_writers(&self) -> Result<bool> {
        let any = async |condition: &str| {
            let table = self.server.qualify(&self.options.table);
            let sql = format!("SELECT toUInt8(1) FROM {table} WHERE {condition} LIMIT 1");
            self.server
                .fetch::<u8>(SCAN_TIMEOUT, &sql)
                .await
                .map(|rows| !rows.is_empty())
        };
        let foreign = format!("NOT match({GID_COLUMN}, '{}')", FeedId::gid_pattern());
        Ok(self.feed.keys_overlap
            || !any(&belongs_to(&self.feed.id)).await? && any(&foreign).await?)
    }

    /// Returns the name of the column that marks deletes.
    fn check_engine(&self, table: &Definition) -> Result<&'static str> {
        let version = self.options.version_column();
        let fits = |name: &&str| {
            self.feed.shape.position(name).is_none() && table.replaces_by(&[version, name])
        };
        let deleted = ["is_deleted", "_gs_is_deleted"].into_iter().find(fits);
        deleted.ok_or_else(|| {
            let error = table.other_engine(&format!("{version}, {}", self.own_name("is_deleted")));
            error.remedy("name another table, or drop this one so that graphtap makes it")
        })
    }

    /// The sort key must tell rows apart, and a tombstone must land where its row is.
    fn check_keys(&self, table: &Definition, columns: &[Existing], has_others: bool) -> Result<()> {
        let (shape, order) = (&self.feed.shape, self.names(&self.order));
        let unwritten = |column: &&Existing| shape.position(&column.name).is_none();
        if let Some(column) = columns
            .iter()
            .filter(unwritten)
            .find(|column| column.is_in_partition_key)
        {
            return Err(Error::definite(format!(
                "the table is partitioned by `{}`, which is not a column of the stream, so a delete \
                 could miss its row",
                printable(&column.name)
            ))
            .remedy("make it again, with only the stream's own columns in PARTITION BY"));
        }
        let sorts_by = |key: &[usize]| self.names(key).iter().all(|name| table.sorts_by(name));
        let known = [order.clone(), self.names(&shape.key)].concat();
        let mut sorting = columns.iter().filter(|column| column.is_in_sorting_key);
        let problem = match sorting.find(|column| !known.contains(&column.name.as_str())) {
            Some(stray) => format!(
                "`{}` is not in the stream's key or `primary_key_override`",
                stray.name
            ),
            None if sorts_by(&[shape.gid()]) => return Ok(()),
            None if has_others => "that would merge its rows with those of other writers".into(),
            None if sorts_by(&self.feed.key()) => return Ok(()),
            None => "that would merge different rows".into(),
        };
        let problem = format!(
            "the table is ordered by ({}), but {problem}",
            table.sorting_key
        );
        Err(Error::definite(printable(&problem)).remedy(format!(
            "make it again with ORDER BY ({}), or drop it so that graphtap does",
            printable(&order.join(", "))
        )))
    }
}
