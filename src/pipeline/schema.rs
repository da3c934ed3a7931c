//! The JSON Schema of a version 3 pipeline file, for editors.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::LazyLock;

use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde_json::{Value, json};

use super::format::{HOSTING_KEYS, Source, SqlTransform};
use crate::sink::{Handler, SecretKey, SinkType, TYPES};

/// A graphtap pipeline: subgraph entities, through optional SQL, into sinks.
#[derive(JsonSchema)]
#[schemars(title = "graphtap pipeline", deny_unknown_fields)]
#[expect(
    dead_code,
    reason = "sections are read entry by entry, to report several problems"
)]
struct Pipeline {
    /// Names the replication slot and the stored progress. The default is the file's stem.
    name: Option<String>,
    sources: BTreeMap<String, Source>,
    transforms: Option<BTreeMap<String, Transform>>,
    sinks: BTreeMap<String, Sink>,
}

/// SQL, which needs no `type`, or a handler.
struct Transform;

impl JsonSchema for Transform {
    fn schema_name() -> Cow<'static, str> {
        "Transform".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        let mut sql = SqlTransform::json_schema(generator).to_value();
        sql["properties"]["type"] = json!({ "const": "sql", "type": "string" });
        let mut handler = Handler::json_schema(generator).to_value();
        handler["properties"]["type"] = json!({ "const": "handler", "type": "string" });
        if let Some(required) = handler["required"].as_array_mut() {
            required.push("type".into());
        }
        json_schema!({ "oneOf": [sql, handler] })
    }
}

/// Any of the registered sinks.
struct Sink;

impl JsonSchema for Sink {
    fn schema_name() -> Cow<'static, str> {
        "Sink".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        let choices = TYPES.iter().map(|kind| sink_schema(kind, generator));
        json_schema!({ "oneOf": Vec::from_iter(choices) })
    }
}

fn sink_schema(kind: &SinkType, generator: &mut SchemaGenerator) -> Value {
    let mut schema = (kind.options.schema)(generator).to_value();
    let mut required = vec![json!("type"), json!("from")];
    let keys = &mut schema["properties"];
    keys["type"] = json!({ "const": kind.name, "type": "string" });
    keys["from"] = json!({ "description": "The source or transform to read.", "type": "string" });
    match kind.secret {
        SecretKey::None => {}
        SecretKey::Optional(about) => {
            keys["secret_name"] = json!({ "description": about, "type": ["string", "null"] });
        }
        SecretKey::Required(about) => {
            keys["secret_name"] = json!({ "description": about, "type": "string" });
            required.push(json!("secret_name"));
        }
    }
    required.extend(schema["required"].as_array().cloned().unwrap_or_default());
    schema["required"] = required.into();
    schema["additionalProperties"] = false.into();
    schema
}

fn schema() -> Schema {
    let allow_remarks = |schema: &mut Schema| {
        if schema.get("additionalProperties") == Some(&Value::Bool(false)) {
            schema.insert(
                "patternProperties".into(),
                json!({ "^(description$|x-)": true }),
            );
        }
    };
    let settings = SchemaSettings::draft07().with_transform(RecursiveTransform(allow_remarks));
    let mut schema = settings.into_generator().into_root_schema_for::<Pipeline>();
    if let Some(Value::Object(keys)) = schema.get_mut("properties") {
        let ignored = json!({ "description": "No effect." });
        let hosting = HOSTING_KEYS.iter().chain(&["apiVersion"]);
        keys.extend(hosting.map(|key| ((*key).to_owned(), ignored.clone())));
    }
    schema
}

pub fn json_schema() -> String {
    let mut schema = schema().to_value();
    schema.sort_all_objects();
    format!("{schema:#}\n")
}

/// Each of our keys, and whether it may hold a secret. A sink marks one that may with `writeOnly`.
static KEYS: LazyLock<BTreeMap<String, bool>> = LazyLock::new(|| {
    fn add(schema: &Value, keys: &mut BTreeMap<String, bool>) {
        for (key, about) in schema["properties"].as_object().into_iter().flatten() {
            *keys.entry(key.clone()).or_default() |=
                key.ends_with("secret_name") || about["writeOnly"] == true;
        }
        let parts = schema.as_object().into_iter().flat_map(|map| map.values());
        for part in parts.chain(schema.as_array().into_iter().flatten()) {
            add(part, keys);
        }
    }
    let mut keys = BTreeMap::from([("reference_name".into(), false)]);
    add(schema().as_value(), &mut keys);
    keys
});

pub fn is_known_key(key: &str) -> bool {
    KEYS.contains_key(key)
}

/// Whether this is one of our keys, and one that never holds a secret.
pub fn is_public_key(key: &str) -> bool {
    KEYS.get(key) == Some(&false)
}
