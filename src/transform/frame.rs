//! The state of one row's evaluation: its fields, its shared values, and the memory that it holds.

use super::datum::Datum;
use super::limits::ROW_BYTES;
use crate::model::{Error, Fields, Result};

pub struct Frame<'a> {
    row: &'a [u8],
    /// The fields from number `next` on, so that reading from left to right is one pass.
    ahead: Fields<'a>,
    next: usize,
    shared: Vec<Option<Datum<'a>>>,
    /// The bytes of shared values, of arguments that wait for their call, and of output.
    held: usize,
}

impl<'a> Frame<'a> {
    pub fn new(row: &'a [u8]) -> Self {
        Self {
            row,
            ahead: Fields::over(row),
            next: 0,
            shared: Vec::new(),
            held: 0,
        }
    }

    /// Counts bytes against the row's limit.
    #[inline]
    pub fn hold(&mut self, bytes: usize) -> Result<()> {
        self.held += bytes;
        if self.held > ROW_BYTES + self.row.len() {
            return Err(too_large());
        }
        Ok(())
    }

    #[inline]
    pub fn release(&mut self, bytes: usize) {
        self.held -= bytes;
    }

    pub fn shared(&self, slot: usize) -> Option<&Datum<'a>> {
        self.shared.get(slot)?.as_ref()
    }

    pub fn share(&mut self, slot: usize, value: &Datum<'a>) -> Result<()> {
        self.hold(value.allocated())?;
        if self.shared.len() <= slot {
            self.shared.resize(slot + 1, None);
        }
        self.shared[slot] = Some(value.clone());
        Ok(())
    }

    /// The encoded fields from `index` on.
    #[inline]
    fn seek(&mut self, index: usize) -> &'a [u8] {
        if index < self.next {
            (self.ahead, self.next) = (Fields::over(self.row), 0);
        }
        while self.next < index {
            self.ahead.next();
            self.next += 1;
        }
        self.ahead.rest()
    }

    #[inline]
    pub fn field(&mut self, index: usize) -> Option<&'a [u8]> {
        Fields::over(self.seek(index)).next().flatten()
    }

    /// The fields from `start` up to `end`, still encoded.
    #[inline]
    pub fn run(&mut self, start: usize, end: usize) -> &'a [u8] {
        let from_start = self.seek(start);
        &from_start[..from_start.len() - self.seek(end).len()]
    }
}

#[cold]
fn too_large() -> Error {
    let limit = ROW_BYTES >> 20;
    Error::definite(format!("the SQL builds more than {limit} MiB for one row"))
        .remedy("select fewer or shorter values, or leave the row out with WHERE")
}
