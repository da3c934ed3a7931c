//! How values are written into a feed's fingerprint. Checkpoints store fingerprints, so any change
//! here reloads users' sinks.

use std::collections::BTreeMap;

pub trait Spell {
    fn spell(&self) -> String;
}

impl Spell for usize {
    fn spell(&self) -> String {
        self.to_string()
    }
}

impl Spell for String {
    fn spell(&self) -> String {
        let escaped = self.chars().map(|c| match c {
            '\'' => c.to_string(),
            _ => c.escape_debug().to_string(),
        });
        format!("\"{}\"", String::from_iter(escaped))
    }
}

impl<T: Spell> Spell for Option<T> {
    fn spell(&self) -> String {
        match self {
            Some(value) => format!("Some({})", value.spell()),
            None => "None".into(),
        }
    }
}

impl<T: Spell> Spell for Vec<T> {
    fn spell(&self) -> String {
        format!("[{}]", Vec::from_iter(self.iter().map(T::spell)).join(", "))
    }
}

impl<T: Spell> Spell for BTreeMap<String, T> {
    fn spell(&self) -> String {
        let entry = |(key, value): (&String, &T)| format!("{}: {}", key.spell(), value.spell());
        format!("{{{}}}", Vec::from_iter(self.iter().map(entry)).join(", "))
    }
}
