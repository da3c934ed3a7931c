//! Counted rows under keys.
//!
//! A key's first few rows are in one record, so that the usual look-up is a single read. Any others
//! each have a record of their own, and are scanned.

use bytes::{Buf, BufMut};

use super::encoding::{Digest, digest};
use crate::model::Result;
use crate::state::{Store, Table};

const INLINE_ROWS: usize = 4;
const PAGE_ROWS: usize = 256;

#[derive(Clone, Copy)]
pub struct Multiset {
    heads: Table,
    others: Table,
}

#[derive(Clone, Copy)]
pub struct Entry<'a> {
    pub row: &'a [u8],
    pub count: i64,
    /// Its user's to keep. A join counts the row's matches in it.
    pub tally: i64,
}

impl<'a> Entry<'a> {
    fn read(bytes: &mut &'a [u8]) -> Self {
        let (count, tally, length) = (bytes.get_i64(), bytes.get_i64(), bytes.get_u32());
        let (row, rest) = bytes.split_at(length as usize);
        *bytes = rest;
        Self { row, count, tally }
    }

    fn write(&self, out: &mut Vec<u8>) {
        out.put_i64(self.count);
        out.put_i64(self.tally);
        out.put_u32(self.row.len() as u32);
        out.put_slice(self.row);
    }

    fn encoded(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(self.row.len() + 20);
        self.write(&mut bytes);
        bytes
    }
}

#[derive(Default)]
struct Head<'a> {
    /// The sum of all the key's counts.
    total: i64,
    /// How many of its rows are elsewhere.
    others: i64,
    entries: Vec<Entry<'a>>,
}

impl<'a> Head<'a> {
    fn read(bytes: Option<&'a [u8]>) -> Self {
        let Some(mut bytes) = bytes else {
            return Self::default();
        };
        let (total, others) = (bytes.get_i64(), bytes.get_i64());
        let entries = std::iter::from_fn(|| (!bytes.is_empty()).then(|| Entry::read(&mut bytes)));
        Self {
            total,
            others,
            entries: entries.collect(),
        }
    }

    fn store(&self, store: &mut Store, key: &[u8]) -> Result<()> {
        let mut bytes = Vec::with_capacity(256);
        bytes.put_i64(self.total);
        bytes.put_i64(self.others);
        self.entries
            .iter()
            .for_each(|entry| entry.write(&mut bytes));
        store.put(key, (self.total != 0).then_some(&bytes))
    }
}

impl Multiset {
    /// It takes this table and the next.
    pub fn new(heads: Table) -> Self {
        let others = heads.plus(1);
        Self { heads, others }
    }

    /// Returns the key's total from before.
    pub fn add(&self, store: &mut Store, key: &Digest, change: Entry<'_>) -> Result<i64> {
        let head_key = self.heads.key(&[key]);
        let stored = store.get(&head_key)?;
        let mut head = Head::read(stored.as_deref());
        head.total += change.count;
        let has_room = head.entries.len() < INLINE_ROWS;
        if let Some(entry) = head.entries.iter_mut().find(|it| it.row == change.row) {
            entry.count += change.count;
            head.entries.retain(|entry| entry.count != 0);
        } else if has_room && head.others == 0 {
            head.entries.push(change);
        } else {
            let own_key = self.others.key(&[key, &digest(change.row)]);
            let before = store
                .get(&own_key)?
                .map(|it| Entry::read(&mut &it[..]).count);
            let count = before.unwrap_or(0) + change.count;
            head.others += i64::from(count != 0) - i64::from(before.is_some());
            let entry = (count != 0).then(|| Entry { count, ..change }.encoded());
            store.put(&own_key, entry.as_deref())?;
        }
        head.store(store, &head_key)?;
        Ok(head.total - change.count)
    }

    /// Visits each row of a key, and stores the tallies that this changes. `visit` must not otherwise
    /// change this multiset.
    pub fn visit(
        &self,
        store: &mut Store,
        key: &Digest,
        mut visit: impl FnMut(&mut Store, &mut Entry<'_>) -> Result<()>,
    ) -> Result<()> {
        let mut changes = |store: &mut Store, entry: &mut Entry<'_>| {
            let tally = entry.tally;
            visit(store, entry).map(|()| entry.tally != tally)
        };
        let head_key = self.heads.key(&[key]);
        let stored = store.get(&head_key)?;
        let (mut head, mut is_changed) = (Head::read(stored.as_deref()), false);
        for entry in &mut head.entries {
            is_changed |= changes(store, entry)?;
        }
        if is_changed {
            head.store(store, &head_key)?;
        }
        let (prefix, mut after) = (self.others.key(&[key]), None);
        let mut left = head.others as usize;
        while left > 0 {
            let page = store.scan(&prefix, after.as_deref(), left.min(PAGE_ROWS))?;
            left = if page.is_empty() {
                0
            } else {
                left - page.len()
            };
            for (own_key, value) in page {
                let mut entry = Entry::read(&mut &value[..]);
                if changes(store, &mut entry)? {
                    store.put(&own_key, Some(&entry.encoded()))?;
                }
                after = Some(own_key);
            }
        }
        Ok(())
    }

    /// The sum of a key's counts.
    pub fn total(&self, store: &mut Store, key: &Digest) -> Result<i64> {
        let stored = store.get(&self.heads.key(&[key]))?;
        Ok(stored.map_or(0, |head| (&head[..]).get_i64()))
    }

    /// The next keys, each with its total and, if that is at hand, one of its rows.
    pub fn keys(&self, store: &mut Store, after: Option<&Digest>) -> Result<Vec<KeySummary>> {
        let after = after.map(|key| self.heads.key(&[key]));
        let page = store.scan(&self.heads.key(&[]), after.as_deref(), 16 * PAGE_ROWS)?;
        let summaries = page.iter().map(|(key, value)| {
            let head = Head::read(Some(value));
            let row = head.entries.first().map(|entry| entry.row.to_vec());
            (
                key.last_chunk().copied().unwrap_or_default(),
                head.total,
                row,
            )
        });
        Ok(summaries.collect())
    }
}

pub type KeySummary = (Digest, i64, Option<Vec<u8>>);
