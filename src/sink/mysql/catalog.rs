//! A table as the server's catalog describes it.

use std::collections::{BTreeMap, BTreeSet};

use super::session::Session;
use super::sql::{Name, ident, list, literal};
use super::types::{self, GID_LENGTH};
use crate::compare::fingerprint;
use crate::model::{Column, GID_COLUMN, Result, Scalar, Type};
use crate::sink::protocol::table::{self, Dialect, Key, SqlType, TableColumn};

pub type Table = table::Table<Details>;
pub type Target = table::Target<Details>;

/// The comment of a table that graphtap made.
pub const MARK: &str = "Made by graphtap";
/// The index on the stream's key, in such a table.
pub const KEY_INDEX: &str = "graphtap_key";

/// A view of `information_schema`, its columns for the schema and the table, and what is read of it.
const VIEWS: [(&str, &str, &str, [&str; 6]); 5] = [
    (
        "tables",
        "table_schema",
        "table_name",
        [
            "table_type",
            "engine",
            "create_options",
            "table_comment",
            "create_time",
            "''",
        ],
    ),
    (
        "columns",
        "table_schema",
        "table_name",
        [
            "LPAD(ordinal_position, 4, '0')",
            "column_name",
            "column_type",
            "collation_name",
            "is_nullable = 'NO' AND column_default IS NULL",
            "extra",
        ],
    ),
    (
        "statistics",
        "table_schema",
        "table_name",
        [
            "index_name",
            "non_unique",
            "column_name",
            "sub_part",
            "''",
            "''",
        ],
    ),
    (
        "table_constraints",
        "table_schema",
        "table_name",
        ["constraint_name", "constraint_type", "''", "''", "''", "''"],
    ),
    (
        "triggers",
        "event_object_schema",
        "event_object_table",
        [
            "trigger_name",
            "action_timing",
            "event_manipulation",
            "''",
            "''",
            "''",
        ],
    ),
];

/// All that the catalog says of a table: for each row, its view and then its values.
pub type Facts = BTreeSet<Vec<String>>;

/// InnoDB's ids for a table. A truncate or a rebuild gives it a new one.
pub type Ids = BTreeSet<u64>;

pub struct Details {
    pub name: Name,
    pub facts: Facts,
    pub ids: Ids,
}

pub struct Index<'a> {
    pub unique: bool,
    /// Has an expression, or only the start of a column.
    pub partial: bool,
    pub columns: Vec<&'a String>,
}

impl Details {
    pub fn rows<'a>(&'a self, view: &'a str) -> impl Iterator<Item = &'a [String; 6]> {
        let rows = self.facts.iter().filter_map(|fact| fact.split_first());
        rows.filter(move |(of, _)| *of == view)
            .filter_map(|(_, values)| values.try_into().ok())
    }

    pub fn is_marked(&self) -> bool {
        self.rows("tables")
            .any(|[_, _, _, comment, ..]| comment == MARK)
    }

    pub fn indexes(&self) -> BTreeMap<&str, Index<'_>> {
        let mut indexes = BTreeMap::new();
        for [name, non_unique, column, prefix, ..] in self.rows("statistics") {
            let new = Index {
                unique: non_unique == "0",
                partial: false,
                columns: Vec::new(),
            };
            let index = indexes.entry(name.as_str()).or_insert(new);
            index.partial |= column.is_empty() || !prefix.is_empty();
            index.columns.push(column);
        }
        indexes
    }
}

impl Dialect for Details {
    /// InnoDB stores a table in the order of its key.
    const LOADS_WITHOUT_KEY: bool = false;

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
        match column.name == GID_COLUMN {
            true => format!("{GID_COLUMN} {}", gid_type()),
            false => format!("{} {}", ident(&column.name), ty.full),
        }
    }

    fn retype(column: &Column, ty: &SqlType) -> String {
        format!("MODIFY {}", Self::definition(column, ty))
    }
}

pub fn gid_type() -> String {
    format!("char({GID_LENGTH}) CHARACTER SET ascii COLLATE ascii_bin")
}

fn select_facts(names: &[&Name]) -> String {
    let mut selects = Vec::new();
    for (n, name) in names.iter().enumerate() {
        let (schema, table) = (literal(&name.schema), literal(&name.table));
        selects.extend(VIEWS.map(|(view, in_schema, in_table, values)| {
            let values = list(values.map(|value| format!("CAST({value} AS BINARY)")));
            format!("SELECT {n}, '{view}', {values} FROM information_schema.{view} WHERE {in_schema} = {schema} AND {in_table} = {table}")
        }));
    }
    selects.join(" UNION ALL ")
}

