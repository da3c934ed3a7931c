//! What the operators have in common.

use crate::model::{Error, Result, Row};
use crate::state::Store;

/// An operator that holds more than this for its next flush flushes at once.
pub const HELD_BYTES: usize = 2 << 20;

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
