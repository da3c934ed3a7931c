//! What the operators have in common.

use crate::model::{Error, Result, Row};
use crate::state::Store;

/// About what a result holds in memory. An operator may hold a few times as much between flushes.
pub const HELD_BYTES: usize = 2 << 20;

/// The size of the records that an operator keeps in memory until its next flush.
#[derive(Default)]
pub struct Unflushed {
    bytes: usize,
    largest: usize,
}

impl Unflushed {
    pub fn add(&mut self, bytes: usize) {
        (self.bytes, self.largest) = (self.bytes + bytes, self.largest.max(bytes));
    }

    /// A flush costs as much as its records are large, so a few large ones must not cause one each.
    pub fn is_too_much(&self) -> bool {
        self.bytes > 4 * HELD_BYTES + (8 * self.largest).min(32 * HELD_BYTES)
    }
}

/// Takes a weighted row to the operators that come next.
pub type Emit<'a> = &'a mut dyn FnMut(&mut Store, &Row, i64) -> Result<()>;

pub trait Operator: Send {
    /// A row's weight never takes its count below zero.
    fn push(
        &mut self,
        store: &mut Store,
        side: usize,
        row: &Row,
        weight: i64,
        emit: Emit<'_>,
    ) -> Result<()>;

    /// Emits and stores what it has held back.
    fn flush(&mut self, _store: &mut Store, _emit: Emit<'_>) -> Result<()> {
        Ok(())
    }
}

/// The weight of the pairs of two rows.
pub fn product(a: i64, b: i64) -> Result<i64> {
    // Leaves room for sums of them.
    let product = a.checked_mul(b).filter(|product| product.abs() < 1 << 48);
    product.ok_or_else(|| {
        Error::definite("a join gives one row more than 2^48 times")
            .remedy("group each side by its key before the join")
    })
}
