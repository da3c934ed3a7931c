//! The YAML tree, which serde can read. A scalar becomes whatever its field asks for, quoted or not; old
//! spellings of keys are accepted; and every error gets the place of its node.

use std::time::Duration;

use inflector::cases::snakecase::to_snake_case;
use serde::de::value::{MapAccessDeserializer, MapDeserializer, SeqDeserializer, StrDeserializer};
use serde::de::{Deserialize, Deserializer, Error, IntoDeserializer, Visitor};

use super::problem::{Place, Problem};
use super::secret;

#[derive(Debug, Clone)]
pub struct Node {
    pub place: Place,
    pub content: Content,
}

#[derive(Debug, Clone)]
pub enum Content {
    Null,
    Text(String),
    List(Vec<Node>),
    Map(Vec<Entry>),
}

#[derive(Debug, Clone)]
pub struct Entry {
    pub key: String,
    pub place: Place,
    pub value: Node,
}

/// The old dialect's names that are not just camelCase.
const RENAMED: [(&str, &str); 6] = [
    ("sourceStreamName", "from"),
    ("sinkBufferMaxRows", "batch_size"),
    ("sinkBufferInterval", "batch_flush_interval"),
    ("flushInterval", "batch_flush_interval"),
    ("rollingPolicyFileSize", "batch_size"),
    ("rollingPolicyRolloverInterval", "batch_flush_interval"),
];

/// Version 3's spelling of a key or a type.
pub fn canonical(name: &str) -> String {
    match RENAMED.iter().find(|(old, _)| *old == name) {
        Some((_, new)) => (*new).to_owned(),
        None if name.chars().all(|c| c.is_ascii_alphabetic()) => to_snake_case(name),
        None => name.to_owned(),
    }
}

impl Node {
    pub fn decode<'de, T: Deserialize<'de>>(&'de self) -> Result<T, Problem> {
        T::deserialize(self).map_err(|problem| problem.at(self.place))
    }

    /// Reads a struct from a mapping whose `other_keys` the caller reads.
    pub fn decode_beside<'de, T: Deserialize<'de>>(
        &'de self,
        other_keys: &[&'static str],
    ) -> Result<T, Problem> {
        T::deserialize(Beside(self, other_keys))
    }

    pub fn required(&self, key: &'static str) -> Result<&Self, Problem> {
        let value = self.get(key);
        value.ok_or_else(|| Problem::missing_field(key).at(self.place))
    }

    /// Fails at the value of `key`.
    pub fn refuse<T>(&self, key: &str, message: &str, remedy: &str) -> Result<T, Problem> {
        Err(Problem::new(message).remedy(remedy).at(self.place_of(key)))
    }

    /// The value of `key` as a duration. As in Flink, a bare number is milliseconds.
    pub fn duration(&self, key: &str, value: &str) -> Result<Duration, Problem> {
        let millis = value.parse().map(Duration::from_millis);
        let parsed = millis.or_else(|_| humantime::parse_duration(value));
        parsed.or_else(|_| self.refuse(key, "expected a duration", "write it as `30s`"))
    }

    /// The value of `key`, unless it is blank or could not be stored as a name.
    pub fn filled(&self, key: &str, value: String) -> Result<String, Problem> {
        let fault = if value.trim().is_empty() {
            "is empty"
        } else if value.contains(char::is_control) {
            "holds a line break or another control character"
        } else {
            return Ok(value);
        };
        Err(Problem::new(format!("`{key}` {fault}")).at(self.place_of(key)))
    }

    pub fn check_secret_name(&self, key: &str, name: Option<&str>) -> Result<(), Problem> {
        if name.is_none_or(secret::is_name) {
            return Ok(());
        }
        self.refuse(
            key,
            &format!("`{key}` is not the name of a secret"),
            "put the value in an environment variable or a file in --secrets-dir, and name that",
        )
    }

    pub fn get(&self, key: &str) -> Option<&Self> {
        let mut entries = self.entries().ok()?.iter();
        entries
            .find(|entry| canonical(&entry.key) == key)
            .map(|entry| &entry.value)
    }

    /// Where the value of `key` is, or else this node.
    pub fn place_of(&self, key: &str) -> Place {
        self.get(key).unwrap_or(self).place
    }

    pub fn take(&mut self, key: &str) -> Option<Self> {
        let Content::Map(entries) = &mut self.content else {
            return None;
        };
        let index = entries
            .iter()
            .position(|entry| canonical(&entry.key) == key)?;
        Some(entries.remove(index).value)
    }

    pub fn entries(&self) -> Result<&[Entry], Problem> {
        match &self.content {
            Content::Map(entries) => Ok(entries),
            Content::Null => Ok(&[]),
            _ => Err(self.expected("a mapping of keys to values")),
        }
    }

    pub fn text(&self, wanted: &str) -> Result<&str, Problem> {
        match &self.content {
            Content::Text(text) => Ok(text),
            Content::Map(_) => Err(self
                .expected(wanted)
                .remedy("quote a value that starts with `{`")),
            _ => Err(self.expected(wanted)),
        }
    }

    /// Never quotes the value, which may be a secret.
    pub fn expected(&self, wanted: &str) -> Problem {
        let found = match self.content {
            Content::Null => ", found nothing",
            Content::Text(_) => "",
            Content::List(_) => ", found a list",
            Content::Map(_) => ", found a mapping",
        };
        Problem::new(format!("expected {wanted}{found}")).at(self.place)
    }
}

impl<'de> IntoDeserializer<'de, Problem> for &'de Node {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

macro_rules! whole_numbers {
    ($($method:ident: $visit:ident, $type:ty;)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
            let wanted = format!("a whole number from 0 to {}", <$type>::MAX);
            let number = self.text(&wanted)?.trim().replace('_', "").parse();
            let number = number.map_err(|_| self.expected(&wanted))?;
            visitor.$visit(number).map_err(|_: Problem| self.expected("a number above 0"))
        }
    )*};
}

