//! A deployment's tables: Postgres says what is stored, and the GraphQL text what it means.

use std::collections::{BTreeMap, HashMap};

use futures_util::future::try_join;
use graphql_parser::schema::{self, Definition, ObjectType, TypeDefinition};
use inflector::cases::snakecase::to_snake_case;
use tokio_postgres::types::Type as SqlType;

use super::query::query;
use crate::database::{Link, column};
use crate::model::{
    Column, Deployment, DeploymentKey, Error, Result, Scalar, Table, Type, nearest, printable,
};

/// Postgres cuts longer names.
const NAME_LIMIT: usize = 63;

/// The type that holds a schema's fulltext directives. It has no table.
const SCHEMA_TYPE: &str = "_Schema_";

/// Partitioned tables and views are read too, so that they are refused by name, not left out. The
/// WAL does not carry generated columns, which graph-node never makes.
const COLUMNS: &str = "
    SELECT c.relname::text, a.attname::text,
           CASE WHEN e.typtype = 'e' THEN 'text' ELSE e.typname::text END, t.typcategory = 'A'
    FROM pg_catalog.pg_class c
    JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace
    JOIN pg_catalog.pg_attribute a ON a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped
    JOIN pg_catalog.pg_type t ON t.oid = a.atttypid
    JOIN pg_catalog.pg_type e ON e.oid = CASE WHEN t.typcategory = 'A' THEN t.typelem ELSE t.oid END
    WHERE n.nspname = $1 AND c.relkind IN ('r', 'p', 'v') AND a.attgenerated = ''
    ORDER BY a.attnum";

/// A column as `pg_catalog` has it.
struct Stored {
    name: String,
    /// The name of its type, or of its elements' type; `text` for an enum.
    type_name: String,
    list: bool,
}

type Object<'a> = ObjectType<'a, &'a str>;

/// graph-node makes the manifest's row and all the tables in one transaction, so a layout is seen
/// whole or not at all.
pub async fn read_layout(shard: &Link, key: &DeploymentKey) -> Result<Option<Deployment>> {
    let schema = format!("sgd{}", key.id);
    let manifest = "SELECT schema FROM subgraphs.subgraph_manifest WHERE id = $1";
    let (manifests, columns) = try_join(
        query(shard, manifest, &[(&key.id, SqlType::INT4)]),
        query(shard, COLUMNS, &[(&schema, SqlType::TEXT)]),
    )
    .await?;
    let Some(manifest) = manifests.first().filter(|_| !columns.is_empty()) else {
        return Ok(None);
    };
    let mut stored = BTreeMap::<String, Vec<Stored>>::new();
    for row in &columns {
        stored.entry(column(row, 0)?).or_default().push(Stored {
            name: column(row, 1)?,
            type_name: column(row, 2)?,
            list: column(row, 3)?,
        });
    }
    let tables = tables(column(manifest, 0)?, stored).map_err(|error| error.at(&schema))?;
    Ok(Some(Deployment {
        key: key.clone(),
        schema,
        tables,
    }))
}

/// Fails if a column that was read into `known` has since been dropped or given another type.
pub async fn check_layout(shard: &Link, known: &Deployment) -> Result<()> {
    let Some(now) = read_layout(shard, &known.key).await? else {
        return Ok(());
    };
    for table in &known.tables {
        let now = now.tables.iter().find(|now| now.name == table.name);
        let is_gone = |column: &&Column| now.is_some_and(|now| !now.columns.contains(column));
        if let Some(column) = table.columns.iter().find(is_gone) {
            return Err(Error::definite(printable(&format!(
                "the column {} of {}.{} was dropped, renamed or given another type than {}, which graph-node never does",
                column.name, known.schema, table.name, column.ty
            )))
            .remedy("undo that, or start graphtap again to reload the table as it is now"));
        }
    }
    Ok(())
}

/// Finds an entity by its table's name or its GraphQL name.
pub fn find_table(deployment: &Deployment, entity: &str) -> Result<usize> {
    let tables = &deployment.tables;
    let by_table = tables.iter().position(|table| table.name == entity);
    by_table
        .or_else(|| tables.iter().position(|table| table.entity == entity))
        .ok_or_else(|| {
            let hash = &deployment.key.hash;
            Error::definite(format!("{hash} has no entity `{}`", printable(entity)))
                .remedy(nearest(entity, tables.iter().map(|table| &table.name)))
        })
}

fn tables(graphql: &str, stored: BTreeMap<String, Vec<Stored>>) -> Result<Vec<Table>> {
    let document = schema::parse_schema::<&str>(graphql).map_err(|error| {
        Error::definite(format!(
            "its GraphQL schema cannot be read: {}",
            printable(&error.to_string())
        ))
    })?;
    let mut entities = HashMap::new();
    for definition in &document.definitions {
        if let Definition::TypeDefinition(TypeDefinition::Object(object)) = definition
            && object.name != SCHEMA_TYPE
        {
            for entity in entity_names(object) {
                entities.insert(sql_name(&entity), (entity, object));
            }
        }
    }
    // A table of no entity is someone else's, such as an operator's backup.
    stored
        .into_iter()
        .filter_map(|(name, columns)| {
            let (entity, object) = entities.remove(&name)?;
            let place = format!("table {name}");
            Some(table(name, entity, object, columns).map_err(|error| error.at(place)))
        })
        .collect()
}

