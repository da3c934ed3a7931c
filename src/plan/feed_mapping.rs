//! Makes one feed's rows out of versions.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::{BufMut, BytesMut};
use sha2::{Digest, Sha256};

use super::role::Role;
use crate::checkpoint::FeedRecord;
use crate::interpret::{EntityChange, Version};
use crate::model::{Error, FeedId, Op, Result, Row, RowBuilder, Table, Value, printable};
use crate::sink::Feed;
use crate::transform::{KeyPattern, RowTransform};

/// The hex digits that end every `_gs_gid`, and so every row.
pub const KEY_DIGITS: usize = 32;

#[derive(Clone)]
pub struct FeedMapping {
    pub feed: Arc<Feed>,
    pub role: Role,
    /// Begins each `_gs_gid`. It is the feed's id, but an entity has the same in all inputs of queries.
    pub gid_prefix: FeedId,
    /// An index into the deployment's tables.
    pub table: usize,
    pub immutable: bool,
    /// For each of the source's fields, where this deployment's table has it.
    pub field_indexes: Vec<Option<usize>>,
    /// Whether the table has exactly the source's fields.
    pub in_order: bool,
    pub sql: RowTransform,
    pub key: KeyPattern,
    /// The column that is the version's `block_range`, unchanged.
    pub range_column: Option<usize>,
    /// The same for `vid`.
    pub vid_column: Option<usize>,
    /// The columns that cannot be computed again.
    pub volatile: Vec<usize>,
    pub start_at_latest: bool,
    pub clears_dropped_fields: bool,
    /// Whether the SQL has a `*`, so that the feed's columns change with the entity's fields.
    pub takes_every_field: bool,
    /// The entity's fields that reach the sink under their own names.
    pub fields: Vec<String>,
    pub fingerprint: String,
}

/// Rows that SQL only reads are built apart, so that the few it keeps do not pin the others' memory.
#[derive(Default)]
pub struct Builders {
    scratch: RowBuilder,
    kept: RowBuilder,
}

/// How much a change must say about the version that it replaces.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Before {
    Whole,
    /// The sink keeps state, so the old row matters only if it is removed.
    IfRemoved,
    /// And only its `id` was read.
    KeyOnly,
}

pub struct RowChange {
    pub op: Op,
    pub row: Row,
    pub before: Option<Row>,
    pub vid: i64,
    /// As [`EventId`](crate::model::EventId) has it.
    pub item: u32,
}

/// The part of a row that is the same exactly when its key is.
pub fn key_digest(row: &Row) -> [u8; KEY_DIGITS] {
    row.encoded().last_chunk().copied().unwrap_or_default()
}

impl FeedMapping {
    /// Whether the sink's rows were made the way this makes them.
    pub fn is_loaded_as(&self, feed: &FeedRecord) -> bool {
        feed.id == self.feed.id && feed.fingerprint == self.fingerprint
    }

    /// Whether the sink can hold versions that the source has pruned.
    pub fn keeps_pruned_versions(&self) -> bool {
        self.feed.history && !self.immutable
    }

    /// Whether the two could write the same key, were they to share a target.
    pub fn may_collide(&self, other: &Self) -> bool {
        let (ours, theirs) = (
            &self.feed.deployment.network,
            &other.feed.deployment.network,
        );
        let by_chain = ours != theirs && !self.key.chain.confuses(ours, &other.key.chain, theirs);
        let apart =
            self.key.has_gid || other.key.has_gid || by_chain || self.key.differs_from(&other.key);
        // The feeds of one sink come from one stream, whose key was checked when it was compiled.
        self.feed.sink != other.feed.sink && !apart
    }

    /// As [`FeedRecord`] has it. It matters only to a history.
    pub fn range_column_name(&self) -> Option<String> {
        let column = self
            .range_column
            .and_then(|index| self.feed.shape.columns.get(index));
        let name = || column.map(|column| column.name.clone()).unwrap_or_default();
        self.keeps_pruned_versions().then(name)
    }

