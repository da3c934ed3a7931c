//! What a type of sink says about its keys in the pipeline file.

use std::any::Any;
use std::fmt::Debug;
use std::ops::Deref;
use std::sync::Arc;

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::de::DeserializeOwned;

use crate::config::{Node, Problem};
use crate::model::{Error, Result};

/// Stands for the entity's table name in a sink's target.
pub const ENTITY_PLACEHOLDER: &str = "{entity}";

/// A sink's keys, but for `type`, `from` and `secret_name`, in a struct that derives `Debug`,
/// `Clone`, `PartialEq`, `Deserialize` and `JsonSchema`.
///
/// Its fields' comments are the JSON Schema's descriptions. The old dialect's camelCase needs no
/// declaration, and any other spelling is a `#[serde(alias)]`. A key that may hold a secret is
/// `#[schemars(extend("writeOnly" = true))]`, which keeps its value out of errors.
pub trait SinkOptions: Erased + Debug + Send + Sync {
    /// Refuses what the types let through, and brings values into their one spelling.
    fn check(&mut self, _node: &Node) -> Result<(), Problem> {
        Ok(())
    }

    /// The key that names the table, topic or path, and its value, which may hold `{entity}`.
    fn target_key(&mut self) -> Option<(&'static str, &mut String)> {
        None
    }

    /// Names the table, topic or path; without one, the sink's name does. Feed ids are derived from
    /// it, so it must never change. It holds no secret.
    fn target(&self) -> Option<String> {
        None
    }

    /// Spells out the keys that decide what the target holds. A change of it reloads the target.
    fn fingerprint(&self) -> String {
        String::new()
    }

    /// Whether the target gains columns and widens its key without a reload.
    fn alters_in_place(&self) -> bool {
        false
    }

    /// Whether a delete by one feed would remove another's row of the same key for good.
    fn needs_distinct_keys(&self) -> bool {
        false
    }

    /// The type that this sink is a variant of, and whose destination it shares.
    fn family(&self) -> Option<&'static str> {
        None
    }

    /// Whether one destination can serve this sink and another of the same type and secret. It cannot
    /// if they differ in a key that `connect` reads, since that sees only the first sink's.
    fn shares_destination(&self, other: &AnyOptions) -> bool;
}

/// `Clone` and `PartialEq` for a trait object.
pub trait Erased: Any {
    fn boxed(&self) -> Box<dyn SinkOptions>;
    fn equals(&self, other: &dyn Any) -> bool;
}

impl<T: SinkOptions + Clone + PartialEq> Erased for T {
    fn boxed(&self) -> Box<dyn SinkOptions> {
        Box::new(self.clone())
    }

    fn equals(&self, other: &dyn Any) -> bool {
        other.downcast_ref() == Some(self)
    }
}

/// The options of a sink of any type.
#[derive(Debug, Clone)]
pub struct AnyOptions(Arc<dyn SinkOptions>);

impl AnyOptions {
    pub fn new(options: impl SinkOptions) -> Self {
        Self(Arc::new(options))
    }

    pub fn get<T: SinkOptions>(&self) -> Result<&T> {
        let options: &dyn Any = &*self.0;
        let options = options.downcast_ref();
        options.ok_or_else(|| Error::definite("these are the options of another type of sink"))
    }

    /// With [`ENTITY_PLACEHOLDER`] filled in.
    pub fn for_entity(&self, table: &str) -> Self {
        let mut options = self.boxed();
        if let Some((_, target)) = options.target_key() {
            *target = target.replace(ENTITY_PLACEHOLDER, table);
        }
        Self(options.into())
    }
}

impl Deref for AnyOptions {
    type Target = dyn SinkOptions;

    fn deref(&self) -> &Self::Target {
        &*self.0
    }
}

impl PartialEq for AnyOptions {
    fn eq(&self, other: &Self) -> bool {
        self.equals(&*other.0)
    }
}

/// Reads and describes one struct of options.
#[derive(Debug)]
pub struct OptionsFormat {
    /// Skips the keys that the caller reads.
    pub read: fn(&Node, &[&'static str]) -> Result<AnyOptions, Problem>,
    pub schema: fn(&mut SchemaGenerator) -> Schema,
}

impl OptionsFormat {
    pub const fn of<T: SinkOptions + DeserializeOwned + JsonSchema>() -> Self {
        Self {
            read: |node, common_keys| {
                let mut options: T = node.decode_beside(common_keys)?;
                if let Some((key, target)) = options.target_key() {
                    node.filled(key, target.clone())?;
                }
                options.check(node)?;
                Ok(AnyOptions::new(options))
            },
            schema: T::json_schema,
        }
    }
}

/// Whether a sink takes `secret_name`, with its description for editors.
#[derive(Debug)]
pub enum SecretKey {
    None,
    Optional(&'static str),
    Required(&'static str),
}

/// One answer to the wizard's "Where should the rows go?".
#[derive(Debug)]
pub struct Preset {
    /// The value of `--sink`.
    pub name: &'static str,
    pub label: &'static str,
    pub target: TargetQuestion,
    /// The keys to write. `{target}` is the answer, `{table}` the entity's table name, and `{key}`
    /// the stream's key.
    pub keys: &'static [(&'static str, &'static str)],
    /// The secret's name to offer, if this answer needs a secret.
    pub secret_name: fn(target: &str) -> Option<&'static str>,
    pub secret_example: &'static str,
}

/// The wizard's question, by the kind of answer that it takes.
#[derive(Debug)]
pub enum TargetQuestion {
    None,
    Name(&'static str),
    Url(&'static str),
    Path(&'static str),
}
