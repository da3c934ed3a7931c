//! Reads whole tables as of a block. They are cut into ranges of vids, several of which are read at
//! once, each in short transactions of its own. The chunks come in order all the same, so that one
//! cursor says where to go on after a crash.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use futures_util::future::{join_all, join3};
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::task::JoinHandle;
use tokio_postgres::Client;
use tokio_postgres::types::Type;

use super::range::{Range, TableScan};
use super::readers::{MOST_READERS, Readers};
use super::relation::Relation;
use super::transaction::{BY_INDEX, end, lock};
use crate::database::{classify, column};
use crate::model::{Error, Result};
use crate::source::{Chunk, Scan, SourceState};

/// How many ranges are being read, or wait to be taken. This is what bounds the memory.
const RANGES_AHEAD: u32 = MOST_READERS as u32 + 2;
const FIRST_RANGE_ROWS: i64 = 4096;
/// For a table whose rows may be of any size.
const FIRST_WIDE_CHUNK_ROWS: i64 = 256;
const EXTENTS_AT_ONCE: usize = 64;

/// Where a table begins and ends, and where to cut it.
struct Extent {
    /// Its lowest and highest vid. Whatever is written later comes through the log.
    vids: (i64, i64),
    /// It has values that are stored out of line, so its rows may be of any size.
    is_wide: bool,
    /// The first vids of the next few ranges after the one that was asked about.
    starts: Vec<i64>,
}

struct Started {
    chunks: mpsc::Receiver<Result<Chunk>>,
    task: JoinHandle<()>,
    _room: OwnedSemaphorePermit,
}

/// The chunks of the ranges, one range after another.
struct InOrder {
    ranges: mpsc::UnboundedReceiver<Result<Started>>,
    current: Option<Started>,
    latest: Option<SourceState>,
}

/// Nothing is read until the stream is first polled, since every subgraph of a first start has one.
pub fn scan(
    readers: Arc<Readers>,
    scan: Scan,
    fixed_rows: Option<i64>,
) -> BoxStream<'static, Result<Chunk>> {
    let start = async move {
        let (started, ranges) = mpsc::unbounded_channel();
        tokio::spawn(async move {
            // An error takes its turn too, so that the ranges before it are not read in vain.
            if let Err(error) = start_ranges(readers, scan.into(), fixed_rows, &started).await {
                let _ = started.send(Err(error));
            }
        });
        let (current, latest) = (None, None);
        stream::try_unfold(
            InOrder {
                ranges,
                current,
                latest,
            },
            |mut chunks| async { Ok(chunks.next().await?.map(|chunk| (chunk, chunks))) },
        )
    };
    start.flatten_stream().boxed()
}

impl InOrder {
    async fn next(&mut self) -> Result<Option<Chunk>> {
        loop {
            if let Some(mut range) = self.current.take() {
                if let Some(chunk) = range.chunks.recv().await {
                    self.current = Some(range);
                    return self.with_latest_state(chunk?).map(Some);
                }
                range
                    .task
                    .await
                    .map_err(|error| Error::transient(error.to_string()))?;
            }
            self.current = self.ranges.recv().await.transpose()?;
            if self.current.is_none() {
                return Ok(None);
            }
        }
    }

    /// A chunk may have been read before one that comes ahead of it.
    fn with_latest_state(&mut self, mut chunk: Chunk) -> Result<Chunk> {
        let age = |state: &SourceState| (state.chain_version(), state.earliest);
        match self.latest.take() {
            Some(other) if other.postmaster_start != chunk.state.postmaster_start => {
                return Err(Error::transient(
                    "the source has restarted during a read of its tables",
                ));
            }
            Some(other) if age(&other) > age(&chunk.state) => chunk.state = other,
            _ => {}
        }
        self.latest = Some(chunk.state.clone());
        Ok(chunk)
    }
}

