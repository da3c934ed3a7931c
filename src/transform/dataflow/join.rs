//! A weighted row of one side gives a pair for each row of the other side that it matches, weighted by
//! both. A side that is kept also gives each row that has no match, so a row's first match takes that
//! back, and its last one's going gives it again. EXISTS does the same with FALSE and TRUE.

use super::encoding::digest_of;
use super::errors;
use super::graph::JoinStep;
use super::multiset::{Entry, Multiset};
use super::operator::{Emit, Operator, product};
use crate::model::{Result, Row, RowBuilder};
use crate::state::{Store, Table};
use crate::transform::frame::Frame;
use crate::transform::syntax::JoinKind;

pub struct Join {
    /// By the values of the equalities. With a further condition, a row's tally is its matches.
    sides: [Multiset; 2],
    output: Output,
}

/// Builds the join's rows.
struct Output {
    step: JoinStep,
    rows: RowBuilder,
}

impl Join {
    pub fn new(step: JoinStep, tables: Table) -> Self {
        let rows = RowBuilder::default();
        Self {
            sides: [tables, tables.plus(2)].map(Multiset::new),
            output: Output { step, rows },
        }
    }
}

impl Output {
    fn pair(&mut self, side: usize, own: &[u8], other: &[u8]) -> Row {
        let (left, right) = if side == 0 {
            (own, other)
        } else {
            (other, own)
        };
        self.rows.extend(left);
        self.rows.extend(right);
        self.rows.finish()
    }

    /// What a kept side's row gives besides its pairs.
    fn single(&mut self, side: usize, row: &[u8], is_matched: bool) -> Option<Row> {
        if self.step.kind == JoinKind::Exists {
            self.rows.extend(row);
            self.rows.push(Some(&[is_matched.into()]));
            return Some(self.rows.finish());
        }
        let nulls = (!is_matched).then(|| (-1i32).to_be_bytes().repeat(self.step.widths[1 - side]));
        nulls.map(|nulls| self.pair(side, row, &nulls))
    }

    fn matches(&self, store: &mut Store, pair: &Row, weight: i64) -> Result<bool> {
        let Some(condition) = &self.step.condition else {
            return Ok(true);
        };
        match condition.eval(&mut Frame::new(pair.encoded())) {
            Ok(value) => Ok(value.is_true()),
            Err(error) => errors::add(store, &error, weight).map(|()| false),
        }
    }
}

impl Operator for Join {
    fn push(
        &mut self,
        store: &mut Store,
        side: usize,
        row: &Row,
        weight: i64,
        emit: Emit<'_>,
    ) -> Result<()> {
        let (output, other, mut fields) = (&mut self.output, 1 - side, row.fields());
        let (key, has_null) = digest_of(&output.step.keys[side], &mut fields)?;
        let (row, kind, mut matches) = (fields.rest(), output.step.kind, 0);
        let (has_condition, has_pairs) =
            (output.step.condition.is_some(), kind != JoinKind::Exists);
        // Without a condition, all the rows of a key match alike, and the totals count the matches.
        let total = match !has_null && !has_condition && kind.keeps(other) {
            true => self.sides[side].total(store, &key)?,
            false => 0,
        };
        let flips = |before: i64| kind.keeps(other) && (before == 0) != (before + weight == 0);
        if has_null {
            // NULL equals nothing, so the row need not be stored.
        } else if has_pairs || has_condition || flips(total) {
            self.sides[other].visit(store, &key, |store, entry| {
                let pair = output.pair(side, row, entry.row);
                let pairs = product(weight, entry.count)?;
                if !output.matches(store, &pair, pairs)? {
                    return Ok(());
                }
                matches += entry.count;
                if has_pairs {
                    emit(store, &pair, pairs)?;
                }
                let before = if has_condition { entry.tally } else { total };
                if flips(before) {
                    for (is_matched, count) in
                        [(before == 0, entry.count), (before != 0, -entry.count)]
                    {
                        if let Some(single) = output.single(other, entry.row, is_matched) {
                            emit(store, &single, count)?;
                        }
                    }
                }
                if has_condition && kind.keeps(other) {
                    entry.tally += weight;
                }
                Ok(())
            })?;
        } else {
            matches = self.sides[other].total(store, &key)?;
        }
        if !has_null {
            let tally = if has_condition && kind.keeps(side) {
                matches
            } else {
                0
            };
            let count = weight;
            self.sides[side].add(store, &key, Entry { row, count, tally })?;
        }
        let single = kind
            .keeps(side)
            .then(|| output.single(side, row, matches > 0));
        (single.flatten()).map_or(Ok(()), |single| emit(store, &single, weight))
    }
}
