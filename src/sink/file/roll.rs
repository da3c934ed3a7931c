//! Turns rows into files on another thread. Only one file is open at a time, so memory does not
//! grow with the number of tables or partitions: the first row's file is written as its rows
//! arrive, and the rows of all others are sorted on disk and written when the roll ends.

use std::collections::HashMap;
use std::sync::Arc;

use futures_util::{TryStreamExt, stream};
use tokio::sync::mpsc;
use tokio::task::{JoinError, JoinSet};

use super::log::{Entry, Log};
use super::options::FileFormat;
use super::store::Draft;
use super::{csv, join, parquet, roll_size};
use crate::model::{Error, Result, printable};
use crate::spill::Sorter;

const PARALLEL_PUBLICATIONS: usize = 8;

/// Entries of one log.
type Batch = (Arc<Log>, Vec<Entry>);
/// A file, and where it is to appear.
type Finished = (Arc<Log>, String, Draft);

/// Dropping it discards what is not yet published.
pub struct Roll {
    batches: mpsc::Sender<Batch>,
    task: JoinSet<Result<()>>,
}

impl Roll {
    pub fn start() -> Self {
        let (batches, receiver) = mpsc::channel(1);
        let mut task = JoinSet::new();
        task.spawn(publish(Inbox {
            receiver,
            entries: Vec::new().into_iter(),
            logs: HashMap::new(),
        }));
        Self { batches, task }
    }

    pub async fn push(&mut self, log: Arc<Log>, entries: Vec<Entry>) -> Result<()> {
        if self.batches.send((log, entries)).await.is_ok() {
            return Ok(());
        }
        outcome(&mut self.task).await?;
        Err(Error::transient("the writing of files ended early"))
    }

    /// Returns once every row is published.
    pub async fn finish(mut self) -> Result<()> {
        drop(self.batches);
        outcome(&mut self.task).await
    }
}

async fn outcome(task: &mut JoinSet<Result<()>>) -> Result<()> {
    task.join_next()
        .await
        .unwrap_or(Ok(Ok(())))
        .map_err(crashed)?
}

fn crashed(error: JoinError) -> Error {
    Error::definite(format!("a file could not be written: {error}"))
}

struct Inbox {
    receiver: mpsc::Receiver<Batch>,
    entries: std::vec::IntoIter<Entry>,
    logs: HashMap<u32, Arc<Log>>,
}

impl Inbox {
    fn next(&mut self) -> Option<Entry> {
        loop {
            if let Some(entry) = self.entries.next() {
                return Some(entry);
            }
            let (log, entries) = self.receiver.blocking_recv()?;
            self.logs
                .extend(entries.first().map(|entry| (entry.log, log)));
            self.entries = entries.into_iter();
        }
    }

    fn log_of(&self, entry: &Entry) -> Result<Arc<Log>> {
        let log = self.logs.get(&entry.log).cloned();
        log.ok_or_else(|| Error::transient("a temporary file is damaged"))
    }
}

async fn publish(inbox: Inbox) -> Result<()> {
    let (sender, mut receiver) = mpsc::channel(1);
    let writer = tokio::task::spawn_blocking(move || write_files(inbox, &sender));
    let publish =
        |(log, path, draft): Finished| async move { log.place.store.publish(&path, draft).await };
    stream::poll_fn(move |context| receiver.poll_recv(context).map(|file| file.map(Ok)))
        .try_for_each_concurrent(PARALLEL_PUBLICATIONS, publish)
        .await?;
    writer.await.map_err(crashed)?
}

fn write_files(mut inbox: Inbox, finished: &mpsc::Sender<Finished>) -> Result<()> {
    // No one reads this error: the sink has been dropped, or has one of its own to report.
    let hand_over = |file| {
        finished
            .blocking_send(file)
            .map_err(|_| Error::transient("the roll was given up"))
    };
    let mut others = Sorter::default();
    while let Some(first) = inbox.next() {
        let log = inbox.log_of(&first)?;
        let rest = std::iter::from_fn(|| {
            loop {
                let entry = inbox.next()?;
                if entry.shares_file_with(&first) {
                    return Some(Ok(entry));
                }
                if let Err(error) = others.push(entry) {
                    return Some(Err(error));
                }
            }
        });
        hand_over(write_file(log, &first, rest)?)?;
    }
    let others = others.finish()?;
    let mut others = others.iter().peekable();
    while let Some(first) = others.next().transpose()? {
        let belongs = |entry: &Result<Entry>| {
            entry
                .as_ref()
                .map_or(true, |entry| entry.shares_file_with(&first))
        };
        let rest = std::iter::from_fn(|| others.next_if(belongs));
        hand_over(write_file(inbox.log_of(&first)?, &first, rest)?)?;
    }
    Ok(())
}

/// Takes from `rest` only as much as one file holds.
fn write_file(
    log: Arc<Log>,
    first: &Entry,
    rest: impl Iterator<Item = Result<Entry>>,
) -> Result<Finished> {
    // A roll ends a little past the size, and the excess deserves no file of its own.
    let mut room = roll_size(&log.options).saturating_mul(9).div_ceil(8);
    let mut entries = std::iter::once(Ok(first.clone())).chain(rest);
    let rows = std::iter::from_fn(|| {
        let entry = if room > 0 {
            entries.next()?
        } else {
            return None;
        };
        Some(entry.map(|entry| {
            room = room.saturating_sub(entry.row.encoded().len() as u64);
            entry.row
        }))
    });
    let draft = log.place.store.draft()?;
    let (written, extension) = match log.options.format {
        FileFormat::Parquet => (parquet::write(&log, rows, draft.file()), "parquet"),
        FileFormat::Csv => (csv::write(&log, rows, draft.file()), "csv"),
    };
    let name = format!(
        "{}{}-{}.{extension}",
        first.partition, first.sequence, log.feed.id
    );
    let path = join(&log.options.path, &name);
    written.map_err(|error| error.at(printable(&path)))?;
    Ok((log, path, draft))
}
