//! Reads a table back. Its data runs ahead of its checkpoint, and a merge drops a row once it is
//! replaced, so keys that have changed since the checkpoint cannot be judged.

use async_trait::async_trait;
use serde::Deserialize;

use super::layout::{Layout, NULL_LISTS, Slot, belongs_to};
use super::server::{ident, literal};
use super::table::{Fit, Wanted};
use super::{ClickHouseSink, in_table};
use crate::compare::fingerprint;
use crate::model::{Cause, Change, EventId, Result, Row, Value};
use crate::sink::Sink;
use crate::sink::inspect::{Inspect, Reading, RowStatus, RowSummary, Rows, Scope};

#[derive(clickhouse::Row, Deserialize)]
struct Stored {
    key: [u8; 32],
    fingerprint: [u8; 32],
    label: String,
    block_range: String,
}

/// The columns in a print's key, or else those in its fingerprint.
fn slots<'a>(
    layout: &'a Layout,
    scope: &'a Scope,
    key: bool,
) -> impl Iterator<Item = (usize, &'a Slot)> {
    let slots = layout.slots.iter().enumerate();
    slots.filter(move |(index, slot)| (slot.sorts || !key) && !scope.volatile.contains(index))
}

/// SQL for what [`hash`] makes of a row.
fn hash_sql(layout: &Layout, scope: &Scope, key: bool) -> String {
    let values = slots(layout, scope, key).map(|(_, slot)| {
        let name = &slot.column.name;
        match slot.ty.is_array() {
            true => format!("t.{}, has(t.{NULL_LISTS}, {})", ident(name), literal(name)),
            false => format!("t.{}", ident(name)),
        }
    });
    format!(
        "SHA256(formatRowNoNewline('RowBinary', {}))",
        Vec::from_iter(values).join(", ")
    )
}

fn hash(layout: &Layout, scope: &Scope, key: bool, row: &Row) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    for (index, Slot { column, ty, .. }) in slots(layout, scope, key) {
        let field = row.field(index);
        if field.is_none() && ty.is_array() {
            ty.write_blank(&mut bytes);
        } else {
            ty.write(
                Value::decode(column.ty, field)?,
                column.ty.scalar,
                &mut bytes,
            )?;
        }
        bytes.extend(ty.is_array().then_some(u8::from(field.is_none())));
    }
    Ok(fingerprint(&bytes).into())
}

#[async_trait]
impl Inspect for ClickHouseSink {
    async fn rows(&mut self, scope: &Scope) -> Result<Reading<Rows>> {
        let (checkpoint, feed) = (self.checkpoint().await?, &scope.feed);
        let fit = async { Wanted::new(&self.server, feed).await?.fit().await };
        let fit = fit.await.map_err(|error| in_table(error, feed))?;
        let served = checkpoint
            .as_ref()
            .and_then(|checkpoint| checkpoint.served(&feed.id));
        let (Fit::Ready(layout), Some((track, state))) = (fit, served) else {
            return Ok(Reading {
                checkpoint,
                content: None,
            });
        };
        let (undone, block) = (
            track.position.events.revert_count,
            track.position.blocks.delivered,
        );
        let last = EventId {
            epoch: state.epoch,
            undone,
            block,
            vid: 0,
            cause: Cause::Block,
        };

        let text = |index: &usize| {
            let name = ident(&layout.slots.get(*index)?.column.name);
            Some(format!("toValidUTF8(ifNull(toString(t.{name}), ''))"))
        };
        let select = format!(
            "SELECT {} AS key, {} AS fingerprint, arrayStringConcat([{}], ':') AS label, {} AS block_range \
             FROM (SELECT * FROM {}",
            hash_sql(&layout, scope, true),
            hash_sql(&layout, scope, false),
            Vec::from_iter(feed.shape.key.iter().filter_map(text)).join(", "),
            scope
                .range_column
                .as_ref()
                .and_then(text)
                .unwrap_or_else(|| "''".into()),
            layout.table,
        );
        let (own, version) = (belongs_to(&feed.id), &layout.version);
        // The second query comes later, so it finds every change that the first may have seen.
        let queries = [
            (RowStatus::Ours, format!("{select} FINAL WHERE {own}) AS t")),
            (
                RowStatus::Unknown,
                format!(
                    "{select} WHERE {own} AND {version} > toUInt128('{}')) AS t",
                    last.version()
                ),
            ),
        ];
        let mut rows = Rows::default();
        for (rank, (status, sql)) in (0..).zip(queries) {
            let read = self.server.for_each(&sql, |stored: Stored| {
                rows.push(&RowSummary {
                    key: stored.key.into(),
                    rank,
                    label: stored.label,
                    fingerprint: stored.fingerprint.into(),
                    block_range: scope.range_column.map(|_| stored.block_range),
                    chain: None,
                    status,
                })
            });
            read.await?;
        }
        self.feeds
            .insert(feed.id.clone(), (feed.clone(), layout.into()));
        Ok(Reading {
            checkpoint,
            content: Some(rows),
        })
    }

    async fn expect(&mut self, scope: &Scope, changes: Vec<Change>) -> Result<Vec<RowSummary>> {
        let (layout, shape) = (self.layout(&scope.feed).await?, &scope.feed.shape);
        let print = |Change { row, id, .. }: &Change| {
            Ok(RowSummary {
                key: hash(&layout, scope, true, row)?,
                rank: id.vid.into(),
                label: row.key_text(shape, &shape.key)?,
                fingerprint: hash(&layout, scope, false, row)?,
                ..RowSummary::default()
            })
        };
        changes.iter().map(print).collect()
    }
}
