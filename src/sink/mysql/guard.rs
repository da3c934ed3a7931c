//! Makes a commit fail if a table is no longer as it was described.
//!
//! Every commit checks every table's id, which covers all that takes rows away. Its other facts can
//! spoil only rows that are written afterwards, so they are checked by the commits that write to it,
//! which by then hold a lock that shuts changes out, and by the probe.

use std::collections::{BTreeMap, BTreeSet};

use super::catalog::{self, Details, Facts, Ids};
use super::session::Session;
use super::sql::Name;
use crate::model::Result;
use crate::sink::protocol::table::errors::changed;

/// Reading a table's facts takes the server some milliseconds.
const TABLES_PER_PROBE: usize = 8;

#[derive(Default)]
pub struct Guard {
    tables: BTreeMap<Name, (Ids, Facts)>,
    written: BTreeSet<Name>,
}

impl Guard {
    pub fn watch(&mut self, table: &Details) -> Result<()> {
        let now = (table.ids.clone(), table.facts.clone());
        let known = self
            .tables
            .entry(table.name.clone())
            .or_insert_with(|| now.clone());
        (*known == now)
            .then_some(())
            .ok_or_else(|| changed(&table.name.quoted()))
    }

    pub fn forget(&mut self, name: &Name) {
        self.tables.remove(name);
    }

    pub fn note_write(&mut self, name: &Name) {
        self.written.insert(name.clone());
    }

    pub async fn check(&mut self, session: &mut Session, probe: bool) -> Result<()> {
        let mut examined = Vec::from_iter(
            self.tables
                .keys()
                .filter(|name| self.written.contains(name)),
        );
        if probe {
            examined = fastrand::choose_multiple(self.tables.keys(), TABLES_PER_PROBE);
        }
        let (first, rest) = examined.split_at(examined.len().min(TABLES_PER_PROBE));
        let all = Vec::from_iter(self.tables.keys());
        let (mut facts, ids) = catalog::look(session, first, &all).await?;
        for names in rest.chunks(TABLES_PER_PROBE) {
            facts.extend(catalog::look(session, names, &[]).await?.0);
        }
        let altered = examined.into_iter().zip(facts);
        let altered = altered.filter(|(name, facts)| self.tables[*name].1 != *facts);
        let emptied = all.into_iter().zip(ids);
        let emptied = emptied.filter(|(name, ids)| self.tables[*name].0 != *ids);
        if let Some(name) = altered.map(|it| it.0).chain(emptied.map(|it| it.0)).next() {
            return Err(changed(&name.quoted()));
        }
        if !probe {
            self.written.clear();
        }
        Ok(())
    }
}
