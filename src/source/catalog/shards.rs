//! graph-node's databases.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use serde::Deserialize;

use crate::config::Secret;
use crate::database::{Database, Link};
use crate::model::{Error, Result, printable};

/// The shard that holds the names of subgraphs.
pub const PRIMARY: &str = "primary";

#[derive(Debug, Clone)]
pub struct Shards {
    primary: Arc<Link>,
    others: BTreeMap<String, Arc<Link>>,
}

#[derive(Deserialize)]
struct Config {
    #[serde(default)]
    store: BTreeMap<String, toml::Table>,
}

impl Shards {
    pub fn single(source: &Secret) -> Result<Self> {
        Ok(Self {
            primary: link(source).map_err(|error| error.at("the source"))?,
            others: BTreeMap::new(),
        })
    }

    /// Reads the `[store.NAME]` tables of graph-node's own configuration file.
    pub fn from_config(path: &Path) -> Result<Self> {
        std::fs::read_to_string(path)
            .map_err(|error| Error::invalid(format!("cannot be read: {error}")))
            .and_then(|text| Self::from_toml(&text))
            .map_err(|error| error.at(path.display()))
    }

    fn from_toml(text: &str) -> Result<Self> {
        // The parser's own message shows the line, which may hold a password.
        let config: Config = toml::from_str(text).map_err(|error| {
            let before = error.span().and_then(|span| text.get(..span.start));
            let line = before.unwrap_or_default().split('\n').count();
            Error::invalid(format!("line {line} is not valid in graph-node's TOML"))
                .remedy("pass the file that graph-node itself gets as --config")
        })?;
        let mut others = BTreeMap::new();
        for (name, store) in config.store {
            let link = connection(&store)
                .and_then(|url| link(&url))
                .map_err(|error| error.at(format_args!("[store.{}]", printable(&name))))?;
            others.insert(name, link);
        }
        let primary = others.remove(PRIMARY).ok_or_else(|| {
            Error::invalid("there is no [store.primary]")
                .remedy("pass the file that graph-node itself gets as --config")
        })?;
        Ok(Self { primary, others })
    }

    pub fn primary(&self) -> &Arc<Link> {
        &self.primary
    }

    pub fn get(&self, shard: &str) -> Result<&Arc<Link>> {
        if shard == PRIMARY {
            return Ok(&self.primary);
        }
        self.others.get(shard).ok_or_else(|| {
            let shard = printable(shard);
            Error::definite(format!(
                "the deployment is in the shard `{shard}`, whose address is not known"
            ))
            .remedy(format!(
                "in place of --source, pass --graph-node-config with a file that has [store.{shard}]"
            ))
        })
    }

    /// The primary first.
    pub fn all(&self) -> impl Iterator<Item = (&str, &Arc<Link>)> {
        let others = self.others.iter().map(|(name, link)| (name.as_str(), link));
        std::iter::once((PRIMARY, &self.primary)).chain(others)
    }
}

fn link(address: &Secret) -> Result<Arc<Link>> {
    Database::parse_source(address).map(|database| Arc::new(Link::new(database)))
}

fn connection(store: &toml::Table) -> Result<Secret> {
    let text = store.get("connection").and_then(toml::Value::as_str);
    let text = text.ok_or_else(|| Error::invalid("there is no `connection`"))?;
    // The variable is not named: an unescaped `$` in a password would be taken for one.
    shellexpand::env(text).map(Secret::new).map_err(|_| {
        Error::invalid("`connection` uses an environment variable that is not set")
            .remedy("give graphtap the variables that graph-node gets")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_graph_nodes_file() {
        let shards = Shards::from_toml(
            "\u{feff}[store.primary]\r\nconnection = 'postgresql://g:x@one/${CARGO_PKG_NAME}'\r\npool_size = 10\n\
             [store.primary.replicas.r]\nconnection = 'postgresql://g:x@replica/graph'\n\
             [store.hot]\nconnection = 'postgresql://g:x@two/graph'\n[chains]\ningestor = 'n'",
        )
        .unwrap();
        let found: Vec<String> = shards
            .all()
            .map(|(name, link)| format!("{name} {}", link.database()))
            .collect();
        assert_eq!(found, ["primary one:5432/graphtap", "hot two:5432/graph"]);
        let error = shards.get("cold").unwrap_err().to_string();
        assert!(error.contains("[store.cold]"), "{error}");
    }

    #[test]
    fn a_broken_file_does_not_show_its_passwords() {
        for text in [
            "[store.primary]\nconnection = postgresql://g:hunter2@one/graph",
            "[store]\nprimary = 'postgresql://g:hunter2@one/graph'",
            "[store.primary]\nconnection = 'postgresql://g:$hunter2@one/graph'",
        ] {
            let error = Shards::from_toml(text).unwrap_err().to_string();
            assert!(!error.contains("hunter2"), "{error}");
        }
    }
}
