//! Ordered keys and values that can go back to any commit which is not yet released.
//!
//! # Why it agrees with the sink after a crash
//!
//! The store commits first, and then the sink. So after a crash the store is level with the sink or
//! ahead of it, by as many commits as the sink had not made durable. Every write to disk carries, in
//! the same batch, the values that it replaces, and opening undoes them back to the sink's commit.
//!
//! The store never waits for its disk, so a power failure can leave it behind the sink, as can a
//! standby that ran elsewhere. Then no commit has the sink's tag, and the store starts empty.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Included, Unbounded};

use fjall::{Keyspace, OwnedWriteBatch, PersistMode};

use super::database::Database;
use super::log::{Commit, Entry};
use super::table::Table;
use crate::model::{Result, RowBuilder};

pub type Value = fjall::Slice;

/// Of the keys and values that are held in memory, with what that costs for each.
const CACHE_BYTES: usize = 16 << 20;
const OVERHEAD: usize = 160;
const PAGE_BYTES: usize = 1 << 20;

pub struct Store {
    database: Database,
    keyspace: Keyspace,
    /// The keys that were read or written since the last write to disk.
    cache: BTreeMap<Vec<u8>, Cached>,
    cache_bytes: usize,
    /// The numbers of the log's entries, and of the first that is still needed.
    log: std::ops::Range<u64>,
    needed: u64,
    /// The last one, and the number of its entry.
    committed: (Commit, u64),
}

struct Cached {
    stored: Option<Value>,
    value: Option<Value>,
}

fn log_key(number: u64) -> Vec<u8> {
    Table::LOG.key(&[&number.to_be_bytes()])
}

impl Store {
    /// As of its last commit up to that sequence, if that has this tag; and otherwise empty.
    pub fn open(database: &Database, name: &str, at: &Commit) -> Result<Self> {
        let mut store = Self {
            database: database.clone(),
            keyspace: database.keyspace(name)?,
            cache: BTreeMap::new(),
            cache_bytes: 0,
            log: 0..0,
            needed: 0,
            committed: (Commit::default(), 0),
        };
        if !store.roll_back(at)? {
            database.retain(|other| other != name)?;
            store.keyspace = database.keyspace(name)?;
        }
        Ok(store)
    }

    /// The log's entries from the last to the first, with their numbers.
    fn entries(&self) -> impl Iterator<Item = Result<(u64, Value)>> {
        self.keyspace
            .prefix(Table::LOG.key(&[]))
            .rev()
            .map(|entry| {
                let (key, value) = self.database.check(entry.into_inner())?;
                Ok((
                    u64::from_be_bytes(key.last_chunk().copied().unwrap_or_default()),
                    value,
                ))
            })
    }

    fn roll_back(&mut self, to: &Commit) -> Result<bool> {
        let (mut later, mut found) = (Vec::new(), None);
        for entry in self.entries() {
            let (number, entry) = entry?;
            match Entry::read(&entry) {
                Entry::Commit { commit, first } if commit.sequence <= to.sequence => {
                    found = (commit.tag == to.tag).then_some((commit, number, first));
                    break;
                }
                _ => later.push(number),
            }
        }
        let Some((commit, number, first)) = found else {
            return Ok(false);
        };
        // Those were removed with that commit. If one is back, a part of fjall's journal has been lost.
        if self.keyspace.range(log_key(0)..log_key(first)).next().is_some() {
            return Ok(false);
        }
        self.log = first..later.first().unwrap_or(&number) + 1;
        (self.needed, self.committed) = (first, (commit, number));
        for key in later.into_iter().map(log_key) {
            let (entry, mut batch) = (
                self.database.check(self.keyspace.get(&key))?,
                self.database.fjall.batch(),
            );
            match entry.as_deref().map(Entry::read) {
                Some(Entry::Undo(mut old)) => {
                    while let (Some(Some(key)), Some(value)) = (old.next(), old.next()) {
                        self.set(&mut batch, key, value.map(Value::from));
                    }
                }
                Some(Entry::Commit { .. }) => {}
                Some(Entry::Note(_)) | None => continue,
            }
            self.set(&mut batch, &key, None);
            self.database.check(batch.commit())?;
        }
        Ok(true)
    }

    fn set(&self, batch: &mut OwnedWriteBatch, key: &[u8], value: Option<Value>) {
        match value {
            Some(value) => batch.insert(&self.keyspace, key, value),
            None => batch.remove(&self.keyspace, key),
        }
    }

    pub fn get(&mut self, key: &[u8]) -> Result<Option<Value>> {
        if let Some(cached) = self.cache.get(key) {
            return Ok(cached.value.clone());
        }
        if self.cache_bytes > CACHE_BYTES {
            self.write(None)?;
        }
        // A copy, since what fjall gives keeps its whole block in memory.
        let stored = self.database.check(self.keyspace.get(key))?;
        let stored = stored.as_deref().map(Value::from);
        self.cache_bytes += OVERHEAD + key.len() + stored.as_ref().map_or(0, |it| it.len());
        let value = stored.clone();
        self.cache.insert(
            key.into(),
            Cached {
                stored,
                value: value.clone(),
            },
        );
        Ok(value)
    }

