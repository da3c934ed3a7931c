//! Joins and aggregates.

mod examples;
mod faults;
mod lifecycle;
mod oracle;
mod random_sql;
#[cfg(feature = "kafka")]
mod real;
mod sinks;

use crate::support::*;

/// A transform, which goes to a table of its name.
pub struct Transform<'a> {
    pub name: &'a str,
    pub key: &'a str,
    pub sql: &'a str,
}

/// A pipeline whose sources are these entities of the subgraph `demo`, under their own names. The
/// sinks come last, so that more can be appended.
pub fn pipeline(entities: &[&str], transforms: &[Transform<'_>]) -> String {
    let (mut text, mut sinks) = (String::from("sources:\n"), String::from("sinks:\n"));
    for name in entities {
        text += &format!(
            "  {name}: {{type: subgraph_entity, name: {name}, subgraphs: [{{name: demo}}]}}\n"
        );
    }
    text += "transforms:\n";
    for Transform { name, key, sql } in transforms {
        text += &format!(
            "  {name}: {{primary_key: '{key}', sql: {}}}\n",
            serde_json::json!(sql)
        );
        sinks += &format!(
            "  to_{name}: {{type: postgres, from: {name}, schema: public, table: {name}, secret_name: SINK}}\n"
        );
    }
    text + &sinks
}

/// Gives the source a view of each entity's latest state, under the entity's name, so that Postgres
/// can run a transform's own SQL.
pub fn create_views(deployment: &Deployment, entities: &[&str]) {
    for name in entities {
        let table = deployment.table(name);
        let is_mutable = deployment.db.has(&format!(
            "pg_attribute where attrelid = '{table}'::regclass and attname = 'block_range'"
        ));
        let live = if is_mutable {
            "upper_inf(block_range)"
        } else {
            "true"
        };
        deployment.db.run(&format!(
            "drop view if exists {name}; create view {name} as select * from {table} where {live}"
        ));
    }
}

/// Each query's rows as sorted lines that begin with its name, without `_gs_gid`. Numbers are
/// spelled without trailing zeros.
pub fn lines(
    db: &Db,
    queries: impl Iterator<Item = (impl AsRef<str>, impl AsRef<str>)>,
) -> Vec<String> {
    let select = queries.map(|(name, sql)| {
        let (name, sql) = (name.as_ref(), sql.as_ref());
        format!("select '{name} ' || (to_jsonb(q) - '_gs_gid')::text from ({sql}) q")
    });
    let zeros = regex::Regex::new(r"(\.\d*[1-9])0+\b|\.0+\b").unwrap();
    let lines = db.column(&Vec::from_iter(select).join(" union all "));
    let mut lines = Vec::from_iter(
        lines
            .iter()
            .map(|line| zeros.replace_all(line, "$1").into_owned()),
    );
    lines.sort();
    lines
}

/// Checks each table against what Postgres makes of its transform's SQL in `db`.
#[track_caller]
pub fn assert_results(db: &Db, sink: &Db, transforms: &[Transform<'_>]) {
    let expected = lines(db, transforms.iter().map(|it| (it.name, it.sql)));
    let found = lines(
        sink,
        transforms
            .iter()
            .map(|it| (it.name, format!("table {}", it.name))),
    );
    let differs = |a: &'_ [String], b: &'_ [String]| a.iter().find(|it| !b.contains(it)).cloned();
    let line =
        (expected != found).then(|| differs(&expected, &found).or(differs(&found, &expected)));
    let name = line.flatten().unwrap_or_default();
    let culprit = transforms
        .iter()
        .find(|it| name.split(' ').next() == Some(it.name));
    assert_same_rows(
        culprit.map_or("the results", |it| it.sql),
        &expected,
        &found,
    );
}
