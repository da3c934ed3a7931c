//! Finds changes to a tapped table that leave no sign in the WAL, even ones that were undone.
//!
//! Postgres writes a new version of a catalog row for each change, with a new `xmin`. A signature
//! holds those of the rows that matter, and is stored in the source, so that a change made while
//! graphtap was stopped is found too.

use std::collections::BTreeMap;

use serde::Deserialize;

/// A signature as JSON, over `requirements::TABLES`. An `ALTER PUBLICATION` takes effect in the WAL
/// a moment before it is visible, but shows in `xmax` by then.
pub const SIGNATURE: &str = "jsonb_build_object(
    'publication', concat_ws(' ', p.oid, p.xmin, p.xmax),
    'oid', c.oid::int8,
    'file', c.relfilenode::int8,
    'row_type', (select xmin::text from pg_type where oid = c.reltype),
    'columns', (select coalesce(jsonb_object_agg(attname, jsonb_build_object(
                         'number', attnum, 'type', atttypid::int8, 'version', xmin::text)), '{}')
                  from pg_attribute
                 where attrelid = c.oid and attnum > 0 and not attisdropped
                   and t.schema_name <> 'subgraphs'))::text";

/// graph-node's upgrades alter its metadata tables, so their columns are left out.
#[derive(Debug, Clone, PartialEq, Deserialize)]
pub struct Signature {
    publication: String,
    oid: u32,
    /// New whenever the table is rewritten or truncated.
    file: u32,
    /// Its version, which is new with each change of the table's name, schema or owner.
    row_type: String,
    columns: BTreeMap<String, Column>,
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
struct Column {
    number: i16,
    r#type: u32,
    version: String,
}

impl Signature {
    /// Whether the WAL may have lacked changes to the table since `earlier`. Another OID alone is a
    /// swap, which the membership judges.
    pub fn may_have_gap_since(&self, earlier: &Self) -> bool {
        self.publication != earlier.publication
            || self.oid == earlier.oid && self.row_type != earlier.row_type
    }

    /// Whether stored values may have changed since `earlier`, with no WAL to say so.
    pub fn is_rewritten_since(&self, earlier: &Self) -> bool {
        earlier.columns.iter().any(|(name, before)| {
            let Some(now) = self.columns.get(name) else {
                return true;
            };
            // `ALTER COLUMN TYPE … USING` changes both. Alone, they are `VACUUM FULL` and
            // `SET STATISTICS`.
            let converted = self.file != earlier.file && now.version != before.version;
            now.r#type != before.r#type
                || self.oid == earlier.oid && (now.number != before.number || converted)
        })
    }
}
