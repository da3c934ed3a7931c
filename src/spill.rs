//! Sorts more records than fit in memory: sorted runs go to one temporary file and are merged as
//! they are read. Small inputs never touch the disk.
//!
//! A merge holds the next record of every run. So that this stays small however large the records
//! are, a large one is written after its sort key, and is itself read only when its turn has come.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bytes::{Buf, Bytes, BytesMut};

use crate::model::{Error, Result};

/// What one sorter, and one reader of its result, holds in memory.
const MEMORY: usize = 6 << 20;
const LARGE_RECORD: usize = 8 << 10;
/// Set in the length of a sort key in the file.
const IS_KEY: u64 = 1 << 63;

pub trait Record: Ord + Clone {
    /// Roughly the memory that the record keeps alive.
    fn size(&self) -> usize;
    /// A small record that has the same place in the order.
    fn sort_key(&self) -> Self;
    fn encode(&self, out: &mut Vec<u8>);
    fn decode(bytes: Bytes) -> Option<Self>;
}

pub fn temp_file_error(error: impl std::fmt::Display) -> Error {
    Error::transient(format!(
        "a temporary file in {}: {error}",
        std::env::temp_dir().display()
    ))
    .remedy("free space there, or set TMPDIR to a writable folder")
}

pub struct Sorter<T> {
    sorted: Sorted<T>,
    memory: usize,
}

impl<T: Record> Default for Sorter<T> {
    fn default() -> Self {
        Self::with_memory(MEMORY)
    }
}

impl<T: Record> Sorter<T> {
    pub fn with_memory(memory: usize) -> Self {
        let sorted = Sorted {
            records: Vec::new(),
            held: 0,
            file: None,
            runs: Vec::new(),
        };
        Self { sorted, memory }
    }

    pub fn push(&mut self, record: T) -> Result<()> {
        self.sorted.held += record.size();
        self.sorted.records.push(record);
        if self.sorted.held > self.memory {
            self.spill().map_err(temp_file_error)
        } else {
            Ok(())
        }
    }

    /// Moves the records so far to disk.
    pub fn release(&mut self) -> Result<()> {
        if !self.sorted.records.is_empty() {
            self.spill().map_err(temp_file_error)?;
        }
        self.sorted.records = Vec::new();
        Ok(())
    }

    fn spill(&mut self) -> std::io::Result<()> {
        let Sorted {
            records,
            held,
            file,
            runs,
        } = &mut self.sorted;
        let file = match file {
            Some(file) => file,
            None => file.insert(tempfile::tempfile()?.into()),
        };
        records.sort();
        let start = runs.last().map_or(0, |run| run.end);
        let mut end = start;
        let mut writer = BufWriter::with_capacity(256 << 10, &**file);
        let mut encoded = Vec::new();
        for record in records.drain(..) {
            let key = (record.size() > LARGE_RECORD).then(|| record.sort_key());
            for (part, flag) in key.iter().map(|key| (key, IS_KEY)).chain([(&record, 0)]) {
                encoded.clear();
                part.encode(&mut encoded);
                writer.write_all(&(encoded.len() as u64 | flag).to_be_bytes())?;
                writer.write_all(&encoded)?;
                end += 8 + encoded.len() as u64;
            }
        }
        runs.push(start..end);
        *held = 0;
        writer.flush()
    }

    pub fn finish(mut self) -> Result<Sorted<T>> {
        if self.sorted.file.is_some() {
            self.release()?;
        }
        self.sorted.records.sort();
        Ok(self.sorted)
    }
}

/// Records in order, which can be read any number of times.
pub struct Sorted<T> {
    records: Vec<T>,
    held: usize,
    file: Option<Arc<File>>,
    runs: Vec<Range<u64>>,
}

impl<T: Record> Sorted<T> {
    /// The bytes in memory and on disk.
    pub fn size(&self) -> usize {
        self.held + self.runs.last().map_or(0, |run| run.end as usize)
    }

