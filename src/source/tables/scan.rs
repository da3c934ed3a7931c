//! Reads whole tables as of a block, in chunks of a few megabytes, each in a short transaction.

use futures_util::future::join3;
use tokio::sync::mpsc;
use tokio_postgres::types::Type;
use tokio_postgres::{Client, Statement};

use super::head;
use super::relation::{Relation, wanted};
use super::transaction::{begin, copy_and_end, prepare};
use crate::database::{classify, column};
use crate::interpret::Version;
use crate::model::{Error, Result, ScanCursor};
use crate::source::{Chunk, Scan, ScanTable, SourceState};

const CHUNK_BYTES: usize = 2 << 20;
/// A chunk's rows are counted from the last one's width, so they can turn out far larger.
const MOST_CHUNK_BYTES: usize = 4 * CHUNK_BYTES;
const FIRST_CHUNK_ROWS: i64 = 256;
const MOST_CHUNK_ROWS: i64 = 200_000;

/// Sends chunks until the scan is done or the receiver is gone.
pub async fn scan(
    client: &Client,
    scan: &Scan,
    fixed_rows: Option<i64>,
    chunks: &mpsc::Sender<Result<Chunk>>,
) -> Result<()> {
    for (index, part) in scan.tables.iter().enumerate().skip(scan.from.table) {
        let mut reader = TableReader {
            client,
            scan,
            index,
            part,
            relation: Relation::of(&scan.deployment, part.table)?,
            statements: Vec::new(),
            vids: None,
            rows: fixed_rows.unwrap_or(FIRST_CHUNK_ROWS),
        };
        let mut from = Some(if index == scan.from.table {
            scan.from.vid
        } else {
            i64::MIN
        });
        while let Some(vid) = from {
            let (chunk, bytes) = reader.read(vid).await?;
            reader.rows = fixed_rows.map_or(reader.rows, |fixed| fixed.min(reader.rows));
            from = (chunk.next.table == index).then_some(chunk.next.vid);
            // After a large chunk, reading further ahead would hold a third in memory.
            if chunks.send(Ok(chunk)).await.is_err()
                || bytes > MOST_CHUNK_BYTES && chunks.reserve().await.is_err()
            {
                return Ok(());
            }
        }
    }
    Ok(())
}

struct TableReader<'a> {
    client: &'a Client,
    scan: &'a Scan,
    index: usize,
    part: &'a ScanTable,
    relation: Relation<'a>,
    /// The copy, once it is prepared.
    statements: Vec<Statement>,
    /// The lowest and highest at the first chunk. Whatever is written later comes through the log.
    vids: Option<(i64, i64)>,
    /// How many rows of the table the next chunk covers, wanted or not.
    rows: i64,
}

impl TableReader<'_> {
    /// The chunk that starts at a vid, and its size.
    async fn read(&mut self, from: i64) -> Result<(Chunk, usize)> {
        let (client, scan) = (self.client, self.scan);
        // Under `start_at: latest`, no version is both new enough and as old as the block.
        if self.part.after >= Some(scan.block) {
            let state = head::require(client, &scan.deployment).await?;
            return Ok((self.chunk(Vec::new(), None, state), 0));
        }
        // The chunk's bounds reach the copy as settings, so that one round trip takes it all.
        // `is true` hides the condition from the indexes, so that the primary key drives the read.
        if self.statements.is_empty() {
            let select = format!(
                "{} where vid between current_setting('graphtap.first')::int8
                                  and current_setting('graphtap.last')::int8
                      and ({}) is true order by vid",
                self.relation.select(usize::MAX),
                wanted(&self.relation, self.part, scan.block),
            );
            self.statements = prepare(client, &[select]).await?;
        }
        let bounds = format!(
            "select low, high, next, set_config('graphtap.first', $1::text, true),
                    set_config('graphtap.last', least(next - 1, coalesce($2, high))::text, true)
               from (select coalesce(min(vid), 0), coalesce(max(vid), 0),
                            (select vid from {0} where vid >= $1 order by vid offset {1} limit 1)
                       from {0}) found (low, high, next)",
            self.relation.name, self.rows
        );
        let highest = self.vids.map(|(_, highest)| highest);
        let parameters = [(&from as _, Type::INT8), (&highest as _, Type::INT8)];

        let (mut versions, mut bytes, mut is_cut) = (Vec::new(), 0, false);
        let splittable = self.rows > 1;
        let relations = [&self.relation];
        let state = begin(
            client,
            &scan.deployment,
            &relations,
            "set local enable_sort = off;",
        );
        let copy = copy_and_end(client, &self.statements, splittable, |_, version| {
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
        let vids = (column(&bounds, 0)?, column(&bounds, 1)?);
        let (_, last) = *self.vids.get_or_insert(vids);
        let mut next = column::<Option<i64>>(&bounds, 2)?.filter(|next| *next <= last);
        if !is_whole && !splittable {
            return Err(Error::transient(
                "the source cancelled a read of its tables",
            ));
        }
        let fitting = if is_whole && !is_cut {
            self.rows * CHUNK_BYTES as i64 / bytes.max(CHUNK_BYTES / 4) as i64
        } else {
            // The rest is read again.
            next = versions
                .last()
                .map_or(Some(from), |version| version.vid.checked_add(1));
            match versions.last() {
                Some(latest) => {
                    (versions.len() / 4).min(CHUNK_BYTES / latest.fields.encoded().len()) as i64
                }
                None => self.rows / 4,
            }
        };
        self.rows = fitting.clamp(1, MOST_CHUNK_ROWS);

        Ok((self.chunk(versions, next, state), bytes))
    }

    /// `next` is the vid that the table's next chunk starts at, if it has one.
    fn chunk(&self, versions: Vec<Version>, next: Option<i64>, state: SourceState) -> Chunk {
        let (first, last) = self.vids.unwrap_or_default();
        let (next, done) = match next {
            Some(vid) => (
                ScanCursor {
                    table: self.index,
                    vid,
                },
                (vid as f64 - first as f64) / (last as f64 - first as f64 + 1.0),
            ),
            None => (
                ScanCursor {
                    table: self.index + 1,
                    ..ScanCursor::START
                },
                1.0,
            ),
        };
        Chunk {
            table: self.part.table,
            versions,
            next,
            progress: (self.index as f64 + done.max(0.0)) / self.scan.tables.len() as f64,
            state,
        }
    }
}
