//! Applies changes to a table that has its key.
//!
//! A batch travels as one parameter: a binary array of a temporary row type. So one prepared
//! statement serves one row or thousands, and no value is parsed on the way.

use std::sync::Arc;

use bytes::{BufMut, BytesMut};
use tokio_postgres::Statement;
use tokio_postgres::types::{IsNull, Kind, ToSql, Type, to_sql_checked};

use super::fit::Fit;
use super::session::Session;
use super::setup::place;
use super::table::{join, options, quoted_list};
use super::types::cast;
use crate::database::ident;
use crate::model::{Change, Error, Op, Result, Row, digest, printable};
use crate::sink::Feed;

/// How rows called `s`, whose columns are `c0`, `c1` and so on, go into a table called `t`.
pub struct Mapping {
    pub table: String,
    /// Each column's quoted name, and its value.
    pub columns: Vec<(String, String)>,
    /// The quoted columns of the table's key.
    pub key: String,
    /// Holds where `t` and `s` have one key.
    pub same_key: String,
    /// Holds where `t` is the row that the delete `s` removes.
    removes: String,
    /// The quoted `conditional_upsert_column`, and the SQL for the rows that it does not protect.
    conditional: Option<(String, String)>,
    /// The feed's columns that the table lacks so far.
    absent: Vec<usize>,
}

/// `c0 bigint, c1 text` and so on.
pub fn numbered_columns(feed: &Feed) -> String {
    let columns = feed.shape.columns.iter().enumerate();
    let columns = columns.map(|(n, column)| format!("c{n} {}", column.ty.postgres_name()));
    join(columns, ", ")
}

impl Mapping {
    pub fn for_table(fit: &Fit) -> Result<Self> {
        let Fit { table, feed, .. } = *fit;
        let key = fit.key().ok_or_else(|| {
            let key = quoted_list(&fit.wanted_key());
            Error::definite("it has lost its primary key").remedy(format!(
                "ALTER TABLE {} ADD PRIMARY KEY ({key})",
                table.name
            ))
        })?;
        let (mut columns, mut same_key) = (Vec::new(), Vec::new());
        for (n, column) in feed.shape.columns.iter().enumerate() {
            if let Some(stored) = table.column(&column.name) {
                let name = ident(&column.name);
                let value = cast(&format!("s.c{n}"), column.ty, &stored.ty);
                if key.contains(&column.name) {
                    same_key.push(format!("t.{name} = {value}"));
                }
                columns.push((name, value));
            }
        }
        let same_key = same_key.join(" and ");
        let own = table.written_by(&feed.id);
        let contested = !fit.exclusive() && !fit.key_has_gid();
        let conditional = options(feed)?.conditional_upsert_column.as_ref();
        let conditional = conditional
            .filter(|name| contested && feed.shape.position(name).is_some())
            .filter(|name| table.column(name).is_some())
            .map(|name| (ident(name), format!("{own} or {}", table.foreign())));
        let missing = fit.missing();
        Ok(Self {
            table: table.name.clone(),
            columns,
            key: quoted_list(key),
            removes: match contested {
                true => format!("{same_key} and {own}"),
                false => same_key.clone(),
            },
            same_key,
            conditional,
            absent: missing
                .filter_map(|column| feed.shape.position(&column.name))
                .collect(),
        })
    }

    pub fn for_staging(table: String, feed: &Feed) -> Self {
        let columns = (0..feed.shape.columns.len()).map(|n| (format!("c{n}"), format!("s.c{n}")));
        let key = format!("c{}", feed.shape.gid());
        let same_key = format!("t.{key} = s.{key}");
        Self {
            table,
            columns: columns.collect(),
            key,
            removes: same_key.clone(),
            same_key,
            conditional: None,
            absent: Vec::new(),
        }
    }

    pub fn list(&self, item: impl Fn(&str, &str) -> String) -> String {
        join(
            self.columns.iter().map(|(name, value)| item(name, value)),
            ", ",
        )
    }

    /// Holds where `t` gives way to the new row, whose columns `new` spells. A feed's own changes
    /// come in order, and a revert must be able to lower a value, so only other feeds' rows resist.
    pub fn gives_way(&self, new: impl Fn(&str, &str) -> String) -> String {
        let condition = self.conditional.as_ref().and_then(|(column, unprotected)| {
            let (name, value) = self.columns.iter().find(|(name, _)| name == column)?;
            let new = new(name, value);
            Some(format!(
                "({unprotected} or t.{name} is null or {new} > t.{name})"
            ))
        });
        condition.unwrap_or_else(|| "true".into())
    }

    pub fn insert(&self, from: &str) -> String {
        let names = self.list(|name, _| name.into());
        let values = self.list(|_, value| value.into());
        format!(
            "insert into {} as t ({names}) select {values} from {from}",
            self.table
        )
    }

    pub fn on_conflict(&self) -> String {
        format!(
            "on conflict ({}) do update set {} where {}",
            self.key,
            self.list(|name, _| format!("{name} = excluded.{name}")),
            self.gives_way(|name, _| format!("excluded.{name}")),
        )
    }
}

