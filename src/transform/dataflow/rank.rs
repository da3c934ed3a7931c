//! Weighted rows change their partition's order, and a flush gives, for each number up to the limit
//! whose row has changed, the new row with +1 and the old one with −1.
//!
//! A partition's first rows are in one record, and the rest in an ordered index. Rows move between the
//! two only at a flush, so most changes touch the index alone, and only a departure reads it.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use bytes::{Buf, BufMut, Bytes};

use super::counted;
use super::encoding::{self, Digest, digest_of};
use super::errors;
use super::graph::RankStep;
use super::operator::{Emit, Operator, Unflushed};
use crate::model::{Fields, Result, Row, RowBuilder};
use crate::state::{Store, Table};
use crate::transform::datum::check_size;

pub struct Rank {
    step: RankStep,
    /// By partition: its boundary, then the place, count and row of each first row.
    records: Table,
    /// By partition and place: the row's count, and the row.
    index: Table,
    changed: BTreeMap<Digest, Partition>,
    unflushed: Unflushed,
    rows: RowBuilder,
}

/// Counts and rows by their places, which are the order's values and then the row's digest.
type Ordered = BTreeMap<Bytes, (i64, Bytes)>;

/// The first rows of one partition.
struct Partition {
    before: Ordered,
    /// Every row that the index lacks.
    first: Ordered,
    /// If the index may have rows: it has only places after this.
    boundary: Option<Bytes>,
}

/// Of a partition's record, which begins with it. A place is never empty.
fn boundary_in(mut record: &[u8]) -> Option<&[u8]> {
    let length = record.try_get_u32().ok().filter(|length| *length > 0)?;
    record.get(..length as usize)
}

impl Partition {
    fn read(mut record: Bytes) -> Self {
        let part = |record: &mut Bytes| {
            let length = record.try_get_u32().unwrap_or(0);
            record.split_to(length as usize)
        };
        let (boundary, mut first) = (part(&mut record), Ordered::new());
        while !record.is_empty() {
            first.insert(part(&mut record), (record.get_i64(), part(&mut record)));
        }
        Self {
            boundary: Some(boundary).filter(|place| !place.is_empty()),
            before: first.clone(),
            first,
        }
    }

    /// `None` if it has no rows.
    fn encoded(&self) -> Option<Vec<u8>> {
        let put = |record: &mut Vec<u8>, part: &[u8]| {
            record.put_u32(part.len() as u32);
            record.put_slice(part);
        };
        let mut record = Vec::new();
        put(&mut record, self.boundary.as_deref().unwrap_or_default());
        for (place, (count, row)) in &self.first {
            put(&mut record, place);
            record.put_i64(*count);
            put(&mut record, row);
        }
        (!self.first.is_empty()).then_some(record)
    }

    /// Leaves in `first` the fewest rows that reach the limit. `prefix` is its part of the index.
    fn balance(&mut self, store: &mut Store, prefix: &[u8], limit: i64) -> Result<()> {
        let mut total: i64 = self.first.values().map(|(count, _)| count).sum();
        while let Some(boundary) = self.boundary.take_if(|_| total < limit) {
            let after = [prefix, &boundary].concat();
            for (key, value) in store.scan(prefix, Some(&after), (limit - total) as usize)? {
                store.put(&key, None)?;
                let mut row = Bytes::copy_from_slice(&value);
                let (count, place) = (row.get_i64(), Bytes::copy_from_slice(&key[prefix.len()..]));
                self.first.insert(place.clone(), (count, row));
                (self.boundary, total) = (Some(place), total + count);
            }
        }
        while let Some(last) = self
            .first
            .last_entry()
            .filter(|it| total - it.get().0 >= limit)
        {
            let (place, (count, row)) = last.remove_entry();
            total -= count;
            counted::add(store, &[prefix, &place].concat(), &row, count)?;
            self.boundary = self.first.keys().next_back().cloned();
        }
        Ok(())
    }
}