    pub fn iter(&self) -> Merge<'_, T> {
        self.merge(Cow::Borrowed(&self.records))
    }

    fn merge<'a>(&self, records: Cow<'a, [T]>) -> Merge<'a, T> {
        let read_size = (MEMORY / self.runs.len().max(1)).clamp(4 << 10, 128 << 10);
        let runs = self.file.iter().flat_map(|file| {
            self.runs.iter().map(move |left| Run {
                file: file.clone(),
                left: left.clone(),
                buffer: Bytes::new(),
                read_size,
                gave_key: false,
            })
        });
        let runs: Vec<Run> = runs.collect();
        Merge {
            records,
            next_record: 0,
            unread: (0..runs.len()).collect(),
            runs,
            heads: BinaryHeap::new(),
        }
    }
}

impl<T: Record + 'static> IntoIterator for Sorted<T> {
    type Item = Result<T>;
    type IntoIter = Merge<'static, T>;

    fn into_iter(mut self) -> Self::IntoIter {
        let records = std::mem::take(&mut self.records);
        self.merge(Cow::Owned(records))
    }
}

struct Run {
    file: Arc<File>,
    left: Range<u64>,
    buffer: Bytes,
    read_size: usize,
    /// Whether the last record read was only a sort key.
    gave_key: bool,
}

impl Run {
    fn take(&mut self, length: usize) -> Result<Bytes> {
        let have = self.buffer.len();
        if have < length {
            let left = (self.left.end - self.left.start) as usize;
            let more = self.read_size.min(left).max(length - have);
            let mut buffer = BytesMut::zeroed(have + more);
            buffer[..have].copy_from_slice(&self.buffer);
            self.file
                .read_exact_at(&mut buffer[have..], self.left.start)
                .map_err(temp_file_error)?;
            self.left.start += more as u64;
            self.buffer = buffer.freeze();
        }
        Ok(self.buffer.split_to(length))
    }

    fn next<T: Record>(&mut self) -> Result<Option<T>> {
        if self.buffer.is_empty() && self.left.is_empty() {
            return Ok(None);
        }
        let length = self.take(8)?.get_u64();
        self.gave_key = length & IS_KEY != 0;
        T::decode(self.take((length & !IS_KEY) as usize)?)
            .map(Some)
            .ok_or_else(|| temp_file_error("it is damaged"))
    }
}

pub struct Merge<'a, T: Record> {
    /// All of them, if they never went to disk.
    records: Cow<'a, [T]>,
    next_record: usize,
    runs: Vec<Run>,
    /// The runs that have no record in `heads`.
    unread: Vec<usize>,
    heads: BinaryHeap<Reverse<(T, usize)>>,
}

impl<T: Record> Iterator for Merge<'_, T> {
    type Item = Result<T>;

    fn next(&mut self) -> Option<Self::Item> {
        if let Some(record) = self.records.get(self.next_record) {
            self.next_record += 1;
            return Some(Ok(record.clone()));
        }
        while let Some(run) = self.unread.pop() {
            match self.runs[run].next() {
                Ok(record) => self
                    .heads
                    .extend(record.map(|record| Reverse((record, run)))),
                Err(error) => return Some(Err(error)),
            }
        }
        let Reverse((record, run)) = self.heads.pop()?;
        self.unread.push(run);
        match self.runs[run].gave_key {
            true => self.runs[run].next().transpose(),
            false => Some(Ok(record)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Record for Vec<u8> {
        fn size(&self) -> usize {
            self.len() + 24
        }
        fn sort_key(&self) -> Self {
            self[..16].into()
        }
        fn encode(&self, out: &mut Vec<u8>) {
            out.extend(self);
        }
        fn decode(bytes: Bytes) -> Option<Self> {
            Some(bytes.into())
        }
    }

    #[test]
    fn spilled_records_come_back_in_order_every_time() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut sorter = Sorter::with_memory(300_000);
        let mut expected = Vec::new();
        for n in 0..5000 {
            let mut record = vec![
                0;
                if n % 1000 == 0 {
                    200_000
                } else {
                    random.usize(..300)
                }
            ];
            random.fill(&mut record);
            sorter.push(record.clone()).unwrap();
            expected.push(record);
        }
        expected.sort();
        let sorted = sorter.finish().unwrap();
        assert!(sorted.runs.len() > 3);
        for _ in 0..2 {
            assert!(
                sorted
                    .iter()
                    .map(Result::unwrap)
                    .eq(expected.iter().cloned())
            );
        }
    }
}
