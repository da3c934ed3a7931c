//! Reads a table back. The server makes the summaries of both the stored and the expected rows, so
//! `schema_override` and a user's own column types need no counterpart here.

use tokio_postgres::Row;

use super::batch::{Arrays, split};
use super::catalog::Target;
use super::request::Request;
use super::rows::{Assignment, RowSql, among, assignments, assignments_to, closed_by, join};
use super::session::Session;
use crate::database::{EMPTY_DIGEST, column, digest_of, literal};
use crate::model::{Block, CHAIN_COLUMN, Change, GID_COLUMN, Result, Scalar, Type};
use crate::sink::inspect::{Ranges, RowStatus, RowSummary, Rows, Scope};

/// A fetched row has a key and a digest, whatever the size of the table's row.
const FETCH_ROWS: usize = 25_000;

/// Selects a summary's key, label and fingerprint. `value` spells a column that the table has, and
/// `is_null` one that it lacks.
fn summary_of(
    target: &Target,
    scope: &Scope,
    value: impl Fn(&Assignment) -> String,
    is_null: impl Fn(usize) -> String,
) -> String {
    let (shape, columns) = (&scope.feed.shape, assignments(target));
    let key = join(columns.iter().filter(|c| c.in_key).map(&value), ", ");
    let value = |n: usize| columns.iter().find(|c| c.index == n).map(&value);
    let label = shape.key.iter().filter_map(|&n| {
        Some(match shape.columns.get(n)?.ty == Type::of(Scalar::Bytes) {
            true => format!(r", replace({}::text, '\x', '0x')", value(n)?),
            false => format!(", {}", value(n)?),
        })
    });
    let compared = (0..shape.columns.len()).filter(|n| !scope.volatile.contains(n));
    let needed = |n: usize| target.missing().any(|c| shape.position(&c.name) == Some(n));
    let compared = compared.filter_map(|n| value(n).or_else(|| needed(n).then(|| is_null(n))));
    format!(
        "row({key})::text, concat_ws(':', null{}), md5(row({})::text)",
        join(label, ""),
        join(compared, ", ")
    )
}

