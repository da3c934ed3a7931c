//! A sink table as the catalog describes it.

use super::ledger::Feeder;
use super::options::PostgresOptions;
use super::session::Session;
use crate::database::{ident, literal};
use crate::model::{Error, FeedId, GID_COLUMN, Result};
use crate::sink::Feed;

const RELATION: &str = "
    select c.oid, c.relkind in ('r', 'p'), pg_has_role(c.relowner, 'usage'),
           array(select p from unnest(array['SELECT', 'INSERT', 'UPDATE', 'DELETE']) p
                 where not has_table_privilege(c.oid, p))
    from pg_class c join pg_namespace n on n.oid = c.relnamespace
    where n.nspname = $1 and c.relname = $2";

const COLUMNS: &str = "
    select a.attname::text, format_type(a.atttypid, a.atttypmod),
           format_type(case when t.typtype = 'd' then t.typbasetype else t.oid end, -1),
           greatest(a.atttypmod, t.typtypmod),
           a.attnotnull and not a.atthasdef and a.attidentity = '' and t.typdefault is null,
           a.attgenerated <> '' or a.attidentity = 'a'
    from pg_attribute a join pg_type t on t.oid = a.atttypid
    where a.attrelid = $1 and a.attnum > 0 and not a.attisdropped order by a.attnum";

/// The indexes that `ON CONFLICT` can use, the primary key first.
const KEYS: &str = "
    select array(select attname::text from pg_attribute
                 where attrelid = i.indrelid and attnum = any (i.indkey[0:i.indnkeyatts - 1])),
           k.conname::text,
           exists (select from pg_depend where deptype = 'n' and (refclassid, refobjid) in
                   (('pg_constraint'::regclass, k.oid), ('pg_class'::regclass, i.indexrelid)))
    from pg_index i left join pg_constraint k on k.conindid = i.indexrelid and k.contype = 'p'
    where i.indrelid = $1 and i.indisunique and i.indisvalid and i.indimmediate
      and i.indpred is null and i.indexprs is null
    order by i.indisprimary desc, i.indexrelid";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SqlType {
    /// Such as `numeric(78,0)`.
    pub full: String,
    /// Without limits or domain. Values are cast to this, so that Postgres refuses a text that is
    /// too long, where a cast to the full type would cut it.
    pub base: String,
}

#[derive(Debug)]
pub struct TableColumn {
    pub name: String,
    pub ty: SqlType,
    /// Has a length or a precision that some values exceed.
    pub limited: bool,
    /// `NOT NULL` with no default.
    pub required: bool,
    pub generated: bool,
}

#[derive(Debug)]
pub struct Key {
    pub columns: Vec<String>,
    /// The constraint's name, if this is the primary key.
    pub primary: Option<String>,
    /// A foreign key or a view relies on it.
    pub depended_on: bool,
}

impl Key {
    pub fn is(&self, columns: &[String]) -> bool {
        self.columns.iter().all(|name| columns.contains(name))
            && columns.iter().all(|name| self.columns.contains(name))
    }
}

#[derive(Debug)]
pub struct Table {
    /// Quoted, with its schema.
    pub name: String,
    pub oid: u32,
    /// This role may alter it.
    pub owned: bool,
    pub missing_privileges: Vec<String>,
    pub columns: Vec<TableColumn>,
    pub keys: Vec<Key>,
    pub feeders: Vec<Feeder>,
}

pub fn options(feed: &Feed) -> Result<&PostgresOptions> {
    feed.options.get()
}

pub fn quoted_name(options: &PostgresOptions) -> String {
    format!("{}.{}", ident(&options.schema), ident(&options.table))
}

pub fn quoted_list(names: &[String]) -> String {
    join(names.iter().map(|name| ident(name)), ", ")
}

pub fn join(parts: impl IntoIterator<Item = String>, separator: &str) -> String {
    parts.into_iter().collect::<Vec<_>>().join(separator)
}

impl Table {
    pub async fn find(session: &mut Session, feed: &Feed) -> Result<Option<Self>> {
        let options = options(feed)?;
        let found = session
            .query(RELATION, &[&options.schema, &options.table])
            .await?;
        let Some(relation) = found.first() else {
            return Ok(None);
        };
        if !relation.get::<_, bool>(1) {
            return Err(Error::definite("it exists, but is not a table")
                .remedy("give the sink another `table`"));
        }
        let (name, oid) = (quoted_name(options), relation.get(0));
        let column = |row: &tokio_postgres::Row| {
            let (base, modifier): (String, i32) = (row.get(2), row.get(3));
            TableColumn {
                name: row.get(0),
                limited: modifier >= 0 && !(base.starts_with("timestamp") && modifier >= 6),
                ty: SqlType {
                    full: row.get(1),
                    base,
                },
                required: row.get(4),
                generated: row.get(5),
            }
        };
        let key = |row: &tokio_postgres::Row| Key {
            columns: row.get(0),
            primary: row.get(1),
            depended_on: row.get(2),
        };
        let columns = session.query(COLUMNS, &[&oid]).await?;
        let keys = session.query(KEYS, &[&oid]).await?;
        Ok(Some(Self {
            oid,
            owned: relation.get(2),
            missing_privileges: relation.get(3),
            columns: columns.iter().map(column).collect(),
            keys: keys.iter().map(key).collect(),
            feeders: Feeder::of_table(session, &name, oid).await?,
            name,
        }))
    }

    /// The table of a feed that has been prepared, with that feed's registration.
    pub async fn of_prepared(session: &mut Session, feed: &Feed) -> Result<(Self, Feeder)> {
        let table = Self::find(session, feed).await?;
        let feeder = table.as_ref().and_then(|table| table.feeder(&feed.id));
        let feeder = feeder.cloned();
        table
            .zip(feeder)
            .ok_or_else(|| Error::transient("the table has been dropped"))
    }

    pub fn column(&self, name: &str) -> Option<&TableColumn> {
        self.columns.iter().find(|column| column.name == name)
    }

    pub fn has_gid(&self) -> bool {
        self.column(GID_COLUMN).is_some()
    }

    pub fn primary_key(&self) -> Option<&Key> {
        self.keys.first().filter(|key| key.primary.is_some())
    }

    pub fn feeder(&self, feed: &FeedId) -> Option<&Feeder> {
        self.feeders.iter().find(|feeder| feeder.id == *feed)
    }

    pub fn made(&self) -> bool {
        self.feeders.iter().any(|feeder| feeder.made)
    }

    /// SQL that holds for the rows, called `t`, that this feed wrote.
    pub fn written_by(&self, feed: &FeedId) -> String {
        match self.has_gid() {
            true => written_by(feed),
            false => "true".into(),
        }
    }

    /// SQL that holds for the rows, called `t`, that no pipeline wrote. Without `_gs_gid` there is
    /// no telling, so they are all its feeder's if it has one.
    pub fn foreign(&self) -> String {
        match self.has_gid() {
            true => format!(
                "(t.{GID_COLUMN}::text ~ '^[0-9a-f]{{{}}}-[0-9a-f]{{32}}$') is not true",
                FeedId::LENGTH
            ),
            false => self.feeders.is_empty().to_string(),
        }
    }

    pub async fn has_rows(&self, session: &mut Session, condition: &str) -> Result<bool> {
        let sql = format!("select from {} t where {condition}", self.name);
        session.exists(&sql).await
    }
}

pub fn written_by(feed: &FeedId) -> String {
    let prefix = literal(&format!("{feed}-"));
    format!("starts_with(t.{GID_COLUMN}::text, {prefix})")
}
