//! The statements that create and alter the feeds' tables.

use super::catalog::{Details, KEY_INDEX, MARK, Target, gid_type};
use super::session::Session;
use super::sql::{Name, ident, list, literal, staging_table};
use super::types::{Slot, arguments};
use crate::model::{Error, GID_COLUMN, Result, printable};
use crate::sink::Feed;
use crate::sink::protocol::table::Dialect;

const MAX_NAME: usize = 64;
/// Of a column in an index, of whose 3,072 bytes a character may take four.
const MAX_PREFIX: usize = 150;
const MAX_INDEXED: usize = 4;

/// InnoDB's spelling of a table's name is known only for ASCII.
pub fn check_names(feed: &Feed) -> Result<()> {
    let Name { schema, table } = Name::of(feed)?;
    let illegal = |name: &&String| {
        let is_odd = |c: char| c == '\0' || c > '\u{ffff}';
        name.is_empty()
            || name.chars().count() > MAX_NAME
            || name.ends_with(' ')
            || name.contains(is_odd)
    };
    let place = [&schema, &table]
        .into_iter()
        .find(|name| illegal(name) || !name.is_ascii());
    let columns = feed.shape.columns.iter().map(|column| &column.name);
    match place.or(columns.clone().find(illegal)) {
        Some(name) => Err(Error::definite(format!(
            "graphtap cannot use the name `{}` in MySQL",
            printable(name)
        ))
        .remedy(format!("use a name of 1 to {MAX_NAME} ASCII characters"))),
        None => Ok(()),
    }
}

pub fn table_options(session: &Session) -> String {
    format!(
        "ENGINE = InnoDB ROW_FORMAT = DYNAMIC COLLATE = {}",
        session.exact_collation()
    )
}

/// The primary key is `_gs_gid`, since an id may be longer than any key. This finds rows by id.
fn key_index(feed: &Feed, slots: &[Slot]) -> String {
    let part = |slot: &Slot| {
        let length = arguments(&slot.ty).and_then(|numbers| numbers.first().copied());
        let is_long = match &*slot.ty.base {
            "varchar" | "varbinary" => length > Some(MAX_PREFIX),
            base => {
                (base.ends_with("text") || base.ends_with("blob")) && slot.column.name != GID_COLUMN
            }
        };
        let prefix = is_long.then(|| format!("({MAX_PREFIX})"));
        format!("{}{}", ident(&slot.column.name), prefix.unwrap_or_default())
    };
    let key = feed.shape.key.iter().filter_map(|&n| slots.get(n));
    format!(
        "INDEX {KEY_INDEX} ({})",
        list(key.take(MAX_INDEXED).map(part))
    )
}

pub fn create(session: &Session, feed: &Feed) -> Result<String> {
    let slots = Slot::all(feed)?;
    Ok(format!(
        "CREATE TABLE {} ({}, PRIMARY KEY ({GID_COLUMN}), {}) {} COMMENT {}",
        Name::of(feed)?.quoted(),
        list(
            slots
                .iter()
                .map(|slot| Details::definition(&slot.column, &slot.ty))
        ),
        key_index(feed, &slots),
        table_options(session),
        literal(MARK),
    ))
}

pub fn create_staging(session: &Session, feed: &Feed) -> Result<String> {
    let (slots, gid) = (Slot::all(feed)?, feed.shape.gid());
    let columns = slots.iter().take(gid).enumerate();
    Ok(format!(
        "CREATE TABLE {} ({}c{gid} {} PRIMARY KEY) {}",
        staging_table(&feed.id),
        String::from_iter(columns.map(|(n, slot)| format!("c{n} {}, ", slot.ty.full))),
        gid_type(),
        table_options(session),
    ))
}

pub fn alter_columns(target: &Target) -> Result<String> {
    let added = target.missing().map(|column| {
        format!(
            "ADD COLUMN {}",
            Details::definition(column, &target.wanted_type(column))
        )
    });
    let retyped = target
        .mistyped()
        .map(|(column, _)| Details::retype(column, &target.wanted_type(column)));
    let mut changes = Vec::from_iter(added.chain(retyped));
    // An indexed column may now need a prefix.
    if let Some(index) = target.table.details.indexes().get(KEY_INDEX)
        && target
            .mistyped()
            .any(|(column, _)| index.columns.contains(&&column.name))
    {
        let index = key_index(&target.feed, &Slot::all(&target.feed)?);
        changes.push(format!("DROP INDEX {KEY_INDEX}, ADD {index}"));
    }
    Ok(format!(
        "ALTER TABLE {} {}",
        target.table.name,
        list(changes)
    ))
}
