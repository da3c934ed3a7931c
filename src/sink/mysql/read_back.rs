//! Reads a table back. Stored and expected rows are both reduced from the server's spelling.

use super::catalog::Target;
use super::session::{Cells, SCAN_TIMEOUT, Session, text};
use super::sql::{among, digest_of, ident, list};
use super::types::Slot;
use crate::compare::fingerprint;
use crate::model::{CHAIN_COLUMN, Change, Result, RowBuilder};
use crate::sink::inspect::{RowStatus, RowSummary, Rows, Scope};

pub struct Reader<'a> {
    target: &'a Target,
    slots: Vec<Slot>,
    /// Whether each slot is compared: the table has it, or should.
    compared: Vec<bool>,
    key: Vec<usize>,
    /// The slots by which a foreign row is adopted.
    adoption_key: Vec<usize>,
}

impl<'a> Reader<'a> {
    pub fn new(target: &'a Target) -> Result<Self> {
        let shape = &target.feed.shape;
        let positions =
            |names: &[String]| Vec::from_iter(names.iter().filter_map(|name| shape.position(name)));
        let compared = shape.columns.iter().map(|column| {
            target.table.column(&column.name).is_some()
                || target.missing().any(|missing| missing == column)
        });
        Ok(Self {
            target,
            slots: Slot::all(&target.feed)?,
            compared: compared.collect(),
            key: positions(target.key().unwrap_or_default()),
            adoption_key: positions(&target.adoption_key()),
        })
    }

    fn column(&self, name: &str) -> String {
        let column = self.target.table.column(name);
        column.map_or("NULL".into(), |_| format!("t.{}", ident(name)))
    }

    /// The slots' columns, and then `more`.
    fn select(&self, more: &str, filter: &str) -> String {
        let columns = list(self.slots.iter().map(|slot| self.column(&slot.column.name)));
        format!(
            "SELECT {columns}, {more} FROM {} t WHERE {filter}",
            self.target.table.name
        )
    }

    fn cell<'c>(&self, cells: &'c Cells, n: usize) -> Option<&'c [u8]> {
        Some(self.slots.get(n)?.unpadded(cells.get(n)?.as_deref()?))
    }

    fn digest(&self, cells: &Cells, slots: impl Iterator<Item = usize>) -> Vec<u8> {
        let mut row = RowBuilder::default();
        slots.for_each(|n| row.push(self.cell(cells, n)));
        fingerprint(row.fields().rest()).into()
    }

    fn summary(&self, scope: &Scope, cells: &Cells) -> RowSummary {
        let spell = |n: usize| {
            let cell = self.cell(cells, n).unwrap_or_default();
            match self.slots.get(n).is_some_and(Slot::is_binary) {
                true => format!("0x{}", hex::encode(cell)),
                false => String::from_utf8_lossy(cell).into(),
            }
        };
        let compared = self.compared.iter().enumerate();
        let compared = compared.filter(|(n, compared)| **compared && !scope.volatile.contains(n));
        RowSummary {
            key: self.digest(cells, self.key.iter().copied()),
            label: Vec::from_iter(scope.feed.shape.key.iter().map(|&n| spell(n))).join(":"),
            fingerprint: self.digest(cells, compared.map(|(n, _)| n)),
            block_range: scope.range_column.map(spell),
            ..RowSummary::default()
        }
    }

    fn cells_of(&self, change: &Change) -> Result<Cells> {
        let cells = self.slots.iter().zip(change.row.fields());
        let cells = cells.map(|(slot, field)| Ok(slot.cell(field)?.map(Vec::from)));
        cells
            .collect::<Result<_>>()
            .map_err(|error| self.target.feed.in_row(error, change))
    }

    pub async fn stored(&self, session: &mut Session, scope: &Scope) -> Result<Rows> {
        let (own, stray) = (
            among(self.target.own_rows()),
            among(self.target.stray_rows()),
        );
        let (sql, mut rows) = (
            self.select(&own, &format!("{own} OR {stray}")),
            Rows::default(),
        );
        let take = |cells: Cells| {
            let is_own = cells.last().is_some_and(|own| text(own) == "1");
            let status = if is_own {
                RowStatus::Ours
            } else {
                RowStatus::Foreign
            };
            rows.push(&RowSummary {
                status,
                ..self.summary(scope, &cells)
            })
        };
        session.for_each(&sql, SCAN_TIMEOUT, take).await?;
        Ok(rows)
    }

    pub fn expected(&self, scope: &Scope, change: &Change) -> Result<RowSummary> {
        let summary = self.summary(scope, &self.cells_of(change)?);
        Ok(RowSummary {
            rank: change.id.vid.into(),
            ..summary
        })
    }

    fn match_key(&self, cells: &Cells, chain: &str) -> Vec<u8> {
        let mut key = self.digest(cells, self.adoption_key.iter().copied());
        key.extend(chain.bytes().filter(|_| self.target.adopts_by_chain()));
        key
    }

    pub fn adoption_key(&self, change: &Change) -> Result<Vec<u8>> {
        Ok(self.match_key(
            &self.cells_of(change)?,
            &self.target.feed.deployment.network,
        ))
    }

    pub async fn foreign(&self, session: &mut Session, scope: &Scope) -> Result<Rows> {
        let (chain, key) = (self.column(CHAIN_COLUMN), self.target.adoption_key());
        let same = key.iter().map(|name| self.column(name));
        let same = digest_of(same.chain(self.target.adopts_by_chain().then(|| chain.clone())));
        // Only the first row of a key is adopted, and none if there is nothing to match by.
        let surplus = format!(
            "NULLIF(ROW_NUMBER() OVER (PARTITION BY {same}), {})",
            i32::from(!key.is_empty())
        );
        let sql = self.select(
            &format!("{chain}, {surplus}"),
            &among(self.target.foreign_rows()),
        );
        let mut rows = Rows::default();
        let take = |mut cells: Cells| {
            let (surplus, chain) = (cells.pop().flatten(), cells.pop().flatten());
            let chain = chain.is_some().then(|| text(&chain));
            let mut key = self.match_key(&cells, chain.as_deref().unwrap_or_default());
            key.extend(
                surplus
                    .iter()
                    .flat_map(|number| [b"#", &number[..]].concat()),
            );
            rows.push(&RowSummary {
                key,
                chain,
                status: RowStatus::Foreign,
                ..self.summary(scope, &cells)
            })
        };
        session.for_each(&sql, SCAN_TIMEOUT, take).await?;
        Ok(rows)
    }
}
