//! Reads one range of a table's vids, in chunks of a few megabytes, each in a short transaction.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use futures_util::future::join3;
use tokio::sync::mpsc;
use tokio_postgres::types::Type;

use super::head;
use super::readers::{Reader, Readers};
use super::relation::{Relation, wanted};
use super::transaction::{BY_INDEX, begin, cancelled, copy_and_end};
use crate::database::{classify, column};
use crate::interpret::Version;
use crate::model::{Result, ScanCursor};
use crate::source::{Chunk, Scan, SourceState};

const CHUNK_BYTES: usize = 2 << 20;
/// A chunk's rows are counted from an earlier one's width, so they can turn out far larger.
const MOST_CHUNK_BYTES: usize = 2 * CHUNK_BYTES;
const MOST_CHUNK_ROWS: i64 = 200_000;
/// How many tables' statements a connection prepares before it is asked to read them.
const TABLES_AHEAD: usize = 32;

/// What the ranges of one table share.
pub struct TableScan {
    pub scan: Arc<Scan>,
    /// Among the scan's tables.
    pub index: usize,
    /// The lowest and the highest that are read.
    pub vids: (i64, i64),
    pub fixed_rows: Option<i64>,
    /// How many rows of the table, wanted or not, would have made the last chunk the right size.
    pub rows: AtomicI64,
}

pub struct Range {
    pub table: Arc<TableScan>,
    pub first: i64,
    /// The first vid of the table's next range, if it has one.
    pub next: Option<i64>,
    /// How many rows it was cut to have at most, so as to make one chunk. `None` for a whole table.
    pub rows: Option<i64>,
}

/// The chunk's bounds reach the copy as settings, so that one round trip takes it all. `is true`
/// hides the condition from the indexes, so that the primary key drives the read.
fn chunk_select(scan: &Scan, index: usize) -> Result<String> {
    let part = &scan.tables[index];
    let relation = Relation::of(&scan.deployment, part.table)?;
    Ok(format!(
        "{} where vid between current_setting('graphtap.first')::int8
                          and current_setting('graphtap.last')::int8
              and ({}) is true order by vid",
        relation.select(usize::MAX),
        wanted(&relation, part, scan.block),
    ))
}

impl Range {
    /// Sends chunks, or an error, until the range is done or the receiver is gone.
    pub async fn read(mut self, readers: Arc<Readers>, chunks: mpsc::Sender<Result<Chunk>>) {
        let mut rows = self.rows.is_none().then(|| self.table.rows.load(Relaxed));
        // No chunk is read until the last has been taken.
        while let Ok(place) = chunks.reserve().await {
            let range = &self;
            let read = readers.lend(|mut reader| async move {
                let read = range.read_chunk(&mut reader, rows).await?;
                Ok((reader, read))
            });
            let (chunk, fitting) = match read.await {
                Ok(read) => read,
                Err(error) => return place.send(Err(error)),
            };
            let next = (chunk.next.table == self.table.index).then_some(chunk.next.vid);
            place.send(Ok(chunk));
            match next.filter(|_| next != self.next) {
                Some(vid) => (self.first, rows) = (vid, Some(fitting)),
                None => return,
            }
        }
    }

    /// The chunk of the range's first so many `rows`, or of all. Also returns how many would have
    /// made it the right size.
    async fn read_chunk(&self, reader: &mut Reader, rows: Option<i64>) -> Result<(Chunk, i64)> {
        let (client, table) = (reader.client.clone(), &*self.table);
        let (scan, part) = (&*table.scan, &table.scan.tables[table.index]);
        if scan.reads_nothing_of(table.index) {
            let state = head::require(&client, &scan.deployment).await?;
            return Ok((self.chunk(Vec::new(), None, state), 0));
        }
        let relation = Relation::of(&scan.deployment, part.table)?;
        let next = (table.index + 1..scan.tables.len()).take(TABLES_AHEAD);
        let next = next.flat_map(|index| chunk_select(scan, index));
        let statements = reader
            .prepare_copy(chunk_select(scan, table.index)?, next)
            .await?;
        let after = rows.map_or("null::int8".into(), |rows| {
            let name = &relation.name;
            format!("(select vid from {name} where vid between $1 and $2 order by vid offset {rows} limit 1)")
        });
        let bounds = format!(
            "select next, set_config('graphtap.first', $1::text, true),
                    set_config('graphtap.last', coalesce(next - 1, $2)::text, true)
               from (select {after} offset 0) found (next)"
        );
        let last = self.next.map_or(table.vids.1, |next| next - 1);
        let parameters = [(&self.first as _, Type::INT8), (&last as _, Type::INT8)];

        let (mut versions, mut bytes, mut is_cut) = (Vec::new(), 0, false);
        let (relations, splittable) = ([&relation], rows != Some(1));
        let state = begin(&client, &scan.deployment, &relations, BY_INDEX);
        let copy = copy_and_end(&client, &statements, splittable, |_, version| {
            is_cut = bytes > MOST_CHUNK_BYTES;
            if !is_cut {
                bytes += size_of::<Version>() + version.fields.encoded().len();
                versions.push(version.as_of(scan.block));
            }
            Ok(())
        });
        let (state, bounds, is_whole) =
            join3(state, client.query_typed_one(&bounds, &parameters), copy).await;
        let (state, bounds, is_whole) = (state?, bounds.map_err(classify)?, is_whole?);
        if !is_whole && !splittable {
            return Err(cancelled());
        }
        let mut next = column::<Option<i64>>(&bounds, 0)?.or(self.next);
        let rows = rows.or(self.rows).unwrap_or(1);
        let fitting = if is_whole && !is_cut {
            rows * CHUNK_BYTES as i64 / bytes.max(CHUNK_BYTES / 4) as i64
        } else {
            // The rest is read again.
            next = versions
                .last()
                .map_or(Some(self.first), |version| version.vid.checked_add(1));
            match versions.last() {
                Some(latest) => {
                    (versions.len() / 2).min(CHUNK_BYTES / latest.fields.encoded().len()) as i64
                }
                None => rows / 4,
            }
        };
        let fitting = fitting.clamp(1, table.fixed_rows.unwrap_or(MOST_CHUNK_ROWS));
        table.rows.store(fitting, Relaxed);
        Ok((self.chunk(versions, next, state), fitting))
    }

    /// `next` is the vid that the table's next chunk starts at, if it has one.
    fn chunk(&self, versions: Vec<Version>, next: Option<i64>, state: SourceState) -> Chunk {
        let TableScan {
            scan, index, vids, ..
        } = &*self.table;
        let (first, last) = (vids.0 as f64, vids.1 as f64);
        let done = next.map_or(1.0, |vid| (vid as f64 - first) / (last - first + 1.0));
        Chunk {
            table: scan.tables[*index].table,
            versions,
            next: match next {
                Some(vid) => ScanCursor { table: *index, vid },
                None => ScanCursor {
                    table: index + 1,
                    ..ScanCursor::START
                },
            },
            progress: (*index as f64 + done.max(0.0)) / scan.tables.len() as f64,
            state,
        }
    }
}
