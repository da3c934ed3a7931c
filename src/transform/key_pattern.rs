//! What is known of a feed's keys before any row is seen.

use super::chain_key::ChainKey;
use super::datum::Datum;
use super::facts::Facts;

#[derive(Debug, Clone, Default)]
pub struct KeyPattern {
    /// For each column, its value if that is constant.
    pub(super) parts: Vec<(Option<Datum<'static>>, Facts)>,
    /// In a shared target the key contains `_gs_gid`, which no other feed's can equal.
    pub has_gid: bool,
    pub chain: ChainKey,
}

impl KeyPattern {
    /// For the result of an operator, which may hold the rows of any chain.
    pub(super) fn with_gid(self, has_gid: bool) -> Self {
        Self {
            parts: self.parts,
            has_gid,
            chain: ChainKey::default(),
        }
    }

    /// Whether a constant keeps every key of one apart from every key of the other.
    pub fn differs_from(&self, other: &Self) -> bool {
        self.parts.iter().zip(&other.parts).any(|pair| match pair {
            ((Some(a), _), (Some(b), _)) => a.compare(b).is_ne(),
            ((_, a), (_, b)) => a.excludes(b),
        })
    }
}
