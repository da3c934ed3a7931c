//! Keeps a transaction that the server sends before its commit.
//!
//! Once open transactions pass `logical_decoding_work_mem`, Postgres writes the largest to its own
//! disk, whatever tables it changes, unless the client takes it in parts. In parts, the changes to
//! unpublished tables are simply dropped. The rest waits here, since it may yet be rolled back.

use std::io::{self, BufReader, BufWriter, Read, Seek, SeekFrom, Write};

use bytes::Bytes;
use indexmap::IndexMap;
use tempfile::SpooledTempFile;

const MEMORY_BYTES: usize = 2 << 20;
const BUFFER_BYTES: usize = 128 << 10;

pub struct InProgress {
    /// Messages as they are in an ordinary transaction, each after its length.
    file: BufWriter<SpooledTempFile>,
    length: u64,
    /// Where each subtransaction's first message is, in that order.
    starts: IndexMap<u32, u64>,
}

impl Default for InProgress {
    fn default() -> Self {
        Self {
            file: BufWriter::with_capacity(BUFFER_BYTES, SpooledTempFile::new(MEMORY_BYTES)),
            length: 0,
            starts: IndexMap::new(),
        }
    }
}

impl InProgress {
    /// `xid` is the subtransaction's, or the transaction's own.
    pub fn push(&mut self, kind: u8, xid: u32, body: &[u8]) -> io::Result<()> {
        self.starts.entry(xid).or_insert(self.length);
        let length = 1 + body.len() as u32;
        self.file.write_all(&length.to_be_bytes())?;
        self.file.write_all(&[kind])?;
        self.length += 4 + u64::from(length);
        self.file.write_all(body)
    }

    /// Whatever followed a subtransaction's first message is its own or its children's.
    pub fn roll_back(&mut self, subtransaction: u32) -> io::Result<()> {
        if let Some((index, _, &start)) = self.starts.get_full(&subtransaction) {
            self.starts.truncate(index);
            self.length = self.file.seek(SeekFrom::Start(start))?;
        }
        Ok(())
    }

    pub fn commit(self) -> io::Result<Committed> {
        let mut file = self.file.into_inner()?;
        file.rewind()?;
        Ok(Committed(
            BufReader::with_capacity(BUFFER_BYTES, file).take(self.length),
        ))
    }
}

pub struct Committed(io::Take<BufReader<SpooledTempFile>>);

impl Committed {
    pub fn next(&mut self) -> io::Result<Option<Bytes>> {
        if self.0.limit() == 0 {
            return Ok(None);
        }
        let mut length = [0; 4];
        self.0.read_exact(&mut length)?;
        let mut message = vec![0; u32::from_be_bytes(length) as usize];
        self.0.read_exact(&mut message)?;
        Ok(Some(message.into()))
    }
}
