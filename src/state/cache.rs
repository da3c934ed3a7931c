//! The keys that a store has read or written since it last wrote to disk.
//!
//! Nearly every key is a table and a digest, and perhaps more. Hashing those first bytes is several
//! times faster than ordering them, and operators scan only what follows them.

use std::collections::BTreeMap;
use std::ops::Bound::{self, Unbounded};

use hashbrown::HashMap;

pub type Value = fjall::Slice;

/// The bytes of a table and a digest.
pub const HASHED: usize = 20;
/// The memory that a key takes besides its bytes, and that the first key after a digest does.
const PER_KEY: usize = 128;
const PER_DIGEST: usize = 900;

#[derive(Default)]
pub struct Cache {
    short: HashMap<Value, Cached>,
    long: HashMap<[u8; HASHED], BTreeMap<Value, Cached>>,
    pub bytes: usize,
    /// For each table, the greatest of its keys that have been set.
    last_set: HashMap<[u8; 4], Value>,
}

pub struct Cached {
    pub stored: Option<Value>,
    pub value: Option<Value>,
}

impl Cached {
    /// The size of its new value, if it has one that differs from `stored`.
    fn changed_bytes(&self) -> Option<usize> {
        (self.value != self.stored).then(|| self.value.as_ref().map_or(0, |value| value.len()))
    }
}

fn split(key: &[u8]) -> Option<(&[u8; HASHED], &[u8])> {
    key.split_first_chunk().filter(|(_, rest)| !rest.is_empty())
}

impl Cache {
    pub fn get(&mut self, key: &[u8]) -> Option<&mut Cached> {
        match split(key) {
            Some((hashed, rest)) => self.long.get_mut(hashed)?.get_mut(rest),
            None => self.short.get_mut(key),
        }
    }

    /// Adds a key as the disk has it.
    pub fn add(&mut self, key: &[u8], stored: Option<Value>) {
        self.bytes += PER_KEY + key.len() + stored.as_ref().map_or(0, |value| value.len());
        let value = stored.clone();
        let cached = Cached { stored, value };
        let Some((hashed, rest)) = split(key) else {
            self.short.insert(key.into(), cached);
            return;
        };
        let group = self.long.entry(*hashed).or_default();
        self.bytes += if group.is_empty() { PER_DIGEST } else { 0 };
        group.insert(rest.into(), cached);
    }

    /// Returns false unless the key has been added.
    pub fn set(&mut self, key: &[u8], value: Option<&[u8]>) -> bool {
        let Some(cached) = self.get(key) else {
            return false;
        };
        let before = cached.changed_bytes();
        cached.value = match value == cached.stored.as_deref() {
            true => cached.stored.clone(),
            false => value.map(Value::from),
        };
        let after = cached.changed_bytes();
        self.bytes = self.bytes + after.unwrap_or(0) - before.unwrap_or(0);
        if before.is_none()
            && after.is_some()
            && let Some(table) = key.first_chunk()
        {
            let last = self.last_set.entry(*table).or_insert_with(|| key.into());
            if key > &last[..] {
                *last = key.into();
            }
        }
        true
    }

    pub fn is_changed(&self) -> bool {
        !self.last_set.is_empty()
    }

    /// Whether a later key of the same table may have changed.
    pub fn is_changed_after(&self, key: &[u8]) -> bool {
        let last = key
            .first_chunk::<4>()
            .and_then(|table| self.last_set.get(table));
        last.is_some_and(|last| &last[..] > key)
    }

    /// The keys from `start` on that have its first [`HASHED`] bytes and more, without those.
    pub fn following<'a>(
        &'a self,
        start: Bound<&[u8]>,
    ) -> impl Iterator<Item = (&'a Value, &'a Cached)> + use<'a> {
        let hashed = match start {
            Bound::Included(key) | Bound::Excluded(key) => key.first_chunk::<HASHED>(),
            Unbounded => None,
        };
        let group = hashed.and_then(|hashed| self.long.get(hashed));
        let rest =
            group.map(|group| group.range::<[u8], _>((start.map(|key| &key[HASHED..]), Unbounded)));
        rest.into_iter().flatten()
    }

    /// Empties it, and returns the keys that have changed, in order.
    pub fn take_changed(&mut self) -> Vec<(Value, Cached)> {
        let Self { short, long, .. } = std::mem::take(self);
        let (is_changed, mut all) = (
            |(_, it): &(Value, Cached)| it.value != it.stored,
            Vec::new(),
        );
        all.extend(short.into_iter().filter(is_changed));
        for (hashed, group) in long {
            let own = group.into_iter().filter(is_changed);
            all.extend(own.map(|(rest, cached)| ([&hashed, &rest[..]].concat().into(), cached)));
        }
        // Most keys differ within their first bytes, which are quicker to compare as a number.
        let start = |key: &[u8]| key.first_chunk().map(|bytes| u64::from_be_bytes(*bytes));
        all.sort_unstable_by(|(a, _), (b, _)| match start(a).zip(start(b)) {
            Some((a, b)) if a != b => a.cmp(&b),
            _ => a[..].cmp(&b[..]),
        });
        all
    }
}
