//! Turns rows into files on another thread. Only one file is written at a time, so memory does not
//! grow with the number of tables or partitions: the first row's file is written as its rows
//! arrive, and the rows of all others are sorted on disk and written at the end.

use std::collections::HashMap;
use std::iter;
use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::sync::mpsc;
use tokio::task::{JoinError, JoinSet};

use super::change_log::{ChangeLog, Entry};
use super::disk::io_error;
use super::folder::data_name;
use super::options::FileFormat;
use super::root::{Draft, join};
use super::{csv, parquet};
use crate::model::{Error, Result, printable};
use crate::spill::Sorter;

/// No other batch is made while one of this size waits.
const LARGE_BATCH: usize = 8 << 20;
const PARALLEL_PUBLICATIONS: usize = 8;

/// Entries of one log.
type Batch = (Arc<ChangeLog>, Vec<Entry>);
/// A file, where it is to appear, and its content.
type Finished = (DataFile, String, Draft);

pub struct DataFile {
    pub log: Arc<ChangeLog>,
    /// That of its first row.
    pub sequence: i64,
    pub size: u64,
}

/// Dropping it discards what is not yet published.
pub struct FileWriter {
    batches: mpsc::Sender<Batch>,
    task: JoinSet<Result<Vec<DataFile>>>,
}

impl FileWriter {
    pub fn start() -> Self {
        let (batches, receiver) = mpsc::channel(1);
        let mut task = JoinSet::new();
        task.spawn(publish(receiver));
        Self { batches, task }
    }

    pub async fn push(&mut self, log: Arc<ChangeLog>, entries: Vec<Entry>) -> Result<()> {
        let bytes: usize = entries.iter().map(|entry| entry.row.encoded().len()).sum();
        let sent = self.batches.send((log, entries)).await.is_ok();
        if sent && (bytes < LARGE_BATCH || self.batches.reserve().await.is_ok()) {
            return Ok(());
        }
        outcome(&mut self.task).await?;
        Err(Error::transient("the writing of files ended early"))
    }

    /// Returns once every row is published.
    pub async fn finish(mut self) -> Result<Vec<DataFile>> {
        drop(self.batches);
        outcome(&mut self.task).await
    }
}

async fn outcome(task: &mut JoinSet<Result<Vec<DataFile>>>) -> Result<Vec<DataFile>> {
    let ended = task.join_next().await;
    ended.unwrap_or(Ok(Ok(Vec::new()))).map_err(crashed)?
}

fn crashed(error: JoinError) -> Error {
    Error::definite(format!("a file could not be written: {error}"))
}

async fn publish(batches: mpsc::Receiver<Batch>) -> Result<Vec<DataFile>> {
    let (sender, mut finished) = mpsc::channel(1);
    let writer = tokio::task::spawn_blocking(move || write_files(batches, &sender));
    let publish = |(file, path, draft): Finished| async move {
        file.log.root.publish(&path, draft).await.map(|()| file)
    };
    let files = stream::poll_fn(move |context| finished.poll_recv(context)).map(publish);
    let files = files
        .buffer_unordered(PARALLEL_PUBLICATIONS)
        .try_collect()
        .await?;
    writer.await.map_err(crashed)?.map(|()| files)
}

fn write_files(
    mut batches: mpsc::Receiver<Batch>,
    finished: &mpsc::Sender<Finished>,
) -> Result<()> {
    let (mut logs, mut others) = (HashMap::new(), Sorter::default());
    let Some((first_log, first_entries)) = batches.blocking_recv() else {
        return Ok(());
    };
    let first = first_entries
        .first()
        .map(|entry| (entry.log, entry.partition.clone()));
    let later = iter::from_fn(|| batches.blocking_recv());
    let entries = iter::once((first_log.clone(), first_entries))
        .chain(later)
        .flat_map(|(log, entries)| {
            logs.extend(entries.first().map(|entry| (entry.log, log)));
            entries
        });
    let arriving = entries.filter_map(|entry| match &first {
        Some((log, partition)) if entry.is_in(*log, partition) => Some(Ok(entry)),
        _ => others.push(entry).err().map(Err),
    });
    write_sorted(arriving, |_| Some(first_log.clone()), finished)?;
    write_sorted(
        others.finish()?.iter(),
        |log| logs.get(&log).cloned(),
        finished,
    )
}

fn write_sorted(
    entries: impl Iterator<Item = Result<Entry>>,
    log_of: impl Fn(u32) -> Option<Arc<ChangeLog>>,
    finished: &mpsc::Sender<Finished>,
) -> Result<()> {
    let mut entries = entries.peekable();
    while let Some(Entry {
        log: index,
        partition,
        sequence,
        row,
    }) = entries.next().transpose()?
    {
        let log = log_of(index).ok_or_else(|| Error::transient("a temporary file is damaged"))?;
        // Rows are published a little past the size, and the excess deserves no file of its own.
        let mut room = log.options.file_size.saturating_mul(9).div_ceil(8);
        let mut first = Some(Ok(row));
        let rows = iter::from_fn(|| {
            let fits = |next: &Result<Entry>| {
                room > 0
                    && next
                        .as_ref()
                        .map_or(true, |next| next.is_in(index, &partition))
            };
            let row = first
                .take()
                .or_else(|| Some(entries.next_if(fits)?.map(|entry| entry.row)))?;
            room = room.saturating_sub(row.as_ref().map_or(0, |row| row.encoded().len() as u64));
            Some(row)
        });
        let draft = log.root.draft()?;
        let (written, extension) = match log.options.format {
            FileFormat::Parquet => (parquet::write(&log, rows, &draft.file), "parquet"),
            FileFormat::Csv => (csv::write(&log, rows, &draft.file), "csv"),
        };
        let path = join(
            &log.feed.target,
            &(partition + &data_name(sequence, &log.feed.id, extension)),
        );
        let size = written.and_then(|()| draft.file.metadata().map_err(io_error));
        let size = size.map_err(|error| error.at(printable(&path)))?.len();
        // No one reads this error: the sink has been dropped, or has one of its own to report.
        let sent = finished.blocking_send((
            DataFile {
                log,
                sequence,
                size,
            },
            path,
            draft,
        ));
        sent.map_err(|_| Error::transient("the files are no longer wanted"))?;
    }
    Ok(())
}
