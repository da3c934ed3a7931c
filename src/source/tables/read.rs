//! Reads versions from the entity tables, in transactions short enough not to hold up a prune.

use std::fmt::Write;
use std::pin::pin;
use std::time::Duration;

use bytes::{Buf, Bytes};
use futures_util::{FutureExt, TryStreamExt};
use tokio::sync::mpsc;
use tokio_postgres::Client;
use tokio_postgres::error::SqlState;

use super::head;
use crate::database::{classify, column, ident};
use crate::interpret::{Version, VersionEvent};
use crate::model::{Block, Deployment, Error, Fields, Result, Row, Scalar, ScanCursor, Table};
use crate::source::{BlockRangeRead, BlockRangeRequest, BlockRangeTable, Chunk, Scan, ScanTable};
use crate::spill::Sorter;

const CHUNK_BYTES: usize = 2 << 20;
const FIRST_CHUNK_ROWS: i64 = 256;
const MOST_CHUNK_ROWS: i64 = 200_000;
/// Spelled as in graph-node's indexes, so that Postgres can use them.
const UPPER: &str = "coalesce(upper(block_range), 2147483647)";

/// The SQL for one entity table.
pub(super) struct Relation<'a> {
    pub table: &'a Table,
    pub name: String,
}

impl<'a> Relation<'a> {
    pub fn of(deployment: &'a Deployment, index: usize) -> Result<Self> {
        let table = deployment
            .tables
            .get(index)
            .ok_or_else(|| malformed("table"))?;
        Ok(Self {
            table,
            name: format!("{}.{}", ident(&deployment.schema), ident(&table.name)),
        })
    }

    pub fn lower(&self) -> &'static str {
        if self.table.immutable {
            "\"block$\""
        } else {
            "lower(block_range)"
        }
    }

    /// Selects what [`parse`] reads, with the first `columns` columns.
    fn select(&self, columns: usize) -> String {
        format!("select {} from {}", self.fields(columns), self.name)
    }

    pub fn fields(&self, columns: usize) -> String {
        let upper = if self.table.immutable {
            "null::int4"
        } else {
            "upper(block_range)"
        };
        let mut sql = format!("vid, {}, {upper}", self.lower());
        for column in self.table.columns.iter().take(columns) {
            // An enum's array carries the enum's OID, which means nothing elsewhere.
            let cast = if column.ty.list && column.ty.scalar == Scalar::Text {
                "::text[]"
            } else {
                ""
            };
            let _ = write!(sql, ", {}{cast}", ident(&column.name));
        }
        sql
    }
}

pub(super) fn malformed(what: &str) -> Error {
    Error::definite(format!(
        "the source sent a {what} that graphtap cannot read"
    ))
}

/// A row of a binary COPY. Postgres sends one per message, the first after the file's header.
fn parse(mut message: Bytes) -> Result<Option<Version>> {
    if message.starts_with(b"PGCOPY\n") {
        message.advance(message.len().min(19));
    }
    if message.try_get_i16().map_err(|_| malformed("row"))? < 0 {
        return Ok(None);
    }
    let mut fields = Fields::over(&message);
    let vid = fields
        .next()
        .flatten()
        .and_then(|vid| vid.try_into().ok())
        .map(i64::from_be_bytes);
    let mut block = || {
        fields
            .next()
            .flatten()?
            .try_into()
            .ok()
            .map(i32::from_be_bytes)
    };
    let (Some(vid), Some(lower), upper) = (vid, block(), block()) else {
        return Err(malformed("row"));
    };
    message.advance(message.len() - fields.rest().len());
    Ok(Some(Version {
        vid,
        lower,
        upper,
        fields: Row::from_encoded(message),
    }))
}

/// Gives up on a connection that has gone silent.
pub async fn with_timeout<T>(reply: impl Future<Output = T>) -> Result<T> {
    let reply = tokio::time::timeout(Duration::from_secs(50), reply).await;
    reply.map_err(|_| Error::transient("the source stopped answering during a read of its tables"))
}

