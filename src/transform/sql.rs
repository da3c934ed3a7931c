//! A piece of SQL from the pipeline file, and errors that point into it.

use sqlparser::tokenizer::Location;

use super::limits::ARMS;
use crate::model::{Error, printable};

/// How much of a long line an error shows on each side of its caret.
const CONTEXT: usize = 60;

#[derive(Debug)]
pub struct Sql {
    /// Such as "transform `swaps`".
    pub owner: String,
    pub text: String,
}

impl Sql {
    pub fn place(&self, at: Location) -> String {
        format!("{}, line {}, column {}", self.owner, at.line, at.column)
    }

    pub fn error(&self, at: Location, message: impl AsRef<str>) -> Error {
        self.point(at, Error::invalid(printable(message.as_ref())))
    }

    pub fn too_many_selects(&self, at: Location) -> Error {
        self.error(at, format!("a stream unites more than {ARMS} selects"))
    }

    pub fn needs_constant_text(&self, at: Location, function: &str) -> Error {
        self.error(at, format!("{function} needs a constant STRING here"))
    }

    pub fn no_equality(&self, at: Location) -> Error {
        self.error(
            at,
            "this join has no equality between its two sides, so every change would meet every row",
        )
        .remedy("add one with AND, as in ON a.pool = b.id; to join a side that has one row, select the same constant in both and compare that")
    }

    /// Makes `error` a fault of the file, with its place, its line and a caret.
    pub fn point(&self, at: Location, error: Error) -> Error {
        let mut lines = self.text.split('\n');
        let line = lines.nth((at.line as usize).saturating_sub(1));
        let line = line.unwrap_or_default().trim_end();
        let column = (at.column as usize).saturating_sub(1);
        let show = |from: usize, count: usize| {
            let part: String = line.chars().skip(from).take(count).collect();
            printable(&part.replace('\t', " "))
        };
        let before = show(column.saturating_sub(CONTEXT), column.min(CONTEXT));
        let after = show(column, CONTEXT);
        let indent = " ".repeat(before.chars().count());
        let (place, message) = (self.place(at), error.message);
        Error {
            remedy: error.remedy,
            ..Error::invalid(format!(
                "{place:.500}: {message:.2000}\n    {before}{after}\n    {indent}^"
            ))
        }
    }
}
