//! Shows what is wrong with a pipeline file, without showing a secret.

use std::fmt::Write;
use std::path::Path;

use super::excerpt::excerpt;
use crate::config::{Place, Problem};
use crate::model::{Error, printable};

/// No more than this many are looked for.
pub const MAX_PROBLEMS: usize = 20;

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
        if let Some((shown, caret)) = source.and_then(|line| excerpt(line, problem)) {
            let _ = writeln!(out, "{line:>5} | {shown}\n      | {:>caret$}", "^");
        }
        if let Some(remedy) = &problem.remedy {
            let _ = writeln!(out, "  help: {}", printable(remedy));
        }
    }
    Error::invalid(out.trim_end())
}