/// InnoDB has a name as it is, or as its file has it.
fn spellings(name: &Name) -> [String; 2] {
    let escape = |c: char| match c.is_ascii_alphanumeric() || c == '_' {
        true => c.to_string(),
        false => format!("@{:04x}", u32::from(c)),
    };
    let parts = [&name.schema, &name.table];
    let escaped = parts.map(|part| String::from_iter(part.chars().map(escape)));
    [escaped.join("/"), parts.map(String::as_str).join("/")].map(|name| name.to_lowercase())
}

/// The facts of some tables and the ids of some, in one round trip. Names that differ only in case
/// share their ids, as the server may fold them.
pub async fn look(
    session: &mut Session,
    facts_of: &[&Name],
    ids_of: &[&Name],
) -> Result<(Vec<Facts>, Vec<Ids>)> {
    let wanted = Vec::from_iter(ids_of.iter().map(|name| spellings(name)));
    let view = match session.is_mariadb {
        true => "innodb_sys_tables",
        false => "innodb_tables",
    };
    let select_ids = format!(
        "SELECT LOWER(name), table_id FROM information_schema.{view} WHERE LOWER(name) IN ({})",
        list(wanted.iter().flatten().map(|name| literal(name)))
    );
    let select_facts = select_facts(facts_of);
    let selects = [(&*select_facts, facts_of), (&*select_ids, ids_of)];
    let selects = selects.map(|(sql, names)| if names.is_empty() { "DO 0" } else { sql });
    let [rows, found] = session.results(selects).await?;

    let mut all = vec![Facts::new(); facts_of.len()];
    for mut row in rows {
        if let Some(facts) = row
            .remove(0)
            .parse()
            .ok()
            .and_then(|n: usize| all.get_mut(n))
        {
            facts.insert(row);
        }
    }
    let ids = |spellings: &[String; 2]| {
        let id = |row: &Vec<String>| match &row[..] {
            [name, id] if spellings.contains(name) => id.parse().ok(),
            _ => None,
        };
        found.iter().filter_map(id).collect()
    };
    Ok((all, wanted.iter().map(ids).collect()))
}

fn number_for(text: &str) -> u64 {
    let digest = fingerprint(text.as_bytes());
    digest
        .first_chunk()
        .copied()
        .map_or(0, u32::from_be_bytes)
        .into()
}

/// Each table that exists, without its registrations.
pub async fn describe(session: &mut Session, names: &[Name]) -> Result<Vec<Table>> {
    let asked = Vec::from_iter(names);
    let (facts, ids) = look(session, &asked, &asked).await?;
    let all = names.iter().cloned().zip(facts).zip(ids);
    let all = all.map(|((name, facts), ids)| Details { name, facts, ids });
    Ok(all.filter_map(described).collect())
}

fn described(details: Details) -> Option<Table> {
    let [.., created, _] = details.rows("tables").next()?;
    // A column that is dropped and added again in place has no sign but the time of the ALTER.
    let storage = [number_for(created)]
        .into_iter()
        .chain(details.ids.iter().copied());
    let column = |[position, name, ty, _, required, extra]: &[String; 6]| {
        let mut ty = types::parse(ty);
        let length = types::arguments(&ty).and_then(|numbers| numbers.first().copied());
        let holds_gid =
            ty.base.ends_with("text") || ty.base.ends_with("char") && length >= Some(GID_LENGTH);
        if name == GID_COLUMN && holds_gid {
            ty = types::natural(Type::of(Scalar::Text));
        }
        let generated = ["VIRTUAL GENERATED", "STORED GENERATED"]
            .iter()
            .any(|kind| extra.contains(kind));
        TableColumn {
            name: name.clone(),
            id: (number_for(&format!("{position} {name}")) >> 1) as i32,
            limited: types::is_limited(&ty),
            ty,
            required: required == "1" && !generated && !extra.contains("auto_increment"),
            generated,
        }
    };
    let indexes = details.indexes();
    let keys = indexes
        .iter()
        .filter(|(_, index)| index.unique && !index.partial);
    let mut keys = Vec::from_iter(keys.map(|(name, index)| Key {
        columns: index.columns.iter().map(|name| name.to_string()).collect(),
        primary: *name == "PRIMARY",
    }));
    keys.sort_by_key(|key| !key.primary);
    let plain = details.rows("triggers").next().is_none();
    Some(Table {
        name: details.name.quoted(),
        // Nothing tells a restored table from a truncated one, so both are loaded again.
        id: 0,
        storage: (0..).zip(storage).collect(),
        owned: true,
        columns: details.rows("columns").map(column).collect(),
        keys,
        linked: Vec::new(),
        plain,
        registrations: Vec::new(),
        details,
    })
}
