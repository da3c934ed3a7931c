//! The part of a line that an error may quote, which is never a secret. The line may not be valid
//! YAML, so this goes by its text.

use std::sync::LazyLock;

use regex::Regex;

use super::schema::{is_known_key, is_public_key};
use crate::config::{Problem, canonical};

const MAX_QUOTE: usize = 120;
const HIDDEN: &str = "…";

/// A bracket or comma, a key with its colon, or a part of a value; each with the spaces before it.
static TOKEN: LazyLock<Option<Regex>> = LazyLock::new(|| {
    let token = r#"(?x)\s*(?: (?<mark>[{}\[\],]) | ["']?(?<key>[\w.-]+)["']?:
        | "(?:[^"\\]|\\.)*"? | '[^']*'? | [^\s{}\[\],]+ )"#;
    Regex::new(token).ok()
});

/// The text to show, and the column of the problem in it.
pub fn excerpt(line: &str, problem: &Problem) -> Option<(String, usize)> {
    let line = line.split(" #").next()?.trim_end();
    let column = problem.place.column;
    let is_flow = line.contains(['{', '[']) || line.contains(',') && line.matches(": ").count() > 1;
    let (shown, column) = match of_one_key(line) {
        Some(whole) if whole == line || !is_flow => (whole, column),
        _ if is_flow => of_many_keys(line, problem)?,
        _ => return None,
    };
    let column = column.clamp(1, shown.chars().count().max(1));
    let skipped = column.saturating_sub(MAX_QUOTE * 3 / 4);
    let shown = shown.chars().skip(skipped).take(MAX_QUOTE);
    let shown = shown.map(|c| if c.is_control() { ' ' } else { c });
    Some((shown.collect(), column - skipped))
}

/// Its key, and the value of one of our own keys.
fn of_one_key(line: &str) -> Option<String> {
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
    Some(match public {
        true => line.to_owned(),
        false => format!("{lead}: {HIDDEN}"),
    })
}

/// In flow style the text does not tell whose a value is. So this shows the brackets, the first key,
/// our own keys, and a word that the message quotes anyway.
fn of_many_keys(line: &str, problem: &Problem) -> Option<(String, usize)> {
    let (mut shown, mut read, mut caret) = (String::new(), 0, 0);
    for (index, token) in TOKEN.as_ref()?.captures_iter(line).enumerate() {
        let text = token[0].trim_start();
        let space = &token[0][..token[0].len() - text.len()];
        let start = read + space.chars().count();
        read = start + text.chars().count();
        if start > problem.place.column + MAX_QUOTE {
            break;
        }
        let is_culprit = (start + 1..=read).contains(&problem.place.column);
        let key = token.name("key").map(|key| key.as_str());
        let word = key.unwrap_or(text.trim_matches(['"', '\'']));
        let is_safe = token.name("mark").is_some()
            || index == 0 && (text == "-" || key.is_some() && of_one_key(line).is_some())
            || key.is_some_and(|key| is_known_key(&canonical(key)))
            || is_culprit && problem.message.contains(&format!("`{word}`"));
        let text = if is_safe { text } else { HIDDEN };
        if is_safe || !shown.ends_with(HIDDEN) {
            shown.extend([space, text]);
        }
        if start < problem.place.column {
            caret = shown.len() - text.len();
        }
    }
    let column = shown[..caret].chars().count() + 1;
    Some((shown, column))
}