/// An aggregation has one table for each of its intervals.
fn entity_names(object: &Object<'_>) -> Vec<String> {
    let directives = object.directives.iter();
    let intervals = directives
        .filter(|directive| directive.name == "aggregation")
        .flat_map(|directive| &directive.arguments)
        .find(|(name, _)| *name == "intervals");
    match intervals {
        Some((_, schema::Value::List(intervals))) => intervals
            .iter()
            .map(|interval| format!("{}_{}", object.name, interval.to_string().trim_matches('"')))
            .collect(),
        _ => vec![object.name.to_owned()],
    }
}

fn sql_name(graphql_name: &str) -> String {
    to_snake_case(graphql_name)
        .chars()
        .take(NAME_LIMIT)
        .collect()
}

fn table(name: String, entity: String, object: &Object<'_>, stored: Vec<Stored>) -> Result<Table> {
    let has = |name: &str| stored.iter().any(|column| column.name == name);
    let immutable = has("block$");
    let block_column = if immutable { "block$" } else { "block_range" };
    if let Some(missing) = ["vid", "id", block_column].into_iter().find(|c| !has(c)) {
        return Err(unknown_layout(&format!("it has no column {missing}")));
    }
    let declared: HashMap<String, &str> = object
        .fields
        .iter()
        .filter(|field| !field.directives.iter().any(|d| d.name == "derivedFrom"))
        .map(|field| (sql_name(field.name), base_type(&field.field_type)))
        .collect();
    let mut columns = Vec::new();
    for column in stored {
        let graphql_type = declared.get(&column.name).copied();
        let is_region = column.name == "causality_region" && graphql_type.is_none();
        if is_region || column.name == "vid" || column.name == block_column {
            continue;
        }
        let scalar = match column.type_name.as_str() {
            "bool" => Scalar::Boolean,
            "int4" => Scalar::Int,
            "int8" => Scalar::Int8,
            "numeric" if graphql_type == Some("BigInt") => Scalar::BigInt,
            "numeric" => Scalar::BigDecimal,
            "text" => Scalar::Text,
            "bytea" => Scalar::Bytes,
            "timestamptz" => Scalar::Timestamp,
            "tsvector" => continue,
            // Someone else has added it.
            _ if graphql_type.is_none() => continue,
            other => {
                let cause = format!("its column {} has the type {other}", column.name);
                return Err(unknown_layout(&printable(&cause)));
            }
        };
        let list = column.list;
        columns.push(Column::new(column.name, Type { scalar, list }));
    }
    columns.sort_by_key(|column| column.name != "id");
    let is_required =
        |field: &&schema::Field<_>| matches!(field.field_type, schema::Type::NonNullType(_));
    let required = object.fields.iter().filter(is_required);
    Ok(Table {
        required: required.map(|field| sql_name(field.name)).collect(),
        name,
        entity,
        immutable,
        columns,
    })
}

fn base_type<'a>(mut ty: &schema::Type<'a, &'a str>) -> &'a str {
    loop {
        match ty {
            schema::Type::NamedType(name) => return name,
            schema::Type::ListType(inner) | schema::Type::NonNullType(inner) => ty = inner,
        }
    }
}

pub fn unknown_layout(cause: &str) -> Error {
    Error::definite(format!(
        "the layout is not one that graphtap knows: {cause}"
    ))
    .remedy("use a release of graphtap that is newer than this graph-node")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(graphql: &str, stored: &[(&str, &str)]) -> Result<Vec<String>> {
        let column = |text: &str| {
            let (name, ty) = text.split_once(':').unwrap();
            Stored {
                name: name.into(),
                type_name: ty.trim_end_matches("[]").into(),
                list: ty.ends_with("[]"),
            }
        };
        let stored = stored
            .iter()
            .map(|(name, columns)| (name.to_string(), columns.split(' ').map(column).collect()));
        let describe = |table: Table| {
            let columns: String = table
                .columns
                .iter()
                .map(|c| format!(" {}:{}", c.name, c.ty))
                .collect();
            format!("{} {}{columns}", table.entity, table.immutable)
        };
        Ok(tables(graphql, stored.collect())?
            .into_iter()
            .map(describe)
            .collect())
    }

    #[test]
    fn names_and_types_come_from_the_graphql_text() {
        let found = read(
            r#"type PoolDay @entity { token0Price: BigDecimal! id: Bytes! totalUSD: [BigInt!]! }
               type Swap @entity(immutable: true) { id: ID! block: Int! blockRange: String }
               type Stats @aggregation(intervals: ["hour", "day"], source: "Tick") { id: Int8! sum: BigInt! }"#,
            &[
                (
                    "pool_day",
                    "vid:int8 block_range:int4range causality_region:int4 token_0_price:numeric id:bytea total_usd:numeric[] search:tsvector",
                ),
                (
                    "swap",
                    "vid:int8 block$:int4 id:text block:int4 block_range:text",
                ),
                ("stats_hour", "vid:int8 block$:int4 id:int8 sum:numeric"),
                ("swap_backup", "x:json"),
            ],
        );
        assert_eq!(
            found.unwrap(),
            [
                "PoolDay false id:Bytes token_0_price:BigDecimal total_usd:[BigInt]",
                "Stats_hour true id:Int8 sum:BigInt",
                "Swap true id:Text block:Int block_range:Text",
            ]
        );
    }

    #[test]
    fn an_unknown_type_is_refused_by_name() {
        let stored = [("a", "vid:int8 block$:int4 id:text x:float8")];
        let error = read("type A @entity { id: ID! x: Float }", &stored).unwrap_err();
        assert!(error.message.contains("column x has the type float8"));
    }
}