async fn start_ranges(
    readers: Arc<Readers>,
    scan: Arc<Scan>,
    fixed_rows: Option<i64>,
    started: &mpsc::UnboundedSender<Result<Started>>,
) -> Result<()> {
    let room = Arc::new(Semaphore::new(RANGES_AHEAD as usize));
    let start = async |range: Range, share: u32| {
        let room = room.clone().acquire_many_owned(share).await;
        let room = room.map_err(|error| Error::transient(error.to_string()))?;
        let (sender, chunks) = mpsc::channel(1);
        let task = tokio::spawn(range.read(readers.clone(), sender));
        let range = Started {
            chunks,
            task,
            _room: room,
        };
        started
            .send(Ok(range))
            .map_err(|_| Error::transient("the scan was given up"))
    };
    let first_vid = |index| {
        if index == scan.from.table {
            scan.from.vid
        } else {
            i64::MIN
        }
    };
    let first_rows = fixed_rows.unwrap_or(FIRST_RANGE_ROWS);
    let indexes = Vec::from_iter(scan.from.table..scan.tables.len());
    // Connections take longer to open than the first query takes.
    for _ in 1..indexes.len().min(MOST_READERS) {
        let readers = readers.clone();
        tokio::spawn(async move { readers.lend(|reader| async { Ok((reader, ())) }).await });
    }
    for some in indexes.chunks(EXTENTS_AT_ONCE) {
        let asked = Vec::from_iter(some.iter().map(|index| (*index, first_vid(*index))));
        for (&index, extent) in some
            .iter()
            .zip(read_extents(&readers, &scan, &asked, first_rows).await?)
        {
            let Extent {
                vids,
                is_wide,
                mut starts,
            } = extent?;
            let rows = if is_wide {
                FIRST_WIDE_CHUNK_ROWS
            } else {
                FIRST_RANGE_ROWS
            };
            let table = Arc::new(TableScan {
                scan: scan.clone(),
                index,
                vids,
                fixed_rows,
                rows: AtomicI64::new(fixed_rows.unwrap_or(rows)),
            });
            let mut first = first_vid(index);
            let range = |first, next, rows| Range {
                table: table.clone(),
                first,
                next,
                rows,
            };
            if is_wide {
                // No other read goes on beside it, since a single row may take all the room.
                start(range(first, None, None), RANGES_AHEAD).await?;
                continue;
            }
            let mut rows = first_rows;
            loop {
                starts.retain(|start| *start <= vids.1);
                let has_more = starts.len() == RANGES_AHEAD as usize;
                for next in starts {
                    start(range(first, Some(next), Some(rows)), 1).await?;
                    first = next;
                }
                if !has_more {
                    break;
                }
                rows = table.rows.load(Relaxed);
                let found = read_extents(&readers, &scan, &[(index, first)], rows).await?;
                starts = found
                    .into_iter()
                    .next()
                    .transpose()?
                    .map_or(Vec::new(), |extent| extent.starts);
            }
            start(range(first, None, Some(rows)), 1).await?;
        }
    }
    Ok(())
}

/// Each table, by its index in the scan, from a vid on and in ranges of so many `rows`. All take one
/// round trip.
async fn read_extents(
    readers: &Readers,
    scan: &Scan,
    tables: &[(usize, i64)],
    rows: i64,
) -> Result<Vec<Result<Extent>>> {
    readers
        .lend(|reader| async move {
            let extents = tables
                .iter()
                .map(|(index, from)| read_extent(&reader.client, scan, *index, *from, rows));
            let extents = join_all(extents).await;
            Ok((reader, extents))
        })
        .await
}

async fn read_extent(
    client: &Client,
    scan: &Scan,
    index: usize,
    from: i64,
    rows: i64,
) -> Result<Extent> {
    if scan.reads_nothing_of(index) {
        return Ok(Extent {
            vids: (0, 0),
            is_wide: false,
            starts: Vec::new(),
        });
    }
    let relation = Relation::of(&scan.deployment, scan.tables[index].table)?;
    let sql = format!(
        "with recursive starts (vid, n) as (
             select $1, 0 union all
             select (select t.vid from {0} t where t.vid >= s.vid order by t.vid offset {rows} limit 1), n + 1
               from starts s where s.vid is not null and n < {RANGES_AHEAD})
         select (select coalesce(min(vid), 0) from {0}), (select coalesce(max(vid), 0) from {0}),
                (select reltoastrelid <> 0 and pg_relation_size(reltoastrelid) > 0
                   from pg_class where oid = $2::regclass) is true,
                array(select vid from starts where n > 0 and vid is not null order by n)",
        relation.name
    );
    let parameters = [(&from as _, Type::INT8), (&relation.name as _, Type::TEXT)];
    let (locked, row, ended) = join3(
        lock(client, &[&relation], BY_INDEX),
        client.query_typed_one(&sql, &parameters),
        end(client),
    )
    .await;
    let row = locked.and(row.map_err(classify))?;
    ended?;
    Ok(Extent {
        vids: (column(&row, 0)?, column(&row, 1)?),
        is_wide: column(&row, 2)?,
        starts: column(&row, 3)?,
    })
}
