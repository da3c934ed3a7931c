//! Applies one feed's changes to a table that has its key.

use std::sync::Arc;

use super::batch::{Arrays, split};
use super::catalog::{Target, is_constrained};
use super::displaced::Displaced;
use super::hazards::overruled;
use super::merge::Merge;
use super::reinsert::Reinsert;
use super::request::{Request, requirement};
use super::rows::{RowSql, numbered_columns, options, staging_table};
use super::session::Session;
use crate::database::ident;
use crate::model::{Change, Error, Op, Result, printable};
use crate::sink::protocol::table::place;

/// A table of held changes that has had more rows needs statistics, and is emptied by `TRUNCATE`.
const FEW_ROWS: usize = 2_000;

struct Statement {
    arrays: Arrays,
    /// One, unless it has those of [`Displaced`] around it. All take the same rows.
    sql: Vec<Arc<str>>,
    reused: bool,
    /// Reads the rows back, where a trigger could have stopped or changed them.
    check: Option<Arc<str>>,
}

pub struct Writer {
    pub target: Arc<Target>,
    place: Arc<str>,
    upsert: Statement,
    /// `None` where changes are held, deletes among them.
    delete: Option<Statement>,
    /// The table that holds a transaction's changes until they are merged, and its row count.
    held: Option<(String, usize)>,
    /// The feed's columns that the table lacks so far.
    absent: Vec<usize>,
}

impl Writer {
    pub async fn new(session: &mut Session, target: &Arc<Target>, staged: bool) -> Result<Self> {
        let (feed, shape) = (&target.feed, &target.feed.shape);
        let holds = !staged && is_constrained(target);
        let sql = if holds {
            let table = format!("graphtap.{}", ident(&format!("changes_{}", feed.id)));
            let (columns, key) = (numbered_columns(feed), shape.gid());
            let create = format!(
                "drop table if exists {table};
                 create unlogged table {table} ({columns}, vid bigint, primary key (c{key}))"
            );
            session.run(create).await?;
            session.revoke_defaults(&[&table], "").await?;
            RowSql::for_staging(table, feed, true)
        } else if staged {
            RowSql::for_staging(staging_table(&feed.id), feed, false)
        } else {
            RowSql::for_table(target)?
        };
        let checked = !staged && !holds && !target.table.details.triggers.is_empty();
        let column = |n| sql.columns.iter().find(|column| column.index == n);

        let arrays = Arrays::for_writing(shape, |n| column(n).is_some(), holds);
        let source = arrays.source();
        let displaced = Displaced::of(target, &sql)?.filter(|_| !staged && !holds);
        let mut statements = vec![Reinsert::new(target, &sql).upsert(&source)];
        if let Some(displaced) = &displaced {
            statements.insert(0, displaced.before_upsert(&source));
            statements.extend(displaced.after_upsert(&source));
        }
        let upsert = Statement {
            reused: statements.len() == 1
                && sql.partitioning.is_empty()
                && arrays.can_be_prepared(),
            arrays,
            sql: statements.into_iter().map(Arc::from).collect(),
            check: checked.then(|| requirement(&sql.arrived(&source)).into()),
        };

        let arrays = Arrays::for_writing(shape, |n| column(n).is_some_and(|c| c.in_key), false);
        let (table, source, removes) = (&sql.table, arrays.source(), &sql.removes);
        let gone = format!("not exists (select from {table} t, {source} where {removes})");
        let statements = displaced
            .iter()
            .flat_map(|displaced| displaced.before_delete(&source));
        let statements = statements.chain([format!(
            "delete from {table} t using {source} where {removes}"
        )]);
        let delete = Statement {
            arrays,
            sql: statements.map(Arc::from).collect(),
            // A plan kept from when the table was small would scan it.
            reused: false,
            check: checked.then(|| requirement(&gone).into()),
        };
        let missing = target.missing().filter(|_| !staged);
        Ok(Self {
            target: target.clone(),
            place: place(feed).into(),
            upsert,
            delete: (!holds).then_some(delete),
            held: holds.then_some((sql.table, 0)),
            absent: missing.filter_map(|c| shape.position(&c.name)).collect(),
        })
    }

    pub async fn write(&mut self, session: &mut Session, changes: &[Change]) -> Result<()> {
        let session = session.at(self.place.clone());
        let deleted = |change: &&Change| change.op == Op::Delete;
        self.check_absent(changes.iter().filter(|change| !deleted(change)))?;
        if let Some((_, rows)) = &mut self.held {
            *rows += changes.len();
        }
        if self.target.overlaps() {
            // Another pipeline's uncommitted row would be overwritten unseen, so they take turns.
            session.lock(&self.target.table.name).await?;
        }
        let limit = options(&self.target.feed)?.batch_size;
        let limit = limit.map_or(usize::MAX, |rows| rows.get() as usize);
        let mut runs = Vec::new();
        if let Some(delete) = &self.delete {
            runs.push((delete, split(changes.iter().filter(deleted), limit)));
        }
        let upserts = changes
            .iter()
            .filter(|c| self.delete.is_none() || !deleted(c));
        runs.push((&self.upsert, split(upserts, limit)));
        for (statement, runs) in runs {
            for run in runs {
                let params = statement.arrays.params(&run)?;
                for sql in &statement.sql {
                    let request = Request {
                        reused: statement.reused,
                        ..Request::once(sql.clone(), params.clone())
                    };
                    session.queue(request).await?;
                }
                if let Some(check) = &statement.check {
                    let check = Request::once(check.clone(), params);
                    let overruled = overruled(&self.target).at(&self.place);
                    session.queue(check.or(overruled)).await?;
                }
            }
        }
        Ok(())
    }

    /// The merge of the changes that have been held since the last one, if there are any.
    pub fn take_held(&mut self) -> Result<Option<Merge>> {
        let Some((table, rows @ 1..)) = &mut self.held else {
            return Ok(None);
        };
        let mut merge = Merge::of_changes(&self.target, table)?;
        let mut empty = format!("delete from {table}");
        if std::mem::take(rows) > FEW_ROWS {
            merge.before.insert(0, format!("analyze {table}"));
            empty = format!("truncate {table}");
        }
        merge.after.push(empty);
        Ok(Some(merge))
    }

    /// A field that only another chain's new version has is NULL here, and becomes a column when
    /// that version's load ends. Any other value needs its column now.
    fn check_absent<'a>(&self, rows: impl Iterator<Item = &'a Change> + Clone) -> Result<()> {
        let needed = |&&index: &&usize| rows.clone().any(|c| c.row.field(index).is_some());
        let needed = self.absent.iter().find(needed);
        match needed.and_then(|&index| self.target.feed.shape.columns.get(index)) {
            Some(column) => {
                let cause = format!("it has no column `{}`", printable(&column.name));
                let remedy = "add the column again, and graphtap fills it";
                Err(Error::definite(cause).remedy(remedy).at(&self.place))
            }
            None => Ok(()),
        }
    }
}