fn read_summary(row: &Row) -> Result<RowSummary> {
    Ok(RowSummary {
        key: column::<String>(row, 0)?.into(),
        label: column(row, 1)?,
        fingerprint: column::<String>(row, 2)?.into(),
        ..RowSummary::default()
    })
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

fn block_range(target: &Target, scope: &Scope) -> String {
    let mut columns = assignments(target).into_iter();
    let column = columns.find(|column| Some(column.index) == scope.range_column);
    column.map_or("null::text".into(), |c| format!("t.{}::text", c.name))
}

pub async fn stored(session: &mut Session, target: &Target, scope: &Scope) -> Result<Rows> {
    let (own, stray) = (among(target.own_rows()), among(target.stray_rows()));
    let summary = summary_of(
        target,
        scope,
        |c| format!("t.{}", c.name),
        |_| "true".into(),
    );
    let sql = format!(
        "select {summary}, {}, {own}, {stray}
         from {} t where ({own} or {stray} or {}) and {}",
        block_range(target, scope),
        target.table.name,
        target.contested(),
        in_scope(scope),
    );
    fetch_all(session, &sql, |row| {
        let status = match (column(row, 4)?, column(row, 5)?) {
            (true, _) => RowStatus::Ours,
            (false, true) => RowStatus::Foreign,
            (false, false) => RowStatus::Unknown,
        };
        Ok(RowSummary {
            status,
            block_range: column(row, 3)?,
            ..read_summary(row)?
        })
    })
    .await
}

async fn fetch_all(
    session: &mut Session,
    select: &str,
    read: impl Fn(&Row) -> Result<RowSummary>,
) -> Result<Rows> {
    session
        .run(format!("declare stored_rows no scroll cursor for {select}"))
        .await?;
    let (fetch, mut rows) = (
        format!("fetch {FETCH_ROWS} from stored_rows"),
        Rows::default(),
    );
    loop {
        let batch = session.read([Request::once(&*fetch, [])]).await?;
        batch.iter().try_for_each(|row| rows.push(&read(row)?))?;
        if batch.len() < FETCH_ROWS {
            return Ok(rows);
        }
    }
}

/// The text that is equal for a foreign row and the row that adopts it, from SQL for the key's values.
fn adoption_text(target: &Target, values: impl Iterator<Item = String>, chain: &str) -> String {
    let values = values.chain(target.adopts_by_chain().then(|| chain.into()));
    format!("row({})::text", join(values, ", "))
}

pub async fn foreign(session: &mut Session, target: &Target, scope: &Scope) -> Result<Rows> {
    let chain = target
        .table
        .column(CHAIN_COLUMN)
        .map_or("null".into(), |c| format!("t.{}", c.name));
    let columns = assignments_to(target, &target.adoption_key());
    let values = columns.iter().map(|c| format!("t.{}", c.name));
    let key = adoption_text(target, values, &format!("{chain}::text"));
    // Only the first row of a key is adopted, and none if there is nothing to match by.
    let sql = format!(
        "select concat({key}, nullif(row_number() over (partition by {key}), {})), {chain}::text, {}
         from {} t where {}",
        i32::from(!target.adoption_key().is_empty()),
        block_range(target, scope),
        target.table.name,
        among(target.foreign_rows()),
    );
    fetch_all(session, &sql, |row| {
        Ok(RowSummary {
            key: column::<String>(row, 0)?.into(),
            chain: column(row, 1)?,
            block_range: column(row, 2)?,
            status: RowStatus::Foreign,
            ..RowSummary::default()
        })
    })
    .await
}

pub async fn adoption_keys(
    session: &mut Session,
    target: &Target,
    changes: &[Change],
) -> Result<Vec<Vec<u8>>> {
    let (shape, network) = (&target.feed.shape, &target.feed.deployment.network);
    let read = assignments_to(target, &target.adoption_key());
    // `_gs_gid` gives it rows even where there is nothing to match by.
    let is_sent = |n| n == shape.gid() || read.iter().any(|column| column.index == n);
    let arrays = Arrays::new(shape, is_sent, false);
    let key = adoption_text(
        target,
        read.iter().map(|c| c.stored.clone()),
        &literal(network),
    );
    let select = format!("select {key} from {}", arrays.source());
    let rows = select_from(session, &select, &arrays, changes).await?;
    rows.iter()
        .map(|row| column::<String>(row, 0).map(Vec::from))
        .collect()
}

async fn select_from(
    session: &mut Session,
    select: &str,
    arrays: &Arrays,
    changes: &[Change],
) -> Result<Vec<Row>> {
    let request = |run: Vec<&Change>| Ok(Request::once(select, arrays.params(&run)?));
    let requests = split(changes, usize::MAX).into_iter().map(request);
    let replies = session.read_each(requests.collect::<Result<_>>()?).await?;
    Ok(replies.into_iter().flatten().collect())
}

pub async fn expected(
    session: &mut Session,
    target: &Target,
    scope: &Scope,
    changes: &[Change],
) -> Result<Vec<RowSummary>> {
    let arrays = Arrays::new(&scope.feed.shape, |_| true, true);
    let summary = summary_of(
        target,
        scope,
        |c| c.stored.clone(),
        |n| format!("s.c{n} is null"),
    );
    let mut select = format!("select {summary}, s.vid from {}", arrays.source());
    if scope.ranges.is_some() {
        // Of two live versions of one entity, the newer may be in a range known to be right.
        let RowSql {
            table, same_key, ..
        } = RowSql::for_table(target)?;
        let settled = format!("t.vid > s.vid and not {}", in_scope(scope));
        select +=
            &format!(" where not exists (select from {table} t where {same_key} and {settled})");
    }
    let summary = |row| {
        Ok(RowSummary {
            rank: column::<i64>(row, 3)?.into(),
            ..read_summary(row)?
        })
    };
    let rows = select_from(session, &select, &arrays, changes).await?;
    rows.iter().map(summary).collect()
}

/// Holds where `t`, of a feed that copies a table as it is, lacks the `_gs_gid` that graphtap gives it.
fn has_wrong_gid(target: &Target) -> String {
    let (feed, shape) = (&target.feed, &target.feed.shape);
    let id = shape.position("id").and_then(|n| shape.columns.get(n));
    let identity = match id.map(|id| id.ty.scalar) {
        _ if !target.table.has_gid() => return "false".into(),
        _ if feed.history => "int8send(t.vid)",
        Some(Scalar::Bytes) => "t.id",
        Some(Scalar::Int8) => "int8send(t.id)",
        _ => "convert_to(t.id, 'UTF8')",
    };
    let prefix = literal(&format!("{}-", feed.id));
    format!("t.{GID_COLUMN}::text <> {prefix} || left(encode(sha256({identity}), 'hex'), 32)")
}

pub async fn digests(
    session: &mut Session,
    target: &Target,
    scope: &Scope,
    pruned: Block,
) -> Result<Option<Vec<String>>> {
    let Some(ranges) = &scope.ranges else {
        return Ok(None);
    };
    let copied = assignments(target).into_iter().take(scope.feed.shape.gid());
    let values: Vec<_> = copied.map(|column| format!("t.{}", column.name)).collect();
    // A foreign row, or a wrong `_gs_gid`, must spoil its range, even if all else is right.
    let sql = format!(
        "select {}, {} || case when bool_or({stray} or {}) then '!' else '' end from {} t
         where ({} or {stray}) and {} and not {} group by 1",
        range_of(ranges),
        digest_of(&values),
        has_wrong_gid(target),
        target.table.name,
        among(target.own_rows()),
        in_scope(scope),
        closed_by(&block_range(target, scope), pruned),
        stray = among(target.stray_rows()),
    );
    let mut digests = vec![EMPTY_DIGEST.to_owned(); ranges.starts.len()];
    for row in session.read([Request::once(sql, [])]).await? {
        if let Some(digest) = digests.get_mut(column::<i32>(&row, 0)? as usize) {
            *digest = column(&row, 1)?;
        }
    }
    Ok(Some(digests))
}