/// Each row as often as it counts.
fn in_order(rows: &Ordered) -> impl Iterator<Item = &Bytes> {
    (rows.values()).flat_map(|(count, row)| std::iter::repeat_n(row, *count as usize))
}

impl Rank {
    pub fn new(step: RankStep, tables: Table) -> Self {
        Self {
            step,
            records: tables,
            index: tables.plus(1),
            changed: BTreeMap::new(),
            unflushed: Unflushed::default(),
            rows: RowBuilder::default(),
        }
    }

    /// Leaves in `fields` those that pass through.
    fn place(&self, fields: &mut Fields<'_>) -> Result<Vec<u8>> {
        let mut place = Vec::with_capacity(128);
        for ((ty, direction), field) in self.step.order.iter().zip(&mut *fields) {
            encoding::write(*ty, field, *direction, &mut place)?;
        }
        encoding::check_length(&place)?;
        place.extend(encoding::digest(fields.rest()));
        Ok(place)
    }
}

impl Operator for Rank {
    fn push(
        &mut self,
        store: &mut Store,
        _: usize,
        row: &Row,
        weight: i64,
        emit: Emit<'_>,
    ) -> Result<()> {
        let mut fields = row.fields();
        let (key, _) = digest_of(&self.step.partition, &mut fields)?;
        let (place, row) = match self.place(&mut fields) {
            Ok(place) => (place, fields.rest()),
            Err(error) => return errors::add(store, &error, weight),
        };
        let is_beyond = |boundary: Option<&[u8]>| boundary.is_some_and(|it| &place[..] > it);
        let partition = match self.changed.entry(key) {
            Entry::Occupied(entry) => {
                Some(entry.into_mut()).filter(|it| !is_beyond(it.boundary.as_deref()))
            }
            Entry::Vacant(entry) => {
                let record = store.get(&self.records.key(&[&key]))?;
                let record = record.as_deref().unwrap_or_default();
                (!is_beyond(boundary_in(record))).then(|| {
                    self.unflushed.add(1024 + 3 * record.len());
                    entry.insert(Partition::read(Bytes::copy_from_slice(record)))
                })
            }
        };
        let Some(Partition { first, .. }) = partition else {
            return counted::add(store, &self.index.key(&[&key, &place]), row, weight).map(drop);
        };
        self.unflushed.add(256 + place.len() + row.len());
        let place = Bytes::from(place);
        let (count, _) =
            (first.entry(place.clone())).or_insert_with(|| (0, Bytes::copy_from_slice(row)));
        *count += weight;
        if *count == 0 {
            first.remove(&place);
        }
        match self.unflushed.is_too_much() {
            true => self.flush(store, emit),
            false => Ok(()),
        }
    }

    fn flush(&mut self, store: &mut Store, emit: Emit<'_>) -> Result<()> {
        self.unflushed = Unflushed::default();
        for (key, mut partition) in std::mem::take(&mut self.changed) {
            partition.balance(store, &self.index.key(&[&key]), self.step.limit)?;
            let record = partition.encoded();
            check_size(record.as_ref().map_or(0, Vec::len)).map_err(|error| {
                (error.at("the rows that ROW_NUMBER or LIMIT keeps of one partition"))
                    .remedy("rank just the keys, and join the other columns to them")
            })?;
            store.put(&self.records.key(&[&key]), record.as_deref())?;
            let (after, before) = (&partition.first, &partition.before);
            for (rows, others, weight) in [(after, before, 1), (before, after, -1)] {
                let mut others = in_order(others);
                for (number, row) in (1..=self.step.limit).zip(in_order(rows)) {
                    if others.next() != Some(row) {
                        self.rows.extend(row);
                        self.rows.push(Some(&number.to_be_bytes()));
                        emit(store, &self.rows.finish(), weight)?;
                    }
                }
            }
        }
        Ok(())
    }
}
