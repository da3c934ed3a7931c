//! Rows on their way to the store.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::{TryStreamExt, stream};
use tokio::task::JoinSet;

use super::store::{Placement, UpsertStore, UpsertTable};
use super::version::Version;
use crate::model::{Change, Error, Op, Result};

/// Over all tables, give or take one row. As much again may be on its way to the store.
const MAX_BYTES: usize = 8 << 20;
const PARALLEL_INSERTS: usize = 4;

pub struct Batches<S: UpsertStore> {
    /// By the address of the table, which is shared among the feeds for which it is equal.
    waiting: BTreeMap<usize, Batch<S::Table>>,
    bytes: usize,
    /// At most one task, so that inserts keep their order.
    sending: JoinSet<Result<()>>,
    sent_at: Option<Instant>,
}

struct Batch<T> {
    table: Arc<T>,
    bytes: Vec<u8>,
    rows: usize,
}

impl<S: UpsertStore> Batches<S> {
    pub fn new() -> Self {
        Self {
            waiting: BTreeMap::new(),
            bytes: 0,
            sending: JoinSet::new(),
            sent_at: None,
        }
    }

    /// Returns whether it is time to send.
    pub fn push(&mut self, table: &Arc<S::Table>, change: &Change) -> Result<bool> {
        let batch = self.waiting.entry(Arc::as_ptr(table).addr());
        let batch = batch.or_insert_with(|| Batch {
            table: table.clone(),
            bytes: Vec::new(),
            rows: 0,
        });
        let (version, start) = (Version::of(&change.id), batch.bytes.len());
        if let Some(before) = &change.before {
            let values = before.fields().zip(change.row.fields());
            let changed = values.zip(table.placement());
            let changed = changed.filter(|((old, new), _)| old != new);
            let tombstone = match changed.map(|(_, placement)| placement).max() {
                Some(Placement::Key) => Some(version),
                // The key may be the same, and then the new row must win.
                Some(Placement::Indirect) => Some(version.just_below()),
                Some(Placement::None) | None => None,
            };
            if let Some(version) = tombstone {
                table.encode(before, version, true, &mut batch.bytes)?;
            }
        }
        table.encode(
            &change.row,
            version,
            change.op == Op::Delete,
            &mut batch.bytes,
        )?;
        batch.rows += 1;
        self.bytes += batch.bytes.len() - start;
        Ok(batch.rows >= table.rows_per_insert() || self.bytes >= MAX_BYTES)
    }

    /// How much longer the waiting rows should be held, so that inserts keep their interval.
    pub fn time_left(&self) -> Duration {
        let intervals = self.waiting.values().map(|b| b.table.flush_interval());
        let both = intervals.min().zip(self.sent_at);
        both.map_or(Duration::ZERO, |(interval, at)| {
            interval.saturating_sub(at.elapsed())
        })
    }

    /// Starts to insert what is waiting, so that the store works while the next rows are read.
    pub async fn send(&mut self, store: &Arc<S>, rank: u64) -> Result<()> {
        self.finish().await?;
        if !self.waiting.is_empty() {
            (self.bytes, self.sent_at) = (0, Some(Instant::now()));
        }
        let (store, waiting) = (store.clone(), std::mem::take(&mut self.waiting));
        let batches = stream::iter(waiting.into_values().map(Ok));
        let insert = move |batch: Batch<S::Table>| {
            let store = store.clone();
            async move { store.insert(&batch.table, batch.bytes, rank).await }
        };
        let inserts = batches.try_for_each_concurrent(PARALLEL_INSERTS, insert);
        self.sending.spawn(inserts);
        Ok(())
    }

    /// Waits for what was sent.
    pub async fn finish(&mut self) -> Result<()> {
        let sent = self.sending.join_next().await.unwrap_or(Ok(Ok(())));
        sent.map_err(|error| Error::definite(format!("an insert failed: {error}")))?
    }
}
