//! Makes a commit fail if a table is no longer as it was described.
//!
//! Every commit checks the name and the files of every table, which are look-ups in the server's
//! cache. That covers all that takes rows away or rewrites them: `DROP`, `RENAME`, `TRUNCATE`, a
//! change of type. Anything else, such as a new trigger or policy, can spoil only rows that are
//! written afterwards. So a table's signature is checked only by the commits that write to it, which
//! by then hold a lock that shuts such changes out, and by the probe.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, LazyLock};

use serde::{Deserialize, Serialize};

use super::request::{Param, Request, requirement};
use super::session::Session;
use crate::model::Result;
use crate::sink::protocol::table::errors::changed;

/// Holds for the policies that bind this role.
pub const BINDS_ROLE: &str = "exists (select from unnest(polroles) r where case r when 0 then true else pg_has_role(r, 'usage') end)";

/// TimescaleDB keeps a hypertable's rows in children that it makes as they are written.
pub const IS_CHILD: &str = r"inhrelid::regclass::text not like '\_timescaledb%'";

/// Changes with any catalog row that the checks of the relation `part.oid` read. Foreign keys show
/// through their triggers. `VACUUM` and `ANALYZE` do not change it.
pub static SIGNATURE: LazyLock<String> = LazyLock::new(|| {
    format!(
        "(select concat(row_security_active(part.oid), sum(xmin::text::int8)) from (
            select xmin from pg_attribute where attrelid = part.oid and attnum > 0 union all
            select xmin from pg_index where indrelid = part.oid and (indisunique or indisexclusion) union all
            select xmin from pg_trigger where tgrelid = part.oid union all
            select xmin from pg_rewrite where ev_class = part.oid union all
            select xmin from pg_policy where polrelid = part.oid and {BINDS_ROLE} union all
            select xmin from pg_inherits where inhparent = part.oid and {IS_CHILD}) catalog)"
    )
});

const PARTS: &str = "json_to_recordset($1) part (oid oid, name text, file oid, signature text)";

static CHECK: LazyLock<Arc<str>> = LazyLock::new(|| {
    let changed = format!(
        "pg_relation_filenode(oid) is distinct from file
         or name is not null and to_regclass(name)::oid is distinct from oid
         or case when signature is not null then signature <> {} end",
        *SIGNATURE
    );
    requirement(&format!("not exists (select from {PARTS} where {changed})")).into()
});

/// A table, or one of its partitions.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Part {
    pub oid: u32,
    /// Quoted. A partition may go by any name.
    pub name: Option<String>,
    /// A partitioned table has none.
    pub file: Option<u32>,
    pub signature: Option<String>,
}

#[derive(Default)]
pub struct Guard {
    /// By quoted name.
    tables: HashMap<String, Vec<Part>>,
    /// Those that the open transaction has written to.
    written: HashSet<String>,
    /// What a rollback restores, the oldest first.
    earlier: Vec<(String, Option<Vec<Part>>)>,
}

impl Guard {
    pub fn watch(&mut self, table: &str, parts: &[Part]) -> Result<()> {
        match self.tables.get(table) {
            Some(known) if known != parts => return Err(changed(table)),
            Some(_) => {}
            None => self.set(table, Some(parts.to_vec())),
        }
        Ok(())
    }

    pub fn set(&mut self, table: &str, parts: Option<Vec<Part>>) {
        let earlier = match parts {
            Some(parts) => self.tables.insert(table.into(), parts),
            None => self.tables.remove(table),
        };
        self.earlier.push((table.into(), earlier));
    }

    /// Makes `other` watch the table too, or with `gives_up` in place of this one. No rollback undoes it.
    pub fn pass_to(&mut self, other: &mut Self, table: &str, gives_up: bool) {
        let parts = match gives_up {
            true => self.tables.remove(table),
            false => self.tables.get(table).cloned(),
        };
        other
            .tables
            .extend(parts.map(|parts| (table.into(), parts)));
    }

    /// Takes on the tables that only `other` watches.
    pub fn take_from(&mut self, other: Self) {
        for (table, parts) in other.tables {
            self.tables.entry(table).or_insert(parts);
        }
    }

    pub fn note_write(&mut self, table: &str) {
        if !self.written.contains(table) {
            self.written.insert(table.into());
        }
    }

    pub fn end_transaction(&mut self, committed: bool) {
        self.written.clear();
        for (table, parts) in self.earlier.drain(..).rev().filter(|_| !committed) {
            match parts {
                Some(parts) => self.tables.insert(table, parts),
                None => self.tables.remove(&table),
            };
        }
    }

    pub fn check(&self, all_signatures: bool) -> Request {
        self.check_some(self.tables.iter(), all_signatures)
    }

    fn check_some<'a>(
        &self,
        tables: impl Iterator<Item = (&'a String, &'a Vec<Part>)>,
        all_signatures: bool,
    ) -> Request {
        let parts = tables.flat_map(|(table, parts)| {
            let signed = all_signatures || self.written.contains(table);
            parts.iter().map(move |part| Part {
                signature: part.signature.clone().filter(|_| signed),
                ..part.clone()
            })
        });
        let parts = Param::json(&Vec::from_iter(parts));
        Request::reused(CHECK.clone(), [parts]).or(changed("a table"))
    }

    /// Locks tables that graphtap is about to alter, and makes sure that no one else has.
    pub async fn lock(&mut self, session: &mut Session, tables: &[&str]) -> Result<()> {
        for table in tables
            .iter()
            .filter(|name| self.tables.contains_key(**name))
        {
            // Readers would queue behind a wait for the lock, as for a long report or a dump.
            let lock = format!(
                "set local lock_timeout = '1s'; lock table {table}; set local lock_timeout = 0"
            );
            session.run(lock).await?;
        }
        tables.iter().for_each(|table| self.note_write(table));
        let locked = tables.iter().filter_map(|t| self.tables.get_key_value(*t));
        session.queue(self.check_some(locked, true)).await
    }

    /// Accepts the locked tables as they now are.
    pub async fn renew(&mut self, session: &mut Session, tables: &[&str]) -> Result<()> {
        let sql = format!(
            "select json_agg(now order by now.oid)::text from (
                 select oid::int8, name, pg_relation_filenode(oid)::int8 as file, {} as signature
                 from {PARTS}) now",
            *SIGNATURE
        );
        for table in tables {
            if let Some(parts) = self.tables.get(*table) {
                let request = Request::reused(&*sql, [Param::json(parts)]);
                self.set(table, session.json([request]).await?);
            }
        }
        Ok(())
    }
}
