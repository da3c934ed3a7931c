//! The entries by which a store goes back to an earlier commit.

use bytes::{Buf, BufMut};

use crate::model::Fields;

/// What a commit of the store corresponds to outside it.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Commit {
    pub sequence: u64,
    /// Stands for all that the store's contents follow from.
    pub tag: String,
}

pub enum Entry<'a> {
    /// Each key that one write changed, and the value that it had.
    Undo(Fields<'a>),
    /// `first` is the number of the log's first entry.
    Commit {
        commit: Commit,
        first: u64,
    },
    Note(&'a [u8]),
}

impl<'a> Entry<'a> {
    pub fn read(mut bytes: &'a [u8]) -> Self {
        match bytes.get_u8() {
            0 => Self::Undo(Fields::over(bytes)),
            1 => {
                let (first, sequence) = (bytes.get_u64(), bytes.get_u64());
                let tag = String::from_utf8_lossy(bytes).into();
                let commit = Commit { sequence, tag };
                Self::Commit { commit, first }
            }
            _ => Self::Note(bytes),
        }
    }

    pub fn encoded(&self) -> Vec<u8> {
        match self {
            Self::Undo(fields) => [&[0], fields.rest()].concat(),
            Self::Commit { commit, first } => {
                let mut bytes = vec![1];
                bytes.put_u64(*first);
                bytes.put_u64(commit.sequence);
                bytes.put_slice(commit.tag.as_bytes());
                bytes
            }
            Self::Note(note) => [&[2], *note].concat(),
        }
    }
}
