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
        for names in examined.chunks(TABLES_PER_PROBE) {
            for (name, facts) in names.iter().zip(catalog::facts(session, names).await?) {
                if self.tables.get(name).is_some_and(|known| known.1 != facts) {
                    return Err(changed(&name.quoted()));
                }
            }
        }
        let ids = catalog::ids(session, &Vec::from_iter(self.tables.keys())).await?;
        if let Some(((name, _), _)) = self
            .tables
            .iter()
            .zip(ids)
            .find(|((_, known), ids)| known.0 != *ids)
        {
            return Err(changed(&name.quoted()));
        }
        if !probe {
            self.written.clear();
        }
        Ok(())
    }
}
