//! Keeps a table exact where several feeds write the same keys. The table has one row per key, so
//! the others wait in `graphtap.displaced`, and one takes the key when its holder leaves.
//!
//! These statements go around the ordinary upserts and deletes. A waiting row has the columns that
//! the two feeds' writes replace, as text. It takes over by an update, so the user's own columns
//! stay with the key, and the holder's delete then finds no row of its own.

use super::catalog::Target;
use super::rows::{Assignment, RowSql, among, closed_by, join, options};
use crate::database::{ident, literal};
use crate::model::{FeedId, GID_COLUMN, Result};
use crate::sink::Keep;
use crate::sink::protocol::table::{RowSet, names};

const DISPLACED: &str = "graphtap.displaced";

pub struct Displaced<'a> {
    target: &'a Target,
    sql: &'a RowSql,
    /// The table's name and the feed's id, as literals.
    table: String,
    feed: String,
    /// The name and type of `conditional_upsert_column`.
    rank: Option<(&'a str, &'a str)>,
}

impl<'a> Displaced<'a> {
    /// `None` unless another feed may write this one's keys.
    pub fn of(target: &'a Target, sql: &'a RowSql) -> Result<Option<Self>> {
        target
            .overlaps()
            .then(|| Self::new(target, sql))
            .transpose()
    }

    pub fn new(target: &'a Target, sql: &'a RowSql) -> Result<Self> {
        let rank = options(&target.feed)?.conditional_upsert_column.as_ref();
        let rank = rank.and_then(|name| target.table.column(name));
        Ok(Self {
            target,
            sql,
            table: literal(&target.table.name),
            feed: literal(&target.feed.id.0),
            rank: rank.map(|column| (&*column.name, &*column.ty.full)),
        })
    }

    /// Before `source` is upserted: of each two rows with one key, the loser goes to wait.
    pub fn before_upsert(&self, source: &str) -> String {
        let Self {
            table, feed, sql, ..
        } = self;
        let wins = sql.gives_way(|column| column.stored.clone());
        let new = self.row(|column| format!("({})::text", column.stored));
        format!(
            "insert into {DISPLACED} (target, key, feed, content)
             select {table}, {}, case when {wins} then {} else {feed} end,
                    case when {wins} then {} else {new} end
             from {} t join {source} on {} where {} and not {} {}",
            self.held_key(),
            holder(),
            self.held_row(),
            sql.table,
            sql.same_key,
            among(RowSet::Mirrored),
            among(self.target.own_rows()),
            REPLACE,
        )
    }

    /// After it: a row that has its key no longer waits, and one whose rank fell may have to yield.
    pub fn after_upsert(&self, source: &str) -> Vec<String> {
        let Self {
            table, feed, sql, ..
        } = self;
        let own = among(self.target.own_rows());
        let written = format!(
            "{own} and exists (select from {source} where {})",
            sql.same_key
        );
        let mut statements = vec![format!(
            "delete from {DISPLACED} d using {} t
             where {written} and (d.target, d.key, d.feed) = ({table}, {}, {feed})",
            sql.table,
            self.held_key(),
        )];
        statements.extend(self.rank.map(|(name, ty)| {
            let (waiting, held) = (waiting_value(name, ty), format!("t.{}", ident(name)));
            let outranked =
                format!("({waiting} > {held} or {held} is null and {waiting} is not null)");
            self.promote(&format!("{written} and {outranked}"), true)
        }));
        statements
    }

    /// Before the keys in `source` are deleted.
    pub fn before_delete(&self, source: &str) -> Vec<String> {
        let leaving = format!("exists (select from {source} where {})", self.sql.removes);
        vec![self.forget_keys(source), self.hand_over(&leaving)]
    }

    /// The feed no longer has the keys in `source`.
    pub fn forget_keys(&self, source: &str) -> String {
        let Self { table, feed, .. } = self;
        let key = self.key(|column| column.stored.clone());
        format!(
            "delete from {DISPLACED} d using {source} where (d.target, d.key, d.feed) = ({table}, {key}, {feed})"
        )
    }

