//! What commands print on standard output.

use std::fmt::Display;
use std::io::{self, Write};

use serde::Serialize;

use crate::model::{Error, Result, printable};

/// The columns that summaries keep to.
pub const WIDTH: usize = 100;

pub fn print(text: &str) -> Result<()> {
    offer(text).map(drop)
}

/// False once the reader has had enough, as `head` does, which is no error.
pub fn offer(text: &str) -> Result<bool> {
    let mut out = io::stdout().lock();
    match out.write_all(text.as_bytes()).and_then(|()| out.flush()) {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        Err(error) => Err(Error::definite(format!(
            "cannot write to standard output: {error}"
        ))),
    }
}

/// One line, so that a watcher can read a document at a time.
pub fn json(report: &impl Serialize) -> Result<String> {
    let json = serde_json::to_string(report).map_err(|error| Error::definite(error.to_string()))?;
    Ok(json + "\n")
}

/// Aligned columns. Every cell is made safe for a terminal.
pub fn table<const N: usize>(
    titles: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    align(&columns(titles, rows))
}

/// The same, with the widest cells clipped until it fits [`WIDTH`].
pub fn narrow_table<const N: usize>(
    titles: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut columns = columns(titles, rows);
    let widths = columns.each_ref().map(|cells| width(cells));
    let fits = |most: &usize| {
        let total: usize = widths.iter().map(|width| width.min(most) + 2).sum();
        total <= WIDTH + 2
    };
    let most = (1..=WIDTH).rev().find(fits).unwrap_or(1);
    for cell in columns.iter_mut().flatten() {
        *cell = clip(cell, most);
    }
    align(&columns)
}

fn columns<const N: usize>(
    titles: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> [Vec<String>; N] {
    let mut columns = titles.map(|title| vec![title.to_owned()]);
    for row in rows {
        for (column, cell) in columns.iter_mut().zip(row) {
            column.push(printable(&cell));
        }
    }
    columns
}

/// Puts columns of one height side by side.
pub fn align(columns: &[Vec<String>]) -> String {
    let mut lines = vec![String::new(); columns.first().map_or(0, Vec::len)];
    for cells in columns {
        let width = width(cells) + 2;
        for (line, cell) in lines.iter_mut().zip(cells) {
            line.push_str(cell);
            line.push_str(&" ".repeat(width - cell.chars().count()));
        }
    }
    let lines = lines.iter().map(|line| line.trim_end().to_owned() + "\n");
    lines.collect()
}

pub fn width(cells: &[String]) -> usize {
    let widths = cells.iter().map(|cell| cell.chars().count());
    widths.max().unwrap_or_default()
}

/// Drops the middle, since names and ids tend to differ at their ends.
pub fn clip(text: &str, most: usize) -> String {
    let length = text.chars().count();
    if length <= most {
        return text.into();
    }
    let tail = most.saturating_sub(1) / 2;
    let start = text.chars().take(most.saturating_sub(tail + 1));
    let end = text.chars().skip(length - tail);
    start.chain(['…']).chain(end).collect()
}

/// A paragraph that fits [`WIDTH`] and is safe for a terminal. Its later lines are indented further.
pub fn wrap(indent: &str, text: &str) -> String {
    let (mut lines, mut line) = (String::new(), indent.to_owned());
    for word in printable(text).split(' ') {
        if line.chars().count() + word.chars().count() > WIDTH && !line.trim().is_empty() {
            lines.extend([line.trim_end(), "\n"]);
            line = format!("{indent}  ");
        }
        line.extend([word, " "]);
    }
    lines + line.trim_end() + "\n"
}

/// `a`, `a and b`, or with more names than `most`, `a, b and 7 more`.
pub fn some_of(names: &[impl Display], most: usize) -> String {
    let mut parts = Vec::from_iter(names.iter().take(most).map(ToString::to_string));
    if names.len() > most {
        parts.push(format!("{} more", names.len() - most));
    }
    let last = parts.pop().unwrap_or_default();
    match parts.is_empty() {
        true => last,
        false => format!("{} and {last}", parts.join(", ")),
    }
}

/// `kafka sink a`, `postgres sinks a, b and 7 more`.
pub fn sinks(kind: &str, names: &[impl Display]) -> String {
    let noun = if names.len() == 1 { "sink" } else { "sinks" };
    format!("{kind} {noun} {}", some_of(names, 2)).trim().into()
}

/// A value, or a dash where there is none.
pub fn cell(value: Option<impl Display>) -> String {
    value.map_or_else(|| "-".into(), |value| value.to_string())
}

/// `1 block`, `2 blocks`.
pub fn count<N: Display>(number: N, noun: &str) -> String {
    let number = number.to_string();
    let ending = if number == "1" { "" } else { "s" };
    format!("{number} {noun}{ending}")
}

/// The two largest units: `45s`, `3m 20s`, `2days 4h`.
pub fn duration(seconds: f64) -> String {
    let whole = std::time::Duration::from_secs(seconds.round() as u64);
    let text = humantime::format_duration(whole).to_string();
    text.split(' ').take(2).collect::<Vec<_>>().join(" ")
}

/// Each on a line of its own, made safe for a terminal.
pub fn lines(lines: &[String]) -> String {
    lines.iter().map(|line| printable(line) + "\n").collect()
}
