//! A feed together with its table: which key its writes go by, and which rows and columns are its.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::description::{Dialect, Overrides, SqlType, Table, TableColumn};
use super::registration::{Baseline, LoadPath, Registration};
use crate::model::{CHAIN_COLUMN, Column, Error, FeedId, GID_COLUMN, Result, Shape, printable};
use crate::sink::Feed;

pub struct Target<D> {
    pub feed: Arc<Feed>,
    pub pipeline: String,
    pub overrides: Overrides,
    pub table: Table<D>,
}

/// Some of a table's rows, told apart by `_gs_gid`.
#[derive(Debug, Clone, Copy)]
pub enum RowSet<'a> {
    All,
    Nothing,
    WrittenBy(&'a FeedId),
    /// Those that any pipeline wrote.
    Mirrored,
    /// Those that none did.
    Foreign,
}

/// The feed's table, for errors.
pub fn place(feed: &Feed) -> String {
    format!("table `{}`", printable(&feed.target))
}

pub fn place_of_all(feeds: &[&Feed]) -> String {
    match feeds {
        [only] => place(only),
        _ => "the tables".into(),
    }
}

pub fn names(shape: &Shape, indexes: &[usize]) -> Vec<String> {
    let columns = indexes.iter().filter_map(|&n| shape.columns.get(n));
    columns.map(|column| column.name.clone()).collect()
}

impl<D: Dialect> Target<D> {
    pub fn registration(&self) -> Option<&Registration> {
        let mut all = self.table.registrations.iter();
        all.find(|registration| registration.feed == self.feed.id)
    }

    /// The registration of a feed that has been prepared.
    pub fn registered(&self) -> Result<&Registration> {
        let lost = || Error::transient("its registration has been removed");
        self.registration()
            .ok_or_else(|| lost().at(place(&self.feed)))
    }

    pub fn load_path(&self) -> Option<LoadPath> {
        Some(self.registration()?.load.as_ref()?.path)
    }

    /// The end of its load must add or retype columns.
    pub fn needs_columns(&self) -> bool {
        self.missing().next().is_some() || self.mistyped().next().is_some()
    }

    /// The end of its load must give it another key.
    pub fn needs_key(&self) -> bool {
        self.key().is_none() && !self.shared()
    }

    /// A restored table has new ids and files, so an earlier baseline says nothing about it.
    pub fn baseline(&self) -> Option<&Baseline> {
        let baseline = self.registration()?.baseline.as_ref();
        baseline.filter(|baseline| baseline.table == self.table.id)
    }

    pub fn other_pipeline(&self) -> Option<&str> {
        let mut pipelines = self.table.registrations.iter().map(|r| &*r.pipeline);
        pipelines.find(|pipeline| *pipeline != self.pipeline)
    }

    pub fn shared(&self) -> bool {
        self.feed.shared || self.other_pipeline().is_some()
    }

    /// The key that graphtap would give the table.
    pub fn wanted_key(&self) -> Vec<String> {
        let shape = &self.feed.shape;
        names(shape, &shape.key_when(self.shared()))
    }

    /// The key of the table's that the feed's writes can go by.
    pub fn key(&self) -> Option<&[String]> {
        let shape = &self.feed.shape;
        let widened = names(shape, &shape.key_when(true));
        let usable = [self.wanted_key(), widened, vec![GID_COLUMN.into()]];
        let mut keys = self.table.keys.iter();
        let key = keys.find(|key| usable.iter().any(|columns| key.is(columns)))?;
        (self.table.has_gid() || !self.shared()).then_some(&key.columns)
    }

    pub fn key_has_gid(&self) -> bool {
        self.key()
            .is_some_and(|key| key.iter().any(|name| name == GID_COLUMN))
    }

    /// No other feed can have rows in the table.
    pub fn exclusive(&self) -> bool {
        !self.table.has_gid() || self.feed.shape.widens && !self.key_has_gid()
    }

    /// Another feed may write the same keys.
    pub fn contested(&self) -> bool {
        !self.exclusive() && !self.key_has_gid()
    }

    /// Some feed that the table has now may write the same keys. The rows that lose their key to
    /// another must then be kept aside, to take it back when that one leaves.
    pub fn overlaps(&self) -> bool {
        let feed = &self.feed;
        let others = self.table.registrations.iter();
        let mut others = others.filter(|other| other.pipeline != self.pipeline);
        let is_rival =
            |other: &Registration| !feed.keyed_by_chain || other.network == feed.deployment.network;
        self.contested() && (feed.keys_overlap || others.any(is_rival))
    }

