//! What is wrong with a value that a user wrote, and where.

use std::fmt;

use serde::de;

use super::unsupported::{self, KEYS, TYPES};
use crate::model::nearest;

const MAX_NAME: usize = 120;

/// Counted from 1; line 0 is unknown.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub line: usize,
    pub column: usize,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Problem {
    pub place: Place,
    pub message: String,
    pub remedy: Option<String>,
}

impl Problem {
    pub fn new(message: impl Into<String>) -> Self {
        Self {
            place: Place::default(),
            message: message.into(),
            remedy: None,
        }
    }

    pub fn remedy(mut self, remedy: impl Into<String>) -> Self {
        self.remedy = Some(remedy.into());
        self
    }

    /// Keeps a place that is already known, which is the more exact one.
    pub fn at(mut self, place: Place) -> Self {
        if self.place.line == 0 {
            self.place = place;
        }
        self
    }

    pub fn unknown<S: AsRef<str>>(
        what: &str,
        name: &str,
        known: impl IntoIterator<Item = S>,
    ) -> Self {
        if let Some(remedy) = unsupported::remedy(KEYS, name).filter(|_| what == "key") {
            return Self::new(format!("graphtap does not support `{name}`")).remedy(remedy);
        }
        // A slip such as `url:https://…` makes a name out of a value.
        let is_name = name.len() <= MAX_NAME && !name.contains([':', '@', '=']);
        let name = if is_name { name } else { "…" };
        Self::new(format!("unknown {what} `{name}`")).remedy(nearest(name, known))
    }

    pub fn unknown_choice(name: &str, known: &[&str]) -> Self {
        let choices = format!("use one of `{}`", known.join("`, `"));
        match unsupported::remedy(TYPES, name) {
            Some(remedy) => Self::new(format!("graphtap does not support `{name}` here"))
                .remedy(format!("{remedy}; or {choices}")),
            None => Self::unknown("value", name, known).remedy(choices),
        }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Problem {}

impl de::Error for Problem {
    fn custom<T: fmt::Display>(message: T) -> Self {
        Self::new(message.to_string())
    }

    fn unknown_field(key: &str, known: &'static [&'static str]) -> Self {
        Self::unknown("key", key, known)
    }

    fn unknown_variant(name: &str, known: &'static [&'static str]) -> Self {
        Self::unknown_choice(name, known)
    }

    fn missing_field(key: &'static str) -> Self {
        Self::new(format!("the key `{key}` is missing"))
    }

    fn duplicate_field(key: &'static str) -> Self {
        Self::new(format!("the key `{key}` is given twice")).remedy("keep one spelling")
    }
}
