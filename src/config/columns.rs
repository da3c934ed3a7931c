use schemars::JsonSchema;
use serde::Deserialize;

/// Column names, in a list or separated by commas.
#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(
    untagged,
    expecting = "expected column names, in a list or separated by commas"
)]
pub enum Columns {
    Joined(String),
    List(Vec<String>),
}

impl Columns {
    pub fn names(&self) -> Vec<String> {
        let names: Vec<&str> = match self {
            Self::Joined(names) => names.split(',').collect(),
            Self::List(names) => names.iter().map(String::as_str).collect(),
        };
        let names = names.iter().map(|name| name.trim().trim_matches('`'));
        names
            .filter(|name| !name.is_empty())
            .map(Into::into)
            .collect()
    }
}
