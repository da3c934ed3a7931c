//! Small helpers for names and messages.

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

/// A remedy that offers the known names closest to an unknown one.
pub fn nearest<S: AsRef<str>>(unknown: &str, known: impl IntoIterator<Item = S>) -> String {
    // Comparing takes time in proportion to both lengths, and no real name is longer.
    let start = |name: &str| Vec::from_iter(name.chars().take(100).flat_map(char::to_lowercase));
    let unknown = start(unknown);
    let mut best: Vec<(f64, S)> = Vec::new();
    for name in known {
        if best
            .iter()
            .all(|(_, other)| other.as_ref() != name.as_ref())
        {
            best.push((
                strsim::generic_jaro_winkler(&unknown, &start(name.as_ref())),
                name,
            ));
            best.sort_by(|a, b| b.0.total_cmp(&a.0).then(a.1.as_ref().cmp(b.1.as_ref())));
            best.truncate(3);
        }
    }
    let quoted = |(_, name): &(f64, S)| format!("`{}`", printable(name.as_ref()));
    let names = Vec::from_iter(best.iter().map(quoted));
    if names.is_empty() {
        "there are none to choose from".into()
    } else {
        format!("the nearest names are {}", names.join(", "))
    }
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
