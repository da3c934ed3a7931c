//! Small helpers for names and messages.

use std::collections::BTreeSet;

use sha2::{Digest, Sha256};

/// A stable name for a list of strings: `length` hex digits, at most 64. It is stored in sinks and
/// in the source, so it must never change.
pub fn digest<S: AsRef<[u8]>>(parts: impl IntoIterator<Item = S>, length: usize) -> String {
    let mut hasher = Sha256::new();
    for part in parts {
        hasher.update((part.as_ref().len() as u64).to_be_bytes());
        hasher.update(part);
    }
    let mut text = hex::encode(hasher.finalize());
    text.truncate(length);
    text
}

/// A remedy that offers the known names that are like an unknown one, or else all of a few.
pub fn nearest<S: AsRef<str>>(unknown: &str, known: impl IntoIterator<Item = S>) -> String {
    const FEW: usize = 12;
    // Comparing takes time in proportion to both lengths, and no real name is longer.
    let start = |name: &str| String::from_iter(name.chars().take(100).flat_map(char::to_lowercase));
    let known = BTreeSet::from_iter(known.into_iter().map(|name| printable(name.as_ref())));
    let unknown = start(unknown);
    let alike = known.iter().filter(|name| is_like(&unknown, &start(name)));
    let scored = alike.map(|name| (strsim::jaro_winkler(&unknown, &start(name)), name));
    let mut best = Vec::from_iter(scored);
    best.sort_by(|a, b| b.0.total_cmp(&a.0));
    let best = Vec::from_iter(best.iter().take(3).map(|(_, name)| name.as_str()));
    match (&best[..], known.len()) {
        (_, 0) => "there are none to choose from".into(),
        ([], ..=FEW) => format!(
            "no name is like it; there are `{}`",
            Vec::from_iter(known).join("`, `")
        ),
        ([], _) => "no name is like it".into(),
        _ => format!("the nearest names are `{}`", best.join("`, `")),
    }
}

/// Whether one is a part of the other, or differs from it in at most one letter of three.
fn is_like(a: &str, b: &str) -> bool {
    let (short, long) = if a.len() < b.len() { (a, b) } else { (b, a) };
    let slips = (long.len() / 3).max(1);
    short.len() >= 3 && long.contains(short)
        || long.len() - short.len() <= slips && strsim::osa_distance(a, b) <= slips
}

/// Text from a user or the chain, with control characters escaped so that it cannot drive a terminal.
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() {
            safe.extend(c.escape_default());
        } else {
            safe.push(c);
        }
    }
    safe
}

/// An error and the errors behind it, on one line.
pub fn causes(error: &(dyn std::error::Error + 'static)) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |cause| cause.source()) {
        let cause = cause.to_string();
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    printable(&text)
}

/// Names one or two things in a message, or the first of more.
pub fn short_list(names: &[&str]) -> String {
    match names {
        [] => String::new(),
        [only] => (*only).into(),
        [first, second] => format!("{first} and {second}"),
        [first, others @ ..] => format!("{first} and {} more", others.len()),
    }
}
