//! Shows what is wrong with a pipeline file, without showing a secret.

use std::fmt::Write;
use std::path::Path;

use super::schema::is_public_key;
use crate::config::{Place, Problem, canonical};
use crate::model::{Error, printable};

/// No more than this many are looked for.
pub const MAX_PROBLEMS: usize = 20;
const MAX_QUOTE: usize = 120;

pub fn report(mut problems: Vec<Problem>, text: &str, file: &Path) -> Error {
    problems.sort();
    problems.dedup();
    problems.truncate(MAX_PROBLEMS);
    let file = printable(&file.display().to_string());
    let mut out = String::new();
    // Writing to a String cannot fail.
    for problem in &problems {
        let Place { line, column } = problem.place;
        let message = printable(&problem.message);
        let _ = match line {
            0 => writeln!(out, "{file}: {message}"),
            _ => writeln!(out, "{file}:{line}:{column}: {message}"),
        };
        let source = line.checked_sub(1).and_then(|n| text.lines().nth(n));
        if let Some(shown) = source.and_then(excerpt) {
            let caret = column.clamp(1, shown.chars().count());
            let _ = writeln!(out, "{line:>5} | {shown}\n      | {:>caret$}", "^");
        }
        if let Some(remedy) = &problem.remedy {
            let _ = writeln!(out, "  help: {}", printable(remedy));
        }
    }
    Error::invalid(out.trim_end())
}

/// The part of a line that cannot be a secret: its key, and the value of one of our own keys. The
/// line may not be valid YAML, so this goes by its text.
fn excerpt(line: &str) -> Option<String> {
    let line = line.split(" #").next()?.trim_end();
    let (lead, value) = line.split_once(':')?;
    let key = lead
        .trim_start_matches([' ', '\t', '-'])
        .trim_matches(['"', '\'']);
    let is_key = key
        .chars()
        .all(|c| c.is_alphanumeric() || "_-.".contains(c));
    if !is_key || !(value.is_empty() || value.starts_with([' ', '\t'])) {
        return None;
    }
    let public = value.is_empty() || is_public_key(&canonical(key)) && !value.contains(':');
    let shown = if public {
        line.to_owned()
    } else {
        format!("{lead}: …")
    };
    let shown = shown.chars().map(|c| if c.is_control() { ' ' } else { c });
    Some(shown.take(MAX_QUOTE).collect())
}
