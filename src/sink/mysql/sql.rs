//! Spells names, text and conditions. A table's rows are called `t`, and a staging table's `s`.

use super::options::options;
use crate::model::{FeedId, GID_COLUMN, Result};
use crate::sink::protocol::table::{RowSet, names};
use crate::sink::{Feed, Keep};

pub fn ident(name: &str) -> String {
    format!("`{}`", name.replace('`', "``"))
}

/// For a session in utf8mb4, without `NO_BACKSLASH_ESCAPES`.
pub fn write_literal(mut text: &str, out: &mut String) {
    out.push('\'');
    while let Some(at) = text.bytes().position(|byte| matches!(byte, b'\'' | b'\\')) {
        out.push_str(&text[..=at]);
        out.push_str(&text[at..=at]);
        text = &text[at + 1..];
    }
    out.push_str(text);
    out.push('\'');
}

pub fn literal(text: &str) -> String {
    let mut out = String::new();
    write_literal(text, &mut out);
    out
}

pub fn list(parts: impl IntoIterator<Item = String>) -> String {
    Vec::from_iter(parts).join(", ")
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Name {
    pub schema: String,
    pub table: String,
}

impl Name {
    pub fn of(feed: &Feed) -> Result<Self> {
        options(feed).map(|options| Self {
            schema: options.schema.clone(),
            table: options.table.clone(),
        })
    }

    pub fn quoted(&self) -> String {
        format!("{}.{}", ident(&self.schema), ident(&self.table))
    }
}

/// It is in the secret's database, and has the feed's columns as `c0`, `c1` and so on.
pub fn staging_table(feed: &FeedId) -> String {
    format!("graphtap_load_{feed}")
}

/// Holds where `t` is among these rows, and is never NULL.
pub fn among(rows: RowSet<'_>) -> String {
    let mirrored = format!("(t.{GID_COLUMN} REGEXP '{}')", FeedId::gid_pattern());
    match rows {
        RowSet::All => "TRUE".into(),
        RowSet::Nothing => "FALSE".into(),
        RowSet::WrittenBy(feed) => {
            let prefix = literal(&format!("{feed}-%"));
            format!("(t.{GID_COLUMN} IS NOT NULL AND t.{GID_COLUMN} LIKE {prefix})")
        }
        RowSet::Mirrored => format!("({mirrored} IS TRUE)"),
        RowSet::Foreign => format!("({mirrored} IS NOT TRUE)"),
    }
}

/// Holds where `t` outlives a load.
pub fn kept(feed: &Feed, keep: Keep) -> String {
    match keep {
        Keep::Nothing => "FALSE".into(),
        Keep::Everything => "TRUE".into(),
        Keep::ClosedBy { column, block } => {
            let range = ident(&names(&feed.shape, &[column]).concat());
            let end = format!("NULLIF(REGEXP_SUBSTR(t.{range}, '[0-9]+(?=[)]$)'), '')");
            format!("((CAST({end} AS SIGNED) <= {block}) IS TRUE)")
        }
    }
}

/// Equal only for the same values, whatever their collations and lengths.
pub fn digest_of(values: impl IntoIterator<Item = String>) -> String {
    let hex = |value| format!(", HEX(CAST({value} AS BINARY))");
    format!(
        "SHA2(CONCAT_WS(',', ''{}), 256)",
        String::from_iter(values.into_iter().map(hex))
    )
}
