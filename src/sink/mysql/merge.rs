//! The statements that make a feed's rows equal to its staging table. The server leaves a row
//! untouched if an upsert changes nothing in it.

use std::collections::BTreeSet;

use super::catalog::Target;
use super::sql::{among, digest_of, ident, kept, list, literal, staging_table};
use crate::model::{CHAIN_COLUMN, GID_COLUMN, Result};
use crate::sink::Keep;
use crate::sink::protocol::table::RowSet;

/// `adopting` has the networks whose foreign rows are some feed's to adopt.
pub fn statements(
    target: &Target,
    keep: Keep,
    dropped: &[String],
    adopting: &BTreeSet<String>,
) -> Result<Vec<String>> {
    let (feed, table, mut statements) = (&target.feed, &target.table.name, Vec::new());
    let (staging, gid) = (staging_table(&feed.id), feed.shape.gid());
    let (own, kept) = (among(target.own_rows()), kept(feed, keep));
    let adopts = target.registered()?.adopting;

    let nulls = list(
        target
            .writable(dropped)
            .iter()
            .map(|name| format!("t.{name} = NULL")),
    );
    if !nulls.is_empty() {
        statements.push(format!("UPDATE {table} t SET {nulls} WHERE {own}"));
    }
    if adopts && target.key_has_gid() && !target.adoption_key().is_empty() {
        statements.push(claim_matches(target, &staging));
    }
    let columns = || {
        target
            .stored()
            .map(|(n, column, _)| (n, ident(&column.name)))
    };
    statements.push(format!(
        "INSERT INTO {table} ({}) SELECT {} FROM {staging} s ON DUPLICATE KEY UPDATE {}",
        list(columns().map(|(_, name)| name)),
        list(columns().map(|(n, _)| format!("s.c{n}"))),
        list(columns().map(|(n, name)| format!("{table}.{name} = s.c{n}"))),
    ));
    statements.push(format!(
        "DELETE t FROM {table} t WHERE {own} AND NOT {kept} AND NOT EXISTS (
             SELECT 1 FROM {staging} s WHERE s.c{gid} = CONVERT(t.{GID_COLUMN} USING ascii) COLLATE ascii_bin)"
    ));
    if adopts {
        let theirs = target.networks_of_other_adopters(adopting);
        let theirs =
            theirs.map(|network| format!(" AND ({}) IS NOT TRUE", on_chain(target, network)));
        let unclaimed = format!("{}{}", among(RowSet::Foreign), String::from_iter(theirs));
        // History that the source has pruned matches nothing, and becomes this feed's as it is.
        statements.push(format!(
            "UPDATE {table} t SET t.{GID_COLUMN} = CONCAT({}, LEFT(SHA2(UUID(), 256), 32)) WHERE {unclaimed} AND {kept} AND {}",
            literal(&format!("{}-", feed.id)),
            on_chain(target, &feed.deployment.network),
        ));
        statements.push(format!("DELETE t FROM {table} t WHERE {unclaimed}"));
    }
    Ok(statements)
}

fn on_chain(target: &Target, network: &str) -> String {
    match target.table.column(CHAIN_COLUMN) {
        Some(_) => format!("CAST(t.{CHAIN_COLUMN} AS BINARY) = {}", literal(network)),
        None => "TRUE".into(),
    }
}

/// Gives our `_gs_gid` to one foreign row of each key and chain, so that it is updated in place and
/// keeps its extra columns. Neither side has an index for a join, so the two are grouped together.
fn claim_matches(target: &Target, staging: &str) -> String {
    let (table, shape, key) = (
        &target.table.name,
        &target.feed.shape,
        target.adoption_key(),
    );
    let theirs = digest_of(key.iter().map(|name| format!("t.{}", ident(name))));
    let ours = digest_of(
        key.iter()
            .filter_map(|name| Some(format!("s.c{}", shape.position(name)?))),
    );
    let foreign = format!(
        "{} AND {}",
        among(RowSet::Foreign),
        on_chain(target, &target.feed.deployment.network)
    );
    let gid = format!("s.c{}", shape.gid());
    format!(
        "UPDATE {table} t JOIN (
             SELECT digest, MIN(theirs) AS theirs, MIN(ours) AS ours FROM (
                 SELECT {theirs} AS digest, t.{GID_COLUMN} AS theirs, NULL AS ours FROM {table} t WHERE {foreign}
                 UNION ALL SELECT {ours}, NULL, {gid} FROM {staging} s
                 WHERE NOT EXISTS (SELECT 1 FROM {table} own WHERE own.{GID_COLUMN} = {gid})) sides
             GROUP BY digest) matched ON t.{GID_COLUMN} = matched.theirs AND {theirs} = matched.digest
         SET t.{GID_COLUMN} = matched.ours WHERE matched.ours IS NOT NULL AND {foreign}"
    )
}
