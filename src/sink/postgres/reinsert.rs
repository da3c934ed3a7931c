//! Deletes rows and inserts them again with new values, keeping the user's own columns. That stands
//! in for an update that would break a unique index, or move a row to another partition: neither an
//! upsert nor TimescaleDB can do that.

use super::catalog::Target;
use super::rows::{RowSql, join};
use crate::database::ident;

pub struct Reinsert<'a> {
    sql: &'a RowSql,
    /// The user's columns that can be written, quoted.
    own: Vec<String>,
}

impl<'a> Reinsert<'a> {
    pub fn new(target: &Target, sql: &'a RowSql) -> Self {
        let names = target.table.columns.iter().map(|column| &column.name);
        let own = names.filter(|name| {
            target.feed.shape.position(name).is_none()
                && !target.table.details.computed.contains(name)
        });
        let own = own.map(|name| ident(name)).collect();
        Self { sql, own }
    }

    /// What the delete must return: the new row, and the old one's own columns.
    pub fn returning(&self) -> String {
        let own = self.each_own(|n, name| format!(", t.{name} as own{n}"));
        format!("s.*{own}")
    }

    /// Inserts the rows of a query over what was returned.
    pub fn insert(&self, deleted: &str) -> String {
        format!(
            "insert into {} ({}{}) overriding system value select {}{} from ({deleted}) s",
            self.sql.table,
            self.sql.list(|c| c.name.clone()),
            self.each_own(|_, name| format!(", {name}")),
            self.sql.list(|c| c.value.clone()),
            self.each_own(|n, _| format!(", s.own{n}")),
        )
    }

    /// Holds where `t` is in the partition that `s` belongs in, and an upsert would find it there: a
    /// NULL in the index conflicts with nothing. `None` if the key alone decides a row's partition.
    pub fn in_place(&self) -> Option<String> {
        let columns = &self.sql.partitioning;
        let equal = columns
            .iter()
            .map(|c| format!("t.{} = {}", c.name, c.stored));
        (!columns.is_empty()).then(|| join(equal, " and "))
    }

    /// The rows of `source` that the table lacks where they belong. Only those may be in another
    /// partition. A scalar subquery is never made a join, so it reads one index for each.
    fn not_in_place(&self, source: &str, in_place: &str) -> String {
        let (table, same_key) = (&self.sql.table, &self.sql.same_key);
        format!(
            "select * from {source}
             where (select true from {table} t where {same_key} and {in_place} limit 1) is null"
        )
    }

    /// Of the rows that the query `deleted` took out of their partitions, those to insert again. An
    /// adopted table may have a key in several partitions.
    pub fn moved(&self, deleted: &str, in_place: &str) -> String {
        let rows = self.not_in_place(&format!("{deleted} s"), in_place);
        format!("select distinct on ({}) * from ({rows}) s", self.key())
    }

    /// Upserts `source`, first moving the rows that are in another partition.
    pub fn upsert(&self, source: &str) -> String {
        let (sql, key) = (self.sql, self.key());
        let Some(in_place) = self.in_place() else {
            return format!("{} {}", sql.insert(source), sql.on_conflict());
        };
        let rest = format!("{source} where ({key}) not in (select {key} from deleted s)");
        format!(
            "with deleted as (delete from {} t using ({}) s where {} returning {}), moved as ({}) {} {}",
            sql.table,
            self.not_in_place(source, &in_place),
            sql.same_key,
            self.returning(),
            self.insert(&self.moved("deleted", &in_place)),
            sql.insert(&rest),
            sql.on_conflict(),
        )
    }

    /// The key's columns in `s`.
    fn key(&self) -> String {
        let key = self.sql.columns.iter().filter(|column| column.in_key);
        join(key.map(|column| format!("s.c{}", column.index)), ", ")
    }

    fn each_own(&self, item: impl Fn(usize, &str) -> String) -> String {
        let own = self.own.iter().enumerate();
        own.map(|(n, name)| item(n, name)).collect()
    }
}
