//! Makes a log equal a load by publishing the differences.
//!
//! The copy's records are staged on disk. When it ends they are sorted beside the log's latest
//! records, and the rows that are new or changed are published. The replay's changes are events, and
//! are published as they come. Only then are the rows removed that neither had: a row that a revert or
//! a prune hid from the copy comes back in the replay, so its delete would be false.
//!
//! Differences take as many transactions as they need, which carry no checkpoint. After a crash the
//! stored one still shows an unfinished load, which starts again and finds that much less to publish.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use super::encoder::{Buffers, Encoder, members, split_slot};
use super::record_log::{Headers, NO_ROW, Record, RecordLog};
use crate::compare::{Entry, Side, fingerprint};
use crate::model::{Error, FeedId, Result, Row, printable};
use crate::sink::{Keep, Load};

/// Well within a log's limit on a transaction.
const LONGEST_TRANSACTION: Duration = Duration::from_secs(5);

/// A load into a log that has records already.
#[derive(Default)]
pub struct Reload {
    /// By slot. During the copy: the row's fingerprint, and the record's value and headers. After it:
    /// what the removal of a stale row needs, or nothing once the replay has written to the slot.
    entries: Side,
    rank: u64,
    pub is_copied: bool,
    /// The keys that other programs hold and the keys of the copy, if they must not meet.
    contested: Option<(Side, Side)>,
    differences: u64,
}

impl Reload {
    /// `None` if the log has nothing that the load could replace.
    pub fn begin(
        log: &dyn RecordLog,
        feed: &FeedId,
        target: &str,
        adopt: bool,
    ) -> Result<Option<Self>> {
        let (mut foreign, mut count, mut is_ours) = (Side::default(), 0_u64, false);
        log.scan(target, &mut |record| {
            is_ours = record.feed().map_or(adopt, |id| id == feed.0);
            if is_ours {
                return Ok(ControlFlow::Break(()));
            }
            if record.feed().is_none() {
                count += 1;
                foreign.push(record.key, &count.to_be_bytes(), record.value.map(|_| None))?;
            }
            Ok(ControlFlow::Continue(()))
        })?;
        foreign.release()?;
        Ok((is_ours || count > 0).then(|| Self {
            contested: (!is_ours).then(|| (foreign, Side::default())),
            ..Self::default()
        }))
    }

    /// Stages a record of the copy, or notes one of the replay. Returns the memory that this takes.
    pub fn push(&mut self, encoder: &Encoder, record: &Record<'_>, row: &Row) -> Result<usize> {
        self.rank += 1;
        let (slot, rank) = (
            encoder.slot(record.key, record.partition),
            self.rank.to_be_bytes(),
        );
        if self.is_copied {
            return self.entries.push(&slot, &rank, []);
        }
        let hash = fingerprint(&encoder.format.flat_row(row)?);
        let headers = record.headers.values().map(|value| Some(value.as_bytes()));
        let fields = [Some(&hash[..]), record.value].into_iter().chain(headers);
        let contested = self
            .contested
            .as_mut()
            .map(|(_, keys)| keys.push(record.key, &rank, []));
        Ok(self.entries.push(&slot, &rank, fields)? + contested.transpose()?.unwrap_or(0))
    }

    /// Moves what is in memory to disk.
    pub fn release(&mut self) -> Result<()> {
        self.entries.release()?;
        self.contested
            .as_mut()
            .map_or(Ok(()), |(_, keys)| keys.release())
    }

    pub fn end_copy(
        &mut self,
        log: &mut dyn RecordLog,
        encoder: &Encoder,
        load: &Load,
        adopt: bool,
    ) -> Result<()> {
        self.refuse_overwrites(&encoder.feed.target)?;
        let held = held_rows(log, encoder, |feed| {
            feed.map_or(adopt, |id| id == encoder.feed.id.0)
        })?;
        let mut out = Output::new(log, encoder, load);
        // The last key's rows that the copy lacks. If it has the key in another partition, they have moved.
        let mut unmatched: Vec<Entry> = Vec::new();
        let (copy, stale) = (std::mem::take(&mut self.entries), &mut self.entries);
        let mut defer = |row: Entry| stale.push(row.key(), &[0; 8], row.fields()).map(drop);
        held.join(copy, |held, copied| {
            out.commit_if_due()?;
            let slot = held
                .as_ref()
                .or(copied.as_ref())
                .map_or(&[][..], Entry::key);
            if unmatched
                .first()
                .is_some_and(|row| split_slot(row.key()).0 != split_slot(slot).0)
            {
                unmatched.drain(..).try_for_each(&mut defer)?;
            }
            let held = held.filter(|held| held.field(0).is_some());
            let Some(copied) = copied else {
                unmatched.extend(held);
                return Ok(());
            };
            unmatched
                .drain(..)
                .try_for_each(|moved| out.remove(&moved))?;
            if held.is_some_and(|held| held.field(0) == copied.field(0)) {
                return Ok(());
            }
            out.publish(&copied)
        })?;
        unmatched.into_iter().try_for_each(defer)?;
        (self.differences, self.is_copied) = (out.finish()?, true);
        self.release()
    }

