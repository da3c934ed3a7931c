//! A table as its database's catalog describes it.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::registration::{Baseline, Registration};
use crate::model::{Column, GID_COLUMN, Type};

/// A database's names and types. Its value is what only that database needs to know of a table.
pub trait Dialect: Send + Sync + 'static {
    /// Whether a new table fills faster if its key is built afterwards.
    const LOADS_WITHOUT_KEY: bool;

    fn quote(name: &str) -> String;

    /// The type of a column that graphtap creates for such values.
    fn natural(ty: Type) -> SqlType;

    /// Whether the base type `wide` holds every value of `narrow` exactly.
    fn holds(wide: &str, narrow: &str) -> bool;

    /// A column as `CREATE TABLE` and `ADD COLUMN` take it.
    fn definition(column: &Column, ty: &SqlType) -> String;

    /// The clause of `ALTER TABLE` that gives a column this type.
    fn retype(column: &Column, ty: &SqlType) -> String;
}

/// A feed's `schema_override`, by column.
pub type Overrides = BTreeMap<String, SqlType>;

#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
pub struct SqlType {
    /// Such as `numeric(78,0)`.
    pub full: String,
    /// Without limits or domain. Values are cast to this, so that the database refuses a text that
    /// is too long, where a cast to the full type would cut it.
    pub base: String,
}

#[derive(Debug, Deserialize)]
pub struct TableColumn {
    pub name: String,
    /// Survives a rename, and is not used again once the column is dropped.
    pub id: i32,
    #[serde(flatten)]
    pub ty: SqlType,
    /// Has a length or a precision that some values exceed.
    pub limited: bool,
    /// `NOT NULL` with no default.
    pub required: bool,
    pub generated: bool,
}

/// A unique index that an upsert can go by.
#[derive(Debug)]
pub struct Key {
    pub columns: Vec<String>,
    pub primary: bool,
}

impl Key {
    pub fn is(&self, columns: &[String]) -> bool {
        self.columns.iter().all(|name| columns.contains(name))
            && columns.iter().all(|name| self.columns.contains(name))
    }
}

#[derive(Debug)]
pub struct Table<D> {
    /// Quoted, with its schema.
    pub name: String,
    /// Changes when the database is restored from a dump.
    pub id: u64,
    /// The file of each partition, or of the table itself. It changes when rows are truncated away
    /// or rewritten.
    pub storage: BTreeMap<u64, u64>,
    /// This role may alter it.
    pub owned: bool,
    pub columns: Vec<TableColumn>,
    /// The primary key first.
    pub keys: Vec<Key>,
    /// The targets at the other ends of its foreign keys, in either direction.
    pub linked: Vec<String>,
    /// Nothing of the user's relies on its key, or acts on the rows that are written.
    pub plain: bool,
    /// Of this table, and not of one that had its name before.
    pub registrations: Vec<Registration>,
    pub details: D,
}

impl<D> Table<D> {
    pub fn column(&self, name: &str) -> Option<&TableColumn> {
        self.columns.iter().find(|column| column.name == name)
    }

    pub fn has_gid(&self) -> bool {
        self.column(GID_COLUMN).is_some()
    }

    pub fn primary_key(&self) -> Option<&Key> {
        self.keys.first().filter(|key| key.primary)
    }

    /// graphtap created it.
    pub fn created(&self) -> bool {
        self.registrations.iter().any(|feed| feed.created_table)
    }

    pub fn baseline(&self) -> Baseline {
        let column = |c: &TableColumn| (c.name.clone(), (c.id, c.ty.full.clone()));
        Baseline {
            table: self.id,
            storage: self.storage.clone(),
            columns: self.columns.iter().map(column).collect(),
            primary_key: self.primary_key().map(|key| key.columns.clone()),
        }
    }
}
