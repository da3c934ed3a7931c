use serde::{Deserialize, Serialize};

/// The keys of a store that begin with one number.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Table(u32);

impl Table {
    pub(super) const LOG: Self = Self(0);
    /// For the record of what the other tables hold.
    pub const CATALOG: Self = Self(1);
    pub const FIRST: Self = Self(2);

    pub const fn plus(self, tables: u32) -> Self {
        Self(self.0 + tables)
    }

    /// A key of this table, or the beginning of some.
    pub fn key(self, parts: &[&[u8]]) -> Vec<u8> {
        let length: usize = parts.iter().map(|part| part.len()).sum();
        let mut key = Vec::with_capacity(size_of::<Self>() + length);
        key.extend(self.0.to_be_bytes());
        parts.iter().for_each(|part| key.extend_from_slice(part));
        key
    }
}
