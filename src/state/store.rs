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

use std::ops::Bound::{Excluded, Included};

use fjall::{Keyspace, PersistMode};

use super::cache::{Cache, Cached, HASHED, Value};
use super::database::Database;
use super::log::{Commit, Entry};
use super::table::Table;
use crate::model::{Result, RowBuilder};

/// What the stores of one database hold in memory together.
const ALL_CACHES_BYTES: usize = 40 << 20;
const LEAST_CACHE_BYTES: usize = 2 << 20;
const PAGE_BYTES: usize = 1 << 20;
const UNDO_BYTES: usize = 256 << 10;

pub struct Store {
    database: Database,
    keyspace: Keyspace,
    cache: Cache,
    cache_limit: usize,
    /// The numbers of the log's entries, and of the first that is still needed.
    log: std::ops::Range<u64>,
    needed: u64,
    /// The last one, and the number of its entry.
    committed: (Commit, u64),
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
            cache: Cache::default(),
            cache_limit: LEAST_CACHE_BYTES,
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
        if self
            .keyspace
            .range(log_key(0)..log_key(first))
            .next()
            .is_some()
        {
            return Ok(false);
        }
        self.log = first..later.first().unwrap_or(&number) + 1;
        (self.needed, self.committed) = (first, (commit, number));
        for key in later.into_iter().map(log_key) {
            let entry = self.database.check(self.keyspace.get(&key))?;
            let mut changes = vec![(key.into(), None)];
            match entry.as_deref().map(Entry::read) {
                Some(Entry::Undo(mut old)) => {
                    while let (Some(Some(key)), Some(value)) = (old.next(), old.next()) {
                        changes.push((key.into(), value.map(Value::from)));
                    }
                }
                Some(Entry::Commit { .. }) => {}
                Some(Entry::Note(_)) | None => continue,
            }
            self.database.write(&self.keyspace, changes)?;
        }
        Ok(true)
    }

    pub fn get(&mut self, key: &[u8]) -> Result<Option<Value>> {
        if let Some(cached) = self.cache.get(key) {
            return Ok(cached.value.clone());
        }
        if self.cache.bytes > self.cache_limit {
            let stores = self.database.fjall.keyspace_count().max(1);
            self.cache_limit = (ALL_CACHES_BYTES / stores).max(LEAST_CACHE_BYTES);
            if self.cache.bytes > self.cache_limit {
                self.write(None)?;
            }
        }
        // A copy, since what fjall gives keeps its whole block in memory.
        let stored = self.database.check(self.keyspace.get(key))?;
        let stored = stored.as_deref().map(Value::from);
        self.cache.add(key, stored.clone());
        Ok(stored)
    }

    pub fn put(&mut self, key: &[u8], value: Option<&[u8]>) -> Result<()> {
        if !self.cache.set(key, value) {
            self.get(key)?;
            self.cache.set(key, value);
        }
        Ok(())
    }

    /// The first keys that have a prefix and come after a key, with their values: `most` of them, or
    /// about a megabyte. There are none only at the end. The prefix is a table's, or has a digest too.
    pub fn scan(
        &mut self,
        prefix: &[u8],
        after: Option<&[u8]>,
        most: usize,
    ) -> Result<Vec<(Vec<u8>, Value)>> {
        let hashed = prefix.get(..HASHED);
        if hashed.is_none() && self.cache.is_changed_after(after.unwrap_or(prefix)) {
            self.write(None)?;
        }
        let start = after.map_or(Included(prefix), Excluded);
        let end = fjall::util::prefix_to_range(prefix).1;
        let cached = hashed.into_iter().flat_map(|hashed| {
            let all = self.cache.following(start);
            all.map(move |(rest, cached)| ([hashed, rest].concat(), &cached.value))
        });
        let mut cached = cached
            .take_while(|(key, _)| key.starts_with(prefix))
            .peekable();
        let mut stored =
            (self.keyspace).range::<&[u8], _>((start, end.as_ref().map(|end| &end[..])));
        let mut next_stored = || {
            self.database
                .check(stored.next().map(|it| it.into_inner()).transpose())
        };
        let (mut page, mut bytes, mut upcoming) = (Vec::new(), 0, next_stored()?);
        while page.len() < most && bytes < PAGE_BYTES {
            let is_first = |(key, _): &(Vec<u8>, _)| {
                upcoming
                    .as_ref()
                    .is_none_or(|(other, _)| key[..] <= other[..])
            };
            let (key, value) = match (cached.next_if(is_first), &upcoming) {
                (Some((key, value)), _) => (key, value.clone()),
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
        let (changed, mut old) = (self.cache.take_changed(), RowBuilder::default());
        let released = (self.log.start..self.needed).map(|number| (log_key(number).into(), None));
        let mut changes = Vec::from_iter(released);
        self.log.start = self.needed;
        let mut append = |entry: Entry<'_>| {
            changes.push((log_key(self.log.end).into(), Some(entry.encoded().into())));
            self.log.end += 1;
        };
        for (index, (key, Cached { stored, .. })) in changed.iter().enumerate() {
            old.push(Some(key));
            old.push(stored.as_deref());
            if old.fields().rest().len() > UNDO_BYTES || index + 1 == changed.len() {
                append(Entry::Undo(old.fields()));
                old.clear();
            }
        }
        last.into_iter().for_each(append);
        changes.extend(changed.into_iter().map(|(key, cached)| (key, cached.value)));
        self.database.write(&self.keyspace, changes)
    }

    /// Once this returns, the commit outlives the process.
    pub fn commit(&mut self, commit: Commit) -> Result<()> {
        let is_changed = self.log.end > self.committed.1 + 1 || self.cache.is_changed();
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

    /// How many entries its log has had. Opening it again never takes this back below a note.
    pub fn log_length(&self) -> u64 {
        self.log.end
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