pub struct Writer {
    place: Arc<str>,
    feed: Arc<Feed>,
    array_type: Type,
    row_oid: u32,
    field_oids: Vec<u32>,
    absent: Vec<usize>,
    upsert: Statement,
    /// Planned for each batch: a plan kept from when the table was small would scan it.
    delete: Arc<str>,
}

impl Writer {
    pub async fn new(session: &mut Session, feed: &Arc<Feed>, mapping: Mapping) -> Result<Self> {
        let columns = numbered_columns(feed);
        let row_type = format!("pg_temp.row_{}", digest([&columns], 16));
        let exists = "select to_regtype($1) is not null";
        if !session.ask(exists, &[&row_type]).await? {
            let create = format!("create type {row_type} as ({columns})");
            session.execute(&create).await?;
        }
        let rows = format!("unnest($1::{row_type}[]) s");
        let upsert = format!("{} {}", mapping.insert(&rows), mapping.on_conflict());
        let upsert = session.prepare(&upsert).await?;
        let types = upsert
            .params()
            .first()
            .and_then(|array| match array.kind() {
                Kind::Array(row) => Some((array.clone(), row.oid())),
                _ => None,
            });
        let (array_type, row_oid) =
            types.ok_or_else(|| Error::definite("the server has no arrays of row types"))?;
        let Mapping {
            table,
            removes,
            absent,
            ..
        } = mapping;
        let columns = feed.shape.columns.iter();
        Ok(Self {
            place: place(feed).into(),
            feed: feed.clone(),
            array_type,
            row_oid,
            field_oids: columns.map(|column| column.ty.postgres_oid()).collect(),
            absent,
            upsert,
            delete: format!("delete from {table} t using {rows} where {removes}").into(),
        })
    }

    pub fn target(&self) -> &str {
        &self.feed.target
    }

    pub fn serves(&self, feed: &Arc<Feed>) -> bool {
        Arc::ptr_eq(&self.feed, feed) || self.feed == *feed
    }

    /// No key may occur twice in `changes`.
    pub async fn write(&self, session: &mut Session, changes: &[Change]) -> Result<()> {
        let rows_where = |deleted: bool| -> Vec<&Row> {
            let matching = changes.iter().filter(|c| (c.op == Op::Delete) == deleted);
            matching.map(|change| &change.row).collect()
        };
        let (deletes, upserts) = (rows_where(true), rows_where(false));
        self.check_absent(&upserts)?;
        let limit = options(&self.feed)?
            .batch_size
            .map_or(usize::MAX, |rows| rows.get() as usize);
        for rows in deletes.chunks(limit) {
            let (array, sql, ty) = (
                self.encode(rows),
                self.delete.clone(),
                self.array_type.clone(),
            );
            let delete = session.queue(&self.place, array.0.len(), |client| async move {
                client.execute_typed(&sql, &[(&array, ty)]).await
            });
            delete.await?;
        }
        for rows in upserts.chunks(limit) {
            let (array, statement) = (self.encode(rows), self.upsert.clone());
            let upsert = session.queue(&self.place, array.0.len(), |client| async move {
                client.execute_raw(&statement, [array]).await
            });
            upsert.await?;
        }
        Ok(())
    }

    /// A field that only another chain's new version has is NULL here, and becomes a column when
    /// that version's load ends. Any other value needs its column now.
    fn check_absent(&self, rows: &[&Row]) -> Result<()> {
        let mut absent = self.absent.iter();
        let needed = absent.find(|&&index| rows.iter().any(|row| row.field(index).is_some()));
        match needed.and_then(|&index| self.feed.shape.columns.get(index)) {
            Some(column) => {
                let cause = format!("it has no column `{}`", printable(&column.name));
                Err(Error::definite(cause)
                    .remedy("add the column again, then run `graphtap verify --repair`"))
            }
            None => Ok(()),
        }
    }

    fn encode(&self, rows: &[&Row]) -> Encoded {
        let fields = self.field_oids.len();
        let size = |row: &Row| 4 + 4 * fields + row.encoded().len();
        let total: usize = rows.iter().map(|row| 4 + size(row)).sum();
        let mut out = Vec::with_capacity(20 + total);
        // Dimensions, flags, element type, length and lower bound.
        for word in [1, 0, self.row_oid, rows.len() as u32, 1] {
            out.put_u32(word);
        }
        for row in rows {
            out.put_u32(size(row) as u32);
            out.put_u32(fields as u32);
            for (oid, field) in self.field_oids.iter().zip(row.fields()) {
                out.put_u32(*oid);
                out.put_i32(field.map_or(-1, |value| value.len() as i32));
                out.put_slice(field.unwrap_or_default());
            }
        }
        Encoded(out)
    }
}

/// A parameter that is already in its binary form.
#[derive(Debug)]
struct Encoded(Vec<u8>);

impl ToSql for Encoded {
    fn to_sql(
        &self,
        _: &Type,
        out: &mut BytesMut,
    ) -> Result<IsNull, Box<dyn std::error::Error + Sync + Send>> {
        out.extend_from_slice(&self.0);
        Ok(IsNull::No)
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    to_sql_checked!();
}
