//! A stream's rows by key, and the keys that have changed since they were last taken.

use std::collections::BTreeMap;

use bytes::Buf;

use super::encoding::{self, Digest};
use super::errors;
use super::graph::ResultStep;
use super::multiset::{Entry, Multiset};
use super::operator::HELD_BYTES;
use crate::model::{Error, Result, Row, Value, printable};
use crate::state::{Store, Table};
use crate::transform::syntax::Direction;

/// The net change to one key. Its rows lack `_gs_gid`.
pub struct ResultChange {
    pub key: Digest,
    pub before: Option<Row>,
    pub after: Option<Row>,
}

pub struct ResultTable {
    step: ResultStep,
    /// A key has several only for a moment, or by a fault that [`check`](Self::check) reports.
    rows: Multiset,
    /// Whether changed keys are noted.
    pub is_watched: bool,
    /// Each changed key's row from before.
    changed: BTreeMap<Digest, Option<Row>>,
    held_bytes: usize,
    /// Those that are next to be taken.
    taking: std::vec::IntoIter<(Digest, Option<Row>)>,
    /// The same, for when they are many. Its first key has the count of rows beyond each key's first.
    spilled: Table,
    /// Counts the spills, so that a scan need not pass the deleted keys of earlier ones.
    generation: u128,
    /// `Some` while any are spilled, with the last key that was taken.
    cursor: Option<Option<Vec<u8>>>,
    /// The rows beyond each key's first that the store does not count yet.
    excess: i64,
}

impl ResultTable {
    pub(super) fn new(step: ResultStep, tables: Table) -> Self {
        Self {
            step,
            rows: Multiset::new(tables),
            is_watched: false,
            changed: BTreeMap::new(),
            held_bytes: 0,
            taking: Vec::new().into_iter(),
            spilled: tables.plus(2),
            generation: 0,
            cursor: None,
            excess: 0,
        }
    }

    pub(super) fn push(&mut self, store: &mut Store, row: &Row, weight: i64) -> Result<()> {
        let mut values = Vec::with_capacity(128);
        for (index, column) in &self.step.key {
            let field = row.field(*index);
            if field.is_none() && self.step.key_is_required {
                let cause = format!("the key column `{}` is NULL", printable(&column.name));
                let error = self.fault(
                    cause,
                    "give it a value with COALESCE, or leave such rows out with WHERE",
                );
                return errors::add(store, &error, weight);
            }
            encoding::write(column.ty, field, Direction::default(), &mut values)?;
        }
        let key = encoding::digest(&values);
        if self.is_watched && !self.changed.contains_key(&key) {
            let before = self.get(store, &key)?;
            self.held_bytes += 128 + before.as_ref().map_or(0, |row| row.encoded().len());
            self.changed.insert(key, before);
            if self.held_bytes > HELD_BYTES {
                self.spill(store)?;
            }
        }
        let (row, count, tally) = (row.encoded(), weight, 0);
        let before = self.rows.add(store, &key, Entry { row, count, tally })?;
        self.excess += (before + weight - 1).max(0) - (before - 1).max(0);
        Ok(())
    }

    fn fault(&self, cause: String, remedy: &str) -> Error {
        let error = Error::definite(cause).remedy(remedy);
        error.at(format_args!("transform `{}`", self.step.name))
    }

    fn spill(&mut self, store: &mut Store) -> Result<()> {
        (self.cursor, self.held_bytes) = (Some(None), 0);
        for (key, before) in std::mem::take(&mut self.changed) {
            let key = self.spilled.key(&[&self.generation.to_be_bytes(), &key]);
            if store.get(&key)?.is_none() {
                let row = before.as_ref().map_or(&[][..], Row::encoded);
                store.put(&key, Some(&[&[before.is_some().into()], row].concat()))?;
            }
        }
        Ok(())
    }

    fn stored_excess(&self, store: &mut Store) -> Result<i64> {
        Ok((store.get(&self.spilled.key(&[]))?).map_or(0, |count| (&count[..]).get_i64()))
    }