    pub fn put(&mut self, key: &[u8], value: Option<&[u8]>) -> Result<()> {
        let Some(cached) = self.cache.get_mut(key) else {
            return self.get(key).and_then(|_| self.put(key, value));
        };
        let counted = cached
            .value
            .as_ref()
            .filter(|_| cached.value != cached.stored);
        self.cache_bytes += value.map_or(0, <[u8]>::len);
        self.cache_bytes = self
            .cache_bytes
            .saturating_sub(counted.map_or(0, |it| it.len()));
        cached.value = value.map(Value::from);
        Ok(())
    }

    /// The first keys that have a prefix and come after a key, with their values: `most` of them, or
    /// about a megabyte. There are none only at the end.
    pub fn scan(
        &self,
        prefix: &[u8],
        after: Option<&[u8]>,
        most: usize,
    ) -> Result<Vec<(Vec<u8>, Value)>> {
        let start = after.map_or(Included(prefix), Excluded);
        let end = fjall::util::prefix_to_range(prefix).1;
        let end = end.as_ref().map(|end| &end[..]);
        let cached = self.cache.range::<[u8], _>((start, Unbounded));
        let mut cached = cached
            .take_while(|(key, _)| key.starts_with(prefix))
            .peekable();
        let mut stored = self.keyspace.range::<&[u8], _>((start, end));
        let mut next_stored = || {
            self.database
                .check(stored.next().map(|it| it.into_inner()).transpose())
        };
        let (mut page, mut bytes, mut upcoming) = (Vec::new(), 0, next_stored()?);
        while page.len() < most && bytes < PAGE_BYTES {
            let is_first = |(key, _): &(&Vec<u8>, _)| {
                upcoming
                    .as_ref()
                    .is_none_or(|(other, _)| key[..] <= other[..])
            };
            let (key, value) = match (cached.next_if(is_first), &upcoming) {
                (Some((key, cached)), _) => (key.clone(), cached.value.clone()),
                (None, Some((key, value))) => (key.to_vec(), Some(value.clone())),
                (None, None) => break,
            };
            let passes_stored = upcoming
                .as_ref()
                .is_some_and(|(other, _)| other[..] == key[..]);
            if let Some(value) = value {
                bytes += key.len() + value.len();
                page.push((key, value));
            }
            // Reading on could pass many deleted keys, so not unless more are wanted.
            if passes_stored && page.len() < most {
                upcoming = next_stored()?;
            }
        }
        Ok(page)
    }

    /// Writes what has changed, with what undoes it, and then one more entry of the log.
    fn write(&mut self, last: Option<Entry<'_>>) -> Result<()> {
        let (mut batch, mut old) = (self.database.fjall.batch(), RowBuilder::default());
        for number in self.log.start..self.needed {
            self.set(&mut batch, &log_key(number), None);
        }
        (self.log.start, self.cache_bytes) = (self.needed, 0);
        for (key, Cached { stored, value }) in std::mem::take(&mut self.cache) {
            if stored != value {
                old.push(Some(&key));
                old.push(stored.as_deref());
                self.set(&mut batch, &key, value);
            }
        }
        let undo = Some(old.fields()).filter(|old| !old.rest().is_empty());
        for entry in undo.map(Entry::Undo).into_iter().chain(last) {
            self.set(
                &mut batch,
                &log_key(self.log.end),
                Some(entry.encoded().into()),
            );
            self.log.end += 1;
        }
        self.database
            .check(batch.durability(Some(PersistMode::Buffer)).commit())
    }

    /// Once this returns, the commit outlives the process.
    pub fn commit(&mut self, commit: Commit) -> Result<()> {
        let is_changed = self.log.end > self.committed.1 + 1
            || self.cache.values().any(|it| it.stored != it.value);
        if is_changed || commit.tag != self.committed.0.tag {
            let first = self.needed;
            self.write(Some(Entry::Commit {
                commit: commit.clone(),
                first,
            }))?;
            self.committed = (commit, self.log.end - 1);
        }
        Ok(())
    }

    /// No commit before the last will be asked for again.
    pub fn release(&mut self) {
        self.needed = self.committed.1;
    }

    /// For a store that is never opened again.
    pub fn forget_history(&mut self) {
        self.needed = self.log.end;
    }

    /// Keeps these bytes, even through a power failure, until a later commit is released.
    pub fn note(&mut self, bytes: &[u8]) -> Result<()> {
        self.write(Some(Entry::Note(bytes)))?;
        self.database
            .check(self.database.fjall.persist(PersistMode::SyncData))
    }

    /// Visits the notes that were made after the commit which the store was opened at.
    pub fn visit_notes(
        &mut self,
        mut visit: impl FnMut(&mut Self, &[u8]) -> Result<()>,
    ) -> Result<()> {
        for number in self.committed.1 + 1..self.log.end {
            let entry = self.database.check(self.keyspace.get(log_key(number)))?;
            if let Some(Entry::Note(note)) = entry.as_deref().map(Entry::read) {
                visit(self, note)?;
            }
        }
        Ok(())
    }
}
