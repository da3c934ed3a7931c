//! Weighted rows change their partition's order, and a flush gives, for each number up to the limit
//! whose row has changed, the new row with +1 and the old one with −1.
//!
//! A partition's first rows are in one record, and the rest in an ordered index. Rows move between the
//! two only at a flush, so most changes touch the index alone, and only a departure reads it.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use bytes::{Buf, BufMut, Bytes};

use super::encoding::{self, Digest, digest_of};
use super::errors;
use super::graph::RankStep;
use super::operator::{Emit, Held, Operator};
use crate::model::{Fields, Result, Row, RowBuilder};
use crate::state::{Store, Table};
use crate::transform::datum::check_size;

pub struct Rank {
    step: RankStep,
    /// By partition: how many rows the index has, then the place, count and row of each first row.
    records: Table,
    /// By partition and place: the row's count, and the row.
    index: Table,
    changed: BTreeMap<Digest, Partition>,
    held: Held,
    rows: RowBuilder,
}

/// Counts and rows by their places, which are the order's values and then the row's digest.
type Ordered = BTreeMap<Bytes, (i64, Bytes)>;

struct Partition {
    before: Ordered,
    /// Every row that the index lacks.
    first: Ordered,
    /// The index has only places after this, and so many.
    boundary: Bytes,
    indexed: i64,
}

impl Partition {
    fn read(mut record: Bytes) -> Self {
        let (indexed, mut first) = (record.try_get_i64().unwrap_or(0), Ordered::new());
        let part = |record: &mut Bytes| {
            let length = record.get_u32();
            record.split_to(length as usize)
        };
        while !record.is_empty() {
            first.insert(part(&mut record), (record.get_i64(), part(&mut record)));
        }
        Self {
            boundary: first.keys().next_back().cloned().unwrap_or_default(),
            before: first.clone(),
            first,
            indexed,
        }
    }

    fn encoded(&self) -> Vec<u8> {
        let mut record = Vec::new();
        record.put_i64(self.indexed);
        for (place, (count, row)) in &self.first {
            record.put_u32(place.len() as u32);
            record.put_slice(place);
            record.put_i64(*count);
            record.put_u32(row.len() as u32);
            record.put_slice(row);
        }
        record
    }

    /// Leaves in `first` the fewest rows that reach the limit. `prefix` is its part of the index.
    fn balance(&mut self, store: &mut Store, prefix: &[u8], limit: i64) -> Result<()> {
        let mut total: i64 = self.first.values().map(|(count, _)| count).sum();
        while total < limit && self.indexed > 0 {
            let (after, wanted) = (
                [prefix, &self.boundary].concat(),
                (limit - total).min(self.indexed),
            );
            let page = store.scan(prefix, Some(&after), wanted as usize)?;
            self.indexed = if page.is_empty() {
                0
            } else {
                self.indexed - page.len() as i64
            };
            for (key, value) in page {
                store.put(&key, None)?;
                let mut row = Bytes::copy_from_slice(&value);
                let count = row.get_i64();
                self.boundary = Bytes::copy_from_slice(&key[prefix.len()..]);
                self.first.insert(self.boundary.clone(), (count, row));
                total += count;
            }
        }
        while let Some(last) = self
            .first
            .last_entry()
            .filter(|it| total - it.get().0 >= limit)
        {
            let (place, (count, row)) = last.remove_entry();
            total -= count;
            self.indexed += add_to_index(store, &[prefix, &place].concat(), &row, count)?;
        }
        Ok(())
    }
}

/// Returns how many entries the index has gained.
fn add_to_index(store: &mut Store, key: &[u8], row: &[u8], weight: i64) -> Result<i64> {
    let before = store.get(key)?.map_or(0, |entry| (&entry[..]).get_i64());
    let count = before + weight;
    let entry = (count != 0).then(|| [&count.to_be_bytes(), row].concat());
    store.put(key, entry.as_deref())?;
    Ok(i64::from(count != 0) - i64::from(before != 0))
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
            held: Held::default(),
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
        let partition = match self.changed.entry(key) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let record = store.get(&self.records.key(&[&key]))?;
                let record = Bytes::copy_from_slice(record.as_deref().unwrap_or_default());
                self.held.add(1024 + 3 * record.len());
                entry.insert(Partition::read(record))
            }
        };
        if partition.indexed > 0 && place[..] > partition.boundary[..] {
            let key = self.index.key(&[&key, &place]);
            partition.indexed += add_to_index(store, &key, row, weight)?;
        } else {
            self.held.add(256 + place.len() + row.len());
            let place = Bytes::from(place);
            let entry = partition.first.entry(place.clone());
            let (count, _) = entry.or_insert_with(|| (0, Bytes::copy_from_slice(row)));
            *count += weight;
            if *count == 0 {
                partition.first.remove(&place);
            }
        }
        match self.held.is_too_much() {
            true => self.flush(store, emit),
            false => Ok(()),
        }
    }

    fn flush(&mut self, store: &mut Store, emit: Emit<'_>) -> Result<()> {
        self.held = Held::default();
        for (key, mut partition) in std::mem::take(&mut self.changed) {
            partition.balance(store, &self.index.key(&[&key]), self.step.limit)?;
            let is_empty = partition.first.is_empty() && partition.indexed == 0;
            let record = (!is_empty).then(|| partition.encoded());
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
