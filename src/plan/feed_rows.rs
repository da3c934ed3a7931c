//! Reads the rows that a feed should have at a block, without loading them.

use std::ops::RangeInclusive;

use futures_util::StreamExt;
use futures_util::stream::BoxStream;

use super::bind::Binding;
use super::feed_mapping::{Builders, FeedMapping};
use crate::interpret::Version;
use crate::model::{Block, Change, EventId, Result, ScanCursor};
use crate::source::{Chunk, Scan, ScanTable, Source, SourceState};

/// SQL can make rows far larger than the versions that a chunk was sized by.
const BATCH_BYTES: usize = 4 << 20;

pub struct FeedRows<'a> {
    binding: &'a Binding,
    mapping: &'a FeedMapping,
    block: Block,
    after: Option<Block>,
    vids: RangeInclusive<i64>,
    /// `None` once the last one has been read.
    chunks: Option<BoxStream<'static, Result<Chunk>>>,
    /// The rest of the present chunk, and the state that it was read in.
    versions: std::vec::IntoIter<Version>,
    state: SourceState,
    builders: Builders,
}

#[derive(Default)]
pub struct RowBatch {
    pub required: Vec<Change>,
    /// Rows from before `start_at: latest`, which the sink has only if a revert brought them back.
    pub optional: Vec<Change>,
    /// The least vid among the versions that began since the block that the source is pruned to.
    pub first_recent_vid: Option<i64>,
    pub state: SourceState,
}

impl<'a> FeedRows<'a> {
    /// `after` is the block at which `start_at: latest` began.
    pub fn new(
        source: &dyn Source,
        binding: &'a Binding,
        mapping: &'a FeedMapping,
        block: Block,
        after: Option<Block>,
        vids: RangeInclusive<i64>,
    ) -> Self {
        let history = mapping.feed.history;
        let table = ScanTable {
            table: mapping.table,
            history,
            after: after.filter(|_| history),
        };
        let scan = Scan {
            deployment: binding.deployment.clone(),
            tables: vec![table],
            block,
            from: ScanCursor {
                table: 0,
                vid: *vids.start(),
            },
        };
        Self {
            binding,
            mapping,
            block,
            after,
            vids,
            chunks: Some(source.scan(scan)),
            versions: Vec::new().into_iter(),
            state: SourceState::default(),
            builders: Builders::default(),
        }
    }

    /// There is always at least one batch, if only for its state.
    pub async fn next(&mut self) -> Result<Option<RowBatch>> {
        if self.versions.len() == 0 {
            let Some(chunks) = &mut self.chunks else {
                return Ok(None);
            };
            let chunk = Chunk::required(chunks.next().await)?;
            if chunk.next.table > 0 || chunk.next.vid > *self.vids.end() {
                self.chunks = None;
            }
            (self.versions, self.state) = (chunk.versions.into_iter(), chunk.state);
        }
        let mut batch = RowBatch {
            state: self.state.clone(),
            ..RowBatch::default()
        };
        let mut bytes = 0;
        while bytes < BATCH_BYTES
            && let Some(version) = self.versions.next()
        {
            if self.vids.contains(&version.vid) {
                bytes += self.add(&version, &mut batch)?;
            }
        }
        Ok(Some(batch))
    }

    /// Returns the bytes that it added.
    fn add(&mut self, version: &Version, batch: &mut RowBatch) -> Result<usize> {
        if version.lower >= self.state.earliest {
            batch.first_recent_vid.get_or_insert(version.vid);
        }
        let required = Some(version.lower) > self.after;
        let rows = match self.mapping.rows(version, &mut self.builders) {
            Ok(rows) => rows,
            Err(error) if required => {
                let table = self.binding.deployment.tables.get(self.mapping.table);
                return Err(self.mapping.blame(table, version, error));
            }
            Err(_) => return Ok(0),
        };
        let id = EventId::of_load(0, self.block, version.vid);
        let mut bytes = 0;
        for row in rows {
            let change = Change::read(row, id, 0);
            bytes += change.size();
            match required {
                true => batch.required.push(change),
                false => batch.optional.push(change),
            }
        }
        Ok(bytes)
    }
}
