//! One row of a reply, with its members sorted into the output's columns.

use std::borrow::Cow;

use hashbrown::HashMap;
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use crate::model::Shape;

pub const OP_MEMBER: &str = "_gs_op";

pub struct Answer<'a> {
    /// For each of the output's columns.
    pub values: Vec<Option<&'a RawValue>>,
    /// A member that is no column.
    pub unknown: Option<Cow<'a, str>>,
}

pub struct AnswerReader {
    /// The members that a reply may have, each with its column in the output.
    members: HashMap<String, Option<usize>>,
    width: usize,
}

impl AnswerReader {
    pub fn new(input: &Shape, output: &Shape) -> Self {
        let names = input.columns.iter().chain(&output.columns);
        let names = names.map(|column| &*column.name).chain([OP_MEMBER]);
        Self {
            members: names.map(|n| (n.into(), output.position(n))).collect(),
            width: output.columns.len(),
        }
    }

    /// `None` unless it is an object.
    pub fn read<'a>(&self, json: &'a RawValue) -> Option<Answer<'a>> {
        json.deserialize_map(self).ok()
    }
}

impl<'a> Visitor<'a> for &AnswerReader {
    type Value = Answer<'a>;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(self, mut map: A) -> Result<Answer<'a>, A::Error> {
        #[derive(Deserialize)]
        struct Name<'a>(#[serde(borrow)] Cow<'a, str>);
        let (mut values, mut unknown) = (vec![None; self.width], None);
        while let Some((Name(name), value)) = map.next_entry()? {
            match self.members.get(&*name) {
                Some(Some(column)) => values[*column] = Some(value),
                Some(None) => {}
                None => unknown = Some(name),
            }
        }
        Ok(Answer { values, unknown })
    }
}