/// Hands each selected version to `take`. Returns false if the statement timed out.
pub(super) async fn copy(
    client: &Client,
    select: &str,
    mut take: impl FnMut(Version) -> Result<()>,
) -> Result<bool> {
    let failed = |error: tokio_postgres::Error| match error.code() {
        Some(&SqlState::QUERY_CANCELED) => Ok(false),
        _ => Err(classify(error)),
    };
    let sql = format!("copy ({select}) to stdout (format binary)");
    let mut rows = match with_timeout(client.copy_out(&sql)).await? {
        Ok(rows) => pin!(rows),
        Err(error) => return failed(error),
    };
    loop {
        let next = match rows.try_next().now_or_never() {
            Some(next) => next,
            None => with_timeout(rows.try_next()).await?,
        };
        match next {
            Ok(Some(message)) => parse(message)?.map_or(Ok(()), &mut take)?,
            Ok(None) => return Ok(true),
            Err(error) => return failed(error),
        }
    }
}

/// Locks before the snapshot is taken: a snapshot older than a prune rebuild would see only part of
/// the new table. The lock timeout is below the deadlock timeout, so graph-node is never the victim,
/// and Postgres ends the transaction itself should graphtap stall in it.
pub(super) async fn begin(
    client: &Client,
    relations: &[&Relation<'_>],
    settings: &str,
) -> Result<()> {
    let names: Vec<&str> = relations
        .iter()
        .map(|relation| relation.name.as_str())
        .collect();
    let sql = format!(
        "begin isolation level repeatable read, read only;
         set local lock_timeout = '500ms';
         set local idle_in_transaction_session_timeout = '10s';
         set local max_parallel_workers_per_gather = 0; {settings}
         lock table {} in access share mode",
        names.join(", ")
    );
    with_timeout(client.batch_execute(&sql))
        .await?
        .map_err(|error| match error.code() {
        Some(&SqlState::UNDEFINED_TABLE | &SqlState::INVALID_SCHEMA_NAME)
        // A prune rebuild drops the role's grant with the old table; the next set-up restores it.
        | Some(&SqlState::INSUFFICIENT_PRIVILEGE) => Error::transient(classify(error).message),
        _ => classify(error),
    })
}

pub(super) async fn end(client: &Client) -> Result<()> {
    with_timeout(client.batch_execute("rollback"))
        .await?
        .map_err(classify)
}

/// Sends chunks until the scan is done or the receiver is gone.
pub async fn scan(
    client: &Client,
    scan: &Scan,
    fixed_rows: Option<i64>,
    chunks: &mpsc::Sender<Result<Chunk>>,
) -> Result<()> {
    for (index, part) in scan.tables.iter().enumerate().skip(scan.from.table) {
        let relation = Relation::of(&scan.deployment, part.table)?;
        let mut from = Some(if index == scan.from.table {
            scan.from.vid
        } else {
            i64::MIN
        });
        let mut rows = fixed_rows.unwrap_or(FIRST_CHUNK_ROWS);
        let mut bounds = None;
        while let Some(vid) = from {
            begin(client, &[&relation], "set local enable_sort = off;").await?;
            let state = with_timeout(head::require(client, &scan.deployment)).await??;
            let sql = format!(
                "select min(vid), max(vid),
                        (select vid from {0} where vid >= '{vid}'::int8 order by vid offset {rows} limit 1)
                   from {0}",
                relation.name
            );
            let row = with_timeout(client.query_typed(&sql, &[]))
                .await?
                .map_err(classify)?
                .pop();
            let row = row.ok_or_else(|| malformed("result"))?;
            // Whatever is written after the first chunk comes through the log.
            let found: (Option<i64>, Option<i64>) = (column(&row, 0)?, column(&row, 1)?);
            let (first, last) = *bounds.get_or_insert((found.0.unwrap_or(0), found.1.unwrap_or(0)));
            from = column::<Option<i64>>(&row, 2)?.filter(|next| *next <= last);
            let through = from.map_or(last, |next| next - 1);

            let (mut versions, mut bytes, mut cut) = (Vec::new(), 0, None);
            let select = chunk_select(&relation, part, scan, vid, through);
            let whole = copy(client, &select, |version| {
                // Rows can be far wider than the last chunk's; the excess is read again.
                if bytes > 4 * CHUNK_BYTES {
                    cut.get_or_insert(version.vid);
                } else {
                    bytes += size_of::<Version>() + version.fields.encoded().len();
                    versions.push(version.as_of(scan.block));
                }
                Ok(())
            });
            if !whole.await? {
                return Err(Error::transient(
                    "the source cancelled a read of its tables",
                ));
            }
            end(client).await?;
            from = cut.or(from);
            let fitting = match cut {
                Some(_) => versions.len() as i64 / 4,
                None => rows * CHUNK_BYTES as i64 / bytes.max(CHUNK_BYTES / 4) as i64,
            };
            rows = fixed_rows.unwrap_or(fitting.clamp(1, MOST_CHUNK_ROWS));

            let part_done = from.map_or(1.0, |vid| {
                (vid as f64 - first as f64) / (last as f64 - first as f64 + 1.0)
            });
            let next = match from {
                Some(vid) => ScanCursor { table: index, vid },
                None => ScanCursor {
                    table: index + 1,
                    ..ScanCursor::START
                },
            };
            let progress = (index as f64 + part_done) / scan.tables.len() as f64;
            let chunk = Chunk {
                table: part.table,
                versions,
                next,
                progress,
                state,
            };
            if chunks.send(Ok(chunk)).await.is_err() {
                return Ok(());
            }
        }
    }
    Ok(())
}

/// Holds for the versions that a scan at `block` reads.
pub(super) fn wanted(relation: &Relation<'_>, part: &ScanTable, block: Block) -> String {
    let lower = relation.lower();
    let mut wanted = format!("{lower} <= {block}");
    if !part.history && !relation.table.immutable {
        wanted = format!("block_range @> ({block})::int4");
    }
    if let Some(after) = part.after {
        let _ = write!(wanted, " and {lower} > {after}");
    }
    wanted
}

fn chunk_select(
    relation: &Relation<'_>,
    part: &ScanTable,
    scan: &Scan,
    from: i64,
    through: i64,
) -> String {
    let wanted = wanted(relation, part, scan.block);
    // `is true` hides the condition from the indexes, so that the primary key drives the read.
    format!(
        "{} where vid between '{from}'::int8 and '{through}'::int8 and ({wanted}) is true order by vid",
        relation.select(usize::MAX)
    )
}

pub async fn slice(client: &Client, request: &BlockRangeRequest) -> Result<BlockRangeRead> {
    let (after, through) = (request.after.block, request.through);
    let relations = request
        .tables
        .iter()
        .map(|part| Relation::of(&request.deployment, part.table));
    let relations = relations.collect::<Result<Vec<_>>>()?;
    let divisible = through - after > 1;
    let settings = if divisible {
        "set local statement_timeout = '5s';"
    } else {
        ""
    };
    begin(client, &relations.iter().collect::<Vec<_>>(), settings).await?;
    let state = with_timeout(head::require(client, &request.deployment)).await??;
    if !state.can_read_as_of(request.after) || state.head.as_ref().is_none_or(|h| h.block < through)
    {
        end(client).await?;
        return Ok(BlockRangeRead::Refused(state));
    }
    let mut marks = Sorter::default();
    for (&BlockRangeTable { table, net }, relation) in request.tables.iter().zip(&relations) {
        let lower = relation.lower();
        let mut opened = format!(
            "{} where {lower} > {after} and {lower} <= {through}",
            relation.select(usize::MAX)
        );
        let mut closed = None;
        if !relation.table.immutable {
            if net {
                let _ = write!(opened, " and {UPPER} > {through}");
            }
            closed = Some(format!(
                "{} where {UPPER} > {after} and {UPPER} <= {through} and {UPPER} < 2147483647 and {lower} <= {after}",
                relation.select(if net { 1 } else { usize::MAX })
            ));
        }
        for select in std::iter::once(opened).chain(closed) {
            let whole = copy(client, &select, |version| {
                version
                    .events_within(table, after, through)
                    .try_for_each(|mark| {
                        marks.push(if net {
                            VersionEvent {
                                block: through,
                                ..mark
                            }
                        } else {
                            mark
                        })
                    })
            });
            if !whole.await? {
                end(client).await?;
                return Ok(BlockRangeRead::TooLarge);
            }
        }
    }
    end(client).await?;
    Ok(BlockRangeRead::Read {
        events: marks.finish()?,
        state,
    })
}