    /// The key that lets this feed join the others in a table that graphtap made. Feeds that
    /// disagree on their keys have only `_gs_gid` in common.
    pub fn shared_key(&self) -> Option<Vec<String>> {
        let (wanted, shape) = (self.wanted_key(), &self.feed.shape);
        let present = wanted.iter().all(|name| self.table.column(name).is_some());
        let narrow = names(shape, &shape.key);
        let agrees = self.table.primary_key().is_none_or(|key| key.is(&narrow));
        match (present && agrees, shape.widens) {
            (true, _) => Some(wanted),
            (false, true) => Some(vec![GID_COLUMN.into()]),
            (false, false) => None,
        }
    }

    /// The rows that a load reconciles. With one feed, those of a feed that it replaces, or whose
    /// registration was lost, are among them.
    pub fn own_rows(&self) -> RowSet<'_> {
        match (self.table.has_gid(), self.exclusive()) {
            (true, true) => RowSet::Mirrored,
            (true, false) => RowSet::WrittenBy(&self.feed.id),
            (false, _) if self.table.registrations.is_empty() => RowSet::Nothing,
            (false, _) => RowSet::All,
        }
    }

    /// Without `_gs_gid` there is no telling, so the rows are all its feed's if it has one.
    pub fn foreign_rows(&self) -> RowSet<'_> {
        match (self.table.has_gid(), self.table.registrations.is_empty()) {
            (true, _) => RowSet::Foreign,
            (false, true) => RowSet::All,
            (false, false) => RowSet::Nothing,
        }
    }

    /// The foreign rows that no load is about to adopt.
    pub fn stray_rows(&self) -> RowSet<'_> {
        match self.table.registrations.iter().any(|feed| feed.adopting) {
            true => RowSet::Nothing,
            false => self.foreign_rows(),
        }
    }

    /// The columns by which a foreign row is matched when it is adopted. Where the table's key has
    /// `_gs_gid`, which that row lacks, it must be on the feed's chain too.
    pub fn adoption_key(&self) -> Vec<String> {
        let shape = &self.feed.shape;
        if !self.key_has_gid() {
            return self.key().unwrap_or_default().to_vec();
        }
        let mut key = names(shape, &shape.key);
        key.retain(|name| name != GID_COLUMN);
        let own = if self.feed.history { "vid" } else { "id" };
        key.extend(key.is_empty().then(|| own.to_owned()));
        key.retain(|name| shape.position(name).is_some() && self.table.column(name).is_some());
        key
    }

    /// Whether a foreign row is matched by its `_gs_chain` too.
    pub fn adopts_by_chain(&self) -> bool {
        self.key_has_gid() && self.table.column(CHAIN_COLUMN).is_some()
    }

    /// Those of these columns that the table has and that can be set, quoted.
    pub fn writable(&self, names: &[String]) -> Vec<String> {
        let can_be_set = |name: &&String| self.table.column(name).is_some_and(|c| !c.generated);
        names
            .iter()
            .filter(can_be_set)
            .map(|name| D::quote(name))
            .collect()
    }

    /// The networks whose foreign rows another feed may yet adopt. `adopting` has those of this run.
    pub fn networks_of_other_adopters<'a>(
        &'a self,
        adopting: &'a BTreeSet<String>,
    ) -> impl Iterator<Item = &'a String> {
        let others = self.table.registrations.iter();
        let waiting = others.filter(|other| other.adopting && other.feed != self.feed.id);
        let is_other = |network: &&String| **network != self.feed.deployment.network;
        (waiting.map(|other| &other.network)).chain(adopting.iter().filter(is_other))
    }

    /// The type of a column that graphtap creates.
    pub fn wanted_type(&self, column: &Column) -> SqlType {
        let overridden = self.overrides.get(&column.name).cloned();
        overridden.unwrap_or_else(|| D::natural(column.ty))
    }

    /// The feed's columns that the table has, each with its index in the feed.
    pub fn stored(&self) -> impl Iterator<Item = (usize, &Column, &TableColumn)> {
        let columns = self.feed.shape.columns.iter().enumerate();
        columns.filter_map(|(n, column)| Some((n, column, self.table.column(&column.name)?)))
    }

    /// The feed's columns that the table lacks and needs. A user's table may lack ours.
    pub fn missing(&self) -> impl Iterator<Item = &Column> {
        self.feed.shape.columns.iter().filter(|column| {
            self.table.column(&column.name).is_none()
                && (self.table.created() || !column.name.starts_with("_gs_"))
        })
    }

    /// The columns whose type in the table is not right for the feed.
    pub fn mistyped(&self) -> impl Iterator<Item = (&Column, &TableColumn)> {
        self.stored().filter_map(|(_, column, stored)| {
            let fits = match self.overrides.get(&column.name) {
                Some(ty) => ty.full == stored.ty.full,
                None => !stored.limited && D::holds(&stored.ty.base, &D::natural(column.ty).base),
            };
            (!fits).then_some((column, stored))
        })
    }
}