impl<'de> Deserializer<'de> for &'de Node {
    type Error = Problem;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        match &self.content {
            Content::Null => visitor.visit_unit(),
            Content::Text(text) => visitor.visit_borrowed_str(text),
            Content::List(_) => self.deserialize_seq(visitor),
            Content::Map(_) => self.deserialize_map(visitor),
        }
    }

    whole_numbers! {
        deserialize_u16: visit_u16, u16;
        deserialize_u32: visit_u32, u32;
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        const WANTED: &str = "`true` or `false`";
        match self.text(WANTED)?.trim().to_lowercase().as_str() {
            "true" | "yes" | "on" | "1" => visitor.visit_bool(true),
            "false" | "no" | "off" | "0" => visitor.visit_bool(false),
            _ => Err(self.expected(WANTED)),
        }
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        visitor.visit_borrowed_str(self.text("text")?)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        match self.content {
            Content::Null => visitor.visit_none(),
            _ => visitor
                .visit_some(self)
                .map_err(|problem| problem.at(self.place)),
        }
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        match &self.content {
            Content::List(items) => visitor.visit_seq(SeqDeserializer::new(items.iter())),
            _ => Err(self.expected("a list").remedy("start each item with `- `")),
        }
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        let entries = self.entries()?.iter();
        visitor.visit_map(MapDeserializer::new(
            entries.map(|e| (e.key.as_str(), &e.value)),
        ))
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Problem> {
        Beside(self, &[]).deserialize_struct(name, fields, visitor)
    }

    /// A bare name, or a mapping whose `type` is the name.
    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Problem> {
        let tag = match self.content {
            Content::Map(_) => self.required("type")?,
            _ => self,
        };
        let typed = tag.text("a name")?;
        let name = canonical(typed);
        if !variants.contains(&name.as_str()) {
            return Err(Problem::unknown_variant(typed, variants).at(tag.place));
        }
        if let Content::Map(_) = self.content {
            let tagged = MapDeserializer::new([(name, self)].into_iter());
            return visitor.visit_enum(MapAccessDeserializer::new(tagged));
        }
        let value = visitor.visit_enum(StrDeserializer::new(&name));
        value.map_err(|_: Problem| self.expected("a mapping with a `type`"))
    }

    serde::forward_to_deserialize_any! {
        i8 i16 i32 i64 u8 u64 f32 f64 char str bytes byte_buf unit unit_struct newtype_struct
        tuple tuple_struct identifier ignored_any
    }
}

/// A mapping, with the keys that are allowed in it although the struct lacks them.
struct Beside<'de, 'a>(&'de Node, &'a [&'static str]);

impl<'de> Deserializer<'de> for Beside<'de, '_> {
    type Error = Problem;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        self.0.deserialize_any(visitor)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Problem> {
        let Self(node, other_keys) = self;
        let (mut known, mut others) = (Vec::new(), Vec::new());
        for entry in node.entries()? {
            let key = canonical(&entry.key);
            let is_spelling = |name: &&&str| **name == key || **name == entry.key;
            if let Some(field) = fields.iter().find(is_spelling) {
                known.push((*field, &entry.value));
            } else if let Some(other) = other_keys.iter().find(is_spelling) {
                if others.contains(other) {
                    return Err(Problem::duplicate_field(other).at(node.place));
                }
                others.push(other);
            } else if !matches!(key.as_str(), "description" | "type") && !key.starts_with("x-") {
                let all = fields.iter().chain(other_keys);
                return Err(Problem::unknown("key", &entry.key, all).at(entry.place));
            }
        }
        let value = visitor.visit_map(MapDeserializer::new(known.into_iter()));
        value.map_err(|problem| problem.at(node.place))
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit
        unit_struct newtype_struct seq tuple tuple_struct map enum identifier ignored_any
    }
}
