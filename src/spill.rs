//! Sorts more records than fit in memory: sorted runs go to one temporary file and are merged as
//! they are read. Small inputs never touch the disk.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use bytes::{Buf, Bytes, BytesMut};

use crate::model::{Error, Result};

/// What one sorter, and one reader of its result, holds in memory.
const MEMORY: usize = 6 << 20;

pub trait Record: Ord + Clone {
    /// Roughly the memory that the record keeps alive.
    fn size(&self) -> usize;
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
            self.sorted.records = Vec::new();
        }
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
            None => file.insert(tempfile::tempfile()?),
        };
        records.sort();
        let start = runs.last().map_or(0, |run| run.end);
        let mut end = start;
        let mut writer = BufWriter::with_capacity(256 << 10, file);
        let mut encoded = Vec::new();
        for record in records.drain(..) {
            encoded.clear();
            record.encode(&mut encoded);
            writer.write_all(&(encoded.len() as u64).to_be_bytes())?;
            writer.write_all(&encoded)?;
            end += 8 + encoded.len() as u64;
        }
        runs.push(start..end);
        *held = 0;
        writer.flush()
    }

    pub fn finish(mut self) -> Result<Sorted<T>> {
        if self.sorted.file.is_some() {
            self.spill().map_err(temp_file_error)?;
            self.sorted.records = Vec::new();
        }
        self.sorted.records.sort();
        Ok(self.sorted)
    }
}

/// Records in order, which can be read any number of times.
pub struct Sorted<T> {
    records: Vec<T>,
    held: usize,
    file: Option<File>,
    runs: Vec<Range<u64>>,
}

impl<T: Record> Sorted<T> {
    /// The bytes in memory and on disk.
    pub fn size(&self) -> usize {
        self.held + self.runs.last().map_or(0, |run| run.end as usize)
    }

    pub fn iter(&self) -> Merge<'_, T> {
        let read_size = (MEMORY / self.runs.len().max(1)).clamp(4 << 10, 128 << 10);
        let runs = self.file.iter().flat_map(|file| {
            let run = move |left: &Range<u64>| Run {
                file,
                left: left.clone(),
                buffer: Bytes::new(),
                read_size,
            };
            self.runs.iter().map(run)
        });
        let runs: Vec<Run<'_>> = runs.collect();
        let unread = (0..runs.len()).collect();
        Merge {
            records: self.records.iter(),
            runs,
            unread,
            heads: BinaryHeap::new(),
        }
    }
}

struct Run<'a> {
    file: &'a File,
    left: Range<u64>,
    buffer: Bytes,
    read_size: usize,
}

impl Run<'_> {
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
        let length = self.take(8)?.get_u64() as usize;
        T::decode(self.take(length)?)
            .map(Some)
            .ok_or_else(|| temp_file_error("it is damaged"))
    }
}

pub struct Merge<'a, T> {
    records: std::slice::Iter<'a, T>,
    runs: Vec<Run<'a>>,
    /// The runs that have no record in `heads`.
    unread: Vec<usize>,
    heads: BinaryHeap<Reverse<(T, usize)>>,
}

impl<T: Record> Iterator for Merge<'_, T> {
    type Item = Result<T>;

    fn next(&mut self) -> Option<Self::Item> {
        if let Some(record) = self.records.next() {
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
        Some(Ok(record))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Record for Vec<u8> {
        fn size(&self) -> usize {
            self.len() + 24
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
