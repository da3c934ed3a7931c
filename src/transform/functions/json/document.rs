//! Valid JSON, kept as its text so that no number passes through a float.

use std::fmt;

use serde::de::{Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use crate::model::{Error, Result};
use crate::transform::functions::convert::utf8;

#[derive(Clone, Copy)]
pub struct Document<'a>(&'a str);

impl<'a> Document<'a> {
    pub fn parse(text: &'a str) -> Result<Self> {
        let raw: &RawValue = serde_json::from_str(text).map_err(invalid)?;
        Ok(Self(raw.get()))
    }

    pub fn text(self) -> &'a str {
        self.0
    }

    pub fn is_null(self) -> bool {
        self.0 == "null"
    }

    pub fn is_array(self) -> bool {
        self.0.starts_with('[')
    }

    pub fn is_object(self) -> bool {
        self.0.starts_with('{')
    }

    pub fn is_scalar(self) -> bool {
        !self.is_array() && !self.is_object()
    }

    /// A string's content, or else the JSON.
    pub fn unquoted(self) -> Result<String> {
        if !self.0.starts_with('"') {
            return Ok(self.compact());
        }
        let text: String = serde_json::from_str(self.0).map_err(invalid)?;
        utf8(text.into_bytes())
    }

    /// Without the white space outside its strings.
    pub fn compact(self) -> String {
        let (mut in_string, mut escaped) = (false, false);
        let kept = self.0.chars().filter(|&c| {
            in_string ^= c == '"' && !escaped;
            escaped = c == '\\' && !escaped;
            in_string || !c.is_ascii_whitespace()
        });
        kept.collect()
    }

    /// Visits an array's items, or an object's values with their keys, and holds none of them.
    pub fn children(self, visit: impl FnMut(Option<&str>, Self) -> Result<()>) -> Result<()> {
        if self.is_scalar() {
            return Ok(());
        }
        let mut reader = serde_json::Deserializer::from_str(self.0);
        reader.deserialize_any(Children(visit)).map_err(invalid)?
    }
}

fn invalid(error: serde_json::Error) -> Error {
    Error::definite(format!("the text is not JSON: {error}"))
}

/// Reads on after a failed visit, since serde would report the unread rest in its place.
struct Children<F>(F);

impl<'a, F: FnMut(Option<&str>, Document<'a>) -> Result<()>> Visitor<'a> for Children<F> {
    type Value = Result<()>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an array or an object")
    }

    fn visit_seq<A: SeqAccess<'a>>(mut self, mut items: A) -> Result<Self::Value, A::Error> {
        let mut outcome = Ok(());
        while let Some(item) = items.next_element::<&RawValue>()? {
            outcome = outcome.and_then(|()| self.0(None, Document(item.get())));
        }
        Ok(outcome)
    }

    fn visit_map<A: MapAccess<'a>>(mut self, mut members: A) -> Result<Self::Value, A::Error> {
        let mut outcome = Ok(());
        while let Some((key, value)) = members.next_entry::<String, &RawValue>()? {
            outcome = outcome.and_then(|()| self.0(Some(&key), Document(value.get())));
        }
        Ok(outcome)
    }
}