    pub(super) fn flush(&mut self, store: &mut Store) -> Result<()> {
        if self.excess != 0 {
            let excess = self.stored_excess(store)? + std::mem::take(&mut self.excess);
            store.put(&self.spilled.key(&[]), Some(&excess.to_be_bytes()))?;
        }
        Ok(())
    }

    /// Fails if two rows share a key.
    pub(super) fn check(&self, store: &mut Store) -> Result<()> {
        if self.stored_excess(store)? == 0 {
            return Ok(());
        }
        let mut after = None;
        while let page @ [.., (last, ..)] = &self.rows.keys(store, after.as_ref())?[..] {
            if let Some((key, ..)) = page.iter().find(|(_, total, _)| *total > 1) {
                let (row, mut text) = (self.get(store, key)?.unwrap_or_default(), String::new());
                for (number, (index, column)) in self.step.key.iter().enumerate() {
                    text += if number > 0 { ", " } else { "" };
                    match Value::decode(column.ty, row.field(*index))? {
                        Value::Null => text += "NULL",
                        value => value.write_text(&mut text)?,
                    }
                }
                let cause = format!("several rows have the key `{:.200}`", printable(&text));
                return Err(self.fault(
                    cause,
                    "make the key of the columns themselves, not of an expression over them",
                ));
            }
            after = Some(*last);
        }
        Ok(())
    }

    pub fn get(&self, store: &mut Store, key: &Digest) -> Result<Option<Row>> {
        let mut found = None;
        self.rows.visit(store, key, |_, entry| {
            found.get_or_insert_with(|| Row::copied(entry.row));
            Ok(())
        })?;
        Ok(found)
    }

    /// Some of the rows whose keys come after this one. There are none only at the end.
    pub fn rows(&self, store: &mut Store, after: Option<&Digest>) -> Result<Vec<(Digest, Row)>> {
        let mut rows = Vec::new();
        for (key, _, row) in self.rows.keys(store, after)? {
            let row = match row {
                Some(row) => Some(Row::from_encoded(row.into())),
                None => self.get(store, &key)?,
            };
            rows.extend(row.map(|row| (key, row)));
        }
        Ok(rows)
    }

    /// Some of the changes, in order of key. All must be taken before any more rows are pushed.
    pub fn take_changes(&mut self, store: &mut Store) -> Result<Option<Vec<ResultChange>>> {
        if self.taking.len() == 0 {
            self.taking = self.next_changed(store)?.into_iter();
        }
        let (mut changes, mut bytes) = (Vec::new(), 0);
        while bytes < HELD_BYTES
            && let Some((key, before)) = self.taking.next()
        {
            let after = self.get(store, &key)?;
            bytes += 1 + after.as_ref().map_or(0, |row| row.encoded().len());
            changes.extend((after != before).then_some(ResultChange { key, before, after }));
        }
        Ok((bytes > 0).then_some(changes))
    }

    fn next_changed(&mut self, store: &mut Store) -> Result<Vec<(Digest, Option<Row>)>> {
        let mut changed = Vec::new();
        if self.cursor.is_some() && !self.changed.is_empty() {
            self.spill(store)?;
        }
        if let Some(after) = &mut self.cursor {
            let prefix = self.spilled.key(&[&self.generation.to_be_bytes()]);
            for (key, value) in store.scan(&prefix, after.as_deref(), 4096)? {
                store.put(&key, None)?;
                let row = || Row::copied(&value[1..]);
                changed.push((
                    key.last_chunk().copied().unwrap_or_default(),
                    (value[0] == 1).then(row),
                ));
                *after = Some(key);
            }
            if changed.is_empty() {
                (self.cursor, self.generation) = (None, self.generation + 1);
            }
        } else {
            changed.extend(std::mem::take(&mut self.changed));
            self.held_bytes = 0;
        }
        Ok(changed)
    }
}
