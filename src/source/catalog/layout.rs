//! A deployment's tables: Postgres says what is stored, and the GraphQL text what it means.

use std::collections::{BTreeMap, HashMap};

use graphql_parser::schema::{self, Definition, ObjectType, TypeDefinition};
use inflector::cases::snakecase::to_snake_case;

use crate::model::{Column, Error, Result, Scalar, Table, Type, printable};

/// Postgres cuts longer names.
const NAME_LIMIT: usize = 63;

/// A column as `pg_catalog` has it.
pub struct Stored {
    pub name: String,
    /// The name of its type, or of its elements' type; `text` for an enum.
    pub type_name: String,
    pub list: bool,
}

type Object<'a> = ObjectType<'a, &'a str>;

pub fn tables(graphql: &str, stored: BTreeMap<String, Vec<Stored>>) -> Result<Vec<Table>> {
    let document = schema::parse_schema::<&str>(graphql).map_err(|error| {
        Error::definite(format!(
            "its GraphQL schema cannot be read: {}",
            printable(&error.to_string())
        ))
    })?;
    let mut entities = HashMap::new();
    for definition in &document.definitions {
        if let Definition::TypeDefinition(TypeDefinition::Object(object)) = definition {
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
            other => {
                let cause = format!("its column {} has the type {other}", column.name);
                return Err(unknown_layout(&printable(&cause)));
            }
        };
        let list = column.list;
        columns.push(Column::new(column.name, Type { scalar, list }));
    }
    columns.sort_by_key(|column| column.name != "id");
    Ok(Table {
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
