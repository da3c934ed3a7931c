//! A stream's feeds, and the changes that each gets from the deployment's versions.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::batches::Batches;
use crate::checkpoint::FeedRecord;
use crate::interpret::{EntityChange, EntityDelta};
use crate::model::{
    Block, Cause, ChainVersion, Change, Deployment, EventId, Result, ScanCursor, Xid, printable,
    short_hash, short_list,
};
use crate::plan::{Before, FeedMapping, Role, RowChange, describe_id};
use crate::sink::{Feed, Sink, Stage};
use crate::source::{BlockRangeTable, Chunk, Scan, ScanTable};

pub struct FeedSet {
    pub deployment: Arc<Deployment>,
    /// In order of id.
    members: Vec<Member>,
    /// Per table, the indexes of the members that read it.
    by_table: BTreeMap<usize, Vec<usize>>,
}

#[derive(Clone)]
pub struct Member {
    pub mapping: Arc<FeedMapping>,
    pub record: FeedRecord,
}

/// Where some version events came from.
#[derive(Clone, Copy)]
pub struct Provenance<'a> {
    /// The block that a revert goes back to.
    pub reverted_to: Option<Block>,
    /// A state of the source that includes the events, with no revert after them.
    pub chain_version: ChainVersion,
    /// Whatever a transaction before this one wrote is no later than the events.
    pub xid: Xid,
    pub unix_millis: i64,
    /// The tables for which the events give only the net effect, in order.
    pub net: &'a [usize],
}

