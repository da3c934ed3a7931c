//! Reads a table back. The server makes the prints of both the stored and the expected rows, so
//! `schema_override` and a user's own column types need no counterpart here.

use async_trait::async_trait;

use super::PostgresSink;
use super::fit::{Fit, names};
use super::ledger::Route;
use super::load;
use super::table::{Table, join, quoted_name};
use super::types::{cast, natural};
use super::writer::{Mapping, numbered_columns};
use crate::checkpoint::Checkpoint;
use crate::database::{EMPTY_DIGEST, digest_of, ident};
use crate::model::{Block, Change, Result, Scalar, Type, digest};
use crate::sink::inspect::{Inspect, Ranges, Reading, RowStatus, RowSummary, Rows, Scope};

const FETCH: &str = "fetch 10000 from stored_rows";

impl PostgresSink {
    /// Opens the snapshot that holds both the checkpoint and the table.
    async fn open_snapshot(
        &mut self,
        scope: &Scope,
    ) -> Result<(Option<Checkpoint>, Option<Table>)> {
        let (session, feed) = (&mut self.session, &scope.feed);
        let exists = Table::find(session, feed).await?.is_some();
        session
            .execute("set transaction isolation level repeatable read, read only")
            .await?;
        if exists {
            // A table that is rewritten after the snapshot was taken would look empty.
            let name = quoted_name(super::table::options(feed)?);
            session
                .execute(&format!("lock table {name} in access share mode"))
                .await?;
        }
        let checkpoint = self.ledger.read(session).await?;
        Ok((
            checkpoint,
            Table::find(session, feed).await?.filter(|_| exists),
        ))
    }

    fn fit<'a>(&'a self, table: &'a Table, scope: &'a Scope) -> Fit<'a> {
        Fit {
            table,
            feed: &scope.feed,
            pipeline: &self.context.pipeline,
        }
    }
}

/// Selects a print's key, label and fingerprint. `value` spells a column that the table has, and
/// `is_null` one that it lacks.
fn print_of(
    fit: &Fit<'_>,
    scope: &Scope,
    value: impl Fn(usize) -> Option<String>,
    is_null: impl Fn(usize) -> String,
) -> String {
    let shape = &scope.feed.shape;
    let key = fit.key().unwrap_or_default().iter();
    let key = join(key.filter_map(|name| value(shape.position(name)?)), ", ");
    let label = shape.key.iter().filter_map(|&n| {
        Some(match shape.columns.get(n)?.ty == Type::of(Scalar::Bytes) {
            true => format!(r", replace({}::text, '\x', '0x')", value(n)?),
            false => format!(", {}", value(n)?),
        })
    });
    let compared = (0..shape.columns.len()).filter(|n| !scope.volatile.contains(n));
    let needed = |n: usize| {
        fit.missing()
            .any(|column| shape.position(&column.name) == Some(n))
    };
    let compared = compared.filter_map(|n| value(n).or_else(|| needed(n).then(|| is_null(n))));
    format!(
        "row({key})::text, concat_ws(':', null{}), md5(row({})::text)",
        join(label, ""),
        join(compared, ", ")
    )
}

fn read_print(row: &tokio_postgres::Row) -> RowSummary {
    RowSummary {
        key: row.get::<_, String>(0).into(),
        label: row.get(1),
        fingerprint: row.get::<_, String>(2).into(),
        ..RowSummary::default()
    }
}

/// The index of the range that holds `t`.
fn range_of(ranges: &Ranges) -> String {
    let starts = join(ranges.starts.iter().map(i64::to_string), ",");
    format!("(coalesce(width_bucket(t.vid, '{{{starts}}}'::int8[]), 1) - 1)")
}

/// Holds where `t` is in a range that is still open.
fn in_scope(scope: &Scope) -> String {
    scope.ranges.as_ref().map_or("true".into(), |ranges| {
        let open = join(ranges.open.iter().map(usize::to_string), ",");
        format!("{} = any ('{{{open}}}'::int4[])", range_of(ranges))
    })
}

/// Holds where `t` is foreign, and no load is about to adopt it.
fn stray(table: &Table) -> String {
    match table.feeders.iter().any(|feeder| feeder.adopting) {
        true => "false".into(),
        false => table.foreign(),
    }
}

/// Holds for the rows that a reload would reconcile.
fn own(fit: &Fit<'_>) -> String {
    match fit.exclusive() {
        true => format!("not ({})", fit.table.foreign()),
        false => format!("{} is true", fit.table.written_by(&fit.feed.id)),
    }
}

fn block_range(table: &Table, scope: &Scope) -> String {
    let name = names(&scope.feed, scope.range_column.as_slice()).pop();
    let name = name.filter(|name| table.column(name).is_some());
    name.map_or("null::text".into(), |name| {
        format!("t.{}::text", ident(&name))
    })
}