    /// Removes the stale rows, and returns the number of all differences.
    pub fn finish(
        self,
        log: &mut dyn RecordLog,
        encoder: &Encoder,
        load: &Load,
        keep: Keep,
    ) -> Result<u64> {
        let mut out = Output::new(log, encoder, load);
        self.entries.join(Side::default(), |stale, _| {
            out.commit_if_due()?;
            let is_kept = |row| keep.keeps(|column| encoder.text_in(row, column));
            let stale = stale.as_ref();
            stale
                .filter(|stale| stale.field(1).is_some_and(|row| !is_kept(row)))
                .map_or(Ok(()), |stale| out.remove(stale))
        })?;
        Ok(self.differences + out.finish()?)
    }

    /// A reload that has only the rows of `gone` left to remove.
    pub fn evicting(log: &dyn RecordLog, encoder: &Encoder, gone: &FeedId) -> Result<Self> {
        Ok(Self {
            entries: held_rows(log, encoder, |feed| feed == Some(&gone.0))?,
            ..Self::default()
        })
    }

    fn refuse_overwrites(&mut self, target: &str) -> Result<()> {
        let Some((foreign, keys)) = self.contested.take() else {
            return Ok(());
        };
        let (mut count, mut example) = (0, None);
        foreign.join(keys, |foreign, ours| {
            if let Some(row) = foreign.filter(|row| row.fields().count() > 0 && ours.is_some()) {
                count += 1;
                example.get_or_insert_with(|| printable(&String::from_utf8_lossy(row.key())));
            }
            Ok(())
        })?;
        example.map_or(Ok(()), |key| {
            Err(Error::definite(format!(
                "the load would overwrite {count} of the records in `{target}` that graphtap did not write, such as that with key `{key:.200}`"
            ))
            .remedy("run once with --adopt, which also deletes the keys that the source lacks, or write somewhere else"))
        })
    }
}

/// By slot, if its latest record is a row of a feed that `is_replaced`: the row's fingerprint, and as
/// much of the row as its removal needs.
fn held_rows(
    log: &dyn RecordLog,
    encoder: &Encoder,
    is_replaced: impl Fn(Option<&str>) -> bool,
) -> Result<Side> {
    let (mut held, mut count) = (Side::default(), 0_u64);
    log.scan(&encoder.feed.target, &mut |record| {
        count += 1;
        let (slot, rank) = (
            encoder.slot(record.key, record.partition),
            count.to_be_bytes(),
        );
        let Some(value) = record.live_value().filter(|_| is_replaced(record.feed())) else {
            return held
                .push(&slot, &rank, [])
                .map(|_| ControlFlow::Continue(()));
        };
        let (row, is_current) = encoder.format.flat_row_in(value)?;
        let hash = fingerprint(if is_current { &row } else { &[] });
        let needed: &[u8] = match record.feed() {
            _ if encoder.format.has_tombstones() && !encoder.feed.history => &[],
            // Another program's value need not be a row at all.
            None if members(&row).is_empty() => NO_ROW,
            _ => &row,
        };
        held.push(&slot, &rank, [Some(&hash[..]), Some(needed)])
            .map(|_| ControlFlow::Continue(()))
    })?;
    Ok(held)
}

/// Publishes differences, in short transactions.
struct Output<'a> {
    log: &'a mut dyn RecordLog,
    encoder: &'a Encoder,
    load: &'a Load,
    count: u64,
    opened: Option<Instant>,
}

impl<'a> Output<'a> {
    fn new(log: &'a mut dyn RecordLog, encoder: &'a Encoder, load: &'a Load) -> Self {
        Self {
            log,
            encoder,
            load,
            count: 0,
            opened: None,
        }
    }

    fn publish(&mut self, copied: &Entry) -> Result<()> {
        let (key, partition) = split_slot(copied.key());
        let header =
            |n| str::from_utf8(copied.field(2 + n).unwrap_or_default()).unwrap_or_default();
        let (value, headers) = (
            copied.field(1),
            Headers::from_values(std::array::from_fn(header)),
        );
        self.append(&Record {
            partition,
            key,
            value,
            headers,
        })
    }

    fn remove(&mut self, held: &Entry) -> Result<()> {
        let (row, mut buffers) = (held.field(1).unwrap_or_default(), Buffers::default());
        let record = self
            .encoder
            .removal(held.key(), row, self.load, &mut buffers)?;
        self.append(&record)
    }

    fn append(&mut self, record: &Record<'_>) -> Result<()> {
        self.count += 1;
        self.opened.get_or_insert_with(Instant::now);
        self.log.append(&self.encoder.feed.target, record)
    }

    /// Called for every key, since a long run of equal ones must not hold a transaction open either.
    fn commit_if_due(&mut self) -> Result<()> {
        let due = self.opened.take_if(|at| at.elapsed() > LONGEST_TRANSACTION);
        due.map_or(Ok(()), |_| self.log.commit(None))
    }

    fn finish(self) -> Result<u64> {
        self.log.commit(None).map(|()| self.count)
    }
}
