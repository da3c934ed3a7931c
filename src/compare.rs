//! Compares two keyed collections that need not fit in memory: both are sorted, then read side by
//! side.

use std::cmp::Ordering;
use std::iter::Peekable;

use bytes::Bytes;
use sha2::{Digest, Sha256};

use crate::model::{Fields, Result, Row, RowBuilder};
use crate::spill::{Record, Sorted, Sorter};

/// A key, a rank among the entries with that key, and any other fields.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Entry(Row);

impl Entry {
    pub fn key(&self) -> &[u8] {
        self.0.field(0).unwrap_or_default()
    }

    /// The fields after the key and the rank.
    pub fn fields(&self) -> Fields<'_> {
        let mut fields = self.0.fields();
        fields.nth(1);
        fields
    }

    pub fn field(&self, index: usize) -> Option<&[u8]> {
        self.fields().nth(index).flatten()
    }

    /// Agrees with the derived order, in which a field's length comes before its bytes.
    fn order(&self) -> (usize, &[u8]) {
        (self.key().len(), self.key())
    }
}

impl Record for Entry {
    fn size(&self) -> usize {
        size_of::<Self>() + self.0.encoded().len()
    }

    fn sort_key(&self) -> Self {
        let mut key = RowBuilder::default();
        self.0.fields().take(2).for_each(|field| key.push(field));
        Self(key.finish())
    }

    fn encode(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(self.0.encoded());
    }

    fn decode(bytes: Bytes) -> Option<Self> {
        Some(Self(Row::from_encoded(bytes)))
    }
}

/// One side of a comparison. Of the entries with one key, only the highest in rank counts.
#[derive(Default)]
pub struct Side {
    sorter: Sorter<Entry>,
    builder: RowBuilder,
}

impl Side {
    /// Ranks are compared as bytes, and must all have one length. Returns the entry's size.
    pub fn push<'a>(
        &mut self,
        key: &[u8],
        rank: &[u8],
        fields: impl IntoIterator<Item = Option<&'a [u8]>>,
    ) -> Result<usize> {
        self.builder.push(Some(key));
        self.builder.push(Some(rank));
        fields
            .into_iter()
            .for_each(|field| self.builder.push(field));
        let entry = Entry(self.builder.finish());
        let size = entry.size();
        self.sorter.push(entry)?;
        Ok(size)
    }

    /// Moves the entries so far to disk, for a caller that fills many sides at once.
    pub fn release(&mut self) -> Result<()> {
        self.builder = RowBuilder::default();
        self.sorter.release()
    }

    /// Calls `visit` once for every key on either side.
    pub fn join(
        self,
        right: Self,
        mut visit: impl FnMut(Option<Entry>, Option<Entry>) -> Result<()>,
    ) -> Result<()> {
        let (lefts, rights) = (self.sorter.finish()?, right.sorter.finish()?);
        let (mut lefts, mut rights) = (entries(&lefts), entries(&rights));
        let (mut left, mut right) = (highest(&mut lefts)?, highest(&mut rights)?);
        loop {
            let order = match (&left, &right) {
                (None, None) => return Ok(()),
                (Some(_), None) => Ordering::Less,
                (None, Some(_)) => Ordering::Greater,
                (Some(left), Some(right)) => left.order().cmp(&right.order()),
            };
            let mut pair = (None, None);
            if order.is_le() {
                pair.0 = std::mem::replace(&mut left, highest(&mut lefts)?);
            }
            if order.is_ge() {
                pair.1 = std::mem::replace(&mut right, highest(&mut rights)?);
            }
            visit(pair.0, pair.1)?;
        }
    }
}

fn entries(sorted: &Sorted<Entry>) -> Peekable<impl Iterator<Item = Result<Entry>>> {
    sorted.iter().peekable()
}

/// The last entry of the next key.
fn highest(entries: &mut Peekable<impl Iterator<Item = Result<Entry>>>) -> Result<Option<Entry>> {
    let Some(mut entry) = entries.next().transpose()? else {
        return Ok(None);
    };
    while let Some(next) =
        entries.next_if(|next| next.as_ref().map_or(true, |next| next.key() == entry.key()))
    {
        entry = next?;
    }
    Ok(Some(entry))
}

/// Stands for a value in a comparison.
pub fn fingerprint(value: &[u8]) -> [u8; 32] {
    Sha256::digest(value).into()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn a_join_pairs_the_latest_entries_of_each_key() {
        let mut random = fastrand::Rng::with_seed(2);
        let mut sides = [Side::default(), Side::default()];
        let mut expected: BTreeMap<Vec<u8>, [Option<Vec<u8>>; 2]> = BTreeMap::new();
        for rank in 0..3000_u32 {
            let (side, key) = (random.usize(..2), random.u32(..1500).to_string());
            let rank = rank.to_be_bytes();
            sides[side]
                .push(key.as_bytes(), &rank, [Some(&rank[..])])
                .unwrap();
            expected.entry(key.into()).or_default()[side] = Some(rank.into());
            if random.u32(..500) == 0 {
                sides[side].release().unwrap();
            }
        }
        let [left, right] = sides;
        let mut found = BTreeMap::new();
        left.join(right, |left, right| {
            let key = left.as_ref().or(right.as_ref()).unwrap().key().to_vec();
            let values = [left, right].map(|entry| Some(entry?.field(0)?.to_vec()));
            assert!(found.insert(key, values).is_none());
            Ok(())
        })
        .unwrap();
        assert_eq!(found, expected);
    }
}
