use std::cmp::Ordering;

use bytes::{Buf, BufMut, Bytes};

use crate::model::{Block, Row, RowBuilder};
use crate::spill::Record;

/// One row of an entity table.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Version {
    pub vid: i64,
    pub lower: Block,
    /// `None` while the version is live, and always for an immutable entity.
    pub upper: Option<Block>,
    /// The table's columns, `id` first.
    pub fields: Row,
}

impl Version {
    #[inline]
    pub fn id(&self) -> &[u8] {
        self.fields.field(0).unwrap_or_default()
    }

    fn id_only(&self) -> Row {
        let mut row = RowBuilder::default();
        row.push(Some(self.id()));
        row.finish()
    }

    /// The version as it stood at `block`, before any later close.
    #[must_use]
    pub fn as_of(mut self, block: Block) -> Self {
        self.upper = self.upper.filter(|upper| *upper <= block);
        self
    }

    /// The events that blocks `after + 1` to `through` caused in this version.
    pub fn events_within(
        self,
        table: usize,
        after: Block,
        through: Block,
    ) -> impl Iterator<Item = VersionEvent> {
        let within = move |block: &Block| after < *block && *block <= through;
        let closed = self.upper.filter(within);
        let close = closed.map(|block| VersionEvent {
            block,
            table,
            kind: Kind::Close,
            version: self.clone(),
        });
        let open = within(&self.lower).then(|| {
            let block = self.lower;
            VersionEvent {
                block,
                table,
                kind: Kind::Open,
                version: self.as_of(block),
            }
        });
        open.into_iter().chain(close)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Close,
    Open,
    /// A revert deleted the version.
    Unopen,
    /// A revert made the version live again. It has the range that it had before.
    Unclose,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct VersionEvent {
    /// The same for all the events of a revert.
    pub block: Block,
    /// An index into the deployment's tables.
    pub table: usize,
    pub kind: Kind,
    pub version: Version,
}

impl VersionEvent {
    pub(super) fn live(&self) -> Version {
        Version {
            upper: None,
            ..self.version.clone()
        }
    }

    pub(super) fn ends_a_live_version(&self) -> bool {
        self.kind == Kind::Close || self.kind == Kind::Unopen && self.version.upper.is_none()
    }

    pub(super) fn starts_a_live_version(&self) -> bool {
        matches!(self.kind, Kind::Open | Kind::Unclose)
    }

    /// Orders deltas: two events are equal here if they concern one entity at one block.
    #[inline]
    pub(super) fn cmp_delta(&self, other: &Self) -> Ordering {
        (self.block, self.table)
            .cmp(&(other.block, other.table))
            .then_with(|| self.version.id().cmp(other.version.id()))
    }
}

impl Ord for VersionEvent {
    #[inline]
    fn cmp(&self, other: &Self) -> Ordering {
        let age = |event: &Self| (event.kind, event.version.lower, event.version.vid);
        self.cmp_delta(other)
            .then_with(|| age(self).cmp(&age(other)))
    }
}

impl PartialOrd for VersionEvent {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

/// graph-node's own stand-in for the end of an open range.
const OPEN: Block = Block::MAX;

impl Record for VersionEvent {
    fn size(&self) -> usize {
        // The vector of events doubles as it grows, and sorting it takes half as much again.
        2 * size_of::<Self>() + self.version.fields.encoded().len()
    }

    fn sort_key(&self) -> Self {
        let mut key = self.clone();
        key.version.fields = self.version.id_only();
        key
    }

    fn encode(&self, out: &mut Vec<u8>) {
        out.put_i32(self.block);
        out.put_u32(self.table as u32);
        out.put_u8(self.kind as u8);
        out.put_i64(self.version.vid);
        out.put_i32(self.version.lower);
        out.put_i32(self.version.upper.unwrap_or(OPEN));
        out.put_slice(self.version.fields.encoded());
    }

    fn decode(mut bytes: Bytes) -> Option<Self> {
        let kinds = [Kind::Close, Kind::Open, Kind::Unopen, Kind::Unclose];
        Some(Self {
            block: bytes.try_get_i32().ok()?,
            table: bytes.try_get_u32().ok()? as usize,
            kind: *kinds.get(usize::from(bytes.try_get_u8().ok()?))?,
            version: Version {
                vid: bytes.try_get_i64().ok()?,
                lower: bytes.try_get_i32().ok()?,
                upper: Some(bytes.try_get_i32().ok()?).filter(|upper| *upper != OPEN),
                fields: Row::from_encoded(bytes),
            },
        })
    }
}