    /// The version's rows in the sink.
    pub fn rows(
        &self,
        version: &Version,
        builders: &mut Builders,
    ) -> Result<impl Iterator<Item = Row> + use<>> {
        let (one, several) = match self.sql.unnests() {
            true => (None, self.unnested(version, builders)?),
            false => (self.row(version, builders)?, Vec::new()),
        };
        Ok(one.into_iter().chain(several))
    }

    fn unnested(&self, version: &Version, builders: &mut Builders) -> Result<Vec<Row>> {
        let input = self.input(version, self.in_order, &mut builders.scratch);
        self.sql.unnest(&input, &mut builders.kept, &|out| {
            self.push_gid(version, true, out);
            out.finish()
        })
    }

    /// Without UNNEST there is one, unless a filter leaves it out.
    fn row(&self, version: &Version, builders: &mut Builders) -> Result<Option<Row>> {
        let Builders { scratch, kept } = builders;
        let reshapes = self.sql.projects() || !self.sql.key_is_stable();
        if !reshapes && !self.sql.filters() {
            return Ok(Some(self.input(version, self.in_order, kept)));
        }
        let input = self.input(version, self.in_order, scratch);
        if !self.sql.matches(&input)? {
            return Ok(None);
        }
        kept.clear();
        if reshapes {
            self.sql.project(&input, kept)?;
            self.push_gid(version, !self.sql.key_is_stable(), kept);
        } else {
            kept.extend(input.encoded());
        }
        Ok(Some(kept.finish()))
    }

    fn key_row(&self, version: &Version, Builders { scratch, kept }: &mut Builders) -> Result<Row> {
        kept.clear();
        self.sql
            .project_key(&self.input(version, false, scratch), kept)?;
        self.push_gid(version, false, kept);
        Ok(kept.finish())
    }

    /// The source's row, as SQL sees it.
    fn input(&self, version: &Version, in_order: bool, out: &mut RowBuilder) -> Row {
        out.clear();
        out.push(Some(&version.vid.to_be_bytes()));
        out.push_with(|out| self.put_blocks(version, out));
        if in_order {
            out.extend(version.fields.encoded());
        } else {
            let fields: Vec<Option<&[u8]>> = version.fields.fields().collect();
            for index in &self.field_indexes {
                out.push(index.and_then(|index| *fields.get(index)?));
            }
        }
        out.push(Some(self.feed.deployment.network.as_bytes()));
        self.push_gid(version, false, out);
        out.finish()
    }

    fn put_blocks(&self, version: &Version, out: &mut BytesMut) {
        if self.immutable {
            return out.put_i32(version.lower);
        }
        let mut number = itoa::Buffer::new();
        out.put_u8(b'[');
        out.extend_from_slice(number.format(version.lower).as_bytes());
        out.put_u8(b',');
        if let Some(upper) = version.upper {
            out.extend_from_slice(number.format(upper).as_bytes());
        }
        out.put_u8(b')');
    }

    /// `with_key` is for a key that can change while the entity stays the same.
    fn push_gid(&self, version: &Version, with_key: bool, out: &mut RowBuilder) {
        let mut hasher = Sha256::new();
        if with_key {
            for field in self
                .feed
                .shape
                .key
                .iter()
                .filter_map(|index| out.fields().nth(*index))
            {
                hasher.update(
                    field
                        .map_or(u64::MAX, |field| field.len() as u64)
                        .to_be_bytes(),
                );
                hasher.update(field.unwrap_or_default());
            }
        }
        if self.feed.history {
            hasher.update(version.vid.to_be_bytes());
        } else {
            hasher.update(version.id());
        }
        let mut digits = [0; KEY_DIGITS];
        // The lengths match, which is all that could fail.
        let _ = hex::encode_to_slice(&hasher.finalize()[..KEY_DIGITS / 2], &mut digits);
        out.push_with(|out| {
            out.extend_from_slice(self.gid_prefix.0.as_bytes());
            out.put_u8(b'-');
            out.extend_from_slice(&digits);
        });
    }