impl FeedSet {
    pub fn new(deployment: Arc<Deployment>, members: impl IntoIterator<Item = Member>) -> Self {
        let mut members = Vec::from_iter(members);
        members.sort_by(|a, b| a.record.id.cmp(&b.record.id));
        let mut by_table: BTreeMap<usize, Vec<usize>> = BTreeMap::new();
        let reads_table =
            |(_, member): &(usize, &Member)| !matches!(member.mapping.role, Role::Result(..));
        for (index, member) in members.iter().enumerate().filter(reads_table) {
            by_table
                .entry(member.mapping.table)
                .or_default()
                .push(index);
        }
        Self {
            deployment,
            members,
            by_table,
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Member> {
        self.members.iter()
    }

    /// Each member's mapping, and its record to change.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = (&FeedMapping, &mut FeedRecord)> {
        (self.members.iter_mut()).map(|member| (&*member.mapping, &mut member.record))
    }

    pub fn sink_feeds(&self) -> Vec<Arc<Feed>> {
        self.iter()
            .map(|member| member.mapping.feed.clone())
            .collect()
    }

    /// Their targets, for a log line.
    pub fn targets(&self) -> String {
        let targets = BTreeSet::from_iter(self.iter().map(|member| &*member.record.target));
        match targets.len() {
            ..=2 => printable(&short_list(&Vec::from_iter(targets))),
            many => format!("{many} targets"),
        }
    }

    /// Their subgraph, its deployment and their sinks, to begin a log line.
    pub fn label(&self) -> String {
        let feeds = Vec::from_iter(self.iter().map(|member| &member.mapping.feed));
        let sinks = BTreeSet::from_iter(feeds.iter().map(|feed| feed.sink.as_str()));
        let more = match sinks.len() {
            0 | 1 => String::new(),
            all => format!(" +{}", all - 1),
        };
        let (subgraph, hash) = (
            feeds.first().map_or("", |feed| &feed.subgraph),
            &self.deployment.key.hash,
        );
        let origin = match subgraph == hash {
            true => short_hash(hash).into(),
            false => format!("{subgraph} {}", short_hash(hash)),
        };
        let sink = sinks.first().unwrap_or(&"");
        printable(&format!("{origin} → {sink}{more}"))
    }

    pub fn has_inputs(&self) -> bool {
        self.iter().any(|member| member.mapping.feed.is_input())
    }

    /// Whether a copy that was read after a revert to this block would hide changes from a result that
    /// goes forward. Its inputs would already be of the new chain, so replaying that would send nothing.
    pub fn copy_hides_revert(&self, to: Block) -> bool {
        let inputs = self.iter().filter(|it| it.mapping.feed.is_input());
        let first = inputs.filter_map(|it| it.record.after).min().max(Some(to));
        let results = self
            .iter()
            .filter(|it| matches!(it.mapping.role, Role::Result(..)));
        let mut sent = results.filter_map(|it| it.record.sent.as_ref());
        sent.any(|sent| first < Some(sent.block))
    }

    pub fn tables(&self) -> Vec<usize> {
        self.by_table.keys().copied().collect()
    }

    pub fn reading(&self, table: usize) -> impl Iterator<Item = &Member> {
        let indexes = self.by_table.get(&table).into_iter().flatten();
        indexes.map(|index| &self.members[*index])
    }

    /// The mutable tables whose latest state some feed wants, in order.
    pub fn latest_state_tables(&self) -> Vec<usize> {
        let wants = |member: &Member| !member.mapping.feed.history && !member.mapping.immutable;
        let tables = self.by_table.keys().copied();
        tables
            .filter(|table| self.reading(*table).any(wants))
            .collect()
    }

    /// The stream has gone back from one state to another.
    pub fn note_revert(&mut self, from: ChainVersion, to: ChainVersion) {
        for (_, record) in self.iter_mut() {
            record.after = record.after.map(|after| after.min(to.block));
            record.settled = record.settled.map(|settled| settled.min(to.block));
            if let Some(sent) = &mut record.sent {
                sent.revert(from, to);
            }
        }
    }

    pub fn scan(&self, block: Block, from: ScanCursor) -> Scan {
        let tables = self.by_table.keys().map(|&table| ScanTable {
            table,
            history: self
                .reading(table)
                .any(|member| member.mapping.feed.history),
            after: self
                .reading(table)
                .map(|Member { record, .. }| {
                    record
                        .after
                        .max(record.sent.as_ref().map(|sent| sent.block))
                })
                .min()
                .flatten(),
        });
        Scan {
            deployment: self.deployment.clone(),
            tables: tables.collect(),
            block,
            from,
        }
    }

    /// With `net`, a table whose feeds all keep one row per entity is read for its net effect.
    pub fn block_range_tables(&self, net: bool) -> Vec<BlockRangeTable> {
        let by_id =
            |member: &Member| !member.mapping.feed.history && member.mapping.sql.key_is_stable();
        let tables = self.by_table.keys().map(|&table| BlockRangeTable {
            table,
            net: net && self.reading(table).all(by_id),
        });
        tables.collect()
    }

    /// Writes the rows of a load at `block`.
    pub async fn write_chunk(
        &mut self,
        chunk: &Chunk,
        block: Block,
        batches: &mut Batches,
        sink: &mut dyn Sink,
    ) -> Result<()> {
        let table = self.deployment.tables.get(chunk.table);
        for index in self.by_table.get(&chunk.table).into_iter().flatten() {
            let Member { mapping, record } = &mut self.members[*index];
            let wanted = chunk.versions.iter().filter(|version| {
                (mapping.feed.history || version.upper.is_none())
                    && Some(version.lower) > record.after
                    && !record.has_sent(version.upper.unwrap_or(version.lower), version.vid)
            });
            for version in wanted {
                let rows = mapping.rows(version, &mut batches.builders);
                let rows = rows.map_err(|error| mapping.blame(table, version, error))?;
                let id = EventId::of_load(record.epoch, block, version.vid);
                for row in rows {
                    let change = Change::read(row, id, chunk.state.unix_millis);
                    batches.push(&mapping.feed, Stage::Copy, change);
                }
                // SQL can make rows far larger than the chunk's.
                if batches.is_far_too_full() {
                    batches.write_to(sink).await?;
                }
            }
            batches.write_to(sink).await?;
            if let (Some(sent), Some(last)) = (&mut record.sent, chunk.versions.last()) {
                sent.add_copy(block, last.vid);
            }
        }
        Ok(())
    }

    /// Batches what one block or revert did to one entity. `latest` is the change to its latest
    /// version, and `revert_count` that of the sink before this.
    pub fn push_delta(
        &self,
        (delta, latest): (&EntityDelta<'_>, Option<&EntityChange>),
        from: Provenance<'_>,
        (stage, revert_count): (Stage, u32),
        batches: &mut Batches,
    ) -> Result<()> {
        let table = self.deployment.tables.get(delta.table);
        let older = delta
            .removed()
            .and(latest.and_then(|change| change.after.as_ref()));
        if let Some(version) = delta.doubled().or(older)
            && let Some(Member { mapping, .. }) = self.reading(delta.table).next()
        {
            let (
                Feed {
                    subgraph, entity, ..
                },
                id,
            ) = (&*mapping.feed, describe_id(table, version));
            tracing::warn!("{subgraph}: {entity} `{id}` had two live versions; the newest wins");
        }
        let is_net = from.net.binary_search(&delta.table).is_ok();
        let (cause, undone, block) = match from.reverted_to {
            Some(block) => (Cause::Revert, revert_count + 1, block),
            None => (Cause::Block, revert_count, delta.block),
        };
        for Member { mapping, record } in self.reading(delta.table) {
            let detail = match is_net {
                true => Before::KeyOnly,
                false if batches.is_state_only(&mapping.feed) => Before::IfRemoved,
                false => Before::Whole,
            };
            let mut push = |change: &EntityChange| {
                let Some(version) = change.after.as_ref().or(change.before.as_ref()) else {
                    return Ok(());
                };
                if mapping.feed.history && Some(version.lower) <= record.after
                    || cause == Cause::Block && record.has_sent(block, version.vid)
                {
                    return Ok(());
                }
                // A revert can bring back a version from before `start_at: latest`. A query that took
                // it would differ from the same query built again.
                let removal;
                let is_early = change.after.is_some() && Some(version.lower) <= record.after;
                let change = match is_early && mapping.feed.is_input() {
                    true => {
                        let (before, after) = (change.after.clone(), None);
                        removal = EntityChange { before, after };
                        &removal
                    }
                    false => change,
                };
                let changes = mapping.changes(change, detail, &mut batches.builders);
                let changes = changes.map_err(|error| mapping.blame(table, version, error))?;
                for RowChange {
                    op,
                    row,
                    before,
                    vid,
                    item,
                } in changes
                {
                    let (epoch, unix_millis) = (record.epoch, from.unix_millis);
                    let id = EventId {
                        epoch,
                        undone,
                        block,
                        vid,
                        item,
                        cause,
                    };
                    batches.push(
                        &mapping.feed,
                        stage,
                        Change {
                            op,
                            row,
                            before,
                            id,
                            unix_millis,
                        },
                    );
                }
                Ok(())
            };
            if mapping.feed.history {
                delta.history().try_for_each(|change| push(&change))?;
            } else {
                latest.map_or(Ok(()), push)?;
            }
        }
        Ok(())
    }
}
