//! SQL about rows. A table's are called `t`; new ones are called `s`, with the feed's columns as
//! `c0`, `c1` and so on.

use super::catalog::Target;
use super::options::PostgresOptions;
use super::partitions::extra_columns;
use super::types::cast;
use crate::database::{ident, literal};
use crate::model::{Block, Error, FeedId, GID_COLUMN, Result};
use crate::sink::protocol::table::{RowSet, names, place};
use crate::sink::{Feed, Keep};

pub fn options(feed: &Feed) -> Result<&PostgresOptions> {
    feed.options.get()
}

pub fn join(parts: impl IntoIterator<Item = String>, separator: &str) -> String {
    Vec::from_iter(parts).join(separator)
}

pub fn quoted_list(names: &[String]) -> String {
    join(names.iter().map(|name| ident(name)), ", ")
}

/// `c0 bigint, c1 text` and so on.
pub fn numbered_columns(feed: &Feed) -> String {
    let columns = feed.shape.columns.iter().enumerate();
    let columns = columns.map(|(n, column)| format!("c{n} {}", column.ty.postgres_name()));
    join(columns, ", ")
}

pub fn staging_table(feed: &FeedId) -> String {
    format!("graphtap.{}", ident(&format!("load_{feed}")))
}

/// Holds where `t` is among these rows, and is never NULL.
pub fn among(rows: RowSet<'_>) -> String {
    let (gid, length) = (format!("t.{GID_COLUMN}::text"), FeedId::LENGTH);
    // Postgres takes eight times as long over the counted repeats of `FeedId::gid_pattern`.
    let lengths = format!("{}-{}", "_".repeat(length), "_".repeat(32));
    let mirrored = format!("({gid} like '{lengths}' and {gid} ~ '^[0-9a-f]*-[0-9a-f]*$')");
    match rows {
        RowSet::All => "true".into(),
        RowSet::Nothing => "false".into(),
        RowSet::WrittenBy(feed) => {
            format!(
                "(starts_with({gid}, {}) is true)",
                literal(&format!("{feed}-"))
            )
        }
        RowSet::Mirrored => format!("({mirrored} is true)"),
        RowSet::Foreign => format!("({mirrored} is not true)"),
    }
}

/// Holds where `range`, a version's block range as text, had ended by `block`.
pub fn closed_by(range: &str, block: Block) -> String {
    format!(r"((substring({range} from ',(\d+)\)$')::numeric <= {block}) is true)")
}

/// Holds where `t` outlives a load.
pub fn kept(feed: &Feed, keep: Keep) -> String {
    match keep {
        Keep::Nothing => "false".into(),
        Keep::Everything => "true".into(),
        Keep::ClosedBy { column, block } => {
            let range = quoted_list(&names(&feed.shape, &[column]));
            closed_by(&format!("t.{range}::text"), block)
        }
    }
}

/// One of the feed's columns that the table has.
pub struct Assignment {
    pub index: usize,
    /// Quoted.
    pub name: String,
    pub value: String,
    /// The value as the table would hold it.
    pub stored: String,
    pub in_key: bool,
}

/// How `s` goes into `t`.
pub struct RowSql {
    pub table: String,
    pub columns: Vec<Assignment>,
    /// Holds where `t` and `s` have one key.
    pub same_key: String,
    /// Holds where `t` is the row that the delete `s` removes.
    pub removes: String,
    /// The index of `conditional_upsert_column`, and the SQL for the rows that it does not protect.
    conditional: Option<(usize, String)>,
    /// Holds where `t` may be left as it is, although it differs from `s`.
    taken: String,
    /// The columns that its unique index has besides the key, since they partition it.
    pub partitioning: Vec<Assignment>,
}

pub fn assignments(target: &Target) -> Vec<Assignment> {
    let key = target.key().unwrap_or_default();
    let columns = target.stored().map(|(index, column, stored)| {
        let value = cast(&format!("s.c{index}"), column.ty, &stored.ty);
        Assignment {
            index,
            name: ident(&column.name),
            stored: format!("({value})::{}", stored.ty.full),
            value,
            in_key: key.contains(&column.name),
        }
    });
    columns.collect()
}

/// Those of the feed's columns that have one of these names.
pub fn assignments_to(target: &Target, names: &[String]) -> Vec<Assignment> {
    let mut columns = assignments(target);
    columns.retain(|column| names.iter().any(|name| ident(name) == column.name));
    columns
}