    /// What an entity's change is to the sink. A row that stops matching is deleted, one that starts
    /// matching is created, and a changed key is both.
    pub fn changes(
        &self,
        change: &EntityChange,
        detail: Before,
        builders: &mut Builders,
    ) -> Result<impl Iterator<Item = RowChange> + use<>> {
        let (few, several) = match self.sql.unnests() {
            true => ([None, None], self.changes_of_rows(change, builders)?),
            false => (self.changes_of_row(change, detail, builders)?, Vec::new()),
        };
        Ok(few.into_iter().flatten().chain(several))
    }

    /// Pairs the rows by key, so that each key has one change. The deletes come first.
    fn changes_of_rows(
        &self,
        change: &EntityChange,
        builders: &mut Builders,
    ) -> Result<Vec<RowChange>> {
        let mut all = |version: Option<&Version>, op: Op| -> Result<Vec<RowChange>> {
            let Some(version) = version else {
                return Ok(Vec::new());
            };
            let rows = self.unnested(version, builders)?.into_iter().zip(1..);
            let change = |(row, item)| RowChange {
                op,
                row,
                before: None,
                vid: version.vid,
                item,
            };
            Ok(rows.map(change).collect())
        };
        let old = all(change.before.as_ref(), Op::Delete)?;
        let mut new = all(change.after.as_ref(), Op::Create)?;
        let keys = new.iter().map(|change| key_digest(&change.row));
        let indexes: HashMap<_, usize> = keys.zip(0..).collect();
        let mut changes = Vec::new();
        for delete in old {
            match indexes.get(&key_digest(&delete.row)) {
                Some(&index) => (new[index].op, new[index].before) = (Op::Update, Some(delete.row)),
                None => changes.push(delete),
            }
        }
        changes.append(&mut new);
        Ok(changes)
    }

    fn changes_of_row(
        &self,
        change: &EntityChange,
        detail: Before,
        builders: &mut Builders,
    ) -> Result<[Option<RowChange>; 2]> {
        let plain = |op, (row, vid)| RowChange {
            op,
            row,
            before: None,
            vid,
            item: 0,
        };
        let after = match &change.after {
            Some(version) => self.row(version, builders)?.map(|row| (row, version.vid)),
            None => None,
        };
        let before = match &change.before {
            None => None,
            Some(_) if after.is_some() && detail != Before::Whole && self.sql.key_is_stable() => {
                return Ok([after.map(|row| plain(Op::Update, row)), None]);
            }
            Some(version) if detail == Before::KeyOnly => {
                Some((self.key_row(version, builders)?, version.vid))
            }
            Some(version) => self.row(version, builders)?.map(|row| (row, version.vid)),
        };
        Ok(match (before, after) {
            (Some((before, _)), Some((row, vid))) if key_digest(&before) == key_digest(&row) => [
                Some(RowChange {
                    op: Op::Update,
                    row,
                    before: Some(before),
                    vid,
                    item: 0,
                }),
                None,
            ],
            (before, after) => [
                before.map(|row| plain(Op::Delete, row)),
                after.map(|row| plain(Op::Create, row)),
            ],
        })
    }

    /// Says which version an error in a value came from.
    pub fn blame(&self, table: Option<&Table>, version: &Version, error: Error) -> Error {
        let id = describe_id(table, version);
        let Feed {
            sink,
            entity,
            subgraph,
            ..
        } = &*self.feed;
        let block = version.lower;
        error
            .at(format!("{entity} `{id}` of {subgraph} at block {block}"))
            .in_sink(sink)
    }
}

pub fn describe_id(table: Option<&Table>, version: &Version) -> String {
    let mut id = String::new();
    if let Some(column) = table.and_then(|table| table.columns.first())
        && let Ok(value) = Value::decode(column.ty, version.fields.field(0))
    {
        // An id that cannot be printed is still no reason to hide the error that it belongs to.
        let _ = value.write_text(&mut id);
    }
    printable(&id)
}