#[async_trait]
impl Inspect for PostgresSink {
    async fn rows(&mut self, scope: &Scope) -> Result<Reading<Rows>> {
        let (checkpoint, table) = self.open_snapshot(scope).await?;
        let mut content = None;
        if let Some(table) = table
            .as_ref()
            .filter(|table| self.fit(table, scope).key().is_some())
        {
            let fit = self.fit(table, scope);
            let stored = |n: usize| {
                let column = table.column(&scope.feed.shape.columns.get(n)?.name)?;
                Some(format!("t.{}", ident(&column.name)))
            };
            let (own, stray) = (own(&fit), stray(table));
            // Where feeds share keys, the last to write one has it.
            let contested = !fit.exclusive() && !fit.key_has_gid();
            let sql = format!(
                "declare stored_rows no scroll cursor for select {}, {}, {own}, {stray}
                 from {} t where ({own} or {stray} or {contested}) and {}",
                print_of(&fit, scope, stored, |_| "true".into()),
                block_range(table, scope),
                table.name,
                in_scope(scope),
            );
            self.session.execute(&sql).await?;
            let rows = content.insert(Rows::default());
            while let batch @ [_, ..] = &self.session.query(FETCH, &[]).await?[..] {
                for row in batch {
                    let status = match (row.get(4), row.get(5)) {
                        (true, _) => RowStatus::Ours,
                        (false, true) => RowStatus::Foreign,
                        (false, false) => RowStatus::Unknown,
                    };
                    let block_range = row.get(3);
                    rows.push(&RowSummary {
                        status,
                        block_range,
                        ..read_print(row)
                    })?;
                }
            }
        }
        self.session.commit(false).await?;
        self.inspected = table;
        Ok(Reading {
            checkpoint,
            content,
        })
    }

    async fn expect(&mut self, scope: &Scope, changes: Vec<Change>) -> Result<Vec<RowSummary>> {
        let (Some(table), feed) = (&self.inspected, &scope.feed) else {
            return Ok(Vec::new());
        };
        let (fit, columns) = (self.fit(table, scope), numbered_columns(feed));
        let expected = format!("pg_temp.expected_{}", digest([&columns], 16));
        let as_stored = |n: usize| {
            let column = feed.shape.columns.get(n)?;
            let stored = &table.column(&column.name)?.ty;
            let value = cast(&format!("s.c{n}"), column.ty, stored);
            Some(format!("({value})::{}", stored.full))
        };
        let print = print_of(&fit, scope, as_stored, |n| format!("s.c{n} is null"));
        let mut select = format!("select {print}, s.vid from {expected} s");
        if scope.ranges.is_some() {
            // Of two live versions of one entity, the newer may be in a range known to be right.
            let (name, same_key) = (&table.name, Mapping::for_table(&fit)?.same_key);
            let settled = format!("t.vid > s.vid and not {}", in_scope(scope));
            select +=
                &format!(" where not exists (select from {name} t where {same_key} and {settled})");
        }

        let session = &mut self.session;
        let create = format!(
            "create temp table if not exists {expected} ({columns}, vid bigint) on commit delete rows"
        );
        session.execute(&create).await?;
        let (_, tuples) = load::copy(feed, Route::Staging, &changes)?;
        let copy = format!("copy {expected} from stdin (format binary)");
        session
            .copy(&"the expected rows".into(), &copy, tuples)
            .await?;
        let rows = session.query(&select, &[]).await?;
        session.commit(false).await?;
        let print = |row: &tokio_postgres::Row| RowSummary {
            rank: row.get::<_, i64>(3).into(),
            ..read_print(row)
        };
        Ok(rows.iter().map(print).collect())
    }

    async fn digests(&mut self, scope: &Scope, pruned: Block) -> Result<Reading<Vec<String>>> {
        let (checkpoint, table) = self.open_snapshot(scope).await?;
        let mut content = None;
        if let Some((table, ranges)) = table.as_ref().zip(scope.ranges.as_ref()) {
            let (fit, shape) = (self.fit(table, scope), &scope.feed.shape);
            let values = shape.columns.iter().take(shape.gid()).map(|column| {
                let stored = table.column(&column.name);
                let stored = stored.filter(|stored| stored.ty == natural(column.ty))?;
                Some(format!("t.{}", ident(&stored.name)))
            });
            let uncontested = fit.exclusive() || fit.key_has_gid();
            if let Some(values) = values.collect::<Option<Vec<_>>>().filter(|_| uncontested) {
                // A foreign row must spoil its range, even if it is otherwise right.
                let sql = format!(
                    r"select {}, {} || case when bool_or({stray}) then '!' else '' end from {} t
                      where ({} or {stray}) and {}
                        and (substring({} from ',(\d+)\)$')::numeric <= {pruned}) is not true
                      group by 1",
                    range_of(ranges),
                    digest_of(&values),
                    table.name,
                    own(&fit),
                    in_scope(scope),
                    block_range(table, scope),
                    stray = stray(table),
                );
                let digests = content.insert(vec![EMPTY_DIGEST.to_owned(); ranges.starts.len()]);
                for row in self.session.query(&sql, &[]).await? {
                    if let Some(digest) = digests.get_mut(row.get::<_, i32>(0) as usize) {
                        *digest = row.get(1);
                    }
                }
            }
        }
        self.session.commit(false).await?;
        Ok(Reading {
            checkpoint,
            content,
        })
    }
}
