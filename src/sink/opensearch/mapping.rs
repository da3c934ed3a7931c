//! The field of each column. `_source` keeps every value exactly, and the mapping decides what a
//! search sees of it.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

use super::definition::Definition;
use super::options::OpenSearchOptions;
use crate::model::{Column, Error, GID_COLUMN, Result, Scalar, printable};
use crate::sink::Feed;

/// 32 hex digits, which sort as the number does.
pub const VERSION_FIELD: &str = "_gs_version";

/// Lucene refuses a term of over 32,766 bytes, and a character may have four.
const MAX_KEYWORD: usize = 8191;

/// The cluster's own fields.
const METADATA: &[&str] = &[
    "_data_stream_timestamp",
    "_doc_count",
    "_field_names",
    "_id",
    "_ignored",
    "_index",
    "_meta",
    "_nested_path",
    "_primary_term",
    "_routing",
    "_seq_no",
    "_size",
    "_source",
    "_tier",
    "_type",
    "_version",
    VERSION_FIELD,
];

/// Those by which documents are found again.
pub fn own_fields() -> Map<String, Value> {
    let keyword = |name: &str| (name.into(), json!({"type": "keyword"}));
    Map::from_iter([GID_COLUMN, VERSION_FIELD].map(keyword))
}

fn natural(column: &Column) -> Value {
    let keyword =
        |fields| json!({"type": "keyword", "ignore_above": MAX_KEYWORD, "fields": fields});
    let is_label =
        column.name.starts_with("_gs_") || ["id", "block_range"].contains(&&*column.name);
    match column.ty.scalar {
        Scalar::Boolean => json!({"type": "boolean"}),
        Scalar::Int | Scalar::Int8 => json!({"type": "long"}),
        Scalar::Timestamp => json!({"type": "date", "ignore_malformed": true}),
        Scalar::BigInt | Scalar::BigDecimal => {
            keyword(json!({"number": {"type": "double", "ignore_malformed": true}}))
        }
        Scalar::Text if !is_label => keyword(json!({"text": {"type": "text"}})),
        Scalar::Text | Scalar::Bytes => keyword(json!({})),
    }
}

/// Whether a field of this type tells all such values apart.
fn holds(field_type: &str, scalar: Scalar) -> bool {
    matches!(
        (field_type, scalar),
        ("keyword" | "text" | "wildcard" | "match_only_text", _)
            | ("boolean", Scalar::Boolean)
            | ("integer" | "double", Scalar::Int)
            | ("long", Scalar::Int | Scalar::Int8)
            | ("date" | "date_nanos", Scalar::Timestamp)
    )
}

fn overrides(feed: &Feed) -> Result<&BTreeMap<String, String>> {
    Ok(&feed.options.get::<OpenSearchOptions>()?.schema_override)
}

pub fn fields(feed: &Feed) -> Result<Map<String, Value>> {
    let mut fields = Map::new();
    for column in &feed.shape.columns {
        let name = &column.name;
        if name.contains('.') || name.trim().is_empty() || METADATA.contains(&name.as_str()) {
            let cause = format!("a field cannot be called `{}`", printable(name));
            return Err(Error::definite(cause).remedy("rename the column in a transform"));
        }
        let overridden = overrides(feed)?.get(name).map(|ty| json!({"type": ty}));
        fields.insert(name.clone(), overridden.unwrap_or_else(|| natural(column)));
    }
    fields.extend(own_fields());
    Ok(fields)
}

/// Refuses a field that is mapped already, and would mislead a search.
pub fn check(feed: &Feed, index: &Definition) -> Result<()> {
    let remake = "delete the index, which graphtap then makes and loads again";
    for name in [GID_COLUMN, VERSION_FIELD] {
        let field = index.field(name);
        if !field.is_null() && *field != json!({"type": "keyword"}) {
            let cause = format!("its field `{name}` is not a plain keyword");
            return Err(Error::definite(cause).remedy(remake));
        }
    }
    for Column { name, ty } in &feed.shape.columns {
        let field = index.field(name);
        let has = field["type"].as_str().unwrap_or("object");
        let (fits, needs) = match overrides(feed)?.get(name) {
            Some(named) => (named == has, format!("`schema_override` says {named}")),
            None => (holds(has, ty.scalar), format!("the values are {ty}")),
        };
        if !fits && !field.is_null() {
            let cause = format!("its field `{name}` is {has}, but {needs}");
            let remedy =
                format!("{remake}; or accept the type, with `schema_override: {{{name}: {has}}}`");
            return Err(Error::definite(printable(&cause)).remedy(printable(&remedy)));
        }
    }
    Ok(())
}
