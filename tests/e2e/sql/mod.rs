//! SQL transforms and filters. Some tests run the binary, and the others call the library.

mod changes;
mod errors;
mod goldsky;
mod json;
mod keys;
mod oracle;
mod unnest;
mod values;

use graphtap::model::{Column, Error, Result, Row, RowBuilder, Scalar, Type, Value};
use graphtap::pipeline::{Entities, Plan, SourcePlan, SubgraphRef, TransformPlan};
use graphtap::transform::dataflow::{Wanted, build};
use graphtap::transform::{Compiled, CompiledStream, Compiler, SourceColumns};

use crate::support::{Db, Deployment, ENTITIES, MUTABLE, assert_same_rows};

/// The sources `t` and `dex.swap` of one subgraph, `other` of another and `both` of both; and
/// transforms, each as its name, SQL and key.
fn plan(transforms: &[(&str, &str, &str)]) -> Plan {
    let source = |(name, subgraphs): (&str, &[&str])| SourcePlan {
        name: name.into(),
        entities: Entities::One("thing".into()),
        subgraphs: subgraphs
            .iter()
            .map(|name| SubgraphRef::Name(name.to_string()))
            .collect(),
        filter: None,
        start_at_latest: false,
        confirmations: 0,
        clears_dropped_fields: false,
    };
    let transform = |&(name, sql, key): &(&str, &str, &str)| TransformPlan {
        handler: None,
        name: name.into(),
        sql: sql.into(),
        primary_key: key.split(", ").map(String::from).collect(),
    };
    let sources = [
        ("t", &["a"][..]),
        ("dex.swap", &["a"]),
        ("other", &["b"]),
        ("both", &["a", "b"]),
    ];
    Plan {
        name: "test".into(),
        sources: sources.map(source).into(),
        transforms: transforms.iter().map(transform).collect(),
        sinks: Vec::new(),
        notes: Vec::new(),
    }
}

fn columns(id: Scalar) -> Vec<Column> {
    let one = |name, scalar| Column::new(name, Type::of(scalar));
    vec![
        one("vid", Scalar::Int8),
        one("block_range", Scalar::Text),
        one("id", id),
        one("flag", Scalar::Boolean),
        one("small", Scalar::Int),
        one("long", Scalar::Int8),
        one("amount", Scalar::BigInt),
        one("price", Scalar::BigDecimal),
        one("name", Scalar::Text),
        one("owner", Scalar::Bytes),
        one("timestamp", Scalar::Timestamp),
        Column::new("amounts", Type::list_of(Scalar::BigInt)),
        Column::new("tags", Type::list_of(Scalar::Text)),
        one("_gs_chain", Scalar::Text),
        one("_gs_gid", Scalar::Text),
    ]
}

/// Compiles the transform named `out`, over sources whose `small` and `owner` are never NULL.
fn compiled_with(plan: &Plan, id: Scalar) -> Result<Compiled> {
    let source = SourceColumns {
        columns: columns(id),
        required: vec!["small".into(), "owner".into()],
    };
    let compiled = Compiler::new(plan).compile("out", &|_| Ok(source.clone()))?;
    if let Compiled::Stateful(stream) = &compiled {
        let entity = None;
        build(&[Wanted { stream, entity }], &|_, _| Ok(source.clone()))?;
    }
    Ok(compiled)
}

fn row_wise(compiled: Result<Compiled>) -> Result<CompiledStream> {
    match compiled? {
        Compiled::RowWise(stream) => Ok(stream),
        Compiled::Stateful(_) => Err(Error::definite("it needs state")),
    }
}

fn compiled(plan: &Plan) -> Result<CompiledStream> {
    row_wise(compiled_with(plan, Scalar::Text))
}

fn transform(sql: &str, key: &str) -> Result<CompiledStream> {
    compiled(&plan(&[("out", sql, key)]))
}

/// Version 7 of the entity `a`, on the chain `base`, whose `small` is 3 and other fields NULL.
fn sample() -> Row {
    let mut row = RowBuilder::default();
    for column in columns(Scalar::Text) {
        row.push(match column.name.as_str() {
            "vid" => Some(&[0, 0, 0, 0, 0, 0, 0, 7]),
            "small" => Some(&[0, 0, 0, 3]),
            "block_range" => Some(b"[1,)"),
            "id" => Some(b"a"),
            "_gs_chain" => Some(b"base"),
            "_gs_gid" => Some(b"gid"),
            _ => None,
        });
    }
    row.finish()
}

/// A field as GraphQL spells it, or `NULL`.
fn spelled(ty: Type, field: Option<&[u8]>) -> String {
    let mut text = String::new();
    match Value::decode(ty, field).unwrap() {
        Value::Null => return "NULL".into(),
        Value::List(list) => {
            let items = list.fields().map(|item| spelled(Type::of(ty.scalar), item));
            return format!("{:?}", items.collect::<Vec<_>>());
        }
        value => value.write_text(&mut text).unwrap(),
    }
    text
}

/// What the stream's first branch makes of a row.
fn output(stream: &CompiledStream, input: &Row) -> Result<Vec<String>> {
    let mut out = RowBuilder::default();
    stream.branches[0].transform.project(input, &mut out)?;
    assert_eq!(out.fields().count(), stream.shape.gid());
    let fields = stream.shape.columns.iter().zip(out.fields());
    Ok(fields
        .map(|(column, field)| spelled(column.ty, field))
        .collect())
}

fn evaluate(expression: &str) -> Result<String> {
    let stream = transform(&format!("SELECT id, {expression} AS x FROM t"), "id")?;
    Ok(output(&stream, &sample())?.remove(1))
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(result: Result<T>, text: &str) {
    let error = result.expect_err(text).to_string();
    assert!(error.contains(text), "expected {text:?} in: {error}");
}

/// Checks a sink's query against one on the source, in which `{table}` stands for the live
/// entities and `{table*}` for all their versions. Numbers are compared by value.
#[track_caller]
fn assert_same_query(deployment: &Deployment, on_source: &str, sink: &Db, on_sink: &str) {
    let mut on_source = on_source.to_owned();
    for name in ENTITIES {
        let table = deployment.table(name);
        let live = if MUTABLE.contains(name) {
            "upper_inf(block_range)"
        } else {
            "true"
        };
        on_source = on_source
            .replace(
                &format!("{{{name}}}"),
                &format!("(select * from {table} where {live}) {name}"),
            )
            .replace(&format!("{{{name}*}}"), &table);
    }
    let lines = |db: &Db, query: &str| {
        db.column(&format!(r"select regexp_replace(q::text, '(\.\d*[1-9])0+(?=[,)])|\.0+(?=[,)])', '\1', 'g') from ({query}) q"))
    };
    assert_same_rows(
        on_sink,
        &lines(&deployment.db, &on_source),
        &lines(sink, on_sink),
    );
}