/// Holds where `t` and `s` differ in these columns. Images compare for any type, and tell 1.0 from 1.00.
pub fn differ(columns: &[Assignment]) -> String {
    let old = join(columns.iter().map(|c| format!("t.{}", c.name)), ", ");
    let new = join(columns.iter().map(|c| c.stored.clone()), ", ");
    format!("record_image_ne(row({old}), row({new}))")
}

impl RowSql {
    fn new(table: String, columns: Vec<Assignment>) -> Self {
        let key = columns.iter().filter(|column| column.in_key);
        let same_key = join(key.map(|c| format!("t.{} = {}", c.name, c.value)), " and ");
        Self {
            table,
            columns,
            removes: same_key.clone(),
            same_key,
            conditional: None,
            taken: "false".into(),
            partitioning: Vec::new(),
        }
    }

    pub fn for_table(target: &Target) -> Result<Self> {
        let (feed, table) = (&target.feed, &target.table.name);
        if target.key().is_none() {
            let key = quoted_list(&target.wanted_key());
            let remedy = format!("ALTER TABLE {table} ADD PRIMARY KEY ({key})");
            let lost = Error::definite("it has lost its primary key");
            return Err(lost.remedy(remedy).at(place(feed)));
        }
        let mut sql = Self::new(table.clone(), assignments(target));
        sql.partitioning = assignments_to(target, &extra_columns(target));
        if target.contested() {
            let own = among(target.own_rows());
            let conditional = options(feed)?.conditional_upsert_column.as_ref();
            let conditional = conditional.and_then(|name| feed.shape.position(name));
            sql.conditional =
                conditional.map(|n| (n, format!("{own} or {}", among(RowSet::Foreign))));
            sql.removes = format!("{} and {own}", sql.same_key);
            sql.taken = format!(
                "t.{GID_COLUMN}::text <> s.c{} collate \"C\"",
                feed.shape.gid()
            );
        }
        Ok(sql)
    }

    /// For a table that has the columns of `s`, with `_gs_gid` as its key.
    pub fn for_staging(table: String, feed: &Feed, with_vid: bool) -> Self {
        let names = (0..feed.shape.columns.len()).map(|n| format!("c{n}"));
        let names = names.chain(with_vid.then(|| "vid".into()));
        let columns = names.enumerate().map(|(index, name)| Assignment {
            index,
            value: format!("s.{name}"),
            stored: format!("s.{name}"),
            name,
            in_key: index == feed.shape.gid(),
        });
        Self::new(table, columns.collect())
    }

    pub fn list(&self, item: impl Fn(&Assignment) -> String) -> String {
        join(self.columns.iter().map(item), ", ")
    }

    /// Holds where `t` gives way to the new row, whose columns `new` spells. A feed's own changes
    /// come in order, and a revert must be able to lower a value, so only other feeds' rows resist.
    pub fn gives_way(&self, new: impl Fn(&Assignment) -> String) -> String {
        let condition = self.conditional.as_ref().and_then(|(index, unprotected)| {
            let column = self.columns.iter().find(|column| column.index == *index)?;
            let (name, new) = (&column.name, new(column));
            Some(format!(
                "({unprotected} or t.{name} is null or {new} > t.{name})"
            ))
        });
        condition.unwrap_or_else(|| "true".into())
    }

    pub fn insert(&self, source: &str) -> String {
        let (names, values) = (
            self.list(|c| c.name.clone()),
            self.list(|c| c.value.clone()),
        );
        format!(
            "insert into {} as t ({names}) select {values} from {source}",
            self.table
        )
    }

    pub fn on_conflict(&self) -> String {
        let key = self.columns.iter().filter(|column| column.in_key);
        format!(
            "on conflict ({}) do update set {} where {}",
            join(
                key.chain(&self.partitioning)
                    .map(|column| column.name.clone()),
                ", "
            ),
            self.list(|c| format!("{0} = excluded.{0}", c.name)),
            self.gives_way(|c| format!("excluded.{}", c.name)),
        )
    }

    /// Holds if every row of `source` is in the table.
    pub fn arrived(&self, source: &str) -> String {
        let (table, same_key, differs) = (&self.table, &self.same_key, differ(&self.columns));
        format!(
            "not exists (select from {source} where not exists (
                 select from {table} t where {same_key} and (not {differs} or {})))",
            self.taken
        )
    }
}
