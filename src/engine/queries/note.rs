//! The state's record of a key that was sent to a sink without transactions.
//!
//! Such a sink keeps what it got after its checkpoint. That is harmless if the same events come again
//! after a crash, as those of one subgraph's blocks do. Any others are noted first, so that their keys
//! can then be sent again as the checkpoint has them.

use bytes::BufMut;

use crate::model::{Fields, RowBuilder};
use crate::transform::dataflow::Digest;

pub struct Note<'a> {
    /// As the event's id has them.
    pub epoch: u32,
    pub undone: u32,
    pub feed: &'a [u8],
    pub key: Digest,
    /// One that the key has had.
    pub row: &'a [u8],
}

impl<'a> Note<'a> {
    pub fn write(&self, out: &mut RowBuilder) {
        out.push_with(|head| {
            head.put_u32(self.epoch);
            head.put_u32(self.undone);
            head.put_slice(self.feed);
            head.put_slice(&self.key);
        });
        out.push(Some(self.row));
    }

    pub fn read_all(written: &'a [u8]) -> impl Iterator<Item = Self> {
        let mut fields = Fields::over(written).flatten();
        std::iter::from_fn(move || {
            let (epoch, rest) = fields.next()?.split_first_chunk()?;
            let (undone, rest) = rest.split_first_chunk()?;
            let (feed, key) = rest.split_last_chunk()?;
            Some(Self {
                epoch: u32::from_be_bytes(*epoch),
                undone: u32::from_be_bytes(*undone),
                feed,
                key: *key,
                row: fields.next()?,
            })
        })
    }
}
