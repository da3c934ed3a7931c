//! The tables that hold a load's rows until they are merged.

use super::ddl;
use super::guard::{Guard, Part};
use super::request::{Param, Request};
use super::rows::{numbered_columns, staging_table};
use super::session::Session;
use crate::database::literal;
use crate::model::Result;
use crate::sink::Feed;
use crate::sink::protocol::table::place;

const PART: &str = "
    select json_build_object('oid', oid::int8, 'name', $1, 'file', relfilenode::int8)::text
    from pg_class where oid = to_regclass($1)";

/// Watches each feed's table, which with `create` is new, and returns its file.
pub async fn open(
    session: &mut Session,
    guard: &mut Guard,
    feeds: &[&Feed],
    create: bool,
) -> Result<Vec<Option<u64>>> {
    let names = Vec::from_iter(feeds.iter().map(|feed| staging_table(&feed.id)));
    let names = Vec::from_iter(names.iter().map(String::as_str));
    if create {
        for (feed, name) in feeds.iter().zip(&names) {
            let columns = numbered_columns(feed);
            let sql = format!("create table {name} ({columns} collate \"C\", vid bigint)");
            session.at(place(feed)).run(sql).await?;
        }
        session.revoke_defaults(&names, "").await?;
    }
    let requests = names
        .iter()
        .map(|name| Request::reused(PART, [Param::text(name)]));
    let mut files = Vec::new();
    for (name, reply) in names
        .iter()
        .zip(session.read_each(requests.collect()).await?)
    {
        let part: Option<Part> = session.parse(&reply)?;
        files.push(part.as_ref().and_then(|part| part.file).map(u64::from));
        guard.set(name, part.map(|part| vec![part]));
    }
    Ok(files)
}

/// Gives the feed's table its key, unless it has it.
pub async fn add_key(session: &mut Session, feed: &Feed) -> Result<()> {
    let (name, key) = (staging_table(&feed.id), format!("c{}", feed.shape.gid()));
    let keyed = format!(
        "select from pg_index where indrelid = {}::regclass",
        literal(&name)
    );
    match session.exists(&keyed).await? {
        true => Ok(()),
        false => ddl::add_key(session, feed, &name, &key, "vid").await,
    }
}