    /// The feed has no waiting rows any more, except pruned history.
    pub fn forget(&self, keep: Keep) -> String {
        let kept = match keep {
            Keep::Nothing => "false".into(),
            Keep::Everything => "true".into(),
            Keep::ClosedBy { column, block } => {
                let name = names(&self.target.feed.shape, &[column]).concat();
                closed_by(&waiting_value(&name, "text"), block)
            }
        };
        let Self { table, feed, .. } = self;
        format!("delete from {DISPLACED} d where (target, feed) = ({table}, {feed}) and not {kept}")
    }

    /// Gives the keys of the rows that are `leaving` to the best of those that wait for them.
    pub fn hand_over(&self, leaving: &str) -> String {
        self.promote(leaving, false)
    }

    /// `condition` may read the holder `t` and the waiting row `d`.
    fn promote(&self, condition: &str, holder_waits: bool) -> String {
        let Self { table, sql, .. } = self;
        let rank = self
            .rank
            .map(|(name, ty)| format!("{} desc nulls last,", waiting_value(name, ty)));
        let columns = self.target.table.columns.iter();
        let columns =
            columns.filter(|column| !self.target.table.details.computed.contains(&column.name));
        let set = columns.map(|column| {
            let (name, value) = (
                ident(&column.name),
                waiting_value(&column.name, &column.ty.full),
            );
            format!(
                "{name} = case when d.content ? {} then {value} else t.{name} end",
                literal(&column.name)
            )
        });
        format!(
            "with best as materialized (
                 select distinct on (d.key) d.*, t.tableoid as part, t.ctid as place,
                        {} as holder, {} as held
                 from {} t join {DISPLACED} d on (d.target, d.key) = ({table}, {})
                 where {condition} and d.feed <> {} and d.feed in (select feed from graphtap.feeds)
                 order by d.key, {} d.since desc),
             taken as (delete from {DISPLACED} d using best
                 where (d.target, d.key, d.feed) = (best.target, best.key, best.feed)),
             yielded as (insert into {DISPLACED} (target, key, feed, content)
                 select target, key, holder, held from best where {holder_waits} {REPLACE})
             update {} t set {} from best d where t.tableoid = d.part and t.ctid = d.place",
            holder(),
            self.held_row(),
            sql.table,
            self.held_key(),
            holder(),
            rank.unwrap_or_default(),
            sql.table,
            join(set, ", "),
        )
    }

    /// A digest, since a key may be too long for an index once it is text. Feeds may list the key's
    /// columns in any order.
    fn key(&self, value: impl Fn(&Assignment) -> String) -> String {
        let mut columns = Vec::from_iter(self.sql.columns.iter().filter(|column| column.in_key));
        columns.sort_by_key(|column| &column.name);
        let row = join(columns.into_iter().map(value), ", ");
        format!("sha256(convert_to(row({row})::text, 'UTF8'))")
    }

    fn held_key(&self) -> String {
        self.key(|column| format!("t.{}", column.name))
    }

    fn row(&self, text: impl Fn(&Assignment) -> String) -> String {
        let shape = &self.target.feed.shape;
        let names = self
            .sql
            .list(|column| literal(&names(shape, &[column.index]).concat()));
        format!(
            "jsonb_object(array[{names}], array[{}])",
            self.sql.list(text)
        )
    }

    fn held_row(&self) -> String {
        self.row(|column| format!("t.{}::text", column.name))
    }
}

const REPLACE: &str = "on conflict (target, key, feed) do update set content = excluded.content, since = excluded.since";

/// The feed that wrote `t`.
fn holder() -> String {
    format!("left(t.{GID_COLUMN}::text, {})", FeedId::LENGTH)
}

fn waiting_value(column: &str, ty: &str) -> String {
    format!("(d.content ->> {})::{ty}", literal(column))
}
